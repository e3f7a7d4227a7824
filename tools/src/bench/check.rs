//! Reads the topic back and compares it with what was acknowledged: every key and value, at its offset, once.

use millrun_engine::batch::{Batch, Malformed};
use rustc_hash::FxHashMap;

use super::consumer::read_to;
use super::deck::Deck;
use super::phase::{Phase, all};
use crate::client::{EARLIEST, LATEST, Reader, Topic};
use crate::failure::{Failure, Result};
use crate::units;

/// A rate that no broker reaches must not take all memory.
const ROOM_ENTRIES_MAX: u64 = 10_000_000;

/// One acknowledged batch.
#[derive(Clone, Copy)]
pub struct Entry {
    pub offset: u64,
    pub turn: u64,
    pub lane: u32,
    pub messages: u32,
}

/// What was acknowledged, for each partition.
pub struct Ledger {
    entries: Vec<Vec<Entry>>,
    starts: Vec<u64>,
    ends: Vec<u64>,
}

/// What may differ without being the broker's fault.
#[derive(Clone, Copy)]
pub struct Allowed {
    /// Messages from other producers, in a topic that is not ours alone.
    pub strangers: bool,
    /// The oldest messages gone, to retention.
    pub deletion: bool,
    /// Messages gone whose key comes again later.
    pub compaction: bool,
}

impl Ledger {
    pub fn new(starts: Vec<u64>) -> Self {
        Self { entries: vec![Vec::new(); starts.len()], ends: starts.clone(), starts }
    }

    /// Readies memory for this many more batches. Partitions fill in step, so they would otherwise all grow at once.
    pub fn make_room(&mut self, batches: u64) {
        let each = batches.min(ROOM_ENTRIES_MAX) as usize / self.entries.len();
        for entries in &mut self.entries {
            let length = entries.len();
            entries.resize(length + each + each / 8, Entry { offset: u64::MAX, turn: 0, lane: 0, messages: 0 });
            entries.truncate(length);
        }
    }

    pub fn add(&mut self, partition: i32, entry: Entry) {
        let end = &mut self.ends[partition as usize];
        *end = (*end).max(entry.offset + u64::from(entry.messages));
        self.entries[partition as usize].push(entry);
    }

    pub fn ends(&self) -> Vec<u64> {
        self.ends.clone()
    }
}

/// Says what was compared, or fails with the first difference.
pub async fn read_back(topic: &Topic, ledger: Ledger, decks: Vec<Deck>, allowed: Allowed) -> Result<String> {
    let ends = topic.offsets(LATEST).await?;
    let phase = Phase::begin("check", std::time::Duration::MAX, ledger.entries.iter().map(|e| e.len() as u64).sum());
    let comparison = std::cell::RefCell::new(Comparison::new(ledger.entries, decks, allowed));
    let read = async |leader| {
        let mut reader = Reader::open(&topic.name, leader, &ledger.starts).await?;
        let compare = |now, partition: i32, batch: Batch<'_>| {
            phase.spend(1);
            phase.read.add(now, batch.header.count().into(), 0, 0);
            comparison.borrow_mut().batch(partition as usize, batch).map_err(|found| differs(partition, found))
        };
        read_to(&mut reader, &ends, || true, compare).await
    };
    phase.show(all(topic.leaders.iter().map(read))).await?;

    let firsts = topic.offsets(EARLIEST).await?;
    comparison.into_inner().finish(&firsts)
}

fn differs(partition: impl std::fmt::Display, how: String) -> Failure {
    Failure::Check(format!("partition {partition}: {how}"))
}

fn not_as_sent(offset: u64) -> String {
    format!("the message at offset {offset} is not the one that was sent")
}

struct Comparison {
    /// For each partition, newest first.
    unseen: Vec<Vec<Entry>>,
    /// Entries that the log jumped over. Only retention excuses that.
    passed_over: Vec<(usize, Entry)>,
    /// For each partition, the keys that compaction removed and has yet to show again, and their last offsets.
    owed: Vec<FxHashMap<Vec<u8>, u64>>,
    decks: Vec<Deck>,
    allowed: Allowed,
    same: u64,
    scratch: [Vec<u8>; 2],
}

impl Comparison {
    fn new(mut unseen: Vec<Vec<Entry>>, decks: Vec<Deck>, allowed: Allowed) -> Self {
        unseen.iter_mut().for_each(|entries| entries.sort_by_key(|entry| std::cmp::Reverse(entry.offset)));
        let owed = vec![FxHashMap::default(); unseen.len()];
        Self { unseen, passed_over: Vec::new(), owed, decks, allowed, same: 0, scratch: Default::default() }
    }

    /// A broker may recompress a producer's batch, but keeps its bounds: idempotence depends on them.
    fn batch(&mut self, partition: usize, found: Batch<'_>) -> Result<(), String> {
        let (offset, unseen) = (found.header.base_offset(), &mut self.unseen[partition]);
        let damaged = |cause: Malformed| format!("the batch at offset {offset} is damaged: {cause}");
        found.verify().map_err(damaged)?;
        if self.allowed.compaction {
            return self.compacted(partition, found).map_err(damaged)?.map_or(Ok(()), |at| Err(not_as_sent(at)));
        }
        while let Some(entry) = unseen.pop_if(|entry| entry.offset < offset) {
            self.passed_over.push((partition, entry));
        }
        let Some(entry) = unseen.pop_if(|entry| entry.offset == offset) else {
            return self.allowed.strangers.then_some(()).ok_or(format!("offset {offset} holds what nobody sent"));
        };
        let sent = self.decks[entry.lane as usize].deal(entry.turn).batch();
        if found.header.count() != entry.messages {
            return Err(format!("offset {offset} has {} messages of {}", found.header.count(), entry.messages));
        }
        if found.body() != sent.body() || found.header.codec() != sent.header.codec() {
            let [ours, theirs] = &mut self.scratch;
            let records = found.records(theirs).map_err(damaged)?.zip(sent.records(ours).map_err(damaged)?);
            for (at, (found, sent)) in (offset..).zip(records) {
                let (found, sent) = (found.map_err(damaged)?, sent.map_err(damaged)?);
                if (found.offset, found.key, found.value) != (at, sent.key, sent.value) {
                    return Err(not_as_sent(at));
                }
            }
        }
        self.same += u64::from(entry.messages);
        Ok(())
    }

    /// Compares message by message, and returns the offset of the first that was not sent.
    fn compacted(&mut self, partition: usize, found: Batch<'_>) -> Result<Option<u64>, Malformed> {
        let ([ours, theirs], owed) = (&mut self.scratch, &mut self.owed[partition]);
        let mut kept = found.records(theirs)?.collect::<Result<Vec<_>, _>>()?.into_iter().peekable();
        while let Some(entry) = self.unseen[partition].pop_if(|entry| entry.offset < found.header.end_offset()) {
            let sent = self.decks[entry.lane as usize].deal(entry.turn).batch();
            for (at, sent) in (entry.offset..).zip(sent.records(ours)?) {
                let (sent, kept) = (sent?, kept.next_if(|kept| kept.offset == at));
                let key = sent.key.unwrap_or_default();
                match (kept, owed.get_mut(key)) {
                    (Some(kept), _) if (kept.key, kept.value) != (sent.key, sent.value) => return Ok(Some(at)),
                    (Some(_), _) => {
                        owed.remove(key);
                        self.same += 1;
                    }
                    (None, Some(last)) => *last = at,
                    (None, None) => _ = owed.insert(key.into(), at),
                }
            }
        }
        Ok(kept.next().map(|stranger| stranger.offset))
    }

    /// `firsts` are the oldest offsets that the broker still keeps.
    fn finish(self, firsts: &[u64]) -> Result<String> {
        let Self { unseen, passed_over, owed, same, .. } = self;
        for (partition, owed) in owed.iter().enumerate() {
            if let Some(at) = owed.values().filter(|&&at| !self.allowed.deletion || at >= firsts[partition]).min() {
                return Err(differs(partition, format!("offset {at} was the last of its key, but is missing")));
            }
        }
        let mut deleted = 0;
        let unseen =
            unseen.iter().enumerate().flat_map(|(partition, left)| left.iter().rev().map(move |e| (partition, *e)));
        for (partition, entry) in passed_over.into_iter().chain(unseen) {
            if !self.allowed.deletion || entry.offset >= firsts[partition] {
                return Err(differs(partition, format!("offset {} was acknowledged, but is missing", entry.offset)));
            }
            deleted += u64::from(entry.messages);
        }
        let deleted =
            if deleted > 0 { format!("; retention had deleted {}", units::count(deleted)) } else { String::new() };
        Ok(format!("{} messages read back as written{deleted}", units::count(same)))
    }
}

#[cfg(test)]
mod tests {
    use millrun_engine::batch::{Builder, Codec};

    use super::super::args::Workload;
    use super::super::deck::Dealer;
    use super::super::plan::Load;
    use super::*;

    const OURS_ALONE: Allowed = Allowed { strangers: false, deletion: false, compaction: false };

    fn deck() -> Deck {
        Dealer::new(&Load::preset(Workload::Typical)).unwrap().deck(0, 1, 1)
    }

    /// What a broker would serve of `turn` at `offset`, after `tamper` has had its way with the values.
    fn stored(turn: u64, offset: u64, codec: Codec, tamper: impl FnOnce(&mut Vec<Vec<u8>>)) -> Vec<u8> {
        let (mut deck, mut scratch, mut builder, mut bytes) = (deck(), Vec::new(), Builder::default(), Vec::new());
        let records = deck.deal(turn).batch().records(&mut scratch).unwrap();
        let mut values: Vec<_> = records.map(|record| record.unwrap().value.unwrap().to_vec()).collect();
        tamper(&mut values);
        values.iter().for_each(|value| builder.push(0, None, Some(value), &[]));
        builder.finish(codec, None, &mut bytes);
        bytes[..8].copy_from_slice(&offset.to_be_bytes());
        bytes
    }

    /// Turns 0 and 1 were acknowledged at offsets 0 and 16, and the oldest offset still kept is `first`.
    fn compare(log: &[Vec<u8>], first: u64, allowed: Allowed) -> Result<String> {
        let entries = [0, 1].map(|turn| Entry { offset: turn * 16, turn, lane: 0, messages: 16 });
        let mut comparison = Comparison::new(vec![entries.into()], vec![deck()], allowed);
        for bytes in log {
            comparison.batch(0, Batch::parse(bytes).unwrap()).map_err(|how| differs(0, how))?;
        }
        comparison.finish(&[first])
    }

    fn intact(turn: u64, offset: u64) -> Vec<u8> {
        stored(turn, offset, Codec::None, |_| {})
    }

    #[test]
    fn a_faithful_log_passes_even_if_the_broker_compressed_it() {
        let log = [intact(0, 0), stored(1, 16, Codec::Zstd, |_| {})];
        assert_eq!(compare(&log, 0, OURS_ALONE).unwrap(), "32 messages read back as written");
    }

    #[test]
    fn each_way_of_being_unfaithful_is_found() {
        let then = |tamper: fn(&mut Vec<Vec<u8>>)| vec![intact(0, 0), stored(1, 16, Codec::None, tamper)];
        let mut rotten = intact(0, 0);
        rotten[500] ^= 1;
        for (log, finding) in [
            (vec![rotten], "checksum"),
            (then(|values| values[3][500] ^= 1), "offset 19 is not"),
            (then(|values| values.swap(1, 2)), "offset 17 is not"),
            (then(|values| values.truncate(15)), "15 messages of 16"),
            (vec![intact(0, 0), intact(0, 16)], "offset 16 is not"),
            (vec![intact(0, 0), intact(1, 16), intact(1, 32)], "nobody sent"),
            (vec![intact(0, 0)], "offset 16 was acknowledged"),
            (vec![intact(1, 16)], "offset 0 was acknowledged"),
        ] {
            let outcome = compare(&log, 0, OURS_ALONE);
            assert!(matches!(&outcome, Err(Failure::Check(how)) if how.contains(finding)), "{finding}: {outcome:?}");
        }
    }

    #[test]
    fn compaction_excuses_only_messages_whose_key_comes_again() {
        // These messages all have the same, missing, key.
        let compare = |log: &[Vec<u8>]| compare(log, 0, Allowed { compaction: true, ..OURS_ALONE });
        assert_eq!(compare(&[intact(1, 16)]).unwrap(), "16 messages read back as written");
        assert!(compare(&[intact(0, 0)]).is_err());
        assert!(compare(&[intact(0, 16)]).is_err());
        let without_last = stored(1, 16, Codec::None, |values| values.truncate(15));
        assert!(matches!(compare(&[without_last]), Err(Failure::Check(how)) if how.contains("31 was the last")));
    }

    #[test]
    fn retention_excuses_only_what_lies_before_the_first_offset() {
        let retaining = Allowed { deletion: true, ..OURS_ALONE };
        assert!(compare(&[intact(1, 16)], 16, retaining).unwrap().ends_with("had deleted 16"));
        assert!(compare(&[intact(1, 16)], 0, retaining).is_err());
        assert!(compare(&[intact(1, 16)], 16, OURS_ALONE).is_err());
    }
}
