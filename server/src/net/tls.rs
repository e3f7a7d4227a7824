//! The broker's certificate, which can be replaced while it runs, and TLS handshakes.

use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};
use std::time::Duration;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{InconsistentKeys, ServerConfig};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

const HANDSHAKE_MAX: Duration = Duration::from_secs(10);

/// Which listeners speak TLS, and only TLS.
#[derive(Clone, Debug, Default)]
pub struct Tls {
    pub kafka: Option<Arc<Identity>>,
    pub amqp: Option<Arc<Identity>>,
    pub http: Option<Arc<Identity>>,
}

/// A chain of certificates and its private key.
#[derive(Debug)]
pub struct Identity {
    chain_path: PathBuf,
    key_path: PathBuf,
    current: RwLock<Arc<CertifiedKey>>,
}

#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct PemError {
    path: PathBuf,
    cause: String,
}

/// ring's, which builds with no more than a C compiler. rustls deprecates it for having no post-quantum key exchange.
#[allow(deprecated)]
pub fn tls_provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn refuse(path: &Path, cause: impl ToString) -> PemError {
    PemError { path: path.into(), cause: cause.to_string() }
}

/// The parser's own errors quote the file, which may hold a key. So they are not passed on.
fn read_pem<T: PemObject>(path: &Path, expected: &str) -> Result<Vec<T>, PemError> {
    let bytes = std::fs::read(path).map_err(|cause| refuse(path, cause))?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let found = T::pem_slice_iter(text).collect::<Result<Vec<T>, _>>().ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| refuse(path, format_args!("expected {expected} in PEM form")))
}

/// There is at least one.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, PemError> {
    read_pem(path, "certificates")
}

fn read_identity(chain_path: &Path, key_path: &Path) -> Result<Arc<CertifiedKey>, PemError> {
    let chain = read_certificates(chain_path)?;
    let key = read_pem::<PrivateKeyDer>(key_path, "a private key without a passphrase")?.swap_remove(0);
    CertifiedKey::from_der(chain, key, &tls_provider()).map(Arc::new).map_err(|cause| match cause {
        rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch) => {
            refuse(key_path, format_args!("this is not the key of the first certificate in {}", chain_path.display()))
        }
        rustls::Error::InvalidCertificate(_) => refuse(chain_path, cause),
        _ => refuse(key_path, "expected an RSA key of 2048 to 4096 bits, or a P-256, P-384 or Ed25519 key"),
    })
}

impl Identity {
    pub fn read(chain_path: PathBuf, key_path: PathBuf) -> Result<Self, PemError> {
        Ok(Self { current: RwLock::new(read_identity(&chain_path, &key_path)?), chain_path, key_path })
    }

    /// Reads the files again, for new connections. If they are unusable, nothing changes.
    pub fn reload(&self) -> Result<(), PemError> {
        *self.current.write().expect("a panic stops the process") = read_identity(&self.chain_path, &self.key_path)?;
        Ok(())
    }

    fn current(&self) -> Arc<CertifiedKey> {
        self.current.read().expect("a panic stops the process").clone()
    }

    pub(crate) fn is_for(&self, host: &str) -> bool {
        let current = self.current();
        let both = ParsedCertificate::try_from(&current.cert[0]).ok().zip(ServerName::try_from(host).ok());
        both.is_some_and(|(certificate, name)| rustls::client::verify_server_name(&certificate, &name).is_ok())
    }
}

impl ResolvesServerCert for Identity {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current())
    }
}

#[derive(Clone)]
pub struct Handshaker(TlsAcceptor);

impl Handshaker {
    pub fn new(identity: Arc<Identity>) -> Self {
        let versions = ServerConfig::builder_with_provider(tls_provider()).with_safe_default_protocol_versions();
        let config = versions.expect("ring has them").with_no_client_auth().with_cert_resolver(identity);
        Self(Arc::new(config).into())
    }

    /// Says in the log why, if a client fails that did more than connect and leave.
    pub async fn shake(&self, stream: TcpStream) -> Option<TlsStream<TcpStream>> {
        let peer = stream.peer_addr().ok()?;
        let outcome = timeout(HANDSHAKE_MAX, self.0.accept(stream)).await.ok()?;
        if let Err(cause) = &outcome
            && cause.kind() == std::io::ErrorKind::InvalidData
        {
            tracing::info!("no TLS handshake with {peer}: {cause}. Does it use TLS, and trust this certificate?");
        }
        outcome.ok()
    }
}
