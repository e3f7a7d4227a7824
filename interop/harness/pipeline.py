"""Programs that turn one topic into another while they and the broker are killed.

A reader of committed records follows the output throughout, so a record that is exposed and later
taken back is caught as well as one that is lost or repeated.
"""

import random
import re
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Sequence
from itertools import chain

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from harness.broker import OwnedBroker, unique
from harness.process import Command, Process, wait_for

# How Kafka's copier ends when its transaction has timed out, as it may on a busy machine.
TIMED_OUT = re.compile(r"ProducerFencedException|InvalidProducerEpochException")


class Pipeline:
    def __init__(self, broker: OwnedBroker, partitions: int, seed: int) -> None:
        self.broker, self.dice, self.group = broker, random.Random(seed), unique("group")
        self.input, self.output = broker.create_topic(partitions), broker.create_topic(partitions)
        self.programs: list[tuple[Command, Process]] = []
        self.events: Counter[str] = Counter()
        self.results: list[list[str]] = [[] for _ in range(partitions)]
        self.enough = threading.Event()
        self.follower = threading.Thread(target=self.follow)
        self.follower.start()

    def follow(self) -> None:
        settings = {"group.id": unique("follower"), "enable.auto.commit": False}
        consumer = Consumer(self.broker.settings | settings | {"isolation.level": "read_committed"})
        indexes = range(len(self.results))
        consumer.assign([TopicPartition(self.output, index, OFFSET_BEGINNING) for index in indexes])
        while not self.enough.is_set():
            for message in consumer.consume(10_000, 0.02):
                if not message.error():
                    self.results[message.partition() or 0].append((message.value() or b"").decode())
        consumer.close()

    def close(self) -> None:
        self.enough.set()
        self.follower.join()
        for _, process in self.programs:
            process.kill()

    def start(self, command: Command) -> None:
        self.programs.append((command, Process(command, stdout=subprocess.DEVNULL)))

    def restart(self, index: int) -> None:
        command, process = self.programs[index]
        process.kill()
        self.programs[index] = command, Process(command, stdout=subprocess.DEVNULL)

    def count(self) -> int:
        """How many results there are. A program that has failed fails the test."""
        self.broker.process.check_running()
        for index, (_, process) in enumerate(self.programs):
            if process.child.poll():
                assert TIMED_OUT.search(process.complaints()), process.complaints()
                self.events["timed out"] += 1
                self.restart(index)
        return sum(map(len, self.results))

    def reach(self, count: int) -> None:
        """Wait for that many results, for as long as they keep coming."""
        while (seen := self.count()) < count:
            self.grow(seen)

    def grow(self, seen: int) -> None:
        try:
            wait_for(f"more than {seen} results", lambda: self.count() > seen)
        except AssertionError as error:
            error.add_note("\n".join(process.complaints() for _, process in self.programs))
            raise

    def victims(self, count: int) -> Sequence[str]:
        """As many of each kind as can be, in random order."""
        victims = (["broker", "program", "both"] * count)[:count]
        self.dice.shuffle(victims)
        return victims

    def kill(self, victim: str) -> None:
        # A result has just come, so without this the kill would always follow a commit.
        time.sleep(self.dice.uniform(0, 0.05))
        running = [at for at, (_, each) in enumerate(self.programs) if each.child.poll() is None]
        self.events[victim if running else "after the end"] += 1
        if victim != "broker" and running:
            self.restart(self.dice.choice(running))
        if victim != "program":
            self.broker.crash_and_restart()

    def finish(self, count: int) -> list[list[str]]:
        """Each partition's results, which a new reader must also find after one more crash."""
        self.reach(count)
        self.close()
        self.broker.crash_and_restart()
        committed = sorted(chain(*self.results))
        assert sorted(self.broker.read(self.output)) == committed
        everything = ["-X", "isolation.level=read_uncommitted", "-f", "."]
        written = len(self.broker.kcat("-C", "-t", self.output, "-e", "-q", *everything))
        self.events.update(committed=len(committed), aborted=written - len(committed))
        print(dict(self.events))
        return self.results
