"""Exactly once, with real clients, through `kill -9`. MILLRUN_TEST_FULL=1 gives the long forms."""

import os
import sys
import time
from collections import Counter, defaultdict
from contextlib import closing
from functools import partial

import pytest
from confluent_kafka import KafkaException, Producer

from harness.broker import unique
from harness.pipeline import Pipeline
from harness.process import CLIENTS, KAFKA_TOOL, PATIENCE_SECONDS, run, wait_for

FULL = bool(os.environ.get("MILLRUN_TEST_FULL"))
SEED = int(os.environ.get("MILLRUN_TEST_SEED", "1"))
pytestmark = [pytest.mark.timeout(3600)] if FULL else []


@pytest.fixture
def pipeline(broker, request):
    with closing(Pipeline(broker, request.param, SEED)) as started:
        yield started


def with_partitions(count):
    return pytest.mark.parametrize("pipeline", [count], indirect=True, ids=[f"{count}-partitions"])


def write_numbers(pipeline, numbers):
    for partition in range(len(pipeline.results)):
        pipeline.broker.write(pipeline.input, list(map(str, numbers)), "-p", str(partition))


def check_copy(pipeline, each):
    partitions = range(len(pipeline.results))
    for copied in pipeline.finish(each * len(partitions)):
        assert copied == list(map(str, range(each)))
    assert pipeline.broker.committed(pipeline.group) == dict.fromkeys(partitions, each)
    assert pipeline.events["aborted"] > 0


@pytest.mark.owns_broker
@with_partitions(2 if FULL else 1)
def test_kafkas_copier_copies_each_record_once_while_it_and_the_broker_are_killed(pipeline):
    records, kills = (1_000_000, 50) if FULL else (20_000, 3)
    copiers = len(pipeline.results)
    write_numbers(pipeline, range(records // copiers))
    for partition in range(copiers):
        options = {
            "broker-list": pipeline.broker.address,
            "input-topic": pipeline.input,
            "input-partition": partition,
            "output-topic": pipeline.output,
            "consumer-group": pipeline.group,
            "transactional-id": unique("copier"),
            # It asks for its offset before it fences its forerunner, and so waits this long.
            "transaction-timeout": 4000,
        }
        copier = [KAFKA_TOOL, "run-class", "org.apache.kafka.tools.TransactionalMessageCopier"]
        flags = [f"--{name}={value}" for name, value in options.items()]
        pipeline.start([*copier, *flags, "--enable-random-aborts"])

    points = sorted(pipeline.dice.sample(range(records * 3 // 4), kills))
    for point, victim in zip(points, pipeline.victims(kills), strict=True):
        pipeline.reach(min(max(point, pipeline.count() + 1), records))
        pipeline.kill(victim)
    check_copy(pipeline, records // copiers)


@pytest.mark.owns_broker
@with_partitions(3)
def test_a_confluent_kafka_loop_copies_each_record_once_through_kills(pipeline):
    share, victims = (3000, pipeline.victims(12)) if FULL else (1000, ["broker", "program"])
    names = [pipeline.broker.address, pipeline.input, pipeline.output, pipeline.group]
    pipeline.start([sys.executable, CLIENTS / "python/confluent_copier.py", *names])
    for step, victim in enumerate(victims):
        write_numbers(pipeline, range(step * share, (step + 1) * share))
        pipeline.reach(3 * step * share + pipeline.dice.randrange(1, share))
        pipeline.kill(victim)
    check_copy(pipeline, share * len(victims))


@pytest.mark.owns_broker
@with_partitions(3 if FULL else 2)
def test_kafka_streams_counts_exactly_through_kills(pipeline, tmp_path):
    share, victims = (4000, pipeline.victims(12)) if FULL else (2000, ["broker", "program"])
    names = [pipeline.broker.address, pipeline.input, pipeline.output, pipeline.group]
    for member in ["a", "b"] if FULL else ["a"]:
        pipeline.start([KAFKA_TOOL, "run-class", "PageViews", *names, member, tmp_path / member])

    producer = Producer(pipeline.broker.settings | {"enable.idempotence": True})
    pages, windows, now_ms = defaultdict(list), Counter(), int(time.time()) * 1000

    def feed_until(results):
        """A steady flow keeps a transaction open, for a kill to land in."""
        seen, written = pipeline.count(), windows.total()
        for view in range(written, min(written + 200, seen // 2 + share)):
            page, at_ms = f"p{pipeline.dice.randrange(50)}", now_ms - pipeline.dice.randrange(10**6)
            producer.produce(pipeline.input, page, key=str(view), timestamp=at_ms)
            pages[page].append(view)
            windows[f"{page}@{at_ms // 60_000}"] += 1
        return seen >= results

    for victim in victims:
        wait_for("results", partial(feed_until, pipeline.count() + 3 * share))
        pipeline.kill(victim)
    assert producer.flush(PATIENCE_SECONDS) == 0

    counts, views = defaultdict(list), defaultdict(list)
    for partition in pipeline.finish(2 * windows.total()):
        for key, count, *view in map(str.split, partition):
            counts[key].append(int(count))
            views[key] += map(int, view)
    totals = windows | Counter({page: len(seen) for page, seen in pages.items()})
    assert counts == {key: list(range(1, total + 1)) for key, total in totals.items()}
    assert {page: sorted(views[page]) for page in pages} == pages


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(["node", CLIENTS / "node/transactions.js"], id="kafkajs"),
        pytest.param([sys.executable, CLIENTS / "python/aiokafka_transactions.py"], id="aiokafka"),
    ],
)
def test_a_commit_shows_its_records_and_offsets_and_an_abort_does_not(broker, program):
    topic, group = broker.create_topic(), unique("group")
    assert run(*program, broker.address, topic, group).splitlines() == ["commit 2", "end"]
    assert broker.read(topic) == ["commit 2", "end"]
    assert broker.committed(group) == {0: 2}


class Unfinished:
    """A transaction that is open at offset 1 of a topic, and holds back the record after it."""

    def __init__(self, broker):
        self.broker, self.topic, self.id = broker, broker.create_topic(), unique("id")
        settings = {"transactional.id": self.id, "transaction.timeout.ms": 600_000}
        self.producer = Producer(broker.settings | settings | {"log_level": 0})
        self.producer.init_transactions(PATIENCE_SECONDS)
        broker.write(self.topic, ["before"])
        self.producer.begin_transaction()
        self.producer.produce(self.topic, "inside")
        assert self.producer.flush(PATIENCE_SECONDS) == 0
        broker.write(self.topic, ["after"])
        assert broker.read(self.topic) == ["before"]

    def tool(self, *arguments):
        """The rows that kafka-transactions prints."""
        lines = self.broker.tool("transactions", *arguments).splitlines()
        cells = [[cell.strip() for cell in line.split("\t")] for line in lines]
        return [dict(zip(cells[0], row, strict=True)) for row in cells[1:]]

    def wait_for_abort(self):
        wait_for("the abort", lambda: self.broker.read(self.topic) == ["before", "after"])

    def check_fenced(self):
        with pytest.raises(KafkaException, match="FENCED"):
            self.producer.commit_transaction(PATIENCE_SECONDS)


def test_kafka_transactions_shows_an_open_transaction_and_terminates_it(broker):
    open_ = Unfinished(broker)
    [listed] = [row for row in open_.tool("list") if row["TransactionalId"] == open_.id]
    assert listed["TransactionState"] == "Ongoing"

    [described] = open_.tool("describe", "--transactional-id", open_.id)
    expected = {"ProducerId": listed["ProducerId"], "ProducerEpoch": "0"}
    details = {"TransactionTimeoutMs": "600000", "TopicPartitions": f"{open_.topic}-0"}
    assert (expected | details).items() <= described.items()
    assert 0 <= int(described["TransactionDurationMs"]) < 600_000

    [producer] = open_.tool("describe-producers", "--topic", open_.topic, "--partition", "0")
    details = {"LastSequence": "0", "CurrentTransactionStartOffset": "1"}
    assert (expected | details).items() <= producer.items()

    # With no minimum age it is a suspect, and is cleared because its coordinator knows of it.
    assert open_.tool("find-hanging", "--topic", open_.topic, "--max-transaction-timeout=0") == []

    open_.tool("forceTerminateTransaction", "--transactionalId", open_.id)
    open_.wait_for_abort()
    open_.check_fenced()


@pytest.mark.millrun
def test_kafka_transactions_aborts_a_transaction_and_its_producer_cannot_commit(broker):
    open_ = Unfinished(broker)
    open_.tool("abort", "--topic", open_.topic, "--partition", "0", "--start-offset", "1")
    open_.wait_for_abort()
    open_.check_fenced()
