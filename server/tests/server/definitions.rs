//! `/api/definitions`, with a file that RabbitMQ 4.2.5 exported.

use serde_json::{Value, json};

use crate::harness::Broker;
use crate::http::{Reply, get};
use crate::management::{column, expect, send};

const EXPORT: &str = include_str!("rabbitmq-4.2-export.json");
const IMPORT: &str = "POST /definitions?skip=description,permissions,tags,users";

fn sorted(file: &Value, section: &str) -> Vec<String> {
    let mut entries = Vec::from_iter(file[section].as_array().unwrap().iter().map(Value::to_string));
    entries.sort();
    entries
}

#[test]
fn rabbitmqs_export_is_imported_however_it_was_saved_and_comes_back_the_same() {
    let (broker, original) = (Broker::start(), serde_json::from_str(EXPORT).unwrap());
    let empty = get(&broker, "/api/definitions");
    assert_eq!(send(&broker, &format!("{IMPORT}&dry-run=true"), EXPORT).status, 204);
    assert_eq!(get(&broker, "/api/definitions"), empty);
    for saved in [format!("\u{feff}{}", EXPORT.trim_end().replace('\n', "\r\n")), EXPORT.into()] {
        assert_eq!(send(&broker, IMPORT, &saved).status, 204);
        let ours = get(&broker, "/api/definitions");
        for section in ["policies", "exchanges", "queues", "bindings"] {
            assert_eq!(sorted(&ours, section), sorted(&original, section));
        }
    }
    assert_eq!(get(&broker, "/api/queues/%2F/shop.mail")["policy"], "bounded");
    assert_eq!(column(&broker, "/api/topics", "name"), json!(["audit"]));

    let (other, ours) = (Broker::start(), get(&broker, "/api/definitions"));
    let from_rabbitmqctl = json!({
        "exchanges": [{ "vhost": "/", "name": "amq.rabbitmq.log", "type": "topic" }],
        "parameters": [{ "vhost": "/", "component": "vhost-limits", "name": "limits", "value": [] }],
    });
    for (file, status) in [(ours.clone(), 204), (from_rabbitmqctl, 204), (Value::Null, 400)] {
        expect(&other, [("POST /definitions", file, status)]);
    }
    assert_eq!(get(&other, "/api/definitions"), ours);
}

#[test]
fn all_that_cannot_be_honoured_is_named_and_nothing_is_imported() {
    let broker = Broker::start();
    expect(&broker, [("PUT /exchanges/%2F/unrouted", json!({ "type": "direct" }), 201)]);
    let (before, mut file) = (get(&broker, "/api/definitions"), serde_json::from_str::<Value>(EXPORT).unwrap());
    let refused = |request, file: &Value, causes: &[&str]| {
        let Reply { status, body: reply, .. } = send(&broker, request, &file.to_string());
        assert!(status == 400 && causes.iter().all(|cause| reply.contains(cause)), "{reply}");
        assert!(!reply.contains("secret") && !reply.contains(file["users"][1]["password_hash"].as_str().unwrap()));
        assert_eq!((get(&broker, "/api/definitions"), get(&broker, "/api/topics")), (before.clone(), json!([])));
    };
    refused(IMPORT, &file, &["exchanges[2] 'unrouted' in '/': inequivalent arg 'type'"]);
    file["exchanges"].as_array_mut().unwrap().pop();
    refused("POST /definitions", &file, &["millrun user add` ('shop')", IMPORT.split_once('?').unwrap().1]);
    refused("POST /definitions?skip=queues", &file, &["`queues` cannot be skipped"]);

    file["parameters"] =
        json!([{ "component": "shovel", "name": "out", "value": { "dest-uri": "amqp://a:secret@b" } }]);
    file["vhosts"][1]["metadata"]["default_queue_type"] = json!("quorum");
    file["exchanges"][1]["type"] = json!("x-delayed-message");
    file["policies"][0]["definition"]["ha-mode"] = json!("all");
    file["queues"][0] = json!(7);
    file["quues"] = json!([{}]);
    let causes =
        ["'shovel' 'out'", "default_queue_type of vhost 'staging'", "x-delayed", "ha-mode", "queues[0]", "quues"];
    refused(IMPORT, &file, &causes);
}

#[test]
fn the_file_of_one_virtual_host_can_go_into_another() {
    let broker = Broker::start();
    assert_eq!(send(&broker, IMPORT, EXPORT).status, 204);
    let file = get(&broker, "/api/definitions/staging");
    expect(
        &broker,
        [
            ("POST /definitions", file.clone(), 400),
            ("POST /definitions/copy", file.clone(), 404),
            ("GET /definitions/copy", Value::Null, 400),
            ("PUT /vhosts/copy", Value::Null, 201),
            ("POST /definitions/copy", get(&broker, "/api/definitions"), 400),
            ("POST /definitions/copy", file, 204),
            ("POST /definitions/copy", json!({ "queues": [{ "name": "amq.gen-1" }] }), 204),
        ],
    );
    assert_eq!(column(&broker, "/api/queues/copy", "name"), json!(["amq.gen-1", "café"]));
    assert_eq!(column(&broker, "/api/queues/copy", "durable"), json!([true, true]));
}
