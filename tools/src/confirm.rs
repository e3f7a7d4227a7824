//! Asking before something is destroyed.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, anyhow};

use crate::failure::{Failure, Result};

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Confirmation {
    /// Go ahead without asking
    #[arg(long, short)]
    pub yes: bool,
}

impl Confirmation {
    /// Unless `--yes` was given, shows on standard error what will go, and succeeds only if the user agrees.
    pub fn ask(self, show: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        let (mut err, mut answer) = (io::stderr(), String::new());
        show(&mut err).context("could not ask")?;
        if !io::stdin().is_terminal() {
            return Err(Failure::Usage("nothing was changed: without a terminal to ask on, this needs --yes".into()));
        }
        write!(err, "Go ahead? [y/N] ").and_then(|()| io::stdin().read_line(&mut answer)).context("could not ask")?;
        if matches!(&*answer.trim().to_lowercase(), "y" | "yes") {
            Ok(())
        } else {
            Err(anyhow!("nothing was changed").into())
        }
    }
}
