"""What the benchmark scripts share: their flags, their binary, their results, and how they end."""

import argparse
import json
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.process import build_millrun

from .brokers import Broker, Failed


class Late(Exception):
    """A trial has used up its time."""


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    made.add_argument("--binary", type=Path, help="a millrun to use instead of building one")
    made.add_argument(
        "--scratch", type=Path, default=Path("/var/tmp"), help="where the data goes (/var/tmp)"
    )
    return made


def binary(options: argparse.Namespace) -> Path:
    return (options.binary or build_millrun("--release")).resolve(strict=True)


def run(work: Callable[[argparse.Namespace], None], options: argparse.Namespace) -> int:
    """The exit status. Signals unwind `work`, so that it removes its brokers and their data."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        work(options)
    except (Failed, OSError, subprocess.SubprocessError) as error:
        print(f"{Path(sys.argv[0]).name}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


@contextmanager
def load(millrun: Path, broker: Broker, flags: str) -> Iterator[subprocess.Popen[bytes]]:
    """`millrun bench` in the background. It leaves its topic, and prints its report to a pipe."""
    command = [str(millrun), "bench", "--json", "--keep", "--warmup=0s", "--kafka", broker.address]
    with subprocess.Popen(command + flags.split(), stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """Raises `Late` in the block if it is still running after `seconds`."""

    def interrupt(*_: object) -> None:
        raise Late(f"did not end in {seconds:.0f} s")

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.001))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def save(path: Path, results: object) -> None:
    """As JSON. An interruption leaves the earlier file whole."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(results, indent=1) + "\n")
    partial.replace(path)
