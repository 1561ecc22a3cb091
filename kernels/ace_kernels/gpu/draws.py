"""Lay a step's draws out for the sampling kernels, launch those, and read what they give."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from ace_kernels.batch import Indices
from ace_kernels.gpu import sampling as kernels
from ace_kernels.gpu.resident import ResidentArrays
from ace_kernels.sampling import Draw, LogProbabilities, Rules

MAX_ROWS = 4096  # Of logits in one step.
ROW_FIELDS, LOGPROB_FIELDS = kernels.ROW_FIELDS.value, kernels.LOGPROB_FIELDS.value
_BLOCK, _WARPS = 4096, 16
_REGISTERS = 128  # Left to choose, ptxas spills to fit in more programs.
_BELOW_ONE = 1 - 2**-24  # The largest such float32.


def describe_rows(
    draws: Sequence[Draw], input_rows: Indices, resident: ResidentArrays, vocab_size: int
) -> Indices:
    """[rows, ROW_FIELDS]. `input_rows` says where among the step's tokens each row's own is."""
    fields: list[int] = []
    uniforms: list[float] = []
    masks = 0
    for draw in draws:
        rules, history, length = draw.rules, 0, 0
        start = resident.find(rules.key)
        if start is None:
            start = resident.put(rules.key, _words(rules, vocab_size))
        if rules.penalised:
            counts_prompt = rules.params.repetition_penalty != 1
            length = len(draw.earlier) if counts_prompt else max(draw.outputs - 1, 0)
            history = resident.put(
                ("history", rules.key), draw.earlier[len(draw.earlier) - length :]
            )
        for depth in range(len(draw.latest)):
            mask = masks if rules.masked else -1
            fields += start, history, length, draw.outputs + depth, 0, depth, mask, 0
            masks += rules.masked
        uniforms += draw.uniforms
    rows = np.array(fields, np.int32).reshape(-1, ROW_FIELDS)
    if not len(rows) == len(uniforms) == len(input_rows) <= MAX_ROWS:
        raise ValueError(f"Draws must cover a step's rows of logits, which are {MAX_ROWS} at most.")
    rows[:, kernels.INPUT_ROW.value] = input_rows
    rounded = np.minimum(uniforms, _BELOW_ONE).astype(np.float32)
    rows[:, kernels.UNIFORM.value] = rounded.view(np.int32)
    return rows


def _words(rules: Rules, vocab_size: int) -> Indices:
    params, named = rules.params, np.concatenate([rules.biased, rules.end_tokens])
    if len(named) and not 0 <= named.min() <= named.max() < vocab_size:
        raise ValueError(f"Biased tokens and end tokens must lie between 0 and {vocab_size - 1}.")
    most_biases, most_top = kernels.MAX_BIASES.value, kernels.MAX_TOP.value
    if len(rules.biased) > most_biases or (params.top_logprobs or 0) > most_top:
        raise ValueError(f"A draw takes {most_biases} biases and {most_top} top tokens at most.")
    filters = params.temperature, params.top_p, params.min_p
    penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty
    integers = (
        params.top_k if 0 < params.top_k < vocab_size else 0,
        params.min_tokens,
        -1 if params.top_logprobs is None else min(params.top_logprobs, vocab_size),
        rules.penalised,
        len(rules.biased),
        len(rules.end_tokens),
    )
    floats = np.array([*filters, *penalties], np.float32).view(np.int32)
    parts = floats, integers, rules.biased, rules.biases.view(np.int32), rules.end_tokens
    return np.concatenate(parts, dtype=np.int32)


def launch_sampling(
    logits: Tensor, rows: Tensor, inputs: Tensor, resident: Tensor, masks: Tensor, results: Tensor
) -> None:
    """Nothing here reads a value, so a graph can replay it."""
    vocab_size, grid = logits.shape[1], (len(rows),)
    sizes = {
        "VOCAB": vocab_size,
        "BLOCK": min(_BLOCK, next_power_of_2(vocab_size)),
        "num_warps": _WARPS,
        "maxnreg": _REGISTERS,
    }
    scores, chosen = torch.empty_like(logits, dtype=torch.float32), rows.new_empty(len(rows))
    kernels.edit_scores[grid](logits, scores, rows, resident, inputs, masks, **sizes)
    kernels.choose_tokens[grid](logits, scores, rows, resident, chosen, **sizes)
    kernels.report_tokens[grid](logits, rows, resident, inputs, chosen, results, **sizes)


def top_counts(draws: Sequence[Draw], vocab_size: int) -> dict[int, int]:
    """For each row that gets log probabilities, the number of top tokens."""
    counts: dict[int, int] = {}
    row = 0
    for draw in draws:
        if (count := draw.rules.params.top_logprobs) is not None:
            counts |= dict.fromkeys(range(row, row + len(draw.latest)), min(count, vocab_size))
        row += len(draw.latest)
    return counts


def read_logprobs(words: Indices, count: int) -> LogProbabilities:
    """From one row's LOGPROB_FIELDS words."""
    used = words[: 1 + 2 * count]
    sampled, *values = used[::2].view(np.float32).tolist()
    return LogProbabilities(sampled, tuple(zip(used[1::2].tolist(), values, strict=True)))
