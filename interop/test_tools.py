"""Kafka's own command-line tools, unchanged."""

import json
import re
import time
from contextlib import closing
from datetime import UTC, datetime

import pytest
from confluent_kafka import Producer

from harness.broker import unique
from harness.group import PARTITIONS, Group
from harness.process import PATIENCE_SECONDS

EPOCH_SECONDS = int(time.time()) - 3600
ENDS = {0: 10, 1: 20}
COMMITS = {0: 4, 1: 15}


def table(output):
    """The rows of a tool's table whose cells hold no spaces, keyed by its headings."""
    headings, *rows = (line.split() for line in output.splitlines() if line.strip())
    return [dict(zip(headings, row, strict=True)) for row in rows]


def column(rows, heading):
    return {int(row["PARTITION"]): int(row[heading]) for row in rows}


def offsets(broker, topic, point):
    listed = broker.tool("get-offsets", "--topic", topic, "--time", point)
    return {int(index): int(offset) for index, offset in re.findall(r":(\d+):(\d+)", listed)}


def describe(broker, group, *options):
    return table(broker.tool("consumer-groups", "--describe", "--group", group, *options))


@pytest.fixture
def topic(broker):
    """Two partitions that end at ENDS, with the record at offset n stamped EPOCH_SECONDS + n."""
    name = broker.create_topic(partitions=2)
    producer = Producer(broker.settings | {"enable.idempotence": True})
    for partition, end in ENDS.items():
        for n in range(end):
            producer.produce(
                name, str(n), partition=partition, timestamp=(EPOCH_SECONDS + n) * 1000
            )
    assert producer.flush(PATIENCE_SECONDS) == 0
    return name


@pytest.fixture
def group(broker, topic):
    """A group with no members that has committed COMMITS."""
    name = unique("group")
    broker.commit(name, topic, COMMITS)
    assert broker.committed(name) == COMMITS
    return name


def test_kafka_topics_creates_grows_describes_lists_and_deletes(broker):
    name = unique("topic")
    settings = ["--partitions", "2", "--config", "retention.ms=3600000"]
    broker.tool("topics", "--create", "--topic", name, *settings)
    broker.tool("topics", "--alter", "--topic", name, "--partitions", "3")
    described = broker.tool("topics", "--describe", "--topic", name)
    assert re.search(r"PartitionCount: 3\s+ReplicationFactor: 1\s.*retention.ms=3600000", described)
    led = re.findall(r"Partition: (\d)\s+Leader: (\d+)\s+Replicas: \2\s+Isr: \2", described)
    assert [partition for partition, _ in led] == ["0", "1", "2"]
    assert name in broker.tool("topics", "--list").split()
    broker.tool("topics", "--delete", "--topic", name)
    assert name not in broker.tool("topics", "--list").split()


def test_kafka_configs_sets_describes_and_removes_topic_settings(broker, topic):
    def configs(*arguments, status=0):
        entity = ["--entity-type", "topics", "--entity-name", topic]
        return broker.tool("configs", *entity, *arguments, status=status)

    def settings(*options):
        return dict(re.findall(r"^  (\S+)=(\S*) ", configs("--describe", *options), re.MULTILINE))

    configs("--alter", "--add-config", "retention.ms=7200000,max.message.bytes=5000")
    configs("--alter", "--add-config", "retention.ms=soon", status=1)
    assert settings() == {"retention.ms": "7200000", "max.message.bytes": "5000"}
    configs("--alter", "--delete-config", "retention.ms")
    expected = {
        "retention.ms": "604800000",
        "max.message.bytes": "5000",
        "cleanup.policy": "delete",
    }
    assert expected.items() <= settings("--all").items()


def test_kafka_get_offsets_finds_ends_and_times(broker, topic):
    assert offsets(broker, topic, "latest") == ENDS
    assert offsets(broker, topic, "max-timestamp") == {0: 9, 1: 19}
    assert offsets(broker, topic, str((EPOCH_SECONDS + 12) * 1000)) == {1: 12}


def test_kafka_delete_records_moves_the_log_start(broker, topic, tmp_path):
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"partitions": [{"topic": topic, "partition": 1, "offset": 17}]}))
    assert "low_watermark: 17" in broker.tool("delete-records", "--offset-json-file", plan)
    assert offsets(broker, topic, "earliest") == {0: 0, 1: 17}
    assert broker.kcat("-C", "-t", topic, "-p", "1", "-e", "-q").split() == ["17", "18", "19"]


def test_kafka_log_dirs_gives_each_partitions_size(broker, topic):
    output = broker.tool("log-dirs", "--describe", "--topic-list", topic)
    [node] = json.loads(output.splitlines()[-1])["brokers"]
    [directory] = node["logDirs"]
    assert directory["error"] is None
    sizes = {each["partition"]: each["size"] for each in directory["partitions"]}
    assert sizes.keys() == {f"{topic}-0", f"{topic}-1"}
    assert all(size > 0 for size in sizes.values())


def test_kafka_consumer_groups_lists_describes_and_deletes_an_idle_group(broker, group):
    assert group in broker.tool("consumer-groups", "--list").split()
    rows = describe(broker, group)
    assert column(rows, "CURRENT-OFFSET") == COMMITS
    assert column(rows, "LOG-END-OFFSET") == ENDS
    assert column(rows, "LAG") == {0: 6, 1: 5}
    assert "successful" in broker.tool("consumer-groups", "--delete", "--group", group)
    assert group not in broker.tool("consumer-groups", "--list").split()


@pytest.mark.parametrize("client", ["confluent-classic", "confluent-consumer"])
def test_kafka_consumer_groups_shows_which_member_has_each_partition(broker, client):
    with closing(Group(broker, client)) as group:
        group.join()
        group.settle("a member joined")
        [member] = describe(broker, group.name, "--members")
        assert member["#PARTITIONS"] == str(len(PARTITIONS))
        owners = {int(row["PARTITION"]): row["CONSUMER-ID"] for row in describe(broker, group.name)}
        assert owners == dict.fromkeys(PARTITIONS, member["CONSUMER-ID"])


SEVEN_SECONDS_IN = datetime.fromtimestamp(EPOCH_SECONDS + 7, UTC).strftime("%FT%T.000Z")


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        pytest.param(["--to-earliest"], {0: 0, 1: 0}, id="earliest"),
        pytest.param(["--shift-by", "-3"], {0: 1, 1: 12}, id="shift"),
        pytest.param(["--to-datetime", SEVEN_SECONDS_IN], {0: 7, 1: 7}, id="time"),
    ],
)
def test_kafka_consumer_groups_resets_offsets(broker, topic, group, how, expected):
    target = ["--group", group, "--topic", topic]
    broker.tool("consumer-groups", "--reset-offsets", *target, *how, "--execute")
    assert broker.committed(group) == expected


@pytest.mark.owns_broker
def test_committed_offsets_survive_kill_9(broker, group):
    broker.crash_and_restart()
    assert broker.committed(group) == COMMITS


def test_the_consumer_perf_tool_reads_what_the_producer_perf_tool_wrote(broker):
    topic, count = broker.create_topic(partitions=3), "20000"
    target = ["--topic", topic, "--num-records", count]
    produced = broker.tool(
        "producer-perf-test", *target, "--record-size", "100", "--throughput", "-1"
    )
    assert produced.splitlines()[-1].startswith(f"{count} records sent")
    consumed = broker.tool("consumer-perf-test", *target, "--timeout", "60000")
    headings, figures = (line.split(", ") for line in consumed.splitlines())
    assert figures[headings.index("data.consumed.in.nMsg")] == count


@pytest.mark.millrun
def test_millrun_lag_agrees_with_kafka_consumer_groups(broker, topic, group):
    rows = json.loads(broker.cli("lag", "--json"))
    [row] = [row for row in rows if row["name"] == group]
    lag = sum(column(describe(broker, group), "LAG").values())
    assert {"kind": "group", "source": topic, "consumers": 0, "lag": lag}.items() <= row.items()
