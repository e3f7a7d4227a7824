//! A blocking AMQP client that works on channel 1.

use std::io::{Read, Write};
use std::net::TcpStream;

use bytes::{Buf, BytesMut};
use millrun_engine::message::{Table, Value};
use millrun_server::amqp::codec::{Frame, Header, Kind, Method, PROTOCOL_HEADER, put_content};

use crate::harness::{Broker, PATIENCE};

pub const FRAME_MAX: usize = 4096;
pub const PERSISTENT: &[u8] = &[0x10, 0, 2];

pub struct Client {
    pub socket: TcpStream,
    /// Sent before the next read.
    pub out: BytesMut,
    input: BytesMut,
    payload: Vec<u8>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Delivery {
    pub tag: u64,
    pub redelivered: bool,
    pub body: Vec<u8>,
}

pub fn table<const N: usize>(entries: [(&str, Value); N]) -> Vec<u8> {
    Table::from_iter(entries).to_bytes()
}

pub fn publish_to(queue: &str) -> Method<'_> {
    Method::BasicPublish { exchange: b"", routing_key: queue.as_bytes(), mandatory: false, immediate: false }
}

pub fn declare<'a>(queue: &'a str, exclusive: bool, arguments: &'a [u8]) -> Method<'a> {
    let (queue, passive, durable, auto_delete, no_wait) = (queue.as_bytes(), false, true, false, false);
    Method::QueueDeclare { queue, passive, durable, exclusive, auto_delete, no_wait, arguments }
}

pub fn consume<'a>(queue: &'a str, arguments: &'a [u8]) -> Method<'a> {
    let (queue, [no_local, no_ack, exclusive, no_wait]) = (queue.as_bytes(), [false; 4]);
    Method::BasicConsume { queue, consumer_tag: queue, no_local, no_ack, exclusive, no_wait, arguments }
}

impl Client {
    pub fn connect(broker: &Broker) -> Self {
        let socket = TcpStream::connect(broker.addresses.amqp).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).and(socket.set_write_timeout(Some(PATIENCE))).unwrap();
        socket.set_nodelay(true).unwrap();
        Self { socket, out: PROTOCOL_HEADER[..].into(), input: BytesMut::new(), payload: Vec::new() }
    }

    /// Has sent its login.
    pub fn introduce(broker: &Broker, user: &str, password: &str) -> Self {
        let mut client = Self::connect(broker);
        assert!(matches!(client.method(), Method::ConnectionStart { .. }));
        let capabilities =
            Table::from_iter(["connection.blocked", "authentication_failure_close"].map(|name| (name, true.into())));
        let properties = &table([("capabilities", Value::Table(capabilities))]);
        let response = &table([("LOGIN", user.into()), ("PASSWORD", password.into())]);
        Method::ConnectionStartOk { properties, mechanism: b"AMQPLAIN", response, locale: b"" }.put(&mut client.out, 0);
        client
    }

    /// Has asked for a virtual host.
    pub fn ask_for(mut self, vhost: &str) -> Self {
        assert!(matches!(self.method(), Method::ConnectionTune { .. }));
        Method::ConnectionTuneOk { channel_max: 0, frame_max: FRAME_MAX as u32, heartbeat: 0 }.put(&mut self.out, 0);
        Method::ConnectionOpen { vhost: vhost.as_bytes() }.put(&mut self.out, 0);
        self
    }

    pub fn open(broker: &Broker) -> Self {
        Self::open_as(broker, "guest", "guest")
    }

    pub fn open_as(broker: &Broker, user: &str, password: &str) -> Self {
        let mut client = Self::introduce(broker, user, password).ask_for("/");
        assert_eq!(client.method(), Method::ConnectionOpenOk);
        assert_eq!(client.call(Method::ChannelOpen), Method::ChannelOpenOk);
        client
    }

    /// In confirm mode, having declared a queue and put these in it.
    pub fn with_queue(broker: &Broker, queue: &str, arguments: &[u8], bodies: &[&str]) -> Self {
        let mut client = Self::open(broker);
        assert!(matches!(client.call(declare(queue, false, arguments)), Method::QueueDeclareOk { .. }));
        assert_eq!(client.call(Method::ConfirmSelect { no_wait: false }), Method::ConfirmSelectOk);
        bodies.iter().for_each(|body| client.publish(queue, body.as_bytes()));
        assert!(!client.confirms(bodies.len()).contains(&false));
        client
    }

    pub fn send(&mut self, method: Method<'_>) {
        method.put(&mut self.out, 1);
    }

    pub fn flush(&mut self) {
        self.socket.write_all(&self.out.split()).unwrap();
    }

    pub fn call(&mut self, method: Method<'_>) -> Method<'_> {
        self.send(method);
        self.method()
    }

    pub fn publish(&mut self, queue: &str, body: &[u8]) {
        self.send(publish_to(queue));
        put_content(&mut self.out, 1, PERSISTENT, body, FRAME_MAX);
    }

    pub fn ack(&mut self, delivery_tag: u64, multiple: bool) {
        self.send(Method::BasicAck { delivery_tag, multiple });
    }

    fn frame(&mut self, kind: Kind) -> &[u8] {
        self.flush();
        loop {
            if let Some(frame) = Frame::parse(&self.input, FRAME_MAX).unwrap() {
                assert!(frame.kind == kind && frame.size() <= FRAME_MAX, "{frame:?}");
                self.payload = frame.payload.into();
                self.input.advance(frame.size());
                return &self.payload;
            }
            let mut bytes = [0; 16 << 10];
            let count = self.socket.read(&mut bytes).unwrap();
            assert!(count > 0, "the broker hung up");
            self.input.extend_from_slice(&bytes[..count]);
        }
    }

    pub fn method(&mut self) -> Method<'_> {
        Method::decode(self.frame(Kind::Method)).unwrap()
    }

    pub fn body(&mut self) -> Vec<u8> {
        let (size, mut body) = (Header::decode(self.frame(Kind::Header)).unwrap().body_size, Vec::new());
        while (body.len() as u64) < size {
            body.extend(self.frame(Kind::Body));
        }
        body
    }

    /// The delivery that comes next, unless that is `basic.get-empty`.
    pub fn delivery(&mut self) -> Option<Delivery> {
        match self.method() {
            Method::BasicDeliver { delivery_tag: tag, redelivered, .. }
            | Method::BasicGetOk { delivery_tag: tag, redelivered, .. } => {
                Some(Delivery { tag, redelivered, body: self.body() })
            }
            Method::BasicGetEmpty => None,
            other => panic!("{other:?}"),
        }
    }

    pub fn get(&mut self, queue: &str) -> Option<Delivery> {
        self.send(Method::BasicGet { queue: queue.as_bytes(), no_ack: false });
        self.delivery()
    }

    /// Gets all that is ready. A redelivered body ends in an asterisk.
    pub fn drain(&mut self, queue: &str) -> Vec<String> {
        let text = |it: Delivery| String::from_utf8(it.body).unwrap() + if it.redelivered { "*" } else { "" };
        std::iter::from_fn(|| self.get(queue)).map(text).collect()
    }

    /// Whether each of the channel's first publishes was taken.
    pub fn confirms(&mut self, count: usize) -> Vec<bool> {
        let mut outcomes = Vec::new();
        while outcomes.len() < count {
            let (tag, multiple, is_taken) = match self.method() {
                Method::BasicAck { delivery_tag, multiple } => (delivery_tag as usize, multiple, true),
                Method::BasicNack { delivery_tag, multiple, .. } => (delivery_tag as usize, multiple, false),
                other => panic!("{other:?}"),
            };
            assert!(tag > outcomes.len() && (multiple || tag == outcomes.len() + 1), "{tag} is out of turn");
            outcomes.resize(tag, is_taken);
        }
        outcomes
    }

    /// The code with which the broker next closes the channel or the connection.
    pub fn close_code(&mut self) -> u16 {
        match self.method() {
            Method::ChannelClose { code, .. } | Method::ConnectionClose { code, .. } => code,
            other => panic!("{other:?}"),
        }
    }

    pub fn close(mut self) {
        Method::ConnectionClose { code: 200, text: b"", class: 0, method: 0 }.put(&mut self.out, 0);
        assert_eq!(self.method(), Method::ConnectionCloseOk);
    }
}
