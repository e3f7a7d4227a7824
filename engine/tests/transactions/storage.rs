//! Transactions under compaction, retention, damage and repair.

use std::path::PathBuf;

use millrun_engine::directory::Directory;
use millrun_engine::disk::sim::Machine;
use millrun_engine::log::Isolation::{Committed, Uncommitted};
use millrun_engine::log::LogId;
use millrun_engine::offline::Repair;
use millrun_engine::txn::Outcome::{Abort, Commit};

use crate::common::{EPOCH_MS, pass_seconds};
use crate::live;

const COMPACTS: [(&str, &str); 2] = [("cleanup.policy", "compact"), ("max.compaction.lag.ms", "1000")];

fn first_segment(machine: &Machine, log: LogId) -> PathBuf {
    let is_segment =
        |path: &PathBuf| path.starts_with(format!("/data/logs/{log}")) && path.extension().unwrap() == "log";
    machine.files().into_iter().map(|(path, _)| path).filter(is_segment).min().unwrap()
}

fn repair(machine: &Machine) {
    Repair::examine(&machine.volume(), &Directory::new("/data"), EPOCH_MS, 1).unwrap().apply().unwrap();
}

#[test]
fn aborted_records_replace_nothing_and_a_marker_goes_only_with_the_last_of_its_records() {
    live(&Machine::new(1), &COMPACTS, async |broker| {
        broker.transact("id", &["a=1"], Commit).await;
        broker.transact("id", &["a=2", "b=2"], Commit).await;
        broker.transact("id", &["a=3", "b=3"], Abort).await;
        broker.transact("id", &["b=4"], Commit).await;
        pass_seconds(10).await;
        assert_eq!(broker.read(0, Uncommitted).await, ["a=2", "Commit", "b=4", "Commit"]);
        assert_eq!(broker.read(0, Committed).await, ["a=2", "b=4"]);
    });
}

#[test]
fn compaction_waits_for_an_open_transaction() {
    live(&Machine::new(1), &COMPACTS, async |broker| {
        broker.transact("id", &["a=1"], Commit).await;
        let owner = broker.init("id").await;
        broker.write("id", owner, 0, &["a=2"; 12]).await;
        pass_seconds(10).await;
        assert_eq!(broker.read(0, Committed).await, ["a=1"]);
        broker.end("id", owner, Abort).await.unwrap();
        pass_seconds(10).await;
        assert_eq!(broker.read(0, Uncommitted).await, ["a=1", "Commit"]);
    });
}

#[test]
fn retention_spares_what_an_open_transaction_keeps_from_being_read() {
    live(&Machine::new(1), &[("retention.bytes", "1")], async |broker| {
        let owner = broker.init("slow").await;
        broker.write("slow", owner, 0, &["first"]).await;
        broker.transact("quick", &["later"; 25], Commit).await;
        pass_seconds(10).await;
        broker.end("slow", owner, Commit).await.unwrap();
        assert_eq!(broker.read(0, Committed).await.len(), 26);
        pass_seconds(10).await;
        assert!(broker.read(0, Committed).await.len() < 10);
    });
}

#[test]
fn a_partition_that_was_offline_for_a_commit_gets_it_after_its_repair() {
    let machine = &Machine::new(1);
    // Large enough to go straight to the segment, so that the journal has no copy.
    let large = "v".repeat(9000);
    let (owner, log) = live(machine, &[("internal.segment.bytes", "1000000")], async |broker| {
        let owner = broker.init("id").await;
        broker.write("id", owner, 0, &["sound"]).await;
        broker.write("id", owner, 1, &[&*large; 12]).await;
        // Long enough to prove the last commit, and too short for a checkpoint.
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        (owner, broker.logs[1])
    });
    machine.flip_bit(&first_segment(machine, log), 80_000, 0);
    live(machine, &[], async |broker| {
        assert!(broker.engine.status(vec![log]).await.unwrap()[0].is_err());
        broker.end("id", owner, Commit).await.unwrap();
        broker.transact("id", &["aborted"], Abort).await;
    });
    repair(machine);
    live(machine, &[], async |broker| {
        assert_eq!(broker.read(0, Committed).await, ["sound"]);
        assert_eq!(broker.read(1, Committed).await, [&*large; 11]);
    });
}

#[test]
fn repair_puts_back_a_lost_abort_marker() {
    let machine = &Machine::new(1);
    let log = live(machine, &[], async |broker| {
        broker.transact("id", &["aborted"], Abort).await;
        broker.transact("id", &["kept"; 12], Commit).await;
        broker.logs[0]
    });
    live(machine, &[], async |_| {});
    let path = first_segment(machine, log);
    let first = millrun_engine::batch::Header::parse(&machine.volume().read(&path).unwrap()).unwrap();
    machine.flip_bit(&path, first.size() as u64 + 70, 0);
    repair(machine);
    live(machine, &[], async |broker| {
        assert_eq!(broker.read(0, Uncommitted).await[..3], ["aborted", "Abort", "kept"]);
        assert_eq!(broker.read(0, Committed).await, ["kept"; 12]);
    });
}
