//! One group's turn in the coordinator: all that it may read, and the only ways in which it acts on the world.

use std::time::Duration;

use uuid::Uuid;

use super::record::Change;
use super::watch::Watch;
use super::{Answer, Effect, Name, Record, Refusal, RequestId, Settings, Time, Topics};

/// How much of a client's own name goes into the member id made for it.
const ID_PREFIX_BYTES: usize = 255;

/// `Ok(None)` leaves the reply to whoever now holds the request's id.
pub(super) type Outcome = Result<Option<Answer>, Refusal>;

pub(super) struct Turn<'a> {
    pub now: Time,
    pub group: &'a Name,
    pub topics: &'a dyn Topics,
    pub settings: &'a Settings,
    pub watch: &'a mut Watch,
    pub dice: &'a mut fastrand::Rng,
    pub out: &'a mut Vec<Effect>,
    /// When the group's `expire` must next run. Too early costs a look; too late would be a bug.
    pub alarm: Time,
}

impl Turn<'_> {
    pub fn reply(&mut self, id: RequestId, answer: Answer) {
        self.out.push(Effect::Reply(id, answer));
    }

    /// The caller applies the same change to its own state.
    pub fn store(&mut self, change: Change) {
        self.out.push(Effect::Persist(Record { group: self.group.clone(), change }));
    }

    fn wake_at(&mut self, time: Time) {
        self.alarm = self.alarm.min(time);
    }

    /// A deadline that the group will be woken for.
    pub fn after(&mut self, span: Duration) -> Time {
        let time = self.now + span;
        self.wake_at(time);
        time
    }

    /// Whether a deadline has come. If not, the group will be woken for it.
    pub fn reached(&mut self, time: Time) -> bool {
        if time > self.now {
            self.wake_at(time);
        }
        time <= self.now
    }

    pub fn new_member_id(&mut self, prefix: &str) -> Name {
        // The time keeps ids apart across runs, even if the seed repeats.
        let unique = Uuid::from_u128(self.dice.u128(..) ^ u128::from(self.now.0.cast_unsigned()));
        format!("{}-{unique}", &prefix[..prefix.floor_char_boundary(ID_PREFIX_BYTES)]).into()
    }
}
