"""Lay a step's draws out for the sampling kernels, launch those, and read what they give."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from ace_kernels.batch import Indices, places_in_runs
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
    lengths = np.array([len(draw.latest) for draw in draws], np.int32)
    uniforms = [uniform for draw in draws for uniform in draw.uniforms]
    if not lengths.sum() == len(uniforms) == len(input_rows) <= MAX_ROWS:
        raise ValueError(f"Draws must cover a step's rows of logits, which are {MAX_ROWS} at most.")
    fields, starts = np.zeros((len(draws), ROW_FIELDS), np.int32), []
    for index, draw in enumerate(draws):
        rules = draw.rules
        start = resident.find(rules.key)
        starts.append(
            resident.put(rules.key, _words(rules, vocab_size)) if start is None else start
        )
        if rules.masked:
            fields[index, kernels.MASK.value] = 1
        if rules.penalised:
            history = _counted_tokens(draw)
            fields[index, kernels.HISTORY.value] = resident.put(("history", rules.key), history)
            fields[index, kernels.HISTORY_LENGTH.value] = len(history)
    fields[:, kernels.RULES.value] = starts
    fields[:, kernels.OUTPUTS.value] = [draw.outputs for draw in draws]

    rows = fields.repeat(lengths, axis=0)
    depths = places_in_runs(lengths)
    masked = rows[:, kernels.MASK.value]
    rows[:, kernels.MASK.value] = masked.cumsum() * masked - 1
    rows[:, kernels.OUTPUTS.value] += depths
    rows[:, kernels.DEPTH.value] = depths
    rows[:, kernels.INPUT_ROW.value] = input_rows
    rounded = np.minimum(uniforms, _BELOW_ONE).astype(np.float32)
    rows[:, kernels.UNIFORM.value] = rounded.view(np.int32)
    return rows


def _counted_tokens(draw: Draw) -> Indices:
    """The earlier tokens that the draw's penalties count."""
    if draw.rules.params.repetition_penalty != 1:
        return draw.earlier
    return draw.earlier[len(draw.earlier) - max(draw.outputs - 1, 0) :]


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
