//! Takes a connection's frames in order. Publishes and acknowledgements are gathered without a pause; any other
//! method runs alone, once they have gone to the engine.

use bytes::Bytes;
use millrun_engine::queue::Verdict;
use millrun_engine::routing::Vhost;

use super::channel::Channel;
use super::codec::{Frame, Kind, Method};
use super::connection::Connection;
use super::fault::{CHANNEL_ERROR, End, Fault, NOT_ALLOWED, NOT_IMPLEMENTED, Outcome, UNEXPECTED_FRAME};
use super::handshake::out_of_turn;
use super::pressure::{Admission, Shortage};
use super::publish::{Address, PUBLISH};

/// Why no more frames are being taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The next has not all come.
    Starved,
    /// To let what has gathered go out.
    Paused,
    Blocked(Shortage),
}

enum Step<'a> {
    /// This many bytes were dealt with.
    Took(usize),
    Stop(Stop),
    /// A method that is not gathered.
    Call(Method<'a>),
}

/// What stays the same for all the frames of a read.
pub struct Read<'a> {
    pub buffer: &'a Bytes,
    pub vhost: &'a Vhost,
    admission: Admission,
}

impl Connection {
    pub async fn take_frames(&mut self) -> Result<Stop, End> {
        let (buffer, catalog) = (self.link.input.clone(), self.session.engine().catalog());
        let vhost = self.session.vhost(&catalog)?;
        self.session.open_exchange.clear();
        self.session.open_queue.clear();
        let admission = self.session.pressure.admit(&self.session.broker.engine, self.session.pipeline.is_idle());
        let (read, mut rest) = (Read { buffer: &buffer, vhost, admission }, &buffer[..]);
        let (number, last) = loop {
            let Some(frame) = Frame::parse(rest, self.session.out.frame_max)? else {
                break (0, Ok(Step::Stop(Stop::Starved)));
            };
            match self.step(&read, frame, &rest[frame.size()..]) {
                Ok(Step::Took(count)) => rest = &rest[count..],
                stop @ Ok(Step::Stop(_)) => break (frame.channel, stop),
                last => {
                    rest = &rest[frame.size()..];
                    break (frame.channel, last);
                }
            }
        };
        self.link.consume(buffer.len() - rest.len());
        self.session.pressure.account();
        let outcome = match last {
            Ok(Step::Stop(stop)) => return Ok(stop),
            Ok(Step::Took(_)) => Ok(()),
            Ok(Step::Call(method)) if number == 0 => return self.call_connection(method),
            Ok(Step::Call(method)) => self.call(number, method).await.map_err(|fault| fault.caused_by(method.id())),
            Err(fault) => Err(fault),
        };
        if let Err(fault) = outcome {
            self.fail_channel(number, fault).await?;
        }
        Ok(if self.link.input.is_empty() { Stop::Starved } else { Stop::Paused })
    }

    /// `after` is the input that follows the frame.
    #[inline]
    fn step<'a>(&mut self, read: &Read<'_>, frame: Frame<'a>, after: &[u8]) -> Outcome<Step<'a>> {
        let (session, took) = (&mut self.session, Step::Took(frame.size()));
        let Some(channel) = self.channels.get_mut(&frame.channel) else {
            return match frame.kind {
                Kind::Method if session.has_gathered() => Ok(Step::Stop(Stop::Paused)),
                Kind::Method => Ok(Step::Call(Method::decode(frame.payload)?)),
                Kind::Heartbeat if frame.channel == 0 => Ok(took),
                Kind::Header | Kind::Body if self.closing.contains(&frame.channel) => Ok(took),
                _ => Err(unexpected(frame)),
            };
        };
        match (frame.kind, read.admission.body) {
            (Kind::Method, _) if channel.partial.is_none() => {}
            (Kind::Heartbeat, _) => return Err(unexpected(frame)),
            (Kind::Body, Some(shortage)) => return Ok(Step::Stop(Stop::Blocked(shortage))),
            _ => return channel.take_content(session, read, frame).map(|()| took).map_err(|it| it.caused_by(PUBLISH)),
        }
        let method = Method::decode(frame.payload)?;
        let refusal = |requeue| if requeue { Verdict::Requeue } else { Verdict::Reject };
        let (tag, multiple, verdict) = match method {
            Method::BasicPublish { exchange, routing_key, mandatory, immediate } => {
                if let Some(shortage) = read.admission.publish(&session.pressure) {
                    return Ok(Step::Stop(Stop::Blocked(shortage)));
                }
                if session.settlements.moves_messages {
                    return Ok(Step::Stop(Stop::Paused));
                }
                let count = match immediate {
                    true => NOT_IMPLEMENTED.refuse("immediate=true"),
                    false => channel.begin_publish(session, read, Address { exchange, routing_key, mandatory }, after),
                };
                return count.map(|count| Step::Took(frame.size() + count)).map_err(|fault| fault.caused_by(PUBLISH));
            }
            Method::BasicAck { delivery_tag, multiple } => (delivery_tag, multiple, Verdict::Ack),
            Method::BasicNack { delivery_tag, multiple, requeue } => (delivery_tag, multiple, refusal(requeue)),
            Method::BasicReject { delivery_tag, requeue } => (delivery_tag, false, refusal(requeue)),
            _ if session.has_gathered() => return Ok(Step::Stop(Stop::Paused)),
            _ => return Ok(Step::Call(method)),
        };
        channel.acknowledge(session, tag, multiple, verdict).map_err(|fault| fault.caused_by(method.id()))?;
        Ok(took)
    }

    fn call_connection(&mut self, method: Method<'_>) -> Result<Stop, End> {
        match method {
            // A client may tell of its own blocking. The broker already sends no faster than it reads.
            Method::ConnectionBlocked { .. } | Method::ConnectionUnblocked => Ok(Stop::Paused),
            // It renews a token that would expire. A password does not, so as in RabbitMQ there is nothing to do.
            Method::ConnectionUpdateSecret { .. } => {
                self.session.out.method(0, Method::ConnectionUpdateSecretOk);
                Ok(Stop::Paused)
            }
            _ => Err(out_of_turn(method)),
        }
    }

    async fn call(&mut self, number: u16, method: Method<'_>) -> Outcome {
        let is_closing = self.closing.contains(&number);
        match (method, self.channels.get_mut(&number)) {
            // If both sides close at once, the client's close-ok may come after the channel is forgotten.
            (Method::ChannelCloseOk, None) => drop(self.closing.remove(&number)),
            (Method::ChannelClose { .. }, channel) if channel.is_some() || is_closing => {
                self.release_channel(number).await;
                self.closing.remove(&number);
                self.session.out.method(number, Method::ChannelCloseOk);
            }
            _ if is_closing => {}
            (Method::ChannelOpen, None) => self.open_channel(number)?,
            (Method::ChannelOpen, Some(_)) => return CHANNEL_ERROR.refuse("second 'channel.open' seen"),
            (_, None) => return CHANNEL_ERROR.refuse("expected 'channel.open'"),
            (Method::BasicCancel { consumer_tag, no_wait }, Some(_)) => {
                self.cancel(number, consumer_tag, no_wait).await
            }
            (_, Some(channel)) => channel.call(&mut self.session, method).await?,
        }
        Ok(())
    }

    fn open_channel(&mut self, number: u16) -> Outcome {
        let (open, limit) = (self.channels.len() + self.closing.len(), self.session.terms.channel_max);
        if open >= limit.into() {
            let reason = format!("number of channels opened ({open}) has reached the negotiated channel_max ({limit})");
            return NOT_ALLOWED.refuse(reason);
        }
        self.channels.insert(number, Channel::new(number));
        self.session.out.method(number, Method::ChannelOpenOk);
        Ok(())
    }
}

fn unexpected(Frame { kind, channel, .. }: Frame<'_>) -> Fault {
    UNEXPECTED_FRAME.fault(format_args!("type {} on channel {channel}", kind as u8))
}
