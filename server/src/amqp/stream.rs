//! What a stream's consumer must have, and the arguments with which it says what to read.

use bytes::Bytes;
use millrun_engine::message::{Table, Value};
use millrun_engine::queue::{StreamFilter, StreamStart, StreamView};
use millrun_engine::routing::Queue;

use super::channel::Channel;
use super::consume::{integer, invalid, not_for_streams};
use super::fault::{Outcome, PRECONDITION_FAILED};
use super::session::{Session, title};

const OFFSET: &str = "x-stream-offset";
const PARTITION: &str = "x-stream-partition";
const FILTER: &str = "x-stream-filter";
const UNFILTERED: &str = "x-stream-match-unfiltered";

impl Channel {
    pub fn stream_view(&self, session: &Session, queue: &Queue, acks: bool, arguments: &Table) -> Outcome<StreamView> {
        if !acks {
            return Err(not_for_streams("automatic acknowledgement", queue));
        } else if self.has_shared_prefetch {
            return Err(not_for_streams("global qos", queue));
        } else if self.prefetch == 0 {
            return PRECONDITION_FAILED
                .refuse(format_args!("consumer prefetch count is not set for stream {}", title(queue)));
        }
        let read_start = |value| {
            let unknown = || invalid(queue, OFFSET, format!("{{invalid_stream_offset_arg,{value}}}"));
            StreamStart::parse(value, session.engine().clock().wall()).ok_or_else(unknown)
        };
        let start = arguments.get(OFFSET).map(read_start).transpose()?.unwrap_or_default();
        let count = session.engine().catalog().stream_topic(queue).map_or(1, |topic| topic.logs.len() as i64);
        let partition = match integer(queue, arguments, PARTITION)? {
            Some(partition) if (0..count).contains(&partition) => Some(partition as u32),
            Some(_) => return Err(invalid(queue, PARTITION, format!("the partitions are 0 to {}", count - 1))),
            None if count > 1 && start.needs_one_partition() => {
                let fault = format!("there are {count} partitions, so an offset needs {PARTITION}");
                return Err(invalid(queue, OFFSET, fault));
            }
            None => None,
        };
        Ok(StreamView { start, partition, filter: filter(queue, arguments)? })
    }
}

fn filter(queue: &Queue, arguments: &Table) -> Outcome<Option<StreamFilter>> {
    let flag = |value: &Value| value.as_bool().ok_or_else(|| invalid(queue, UNFILTERED, "expected a boolean".into()));
    let matches_unfiltered = arguments.get(UNFILTERED).map_or(Ok(false), flag)?;
    let values = match arguments.get(FILTER) {
        None => return Ok(None),
        Some(Value::Array(values)) => values,
        Some(value) => std::slice::from_ref(value),
    };
    let texts = values.iter().map(|value| value.as_text().map(Bytes::copy_from_slice)).collect::<Option<_>>();
    let values = texts.ok_or_else(|| invalid(queue, FILTER, "expected a string or an array of strings".into()))?;
    Ok(Some(StreamFilter { values, matches_unfiltered }))
}
