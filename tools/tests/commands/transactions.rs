//! How `consume` and `dump` show a topic that transactions wrote.

use millrun::client::{Connection, Transactor};
use millrun_engine::batch::{Batch, Builder, Codec};

use crate::harness::{Broker, Outcome, millrun};

async fn begin(transactor: &mut Transactor, value: &str) {
    let (mut builder, mut bytes) = (Builder::default(), Vec::new());
    builder.push(0, None, Some(value.as_bytes()), &[]);
    builder.finish(Codec::None, None, &mut bytes);
    transactor.begin(Batch::parse(&bytes).unwrap()).await.unwrap();
}

#[tokio::test]
async fn consume_prints_only_what_is_committed_and_dump_shows_the_markers() {
    let broker = Broker::start();
    broker.run("topic create t").text();
    let mut cluster = Connection::open(broker.ready["kafka"].as_str().unwrap()).await.unwrap();
    let leader = cluster.topic("t").await.unwrap().leaders.remove(0);
    let mut transactor = Transactor::open(&mut cluster, "x", "unused", "t", &leader).await.unwrap();
    for (value, commits) in [("a", true), ("aborted", false), ("b", true), ("aborted", false)] {
        begin(&mut transactor, value).await;
        transactor.end(commits).await.unwrap();
    }
    begin(&mut transactor, "c").await;
    broker.run("produce t d").text();

    let consume = |flags: &str| broker.run(&format!("consume t {flags}")).text().replace('\n', "");
    for (flags, expected) in
        [("--until end", "ab"), ("--until 0s-ago", "ab"), ("--from 1 --count 1", "b"), ("--from 2 --until 4", "")]
    {
        assert_eq!(consume(flags), expected, "{flags}");
    }
    assert_eq!([consume("--group g --count 1"), consume("--group g --until end")], ["a", "b"]);
    assert_eq!(broker.run("lag --json").json()[0]["lag"], 2, "the group is past the last marker");
    transactor.end(true).await.unwrap();
    assert_eq!(consume("--group g --until end"), "cd");

    let dump =
        Outcome::of(millrun("dump --topic t --records").arg(broker.ready["data_dir"].as_str().unwrap()), b"").text();
    let markers: Vec<_> = dump.lines().map(str::trim).filter(|line| line.contains("marker=")).take(2).collect();
    assert_eq!(markers, ["1 marker=commit", "3 marker=abort"], "{dump}");
    assert!(dump.contains("epoch=1 sequence=0 transactional") && dump.contains("epoch=1 control"), "{dump}");
}
