"""Today's build opens a directory that format 1's first build wrote, and finds all that it held.

make.py says what is in it. If one of these fails, mend the broker: the directory never changes.
"""

import json
import struct
import tarfile
from contextlib import closing

import pika
import pytest
from confluent_kafka import Consumer, TopicPartition

from harness import wire
from harness.broker import Millrun
from harness.http import Api
from harness.process import PATIENCE_SECONDS, ROOT, run, wait_for

pytestmark = pytest.mark.millrun

ARCHIVE = ROOT / "tools/tests/data/format-1.tar.xz"
FIRST_MS = 1_700_000_000_000
AGES = ["early", "late"]
END_TXN = 26
# These are settings of the broker, and not of the directory. Without them the date would matter.
FLAGS = ["--offsets-retention=36500d", "--transactional-id-retention=36500d"]
FLAGS += ["--group-session-timeout=30m"]


def unpack(directory):
    with tarfile.open(ARCHIVE) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(directory)
    return directory / "data"


def login(broker, name):
    return Api(broker.server, (name, f"{name}'s password"))


@pytest.fixture(scope="module")
def opened(millrun_binary, tmp_path_factory):
    """The broker, whose users are then deleted so that the other tests need no login."""
    data = unpack(tmp_path_factory.mktemp("format"))
    broker = Millrun(millrun_binary, data, False, FLAGS)
    try:
        root = login(broker, "root")
        for name in ("shop", "watch", "root"):
            root(f"DELETE /users/{name}")
        yield broker
    finally:
        broker.stop()


@pytest.fixture
def channel(opened):
    with closing(pika.BlockingConnection(pika.URLParameters(opened.amqp_url))) as connection:
        yield connection.channel()


def records(broker, topic):
    lines = broker.cli("consume", topic, "--until=end", "--json").splitlines()
    return list(map(json.loads, lines))


def values(broker, topic):
    return [record["value"] for record in records(broker, topic)]


def drain(channel, queue):
    return list(iter(lambda: channel.basic_get(queue, auto_ack=True), (None, None, None)))


def test_it_verifies_and_has_closed_segments_and_a_tail_only_in_the_journal(
    millrun_binary, tmp_path
):
    data = unpack(tmp_path)
    assert "FAULT" not in run(millrun_binary, "dump", data, "--verify")

    def holders(text):
        return {f.suffix for f in data.rglob("*.*") if f.is_file() and text in f.read_bytes()}

    assert ".log" in holders(b"plain 2;")
    assert holders(b"plain 34;") == {".journal"}
    assert list(data.glob("logs/*/*.index"))
    assert list(data.glob("logs/*/*.*.log")), "a segment that compaction rewrote"


@pytest.mark.parametrize("topic", ["plain", *wire.CODECS[1:]])
def test_records(opened, topic):
    found = opened.kcat("-C", "-t", topic, "-e", "-q", "-f", "%p %o %T %k %h %s\n")
    assert found.splitlines() == [
        f"0 {n} {FIRST_MS + n} k{n} n={n} " + f"{topic} {n};" * 10
        for n in (range(2, 35) if topic == "plain" else range(40))
    ]
    assert opened.kcat("-Q", "-t", f"{topic}:0:{FIRST_MS + 12}").split()[-1] == "12"
    if topic != "plain":
        assert {batch.codec for batch in wire.stored_batches(opened, topic)} == {topic}


def test_the_catalog(opened):
    topics = opened.admin.list_topics(timeout=PATIENCE_SECONDS).topics
    singles = "gzip snappy lz4 zstd compacted source stream explicit early late"
    singles += " early-idempotent late-idempotent"
    found = {name: len(topic.partitions) for name, topic in topics.items()}
    assert found == dict.fromkeys(singles.split(), 1) | {"plain": 2}
    configs = Api(opened.server)("GET /topics/compacted")["configs"]
    found = {config["name"]: config["value"] for config in configs}
    assert (found["cleanup.policy"], found["delete.retention.ms"]) == ("compact", str(10**13))


def test_a_compacted_topic(opened):
    assert [(r["offset"], r["key"], r["value"]) for r in records(opened, "compacted")] == [
        (28, "k1", "compacted 28;" * 10),
        (29, "k2", "compacted 29;" * 10),
        (30, "k0", None),
    ]


@pytest.mark.parametrize("age", AGES)
@pytest.mark.parametrize("protocol", ["classic", "consumer"])
def test_groups(opened, age, protocol):
    group = opened.describe_group(f"{age}-{protocol}")
    assert (group.type.name.lower(), group.state.name) == (protocol, "STABLE")
    [member] = group.members
    held = sorted((each.topic, each.partition) for each in member.assignment.topic_partitions)
    assert (member.client_id, held) == (age, [("plain", 0), ("plain", 1)])
    with closing(Consumer(opened.settings | {"group.id": group.group_id})) as consumer:
        [commit] = consumer.committed([TopicPartition("plain", 0)], PATIENCE_SECONDS)
    assert (commit.offset, commit.metadata) == (11, protocol)


def end_transaction(broker, name, batch, commit):
    """As its producer would under KIP-890. The id and the epoch are those in its batch."""
    body = struct.pack(f">xB{len(name)}s10s?x", len(name) + 1, name.encode(), batch[43:53], commit)
    assert struct.unpack_from(">5xh", wire.exchange(broker, END_TXN, 5, body)) == (0,)


@pytest.mark.parametrize("age", AGES)
def test_transactions_are_as_they_were_left_and_the_open_ones_can_end(opened, age):
    assert values(opened, age) == ["committed"]
    assert opened.committed(f"{age}-committed") == {0: 7}
    assert opened.committed(f"{age}-aborted") == opened.committed(f"{age}-staged") == {}
    everything = ["-e", "-q", "-X", "isolation.level=read_uncommitted", "-f", "%s %o\n"]
    offsets = dict(map(str.split, opened.kcat("-C", "-t", age, *everything).splitlines()))
    assert list(offsets) == ["committed", "aborted", "open", "staged"]

    for fate, commit in [("open", False), ("staged", True)]:
        _, batch = wire.fetch(opened, age, int(offsets[fate]))
        end_transaction(opened, f"{age}-{fate}", batch, commit)
    assert values(opened, age) == ["committed", "staged"]
    assert opened.committed(f"{age}-staged") == {0: 7}


def test_an_overdue_transaction_of_the_explicit_protocol_is_aborted(opened):
    opened.cli("produce", "explicit", "next")
    wait_for("the abort", lambda: "next" in values(opened, "explicit"))
    assert values(opened, "explicit") == ["committed", "next"]
    everything = opened.kcat("-C", "-t", "explicit", "-eq", "-Xisolation.level=read_uncommitted")
    assert everything.split() == ["committed", "aborted", "overdue", "next"]


def test_producer_ids_are_not_given_out_again(opened):
    used = [
        batch.producer_id
        for age in AGES
        for batch in wire.stored_batches(opened, f"{age}-idempotent")
    ]
    assert wire.new_producer_id(opened) > max(used) >= 0


def test_the_topology(opened):
    api = Api(opened.server)
    assert [vhost["name"] for vhost in api("GET /vhosts")] == ["/", "shop"]
    exchanges = {each["name"]: each["type"] for each in api("GET /exchanges/shop")}
    for kind in ("direct", "fanout", "topic", "headers", "x-consistent-hash"):
        assert exchanges[kind] == kind
    assert [
        (each["source"], each["destination"], each["routing_key"], each["arguments"])
        for each in api("GET /bindings/shop")
        if each["source"]
    ] == [
        ("headers", "routed", "", {"x-match": "any", "size": 3}),
        ("topic", "headers", "order.#", {}),
    ]
    policy = {"vhost": "shop", "name": "cap", "pattern": "^rou", "apply-to": "queues"}
    definition = {"overflow": "reject-publish"}
    assert api("GET /policies") == [policy | {"priority": 4, "definition": definition}]
    [queue] = api("GET /queues/shop")
    assert (queue["name"], queue["policy"]) == ("routed", "cap")
    assert queue["arguments"]["x-max-length"] == 100

    for size in (2, 3):
        message = {
            "routing_key": "order.eu",
            "payload": "",
            "properties": {"headers": {"size": size}},
        }
        assert api("POST /exchanges/shop/topic/publish", message)["routed"] == (size == 3)


@pytest.mark.parametrize("age", AGES)
@pytest.mark.parametrize(
    ("kind", "order"),
    [("classic", [0, 3, 4, 5]), ("priority", [5, 4, 0, 3]), ("quorum", [0, 3, 4, 5])],
)
def test_queues_hold_what_was_not_settled(opened, channel, age, kind, order):
    queue = f"{age}-{kind}"
    found = Api(opened.server)(f"GET /queues/%2F/{queue}")
    assert found["type"] == ("quorum" if kind == "quorum" else "classic")
    messages = drain(channel, queue)
    assert [
        (method.routing_key, p.priority, p.message_id, p.headers["n"], body.decode())
        for method, p, body in messages
    ] == [(queue, n % 3, f"m{n}", n, f"{queue} {n}") for n in order]
    if kind == "quorum":
        counts = [p.headers.get("x-delivery-count", 0) for _, p, _ in messages]
        assert (counts[0], counts[1], counts[3]) == (1, 1, 0)


def test_a_stream_over_both_protocols(opened, channel):
    assert values(opened, "stream") == ["stream 0", "stream 1"]
    channel.basic_qos(prefetch_count=10)
    deliveries = channel.consume(
        "stream", arguments={"x-stream-offset": "first"}, inactivity_timeout=PATIENCE_SECONDS
    )
    for n in range(2):
        _, properties, body = next(deliveries)
        assert (properties.message_id, body.decode()) == (f"m{n}", f"stream {n}")


def test_a_feed_goes_on_from_its_place(opened, channel):
    opened.cli("produce", "source", "next")
    wait_for("the feed", lambda: channel.queue_declare("fed", True).method.message_count >= 3)
    assert [body for _, _, body in drain(channel, "fed")] == [b"early", b"late", b"next"]


def test_users_log_in_and_keep_their_grants(millrun_binary, tmp_path):
    broker = Millrun(millrun_binary, unpack(tmp_path), False, FLAGS)
    try:
        users = {user["name"]: user for user in login(broker, "root")("GET /users")}
        roles = {name: user["role"] for name, user in users.items()}
        assert roles == {"root": "admin", "shop": "client", "watch": "monitor"}
        assert sorted(
            (g["kind"], g["pattern"], [right for right, held in g["rights"].items() if held])
            for g in users["shop"]["grants"]
        ) == [("queue", "routed", ["write"]), ("topic", "pla*", ["read"])]
        assert [queue["name"] for queue in login(broker, "shop")("GET /queues")] == ["routed"]
        for api in (login(broker, "gone"), Api(broker.server), Api(broker.server, ("shop", "x"))):
            assert api.fetch("GET /api/whoami")[0] == 401
        for mechanism in ("SCRAM-SHA-256", "SCRAM-SHA-512"):
            settings = ["security.protocol=SASL_PLAINTEXT", f"sasl.mechanism={mechanism}"]
            settings += ["sasl.username=shop", "sasl.password=shop's password"]
            listing = broker.kcat("-LJ", "-m60", *(f"-X{each}" for each in settings))
            assert [topic["topic"] for topic in json.loads(listing)["topics"]] == ["plain"]
    finally:
        broker.stop()
