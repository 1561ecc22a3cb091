"""What the engine aims at on an H100, for Llama 8B in bfloat16, beside what the check measured."""

from workers.engine.gpu_check.rig import Rig, Rows

COLUMNS = ("Figure", "Measured here", "Aim on an H100", "Reached")
SHARED, UNSHARED = "on a shared prefix", "on a shared prefix, read by each"


def decode_rate(streams: int, setting: str) -> str:
    return f"{streams} streams, {setting}"


def rows(rig: Rig) -> Rows:
    """A missed aim is no failure, since another card has other limits."""
    figures, most, winner = rig.figures, rig.sizes.streams[-1], rig.fastest_prefill()

    def ratio(name: str, other: str) -> float | None:
        return figures[name] / figures[other] if name in figures and other in figures else None

    sampled = ratio(decode_rate(most, "sampled"), decode_rate(most, "greedy"))
    for title, measured, aim, form in (
        ("One stream, tokens a second", figures.get(decode_rate(1, "greedy")), 155, ".0f"),
        (f"Sampled against greedy, at {most} streams", sampled, 0.95, ".1%"),
        ("Speed-up from reading a shared prefix once", ratio(SHARED, UNSHARED), 3, ".2f"),
        ("Prefill attention, TFLOP/s", winner.teraflops if winner else None, 500, ".0f"),
    ):
        if measured is None:
            yield title, "not measured", f"{aim:{form}}", ""
        else:
            yield title, f"{measured:{form}}", f"{aim:{form}}", "yes" if measured >= aim else "no"
