//! What happens when a producer's epochs run out, and when its id does.

use millrun_engine::disk::sim::Machine;
use millrun_engine::group::{Name, Time};
use millrun_engine::log::{Isolation, LogId};
use millrun_engine::txn::{Action, Coordinator, Joining, Marker, Outcome, Owner, Participant, Refusal, Settings};

use crate::{TIMEOUT, live};

const LAST: Owner = Owner { id: 1, epoch: i16::MAX - 1 };
const FRESH: Owner = Owner { id: 2, epoch: 0 };

fn ask(coordinator: &mut Coordinator, now_ms: i64, action: Action) -> Result<Owner, Refusal> {
    let id = Name::from("id");
    let spare = Some(if coordinator.knows(&id) { FRESH.id } else { LAST.id });
    let step = coordinator.decide(Time(now_ms), &id, &action, spare)?.unwrap();
    step.records.into_iter().for_each(|record| coordinator.apply(record));
    Ok(step.owner)
}

fn init(current: Option<Owner>) -> Action {
    Action::Init { timeout: TIMEOUT, current }
}

fn join(owner: Owner) -> Action {
    Action::Join { owner, participants: vec![Participant::Log(LogId(100))], joining: Joining::Implied }
}

fn end(owner: Owner, outcome: Outcome) -> Action {
    Action::End { marker: Marker { owner, outcome }, renews: true }
}

fn open_in_the_last_epoch() -> Coordinator {
    let mut coordinator = Coordinator::new(Settings::default());
    while ask(&mut coordinator, 0, init(None)).unwrap() != LAST {}
    ask(&mut coordinator, 0, join(LAST)).unwrap();
    coordinator
}

#[test]
fn forty_thousand_transactions_on_one_id_succeed() {
    live(&Machine::new(1), &[("internal.segment.bytes", "9000000")], async |broker| {
        let first = broker.init("id").await;
        let mut owner = first;
        for turn in 0..40_000 {
            let writes = (32_765..32_769).contains(&turn);
            if writes {
                broker.write("id", owner, 0, &[&turn.to_string()]).await;
            }
            owner = broker.end("id", owner, if writes { Outcome::Commit } else { Outcome::Abort }).await.unwrap();
        }
        assert!(owner.id != first.id && owner.epoch == (40_000 - 32_767) as i16, "{owner:?}");
        assert_eq!(broker.read(0, Isolation::Committed).await, ["32765", "32766", "32767", "32768"]);
    });
}

#[test]
fn the_end_that_rolled_over_can_be_repeated() {
    let coordinator = &mut open_in_the_last_epoch();
    assert_eq!(ask(coordinator, 0, end(LAST, Outcome::Commit)), Ok(FRESH));
    assert_eq!(ask(coordinator, 0, end(LAST, Outcome::Commit)), Ok(FRESH));
    assert_eq!(ask(coordinator, 0, end(LAST, Outcome::Abort)), Err(Refusal::InvalidState));
    assert_eq!(ask(coordinator, 0, join(LAST)), Err(Refusal::Fenced));
}

#[test]
fn initialising_in_the_last_epoch_gives_a_new_producer_id_and_can_be_repeated() {
    let coordinator = &mut open_in_the_last_epoch();
    assert_eq!(ask(coordinator, 0, init(Some(LAST))), Ok(FRESH));
    assert_eq!(ask(coordinator, 0, init(Some(LAST))), Ok(FRESH));
}

#[test]
fn a_timeout_in_the_last_epoch_fences_the_commit_and_lets_the_client_go_on() {
    for recovery in [end(LAST, Outcome::Abort), init(Some(LAST))] {
        let (coordinator, late) = (&mut open_in_the_last_epoch(), TIMEOUT.as_millis() as i64);
        assert_eq!([late - 1, late].map(|now_ms| coordinator.overdue(Time(now_ms)).count()), [0, 1]);
        ask(coordinator, late, Action::Expire).unwrap();
        assert_eq!(ask(coordinator, late, end(LAST, Outcome::Commit)), Err(Refusal::Fenced));
        assert_eq!(ask(coordinator, late, recovery), Ok(FRESH));
        assert_eq!(ask(coordinator, late, join(FRESH)), Ok(FRESH));
    }
}

#[test]
fn an_id_is_forgotten_a_week_after_its_last_use() {
    let (coordinator, week_ms) = (&mut Coordinator::new(Settings::default()), 7 * 24 * 3_600_000);
    let owner = ask(coordinator, 0, init(None)).unwrap();
    ask(coordinator, week_ms - 1, Action::Expire).unwrap();
    assert!(coordinator.knows("id"));
    ask(coordinator, week_ms, Action::Expire).unwrap();
    assert_eq!(ask(coordinator, week_ms, join(owner)), Err(Refusal::UnknownProducer));
    assert_eq!(coordinator.snapshot().count(), 0);
}
