//! Follows a message through exchanges to its queues. Each exchange is visited once, so cycles end.

use std::sync::Arc;

use super::small::Visited;
use super::{Binding, Destination, Exchange, Queue, Refusal, Vhost};
use crate::message::{Parts, Properties};

struct Search<'a, 'out> {
    vhost: &'a Vhost,
    /// This search's queues are those from `start` on.
    out: &'out mut Vec<&'a Arc<Queue>>,
    start: usize,
    visited: Visited,
    /// The exchanges still to visit. The first is apart so that a plain chain allocates nothing.
    next: Option<&'a Exchange>,
    later: Vec<&'a Exchange>,
}

impl<'a> Search<'a, '_> {
    #[inline]
    fn reach_queue(&mut self, name: &str) {
        self.out.extend(self.vhost.queue(name));
        // Many keys may each match many queues.
        if self.out.len() - self.start > 2 * self.vhost.queue_count() {
            self.drop_repeats();
        }
    }

    fn reach_exchange(&mut self, name: &str) {
        if let Some(exchange) = self.vhost.exchange(name).filter(|exchange| self.visited.insert::<Exchange>(exchange)) {
            self.later.extend(self.next.replace(exchange));
        }
    }

    #[inline]
    fn visit(&mut self, exchange: &'a Exchange, routing_key: &[u8], copies: &[&[u8]], properties: &Properties<'_>) {
        let mut matched = false;
        exchange.find(routing_key, copies, properties, &mut |binding: &Binding| {
            matched = true;
            match &binding.destination {
                Destination::Queue(name) => self.reach_queue(name),
                Destination::Exchange(name) => self.reach_exchange(name),
            }
        });
        if let Some(alternate) = exchange.alternate.as_ref().filter(|_| !matched) {
            self.reach_exchange(alternate);
        }
    }

    #[inline]
    fn drop_repeats(&mut self) {
        let found = &mut self.out[self.start..];
        found.sort_unstable_by_key(|queue| queue.id);
        let mut kept = 0;
        for index in 0..found.len() {
            if kept == 0 || found[kept - 1].id != found[index].id {
                found[kept] = found[index];
                kept += 1;
            }
        }
        self.out.truncate(self.start + kept);
    }
}

impl Vhost {
    /// Appends each queue that the message reaches, once, in order of id. Fails only if its exchange does not exist.
    pub fn route<'a>(
        &'a self,
        message: Parts<'_>,
        properties: &Properties<'_>,
        out: &mut Vec<&'a Arc<Queue>>,
    ) -> Result<(), Refusal> {
        let mut copies = Vec::new();
        if properties.headers.is_some_and(|headers| headers.iter().any(|(name, _)| matches!(name, b"CC" | b"BCC"))) {
            copies.extend(properties.copy_keys("CC").chain(properties.copy_keys("BCC")));
        }
        let start = out.len();
        let mut search = Search { vhost: self, out, start, visited: Visited::default(), next: None, later: Vec::new() };
        if message.exchange.is_empty() {
            let keys = std::iter::once(message.routing_key).chain(copies);
            keys.filter_map(|key| str::from_utf8(key).ok()).for_each(|name| search.reach_queue(name));
        } else {
            if let Ok(name) = str::from_utf8(message.exchange) {
                search.reach_exchange(name);
            }
            if search.next.is_none() {
                return Err(Refusal::no_exchange(&self.name, &String::from_utf8_lossy(message.exchange)));
            }
            while let Some(exchange) = search.next.take().or_else(|| search.later.pop()) {
                search.visit(exchange, message.routing_key, &copies, properties);
            }
        }
        search.drop_repeats();
        Ok(())
    }
}
