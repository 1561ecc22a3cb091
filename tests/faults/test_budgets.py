"""Two gateways, control and Redis, each a process: 32 clients pass a budget by at most 32."""

import pytest

from benchmarks.gateway.budgets import CLIENTS, running_fleet, spend

BUDGET = 600


@pytest.mark.parametrize(
    "faults",
    [
        ["Redis and control killed", "Gateway stopped"],
        pytest.param(
            ["None", "Redis killed, back empty", "Control killed"], marks=pytest.mark.slow
        ),
    ],
)
async def test_a_budget_holds_through_restarts_and_the_log_agrees(tmp_path, faults):
    async with running_fleet(tmp_path) as fleet:
        for fault in faults:
            served, spent = await spend(fleet, BUDGET, fault)
            assert BUDGET <= served == spent <= BUDGET + CLIENTS, fault
