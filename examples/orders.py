#!/usr/bin/env python3
"""One log, both protocols: a Kafka producer writes orders to a topic with one partition, twenty
AMQP workers share them, with retries and a dead-letter queue, and a Kafka group replays them.

Kill the broker while this runs, and start it again: every client reconnects, and no order is lost.
It prints a line for each delivery, and then a summary. It needs confluent-kafka and pika.
"""

import argparse
import json
import sys
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

import pika
from confluent_kafka import Consumer, Producer
from pika.adapters.blocking_connection import BlockingChannel
from pika.exceptions import AMQPError

WORKERS = 20
RETRIES = 3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kafka", default="127.0.0.1:9092")
parser.add_argument("--amqp", default="amqp://guest:guest@127.0.0.1:5672/%2F")
parser.add_argument("--topic", default="orders", help="also names the exchange and the queues")
parser.add_argument("--orders", type=int, default=1000)
parser.add_argument("--rate", type=float, default=200, help="orders a second")
args = parser.parse_args()

WORK, DEAD = f"{args.topic}.work", f"{args.topic}.dead"
KAFKA = {"bootstrap.servers": args.kafka, "reconnect.backoff.max.ms": 500, "log_level": 2}
# Tells this run's orders from those that an earlier one left in the topic.
RUN = uuid.uuid4().hex
outcomes: dict[int, str] = {}
finished = threading.Event()


def declare() -> None:
    """All that joins the two sides."""
    with pika.BlockingConnection(pika.URLParameters(args.amqp)) as connection:
        channel = connection.channel()
        source = {"x-source-topic": args.topic}
        channel.exchange_declare(args.topic, "topic", durable=True, arguments=source)
        channel.queue_declare(DEAD, durable=True)
        retries = {
            "x-queue-type": "quorum",
            "x-delivery-limit": RETRIES,
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": DEAD,
        }
        channel.queue_declare(WORK, durable=True, arguments=retries)
        channel.queue_bind(WORK, args.topic, "order.#")


def produce() -> None:
    """An idempotent producer retries through a restart without writing an order twice."""
    producer = Producer(KAFKA | {"enable.idempotence": True})
    for number in range(args.orders):
        order = json.dumps({"run": RUN, "number": number})
        producer.produce(args.topic, order, key=f"order.{('eu', 'us')[number % 2]}")
        time.sleep(1 / args.rate)
    if producer.flush(60) > 0:
        sys.exit("the broker did not take every order")


def work(number: int, redelivered: bool) -> str:
    """One order in fifty can never be shipped, and one in ten fails the first time."""
    time.sleep(0.02)
    fails = number % 50 == 49 or (number % 10 == 3 and not redelivered)
    return "failed" if fails else "shipped"


def consume(queue: str, handle: Callable[[int, bool], str]) -> None:
    while not finished.is_set():
        try:
            with pika.BlockingConnection(pika.URLParameters(args.amqp)) as connection:
                channel = connection.channel()
                channel.basic_qos(prefetch_count=1)
                for method, _, body in channel.consume(queue, inactivity_timeout=0.2):
                    if method and body:
                        settle(channel, method, json.loads(body), handle)
                    elif finished.is_set():
                        break
        except (AMQPError, OSError):
            time.sleep(0.2)


def settle(
    channel: BlockingChannel, method: Any, order: Any, handle: Callable[[int, bool], str]
) -> None:
    outcome = handle(order["number"], method.redelivered)
    if order["run"] == RUN:
        flag = " redelivered" if method.redelivered else ""
        sys.stdout.write(f"order {order['number']} {outcome}{flag}\n")
        sys.stdout.flush()
        if outcome != "failed":
            outcomes[order["number"]] = outcome
    if outcome == "failed":
        channel.basic_nack(method.delivery_tag, requeue=True)
    else:
        channel.basic_ack(method.delivery_tag)


def replay() -> list[int]:
    """The workers have removed nothing from the topic."""
    group = {"group.id": f"{args.topic}.replay", "auto.offset.reset": "earliest"}
    consumer = Consumer(KAFKA | group)
    consumer.subscribe([args.topic])
    numbers: list[int] = []
    while args.orders - 1 not in numbers[-1:]:
        if (record := consumer.poll(1)) and not record.error():
            order = json.loads(record.value() or "")
            numbers += [order["number"]] if order["run"] == RUN else []
    consumer.close()
    return numbers


def main() -> None:
    declare()
    jobs = [(WORK, work)] * WORKERS + [(DEAD, lambda _number, _redelivered: "dead")]
    threads = [threading.Thread(target=consume, args=job, daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    produce()
    while len(outcomes) < args.orders:
        time.sleep(0.1)
    finished.set()
    for thread in threads:
        thread.join()
    replayed = replay()
    dead = list(outcomes.values()).count("dead")
    print(f"{args.orders - dead} shipped, {dead} dead, {len(replayed)} replayed")


if __name__ == "__main__":
    main()
