"""Every client reads a compacted topic to its end, from offsets in and around each kind of gap."""

import pytest
from confluent_kafka import Producer

from harness import wire
from harness.broker import unique
from harness.group import MEMBERS, Member, record
from harness.process import PATIENCE_SECONDS, wait_for

# Kafka's cleaner takes minutes to get this far.
pytestmark = pytest.mark.millrun

CONFIG = {"cleanup.policy": "compact", "max.compaction.lag.ms": "100", "delete.retention.ms": "0"}
BATCH, END = 20, 140
# The rest share one key, which ends in tombstones. So batches lose their front, their back or
# everything, and the log begins and ends with a gap.
KEPT = [*range(20, 25), *range(95, 100), 110]
# One partition for each.
STARTS = [0, 7, 22, 30, 50, 85, 115, 130]


def write(broker, topic, offsets, codec="none"):
    producer = Producer(broker.settings | {"compression.type": codec, "linger.ms": 1000})
    producer.list_topics(topic, timeout=PATIENCE_SECONDS)
    for offset in offsets:
        key = str(offset) if offset in KEPT or offset >= END else "shared"
        for partition in range(len(STARTS)):
            value = None if END - BATCH <= offset < END else record(partition, offset)
            producer.produce(topic, value, key, partition=partition)
        if offset % BATCH == BATCH - 1:
            producer.flush(PATIENCE_SECONDS)
    assert producer.flush(PATIENCE_SECONDS) == 0


def kept_from(starts):
    return [
        record(p, offset) for p, start in enumerate(starts) for offset in KEPT if offset >= start
    ]


def compacted_topic(broker, codec):
    topic = broker.create_topic(len(STARTS), CONFIG)
    write(broker, topic, range(END), codec)
    everything = sorted(kept_from([0] * len(STARTS)))
    wait_for("compaction", lambda: sorted(broker.read(topic)) == everything)
    return topic


@pytest.mark.parametrize("codec", wire.CODECS)
def test_kcat_reaches_the_end_from_any_offset(broker, codec):
    topic = compacted_topic(broker, codec)
    for start in STARTS:
        options = ["-e", "-q", "-X", "check.crcs=true", "-X", "fetch.wait.max.ms=20"]
        found = broker.kcat("-C", "-t", topic, "-p", "0", "-o", str(start), *options)
        assert found.split() == kept_from([start])


@pytest.mark.parametrize("client", MEMBERS)
def test_a_member_reads_what_is_left_and_then_what_comes_next(broker, client):
    topic, group = compacted_topic(broker, "gzip"), unique(client)
    broker.commit(group, topic, dict(enumerate(STARTS)))

    member = Member([*MEMBERS[client], broker.address, topic, group])

    def has_read(expected):
        member.check_running()
        return set(expected) <= member.processed()

    try:
        left = kept_from(STARTS)
        wait_for("the records that are left", lambda: has_read(left))
        write(broker, topic, [END])
        later = [record(partition, END) for partition in range(len(STARTS))]
        wait_for("the records after the last gap", lambda: has_read(later))
        assert sorted(member.lines) == sorted(left + later)
    finally:
        member.kill()
