//! Reading and routing an ordinary message must not touch the allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use millrun_engine::message::{Properties, Value, without_bcc};
use millrun_engine::routing::ExchangeKind::{ConsistentHash, Direct};

use crate::broker::{Broker, message};

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the ones that this needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn an_ordinary_publish_allocates_nothing() {
    let mut broker = Broker::default();
    broker.exchange("hashed", ConsistentHash, table! {});
    broker.exchange("front", Direct, table! { "alternate-exchange" => "amq.fanout" });
    (0..1000).for_each(|number| broker.bind("amq.direct", "a.b", &format!("key{number}")));
    for (source, key) in [("amq.direct", "a.b"), ("amq.fanout", ""), ("amq.topic", "#.b.#"), ("hashed", "2")] {
        broker.bind(source, "a.b", key);
        broker.bind(source, "other", key);
    }
    broker.bind_with("amq.headers", "other", "", table! { "format" => "pdf", "pages" => 2 });

    let mut queues = Vec::with_capacity(8);
    for exchange in ["", "amq.direct", "amq.fanout", "amq.topic", "amq.headers", "hashed", "front"] {
        let message = message(exchange, "a.b", table! { "format" => "pdf", "pages" => 2 });
        let before = ALLOCATIONS.get();
        let properties = Properties::parse(message.parts().properties).unwrap();
        properties.check().unwrap();
        broker.vhost().route(message.parts(), &properties, &mut queues).unwrap();
        assert!(without_bcc(&message, &properties).is_none());
        assert_eq!(ALLOCATIONS.get(), before, "through '{exchange}'");
        assert!(queues.drain(..).count() > 0);
    }
}
