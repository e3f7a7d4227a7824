"""One interface to every client library, through the driver programs in interop/clients."""

import json
import select
import sys
from base64 import b64decode, b64encode
from dataclasses import asdict, dataclass, field
from typing import Any

from harness.process import CLIENTS, KAFKA_TOOL, PATIENCE_SECONDS, Command, Process

DRIVERS: dict[str, Command] = {
    "confluent-kafka": [sys.executable, CLIENTS / "python/driver.py", "confluent-kafka"],
    "kafka-python": [sys.executable, CLIENTS / "python/driver.py", "kafka-python"],
    "franz-go": ["franz-driver"],
    "java": [KAFKA_TOOL, "run-class", "Driver"],
}


@dataclass
class Record:
    value: bytes | None
    key: bytes | None = None
    headers: list[tuple[str, bytes | None]] = field(default_factory=list)
    timestamp: int | None = None


class RefusedError(Exception):
    """The client reported one of Kafka's error codes."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(f"error {code}: {message}")
        self.code = code


def decode(text: str | None) -> bytes | None:
    return None if text is None else b64decode(text)


class Driver(Process):
    def __init__(self, client: str, bootstrap: str) -> None:
        super().__init__([*DRIVERS[client], bootstrap])

    def ask(self, op: str, **request: Any) -> Any:
        requests, replies = self.child.stdin, self.child.stdout
        assert requests and replies
        line = json.dumps({"op": op, **request}, default=lambda data: b64encode(data).decode())
        print(line, file=requests, flush=True)
        ready, _, _ = select.select([replies], [], [], PATIENCE_SECONDS)
        if not (ready and (line := replies.readline())):
            self.kill()
            raise AssertionError(f"no answer to {op}\n{self.complaints()}")
        reply = json.loads(line)
        if "error" in reply:
            raise RefusedError(reply["error"], reply["message"])
        return reply["result"]

    def produce(
        self, topic: str, records: list[Record], codec: str = "none", partition: int = 0
    ) -> list[int]:
        """Send with idempotence on, and return the offset acknowledged for each record."""
        encoded = [
            asdict(record)
            | {"partition": partition}
            | {"headers": [{"key": key, "value": value} for key, value in record.headers]}
            for record in records
        ]
        return list(self.ask("produce", topic=topic, codec=codec, records=encoded))

    def consume(self, topic: str, count: int, offset: int = 0, partition: int = 0) -> list[Record]:
        """Read `count` records, which must have consecutive offsets from `offset`."""
        found = self.ask("consume", topic=topic, partition=partition, offset=offset, count=count)
        assert [each["offset"] for each in found] == list(range(offset, offset + count))
        return [
            Record(
                decode(each["value"]),
                decode(each["key"]),
                [(header["key"], decode(header["value"])) for header in each["headers"]],
                each["timestamp"],
            )
            for each in found
        ]
