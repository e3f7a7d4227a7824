//! The consumer protocol (KIP-848) and its assignors.

use std::time::Duration;

use millrun_engine::group::*;

use crate::broker::Broker;
use crate::messages::*;

fn sizes(shares: &[Vec<Partition>]) -> Vec<usize> {
    shares.iter().map(Vec::len).collect()
}

fn matching(member: &str, regex: &str) -> ConsumerHeartbeat {
    ConsumerHeartbeat { regex: Some(regex.into()), ..subscribe(member, &[]) }
}

/// `a` has all of `orders`, `b` has joined, and `a` has been told what it keeps. Returns their last answers.
fn mid_handover(broker: &mut Broker) -> (Beat, Beat) {
    let a = broker.beat(subscribe("a", &["orders"]));
    assert_eq!(a.assignment, Some(broker.partitions("orders")));
    let b = broker.beat(subscribe("b", &["orders"]));
    (broker.beat(beat("a", a.epoch)), b)
}

#[test]
fn a_partition_moves_only_after_its_owner_lets_go_even_across_a_restart() {
    let mut broker = Broker::start();
    let (a, b) = mid_handover(&mut broker);
    let (all, kept) = (broker.partitions("orders"), a.assignment.unwrap());
    assert_eq!((&kept[..], b.assignment), (&all[..3], Some(Vec::new())));
    broker.restart();
    assert_eq!(broker.beat(owning("a", a.epoch, &all)).epoch, a.epoch);
    assert_eq!(broker.beat(beat("b", b.epoch)).assignment, None);
    assert_eq!(broker.state(), State::Reconciling);

    assert_eq!(broker.beat(owning("a", a.epoch, &kept)).epoch, b.epoch);

    assert_eq!(broker.beat(beat("b", b.epoch)).assignment.unwrap(), all[3..]);
    assert_eq!(broker.state(), State::Stable);
}

#[test]
fn members_call_more_often_while_partitions_move_and_at_rest_nothing_is_stored() {
    let mut broker = Broker::start();
    let (_, b) = mid_handover(&mut broker);
    broker.pass_seconds(5);
    assert_eq!(broker.beat(beat("b", b.epoch)).interval, Duration::from_millis(500));
    broker.settle();
    let stored = broker.log.len();
    assert_eq!(broker.beat(beat("b", b.epoch)), Beat { interval: Duration::from_secs(5), assignment: None, ..b });
    assert_eq!(broker.log.len(), stored);
}

#[test]
fn a_member_that_never_lets_go_is_removed_at_its_rebalance_timeout() {
    let mut broker = Broker::start();
    let (a, b) = mid_handover(&mut broker);
    for _ in 0..2 {
        broker.beat(beat("a", a.epoch));
        broker.beat(beat("b", b.epoch));
        broker.pass_seconds(30);
    }
    assert_eq!(broker.refusal(beat("a", a.epoch)), Refusal::UnknownMember);
    assert_eq!(sizes(&broker.settle()), [6]);
}

#[test]
fn a_silent_member_is_removed_when_its_session_ends() {
    let mut broker = Broker::start();
    broker.beat(subscribe("a", &["orders"]));
    broker.pass_seconds(44);
    assert_eq!(broker.state(), State::Stable);
    broker.pass_seconds(1);
    assert_eq!(broker.state(), State::Empty);
}

#[test]
fn a_member_that_missed_one_reply_carries_on_and_any_other_epoch_is_fenced() {
    let mut broker = Broker::start();
    let (a, b) = mid_handover(&mut broker);
    let kept = a.assignment.unwrap();
    let lost = broker.beat(owning("a", a.epoch, &kept));
    assert_eq!(broker.beat(owning("a", a.epoch, &kept)), lost);

    let all = broker.partitions("orders");
    for fenced in [owning("a", a.epoch, &all), beat("a", a.epoch), beat("a", b.epoch + 1), owning("a", 1, &kept)] {
        assert_eq!(broker.refusal(fenced), Refusal::FencedEpoch);
    }
}

#[test]
fn a_known_member_rejoins_with_epoch_zero() {
    let mut broker = Broker::start();
    let (a, b) = mid_handover(&mut broker);
    let again = broker.beat(subscribe("a", &["orders"]));
    assert_eq!((again.epoch, again.assignment), (b.epoch, a.assignment));
}

#[test]
fn a_static_member_gets_its_partitions_back_without_a_new_epoch() {
    let mut broker = Broker::start();
    let as_node = |beat| with_instance("node", beat);
    broker.beat(as_node(subscribe("a", &["orders"])));
    let b = broker.beat(subscribe("b", &["orders"]));
    let before = broker.settle();
    assert_eq!(broker.refusal(as_node(subscribe("a2", &["orders"]))), Refusal::UnreleasedInstance);

    broker.beat(as_node(beat("a", ConsumerHeartbeat::STEP_OUT)));
    broker.restart();
    let back = broker.beat(as_node(subscribe("a2", &["orders"])));

    assert_eq!((back.epoch, back.assignment.as_ref()), (b.epoch, Some(&before[0])));
    assert_eq!(broker.refusal(as_node(beat("a", b.epoch))), Refusal::FencedInstance);
    assert_eq!(broker.state(), State::Stable);
}

#[test]
fn assignments_follow_topics_as_they_come_grow_and_go() {
    let mut broker = Broker::start();
    broker.beat(subscribe("a", &["later"]));
    broker.set_topic("later", 2);
    assert_eq!(broker.settle(), [broker.partitions("later")]);
    broker.restart();
    broker.set_topic("later", 5);
    assert_eq!(broker.settle(), [broker.partitions("later")]);

    let stored = broker.log.len();
    broker.set_topic("unrelated", 1);
    assert_eq!(broker.log.len(), stored);
    broker.delete_topic("later");
    assert_eq!(sizes(&broker.settle()), [0]);
}

#[test]
fn an_expression_matches_whole_names_now_and_later() {
    let mut broker = Broker::start();
    broker.set_topic("reorders", 1);
    broker.set_topic("orders_us", 1);
    let a = broker.beat(matching("a", r"orders|\Qorders.\E\w+"));
    assert_eq!(a.assignment, Some(broker.partitions("orders")));
    broker.restart();
    broker.set_topic("orders.eu", 2);
    assert_eq!(sizes(&broker.settle()), [8]);

    let epoch = broker.describe().epoch;
    broker.beat(ConsumerHeartbeat { regex: Some("".into()), ..beat("a", epoch) });
    assert_eq!(sizes(&broker.settle()), [0]);
}

#[test]
fn only_a_short_expression_may_use_unicode() {
    let mut broker = Broker::start();
    let padded = |text: &str, length| format!("{text}|{}", "z".repeat(length - text.len() - 1));
    for text in [r"\pL+", r"(?u)\w+", r"(?iu:\pL)+", "(?x)( # a comment\n?u:\\pL)+"] {
        broker.beat(matching("a", &padded(text, limits::MAX_UNICODE_REGEX_BYTES)));
        assert_eq!(sizes(&broker.settle()), [6], "{text}");
        let long = matching("a", &padded(text, limits::MAX_UNICODE_REGEX_BYTES + 1));
        assert!(matches!(broker.refusal(long), Refusal::InvalidRegex(_)), "{text}");
    }
    broker.beat(matching("a", &padded(r"(?i)(\w+-?us)|ORDERS", 2 * limits::MAX_UNICODE_REGEX_BYTES)));
    assert_eq!(sizes(&broker.settle()), [6]);
}

#[test]
fn expressions_that_nobody_uses_any_more_make_room_for_new_ones() {
    let mut broker = Broker::start();
    (0..=limits::MAX_REGEXES).for_each(|n| _ = broker.beat(matching("a", &format!("orders|{n}"))));
    assert_eq!(sizes(&broker.settle()), [6]);
}

#[test]
fn a_bad_heartbeat_is_refused_and_creates_no_group() {
    let mut broker = Broker::start();
    let good = subscribe("a", &["orders"]);
    let invalid = [
        subscribe("", &["orders"]),
        beat("a", -3),
        beat("a", ConsumerHeartbeat::STEP_OUT),
        with_instance("", good.clone()),
        ConsumerHeartbeat { topics: None, ..good.clone() },
        ConsumerHeartbeat { rebalance_timeout: None, ..good.clone() },
        ConsumerHeartbeat { owned: Some(broker.partitions("orders")), ..good.clone() },
    ];
    for beat in invalid {
        assert!(matches!(broker.refusal(beat), Refusal::Invalid(_)));
    }
    for regex in ["(", "a)(b", "a\\", "(a{999}){999}", &"a".repeat(limits::MAX_REGEX_BYTES + 1)] {
        assert!(matches!(broker.refusal(matching("a", regex)), Refusal::InvalidRegex(_)), "{regex}");
    }
    assert_eq!(
        broker.refusal(ConsumerHeartbeat { assignor: Some("best".into()), ..good }),
        Refusal::UnsupportedAssignor
    );
    assert_eq!(broker.refusal(beat("a", 3)), Refusal::GroupNotFound);
    assert_eq!(broker.refusal(Action::Describe), Refusal::GroupNotFound);
}

#[test]
fn an_older_client_is_given_a_member_id() {
    let mut broker = Broker::start();
    let joined = broker.beat(ConsumerHeartbeat { names_itself: false, ..subscribe("", &["orders"]) });
    assert!(!joined.member.is_empty());
    assert_eq!(broker.beat(beat(&joined.member, joined.epoch)).epoch, joined.epoch);
}

#[test]
fn uniform_is_even_and_moves_only_what_it_must() {
    let mut broker = Broker::start();
    broker.set_topic("wide", 994);
    (0..100).for_each(|n| _ = broker.beat(subscribe(&format!("m{n:02}"), &["orders", "wide"])));
    let before = broker.settle();
    assert_eq!(sizes(&before), [10; 100]);
    let contains = |all: &[Partition], some: &[Partition]| some.iter().all(|partition| all.contains(partition));

    broker.beat(subscribe("z", &["orders", "wide"]));
    let joined = broker.settle();
    assert_eq!(joined[100].len(), 9);
    assert!(before.iter().zip(&joined).all(|(before, after)| after.len() >= 9 && contains(before, after)));

    broker.beat(beat("m00", ConsumerHeartbeat::LEAVE));
    assert!(
        joined[1..].iter().zip(broker.settle()).all(|(before, after)| after.len() == 10 && contains(&after, before))
    );
}

#[test]
fn uniform_evens_out_members_with_different_subscriptions() {
    let mut broker = Broker::start();
    broker.set_topic("refunds", 6);
    broker.beat(subscribe("a", &["orders", "refunds"]));
    broker.beat(subscribe("b", &["orders"]));
    broker.beat(subscribe("c", &["refunds"]));
    let shares = broker.settle();
    let sizes = sizes(&shares);
    assert!(sizes.iter().sum::<usize>() == 12 && sizes.iter().all(|size| size.abs_diff(sizes[0]) <= 1), "{sizes:?}");
    assert!(shares[1].iter().all(|partition| broker.partitions("orders").contains(partition)));
}

#[test]
fn range_splits_topics_of_one_size_alike() {
    let mut broker = Broker::start();
    broker.set_topic("refunds", 6);
    for member in ["a", "b", "c", "d"] {
        broker.beat(ConsumerHeartbeat { assignor: Some("range".into()), ..subscribe(member, &["orders", "refunds"]) });
    }
    let indexes: Vec<Vec<_>> = broker.settle().iter().map(|share| share.iter().map(|p| p.index).collect()).collect();
    assert_eq!(indexes, [&[0, 1, 0, 1][..], &[2, 3, 2, 3], &[4, 4], &[5, 5]]);
    assert_eq!(&*broker.describe().assignor, "range");
}

#[test]
fn a_commit_from_an_older_epoch_counts_only_for_partitions_held_since_then() {
    let mut broker = Broker::start();
    let (a, b) = mid_handover(&mut broker);
    let by_a = |epoch, partition| commit(caller("a", epoch), "orders", partition, 1);
    assert_eq!(broker.ask(by_a(a.epoch, 5)), accepted());
    broker.settle();
    assert_eq!(broker.ask(by_a(a.epoch, 0)), accepted());
    assert_eq!(broker.refusal(by_a(a.epoch, 5)), Refusal::StaleEpoch);
    assert_eq!(broker.refusal(by_a(b.epoch + 1, 0)), Refusal::StaleEpoch);
    assert_eq!(broker.refusal(Commit { knows_member_epochs: false, ..by_a(b.epoch, 0) }), Refusal::RequestTooOld);
    assert_eq!(broker.refusal(commit(Caller::outsider(), "orders", 0, 1)), Refusal::UnknownMember);
    let fetch = Action::FetchOffsets { caller: Some(caller("a", a.epoch)), topics: None };
    assert_eq!(broker.refusal(fetch), Refusal::StaleEpoch);

    broker.beat(beat("b", ConsumerHeartbeat::LEAVE));
    broker.settle();
    assert_eq!(broker.refusal(by_a(a.epoch, 5)), Refusal::StaleEpoch);
}
