"""The broker under test: one that is already running, or a Millrun or Kafka that the tests own."""

import socket
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from harness.process import (
    KAFKA_TOOL,
    PATIENCE_SECONDS,
    ROOT,
    Command,
    Process,
    free_port,
    run,
    wait_for,
)

TRANSIENT = {
    "_TIMED_OUT",
    "COORDINATOR_LOAD_IN_PROGRESS",
    "COORDINATOR_NOT_AVAILABLE",
    "NOT_COORDINATOR",
}


def unique(prefix: str) -> str:
    """A name that no earlier run has left on a long-lived broker."""
    return f"interop-{prefix}-{uuid.uuid4().hex[:8]}"


def amqp_url(port: int) -> str:
    return f"amqp://guest:guest@127.0.0.1:{port}/%2F"


class Broker:
    """What can be done to any broker, given its address."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.settings: dict[str, Any] = {
            "bootstrap.servers": address,
            "reconnect.backoff.max.ms": 500,
            "log_level": 2,
        }
        self.admin = AdminClient(self.settings)

    def connect(self) -> socket.socket:
        host, _, port = self.address.rpartition(":")
        return socket.create_connection((host, int(port)), PATIENCE_SECONDS)

    def create_topic(self, partitions: int = 1, config: dict[str, str] | None = None) -> str:
        topic = unique("topic")
        request = NewTopic(topic, partitions, config=config or {})
        self.admin.create_topics([request])[topic].result()
        self.wait_for_partitions(topic, partitions)
        return topic

    def wait_for_partitions(self, topic: str, count: int) -> None:
        """Kafka answers a change to a topic a moment before its metadata shows it."""

        def shown() -> bool:
            found = self.admin.list_topics(timeout=PATIENCE_SECONDS).topics.get(topic)
            partitions = found.partitions.values() if found else []
            return sum(partition.leader >= 0 for partition in partitions) == count

        wait_for(f"{topic} to have {count} partitions", shown)

    def commit(self, group: str, topic: str, offsets: dict[int, int]) -> None:
        """Set the offsets, by partition, of a group that has no members."""
        places = [TopicPartition(topic, *each) for each in offsets.items()]
        with closing(Consumer(self.settings | {"group.id": group})) as consumer:
            consumer.commit(offsets=places, asynchronous=False)

    def committed(self, group: str) -> dict[int, int]:
        """The offsets, by partition, of a group that reads one topic."""
        answer = self.ask_coordinator(
            "list_consumer_group_offsets", ConsumerGroupTopicPartitions(group)
        )
        return {each.partition: each.offset for each in answer.topic_partitions}

    def describe_group(self, group: str) -> Any:
        return self.ask_coordinator("describe_consumer_groups", group)

    def ask_coordinator(self, call: str, subject: object) -> Any:
        """Each try has its own client: a shared one can stall on a coordinator that restarted."""

        def attempt() -> Any:
            admin = AdminClient(self.settings)
            [answer] = getattr(admin, call)([subject], request_timeout=5).values()
            try:
                return answer.result()
            except KafkaException as error:
                if error.args[0].name() not in TRANSIENT:
                    raise
                return None

        return wait_for(f"the coordinator to answer {call}", attempt)

    def kcat(self, *arguments: str, stdin: str = "") -> str:
        return run("kcat", "-b", self.address, *arguments, stdin=stdin)

    def write(self, topic: str, lines: list[str], *options: str) -> None:
        self.kcat("-P", "-t", topic, *options, stdin="".join(f"{line}\n" for line in lines))

    def read(self, topic: str) -> list[str]:
        """Every value in a topic, with checksums verified."""
        options = ["-X", "check.crcs=true", "-X", "fetch.wait.max.ms=20"]
        return self.kcat("-C", "-t", topic, "-e", "-q", *options).split("\n")[:-1]

    def tool(self, name: str, *arguments: str | Path, status: int = 0) -> str:
        """Run Kafka's bin/kafka-NAME.sh against this broker."""
        return run(KAFKA_TOOL, name, "--bootstrap-server", self.address, *arguments, status=status)


class Owned:
    """A broker that the tests start, and may kill and start again on the same port and files."""

    def __init__(self, port: int, data: Path, command: Command) -> None:
        self.address, self.data, self.command = f"127.0.0.1:{port}", data, command
        self.port = port
        self.start()

    def start(self) -> None:
        self.process = Process(self.command, stdout=subprocess.DEVNULL)
        try:
            wait_for("the broker to listen", self.listening)
        except BaseException:
            self.kill()
            raise

    def listening(self) -> bool:
        self.process.check_running()
        try:
            socket.create_connection(("127.0.0.1", self.port), PATIENCE_SECONDS).close()
        except ConnectionRefusedError:
            return False
        return True

    def kill(self) -> None:
        self.process.kill()

    def stop(self) -> None:
        self.kill()

    @contextmanager
    def killed(self) -> Iterator[None]:
        """Send SIGKILL, run the block while the broker is down, and start it again."""
        self.process.check_running()
        self.kill()
        try:
            yield
        finally:
            self.start()

    def crash_and_restart(self) -> None:
        with self.killed():
            pass


class OwnedBroker(Owned, Broker):
    """An owned broker that speaks Kafka."""

    def __init__(self, port: int, data: Path, command: Command) -> None:
        Owned.__init__(self, port, data, command)
        Broker.__init__(self, self.address)


class Millrun(OwnedBroker):
    def __init__(self, binary: Path, data: Path, short_sessions: bool, more: Command = ()) -> None:
        port, http = free_port(), f"127.0.0.1:{free_port()}"
        self.binary, self.server = binary, f"http://{http}"
        flags = ["--data-dir", str(data), "--kafka", f"127.0.0.1:{port}", "--http", http]
        self.amqp_url = amqp_url(amqp := free_port())
        flags += ["--amqp", f"127.0.0.1:{amqp}"]
        if short_sessions:
            flags += ["--group-session-timeout", "6s", "--group-heartbeat-interval", "1s"]
        super().__init__(port, data, [binary, "serve", *flags, *more])

    def cli(self, *arguments: str | Path, stdin: str = "", status: int = 0) -> str:
        """Run one of Millrun's own commands against this broker."""
        return run(self.binary, *arguments, "--server", self.server, stdin=stdin, status=status)

    def stop(self) -> None:
        try:
            self.process.terminate()
        finally:
            self.process.kill()


class Kafka(OwnedBroker):
    def __init__(self, data: Path, short_sessions: bool) -> None:
        port = free_port()
        # A killed node may not register again until its old session has run out.
        properties = ["broker.session.timeout.ms=3000", "broker.heartbeat.interval.ms=300"]
        properties += ["offsets.topic.num.partitions=2", "group.initial.rebalance.delay.ms=0"]
        if short_sessions:
            for bound in ("", "min."):
                properties.append(f"group.consumer.{bound}session.timeout.ms=6000")
                properties.append(f"group.consumer.{bound}heartbeat.interval.ms=1000")
        super().__init__(port, data, [ROOT / "benches/peers/kafka", data, str(port), *properties])

    def start(self) -> None:
        super().start()
        # Kafka listens before it leads its partitions again.
        wait_for("Kafka to lead its partitions", self.leading)

    def leading(self) -> bool:
        listing = self.kcat("-L", "-m", str(PATIENCE_SECONDS))
        return "1 brokers" in listing and "leader -1" not in listing
