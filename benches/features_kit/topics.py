"""The cases on topics: stock Kafka clients, compaction, lookups by time, and the commands."""

import json
import random
import time

from confluent_kafka import Consumer, Producer, TopicPartition

from harness.broker import Millrun
from harness.http import Api
from harness.process import PATIENCE_SECONDS, run, wait_for

from .trial import Case, Trial, expect, text

LOOKUPS, LAG_CALLS, LAG_PARTITIONS, VALUES_PER_KEY = 1000, 10, 100, 10


def filled(trial: Trial) -> tuple[Millrun, str, str]:
    """A broker, a topic, and the lines that are in it."""
    broker, lines = trial.serve(), text(trial.lines())
    topic = broker.create_topic()
    broker.cli("produce", topic, stdin=lines)
    return broker, topic, lines


def stored(broker: Millrun, topic: str) -> str:
    return broker.cli("consume", topic, "--until=end")


def java_produce(trial: Trial) -> None:
    broker = trial.serve()
    topic = broker.create_topic()
    flags = f"--topic {topic} --num-records {trial.size} --record-size 100 --throughput -1"
    with trial.timed():
        broker.tool("producer-perf-test", *flags.split())
    # Its values are capital letters.
    expect("bytes stored", len(stored(broker, topic)), trial.size * 101)


def java_consume(trial: Trial) -> None:
    broker, topic, _ = filled(trial)
    flags = f"--topic {topic} --num-records {trial.size} --timeout 60000"
    with trial.timed():
        report = broker.tool("consumer-perf-test", *flags.split())
    headings, figures = (line.split(", ") for line in report.splitlines())
    expect("records read", int(figures[headings.index("data.consumed.in.nMsg")]), trial.size)


def kcat_produce(trial: Trial) -> None:
    broker, lines = trial.serve(), text(trial.lines())
    topic = broker.create_topic()
    with trial.timed():
        broker.kcat("-P", "-t", topic, stdin=lines)
    expect("the topic", stored(broker, topic), lines)


def kcat_consume(trial: Trial) -> None:
    broker, topic, lines = filled(trial)
    with trial.timed():
        found = broker.kcat("-C", "-q", "-t", topic, "-c", str(trial.size))
    expect("the output", found, lines)


def compaction(trial: Trial) -> None:
    broker, lines, keys = trial.serve(), trial.lines(), trial.size // VALUES_PER_KEY
    topic, api = broker.create_topic(), Api(broker.server)
    broker.write(topic, [f"{number % keys}:{line}" for number, line in enumerate(lines)], "-K:")
    full = api(f"GET /topics/{topic}")["size_bytes"]
    configs = ["cleanup.policy=compact", "max.compaction.lag.ms=1"]
    with trial.timed():
        broker.cli("topic", "edit", topic, *(f"--topic-config={each}" for each in configs))
        wait_for("compaction", lambda: api(f"GET /topics/{topic}")["size_bytes"] < full / 4)
    expect("what is left", stored(broker, topic), text(lines[-keys:]))


def time_lookup(trial: Trial) -> None:
    broker = trial.serve()
    topic, first_ms = broker.create_topic(), int(time.time() * 1000) - trial.size
    producer = Producer(broker.settings | {"queue.buffering.max.messages": trial.size})
    for number, line in enumerate(trial.lines()):
        producer.produce(topic, line, timestamp=first_ms + number)
    expect("records unsent", producer.flush(PATIENCE_SECONDS), 0)
    consumer = Consumer(broker.settings | {"group.id": "unused"})
    trial.stack.callback(consumer.close)

    def look_up(offset: int) -> int:
        asked = [TopicPartition(topic, 0, first_ms + offset)]
        return int(consumer.offsets_for_times(asked, PATIENCE_SECONDS)[0].offset)

    look_up(0)
    offsets = random.Random(0).choices(range(trial.size), k=min(LOOKUPS, trial.size))
    with trial.timed(len(offsets)):
        found = list(map(look_up, offsets))
    expect("the offsets", found, offsets)


def produce(trial: Trial) -> None:
    broker, lines = trial.serve(), text(trial.lines())
    topic = broker.create_topic()
    with trial.timed():
        broker.cli("produce", topic, stdin=lines)
    expect("the topic", stored(broker, topic), lines)


def consume(trial: Trial) -> None:
    broker, topic, lines = filled(trial)
    with trial.timed():
        found = stored(broker, topic)
    expect("the output", found, lines)


def dump(trial: Trial) -> None:
    broker, topic, lines = filled(trial)
    broker.stop()
    trial.broker = None
    with trial.timed():
        found = run(trial.binary, "dump", broker.data, "--topic", topic, "--records", "--verify")
    values = (line.rpartition("value=")[2] for line in found.splitlines() if "value=" in line)
    expect("the values", text([value.strip('"') for value in values]), lines)


def lag(trial: Trial) -> None:
    broker, groups = trial.serve(), trial.size // LAG_PARTITIONS
    topic, producer = broker.create_topic(LAG_PARTITIONS), Producer(broker.settings)
    for partition in range(LAG_PARTITIONS):
        producer.produce(topic, "unread", partition=partition)
    expect("records unsent", producer.flush(PATIENCE_SECONDS), 0)
    for group in range(groups):
        broker.cli("group", "seek", f"group-{group}", "start", "--topic", topic, "--yes")
    time_lag(trial, broker, [LAG_PARTITIONS] * groups)


def time_lag(trial: Trial, broker: Millrun, lags: list[int]) -> None:
    with trial.timed(trial.size * LAG_CALLS):
        answers = [broker.cli("lag", "--json") for _ in range(LAG_CALLS)]
    for answer in answers:
        expect("the lags", [row["lag"] for row in json.loads(answer)], lags)


CASES = [
    Case("java-produce", java_produce, 200_000, 100),
    Case("java-consume", java_consume, 200_000, 100),
    Case("kcat-produce", kcat_produce, 100_000, 100),
    Case("kcat-consume", kcat_consume, 100_000, 100),
    Case("compaction", compaction, 100_000, 100),
    Case("time-lookup", time_lookup, 50_000, 20, unit="lookup"),
    Case("produce", produce, 100_000, 100),
    Case("consume", consume, 100_000, 100),
    Case("dump", dump, 100_000, 100),
    Case("lag", lag, 1000, LAG_PARTITIONS, "offset"),
]
