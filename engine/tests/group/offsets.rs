//! Committed offsets, and the life of a group that has nothing else.

use std::time::Duration;

use millrun_engine::group::*;
use uuid::Uuid;

use crate::broker::Broker;
use crate::messages::*;

const DAY: Duration = Duration::from_hours(24);

fn seek(topic: &str, partition: i32, offset: i64) -> Commit {
    commit(Caller::outsider(), topic, partition, offset)
}

fn first_of(topic: &str) -> Vec<(TopicKey, Vec<i32>)> {
    vec![(TopicKey::Name(topic.into()), vec![0])]
}

fn stored(broker: &mut Broker, topic: &str) -> Option<Committed> {
    match broker.ask(Action::FetchOffsets { caller: None, topics: Some(first_of(topic)) }) {
        Answer::Offsets(topics) => topics[0].partitions[0].1.clone(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn many_commits_compact_to_the_last() {
    let mut broker = Broker::start();
    (0..100).for_each(|offset| assert_eq!(broker.ask(seek("orders", 0, offset)), accepted()));
    let last = NewOffset { partition: 0, offset: 3, leader_epoch: 9, metadata: Some("note".into()) };
    broker.ask(Commit {
        topics: vec![(TopicKey::Id(broker.partitions("orders")[0].topic), vec![last])],
        ..seek("", 0, 0)
    });
    broker.compact(broker.log.len());
    broker.restart();

    let expected =
        Committed { offset: 3, leader_epoch: 9, metadata: Some("note".into()), time: broker.now, expires: None };
    assert_eq!((broker.log.len(), stored(&mut broker, "orders")), (1, Some(expected)));
}

#[test]
fn each_partition_of_a_commit_has_its_own_outcome() {
    let mut broker = Broker::start();
    let mut mixed = seek("orders", 0, 1);
    mixed.topics.extend(
        [seek("orders", 6, 1), seek("orders", -1, 1), seek("nowhere", 0, 1)].into_iter().flat_map(|c| c.topics),
    );
    let metadata = Some("x".repeat(limits::MAX_OFFSET_METADATA_BYTES + 1).into());
    let wordy = vec![NewOffset { partition: 1, offset: 1, leader_epoch: 0, metadata }];
    mixed.topics.extend([(TopicKey::Id(Uuid::max()), wordy.clone()), (TopicKey::Name("orders".into()), wordy)]);

    let mut outcomes = vec![Ok(())];
    outcomes.extend(vec![Err(Refusal::UnknownPartition); 3]);
    outcomes.extend([Err(Refusal::UnknownTopicId), Err(Refusal::MetadataTooLarge)]);
    assert_eq!(broker.ask(mixed), Answer::Outcomes(outcomes));
    assert_eq!(broker.describe().offsets[0].partitions.len(), 1);
}

#[test]
fn only_the_current_generation_commits_to_a_classic_group_with_members() {
    let mut broker = Broker::start();
    let by = |member: &str, epoch| commit(caller(member, epoch), "orders", 0, 1);
    assert_eq!(broker.refusal(by("a", 1)), Refusal::GroupNotFound);
    assert_eq!(broker.refusal(Commit { knows_member_epochs: false, ..by("a", 1) }), Refusal::IllegalGeneration);
    let [member] = broker.form([join("")]);
    assert_eq!(broker.refusal(by(&member.member, 0)), Refusal::IllegalGeneration);
    assert_eq!(broker.refusal(by("stranger", 1)), Refusal::UnknownMember);
    assert_eq!(broker.refusal(seek("orders", 0, 1)), Refusal::UnknownMember);
    assert_eq!(broker.ask(by(&member.member, 1)), accepted());
}

#[test]
fn offsets_go_with_their_topic_even_if_a_crash_comes_between() {
    for crashes in [false, true] {
        let mut broker = Broker::start();
        broker.ask(seek("orders", 0, 1));
        if crashes {
            broker.delete_topic_unannounced("orders");
            broker.restart();
        } else {
            broker.delete_topic("orders");
        }
        broker.set_topic("orders", 6);
        assert_eq!(stored(&mut broker, "orders"), None);
        broker.compact(broker.log.len());
        assert!(broker.log.is_empty());
    }
}

#[test]
fn offsets_are_deleted_only_for_topics_that_no_member_reads() {
    for is_classic in [false, true] {
        let mut broker = Broker::start();
        assert_eq!(broker.refusal(Action::DeleteOffsets(first_of("orders"))), Refusal::GroupNotFound);
        broker.set_topic("old", 1);
        broker.ask(seek("old", 0, 1));
        if is_classic {
            broker.form([join("")]);
        } else {
            broker.beat(subscribe("a", &["orders"]));
        }
        assert_eq!(broker.refusal(Action::DeleteOffsets(first_of("orders"))), Refusal::SubscribedToTopic);
        assert_eq!(broker.ask(Action::DeleteOffsets(first_of("old"))), accepted());
        broker.restart();
        assert_eq!(stored(&mut broker, "old"), None);
    }
}

#[test]
fn offsets_last_while_they_are_read_and_a_week_after_the_last_member_leaves() {
    let mut broker = Broker::start();
    broker.set_topic("old", 1);
    broker.ask(seek("old", 0, 1));
    broker.ask(seek("orders", 0, 1));
    let [member] = broker.form([Join { session_timeout: Duration::from_mins(30), ..join("") }]);
    for _ in 0..8 * 72 {
        broker.pass(DAY / 72);
        broker.ask(heartbeat(&member));
    }
    assert_eq!(stored(&mut broker, "old"), None);

    broker.ask(leave(&member.member));
    broker.pass(6 * DAY);
    broker.restart();
    broker.pass(DAY - Duration::from_secs(1));
    assert!(stored(&mut broker, "orders").is_some());
    broker.pass(Duration::from_mins(10));
    assert_eq!(broker.refusal(Action::Describe), Refusal::GroupNotFound);
    assert!(!broker.has_deadline());
}

#[test]
fn a_client_may_choose_its_own_retention() {
    let mut broker = Broker::start();
    broker.ask(Commit { retention: Some(9 * DAY), ..seek("orders", 0, 1) });
    broker.pass(8 * DAY);
    assert!(stored(&mut broker, "orders").is_some());
    broker.pass(DAY);
    assert_eq!(stored(&mut broker, "orders"), None);
}

#[test]
fn a_deleted_group_takes_its_offsets_and_stays_deleted() {
    let mut broker = Broker::start();
    broker.ask(seek("orders", 0, 1));
    let (description, all) = (broker.describe(), broker.request(Request::DescribeAll));
    assert_eq!(broker.answer(all), Some(Answer::Descriptions(vec![description])));

    assert_eq!(broker.ask(Action::Delete), Answer::Done);
    broker.restart();

    assert_eq!(stored(&mut broker, "orders"), None);
    assert_eq!(broker.refusal(Action::Delete), Refusal::GroupNotFound);
    let list = broker.request(Request::List);
    assert_eq!(broker.answer(list), Some(Answer::Summaries(Vec::new())));
}

#[test]
fn a_full_coordinator_refuses_new_groups_and_serves_the_rest() {
    let mut broker = Broker::start();
    let commit_to = |broker: &mut Broker, n: usize| {
        let request = broker.request(Request::Group(n.to_string().into(), Action::Commit(seek("orders", 0, 1))));
        broker.answer(request).unwrap()
    };
    (0..limits::MAX_GROUPS).for_each(|n| assert_eq!(commit_to(&mut broker, n), accepted()));
    assert_eq!(broker.refusal(join("")), Refusal::OverLimit("groups"));
    assert_eq!(commit_to(&mut broker, 0), accepted());
}
