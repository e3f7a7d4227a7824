"""What is run, on which brokers, and in what order when time is short."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

KAFKA, SYNCING_KAFKA = ("kafka",), ("kafka-sync",)
RABBITS = ("rabbitmq", "rabbitmq-quorum")
AMQP_WORKLOADS = ("queue", "routed", "backlog", "rpc")
TIMED = "--duration=3s --bytes=2GiB"
# A core checkpoints after journaling 128 MiB, and a direct write counts a quarter: three times on
# each of two cores is 3 GiB.
DIRECT = "--duration=6s --bytes=3GiB"
# Of two flags with one name, the later is used.
SMOKE = "--duration=300ms --bytes=4MiB --warmup=100ms"


@dataclass(frozen=True)
class Case:
    name: str
    table: str
    words: str = ""
    """For `millrun bench`. A case without any is one of `startup`'s."""
    peers: tuple[str, ...] = ()
    """Those that run every round, as Millrun does."""
    once: tuple[str, ...] = ()
    """Brokers whose later rounds wait until all else is done."""
    slow: tuple[str, ...] = ()
    """Peers that need minutes, ten times as long as for `base`. They run once, if there is time."""
    base: str = ""
    """The case that this one's rate or verdict depends on."""
    ours: str = ""
    """Longer bounds for Millrun, where it needs them to span three checkpoints."""
    smoke: str = ""
    jvm_warmup: str = "2s"
    fresh: bool = False
    """Whether each run has a new broker, so that its memory owes nothing to other runs."""

    @property
    def brokers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(("millrun", *self.peers, *self.once, *self.slow)))

    @property
    def is_amqp(self) -> bool:
        return self.words.startswith(AMQP_WORKLOADS)


def _stream(name: str, flags: str = "", smoke: str = "", ours: str = "") -> Case:
    words, smoke = f"{name} {TIMED} {flags}", f"{SMOKE} --partitions=4 {smoke}"
    return Case(name, "throughput", words, KAFKA, SYNCING_KAFKA, ours=ours, smoke=smoke)


def _queue(name: str, words: str, smoke: str = "", peers: tuple[str, ...] = RABBITS) -> Case:
    return Case(name, "queues", f"{words} {TIMED}", peers, smoke=f"{SMOKE} --count=2000 {smoke}")


def _latency(peer: str, base: Case) -> Case:
    name, words = f"latency-{peer}", f"{base.words} {TIMED}"
    return Case(name, "latency", words, (peer,), base=base.name, smoke=base.smoke)


def _tenfold(what: str, base: Case, flag: str, smoke: str) -> Case:
    words, smoke = f"{base.words} {flag}", f"{base.smoke} {smoke}"
    return Case(f"{what}-x10", "scale", words, base=base.name, ours=base.ours, smoke=smoke)


def _rebalance(name: str, protocol: str) -> Case:
    words = f"rebalance --duration=60s --protocol={protocol}"
    return Case(name, "rebalance", words, KAFKA, smoke="--members=4 --partitions=8")


_TYPICAL = _stream("typical", ours=DIRECT)
_KEYED = _stream("keyed", smoke="--producers=4")
# Retention has nothing to delete until 1.5 GiB have been written.
_PIPELINE = _stream("pipeline", DIRECT)
_QUEUE = _queue("queue-100", "queue")
_ROUTED = _queue("routed", "routed", "--queues=5 --bindings=50 --count=300")
_ALL = [
    _TYPICAL,
    _stream("bulk", ours=DIRECT),
    _KEYED,
    # The bound counts bytes before compression.
    _stream("zstd", "--bytes=5GiB"),
    _PIPELINE,
    replace(_stream("drain", "--backlog=1GiB", "--backlog=4MiB"), base="typical"),
    # A JVM sees few transactions a second, so takes longer to compile their path.
    replace(_stream("exactly-once", "--bytes=1GiB", ours="--duration=6s"), jvm_warmup="10s"),
    _QUEUE,
    _queue("queue-1k", "queue --size=1KiB"),
    _ROUTED,
    _queue("rpc", "rpc", peers=RABBITS[:1]),
    Case(
        "backlog-1m",
        "queues",
        "backlog --count=1000000",
        once=RABBITS,
        smoke="--count=500",
        fresh=True,
    ),
    Case(
        "backlog",
        "queues",
        "backlog",
        slow=RABBITS,
        base="backlog-1m",
        smoke="--count=5000",
        fresh=True,
    ),
    *(_latency(peer, _PIPELINE) for peer in KAFKA + SYNCING_KAFKA),
    *(_latency(peer, _QUEUE) for peer in RABBITS),
    _tenfold("partitions", _TYPICAL, "--partitions=640", "--partitions=40"),
    _tenfold("connections", _KEYED, "--producers=1000", "--producers=40"),
    _tenfold("queues", _ROUTED, "--queues=1000", "--queues=50"),
    _tenfold("bindings", _ROUTED, "--bindings=10000", "--bindings=500"),
    # Last, since they vary least and so best spare a round.
    Case("start", "restart", peers=KAFKA),
    Case("restart", "restart", once=("millrun", *KAFKA)),
    Case("idle", "restart", peers=RABBITS[:1]),
]
# No target depends on these.
_EXTRAS = [
    Case("commits", "throughput", "commits --duration=3s", KAFKA, smoke="--duration=300ms"),
    _rebalance("rebalance", "classic"),
    _rebalance("rebalance-848", "consumer"),
]
CASES = {case.name: case for case in _ALL + _EXTRAS}


@dataclass(frozen=True)
class Trial:
    case: Case
    broker: str
    round: int

    @property
    def urgency(self) -> int:
        if self.case in _EXTRAS:
            return 2
        if self.broker in self.case.slow:
            return 1
        return 3 if self.broker in self.case.once and self.round > 1 else 0


def trials(names: list[str], brokers: list[str], rounds: int) -> list[Trial]:
    """Those of the cases named and of their bases, most needed first. Brokers take turns."""
    wanted = {
        (each, broker)
        for name in names
        for each in (name, CASES[name].base)
        for broker in CASES[name].brokers
        if broker in brokers
    }

    def in_round(number: int) -> Iterator[Trial]:
        for case in CASES.values():
            runners = [broker for broker in case.brokers if (case.name, broker) in wanted]
            first = (number - 1) % max(len(runners), 1)
            for broker in runners[first:] + runners[:first]:
                if number == 1 or broker not in case.slow:
                    yield Trial(case, broker, number)

    every = [trial for number in range(1, rounds + 1) for trial in in_round(number)]
    return sorted(every, key=lambda trial: trial.urgency)
