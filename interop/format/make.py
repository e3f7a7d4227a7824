"""Makes a data directory that holds every kind of stored thing, for test_format.py to open.

    cd interop && "$(./run --python)" -m format.make ../target/debug/millrun NEW.tar.xz

The broker is killed twice. What is called `early` was written before the first time, so it is in a
checkpoint's images; what is called `late` is in the journal's later entries.
"""

import argparse
import os
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import pika
from confluent_kafka import Consumer, Producer, TopicPartition

from harness import wire
from harness.broker import Millrun
from harness.http import Api
from harness.process import KAFKA_TOOL, PATIENCE_SECONDS, run, wait_for

FIRST_MS = 1_700_000_000_000
SEGMENTS = "internal.segment.bytes=1024"
FLAGS = ["--group-initial-delay=0s", "--group-session-timeout=30m", "--memory=128MiB"]


def create(broker: Millrun, topic: str, *configs: str, partitions: int = 1) -> None:
    flags = [f"--topic-config={each}" for each in ("retention.ms=-1", *configs)]
    broker.cli("topic", "create", topic, f"--partitions={partitions}", *flags)


def write(broker: Millrun, topic: str, offsets: range, codec: str = "none", keys: int = 99) -> None:
    """Batches of five records, each of which follows from its offset."""
    producer = Producer(broker.settings | {"compression.type": codec, "linger.ms": 1000})
    producer.list_topics(topic, timeout=PATIENCE_SECONDS)
    for n in offsets:
        value, key = f"{topic} {n};" * 10, f"k{n % keys}"
        producer.produce(topic, value, key, 0, timestamp=FIRST_MS + n, headers={"n": str(n)})
        if n % 5 == 4:
            assert producer.flush(PATIENCE_SECONDS) == 0


def early_topics(broker: Millrun) -> None:
    create(broker, "plain", SEGMENTS, partitions=2)
    write(broker, "plain", range(30))
    broker.cli("topic", "trim", "plain", "--partition=0", "--until=2", "--yes")
    for codec in wire.CODECS[1:]:
        create(broker, codec, SEGMENTS)
        write(broker, codec, range(40), codec)
    create(broker, "deleted")
    write(broker, "deleted", range(5))
    broker.cli("topic", "delete", "deleted", "--yes")

    create(broker, "compacted", SEGMENTS, f"delete.retention.ms={10**13}")
    write(broker, "compacted", range(30), keys=3)
    broker.kcat("-P", "-t", "compacted", "-K:", "-Z", stdin="k0:\n")
    configs = ["--topic-config=cleanup.policy=compact", "--topic-config=max.compaction.lag.ms=1"]
    broker.cli("topic", "edit", "compacted", *configs)
    wait_for("compaction", lambda: len(broker.read("compacted")) == 3)


def topology(broker: Millrun) -> None:
    api = Api(broker.server)
    create(broker, "source")
    api("PUT /vhosts/shop")
    for kind in ("direct", "fanout", "topic", "headers", "x-consistent-hash"):
        api(f"PUT /exchanges/shop/{kind}", {"type": kind, "durable": True})
    api("PUT /queues/shop/routed", {"durable": True, "arguments": {"x-max-length": 100}})
    api("POST /bindings/shop/e/topic/e/headers", {"routing_key": "order.#"})
    api("POST /bindings/shop/e/headers/q/routed", {"arguments": {"x-match": "any", "size": 3}})
    policy = {"pattern": "^rou", "apply-to": "queues", "priority": 4}
    api("PUT /policies/shop/cap", policy | {"definition": {"overflow": "reject-publish"}})
    api("PUT /queues/shop/transient", {"durable": False})

    api("PUT /queues/%2F/stream", {"durable": True, "arguments": {"x-queue-type": "stream"}})
    api("PUT /queues/%2F/fed", {"durable": True})
    feed = {"type": "fanout", "durable": True, "arguments": {"x-source-topic": "source"}}
    api("PUT /exchanges/%2F/feed", feed)
    api("POST /bindings/%2F/e/feed/q/fed", {})


def queues(broker: Millrun, age: str) -> Any:
    """Of each queue's messages 0 to 5, 1 and 2 are settled and 4 is held. Returns the holder."""
    channel: Any = pika.BlockingConnection(pika.URLParameters(broker.amqp_url)).channel()
    channel.confirm_delivery()

    def publish(queue: str, n: int) -> None:
        properties = pika.BasicProperties(
            delivery_mode=2, priority=n % 3, message_id=f"m{n}", headers={"n": n}
        )
        channel.basic_publish("", queue, f"{queue} {n}", properties)

    kinds: dict[str, dict[str, Any]] = {
        "classic": {},
        "priority": {"x-max-priority": 2},
        "quorum": {"x-queue-type": "quorum"},
    }
    for kind, arguments in kinds.items():
        queue = f"{age}-{kind}"
        channel.queue_declare(queue, durable=True, arguments=arguments)
        for n in range(5):
            publish(queue, n)
        taken = [channel.basic_get(queue) for _ in range(5)]
        tags = {properties.headers["n"]: method.delivery_tag for method, properties, _ in taken}
        channel.basic_ack(tags[1])
        channel.basic_reject(tags[2], requeue=False)
        channel.basic_reject(tags[0])
        channel.basic_reject(tags[3])
        # Its confirm comes from a commit that has the settlements too.
        publish(queue, 5)
    publish("stream", len(broker.read("stream")))
    broker.cli("produce", "source", age)
    depth = len(broker.read("source"))
    wait_for("the feed", lambda: Api(broker.server)("GET /queues/%2F/fed")["messages"] == depth)
    return channel


def member(broker: Millrun, age: str, protocol: str) -> Consumer:
    settings = {"group.id": f"{age}-{protocol}", "group.protocol": protocol, "client.id": age}
    if protocol == "classic":
        settings["session.timeout.ms"] = settings["max.poll.interval.ms"] = "1800000"
    consumer = Consumer(broker.settings | settings | {"enable.auto.commit": False})
    consumer.subscribe(["plain"])
    wait_for("an assignment", lambda: (consumer.poll(0.1), consumer.assignment())[1])
    consumer.commit(offsets=[TopicPartition("plain", 0, 11, protocol)], asynchronous=False)
    return consumer


def one_life(broker: Millrun, age: str) -> list[object]:
    """Returns the clients, which must stay as they are until the broker is killed."""
    create(broker, age)
    run(KAFKA_TOOL, "run-class", Path(__file__).with_name("Transactions.java"), broker.address, age)
    create(broker, f"{age}-idempotent")
    batch = wire.batch_of_one(wire.new_producer_id(broker), 0, b"once")
    assert wire.produce(broker, f"{age}-idempotent", batch) == (0, 0)
    return [member(broker, age, "classic"), member(broker, age, "consumer"), queues(broker, age)]


def explicit_transactions(broker: Millrun) -> Producer:
    """The one that stays open has a fixed deadline, so it is aborted whenever it is next seen."""
    create(broker, "explicit")
    settings = {"transactional.id": "explicit", "transaction.timeout.ms": 20_000}
    producer = Producer(broker.settings | settings)
    producer.init_transactions(PATIENCE_SECONDS)
    for fate in ("committed", "aborted", "overdue"):
        producer.begin_transaction()
        producer.produce("explicit", fate)
        assert producer.flush(PATIENCE_SECONDS) == 0
        if fate == "committed":
            producer.commit_transaction(PATIENCE_SECONDS)
        elif fate == "aborted":
            producer.abort_transaction(PATIENCE_SECONDS)
    return producer


def users(broker: Millrun) -> None:
    Api(broker.server)("POST /users/root", {"password": "root's password", "role": "admin"})
    api = Api(broker.server, ("root", "root's password"))
    for name, role in {"shop": "client", "watch": "monitor", "gone": "client"}.items():
        api(f"POST /users/{name}", {"password": f"{name}'s password", "role": role})
    api("DELETE /users/gone")
    topics = {"kind": "topic", "pattern": "pla*", "rights": {"read": True}}
    routed = {"kind": "queue", "vhost": "shop", "pattern": "routed", "rights": {"write": True}}
    api("POST /users/shop/grant", [topics, routed])


def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid, entry.gid, entry.uname, entry.gname, entry.mtime = 0, 0, "", "", 0
    return entry


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("archive", type=Path)
    options = parser.parse_args()
    if options.archive.exists():
        parser.error(f"{options.archive} exists, and a frozen directory is never made again")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        broker = Millrun(options.binary.resolve(), Path(scratch, "data"), False, FLAGS)
        try:
            early_topics(broker)
            topology(broker)
            clients = one_life(broker, "early")
            broker.crash_and_restart()
            clients += one_life(broker, "late")
            write(broker, "plain", range(30, 35))
            clients.append(explicit_transactions(broker))
            users(broker)
        finally:
            broker.kill()
        with tarfile.open(options.archive, "x:xz") as archive:
            archive.add(broker.data, "data", filter=anonymous)
    # The clients would wait to take leave of a broker that has gone.
    os._exit(0)


if __name__ == "__main__":
    main()
