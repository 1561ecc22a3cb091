"""The table and the plot of runs that are compared."""

import pytest

from replay.client import Result
from replay.generated import generate
from replay.plot import save_plot
from replay.summary import by_request, summarize
from replay.table import as_table, verdict

TURNS = [turn for conversation in generate("chat", 0) for turn in conversation.turns()]


def results(wait, turns=TURNS):
    return [
        Result(turn, began=at, first_token=wait, seconds=1, prompt_tokens=100, cached_tokens=100)
        for at, turn in enumerate(turns)
    ]


@pytest.mark.parametrize(
    ("radix", "finding"),
    [
        (results(0.25), "4.0 times lower with radix than with off"),
        (results(2), "2.0 times higher with radix than with off"),
        (results(1.01), "the same with radix as with off"),
        (results(0.25, TURNS[:3]), "do not compare"),
        ([Result(TURNS[0], began=0, seconds=1, error="503")], "No request was served with radix"),
    ],
)
def test_the_finding_claims_only_what_the_runs_show(radix, finding):
    runs = {"off": summarize(results(1)), "radix": summarize(radix)}
    assert finding in verdict(runs)
    assert verdict(runs) in as_table(runs, "A title")


def test_three_slow_runs_fit_80_columns():
    runs = dict.fromkeys(("off", "static", "radix"), summarize(results(45)))
    assert max(map(len, as_table(runs, "A title").splitlines())) <= 80


def test_a_run_that_was_cut_short_is_drawn_beside_a_whole_one(tmp_path):
    played = {"off": results(30), "static": results(0.1, TURNS[:1])}
    runs = {name: summarize(each) for name, each in played.items()}
    save_plot(runs, played, "$a_{$", tmp_path / "a.svg")
    assert "(log scale)" in (tmp_path / "a.svg").read_text()


def test_the_plot_counts_what_it_leaves_out(tmp_path):
    played = [*results(1), Result(TURNS[0], began=0, seconds=1, error="503")]
    save_plot({"": summarize(played)}, {"": played}, "A title", tmp_path / "a.svg")
    assert "Left out: 1 request that" in (tmp_path / "a.svg").read_text()


def test_many_requests_are_drawn_in_groups():
    groups = by_request(results(1), most_groups=3)
    assert {first: each.requests for first, each in groups.items()} == {1: 11, 12: 11, 23: 10}
