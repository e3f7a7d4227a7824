//! Notices a connection that trades a message or two at a time with the queues of one shard.
//!
//! Waking another core then costs more than the messages do, so the connection is better off on that shard.
//! One that sends or receives in bulk is better off with a core to itself.

const FEW_MESSAGES: usize = 4;
/// A move costs about as much as one crossing, so even a client that keeps changing its ways loses little.
const STREAK: u32 = 128;

#[derive(Default)]
pub struct Affinity {
    wish: Option<usize>,
    streak: u32,
}

impl Affinity {
    /// Notes messages that went or came together, and their queue's shard if they have just one.
    pub fn note(&mut self, messages: usize, shard: Option<usize>) {
        let wish = shard.filter(|_| messages <= FEW_MESSAGES);
        self.streak = if std::mem::replace(&mut self.wish, wish) == wish { self.streak + 1 } else { 0 };
    }

    /// Once the connection has kept to its ways for a while: the shard that they point to, if any.
    pub fn take_verdict(&mut self) -> Option<Option<usize>> {
        (self.streak >= STREAK).then(|| std::mem::take(self).wish)
    }
}
