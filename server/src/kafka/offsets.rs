//! Questions about where a partition's offsets stand, and moving its first one.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_response::{DeleteRecordsPartitionResult, DeleteRecordsTopicResult};
use kafka_protocol::messages::list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse};
use kafka_protocol::messages::offset_for_leader_epoch_response::{EpochEndOffset, OffsetForLeaderTopicResult};
use kafka_protocol::messages::{
    DeleteRecordsRequest, DeleteRecordsResponse, ListOffsetsRequest, ListOffsetsResponse, OffsetForLeaderEpochRequest,
    OffsetForLeaderEpochResponse,
};
use millrun_engine::access::Action;
use millrun_engine::catalog::Catalog;
use millrun_engine::log::{Isolation, LogId};
use millrun_engine::{ReadError, Seek, Stopped};
use rustc_hash::FxHashMap;

use super::errors::{check_epoch, read_error};
use super::{Call, LEADER_EPOCH};

pub(super) fn find_log(
    call: &Call,
    action: Action,
    catalog: &Catalog,
    topic: &str,
    partition: i32,
) -> Result<LogId, ResponseError> {
    call.pass.topic(action, catalog, topic)?.log(partition).ok_or(ResponseError::UnknownTopicOrPartition)
}

pub(super) fn isolation(level: i8) -> Isolation {
    if level == 0 { Isolation::Uncommitted } else { Isolation::Committed }
}

/// Puts the questions that have not been refused already to the engine, and yields an outcome for each in turn.
pub(super) async fn ask_logs<Q, A>(
    questions: Vec<Result<Q, ResponseError>>,
    ask: impl AsyncFnOnce(Vec<Q>) -> Result<Vec<Result<A, ReadError>>, Stopped>,
) -> impl FnMut() -> Result<A, ResponseError> {
    let mut refusals =
        questions.iter().map(|question| question.as_ref().err().copied()).collect::<Vec<_>>().into_iter();
    let mut answers = ask(questions.into_iter().flatten().collect()).await.unwrap_or_default().into_iter();
    move || match refusals.next().flatten() {
        Some(refusal) => Err(refusal),
        // An engine that has stopped answers nothing.
        None => answers.next().ok_or(ResponseError::NotLeaderOrFollower)?.map_err(|error| read_error(&error)),
    }
}

/// The meaning of a timestamp in ListOffsets.
fn seek_for(timestamp: i64, version: i16) -> Result<Seek, ResponseError> {
    Ok(match (timestamp, version) {
        (0.., _) => Seek::Time(timestamp),
        (-1, _) => Seek::End,
        (-2, _) | (-4, 8..) => Seek::Start,
        (-3, 7..) => Seek::Newest,
        // These ask about tiered storage, which has no records here.
        (-5, 9..) | (-6, 11..) => Seek::Offset(u64::MAX),
        _ => return Err(ResponseError::UnsupportedVersion),
    })
}

pub(super) async fn list_offsets(call: &Call, request: ListOffsetsRequest) -> ListOffsetsResponse {
    let catalog = call.engine.catalog();
    let asked = || {
        request.topics.iter().flat_map(|topic| topic.partitions.iter().map(move |partition| (&topic.name, partition)))
    };
    let mut mentions = FxHashMap::<_, u32>::default();
    asked().for_each(|(topic, asked)| *mentions.entry((topic, asked.partition_index)).or_default() += 1);
    let seeks = asked().map(|(topic, asked)| {
        if mentions[&(topic, asked.partition_index)] > 1 {
            return Err(ResponseError::InvalidRequest);
        }
        let log = find_log(call, Action::See, &catalog, topic, asked.partition_index)?;
        check_epoch(asked.current_leader_epoch)?;
        Ok((log, seek_for(asked.timestamp, call.version)?))
    });
    let isolation = isolation(request.isolation_level);
    let mut next = ask_logs(seeks.collect(), async |seeks| call.engine.seek(seeks, isolation).await).await;

    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|asked| {
            let answer = ListOffsetsPartitionResponse::default().with_partition_index(asked.partition_index);
            let epoch = if call.version >= 4 { LEADER_EPOCH } else { -1 };
            match next() {
                Ok(Some(found)) => {
                    answer.with_offset(found.offset as i64).with_timestamp(found.timestamp).with_leader_epoch(epoch)
                }
                Ok(None) => answer,
                Err(error) => answer.with_error_code(error.code()),
            }
        });
        ListOffsetsTopicResponse::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
    });
    ListOffsetsResponse::default().with_topics(topics.collect())
}

pub(super) async fn offset_for_leader_epoch(
    call: &Call,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let catalog = &call.engine.catalog();
    let logs = request.topics.iter().flat_map(|topic| {
        let log = |partition, epoch| {
            find_log(call, Action::See, catalog, &topic.topic, partition)
                .and_then(|log| check_epoch(epoch).map(|()| log))
        };
        topic.partitions.iter().map(move |asked| log(asked.partition, asked.current_leader_epoch))
    });
    let mut next = ask_logs(logs.collect(), async |logs| call.engine.status(logs).await).await;

    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|asked| {
            let answer = EpochEndOffset::default().with_partition(asked.partition);
            match next() {
                Ok(status) if asked.leader_epoch == LEADER_EPOCH => {
                    answer.with_leader_epoch(LEADER_EPOCH).with_end_offset(status.bounds.end as i64)
                }
                Ok(_) => answer,
                Err(error) => answer.with_error_code(error.code()),
            }
        });
        OffsetForLeaderTopicResult::default().with_topic(topic.topic.clone()).with_partitions(partitions.collect())
    });
    OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
}

fn trim_for(
    call: &Call,
    catalog: &Catalog,
    topic: &str,
    partition: i32,
    offset: i64,
) -> Result<(LogId, Option<u64>), ResponseError> {
    let log = find_log(call, Action::Configure, catalog, topic, partition)?;
    match offset {
        // Readers of such a topic rely on it to hold every key's last value.
        _ if catalog.topic(topic).is_some_and(|topic| topic.config.compacts && !topic.config.deletes) => {
            Err(ResponseError::PolicyViolation)
        }
        ..-1 => Err(ResponseError::OffsetOutOfRange),
        _ => Ok((log, offset.try_into().ok())),
    }
}

pub(super) async fn delete_records(call: &Call, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
    // Of a partition that is named twice, the last mention counts.
    let (catalog, mut asked) = (&call.engine.catalog(), BTreeMap::<_, BTreeMap<_, _>>::new());
    for topic in request.topics {
        asked.entry(topic.name).or_default().extend(topic.partitions.iter().map(|at| (at.partition_index, at.offset)));
    }
    let trims = asked.iter().flat_map(|(topic, offsets)| {
        offsets.iter().map(move |(&partition, &offset)| trim_for(call, catalog, topic, partition, offset))
    });
    let mut next = ask_logs(trims.collect(), async |trims| call.engine.trim(trims).await).await;

    let topics = asked.into_iter().map(|(name, offsets)| {
        let partitions = offsets.into_keys().map(|partition| {
            let (start, code) = next().map_or_else(|error| (-1, error.code()), |bounds| (bounds.start as i64, 0));
            DeleteRecordsPartitionResult::default()
                .with_partition_index(partition)
                .with_low_watermark(start)
                .with_error_code(code)
        });
        DeleteRecordsTopicResult::default().with_name(name).with_partitions(partitions.collect())
    });
    DeleteRecordsResponse::default().with_topics(topics.collect())
}
