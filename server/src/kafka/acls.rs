//! Kafka's ACLs, which Millrun does not have. It answers as a Kafka without an authorizer does, since that is the
//! answer that MirrorMaker and admin consoles know to carry on from.

use kafka_protocol::ResponseError::SecurityDisabled;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_response::DeleteAclsFilterResult;
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse, DescribeAclsRequest,
    DescribeAclsResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::Call;

fn why() -> Option<StrBytes> {
    Some("Millrun has no ACLs. Use `millrun user grant`.".into())
}

pub(super) async fn describe_acls(_: &Call, _: DescribeAclsRequest) -> DescribeAclsResponse {
    DescribeAclsResponse::default().with_error_code(SecurityDisabled.code()).with_error_message(why())
}

pub(super) async fn create_acls(_: &Call, request: CreateAclsRequest) -> CreateAclsResponse {
    let refused = AclCreationResult::default().with_error_code(SecurityDisabled.code()).with_error_message(why());
    CreateAclsResponse::default().with_results(vec![refused; request.creations.len()])
}

pub(super) async fn delete_acls(_: &Call, request: DeleteAclsRequest) -> DeleteAclsResponse {
    let refused = DeleteAclsFilterResult::default().with_error_code(SecurityDisabled.code()).with_error_message(why());
    DeleteAclsResponse::default().with_filter_results(vec![refused; request.filters.len()])
}
