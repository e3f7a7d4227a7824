//! `millrun lag`: who is behind, by how much, and when they will have caught up.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use millrun_server::report::{Backlog, Lag};

use super::server::quote;
use super::{Server, UNKNOWN, count, offset, rate};
use crate::failure::{Failure, Result};
use crate::output::Output;
use crate::table::{Table, escape};
use crate::units;

const EXAMPLES: &str = "\
Examples:
  millrun lag
  millrun lag 'billing-*' --by-partition
  millrun lag --watch
  millrun lag orders --fail-above 10000     status 4 if a group, feed or queue is further behind than that";

const WATCH_PERIOD: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const FIGURES: [&str; 5] = [">LAG", ">OLDEST", ">PRODUCED/S", ">CONSUMED/S", ">RECOVERY"];

#[derive(Debug, clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Args {
    /// Only groups, topics, feeds, queues or virtual hosts with such a name; * is any text and ? any character
    glob: Option<String>,
    /// A row for each partition
    #[arg(long)]
    by_partition: bool,
    /// Show it again every two seconds
    #[arg(long)]
    watch: bool,
    /// End with status 4 if a group's or feed's lag on a topic, or a queue's length, is more than this
    #[arg(long, value_name = "N")]
    fail_above: Option<u64>,
    #[command(flatten)]
    server: Server,
}

pub fn run(args: Args, output: Output) -> Result<()> {
    let glob = quote(args.glob.as_deref().unwrap_or("*"));
    loop {
        let rows: Vec<Lag> = args.server.get(&format!("/api/lag?glob={glob}&by_partition={}", args.by_partition))?;
        let printed = output.print(&rows, |out| {
            if args.watch && io::stdout().is_terminal() {
                out.write_all(CLEAR_SCREEN.as_bytes())?;
            }
            write(out, &rows, args.by_partition)
        });
        // What the check found counts even if nobody read the table.
        check(&rows, args.fail_above).and(printed)?;
        if !args.watch {
            return Ok(());
        }
        std::thread::sleep(WATCH_PERIOD);
    }
}

fn check(rows: &[Lag], limit: Option<u64>) -> Result<()> {
    let worst = rows.iter().max_by_key(|row| row.backlog.lag);
    match worst.filter(|row| limit.is_some() && row.backlog.lag > limit) {
        None => Ok(()),
        Some(row) => {
            let [kind, name, source] = [&row.kind, &row.name, &row.source].map(|text| escape(text.as_bytes()));
            let (lag, limit) = (count(row.backlog.lag), count(limit));
            Err(Failure::Check(format!("{kind} {name} is {lag} behind on {source}, which is above {limit}")))
        }
    }
}

fn figures(backlog: &Backlog) -> [String; 5] {
    let time = |seconds: f64| match Duration::try_from_secs_f64(seconds.round()).unwrap_or(Duration::MAX) {
        Duration::ZERO => "<1 s".into(),
        time => units::duration(time),
    };
    let recovery = match backlog.lag {
        None | Some(0) => UNKNOWN.into(),
        Some(_) => backlog.recovery_seconds.map_or("never".into(), time),
    };
    let oldest = backlog.oldest_seconds.map_or(UNKNOWN.into(), time);
    [count(backlog.lag), oldest, rate(backlog.produce_rate), rate(backlog.consume_rate), recovery]
}

/// A table each of groups, feeds and queues, where there are any.
fn write(out: &mut dyn Write, rows: &[Lag], by_partition: bool) -> io::Result<()> {
    if rows.is_empty() {
        return if by_partition { write_partitions(out, rows) } else { write_sums(out, ["GROUP", "TOPIC"], rows) };
    }
    for (index, rows) in rows.chunk_by(|a, b| a.kind == b.kind).enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        match &*rows[0].kind {
            "group" if by_partition => write_partitions(out, rows),
            "group" => write_sums(out, ["GROUP", "TOPIC"], rows),
            "feed" => write_feeds(out, rows, by_partition),
            _ => write_sums(out, ["QUEUE", "VHOST"], rows),
        }?;
    }
    Ok(())
}

fn write_feeds(out: &mut dyn Write, rows: &[Lag], by_partition: bool) -> io::Result<()> {
    let mut table =
        Table::new(&[&["FEED", "VHOST", "TOPIC"][..], &FIGURES, &[">UNROUTED", ">MISSED", "PAUSED"]].concat());
    for (row, feed) in rows.iter().filter_map(|row| Some((row, row.feed.as_ref()?))) {
        let names = [row.name.clone(), feed.vhost.clone(), row.source.clone()];
        let state =
            [units::count(feed.unrouted), units::count(feed.missed), feed.paused.clone().unwrap_or(UNKNOWN.into())];
        table.row(names.into_iter().chain(figures(&row.backlog)).chain(state));
    }
    table.write(out)?;
    if by_partition { writeln!(out).and_then(|()| write_partitions(out, rows)) } else { Ok(()) }
}

fn write_sums(out: &mut dyn Write, [name, source]: [&str; 2], rows: &[Lag]) -> io::Result<()> {
    let mut table = Table::new(&[&[name, source, ">CONSUMERS"][..], &FIGURES].concat());
    for row in rows {
        table.row(
            [row.name.clone(), row.source.clone(), row.consumers.to_string()].into_iter().chain(figures(&row.backlog)),
        );
    }
    table.write(out)
}

pub(super) fn write_partitions(out: &mut dyn Write, rows: &[Lag]) -> io::Result<()> {
    let reader = if rows.first().is_some_and(|row| row.feed.is_some()) { "FEED" } else { "GROUP" };
    let mut table =
        Table::new(&[&[reader, "TOPIC", ">PARTITION", ">COMMITTED", ">END"][..], &FIGURES, &["MEMBER"]].concat());
    for row in rows {
        for at in &row.by_partition {
            let place =
                [row.name.clone(), row.source.clone(), at.partition.to_string(), offset(at.committed), offset(at.end)];
            table.row(
                place.into_iter().chain(figures(&at.backlog)).chain([at.member.clone().unwrap_or(UNKNOWN.into())]),
            );
        }
    }
    table.write(out)
}
