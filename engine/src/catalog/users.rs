//! The users, and the changes that can be made to them. While there are any, one of them is an administrator.

use std::sync::Arc;

use uuid::Uuid;

use super::{Catalog, Record};
use crate::access::{Caller, Grant, Password, Rights, Role, User};
use crate::routing::{DEFAULT_VHOST, NAME_BYTES_MAX};

pub const USERS_MAX: usize = 10_000;
/// For each user.
const GRANTS_MAX: usize = 256;
const USER_NAME_BYTES_MAX: usize = 128;

#[derive(Clone, Debug, Default)]
pub struct Users {
    pub(super) by_name: imbl::OrdMap<Arc<str>, Arc<User>>,
    /// Random, and made with the first user. What a stranger is told of a name that no user has follows from it.
    pub secret: Option<Uuid>,
}

#[derive(Clone, Debug)]
pub enum UserChange {
    /// Without a role, the first user is an administrator and any other a client.
    Add {
        role: Option<Role>,
        password: Box<Password>,
    },
    Edit {
        role: Option<Role>,
        password: Option<Box<Password>>,
    },
    Grant(Vec<Grant>),
    Revoke(Vec<Grant>),
    /// With `keep_one`, the last user stays, since without users nobody has to log in.
    Delete {
        keep_one: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UserError {
    #[error(
        "a user's name has 1 to {USER_NAME_BYTES_MAX} ASCII letters, digits and `._@+-`, and starts with a letter or a digit"
    )]
    Name,
    #[error("there is already a user `{0}`")]
    Exists(String),
    #[error("there is no user `{0}`")]
    Unknown(String),
    #[error("the broker holds at most {USERS_MAX} users")]
    TooManyUsers,
    #[error("a user has at most {GRANTS_MAX} grants")]
    TooManyGrants,
    #[error("a grant needs a right, and a pattern and a virtual host of 1 to {NAME_BYTES_MAX} bytes each")]
    Grant,
    #[error("only queues and exchanges are in virtual hosts")]
    Vhost,
    #[error("the user has no such right on {kind}:{pattern}; a revocation names a pattern as it was granted")]
    NotGranted { kind: &'static str, pattern: String },
    #[error("that would leave users but no administrator")]
    NoAdmin,
    #[error("without its last user this broker would be open to anyone who can reach it beyond loopback")]
    Last,
}

impl Users {
    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<&Arc<User>> {
        self.by_name.get(name)
    }

    /// In order of name.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<User>> {
        self.by_name.values()
    }

    /// What a client that logged in earlier is now. None if it must log in again.
    pub fn renew(&self, earlier: &Caller) -> Option<Caller> {
        let Caller::User(earlier) = earlier else { return self.is_empty().then_some(Caller::Anyone) };
        let user = self.get(&earlier.name).filter(|user| Arc::ptr_eq(user, earlier) || user.continues(earlier))?;
        Some(Caller::User(user.clone()))
    }

    pub(super) fn snapshot(&self) -> impl Iterator<Item = Record> + '_ {
        self.secret.map(Record::UserSecret).into_iter().chain(self.iter().cloned().map(Record::User))
    }

    /// The user after a change, unless it is gone.
    fn changed(&self, name: &str, change: UserChange) -> Result<Option<User>, UserError> {
        let existing = || self.get(name).map(|user| User::clone(user)).ok_or_else(|| UserError::Unknown(name.into()));
        Ok(Some(match change {
            UserChange::Add { .. } if !is_name(name) => return Err(UserError::Name),
            UserChange::Add { .. } if self.get(name).is_some() => return Err(UserError::Exists(name.into())),
            UserChange::Add { .. } if self.by_name.len() >= USERS_MAX => return Err(UserError::TooManyUsers),
            UserChange::Add { role, password } => {
                let role = role.unwrap_or(if self.is_empty() { Role::Admin } else { Role::Client });
                User { name: name.into(), role, password: *password, grants: Vec::new() }
            }
            UserChange::Edit { role, password } => {
                let user = existing()?;
                User { role: role.unwrap_or(user.role), password: password.map_or(user.password, |new| *new), ..user }
            }
            UserChange::Grant(grants) => grants.into_iter().try_fold(existing()?, grant)?,
            UserChange::Revoke(grants) => grants.into_iter().try_fold(existing()?, revoke)?,
            UserChange::Delete { keep_one } => {
                existing()?;
                return if keep_one && self.by_name.len() == 1 { Err(UserError::Last) } else { Ok(None) };
            }
        }))
    }
}

/// Such a name needs no quoting in SCRAM, basic authentication, a path or a log.
fn is_name(name: &str) -> bool {
    name.len() <= USER_NAME_BYTES_MAX
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._@+-".contains(&byte))
}

fn grant(mut user: User, new: Grant) -> Result<User, UserError> {
    let fits = |text: &str| (1..=NAME_BYTES_MAX).contains(&text.len());
    if new.rights == Rights::default() || !fits(&new.pattern) || !fits(&new.vhost) {
        return Err(UserError::Grant);
    } else if !new.kind.has_vhosts() && new.vhost != DEFAULT_VHOST {
        return Err(UserError::Vhost);
    }
    match user.grants.iter_mut().find(|old| old.has_same_target(&new)) {
        Some(old) => old.rights = old.rights.with(new.rights),
        None => user.grants.push(new),
    }
    if user.grants.len() > GRANTS_MAX { Err(UserError::TooManyGrants) } else { Ok(user) }
}

fn revoke(mut user: User, gone: Grant) -> Result<User, UserError> {
    let is_hit = |old: &&mut Grant| old.has_same_target(&gone) && old.rights.without(gone.rights) != old.rights;
    let Some(old) = user.grants.iter_mut().find(is_hit) else {
        return Err(UserError::NotGranted { kind: gone.kind.name(), pattern: gone.pattern });
    };
    old.rights = old.rights.without(gone.rights);
    user.grants.retain(|grant| grant.rights != Rights::default());
    Ok(user)
}

impl Catalog {
    /// Makes a change and returns its records. After a refusal the catalog must be thrown away.
    pub fn change_user(&mut self, name: &str, change: UserChange, secret: Uuid) -> Result<Vec<Record>, UserError> {
        let user = self.users.changed(name, change)?;
        let record = user.map_or_else(|| Record::UserDeleted(name.into()), |user| Record::User(Arc::new(user)));
        let secret = self.users.secret.is_none().then_some(Record::UserSecret(secret));
        let records = Vec::from_iter(secret.into_iter().chain([record]));
        records.iter().for_each(|record| self.apply(record.clone()));
        let is_led = self.users.is_empty() || self.users.iter().any(|user| user.role == Role::Admin);
        if is_led { Ok(records) } else { Err(UserError::NoAdmin) }
    }
}
