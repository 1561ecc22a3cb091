"""Play a workload as a number of users, each taking one conversation after another."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from replay.client import Client, Result, Target, TargetError
from replay.workload import Conversation


@dataclass(frozen=True, slots=True)
class LoadProfile:
    concurrency: int = 1
    think_time: float = 0.0  # seconds between a reply and the conversation's next turn


async def replay(
    conversations: Sequence[Conversation],
    target: Target,
    load: LoadProfile,
    on_result: Callable[[Result], None],
) -> None:
    """Replays conversations with their recorded replies, so all servers get the same prompts."""
    unplayed = iter(conversations)

    async def user(client: Client) -> None:
        for conversation in unplayed:
            for turn in conversation.turns():
                if turn.number > 1:
                    await asyncio.sleep(load.think_time)
                on_result(await client.send(turn))

    try:
        async with Client(target) as client, asyncio.TaskGroup() as users:
            for _ in range(min(load.concurrency, len(conversations))):
                users.create_task(user(client))
    except* TargetError as errors:
        raise errors.exceptions[0] from None
