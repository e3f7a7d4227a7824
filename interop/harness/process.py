"""Running programs and waiting for things. Every wait has a limit, and a failure says why.

The benchmarks use this without the clients installed, so it imports only the standard library.
"""

import json
import random
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[2]
CLIENTS = ROOT / "interop/clients"
KAFKA_TOOL = ROOT / "benches/peers/kafka-tool"
# Only a broken run waits this long, so it is generous enough for a busy machine.
PATIENCE_SECONDS = 90

Command = Sequence[str | Path]
T = TypeVar("T")


def run(*command: str | Path, stdin: str = "", status: int = 0) -> str:
    """Run a program to its end, insist on its exit status and return its standard output."""
    done = subprocess.run(
        command, input=stdin.encode(), capture_output=True, timeout=PATIENCE_SECONDS, check=False
    )
    assert done.returncode == status, (
        f"{' '.join(map(str, command))} ended with status {done.returncode}\n"
        + (done.stdout[-2000:] + done.stderr[-4000:]).decode(errors="replace")
    )
    return done.stdout.decode()


def wait_for(what: str, probe: Callable[[], T | None]) -> T:
    """Return the first true value of `probe`."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := probe()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return found


def build_millrun(*flags: str) -> Path:
    command = ["cargo", "build", "--bin=millrun", "--message-format=json-render-diagnostics"]
    messages = map(json.loads, subprocess.check_output([*command, *flags], cwd=ROOT).splitlines())
    return next(Path(message["executable"]) for message in messages if message.get("executable"))


def free_port(among: range = range(20000, 30000), also: tuple[int, ...] = ()) -> int:
    """A port below the ephemeral range, where no client can take it while the broker is down.

    The ports at each distance in `also` above it are free too.
    """
    while True:
        port = random.choice(among)
        try:
            for distance in (0, *also):
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port + distance))
        except OSError:
            continue
        return port


def free_rabbitmq_port() -> int:
    """Erlang takes two more ports, which must be below the ephemeral range too."""
    return free_port(range(10000, 12000), also=(20000, 20001))


class Process:
    """A program in the background, whose standard error is kept to explain a failure."""

    def __init__(self, command: Command, stdout: int = subprocess.PIPE) -> None:
        self.name = " ".join(map(str, command))
        self.stderr = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=stdout, stderr=self.stderr, encoding="utf-8"
        )

    def complaints(self) -> str:
        self.stderr.seek(0)
        return f"--- {self.name}\n{self.stderr.read()[-1500:].decode(errors='replace')}"

    def check_running(self) -> None:
        status = self.child.poll()
        assert status is None, f"ended with status {status}\n{self.complaints()}"

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()

    def terminate(self) -> None:
        """Send SIGTERM and insist on a clean exit."""
        self.child.terminate()
        status = self.child.wait(PATIENCE_SECONDS)
        assert status == 0, f"status {status} after SIGTERM\n{self.complaints()}"
