//! Users in the catalog, through the real engine on a simulated machine.

mod common;

use std::time::Duration;

use millrun_engine::access::{Password, Verifier};
use millrun_engine::batch::Builder;
use millrun_engine::catalog::UserChange;
use millrun_engine::clock::Clock;
use millrun_engine::disk::sim::Machine;
use millrun_engine::{Engine, Settings, Tuning};

use crate::common::{EPOCH_MS, bounds, create, pass_seconds, simulate};

/// Runs an engine until `life` ends, and then cuts the power.
fn run<T>(machine: &Machine, is_passive: bool, life: impl AsyncFnOnce(Engine) -> T) -> T {
    let tuning =
        Tuning { reserve_bytes: 512 << 10, checkpoint_bytes_max: 4 << 20, snapshot_bytes: 1000, ..Tuning::default() };
    let settings = Settings { cores: vec![0], memory_bytes: 32 << 20, tuning, is_passive, ..Settings::new("/data") };
    let life =
        async { life(Engine::simulate(settings, machine, Clock::starting_at(EPOCH_MS), 1).await.unwrap()).await };
    let outcome = simulate(life);
    machine.restart();
    outcome
}

fn add() -> UserChange {
    let verifier = Verifier { salt: vec![1; 16], iterations: 1, stored_key: vec![2; 32], server_key: vec![3; 32] };
    UserChange::Add { role: None, password: Box::new(Password { sha256: verifier.clone(), sha512: verifier }) }
}

#[test]
fn each_change_survives_a_power_cut_and_the_catalogs_snapshots() {
    let (machine, mut last) = (Machine::new(1), None);
    let state = |engine: &Engine| {
        let users = &engine.catalog().users;
        (users.secret, Vec::from_iter(users.iter().cloned()))
    };
    for round in 0..20 {
        last = Some(run(&machine, false, async |engine| {
            assert!(last.is_none_or(|last| last == state(&engine)), "round {round}");
            engine.change_user(format!("user-{round}"), add()).await.unwrap().unwrap();
            if round % 3 == 2 {
                let delete = UserChange::Delete { keep_one: true };
                engine.change_user(format!("user-{}", round - 1), delete).await.unwrap().unwrap();
            }
            state(&engine)
        }));
    }
    assert_eq!(last.unwrap().1.len(), 14);
}

#[test]
fn a_passive_engine_changes_users_and_expires_nothing() {
    let machine = Machine::new(1);
    let log = run(&machine, false, async |engine| {
        let log = engine.change_topics(vec![create("t", 1, [])], false).await.unwrap().remove(0).unwrap().logs[0];
        engine.init_transactions("id".into(), Duration::from_secs(60), None).await.unwrap();
        let mut batch = Builder::default();
        batch.push(engine.clock().wall(), None, Some(b"kept"), &[]);
        engine.append(vec![(log, batch.finish_valid())]).await.wait().await.unwrap().remove(0).unwrap();
        log
    });
    for (is_passive, start, ids) in [(true, 0, 1), (false, 1, 0)] {
        run(&machine, is_passive, async |engine| {
            engine.change_user(format!("user-{start}"), add()).await.unwrap().unwrap();
            tokio::time::advance(Duration::from_secs(8 * 86_400)).await;
            pass_seconds(5).await;
            assert_eq!(bounds(&engine, log).await.start, start);
            assert_eq!(engine.describe_transactions(None).await.unwrap().len(), ids);
        });
    }
}
