"""Producing, consuming and managing topics: the same cases through each client library."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Event

import pytest
from confluent_kafka import KafkaError

from harness import wire
from harness.broker import unique
from harness.driver import DRIVERS, Driver, Record, RefusedError
from harness.process import wait_for

# Recent enough that retention leaves the records alone.
EPOCH = int(time.time() - 3600) * 1000


@pytest.fixture(scope="module")
def drivers(broker):
    """Starts each client's driver on first use, and again after a failure has ended it."""
    started = {}

    def driver(name):
        if name not in started or started[name].child.poll() is not None:
            started[name] = Driver(name, broker.address)
        return started[name]

    yield driver
    for each in started.values():
        each.kill()


@pytest.fixture(params=DRIVERS)
def client(request, drivers):
    return drivers(request.param)


@contextmanager
def refused_with(code):
    with pytest.raises(RefusedError) as refusal:
        yield
    assert refusal.value.code == code


def numbered(count):
    return [Record(b"record %d " % n * 20, timestamp=EPOCH + n) for n in range(count)]


@pytest.mark.parametrize("codec", wire.CODECS)
def test_keys_values_headers_and_timestamps_come_back_unchanged(broker, client, codec):
    topic = broker.create_topic()
    headers = [("trace", b"first"), ("größe", b"\x00\xff"), ("trace", b"second"), ("empty", b"")]
    records = [
        Record(b"no key", timestamp=EPOCH + 5),
        Record(None, key=b"tombstone", timestamp=EPOCH + 3),
        Record(b"", key=b"", timestamp=EPOCH + 4),
        Record(bytes(range(256)), key=b"\xff\x00", headers=headers, timestamp=EPOCH),
        Record(b"large " * 50_000, timestamp=EPOCH + 1),
        *numbered(300),
    ]
    assert client.produce(topic, records, codec) == list(range(len(records)))
    assert client.consume(topic, len(records)) == records
    assert codec in {batch.codec for batch in wire.stored_batches(broker, topic)}


def test_partitions_are_separate_and_reading_can_start_inside_a_batch(broker, client):
    topic = broker.create_topic(partitions=3)
    records = numbered(90)
    for partition in range(3):
        assert client.produce(topic, records[partition::3], partition=partition) == list(range(30))
    for partition in range(3):
        assert client.consume(topic, 13, 17, partition) == records[partition::3][17:]


@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_a_lookup_by_time_finds_the_first_record_at_or_after_it(broker, client, codec):
    topic = broker.create_topic()
    times = [EPOCH + step for step in (100, 300, 200, 300, 500, 400, 700, 600)]
    for batch in (times[:5], times[5:]):
        client.produce(topic, [Record(b"tick " * 50, timestamp=each) for each in batch], codec)
    for wanted in range(EPOCH + 50, EPOCH + 800, 50):
        first = next((offset for offset, each in enumerate(times) if each >= wanted), -1)
        assert client.ask("offset_for_time", topic=topic, partition=0, timestamp=wanted) == first


def test_a_record_over_the_topics_limit_is_refused_and_appends_nothing(broker, client):
    topic = broker.create_topic(config={"max.message.bytes": "10000"})
    assert client.produce(topic, [Record(b"before")]) == [0]
    with refused_with(KafkaError.MSG_SIZE_TOO_LARGE):
        client.produce(topic, [Record(b"x" * 20_000)])
    assert client.produce(topic, [Record(b"after")]) == [1]
    assert broker.read(topic) == ["before", "after"]


def test_a_deleted_topic_is_gone_and_its_name_starts_afresh(broker, client):
    topic = unique("topic")
    client.ask("create", topic=topic, partitions=2)
    broker.wait_for_partitions(topic, 2)
    with refused_with(KafkaError.TOPIC_ALREADY_EXISTS):
        client.ask("create", topic=topic, partitions=2)
    broker.write(topic, ["old"], "-p", "0")

    client.ask("delete", topic=topic)
    broker.wait_for_partitions(topic, 0)
    with refused_with(KafkaError.UNKNOWN_TOPIC_OR_PART):
        client.ask("delete", topic=topic)

    client.ask("create", topic=topic, partitions=1)
    broker.wait_for_partitions(topic, 1)
    assert client.produce(topic, [Record(b"new")]) == [0]
    assert broker.read(topic) == ["new"]


def test_a_topic_with_an_illegal_name_is_refused(client):
    with refused_with(KafkaError.TOPIC_EXCEPTION):
        client.ask("create", topic="no spaces", partitions=1)


def test_the_default_batch_limit_is_kafkas_to_the_byte(broker):
    topic, limit = broker.create_topic(), (1 << 20) + 12
    overhead = len(wire.batch_of_one(-1, -1, bytes(1_000_000))) - 1_000_000
    value = random.Random(1).randbytes(limit - overhead)
    too_large = wire.batch_of_one(-1, -1, value + b"!")
    assert wire.produce(broker, topic, too_large) == (KafkaError.MSG_SIZE_TOO_LARGE, -1)
    assert wire.produce(broker, topic, wire.batch_of_one(-1, -1, value)) == (0, 0)


@pytest.mark.parametrize(
    ("kill", "resent"),
    [
        pytest.param(False, 5, id="last-five"),
        pytest.param(True, 1, id="last-after-kill-9", marks=pytest.mark.owns_broker),
        # Kafka remembers only a producer's last batch across a restart.
        pytest.param(True, 5, id="last-five-after-kill-9", marks=pytest.mark.millrun),
    ],
)
def test_resending_a_recent_batch_gives_its_first_offset_and_appends_nothing(broker, kill, resent):
    topic, producer_id = broker.create_topic(), wire.new_producer_id(broker)
    batches = [wire.batch_of_one(producer_id, n, b"%d" % n) for n in range(7)]
    acknowledged = [(0, offset) for offset in range(5)]
    assert [wire.produce(broker, topic, batch) for batch in batches[:5]] == acknowledged
    if kill:
        broker.crash_and_restart()
        assert wire.new_producer_id(broker) != producer_id
    for offset in range(5 - resent, 5):
        assert wire.produce(broker, topic, batches[offset]) == (0, offset)
    gap = wire.produce(broker, topic, batches[6])
    assert gap == (KafkaError.OUT_OF_ORDER_SEQUENCE_NUMBER, -1)
    assert wire.produce(broker, topic, batches[5]) == (0, 5)
    assert broker.read(topic) == list("012345")


@pytest.mark.owns_broker
def test_idempotent_producers_write_each_record_once_across_kill_9(broker, drivers):
    topics = {name: broker.create_topic() for name in DRIVERS}
    acknowledged = {name: [] for name in DRIVERS}
    enough = Event()

    def write(name):
        offsets = acknowledged[name]
        while not enough.is_set():
            numbers = range(len(offsets), len(offsets) + 20)
            offsets += drivers(name).produce(topics[name], [Record(b"%d" % n) for n in numbers])

    def wait_for_progress():
        goals = {name: len(offsets) + 100 for name, offsets in acknowledged.items()}

        def reached():
            for writer in filter(lambda each: each.done(), writers):
                writer.result()
            return all(len(acknowledged[name]) >= goal for name, goal in goals.items())

        wait_for("every producer to make progress", reached)

    with ThreadPoolExecutor(len(DRIVERS)) as pool, ExitStack() as on_exit:
        on_exit.callback(enough.set)
        writers = [pool.submit(write, name) for name in DRIVERS]
        wait_for_progress()
        broker.crash_and_restart()
        wait_for_progress()
    for writer in writers:
        writer.result()
    for name, offsets in acknowledged.items():
        assert offsets == list(range(len(offsets))), name
        assert broker.read(topics[name]) == list(map(str, offsets)), name
