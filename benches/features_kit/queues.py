"""The cases on queues: pika, queue arguments, and very many queues."""

import json
import warnings
from collections.abc import Callable
from itertools import islice
from typing import Any

import pika

from harness.broker import Millrun
from harness.http import Api
from harness.process import PATIENCE_SECONDS, wait_for

from .topics import time_lag
from .trial import Case, Trial, expect, text

CALLS, PRIORITIES, PAGE = 5, 10, 50
TO_DEAD = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}


def connected(trial: Trial, arguments: dict[str, Any] | None = None) -> tuple[Millrun, Any]:
    """A broker with the queues `work` and `dead`, and a channel to it."""
    broker = trial.serve()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        channel = pika.BlockingConnection(pika.URLParameters(broker.amqp_url)).channel()
    channel.queue_declare("work", durable=True, arguments=arguments)
    channel.queue_declare("dead", durable=True)
    return broker, channel


def await_depth(channel: Any, queue: str, depth: int) -> None:
    wait_for(
        f"{queue} to hold {depth} messages",
        lambda: channel.queue_declare(queue, passive=True).method.message_count == depth,
    )


def receive(channel: Any, count: int, settle: Callable[[int], None]) -> list[str]:
    bodies = []
    for method, _, body in islice(
        channel.consume("work", inactivity_timeout=PATIENCE_SECONDS), count
    ):
        settle(method.delivery_tag)
        bodies.append(body.decode())
    channel.cancel()
    return bodies


def drained(broker: Millrun, queue: str) -> str:
    return broker.cli("consume", f"queue:{queue}", "--until=end")


def pika_publish(trial: Trial) -> None:
    (broker, channel), lines = connected(trial), trial.lines()
    with trial.timed():
        for line in lines:
            channel.basic_publish("", "work", line)
        await_depth(channel, "work", trial.size)
    expect("the queue", drained(broker, "work"), text(lines))


def pika_confirm(trial: Trial) -> None:
    (broker, channel), lines = connected(trial), trial.lines()
    channel.confirm_delivery()
    with trial.timed():
        for line in lines:
            channel.basic_publish("", "work", line, pika.BasicProperties(delivery_mode=2))
    expect("the queue", drained(broker, "work"), text(lines))


def pika_consume(trial: Trial) -> None:
    (broker, channel), lines = connected(trial), trial.lines()
    broker.cli("produce", "queue:work", stdin=text(lines))
    with trial.timed():
        found = receive(channel, trial.size, channel.basic_ack)
    expect("the deliveries", found, lines)


def priority(trial: Trial) -> None:
    (_, channel), lines = connected(trial, {"x-max-priority": PRIORITIES - 1}), trial.lines()
    with trial.timed():
        for line in lines:
            properties = pika.BasicProperties(priority=int(line) % PRIORITIES)
            channel.basic_publish("", "work", line, properties)
        await_depth(channel, "work", trial.size)
        found = receive(channel, trial.size, channel.basic_ack)
    expect("the deliveries", found, sorted(lines, key=lambda line: -(int(line) % PRIORITIES)))


def ttl(trial: Trial) -> None:
    broker, channel = connected(trial, TO_DEAD | {"x-message-ttl": 50})
    lines = text(trial.lines())
    with trial.timed():
        broker.cli("produce", "queue:work", stdin=lines)
        await_depth(channel, "dead", trial.size)
    expect("what expired", drained(broker, "dead"), lines)


def dead_letter(trial: Trial) -> None:
    (broker, channel), lines = connected(trial, TO_DEAD), text(trial.lines())
    broker.cli("produce", "queue:work", stdin=lines)
    with trial.timed():
        receive(channel, trial.size, lambda tag: channel.basic_reject(tag, requeue=False))
        await_depth(channel, "dead", trial.size)
    expect("the dead letters", drained(broker, "dead"), lines)


def produce(trial: Trial) -> None:
    (broker, _), lines = connected(trial), text(trial.lines())
    with trial.timed():
        broker.cli("produce", "queue:work", stdin=lines)
    expect("the queue", drained(broker, "work"), lines)


def consume(trial: Trial) -> None:
    (broker, _), lines = connected(trial), text(trial.lines())
    broker.cli("produce", "queue:work", stdin=lines)
    with trial.timed():
        found = drained(broker, "work")
    expect("the output", found, lines)


def names(trial: Trial) -> list[str]:
    return [f"queue-{number:06}" for number in range(trial.size)]


def declare(trial: Trial) -> None:
    broker, channel = connected(trial)
    with trial.timed():
        for name in names(trial):
            channel.queue_declare(name, durable=True)
    found = Api(broker.server)("GET /queues?name=queue-")
    expect("the queues", [queue["name"] for queue in found], names(trial))


def crowded(trial: Trial) -> Millrun:
    """A broker with `size` queues, each bound to an exchange and holding one message."""
    broker = trial.serve()
    queues = [{"vhost": "/", "name": name, "durable": True} for name in names(trial)]
    binding = {"vhost": "/", "source": "amq.fanout", "destination_type": "queue", "routing_key": ""}
    bindings = [binding | {"destination": name} for name in names(trial)]
    Api(broker.server)("POST /definitions", {"queues": queues, "bindings": bindings})
    broker.cli("produce", "exchange:amq.fanout", "hello")
    return broker


def fetched(trial: Trial, path: str) -> list[str]:
    api = Api(crowded(trial).server)
    with trial.timed(trial.size * CALLS):
        replies = [api.fetch(f"GET {path}") for _ in range(CALLS)]
    expect("the statuses", [status for status, _ in replies], [200] * CALLS)
    return [body for _, body in replies]


def console_page(trial: Trial, kind: str, sort: str, field: str) -> None:
    """The request that the console makes for a sorted list."""
    path = f"/api/{kind}?sort={sort}&page=1&page_size={PAGE}&pagination=true"
    for page in map(json.loads, fetched(trial, path)):
        expect("the page", [item[field] for item in page["items"]], names(trial)[:PAGE])


def console_queues(trial: Trial) -> None:
    console_page(trial, "queues", "messages", "name")


def console_bindings(trial: Trial) -> None:
    console_page(trial, "exchanges/%2F/amq.fanout/bindings/source", "destination", "destination")


def console_overview(trial: Trial) -> None:
    for overview in map(json.loads, fetched(trial, "/api/overview")):
        expect("the messages", overview["queue_totals"]["messages"], trial.size)


def metrics(trial: Trial) -> None:
    for page in fetched(trial, "/metrics"):
        ready = (x for x in page.splitlines() if x.startswith("millrun_queue_messages_ready{"))
        expect("the depths", [float(line.split()[-1]) for line in ready], [1] * trial.size)


def lag(trial: Trial) -> None:
    time_lag(trial, crowded(trial), [1] * trial.size)


CASES = [
    Case("pika-publish", pika_publish, 3000, 20),
    Case("pika-confirm", pika_confirm, 300, 5),
    Case("pika-consume", pika_consume, 3000, 20),
    Case("priority", priority, 3000, 20),
    Case("ttl", ttl, 30_000, 20),
    Case("dead-letter", dead_letter, 3000, 20),
    Case("produce-queue", produce, 50_000, 20),
    Case("consume-queue", consume, 50_000, 20),
    Case("declare", declare, 1000, 6, "queue"),
    Case("console-queues", console_queues, 1000, 6, "queue"),
    Case("console-bindings", console_bindings, 1000, 6, "queue"),
    Case("console-overview", console_overview, 1000, 6, "queue"),
    Case("metrics", metrics, 1000, 6, "queue"),
    Case("lag-queues", lag, 1000, 6, "queue"),
]
