"""A consumer group under load, whose members are processes that can join, die and leave.

The load is written in rounds of one record to each partition, so a round's number is also its
offset. Members print what they process, and all that is known of their assignments comes from that.
"""

import sys
import threading

from confluent_kafka import Producer

from harness.broker import Broker, unique
from harness.process import CLIENTS, KAFKA_TOOL, PATIENCE_SECONDS, Command, Process, wait_for

PARTITIONS = range(6)
ROUND_SECONDS = 0.1
MEMBERS: dict[str, Command] = {
    "java-classic": [KAFKA_TOOL, "run-class", "Member", "classic"],
    "java-consumer": [KAFKA_TOOL, "run-class", "Member", "consumer"],
    "confluent-classic": [sys.executable, CLIENTS / "python/confluent_member.py", "classic"],
    "confluent-consumer": [sys.executable, CLIENTS / "python/confluent_member.py", "consumer"],
    "franz-go": ["franz-member"],
    "sarama": ["sarama-member"],
    "kafka-python": [sys.executable, CLIENTS / "python/kafka_python_member.py"],
    "aiokafka": [sys.executable, CLIENTS / "python/aiokafka_member.py"],
    "kafkajs": ["node", CLIENTS / "node/member.js"],
}


def record(partition: int, offset: int) -> str:
    return f"{partition}@{offset}"


def records(offsets: range) -> set[str]:
    return {record(partition, offset) for partition in PARTITIONS for offset in offsets}


class Member(Process):
    def __init__(self, command: Command) -> None:
        super().__init__(command)
        self.lines: list[str] = []
        threading.Thread(target=self.listen, daemon=True).start()

    def listen(self) -> None:
        for line in self.child.stdout or []:
            self.lines.append(line.rstrip("\n"))

    def processed(self) -> set[str]:
        return set(self.lines.copy())


class Group:
    def __init__(self, broker: Broker, client: str) -> None:
        self.broker, self.client, self.name = broker, client, unique(client)
        self.topic = broker.create_topic(len(PARTITIONS))
        self.live: list[Member] = []
        self.everyone: list[Member] = []
        self.rounds = 0
        self.producer = Producer(broker.settings | {"enable.idempotence": True})
        self.enough = threading.Event()
        self.load = threading.Thread(target=self.write_rounds)
        self.load.start()

    def write_rounds(self) -> None:
        while not self.enough.wait(ROUND_SECONDS):
            for partition in PARTITIONS:
                value = record(partition, self.rounds)
                self.producer.produce(self.topic, value, partition=partition)
            self.rounds += 1

    def stop_load(self) -> None:
        self.enough.set()
        self.load.join()
        assert self.producer.flush(PATIENCE_SECONDS) == 0

    def close(self) -> None:
        self.enough.set()
        self.load.join()
        self.producer.purge()
        for member in self.everyone:
            member.kill()

    def join(self) -> Member:
        member = Member([*MEMBERS[self.client], self.broker.address, self.topic, self.name])
        self.live.append(member)
        self.everyone.append(member)
        return member

    def kill(self, member: Member) -> None:
        self.live.remove(member)
        member.kill()

    def leave(self, member: Member) -> None:
        self.live.remove(member)
        member.terminate()

    def processed(self) -> set[str]:
        for member in self.live:
            member.check_running()
        return set().union(*(member.processed() for member in self.everyone))

    def settle(self, after: str) -> None:
        """Wait for a new round in which every member has a share and no two shares overlap."""
        first = self.rounds + 1

        def shared_out() -> bool:
            self.processed()
            seen = [member.processed() for member in self.live]
            for offset in range(max(first, self.rounds - 50), self.rounds):
                whole = records(range(offset, offset + 1))
                shares = [whole & each for each in seen]
                if all(shares) and sorted(x for share in shares for x in share) == sorted(whole):
                    return True
            return False

        wait_for(f"the partitions to be shared out after {after}", shared_out)

    def catch_up(self) -> range:
        """Wait until all written so far is processed and committed, and return those offsets."""
        written = range(self.rounds)
        wait_for("every record to be processed", lambda: records(written) <= self.processed())

        def committed() -> bool:
            offsets = self.broker.committed(self.name)
            return all(offsets.get(partition, 0) >= len(written) for partition in PARTITIONS)

        wait_for("every record to be committed", committed)
        return written
