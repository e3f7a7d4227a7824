//! A user, without its password's verifiers.

use millrun_engine::access::{self, Grant, Role};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub role: Role,
    pub grants: Vec<Grant>,
}

impl From<&access::User> for User {
    fn from(user: &access::User) -> Self {
        Self { name: user.name.to_string(), role: user.role, grants: user.grants.clone() }
    }
}
