//! Proves who a client is, for every listener. What it may then do is the engine's [`Caller`] to say.
//!
//! A name that no user has is treated as a wrong password is: the same work, the same messages and the same refusal.

mod pass;
pub mod scram;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use millrun_engine::Engine;
use millrun_engine::access::{Caller, Password, User, Verifier};
use millrun_engine::catalog::{USERS_MAX, Users};
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;
use uuid::Uuid;

pub(crate) use pass::{Pass, Revocation};

use self::scram::Hash;

/// From connecting, or from the end of the TLS handshake, to having logged in.
pub(crate) const TIME_MAX: Duration = Duration::from_secs(10);
/// The largest frame from a client that has not yet logged in.
pub(crate) const FRAME_BYTES_MAX: usize = 8192;
const PASSWORD_BYTES_MAX: usize = 1024;

#[derive(Debug, thiserror::Error)]
#[error("a password has 1 to {PASSWORD_BYTES_MAX} bytes, and no control characters")]
pub struct UnfitPassword;

/// What is kept in place of a new password. Slow on purpose.
pub fn hash_password(password: &str) -> Result<Box<Password>, UnfitPassword> {
    if !(1..=PASSWORD_BYTES_MAX).contains(&password.len()) || password.contains(char::is_control) {
        return Err(UnfitPassword);
    }
    let [sha256, sha512] =
        [Hash::Sha256, Hash::Sha512].map(|hash| hash.verifier_for(password.as_bytes(), scram::ITERATIONS));
    Ok(Box::new(Password { sha256, sha512 }))
}

/// The name and password of a SASL PLAIN message. None also if it asks to act as somebody else.
pub(crate) fn parse_plain(message: &[u8]) -> Option<(&[u8], &[u8])> {
    let mut fields = message.splitn(3, |&byte| byte == 0);
    let (acts_as, name, password) = (fields.next()?, fields.next()?, fields.next()?);
    (acts_as.is_empty() || acts_as == name).then_some((name, password))
}

/// The user of that name and its verifier, or else a verifier that no password fits and that is the same each time.
pub(crate) fn look_up(users: &Users, name: &[u8], hash: Hash) -> (Option<Arc<User>>, Verifier) {
    let secret = users.secret.unwrap_or_default();
    let salt = hash.sign(secret.as_bytes(), name)[..scram::SALT_BYTES].into();
    let stored_key = hash.sign(secret.as_bytes(), Uuid::new_v4().as_bytes());
    let decoy = Verifier { salt, iterations: scram::ITERATIONS, server_key: stored_key.clone(), stored_key };
    let user = str::from_utf8(name).ok().and_then(|name| users.get(name));
    (user.cloned(), user.map_or(decoy, |user| hash.verifier_in(&user.password).clone()))
}

/// Checks passwords that come in the clear.
pub(crate) struct Logins {
    /// However many clients guess, hashing takes this many threads, none of them a shard's.
    hashing: Arc<Semaphore>,
    /// For each user, a quick digest of the password that was last found right, so that it is hashed only once.
    proven: Mutex<HashMap<Arc<str>, Vec<u8>>>,
    /// The digests' key. It is never stored.
    key: Uuid,
}

impl Logins {
    pub fn new(engine: &Engine) -> Self {
        let hashing = Arc::new(Semaphore::new(engine.shards().div_ceil(4)));
        Self { hashing, proven: Mutex::default(), key: Uuid::new_v4() }
    }

    fn proven(&self) -> MutexGuard<'_, HashMap<Arc<str>, Vec<u8>>> {
        self.proven.lock().expect("a panic stops the process")
    }

    pub async fn check(&self, engine: &Engine, name: &[u8], password: &[u8]) -> Option<Caller> {
        let users = engine.catalog().users.clone();
        if users.is_empty() {
            return (name == b"guest" && password == b"guest").then_some(Caller::Anyone);
        } else if password.len() > PASSWORD_BYTES_MAX || password.contains(&0) {
            return None;
        }
        let (user, verifier) = look_up(&users, name, Hash::Sha256);
        // With the verifier in it, a digest is of no use once the password has been changed.
        let digest = Hash::Sha256.sign(self.key.as_bytes(), &[&verifier.stored_key, password].concat());
        let is_proven = || {
            let proven = self.proven();
            user.as_ref().and_then(|user| proven.get(&user.name)).is_some_and(|known| known.ct_eq(&digest).into())
        };
        if !is_proven() {
            let turn = self.hashing.clone().acquire_owned().await.ok()?;
            // Of many clients that connect together as one user, only the first has to hash.
            if !is_proven() {
                let password = password.to_vec();
                let job = tokio::task::spawn_blocking(move || (Hash::Sha256.verifies(&verifier, &password), turn));
                let (is_right, _turn) = job.await.ok()?;
                self.remember(&users, user.as_ref().filter(|_| is_right)?, digest);
            }
        }
        // The user may have changed during the wait.
        engine.catalog().users.renew(&Caller::User(user?))
    }

    fn remember(&self, users: &Users, user: &User, digest: Vec<u8>) {
        let mut proven = self.proven();
        if proven.len() >= 2 * USERS_MAX {
            proven.retain(|name, _| users.get(name).is_some());
        }
        proven.insert(user.name.clone(), digest);
    }

    /// As [`hash_password`], taking turns with the logins.
    pub async fn hash(&self, password: String) -> Result<Box<Password>, UnfitPassword> {
        let turn = self.hashing.clone().acquire_owned().await;
        tokio::task::spawn_blocking(move || (hash_password(&password), turn).0).await.unwrap_or(Err(UnfitPassword))
    }
}
