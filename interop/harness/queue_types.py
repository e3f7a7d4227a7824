"""The arguments that choose a queue's type, for the AMQP tests."""

import pytest

QUORUM = {"x-queue-type": "quorum"}
STREAM = {"x-queue-type": "stream"}
both_queue_types = pytest.mark.parametrize("queue_type", [{}, QUORUM], ids=["classic", "quorum"])
