//! `millrun serve`: turns flags, variables and a config file into a running broker, and stops it on a signal.

mod tls;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use millrun_engine::catalog::TopicPolicy;
use millrun_engine::{Engine, Io, group, txn};
use millrun_server::{Address, ListenError, Server, Tls};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};

use crate::failure::{Failure, Result, refuse};
use crate::output::Output;
use crate::units::{self, parse_assignment, parse_duration, parse_size};

const EXAMPLES: &str = "\
Examples:
  millrun serve
  millrun serve --data-dir /var/lib/millrun --cores 0,1 --memory 2GiB
  millrun serve --config millrun.toml

Each flag is also a MILLRUN_* variable and a key of the config file. Flags win over variables, which win over the file.";

/// As on RabbitMQ.
const MESSAGE_BYTES_MAX: u64 = 512 << 20;
const MEMORY_BYTES_MIN: u64 = 32 << 20;
/// For each core. More buys nothing: the journal and the cache stop growing.
const MEMORY_BYTES_DEFAULT: u64 = 768 << 20;

#[derive(clap::Args, Debug)]
#[command(before_help = EXAMPLES)]
pub struct Args {
    /// A TOML file of settings, named as the flags are
    #[arg(long, env = "MILLRUN_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// Where the data is kept; created if it is missing
    #[arg(long, env = "MILLRUN_DATA_DIR", value_name = "DIR", default_value = "millrun-data")]
    data_dir: PathBuf,

    /// Where to listen for Kafka clients
    #[arg(
        long,
        env = "MILLRUN_KAFKA",
        value_name = "ADDR",
        default_value = "127.0.0.1:9092",
        help_heading = "Network"
    )]
    kafka: Address,
    /// Where to listen for AMQP clients
    #[arg(long, env = "MILLRUN_AMQP", value_name = "ADDR", default_value = "127.0.0.1:5672", help_heading = "Network")]
    amqp: Address,
    /// Where to listen for HTTP
    #[arg(
        long,
        env = "MILLRUN_HTTP",
        value_name = "ADDR",
        default_value = "127.0.0.1:15672",
        help_heading = "Network"
    )]
    http: Address,
    /// The address that Kafka clients are told to use [default: the one that they connected to]
    #[arg(long, env = "MILLRUN_ADVERTISE", value_name = "ADDR", help_heading = "Network")]
    advertise: Option<Address>,
    /// Listen beyond loopback although there are no users, and so nobody has to log in
    #[arg(long, env = "MILLRUN_ALLOW_ANONYMOUS", help_heading = "Network")]
    allow_anonymous: bool,
    /// A further name by which the HTTP listener may be called, such as a proxy's; may be repeated
    #[arg(long, env = "MILLRUN_HTTP_HOST", value_name = "NAME", value_delimiter = ',', value_parser = parse_host, help_heading = "Network")]
    http_host: Vec<String>,
    /// The largest request that is read
    #[arg(long, env = "MILLRUN_MAX_REQUEST", value_name = "SIZE", default_value = "100MiB", value_parser = parse_size, help_heading = "Network")]
    max_request: u64,

    #[command(flatten)]
    tls: tls::Args,

    /// The cores to run a shard on [default: all that the process may use]
    #[arg(long, env = "MILLRUN_CORES", value_name = "0,1", value_delimiter = ',', help_heading = "Resources")]
    cores: Vec<usize>,
    /// Memory for buffers and caches [default: 768MiB a core, within half of the machine's or the cgroup's]
    #[arg(long, env = "MILLRUN_MEMORY", value_name = "SIZE", value_parser = parse_size, help_heading = "Resources")]
    memory: Option<u64>,
    /// Refuse producers before the data directory grows past this [default: before the disk is full]
    #[arg(long, env = "MILLRUN_DISK", value_name = "SIZE", value_parser = parse_size, help_heading = "Resources")]
    disk: Option<u64>,
    /// How to reach the disk
    #[arg(long, env = "MILLRUN_IO", value_enum, default_value = "auto", help_heading = "Resources")]
    io: IoChoice,

    /// Partitions of a topic whose creator does not say
    #[arg(long, env = "MILLRUN_PARTITIONS", value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=10_000), help_heading = "Topics")]
    partitions: u32,
    /// Whether a topic is created on first use, if the client allows it
    #[arg(long, env = "MILLRUN_AUTO_CREATE", value_name = "BOOL", default_value_t = true, action = clap::ArgAction::Set, help_heading = "Topics")]
    auto_create: bool,
    /// How long records are kept, or `forever`, unless their topic says [default: 7d]
    #[arg(long, env = "MILLRUN_RETENTION", value_name = "TIME", value_parser = parse_retention, help_heading = "Topics")]
    retention: Option<i64>,
    /// The default of any topic config; may be repeated
    #[arg(long, env = "MILLRUN_TOPIC_DEFAULT", value_name = "NAME=VALUE", value_delimiter = ' ', value_parser = parse_assignment, help_heading = "Topics")]
    topic_default: Vec<(String, String)>,
    /// Accept a replication factor or min.insync.replicas above 1; there is still one copy
    #[arg(long, env = "MILLRUN_ACCEPT_REPLICATION", help_heading = "Topics")]
    accept_replication: bool,

    /// How long a member of the consumer protocol may stay silent
    #[arg(long, env = "MILLRUN_GROUP_SESSION_TIMEOUT", value_name = "TIME", default_value = "45s", value_parser = parse_duration, help_heading = "Groups")]
    group_session_timeout: Duration,
    /// How often such a member is told to call
    #[arg(long, env = "MILLRUN_GROUP_HEARTBEAT_INTERVAL", value_name = "TIME", default_value = "5s", value_parser = parse_duration, help_heading = "Groups")]
    group_heartbeat_interval: Duration,
    /// How long an empty classic group waits for more members before it assigns
    #[arg(long, env = "MILLRUN_GROUP_INITIAL_DELAY", value_name = "TIME", default_value = "3s", value_parser = parse_duration, help_heading = "Groups")]
    group_initial_delay: Duration,
    /// How long committed offsets outlive their use
    #[arg(long, env = "MILLRUN_OFFSETS_RETENTION", value_name = "TIME", default_value = "7d", value_parser = parse_duration, help_heading = "Groups")]
    offsets_retention: Duration,

    /// The longest timeout that a transactional producer may ask for
    #[arg(long, env = "MILLRUN_MAX_TRANSACTION_TIMEOUT", value_name = "TIME", default_value = "15m", value_parser = parse_duration, help_heading = "Transactions")]
    max_transaction_timeout: Duration,
    /// How long a transactional id outlives its last use
    #[arg(long, env = "MILLRUN_TRANSACTIONAL_ID_RETENTION", value_name = "TIME", default_value = "7d", value_parser = parse_duration, help_heading = "Transactions")]
    transactional_id_retention: Duration,

    /// The largest body of an AMQP message, up to 512MiB
    #[arg(long, env = "MILLRUN_MAX_MESSAGE", value_name = "SIZE", default_value = "16MiB", value_parser = parse_message_size, help_heading = "Queues")]
    max_message: u64,
    /// How long a delivery may stay unacknowledged before its channel is closed; 0s is for ever
    #[arg(long, env = "MILLRUN_CONSUMER_TIMEOUT", value_name = "TIME", default_value = "30m", value_parser = parse_duration, help_heading = "Queues")]
    consumer_timeout: Duration,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum IoChoice {
    /// io_uring if the kernel allows it, and otherwise threads
    Auto,
    #[value(name = "io_uring")]
    Ring,
    Threads,
}

fn parse_retention(text: &str) -> Result<i64, String> {
    if text == "forever" { Ok(-1) } else { Ok(parse_duration(text)?.as_millis().try_into().unwrap_or(i64::MAX)) }
}

fn parse_host(text: &str) -> Result<String, &'static str> {
    let is_name = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    if is_name { Ok(text.into()) } else { Err("expected a host's name, without a scheme or a port") }
}

fn parse_message_size(text: &str) -> Result<u64, String> {
    let size = parse_size(text)?;
    if size <= MESSAGE_BYTES_MAX { Ok(size) } else { Err(format!("the most is {}", units::size(MESSAGE_BYTES_MAX))) }
}

#[derive(Serialize)]
struct Ready {
    kafka: SocketAddr,
    amqp: SocketAddr,
    http: SocketAddr,
    /// The listeners that speak it.
    tls: Vec<&'static str>,
    users: usize,
    data_dir: String,
    shards: usize,
    io: &'static str,
    memory_bytes: u64,
}

pub fn run(args: Args, output: Output) -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false).init();
    let limit = getrlimit(Resource::Nofile);
    // If this is refused, the broker lives within the limit that it has.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

    let settings = args.engine_settings()?;
    crate::host::fit_allocator(settings.memory_bytes, settings.cores.len());
    crate::block_on(async {
        let listen = |kind| signal(kind).context("could not listen for signals");
        let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
        let mut signalled = std::pin::pin!(async {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        });
        let tls = args.tls.load()?;
        let server = Server::bind(args.server_settings(tls.clone())).map_err(listen_failure)?;
        let engine = tokio::select! {
            engine = Engine::start(settings) => engine.map_err(anyhow::Error::new)?,
            // Recovery can be cut off anywhere and run again.
            () = &mut signalled => return Ok(()),
        };
        crate::host::keep_private(&args.data_dir);
        let closer = server.closer();
        let addresses = match server.serve(engine.clone()) {
            Ok(addresses) => addresses,
            Err(error) => return (engine.stop().await, Err(listen_failure(error))).1,
        };
        announce(&engine, addresses, &tls, output)?;
        tokio::select! { () = signalled => {}, _ = engine.failed() => {} }
        closer.close().await;

        let advice = "stopped, having acknowledged nothing since. Check the disk, then start again";
        Ok(engine.stop().await.context(advice)?)
    })
}

fn announce(engine: &Engine, addresses: millrun_server::Addresses, tls: &Tls, output: Output) -> Result<()> {
    let ready = Ready {
        kafka: addresses.kafka,
        amqp: addresses.amqp,
        http: addresses.http,
        tls: tls::names(tls),
        users: engine.catalog().users.iter().count(),
        data_dir: engine.settings().directory.display().to_string(),
        shards: engine.shards(),
        io: engine.io(),
        memory_bytes: engine.settings().memory_bytes,
    };
    let printed = output.print(&ready, |out| {
        writeln!(out, "Millrun {} is ready", env!("CARGO_PKG_VERSION"))?;
        let [kafka, amqp] = [&tls.kafka, &tls.amqp].map(|tls| if tls.is_some() { ", over TLS" } else { "" });
        let scheme = if tls.http.is_some() { "https" } else { "http" };
        writeln!(out, "  Kafka   {}{kafka}\n  AMQP    {}{amqp}", ready.kafka, ready.amqp)?;
        writeln!(out, "  HTTP    {scheme}://{}\n  data    {}", ready.http, ready.data_dir)?;
        match ready.users {
            0 => writeln!(out, "  users   none: Kafka needs no login, and AMQP and HTTP take guest/guest")?,
            count => writeln!(out, "  users   {count}")?,
        }
        writeln!(out, "  shards  {}, on {}, with {} of memory", ready.shards, ready.io, units::size(ready.memory_bytes))
    });
    printed.or_else(|failure| if matches!(failure, Failure::PipeClosed) { Ok(()) } else { Err(failure) })
}

fn listen_failure(error: ListenError) -> Failure {
    match error {
        ListenError::Exposed { .. } => Failure::Usage(error.to_string()),
        ListenError::Io { .. } => anyhow::Error::new(error).into(),
    }
}

impl Args {
    fn server_settings(&self, tls: Tls) -> millrun_server::Settings {
        millrun_server::Settings {
            kafka: self.kafka.clone(),
            amqp: self.amqp.clone(),
            http: self.http.clone(),
            advertise: self.advertise.clone(),
            allow_anonymous: self.allow_anonymous,
            tls,
            http_hosts: self.http_host.clone(),
            request_bytes_max: self.max_request as usize,
            message_bytes_max: self.max_message as usize,
            consumer_timeout: self.consumer_timeout,
        }
    }

    fn engine_settings(&self) -> Result<millrun_engine::Settings> {
        let mut settings = millrun_engine::Settings::new(&self.data_dir);
        if !self.cores.is_empty() {
            settings.cores = std::collections::BTreeSet::from_iter(self.cores.iter().copied()).into_iter().collect();
        }
        settings.memory_bytes = self.memory.unwrap_or_else(|| default_memory(settings.cores.len()));
        let least = units::size(MEMORY_BYTES_MIN);
        refuse(settings.memory_bytes < MEMORY_BYTES_MIN, &format!("--memory must be at least {least}"))?;
        let disk_min = 4 * settings.tuning.reserve_bytes * settings.cores.len() as u64;
        let too_small = format!("--disk must be at least {} with this many cores", units::size(disk_min));
        refuse(self.disk.is_some_and(|disk| disk < disk_min), &too_small)?;
        refuse(
            self.group_heartbeat_interval.is_zero() || self.group_heartbeat_interval >= self.group_session_timeout,
            "--group-heartbeat-interval must lie between 0 and --group-session-timeout",
        )?;
        settings.disk_bytes = self.disk;
        settings.io = match self.io {
            IoChoice::Auto => Io::Auto,
            IoChoice::Ring => Io::Ring,
            IoChoice::Threads => Io::Threads,
        };
        settings.topics = self.topic_policy()?;
        settings.groups = group::Settings {
            session_timeout: self.group_session_timeout,
            heartbeat_interval: self.group_heartbeat_interval,
            initial_delay: self.group_initial_delay,
            offsets_retention: self.offsets_retention,
            ..group::Settings::default()
        };
        settings.transactions =
            txn::Settings { timeout_max: self.max_transaction_timeout, id_retention: self.transactional_id_retention };
        Ok(settings)
    }

    fn topic_policy(&self) -> Result<TopicPolicy> {
        let Self { partitions, auto_create, accept_replication, .. } = *self;
        let policy = TopicPolicy { partitions, auto_create, accept_replication, ..TopicPolicy::default() };
        let mut defaults: millrun_engine::catalog::Overrides = self.topic_default.iter().cloned().collect();
        if self.retention.is_some_and(|ms| defaults.insert("retention.ms".into(), ms.to_string()).is_some()) {
            return Err(Failure::Usage("give either --retention or --topic-default retention.ms, not both".into()));
        }
        let defaults = policy.check(&defaults).map_err(|error| Failure::Usage(format!("--topic-default: {error}")))?;
        Ok(TopicPolicy { defaults, ..policy })
    }
}

fn default_memory(cores: usize) -> u64 {
    let available = crate::host::memory_limit();
    (MEMORY_BYTES_DEFAULT * cores as u64).min(available / 2).max(MEMORY_BYTES_MIN)
}
