//! The PEM files with which `serve` and `reduce --from` use TLS.

use std::fmt::Display;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use super::error::usage;
use super::text_file;

/// The limit on a PEM file: several times a system's whole list of authorities.
const FILE_BYTES_MAX: u64 = 1 << 20;

// A value may start with a hyphen, so that a key which is given in place of its file is not echoed.
#[derive(Clone, Default, clap::Args)]
pub struct Certificates {
    /// Use TLS, and trust a peer only if one of the certificates in this PEM file vouches for it
    #[arg(long, value_name = "FILE", allow_hyphen_values = true, help_heading = "TLS")]
    pub tls_ca: Option<PathBuf>,
    /// Use TLS, and show the peer this PEM chain, our own certificate first
    #[arg(
        long,
        value_name = "FILE",
        allow_hyphen_values = true,
        requires = "tls_key",
        help_heading = "TLS"
    )]
    pub tls_cert: Option<PathBuf>,
    /// That certificate's private key, in PEM and without a password
    #[arg(
        long,
        value_name = "FILE",
        allow_hyphen_values = true,
        requires = "tls_cert",
        help_heading = "TLS"
    )]
    pub tls_key: Option<PathBuf>,
}

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

impl Certificates {
    /// `None` if no flag asks for TLS.
    pub fn client(&self) -> Result<Option<Arc<ClientConfig>>> {
        let (roots, identity) = match (self.roots()?, self.identity()?) {
            (Some(roots), identity) => (roots, identity),
            (None, Some(_)) => {
                return Err(usage!("--tls-cert needs --tls-ca, to check the servers"));
            }
            (None, None) => return Ok(None),
        };
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        Ok(Some(Arc::new(match identity {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key).map_err(mismatch)?,
            None => builder.with_no_client_auth(),
        })))
    }

    /// `None` if no flag asks for TLS.
    pub fn server(&self) -> Result<Option<Arc<ServerConfig>>> {
        let (roots, (chain, key)) = match (self.roots()?, self.identity()?) {
            (roots, Some(identity)) => (roots, identity),
            (Some(_), None) => {
                return Err(usage!("a server needs --tls-cert and --tls-key for TLS"));
            }
            (None, None) => return Ok(None),
        };
        let clients = match roots {
            Some(roots) => {
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider()).build()?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(clients);
        Ok(Some(Arc::new(builder.with_single_cert(chain, key).map_err(mismatch)?)))
    }

    fn roots(&self) -> Result<Option<RootCertStore>> {
        let Some(path) = &self.tls_ca else { return Ok(None) };
        let mut roots = RootCertStore::empty();
        for certificate in read_pem("--tls-ca", path, "certificate")? {
            roots.add(certificate).map_err(|cause| wrong("--tls-ca", path, &cause))?;
        }
        Ok(Some(roots))
    }

    fn identity(&self) -> Result<Option<Identity>> {
        let (Some(chain), Some(key)) = (&self.tls_cert, &self.tls_key) else { return Ok(None) };
        let key = read_pem("--tls-key", key, "private key")?.swap_remove(0);
        Ok(Some((read_pem("--tls-cert", chain, "certificate")?, key)))
    }
}

#[expect(deprecated, reason = "ring lacks only post-quantum key exchange, as Hadoop does")]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// Returns at least one item. Omits the parser's own errors, since they can quote a line of a key.
fn read_pem<T: PemObject>(flag: &str, path: &Path, what: &str) -> Result<Vec<T>> {
    if path.to_string_lossy().contains("-----") {
        return Err(usage!("{flag} takes the name of a PEM file, and not its text"));
    }
    let mut text = Vec::new();
    text_file::open(path)
        .and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut text))
        .map_err(|cause| wrong(flag, path, &cause))?;
    if text.len() as u64 > FILE_BYTES_MAX {
        return Err(wrong(flag, path, &"it is larger than 1 MiB"));
    }
    // Joined or pasted files can have stray bytes before `-----BEGIN` or at a line's start. The
    // parser would skip such a section.
    let text = String::from_utf8_lossy(&text).replace("-----BEGIN", "\n-----BEGIN");
    let text = Vec::from_iter(text.lines().map(str::trim)).join("\n");
    let problem = match T::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(items) if !items.is_empty() => return Ok(items),
        _ if text.contains("ENCRYPTED") => {
            "its key has a password; remove that with `openssl pkey`".into()
        }
        Ok(_) => format!("it has no PEM {what}; `openssl` converts other forms"),
        Err(_) => "its PEM is damaged or cut short".into(),
    };
    Err(wrong(flag, path, &problem))
}

fn wrong(flag: &str, path: &Path, problem: &dyn Display) -> anyhow::Error {
    usage!("{flag} {}: {problem}", path.display())
}

fn mismatch(cause: rustls::Error) -> anyhow::Error {
    usage!(
        "the first certificate of --tls-cert must be X.509 version 3 and match the key in --tls-key, which \
         must be RSA of 2048 bits or more, P-256, P-384 or Ed25519 ({cause})"
    )
}
