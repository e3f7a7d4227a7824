"""Real clients log in over TLS, and are refused what they were not granted."""

import ssl
import time
from contextlib import closing

import kafka
import pika
import pytest
from confluent_kafka import Consumer, KafkaError, KafkaException, Producer

from harness.broker import Owned, unique
from harness.http import Api
from harness.process import KAFKA_TOOL, PATIENCE_SECONDS, free_port, run

pytestmark = pytest.mark.millrun

PASSWORD = "open,sesame=1"
MECHANISMS = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]


class Secured(Owned):
    """TLS on every listener. The user `shop` may do anything with names that begin `interop-`."""

    def __init__(self, binary, place):
        data, key, self.certificate = place / "data", place / "key.pem", str(place / "cert.pem")
        request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", "-addext"]
        names = "subjectAltName=IP:127.0.0.1"
        run("openssl", *request, names, "-keyout", key, "-out", self.certificate)
        for name in ("root", "shop"):
            run(binary, "user", "add", name, "--data-dir", data, stdin=PASSWORD)
        kinds = ("topic", "group", "transaction", "queue")
        targets = [f"{kind}:interop-*" for kind in kinds]
        run(binary, "user", "grant", "shop", "all", *targets, "--data-dir", data)
        port, self.amqp_port, self.http = free_port(), free_port(), f"127.0.0.1:{free_port()}"
        flags = ["--kafka", f"127.0.0.1:{port}", "--amqp", f"127.0.0.1:{self.amqp_port}"]
        flags += ["--http", self.http, "--tls-cert", self.certificate, "--tls-key", key]
        flags += ["--data-dir", data, "--group-initial-delay", "0s"]
        super().__init__(port, data, [binary, "serve", *flags])

    def librdkafka(self, mechanism, password=PASSWORD):
        return {
            "bootstrap.servers": self.address,
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": self.certificate,
            "sasl.mechanism": mechanism,
            "sasl.username": "shop",
            "sasl.password": password,
            "log_level": 0,
        }

    def java(self, mechanism, tool, *arguments, password=PASSWORD, **options):
        module = "plain.PlainLoginModule" if mechanism == "PLAIN" else "scram.ScramLoginModule"
        settings = self.data.parent / "client.properties"
        settings.write_text(f"""
            security.protocol=SASL_SSL
            ssl.truststore.type=PEM
            ssl.truststore.location={self.certificate}
            sasl.mechanism={mechanism}
            sasl.jaas.config=org.apache.kafka.common.security.{module} required \\
                username="shop" password="{password}";
        """)
        flags = ["--bootstrap-server", self.address, "--command-config", settings]
        return run(KAFKA_TOOL, tool, *flags, *arguments, **options)

    def pika(self, user="shop", password=PASSWORD):
        tls = pika.SSLOptions(ssl.create_default_context(cafile=self.certificate), "127.0.0.1")
        login = pika.PlainCredentials(user, password)
        return pika.BlockingConnection(
            pika.ConnectionParameters(
                "127.0.0.1",
                self.amqp_port,
                credentials=login,
                ssl_options=tls,
                stack_timeout=PATIENCE_SECONDS,
            )
        )


@pytest.fixture(scope="module")
def broker(millrun_binary, tmp_path_factory):
    secured = Secured(millrun_binary, tmp_path_factory.mktemp("secured"))
    yield secured
    secured.kill()


def first_error(settings, topic):
    """What becomes of one record."""
    errors = []
    producer = Producer(settings | {"error_cb": errors.append})
    producer.produce(topic, "refused", on_delivery=lambda error, _: errors.append(error))
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not errors and time.monotonic() < deadline:
        producer.poll(0.1)
    producer.purge()
    return errors[0].code()


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_librdkafka_commits_a_transaction_and_reads_it_in_a_group(broker, mechanism):
    settings, name = broker.librdkafka(mechanism), unique("secured")
    values = [bytes([n]) * 300_000 for n in range(10)]
    producer = Producer(settings | {"transactional.id": name})
    producer.init_transactions(PATIENCE_SECONDS)
    producer.begin_transaction()
    for value in values:
        producer.produce(name, value)
    producer.commit_transaction(PATIENCE_SECONDS)
    group = {"group.id": name, "auto.offset.reset": "earliest"}
    with closing(Consumer(settings | group)) as consumer:
        consumer.subscribe([name])
        assert [each.value() for each in consumer.consume(len(values), PATIENCE_SECONDS)] == values
    assert first_error(broker.librdkafka(mechanism, "wrong"), name) == KafkaError._AUTHENTICATION


def test_librdkafka_is_told_which_permission_it_lacks(broker):
    settings = broker.librdkafka("SCRAM-SHA-256")
    assert first_error(settings, "foreign") == KafkaError.TOPIC_AUTHORIZATION_FAILED
    with pytest.raises(KafkaException, match="TRANSACTIONAL_ID_AUTHORIZATION_FAILED"):
        Producer(settings | {"transactional.id": "foreign"}).init_transactions(PATIENCE_SECONDS)
    producer, topic = Producer(settings), unique("secured")
    producer.list_topics(topic, PATIENCE_SECONDS)
    with closing(Consumer(settings | {"group.id": "foreign"})) as consumer:
        consumer.subscribe([topic])
        error = consumer.poll(PATIENCE_SECONDS).error()
        assert error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED


def test_java_produces_and_consumes_and_a_wrong_password_is_refused(broker):
    name, lines = unique("secured"), "one\ntwo\n"
    broker.java("SCRAM-SHA-512", "console-producer", "--topic", name, stdin=lines)
    reading = ["--topic", name, "--group", name, "--from-beginning", "--max-messages", "2"]
    assert broker.java("PLAIN", "console-consumer", *reading).startswith(lines)
    refused = broker.java("SCRAM-SHA-256", "topics", "--list", password="wrong", status=1)
    assert "Invalid username or password" in refused


def test_kafka_python_logs_in(broker):
    producer = kafka.KafkaProducer(
        bootstrap_servers=broker.address,
        security_protocol="SASL_SSL",
        ssl_cafile=broker.certificate,
        sasl_mechanism="SCRAM-SHA-256",
        sasl_plain_username="shop",
        sasl_plain_password=PASSWORD,
    )
    with closing(producer):
        assert producer.send(unique("secured"), b"value").get(PATIENCE_SECONDS).offset == 0


def test_pika_publishes_and_gets_and_is_refused_the_rest(broker):
    queue, body = unique("secured"), bytes(range(256)) * 20_000
    with closing(broker.pika()) as connection:
        channel = connection.channel()
        channel.queue_declare(queue, durable=True)
        channel.confirm_delivery()
        channel.basic_publish("", queue, body)
        assert channel.basic_get(queue, auto_ack=True)[2] == body
        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="403"):
            channel.basic_publish("", "foreign", body)
    for user, password in [("shop", "wrong"), ("guest", "guest")]:
        with pytest.raises(pika.exceptions.ProbableAuthenticationError):
            broker.pika(user, password)


def test_connections_are_listed_with_their_user_and_tls(broker):
    api = Api(f"https://{broker.http}", ("root", PASSWORD), broker.certificate)
    producer = Producer(broker.librdkafka("SCRAM-SHA-256") | {"client.id": "listed"})
    producer.produce(unique("listed"), "x")
    producer.flush(PATIENCE_SECONDS)
    with broker.pika("root"):
        rows = api("GET /connections?name=^(listed|root)$&use_regex=true")
    seen = {(row["protocol"], row["user"], row["ssl"]) for row in rows if row["user"]}
    assert seen == {("kafka", "shop", True), ("amqp", "root", True)}
