//! `millrun repair`: shows what is damaged and what mending it would lose, asks, and then mends it.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, anyhow};
use millrun_engine::directory::Directory;
use millrun_engine::disk::{Os, Volume};
use millrun_engine::log::LogId;
use millrun_engine::offline::{Repair, Survey};
use serde::Serialize;

use crate::confirm::Confirmation;
use crate::dump::Name;
use crate::failure::Result;
use crate::output::Output;
use crate::table::{Table, escape};

const EXAMPLES: &str = "\
Examples:
  millrun dump data --verify    only look
  millrun repair data           show what would be lost, and ask
  millrun repair data --yes";

#[derive(clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Args {
    /// The data directory, with its broker stopped
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    #[command(flatten)]
    confirmation: Confirmation,
}

#[derive(Serialize)]
struct Plan {
    faults: Vec<String>,
    logs: Vec<Change>,
    rebuilds_catalog: bool,
    #[serde(skip)]
    has_queues_in_doubt: bool,
}

#[derive(Serialize)]
struct Change {
    #[serde(flatten)]
    name: Name,
    /// First and last of each stretch.
    lost_offsets: Vec<(u64, u64)>,
    /// Set if a lost commit may have held later records.
    skips_to: Option<u64>,
    recovered: bool,
}

pub fn run(args: Args, output: Output) -> Result<()> {
    let (volume, directory) = (Volume::new(Os::default()), Directory::new(&args.directory));
    if !Survey::recognizes(&volume, &directory) {
        return Err(anyhow!("{}: is not a Millrun data directory, or cannot be read", args.directory.display()).into());
    }
    let (now_ms, seed) = (jiff::Timestamp::now().as_millisecond(), fastrand::u64(..));
    let repair = Repair::examine(&volume, &directory, now_ms, seed).map_err(anyhow::Error::new)?;
    let plan = Plan::of(&repair);
    // A reader that has gone away must not pass for a repair that was done.
    output.print(&plan, |out| plan.write(out)).map_err(|failure| anyhow!("{failure}; nothing was changed"))?;
    if plan.faults.is_empty() {
        return Ok(());
    }
    args.confirmation.ask(|err| writeln!(err, "This makes those changes in {}.", args.directory.display()))?;
    let aside = repair.apply().context("the repair did not finish; it is safe to run it again")?;
    eprintln!("Repaired. Any files that were replaced are in {}.", aside.display());
    Ok(())
}

impl Plan {
    fn of(repair: &Repair) -> Self {
        let Repair { survey, faults, skips, .. } = repair;
        let mut lost = rustc_hash::FxHashMap::<_, Vec<_>>::default();
        for (fault, offsets) in faults.iter().filter_map(|fault| Some((fault, fault.offsets.as_ref()?))) {
            lost.entry(fault.path.parent().map(PathBuf::from)).or_default().push((offsets.start, offsets.end - 1));
        }
        let change = |name: Name| {
            let log = name.log?;
            let is_named = name.topic.is_some() || name.queue.is_some();
            let recovered = is_named && survey.orphans.binary_search(&log).is_ok();
            let lost_offsets = lost.remove(&Some(survey.directory.log(log))).unwrap_or_default();
            let skips_to = skips.get(&log).copied().filter(|_| is_named);
            (recovered || skips_to.is_some() || !lost_offsets.is_empty()).then_some(Change {
                name,
                lost_offsets,
                skips_to,
                recovered,
            })
        };
        let logs = Name::all(survey).into_iter().filter_map(change).collect();
        Self {
            faults: faults.iter().map(ToString::to_string).collect(),
            logs,
            rebuilds_catalog: repair.rebuilds_catalog(),
            has_queues_in_doubt: repair.rebuilds_catalog() && survey.catalog.topology.queue_count() > 0,
        }
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        if self.faults.is_empty() {
            return writeln!(out, "Nothing is damaged.");
        }
        self.faults.iter().try_for_each(|fault| writeln!(out, "FAULT {}", escape(fault.as_bytes())))?;
        let mut table = Table::new(&["TOPIC OR QUEUE", ">PARTITION OR LEVEL", "LOST OFFSETS", "NOTE"]);
        for Change { name, lost_offsets, skips_to, recovered } in &self.logs {
            let internal = if name.log == Some(LogId(0)) { "(the catalog)" } else { "(groups and their offsets)" };
            let lost: Vec<_> = lost_offsets.iter().map(|(first, last)| format!("{first}-{last}")).collect();
            let skip = skips_to.map(|offset| format!("its last records may be lost; goes on at offset {offset}"));
            let notes: Vec<_> = recovered.then(|| "its name is lost".to_owned()).into_iter().chain(skip).collect();
            let part = name.partition.or(name.level.map(usize::from)).map(|part| part.to_string()).unwrap_or_default();
            let queue =
                name.queue.as_ref().zip(name.vhost.as_ref()).map(|(queue, vhost)| format!("queue:{queue} in {vhost}"));
            let owner = name.topic.as_deref().or(queue.as_deref()).unwrap_or(internal);
            table.row([owner, &part, &lost.join(", "), &notes.join("; ")]);
        }
        writeln!(out)?;
        if self.logs.is_empty() { writeln!(out, "No partition or queue loses a record.") } else { table.write(out) }?;
        if self.rebuilds_catalog {
            writeln!(out, "Changes to topics may be lost, so retention is switched off on every topic.")?;
            writeln!(out, "Check their settings, and set it again with `millrun topic edit`.")?;
        }
        if self.has_queues_in_doubt {
            writeln!(out, "Changes to queues, bindings and policies may be lost. The policies that are left apply,")?;
            writeln!(out, "even to recovered queues: keep a copy of the directory until you have checked them.")?;
        }
        Ok(())
    }
}
