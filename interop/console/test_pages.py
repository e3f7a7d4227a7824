"""The console, in headless Chromium."""

import re

import pika
from playwright.sync_api import expect

from harness.broker import unique
from harness.http import segment
from harness.process import wait_for

MARKUP = '<img src=x onerror="alert(1)"> &amp; 50% a/b?c#d é'


def section(page, title):
    return page.get_by_role("region", name=title, exact=True)


def tile(page, label):
    return page.locator(".tile").filter(has=page.get_by_text(label, exact=True)).locator("dd")


def act(page, opener, verb, **fields):
    """Fills in a dialog and confirms it."""
    page.get_by_role("button", name=opener, exact=True).click()
    dialog = page.get_by_role("dialog")
    for name, value in fields.items():
        dialog.locator(f"[name={name}]").fill(value)
    dialog.get_by_role("button", name=verb, exact=True).click()


def test_a_topic_is_browsed_and_published_to(broker, open_page):
    topic = broker.create_topic()
    broker.write(topic, [f"record {number}" for number in range(45)] + [MARKUP], "-z", "zstd")
    page = open_page("/topics")
    page.get_by_role("link", name=topic).click()
    expect(tile(page, "Records")).to_have_text("46")
    records = section(page, "Records").locator("summary")
    expect(records.last).to_contain_text(MARKUP)
    page.get_by_role("button", name="Older").click()
    expect(records.first).to_contain_text("record 6")
    expect(records).to_have_count(20)

    act(page, "Publish", "Publish", key="k", payload="by hand", headers="no sign")
    expect(page.get_by_role("dialog")).to_contain_text("NAME=VALUE")
    page.get_by_role("button", name="Cancel").click()
    act(page, "Publish", "Publish", key="k", payload="by hand", headers="a=b=c\nd=")
    expect(page.get_by_role("status")).to_contain_text("offset 46")
    expect(records.last).to_contain_text("by hand")
    assert (
        broker.kcat("-C", "-t", topic, "-o", "46", "-eq", "-f", "%k %h %s") == "k a=b=c,d= by hand"
    )


def test_a_groups_lag_is_charted_with_its_time_to_recover(broker, api, open_page):
    topic, group = broker.create_topic(), f"group {MARKUP}"
    broker.write(topic, ["x"] * 5000)
    broker.commit(group, topic, {0: 100})
    page = open_page("/")
    section(page, "Groups furthest behind").get_by_role("link", name=group).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(group)
    expect(tile(page, "Lag")).to_contain_text("4,900")
    expect(tile(page, "Time to recover")).to_contain_text("not shrinking")
    expect(section(page, "Lag").locator(".legend b")).to_have_text("4.9K")
    assert page.locator("main img").count() == 0

    offsets = iter(range(101, 5000))

    def is_reading():
        broker.commit(group, topic, {0: next(offsets)})
        return api(f"GET /history?group={segment(group)}")[-1]["consume_rate"] > 0

    wait_for("the history to show the group reading", is_reading)
    lags = [point["lag"] for point in api(f"GET /history?group={segment(group)}")]
    assert max(lags) == 4900 > lags[-1]
    page.go_back()
    expect(section(page, "Backlog").locator("path.series-0:not(.area)")).to_have_count(1)
    expect(tile(page, "Memory")).to_contain_text("MiB")


def test_a_queue_is_browsed_untouched_and_purged_only_when_confirmed(channel, open_page):
    queue = f"queue {MARKUP}"
    channel.queue_declare(queue, durable=True)
    properties = pika.BasicProperties(headers={MARKUP: MARKUP})
    for body in [MARKUP.encode(), b"\xff\x00", *(b"message %d" % n for n in range(2, 25))]:
        channel.basic_publish("", queue, body, properties)
    page = open_page("/queues")
    page.get_by_role("link", name=queue).click()
    messages = section(page, "Ready messages")
    messages.locator("summary").first.click()
    expect(messages.locator("pre").first).to_have_text(MARKUP)
    expect(messages.locator("details").first.locator("dt").last).to_have_text(MARKUP)
    expect(messages.locator("summary").nth(1)).to_contain_text("ff 00")
    messages.get_by_role("button", name="Next").click()
    expect(messages.locator("summary").first).to_contain_text("message 20")
    assert page.locator("main img").count() == 0

    method, _, body = channel.basic_get(queue, auto_ack=True)
    assert (body.decode(), method.redelivered, method.message_count) == (MARKUP, False, 24)
    act(page, "Purge", "Cancel")
    act(page, "Publish", "Publish", payload="by hand")
    expect(tile(page, "Ready")).to_contain_text("25")
    expect(tile(page, "Time to recover")).not_to_contain_text("caught up")
    act(page, "Purge", "Purge")
    expect(messages).to_contain_text("No message is ready.")
    assert channel.basic_get(queue) == (None, None, None)
    expect(tile(page, "Time to recover")).to_contain_text("caught up")


def test_dead_letters_go_back_only_to_where_they_died(channel, open_page):
    exchange, work, other, dead = map(unique, ["orders", "work", "other", "dead"])
    channel.exchange_declare(exchange, "topic")
    channel.queue_declare(dead, durable=True)
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead}
    for queue in (work, other):
        channel.queue_declare(queue, durable=True, arguments=arguments)
        channel.queue_bind(queue, exchange, "order.*")
    page = open_page("/exchanges")
    page.get_by_role("link", name=exchange).click()
    expect(section(page, "Bindings").locator("tbody tr")).to_have_count(2)
    act(page, "Publish", "Publish", routing_key="nowhere")
    expect(page.get_by_role("status")).to_contain_text("No queue took")
    act(page, "Publish", "Publish", routing_key="order.new", payload="an order")
    expect(page.get_by_role("status")).to_have_text("Published.")
    channel.basic_publish("", dead, b"never died")
    channel.basic_reject(channel.basic_get(work)[0].delivery_tag, requeue=False)

    page.goto(f"/queues/%2F/{dead}")
    expect(tile(page, "Ready")).to_contain_text("18 B in all")
    act(page, "Send dead letters back", "Send back")
    outcome = "Sent back 1 message. Still here: 1 not dead letters."
    expect(page.get_by_role("status")).to_have_text(outcome)
    method, properties, body = channel.basic_get(work, auto_ack=True)
    assert (method.exchange, method.routing_key, body) == (exchange, "order.new", b"an order")
    assert properties.headers["x-death"][0]["queue"] == work
    depths = [channel.queue_declare(it, passive=True).method.message_count for it in (other, dead)]
    assert depths == [1, 1]


def test_connections_are_listed_in_either_theme(broker, channel, open_page):
    broker.create_topic()
    colours = set()
    for theme in ("light", "dark"):
        page = open_page("/connections", color_scheme=theme)
        expect(page.get_by_role("row").filter(has_text="rdkafka").first).to_contain_text("kafka")
        page.get_by_role("searchbox").fill("the tests")
        expect(page.locator("tbody tr")).to_have_text(
            [re.compile("amqp<b>the tests</b>Pika.*guest")]
        )
        colours.add(page.locator("body").evaluate("it => getComputedStyle(it).backgroundColor"))
    assert len(colours) == 2


def test_a_name_that_a_browser_would_resolve_away_gets_no_link(channel, open_page):
    channel.queue_declare(".")
    page = open_page("/queues?name=.")
    expect(page.get_by_role("cell", name=".", exact=True)).to_be_visible()
    expect(page.get_by_role("link", name=".", exact=True)).to_have_count(0)
    page.goto("/queues/%2F/missing")
    expect(page.get_by_role("alert")).to_contain_text("missing")


def test_ten_thousand_queues_come_a_page_at_a_time(api, channel, open_page):
    names = [f"bulk-{number:05}" for number in range(10_000)]
    queues = [{"vhost": "/", "name": name, "durable": True} for name in names]
    api("POST /definitions", {"queues": queues})
    channel.basic_publish("", "bulk-07777", b"the only one")
    page = open_page("/queues?name=bulk-")
    sizes = []
    page.on("response", lambda it: sizes.append(int(it.headers["content-length"])))
    first = page.locator("tbody tr").first
    expect(page.locator("tbody tr")).to_have_count(50)
    page.get_by_role("button", name="Next").click()
    expect(page.locator("main")).to_contain_text("51\u2013100 of 10,000")
    expect(first).to_contain_text("bulk-00050")
    page.get_by_role("button", name="Ready").click()
    expect(first).to_contain_text("bulk-07777")
    page.get_by_role("searchbox").fill("LK-0123")
    expect(page.locator("tbody tr")).to_have_count(10)
    page.goto("/exchanges/%2F/amq.default")
    expect(section(page, "Bindings").locator("tbody tr")).to_have_count(50)
    assert 0 < max(sizes) < 100_000
