"""The driver (see interop/README.md) for the Python clients: driver.py CLIENT BOOTSTRAP."""

import json
import sys
from base64 import b64decode, b64encode
from collections.abc import Iterator
from itertools import islice
from typing import Any

import confluent_kafka as confluent
import confluent_kafka.admin
import kafka
import kafka.errors

Json = dict[str, Any]


def decode(text: str | None) -> bytes | None:
    return None if text is None else b64decode(text)


def contents(record: Json) -> dict[str, Any]:
    """The keyword arguments that both clients' send calls have in common."""
    return {
        "partition": record["partition"],
        "key": decode(record["key"]),
        "value": decode(record["value"]),
        "headers": [(header["key"], decode(header["value"])) for header in record["headers"]],
    }


def describe(key: Any, value: Any, headers: Any, **position: int | None) -> Json:
    pairs = [{"key": name, "value": data} for name, data in headers or []]
    return {"key": key, "value": value, "headers": pairs, **position}


class Confluent:
    def __init__(self, bootstrap: str) -> None:
        self.base: dict[str, Any] = {"bootstrap.servers": bootstrap}
        self.admin = confluent.admin.AdminClient(self.base)
        self.producers: dict[str, confluent.Producer] = {}
        reading = {"enable.auto.commit": False, "check.crcs": True, "fetch.wait.max.ms": 50}
        self.consumer = confluent.Consumer(self.base | {"group.id": "driver"} | reading)

    def create(self, topic: str, partitions: int) -> None:
        self.admin.create_topics([confluent.admin.NewTopic(topic, partitions)])[topic].result()

    def delete(self, topic: str) -> None:
        self.admin.delete_topics([topic])[topic].result()

    def produce(self, topic: str, codec: str, records: list[Json]) -> list[int]:
        if codec not in self.producers:
            settings = {"enable.idempotence": True, "compression.type": codec}
            self.producers[codec] = confluent.Producer(self.base | settings)
        reports: dict[int, Any] = {}
        for index, record in enumerate(records):
            self.producers[codec].produce(
                topic,
                timestamp=record["timestamp"] or 0,
                on_delivery=lambda _, message, i=index: reports.update({i: message}),  # type: ignore[misc]
                **contents(record),
            )
        self.producers[codec].flush()
        return [self.checked(reports[index]).offset() for index in range(len(records))]

    def consume(self, topic: str, partition: int, offset: int) -> Iterator[Json]:
        self.consumer.assign([confluent.TopicPartition(topic, partition, offset)])
        while True:
            got = self.checked(self.consumer.poll())
            position = {"offset": got.offset(), "timestamp": got.timestamp()[1]}
            yield describe(got.key(), got.value(), got.headers(), **position)

    def offset_for_time(self, topic: str, partition: int, timestamp: int) -> int:
        query = confluent.TopicPartition(topic, partition, timestamp)
        return self.consumer.offsets_for_times([query], timeout=30)[0].offset

    @staticmethod
    def checked(message: Any) -> Any:
        if message.error():
            raise confluent.KafkaException(message.error())
        return message


class KafkaPython:
    def __init__(self, bootstrap: str) -> None:
        self.bootstrap = bootstrap
        self.admin = kafka.KafkaAdminClient(bootstrap_servers=bootstrap)
        self.producers: dict[str, kafka.KafkaProducer] = {}
        self.consumer = kafka.KafkaConsumer(bootstrap_servers=bootstrap, fetch_max_wait_ms=50)

    def create(self, topic: str, partitions: int) -> None:
        self.admin.create_topics({topic: {"num_partitions": partitions}})

    def delete(self, topic: str) -> None:
        self.admin.delete_topics([topic])

    def produce(self, topic: str, codec: str, records: list[Json]) -> list[int]:
        if codec not in self.producers:
            self.producers[codec] = kafka.KafkaProducer(
                bootstrap_servers=self.bootstrap,
                compression_type=None if codec == "none" else codec,
                linger_ms=5,
            )
        send = self.producers[codec].send
        sent = [send(topic, timestamp_ms=each["timestamp"], **contents(each)) for each in records]
        try:
            return [future.get().offset for future in sent]
        except kafka.errors.BrokerResponseError:
            # After one refusal, this client's idempotent producer fails every later send.
            self.producers.pop(codec).close()
            raise

    def consume(self, topic: str, partition: int, offset: int) -> Iterator[Json]:
        source = kafka.TopicPartition(topic, partition)
        self.consumer.assign([source])
        self.consumer.seek(source, offset)
        for got in self.consumer:
            position = {"offset": got.offset, "timestamp": got.timestamp}
            yield describe(got.key, got.value, got.headers, **position)

    def offset_for_time(self, topic: str, partition: int, timestamp: int) -> int:
        source = kafka.TopicPartition(topic, partition)
        found = self.consumer.offsets_for_times({source: timestamp})[source]
        return -1 if found is None else int(found.offset)


def answer(client: Confluent | KafkaPython, request: Json) -> Json:
    operation, count = request.pop("op"), request.pop("count", None)
    try:
        result = getattr(client, operation)(**request)
        return {"result": result if count is None else list(islice(result, count))}
    except confluent.KafkaException as error:
        return {"error": error.args[0].code(), "message": str(error)}
    except kafka.errors.BrokerResponseError as error:
        return {"error": error.errno, "message": str(error)}


def main(name: str, bootstrap: str) -> None:
    client = Confluent(bootstrap) if name == "confluent-kafka" else KafkaPython(bootstrap)
    for line in sys.stdin:
        reply = answer(client, json.loads(line))
        print(json.dumps(reply, default=lambda data: b64encode(data).decode()), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
