//! `serve`'s flags for TLS, and the signal that makes it read its certificate again.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use millrun_server::{Identity, Tls};
use tokio::signal::unix::{SignalKind, signal};

use crate::failure::{Failure, Result};

const LISTENERS: [&str; 3] = ["kafka", "amqp", "http"];

#[derive(clap::Args, Debug)]
#[group(skip)]
pub struct Args {
    /// A PEM file with the broker's certificate and then any intermediate ones; SIGHUP reads it again
    #[arg(long, env = "MILLRUN_TLS_CERT", value_name = "FILE", help_heading = "TLS")]
    tls_cert: Option<PathBuf>,
    /// A PEM file with its private key
    #[arg(long, env = "MILLRUN_TLS_KEY", value_name = "FILE", help_heading = "TLS")]
    tls_key: Option<PathBuf>,
    /// The listeners that speak TLS, and only TLS [default: all, if there is a certificate]
    #[arg(long, env = "MILLRUN_TLS_LISTENERS", value_name = "LIST", value_delimiter = ',', value_parser = LISTENERS, help_heading = "TLS")]
    tls_listeners: Vec<String>,
}

impl Args {
    /// From now on, and for as long as the runtime lives, SIGHUP reads the files again.
    pub fn load(&self) -> Result<Tls> {
        let identity = match (self.tls_cert.clone(), self.tls_key.clone()) {
            (None, None) if self.tls_listeners.is_empty() => return Ok(Tls::default()),
            (Some(chain), Some(key)) => {
                Identity::read(chain, key).map_err(|error| Failure::Usage(error.to_string()))?
            }
            _ => return Err(Failure::Usage("TLS needs both --tls-cert and --tls-key".into())),
        };
        let identity = Arc::new(identity);
        let is_chosen = |name| self.tls_listeners.is_empty() || self.tls_listeners.iter().any(|chosen| chosen == name);
        let [kafka, amqp, http] = LISTENERS.map(|name| is_chosen(name).then(|| identity.clone()));
        let mut hangups = signal(SignalKind::hangup()).context("could not listen for signals")?;
        tokio::spawn(async move {
            while hangups.recv().await.is_some() {
                match identity.reload() {
                    Ok(()) => tracing::info!("read the TLS certificate again"),
                    Err(error) => tracing::warn!("kept the old TLS certificate: {error}"),
                }
            }
        });
        Ok(Tls { kafka, amqp, http })
    }
}

pub fn names(Tls { kafka, amqp, http }: &Tls) -> Vec<&'static str> {
    LISTENERS.into_iter().zip([kafka, amqp, http]).filter_map(|(name, tls)| tls.as_ref().map(|_| name)).collect()
}
