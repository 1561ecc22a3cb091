"""The Triton kernel that opens a step: it brings the step's inputs up to date on the device."""

import triton
import triton.language as tl

PROGRAMS, BLOCK = 8, 256


@triton.jit(do_not_specialize=["rows"])
def update_inputs(
    resident,
    changes,  # [changes, 2]: an index into `resident`, and its new value.
    num_changes,  # In memory, since it differs from one replay of a graph to the next.
    tokens,  # [rows]. A token of -1 - r stands for what the step before sampled in row r.
    rows,
    sampled,
    BLOCK: tl.constexpr,
):
    first, stride = tl.program_id(0) * BLOCK, tl.num_programs(0) * BLOCK
    lane, count = tl.arange(0, BLOCK), tl.load(num_changes)
    for start in range(first, count, stride):
        change, present = changes + 2 * (start + lane), start + lane < count
        index, value = tl.load(change, mask=present, other=0), tl.load(change + 1, mask=present)
        tl.store(resident + index, value, mask=present)
    for start in range(first, rows, stride):
        token = tl.load(tokens + start + lane, mask=start + lane < rows, other=0)
        earlier = tl.load(sampled + (-1 - token), mask=token < 0, other=0)
        # If that row gave no token, the host will discard this row too. Any real token will do.
        tl.store(tokens + start + lane, tl.maximum(earlier, 0), mask=token < 0)
