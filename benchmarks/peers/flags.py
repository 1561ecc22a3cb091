"""The flags that name the peers of a benchmark, and the code that starts those peers."""

import argparse
import shlex
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.peers.gguf_file import write_gguf
from benchmarks.peers.servers import llama_server, vllm
from replay.client import Target
from workers.machine.devices import count_cores


def add_peer_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--vllm", type=Path, help="the executable")
    parser.add_argument("--vllm-flags", default="--dtype=bfloat16")
    parser.add_argument("--llama-server", type=Path, help="the executable, built for this CPU")
    parser.add_argument("--llama-flags", default="--flash-attn off")


def start_vllm(stack: ExitStack, flags: argparse.Namespace, model: Path) -> dict[str, Target]:
    if not flags.vllm:
        return {}
    more = shlex.split(flags.vllm_flags)
    peer = stack.enter_context(vllm(flags.vllm, model, scratch(stack), count_cores(), *more))
    return {"vLLM": Target(peer.url, model="smol")}


def start_llama(
    stack: ExitStack,
    flags: argparse.Namespace,
    model: Path,
    gguf_type: str,
    slots: int,
    window: int,
) -> dict[str, Target]:
    if not flags.llama_server:
        return {}
    folder = scratch(stack)
    gguf = write_gguf(model, folder / "model.gguf", gguf_type)
    more = ["--parallel", slots, "--ctx-size", slots * window, *shlex.split(flags.llama_flags)]
    peer = stack.enter_context(llama_server(flags.llama_server, gguf, folder, count_cores(), *more))
    return {f"llama.cpp {gguf_type}": Target(peer.url)}


def scratch(stack: ExitStack) -> Path:
    return Path(stack.enter_context(tempfile.TemporaryDirectory()))
