//! The flags with which a command logs in, and where passwords come from. None is ever on a command line.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::client::{Login, Trust};
use crate::failure::{Failure, Result};
use crate::lines::Lines;
use crate::table::escape;

/// Far more than any password, so that a wrong file is not read whole.
const LINE_BYTES_MAX: u64 = 64 << 10;

#[derive(Clone, Debug, clap::Args)]
pub struct Credentials {
    /// Who to log in as. The password comes from --password-file, MILLRUN_PASSWORD or a prompt
    #[arg(long, global = true, env = "MILLRUN_USER", value_name = "NAME", help_heading = "Login")]
    pub user: Option<String>,
    /// A file whose first line is the password; - is standard input
    #[arg(long, global = true, env = "MILLRUN_PASSWORD_FILE", value_name = "FILE", help_heading = "Login")]
    pub password_file: Option<PathBuf>,
    /// The certificates to trust for TLS, in PEM form [default: the system's]
    #[arg(long, global = true, env = "MILLRUN_TLS_CA", value_name = "FILE", help_heading = "Login")]
    pub tls_ca: Option<PathBuf>,
}

impl Credentials {
    /// None without `--user`. It may ask, or use up a line of standard input, so call it once.
    pub fn login(&self) -> Result<Option<Login>> {
        match &self.user {
            Some(user) => self.login_as(user.clone()).map(Some),
            None if self.password_file.is_some() => Err(Failure::Usage("--password-file needs --user".into())),
            None => Ok(None),
        }
    }

    pub fn login_as(&self, user: String) -> Result<Login> {
        let password = match (&self.password_file, variable("MILLRUN_PASSWORD")?) {
            (Some(path), _) => first_line(path)?,
            (None, Some(password)) => password,
            (None, None) if io::stderr().is_terminal() => prompt(format!("Password of {}: ", escape(user.as_bytes())))?,
            (None, None) => {
                let advice = "without a terminal to ask on, a login needs --password-file or MILLRUN_PASSWORD";
                return Err(Failure::Usage(advice.into()));
            }
        };
        Ok(Login { user, password })
    }

    pub fn trust(&self) -> Result<Trust> {
        Trust::new(self.tls_ca.as_deref()).map_err(|cause| Failure::Usage(format!("{cause:#}")))
    }
}

/// From `MILLRUN_NEW_PASSWORD`, or else from standard input: typed twice at a terminal, and otherwise its next line.
pub fn new_password(user: &str) -> Result<String> {
    if let Some(password) = variable("MILLRUN_NEW_PASSWORD")? {
        return Ok(password);
    } else if !io::stdin().is_terminal() {
        return first_line(Path::new("-"));
    }
    let password = prompt(format!("New password of {}: ", escape(user.as_bytes())))?;
    let is_repeated = prompt("Again: ".into())? == password;
    if is_repeated { Ok(password) } else { Err(Failure::Usage("the two differ; nothing was changed".into())) }
}

fn variable(name: &str) -> Result<Option<String>> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty()).map(std::ffi::OsString::into_string);
    value.transpose().map_err(|_| Failure::Usage(format!("{name} is not UTF-8")))
}

fn prompt(question: String) -> Result<String> {
    rpassword::prompt_password(question)
        .map_err(|cause| Failure::Usage(format!("could not ask for a password: {cause}")))
}

/// Without its line ending or a byte-order mark. Spaces are part of a password.
fn first_line(path: &Path) -> Result<String> {
    let read = || {
        let mut lines = Lines::open(path, LINE_BYTES_MAX)?;
        let line = lines.next_line()?.unwrap_or_default().to_vec();
        let password = String::from_utf8(line).ok().filter(|text| !text.is_empty() && !text.contains('\0'));
        password.with_context(|| format!("{}: expected a password on the first line, in UTF-8", lines.name))
    };
    read().map_err(|cause: anyhow::Error| Failure::Usage(format!("{cause:#}")))
}
