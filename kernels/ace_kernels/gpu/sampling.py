"""The Triton kernels of `sample`. A program takes one row of logits.

They follow sampling/host.py, so the same random number gives the same token, up to rounding.
Nothing is sorted and nothing is read back, so a graph can replay them.
"""

import triton
import triton.language as tl

from ace_kernels.sampling import draws

# A row's fields, sent with each step. HISTORY and RULES say where in resident memory those start.
RULES, HISTORY, HISTORY_LENGTH, OUTPUTS, INPUT_ROW, DEPTH, MASK, UNIFORM, ROW_FIELDS = (
    tl.constexpr(index) for index in range(9)
)
# The rules' fields: six floats, then integers. The biased tokens, biases and end tokens follow.
TEMPERATURE, TOP_P, MIN_P, PRESENCE, FREQUENCY, REPETITION = (tl.constexpr(i) for i in range(6))
TOP_K, MIN_TOKENS, TOP_LOGPROBS, PENALISED, BIASES, END_TOKENS, RULE_FIELDS = (
    tl.constexpr(index) for index in range(6, 13)
)
MAX_BIASES = tl.constexpr(2048)
MAX_TOP = tl.constexpr(20)
LOGPROB_FIELDS = tl.constexpr(1 + 2 * 20)  # The sampled token's, then each top token and its own.

GREEDY_BELOW = tl.constexpr(draws.GREEDY_BELOW)
NO_TOKEN, DISCARDED = tl.constexpr(draws.NO_TOKEN), tl.constexpr(draws.DISCARDED)
INFINITY = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _float(pointer):
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _block(row, start, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
    return tl.load(row + token, mask=token < VOCAB, other=-INFINITY).to(tl.float32)


@triton.jit
def _is_edited(fields, rules):
    """Whether the row is drawn from its scores, and not straight from its logits."""
    too_short = tl.load(fields + OUTPUTS) < tl.load(rules + MIN_TOKENS)
    changed = (tl.load(rules + PENALISED) != 0) | (tl.load(rules + BIASES) > 0)
    return too_short | changed | (tl.load(fields + MASK) >= 0)


@triton.jit
def _count_tokens(counts, fields, resident, inputs, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Gives each token its count in the output, plus a half if it is in the prompt."""
    lane = tl.arange(0, BLOCK)
    for start in range(0, VOCAB, BLOCK):
        tl.store(counts + start + lane, 0.0, mask=start + lane < VOCAB)
    history, held = resident + tl.load(fields + HISTORY), tl.load(fields + HISTORY_LENGTH)
    depth = tl.load(fields + DEPTH)
    latest, length = inputs + tl.load(fields + INPUT_ROW) - depth, held + depth + 1
    prompt = length - tl.load(fields + OUTPUTS)
    for of_output in tl.static_range(2):
        tl.debug_barrier()
        first, end = (prompt, length) if of_output else (0, prompt)
        for start in range(first, end, BLOCK):
            at = start + lane
            older = tl.load(history + at, mask=(at < end) & (at < held), other=-1)
            newer = tl.load(latest + (at - held), mask=(at < end) & (at >= held), other=-1)
            token = tl.maximum(older, newer)
            present = (token >= 0) & (token < VOCAB)
            if of_output:
                tl.atomic_add(counts + token, 1.0, mask=present, sem="relaxed")
            else:
                tl.store(counts + token, 0.5, mask=present)
    tl.debug_barrier()


@triton.jit
def _edited(logits, counts, masks, fields, rules, token, present, bias, VOCAB: tl.constexpr):
    score = tl.load(logits + token, mask=present, other=0.0).to(tl.float32)
    mask = tl.load(fields + MASK)
    if mask >= 0:
        word = tl.load(masks + mask * ((VOCAB + 31) // 32) + (token >> 5), mask=present, other=0)
        score = tl.where(((word >> (token & 31)) & 1) != 0, score, -INFINITY)
    score += bias
    if tl.load(rules + PENALISED) != 0:
        count = tl.load(counts + token, mask=present, other=0.0)
        factor = tl.where(count > 0, _float(rules + REPETITION), 1.0)
        score = tl.where(score > 0, score / factor, score * factor)
        score -= tl.where(count >= 1, _float(rules + PRESENCE), 0.0)
        score -= tl.floor(count) * _float(rules + FREQUENCY)
    return score


@triton.jit
def edit_scores(
    logits,  # [rows, VOCAB]
    scores,  # float32, shaped as `logits`. Only the rows that need edits are written.
    rows,  # [rows, ROW_FIELDS]. RULES is negative in a row that is padding.
    resident,
    inputs,  # The step's input tokens.
    masks,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Applies masks, biases, penalties and `min_tokens`."""
    fields = rows + tl.program_id(0) * ROW_FIELDS
    if tl.load(fields + RULES) < 0:
        return
    rules = resident + tl.load(fields + RULES)
    if _is_edited(fields, rules):
        offset = tl.program_id(0).to(tl.int64) * VOCAB
        row, edited = logits + offset, scores + offset
        if tl.load(rules + PENALISED) != 0:
            _count_tokens(edited, fields, resident, inputs, VOCAB, BLOCK)
        # The scores replace the counts, so those of biased tokens are worked out first.
        entry, biases = tl.arange(0, MAX_BIASES), tl.load(rules + BIASES)
        biased = tl.load(rules + RULE_FIELDS + entry, mask=entry < biases, other=0)
        bias = tl.load(rules + RULE_FIELDS + biases + entry, mask=entry < biases, other=0)
        bias = bias.to(tl.float32, bitcast=True)
        with_bias = _edited(row, edited, masks, fields, rules, biased, entry < biases, bias, VOCAB)
        tl.debug_barrier()
        for start in range(0, VOCAB, BLOCK):
            token = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
            score = _edited(row, edited, masks, fields, rules, token, token < VOCAB, 0.0, VOCAB)
            tl.store(edited + token, score, mask=token < VOCAB)
        tl.debug_barrier()
        tl.store(edited + biased, with_bias, mask=entry < biases)
        tl.debug_barrier()
        if tl.load(fields + OUTPUTS) < tl.load(rules + MIN_TOKENS):
            ends, count = rules + RULE_FIELDS + 2 * biases, tl.load(rules + END_TOKENS)
            for first in range(0, count, MAX_BIASES):
                end = tl.load(ends + first + entry, mask=first + entry < count, other=0)
                tl.store(edited + end, -INFINITY, mask=first + entry < count)


@triton.jit
def _best_after(row, score, token, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The score and token that rank next after these. Ties go by token, and NaN is infinite."""
    best, where = tl.full([BLOCK], -INFINITY, tl.float32), tl.full([BLOCK], VOCAB, tl.int32)
    for start in range(0, VOCAB, BLOCK):
        x, at = _block(row, start, VOCAB, BLOCK), start + tl.arange(0, BLOCK)
        x = tl.where(x == x, x, INFINITY)
        later = (x < score) | ((x == score) & (at > token))
        better = later & ((x > best) | (where >= VOCAB))
        best, where = tl.where(better, x, best), tl.where(better, at, where)
    peak = tl.max(best)
    return peak, tl.min(tl.where(best == peak, where, VOCAB))


@triton.jit
def _mass(row, peak, scale, floor, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        x = _block(row, start, VOCAB, BLOCK)
        sums += tl.where(x >= floor, tl.exp2((x - peak) * scale), 0.0)
    return tl.sum(sums)


@triton.jit
def _floor(
    row, low, peak, scale, need, BY_MASS: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):
    """The largest score at and above which the count of tokens, or their mass, reaches `need`."""
    high = peak
    while low < high:  # Both ends move to scores that occur, so a few rounds isolate one.
        middle = low / 2 + high / 2
        middle = tl.where((low <= middle) & (middle < high), middle, low)
        sums = tl.zeros([BLOCK], tl.float32)
        above = tl.full([BLOCK], INFINITY, tl.float32)
        below = tl.full([BLOCK], -INFINITY, tl.float32)
        for start in range(0, VOCAB, BLOCK):
            x = _block(row, start, VOCAB, BLOCK)
            over = x > middle
            sums += tl.where(over, tl.exp2((x - peak) * scale) if BY_MASS else 1.0, 0.0)
            above = tl.minimum(above, tl.where(over, x, INFINITY))
            below = tl.maximum(below, tl.where(over, -INFINITY, x))
        if tl.sum(sums) >= need:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low


@triton.jit
def _choose(row, fields, rules, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    peak, token = _best_after(row, INFINITY, -1, VOCAB, BLOCK)
    temperature, finite = _float(rules + TEMPERATURE), tl.abs(peak) < INFINITY
    if finite & (temperature >= GREEDY_BELOW):
        scale, top_k = LOG2_E / temperature, tl.load(rules + TOP_K)
        top_p, min_p = _float(rules + TOP_P), _float(rules + MIN_P)
        floor = peak - 40 / scale  # All lighter tokens together weigh less than float32 can tell.
        if top_k > 0:
            floor = _floor(row, floor, peak, scale, top_k, False, VOCAB, BLOCK)
        if top_p < 1:
            need = top_p * _mass(row, peak, scale, floor, VOCAB, BLOCK)
            floor = _floor(row, floor, peak, scale, need, True, VOCAB, BLOCK)
        if min_p > 0:
            floor = tl.maximum(floor, tl.minimum(peak + tl.log2(min_p) / scale, peak))
        left, start = _float(fields + UNIFORM) * _mass(row, peak, scale, floor, VOCAB, BLOCK), 0
        while (left >= 0) & (start < VOCAB):  # If rounding leaves some over, the best one stands.
            x = _block(row, start, VOCAB, BLOCK)
            weights = tl.where(x >= floor, tl.exp2((x - peak) * scale), 0.0)
            total = tl.sum(weights)
            if total > left:
                reached = (tl.cumsum(weights, 0) > left) & (weights > 0)
                found = tl.min(tl.where(reached, start + tl.arange(0, BLOCK), VOCAB))
                token = tl.where(found < VOCAB, found, token)
            left -= total
            start += BLOCK
    return tl.where(finite, token, NO_TOKEN)


@triton.jit
def choose_tokens(logits, scores, rows, resident, chosen, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Applies temperature, top_k, top_p and min_p, and draws. Each row takes its draft as right."""
    fields = rows + tl.program_id(0) * ROW_FIELDS
    if tl.load(fields + RULES) < 0:
        return
    rules, offset = resident + tl.load(fields + RULES), tl.program_id(0).to(tl.int64) * VOCAB
    if _is_edited(fields, rules):
        token = _choose(scores + offset, fields, rules, VOCAB, BLOCK)
    else:
        token = _choose(logits + offset, fields, rules, VOCAB, BLOCK)
    tl.store(chosen + tl.program_id(0), token)


@triton.jit
def report_tokens(
    logits,
    rows,
    resident,
    inputs,
    chosen,
    results,  # A token for each program, and then LOGPROB_FIELDS words for each.
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Checks drafts, and gives the log probabilities that the rules ask for."""
    program = tl.program_id(0)
    fields = rows + program * ROW_FIELDS
    if tl.load(fields + RULES) < 0:
        return
    token, latest = tl.load(chosen + program), inputs + tl.load(fields + INPUT_ROW)
    for back in range(tl.load(fields + DEPTH)):
        accepted = tl.load(latest - back) == tl.load(chosen + program - 1 - back)
        token = tl.where(accepted, token, DISCARDED)
    tl.store(results + program, token)

    count = tl.load(resident + tl.load(fields + RULES) + TOP_LOGPROBS)
    if (token >= 0) & (count >= 0):
        row = logits + program.to(tl.int64) * VOCAB
        output = results + tl.num_programs(0) + program * LOGPROB_FIELDS
        score, best = _best_after(row, INFINITY, -1, VOCAB, BLOCK)
        total = score + tl.log(_mass(row, score, LOG2_E, -INFINITY, VOCAB, BLOCK))
        tl.store(output, (tl.load(row + token).to(tl.float32) - total).to(tl.int32, bitcast=True))
        for rank in range(count):
            if rank > 0:
                score, best = _best_after(row, score, best, VOCAB, BLOCK)
            tl.store(output + 1 + 2 * rank, best)
            tl.store(output + 2 + 2 * rank, (score - total).to(tl.int32, bitcast=True))
