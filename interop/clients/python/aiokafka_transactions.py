"""A transactions program (see interop/README.md) on aiokafka."""

import asyncio
import sys

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition


async def main(bootstrap: str, topic: str, group: str) -> None:
    partition = TopicPartition(topic, 0)
    async with AIOKafkaProducer(bootstrap_servers=bootstrap, transactional_id=group) as producer:
        for offset, word in enumerate(["abort", "commit", "abort"], start=1):
            await producer.begin_transaction()
            await producer.send_and_wait(topic, f"{word} {offset}".encode())
            await producer.send_offsets_to_transaction({partition: offset}, group)
            await getattr(producer, f"{word}_transaction")()
        async with producer.transaction():
            await producer.send(topic, b"end")

    async with AIOKafkaConsumer(
        topic,
        bootstrap_servers=bootstrap,
        auto_offset_reset="earliest",
        isolation_level="read_committed",
    ) as consumer:
        async for record in consumer:
            print(record.value.decode())
            if record.value == b"end":
                return


asyncio.run(main(*sys.argv[1:]))
