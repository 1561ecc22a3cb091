"""Run the check's parts in a child process, and write their tables as a Markdown report."""

import gc
import platform
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import triton

from ace_kernels.gpu.isolation import CallError, Isolated
from ace_kernels.gpu.trial import candidates
from workers.engine.gpu_check import aims, attention, first_token, limits, logits
from workers.engine.gpu_check.rig import FP8, PLAIN, Formats, Rig, Rows

TOTAL_SECONDS = 540  # With its start and its report, the check ends within ten minutes.
PART_SECONDS = 240
LEAST_PART_SECONDS = 15
SERVING_COLUMNS = ("Formats", "Case", "Result", "Share of the limit")

Part = Callable[[Rig], Rows]


class Table(NamedTuple):
    title: str
    columns: tuple[str, ...]
    parts: dict[str, Part]  # By the name that a failure is listed under.


class _Result(NamedTuple):
    rows: list[tuple[str, ...]]
    figures: dict[str, float]
    failure: str = ""  # Its last line says what went wrong.


def tables(rig: Rig) -> Iterator[Table]:
    """What matters most comes first, in case time runs out."""
    timed, *others = rig.models
    setting = rig.setting(rig.timed)
    quantized = [FP8, Formats("int8"), Formats("mxfp4")]

    def of_logits(*cases: tuple[str, Formats]) -> dict[str, Part]:
        return {
            f"{name}, {each}": partial(logits.rows, name=name, formats=each) for name, each in cases
        }

    tried = candidates(setting, setting.capability)
    prefills: dict[str, Part] = {
        str(each): partial(attention.prefill, candidate=each) for each in tried
    }
    serving: dict[str, Part] = {
        str(PLAIN): partial(_serve, formats=PLAIN),
        "a prefix read by each": partial(_serve, formats=PLAIN, read_once=False),
        str(FP8): partial(_serve, formats=FP8),
    }
    decodes: dict[str, Part] = {
        kv: partial(attention.decode, kv_dtype=kv) for kv in ("auto", "fp8")
    }
    alone: dict[str, Part] = {
        str(each): partial(first_token.rows, formats=each) for each in (PLAIN, *quantized)
    }
    with_experts = [name for name in others if rig.models[name].experts]
    rest = (
        *((name, PLAIN) for name in others),
        *((name, FP8) for name in with_experts),
        *((timed, each) for each in quantized[1:]),
    )
    yield Table("The card's limits", limits.COLUMNS, {"limits": limits.rows})
    yield Table("Prefill attention", attention.PREFILL_COLUMNS, prefills)
    yield Table("Relative error of logits", logits.COLUMNS, of_logits((timed, PLAIN), (timed, FP8)))
    yield Table(f"Serving {timed}", SERVING_COLUMNS, serving)
    yield Table("Decode attention, one layer", attention.DECODE_COLUMNS, decodes)
    yield Table("Other families and formats", logits.COLUMNS, of_logits(*rest))
    yield Table(f"{timed} without an engine", first_token.COLUMNS, alone)


def run_check(rig: Rig, path: Path) -> bool:
    """Prints the report, and writes it to `path` as it goes. True if every part passed."""
    start, failures, skipped = time.monotonic(), {}, 0
    with path.open("w", encoding="utf-8") as report, Isolated() as child:

        def say(text: str) -> None:
            print(text, flush=True)
            print(text, file=report, flush=True)

        say(f"# ACE Fleet's GPU check\n\n{_machine(rig)}")
        for title, columns, parts in tables(rig):
            say(_heading(title, columns))
            for name, part in parts.items():
                left = start + TOTAL_SECONDS - time.monotonic()
                if left < LEAST_PART_SECONDS:
                    skipped += 1
                    say(_line((name, "NOT RUN: out of time")))
                    continue
                result = _call(child, rig, part, min(left, PART_SECONDS))
                rig.figures.update(result.figures)
                for row in result.rows:
                    say(_line(row))
                if result.failure:  # Time on a GPU is scarce: learn what the rest can tell.
                    failures[f"{title}: {name}"] = result.failure
                    say(_line((name, f"FAILED: {result.failure.splitlines()[-1]:.200}")))
        say("\n".join([_heading("Aims", aims.COLUMNS), *map(_line, aims.rows(rig))]))
        for name, failure in failures.items():
            say(f"\n## FAILED: {name}\n\n```text\n{failure}\n```")
        say(f"\nParts that failed: {len(failures)}. It took {time.monotonic() - start:.0f} s.")
        if skipped:
            say(f"Parts not run: {skipped}. Run it again: Triton keeps what it has compiled.")
    print(f"The report is in {path}.")
    return not failures and not skipped


def _call(child: Isolated, rig: Rig, part: Part, seconds: float) -> _Result:
    try:
        result = child.call(partial(_run_part, rig, part), seconds)
    except CallError as error:
        return _Result([], {}, f"it {error}")
    if result.failure:
        child.close()  # CUDA may be unusable there now.
    return result


def _run_part(rig: Rig, part: Part) -> _Result:
    torch.set_num_threads(1)  # As in an engine.
    np.seterr(all="ignore")  # Triton's interpreter also computes rows of padding.
    gc.collect()
    torch.cuda.empty_cache()
    rows: list[tuple[str, ...]] = []
    try:
        for row in part(rig):
            rows.append(row)  # Those before a failure are kept.
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        failure = "".join(traceback.format_exception(error)).strip()
        return _Result(rows, rig.figures, failure.replace(f"{Path.home()}/", "~/"))
    return _Result(rows, rig.figures)


def _serve(rig: Rig, formats: Formats, *, read_once: bool = True) -> Rows:
    try:
        from workers.engine.gpu_check import serving
    except ModuleNotFoundError as error:
        raise ImportError(f"serving needs the package {error.name}; install it") from None
    return serving.rows(rig, formats, read_once=read_once)


def _machine(rig: Rig) -> str:
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    versions += f", Python {platform.python_version()}"
    with suppress(metadata.PackageNotFoundError):  # A checkout need not be installed.
        versions = f"ACE Fleet {metadata.version('ace-fleet')}, {versions}"
    if rig.device == "cpu":
        return f"A tiny model in Triton's interpreter: no time here is a GPU's. {versions}."
    card = torch.cuda.get_device_properties(rig.device)
    sizes = f"{card.multi_processor_count} multiprocessors, {card.total_memory >> 20:,} MB"
    numbers = str(rig.dtype).removeprefix("torch.")
    return f"{card.name} (sm_{card.major}{card.minor}, {sizes}), in {numbers}. {versions}."


def _heading(title: str, columns: tuple[str, ...]) -> str:
    return f"\n## {title}\n\n{_line(columns)}\n|{' --- |' * len(columns)}"


def _line(cells: tuple[str, ...]) -> str:
    return f"| {' | '.join(cell.replace('|', '/') for cell in cells)} |"
