//! `millrun topic`.

use std::io::{self, Write};

use anyhow::anyhow;
use millrun_server::report::{Topic, TopicDetail};
use serde::Serialize;

use super::{Server, Span, UNKNOWN, block_on, locate, offset, parse_topic, rate};
use crate::confirm::Confirmation;
use crate::failure::Result;
use crate::output::Output;
use crate::point::Point;
use crate::table::Table;
use crate::units::{self, parse_assignment};

const EXAMPLES: &str = "\
Examples:
  millrun topic list
  millrun topic create orders --partitions 6 --topic-config retention.ms=86400000
  millrun topic trim orders --until 2d-ago";

/// Shown even when they were not set, since they decide what is kept.
const KEY_CONFIGS: [&str; 3] = ["cleanup.policy", "retention.bytes", "retention.ms"];

#[derive(Debug, clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    server: Server,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// List the topics
    #[command(before_help = "Examples:\n  millrun topic list")]
    List,
    /// Show a topic's partitions and configs
    #[command(
        before_help = "Examples:\n  millrun topic show orders\n  millrun topic show orders --json     with every config"
    )]
    Show {
        #[arg(value_parser = parse_topic)]
        name: String,
    },
    /// Create a topic
    #[command(
        before_help = "Examples:\n  millrun topic create prices --partitions 6 --topic-config cleanup.policy=compact"
    )]
    Create(Shape),
    /// Add partitions or change configs
    #[command(before_help = "Examples:\n  millrun topic edit orders --partitions 12 --unset retention.ms")]
    #[command(group = clap::ArgGroup::new("edits").args(["partitions", "topic_config", "unset"]).required(true).multiple(true))]
    Edit {
        #[command(flatten)]
        shape: Shape,
        /// Put a config back to its default; may be repeated
        #[arg(long, value_name = "NAME")]
        unset: Vec<String>,
    },
    /// Delete a topic's older records
    #[command(
        before_help = "Examples:\n  millrun topic trim orders --until 2d-ago\n  millrun topic trim orders --until end --yes"
    )]
    Trim(Trim),
    /// Delete a topic, its records, and groups' offsets in it
    #[command(before_help = "Examples:\n  millrun topic delete orders")]
    Delete {
        #[arg(value_parser = parse_topic)]
        name: String,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

#[derive(Debug, clap::Args)]
struct Shape {
    #[arg(value_parser = parse_topic)]
    name: String,
    /// How many partitions the topic is to have
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// A config, under Kafka's name; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_assignment)]
    topic_config: Vec<(String, String)>,
}

#[derive(Debug, clap::Args)]
struct Trim {
    #[arg(value_parser = parse_topic)]
    name: String,
    /// The first record to keep: an offset, end, end-10, 15m-ago or a time
    #[arg(long, value_name = "POINT")]
    until: Point,
    /// Only this partition
    #[arg(long, value_name = "N")]
    partition: Option<u32>,
    #[command(flatten)]
    confirmation: Confirmation,
}

#[derive(Serialize)]
struct Trimmed {
    partition: i32,
    start: u64,
    deleted: u64,
}

pub fn run(Args { action, server }: Args, output: Output) -> Result<()> {
    let show = |name: &str| server.topic(name).and_then(|topic| output.print(&topic, |out| write_detail(out, &topic)));
    block_on(async {
        match action {
            Action::List => {
                let topics: Vec<Topic> = server.get("/api/topics")?;
                output.print(&topics, |out| write_list(out, &topics))
            }
            Action::Show { name } => show(&name),
            Action::Create(Shape { name, partitions, topic_config }) => {
                server.kafka().await?.1.create_topic(&name, partitions.unwrap_or(-1), &topic_config).await?;
                show(&name)
            }
            Action::Edit { shape, unset } => edit(&server, &shape, unset).await.and_then(|()| show(&shape.name)),
            Action::Trim(args) => trim(&server, args, output).await,
            Action::Delete { name, confirmation } => {
                let topic = server.topic(&name)?.topic;
                let what = format!(
                    "topic {name}, with {} records in {}",
                    units::count(topic.records),
                    units::size(topic.size_bytes)
                );
                confirmation.ask(|err| writeln!(err, "This deletes {what}."))?;
                server.kafka().await?.1.delete_topic(&name).await?;
                output.print(&topic, |out| writeln!(out, "Deleted {what}."))
            }
        }
    })
}

/// Partitions are tried first and added last, so that a refusal of either part changes nothing.
async fn edit(server: &Server, shape: &Shape, unset: Vec<String>) -> Result<()> {
    let (topic, (_, mut kafka)) = (server.topic(&shape.name)?.topic, server.kafka().await?);
    let partitions = shape.partitions.filter(|&count| count as usize != topic.partitions);
    if let Some(count) = partitions {
        kafka.grow_topic(&shape.name, count, true).await?;
    }
    let set = shape.topic_config.iter().map(|(name, value)| (name.clone(), Some(value.clone())));
    kafka.configure_topic(&shape.name, &Vec::from_iter(set.chain(unset.into_iter().map(|name| (name, None))))).await?;
    if let Some(count) = partitions {
        kafka.grow_topic(&shape.name, count, false).await?;
    }
    Ok(())
}

async fn trim(server: &Server, Trim { name, until, partition, confirmation }: Trim, output: Output) -> Result<()> {
    let topic = server.topic(&name)?;
    if topic.configs.iter().any(|config| config.name == "cleanup.policy" && config.value == "compact") {
        return Err(anyhow!("{name} is only compacted; to trim it, set cleanup.policy=compact,delete").into());
    }
    let spans = Span::of(&topic, partition)?;
    // A mistyped offset must not turn into "everything".
    if let Point::Offset(offset) = until
        && let Some(span) = spans.iter().find(|span| span.end < offset)
    {
        return Err(anyhow!("partition {} ends at {}, before {offset}", span.partition, span.end).into());
    }
    let (_, mut kafka) = server.kafka().await?;
    let starts = locate(&mut kafka, &name, &spans, until).await?;
    let rows = spans.iter().zip(&starts);
    let rows = Vec::from_iter(rows.map(|(span, at)| Trimmed {
        partition: at.partition,
        start: at.offset,
        deleted: at.offset - span.start,
    }));
    let mut table = Table::new(&[">PARTITION", ">NEW START", ">DELETED"]);
    rows.iter()
        .for_each(|row| table.row([row.partition.to_string(), row.start.to_string(), units::count(row.deleted)]));
    confirmation.ask(|err| writeln!(err, "This deletes records from {name}:").and_then(|()| table.write(err)))?;
    kafka.trim(&name, &starts).await?;
    output.print(&rows, |out| table.write(out))
}

fn write_list(out: &mut dyn Write, topics: &[Topic]) -> io::Result<()> {
    let mut table = Table::new(&["TOPIC", ">PARTITIONS", ">RECORDS", ">SIZE", ">PRODUCED/S"]);
    for topic in topics {
        let partitions = match topic.damaged_partitions {
            0 => topic.partitions.to_string(),
            damaged => format!("{} ({damaged} damaged)", topic.partitions),
        };
        table.row([
            topic.name.clone(),
            partitions,
            units::count(topic.records),
            units::size(topic.size_bytes),
            rate(topic.produce_rate),
        ]);
    }
    table.write(out)
}

fn write_detail(out: &mut dyn Write, detail: &TopicDetail) -> io::Result<()> {
    let mut partitions = Table::new(&[">PARTITION", ">START", ">END", ">SIZE", ">PRODUCED/S"]);
    for at in &detail.by_partition {
        let size = at.size_bytes.map_or(UNKNOWN.into(), units::size);
        partitions.row([at.partition.to_string(), offset(at.start), offset(at.end), size, rate(at.produce_rate)]);
    }
    let mut configs = Table::new(&["CONFIG", "VALUE", "SOURCE"]);
    let notable =
        detail.configs.iter().filter(|config| config.source != "default" || KEY_CONFIGS.contains(&&*config.name));
    notable.for_each(|config| configs.row([&config.name, &config.value, &config.source]));
    write_list(out, std::slice::from_ref(&detail.topic))?;
    [partitions, configs].iter().try_for_each(|table| writeln!(out).and_then(|()| table.write(out)))
}
