//! How the benchmark logs in to a broker that it is given. One of its own has no users and no TLS.

use std::ffi::OsStr;
use std::fmt;
use std::sync::OnceLock;

use crate::client::amqp::Url;
use crate::client::{Mechanism, Security};
use crate::credentials::Credentials;
use crate::failure::{Failure, Result, refuse};

#[derive(clap::Args)]
pub struct LoginArgs {
    #[command(flatten)]
    credentials: Credentials,
    /// Speak TLS to the Kafka broker; for AMQP, use an amqps:// URL
    #[arg(long, requires = "kafka", conflicts_with = "amqp", help_heading = "Login")]
    tls: bool,
    /// How to log in to the Kafka broker [default: scram-sha-256]
    #[arg(long, value_name = "NAME", requires_all = ["kafka", "user"], conflicts_with = "amqp", help_heading = "Login")]
    sasl_mechanism: Option<Mechanism>,
    /// Kept, so that a password is asked for once.
    #[arg(skip)]
    url: OnceLock<Url>,
}

impl fmt::Debug for LoginArgs {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("LoginArgs").finish_non_exhaustive()
    }
}

impl LoginArgs {
    pub fn apply(&self, args: &super::Args) -> Result<()> {
        if args.kafka.is_some() {
            let trust = self.tls.then(|| self.credentials.trust()).transpose()?;
            let mechanism = self.sasl_mechanism.unwrap_or_default();
            Security { trust, login: self.credentials.login()?, mechanism }.install();
        }
        let Credentials { user, password_file, tls_ca } = &self.credentials;
        let has_address = args.kafka.is_some() || args.amqp.is_some();
        let has_login = is_flag(user, "MILLRUN_USER") || is_flag(password_file, "MILLRUN_PASSWORD_FILE");
        refuse(has_login && !has_address, "--user and --password-file need --kafka or --amqp")?;
        let has_tls = self.tls || self.url.get().is_some_and(|url| url.trust.is_some());
        refuse(is_flag(tls_ca, "MILLRUN_TLS_CA") && !has_tls, "--tls-ca needs --tls, or an amqps:// URL")
    }

    /// Parsed here and not by clap, whose message would repeat a password.
    pub fn url(&self, text: &str) -> Result<Url> {
        if let Some(url) = self.url.get() {
            return Ok(url.clone());
        }
        let (mut url, user, is_tls) = Url::parse(text).map_err(|why| Failure::Usage(format!("--amqp: {why}")))?;
        let login = user.map_or_else(|| self.credentials.login(), |user| self.credentials.login_as(user).map(Some))?;
        url.login = login.unwrap_or(url.login);
        url.trust = is_tls.then(|| self.credentials.trust()).transpose()?;
        Ok(self.url.get_or_init(|| url).clone())
    }
}

/// Whether a value came from its flag. Its variable is set for a whole shell, and is no mistake where it has no use.
fn is_flag(value: &Option<impl AsRef<OsStr>>, variable: &str) -> bool {
    value.as_ref().is_some_and(|value| Some(value.as_ref()) != std::env::var_os(variable).as_deref())
}
