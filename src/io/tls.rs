//! Puts TLS on a connection. Only this file knows the library that does it.

use std::io;
use std::sync::Arc;

use futures_lite::future::Boxed;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

/// A connection, with or without TLS.
pub(crate) trait Duplex: AsyncRead + AsyncWrite + Unpin + Send + Sync {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Duplex for T {}

type Handshake = dyn Fn(TcpStream, &str) -> Boxed<io::Result<Box<dyn Duplex>>> + Send + Sync;

/// The TLS settings of a client or a server. TLS failures are errors of kind `InvalidData`.
#[derive(Clone)]
pub(crate) struct Tls(Arc<Handshake>);

impl Tls {
    /// What a client's connection holds in this process: its read buffer, and a few of TLS's
    /// records.
    pub const BUFFER_BYTES: u64 = 128 << 10;

    /// Runs the handshake. For a client, `host` is the server's `HOST:PORT`. A server ignores it.
    pub async fn handshake(&self, stream: TcpStream, host: &str) -> io::Result<Box<dyn Duplex>> {
        stream.set_nodelay(true)?;
        self.0(stream, host).await
    }
}

#[cfg(feature = "tls")]
impl Tls {
    pub fn client(config: Arc<rustls::ClientConfig>) -> Self {
        let connector = tokio_rustls::TlsConnector::from(config);
        Self(Arc::new(move |stream, host| {
            let name = host.rsplit_once(':').map_or(host, |(name, _)| name);
            let name = name.trim_matches(['[', ']']).to_owned().try_into();
            let connector = connector.clone();
            // Without this buffer, rustls would read from the kernel 4 KiB at a time.
            let stream =
                tokio::io::BufReader::with_capacity(Self::BUFFER_BYTES as usize / 2, stream);
            Box::pin(async move {
                let name =
                    name.map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))?;
                Ok(Box::new(connector.connect(name, stream).await?) as _)
            })
        }))
    }

    pub fn server(config: Arc<rustls::ServerConfig>) -> Self {
        let acceptor = tokio_rustls::TlsAcceptor::from(config);
        Self(Arc::new(move |stream, _| {
            let accepted = acceptor.accept(stream);
            Box::pin(async move { Ok(Box::new(accepted.await?) as _) })
        }))
    }
}
