//! Groups that change protocol, and members of both in one group.

use millrun_engine::group::*;

use crate::broker::Broker;
use crate::messages::*;

#[test]
fn a_cooperative_member_hands_partitions_to_a_new_style_one_and_takes_them_back() {
    let mut broker = Broker::start();
    let [old] = broker.form([join("")]);
    let rejoin = |owned: &[i32]| Join { protocols: protocols(&["range"], &subscription(owned)), ..join(&old.member) };
    let new = broker.beat(subscribe("new", &["orders"]));
    assert_eq!((new.assignment, broker.describe().summary.kind), (Some(Vec::new()), Kind::Consumer));
    assert_eq!(broker.refusal(heartbeat(&old)), Refusal::Rebalancing);

    let revoking = broker.join(rejoin(&[0, 1, 2, 3, 4, 5]));
    assert_eq!(broker.collect(&revoking), [0, 1, 2]);
    assert_eq!(broker.beat(beat("new", new.epoch)).assignment, None);
    let settled = broker.join(rejoin(&[0, 1, 2]));
    assert_eq!(broker.collect(&settled), [0, 1, 2]);
    assert_eq!(broker.beat(beat("new", new.epoch)).assignment.unwrap(), broker.partitions("orders")[3..]);
    assert_eq!(broker.ask(heartbeat(&settled)), Answer::Done);

    broker.beat(beat("new", ConsumerHeartbeat::LEAVE));
    broker.restart();
    assert_eq!(broker.describe().summary.kind, Kind::Classic);
    assert_eq!(broker.refusal(heartbeat(&settled)), Refusal::Rebalancing);
    let leader = broker.join(rejoin(&[0, 1, 2]));
    assert_eq!(broker.collect(&leader).len(), 6);
}

#[test]
fn a_static_member_changes_protocol_and_keeps_its_partitions() {
    let mut broker = Broker::start();
    broker.form([static_join("", "node")]);
    let upgraded = broker.beat(with_instance("node", subscribe("new", &["orders"])));
    assert_eq!(upgraded.assignment, Some(broker.partitions("orders")));
    assert_eq!(broker.describe().members.len(), 1);
}

#[test]
fn an_empty_group_changes_protocol_and_keeps_its_offsets() {
    let mut broker = Broker::start();
    let first = broker.beat(subscribe("a", &["orders"]));
    broker.ask(commit(caller("a", first.epoch), "orders", 0, 7));
    broker.beat(beat("a", ConsumerHeartbeat::LEAVE));
    assert_eq!(broker.refusal(join("stranger")), Refusal::UnknownMember);
    broker.form([Join { protocol_type: "connect".into(), ..join("") }]);
    assert_eq!(broker.describe().offsets.len(), 1);
}

#[test]
fn a_group_whose_bytes_would_be_misread_or_lost_is_not_upgraded() {
    let with_user_data = [&assignment(&[])[..18], &[0, 0, 0, 1, 42]].concat();
    let cases = [
        (Join { protocol_type: "connect".into(), ..join("") }, assignment(&[])),
        (Join { protocols: protocols(&["range"], b"\0\0\x7f\xff\xff\xff"), ..join("") }, assignment(&[])),
        (join(""), b"\0"[..].into()),
        (join(""), with_user_data.into()),
    ];
    for (join, assignment) in cases {
        let mut broker = Broker::start();
        let [member] = broker.gather([join]);
        broker.ask(sync(&member, vec![(member.member.clone(), assignment)]));
        assert!(matches!(broker.refusal(subscribe("new", &["orders"])), Refusal::CannotUpgrade(_)));
        assert_eq!(broker.refusal(beat("new", 1)), Refusal::OtherKind(Kind::Classic));
        assert_eq!(broker.ask(heartbeat(&member)), Answer::Done);
    }
}
