//! The classic protocol.

use std::time::Duration;

use millrun_engine::group::*;

use crate::broker::Broker;
use crate::messages::*;

fn refused(refusal: Refusal) -> Option<Answer> {
    Some(Answer::Refused(refusal))
}

fn instance_of(joined: &Joined) -> &str {
    joined.member.split('-').next().unwrap()
}

#[test]
fn the_first_rebalance_waits_while_members_keep_arriving() {
    let mut broker = Broker::start();
    let first = broker.send(join(""));
    broker.pass_seconds(2);
    let second = broker.send(join(""));
    broker.pass_seconds(2);
    assert_eq!(broker.answer(first), None);
    broker.pass_seconds(1);

    let members = [broker.joined(first), broker.joined(second)];
    assert!(members.iter().all(|joined| joined.epoch == 1 && joined.leader == members[0].leader));
    assert!(members.iter().all(|j| j.members.len() == if j.member == j.leader { 2 } else { 0 }));
}

#[test]
fn a_stream_of_arrivals_cannot_put_the_first_rebalance_off_for_ever() {
    let mut broker = Broker::start();
    let first = broker.send(join(""));
    for _ in 0..30 {
        broker.send(join(""));
        broker.pass_seconds(2);
    }
    assert_eq!(broker.joined(first).epoch, 1);
}

#[test]
fn a_follower_waits_for_the_leader_and_any_bytes_pass_through() {
    let mut broker = Broker::start();
    let worker =
        Join { protocol_type: "connect".into(), protocols: protocols(&["sessioned"], b"\xff\0odd"), ..join("") };
    let [leader, follower] = broker.gather([worker.clone(), worker]);
    assert!(leader.members.iter().all(|member| *member.metadata == *b"\xff\0odd"));
    let waiting = broker.send(sync(&follower, vec![(follower.member.clone(), b"mine"[..].into())]));
    assert_eq!(broker.answer(waiting), None);

    broker.ask(sync(&leader, vec![(follower.member.clone(), b"\xfetask"[..].into())]));

    let task =
        Synced { protocol_type: "connect".into(), protocol: "sessioned".into(), assignment: b"\xfetask"[..].into() };
    assert_eq!(broker.answer(waiting), Some(Answer::Synced(task)));
    assert_eq!(broker.state(), State::Stable);
}

#[test]
fn a_newer_client_is_given_its_id_first_and_an_unused_id_lapses() {
    let mut broker = Broker::start();
    let [used, unused] = [(); 2].map(|()| match broker.refusal(Join { can_retry_with_id: true, ..join("") }) {
        Refusal::MemberIdRequired(id) => id,
        other => panic!("{other:?}"),
    });
    assert_eq!(broker.form([join(&used)])[0].member, used);
    broker.pass_seconds(7);
    assert_eq!(broker.refusal(join(&unused)), Refusal::UnknownMember);
}

#[test]
fn a_newcomer_makes_the_others_rejoin_and_they_may_commit_first() {
    let mut broker = Broker::start();
    let [old] = broker.form([join("")]);
    let newcomer = broker.send(join(""));
    assert_eq!(broker.refusal(heartbeat(&old)), Refusal::Rebalancing);
    assert_eq!(broker.ask(commit(caller(&old.member, 1), "orders", 0, 5)), accepted());

    let (old, new) = (broker.join(join(&old.member)), broker.joined(newcomer));

    assert_eq!(broker.refusal(commit(caller(&old.member, 2), "orders", 0, 6)), Refusal::Rebalancing);
    assert_eq!((old.epoch, &old.leader), (2, &old.member));
    assert_eq!((broker.collect(&old).len(), broker.collect(&new).len()), (3, 3));
}

#[test]
fn a_follower_causes_a_rebalance_only_by_changing_its_metadata() {
    let mut broker = Broker::start();
    let [leader, follower] = broker.form([join(""), join("")]);
    assert_eq!(broker.join(join(&follower.member)), follower);
    assert_eq!(broker.state(), State::Stable);

    // A cooperative member does this to say that it has given partitions up.
    broker.send(Join { protocols: protocols(&["range"], &subscription(&[1])), ..join(&follower.member) });
    let members = broker.join(join(&leader.member)).members;
    assert!(members.iter().any(|member| *member.metadata == subscription(&[1])));
}

#[test]
fn the_protocol_is_the_favourite_among_those_that_all_offer() {
    let mut broker = Broker::start();
    let offering = |names| Join { protocols: protocols(names, b""), ..join("") };
    let members = broker.form([offering(&["new", "b", "a"]), offering(&["b", "a"]), offering(&["new", "a", "b", "a"])]);
    assert_eq!(&*members[0].protocol, "b");
    assert_eq!(broker.refusal(offering(&["new"])), Refusal::InconsistentProtocol);
}

#[test]
fn a_silent_member_is_removed_when_its_session_ends() {
    let mut broker = Broker::start();
    let [silent, alive] = broker.form([join(""), join("")]);
    broker.pass_seconds(9);
    assert_eq!(broker.ask(heartbeat(&alive)), Answer::Done);
    broker.pass_seconds(1);
    assert_eq!(broker.refusal(heartbeat(&alive)), Refusal::Rebalancing);
    assert_eq!(broker.refusal(heartbeat(&silent)), Refusal::UnknownMember);
    assert_eq!(broker.join(join(&alive.member)).leader, alive.member);
}

fn heartbeat_for_a_minute(broker: &mut Broker, member: &Joined) {
    for _ in 0..12 {
        assert_ne!(broker.ask(heartbeat(member)), Answer::Refused(Refusal::UnknownMember));
        broker.pass_seconds(5);
    }
}

#[test]
fn a_member_that_only_heartbeats_is_removed_at_the_rebalance_timeout() {
    let mut broker = Broker::start();
    let [stuck] = broker.form([join("")]);
    let newcomer = broker.send(join(""));
    heartbeat_for_a_minute(&mut broker, &stuck);
    assert_eq!(broker.joined(newcomer).members.len(), 1);
}

#[test]
fn a_leader_that_never_assigns_is_removed() {
    let mut broker = Broker::start();
    let [leader, follower] = broker.gather([join(""), join("")]);
    let waiting = broker.send(sync(&follower, Vec::new()));
    heartbeat_for_a_minute(&mut broker, &leader);
    assert_eq!(broker.answer(waiting), refused(Refusal::Rebalancing));
    assert_eq!(broker.join(join(&follower.member)).leader, follower.member);
}

#[test]
fn a_join_that_is_repeated_or_abandoned_is_still_answered() {
    let mut broker = Broker::start();
    let [leader, _] = broker.form([join(""), join("")]);
    let (first, second) = (broker.send(join(&leader.member)), broker.send(join(&leader.member)));
    assert_eq!(broker.ask(leave(&leader.member)), accepted());
    assert_eq!(broker.answer(first), refused(Refusal::Rebalancing));
    assert_eq!(broker.answer(second), refused(Refusal::UnknownMember));
}

#[test]
fn a_static_member_that_restarts_in_a_stable_group_causes_no_rebalance() {
    let mut broker = Broker::start();
    let [leader, follower] = broker.form([static_join("", "a"), static_join("", "b")]);
    let (instance, partitions) = (instance_of(&leader), broker.collect(&leader));

    let back = broker.join(static_join("", instance));
    assert!(back.skip_assignment && back.leader == back.member && back.epoch == leader.epoch);
    broker.restart();

    assert_eq!(broker.collect(&back), partitions);
    assert_eq!(broker.ask(heartbeat(&follower)), Answer::Done);
    assert_eq!(broker.refusal(static_join(&leader.member, instance)), Refusal::FencedInstance);
    let older = broker.join(Join { can_skip_assignment: false, ..static_join("", instance) });
    assert!(!older.skip_assignment && older.leader != older.member && older.members.is_empty());
}

#[test]
fn a_static_member_that_restarts_during_a_rebalance_restarts_it_and_fences_its_old_id() {
    let mut broker = Broker::start();
    let [leader, follower] = broker.gather([static_join("", "a"), static_join("", "b")]);
    let waiting = broker.send(sync(&follower, Vec::new()));

    let back = broker.send(static_join("", instance_of(&follower)));

    assert_eq!(broker.answer(waiting), refused(Refusal::FencedInstance));
    assert_eq!(broker.refusal(sync(&leader, Vec::new())), Refusal::Rebalancing);
    broker.join(static_join(&leader.member, instance_of(&leader)));
    assert_eq!(broker.joined(back).epoch, 2);
}

#[test]
fn a_crash_in_mid_rebalance_does_not_fence_a_static_members_new_id() {
    let mut broker = Broker::start();
    broker.form([static_join("", "a")]);
    broker.send(join(""));
    let back = broker.join(static_join("", "a"));
    broker.restart();
    assert_eq!(broker.join(static_join(&back.member, "a")).member, back.member);
}

#[test]
fn an_operator_removes_a_static_member_by_its_instance_id() {
    let mut broker = Broker::start();
    broker.form([static_join("", "a")]);
    let leavers = vec![identity("other", Some("a")), identity("", Some("b")), identity("", Some("a"))];
    let outcomes = vec![Err(Refusal::FencedInstance), Err(Refusal::UnknownMember), Ok(())];
    assert_eq!(broker.ask(Action::Leave(leavers)), Answer::Outcomes(outcomes));
    broker.restart();
    assert_eq!(broker.state(), State::Empty);
}

#[test]
fn a_stable_group_outlives_a_restart_however_long_it_takes() {
    let mut broker = Broker::start();
    let [leader, _] = broker.form([join(""), join("")]);
    let before = broker.describe();
    assert_eq!(before.members.iter().map(|member| flatten(&member.assigned).len()).sum::<usize>(), 6);
    broker.now = broker.now + Duration::from_hours(1);
    broker.restart();
    broker.pass_seconds(9);
    assert_eq!(broker.ask(heartbeat(&leader)), Answer::Done);
    assert_eq!(broker.describe(), before);
    broker.pass_seconds(1);
    assert_eq!(broker.describe().members.len(), 1);
}

#[test]
fn a_bad_request_is_refused_and_changes_nothing() {
    let mut broker = Broker::start();
    let [member] = broker.form([join("")]);
    let before = broker.describe();
    let huge = vec![0; limits::MAX_MEMBER_BYTES];
    let joins = [
        (join("stranger"), Refusal::UnknownMember),
        (Join { session_timeout: Duration::from_secs(5), ..join("") }, Refusal::InvalidSessionTimeout),
        (Join { session_timeout: Duration::from_mins(31), ..join("") }, Refusal::InvalidSessionTimeout),
        (Join { protocol_type: "connect".into(), ..join("") }, Refusal::InconsistentProtocol),
        (Join { protocols: Vec::new(), ..join("") }, Refusal::InconsistentProtocol),
        (Join { protocols: protocols(&["range"], &huge), ..join("") }, Refusal::OverLimit("a member's metadata")),
        (static_join("", &"x".repeat(limits::MAX_NAME_BYTES + 1)), Refusal::OverLimit("the length of a name")),
    ];
    for (join, refusal) in joins {
        assert_eq!(broker.refusal(join), refusal);
    }
    let other_protocol = SyncRequest { protocol: Some("sticky".into()), ..sync(&member, Vec::new()) };
    assert_eq!(broker.refusal(other_protocol), Refusal::InconsistentProtocol);
    assert_eq!(broker.refusal(Action::Heartbeat(caller(&member.member, 0))), Refusal::IllegalGeneration);
    assert_eq!(broker.refusal(leave("stranger")), Refusal::UnknownMember);
    assert_eq!(broker.refusal(Action::Delete), Refusal::GroupNotEmpty);
    let nameless = broker.request(Request::Group("".into(), Action::Join(join("").into())));
    assert_eq!(broker.answer(nameless), refused(Refusal::InvalidGroupId));
    assert_eq!(broker.describe(), before);
}

#[test]
fn a_full_group_refuses_newcomers() {
    let mut broker = Broker::start();
    (0..limits::MAX_MEMBERS).for_each(|_| _ = broker.send(join("")));
    assert_eq!(broker.refusal(join("")), Refusal::GroupFull);
    broker.pass_seconds(3);
    assert!(broker.unanswered.is_empty());
}
