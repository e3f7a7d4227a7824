//! The batches that producers send, encoded and compressed before the clock starts.
//!
//! A producer deals from its deck, round and round. Sending a batch again costs a new header and a checksum;
//! in uncompressed generated batches each value also gets a new serial number, so that no two are alike.
//! A deck and a turn give back exactly what was sent, so the check needs no copy of it.

use std::rc::Rc;

use millrun_engine::batch::{Batch, Builder, Codec, HEADER_BYTES, Producer};

use super::plan::{Load, Payload, REQUEST_BYTES_MAX};
use crate::failure::{Result, refuse};
use crate::lines::Lines;

const SERIAL_BYTES: usize = 8;

pub struct Card {
    bytes: Vec<u8>,
    pub messages: u32,
    /// Bytes of keys and values.
    pub payload: u64,
    /// Where each value starts, if they take serial numbers.
    values: Vec<u32>,
}

pub struct Deck {
    /// Shared among producers unless they take serial numbers.
    cards: Rc<Vec<Card>>,
    first: usize,
    serial_bytes: usize,
    lane: u64,
    lanes: u64,
}

/// Makes decks. A file is read once, here.
pub struct Dealer<'a> {
    load: &'a Load,
    lines: Option<Rc<Vec<Card>>>,
}

impl<'a> Dealer<'a> {
    pub fn new(load: &'a Load) -> Result<Self> {
        let Payload::Input(path) = &load.payload else { return Ok(Self { load, lines: None }) };
        let (mut lines, mut packer) = (Lines::open(path, REQUEST_BYTES_MAX)?, Packer::new(load, 0));
        while let Some(line) = lines.next_line()? {
            packer.push(line);
        }
        packer.close();
        let is_blank = packer.cards.iter().all(|card| card.payload == 0);
        refuse(is_blank, &format!("{}: there are no lines to send", path.display()))?;
        Ok(Self { load, lines: Some(Rc::new(packer.cards)) })
    }

    /// The deck for one of `lanes` connections, whose requests hold up to `partitions` batches.
    pub fn deck(&self, lane: usize, lanes: usize, partitions: usize) -> Deck {
        let mut deck = Deck { cards: Rc::default(), first: 0, serial_bytes: 0, lane: lane as u64, lanes: lanes as u64 };
        if let Some(cards) = &self.lines {
            (deck.cards, deck.first) = (cards.clone(), cards.len() * lane / lanes);
        } else if let Payload::Size(size) = self.load.payload {
            let (mut packer, mut value) = (Packer::new(self.load, deck.lane), vec![0; size as usize]);
            let request = |cards: &[Card]| cards.first().map_or(0, |card| (card.size() * cards.len()) as u64);
            while packer.cards.len() < partitions && request(&packer.cards) <= self.load.request {
                packer.random.fill(&mut value);
                packer.push(&value);
            }
            if self.load.codec == Codec::None {
                packer.cards.iter_mut().for_each(Card::find_values);
                deck.serial_bytes = value.len().min(SERIAL_BYTES);
            }
            deck.cards = Rc::new(packer.cards);
        }
        deck
    }
}

impl Deck {
    /// How many turns in a row can be dealt and held at once.
    pub fn hand_max(&self) -> usize {
        if self.serial_bytes == 0 { usize::MAX } else { self.cards.len() }
    }

    /// The messages in an average batch, and its size.
    pub fn average(&self) -> (f64, f64) {
        let mean = |of: fn(&Card) -> f64| self.cards.iter().map(of).sum::<f64>() / self.cards.len() as f64;
        (mean(|card| card.messages.into()), mean(|card| card.size() as f64))
    }

    pub fn card(&self, turn: u64) -> &Card {
        &self.cards[self.index(turn)]
    }

    /// Makes the card for `turn` hold that turn's values.
    pub fn deal(&mut self, turn: u64) -> &Card {
        let (index, width) = (self.index(turn), self.serial_bytes);
        if width > 0 {
            let card = &mut Rc::get_mut(&mut self.cards).expect("such a deck has one owner")[index];
            let first = (turn * self.lanes + self.lane) * u64::from(card.messages);
            for (serial, &at) in (first..).zip(&card.values) {
                // An odd multiplier keeps serial numbers distinct and makes them look random.
                let serial = serial.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
                match card.bytes[at as usize..][..width].first_chunk_mut() {
                    Some(whole) => *whole = serial,
                    None => card.bytes[at as usize..][..width].copy_from_slice(&serial[..width]),
                }
            }
        }
        &self.cards[index]
    }

    fn index(&self, turn: u64) -> usize {
        (self.first + turn as usize) % self.cards.len()
    }
}

impl Card {
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn body(&self) -> &[u8] {
        &self.bytes[HEADER_BYTES..]
    }

    /// Good for its records; its checksum is out of date.
    pub fn batch(&self) -> Batch<'_> {
        Batch::parse(&self.bytes).expect("the builder made it")
    }

    /// The header under which `producer` sends this body at `now_ms`.
    pub fn header(&self, producer: Producer, now_ms: i64) -> [u8; HEADER_BYTES] {
        let mut header = self.batch().header;
        header.restamp(producer, now_ms, self.body());
        *header.as_bytes()
    }

    fn find_values(&mut self) {
        let (batch, mut scratch) = (self.batch(), Vec::new());
        let values = batch.records(&mut scratch).expect("the builder made it").filter_map(|record| record.ok()?.value);
        self.values = values.map(|value| (value.as_ptr().addr() - self.bytes.as_ptr().addr()) as u32).collect();
    }
}

/// Packs values into cards of about `--batch` bytes.
struct Packer<'a> {
    load: &'a Load,
    builder: Builder,
    random: fastrand::Rng,
    key: Vec<u8>,
    payload: u64,
    cards: Vec<Card>,
}

impl<'a> Packer<'a> {
    fn new(load: &'a Load, seed: u64) -> Self {
        let (random, key) = (fastrand::Rng::with_seed(seed), vec![0; load.key_size as usize]);
        Self { load, builder: Builder::default(), random, key, payload: 0, cards: Vec::new() }
    }

    fn push(&mut self, value: &[u8]) {
        let payload = (self.key.len() + value.len()) as u64;
        // Counting messages too bounds a batch of empty lines.
        if (self.payload + payload).max(self.builder.count().into()) > self.load.batch {
            self.close();
        }
        self.random.fill(&mut self.key);
        self.builder.push(0, Some(&self.key[..]).filter(|key| !key.is_empty()), Some(value), &[]);
        self.payload += payload;
    }

    fn close(&mut self) {
        if !self.builder.is_empty() {
            let (messages, mut bytes) = (self.builder.count(), Vec::new());
            self.builder.finish(self.load.codec, None, &mut bytes);
            bytes.shrink_to_fit();
            self.cards.push(Card { bytes, messages, payload: std::mem::take(&mut self.payload), values: Vec::new() });
        }
    }
}
