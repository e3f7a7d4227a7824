"""Kafka Connect in distributed mode, with the settings that docs/migrating.md gives."""

import json
import os
from contextlib import ExitStack
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from harness.broker import unique
from harness.manual import Manual
from harness.process import KAFKA_TOOL, PATIENCE_SECONDS, Process, free_port, wait_for

CONNECT = "org.apache.kafka.connect"


class Worker(Process):
    def __init__(self, broker, cluster, home, exactly_once):
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        settings = {
            "bootstrap.servers": broker.address,
            "group.id": cluster,
            "listeners": self.url,
            "plugin.discovery": "service_load",
            "offset.flush.interval.ms": 500,
            "exactly.once.source.support": exactly_once,
            "consumer.isolation.level": "read_committed",
            "scheduled.rebalance.max.delay.ms": 0,
        }
        for part in ("key", "value"):
            settings[f"{part}.converter"] = f"{CONNECT}.storage.StringConverter"
        for store in ("config", "offset", "status"):
            settings[f"{store}.storage.topic"] = f"{cluster}-{store}"
        text = Manual("migrating.md", home).block("Kafka Connect", "properties")
        path = home / f"{port}.properties"
        path.write_text(text + "".join(f"{name}={value}\n" for name, value in settings.items()))
        super().__init__([KAFKA_TOOL, "connect-distributed", path])

    def ask(self, path, config=None):
        """None until the worker is ready and the cluster has settled."""
        self.check_running()
        method, body = ("PUT", json.dumps(config).encode()) if config else ("GET", None)
        request = Request(
            self.url + path, body, {"Content-Type": "application/json"}, method=method
        )
        try:
            return json.load(build_opener(ProxyHandler({})).open(request, timeout=PATIENCE_SECONDS))
        except OSError:
            return None


@pytest.mark.parametrize("exactly_once", ["enabled", "disabled"])
def test_a_second_worker_takes_over_where_the_first_stopped(broker, tmp_path, exactly_once):
    if exactly_once == "disabled" and not os.environ.get("MILLRUN_MIGRATE"):
        pytest.skip("needs MILLRUN_MIGRATE=1")
    cluster, topic = unique("connect"), broker.create_topic()
    source, sink, lines = tmp_path / "in", tmp_path / "out", []
    connectors = {
        "Source": {"file": str(source), "topic": topic},
        "Sink": {"file": str(sink), "topics": topic},
    }

    def pass_lines_through():
        more = [f"line {len(lines) + number}" for number in range(100)]
        lines.extend(more)
        with source.open("a") as file:
            file.writelines(f"{line}\n" for line in more)
        wait_for("the last line", lambda: sink.exists() and more[-1] + "\n" in sink.read_text())
        assert sink.read_text().splitlines() == lines

    with ExitStack() as stack:
        first, second = (Worker(broker, cluster, tmp_path, exactly_once) for _ in range(2))
        for worker in (first, second):
            stack.callback(lambda it=worker: (it.kill(), print(it.complaints())))
        for worker in (first, second):
            wait_for("a worker to start", lambda it=worker: it.ask("/health"))
        for kind, config in connectors.items():
            config["connector.class"] = f"{CONNECT}.file.FileStream{kind}Connector"
            path = f"/connectors/{cluster}-{kind}/config"
            wait_for(f"the {kind} connector", lambda request=(path, config): first.ask(*request))
        pass_lines_through()

        [task] = wait_for("a task", lambda: first.ask(f"/connectors/{cluster}-Source/status"))[
            "tasks"
        ]
        holder = first if first.url.endswith(task["worker_id"]) else second
        holder.child.terminate()
        holder.child.wait(PATIENCE_SECONDS)
        pass_lines_through()
