//! `millrun user`.

mod store;

use std::io::{self, Write};
use std::path::PathBuf;

use millrun_engine::access::{Grant, Kind, Rights, Role};
use millrun_server::report::User;

use self::store::{Change, Store};
use super::routing::{Vhost, parse_name};
use super::{Server, UNKNOWN, block_on};
use crate::confirm::Confirmation;
use crate::credentials::new_password;
use crate::failure::{Failure, Result};
use crate::output::Output;
use crate::table::Table;

const EXAMPLES: &str = "\
Examples:
  millrun user add admin --data-dir /var/lib/millrun     before the first start; the first user is an administrator
  millrun user add shop --user admin                     on a running broker
  millrun user grant shop read,write 'orders-*' 'group:shop-*' queue:jobs --user admin
  millrun user list --user admin";

#[derive(Debug, clap::Args)]
#[command(before_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// Work on the data directory of a broker that is not running, which takes no login
    #[arg(long, global = true, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    #[command(flatten)]
    server: Server,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// List the users and their grants
    #[command(before_help = "Examples:\n  millrun user list")]
    List,
    /// Add a user. Its password is asked for, or comes from standard input or MILLRUN_NEW_PASSWORD
    #[command(
        before_help = "Examples:\n  millrun user add shop\n  millrun user add prometheus --role monitor < password.txt"
    )]
    Add {
        name: String,
        /// client has only its grants, monitor also sees every name and figure, admin may do anything [default: admin for the first user, then client]
        #[arg(long, value_parser = parse_role)]
        role: Option<Role>,
    },
    /// Change a user's role or password. If it loses anything, its connections are closed
    #[command(before_help = "Examples:\n  millrun user edit shop --new-password\n  millrun user edit ann --role admin")]
    #[command(group = clap::ArgGroup::new("edits").required(true).multiple(true))]
    Edit {
        name: String,
        /// client, monitor or admin
        #[arg(long, value_parser = parse_role, group = "edits")]
        role: Option<Role>,
        /// Take a new password, as `add` does
        #[arg(long, group = "edits")]
        new_password: bool,
    },
    /// Give a user rights; its open connections have them at once
    #[command(
        before_help = "Examples:\n  millrun user grant shop read 'orders-*' 'group:shop-*'\n  millrun user grant worker all 'queue:*' 'exchange:*' --vhost jobs"
    )]
    Grant(Grants),
    /// Take back rights, named as they were granted, and close the user's connections
    #[command(before_help = "Examples:\n  millrun user revoke shop write 'orders-*'")]
    Revoke(Grants),
    /// Delete a user, and close its connections
    #[command(before_help = "Examples:\n  millrun user delete shop")]
    Delete {
        name: String,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

#[derive(Debug, clap::Args)]
struct Grants {
    name: String,
    /// Any of read, write and configure, with commas between; or all
    #[arg(value_parser = parse_rights)]
    rights: Rights,
    /// A topic's name, or group:, transaction:, queue: or exchange: and a name. In a name, * stands for any text
    #[arg(required = true, value_name = "PATTERN", value_parser = parse_target)]
    targets: Vec<(Kind, String)>,
    /// The virtual host of the queues and exchanges, in which * stands for any text too [default: /]
    #[arg(long, value_name = "NAME", value_parser = parse_name)]
    vhost: Option<String>,
}

fn parse_role(text: &str) -> Result<Role, &'static str> {
    Role::ALL.into_iter().find(|role| role.name() == text).ok_or("expected client, monitor or admin")
}

fn parse_rights(text: &str) -> Result<Rights, &'static str> {
    text.split(',').try_fold(Rights::default(), |rights, word| match word {
        "read" => Ok(Rights { read: true, ..rights }),
        "write" => Ok(Rights { write: true, ..rights }),
        "configure" => Ok(Rights { configure: true, ..rights }),
        "all" => Ok(Rights { read: true, write: true, configure: true }),
        _ => Err("expected read, write, configure or all, with commas between"),
    })
}

fn parse_target(text: &str) -> Result<(Kind, String), String> {
    let (kind, pattern) = text.split_once(':').unwrap_or(("topic", text));
    let kind = Kind::ALL.into_iter().find(|known| known.name() == kind);
    let kind = kind.ok_or("expected topic:, group:, transaction:, queue: or exchange: before the name")?;
    if kind == Kind::Topic {
        // This catches a regular expression, which would match nothing.
        millrun_engine::catalog::check_name(&pattern.replace('*', "x")).map_err(|error| error.to_string())?;
    }
    Ok((kind, parse_name(pattern)?))
}

impl Grants {
    fn each(&self) -> Result<Vec<Grant>> {
        if self.vhost.is_some() && !self.targets.iter().any(|(kind, _)| kind.has_vhosts()) {
            return Err(Failure::Usage("--vhost applies only to queues and exchanges".into()));
        }
        let grant = |(kind, pattern): (Kind, String)| {
            let vhost = Vhost { vhost: self.vhost.clone().filter(|_| kind.has_vhosts()) }.name().into();
            Grant { kind, vhost, pattern, rights: self.rights }
        };
        Ok(self.targets.iter().cloned().map(grant).collect())
    }
}

pub fn run(Args { action, data_dir, server }: Args, output: Output) -> Result<()> {
    block_on(async {
        let store = match &data_dir {
            Some(path) => Store::open(path, matches!(action, Action::Add { .. })).await?,
            None => Store::Online(&server),
        };
        let outcome = act(&store, action, output).await;
        store.close().await.and(outcome)
    })
}

async fn act(store: &Store<'_>, action: Action, output: Output) -> Result<()> {
    // This logs in first, so that nobody types a new password in vain.
    let users = store.list()?;
    let (name, change) = match action {
        Action::List => return output.print(&users, |out| write_list(out, &users)),
        Action::Add { name, role } => {
            let password = new_password(&name)?;
            (name, Change::Add { role, password })
        }
        Action::Edit { name, role, new_password: is_new } => {
            let password = is_new.then(|| store.find(&name).and_then(|_| new_password(&name))).transpose()?;
            (name, Change::Edit { role, password })
        }
        Action::Grant(grants) => (grants.name.clone(), Change::Grant(grants.each()?)),
        Action::Revoke(grants) => (grants.name.clone(), Change::Revoke(grants.each()?)),
        Action::Delete { name, confirmation } => {
            let user = store.find(&name)?;
            let last = if users.len() == 1 { " the last user, after which nobody has to log in" } else { "" };
            let shown = std::slice::from_ref(&user);
            confirmation.ask(|err| writeln!(err, "This deletes{last}:").and_then(|()| write_list(err, shown)))?;
            store.change(&name, Change::Delete).await?;
            return output.print(&user, |out| writeln!(out, "Deleted user {name}."));
        }
    };
    let user = store.change(&name, change).await?;
    if users.is_empty() {
        let _ = writeln!(io::stderr(), "Every listener now needs a login. Give commands --user {name}.");
    }
    output.print(&user, |out| write_list(out, user.as_slice()))
}

fn write_list(out: &mut dyn Write, users: &[User]) -> io::Result<()> {
    let mut table = Table::new(&["USER", "ROLE", "RIGHTS", "ON", "VHOST"]);
    for User { name, role, grants } in users {
        if grants.is_empty() {
            table.row([&**name, role.name(), UNKNOWN, UNKNOWN, UNKNOWN]);
        }
        for Grant { kind, vhost, pattern, rights } in grants {
            let rights = [(rights.read, "read"), (rights.write, "write"), (rights.configure, "configure")];
            let rights = Vec::from_iter(rights.into_iter().filter_map(|(has, right)| has.then_some(right))).join(",");
            let vhost = if kind.has_vhosts() { vhost } else { UNKNOWN };
            table.row([name, role.name(), &rights, &format!("{}:{pattern}", kind.name()), vhost]);
        }
    }
    table.write(out)
}
