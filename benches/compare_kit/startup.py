"""The cases that launch a broker: time to be ready, empty and after kill -9, and idle memory."""

import os
import socket
import struct
import tempfile
import time
from pathlib import Path

from . import script
from .brokers import Broker, launched, started
from .results import Run

TOPIC = b"restart"
MESSAGE_BYTES = 1024
WAIT_SECONDS_MAX = 300
IDLE_SECONDS = 3


def end_offsets(broker: Broker, partitions: int) -> list[int] | None:
    """One ListOffsets request, at version 1. None if any partition answers with an error."""
    request = struct.pack(">hhih", 2, 1, 0, -1) + struct.pack(">iih", -1, 1, len(TOPIC)) + TOPIC
    request += struct.pack(">i", partitions)
    request += b"".join(struct.pack(">iq", index, -1) for index in range(partitions))
    with socket.create_connection(("127.0.0.1", broker.port), WAIT_SECONDS_MAX) as connection:
        connection.sendall(struct.pack(">i", len(request)) + request)
        stream = connection.makefile("rb")
        response = stream.read(int.from_bytes(stream.read(4)))
    answers = sorted(struct.iter_unpack(">ihqq", response[14 + len(TOPIC) :]))
    if len(answers) != partitions:
        raise broker.failure("did not answer for every partition")
    return None if any(answer[1] for answer in answers) else [answer[3] for answer in answers]


def await_messages(broker: Broker, partitions: int, messages: float, pause: float) -> list[int]:
    """The end offsets, once all can be fetched and they add up to `messages`."""
    deadline = time.monotonic() + WAIT_SECONDS_MAX
    while time.monotonic() < deadline:
        ends = end_offsets(broker, partitions)
        if ends and sum(ends) >= messages:
            return ends
        time.sleep(pause)
    raise broker.failure(f"was still short of {messages:,.0f} messages, or of partitions")


def evict(directory: Path) -> None:
    # Dirty pages cannot be dropped.
    os.sync()
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(case: str, name: str, millrun: Path, scratch: Path, smoke: bool) -> Run:
    if case == "start":
        return {"ready_seconds": _start(name, millrun, scratch / f"start-{name}")}
    with tempfile.TemporaryDirectory(dir=scratch) as home:
        if case == "idle":
            return {"idle_resident_bytes": _idle(name, millrun, Path(home))}
        payload_bytes, partitions = (10**7, 10) if smoke else (10**10, 1000)
        return {"ready_seconds": _restart(name, millrun, Path(home), payload_bytes, partitions)}


def _start(name: str, millrun: Path, home: Path) -> float:
    """`home` is kept from round to round, since making a data directory is not part of a start."""
    if not home.exists():
        home.mkdir()
        _start(name, millrun, home)
    evict(home)
    began = time.monotonic()
    with launched(name, millrun, home, []) as broker:
        broker.await_port()
        end_offsets(broker, 1)
        seconds = time.monotonic() - began
        broker.process.terminate()
        broker.process.wait(WAIT_SECONDS_MAX)
    return seconds


def _idle(name: str, millrun: Path, home: Path) -> int:
    with started(name, millrun, home, []) as broker, broker.turn():
        time.sleep(IDLE_SECONDS)
        return broker.resident_bytes()


def _restart(name: str, millrun: Path, home: Path, payload_bytes: int, partitions: int) -> float:
    with launched(name, millrun, home, []) as broker:
        broker.await_port()
        end_offsets(broker, 1)
        flags = f"--topic={TOPIC.decode()} --partitions={partitions} --size={MESSAGE_BYTES}"
        flags += f" --batch=64KiB --duration=1h --bytes={payload_bytes + 4 * 10**9}"
        with script.load(millrun, broker, flags):
            before = await_messages(broker, partitions, payload_bytes / MESSAGE_BYTES, 0.1)
            broker.process.kill()

    evict(broker.directory)
    began = time.monotonic()
    with launched(name, millrun, home, []) as broker:
        broker.await_port()
        after = await_messages(broker, partitions, 0, 0.02)
        seconds = time.monotonic() - began
        if any(end < earlier for end, earlier in zip(after, before, strict=True)):
            raise broker.failure("lost messages")
    return seconds
