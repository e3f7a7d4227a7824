"""Publishing and consuming: confirms, properties, transactions, prefetch and acknowledgements."""

import random
from datetime import UTC, datetime
from decimal import Decimal

from pika import spec

from harness.queue_types import both_queue_types

REPLY_TO = "amq.rabbitmq.reply-to"


# Publishing


def test_return_comes_before_its_confirm(mq, wire):
    key = mq.name()
    wire.open().call(spec.Confirm.Select())
    wire.publish("amq.direct", key, b"lost", mandatory=True)
    returned = wire.method()
    assert returned.NAME == "Basic.Return"
    assert (returned.reply_code, returned.reply_text) == (312, "NO_ROUTE")
    assert (returned.exchange, returned.routing_key) == ("amq.direct", key)
    assert wire.content()[1] == [b"lost"]
    wire.publish("amq.direct", key, b"dropped without a return")
    assert wire.confirms(2) == {1: "ack", 2: "ack"}


@both_queue_types
def test_pipelined_publishes_are_all_confirmed_and_stay_in_order(mq, wire, queue_type):
    queue = mq.queue(queue_type)
    persistent = b"".join(spec.BasicProperties(delivery_mode=2).encode())
    wire.open().publish("", queue, b"0")  # numbering starts only at confirm.select
    wire.call(spec.Confirm.Select())
    for n in range(1, 501):
        wire.publish("", queue, b"%d" % n, persistent if n % 2 else b"\0\0")
    assert wire.confirms(500) == dict.fromkeys(range(1, 501), "ack")
    assert mq.consume(queue, auto_ack=True).texts(501) == [str(n) for n in range(501)]


@both_queue_types
def test_properties_and_header_types_round_trip(mq, wire, queue_type):
    sent = {
        "content_type": "application/json",
        "content_encoding": "gzip",
        "delivery_mode": 2,
        "priority": 7,
        "correlation_id": "c" * 255,
        "reply_to": "réponses",
        "expiration": "600000",
        "message_id": "",
        "timestamp": 1_800_000_000,
        "type": "order.created",
        "user_id": wire.params.credentials.username,
        "app_id": "shop",
        "cluster_id": "north",
        "headers": {
            "text": "żółw 🐢",
            "flag": False,
            "int": -(2**31),
            "long": 2**62,
            "decimal": Decimal("-12.34"),
            "time": datetime(2030, 5, 6, 7, 8, 9, tzinfo=UTC),
            "bytes": b"\x00\xff\xce",
            "void": None,
            "array": [1, "two", [True], {}],
            "table": {"inner": {"empty": []}},
        },
    }
    queue = mq.queue(queue_type)
    mq.put(queue, "body", **sent)
    [message] = mq.consume(queue).after(1)
    assert vars(message.properties) == sent


def test_bodies_from_empty_to_many_frames(mq):
    queue = mq.queue()
    for size in [0, 1, 131_063, 131_064, 131_065, 2 * 131_064, 5_000_000]:
        body = random.Random(size).randbytes(size)
        mq.put(queue, body)
        received = mq.take(queue, auto_ack=True).body
        assert (len(received), received == body) == (size, True)


def test_transaction_publishes_appear_at_commit_only(mq):
    queue, channel = mq.queue(), mq.channel()
    channel.tx_select()
    channel.basic_publish("", queue, "undone")
    channel.tx_rollback()
    channel.basic_publish("", queue, "1")
    channel.basic_publish("", queue, "2")
    mq.sleep(0.1)
    assert mq.depth(queue) == 0
    channel.tx_commit()
    channel.basic_publish("", queue, "never committed")
    channel.close()
    assert mq.drain(queue) == ["1", "2"]


# Consuming


def test_get_numbers_deliveries_and_counts_the_rest(mq):
    queue = mq.queue()
    mq.put(queue, "a", "b", "c")
    got = [mq.get(queue) for _ in range(3)]
    assert [(m.text, m.tag, m.method.message_count) for m in got] == [
        ("a", 1, 2),
        ("b", 2, 1),
        ("c", 3, 0),
    ]
    assert mq.get(queue) is None


@both_queue_types
def test_only_unsettled_messages_come_back_when_a_channel_closes(mq, queue_type):
    queue = mq.queue(queue_type)
    mq.put(queue, *"123456")
    first = mq.consume(queue)
    assert [m.method.redelivered for m in first.after(6)] == [False] * 6
    first.channel.basic_ack(2, multiple=True)
    first.channel.basic_ack(4)
    first.channel.basic_reject(5, requeue=False)
    first.channel.close()
    again = mq.consume(queue).after(2)
    assert [(m.text, m.method.redelivered) for m in again] == [("3", True), ("6", True)]


def test_requeued_messages_regain_their_place(mq):
    queue = mq.queue()
    mq.put(queue, *"12345")
    for _ in range(4):
        mq.get(queue)
    mq.ch.basic_reject(4, requeue=True)
    mq.ch.basic_nack(2, multiple=True, requeue=True)
    mq.ch.basic_reject(3, requeue=True)
    assert mq.eventually(lambda: mq.depth(queue) == 5)
    got = [mq.get(queue) for _ in range(5)]
    assert [m.text for m in got] == list("12345")
    assert [m.method.redelivered for m in got] == [True, True, True, True, False]


@both_queue_types
def test_prefetch_is_per_consumer_and_refilled_by_acks(mq, queue_type):
    queue = mq.queue(queue_type)
    mq.put(queue, *"1234567")
    first = mq.consume(queue, prefetch=2)
    assert first.texts(2) == ["1", "2"]
    second = mq.consume(queue, channel=first.channel)
    assert second.texts(2) == ["3", "4"]
    first.channel.basic_ack(1)
    assert (first.texts(3), second.texts(2)) == (["1", "2", "5"], ["3", "4"])


def test_consumers_take_turns(mq):
    queue = mq.queue()
    consumers = [mq.consume(queue, auto_ack=True) for _ in range(3)]
    mq.put(queue, *"123456789")
    shares = sorted("".join(consumer.texts(3)) for consumer in consumers)
    assert shares == ["147", "258", "369"]


def test_lower_priority_consumer_gets_only_the_overflow(mq):
    queue = mq.queue()
    low = mq.consume(queue, arguments={"x-priority": -1})
    high = mq.consume(queue, prefetch=3, arguments={"x-priority": 5})
    mq.put(queue, *"12345")
    assert (high.texts(3), low.texts(2)) == (["1", "2", "3"], ["4", "5"])


@both_queue_types
def test_single_active_consumer_hands_over_on_cancel(mq, queue_type):
    queue = mq.queue(queue_type | {"x-single-active-consumer": True})
    active, standby = mq.consume(queue), mq.consume(queue)
    mq.put(queue, "1", "2")
    assert (active.texts(2), standby.texts(0)) == (["1", "2"], [])
    active.channel.basic_ack(2, multiple=True)
    active.cancel()
    mq.put(queue, "3")
    assert standby.texts(1) == ["3"]


def test_deleting_a_queue_cancels_its_consumers(mq, wire):
    queue = mq.queue()
    wire.open().call(spec.Basic.Consume(queue=queue, consumer_tag="watcher"))
    mq.ch.queue_delete(queue)
    notice = wire.method()
    assert (notice.NAME, notice.consumer_tag) == ("Basic.Cancel", "watcher")
    assert wire.call(spec.Basic.Qos()).NAME == "Basic.QosOk"


def test_direct_reply_to(mq, connect):
    server, requests = connect(), mq.queue()
    replies = mq.consume(REPLY_TO, channel=mq.ch, auto_ack=True)
    mq.put(requests, "ping", reply_to=REPLY_TO)
    address = server.take(requests).properties.reply_to
    assert address.startswith(REPLY_TO + ".")
    assert server.consumer_count(address) == 1
    server.put(address, "pong", correlation_id="42")
    [reply] = replies.after(1)
    assert (reply.text, reply.properties.correlation_id) == ("pong", "42")


def test_no_wait_methods_are_not_answered(mq, wire):
    exchange, queue = mq.exchange("fanout"), mq.name()
    wire.open().send(spec.Queue.Declare(queue=queue, exclusive=True, nowait=True))
    wire.send(spec.Queue.Bind(queue=queue, exchange=exchange, nowait=True))
    wire.send(spec.Basic.Consume(queue=queue, consumer_tag="quiet", nowait=True))
    wire.publish(exchange, "", b"first thing heard")
    delivery = wire.method()
    assert (delivery.NAME, delivery.consumer_tag) == ("Basic.Deliver", "quiet")
