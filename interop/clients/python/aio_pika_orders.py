"""The orders scenario on aio-pika: URL NAME KEY..."""

import asyncio
import sys
from typing import Any

import aio_pika
from aio_pika.abc import AbstractIncomingMessage, AbstractQueue


async def subscribe(queue: AbstractQueue) -> asyncio.Queue[AbstractIncomingMessage]:
    deliveries: asyncio.Queue[AbstractIncomingMessage] = asyncio.Queue()
    await queue.consume(deliveries.put)
    return deliveries


async def main(url: str, name: str, *keys: str) -> None:
    async with await aio_pika.connect_robust(url) as connection:
        channel = await connection.channel(publisher_confirms=True)
        exchange = await channel.declare_exchange(name, "topic", durable=True)
        dead = await channel.declare_queue(f"{name}.dead", durable=True)
        route: dict[str, Any] = {
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": dead.name,
        }
        work = await channel.declare_queue(name, durable=True, arguments=route)
        await work.bind(exchange, "order.*.#")

        for key in keys:
            body = f"about {key}".encode()
            await exchange.publish(aio_pika.Message(body, delivery_mode=2), key, mandatory=False)
        print("confirmed", len(keys))

        await channel.set_qos(prefetch_count=2)
        deliveries = await subscribe(work)
        held = [await deliveries.get(), await deliveries.get()]
        ready = (await work.declare()).message_count or 0
        print("ready", ready)
        for _ in range(2 + ready):
            order = held.pop(0) if held else await deliveries.get()
            print("received", order.routing_key, order.body.decode())
            await (order.nack(requeue=False) if order.body.endswith(b".bad") else order.ack())

        letter = await (await subscribe(dead)).get()
        deaths: Any = letter.headers["x-death"]
        print("dead", letter.body.decode(), deaths[0]["reason"], deaths[0]["count"])
        await letter.ack()


asyncio.run(main(*sys.argv[1:]))
