//! Sends a signed request, and checks its reply up to each map output's first byte.

use super::network::{Network, Socket};
use super::reply::{ReadError, ReplyReader};
use super::scheduler::Fault;
use super::session::port_of;
use super::{FailureKind, Shuffle};
use crate::error::Error;
use crate::fetch::{Lengths, Refusal};
use crate::format::FormatError;
use crate::format::shuffle::{self, MapHeader, Reply};
use crate::memory::Page;
use crate::report::{Meter, Wait};

/// Why a request has ended early.
pub(super) enum Stop {
    Fault(Fault),
    Fatal(Error),
}

impl Stop {
    fn failed(kind: FailureKind, problem: impl ToString, first_only: bool) -> Self {
        Self::Fault(Fault::Failed { kind, problem: problem.to_string(), first_only })
    }

    /// Converts an error that follows the HTTP head. Most such errors blame only the map that was
    /// being read.
    pub fn in_body(error: ReadError) -> Self {
        match error {
            ReadError::Socket(cause) => Self::failed(
                FailureKind::Read,
                format!("{cause}; check that host's shuffle log"),
                true,
            ),
            // The server splices an error reply into the body when it lacks any requested map.
            ReadError::Garbled(error @ FormatError::SplicedReply) => {
                Self::failed(FailureKind::Server, error, false)
            }
            ReadError::Garbled(error) => Self::failed(FailureKind::Data, error, true),
            ReadError::Fatal(error) => Self::Fatal(error),
        }
    }
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Damaged(damage) => Self::failed(FailureKind::Data, damage, true),
            Refusal::Fatal(error) => Self::Fatal(error),
        }
    }
}

fn sign(settings: &Shuffle, host: &str, attempts: &[&str], keep_alive: bool) -> shuffle::Request {
    let port = port_of(host).expect("it was checked when it was announced");
    let Shuffle { job_id, partition, .. } = settings;
    shuffle::request_keeping(
        keep_alive,
        host,
        port,
        settings.secret(),
        job_id,
        *partition,
        attempts,
    )
}

/// Asks for `attempts`, on an idle connection if there is one, and reads the head of the reply.
/// Also returns whether the connection can be kept after the reply, which needs `keep_alive`.
pub(super) async fn ask<'a, N: Network>(
    network: &N,
    settings: &Shuffle,
    (host, attempts): (&str, &[&str]),
    keep_alive: bool,
    mut inbox: Page,
    is_sparing: bool,
    meter: &'a Meter,
) -> Result<(ReplyReader<'a, N::Socket>, bool), Stop> {
    let keep_alive = keep_alive && settings.reuses_connections() && network.may_keep(host);
    let signed = sign(settings, host, attempts, keep_alive);
    if settings.reuses_connections()
        && let Some(socket) = meter
            .wait(Wait::Network, network.reuse(host, &signed.bytes, settings.read_timeout))
            .await
    {
        let mut reader = ReplyReader::new(socket, inbox, is_sparing, meter);
        match read_head(&mut reader, &signed.reply_hash).await {
            // The server may have closed the connection meanwhile, and Hadoop 2.7 always does. So
            // retry on a new connection before blaming the server.
            Err(Stop::Fault(Fault::Failed { .. })) => network.stop_keeping(host),
            head => return head.map(|is_kept| (reader, keep_alive && is_kept)),
        }
        inbox = reader.into_parts().2;
        inbox.set_len(0);
    }
    let connecting = connect(network, settings, host, signed);
    let (socket, reply_hash) = meter.wait(Wait::Network, connecting).await?;
    let mut reader = ReplyReader::new(socket, inbox, is_sparing, meter);
    let is_kept = read_head(&mut reader, &reply_hash).await?;
    Ok((reader, keep_alive && is_kept))
}

/// Asks for `attempts` on a connection of their own. Also returns the hash that the reply must
/// have.
pub(super) async fn open<N: Network>(
    network: &N,
    settings: &Shuffle,
    host: &str,
    attempts: &[&str],
) -> Result<(N::Socket, String), Stop> {
    connect(network, settings, host, sign(settings, host, attempts, false)).await
}

async fn connect<N: Network>(
    network: &N,
    settings: &Shuffle,
    host: &str,
    signed: shuffle::Request,
) -> Result<(N::Socket, String), Stop> {
    let unreachable = |cause: std::io::Error| match cause.raw_os_error() {
        // The fault is on this side. Blaming the map would cause a good map to be rerun.
        Some(libc::EMFILE | libc::ENFILE | libc::EAGAIN) => Stop::Fatal(Error::system(
            "connect: out of file descriptors or threads (see ulimit)",
            cause,
        )),
        _ if is_of_tls(&cause) => Stop::failed(FailureKind::Handshake, tls_problem(&cause), false),
        _ => Stop::failed(
            FailureKind::Connect,
            format!("cannot connect: {cause}; check that the server is running"),
            false,
        ),
    };
    let socket = network.open(host, signed.bytes, settings.read_timeout).await;
    Ok((socket.map_err(unreachable)?, signed.reply_hash))
}

fn is_of_tls(cause: &std::io::Error) -> bool {
    cause.kind() == std::io::ErrorKind::InvalidData
}

fn tls_problem(cause: &std::io::Error) -> String {
    format!("TLS failed: {cause}; check both sides' certificates, and that the server uses TLS")
}

/// Reads the HTTP head, which must prove that the server knows the secret. Returns whether the
/// server keeps the connection open after the reply.
pub(super) async fn read_head(
    reader: &mut ReplyReader<'_, impl Socket>,
    reply_hash: &str,
) -> Result<bool, Stop> {
    let head = reader.item(|bytes| {
        let head = shuffle::parse_reply(bytes, reply_hash)?;
        Ok(head.map(|(reply, len)| ((reply, shuffle::keeps_alive(&bytes[..len])), len)))
    });
    let head = head.await;
    let is_kept = matches!(head, Ok((_, true)));
    let (kind, problem) = match head.map(|(reply, _)| reply) {
        Ok(Reply::Ok) => return Ok(is_kept),
        Ok(Reply::Busy { retry_after }) => return Err(Stop::Fault(Fault::Busy { retry_after })),
        Ok(reply @ Reply::Refused { status: 500.. }) => (FailureKind::Server, reply.to_string()),
        Ok(reply) => (FailureKind::Handshake, reply.to_string()),
        Err(ReadError::Garbled(error)) => (FailureKind::Handshake, error.to_string()),
        // Under TLS 1.3, a client learns only now that its certificate was refused.
        Err(ReadError::Socket(cause)) if is_of_tls(&cause) => {
            (FailureKind::Handshake, tls_problem(&cause))
        }
        Err(ReadError::Socket(cause)) => {
            (FailureKind::Server, format!("no reply: {cause}; check that host's shuffle log"))
        }
        Err(ReadError::Fatal(error)) => return Err(Stop::Fatal(error)),
    };
    Err(Stop::failed(kind, problem, false))
}

/// Reads the header of the first of `attempts`.
///
/// No checksum covers a header, and one flipped bit can turn an id into its neighbour's. So only
/// the map that is next in the request is taken, which is the order in which Hadoop answers.
pub(super) async fn read_header(
    reader: &mut ReplyReader<'_, impl Socket>,
    mut attempts: impl Iterator<Item = &str>,
    partition: u32,
) -> Result<Lengths, Stop> {
    let header = reader.item(MapHeader::parse).await.map_err(Stop::in_body)?;
    match attempts.position(|id| id == header.attempt).filter(|_| header.partition == partition) {
        Some(0) => Ok(Lengths { stored_bytes: header.stored_bytes, raw_bytes: header.raw_bytes }),
        Some(_) => Err(Stop::Fault(Fault::OutOfOrder)),
        None => {
            let problem = format!(
                "it sent partition {} of {}, which was not asked for",
                header.partition, header.attempt
            );
            Err(Stop::failed(FailureKind::Data, problem, true))
        }
    }
}
