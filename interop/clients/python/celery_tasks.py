"""A Celery application, set up by BROKER_URL, QUEUE_NAME and QUEUE_TYPE in the environment.

Run as a program, it sends tasks to a worker and prints their results as JSON.
"""

import json
import os
import time
from typing import Any

from celery import Celery

app = Celery("celery_tasks", broker=os.environ["BROKER_URL"], backend="rpc://")
app.conf.update(
    task_default_queue=os.environ["QUEUE_NAME"],
    task_default_queue_type=os.environ["QUEUE_TYPE"],
    # With quorum queues the broker holds countdowns, which Celery can route only by topic.
    task_default_exchange_type="topic",
    task_acks_late=True,
    broker_transport_options={"confirm_publish": True},
    control_exchange=os.environ["QUEUE_NAME"],
)


def add(left: int, right: int) -> int:
    return left + right


def flaky(task: Any, failures: int) -> int:
    if task.request.retries < failures:
        raise task.retry(countdown=1)
    return int(task.request.retries)


def clock() -> float:
    return time.time()


add_task = app.task(add, name="add")
flaky_task = app.task(flaky, name="flaky", bind=True)
clock_task = app.task(clock, name="clock")

if __name__ == "__main__":
    sums = [result.get() for result in [add_task.delay(n, n) for n in range(20)]]
    sent = time.time()
    later, retried = clock_task.apply_async(countdown=3), flaky_task.delay(2)
    results = {"sums": sums, "retries": retried.get(), "countdown": later.get() - sent}
    print(json.dumps(results | {"pings": app.control.ping(timeout=30, limit=1)}))
