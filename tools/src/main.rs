//! Parses the command line, runs one subcommand and turns its outcome into an exit status.

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use millrun::failure::{Failure, Result};
use millrun::online;
use millrun::output::Output;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const EXAMPLES: &str = "\
Examples:
  millrun serve          run a broker on 127.0.0.1:9092
  millrun bench          measure one on this machine
  millrun lag            see which consumers are behind
  millrun help bench     more about a command";

const STATUSES: &str = "Exit status: 0 done, 1 failed, 2 usage, 3 broker unreachable, 4 a check found something.";

#[derive(Parser)]
#[command(version, about, before_help = EXAMPLES, after_help = STATUSES)]
struct Cli {
    /// Print JSON instead of text
    #[arg(long, global = true, help_heading = "Output")]
    json: bool,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the broker
    Serve(Box<millrun::serve::Args>),
    /// Measure a broker: one of its own, or any that speaks Kafka or AMQP
    Bench(Box<millrun::bench::Args>),
    /// Show or verify a data directory, a partition or one file, without a broker
    Dump(millrun::dump::Args),
    /// Mend a damaged data directory, keeping every intact record
    Repair(millrun::repair::Args),
    /// Show which groups and queues are behind, and when they will catch up
    Lag(online::lag::Args),
    /// Write to a topic, a queue or an exchange
    Produce(online::produce::Args),
    /// Print a topic's records, or the messages of a queue or an exchange
    Consume(online::consume::Args),
    /// List, show, create, edit, trim or delete topics
    Topic(online::topic::Args),
    /// List, show, seek or delete consumer groups
    Group(online::group::Args),
    /// List, show, create, bind, unbind, purge or delete queues
    Queue(online::queue::Args),
    /// List, show, create or delete exchanges
    Exchange(online::exchange::Args),
    /// List, set or delete the policies that give settings to queues and exchanges
    Policy(online::policy::Args),
    /// List, add, edit or delete users, and grant or revoke their rights
    User(online::user::Args),
    /// Print a shell's completion script
    #[command(before_help = "Examples:\n  source <(millrun completions bash)")]
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    parse().and_then(run).map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

fn parse() -> Result<Cli> {
    let cli = Cli::parse();
    let Command::Serve(args) = &cli.command else { return Ok(cli) };
    let Some(path) = &args.config else { return Ok(cli) };
    let serve = Cli::command().find_subcommand("serve").cloned().expect("it has just been parsed");
    let serve = millrun::config::with_defaults_from(path, serve)?;
    let matches = Cli::command().mut_subcommand("serve", |_| serve).get_matches();
    Ok(Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()))
}

fn run(cli: Cli) -> Result<()> {
    let output = Output { json: cli.json };
    match cli.command {
        Command::Serve(args) => millrun::serve::run(*args, output),
        Command::Bench(args) => millrun::bench::run(*args, output),
        Command::Dump(args) => millrun::dump::run(args, output),
        Command::Repair(args) => millrun::repair::run(args, output),
        Command::Lag(args) => online::lag::run(args, output),
        Command::Produce(args) => online::produce::run(args, output),
        Command::Consume(args) => online::consume::run(args, output),
        Command::Topic(args) => online::topic::run(args, output),
        Command::Group(args) => online::group::run(args, output),
        Command::Queue(args) => online::queue::run(args, output),
        Command::Exchange(args) => online::exchange::run(args, output),
        Command::Policy(args) => online::policy::run(args, output),
        Command::User(args) => online::user::run(args, output),
        Command::Completions { shell } => completions(shell, output),
    }
}

fn completions(shell: clap_complete::Shell, output: Output) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "millrun", &mut script);
    output.print(&String::from_utf8_lossy(&script), |out| out.write_all(&script))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The command in a line of examples, without what a shell would take and any remark after it.
    fn words(line: &str) -> Option<Vec<&str>> {
        let command = line[line.find("millrun ")?..].split("  ").next()?;
        let (mut words, mut is_quoted) = (Vec::new(), true);
        for piece in command.split(['\'', '"']) {
            is_quoted = !is_quoted;
            if is_quoted {
                words.push(piece);
                continue;
            }
            let own = piece.split(['|', '<', '>', ')']).next()?;
            words.extend(own.split_whitespace());
            if own != piece {
                break;
            }
        }
        Some(words)
    }

    #[test]
    fn every_help_opens_with_examples_that_parse() {
        let mut commands = vec![Cli::command()];
        while let Some(mut command) = commands.pop() {
            commands.extend(command.get_subcommands().cloned());
            let examples = command.get_before_help().map(ToString::to_string).unwrap_or_default();
            assert!(command.render_long_help().to_string().starts_with("Examples:\n"), "{command}");
            let examples = Vec::from_iter(examples.lines().filter(|line| line.starts_with("  ")).filter_map(words));
            assert!(!examples.is_empty(), "{command}");
            for example in examples {
                let error = Cli::try_parse_from(&example).err().filter(clap::Error::use_stderr);
                assert!(error.is_none(), "{example:?}: {error:?}");
            }
        }
    }

    #[test]
    fn the_manual_has_a_row_for_every_setting_and_no_other() {
        let rows = include_str!("../../docs/configuration.md").lines().filter(|line| line.starts_with("| `"));
        let mut named =
            Vec::from_iter(rows.flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2)));
        let cli = Cli::command();
        let flags = cli.find_subcommand("serve").unwrap().get_arguments().filter(|flag| flag.get_id() != "config");
        let mut settings = Vec::from_iter(flags.map(|flag| {
            let name = flag.get_long().unwrap();
            assert_eq!(flag.get_env().unwrap(), &*format!("MILLRUN_{}", name.replace('-', "_").to_uppercase()));
            name
        }));
        named.sort_unstable();
        settings.sort_unstable();
        assert_eq!(named, settings);
    }
}
