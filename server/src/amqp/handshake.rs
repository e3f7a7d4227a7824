//! From the protocol header to `connection.open-ok`: who the client is, and on what terms it speaks.

use std::sync::Arc;

use millrun_engine::access::{Action, Resource};
use millrun_engine::message::{EncodedTable, EncodedValue, Table, Value};

use super::codec::{Method, PROTOCOL_HEADER};
use super::fault::{ACCESS_REFUSED, CHANNEL_ERROR, COMMAND_INVALID, End, NOT_ALLOWED, Outcome, SYNTAX_ERROR, lossy};
use super::link::{Link, Output};
use crate::Broker;
use crate::census::Connection;
use crate::login::{Pass, Revocation, parse_plain};

/// Clients choose their behaviour from `product` and `version`, so those name the RabbitMQ that Millrun stands in for.
const RABBITMQ_VERSION: &str = "4.2.0";
const CAPABILITIES: [&str; 9] = [
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "consumer_priorities",
    "direct_reply_to",
    "exchange_exchange_bindings",
    "per_consumer_qos",
    "publisher_confirms",
];

const CHANNEL_MAX: u16 = 2047;
const HEARTBEAT_SECONDS: u16 = 60;
const FRAME_MAX: u32 = 128 << 10;
const FRAME_MIN: u32 = 4096;

pub struct Terms {
    pub user: Vec<u8>,
    pub vhost: Arc<str>,
    pub channel_max: u16,
    /// 0 is none.
    pub heartbeat_ms: i64,
    pub hears_of_cancels: bool,
    pub hears_of_blocking: bool,
}

/// Leaves `connection.open-ok` in `out`, and the agreed frame size.
pub async fn handshake(
    link: &mut Link,
    out: &mut Output,
    broker: &Broker,
    listed: &Connection,
) -> Result<(Terms, Pass, Revocation), End> {
    let engine = &broker.engine;
    while link.input.len() < PROTOCOL_HEADER.len() {
        link.read_more().await?;
    }
    // RabbitMQ also takes 0-9's header to mean 0-9-1.
    if !link.input.starts_with(PROTOCOL_HEADER) && !link.input.starts_with(b"AMQP\x01\x01\x00\x09") {
        out.bytes.tail.extend_from_slice(PROTOCOL_HEADER);
        link.write_all(out).await?;
        return Err(End::Dropped("the client does not speak AMQP 0-9-1"));
    }
    link.consume(PROTOCOL_HEADER.len());
    let (properties, mechanisms) = (&server_properties(engine.catalog().cluster).to_bytes(), b"PLAIN AMQPLAIN");
    out.method(0, Method::ConnectionStart { major: 0, minor: 9, properties, mechanisms, locales: b"en_US" });
    link.write_all(out).await?;

    let start = link.next_method(out.frame_max).await?;
    let start = Method::decode(&start)?;
    let Method::ConnectionStartOk { properties, mechanism, response, .. } = start else {
        return Err(out_of_turn(start));
    };
    let properties = EncodedTable::parse(properties)?;
    let capabilities = properties.get("capabilities").and_then(EncodedValue::as_table);
    let can = |name| capabilities.and_then(|table| table.get(name)).is_some_and(|flag| flag.content() == [1]);
    let (user, password) = credentials(mechanism, response)?;
    let caller = broker.logins.check(engine, user, password).await;
    let Some((pass, revocation)) = caller.and_then(|caller| Pass::issue(engine, &caller)) else {
        if !can("authentication_failure_close") {
            return Err(End::Dropped("the login was refused"));
        }
        let reason = format!("Login was refused using authentication mechanism {}.", lossy(mechanism));
        return Err(ACCESS_REFUSED.fault(reason).into());
    };
    out.method(
        0,
        Method::ConnectionTune { channel_max: CHANNEL_MAX, frame_max: FRAME_MAX, heartbeat: HEARTBEAT_SECONDS },
    );
    link.write_all(out).await?;

    let (channel_max, heartbeat) = match Method::decode(&link.next_method(out.frame_max).await?)? {
        Method::ConnectionTuneOk { channel_max, frame_max, heartbeat } => {
            out.frame_max = agree("frame_max", frame_max, FRAME_MIN, FRAME_MAX)? as usize;
            (agree("channel_max", channel_max.into(), 1, CHANNEL_MAX.into())? as u16, heartbeat)
        }
        other => return Err(out_of_turn(other)),
    };

    let open = link.next_method(out.frame_max).await?;
    let open = Method::decode(&open)?;
    let Method::ConnectionOpen { vhost } = open else { return Err(out_of_turn(open)) };
    let allowed = pass.caller().check(Action::Read, Resource::Vhost(&lossy(vhost)));
    allowed.map_err(|denied| NOT_ALLOWED.fault(denied).caused_by(open.id()))?;
    let known = str::from_utf8(vhost).ok().filter(|name| engine.catalog().topology.vhost(name).is_some());
    let unknown = || NOT_ALLOWED.fault(format_args!("vhost {} not found", lossy(vhost))).caused_by(open.id());
    let vhost: Arc<str> = known.ok_or_else(unknown)?.into();
    out.method(0, Method::ConnectionOpenOk);
    describe(listed, user, &vhost, properties);
    let terms = Terms {
        user: user.to_vec(),
        vhost,
        channel_max,
        heartbeat_ms: i64::from(heartbeat) * 1000,
        hears_of_cancels: can("consumer_cancel_notify"),
        hears_of_blocking: can("connection.blocked"),
    };
    Ok((terms, pass, revocation))
}

fn describe(listed: &Connection, user: &[u8], vhost: &str, properties: EncodedTable<'_>) {
    let text = |name| properties.get(name).and_then(EncodedValue::as_text).unwrap_or_default();
    listed.user.set(user);
    listed.vhost.set(vhost);
    listed.client.set(text("connection_name"));
    listed.software.set([text("product"), text("version")].join(&b' ').trim_ascii());
}

fn server_properties(cluster: uuid::Uuid) -> Table {
    let capabilities = CAPABILITIES.into_iter().map(|name| (name, Value::Bool(true))).collect();
    let version = env!("CARGO_PKG_VERSION");
    Table::from_iter([
        ("capabilities", Value::Table(capabilities)),
        ("cluster_name", Value::text(crate::kafka::encode_id(cluster))),
        ("information", Value::text(format!("Millrun {version}, compatible with RabbitMQ {RABBITMQ_VERSION}"))),
        ("millrun_version", version.into()),
        ("platform", "Millrun".into()),
        ("product", "RabbitMQ".into()),
        ("version", RABBITMQ_VERSION.into()),
    ])
}

/// A name and a password.
fn credentials<'a>(mechanism: &[u8], response: &'a [u8]) -> Outcome<(&'a [u8], &'a [u8])> {
    let credentials = match mechanism {
        b"PLAIN" => parse_plain(response),
        b"AMQPLAIN" => {
            let table = EncodedTable::parse(response)?;
            let text = |name| table.get(name)?.as_text();
            text("LOGIN").zip(text("PASSWORD"))
        }
        _ => return COMMAND_INVALID.refuse(format_args!("unknown authentication mechanism '{}'", lossy(mechanism))),
    };
    credentials.ok_or_else(|| SYNTAX_ERROR.fault("the response has no user and password"))
}

/// A client that asks for no limit gets the broker's.
fn agree(name: &str, asked: u32, least: u32, most: u32) -> Outcome<u32> {
    let fault = match asked {
        0 => return Ok(most),
        _ if asked < least => format!("lower than the minimum allowed value ({least})"),
        _ if asked > most => format!("higher than the maximum allowed value ({most})"),
        _ => return Ok(asked),
    };
    NOT_ALLOWED.refuse(format_args!("negotiated {name} = {asked} is {fault}"))
}

/// What a method on channel 0 leads to when it is not the one that is due.
pub fn out_of_turn(method: Method<'_>) -> End {
    match method {
        Method::ConnectionClose { .. } => End::Requested,
        _ => CHANNEL_ERROR.fault(format_args!("unexpected method {}", method.name())).caused_by(method.id()).into(),
    }
}
