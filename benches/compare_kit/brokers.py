"""Starts the brokers, lets one run at a time, and ends them.

A broker is started once and frozen between its turns, so a JVM keeps its compiled code and takes
no CPU from the others.
"""

import json
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LABELS = {"millrun": "Millrun", "kafka": "Kafka", "kafka-sync": "Kafka, syncing"}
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
    """Ends the comparison with a message."""


@dataclass
class Broker:
    name: str
    process: subprocess.Popen[bytes]
    directory: Path
    log: Path
    port: int
    io: str | None = None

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
        self.process.send_signal(signal.SIGCONT)
        try:
            yield
            self._await_deletion()
        finally:
            self.process.send_signal(signal.SIGSTOP)

    def failure(self, what: str) -> Failed:
        tail = self.log.read_text(errors="replace").splitlines()[-15:]
        return Failed("\n".join([f"{LABELS[self.name]}: {what}", "The end of its log:", *tail]))

    def _await_deletion(self) -> None:
        """Kafka answers a deletion first and removes the files later."""
        deadline = time.monotonic() + DELETE_SECONDS_MAX
        while any(self.directory.glob("logs/millrun-bench-*")) and time.monotonic() < deadline:
            time.sleep(0.1)


@contextmanager
def started(name: str, millrun: Path, scratch: Path, properties: list[str]) -> Iterator[Broker]:
    """A broker that is ready, and frozen. `properties` are for Kafka."""
    syncing = ["log.flush.interval.messages=1"] if name == "kafka-sync" else []
    with launched(name, millrun, scratch, [*KAFKA_PROPERTIES, *syncing, *properties]) as broker:
        with broker.turn():
            broker.await_port()
            if broker.process.stdout:
                broker.io = json.loads(broker.process.stdout.readline())["io"]
        yield broker


@contextmanager
def launched(name: str, millrun: Path, scratch: Path, properties: list[str]) -> Iterator[Broker]:
    """A broker that has only just been started, on what `scratch` holds. It ends by SIGKILL."""
    directory, log, port = scratch / name, scratch / f"{name}.log", _free_port()
    command: list[str | Path]
    if name == "millrun":
        command = [millrun, "serve", "--json", "--data-dir", directory]
        command += ["--kafka", f"127.0.0.1:{port}", "--amqp", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    else:
        command = [ROOT / "benches/peers/kafka", directory, str(port), *properties]
    with log.open("wb") as sink:
        stdout = subprocess.PIPE if name == "millrun" else sink
        # In a session of its own, it does not see Ctrl-C, and ends only when we end it.
        process = subprocess.Popen(command, stdout=stdout, stderr=sink, start_new_session=True)
    with process:
        try:
            yield Broker(name, process, directory, log, port)
        finally:
            process.kill()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
