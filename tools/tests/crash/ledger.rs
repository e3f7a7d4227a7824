//! Every promise that the broker has made: which batch is at which offset. A contradiction fails the test at once.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;

use millrun_engine::batch::Header;

use crate::clients::PARTITIONS;

/// The checksum covers the producer, the sequence number and every record.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    pub checksum: u32,
    pub count: u32,
}

impl From<&Header> for Stamp {
    fn from(header: &Header) -> Self {
        Self { checksum: header.checksum(), count: header.count() }
    }
}

#[derive(Default)]
struct Partition {
    acknowledged: BTreeMap<u64, Stamp>,
    /// Since the last audit, to a consumer at the tail.
    served: BTreeMap<u64, Stamp>,
    start: u64,
    audited: u64,
}

#[derive(Default)]
pub struct Ledger {
    partitions: RefCell<[Partition; PARTITIONS]>,
    batches: Cell<u64>,
    bytes: Cell<u64>,
}

impl Ledger {
    pub fn acknowledge(&self, partition: usize, offset: u64, header: &Header) {
        let earlier = self.partitions.borrow_mut()[partition].acknowledged.insert(offset, header.into());
        assert_eq!(earlier, None, "partition {partition}: offset {offset} was given out twice");
        self.batches.update(|batches| batches + 1);
        self.bytes.update(|bytes| bytes + header.size() as u64);
    }

    pub fn serve(&self, partition: usize, header: &Header) {
        let (offset, stamp) = (header.base_offset(), header.into());
        let earlier = self.partitions.borrow_mut()[partition].served.insert(offset, stamp);
        assert!(earlier.is_none_or(|earlier| earlier == stamp), "partition {partition}: offset {offset} changed");
    }

    /// With every request answered, a log must hold what was acknowledged and nothing else.
    pub fn compare(&self, partition: usize, log: &[(u64, Stamp)]) {
        let Partition { acknowledged, served, start, .. } = &mut self.partitions.borrow_mut()[partition];
        let (mut promised, mut next) = (acknowledged.iter().map(|(&offset, &stamp)| (offset, stamp)), *start);
        for &(offset, stamp) in log {
            assert_eq!(offset, next, "partition {partition} has a gap or an overlap");
            assert_eq!(Some((offset, stamp)), promised.next(), "partition {partition}: stored, and acknowledged");
            next += u64::from(stamp.count);
        }
        assert_eq!(promised.next(), None, "partition {partition} lost its end");
        for (offset, stamp) in std::mem::take(served) {
            assert_eq!(acknowledged.get(&offset), Some(&stamp), "partition {partition} took back offset {offset}");
        }
    }

    /// Forgets what two audits have seen, and so moves each start forward.
    pub fn forget_oldest(&self) {
        for partition in self.partitions.borrow_mut().iter_mut() {
            let end = partition.acknowledged.last_key_value().map(|(offset, stamp)| offset + u64::from(stamp.count));
            partition.start = partition.audited;
            partition.audited = end.unwrap_or(partition.start);
            partition.acknowledged = partition.acknowledged.split_off(&partition.start);
        }
    }

    pub fn starts(&self) -> Vec<u64> {
        self.partitions.borrow().iter().map(|partition| partition.start).collect()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.get()
    }
}

impl fmt::Display for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} batches and {} MB acknowledged", self.batches.get(), self.bytes() / 1_000_000)
    }
}
