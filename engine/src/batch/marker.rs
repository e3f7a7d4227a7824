//! The control batch that ends a transaction in one log.

use serde::{Deserialize, Serialize};

use super::{Batch, Builder, Producer, Records, Valid};

/// A producer in one of its epochs, which is who a transaction belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Owner {
    pub id: i64,
    pub epoch: i16,
}

impl From<Producer> for Owner {
    fn from(Producer { id, epoch, .. }: Producer) -> Self {
        Self { id, epoch }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Abort,
    Commit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marker {
    pub owner: Owner,
    pub outcome: Outcome,
}

impl Marker {
    /// The key is a version and the outcome. The value is a version and the coordinator's epoch, which on one node is 0.
    pub(crate) fn batch(self, now_ms: i64) -> Valid {
        let mut builder = Builder::default();
        builder.push(now_ms, Some(&[0, 0, 0, self.outcome as u8]), Some(&[0; 6]), &[]);
        let Valid { mut header, body } =
            builder.finish_transactional(Producer { id: self.owner.id, epoch: self.owner.epoch, sequence: -1 });
        header.set_control();
        header.seal(&body);
        Valid { header, body }
    }
}

impl Batch<'_> {
    /// `None` for any batch but a marker.
    pub fn marker(&self) -> Option<Marker> {
        let owner = self.header.producer().filter(|_| self.header.is_control())?.into();
        match Records::new(&self.header, self.body()).next()?.ok()?.key? {
            [_, _, 0, 0] => Some(Marker { owner, outcome: Outcome::Abort }),
            [_, _, 0, 1] => Some(Marker { owner, outcome: Outcome::Commit }),
            _ => None,
        }
    }
}
