//! Where `millrun user` finds the users: in a running broker, or in a data directory that no broker has open.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, anyhow};
use millrun_engine::access::{Grant, Role};
use millrun_engine::catalog::{UserChange, UserError};
use millrun_engine::directory::Directory;
use millrun_engine::{Engine, Error, Settings};
use millrun_server::login::hash_password;
use millrun_server::report::User;
use serde_json::json;
use ureq::http::Method;

use crate::failure::{Failure, Result};
use crate::online::server::{Server, quote};

pub enum Change {
    Add { role: Option<Role>, password: String },
    Edit { role: Option<Role>, password: Option<String> },
    Grant(Vec<Grant>),
    Revoke(Vec<Grant>),
    Delete,
}

pub enum Store<'a> {
    Online(&'a Server),
    Offline(Engine),
}

impl Store<'_> {
    pub async fn open(path: &Path, may_create: bool) -> Result<Self> {
        if !may_create && !Directory::new(path).manifest().try_exists().unwrap_or(true) {
            return Err(anyhow!("{}: is not a Millrun data directory", path.display()).into());
        }
        let owner = path.metadata().map(|found| found.uid());
        if let Some(owner) = owner.ok().filter(|&owner| owner != rustix::process::geteuid().as_raw()) {
            let advice = format!("Run this as its owner: sudo -u '#{owner}' millrun user ...");
            return Err(anyhow!("{}: the broker could not read files made by you. {advice}", path.display()).into());
        }
        // The broker's own settings are not known here, so nothing may expire by the defaults.
        let mut settings = Settings { is_passive: true, ..Settings::new(path) };
        settings.cores.truncate(1);
        let engine = Engine::start(settings).await.map_err(|error| match error {
            Error::Locked { pid, .. } => {
                anyhow!("{}: in use by process {pid}. Leave out --data-dir to ask that broker.", path.display())
            }
            other => other.into(),
        })?;
        crate::host::keep_private(path);
        Ok(Self::Offline(engine))
    }

    pub async fn close(self) -> Result<()> {
        let Self::Offline(engine) = self else { return Ok(()) };
        Ok(engine.stop().await.context("could not close the data directory")?)
    }

    pub fn list(&self) -> Result<Vec<User>> {
        match self {
            Self::Online(server) => server.get("/api/users"),
            Self::Offline(engine) => Ok(engine.catalog().users.iter().map(|user| User::from(&**user)).collect()),
        }
    }

    pub fn find(&self, name: &str) -> Result<User> {
        let unknown = || anyhow::Error::new(UserError::Unknown(name.escape_debug().to_string())).into();
        self.list()?.into_iter().find(|user| user.name == name).ok_or_else(unknown)
    }

    /// The user as it is afterwards.
    pub async fn change(&self, name: &str, change: Change) -> Result<Option<User>> {
        match self {
            Self::Online(server) => {
                let (method, action, body) = match change {
                    Change::Add { role, password } => (Method::POST, "", json!({ "role": role, "password": password })),
                    Change::Edit { role, password } => {
                        (Method::PATCH, "", json!({ "role": role, "password": password }))
                    }
                    Change::Grant(grants) => (Method::POST, "/grant", json!(grants)),
                    Change::Revoke(grants) => (Method::POST, "/revoke", json!(grants)),
                    Change::Delete => (Method::DELETE, "", json!({})),
                };
                server.send(method, &format!("/api/users/{}{action}", quote(name)), body)
            }
            Self::Offline(engine) => {
                let hash = |password: String| hash_password(&password).map_err(|unfit| Failure::Failed(unfit.into()));
                let change = match change {
                    Change::Add { role, password } => UserChange::Add { role, password: hash(password)? },
                    Change::Edit { role, password } => {
                        UserChange::Edit { role, password: password.map(hash).transpose()? }
                    }
                    Change::Grant(grants) => UserChange::Grant(grants),
                    Change::Revoke(grants) => UserChange::Revoke(grants),
                    // A broker that needs users will refuse to start without them.
                    Change::Delete => UserChange::Delete { keep_one: false },
                };
                let outcome = engine.change_user(name.into(), change).await.context("could not store the change")?;
                outcome.map_err(|refusal| anyhow!(crate::table::escape(refusal.to_string().as_bytes())))?;
                Ok(self.find(name).ok())
            }
        }
    }
}
