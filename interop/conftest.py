"""Chooses the broker under test, and fails any test during which it dies."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness.broker import Broker, Kafka, Millrun, Owned
from harness.process import ROOT, build_millrun
from harness.rabbitmq import RabbitMQ, RunningBroker

BINARY = pytest.StashKey[Path]()


def pytest_addoption(parser):
    parser.addoption(
        "--broker",
        metavar="ADDRESS",
        help="test a running broker: HOST:PORT for Kafka, or amqp://...",
    )
    parser.addoption("--peer", choices=["kafka", "rabbitmq"], help="start and test that broker")
    parser.addoption("--millrun", metavar="BINARY", help="test this binary and build none")


def pytest_configure(config):
    if sum(bool(config.getoption(name)) for name in ("broker", "peer", "millrun")) > 1:
        raise pytest.UsageError("give at most one of --broker, --peer and --millrun")
    if "CLASSPATH" not in os.environ:
        raise pytest.UsageError("start these tests with interop/run, which provides the clients")


def pytest_collection_modifyitems(config, items):
    running, peer = config.getoption("broker"), config.getoption("peer")
    if running or peer:
        speaks_amqp = peer == "rabbitmq" or (running or "").startswith("amqp://")
        foreign = [item for item in items if (item.path.parent.name == "amqp") != speaks_amqp]
        config.hook.pytest_deselected(items=foreign)
        items[:] = [item for item in items if item not in foreign]
    for item in items:
        if item.get_closest_marker("millrun") and (running or peer):
            item.add_marker(pytest.mark.skip(reason="needs a Millrun that the tests started"))
        elif item.get_closest_marker("owns_broker") and running:
            item.add_marker(pytest.mark.skip(reason="needs a broker that the tests started"))


def pytest_runtestloop(session):
    """Builds here, so that a cold build does not count against the first test's time limit."""
    options = session.config.option
    if options.millrun:
        session.config.stash[BINARY] = ROOT / options.millrun
    elif session.items and not (options.broker or options.peer or options.collectonly):
        try:
            session.config.stash[BINARY] = build_millrun()
        except subprocess.CalledProcessError:
            pytest.exit("cargo could not build millrun", returncode=1)


@pytest.fixture(scope="session")
def millrun_binary(pytestconfig):
    return pytestconfig.stash[BINARY]


@pytest.fixture(scope="session")
def start_broker(pytestconfig, tmp_path_factory):
    @contextmanager
    def start(short_sessions=False):
        if address := pytestconfig.getoption("broker"):
            yield RunningBroker(address) if address.startswith("amqp://") else Broker(address)
            return
        data = tmp_path_factory.mktemp("broker") / "data"
        if pytestconfig.getoption("peer") == "rabbitmq":
            broker = RabbitMQ(data)
        elif pytestconfig.getoption("peer"):
            broker = Kafka(data, short_sessions)
        else:
            broker = Millrun(pytestconfig.stash[BINARY], data, short_sessions)
        try:
            yield broker
        finally:
            broker.stop()
            shutil.rmtree(data)

    return start


@pytest.fixture(scope="session")
def broker(start_broker):
    with start_broker() as started:
        yield started


@pytest.fixture(autouse=True)
def broker_stays_up(broker):
    """Reports a crash against the test that caused it, and gives the next test a broker."""
    yield
    if isinstance(broker, Owned):
        try:
            broker.process.check_running()
        except AssertionError:
            broker.start()
            raise
