//! Kafka's transaction requests, translated to and from the engine's coordinators, which make every decision.

mod admin;

use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, AddPartitionsToTxnRequest, AddPartitionsToTxnResponse,
    EndTxnRequest, EndTxnResponse, InitProducerIdRequest, InitProducerIdResponse, ProducerId, TransactionalId,
};
use millrun_engine::access::{Action, Resource};
use millrun_engine::txn::{Joining, Marker, Outcome, Owner, Participant, Refusal};

pub(super) use admin::{describe_producers, describe_transactions, list_transactions, write_txn_markers};

use super::offsets::find_log;
use super::{Call, name};

/// Where a request's versions stand in the history of transactions.
pub(super) struct Era {
    /// From this version a client knows PRODUCER_FENCED.
    fenced: i16,
    /// From this one it knows TRANSACTION_ABORTABLE.
    abortable: i16,
    /// From this one it speaks KIP-890's protocol.
    implicit: i16,
}

const NEVER: i16 = i16::MAX;
pub(super) const PRODUCE: Era = Era { fenced: NEVER, abortable: 11, implicit: 12 };
pub(super) const OFFSET_COMMIT: Era = Era { fenced: NEVER, abortable: 4, implicit: 5 };
const INIT: Era = Era { fenced: 4, abortable: NEVER, implicit: NEVER };
const CONTROL: Era = Era { fenced: 2, abortable: NEVER, implicit: 5 };

impl Era {
    pub fn joining(&self, version: i16) -> Joining {
        if version >= self.implicit { Joining::Implied } else { Joining::Added }
    }

    pub fn error(&self, version: i16, refusal: Refusal) -> ResponseError {
        match refusal {
            Refusal::InvalidId => ResponseError::InvalidRequest,
            Refusal::InvalidTimeout => ResponseError::InvalidTransactionTimeout,
            Refusal::UnknownProducer => ResponseError::InvalidProducerIdMapping,
            Refusal::Fenced if version >= self.fenced => ResponseError::ProducerFenced,
            Refusal::Fenced => ResponseError::InvalidProducerEpoch,
            Refusal::NotAdded if version >= self.abortable => ResponseError::TransactionAbortable,
            Refusal::NotAdded | Refusal::InvalidState => ResponseError::InvalidTxnState,
            Refusal::OverLimit(_) => ResponseError::PolicyViolation,
            // Clients ask again, which is how they learn an outcome that is unknown.
            Refusal::Stopped => ResponseError::CoordinatorNotAvailable,
        }
    }

    fn code<T>(&self, call: &Call, outcome: &Result<T, Refusal>) -> i16 {
        outcome.as_ref().err().map_or(0, |&refusal| self.error(call.version, refusal).code())
    }
}

const NOBODY: Owner = Owner { id: -1, epoch: -1 };

pub(super) fn owner(id: ProducerId, epoch: i16) -> Owner {
    Owner { id: id.0, epoch }
}

/// As in Kafka, to use a transactional id is to write it.
fn allow(call: &Call, id: &TransactionalId) -> Result<(), ResponseError> {
    call.pass.allow(Action::Write, Resource::Transaction(id))
}

pub(super) async fn init_producer_id(call: &Call, request: InitProducerIdRequest) -> InitProducerIdResponse {
    if let Some(Err(error)) = request.transactional_id.as_ref().map(|id| allow(call, id)) {
        return InitProducerIdResponse::default().with_error_code(error.code()).with_producer_epoch(NOBODY.epoch);
    }
    let current = Some(owner(request.producer_id, request.producer_epoch)).filter(|current| *current != NOBODY);
    let outcome = match &request.transactional_id {
        _ if current.is_some_and(|current| current.id == -1 || current.epoch == -1) => Err(Refusal::InvalidId),
        None => call.engine.new_producer_id().await.map(|id| Owner { id, epoch: 0 }).map_err(Refusal::from),
        Some(id) => {
            let timeout = Duration::from_millis(request.transaction_timeout_ms.max(0) as u64);
            call.engine.init_transactions(name(id), timeout, current).await
        }
    };
    let Owner { id, epoch } = outcome.unwrap_or(NOBODY);
    let response = InitProducerIdResponse::default().with_error_code(INIT.code(call, &outcome));
    response.with_producer_id(id.into()).with_producer_epoch(epoch)
}

/// Adds all of the partitions or none.
pub(super) async fn add_partitions(call: &Call, request: AddPartitionsToTxnRequest) -> AddPartitionsToTxnResponse {
    let (catalog, topics) = (&call.engine.catalog(), &request.v3_and_below_topics);
    let allowed = allow(call, &request.v3_and_below_transactional_id);
    let find = |topic: &AddPartitionsToTxnTopic, partition| {
        allowed.and_then(|()| find_log(call, Action::Write, catalog, &topic.name, partition))
    };
    let logs = topics.iter().flat_map(|topic| topic.partitions.iter().map(move |&partition| find(topic, partition)));
    let code = match allowed.and_then(|()| logs.map(|log| log.map(Participant::Log)).collect()) {
        Err(_) => ResponseError::OperationNotAttempted.code(),
        Ok(participants) => {
            let id = name(&request.v3_and_below_transactional_id);
            let owner = owner(request.v3_and_below_producer_id, request.v3_and_below_producer_epoch);
            CONTROL.code(call, &call.engine.add_to_transaction(id, owner, participants).await)
        }
    };
    let results = topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|&partition| {
            let result = AddPartitionsToTxnPartitionResult::default().with_partition_index(partition);
            result.with_partition_error_code(find(topic, partition).map_or_else(|error| error.code(), |_| code))
        });
        let result = AddPartitionsToTxnTopicResult::default().with_name(topic.name.clone());
        result.with_results_by_partition(partitions.collect())
    });
    AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(results.collect())
}

pub(super) async fn add_offsets(call: &Call, request: AddOffsetsToTxnRequest) -> AddOffsetsToTxnResponse {
    let for_group = call.pass.allow(Action::Read, Resource::Group(&request.group_id));
    if let Err(error) = allow(call, &request.transactional_id).and(for_group) {
        return AddOffsetsToTxnResponse::default().with_error_code(error.code());
    }
    let (id, owner) = (name(&request.transactional_id), owner(request.producer_id, request.producer_epoch));
    let outcome = call.engine.add_to_transaction(id, owner, vec![Participant::Group(name(&request.group_id))]);
    AddOffsetsToTxnResponse::default().with_error_code(CONTROL.code(call, &outcome.await))
}

pub(super) async fn end_txn(call: &Call, request: EndTxnRequest) -> EndTxnResponse {
    if let Err(error) = allow(call, &request.transactional_id) {
        return EndTxnResponse::default().with_error_code(error.code());
    }
    let outcome = if request.committed { Outcome::Commit } else { Outcome::Abort };
    let marker = Marker { owner: owner(request.producer_id, request.producer_epoch), outcome };
    let renews = call.version >= CONTROL.implicit;
    let next = call.engine.end_transaction(name(&request.transactional_id), marker, renews).await;
    let Owner { id, epoch } = next.ok().filter(|_| renews).unwrap_or(NOBODY);
    let response = EndTxnResponse::default().with_error_code(CONTROL.code(call, &next));
    response.with_producer_id(id.into()).with_producer_epoch(epoch)
}
