//! `basic.publish`: puts a message together from its frames, checks it, and adds it to the read's publication.
//!
//! A message that lies whole in the read is not copied. Any other is, and its memory grows with what has really come.

use millrun_engine::access::Action;
use millrun_engine::message::{Message, Parts, Properties};
use millrun_engine::routing::Vhost;

use super::channel::Channel;
use super::codec::{Frame, Header, Kind, Method};
use super::fault::{ACCESS_REFUSED, FRAME_ERROR, Outcome, PRECONDITION_FAILED, UNEXPECTED_FRAME, lossy};
use super::frames::Read;
use super::link::Output;
use super::reply_to::{REPLY_TO, is_reply_address};
use super::session::Session;

pub const PUBLISH: (u16, u16) = (60, 40);

#[derive(Clone, Copy)]
pub struct Address<'a> {
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    pub mandatory: bool,
}

/// A message whose frames have not all come.
pub struct Partial {
    /// The exchange, routing key, properties and body, as far as they have come.
    pub bytes: Vec<u8>,
    key_start: usize,
    properties_start: usize,
    /// Where the body begins and will end, once the header has come.
    body: Option<(usize, usize)>,
    mandatory: bool,
}

impl Channel {
    /// Says how much of `after`, the input that follows the method, it has taken too.
    #[inline]
    pub fn begin_publish(&mut self, session: &mut Session, read: &Read, to: Address, after: &[u8]) -> Outcome<usize> {
        let Address { exchange, routing_key, mandatory } = to;
        if let Some((properties, body, size)) = self.whole_content(session, after) {
            let parts = Parts { exchange, routing_key, properties, body };
            self.publish(session, read.vhost, Message::within(read.buffer, parts), parts, mandatory)?;
            return Ok(size);
        }
        let bytes = [exchange, routing_key].concat();
        let (key_start, properties_start) = (exchange.len(), bytes.len());
        self.partial = Some(Partial { bytes, key_start, properties_start, body: None, mandatory });
        session.pressure.hold(properties_start).map(|()| 0)
    }

    /// The properties, the body and the size of their frames, if those come next and nothing is wrong with them.
    #[inline]
    fn whole_content<'a>(&self, session: &Session, input: &'a [u8]) -> Option<(&'a [u8], &'a [u8], usize)> {
        let next = |input, kind| {
            let frame = Frame::parse(input, session.out.frame_max).ok()??;
            (frame.kind == kind && frame.channel == self.number).then_some(frame)
        };
        let first = next(input, Kind::Header)?;
        let Header { body_size, properties } = Header::decode(first.payload)?;
        if body_size == 0 {
            return Some((properties, &[], first.size()));
        }
        let body = next(&input[first.size()..], Kind::Body)?;
        let is_whole = body.payload.len() as u64 == body_size;
        (is_whole && body.payload.len() <= session.broker.settings.message_bytes_max).then_some((
            properties,
            body.payload,
            first.size() + body.size(),
        ))
    }

    pub fn take_content(&mut self, session: &mut Session, read: &Read, frame: Frame<'_>) -> Outcome {
        let Some(partial) = &mut self.partial else {
            return UNEXPECTED_FRAME.refuse("expected method frame, got non method frame instead");
        };
        let (piece, (body_start, end)) = match (frame.kind, partial.body) {
            (Kind::Header, None) => {
                let Header { body_size, properties } = Header::decode(frame.payload)
                    .ok_or_else(|| FRAME_ERROR.fault("cannot decode the content header"))?;
                let limit = session.broker.settings.message_bytes_max;
                if body_size > limit as u64 {
                    let reason = format!("message size {body_size} is larger than configured max size {limit}");
                    return PRECONDITION_FAILED.refuse(reason);
                }
                let start = partial.bytes.len() + properties.len();
                (properties, *partial.body.insert((start, start + body_size as usize)))
            }
            (Kind::Body, Some(body)) => (frame.payload, body),
            (_, None) => {
                let reason = "expected content header for class 60, got non content header frame instead";
                return UNEXPECTED_FRAME.refuse(reason);
            }
            (_, Some(_)) => {
                return UNEXPECTED_FRAME.refuse("expected content body, got non content body frame instead");
            }
        };
        let (bytes, size) = (&mut partial.bytes, piece.len());
        if size > end - bytes.len() {
            return FRAME_ERROR.refuse("the body is longer than its content header says");
        }
        if size > bytes.capacity() - bytes.len() {
            bytes.reserve_exact((4 * (bytes.len() + size)).min(end) - bytes.len());
        }
        bytes.extend_from_slice(piece);
        session.pressure.hold(size)?;

        let Some(whole) = self.partial.take_if(|partial| partial.bytes.len() == end) else { return Ok(()) };
        session.pressure.release(end);
        let buffer = bytes::Bytes::from(whole.bytes);
        let parts = Parts {
            exchange: &buffer[..whole.key_start],
            routing_key: &buffer[whole.key_start..whole.properties_start],
            properties: &buffer[whole.properties_start..body_start],
            body: &buffer[body_start..],
        };
        self.publish(session, read.vhost, Message::within(&buffer, parts), parts, whole.mandatory)
    }

    /// `parts` are the message's, and outlive it.
    #[inline]
    fn publish(
        &mut self,
        session: &mut Session,
        vhost: &Vhost,
        mut message: Message,
        parts: Parts<'_>,
        mandatory: bool,
    ) -> Outcome {
        if !parts.exchange.is_empty() && parts.exchange != session.open_exchange {
            session.check_exchange(Action::Write, &lossy(parts.exchange))?;
            check_open(vhost, &lossy(parts.exchange))?;
            parts.exchange.clone_into(&mut session.open_exchange);
        }
        let mut properties = Properties::parse(parts.properties)?;
        properties.check()?;
        if parts.exchange.is_empty() {
            session.check_direct(vhost, parts.routing_key, &properties)?;
        }
        if let Some(claimed) = properties.user_id.filter(|&claimed| claimed != session.terms.user) {
            let (claimed, user) = (lossy(claimed), lossy(&session.terms.user));
            let reason = format!("user_id property set to '{claimed}' but authenticated user was '{user}'");
            return PRECONDITION_FAILED.refuse(reason);
        }
        if properties.reply_to == Some(REPLY_TO) {
            let missing = || PRECONDITION_FAILED.fault("fast reply consumer does not exist");
            properties.reply_to = Some(&self.reply_address.as_ref().ok_or_else(missing)?.name);
            let mut encoded = Vec::new();
            properties.encode(&mut encoded);
            message = Message::copy_of(Parts { properties: &encoded, ..parts });
        }

        let is_reply = parts.exchange.is_empty() && is_reply_address(parts.routing_key);
        if let Some(tx) = &mut self.tx {
            return tx.add(session, vhost, message.parts(), is_reply, mandatory);
        }
        let index = if is_reply {
            session.broker.requesters.send(&session.terms.vhost, &message);
            None
        } else {
            let (publication, returnable) = (&mut session.pipeline.publication, mandatory.then(|| message.clone()));
            let index = publication.len() as u32;
            if let (false, Some(message)) = (publication.add(vhost, message, &properties)?, returnable) {
                put_return(&mut session.out, self.number, &message);
            }
            Some(index)
        };
        if let Some(published) = &mut self.published {
            *published += 1;
            session.pipeline.owe_confirm(self.holder, *published, index);
        }
        Ok(())
    }
}

fn check_open(vhost: &Vhost, exchange: &str) -> Outcome {
    let Some(internal) = vhost.exchange(exchange).filter(|exchange| exchange.internal) else { return Ok(()) };
    ACCESS_REFUSED
        .refuse(format_args!("cannot publish to internal exchange '{exchange}' in vhost '{}'", internal.vhost))
}

pub fn put_return(out: &mut Output, channel: u16, message: &Message) {
    let Parts { exchange, routing_key, .. } = message.parts();
    out.method(channel, Method::BasicReturn { code: 312, text: b"NO_ROUTE", exchange, routing_key });
    out.content(channel, message);
}
