"""The cases that `millrun bench` drives. It keeps the time, and reads back what it wrote."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from harness.process import run

from .trial import Case, Measure, Trial

CERTIFICATE = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench"
    " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
)


def checked(trial: Trial, *words: str | Path) -> dict[str, Any]:
    """A failed check is a failed command. A broker of its own goes into TMPDIR."""
    command = ["env", f"TMPDIR={trial.directory}", str(trial.binary), "bench", "--json"]
    report: dict[str, Any] = json.loads(run(*command, *words, "--warmup=0s"))
    return report


def measure(trial: Trial, report: dict[str, Any], seconds: float) -> None:
    cpu = report["cpu"]
    trial.measure = Measure(
        report["produce"]["messages"], seconds, cpu["broker_seconds"], cpu["generator_seconds"]
    )


def bench(trial: Trial, *words: str | Path) -> None:
    report = checked(trial, *words, "--duration=60s")
    measure(trial, report, report["seconds"] or report["consume"]["seconds"])


def load(trial: Trial, *, amqp: bool, size: int, words: str, serve: str, tls: bool) -> None:
    """Messages of `size` bytes are written and read at once. `serve` has the broker's flags."""
    flags, client = serve.split(), words.split()
    if tls:
        key, certificate = trial.directory / "key.pem", trial.directory / "certificate.pem"
        run(*CERTIFICATE.split(), "-keyout", key, "-out", certificate)
        flags += [f"--tls-cert={certificate}", f"--tls-key={key}"]
        client += [f"--tls-ca={certificate}", *([] if amqp else ["--tls"])]
    broker = trial.serve(*flags)
    if amqp:
        url = broker.amqp_url.replace("amqp:", "amqps:" if tls else "amqp:")
        client += ["queue", f"--amqp={url}", f"--count={trial.size}"]
    else:
        client += ["typical", f"--kafka={broker.address}", "--mode=end-to-end", "--consumers=1"]
        client += [f"--bytes={trial.size * size}"]
    bench(trial, *client, f"--size={size}", f"--broker-pid={broker.process.child.pid}")


def pair(
    name: str,
    counts: tuple[int, int],
    size: int,
    words: str = "",
    serve: str = "",
    tls: bool = False,
) -> list[Case]:
    """The same load on a topic and on a queue, each with its count of messages."""
    work = partial(load, size=size, words=words, serve=serve, tls=tls)
    return [
        Case(f"{kind}-{name}", partial(work, amqp=kind == "queue"), count, max(count // 1000, 2))
        for kind, count in zip(("topic", "queue"), counts, strict=True)
    ]


def into_queues(trial: Trial, words: str) -> None:
    bench(trial, *words.split(), "--in-flight=20000", f"--count={trial.size}")


def fill(trial: Trial, words: str) -> None:
    """The wall time is that of the filling alone. The CPU covers writing the topic and draining."""
    report = checked(trial, "backlog", *words.split(), f"--count={trial.size}")
    measure(trial, report, report["produce"]["seconds"])


HOT = partial(load, amqp=False, size=1024, words="--partitions=1", serve="", tls=False)
CASES = [
    *pair("10b", (2_000_000, 200_000), 10),
    *pair("1kib", (100_000, 50_000), 1024),
    *pair("1mb", (100, 50), 1_000_000, "--in-flight=5"),
    *pair("tls", (100_000, 50_000), 1024, tls=True),
    *pair("portable", (100_000, 50_000), 1024, serve="--io=threads"),
    Case("hot-partition", HOT, 100_000, 50),
    Case("fill-published", partial(fill, words=""), 500_000, 100),
    Case("fill-deep", partial(fill, words="--in-flight=20000"), 500_000, 100),
    Case("fill-fed", partial(fill, words="--via-topic"), 500_000, 100),
    Case("published", partial(into_queues, words="queue"), 100_000, 100),
    Case("fed", partial(into_queues, words="queue --via-topic"), 100_000, 100),
    Case("published-routed", partial(into_queues, words="routed"), 20_000, 100),
    Case("fed-routed", partial(into_queues, words="routed --via-topic"), 20_000, 100),
]
