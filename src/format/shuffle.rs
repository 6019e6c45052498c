//! The bytes of Hadoop's shuffle protocol: signed requests, reply heads and map headers.
//!
//! ```text
//! GET /mapOutput?job=<job>&reduce=<partition>&map=<attempt>,... HTTP/1.1
//! body = { VInt id length, attempt id, VLong stored bytes, VLong raw bytes, VInt partition, segment }*
//! ```
//!
//! The two hashes prove that both ends know the job's secret. They do not cover the body.

use std::time::Duration;

pub use super::signature::{HmacAlgorithm, Secret};
use super::{FormatError, Writable, quote, vint};

/// The longest request line that Hadoop's server reads.
pub(crate) const REQUEST_LINE_MAX: usize = 4096;
/// The longest reply head that [`parse_reply`] accepts.
pub const HEAD_BYTES_MAX: usize = 4096;

const ID_BYTES_MAX: usize = 1000;
const RETRY_AFTER_DEFAULT_MS: u64 = 1000;

/// The value of the first header of this name, if it is text.
pub(crate) fn header<'a>(headers: &[httparse::Header<'a>], name: &str) -> Option<&'a str> {
    let header = headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?;
    str::from_utf8(header.value).ok()
}

/// The `UrlHash` header. `port` is the one the server listens on.
pub fn url_hash<'a>(secret: impl Into<Secret<'a>>, port: u16, path_and_query: &str) -> String {
    secret.into().sign(&format!("{port}{path_and_query}"))
}

/// The `ReplyHash` header that answers a `UrlHash`.
pub fn reply_hash<'a>(secret: impl Into<Secret<'a>>, url_hash: &str) -> String {
    secret.into().sign(url_hash)
}

/// Whether `given` is the right `UrlHash`. Compares in constant time.
pub fn verify_url_hash<'a>(
    secret: impl Into<Secret<'a>>,
    port: u16,
    path_and_query: &str,
    given: &[u8],
) -> bool {
    secret.into().verify(&format!("{port}{path_and_query}"), given)
}

/// Whether a job or attempt id is safe in a URL and as a file name.
pub fn is_valid_id(id: &str) -> bool {
    (1..=ID_BYTES_MAX).contains(&id.len()) && id.as_bytes().iter().all(is_id_byte)
}

fn is_id_byte(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || *byte == b'_'
}

/// A signed request.
#[derive(Debug, Clone)]
pub struct Request {
    /// What to send.
    pub bytes: Vec<u8>,
    /// The `ReplyHash` that a server with the job's secret answers with.
    pub reply_hash: String,
}

/// Asks `host` (with its port, as in a `Host` header) for one partition of some map outputs.
///
/// # Panics
/// If an id fails [`is_valid_id`].
pub fn request<'a>(
    host: &str,
    port: u16,
    secret: impl Into<Secret<'a>>,
    job_id: &str,
    partition: u32,
    attempts: &[&str],
) -> Request {
    request_keeping(false, host, port, secret.into(), job_id, partition, attempts)
}

/// As [`request`]. With `keep_alive`, it asks the server to wait for another on the same
/// connection.
pub(crate) fn request_keeping(
    keep_alive: bool,
    host: &str,
    port: u16,
    secret: Secret<'_>,
    job_id: &str,
    partition: u32,
    attempts: &[&str],
) -> Request {
    assert!(is_valid_id(job_id) && attempts.iter().all(|id| is_valid_id(id)));
    // Hadoop reads only the parameter. The header is for proxies.
    let (parameter, connection) =
        if keep_alive { ("&keepAlive=true", "keep-alive") } else { ("", "close") };
    let maps = attempts.join(",");
    let target = format!("/mapOutput?job={job_id}&reduce={partition}{parameter}&map={maps}");
    let url_hash = url_hash(secret, port, &target);
    let text = format!(
        "GET {target} HTTP/1.1\r\nHost: {}\r\nUrlHash: {url_hash}\r\n\
         name: mapreduce\r\nversion: 1.0.0\r\nConnection: {connection}\r\n\r\n",
        host.escape_default()
    );
    Request { bytes: text.into_bytes(), reply_hash: reply_hash(secret, &url_hash) }
}

/// What the head of a reply says.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reply {
    /// Map outputs follow.
    Ok,
    /// Status 429: the server has too many connections.
    Busy {
        /// How long the server asks the client to wait.
        retry_after: Duration,
    },
    /// Any other status than 200 and 429. Hadoop answers a wrong secret with 401.
    Refused {
        /// The HTTP status.
        status: u16,
    },
    /// The server does not know the job's secret.
    WrongHash,
    /// The server is not a shuffle server, or speaks another version.
    WrongVersion,
}

impl std::fmt::Display for Reply {
    /// What the reply means for the user, said of the server.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Ok => f.write_str("it answered 200"),
            Self::Busy { .. } => f.write_str("it answered 429 (too many requests)"),
            Self::Refused { status: 401 } => {
                f.write_str("it answered 401: the secret is wrong, or it does not know this job")
            }
            Self::Refused { status: status @ 500.. } => write!(
                f,
                "it answered {status}; its output may be missing, so check that host's shuffle log"
            ),
            Self::Refused { status } => {
                write!(f, "it answered {status}; check that it is a shuffle server")
            }
            Self::WrongHash => {
                f.write_str("its ReplyHash is wrong, so it does not have this job's secret")
            }
            Self::WrongVersion => {
                f.write_str("it is not a MapReduce shuffle server of version 1.0.0")
            }
        }
    }
}

/// Reads the head at the front of `bytes` and returns it with its length; `None` if incomplete.
pub fn parse_reply(
    bytes: &[u8],
    expected_reply_hash: &str,
) -> Result<Option<(Reply, usize)>, FormatError> {
    // The start of a TLS alert record.
    if bytes.starts_with(&[21, 3]) {
        return Err(FormatError::Reply("the server uses TLS, and this client does not".into()));
    }
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut head = httparse::Response::new(&mut headers);
    let head_bytes = match head.parse(&bytes[..bytes.len().min(HEAD_BYTES_MAX)]) {
        Ok(httparse::Status::Complete(head_bytes)) => head_bytes,
        Ok(httparse::Status::Partial) if bytes.len() < HEAD_BYTES_MAX => return Ok(None),
        Ok(httparse::Status::Partial) => {
            let reason = format!("its HTTP head is longer than {HEAD_BYTES_MAX} bytes");
            return Err(FormatError::Reply(reason));
        }
        Err(error) => return Err(FormatError::Reply(format!("{error} in {}", quote(bytes)))),
    };
    let header = |name| header(head.headers, name);
    let reply = match head.code.expect("a complete head has a status") {
        200 if header("name") != Some("mapreduce") => Reply::WrongVersion,
        200 if header("version") != Some("1.0.0") => Reply::WrongVersion,
        200 if header("ReplyHash") != Some(expected_reply_hash) => Reply::WrongHash,
        200 => Reply::Ok,
        429 => {
            // Hadoop gives milliseconds here, although HTTP specifies seconds.
            let ms = header("Retry-After").and_then(|value| value.parse().ok());
            Reply::Busy { retry_after: Duration::from_millis(ms.unwrap_or(RETRY_AFTER_DEFAULT_MS)) }
        }
        status => Reply::Refused { status },
    };
    Ok(Some((reply, head_bytes)))
}

/// Whether the whole head of a reply says that the connection stays open after it.
pub(crate) fn keeps_alive(head: &[u8]) -> bool {
    reply_header(head, "Connection").is_some_and(|value| value.eq_ignore_ascii_case("keep-alive"))
}

/// The `Content-Length` in a reply's head. A server that keeps the connection open sends one.
#[cfg(feature = "cli")]
pub(crate) fn body_bytes(head: &[u8]) -> Option<usize> {
    reply_header(head, "Content-Length")?.parse().ok()
}

fn reply_header<'a>(head: &'a [u8], name: &str) -> Option<&'a str> {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut parsed = httparse::Response::new(&mut headers);
    parsed.parse(head).ok()?;
    header(parsed.headers, name)
}

/// Hadoop's `ShuffleHeader`, which precedes each segment in a reply's body.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MapHeader {
    /// The map's attempt id.
    pub attempt: String,
    /// The length of the segment that follows, checksum included.
    pub stored_bytes: u64,
    /// The length of its records before compression.
    pub raw_bytes: u64,
    /// The partition it holds.
    pub partition: u32,
}

impl MapHeader {
    /// Reads the header at the front of `bytes` and returns it with its length; `None` if
    /// incomplete. A bad id is refused at its first bad byte.
    pub fn parse(bytes: &[u8]) -> Result<Option<(Self, usize)>, FormatError> {
        if bytes.starts_with(b"HTTP/") {
            return Err(FormatError::SplicedReply);
        }
        let malformed =
            || FormatError::Reply(format!("{} is not a map output's header", quote(bytes)));
        let Some((id_bytes, id_start)) = vint::decode(bytes) else {
            return Ok(None);
        };
        if !(1..=ID_BYTES_MAX as i64).contains(&id_bytes) {
            return Err(malformed());
        }
        let mut end = id_start + id_bytes as usize;
        let id = &bytes[id_start..end.min(bytes.len())];
        if !id.iter().all(is_id_byte) {
            return Err(malformed());
        }
        let mut numbers = [0; 3];
        for number in &mut numbers {
            let Some((value, len)) = bytes.get(end..).and_then(vint::decode) else {
                return Ok(None);
            };
            *number = u64::try_from(value).map_err(|_| malformed())?;
            end += len;
        }
        let [stored_bytes, raw_bytes, partition] = numbers;
        let header = Self {
            attempt: String::from_utf8_lossy(id).into_owned(),
            stored_bytes,
            raw_bytes,
            partition: partition.try_into().map_err(|_| malformed())?,
        };
        Ok(Some((header, end)))
    }

    /// Appends the header.
    pub fn encode(&self, out: &mut Vec<u8>) {
        Writable::Text.serialize(self.attempt.as_bytes(), out);
        vint::encode(self.stored_bytes as i64, out);
        vint::encode(self.raw_bytes as i64, out);
        vint::encode(self.partition.into(), out);
    }
}
