//! A connection's start when there are users. It may ask for versions and log in, and any other request ends it.

use bytes::{Buf, BufMut, Bytes};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ApiKey, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use kafka_protocol::protocol::{Encodable, StrBytes};
use millrun_engine::access::Caller;

use super::connection::{put_reply, take_header};
use super::{Closed, api};
use crate::Broker;
use crate::census::Seat;
use crate::login::scram::{Hash, Hello};
use crate::login::{self, FRAME_BYTES_MAX};
use crate::net::{Outgoing, Receiver, Writer};

/// `None` is PLAIN.
const MECHANISMS: [Option<Hash>; 3] = [None, Some(Hash::Sha256), Some(Hash::Sha512)];
const REFUSAL: &str = "Authentication failed: Invalid username or password";

fn name_of(mechanism: Option<Hash>) -> StrBytes {
    mechanism.map_or("PLAIN", Hash::mechanism).into()
}

#[derive(Clone, Copy)]
struct Asked {
    key: ApiKey,
    version: i16,
    correlation: i32,
}

struct Dialogue<'a, 'socket> {
    incoming: &'a mut Receiver<'socket>,
    outgoing: &'a Writer<'socket>,
    seat: &'a Seat,
    /// What is to be answered next. After version 0 of the handshake, tokens come bare and there is no such request.
    asked: Option<Asked>,
}

pub(super) async fn log_in<'socket>(
    broker: &Broker,
    incoming: &mut Receiver<'socket>,
    outgoing: &Writer<'socket>,
    seat: &Seat,
) -> Result<Caller, Closed> {
    let mut dialogue = Dialogue { incoming, outgoing, seat, asked: None };
    let mechanism = dialogue.agree().await?;
    let first = dialogue.token().await?;
    let proven = match (mechanism, login::parse_plain(&first)) {
        (Some(hash), _) => dialogue.scram(broker, hash, &first).await?,
        (None, Some((name, password))) => {
            broker.logins.check(&broker.engine, name, password).await.zip(Some("".into()))
        }
        (None, None) => None,
    };
    if let Some((caller, last)) = proven {
        seat.connection.user.set(caller.name());
        return dialogue.send_token(last).await.map(|()| caller);
    }
    let refusal = SaslAuthenticateResponse::default().with_error_code(ResponseError::SaslAuthenticationFailed.code());
    dialogue.reply(&refusal.with_error_message(Some(REFUSAL.into()))).await?;
    Err(Closed::Login("the login was refused"))
}

impl Dialogue<'_, '_> {
    /// Up to and with the handshake.
    async fn agree(&mut self) -> Result<Option<Hash>, Closed> {
        let (version, mut body) = self.request(ApiKey::SaslHandshake).await?;
        let request: SaslHandshakeRequest = api::decode(&mut body, version)?;
        let chosen = MECHANISMS.into_iter().find(|&mechanism| name_of(mechanism) == request.mechanism);
        let code = if chosen.is_some() { 0 } else { ResponseError::UnsupportedSaslMechanism.code() };
        self.reply(
            &SaslHandshakeResponse::default().with_error_code(code).with_mechanisms(MECHANISMS.map(name_of).into()),
        )
        .await?;
        self.asked.take_if(|_| version == 0);
        chosen.ok_or(Closed::Login("the client's SASL mechanism is not PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512"))
    }

    /// The caller and the server's last message, if the client proves itself.
    async fn scram(&mut self, broker: &Broker, hash: Hash, first: &[u8]) -> Result<Option<(Caller, String)>, Closed> {
        let Some(hello) = Hello::parse(first) else { return Ok(None) };
        let (user, verifier) = login::look_up(&broker.engine.catalog().users, hello.name.as_bytes(), hash);
        let challenge = hello.challenge(hash, verifier);
        self.send_token(challenge.message.clone()).await?;
        Ok(user.map(Caller::User).zip(challenge.judge(&self.token().await?)))
    }

    async fn frame(&mut self) -> Result<Bytes, Closed> {
        let size = self.incoming.peek(4).await?.get_u32() as usize;
        if size > FRAME_BYTES_MAX {
            return Err(Closed::Login("a frame is too large for a client that has not logged in; does it use TLS?"));
        }
        Ok(self.incoming.take(4 + size).await?)
    }

    /// The version and body of the next request that is not for versions, which must be of this kind.
    async fn request(&mut self, due: ApiKey) -> Result<(i16, Bytes), Closed> {
        loop {
            tokio::task::consume_budget().await;
            let frame = self.frame().await?;
            let mut head = frame.get(4..8).ok_or(Closed::Login("a request is shorter than a header"))?;
            let (key, version) = (head.get_i16(), head.get_i16());
            let api = api::find(key, version)?;
            let (correlation, rest) = take_header(frame, api, version)?;
            self.asked = Some(Asked { key: api.key, version, correlation });
            match (api.key, rest) {
                (_, None) => self.send(api::offer_older_version()?).await?,
                (ApiKey::ApiVersions, Some((_, mut body))) => {
                    self.reply(&api::versions(version, api::decode(&mut body, version)?, self.seat)).await?
                }
                (key, Some((_, body))) if key == due => return Ok((version, body)),
                _ => return Err(Closed::Login("the client has not logged in; give it SASL and a user")),
            }
        }
    }

    async fn token(&mut self) -> Result<Bytes, Closed> {
        if self.asked.is_none() {
            return Ok(self.frame().await?.slice(4..));
        }
        let (version, mut body) = self.request(ApiKey::SaslAuthenticate).await?;
        Ok(api::decode::<SaslAuthenticateRequest>(&mut body, version)?.auth_bytes)
    }

    async fn send_token(&mut self, token: String) -> Result<(), Closed> {
        if self.asked.is_some() {
            return self
                .reply(&SaslAuthenticateResponse::default().with_error_message(None).with_auth_bytes(token.into()))
                .await;
        }
        let mut out = Outgoing::default();
        out.tail.put_u32(token.len() as u32);
        out.tail.put_slice(token.as_bytes());
        Ok(out.send(self.outgoing).await?)
    }

    async fn reply(&mut self, response: &impl Encodable) -> Result<(), Closed> {
        let Some(Asked { version, .. }) = self.asked else { return Ok(()) };
        self.send(api::encode(response, version)?).await
    }

    async fn send(&mut self, body: Outgoing) -> Result<(), Closed> {
        let (mut out, Asked { key, version, correlation }) = (Outgoing::default(), self.asked.expect("a request came"));
        put_reply(&mut out, key, version, correlation, body)?;
        Ok(out.send(self.outgoing).await?)
    }
}

/// Once a connection is serving, it has logged in or has no need to.
pub(super) async fn late_handshake(_: &super::Call, _: SaslHandshakeRequest) -> SaslHandshakeResponse {
    SaslHandshakeResponse::default().with_error_code(ResponseError::IllegalSaslState.code())
}

pub(super) async fn late_authenticate(_: &super::Call, _: SaslAuthenticateRequest) -> SaslAuthenticateResponse {
    let refusal = SaslAuthenticateResponse::default().with_error_code(ResponseError::IllegalSaslState.code());
    refusal.with_error_message(Some("This connection has logged in already, or the broker has no users.".into()))
}
