"""A real log file goes in, the broker gets kill -9, and every line is still there."""

import json
import os
import re
from pathlib import Path

import pytest

from harness.broker import unique
from harness.driver import Driver, Record
from harness.process import KAFKA_TOOL, run, wait_for
from harness.wire import CODECS, stored_batches

SYSTEM_LOGS = ["dpkg.log", "dpkg.log.1", "dnf.rpm.log", "pacman.log", "syslog", "messages"]
FEWEST_LINES = 200
SOURCES = [*CODECS, "java"]


@pytest.fixture(scope="module")
def lines():
    """The log's lines, less the empty ones, which kcat does not send."""
    chosen = os.environ.get("MILLRUN_TEST_LOG")
    for path in [Path(chosen)] if chosen else [Path("/var/log", name) for name in SYSTEM_LOGS]:
        if os.access(path, os.R_OK):
            found = list(filter(None, path.read_text("utf-8", "replace").split("\n")))
            if len(found) >= FEWEST_LINES:
                return found
    pytest.fail(f"set MILLRUN_TEST_LOG to the full path of a log of {FEWEST_LINES} lines or more")


def ingest(broker, source, lines):
    """Writes to a topic that does not exist yet, through Java or through kcat with a codec."""
    topic = unique(source)
    if source == "java":
        java = Driver("java", broker.address)
        try:
            java.produce(topic, [Record(line.encode()) for line in lines])
        finally:
            java.kill()
    else:
        # Kafka creates a topic in the background, and kcat's retries meanwhile could reorder lines.
        broker.kcat("-L", "-t", topic, "-X", "allow.auto.create.topics=true")
        broker.wait_for_partitions(topic, 1)
        broker.write(topic, lines, "-z", source)
    return topic


@pytest.fixture(scope="module")
def topics(broker, lines):
    return {source: ingest(broker, source, lines) for source in SOURCES}


@pytest.fixture(scope="module")
def restarted(broker, topics):
    broker.crash_and_restart()


@pytest.mark.parametrize("source", SOURCES)
def test_every_line_comes_back_once_in_order(broker, topics, lines, source):
    assert broker.read(topics[source]) == lines


@pytest.mark.parametrize("codec", CODECS)
def test_batches_are_stored_in_the_codec_that_kcat_was_given(broker, topics, codec):
    batches = stored_batches(broker, topics[codec])
    # librdkafka sends a batch uncompressed when that is smaller, as it can be with a few lines.
    assert {batch.codec for batch in batches if batch.records >= 10} == {codec}


@pytest.mark.owns_broker
@pytest.mark.usefixtures("restarted")
@pytest.mark.parametrize("source", SOURCES)
def test_every_line_comes_back_once_in_order_after_kill_9(broker, topics, lines, source):
    assert broker.read(topics[source]) == lines


@pytest.mark.millrun
@pytest.mark.parametrize("source", SOURCES)
def test_millrun_dump_shows_the_same_records_straight_after_kill_9(broker, lines, source):
    topic = ingest(broker, source, lines)
    served = [batch.codec for batch in stored_batches(broker, topic)]
    with broker.killed():
        dump = run(broker.binary, "dump", broker.data, "--topic", topic, "--records", "--json")
    rows = [json.loads(line) for line in dump.split("\n")[:-1]]
    records = [(int(row["offset"]), row["value"]) for row in rows if row["kind"] == "record"]
    assert records == list(enumerate(lines))
    assert [row["codec"] for row in rows if row["kind"] == "batch"] == served
    assert broker.read(topic) == lines


@pytest.mark.owns_broker
def test_kafkas_dump_tool_reads_a_closed_segment(broker, lines):
    segment_bytes = 1 << 20
    older = set(broker.data.glob("logs/*"))
    topic = broker.create_topic(config={"segment.bytes": str(segment_bytes)})
    sent = lines * (3 * segment_bytes // sum(map(len, lines)) + 1)
    broker.write(topic, sent, "-X", "batch.size=100000", "-X", "max.in.flight=1")

    def closed_segment_and_successor():
        for log in set(broker.data.glob("logs/*")) - older:
            segments = sorted(log.glob("*.log"))
            if len(segments) > 1 and segments[0].with_suffix(".index").exists():
                return segments[:2]
        return None

    closed, successor = wait_for("a closed segment", closed_segment_and_successor)
    dump = run(KAFKA_TOOL, "dump-log", "--files", closed, "--print-data-log")
    assert set(re.findall(r"^baseOffset: .* isvalid: (\w+)", dump, re.MULTILINE)) == {"true"}
    assert not re.search(r"^Found \d+ invalid bytes", dump, re.MULTILINE)
    records = re.findall(r"^\| offset: (\d+) .*? payload: (.*)$", dump, re.MULTILINE)
    held = enumerate(sent[: int(successor.stem)])
    assert records == [(str(offset), line) for offset, line in held]


def test_kcat_lists_the_broker_and_all_topics(broker):
    topic = broker.create_topic(partitions=3)
    listing = json.loads(broker.kcat("-L", "-J"))
    [node] = listing["brokers"]
    assert listing["controllerid"] == node["id"]
    [partitions] = [each["partitions"] for each in listing["topics"] if each["topic"] == topic]
    copies = [{"id": node["id"]}]
    assert sorted(partitions, key=lambda each: each["partition"]) == [
        {"partition": index, "leader": node["id"], "replicas": copies, "isrs": copies}
        for index in range(3)
    ]
