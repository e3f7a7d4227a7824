//! A user, and what is kept in place of a password.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Action, Grant};

/// In order of power.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Has only its grants.
    Client,
    /// Also sees every name and figure, but no message.
    Monitor,
    /// May do anything.
    Admin,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Client, Self::Monitor, Self::Admin];

    pub fn name(self) -> &'static str {
        match self {
            Self::Client => "client",
            Self::Monitor => "monitor",
            Self::Admin => "admin",
        }
    }
}

/// What SCRAM (RFC 5802) has a server keep. Neither the password nor a login follows from it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verifier {
    pub salt: Vec<u8>,
    pub iterations: u32,
    pub stored_key: Vec<u8>,
    pub server_key: Vec<u8>,
}

impl fmt::Debug for Verifier {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Verifier").finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Password {
    pub sha256: Verifier,
    pub sha512: Verifier,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub name: Arc<str>,
    pub role: Role,
    pub password: Password,
    pub grants: Vec<Grant>,
}

impl User {
    /// Whether a client that logged in as `earlier` can go on as this user: it has lost nothing.
    pub fn continues(&self, earlier: &Self) -> bool {
        let keeps = |old: &Grant, action| {
            let gives = |new: &Grant| new.rights.allow(action) && new.covers(old.kind, &old.vhost, &old.pattern);
            !old.rights.allow(action) || self.grants.iter().any(gives)
        };
        let keeps_all = |old| [Action::Read, Action::Write, Action::Configure].into_iter().all(|it| keeps(old, it));
        self.password == earlier.password
            && self.role >= earlier.role
            && (self.role == Role::Admin || earlier.grants.iter().all(keeps_all))
    }
}
