"""Reads one rank's KV events from its ZeroMQ sockets, in order and with none missing."""

import asyncio
import json
from collections.abc import AsyncIterator
from pathlib import Path

import zmq
from zmq.asyncio import Context, Socket

from workers.kv_events.wire import EventsLost

# The sockets are files in the engine's working directory, which only the worker's user can open.
# vLLM gives each data-parallel rank its own only if the name holds "inproc", and otherwise fails.
_EVENTS, _REPLAY = "kv-events.inproc", "kv-replay.inproc"
_RANK_SUFFIX = "_dp"

BUFFERED_STEPS = 4_000  # what the engine keeps for a replay
QUEUED_STEPS = 1_000  # at each end of the socket; the engine drops what does not fit
IDLE_SECONDS = 2.0  # a dropped last step leaves no gap, so a silent engine is asked for a replay
REPLAY_SECONDS = 10.0


def publisher_config(**own: object) -> str:
    """The value of `--kv-events-config`, with the settings that only one engine has."""
    addresses = {"endpoint": f"ipc://{_EVENTS}", "replay_endpoint": f"ipc://{_REPLAY}"}
    limits = {"buffer_steps": BUFFERED_STEPS, "hwm": QUEUED_STEPS}
    return json.dumps({"publisher": "zmq", **addresses, **limits, **own})


def ranks_in(folder: Path) -> list[int]:
    """The ranks that publish in an engine's working directory."""
    suffixes = (path.name.partition(_RANK_SUFFIX)[2] for path in folder.glob(f"{_EVENTS}*"))
    return sorted(int(suffix or 0) for suffix in suffixes)


class Subscription:
    def __init__(self, context: Context, folder: Path, rank: int) -> None:
        suffix = f"{_RANK_SUFFIX}{rank}" if rank else ""
        self._context = context
        self._events_address = f"ipc://{folder / _EVENTS}{suffix}"
        self._replay_address = f"ipc://{folder / _REPLAY}{suffix}"
        self._expected = 0

    async def payloads(self) -> AsyncIterator[bytes]:
        """Every step's payload since the engine started. Raises EventsLost."""
        with self._connect(zmq.SUB, self._events_address, QUEUED_STEPS) as socket:
            socket.subscribe(b"")
            while True:
                step = await _receive(socket, IDLE_SECONDS)
                while step is None or step[0] > self._expected:
                    before = self._expected
                    async for payload in self._replay():
                        yield payload
                    if step is None:
                        break
                    if self._expected == before:
                        raise EventsLost("it did not repeat the KV events that were lost")
                if step and step[0] == self._expected:
                    self._expected += 1
                    yield step[1]

    async def _replay(self) -> AsyncIterator[bytes]:
        """The steps from the expected one on. A long replay may itself drop some, and end early."""
        first = self._expected
        with self._connect(zmq.DEALER, self._replay_address, BUFFERED_STEPS + 1) as socket:
            await socket.send_multipart([b"", first.to_bytes(8, "big")])
            while step := await _receive(socket, REPLAY_SECONDS):
                sequence, payload = step
                if sequence > self._expected == first:
                    raise EventsLost("more KV events were lost than it keeps")
                if sequence != self._expected:  # -1 ends a replay
                    return
                self._expected += 1
                yield payload

    def _connect(self, kind: int, address: str, queued_steps: int) -> Socket:
        socket = self._context.socket(kind)
        socket.linger, socket.rcvhwm = 0, queued_steps
        socket.connect(address)
        return socket


async def _receive(socket: Socket, seconds: float) -> tuple[int, bytes] | None:
    """A step's sequence number and payload, or None after a silence."""
    await asyncio.sleep(0)  # a backlog must not hold up the worker's heartbeat
    if not await socket.poll(round(seconds * 1000)):
        return None
    *_, sequence, payload = await socket.recv_multipart()
    return int.from_bytes(sequence, "big", signed=True), payload
