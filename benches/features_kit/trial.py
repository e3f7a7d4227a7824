"""One case at one size: its broker, its clock and its check."""

import ctypes
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from compare_kit.brokers import Failed

from harness.broker import Millrun

RESTING_SHARE, REST_SAMPLE_SECONDS, REST_SAMPLES_MAX = 0.05, 0.05, 40


@dataclass
class Measure:
    units: int
    seconds: float
    broker_seconds: float | None
    """CPU time; none if the case runs no broker."""
    client_seconds: float


@dataclass
class Trial:
    binary: Path
    directory: Path
    size: int
    stack: ExitStack
    broker: Millrun | None = None
    measure: Measure | None = None

    def serve(self, *flags: str | Path) -> Millrun:
        # Otherwise a consumer's time is mostly a three-second timer.
        more = ["--group-initial-delay=0s", *flags]
        self.broker = Millrun(self.binary, self.directory / "data", False, more)
        self.stack.callback(self.broker.kill)
        return self.broker

    def lines(self) -> list[str]:
        """`size` different values of 100 bytes, in ascending order."""
        return [f"{number:0100}" for number in range(self.size)]

    @contextmanager
    def timed(self, units: int | None = None) -> Iterator[None]:
        """Times the block, which does `units` of work, or else `size`."""
        before = self._broker_seconds_at_rest()
        client, began = _client_seconds(), time.perf_counter()
        yield
        seconds, client = time.perf_counter() - began, _client_seconds() - client
        after = self._broker_seconds_at_rest()
        spent = None if before is None or after is None else after - before
        self.measure = Measure(units or self.size, seconds, spent, client)

    def _broker_seconds_at_rest(self) -> float | None:
        """Waits first, so that work which the broker puts off is charged to what caused it."""
        if not self.broker:
            return None
        self.broker.process.check_running()
        # /proc counts in ticks of 10 ms, which is all that some of the small sizes take.
        clock = ctypes.c_int()
        if ctypes.CDLL(None).clock_getcpuclockid(
            self.broker.process.child.pid, ctypes.byref(clock)
        ):
            raise Failed("the broker's CPU clock cannot be read")
        now = time.clock_gettime(clock.value)
        for _ in range(REST_SAMPLES_MAX):
            time.sleep(REST_SAMPLE_SECONDS)
            before, now = now, time.clock_gettime(clock.value)
            if now - before < RESTING_SHARE * REST_SAMPLE_SECONDS:
                break
        return now


@dataclass
class Case:
    name: str
    work: Callable[[Trial], None]
    size: int
    smoke_size: int
    noun: str = "message"
    """What the size counts."""
    unit: str = ""
    """What the work is counted in, if that is something else."""


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise Failed(f"{what}: found {found!r:.200}, and expected {wanted!r:.200}")


def text(lines: list[str]) -> str:
    return "\n".join(lines) + "\n"


def _client_seconds() -> float:
    """The CPU time of this script, and of the commands that it has waited for."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime
