"""Starts the brokers, lets one run at a time, and ends them.

A broker is started once and frozen between its turns, so a JVM keeps its compiled code and takes
no CPU from the others.
"""

import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.process import ROOT, free_rabbitmq_port

LABELS = {"millrun": "Millrun", "kafka": "Kafka", "kafka-sync": "Kafka, syncing"}
LABELS |= {"rabbitmq": "RabbitMQ, classic", "rabbitmq-quorum": "RabbitMQ, quorum"}
SYNCING = ("millrun", "kafka-sync", "rabbitmq-quorum")
START_SECONDS_MAX = 120
DELETE_SECONDS_MAX = 20

# None of these is on the path of a message.
KAFKA_PROPERTIES = [
    # A frozen broker must not be taken for dead.
    "broker.session.timeout.ms=3600000",
    # A run's files must be gone before the next run, not a minute into it.
    "log.initial.task.delay.ms=0",
    "log.segment.delete.delay.ms=500",
    # Otherwise a rebalance measures a three-second timer.
    "group.initial.rebalance.delay.ms=0",
]


class Failed(Exception):
    """Ends a run, or the script, with a message."""


@dataclass
class Broker:
    name: str
    process: subprocess.Popen[bytes]
    directory: Path
    log: Path
    port: int
    pid: int
    """The broker itself, which for RabbitMQ is not the script that started it."""
    amqp: str = ""
    ready: dict[str, Any] = field(default_factory=dict)
    """What Millrun printed when it was ready."""

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    def await_port(self) -> None:
        deadline = time.monotonic() + START_SECONDS_MAX
        while self.process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.005)
        raise self.failure("did not start")

    @contextmanager
    def turn(self) -> Iterator[None]:
        self.send_signal(signal.SIGCONT)
        try:
            # The peak of resident memory starts again from here.
            Path(f"/proc/{self.pid}/clear_refs").write_text("5")
            yield
            self._await_deletion()
        finally:
            self.send_signal(signal.SIGSTOP)

    def resident_bytes(self) -> int:
        pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE")

    def send_signal(self, number: int) -> None:
        if self.process.poll() is None:
            os.kill(self.pid, number)

    def failure(self, what: str) -> Failed:
        tail = self.log.read_text(errors="replace").splitlines()[-15:]
        return Failed("\n".join([f"{LABELS[self.name]}: {what}", "The end of its log:", *tail]))

    def _await_deletion(self) -> None:
        """Kafka and Millrun answer a deletion first and remove the files later."""
        partitions = "logs/[0-9][0-9][0-9]*" if self.name == "millrun" else "logs/millrun-bench-*"
        deadline = time.monotonic() + DELETE_SECONDS_MAX
        while any(self.directory.glob(partitions)) and time.monotonic() < deadline:
            time.sleep(0.1)


@contextmanager
def started(name: str, millrun: Path, scratch: Path, properties: list[str]) -> Iterator[Broker]:
    """A broker that is ready, and frozen. `properties` are for Kafka."""
    syncing = ["log.flush.interval.messages=1"] if name == "kafka-sync" else []
    with launched(name, millrun, scratch, [*KAFKA_PROPERTIES, *syncing, *properties]) as broker:
        broker.await_port()
        if broker.process.stdout:
            broker.ready = json.loads(broker.process.stdout.readline())
            broker.amqp = broker.ready["amqp"]
        elif name.startswith("rabbitmq"):
            broker.pid = int((broker.directory / "rabbitmq.pid").read_text())
            broker.amqp = broker.address
        broker.send_signal(signal.SIGSTOP)
        yield broker


@contextmanager
def launched(name: str, millrun: Path, scratch: Path, properties: list[str]) -> Iterator[Broker]:
    """A broker that has only just been started, on what `scratch` holds. It ends by SIGKILL."""
    directory, log, port = scratch / name, scratch / f"{name}.log", free_rabbitmq_port()
    command: list[str | Path]
    if name == "millrun":
        command = [millrun, "serve", "--json", "--data-dir", directory]
        command += ["--kafka", f"127.0.0.1:{port}", "--amqp", "127.0.0.1:0"]
        command += ["--http", "127.0.0.1:0", "--group-initial-delay", "0s"]
    elif name.startswith("rabbitmq"):
        command = [ROOT / "benches/peers/rabbitmq", directory, str(port)]
    else:
        command = [ROOT / "benches/peers/kafka", directory, str(port), *properties]
    with log.open("wb") as sink:
        stdout = subprocess.PIPE if name == "millrun" else sink
        # In a session of its own, it does not see Ctrl-C, and ends only when we end it.
        process = subprocess.Popen(command, stdout=stdout, stderr=sink, start_new_session=True)
    with process:
        try:
            yield Broker(name, process, directory, log, port, process.pid)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
