//! The requests behind `kafka-transactions`.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_producers_response::{self, PartitionResponse, TopicResponse};
use kafka_protocol::messages::describe_transactions_response::{self, TopicData};
use kafka_protocol::messages::write_txn_markers_request::WritableTxnMarker;
use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use kafka_protocol::messages::{
    DescribeProducersRequest, DescribeProducersResponse, DescribeTransactionsRequest, DescribeTransactionsResponse,
    ListTransactionsRequest, ListTransactionsResponse, WriteTxnMarkersRequest, WriteTxnMarkersResponse,
    list_transactions_response,
};
use millrun_engine::access::{Action, Resource};
use millrun_engine::group::Name;
use millrun_engine::log::ProducerState;
use millrun_engine::txn::{Description, Outcome, Participant, Refusal, State};
use rustc_hash::{FxHashMap, FxHashSet};

use super::owner;
use crate::kafka::offsets::{ask_logs, find_log};
use crate::kafka::{Call, name, text};
use crate::pattern;

/// Kafka's. A decision is finished as soon as it is made, so only four of them are ever seen here.
const STATES: [&str; 8] = [
    "Empty",
    "Ongoing",
    "CompleteCommit",
    "CompleteAbort",
    "PrepareCommit",
    "PrepareAbort",
    "PrepareEpochFence",
    "Dead",
];

fn state_name(state: State) -> &'static str {
    STATES[match state {
        State::Empty => 0,
        State::Open { .. } => 1,
        State::Ended(Outcome::Commit) => 2,
        State::Ended(Outcome::Abort) => 3,
    }]
}

fn began_ms(found: &Description) -> Option<i64> {
    if let State::Open { began } = found.state { Some(began.0) } else { None }
}

pub(crate) async fn list_transactions(call: &Call, request: ListTransactionsRequest) -> ListTransactionsResponse {
    let refuse = |error: ResponseError| ListTransactionsResponse::default().with_error_code(error.code());
    let pattern = request.transactional_id_pattern.as_deref().filter(|pattern| !pattern.is_empty());
    let Ok(pattern) = pattern.map(pattern::whole).transpose() else {
        return refuse(ResponseError::InvalidRegularExpression);
    };
    let Ok(all) = call.engine.describe_transactions(None).await else {
        return refuse(ResponseError::CoordinatorNotAvailable);
    };
    let states: FxHashSet<_> = request.state_filters.iter().map(|state| state.as_str()).collect();
    let producers: FxHashSet<_> = request.producer_id_filters.iter().map(|id| id.0).collect();
    let now_ms = call.engine.clock().steady();
    let is_wanted = |found: &Description| {
        (states.is_empty() || states.contains(state_name(found.state)))
            && (producers.is_empty() || producers.contains(&found.owner.id))
            && (request.duration_filter < 0 || began_ms(found).is_some_and(|ms| now_ms - ms >= request.duration_filter))
            && call.pass.caller().may(Action::See, Resource::Transaction(&found.id))
            && pattern.as_ref().is_none_or(|pattern| pattern.is_match(&found.id))
    };
    let listed = all.into_iter().filter(is_wanted).map(|found| {
        list_transactions_response::TransactionState::default()
            .with_transactional_id(text(&found.id).into())
            .with_producer_id(found.owner.id.into())
            .with_transaction_state(text(state_name(found.state)))
    });
    let unknown = request.state_filters.iter().filter(|state| !STATES.contains(&state.as_str())).cloned();
    ListTransactionsResponse::default()
        .with_transaction_states(listed.collect())
        .with_unknown_state_filters(unknown.collect())
}

pub(crate) async fn describe_transactions(
    call: &Call,
    request: DescribeTransactionsRequest,
) -> DescribeTransactionsResponse {
    // An id that is named twice is answered once, or a small request could ask for a huge reply.
    let ids: BTreeSet<_> = request.transactional_ids.iter().map(|id| name(id)).collect();
    let (found, absent) = match call.engine.describe_transactions(Some(ids.iter().cloned().collect())).await {
        Ok(found) => (found, ResponseError::TransactionalIdNotFound),
        Err(_) => (Vec::new(), ResponseError::CoordinatorNotAvailable),
    };
    let catalog = call.engine.catalog();
    let partitions =
        catalog.topics().flat_map(|topic| topic.logs.iter().zip(0..).map(move |(log, at)| (log, (topic, at))));
    let partitions: FxHashMap<_, _> = partitions.collect();
    let describe = |id: Name| {
        let state = describe_transactions_response::TransactionState::default().with_transactional_id(text(&id).into());
        if let Err(error) = call.pass.allow(Action::See, Resource::Transaction(&id)) {
            return state.with_error_code(error.code());
        }
        let Ok(index) = found.binary_search_by(|found| found.id.cmp(&id)) else {
            return state.with_error_code(absent.code());
        };
        let (found, mut topics) = (&found[index], BTreeMap::<_, Vec<_>>::new());
        for participant in &found.participants {
            if let Participant::Log(log) = participant
                && let Some((topic, partition)) = partitions.get(log)
                && call.pass.sees_topic(&topic.name)
            {
                topics.entry(&topic.name).or_default().push(*partition);
            }
        }
        let topic = |(name, partitions)| TopicData::default().with_topic(text(name).into()).with_partitions(partitions);
        state
            .with_transaction_state(text(state_name(found.state)))
            .with_transaction_timeout_ms(found.timeout.as_millis() as i32)
            .with_transaction_start_time_ms(began_ms(found).unwrap_or(-1))
            .with_producer_id(found.owner.id.into())
            .with_producer_epoch(found.owner.epoch)
            .with_topics(topics.into_iter().map(topic).collect())
    };
    DescribeTransactionsResponse::default().with_transaction_states(ids.into_iter().map(describe).collect())
}

pub(crate) async fn describe_producers(call: &Call, request: DescribeProducersRequest) -> DescribeProducersResponse {
    let (catalog, mut asked) = (&call.engine.catalog(), BTreeMap::<_, BTreeSet<_>>::new());
    for topic in request.topics {
        asked.entry(topic.name).or_default().extend(topic.partition_indexes);
    }
    let logs = asked.iter().flat_map(|(topic, indexes)| {
        indexes.iter().map(move |&index| find_log(call, Action::Read, catalog, topic, index))
    });
    let mut next = ask_logs(logs.collect(), async |logs| call.engine.producers(logs).await).await;

    let describe = |producer: ProducerState| {
        describe_producers_response::ProducerState::default()
            .with_producer_id(producer.owner.id.into())
            .with_producer_epoch(producer.owner.epoch.into())
            .with_last_sequence(producer.last_sequence)
            .with_last_timestamp(producer.heard_ms)
            .with_current_txn_start_offset(producer.open_since.map_or(-1, |offset| offset as i64))
    };
    let topics = asked.into_iter().map(|(name, indexes)| {
        let partitions = indexes.into_iter().map(|index| {
            let response = PartitionResponse::default().with_partition_index(index).with_error_message(None);
            match next() {
                Ok(producers) => response.with_active_producers(producers.into_iter().map(describe).collect()),
                Err(error) => response.with_error_code(error.code()),
            }
        });
        TopicResponse::default().with_name(name).with_partitions(partitions.collect())
    });
    DescribeProducersResponse::default().with_topics(topics.collect())
}

/// An operator's abort. Ending a transaction in one partition would break it in two, so all of it is aborted.
pub(crate) async fn write_txn_markers(call: &Call, request: WriteTxnMarkersRequest) -> WriteTxnMarkersResponse {
    let all = call.engine.describe_transactions(None).await.map_err(|_| ResponseError::NotLeaderOrFollower);
    let all = call.pass.allow(Action::Configure, Resource::Broker).and(all);
    let by_producer = all.map(|all| all.into_iter().map(|found| (found.owner.id, found)).collect::<FxHashMap<_, _>>());
    let mut results = Vec::new();
    for marker in request.markers {
        let outcome = match &by_producer {
            Ok(by_producer) => abort(call, &marker, by_producer.get(&marker.producer_id.0)).await,
            Err(error) => Err(*error),
        };
        let result =
            WritableTxnMarkerPartitionResult::default().with_error_code(outcome.err().map_or(0, |error| error.code()));
        let topics = marker.topics.into_iter().map(|topic| {
            let partitions = topic.partition_indexes.iter().map(|&index| result.clone().with_partition_index(index));
            WritableTxnMarkerTopicResult::default().with_name(topic.name).with_partitions(partitions.collect())
        });
        results.push(
            WritableTxnMarkerResult::default().with_producer_id(marker.producer_id).with_topics(topics.collect()),
        );
    }
    WriteTxnMarkersResponse::default().with_markers(results)
}

async fn abort(call: &Call, marker: &WritableTxnMarker, found: Option<&Description>) -> Result<(), ResponseError> {
    if marker.transaction_result {
        return Err(ResponseError::InvalidRequest);
    }
    let found = found.ok_or(ResponseError::InvalidProducerIdMapping)?;
    let catalog = call.engine.catalog();
    for topic in &marker.topics {
        for &index in &topic.partition_indexes {
            let participant = Participant::Log(find_log(call, Action::Configure, &catalog, &topic.name, index)?);
            found.participants.binary_search(&participant).map_err(|_| ResponseError::InvalidTxnState)?;
        }
    }
    let terminated =
        call.engine.terminate_transaction(found.id.clone(), owner(marker.producer_id, marker.producer_epoch));
    terminated.await.map_err(|refusal| match refusal {
        Refusal::Stopped => ResponseError::NotLeaderOrFollower,
        refusal => super::PRODUCE.error(0, refusal),
    })
}
