"""Each client library goes through one scenario, and a real Celery worker runs tasks."""

import json
import os
import subprocess
import sys

import pytest

from harness.process import CLIENTS, Process, run

ORDERS = {
    "aio-pika": [sys.executable, CLIENTS / "python/aio_pika_orders.py"],
    "amqplib": ["node", CLIENTS / "node/orders.js"],
    "amqp091-go": ["amqp091-orders"],
    "lapin": ["lapin-orders"],
    "java": ["java", "-XX:TieredStopAtLevel=1", "-cp", os.environ["AMQP_CLASSPATH"], "Orders"],
}


@pytest.mark.parametrize("client", ORDERS)
def test_orders_are_routed_confirmed_prefetched_and_dead_lettered(broker, mq, client):
    name = mq.exchange("topic", durable=True)
    mq.queue(name=f"{name}.dead")
    keys = ["order.eu.new", "audit.eu", "order.us.bad", "order", "order.eu.paid.late", "order.us"]
    mq.adopt_queue(name)
    assert run(*ORDERS[client], broker.amqp_url, name, *keys).splitlines() == [
        "confirmed 6",
        "ready 2",
        "received order.eu.new about order.eu.new",
        "received order.us.bad about order.us.bad",
        "received order.eu.paid.late about order.eu.paid.late",
        "received order.us about order.us",
        "dead about order.us.bad rejected 1",
    ]
    assert (mq.drain(name), mq.drain(f"{name}.dead")) == ([], [])


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_celery_runs_retries_and_delays_tasks(broker, mq, monkeypatch, queue_type):
    queue = mq.adopt_queue(mq.name())
    monkeypatch.setenv("BROKER_URL", broker.amqp_url)
    monkeypatch.setenv("QUEUE_NAME", queue)
    monkeypatch.setenv("QUEUE_TYPE", queue_type)
    monkeypatch.chdir(CLIENTS / "python")
    celery = [sys.executable, "-m", "celery", "--app=celery_tasks", "worker", "--concurrency=2"]
    worker = Process([*celery, "--hostname=worker@interop"], stdout=subprocess.DEVNULL)
    try:
        results = json.loads(run(sys.executable, "celery_tasks.py"))
    finally:
        print(worker.complaints())
        worker.terminate()
    assert results["sums"] == list(range(0, 40, 2))
    assert results["retries"] == 2
    # With quorum queues Celery rounds a countdown down to whole seconds.
    assert results["countdown"] >= 2
    assert results["pings"] == [{"worker@interop": {"ok": "pong"}}]
    assert mq.depth(queue) == 0
    if queue_type == "quorum":
        assert mq.queue_exists("celery_delayed_27")
