//! Writes a definitions file. What a broker makes by itself is left out, and so is what ends with a connection.

use millrun_engine::routing::{Destination, Vhost};
use serde::Serialize;
use serde_json::{Value, json};

use crate::http::Refusal;
use crate::http::management::queues::KIND_ARGUMENT;
use crate::http::management::{bindings, policies};
use crate::report::table_to_json;

/// The file of a single virtual host does not name it, so that it can be imported into another.
pub(super) fn file(vhosts: &[&Vhost], is_single: bool) -> Result<Value, Refusal> {
    let [mut policies, mut exchanges, mut queues, mut bindings] = [const { Vec::new() }; 4];
    for vhost in vhosts {
        let home = Some(&*vhost.name).filter(|_| !is_single);
        policies.extend(vhost.policies().map(|policy| entry(policies::describe(&vhost.name, policy), home)));
        for it in vhost.exchanges().filter(|it| !it.name.is_empty() && !it.name.starts_with("amq.")) {
            let exchange = json!({
                "name": it.name, "type": it.kind.name(), "durable": it.durable, "auto_delete": it.auto_delete,
                "internal": it.internal, "arguments": table_to_json(&it.arguments),
            });
            exchanges.push(entry(exchange, home));
        }
        for it in vhost.queues().filter(|it| it.owner.is_none()) {
            // Spelled out, since RabbitMQ's virtual host may have another default.
            let mut arguments = table_to_json(&it.arguments);
            arguments.insert(KIND_ARGUMENT.into(), it.kind.name().into());
            let queue = json!({ "name": it.name, "durable": it.durable, "auto_delete": it.auto_delete, "arguments": arguments });
            queues.push(entry(queue, home));
        }
        for binding in vhost.bindings() {
            if let Destination::Queue(name) = &binding.destination
                && vhost.queue(name).is_some_and(|queue| queue.owner.is_some())
            {
                continue;
            }
            let row = bindings::describe(&vhost.name, binding);
            if row.routing_key.as_bytes() != binding.key {
                return Err(Refusal::bad(format!(
                    "the binding from '{}' to '{}' in vhost '{}' has a key that is not UTF-8, which JSON cannot hold",
                    row.source, row.destination, row.vhost
                )));
            }
            bindings.push(entry(row, home));
        }
    }
    let mut file = json!({
        "product_name": "Millrun",
        "product_version": env!("CARGO_PKG_VERSION"),
        "rabbitmq_definition_format": if is_single { super::plan::SINGLE_FORMAT } else { "cluster" },
    });
    for (section, entries) in
        [("policies", policies), ("exchanges", exchanges), ("queues", queues), ("bindings", bindings)]
    {
        file[section] = entries.into();
    }
    if !is_single {
        file["vhosts"] = vhosts.iter().map(|vhost| json!({ "name": vhost.name })).collect();
    }
    Ok(file)
}

fn entry(row: impl Serialize, vhost: Option<&str>) -> Value {
    let mut row = json!(row);
    let fields = row.as_object_mut().expect("a row is an object");
    fields.retain(|name, _| !matches!(&**name, "vhost" | "properties_key"));
    fields.extend(vhost.map(|vhost| ("vhost".into(), vhost.into())));
    row
}
