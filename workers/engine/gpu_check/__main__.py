"""Run every part of the check, and print Markdown tables. The status is 1 if any part failed."""

import argparse
import gc
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import torch
import triton

from workers.engine.gpu_check import attention, first_token, logits, shapes
from workers.engine.gpu_check.rig import Rig, Rows

LAST_START_S = 400  # No part starts later, so that the whole ends within eight minutes.

Part = Callable[[], Rows]


def choose_rig() -> Rig:
    parser = argparse.ArgumentParser(prog="python -m workers.engine.gpu_check", description=__doc__)
    parser.parse_args()
    if triton.knobs.runtime.interpret:
        print("A tiny model in Triton's interpreter: these times say nothing about a GPU.")
        np.seterr(all="ignore")  # The interpreter also computes rows of padding.
        return Rig("cpu", "float32", shapes.SMALL, (10,), 9, new_tokens=1, streams=2, rounds=1)
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU; set TRITON_INTERPRET=1 to try the check itself on a CPU")
    dtype = "bfloat16" if torch.cuda.get_device_capability() >= (8, 0) else "float16"
    versions = f"torch {torch.__version__}, triton {triton.__version__}"
    print(f"{torch.cuda.get_device_name()}, {dtype}, {versions}")
    return Rig(
        "cuda", dtype, shapes.REAL, (8000, 50_000), 4096, new_tokens=30, streams=32, rounds=5
    )


def tables(rig: Rig) -> Iterator[tuple[str, tuple[str, ...], list[Part]]]:
    """What matters most comes first, in case time runs out."""

    def parts(measure: Callable[..., Rows], cases: Iterable[tuple[str, ...]]) -> list[Part]:
        return [partial(measure, rig, *case) for case in cases]

    llamas = [name for name in rig.models if name.startswith("Llama")]
    plain = [(name, "none") for name in llamas]
    others = [(name, "none") for name in rig.models if name not in llamas]
    quantized = [(llamas[-1], kind) for kind in ("int8", "mxfp4")]
    yield "Relative error of logits", logits.COLUMNS, parts(logits.rows, plain)
    yield "Prefill attention", attention.PREFILL_COLUMNS, parts(attention.prefill, zip(llamas))
    yield "Decode attention", attention.DECODE_COLUMNS, parts(attention.decode, zip(llamas))
    yield "Time to first token", first_token.COLUMNS, parts(first_token.rows, plain)
    yield "Other families and formats", logits.COLUMNS, parts(logits.rows, others + quantized)
    yield "Quantized, timed", first_token.COLUMNS, parts(first_token.rows, quantized)


def main() -> int:
    start, failures = time.monotonic(), 0
    for title, columns, parts in tables(choose_rig()):
        print(f"\n## {title}\n\n| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
        for part in parts:
            try:
                if time.monotonic() - start > LAST_START_S:
                    raise TimeoutError("out of time; run again, now that the kernels are compiled")
                for row in part():
                    print(f"| {' | '.join(row)} |", flush=True)
            except Exception as error:  # Time on a GPU is scarce: learn what the rest can tell.
                failures += 1
                print(f"| FAILED: {error!r:.200} |", flush=True)
                traceback.print_exc()
            gc.collect()
            torch.cuda.empty_cache()
    print(f"\n{failures} parts failed, in {time.monotonic() - start:.0f} s.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
