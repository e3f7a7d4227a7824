//! How a client proves itself and its broker: logins, trusted certificates, and a socket with or without TLS.

use std::io;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use millrun_server::{read_certificates, tls_provider};
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

pub type ReadHalf = Box<dyn AsyncRead + Send + Unpin>;
/// What is written must be flushed.
pub type WriteHalf = Box<dyn AsyncWrite + Send + Unpin>;

/// It has no `Debug` or `Display`, so that the password cannot reach a log.
#[derive(Clone)]
pub struct Login {
    pub user: String,
    pub password: String,
}

impl Login {
    /// What a broker without users takes.
    pub fn guest() -> Self {
        Self { user: "guest".into(), password: "guest".into() }
    }
}

#[derive(Clone)]
pub struct Trust {
    pub roots: Vec<CertificateDer<'static>>,
    connector: TlsConnector,
    /// The name that the certificate must have, if it is not that of the host connected to.
    name: Option<String>,
}

impl Trust {
    /// The certificates in a file, or else the system's.
    pub fn new(file: Option<&Path>) -> anyhow::Result<Self> {
        let roots = file.map_or_else(|| Ok(rustls_native_certs::load_native_certs().certs), read_certificates)?;
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        anyhow::ensure!(!store.is_empty(), "there is no certificate to trust; name a file of them with --tls-ca");
        let versions = ClientConfig::builder_with_provider(tls_provider()).with_safe_default_protocol_versions();
        let config = versions.context("could not set up TLS")?.with_root_certificates(store).with_no_client_auth();
        Ok(Self { roots, connector: Arc::new(config).into(), name: None })
    }

    pub fn for_name(self, name: String) -> Self {
        Self { name: Some(name), ..self }
    }
}

/// `address` is `HOST:PORT`.
pub(super) async fn connect(address: &str, trust: Option<&Trust>) -> io::Result<(ReadHalf, WriteHalf)> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    let Some(Trust { connector, name, .. }) = trust else {
        let (read, write) = socket.into_split();
        return Ok((Box::new(read), Box::new(write)));
    };
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
    let name = ServerName::try_from(name.as_deref().unwrap_or(host).to_owned()).map_err(io::Error::other)?;
    let (read, write) = tokio::io::split(connector.connect(name, socket).await?);
    Ok((Box::new(read), Box::new(write)))
}
