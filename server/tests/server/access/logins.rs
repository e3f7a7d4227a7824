//! Who gets in, and what becomes of open connections when the users change.

use std::io::{Read, Write};

use kafka_protocol::ResponseError::{IllegalSaslState, SaslAuthenticationFailed, UnsupportedSaslMechanism};
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, MetadataRequest};
use millrun_engine::access::Role;
use millrun_engine::catalog::{UserChange, UserError};
use millrun_server::kafka::APIS;
use millrun_server::login::hash_password;
use millrun_server::login::scram::{self, Hash};

use super::{ADMIN, HASHED, PASSWORD, grant};
use crate::amqp::client::{Client as Amqp, consume};
use crate::harness::{Broker, Client};
use crate::requests::batch;

/// The challenge, and the code of the answer to it.
fn scram(client: &mut Client, hash: Hash, user: &str, password: &str) -> (String, i16) {
    let login = scram::Client::new(hash, user);
    assert_eq!(client.choose(1, hash.mechanism()), 0);
    let (_, challenge) = client.authenticate(&login.hello());
    let (answer, expected) = login.answer(challenge.as_bytes(), password.as_bytes()).unwrap();
    let (code, last) = client.authenticate(&answer);
    assert_eq!(last == expected, code == 0);
    (challenge, code)
}

#[test]
fn only_the_right_password_of_a_user_gets_in_on_any_listener() {
    let broker = Broker::with_admin();
    // The right one comes first, so that the wrong ones meet a broker that remembers it.
    for (user, password) in [(ADMIN, PASSWORD), (ADMIN, "wrong"), (ADMIN, ""), ("nobody", PASSWORD), ("guest", "guest")]
    {
        let is_right = (user, password) == (ADMIN, PASSWORD);
        for hash in [None, Some(Hash::Sha256), Some(Hash::Sha512)] {
            let mut client = broker.client();
            let code = match hash {
                None => client.log_in(&format!("\0{user}\0{password}")),
                Some(hash) => scram(&mut client, hash, user, password).1,
            };
            if is_right {
                assert_eq!((code, client.call(12, &MetadataRequest::default()).brokers.len()), (0, 1));
            } else {
                assert!(code == SaslAuthenticationFailed.code() && client.is_closed(), "{user} {hash:?}");
            }
        }
        assert_eq!(broker.ask((user, password), "GET /api/overview", "").0, if is_right { 200 } else { 401 });
        match is_right {
            true => Amqp::open_as(&broker, user, password).close(),
            false => assert_eq!(Amqp::introduce(&broker, user, password).close_code(), 403),
        }
    }
    let user = broker.user(&[]);
    assert_eq!(broker.client().log_in(&format!("{ADMIN}\0{user}\0{PASSWORD}")), SaslAuthenticationFailed.code());
}

#[test]
fn no_kafka_api_is_served_before_the_login_is_complete() {
    let broker = Broker::with_admin();
    let is_for_logins = |key| matches!(key, ApiKey::ApiVersions | ApiKey::SaslHandshake | ApiKey::SaslAuthenticate);
    for api in APIS.iter().filter(|api| !is_for_logins(api.key)) {
        // Zeros decode as an empty request of any kind, which a client that has logged in gets an answer to.
        let mut frame = [0; 128];
        frame[3] = 124;
        frame[4..8].copy_from_slice(&[(api.key as i16).to_be_bytes(), api.versions.start().to_be_bytes()].concat());
        if api.key == ApiKey::Produce {
            frame[17] = 1;
        }
        let [mut fresh, mut halfway, mut known] = [broker.client(), broker.client(), broker.client_as(ADMIN)];
        halfway.choose(1, "SCRAM-SHA-256");
        halfway.authenticate("n,,n=root,r=nonce");
        for client in [&mut fresh, &mut halfway, &mut known] {
            client.socket.write_all(&frame).unwrap();
        }
        assert!(fresh.is_closed() && halfway.is_closed(), "{:?}", api.key);
        let has_compact_strings = api.key.request_header_version(*api.versions.start()) >= 2;
        assert!(has_compact_strings || !known.is_closed(), "{:?}", api.key);
    }
}

#[test]
fn the_handshake_is_kafkas() {
    let broker = Broker::with_admin();
    let mut client = broker.client();
    assert_eq!(client.call(0, &ApiVersionsRequest::default()).api_keys.len(), APIS.len());
    assert!(client.choose(1, "GSSAPI") == UnsupportedSaslMechanism.code() && client.is_closed());

    // After version 0, tokens have no header.
    let (mut client, token, mut reply) = (broker.client(), format!("\0{ADMIN}\0{PASSWORD}"), [9; 4]);
    assert_eq!(client.choose(0, "PLAIN"), 0);
    client.socket.write_all(&[&(token.len() as u32).to_be_bytes(), token.as_bytes()].concat()).unwrap();
    client.socket.read_exact(&mut reply).unwrap();
    assert_eq!((reply, client.choose(1, "PLAIN")), ([0; 4], IllegalSaslState.code()));
}

#[test]
fn a_client_that_has_not_logged_in_gets_little_memory_and_little_time() {
    let broker = Broker::with_admin();
    let [mut greedy, mut silent] = [broker.client(), broker.client()];
    let mut silent_amqp = std::net::TcpStream::connect(broker.addresses.amqp).unwrap();
    greedy.send_body::<ApiVersionsRequest>(0, &[0; 9000]);
    assert!(greedy.is_closed() && silent.is_closed());
    silent_amqp.set_read_timeout(Some(crate::harness::PATIENCE)).unwrap();
    assert_eq!(silent_amqp.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_challenge_does_not_tell_a_user_from_a_stranger_even_after_a_restart() {
    let broker = Broker::with_admin();
    let terms = |broker: &Broker, user: &str| {
        let mut client = broker.client();
        client.choose(1, "SCRAM-SHA-512");
        client.authenticate(&format!("n,,n={user},r=nonce")).1.split_once(',').unwrap().1.to_owned()
    };
    let [known, stranger, another] = [ADMIN, "nobody", "somebody"].map(|user| terms(&broker, user));
    assert!(known.len() == stranger.len() && stranger != another && stranger.ends_with(",i=16384"));
    let successor = broker.successor();
    assert_eq!([terms(&successor, ADMIN), terms(&successor, "nobody")], [known, stranger]);
    successor.client_as(ADMIN);
}

#[test]
fn the_first_user_ends_connections_without_a_login_and_the_last_takes_the_logins_with_it() {
    let broker = Broker::start();
    let (mut kafka, mut amqp) = (broker.client(), Amqp::open(&broker));
    kafka.create("t", 1, &[]);
    let add = |role| broker.change_user(ADMIN, UserChange::Add { role, password: HASHED.clone() });
    assert_eq!((add(Some(Role::Client)), add(None)), (Err(UserError::NoAdmin), Ok(())));
    assert!(kafka.is_closed() && amqp.close_code() == 320);

    let (other, delete) =
        (broker.user(&[]), |name, keep_one| broker.change_user(name, UserChange::Delete { keep_one }));
    assert_eq!((delete(ADMIN, false), delete(&other, true)), (Err(UserError::NoAdmin), Ok(())));
    assert_eq!((delete(ADMIN, true), delete(ADMIN, false)), (Err(UserError::Last), Ok(())));
    broker.client().create("u", 1, &[]);
}

#[test]
fn an_open_connection_gains_rights_at_once_and_ends_on_any_loss() {
    let broker = Broker::with_admin();
    let topic = broker.client_as(ADMIN).create("t", 1, &[]);
    let mut bystander = broker.client_as(ADMIN);
    broker.declare("queues/%2F/q", "{}");
    for loss in [
        UserChange::Revoke(vec![grant("read queue:q")]),
        UserChange::Edit { role: None, password: hash_password("another").ok() },
        UserChange::Edit { role: Some(Role::Client), password: None },
        UserChange::Delete { keep_one: false },
    ] {
        let user = broker.add_user(Role::Monitor, vec![grant("read queue:q"), grant("read topic:t")]);
        let (mut kafka, mut amqp) = (broker.client_as(&user), Amqp::open_as(&broker, &user, PASSWORD));
        amqp.call(consume("q", &[]));
        assert_ne!(kafka.append(&topic, 0, &batch("refused")).0, 0);
        broker.change_user(&user, UserChange::Grant(vec![grant("write topic:t")])).unwrap();
        let (_, offset) =
            (0..10_000).map(|_| kafka.append(&topic, 0, &batch("a"))).find(|(code, _)| *code == 0).unwrap();

        kafka.send(12, &topic.fetch(&[(0, offset + 1)]).with_min_bytes(1).with_max_wait_ms(i32::MAX));
        let keeps_password = matches!(loss, UserChange::Revoke(_) | UserChange::Edit { password: None, .. });
        broker.change_user(&user, loss).unwrap();
        assert!(kafka.is_closed() && amqp.close_code() == 320);
        assert_eq!(broker.ask((&user, PASSWORD), "GET /api/whoami", "").0, if keeps_password { 200 } else { 401 });
    }
    assert_eq!(bystander.read(&topic, 0).error_code, 0);
}
