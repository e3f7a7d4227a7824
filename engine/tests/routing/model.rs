//! Seeded random changes, checked against naive models.

use std::collections::BTreeSet;

use fastrand::Rng;
use millrun_engine::message::Value;
use millrun_engine::routing::{Change, Declaration, Destination, ExchangeKind, ExchangeRecord, Record, Topology};

use crate::broker::{Broker, bind, binding, delete_exchange, exchange, queue, snapshot, unbind};
use crate::policies;

fn dotted(dice: &mut Rng, words: &[&str]) -> String {
    Vec::from_iter((0..dice.usize(..6)).map(|_| words[dice.usize(..words.len())])).join(".")
}

fn words(key: &str) -> Vec<&str> {
    key.split('.').filter(|_| !key.is_empty()).collect()
}

fn matches(pattern: &[&str], key: &[&str]) -> bool {
    match pattern {
        [] => key.is_empty(),
        ["#", rest @ ..] => (0..=key.len()).any(|skipped| matches(rest, &key[skipped..])),
        [word, rest @ ..] => !key.is_empty() && ["*", key[0]].contains(word) && matches(rest, &key[1..]),
    }
}

#[test]
fn the_topic_trie_agrees_with_trying_every_pattern() {
    for seed in 0..40 {
        let (mut dice, mut broker, mut bound) = (Rng::with_seed(seed), Broker::default(), BTreeSet::new());
        for step in 0..150 {
            if dice.u8(..3) > 0 {
                let (queue, pattern) =
                    (format!("q{}", dice.u8(..40)), dotted(&mut dice, &["a", "b", "", "*", "#", "#"]));
                broker.bind("amq.topic", &queue, &pattern);
                bound.insert((queue, pattern));
            } else if let Some((queue, pattern)) = dice.choice(bound.clone()) {
                broker.change(unbind(binding("amq.topic", &queue, &pattern, table! {})));
                bound.remove(&(queue, pattern));
            }
            let key = dotted(&mut dice, &["a", "a", "b", "", "*", "#"]);
            let matching = bound.iter().filter(|(_, pattern)| matches(&words(pattern), &words(&key)));
            let expected = Vec::from_iter(BTreeSet::from_iter(matching.map(|(queue, _)| queue.as_str()))).join(" ");
            assert_eq!(broker.route("amq.topic", &key), expected, "seed {seed}, step {step}, key '{key}'");
        }
    }
}

fn any_change(dice: &mut Rng, topology: &Topology) -> Change {
    let (name, other) = (dice.u8(..5).to_string(), dice.u8(..5).to_string());
    let destination = if dice.bool() { other.clone() } else { format!(">{other}") };
    let binding = binding(&name, &destination, &dice.u8(1..4).to_string(), table! {});
    let (durable, auto_delete) = (dice.u8(..4) > 0, dice.u8(..3) == 0);
    match dice.u8(..100) {
        0..15 => Change::DeclareQueue(Declaration { durable, ..queue(&name, table! {}) }),
        15..30 => {
            let kind = dice.choice([ExchangeKind::Direct, ExchangeKind::Fanout, ExchangeKind::Topic]).unwrap();
            Change::DeclareExchange(ExchangeRecord { durable, auto_delete, ..exchange(&name, kind, table! {}) })
        }
        30..70 => bind(binding),
        70..80 => unbind(binding),
        80..84 => delete_exchange(&name, dice.bool()),
        84..88 => dice.choice(topology.queues()).map_or(Change::DropTransient, |queue| Change::DeleteQueue(queue.id)),
        88..92 => {
            let definition = table! { "max-length" => dice.i64(0..9), "alternate-exchange" => &*other };
            policies::set(&name, &format!("[{name}{other}]"), dice.i64(0..2), definition)
        }
        92..94 => policies::delete(&name),
        94 => Change::DropTransient,
        95 => Change::DeleteVhost("/".into()),
        _ => Change::CreateVhost("/".into()),
    }
}

/// Routes by looking at every listed binding.
fn naive_route(broker: &Broker, start: &str, key: &str) -> String {
    let (vhost, mut exchanges, mut queues) = (broker.vhost(), vec![start], BTreeSet::new());
    let mut seen = BTreeSet::new();
    while let Some(name) = exchanges.pop() {
        let Some(exchange) = vhost.exchange(name).filter(|_| seen.insert(name)) else { continue };
        let outbound = vhost.bindings().filter(|binding| *binding.source == *name);
        let matched =
            Vec::from_iter(outbound.filter(|bound| exchange.kind == ExchangeKind::Fanout || bound.key == key));
        exchanges.extend(exchange.alternate.as_deref().filter(|_| matched.is_empty()));
        for binding in matched {
            match &binding.destination {
                Destination::Queue(name) => drop(queues.insert(&**name)),
                Destination::Exchange(name) => exchanges.push(name),
            }
        }
    }
    Vec::from_iter(queues).join(" ")
}

/// All that a topology holds, including what it works out from its records.
fn described(topology: &Topology) -> String {
    let exchanges = topology.vhosts().flat_map(|vhost| vhost.exchanges());
    let derived = Vec::from_iter(exchanges.map(|exchange| (&exchange.policy, &exchange.alternate)));
    format!("{:?}", (snapshot(topology), Vec::from_iter(topology.queues()), derived, topology.binding_count()))
}

fn replayed(mut topology: Topology, records: &[Record]) -> String {
    for record in records {
        topology.apply(postcard::from_bytes(&postcard::to_stdvec(record).unwrap()).unwrap());
    }
    described(&topology)
}

#[test]
fn routing_and_every_kind_of_replay_agree_after_any_changes() {
    for seed in 0..25 {
        let (mut dice, mut broker) = (Rng::with_seed(seed), Broker::default());
        for _ in 0..6 {
            let earlier = (broker.topology.clone(), described(&broker.topology));
            for _ in 0..40 {
                broker.try_change(any_change(&mut dice, &broker.topology)).ok();
            }
            assert_eq!(described(&earlier.0), earlier.1, "seed {seed}: a clone changed");

            let (expected, snapshot) = (described(&broker.topology), snapshot(&broker.topology));
            let trimmed = [&broker.log[dice.usize(..=broker.log.len())..], &snapshot].concat();
            for records in [&broker.log, &snapshot, &trimmed] {
                assert_eq!(replayed(Topology::default(), records), expected, "seed {seed}");
            }
            assert_eq!(replayed(broker.topology.clone(), &snapshot[..dice.usize(..=snapshot.len())]), expected);

            for exchange in broker.topology.vhosts().flat_map(|vhost| vhost.exchanges()).skip(1) {
                assert_eq!(broker.route(&exchange.name, "2"), naive_route(&broker, &exchange.name, "2"), "seed {seed}");
            }
        }
    }
}
