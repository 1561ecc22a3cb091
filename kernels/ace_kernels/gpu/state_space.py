"""Mamba-2 in Triton: the causal convolution, the selective scan, and the gated norm.

`spans` is [sequences, 4]: first row, end row, the state slot read (negative for zeros) and the one
written. Rows of `projected` are the gate, the channels, then a time step for each head.
"""

import triton
import triton.language as tl


@triton.jit
def _span(spans, sequence):
    fields = spans + 4 * sequence
    read, written = tl.load(fields + 2).to(tl.int64), tl.load(fields + 3).to(tl.int64)
    return tl.load(fields), tl.load(fields + 1), read, written


@triton.jit
def _input(channels, history, row, first, has_history, present, WIDTH, CHANNELS, TAPS):
    """The convolution's input at a row, which may lie before the chunk's first."""
    x = tl.zeros(present.shape, tl.float32)
    if row >= first:
        x = tl.load(channels + row.to(tl.int64) * WIDTH, mask=present, other=0.0).to(tl.float32)
    elif has_history:
        x = tl.load(history + (row - first + TAPS - 1) * CHANNELS, mask=present, other=0.0)
    return x


@triton.jit
def convolve(
    projected,
    histories,  # [slots, TAPS - 1, CHANNELS], `slot_stride` apart
    spans,
    slot_stride,
    sequences,  # Negative for a row that is padding.
    taps,
    bias,
    output,  # [rows, CHANNELS]
    WIDTH: tl.constexpr,
    INNER: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    sequence = tl.load(sequences + row)
    if sequence < 0:
        return
    first, _, read, _ = _span(spans, sequence)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    present = channel < CHANNELS
    channels, history = projected + INNER + channel, histories + read * slot_stride + channel
    total = tl.load(bias + channel, mask=present, other=0.0)
    for tap in tl.static_range(TAPS):
        at = row - (TAPS - 1) + tap
        x = _input(channels, history, at, first, read >= 0, present, WIDTH, CHANNELS, TAPS)
        total += x * tl.load(taps + tap * CHANNELS + channel, mask=present, other=0.0)
    target = output + row.to(tl.int64) * CHANNELS + channel
    tl.store(target, total * tl.sigmoid(total), mask=present)


@triton.jit
def save_history(
    projected,
    histories,
    spans,
    slot_stride,
    WIDTH: tl.constexpr,
    INNER: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Store the convolution's last inputs. It runs after `convolve` has read the old ones."""
    first, end, read, written = _span(spans, tl.program_id(0))
    if first == end:
        return
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    present = channel < CHANNELS
    channels, history = projected + INNER + channel, histories + read * slot_stride + channel
    for tap in tl.static_range(TAPS - 1):  # Oldest first, so that a history can shift in place.
        at = end - (TAPS - 1) + tap
        x = _input(channels, history, at, first, read >= 0, present, WIDTH, CHANNELS, TAPS)
        tl.debug_barrier()
        tl.store(histories + written * slot_stride + tap * CHANNELS + channel, x, mask=present)


@triton.jit
def _softplus(x):
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit
def scan(
    projected,
    convolved,  # [rows, CHANNELS]: x, then B, then C
    matrices,  # [slots, HEADS, DIM, STATE], `slot_stride` apart
    spans,
    slot_stride,
    dt_bias,
    decay,
    skip,
    output,  # float32 [rows, HEADS, DIM]
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    GROUPS: tl.constexpr,
    STATE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_STATE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """A program carries a part of one head's state through one sequence, in registers.

    With BLOCK_ROWS of 1 it goes token by token. Otherwise it unrolls the recurrence over each
    block of rows into matrix products, for the tensor cores.
    """
    INNER: tl.constexpr = HEADS * DIM
    CHANNELS: tl.constexpr = INNER + 2 * GROUPS * STATE
    WIDTH: tl.constexpr = INNER + CHANNELS + HEADS
    first, end, read, written = _span(spans, tl.program_id(0))
    if first == end:
        return
    head = tl.program_id(1)
    dim, n = tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM), tl.arange(0, BLOCK_STATE)
    cells = matrices + (head * DIM + dim[:, None]) * STATE + n[None, :]
    in_state = (dim < DIM)[:, None] & (n < STATE)[None, :]
    state = tl.zeros([BLOCK_DIM, BLOCK_STATE], tl.float32)
    if read >= 0:
        state = tl.load(cells + read * slot_stride, mask=in_state, other=0.0)
    bias, rate, direct = tl.load(dt_bias + head), tl.load(decay + head), tl.load(skip + head)
    lane = tl.arange(0, BLOCK_ROWS)

    for start in range(first, end, BLOCK_ROWS):
        row, live = (start + lane).to(tl.int64), start + lane < end
        in_x, in_b = live[:, None] & (dim < DIM)[None, :], live[:, None] & (n < STATE)[None, :]
        channels = convolved + row[:, None] * CHANNELS
        x = tl.load(channels + head * DIM + dim[None, :], mask=in_x, other=0.0)
        shared = channels + INNER + head // (HEADS // GROUPS) * STATE + n[None, :]
        b = tl.load(shared, mask=in_b, other=0.0)
        c = tl.load(shared + GROUPS * STATE, mask=in_b, other=0.0)
        step = tl.load(projected + row * WIDTH + INNER + CHANNELS + head, mask=live, other=0.0)
        dt = tl.where(live, _softplus(step.to(tl.float32) + bias), 0.0)
        whole = tl.sum(dt * rate)
        if BLOCK_ROWS == 1:
            added = tl.trans(x.to(tl.float32) * dt[:, None]) * b.to(tl.float32)
            state = state * tl.exp(whole) + added
            y = tl.sum(state * c.to(tl.float32), 1)[None, :]
        else:
            log_decay = tl.cumsum(dt * rate, 0)
            causal = lane[:, None] >= lane[None, :]
            kept = tl.exp(tl.where(causal, log_decay[:, None] - log_decay[None, :], float("-inf")))
            mixing = tl.dot(c, tl.trans(b), input_precision="ieee") * kept * dt[None, :]
            y = tl.dot(c, tl.trans(state.to(c.dtype)), input_precision="ieee")
            y = tl.dot(
                mixing.to(x.dtype), x, y * tl.exp(log_decay)[:, None], input_precision="ieee"
            )
            lasting = (x * (tl.exp(whole - log_decay) * dt)[:, None]).to(x.dtype)
            state = tl.dot(tl.trans(lasting), b, state * tl.exp(whole), input_precision="ieee")
        target = output + row[:, None] * INNER + head * DIM + dim[None, :]
        tl.store(target, y + direct * x.to(tl.float32), mask=in_x)
    tl.store(cells + written * slot_stride, state, mask=in_state)


@triton.jit
def gated_norm(
    scanned,
    projected,
    weight,
    output,
    epsilon,
    WIDTH: tl.constexpr,
    INNER: tl.constexpr,
    GATE_FIRST: tl.constexpr,  # Whether the gate comes before the norm, or after.
    SIZE: tl.constexpr,  # The channels that are normed together.
    BLOCK: tl.constexpr,
):
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    column, present = tl.program_id(1) * SIZE + lane, lane < SIZE
    gate = tl.load(projected + row * WIDTH + column, mask=present, other=0.0).to(tl.float32)
    x = tl.load(scanned + row * INNER + column, mask=present, other=0.0)
    gated = x * gate * tl.sigmoid(gate)
    measured = gated if GATE_FIRST else x
    gain = tl.load(weight + column, mask=present, other=0.0)
    normed = gated * tl.rsqrt(tl.sum(measured * measured) / SIZE + epsilon) * gain
    tl.store(output + row * INNER + column, normed, mask=present)
