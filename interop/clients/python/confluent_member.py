"""A group member (see interop/README.md) on confluent-kafka."""

import signal
import sys
import threading

from confluent_kafka import Consumer, KafkaException

protocol, bootstrap, topic, group = sys.argv[1:]
leaving = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: leaving.set())

settings = {
    "bootstrap.servers": bootstrap,
    "group.id": group,
    "group.protocol": protocol,
    "auto.offset.reset": "earliest",
    "auto.commit.interval.ms": 500,
    "enable.auto.offset.store": False,
    "reconnect.backoff.max.ms": 1000,
}
if protocol == "classic":
    settings |= {"session.timeout.ms": 6000, "heartbeat.interval.ms": 1000}
consumer = Consumer(settings)
consumer.subscribe([topic])
while not leaving.is_set():
    message = consumer.poll(0.2)
    if message is None:
        continue
    if message.error():
        print(message.error(), file=sys.stderr)
        continue
    print((message.value() or b"").decode(), flush=True)
    try:
        consumer.store_offsets(message)
    except KafkaException as error:  # The partition has just been taken away.
        print(error, file=sys.stderr)
consumer.close()
