//! Logins and permissions, on every listener.

mod amqp;
mod http;
mod kafka;
mod logins;

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};
use millrun_engine::access::{Grant, Kind, Password, Rights, Role};
use millrun_engine::catalog::{UserChange, UserError};
use millrun_server::login::hash_password;
use millrun_server::login::scram::Hash;

use crate::harness::{Broker, Client};

const PASSWORD: &str = "correct hörse, =battery";
const ADMIN: &str = "root";
const ALL: Rights = Rights { read: true, write: true, configure: true };

static HASHED: LazyLock<Box<Password>> = LazyLock::new(|| hash_password(PASSWORD).unwrap());

/// Such as `read topic:orders`. To `see` takes any right, so that gives the least telling one.
fn grant(text: &str) -> Grant {
    let (right, target) = text.split_once(' ').unwrap();
    let (kind, pattern) = target.split_once(':').unwrap();
    let [read, write, configure] = ["read", "write", "configure"].map(|name| right == name || right == "all");
    let rights = Rights { read, write: write || right == "see", configure };
    Grant {
        kind: Kind::ALL.into_iter().find(|it| it.name() == kind).unwrap(),
        vhost: "/".into(),
        pattern: pattern.into(),
        rights,
    }
}

impl Broker {
    fn with_admin() -> Self {
        let broker = Self::start();
        broker.change_user(ADMIN, UserChange::Add { role: None, password: HASHED.clone() }).unwrap();
        broker
    }

    fn change_user(&self, name: &str, change: UserChange) -> Result<(), UserError> {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(self.engine.change_user(name.into(), change)).unwrap()
    }

    fn add_user(&self, role: Role, grants: Vec<Grant>) -> String {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("user-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        // There are hundreds of these, and a debug build hashes slowly.
        let [sha256, sha512] = [Hash::Sha256, Hash::Sha512].map(|hash| hash.verifier_for(PASSWORD.as_bytes(), 1));
        self.change_user(&name, UserChange::Add { role: Some(role), password: Box::new(Password { sha256, sha512 }) })
            .unwrap();
        self.change_user(&name, UserChange::Grant(grants)).unwrap();
        name
    }

    fn user(&self, grants: &[&str]) -> String {
        self.add_user(Role::Client, grants.iter().map(|text| grant(text)).collect())
    }

    /// For each need, a user who lacks it and has all that might be mistaken for it. Last, one who has only the needs.
    fn users_around(&self, needs: &[&str]) -> Vec<(String, Option<Kind>)> {
        let lacking = |need: &&str| {
            let missing = grant(need);
            let others = needs.iter().map(|other| grant(other)).filter(|other| !other.has_same_target(&missing));
            let alike = Kind::ALL.map(|kind| Grant { kind, rights: ALL, ..missing.clone() });
            let alike = alike.map(|it| {
                if it.kind == missing.kind { Grant { pattern: format!("{}x", it.pattern), ..it } } else { it }
            });
            let rest =
                (!need.starts_with("see")).then(|| Grant { rights: ALL.without(missing.rights), ..missing.clone() });
            (self.add_user(Role::Client, others.chain(alike).chain(rest).collect()), Some(missing.kind))
        };
        needs.iter().map(lacking).chain([(self.user(needs), None)]).collect()
    }

    fn client_as(&self, user: &str) -> Client {
        let mut client = self.client();
        assert_eq!(client.log_in(&format!("\0{user}\0{PASSWORD}")), 0);
        client
    }
}

impl Client {
    fn choose(&mut self, version: i16, mechanism: &'static str) -> i16 {
        self.call(version, &SaslHandshakeRequest::default().with_mechanism(mechanism.into())).error_code
    }

    /// The error code and the broker's token.
    fn authenticate(&mut self, token: &str) -> (i16, String) {
        let answer = self.call(2, &SaslAuthenticateRequest::default().with_auth_bytes(token.to_owned().into()));
        (answer.error_code, String::from_utf8(answer.auth_bytes.into()).unwrap())
    }

    fn log_in(&mut self, plain: &str) -> i16 {
        assert_eq!(self.choose(1, "PLAIN"), 0);
        self.authenticate(plain).0
    }
}
