"""Measure what the cores can do at best, and so the least time that a model's step can take.

python -m benchmarks.engine.core_limits [--threads N]
"""

import argparse
import ctypes
import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int64, c_void_p
from dataclasses import dataclass
from pathlib import Path

from ace_kernels.cpu.compiler import find_compiler
from ace_kernels.cpu.memory import reserve

NUMBERS = ("float32", "int16", "bfloat16")
MULTIPLY_ROUNDS = 10_000_000
MEMORY_BYTES = 1 << 30  # Far more than a cache holds.
STREAMS = (1, 2, 4, 8)
TRIES = 3


@dataclass(frozen=True)
class Roofline:
    products_per_s: float
    bytes_per_s: float

    def roofline_seconds(self, products: float, bytes_read: float) -> float:
        """The time if arithmetic and memory overlapped perfectly, and nothing else took any."""
        return max(products / self.products_per_s, bytes_read / self.bytes_per_s)


def measure_limits(threads: int) -> Roofline:
    """Measures the cores in about two seconds, using the fastest format of 16 bits or more."""
    return Roofline(max(multiply_rates(threads).values()), memory_bandwidth(threads))


def multiply_rates(threads: int) -> dict[str, float]:
    """Products added up per second, from registers alone. 0 for a format the CPU lacks."""

    def rate(numbers: str) -> float:
        loop = getattr(_library(), f"multiply_{numbers}")
        loop.argtypes, loop.restype = [c_int64], c_int64
        return _best_rate(threads, lambda _: loop(MULTIPLY_ROUNDS))

    return {numbers: rate(numbers) for numbers in NUMBERS}


def memory_bandwidth(threads: int) -> float:
    """Bytes read per second, with the best number of streams for each thread."""
    parts = reserve(MEMORY_BYTES).fill_(1).chunk(threads)
    loop = _library().read_memory
    loop.argtypes, loop.restype = [c_void_p, c_int64, c_int64], c_int64

    def rate(streams: int) -> float:
        return _best_rate(threads, lambda i: loop(parts[i].data_ptr(), len(parts[i]), streams))

    return max(map(rate, STREAMS))


@functools.cache
def _library() -> ctypes.CDLL:
    compiler, source = find_compiler(), Path(__file__).with_suffix(".cpp")
    return ctypes.CDLL(str(compiler.build(compiler.isas()[0], fixed_point=True, main=source)))


def _best_rate(threads: int, work: Callable[[int], int]) -> float:
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(TRIES):
            began = time.perf_counter()
            done = sum(pool.map(work, range(threads)))
            rates.append(done / (time.perf_counter() - began))
    return max(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    threads = parser.parse_args().threads
    print(f"| {find_compiler().isas()[0].name}, {threads} threads | Limit |\n| --- | --- |")
    for numbers, rate in multiply_rates(threads).items():
        if rate:
            print(f"| {numbers} products | {rate / 1e9:,.0f} billion a second |")
    print(f"| Memory read | {memory_bandwidth(threads) / 1e9:.1f} GB/s |")


if __name__ == "__main__":
    main()
