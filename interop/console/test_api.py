"""What lies under the console: metrics, connections, messages, and who may have them."""

import re

import pika
import pytest

from harness.broker import unique
from harness.http import Api
from harness.process import ROOT, run, wait_for

AWKWARD = 'a"b\\c\n} 1 é'
ESCAPED = 'a\\"b\\\\c\\n} 1 é'
PASSWORD = "only-for-this-test"


def scrape(api):
    status, text = api.fetch("GET /metrics")
    assert status == 200
    run("promtool", "check", "metrics", stdin=text)
    samples = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    return {series: float(value) for series, value in samples}, text


def test_promtool_accepts_the_metrics_and_they_tell_what_happened(broker, api, channel):
    before, _ = scrape(api)
    topic = broker.create_topic(2)
    broker.write(topic, ["x" * 1000] * 30, "-p", "0")
    broker.commit(AWKWARD, topic, {0: 12})
    broker.read(topic)
    queue = AWKWARD.replace("\n", "")
    channel.queue_declare(queue, durable=True)
    for _ in range(3):
        channel.basic_publish("", queue, b"y" * 500, pika.BasicProperties(delivery_mode=2))
    channel.basic_get(queue)

    after, text = scrape(api)
    group = f'consumergroup="{ESCAPED}",topic="{topic}"'
    in_queue = 'vhost="/",queue="' + ESCAPED.replace("\\n", "") + '"'
    expected = {
        f'kafka_topic_partitions{{topic="{topic}"}}': 2,
        f'kafka_topic_partition_current_offset{{partition="0",topic="{topic}"}}': 30,
        f'kafka_consumergroup_current_offset{{{group},partition="0"}}': 12,
        f'kafka_consumergroup_lag{{{group},partition="0"}}': 18,
        f'kafka_consumergroup_lag{{{group},partition="1"}}': -1,
        f"kafka_consumergroup_lag_sum{{{group}}}": 18,
        f"millrun_queue_messages_ready{{{in_queue}}}": 2,
        f"millrun_queue_messages_unacknowledged{{{in_queue}}}": 1,
        f"millrun_queue_messages_entered_total{{{in_queue}}}": 3,
        'millrun_connections{protocol="amqp"}': 1,
        "millrun_amqp_publish_duration_seconds_count": 3,
    }
    assert {series: after.get(series) for series in expected} == expected

    def grown(prefix):
        return sum(now - before.get(it, 0) for it, now in after.items() if it.startswith(prefix))

    for direction in ("received", "sent"):
        assert 30_000 < grown(f'millrun_{direction}_bytes_total{{protocol="kafka"}}') < 60_000
    assert 1500 < grown('millrun_received_bytes_total{protocol="amqp"}') < 2500
    assert grown('millrun_kafka_request_duration_seconds_count{api="Produce"}') >= 1
    assert grown("millrun_commit_duration_seconds_count") >= 5
    assert min(after["process_resident_memory_bytes"], after["millrun_disk_used_bytes"]) > 100_000
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/metrics.md").read_text()))
    assert set(re.findall(r"^# TYPE (\S+)", text, re.MULTILINE)) - documented == set()


def test_a_connection_is_listed_while_it_lasts(broker, api):
    parameters = pika.URLParameters(broker.amqp_url)
    parameters.client_properties = {"connection_name": "passing"}
    with pika.BlockingConnection(parameters) as connection:
        connection.channel().basic_publish("", "nowhere", b"x" * 50_000)
        connection.channel()
        [row] = api("GET /connections?name=passing")
    facts = [row[name] for name in ("protocol", "user", "vhost", "ssl", "peer_host")]
    assert facts == ["amqp", "guest", "/", False, "127.0.0.1"]
    assert 0 < row["send_oct"] < 50_000 < row["recv_oct"]
    wait_for("the connection to go", lambda: api("GET /connections?name=passing") == [])


def test_a_keyed_record_goes_where_the_java_client_would_put_it(broker, api):
    topic = broker.create_topic(7)
    broker.write(topic, ["some key:first"], "-K:", "-X", "partitioner=murmur2")
    written = api(f"POST /topics/{topic}/records", {"key": "some key", "payload": "€" * 10_000})
    assert written["offset"] == 1
    found = api(f"GET /topics/{topic}/records?partition={written['partition']}&count=1")
    [record] = found["records"]
    assert (record["payload"], record["payload_bytes"], found["next"]) == ("€" * 5461, 30_000, 2)


def test_what_cannot_be_done_is_refused_and_changes_nothing(broker, api, channel):
    topic, queue = broker.create_topic(config={"cleanup.policy": "compact"}), unique("full")
    channel.queue_declare(queue, arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    private = channel.queue_declare("", exclusive=True).method.queue
    publish, at = "POST /api/exchanges/%2F/amq.default/publish", f"/api/queues/%2F/{queue}"
    message = {"routing_key": queue, "payload": "/w==", "payload_encoding": "base64"}
    for call, body, status in [
        (f"POST /api/topics/{topic}/records", {"payload": "no key"}, 400),
        (f"POST /api/topics/{topic}/records", {"payload": "", "key": "k", "partition": 1}, 404),
        (f"GET /api/topics/{topic}/records?count=101", None, 400),
        (publish, {**message, "payload": "not base64"}, 400),
        (publish, {**message, "routing_key": "k" * 256}, 400),
        (publish, {**message, "properties": {"message_id": "m" * 256}}, 400),
        (publish, {**message, "properties": {"expiration": "soon"}}, 400),
        (publish, {**message, "properties": {"user_id": "another"}}, 400),
        (publish, {**message, "properties": {"colour": "red"}}, 400),
        ("POST /api/exchanges/%2F/missing/publish", message, 404),
        (publish, {**message, "properties": {"type": "kept", "priority": 3}}, 200),
        (publish, message, 400),
        (f"GET {at}/messages?from=start", None, 400),
        (f"POST {at}/send-back", {"count": 100_001}, 400),
        (f"GET /api/queues/%2F/{private}/messages", None, 400),
        (f"GET /api/history?topic={topic}&group=g", None, 400),
    ]:
        assert api.fetch(call, body)[0] == status, (call, body)
    for call in (publish, f"POST {at}/send-back", f"POST /api/topics/{topic}/records"):
        assert api.fetch(call, {}, Origin="http://site.example")[0] == 403
    method, properties, body = channel.basic_get(queue)
    assert (body, properties.type, method.redelivered) == (b"\xff", "kept", False)
    assert (method.message_count, broker.read(topic)) == (0, [])


def test_thousands_of_letters_go_back_in_order_to_several_queues(api, channel):
    dead, *queues = map(unique, ["dead", "even", "odd"])
    channel.queue_declare(dead, durable=True)
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead}
    unconfirmed = channel.connection.channel()
    for queue in queues:
        channel.queue_declare(queue, durable=True, arguments=arguments)
        for number in range(1500):
            unconfirmed.basic_publish(
                "", queue, b"%d" % number, pika.BasicProperties(expiration="0")
            )
    wait_for("the letters to die", lambda: api(f"GET /queues/%2F/{dead}")["messages"] == 3000)
    assert api(f"POST /queues/%2F/{dead}/send-back")["sent"] == 3000
    assert api(f"GET /queues/%2F/{dead}")["messages"] == 0
    for queue in queues:
        bodies, place = [], "0-0"
        while place:
            found = api(f"GET /queues/%2F/{queue}/messages?count=100&from={place}")
            bodies, place = bodies + [it["payload"] for it in found["messages"]], found["next"]
        assert bodies == [str(number) for number in range(1500)]


@pytest.fixture
def guarded(start_broker):
    """A broker with a dead letter from `work` in `dead`, and users who may do little."""
    with start_broker() as broker:
        api, dying = (
            Api(broker.server),
            {"x-message-ttl": 0, "x-dead-letter-exchange": "amq.fanout"},
        )
        api("PUT /queues/%2F/work", {"arguments": dying})
        api("PUT /queues/%2F/dead")
        api("POST /bindings/%2F/e/amq.fanout/q/dead")
        api("POST /exchanges/%2F/amq.default/publish", {"routing_key": "work", "payload": "x"})
        wait_for("the letter to die", lambda: api("GET /queues/%2F/dead")["messages"])
        broker.write("log", ["x"])
        api("POST /users/admin", {"password": PASSWORD, "role": "admin"})
        api = Api(broker.server, ("admin", PASSWORD))
        api("POST /users/monitor", {"password": PASSWORD, "role": "monitor"})
        api("POST /users/reader", {"password": PASSWORD, "role": "client"})
        grant = {"kind": "queue", "pattern": "dead", "rights": {"read": True}}
        api("POST /users/reader/grant", [grant])
        yield broker


def test_each_path_takes_its_permission(guarded, open_page):
    reader, monitor = (Api(guarded.server, (name, PASSWORD)) for name in ("reader", "monitor"))
    message = {"routing_key": "dead", "payload": "x"}
    for call, body, statuses in [
        ("GET /metrics", None, [403, 200]),
        ("GET /api/history", None, [403, 200]),
        ("GET /api/history?queue=dead", None, [200, 200]),
        ("GET /api/history?queue=work", None, [403, 200]),
        ("GET /api/history?topic=log", None, [403, 200]),
        ("GET /api/history?group=any", None, [403, 200]),
        ("GET /api/queues/%2F/dead/messages", None, [200, 403]),
        ("GET /api/queues/%2F/work/messages", None, [403, 403]),
        ("POST /api/queues/%2F/dead/send-back", {}, [200, 403]),
        ("GET /api/topics/log/records", None, [403, 403]),
        ("POST /api/topics/log/records", {"payload": "x"}, [403, 403]),
        ("POST /api/exchanges/%2F/amq.default/publish", message, [403, 403]),
        ("POST /api/exchanges/%2F/amq.fanout/publish", message, [403, 403]),
    ]:
        assert [user.fetch(call, body)[0] for user in (reader, monitor)] == statuses, call
    outcome = reader("POST /queues/%2F/dead/send-back")
    assert (outcome["sent"], outcome["forbidden"]) == (0, 1)

    login = f"admin:{PASSWORD}"
    with pika.BlockingConnection(
        pika.URLParameters(guarded.amqp_url.replace("guest:guest", login))
    ):
        assert [len(user("GET /connections?name=admin")) for user in (reader, monitor)] == [0, 1]
    page = open_page("/", ("reader", PASSWORD), guarded.server)
    assert page.locator("tbody a").all_inner_texts() == ["dead"]
    assert page.get_by_role("alert").count() == 0
