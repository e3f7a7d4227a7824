"""What was confirmed or declared before `kill -9` is there afterwards."""

import pika.exceptions
import pytest
from pika import spec

from harness.process import PATIENCE_SECONDS, wait_for

pytestmark = pytest.mark.owns_broker
PERSISTENT = b"".join(spec.BasicProperties(delivery_mode=2).encode())


def test_confirmed_messages_and_definitions_survive_kill_9(broker, connect, wire):
    before = connect()
    front = before.exchange("topic", durable=True)
    back = before.exchange("fanout", durable=True)
    before.ch.exchange_bind(back, front, "order.#")
    queues = [
        before.bound_queue(back, arguments={"x-queue-type": kind}) for kind in ("classic", "quorum")
    ]
    # On RabbitMQ, a quorum queue that is killed just after its declaration stays unusable.
    before.sleep(2)
    urgent, dead = before.dead_lettering_queue({"x-max-priority": 5})
    for body, priority in [("low", 1), ("high", 5)]:
        before.put(urgent, body, delivery_mode=2, priority=priority, headers={"trace": body})
    assert before.take(urgent).text == "high"
    exclusive = before.queue(name="", durable=False, exclusive=True)
    deleted = before.queue()
    before.ch.queue_delete(deleted)

    sent = [str(n) for n in range(3000)]
    wire.open().call(spec.Confirm.Select())
    for body in sent[:2000]:
        wire.publish(front, "order.new", body.encode(), PERSISTENT)
    assert set(wire.confirms(2000).values()) == {"ack"}
    for body in sent[2000:]:
        wire.publish(front, "order.new", body.encode(), PERSISTENT)
    broker.crash_and_restart()

    after = connect()
    assert (after.queue_exists(exclusive), after.queue_exists(deleted)) == (False, False)
    # RabbitMQ listens before a quorum queue has elected its leader.
    wait_for("the queues to recover", lambda: all(map(after.depth, queues)))
    assert after.publish(front, "order.late", "last", mandatory=True, delivery_mode=2) == "ack"
    for queue in queues:
        consumer = after.consume(queue, auto_ack=True)
        assert after.eventually(lambda got=consumer.messages: got and got[-1].text == "last")
        found = consumer.texts(0)[:-1]
        assert len(found) >= 2000, "lost a confirmed message"
        assert found == sent[: len(found)], "invented, repeated or reordered a message"

    held = after.take(urgent)
    assert (held.text, held.headers, held.method.redelivered) == ("high", {"trace": "high"}, True)
    after.ch.basic_reject(held.tag, requeue=False)
    assert after.take(dead).deaths == [(urgent, "rejected", 1)]
    assert after.drain(urgent) == ["low"]


@pytest.mark.millrun
def test_sigterm_closes_connections_with_320_and_counts_no_delivery(broker, connect, wire):
    before = connect()
    queue = before.queue({"x-queue-type": "quorum"})
    before.put(queue, "held")
    before.take(queue)
    wire.open()
    broker.stop()
    close = wire.method()
    broker.start()
    assert (close.reply_code, close.class_id) == (320, 0)
    assert close.reply_text.endswith("broker forced connection closure with reason 'shutdown'")
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker):
        before.sleep(PATIENCE_SECONDS)
    again = connect().take(queue)
    assert (again.method.redelivered, again.headers) == (True, {})
