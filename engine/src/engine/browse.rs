//! Looks at a queue's ready messages. The queue only says where they are; they are read from its logs, so it is
//! neither held up nor changed.

use super::Engine;
use crate::batch::batches;
use crate::log::Isolation;
use crate::message::{Message, Parts};
use crate::queue::{Command, Place, Refusal};
use crate::routing::QueueId;
use crate::{Error, ReadError, Stopped, Want};

/// A look ends with the message that takes it past this.
const BROWSED_BYTES_MAX: usize = 4 << 20;

#[derive(Clone, Debug)]
pub struct Browsed {
    pub place: Place,
    pub entered_ms: i64,
    pub message: Message,
}

#[derive(Clone, Debug, Default)]
pub struct Browsing {
    pub messages: Vec<Browsed>,
    /// Where to go on from, if there are more.
    pub next: Option<Place>,
}

impl Engine {
    /// Up to `count` ready messages, by falling priority and then in order, beginning at `from` or at the front.
    pub async fn browse_queue(
        &self,
        queue: QueueId,
        from: Option<Place>,
        count: usize,
    ) -> Result<Result<Browsing, Refusal>, Stopped> {
        let command = |reply| Command::Survey { from, count: count.saturating_add(1), reply };
        let mut places = match self.ask_queue(queue, command).await? {
            Ok(places) => places,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let beyond = places.drain(count.min(places.len())..).next();
        let (mut rest, mut messages, mut bytes, mut scratch) = (&places[..], Vec::new(), 0, Vec::new());
        while let Some(&first) = rest.first().filter(|_| bytes < BROWSED_BYTES_MAX) {
            let want = Want {
                log: queue.log(first.level),
                offset: first.offset,
                max_bytes: 0,
                isolation: Isolation::Uncommitted,
            };
            let fetched = match self.read(vec![want], 0, None).await?.remove(0) {
                Ok(fetched) => fetched.into_bytes(),
                // It has been consumed meanwhile.
                Err(ReadError::OutOfRange(_)) => Default::default(),
                Err(ReadError::Unknown) => return Ok(Err(Refusal::NotFound)),
                Err(ReadError::Failed(Error::Stopped(_) | Error::Disk(_))) => return Ok(Err(Refusal::Unavailable)),
                Err(_) => return Ok(Err(Refusal::Damaged)),
            };
            let mut end = first.offset + 1;
            for batch in batches(&fetched).map_while(Result::ok) {
                let Ok(records) = batch.records(&mut scratch) else { return Ok(Err(Refusal::Damaged)) };
                for record in records.map_while(Result::ok) {
                    let place = Place { offset: record.offset, ..first };
                    if rest.binary_search_by_key(&place.turn(), |other| other.turn()).is_ok() {
                        let message = Message::copy_of(Parts::of_record(&record));
                        bytes += message.size();
                        messages.push(Browsed { place, entered_ms: record.timestamp, message });
                    }
                }
                end = end.max(batch.header.end_offset());
            }
            rest = &rest[rest.partition_point(|place| place.level == first.level && place.offset < end)..];
        }
        Ok(Ok(Browsing { messages, next: rest.first().copied().or(beyond) }))
    }
}
