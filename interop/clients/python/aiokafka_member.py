"""A group member (see interop/README.md) on aiokafka."""

import asyncio
import signal
import sys

from aiokafka import AIOKafkaConsumer


async def main(bootstrap: str, topic: str, group: str) -> None:
    leaving = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, leaving.set)
    async with AIOKafkaConsumer(
        topic,
        bootstrap_servers=bootstrap,
        group_id=group,
        auto_offset_reset="earliest",
        auto_commit_interval_ms=500,
        session_timeout_ms=6000,
        heartbeat_interval_ms=1000,
    ) as consumer:
        while not leaving.is_set():
            for records in (await consumer.getmany(timeout_ms=200)).values():
                for record in records:
                    print(record.value.decode(), flush=True)


asyncio.run(main(*sys.argv[1:]))
