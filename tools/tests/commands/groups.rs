//! `group`, `lag`, and `consume --group`.

use serde_json::json;

use crate::harness::Broker;

#[test]
fn a_group_resumes_where_it_stopped_or_was_sent() {
    let broker = Broker::start();
    broker.run("produce t a b c d e").text();
    let next = |count| broker.run(&format!("consume t --group g --count {count} --until end")).text();
    assert_eq!([next(2), next(1), next(9), next(9)], ["a\nb\n", "c\n", "d\ne\n", ""]);
    broker.run("group seek g start").fails(2, "--yes");
    assert_eq!(
        broker.run("group seek g end-2 --yes --json").json(),
        json!([{"topic": "t", "partition": 0, "from": 5, "to": 3}])
    );
    assert_eq!(next(1), "d\n");
    broker.run("group seek g 1h-ago --yes").text();
    assert_eq!(broker.run("group show g --json").json()["lag"], 5);

    broker.run("group delete g").fails(2, "--yes");
    broker.run("group delete g --yes").text();
    assert_eq!(broker.run("group list --json").json(), json!([]));
    broker.run("group seek g start --yes").fails(1, "--topic");
}

#[test]
fn lag_is_shown_selected_and_checked() {
    let broker = Broker::start();
    broker.run("produce t a b c").text();
    for (group, point) in [("billing", "1"), ("odd/\x1b[2J?", "end")] {
        broker.run(&format!("group seek {group} {point} --topic t --yes")).text();
    }
    let rows = broker.run("lag bill* --json").json();
    let [row] = &rows.as_array().unwrap()[..] else { panic!("{rows}") };
    let mut fields = Vec::from_iter(row.as_object().unwrap().keys().map(String::as_str));
    fields.sort_unstable();
    assert_eq!(
        fields.join(" "),
        "consume_rate consumers kind lag name oldest_seconds produce_rate recovery_seconds source"
    );
    assert_eq!(row["lag"], 2);
    broker.run("lag --fail-above 1 --watch").fails(4, "billing is 2 behind");
    for words in ["lag --fail-above 2", "lag --by-partition", "group list", "group show odd/\x1b[2J?"] {
        let table = broker.run(words).text();
        assert!(table.contains(r"odd/\x1b[2J?") && !table.contains('\x1b'), "{table}");
    }
}
