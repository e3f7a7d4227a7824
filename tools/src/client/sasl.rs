//! Logs a Kafka connection in. A process is one client, so it says once how all its connections are secured.

use std::sync::OnceLock;

use bytes::Bytes;
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};
use millrun_server::login::scram::{Client, Hash};

use super::{Connection, Error, Login, Result, Trust, accepted};

static SECURITY: OnceLock<Security> = OnceLock::new();

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
pub enum Mechanism {
    Plain,
    #[default]
    #[value(name = "scram-sha-256")]
    ScramSha256,
    #[value(name = "scram-sha-512")]
    ScramSha512,
}

#[derive(Default)]
pub struct Security {
    pub trust: Option<Trust>,
    pub login: Option<Login>,
    pub mechanism: Mechanism,
}

impl Security {
    /// For every Kafka connection from now on. Only the first call counts.
    pub fn install(self) {
        SECURITY.get_or_init(|| self);
    }

    pub(super) fn installed() -> Option<&'static Self> {
        SECURITY.get()
    }
}

impl Connection {
    pub async fn log_in(&mut self, mechanism: Mechanism, Login { user, password }: &Login) -> Result<()> {
        let hash = match mechanism {
            Mechanism::Plain => None,
            Mechanism::ScramSha256 => Some(Hash::Sha256),
            Mechanism::ScramSha512 => Some(Hash::Sha512),
        };
        let handshake = SaslHandshakeRequest::default().with_mechanism(hash.map_or("PLAIN", Hash::mechanism).into());
        accepted("take a login of this kind", self.call(&handshake).await?.error_code, None)?;
        let Some(hash) = hash else { return self.exchange(format!("\0{user}\0{password}")).await.map(drop) };

        let client = Client::new(hash, user);
        let challenge = self.exchange(client.hello()).await?;
        let answer = client.answer(&challenge, password.as_bytes());
        let (answer, expected) = answer.ok_or_else(|| Error::protocol("its SCRAM challenge is unfit"))?;
        let is_genuine = self.exchange(answer).await? == expected;
        if is_genuine { Ok(()) } else { Err(Error::protocol("it could not prove that it knows the password")) }
    }

    async fn exchange(&mut self, token: String) -> Result<Bytes> {
        let answer = self.call(&SaslAuthenticateRequest::default().with_auth_bytes(token.into())).await?;
        accepted("log this user in", answer.error_code, answer.error_message.as_deref())?;
        Ok(answer.auth_bytes)
    }
}
