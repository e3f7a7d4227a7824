//! `/api/users`, for administrators, and `/api/whoami`. No reply holds a password, or anything that follows from one.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use millrun_engine::access::{Caller, Grant, Password, Role};
use millrun_engine::catalog::{UserChange, UserError};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::report::User;
use super::{Refusal, Reply, Site};

pub(super) fn routes() -> Router<Arc<Site>> {
    Router::new()
        .route("/api/whoami", get(whoami))
        .route("/api/users", get(list))
        .route("/api/users/{name}", get(show).post(add).patch(edit).delete(delete))
        .route("/api/users/{name}/grant", post(grant))
        .route("/api/users/{name}/revoke", post(revoke))
}

/// The user as it is afterwards.
type Changed = Reply<Option<User>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Account {
    password: Option<String>,
    role: Option<Role>,
}

/// The parser's own message may quote the body, and with it a password.
fn parse<T: DeserializeOwned>(body: &[u8], expected: &str) -> Result<T, Refusal> {
    serde_json::from_slice(body).map_err(|_| Refusal::bad(format!("expected {expected}")))
}

async fn account(site: &Site, body: &[u8]) -> Result<(Option<Role>, Option<Box<Password>>), Refusal> {
    let Account { password, role } = parse(body, "`password` as text, and `role` as client, monitor or admin")?;
    let Some(password) = password else { return Ok((role, None)) };
    Ok((role, Some(site.broker.logins.hash(password).await.map_err(Refusal::bad)?)))
}

fn grants(body: &[u8]) -> Result<Vec<Grant>, Refusal> {
    parse(body, "a list of grants, each with `kind`, `pattern`, `rights` and perhaps `vhost`")
}

async fn change(site: &Site, name: String, change: UserChange) -> Changed {
    site.engine().change_user(name.clone(), change).await??;
    Ok(Json(site.engine().catalog().users.get(&name).map(|user| User::from(&**user))))
}

async fn whoami(Extension(caller): Extension<Caller>) -> Json<User> {
    Json(match &caller {
        Caller::Anyone => User { name: caller.name().into(), role: Role::Admin, grants: Vec::new() },
        Caller::User(user) => User::from(&**user),
    })
}

async fn list(State(site): State<Arc<Site>>) -> Reply<Vec<User>> {
    Ok(Json(site.engine().catalog().users.iter().map(|user| User::from(&**user)).collect()))
}

async fn show(State(site): State<Arc<Site>>, Path(name): Path<String>) -> Reply<User> {
    let user = site.engine().catalog().users.get(&name).map(|user| User::from(&**user));
    Ok(Json(user.ok_or(UserError::Unknown(name))?))
}

async fn add(State(site): State<Arc<Site>>, Path(name): Path<String>, body: Bytes) -> Changed {
    let (role, password) = account(&site, &body).await?;
    let password = password.ok_or_else(|| Refusal::bad("a new user needs a `password`"))?;
    change(&site, name, UserChange::Add { role, password }).await
}

async fn edit(State(site): State<Arc<Site>>, Path(name): Path<String>, body: Bytes) -> Changed {
    let (role, password) = account(&site, &body).await?;
    change(&site, name, UserChange::Edit { role, password }).await
}

async fn grant(State(site): State<Arc<Site>>, Path(name): Path<String>, body: Bytes) -> Changed {
    change(&site, name, UserChange::Grant(grants(&body)?)).await
}

async fn revoke(State(site): State<Arc<Site>>, Path(name): Path<String>, body: Bytes) -> Changed {
    change(&site, name, UserChange::Revoke(grants(&body)?)).await
}

async fn delete(State(site): State<Arc<Site>>, Path(name): Path<String>) -> Changed {
    change(&site, name, UserChange::Delete { keep_one: site.broker.needs_users }).await
}

impl From<UserError> for Refusal {
    fn from(error: UserError) -> Self {
        let status = match error {
            UserError::Unknown(_) => StatusCode::NOT_FOUND,
            UserError::Exists(_) => StatusCode::CONFLICT,
            _ => StatusCode::BAD_REQUEST,
        };
        Self(status, error.to_string())
    }
}
