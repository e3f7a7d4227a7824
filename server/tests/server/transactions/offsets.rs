//! A group's offsets inside a transaction.

use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::OffsetFetchRequest;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use millrun_engine::batch::Outcome::{Abort, Commit};

use super::client::Protocol::Explicit;
use super::client::{BOTH, answer, scene};
use crate::requests::text;

#[test]
fn offsets_are_unstable_until_the_transaction_ends_and_count_only_if_it_commits() {
    for protocol in BOTH {
        let (_broker, mut client, topic, mut writer) = scene(protocol);
        for (before, offset, outcome, after) in
            [(-1, 3, Abort, -1), (-1, 5, Commit, 5), (5, 7, Abort, 5), (5, 2, Commit, 2)]
        {
            writer.stage(&mut client, &writer.offset_request("g", &topic, offset)).unwrap();
            assert_eq!(client.group_offset("g", &topic, false), Ok(before));
            assert_eq!(client.group_offset("g", &topic, true), Err(UnstableOffsetCommit));
            writer.end(&mut client, outcome).unwrap();
            assert_eq!(client.group_offset("g", &topic, true), Ok(after));
        }
    }
}

#[test]
fn a_request_for_all_of_a_groups_offsets_says_which_are_unstable() {
    let (_broker, mut client, topic, writer) = scene(Explicit);
    (0..2).for_each(|partition| _ = client.call(8, &topic.commit("g", partition, 4)));
    writer.stage(&mut client, &writer.offset_request("g", &topic, 9)).unwrap();
    let all = OffsetFetchRequestGroup::default().with_group_id(text("g")).with_topics(None);
    for version in 8..=10 {
        let request = OffsetFetchRequest::default().with_groups(vec![all.clone()]).with_require_stable(true);
        let mut found = client.call(version, &request).groups.remove(0).topics.remove(0).partitions;
        found.sort_by_key(|one| one.partition_index);
        let found: Vec<_> = found.iter().map(|one| (answer(one.error_code), one.committed_offset)).collect();
        assert_eq!(found, [(Err(UnstableOffsetCommit), -1), (Ok(()), 4)]);
    }
}

#[test]
fn offsets_for_a_group_that_was_not_added_are_refused() {
    let (_broker, mut client, topic, mut writer) = scene(Explicit);
    writer.write(&mut client, &topic, 0, "v");
    let request = writer.offset_request("g", &topic, 1);
    assert_eq!(
        [3, 4].map(|version| client.stage(version, &request)),
        [Err(InvalidTxnState), Err(TransactionAbortable)]
    );
    writer.end(&mut client, Commit).unwrap();
    assert_eq!(client.group_offset("g", &topic, true), Ok(-1));
}

#[test]
fn a_member_that_has_lost_its_place_cannot_commit_through_a_producer() {
    for protocol in BOTH {
        let (_broker, mut client, topic, mut writer) = scene(protocol);
        let joined = client.join(5, "g", "", Some("static"));
        client.sync(3, "g", &joined);
        let (member, generation) = (joined.member_id.as_str(), joined.generation_id);
        for (offset, member, instance, generation, expected) in [
            (1, member, Some("static"), generation, Ok(())),
            (2, member, None, generation + 1, Err(IllegalGeneration)),
            (3, "stranger", None, generation, Err(UnknownMemberId)),
            (4, "replaced", Some("static"), generation, Err(FencedInstanceId)),
        ] {
            let request = writer.offset_request("g", &topic, offset).with_member_id(text(member));
            let request = request.with_group_instance_id(instance.map(text));
            assert_eq!(writer.stage(&mut client, &request.with_generation_id_or_member_epoch(generation)), expected);
        }
        writer.end(&mut client, Commit).unwrap();
        assert_eq!(client.group_offset("g", &topic, true), Ok(1));
    }
}
