"""Which queues each kind of exchange sends a message to."""

import pytest


def test_default_exchange_routes_by_queue_name(mq):
    target, bystander = mq.queue(), mq.queue()
    mq.publish("", target, "hello")
    message = mq.take(target)
    assert (message.method.exchange, message.method.routing_key) == ("", target)
    assert (message.text, mq.depth(bystander)) == ("hello", 0)


def test_standard_exchanges_are_predeclared(mq):
    kinds = {
        "amq.direct": "direct",
        "amq.fanout": "fanout",
        "amq.topic": "topic",
        "amq.headers": "headers",
        "amq.match": "headers",
    }
    for name, kind in kinds.items():
        reply = mq.ch.exchange_declare(name, kind, durable=True)
        assert reply.method.NAME == "Exchange.DeclareOk"


def test_direct_exchange_needs_the_exact_key(mq):
    exchange = mq.exchange("direct")
    red = mq.bound_queue(exchange, "red")
    mixed = mq.bound_queue(exchange, "red", "blue", "#")
    for key in ["red", "blue", "Red", "red.x", "", "#"]:
        mq.publish(exchange, key, key)
    assert mq.drain(red) == ["red"]
    assert mq.drain(mixed) == ["red", "blue", "#"]


def test_fanout_ignores_keys_until_unbound(mq):
    exchange = mq.exchange("fanout")
    stays, leaves = mq.bound_queue(exchange, "a"), mq.bound_queue(exchange, "b")
    mq.publish(exchange, "other", "1")
    mq.ch.queue_unbind(leaves, exchange, "b")
    mq.publish(exchange, "other", "2")
    assert (mq.drain(stays), mq.drain(leaves)) == (["1", "2"], ["1"])


def test_topic_wildcards(mq):
    keys = ["", "eu", "eu.fr", "us.fr", "eu.fr.paris", "eu.*", "europe"]
    expected = {
        "#": keys,
        "": [""],
        "*": ["eu", "europe"],
        "*.*": ["eu.fr", "us.fr", "eu.*"],
        "eu.fr": ["eu.fr"],
        "eu.#": ["eu", "eu.fr", "eu.fr.paris", "eu.*"],
        "#.fr": ["eu.fr", "us.fr"],
        "#.fr.#": ["eu.fr", "us.fr", "eu.fr.paris"],
        "eu*": [],
    }
    exchange = mq.exchange("topic")
    queues = {pattern: mq.bound_queue(exchange, pattern) for pattern in expected}
    for key in keys:
        mq.publish(exchange, key, key)
    assert {pattern: mq.drain(q) for pattern, q in queues.items()} == expected


def test_overlapping_and_repeated_bindings_give_one_copy(mq):
    exchange = mq.exchange("topic")
    queue = mq.bound_queue(exchange, "a.*", "a.*", "#", "a.b")
    mq.publish(exchange, "a.b", "once")
    for key in ["a.*", "#", "a.b"]:
        mq.ch.queue_unbind(queue, exchange, key)
    mq.publish(exchange, "a.b", "never")
    assert mq.drain(queue) == ["once"]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (None, ["plain", "both"]),
        ("all", ["plain", "both"]),
        ("any", ["plain", "both", "half"]),
        ("all-with-x", ["both"]),
        ("any-with-x", ["plain", "both", "half", "x-only"]),
    ],
)
def test_headers_exchange_match_modes(mq, mode, expected):
    exchange = mq.exchange("headers")
    match = {"format": "pdf", "pages": 2, "x-tenant": "acme"}
    queue = mq.bound_queue(exchange, match=match | ({"x-match": mode} if mode else {}))
    for body, headers in {
        "plain": {"format": "pdf", "pages": 2, "extra": True},
        "both": match,
        "half": {"format": "pdf", "pages": 3},
        "x-only": {"x-tenant": "acme"},
        "none": None,
    }.items():
        mq.publish(exchange, "ignored", body, headers=headers)
    assert mq.drain(queue) == expected


def test_consistent_hash_keeps_each_key_on_one_queue(mq):
    exchange = mq.exchange("x-consistent-hash")
    queues = [mq.bound_queue(exchange, "1") for _ in range(3)]
    keys = [f"order-{n}" for n in range(60)]
    for key in keys * 2:
        mq.publish(exchange, key, key)
    shares = [mq.drain(queue) for queue in queues]
    assert sorted(key for share in shares for key in set(share)) == sorted(keys)
    assert sum(map(len, shares)) == 120
    assert [] not in shares


def test_exchange_to_exchange_binding(mq):
    front, back = mq.exchange("topic"), mq.exchange("direct", internal=True)
    queue = mq.bound_queue(back, "log.error", "audit.error")
    mq.ch.exchange_bind(back, front, "log.*")
    for key in ["log.info", "audit.error", "log.error"]:
        mq.publish(front, key, key)
    message = mq.take(queue)
    assert (message.text, message.method.exchange) == ("log.error", front)
    mq.ch.exchange_unbind(back, front, "log.*")
    assert mq.publish(front, "log.error", "late", mandatory=True) == "returned"
    assert mq.depth(queue) == 0


def test_alternate_exchange_takes_only_the_unroutable(mq):
    fallback = mq.exchange("fanout")
    exchange = mq.exchange("direct", {"alternate-exchange": fallback})
    known, rest = mq.bound_queue(exchange, "known"), mq.bound_queue(fallback)
    assert mq.publish(exchange, "known", "1", mandatory=True) == "ack"
    assert mq.publish(exchange, "stray", "2", mandatory=True) == "ack"
    assert (mq.drain(known), mq.drain(rest)) == (["1"], ["2"])


def test_cc_and_bcc_add_routes_and_bcc_is_hidden(mq):
    exchange = mq.exchange("direct")
    queues = [mq.bound_queue(exchange, key) for key in ["to", "cc", "bcc"]]
    mq.publish(exchange, "to", "memo", headers={"CC": ["cc", "to"], "BCC": ["bcc"]})
    for queue in queues:
        message = mq.take(queue)
        assert message.method.routing_key == "to"
        assert (message.headers, mq.depth(queue)) == ({"CC": ["cc", "to"]}, 0)


def test_auto_delete_exchange_goes_with_its_last_binding(mq):
    exchange = mq.exchange("direct", auto_delete=True)
    first, second = mq.bound_queue(exchange, "a"), mq.bound_queue(exchange, "b")
    mq.ch.queue_unbind(first, exchange, "a")
    assert mq.exchange_exists(exchange) is True
    mq.ch.queue_delete(second)
    assert mq.eventually(lambda: not mq.exchange_exists(exchange))
