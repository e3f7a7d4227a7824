"""The life cycle of a queue, its limits, dead letters and streams."""

import time
from datetime import UTC, datetime

import pytest

from harness.queue_types import QUORUM, STREAM, both_queue_types

# Queue life cycle


def test_server_named_exclusive_queue_belongs_to_its_connection(mq, connect):
    owner = connect()
    queue = owner.queue(name="", durable=False, exclusive=True)
    assert queue.startswith("amq.gen-")
    assert mq.put(queue, "anyone may publish") == ["ack"]
    assert [
        mq.reply_code(lambda ch: ch.queue_declare(queue, passive=True)),
        mq.reply_code(lambda ch: ch.basic_get(queue)),
        mq.reply_code(lambda ch: ch.basic_consume(queue, print)),
        mq.reply_code(lambda ch: ch.queue_bind(queue, "amq.direct", queue)),
        mq.reply_code(lambda ch: ch.queue_purge(queue)),
        mq.reply_code(lambda ch: ch.queue_delete(queue)),
    ] == [405] * 6
    assert owner.take(queue, owner.channel()).text == "anyone may publish"
    owner.close()
    assert mq.eventually(lambda: not mq.queue_exists(queue))


def test_empty_queue_name_means_the_last_one_declared(mq):
    exchange = mq.exchange("direct")
    mq.queue(name="", exclusive=True)
    mq.ch.queue_bind("", exchange, "k")
    mq.publish(exchange, "k", "found")
    assert mq.take("").text == "found"
    assert mq.reply_code(lambda ch: ch.basic_get("")) == 404


def test_transient_auto_delete_queue_goes_with_its_last_consumer(mq):
    queue = mq.queue(durable=False, auto_delete=True)
    assert mq.get(queue) is None
    first, second = mq.consume(queue), mq.consume(queue)
    first.cancel()
    assert mq.consumer_count(queue) == 1
    second.channel.close()
    assert mq.eventually(lambda: not mq.queue_exists(queue))


def test_purge_and_delete_count_ready_messages_only(mq):
    queue = mq.queue()
    mq.put(queue, *"1234")
    held = mq.take(queue)
    assert mq.ch.queue_purge(queue).method.message_count == 3
    mq.ch.basic_reject(held.tag, requeue=True)
    mq.put(queue, "5", "6")
    assert mq.take(queue).text == "1"
    assert mq.ch.queue_delete(queue).method.message_count == 2
    assert mq.ch.queue_delete(queue).method.message_count == 0


def test_priority_queue_order(mq):
    queue = mq.queue({"x-max-priority": 5})
    for body, priority in zip("abcdef", [None, 5, 1, 200, 0, 3], strict=True):
        mq.put(queue, body, priority=priority)
    assert mq.drain(queue) == list("bdfcae")


def test_unused_queue_expires_without_dead_lettering(mq):
    queue, dead = mq.dead_lettering_queue({"x-expires": 400})
    mq.put(queue, "gone with the queue")
    mq.sleep(0.9)
    assert (mq.queue_exists(queue), mq.depth(dead)) == (False, 0)


# Limits and dead-lettering


@both_queue_types
def test_queue_ttl_dead_letters_in_order(mq, queue_type):
    queue, dead = mq.dead_lettering_queue(queue_type | {"x-message-ttl": 300})
    began = time.monotonic()
    mq.put(queue, "1", "2", expiration="60000")  # the shorter limit applies
    first = mq.take(dead)
    assert time.monotonic() - began > 0.25
    assert (first.text, first.deaths) == ("1", [(queue, "expired", 1)])
    assert (mq.drain(dead, 1), mq.drain(queue)) == (["2"], [])


def test_message_ttl_moves_into_x_death(mq):
    queue, dead = mq.dead_lettering_queue()
    mq.put(queue, "brief", expiration="50")
    mq.put(queue, "lasting", expiration="60000")
    message = mq.take(dead)
    assert (message.text, message.properties.expiration) == ("brief", None)
    assert message.headers["x-death"][0]["original-expiration"] == "50"
    assert mq.drain(queue) == ["lasting"]


def test_zero_ttl_delivers_only_to_a_waiting_consumer(mq):
    queue, dead = mq.dead_lettering_queue({"x-message-ttl": 0})
    mq.put(queue, "too early")
    assert mq.drain(dead, 1) == ["too early"]
    consumer = mq.consume(queue)
    mq.put(queue, "on time")
    assert consumer.texts(1) == ["on time"]


@pytest.mark.parametrize("limit", ["x-max-length", "x-max-length-bytes"])
@pytest.mark.parametrize(
    ("overflow", "outcome", "kept", "dead_letters"),
    [
        ("drop-head", "ack", ["3", "4"], ["1", "2"]),
        ("reject-publish", "nack", ["1", "2"], []),
        ("reject-publish-dlx", "nack", ["1", "2"], ["3", "4"]),
    ],
)
def test_overflow_modes(mq, limit, overflow, outcome, kept, dead_letters):
    queue, dead = mq.dead_lettering_queue({limit: 2, "x-overflow": overflow})
    assert mq.put(queue, *"1234") == ["ack", "ack", outcome, outcome]
    assert mq.drain(queue) == kept
    assert [(m.text, m.deaths) for m in mq.consume(dead).after(len(dead_letters))] == [
        (body, [(queue, "maxlen", 1)]) for body in dead_letters
    ]


def test_rejected_message_carries_its_history(mq):
    source, graveyard = mq.exchange("direct"), mq.exchange("direct")
    queue = mq.bound_queue(source, "k", arguments={"x-dead-letter-exchange": graveyard})
    dead = mq.bound_queue(graveyard, "k")
    mq.publish(source, "k", "bad", headers={"trace": "t1"}, message_id="m1")
    mq.ch.basic_reject(mq.take(queue).tag, requeue=False)
    message = mq.take(dead)
    assert (message.method.exchange, message.method.routing_key) == (graveyard, "k")
    assert (message.properties.message_id, message.method.redelivered) == ("m1", False)
    died = message.headers["x-death"][0].pop("time")
    assert abs(died.timestamp() - time.time()) < 60
    assert message.headers == {
        "trace": "t1",
        "x-death": [
            {
                "count": 1,
                "reason": "rejected",
                "queue": queue,
                "exchange": source,
                "routing-keys": ["k"],
            }
        ],
        "x-first-death-reason": "rejected",
        "x-first-death-queue": queue,
        "x-first-death-exchange": source,
        "x-last-death-reason": "rejected",
        "x-last-death-queue": queue,
        "x-last-death-exchange": source,
    }


def test_retry_loop_counts_each_lap(mq):
    work, wait = mq.name(), mq.name()
    via_default = {"x-dead-letter-exchange": ""}
    mq.queue(via_default | {"x-dead-letter-routing-key": wait}, work)
    mq.queue(via_default | {"x-dead-letter-routing-key": work, "x-message-ttl": 20}, wait)
    mq.put(work, "job")
    for _ in range(3):
        mq.ch.basic_nack(mq.take(work).tag, requeue=False)
    message = mq.take(work)
    assert message.deaths == [(wait, "expired", 3), (work, "rejected", 3)]
    assert message.headers["x-first-death-queue"] == work
    assert message.headers["x-last-death-queue"] == wait


def test_quorum_queue_gives_up_after_twenty_redeliveries_by_default(mq):
    queue, dead = mq.dead_lettering_queue(QUORUM)
    mq.put(queue, "poison")
    for _ in range(21):
        mq.ch.basic_reject(mq.take(queue).tag, requeue=True)
    assert mq.take(dead).deaths == [(queue, "delivery_limit", 1)]
    assert mq.get(queue) is None


def test_celery_style_delay_ladder(mq):
    """Each word of the key says whether to wait at one rung or skip it."""
    target = mq.exchange("topic")
    done = mq.bound_queue(target, "#.jobs")
    rungs = []
    for ttl, prefix in [(50, "*.*."), (100, "*."), (2**27 * 1000, "")]:
        exchange = mq.exchange("topic")
        arguments = QUORUM | {
            "x-message-ttl": ttl,
            "x-overflow": "reject-publish",
            "x-dead-letter-exchange": target,
            "x-dead-letter-strategy": "at-least-once",
        }
        rungs.append(mq.bound_queue(exchange, prefix + "1.#", arguments=arguments))
        mq.ch.exchange_bind(target, exchange, prefix + "0.#")
        target = exchange
    mq.publish(target, "1.0.0.jobs", "in four years")
    mq.publish(target, "0.1.1.jobs", "soon")
    message = mq.take(done)
    assert (message.text, message.method.routing_key) == ("soon", "0.1.1.jobs")
    assert message.deaths == [(rungs[0], "expired", 1), (rungs[1], "expired", 1)]
    assert mq.drain(rungs[2]) == ["in four years"]


# Streams


def test_stream_is_replayed_from_any_offset(mq):
    stream = mq.queue(STREAM)
    mq.put(stream, *"abcd")

    def read(offset, count):
        consumer = mq.consume(stream, 10, arguments={"x-stream-offset": offset})
        messages = consumer.after(count)
        consumer.channel.basic_ack(messages[-1].tag, multiple=True)
        return [(m.headers["x-stream-offset"], m.text) for m in messages]

    everything = list(enumerate("abcd"))
    assert read("first", 4) == everything
    assert read(2, 2) == everything[2:]
    assert read("last", 1)[-1] == (3, "d")
    assert read(datetime(2020, 1, 1, tzinfo=UTC), 4) == everything
