"""Finds, in what a program printed before it exited, the line that says why."""

import re
from collections.abc import Iterator, Sequence

# What vLLM, SGLang and llama.cpp put before a line: a process, a level, a time, a source file.
_PREFIX = re.compile(
    r"(?:\(\w+ pid=\d+\) )*(?:\[rank\d+\]: ?)?"
    r"(?:[A-Z]+ [\d-]+ [\d:]+ \[[^\]]+\] ?|\[[\d-]+ [\d:.]+[\w ]*\] |[\d.]+ E )?"
)
_WARNING = re.compile(r"Warning\b|\bWARN|\bwarn(?:ing)?[:(]|\[W\d|^[\d.]+ W ")
_EXCEPTION = re.compile(r"(?:\w+\.)*\w*(?:Error|Exception)(?:: .*|$)")
_ERROR = re.compile(r"^[\d.]+ E |\b(?:[Ee]rror|ERROR|[Ff]atal|FATAL)\b|GGML_ASSERT|what\(\):")
_IGNORED = re.compile(r"Exception ignored|Error in atexit")  # Python's, while it shuts down
# What one process raises because another has died. It is the cause only if nothing else was said.
_CONSEQUENCE = re.compile(
    r"root cause|stack trace|scheduler died|^EOFError|^BrokenPipeError|CancelledError"
    r"|Connection (?:closed|reset) by peer|^RuntimeError: cancelled$"
)
_SAYS_MORE_BELOW = re.compile(r"validation errors? for \w+$|:$")
_PYDANTIC_TAIL = re.compile(r" \[type=\w+, input_value=.*")

# torch may only warn of these, and then fail in words that hide them.
_UNUSABLE_GPU = {
    r"NVIDIA driver on your system is too old|CUDA driver version is insufficient": (
        "The NVIDIA driver is too old for this program's CUDA. Update it (CUDA 13 needs 580 or "
        "later), or install the program's build for CUDA 12."
    ),
    r"no kernel image is available": (
        "This build has no kernels for the GPU (CUDA 13 needs compute capability 7.5 or later). "
        "Install a build of the program that supports the card."
    ),
}


def exit_cause(lines: Sequence[str]) -> str:
    """Python's last exception of its own, or else the first error, which later ones follow from.

    Empty if there is neither: a program that is killed says nothing of it.
    """
    for symptom, explanation in _UNUSABLE_GPU.items():
        if any(re.search(symptom, line) for line in lines):
            return explanation
    lines = [line for line in lines if not _WARNING.search(line)]
    exceptions = list(_exceptions([_without_prefix(line) for line in lines]))
    causes = [each for each in exceptions if not _CONSEQUENCE.search(each)]
    if causes:
        return causes[-1]
    if exceptions:
        return exceptions[-1]
    return next((_without_prefix(line) for line in lines if _ERROR.search(line)), "")


def _exceptions(lines: Sequence[str]) -> Iterator[str]:
    """Each in one line. One without a message is given the statement that raised it."""
    is_ignored = False
    for number, line in enumerate(lines):
        is_ignored = is_ignored or bool(_IGNORED.search(line))
        if not _EXCEPTION.match(line):
            continue
        if is_ignored:
            is_ignored = False
        elif _SAYS_MORE_BELOW.search(line):
            below = [each.strip() for each in lines[number + 1 : number + 3] if "://" not in each]
            yield _PYDANTIC_TAIL.sub("", " ".join([f"{line.rstrip(':')}:", *below]))
        elif ":" in line:
            yield line
        else:
            above = [each.strip() for each in lines[:number][-2:] if each.strip(" ^~")]
            yield f"{line}, at `{above[-1]}`" if above else line


def _without_prefix(line: str) -> str:
    return _PREFIX.sub("", line, count=1)
