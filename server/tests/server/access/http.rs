//! What each HTTP path takes.

use std::collections::BTreeSet;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use millrun_engine::access::{Kind, Role};

use super::{ADMIN, PASSWORD, grant};
use crate::harness::Broker;
use crate::http::{HOST, call};
use crate::requests::batch;

const METHODS: [&str; 5] = ["GET", "PUT", "POST", "PATCH", "DELETE"];

impl Broker {
    /// The status and the body. An empty name gives no login.
    pub(super) fn ask(&self, (user, password): (&str, &str), request: &str, body: &str) -> (u16, String) {
        let login = format!("Authorization: Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")));
        let reply = call(self, request, &[HOST, &login][..if user.is_empty() { 1 } else { 2 }], body);
        (reply.status, reply.body)
    }

    pub(super) fn declare(&self, path: &str, body: &str) {
        assert_eq!(self.ask((ADMIN, PASSWORD), &format!("PUT /api/{path}"), body).0, 201, "{path}");
    }
}

/// The router cannot list its routes, so these are all the strings in the listener's source that look like paths.
fn paths_in(source: &Path) -> BTreeSet<String> {
    if source.is_dir() {
        return source.read_dir().unwrap().flat_map(|entry| paths_in(&entry.unwrap().path())).collect();
    }
    let text = if source.extension().is_some_and(|it| it == "rs") {
        std::fs::read_to_string(source).unwrap()
    } else {
        String::new()
    };
    let literal = regex::Regex::new(r#""(/[\w/{}*.-]*)""#).unwrap();
    literal.captures_iter(&text).map(|found| found[1].to_owned()).collect()
}

/// With this for every name in them.
fn every_path(name: &str) -> BTreeSet<String> {
    let parameter = regex::Regex::new(r"\{.*?\}").unwrap();
    let paths = paths_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/http"));
    assert!(paths.contains("/api/queues/{vhost}/{name}/contents") && paths.contains("/healthz"));
    let fill = |path: &String| {
        parameter.replace_all(&path.replace("{vhost}", "%2F").replace("{kind}", "q"), name).into_owned()
    };
    paths.iter().map(fill).filter(|path| path != "/healthz").collect()
}

/// With a topic, a group, a queue, an exchange and a binding called `own`, and as many called `secret`.
fn furnished() -> Broker {
    let broker = Broker::with_admin();
    let mut admin = broker.client_as(ADMIN);
    for name in ["own", "secret"] {
        let topic = admin.create(name, 1, &[]);
        admin.append(&topic, 0, &batch(name));
        for group in ["own", "secret"] {
            admin.call(9, &topic.commit(group, 0, 0));
        }
        broker.declare(&format!("queues/%2F/{name}"), "{}");
        broker.declare(&format!("exchanges/%2F/{name}"), "{}");
    }
    for ends in ["own/q/own", "own/q/secret", "secret/q/own", "own/e/secret", "secret/e/own"] {
        assert_eq!(broker.ask((ADMIN, PASSWORD), &format!("POST /api/bindings/%2F/e/{ends}"), "{}").0, 201);
    }
    broker.declare("vhosts/secret", "{}");
    broker
}

#[test]
fn no_path_but_the_health_check_is_served_without_a_login() {
    let broker = Broker::with_admin();
    for path in every_path("name") {
        for method in METHODS {
            assert_eq!(broker.ask(("", ""), &format!("{method} {path}"), "").0, 401, "{method} {path}");
        }
    }
}

#[test]
fn no_path_shows_or_changes_what_a_user_has_no_grant_on() {
    let broker = furnished();
    let user = broker.add_user(Role::Client, Kind::ALL.map(|kind| grant(&format!("all {}:own", kind.name()))).into());
    let monitor = broker.add_user(Role::Monitor, Vec::new());
    let ask = |user: &str, method: &str, path: &str| broker.ask((user, PASSWORD), &format!("{method} {path}"), "");
    let own = every_path("own");
    for path in &own {
        assert!(!ask(&user, "GET", path).1.contains("secret"), "{path}");
    }
    for path in every_path("secret") {
        let names_secret = !own.contains(&path) && path.starts_with("/api") && !path.starts_with("/api/policies");
        assert!(!names_secret || ask(&user, "GET", &path).0 == 403, "{path}");
        for method in &METHODS[1..] {
            assert_eq!(ask(&user, method, &path).0, 403, "{method} {path}");
            assert!(matches!(ask(&monitor, method, &path).0, 400 | 403..=405), "{method} {path}");
        }
    }
    for list in ["topics", "groups", "lag", "queues", "exchanges", "bindings"].map(|it| format!("/api/{it}")) {
        assert!(ask(&user, "GET", &list).1.contains("\"own\"") && ask(&monitor, "GET", &list).1.contains("secret"));
    }
    for (path, for_monitor) in [
        ("/metrics", 200),
        ("/api/history", 200),
        ("/api/topics/secret/records", 403),
        ("/api/queues/%2F/secret/messages", 403),
    ] {
        assert_eq!((ask(&user, "GET", path).0, ask(&monitor, "GET", path).0), (403, for_monitor), "{path}");
    }
    let totals =
        &serde_json::from_str::<serde_json::Value>(&ask(&user, "GET", "/api/overview").1).unwrap()["object_totals"];
    assert!(["topics", "groups", "queues", "exchanges"].iter().all(|kind| totals[kind] == 1), "{totals}");
}

#[test]
fn each_missing_permission_is_forbidden() {
    let broker = furnished();
    let (stream, message) = (r#"{"type": "stream", "durable": true}"#, r#"{"payload": "a"}"#);
    for (needs, request, body) in [
        (&["see topic:own"][..], "GET /api/topics/own", ""),
        (&["see group:own"], "GET /api/groups/own", ""),
        (&["see queue:own"], "GET /api/queues/%2F/%6Fwn", ""),
        (&["see exchange:own"], "GET /api/exchanges/%2F/own", ""),
        (&["configure queue:new"], "PUT /api/queues/%2F/new", "{}"),
        (&["configure queue:s", "configure topic:s"], "PUT /api/queues/%2F/s", stream),
        (&["configure topic:s"], "DELETE /api/queues/%2F/s", ""),
        (
            &["configure queue:d", "read queue:d", "write exchange:own"],
            "PUT /api/queues/%2F/d",
            r#"{"arguments": {"x-dead-letter-exchange": "own"}}"#,
        ),
        (
            &["configure exchange:a", "read exchange:a", "write exchange:own"],
            "PUT /api/exchanges/%2F/a",
            r#"{"arguments": {"alternate-exchange": "own"}}"#,
        ),
        (&["read exchange:own", "write queue:new"], "POST /api/bindings/%2F/e/own/q/new", "{}"),
        (&["read exchange:own", "write queue:new"], "DELETE /api/bindings/%2F/e/own/q/new/~", ""),
        (&["see topic:own"], "GET /api/history?topic=own", ""),
        (&["see group:own"], "GET /api/history?group=own", ""),
        (&["see queue:own"], "GET /api/history?queue=own", ""),
        (&["read topic:own"], "GET /api/topics/own/records", ""),
        (&["write topic:own"], "POST /api/topics/own/records", message),
        (&["write exchange:own"], "POST /api/exchanges/%2F/own/publish", message),
        (
            &["write queue:own"],
            "POST /api/exchanges/%2F/amq.default/publish",
            r#"{"payload": "a", "routing_key": "own"}"#,
        ),
        (&["read queue:own"], "GET /api/queues/%2F/own/messages", ""),
        (&["read queue:own"], "POST /api/queues/%2F/own/send-back", "{}"),
        (&["read queue:own"], "DELETE /api/queues/%2F/own/contents", ""),
        (&["configure queue:own"], "DELETE /api/queues/%2F/own", ""),
        (&["configure exchange:own"], "DELETE /api/exchanges/%2F/own", ""),
    ] {
        for (user, lack) in broker.users_around(needs) {
            let (status, reply) = broker.ask((&user, PASSWORD), request, body);
            assert!(if lack.is_some() { status == 403 } else { status < 300 }, "{request} without {lack:?}: {reply}");
        }
    }
}

#[test]
fn only_administrators_manage_users_policies_and_virtual_hosts_and_no_reply_has_a_secret() {
    let broker = Broker::with_admin();
    let everything = Kind::ALL.map(|kind| grant(&format!("all {}:*", kind.name())));
    let monitor = broker.add_user(Role::Monitor, everything.into());
    for (request, body, status) in [
        ("POST /api/users/ann", r#"{"password": "s3cret"}"#, 200),
        ("POST /api/users/ann", r#"{"password": "s3cret"}"#, 409),
        ("POST /api/users/a:b", r#"{"password": "s3cret"}"#, 400),
        ("POST /api/users/bob", r#"{"password": "s3cret\n"}"#, 400),
        ("POST /api/users/bob", r#"{"role": "s3cret"}"#, 400),
        ("PATCH /api/users/ann", r#"{"password": "s3cret too"}"#, 200),
        ("POST /api/users/ann/grant", r#"[{"kind": "topic", "pattern": "t", "rights": {"read": true}}]"#, 200),
        ("POST /api/users/ann/revoke", r#"[{"kind": "topic", "pattern": "*", "rights": {"read": true}}]"#, 400),
        ("GET /api/users", "", 200),
        ("DELETE /api/users/ann", "", 200),
        ("PUT /api/policies/%2F/p", r#"{"pattern": "", "definition": {"max-length": 1}}"#, 201),
        ("PUT /api/vhosts/v", "", 201),
        ("POST /api/definitions", r#"{"vhosts": [{"name": "w"}]}"#, 204),
    ] {
        assert_eq!(broker.ask((&monitor, PASSWORD), request, body).0, 403, "{request}");
        let reply = broker.ask((ADMIN, PASSWORD), request, body);
        assert!(
            reply.0 == status && !["s3cret", "salt", "_key"].iter().any(|it| reply.1.contains(it)),
            "{request}: {reply:?}"
        );
    }
}
