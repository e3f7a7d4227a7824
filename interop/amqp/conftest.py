"""A pika client and a frame-level one, for black-box AMQP 0-9-1 checks of the broker under test."""

import contextlib
import socket
import struct
import time
import uuid
from dataclasses import dataclass

import pika
import pika.exceptions
import pika.frame
import pytest
from pika import spec

TIMEOUT = 5.0  # longest wait for something that must happen
QUIET = 0.1  # how long to watch for something that must not happen


def pytest_itemcollected(item):
    """A check takes a moment; only those that start other programs need the default limit."""
    if item.path.name not in ("test_libraries.py", "test_crash.py", "test_bridging.py"):
        item.add_marker(pytest.mark.timeout(30, func_only=True))


@pytest.fixture
def parameters(broker):
    params = pika.URLParameters(broker.amqp_url)
    params.socket_timeout = TIMEOUT
    params.stack_timeout = 2 * TIMEOUT
    params.blocked_connection_timeout = TIMEOUT
    return params


@dataclass
class Message:
    method: object
    properties: spec.BasicProperties
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    @property
    def tag(self):
        return self.method.delivery_tag

    @property
    def headers(self):
        return self.properties.headers or {}

    @property
    def deaths(self):
        """The x-death header as (queue, reason, count), newest first."""
        return [(d["queue"], d["reason"], d["count"]) for d in self.headers["x-death"]]


class Consumer:
    """A subscription that keeps everything delivered to it."""

    def __init__(self, client, channel, queue, **options):
        self.client = client
        self.channel = channel
        self.messages = []
        self.tag = channel.basic_consume(queue, self._keep, **options)

    def _keep(self, _channel, method, properties, body):
        self.messages.append(Message(method, properties, body))

    def after(self, count):
        """All deliveries, once `count` have come and any surplus had time to."""
        self.client.eventually(lambda: len(self.messages) >= count)
        self.client.sleep(QUIET)
        return list(self.messages)

    def texts(self, count):
        return [message.text for message in self.after(count)]

    def cancel(self):
        self.channel.basic_cancel(self.tag)


class Client:
    """A connection whose main channel, `ch`, is in confirm mode."""

    def __init__(self, parameters, queues, exchanges):
        self._queues = queues
        self._exchanges = exchanges
        self.connection = pika.BlockingConnection(parameters)
        self.ch = self.connection.channel()
        self.ch.confirm_delivery()

    @staticmethod
    def name():
        return f"check-{uuid.uuid4().hex}"

    def channel(self):
        return self.connection.channel()

    def close(self):
        if self.connection.is_open:
            self.connection.close()

    def sleep(self, seconds):
        self.connection.sleep(seconds)

    def eventually(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not (result := condition()) and time.monotonic() < deadline:
            self.sleep(0.01)
        return result

    def queue(self, arguments=None, name=None, durable=True, **flags):
        name = self.name() if name is None else name
        reply = self.ch.queue_declare(name, durable=durable, arguments=arguments, **flags)
        if not flags.get("exclusive"):
            self._queues.add(reply.method.queue)
        return reply.method.queue

    def adopt_queue(self, name):
        """Have a queue that another program declares deleted after the test."""
        self._queues.add(name)
        return name

    def exchange(self, kind, arguments=None, name=None, **flags):
        name = name or self.name()
        self.ch.exchange_declare(name, kind, arguments=arguments, **flags)
        self._exchanges.add(name)
        return name

    def bound_queue(self, exchange, *keys, match=None, arguments=None):
        queue = self.queue(arguments)
        for key in keys or [""]:
            self.ch.queue_bind(queue, exchange, key, match)
        return queue

    def dead_lettering_queue(self, arguments=None):
        """A queue and the queue that receives its dead letters."""
        dead = self.queue()
        route = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead}
        return self.queue(route | (arguments or {})), dead

    def publish(self, exchange, key, body, mandatory=False, **properties):
        """Publish and wait; the outcome is "ack", "nack" or "returned"."""
        try:
            self.ch.basic_publish(
                exchange, key, body, spec.BasicProperties(**properties), mandatory
            )
        except pika.exceptions.NackError:
            return "nack"
        except pika.exceptions.UnroutableError:
            return "returned"
        return "ack"

    def put(self, queue, *bodies, **properties):
        return [self.publish("", queue, body, **properties) for body in bodies]

    def get(self, queue, channel=None, auto_ack=False):
        reply = (channel or self.ch).basic_get(queue, auto_ack)
        return Message(*reply) if reply[0] else None

    def take(self, queue, channel=None, auto_ack=False):
        """The next message, waiting for it if need be."""
        message = self.eventually(lambda: self.get(queue, channel, auto_ack))
        assert message, f"nothing arrived in {queue}"
        return message

    def drain(self, queue, at_least=0):
        """Remove every ready message and return the bodies as text."""
        messages = [self.take(queue, auto_ack=True) for _ in range(at_least)]
        messages += iter(lambda: self.get(queue, auto_ack=True), None)
        return [message.text for message in messages]

    def depth(self, queue):
        return self.ch.queue_declare(queue, passive=True).method.message_count

    def consumer_count(self, queue):
        return self.ch.queue_declare(queue, passive=True).method.consumer_count

    def consume(self, queue, prefetch=None, channel=None, **options):
        channel = channel or self.channel()
        if prefetch is not None:
            channel.basic_qos(prefetch_count=prefetch)
        return Consumer(self, channel, queue, **options)

    def reply_code(self, action):
        """Run `action` on a new channel: 200, or the code that closed the channel."""
        channel = self.channel()
        try:
            action(channel)
            channel.basic_qos()  # a round trip, to flush out asynchronous errors
        except pika.exceptions.ChannelClosedByBroker as error:
            # pika 1.5 reports the same closure once more from its event loop.
            with contextlib.suppress(pika.exceptions.ChannelClosedByBroker):
                self.connection.process_data_events()
            return error.reply_code
        channel.close()
        return 200

    def queue_exists(self, queue):
        return self.reply_code(lambda ch: ch.queue_declare(queue, passive=True)) != 404

    def exchange_exists(self, name):
        code = self.reply_code(lambda ch: ch.exchange_declare(name, passive=True))
        return code != 404


class Wire:
    """A frame-level connection, for what a client library hides or forbids."""

    def __init__(self, parameters):
        self.params = parameters
        self.socket = socket.create_connection((self.params.host, self.params.port), TIMEOUT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.stream = self.socket.makefile("rb")
        self.start = None

    def close(self):
        self.stream.close()
        self.socket.close()

    def login(self, password=None):
        """Authenticate and return the broker's answer."""
        self.socket.sendall(b"AMQP\x00\x00\x09\x01")
        self.start = self.method()
        user = self.params.credentials
        response = f"\0{user.username}\0{password or user.password}"
        wanted = {"authentication_failure_close": True, "consumer_cancel_notify": True}
        return self.call(spec.Connection.StartOk({"capabilities": wanted}, "PLAIN", response), 0)

    def enter(self, virtual_host=None, frame_max=131072, heartbeat=0):
        """Authenticate, tune, ask for a virtual host and return the answer."""
        tune = self.login()
        self.send(spec.Connection.TuneOk(tune.channel_max, frame_max, heartbeat), 0)
        host = virtual_host or self.params.virtual_host
        return self.call(spec.Connection.Open(host), 0)

    def open(self, **tuning):
        """Complete the handshake and open channel 1."""
        assert self.enter(**tuning).NAME == "Connection.OpenOk"
        assert self.call(spec.Channel.Open()).NAME == "Channel.OpenOk"
        return self

    def send_frame(self, kind, payload, channel=1):
        head = struct.pack(">BHI", kind, channel, len(payload))
        self.socket.sendall(head + payload + b"\xce")

    def send(self, method, channel=1):
        self.socket.sendall(pika.frame.Method(channel, method).marshal())

    def call(self, method, channel=1):
        self.send(method, channel)
        return self.method()

    def publish(self, exchange, key, body, properties=b"\0\0", **flags):
        """Publish a one-frame body; `properties` are already encoded."""
        self.send(spec.Basic.Publish(exchange=exchange, routing_key=key, **flags))
        head = struct.pack(">HHQ", spec.Basic.INDEX, 0, len(body))
        self.send_frame(spec.FRAME_HEADER, head + properties)
        self.send_frame(spec.FRAME_BODY, body)

    def frame(self):
        """The next frame as (type, payload), or None once the broker hangs up."""
        try:
            head = self.stream.read(7)
        except ConnectionResetError:
            return None
        if not head:
            return None
        kind, _channel, size = struct.unpack(">BHI", head)
        payload = self.stream.read(size)
        assert self.stream.read(1) == b"\xce"
        return kind, payload

    def method(self):
        """The next method, passing over content and heartbeats."""
        for kind, payload in iter(self.frame, None):
            if kind == spec.FRAME_METHOD:
                (index,) = struct.unpack_from(">I", payload)
                return spec.methods[index]().decode(payload, 4)
        pytest.fail("the broker hung up without a reply")

    def content(self):
        """The encoded properties and the body frames that follow a method."""
        _, header = self.frame()
        (size,) = struct.unpack_from(">Q", header, 4)
        chunks = []
        while sum(map(len, chunks)) < size:
            chunks.append(self.frame()[1])
        return header[12:], chunks

    def confirms(self, count):
        """Map publish numbers 1..count to "ack" or "nack", reading strictly."""
        outcomes = {}
        while len(outcomes) < count:
            method = self.method()
            outcome = {"Basic.Ack": "ack", "Basic.Nack": "nack"}[method.NAME]
            last = method.delivery_tag
            assert last not in outcomes, f"publish {last} was settled twice"
            for tag in range(1 if method.multiple else last, last + 1):
                outcomes.setdefault(tag, outcome)
        return outcomes


@pytest.fixture
def connect(parameters):
    """Open connections; what they declare is deleted after the test."""
    clients, queues, exchanges = [], set(), set()

    def open_client():
        clients.append(Client(parameters, queues, exchanges))
        return clients[-1]

    yield open_client
    for client in clients:
        with contextlib.suppress(pika.exceptions.AMQPError):
            client.close()
    with pika.BlockingConnection(parameters) as connection:
        channel = connection.channel()
        for queue in queues:
            channel.queue_delete(queue)
        for exchange in exchanges:
            channel.exchange_delete(exchange)


@pytest.fixture
def mq(connect):
    return connect()


@pytest.fixture
def wire(parameters):
    """A TCP connection to the broker on which nothing has been sent yet."""
    with contextlib.closing(Wire(parameters)) as connection:
        yield connection
