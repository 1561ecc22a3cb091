"""A native pool gets its memory on demand, or ahead of it."""

import sys

import psutil
import pytest

from ace_kernels import AttentionShape
from ace_kernels.cpu.backend import NativeBackend
from ace_kernels.cpu.compiler import find_compiler


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux commits ahead")
def test_committing_pages_gives_them_memory_and_keeps_their_bytes():
    compiler = find_compiler()
    backend = NativeBackend(compiler, compiler.isas()[0], fixed_point=True, threads=1)
    pool, process = backend.new_pool(AttentionShape(2, 6, 2, 24), 8192), psutil.Process()
    pool.storage[1] = 7
    before = process.memory_info().rss
    pool.commit(slice(1, 8192))
    assert process.memory_info().rss - before > pool.storage.nbytes / 2
    assert pool.storage[1].eq(7).all()
