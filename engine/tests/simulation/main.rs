//! Drives the real engine on a simulated machine, against a model that is only lists.
//!
//! A schedule is a seed: it chooses the shards, thresholds, work and faults of several lives of one data directory.
//! `MILLRUN_SEEDS=100000` runs more of them, and `MILLRUN_SEED=N` runs the one that failed.

mod audit;
#[path = "../common/mod.rs"]
mod common;
mod feeds;
mod life;
mod model;
mod queues;
mod transactions;
mod work;

use std::path::Path;

use life::{Ending, World};

type Verdict<T = ()> = Result<T, String>;

fn seeds(quick: u64) -> std::ops::Range<u64> {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    match number("MILLRUN_SEED") {
        Some(seed) => seed..seed + number("MILLRUN_SEEDS").unwrap_or(1),
        None => 0..number("MILLRUN_SEEDS").unwrap_or(quick),
    }
}

fn for_each_seed(quick: u64, schedule: impl Fn(&mut World) -> Verdict) {
    struct NameOnPanic(u64);
    impl Drop for NameOnPanic {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("failed with MILLRUN_SEED={}", self.0);
            }
        }
    }
    let (mut crashes, mut acknowledged) = (0, 0);
    for seed in seeds(quick) {
        let (_guard, mut world) = (NameOnPanic(seed), World::new(seed));
        schedule(&mut world).unwrap_or_else(|fault| panic!("{fault}"));
        (crashes, acknowledged) = (crashes + world.crashes, acknowledged + world.acknowledged());
    }
    println!("{} schedules, {crashes} crashes, {acknowledged} batches acknowledged", seeds(quick).count());
    assert!(acknowledged > 0 || seeds(quick).count() == 1);
}

/// Lives that end in any way, on a disk that may fill, and then one that must find everything.
fn crash_schedule(world: &mut World) -> Verdict {
    for _ in 0..3 {
        let ending = world.any_ending();
        world.live(ending)?;
    }
    world.inspect()
}

#[test]
fn crashes_failed_writes_and_full_disks_lose_and_invent_nothing() {
    for_each_seed(300, crash_schedule);
}

#[test]
fn no_confirmed_message_is_lost_with_priorities_expiry_and_dead_letters() {
    for_each_seed(200, |world| {
        world.has_queues = true;
        crash_schedule(world)
    });
}

#[test]
fn a_transaction_across_shards_is_all_or_nothing_with_its_offset() {
    for_each_seed(200, |world| {
        world.use_transactions();
        crash_schedule(world)
    });
}

#[test]
fn each_record_of_a_feed_enters_each_matching_queue_exactly_once() {
    for_each_seed(50, |world| {
        world.has_feeds = true;
        crash_schedule(world)
    });
}

#[test]
fn a_power_cut_at_every_step_of_a_life_and_of_its_recovery_loses_nothing() {
    for seed in 0..2 {
        let cut_at = |step| {
            let mut world = World::new(seed);
            world.live(Ending::PowerCut(120))?;
            let cut = world.live(Ending::PowerCut(step))?;
            world.inspect().map(|()| cut)
        };
        let was_cut = |&step: &u64| cut_at(step).unwrap_or_else(|fault| panic!("seed {seed}, step {step}: {fault}"));
        assert!((0..).take_while(was_cut).count() > 100);
    }
}

#[test]
fn a_flipped_bit_is_reported_or_harmless_and_never_served() {
    let noticed = std::cell::Cell::new(0);
    for_each_seed(200, |world| {
        let ending = world.any_ending();
        world.live(ending)?;
        world.live(Ending::Stop)?;
        world.flip_a_bit();
        world.inspect_damaged().map(|was_noticed| noticed.update(|count| count + u64::from(was_noticed)))
    });
    assert!(noticed.get() >= seeds(200).count() as u64 / 10);
}

#[test]
fn a_journal_that_has_lost_its_end_is_not_taken_for_a_shorter_one() {
    for_each_seed(60, |world| {
        world.live(Ending::Stop)?;
        world.cut_a_journal();
        world.inspect_damaged().map(drop)
    });
}

#[test]
fn a_seed_always_gives_the_same_history() {
    let history = || {
        let mut world = World::new(7);
        crash_schedule(&mut world).unwrap();
        (world.machine.files(), world.machine.steps(), world.acknowledged())
    };
    assert_eq!(history(), history());
}

#[test]
fn the_simulation_fails_when_any_kind_of_sync_is_removed() {
    type Removed = fn(&Path) -> bool;
    let kinds: [(&str, Removed); 7] = [
        ("journal frames", |path| path.extension().is_some_and(|extension| extension == "journal")),
        ("segments", |path| path.extension().is_some_and(|extension| extension == "log")),
        ("the manifest", |path| path.ends_with("manifest.new")),
        ("the data directory", |path| path == Path::new("/data")),
        ("the journals' directory", |path| path == Path::new("/data/journal")),
        ("the logs' directory", |path| path == Path::new("/data/logs")),
        ("a log's directory", |path| path.parent() == Some(Path::new("/data/logs"))),
    ];
    for (kind, removed) in kinds {
        let fault = (0..300).find_map(|seed| {
            let mut world = World::new(seed);
            world.machine.set_faults(|faults| faults.ignore_sync = Some(removed));
            crash_schedule(&mut world).err()
        });
        println!("without syncing {kind}: {}", fault.unwrap_or_else(|| panic!("nothing depends on syncing {kind}")));
    }
}
