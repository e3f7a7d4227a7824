"""Three requests written by hand, for what clients hide: batches as stored, and exact resends."""

import struct
from dataclasses import dataclass

from kafka.record.default_records import DefaultRecordBatchBuilder

from harness.broker import Broker
from harness.process import wait_for

CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
PRODUCE, FETCH, INIT_PRODUCER_ID = 0, 1, 22
NOT_LEADER = 6


@dataclass
class Batch:
    codec: str
    producer_id: int
    records: int


def exchange(broker: Broker, api: int, version: int, body: bytes) -> bytes:
    request = struct.pack(">hhih", api, version, 0, -1) + body
    with broker.connect() as connection, connection.makefile("rb") as reply:
        connection.sendall(struct.pack(">i", len(request)) + request)
        size, _correlation = struct.unpack(">ii", reply.read(8))
        return reply.read(size - 4)


def first_partition(topic: str) -> bytes:
    """How requests and replies alike open a list that holds only partition 0 of one topic."""
    return struct.pack(f">ih{len(topic)}sii", 1, len(topic), topic.encode(), 1, 0)


def fetch(broker: Broker, topic: str, offset: int) -> tuple[int, bytes]:
    """The log end, and batches from `offset`. Version 10 is the first that may carry zstd."""
    limit = 1 << 20
    body = struct.pack(">iiiibii", -1, 0, 0, limit, 0, 0, -1) + first_partition(topic)
    body += struct.pack(">iqqii", -1, offset, -1, limit, 0)
    reply = exchange(broker, FETCH, 10, body)[10 + len(first_partition(topic)) :]
    layout = struct.Struct(">hqqqii")
    error, end, _stable, _start, _aborted, _size = layout.unpack_from(reply)
    assert error == 0, f"Fetch gave error {error}"
    return end, reply[layout.size :]


def stored_batches(broker: Broker, topic: str) -> list[Batch]:
    batches: list[Batch] = []
    offset = 0
    while True:
        end, data = fetch(broker, topic, offset)
        if offset == end:
            return batches
        base, _, attributes, last_delta, producer_id, count = struct.unpack_from(
            ">qi9xhi16xq6xi", data
        )
        batches.append(Batch(CODECS[attributes & 7], producer_id, count))
        offset = base + last_delta + 1


def new_producer_id(broker: Broker) -> int:
    def attempt() -> list[int] | None:
        reply = exchange(broker, INIT_PRODUCER_ID, 0, struct.pack(">hi", -1, 60_000))
        error, producer_id = struct.unpack_from(">4xhq", reply)
        # Kafka refuses until it has reserved a block of ids.
        return None if error else [producer_id]

    return wait_for("a producer id", attempt)[0]


def batch_of_one(producer_id: int, sequence: int, value: bytes) -> bytes:
    builder = DefaultRecordBatchBuilder(2, 0, False, producer_id, 0, sequence, 1 << 20)
    builder.append(0, None, None, value, [])
    return bytes(builder.build())


def produce(broker: Broker, topic: str, batch: bytes) -> tuple[int, int]:
    """The error code and the base offset."""
    body = struct.pack(">hhi", -1, -1, 30_000) + first_partition(topic)
    body += struct.pack(">i", len(batch)) + batch

    def attempt() -> tuple[int, int] | None:
        reply = exchange(broker, PRODUCE, 3, body)
        error, offset = struct.unpack_from(">hq", reply, len(first_partition(topic)))
        # Kafka names itself leader a moment before it acts as one.
        return None if error == NOT_LEADER else (error, offset)

    return wait_for("the broker to lead the partition", attempt)
