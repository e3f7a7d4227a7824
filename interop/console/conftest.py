"""A Millrun of these tests' own, clients for it, and Chromium."""

import shutil

import pika
import pytest
from playwright.sync_api import expect, sync_playwright

from harness.http import GUEST, Api
from harness.process import PATIENCE_SECONDS

# Without these, Chromium looks up and calls Google's hosts.
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.millrun)


@pytest.fixture(scope="module")
def broker(start_broker):
    with start_broker() as started:
        yield started


@pytest.fixture
def api(broker):
    return Api(broker.server)


@pytest.fixture
def channel(broker):
    parameters = pika.URLParameters(broker.amqp_url)
    parameters.client_properties = {"connection_name": "<b>the tests</b>"}
    parameters.heartbeat = 0
    with pika.BlockingConnection(parameters) as connection:
        opened = connection.channel()
        opened.confirm_delivery()
        yield opened


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@pytest.fixture
def open_page(browser, broker):
    """Fails the test if a script throws, breaks the page's policy or asks another site."""
    contexts, faults = [], []

    def note(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    def opened(path, login=GUEST, server=broker.server, **options):
        credentials = {"username": login[0], "password": login[1]}
        context = browser.new_context(base_url=server, http_credentials=credentials, **options)
        context.set_default_timeout(PATIENCE_SECONDS * 1000)
        contexts.append(context)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", note)
        page.on("request", lambda it: it.url.startswith(server) or faults.append(it.url))
        page.goto(path)
        expect(page.locator("main")).to_have_attribute("aria-busy", "false")
        return page

    yield opened
    for context in contexts:
        context.close()
    assert faults == []
