"""AMQP brokers other than Millrun: one already running, or a RabbitMQ that the tests own."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

from harness.broker import Owned, amqp_url
from harness.process import PATIENCE_SECONDS, ROOT, free_rabbitmq_port


@dataclass
class RunningBroker:
    amqp_url: str


class RabbitMQ(Owned):
    def __init__(self, data: Path, http_port: int | None = None) -> None:
        port = free_rabbitmq_port()
        self.amqp_url = amqp_url(port)
        ports = [str(each) for each in (port, http_port) if each]
        super().__init__(port, data, [ROOT / "benches/peers/rabbitmq", data, *ports])

    def kill(self) -> None:
        """Kills the node, and so lets the script stop epmd."""
        if self.process.child.poll() is None:
            os.kill(int((self.data / "rabbitmq.pid").read_text()), signal.SIGKILL)
            self.process.child.wait(PATIENCE_SECONDS)
