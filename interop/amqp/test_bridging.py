"""Streams as topics, and topics that feed exchanges, with Kafka clients on the other side."""

import collections
import decimal
import json
import re
import sys
import time

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import NewPartitions, NewTopic

from harness.broker import unique
from harness.http import Api
from harness.process import PATIENCE_SECONDS, ROOT, Process, wait_for
from harness.queue_types import STREAM
from harness.wire import CODECS

pytestmark = pytest.mark.millrun


def produce(broker, topic, records, **settings):
    """A record is a value, or the arguments of Producer.produce."""
    producer = Producer(broker.settings | {"enable.idempotence": True} | settings)
    for record in records:
        producer.produce(topic, **(record if isinstance(record, dict) else {"value": record}))
    assert producer.flush(PATIENCE_SECONDS) == 0


def records(broker, topic, count, partitions=1):
    consumer = Consumer(broker.settings | {"group.id": unique("group"), "fetch.wait.max.ms": 20})
    consumer.assign([TopicPartition(topic, partition, 0) for partition in range(partitions)])
    found = consumer.consume(count, PATIENCE_SECONDS)
    consumer.close()
    return found


def feed(mq, topic, kind="fanout", offset=None, **flags):
    arguments = {"x-source-topic": topic} | ({} if offset is None else {"x-source-offset": offset})
    return mq.exchange(kind, arguments, durable=True, **flags)


def lag(broker, exchange):
    rows = json.loads(broker.cli("lag", exchange, "--json"))
    [row] = [row for row in rows if row["kind"] == "feed"]
    return row


def settled(broker, exchange, behind=0):
    def probe():
        row = lag(broker, exchange)
        return row if row["lag"] == behind else None

    return wait_for(f"the feed to be {behind} behind", probe)


def received(mq, queue, count, **arguments):
    """The first `count` deliveries, and any surplus."""
    consumer = mq.consume(queue, 1000, arguments={f"x-stream-{k}": v for k, v in arguments.items()})
    wait_for(f"{count} deliveries", lambda: mq.sleep(0.01) or len(consumer.messages) >= count)
    messages = consumer.after(count)
    consumer.cancel()
    return messages


def texts(mq, queue, count, **arguments):
    return [message.text for message in received(mq, queue, count, **arguments)]


def grow(broker, topic, partitions):
    broker.admin.create_partitions([NewPartitions(topic, partitions)])[topic].result(
        PATIENCE_SECONDS
    )


def test_the_example_enqueues_each_order_once_through_kill_9(broker, connect):
    topic, count = unique("orders"), 600
    before = connect()
    witness = before.bound_queue(feed(before, topic, "topic", name=topic), "#")
    flags = ["--kafka", broker.address, "--amqp", broker.amqp_url, "--topic", topic]
    example = Process([sys.executable, ROOT / "examples/orders.py", *flags, f"--orders={count}"])
    try:
        lines = []
        for line in example.child.stdout:
            lines.append(line)
            if len(lines) in (100, 350):
                broker.crash_and_restart()
        assert example.child.wait() == 0, example.complaints()
    finally:
        example.kill()

    assert lines.pop() == "588 shipped, 12 dead, 600 replayed\n"
    seen = collections.defaultdict(list)
    for line in lines:
        number, outcome, flag = re.fullmatch(r"order (\d+) (\w+)( redelivered)?\n", line).groups()
        seen[int(number)].append((outcome, bool(flag)))
    for number in range(count):
        assert ("dead" if number % 50 == 49 else "shipped") in dict(seen[number])
        assert sum(outcome != "dead" and not flag for outcome, flag in seen[number]) <= 1
    after = connect()
    settled(broker, topic)
    assert [json.loads(text)["number"] for text in texts(after, witness, count)] == [*range(count)]
    assert broker.committed(f"{topic}.replay") == {0: count}


def test_a_feed_routes_by_key_and_header_in_every_codec(broker, mq):
    topic = broker.create_topic(3)
    produce(broker, topic, [{"key": "eu.old", "value": "before the feed"}])
    by_key, by_header = feed(mq, topic, "topic"), feed(mq, topic, "headers")
    europe = mq.bound_queue(by_key, "eu.*", "*.long")
    zstd = mq.bound_queue(by_header, match={"codec": "zstd"})
    for codec in CODECS:
        orders = [
            {"key": key, "value": f"{codec} {key} " * 50, "headers": {"codec": codec}}
            for key in ("eu.de", "us.ny")
        ]
        produce(broker, topic, orders, **{"compression.type": codec})
    produce(broker, topic, [{"key": "k" * 300 + ".long", "value": None, "partition": 2}])

    messages = received(mq, europe, 6)
    [tombstone] = [message for message in messages if not message.body]
    assert [m.text for m in messages if m.body] == [f"{codec} eu.de " * 50 for codec in CODECS]
    assert {(m.method.exchange, m.properties.delivery_mode) for m in messages} == {(by_key, 2)}
    assert tombstone.headers["x-record-key"] == "k" * 300 + ".long"
    assert (tombstone.headers["x-tombstone"], tombstone.headers["x-stream-partition"]) == (True, 2)
    assert sorted(m.method.routing_key for m in received(mq, zstd, 2)) == ["eu.de", "us.ny"]
    row = settled(broker, by_key)
    assert (row["source"], row["unrouted"], row["missed"], row["paused"]) == (topic, 5, 0, None)


def test_a_backlog_waits_for_the_first_binding_and_is_served_by_priority(broker, mq):
    topic = broker.create_topic()
    produce(broker, topic, [{"value": p, "headers": {"priority": p}} for p in "0192"])
    exchange = feed(mq, topic, offset=1)
    assert settled(broker, exchange, 3)["paused"] == "the exchange has no bindings"
    queue = mq.bound_queue(exchange, arguments={"x-max-priority": 9})
    settled(broker, exchange)
    assert mq.drain(queue) == ["9", "2", "1"]


@pytest.mark.parametrize("overflow", ["drop-head", "reject-publish"])
def test_a_full_queue_pauses_the_feed_and_drops_nothing(broker, mq, overflow):
    topic, sent = broker.create_topic(), [str(number) for number in range(100)]
    exchange = feed(mq, topic)
    queue = mq.bound_queue(exchange, arguments={"x-max-length": 10, "x-overflow": overflow})
    produce(broker, topic, sent)
    assert settled(broker, exchange, 90)["paused"] == f"queue {queue} is full"
    table = broker.cli("lag", topic, "--fail-above=50", status=4)
    assert re.search(rf"{exchange} .*{topic} .* 90 .* is full", table)
    _, page = Api(broker.server).fetch("GET /metrics")
    samples = re.findall(rf'millrun_feed_(\w+){{.*"{exchange}".*}} (\d+)', page)
    assert dict(samples) == {"lag": "90", "paused": "1", "unrouted_total": "0", "missed_total": "0"}
    assert texts(mq, queue, 100) == sent
    assert settled(broker, exchange)["paused"] is None


def test_unbinding_a_full_queue_hands_its_records_to_the_next(broker, mq):
    topic = broker.create_topic()
    exchange = feed(mq, topic)
    full = mq.bound_queue(exchange, arguments={"x-max-length": 1})
    produce(broker, topic, "abc")
    settled(broker, exchange, 2)
    mq.ch.queue_unbind(full, exchange, "")
    assert texts(mq, mq.bound_queue(exchange), 2)[-2:] == ["b", "c"]
    assert mq.drain(full) == ["a"]


def test_a_feed_counts_what_a_trim_took_and_follows_its_topic_by_name(broker, mq):
    topic = unique("late")
    exchange = feed(mq, topic)
    queue = mq.bound_queue(exchange)
    assert lag(broker, exchange)["paused"] == "there is no such topic"
    for life in "12":
        broker.admin.create_topics([NewTopic(topic, 1)])[topic].result(PATIENCE_SECONDS)
        produce(broker, topic, [f"first of {life}"])
        grow(broker, topic, 3)
        produce(broker, topic, [{"value": f"grown {life}", "partition": p} for p in (1, 2)])
        settled(broker, exchange)
        assert sorted(mq.drain(queue)) == [f"first of {life}", f"grown {life}", f"grown {life}"]
        if life == "1":
            broker.admin.delete_topics([topic])[topic].result(PATIENCE_SECONDS)

    mq.ch.queue_unbind(queue, exchange, "")
    produce(broker, topic, [{"value": value, "partition": 0} for value in "abc"])
    broker.cli("topic", "trim", topic, "--partition=0", "--until=3", "--yes")
    mq.ch.queue_bind(queue, exchange, "")
    assert (texts(mq, queue, 1), settled(broker, exchange)["missed"]) == (["c"], 2)


def test_only_committed_records_are_delivered(broker, mq):
    topic = broker.create_topic()
    queue, stream = mq.bound_queue(feed(mq, topic)), mq.queue(STREAM, name=topic)
    consumers = [mq.consume(queue, 100), mq.consume(stream, 100)]
    producer = Producer(broker.settings | {"transactional.id": unique("txn"), "linger.ms": 0})
    producer.init_transactions(PATIENCE_SECONDS)

    def write(*values):
        producer.begin_transaction()
        for value in values:
            producer.produce(topic, value)
        assert producer.flush(PATIENCE_SECONDS) == 0

    write("aborted")
    producer.abort_transaction(PATIENCE_SECONDS)
    write("a", "b")
    producer.commit_transaction(PATIENCE_SECONDS)
    write("open")
    produce(broker, topic, ["behind"])
    late = mq.bound_queue(feed(mq, topic))
    assert [consumer.texts(2) for consumer in consumers] == [["a", "b"]] * 2
    producer.commit_transaction(PATIENCE_SECONDS)
    write(*"xyz")
    producer.abort_transaction(PATIENCE_SECONDS)
    assert [consumer.texts(4) for consumer in consumers] == [["a", "b", "open", "behind"]] * 2
    assert texts(mq, late, 2) == ["open", "behind"]
    assert texts(mq, stream, 1, offset="last") == ["behind"]


def test_feeds_between_streams_copy_a_record_once_and_never_in_a_circle(broker, mq):
    streams = [mq.queue(STREAM) for _ in range(3)]
    exchanges = [feed(mq, stream) for stream in streams]
    for exchange, stream in zip(exchanges, streams[1:], strict=False):
        mq.ch.queue_bind(stream, exchange)
    for stream in streams:
        mq.ch.queue_bind(stream, exchanges[2])
    produce(broker, streams[0], [{"key": "k", "value": None}])
    assert wait_for("the third feed", lambda: lag(broker, exchanges[2])["unrouted"]) == 1
    assert [mq.depth(stream) for stream in streams] == [1, 1, 1]
    [copy] = records(broker, streams[2], 1)
    assert (copy.key(), copy.value()) == (b"k", None)


def test_what_cannot_be_honoured_is_refused(broker, mq):
    topic = mq.queue(STREAM, name=broker.create_topic(2))
    fed = feed(mq, topic)
    for name, arguments in [
        (mq.name(), {"x-source-topic": "no spaces"}),
        (mq.name(), {"x-source-topic": 7}),
        (mq.name(), {"x-source-offset": "first"}),
        (mq.name(), {"x-source-topic": topic, "x-source-offset": "soon"}),
        (mq.name(), {"x-source-topic": topic, "x-source-offset": 5}),
        (fed, {"x-source-topic": "other"}),
        (fed, {"x-source-topic": topic, "x-source-offset": "first"}),
        (fed, {}),
    ]:
        declare = {"exchange": name, "exchange_type": "fanout", "durable": True}
        declare["arguments"] = arguments
        assert mq.reply_code(lambda ch, d=declare: ch.exchange_declare(**d)) == 406, arguments
    for name, value in [("offset", 5), ("partition", 2), ("filter", 1), ("match-unfiltered", "1")]:
        arguments = {f"x-stream-{name}": value}
        assert mq.reply_code(lambda ch, a=arguments: mq.consume(topic, 1, ch, arguments=a)) == 406
    assert mq.reply_code(lambda ch: ch.queue_declare("a:b", durable=True, arguments=STREAM)) == 406


def test_a_published_message_is_a_record_in_the_partition_of_its_key(broker, mq):
    stream, twin = mq.queue(STREAM, name=broker.create_topic(5)), broker.create_topic(5)
    exchange, keys = mq.exchange("fanout"), [f"key.{number}" for number in range(20)]
    mq.ch.queue_bind(stream, exchange)
    headers = {"n": 42, "ok": True, "price": decimal.Decimal("1.5"), "tags": ["a", {"b": 1}]}
    for key in keys:
        mq.publish(exchange, key, key, headers=headers, content_type="text/plain", priority=3)
    produce(broker, twin, [{"key": key} for key in keys], partitioner="murmur2")

    found, expected = (records(broker, topic, 20, 5) for topic in (stream, twin))
    assert {r.value(): r.partition() for r in found} == {r.key(): r.partition() for r in expected}
    assert {name: text.decode() for name, text in found[0].headers()[2:]} == {
        **{"n": "42", "ok": "true", "price": "1.5", "tags": '["a",{"b":1}]'},
        **{"content-type": "text/plain", "priority": "3"},
    }
    places = {r.key().decode(): (r.partition(), r.offset()) for r in found}
    messages = received(mq, stream, 20, offset="first")
    assert sorted(message.text for message in messages) == sorted(keys)
    for message in messages:
        partition, offset = places[message.method.routing_key]
        place = {"x-stream-partition": partition, "x-stream-offset": offset}
        assert (message.headers, message.properties.priority) == (headers | place, 3)
    later = [key for key in keys if places[key][0] == 1][1:]
    assert later and texts(mq, stream, len(later), partition=1, offset=1) == later


def test_a_topic_is_replayed_from_a_time_or_through_a_filter_and_as_it_grows(broker, mq):
    topic, now_ms = broker.create_topic(), int(time.time() * 1000)
    for hours, codec in enumerate(CODECS):
        headers = {"x-stream-filter-value": codec} if hours else {}
        record = {"value": codec * 99, "headers": headers}
        record["timestamp"] = now_ms - (4 - hours) * 3_600_000
        produce(broker, topic, [record], **{"compression.type": codec})
    stream, values = mq.queue(STREAM, name=topic), [codec * 99 for codec in CODECS]
    assert texts(mq, stream, 2, offset="90m") == values[3:]
    assert texts(mq, stream, 2, offset=0, filter=["gzip", "zstd"]) == [values[1], values[4]]
    unfiltered = {"filter": "gzip", "match-unfiltered": True}
    assert texts(mq, stream, 2, offset="first", **unfiltered) == values[:2]

    consumer = mq.consume(stream, 10)
    grow(broker, topic, 2)
    produce(broker, topic, [{"value": "new", "partition": 1}])
    assert consumer.texts(1) == ["new"]


def test_deleting_a_stream_deletes_only_a_topic_that_it_created(broker, mq):
    attached, created, doomed = broker.create_topic(), mq.queue(STREAM), mq.queue(STREAM)
    mq.put(mq.queue(STREAM, name=attached), "kept")
    mq.put(created, "gone")
    assert [mq.ch.queue_delete(name).method.message_count for name in (attached, created)] == [0, 1]
    assert broker.read(attached) == ["kept"]
    assert created not in broker.admin.list_topics(timeout=PATIENCE_SECONDS).topics

    consumer, cancels = mq.consume(doomed, 1), []
    consumer.channel.add_on_cancel_callback(cancels.append)
    broker.admin.delete_topics([doomed])[doomed].result(PATIENCE_SECONDS)
    assert mq.eventually(lambda: cancels) and not mq.queue_exists(doomed)
