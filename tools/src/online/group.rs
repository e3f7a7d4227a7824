//! `millrun group`.

use std::io::{self, Write};

use anyhow::anyhow;
use clap::builder::NonEmptyStringValueParser;
use millrun_server::report::{Group, GroupDetail};
use serde::Serialize;

use super::{Server, Span, UNKNOWN, block_on, count, lag, locate, offset, parse_topic};
use crate::confirm::Confirmation;
use crate::failure::Result;
use crate::output::Output;
use crate::point::Point;
use crate::table::{Table, escape};

const EXAMPLES: &str = "\
Examples:
  millrun group list
  millrun group show billing
  millrun group seek billing 15m-ago";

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
    /// List the groups
    #[command(before_help = "Examples:\n  millrun group list")]
    List,
    /// Show a group's members and offsets
    #[command(before_help = "Examples:\n  millrun group show billing")]
    Show {
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,
    },
    /// Move the offsets of a group that has no members
    #[command(
        before_help = "Examples:\n  millrun group seek billing start\n  millrun group seek billing 1200 --topic orders --partition 3"
    )]
    Seek(Seek),
    /// Delete a group that has no members, and its offsets
    #[command(before_help = "Examples:\n  millrun group delete billing")]
    Delete {
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

#[derive(Debug, clap::Args)]
struct Seek {
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    name: String,
    /// The next record to read: start, end, an offset, end-10, 15m-ago or a time
    point: Point,
    /// Only this topic, which may be new to the group [default: those that it has offsets in]
    #[arg(long, value_name = "NAME", value_parser = parse_topic)]
    topic: Option<String>,
    /// Only this partition
    #[arg(long, value_name = "N", requires = "topic")]
    partition: Option<u32>,
    #[command(flatten)]
    confirmation: Confirmation,
}

#[derive(Serialize)]
struct Moved {
    topic: String,
    partition: i32,
    from: Option<u64>,
    to: u64,
}

pub fn run(Args { action, server }: Args, output: Output) -> Result<()> {
    block_on(async {
        match action {
            Action::List => {
                let groups: Vec<Group> = server.get("/api/groups")?;
                output.print(&groups, |out| write_list(out, &groups))
            }
            Action::Show { name } => {
                server.group(&name).and_then(|group| output.print(&group, |out| write_detail(out, &group)))
            }
            Action::Seek(args) => seek(&server, args, output).await,
            Action::Delete { name, confirmation } => {
                let shown = escape(name.as_bytes());
                let group = server.idle_group(&name)?.ok_or_else(|| anyhow!("there is no group `{shown}`"))?;
                confirmation.ask(|err| {
                    writeln!(err, "This deletes group {shown} and its offsets:")?;
                    lag::write_partitions(err, &group.by_topic)
                })?;
                server.kafka().await?.1.delete_group(&name).await?;
                output.print(&group, |out| writeln!(out, "Deleted group {shown}."))
            }
        }
    })
}

pub(super) fn committed(group: Option<&GroupDetail>, topic: &str, partition: i32) -> Option<u64> {
    let partitions = &group?.by_topic.iter().find(|row| row.source == topic)?.by_partition;
    partitions[partitions.binary_search_by_key(&partition, |at| at.partition).ok()?].committed
}

async fn seek(
    server: &Server,
    Seek { name, point, topic, partition, confirmation }: Seek,
    output: Output,
) -> Result<()> {
    let (group, shown) = (server.idle_group(&name)?, escape(name.as_bytes()));
    let topics = topic.map(|topic| vec![topic]).or(group.as_ref().map(|group| group.group.topics.clone()));
    let topics = topics.filter(|topics| !topics.is_empty());
    let topics = topics.ok_or_else(|| anyhow!("group {shown} has no offsets; to give it some, name a --topic"))?;
    let ((_, mut kafka), mut plan, mut rows) = (server.kafka().await?, Vec::new(), Vec::new());
    for topic in &topics {
        let positions = locate(&mut kafka, topic, &Span::of(&server.topic(topic)?, partition)?, point).await?;
        rows.extend(positions.iter().map(|at| {
            let from = committed(group.as_ref(), topic, at.partition);
            Moved { topic: topic.clone(), partition: at.partition, from, to: at.offset }
        }));
        plan.push((topic, positions));
    }
    let mut table = Table::new(&["TOPIC", ">PARTITION", ">FROM", ">TO"]);
    rows.iter().for_each(|row| {
        table.row([row.topic.clone(), row.partition.to_string(), offset(row.from), row.to.to_string()])
    });
    confirmation
        .ask(|err| writeln!(err, "This moves the offsets of group {shown}:").and_then(|()| table.write(err)))?;
    for (topic, positions) in plan {
        kafka.commit(&name, topic, &positions).await?;
    }
    output.print(&rows, |out| table.write(out))
}

fn write_list(out: &mut dyn Write, groups: &[Group]) -> io::Result<()> {
    let mut table = Table::new(&["GROUP", "PROTOCOL", "STATE", ">CONSUMERS", ">LAG", "TOPICS"]);
    for group in groups {
        table.row([
            &group.name,
            &group.protocol,
            &group.state,
            &group.consumers.to_string(),
            &count(group.lag),
            &group.topics.join(","),
        ]);
    }
    table.write(out)
}

fn write_detail(out: &mut dyn Write, detail: &GroupDetail) -> io::Result<()> {
    write_list(out, std::slice::from_ref(&detail.group))?;
    if !detail.members.is_empty() {
        let mut table = Table::new(&["MEMBER", "INSTANCE", "CLIENT", "HOST", ">PARTITIONS"]);
        for member in &detail.members {
            let instance = member.instance.as_deref().unwrap_or(UNKNOWN);
            table.row([&member.id, instance, &member.client, &member.host, &member.partitions.to_string()]);
        }
        writeln!(out).and_then(|()| table.write(out))?;
    }
    writeln!(out).and_then(|()| lag::write_partitions(out, &detail.by_topic))
}
