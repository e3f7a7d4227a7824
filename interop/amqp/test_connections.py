"""The handshake, heartbeats, and the reply code for each kind of misuse."""

import re
import time

import pytest
from pika import spec

from harness.queue_types import QUORUM, STREAM

OVERSIZED = bytes(16 * 2**20 + 1)


# Connections


def test_handshake_offers_what_clients_look_for(wire):
    tune = wire.login()
    capabilities = wire.start.server_properties["capabilities"]
    wanted = [
        "authentication_failure_close",
        "basic.nack",
        "connection.blocked",
        "consumer_cancel_notify",
        "consumer_priorities",
        "direct_reply_to",
        "exchange_exchange_bindings",
        "per_consumer_qos",
        "publisher_confirms",
    ]
    assert [name for name in wanted if capabilities.get(name) is not True] == []
    assert {b"PLAIN", b"AMQPLAIN"} <= set(wire.start.mechanisms.split())
    assert (tune.channel_max, tune.frame_max, tune.heartbeat) == (2047, 131072, 60)
    assert re.match(r"\d+\.\d+\.\d+", wire.start.server_properties["version"])


def test_wrong_password_is_403(wire):
    reply = wire.login(password="not the password")
    assert (reply.NAME, reply.reply_code) == ("Connection.Close", 403)


def test_unknown_virtual_host_is_530(mq, wire):
    reply = wire.enter(virtual_host=mq.name())
    assert (reply.NAME, reply.reply_code) == ("Connection.Close", 530)


def test_silent_client_gets_heartbeats_then_loses_its_messages(mq, wire):
    queue = mq.queue()
    mq.put(queue, "held")
    wire.open(heartbeat=1).call(spec.Basic.Get(queue=queue))
    wire.content()
    began = time.monotonic()
    kinds = set()
    for kind, _ in iter(wire.frame, None):
        kinds.add(kind)
        assert time.monotonic() - began < 6, "the silent client was never dropped"
    assert time.monotonic() - began > 1
    assert kinds == {spec.FRAME_HEARTBEAT}
    assert mq.drain(queue, 1) == ["held"]


# Misuse


def publishing(exchange="", **properties):
    return lambda ch, q, _: ch.basic_publish(exchange, q, "x", spec.BasicProperties(**properties))


def declaring(arguments, **flags):
    return lambda ch, q, _: ch.queue_declare(
        q + ".new", arguments=arguments, **({"durable": True} | flags)
    )


# Each action gets a channel, a durable queue holding one message, and the
# direct exchange to which that queue is bound.
CHANNEL_ERRORS = {
    "reserved queue name": (403, lambda ch, q, x: ch.queue_declare("amq." + q)),
    "reserved exchange name": (403, lambda ch, q, x: ch.exchange_declare("amq." + x)),
    "bind to default exchange": (403, lambda ch, q, x: ch.queue_bind(q, "", "k")),
    "passive queue": (404, lambda ch, q, x: ch.queue_declare(x, passive=True)),
    "passive exchange": (404, lambda ch, q, x: ch.exchange_declare(q, passive=True)),
    "get from no queue": (404, lambda ch, q, x: ch.basic_get(x)),
    "consume from no queue": (404, lambda ch, q, x: ch.basic_consume(x, print)),
    "purge no queue": (404, lambda ch, q, x: ch.queue_purge(x)),
    "bind no queue": (404, lambda ch, q, x: ch.queue_bind(x, x, "k")),
    "bind to no exchange": (404, lambda ch, q, x: ch.queue_bind(q, q, "k")),
    "publish to no exchange": (404, lambda ch, q, x: ch.basic_publish(q, "k", "x")),
    "other durability": (406, lambda ch, q, x: ch.queue_declare(q, durable=False)),
    "other exchange type": (406, lambda ch, q, x: ch.exchange_declare(x, "topic")),
    "unknown exchange type": (406, lambda ch, q, x: ch.exchange_declare(q, "novel")),
    "body over 16 MiB": (406, lambda ch, q, x: ch.basic_publish("", q, OVERSIZED)),
    "delete non-empty": (406, lambda ch, q, x: ch.queue_delete(q, if_empty=True)),
    "delete in use": (406, lambda ch, q, x: ch.exchange_delete(x, if_unused=True)),
    "ack unknown tag": (406, lambda ch, q, x: ch.basic_ack(7)),
    "commit without select": (406, lambda ch, q, x: ch.tx_commit()),
    "tx and confirms": (406, lambda ch, q, x: (ch.confirm_delivery(), ch.tx_select())),
    "foreign user id": (406, publishing(user_id="somebody else")),
    "expiration not a number": (406, publishing(expiration="soon")),
    "CC not an array": (406, publishing(headers={"CC": "k"})),
    "negative ttl": (406, declaring({"x-message-ttl": -1})),
    "ttl as text": (406, declaring({"x-message-ttl": "1000"})),
    "unknown queue type": (406, declaring({"x-queue-type": "novel"})),
    "zero expiry": (406, declaring({"x-expires": 0})),
    "unknown overflow": (406, declaring({"x-overflow": "explode"})),
    "dead-letter key alone": (406, declaring({"x-dead-letter-routing-key": "k"})),
    "transient quorum": (406, declaring(QUORUM, durable=False)),
    "exclusive stream": (406, declaring(STREAM, exclusive=True)),
}


def test_misuse_closes_only_the_channel(mq):
    exchange = mq.exchange("direct")
    queue = mq.bound_queue(exchange, "k")
    mq.put(queue, "untouched")
    codes = {
        case: mq.reply_code(lambda ch, action=action: action(ch, queue, exchange))
        for case, (_, action) in CHANNEL_ERRORS.items()
    }
    assert codes == {case: code for case, (code, _) in CHANNEL_ERRORS.items()}
    assert mq.drain(queue) == ["untouched"]


def test_exclusive_consumers_and_internal_exchanges_are_403(mq):
    locked, shared = mq.queue(), mq.queue()
    internal = mq.exchange("fanout", internal=True)
    mq.consume(locked, exclusive=True)
    mq.consume(shared)
    assert [
        mq.reply_code(lambda ch: ch.basic_consume(locked, print)),
        mq.reply_code(lambda ch: ch.basic_consume(shared, print, exclusive=True)),
        mq.reply_code(lambda ch: ch.basic_publish(internal, "", "x")),
    ] == [403, 403, 403]


def consume_twice(wire, queue):
    for _ in range(2):
        wire.send(spec.Basic.Consume(queue=queue, consumer_tag="same", nowait=True))


CONNECTION_ERRORS = {
    "reused consumer tag": (530, consume_twice),
    "immediate flag": (540, lambda w, q: w.publish("", q, b"x", immediate=True)),
    "prefetch size": (540, lambda w, q: w.send(spec.Basic.Qos(prefetch_size=1))),
    "unopened channel": (504, lambda w, q: w.send(spec.Basic.Qos(), channel=9)),
    "channel opened twice": (504, lambda w, q: w.send(spec.Channel.Open())),
    "body without publish": (505, lambda w, q: w.send_frame(spec.FRAME_BODY, b"x")),
    "unknown frame type": (501, lambda w, q: w.send_frame(77, b"")),
}


@pytest.mark.parametrize("case", CONNECTION_ERRORS)
def test_protocol_violation_closes_the_connection(mq, wire, case):
    code, action = CONNECTION_ERRORS[case]
    queue = mq.queue()
    action(wire.open(), queue)
    reply = wire.method()
    assert (reply.NAME, reply.reply_code) == ("Connection.Close", code)
    assert mq.depth(queue) == 0
