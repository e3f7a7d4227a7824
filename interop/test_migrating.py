"""The steps of docs/migrating.md. They start several JVMs, so they need MILLRUN_MIGRATE=1."""

import json
import os
import re
from contextlib import ExitStack, closing
from urllib.parse import quote

import pika
import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import ConfigResource

from harness.broker import Broker, Kafka, OwnedBroker
from harness.manual import Manual
from harness.process import PATIENCE_SECONDS, ROOT, free_port, run, wait_for
from harness.rabbitmq import RabbitMQ

pytestmark = [
    pytest.mark.millrun,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not os.environ.get("MILLRUN_MIGRATE"), reason="needs MILLRUN_MIGRATE=1"),
]
PARTITIONS = range(3)
GROUP = "billing"
# Records are numbered in each partition. The first few are deleted, so the sides' offsets differ.
DELETED, BEFORE, DURING, READ = 50, 400, 600, 590
CONFIG = {"retention.ms": "3600000", "cleanup.policy": "compact,delete"}


@pytest.fixture
def stack(monkeypatch, tmp_path):
    """What a test started, which is stopped before its directory is removed."""
    monkeypatch.setenv("KAFKA_HEAP_OPTS", "-Xmx384M")
    monkeypatch.setenv("KAFKA_JVM_PERFORMANCE_OPTS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
    with ExitStack() as started:
        yield started


def kafka_cluster(stack, monkeypatch, data):
    """Three brokers that want two copies of every write. The first is also the controller."""
    monkeypatch.setenv("KAFKA_CLUSTER_ID", "bWlsbHJ1bi1taWdyYXRpbg")
    ports, voter = [free_port() for _ in range(3)], f"127.0.0.1:{free_port()}"
    for node, port in enumerate(ports, 1):
        listeners = f"PLAINTEXT://127.0.0.1:{port}" + (f",CONTROLLER://{voter}" * (node == 1))
        properties = [f"node.id={node}", f"controller.quorum.voters=1@{voter}"]
        properties += [f"listeners={listeners}", *["process.roles=broker"] * (node > 1)]
        properties += ["offsets.topic.replication.factor=3", "offsets.topic.num.partitions=2"]
        properties += ["min.insync.replicas=2"]
        home = data / str(node)
        command = [ROOT / "benches/peers/kafka", home, str(port), *properties]
        stack.callback(OwnedBroker(port, home, command).stop)
    cluster = Broker(f"127.0.0.1:{ports[0]}")
    wait_for("three brokers", lambda: "3 brokers" in cluster.kcat("-L", "-m", "60"))
    return cluster


def write(broker, topic, numbers, end_transaction=None):
    settings = {"enable.idempotence": True, "compression.type": "zstd"}
    settings |= {"transactional.id": topic} if end_transaction else {}
    producer = Producer(broker.settings | settings)
    if end_transaction:
        producer.init_transactions(PATIENCE_SECONDS)
        producer.begin_transaction()
    for number in numbers:
        for partition in PARTITIONS:
            fields = {"key": str(number), "headers": {"n": str(number)}, "partition": partition}
            producer.produce(topic, f"order {number}", **fields)
    assert producer.flush(PATIENCE_SECONDS) == 0
    if end_transaction:
        end_transaction(producer, PATIENCE_SECONDS)


def read(broker, topic, until, reset):
    """The group reads each partition to just before that number, commits there and leaves."""
    settings = {"group.id": GROUP, "auto.offset.reset": reset, "enable.auto.commit": False}
    found, places = {partition: [] for partition in PARTITIONS}, {}
    with closing(Consumer(broker.settings | settings)) as consumer:
        consumer.subscribe([topic])
        while len(places) < len(PARTITIONS):
            record = consumer.poll(PATIENCE_SECONDS)
            assert record is not None and not record.error(), record and record.error()
            number, partition = int(record.key()), record.partition()
            assert record.value() == b"order %d" % number
            assert record.headers() == [("n", record.key())]
            if number < until:
                found[partition].append(number)
            if number == until - 1:
                places[partition] = TopicPartition(topic, partition, record.offset() + 1)
        consumer.commit(offsets=list(places.values()), asynchronous=False)
    return found


def mirror(stack, home, old, new, copies, lose_old=False):
    topic = old.create_topic(len(PARTITIONS), CONFIG)
    write(old, topic, range(BEFORE // 4))
    for end in (Producer.abort_transaction, Producer.commit_transaction):
        write(old, topic, range(BEFORE // 4, BEFORE), end)
    trims = [TopicPartition(topic, partition, DELETED) for partition in PARTITIONS]
    for trimmed in old.admin.delete_records(trims).values():
        trimmed.result()
    read(old, topic, BEFORE // 2, "earliest")

    variables = {"OLD": old.address, "NEW": new.address, "COPIES": str(copies), "GROUP": GROUP}
    manual = Manual("migrating.md", home, **variables)
    manual.run("Configure")
    maker = manual.start("Copy")
    stack.callback(lambda: (maker.kill(), print(maker.complaints())))

    def wait_until_copied(count):
        def copied():
            maker.check_running()
            exists = topic in new.admin.list_topics(timeout=PATIENCE_SECONDS).topics
            return exists and len(new.read(topic)) == (count - DELETED) * len(PARTITIONS)

        wait_for(f"{count} records to be copied", copied)

    wait_until_copied(BEFORE)
    write(old, topic, range(BEFORE, READ))
    read(old, topic, READ, "error")
    wait_until_copied(READ)
    write(old, topic, range(READ, DURING))
    wait_until_copied(DURING)

    def is_complete():
        report = manual.run("Check the records")
        ends = re.findall(rf"^{topic}:(\d+):(\d+)$", report, re.MULTILINE)
        lasts = re.findall(rf'"partition":(\d+),"topic":"{topic}".*"offset":(\d+)', report)
        lasts = {partition: int(last) + 1 for partition, last in lasts}
        return len(ends) == len(PARTITIONS) and {at: int(end) for at, end in ends} == lasts

    def has_moved():
        offsets = new.committed(GROUP)
        return all(offsets.get(partition, 0) > BEFORE - DELETED for partition in PARTITIONS)

    wait_for("the check to show a complete copy", is_complete)
    wait_for("the group's offsets to be copied", has_moved)
    on_old = old.admin.list_topics(timeout=PATIENCE_SECONDS).topics
    assert [name for name in on_old if not name.startswith("__")] == [topic]
    if lose_old:
        old.kill()
        old.stop = old.kill
    assert manual.run("Check the groups").count(topic) == len(PARTITIONS)
    maker.kill()

    write(new, topic, range(DURING, DURING + 20))
    for numbers in read(new, topic, DURING + 20, "error").values():
        print(f"the group read {READ - numbers[0]} records again")
        assert BEFORE < numbers[0] <= READ, "skipped records, or lost its place"
        assert numbers == list(range(numbers[0], DURING + 20))
    [configs] = new.admin.describe_configs([ConfigResource("topic", topic)]).values()
    assert {name: configs.result()[name].value for name in CONFIG} == CONFIG
    layout = new.admin.list_topics(topic, PATIENCE_SECONDS).topics[topic].partitions
    assert [len(partition.replicas) for partition in layout.values()] == [copies] * len(PARTITIONS)


def test_from_kafka(stack, start_broker, tmp_path):
    kafka = Kafka(tmp_path / "kafka", short_sessions=False)
    stack.callback(kafka.stop)
    mirror(stack, tmp_path, kafka, stack.enter_context(start_broker()), copies=1)


def test_to_a_kafka_cluster(stack, start_broker, tmp_path, monkeypatch):
    cluster = kafka_cluster(stack, monkeypatch, tmp_path)
    mirror(stack, tmp_path, stack.enter_context(start_broker()), cluster, copies=3)


def test_to_a_standby(stack, start_broker, tmp_path):
    first, standby = (stack.enter_context(start_broker()) for _ in range(2))
    mirror(stack, tmp_path, first, standby, copies=1, lose_old=True)


def api(server, path, *options):
    reply = run("curl", "-sS", "--fail-with-body", "-u", "guest:guest", server + path, *options)
    return json.loads(reply or "null")


def topology(server):
    file = api(server, "/api/definitions")
    sections = ("policies", "exchanges", "queues", "bindings")
    return {json.dumps(entry, sort_keys=True) for section in sections for entry in file[section]}


def channel(broker, vhost):
    url = broker.amqp_url.removesuffix("%2F") + quote(vhost, safe="")
    return pika.BlockingConnection(pika.URLParameters(url)).channel()


def test_from_rabbitmq_and_back(stack, start_broker, tmp_path):
    millrun, http = stack.enter_context(start_broker()), free_port()
    rabbit, server = RabbitMQ(tmp_path / "rabbitmq", http), f"http://127.0.0.1:{http}"
    stack.callback(rabbit.stop)
    sample = ROOT / "server/tests/server/rabbitmq-4.2-export.json"
    api(server, "/api/definitions", "--json", f"@{sample}")
    original = topology(server)
    queues = [("/", "shop.billing"), ("/", "shop.mail"), ("staging", "café")]
    bodies = [str(number).encode() for number in range(200)]
    properties = pika.BasicProperties(delivery_mode=2, headers={"trace": "t"})
    for vhost, queue in queues:
        sender = channel(rabbit, vhost)
        sender.confirm_delivery()
        for body in bodies:
            sender.basic_publish("", queue, body, properties, mandatory=True)
        sender.connection.close()

    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login guest password guest\n")
    url = millrun.amqp_url.removesuffix("/%2F")
    variables = {"RABBIT": server, "MILLRUN": millrun.server, "MILLRUN_AMQP_URL": url}
    manual = Manual("migrating.md", tmp_path, **variables)
    assert "'shop'" in manual.run("Export") and not topology(millrun.server)
    manual.run("Import")
    assert topology(millrun.server) == original
    manual.run("Move the messages")
    for vhost, queue in queues:
        receiver = channel(millrun, vhost)
        deliveries = receiver.consume(queue, auto_ack=True, inactivity_timeout=PATIENCE_SECONDS)
        for body, (_, found, received) in zip(bodies, deliveries, strict=False):
            assert (received, found.headers["trace"], found.delivery_mode) == (body, "t", 2)
        receiver.connection.close()

    for vhost in ("%2F", "staging"):
        api(server, f"/api/vhosts/{vhost}", "-X", "DELETE")
    assert not topology(server)
    manual.run("Back to RabbitMQ")
    assert topology(server) == original
