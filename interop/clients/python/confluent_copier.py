"""A read-process-write loop on confluent-kafka: copies values, and aborts every fifth try."""

import itertools
import sys
from collections.abc import Callable

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Producer

bootstrap, source, target, group = sys.argv[1:]
settings = {"bootstrap.servers": bootstrap, "reconnect.backoff.max.ms": 500}
# After it bootstraps again, librdkafka 2.16 waits to send offsets on a connection that it has
# discarded, until the transaction times out.
producer = Producer(settings | {"transactional.id": group, "metadata.recovery.strategy": "none"})
consumer = Consumer(
    settings
    | {"group.id": group, "group.instance.id": "only", "enable.auto.commit": False}
    | {"auto.offset.reset": "earliest", "fetch.wait.max.ms": 50}
)


def insist(call: Callable[[], object]) -> bool:
    """Repeat a call until its outcome is known. False means that the transaction must abort."""
    while True:
        try:
            call()
        except KafkaException as error:
            if error.args[0].txn_requires_abort():
                return False
            if not error.args[0].retriable():
                raise
        else:
            return True


def send_offsets() -> None:
    positions = consumer.position(consumer.assignment())
    producer.send_offsets_to_transaction(positions, consumer.consumer_group_metadata())


def rewind() -> None:
    for committed in consumer.committed(consumer.assignment()):
        if committed.offset < 0:
            committed.offset = OFFSET_BEGINNING
        consumer.seek(committed)


insist(producer.init_transactions)
consumer.subscribe([source])
tries = itertools.count(1)
while True:
    messages = [message for message in consumer.consume(100, 0.1) if not message.error()]
    if not messages:
        continue
    producer.begin_transaction()
    for message in messages:
        producer.produce(target, message.value(), partition=message.partition() or 0)
    # An abort drops what is unsent, and the broker would have nothing to hide.
    producer.flush()
    if not (insist(send_offsets) and next(tries) % 5 and insist(producer.commit_transaction)):
        insist(producer.abort_transaction)
        rewind()
