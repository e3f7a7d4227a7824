"""A group member (see interop/README.md) on kafka-python."""

import logging
import signal
import sys
import threading

from kafka import KafkaConsumer

logging.basicConfig(level=logging.WARNING)
bootstrap, topic, group = sys.argv[1:]
leaving = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: leaving.set())

with KafkaConsumer(
    topic,
    bootstrap_servers=bootstrap,
    group_id=group,
    auto_offset_reset="earliest",
    auto_commit_interval_ms=500,
    session_timeout_ms=6000,
    heartbeat_interval_ms=1000,
    reconnect_backoff_max_ms=1000,
) as consumer:
    while not leaving.is_set():
        for records in consumer.poll(timeout_ms=200).values():
            for record in records:
                print(record.value.decode(), flush=True)
