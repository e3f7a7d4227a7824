//! A Produce request's frame, at every version, against `kafka-protocol`'s coding of it.
#![no_main]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{ApiKey, ProduceRequest, RequestHeader, TopicName};
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use millrun_fuzz::{edit, some};
use millrun_server::kafka::{Closed, Reader, decode_produce};

millrun_fuzz::target!(run);

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get().saturating_add(layout.size()));
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let version = input.int_in_range(3..=13)?;
    let header_version = ApiKey::Produce.request_header_version(version);
    let mut frame = request(input, version, header_version)?;
    let decode = |frame: &[u8]| body(frame, header_version).and_then(|body| decode_produce(body, version));
    assert!(decode(&frame).is_ok(), "a valid request was refused");
    // The last byte may be the request's own count of tags, which nothing needs.
    assert!(decode(&frame[..input.choose_index(frame.len() - 1)?]).is_err(), "half a request was accepted");

    edit(input, &mut frame)?;
    ALLOCATED.set(0);
    drop(decode(&frame));
    assert!(ALLOCATED.get() <= 1024 + 100 * frame.len(), "{} bytes for {}", ALLOCATED.get(), frame.len());

    let mut theirs = Bytes::copy_from_slice(&frame);
    if let Ok(ours) = body(&frame, header_version)
        && RequestHeader::decode(&mut theirs, header_version).is_ok()
    {
        assert_eq!(ours, theirs);
    }
    Ok(())
}

/// What follows the header, found by the calls that a connection makes.
fn body(frame: &[u8], header_version: i16) -> std::result::Result<Bytes, Closed> {
    let mut frame = Reader { rest: Bytes::copy_from_slice(frame), flexible: false };
    let (_key_and_version, _correlation, _client) = (frame.i32()?, frame.i32()?, frame.string()?);
    frame.flexible = header_version >= 2;
    frame.skip_tags()?;
    Ok(frame.rest)
}

fn request(input: &mut Unstructured<'_>, version: i16, header_version: i16) -> Result<Vec<u8>> {
    let text =
        |input: &mut Unstructured<'_>| Ok(StrBytes::from(String::from_utf8_lossy(some(input, 20)?).into_owned()));
    let header = RequestHeader::default().with_request_api_version(version).with_client_id(Some(text(input)?));
    let mut request = ProduceRequest::default().with_acks(input.arbitrary()?);
    for _ in 0..input.int_in_range(0..=3)? {
        let mut topic = TopicProduceData::default();
        if version < 13 {
            topic.name = TopicName(text(input)?);
        }
        for index in 0..input.int_in_range(0..=3)? {
            let records = Some(Bytes::copy_from_slice(some(input, 200)?)).filter(|records| !records.is_empty());
            let mut partition = PartitionProduceData::default().with_index(index).with_records(records);
            if header_version >= 2 && input.arbitrary()? {
                partition.unknown_tagged_fields.insert(7, Bytes::copy_from_slice(some(input, 8)?));
            }
            topic.partition_data.push(partition);
        }
        request.topic_data.push(topic);
    }
    let mut frame = BytesMut::new();
    header.encode(&mut frame, header_version).unwrap();
    request.encode(&mut frame, version).unwrap();
    Ok(frame.into())
}
