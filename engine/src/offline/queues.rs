//! What is particular to a queue's logs: their ledgers, and a queue for those that the catalog has lost.

use std::collections::BTreeMap;

use super::{Found, StoredLog};
use crate::catalog::{Catalog, Record};
use crate::disk::{self, Volume};
use crate::log::{Ledger, LogId};
use crate::message::{Parts, Table, Value};
use crate::routing::{self, DEFAULT_VHOST, QueueKind, QueueRecord};

impl StoredLog {
    /// How many messages a queue's log has that are not settled, lost ones included.
    pub fn unsettled(&self) -> u64 {
        self.bounds.end.saturating_sub(self.ledger.settled().map(|settled| settled.end - settled.start).sum())
    }

    /// A ledger in which every offset below `end` is settled or has an intact message, and whose bytes are theirs.
    pub(super) fn mended_ledger(&self, volume: &Volume, end: u64) -> disk::Result<Ledger> {
        let (mut ledger, mut next, mut bytes, mut scratch) = (self.ledger.clone(), 0, 0, Vec::new());
        for segment in &self.segments {
            let mut scan = segment.scan(volume)?;
            while let Some(found) = scan.step()? {
                let found = found.with_records_checked(&segment.path, Some(self.id), &mut scratch);
                let Found::Batch(_, batch) = found else { continue };
                let records = batch.records(&mut scratch).expect("they have been checked").flatten();
                for record in records.filter(|record| !self.ledger.covers(record.offset..record.offset + 1)) {
                    ledger.settle(next..record.offset);
                    next = record.offset + 1;
                    bytes += Parts::of_record(&record).body.len() as u64;
                }
            }
        }
        ledger.settle(next..end);
        ledger.merge(&ledger.next_note(bytes));
        Ok(ledger)
    }
}

/// Gives the queues' logs among `orphans`, which are in order, durable queues with enough priority levels.
pub(super) fn adopt(catalog: &mut Catalog, orphans: &[LogId]) {
    let highest_levels: BTreeMap<_, _> = orphans.iter().filter_map(|log| log.queue()).collect();
    for (id, level) in highest_levels {
        catalog.apply(Record::Topology(routing::Record::Vhost(DEFAULT_VHOST.into())));
        let mut name = format!("recovered-{}", id.0);
        while catalog.topology.vhost(DEFAULT_VHOST).is_some_and(|vhost| vhost.queue(&name).is_some()) {
            name.push('_');
        }
        catalog.apply(Record::Used { logs: id.0 + 1, producers: 0 });
        catalog.apply(Record::Topology(routing::Record::Queue(QueueRecord {
            id,
            vhost: DEFAULT_VHOST.into(),
            name: name.into(),
            durable: true,
            owner: None,
            auto_delete: false,
            kind: QueueKind::Classic,
            arguments: Table::from_iter((level > 0).then_some(("x-max-priority", Value::I64(level.into())))),
        })));
    }
}
