//! What a Kafka client may do, under Kafka's codes. A name is refused before it is looked up, so that a refusal says
//! nothing of whether it exists.

use std::sync::Arc;

use kafka_protocol::ResponseError;
use millrun_engine::access::{Action, Resource};
use millrun_engine::catalog::{Catalog, Topic};
use millrun_engine::group::TopicKey;

use crate::login::Pass;

/// Kafka's operations, one bit for each code, by the action that allows them.
const OPERATIONS: [(Action, i32); 4] = [
    (Action::Read, 1 << 3),
    (Action::Write, 1 << 4),
    // Describe, describe configs, and write idempotently.
    (Action::See, 1 << 8 | 1 << 10 | 1 << 12),
    // Create, delete, alter, act as the cluster, and alter configs.
    (Action::Configure, 1 << 5 | 1 << 6 | 1 << 7 | 1 << 9 | 1 << 11),
];

impl Pass {
    #[inline]
    pub(super) fn allow(&self, action: Action, resource: Resource<'_>) -> Result<(), ResponseError> {
        match resource {
            _ if self.caller().may(action, resource) => Ok(()),
            Resource::Topic(_) => Err(ResponseError::TopicAuthorizationFailed),
            Resource::Group(_) => Err(ResponseError::GroupAuthorizationFailed),
            Resource::Transaction(_) => Err(ResponseError::TransactionalIdAuthorizationFailed),
            _ => Err(ResponseError::ClusterAuthorizationFailed),
        }
    }

    pub(super) fn sees_topic(&self, name: &str) -> bool {
        self.caller().may(Action::See, Resource::Topic(name))
    }

    pub(super) fn topic<'a>(
        &self,
        action: Action,
        catalog: &'a Catalog,
        name: &str,
    ) -> Result<&'a Arc<Topic>, ResponseError> {
        self.allow(action, Resource::Topic(name))?;
        catalog.topic(name).ok_or(ResponseError::UnknownTopicOrPartition)
    }

    #[inline]
    pub(super) fn find<'a>(
        &self,
        action: Action,
        catalog: &'a Catalog,
        key: &TopicKey,
    ) -> Result<&'a Arc<Topic>, ResponseError> {
        match key {
            TopicKey::Name(name) => self.topic(action, catalog, name),
            TopicKey::Id(id) => {
                let topic = catalog.topic_by_id(*id).ok_or(ResponseError::UnknownTopicId)?;
                self.allow(action, Resource::Topic(&topic.name)).map(|()| topic)
            }
        }
    }

    /// Those of the operations that apply to a resource that are allowed on it.
    pub(super) fn operations(&self, resource: Resource<'_>, applicable: i32) -> i32 {
        let allowed = OPERATIONS.into_iter().filter(|&(action, _)| self.caller().may(action, resource));
        allowed.fold(0, |all, (_, bits)| all | bits) & applicable
    }
}
