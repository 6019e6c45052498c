//! Parses and authenticates a shuffle request. Performs no I/O.
//!
//! Invariant: any input parses as a request, is refused, or is incomplete, and it is never
//! incomplete once [`HEAD_BYTES_MAX`] have come. Statuses are those of Hadoop 3.4's
//! `ShuffleChannelHandler`.

use crate::format::shuffle::{self, Secret};

/// Room for some 1,500 map ids; Hadoop asks for 20 at a time.
pub const HEAD_BYTES_MAX: usize = 64 << 10;
const HEADERS_MAX: usize = 32;

/// A well-formed request whose signature has not been checked yet.
#[derive(Debug, PartialEq)]
pub struct Request<'a> {
    /// The length of the request line and headers.
    pub head_bytes: usize,
    pub partition: u32,
    pub map_ids: Vec<&'a str>,
    /// The query has `keepAlive=true`.
    pub keep_alive: bool,
    /// The path and query, as they were signed.
    target: &'a str,
    job_id: &'a str,
    url_hash: Option<&'a str>,
}

/// An error reply.
#[derive(Debug, PartialEq)]
pub struct ErrorReply {
    /// The code and its phrase.
    pub status: &'static str,
    pub reason: String,
}

impl ErrorReply {
    pub fn new(status: &'static str, reason: impl Into<String>) -> Self {
        Self { status, reason: reason.into() }
    }
}

fn bad_request(reason: impl Into<String>) -> ErrorReply {
    ErrorReply::new("400 Bad Request", reason)
}

/// Parses the request at the start of `bytes`, or returns `None` if its head is not whole yet.
pub fn parse(bytes: &[u8]) -> Result<Option<Request<'_>>, ErrorReply> {
    let mut headers = [httparse::EMPTY_HEADER; HEADERS_MAX];
    let mut head = httparse::Request::new(&mut headers);
    let head_bytes = match head.parse(&bytes[..bytes.len().min(HEAD_BYTES_MAX)]) {
        Ok(httparse::Status::Complete(head_bytes)) => head_bytes,
        Ok(httparse::Status::Partial) if bytes.len() < HEAD_BYTES_MAX => return Ok(None),
        Ok(httparse::Status::Partial) => {
            return Err(bad_request(format!("the request is over {HEAD_BYTES_MAX} bytes")));
        }
        Err(error) => return Err(bad_request(error.to_string())),
    };
    let header = |name| shuffle::header(head.headers, name);
    if head.method != Some("GET") {
        return Err(ErrorReply::new("405 Method Not Allowed", "only GET is served"));
    }
    if header("name") != Some("mapreduce") || header("version") != Some("1.0.0") {
        return Err(bad_request("expected the headers `name: mapreduce` and `version: 1.0.0`"));
    }
    // A body would be taken for the next request.
    if header("transfer-encoding").is_some() || header("content-length").is_some_and(|n| n != "0") {
        return Err(bad_request("a shuffle request has no body"));
    }

    let target = head.path.unwrap_or_default();
    let query = target.split_once('?').map_or("", |(_, query)| query);
    let values = |name: &'static str| {
        query.split('&').filter_map(move |pair| pair.strip_prefix(name)?.strip_prefix('='))
    };
    let only = |name| match values(name).take(2).collect::<Vec<_>>()[..] {
        [value] => Ok(value),
        _ => Err(bad_request(format!("expected one `{name}` parameter"))),
    };
    let job_id = only("job")?;
    let partition = only("reduce")?
        .parse()
        .map_err(|_| bad_request("the `reduce` parameter is not a partition number"))?;
    let map_ids: Vec<_> = values("map").flat_map(|list| list.split(',')).collect();
    if map_ids.is_empty() || !map_ids.iter().all(|id| shuffle::is_valid_id(id)) {
        return Err(bad_request("expected map attempt ids in the `map` parameter"));
    }
    let keep_alive = only("keepAlive").is_ok_and(|value| value.eq_ignore_ascii_case("true"));
    let url_hash = header("UrlHash");
    Ok(Some(Request { head_bytes, partition, map_ids, keep_alive, target, job_id, url_hash }))
}

impl Request<'_> {
    /// Checks that the request is for this job and was signed for this port with its secret.
    /// Returns the `ReplyHash` that proves the server knows the secret too.
    pub fn authenticate(
        &self,
        job_id: &str,
        secret: Secret<'_>,
        port: u16,
    ) -> Result<String, ErrorReply> {
        let reason = match self.url_hash {
            _ if self.job_id != job_id => "this server does not have that job",
            None => "the request has no UrlHash header",
            Some(hash) if shuffle::verify_url_hash(secret, port, self.target, hash.as_bytes()) => {
                return Ok(shuffle::reply_hash(secret, hash));
            }
            Some(_) => {
                "UrlHash is wrong: another secret or HMAC algorithm, or a proxy that changes the port"
            }
        };
        Err(ErrorReply::new("401 Unauthorized", reason))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUERY: &str = "job=job_1_0001&reduce=0&map=attempt_1_0001_m_000000_0";

    /// Hadoop gives this hash for [`QUERY`], port 13562 and the key `secret`.
    fn head(query: &str) -> String {
        format!(
            "GET /mapOutput?{query} HTTP/1.1\r\nurlhash: h7JhRRGIi2BtCiSfabak5CPLuLM=\r\n\
             Name: mapreduce\r\nversion: 1.0.0\r\n\r\n"
        )
    }

    fn status(head: &str) -> &'static str {
        &parse(head.as_bytes()).unwrap_err().status[..3]
    }

    #[test]
    fn only_the_right_job_secret_and_port_get_hadoops_reply_hash() {
        let head = head(QUERY);
        let request = parse(head.as_bytes()).unwrap().unwrap();
        let reply_hash = request.authenticate("job_1_0001", b"secret".into(), 13562);
        assert_eq!(reply_hash.unwrap(), "mI8W83sxzAODfk6Kcf4Eiy3y/G0=");
        assert!(request.authenticate("job_1_0002", b"secret".into(), 13562).is_err());
        assert!(request.authenticate("job_1_0001", b"Secret".into(), 13562).is_err());
        assert!(request.authenticate("job_1_0001", b"secret".into(), 13563).is_err());
    }

    #[test]
    fn a_head_is_awaited_whole_and_what_follows_it_is_left() {
        let head = head(&format!("{QUERY},b&map=c&keepAlive=true"));
        for length in 0..head.len() {
            assert_eq!(parse(&head.as_bytes()[..length]), Ok(None));
        }
        let twice = head.repeat(2);
        let request = parse(twice.as_bytes()).unwrap().unwrap();
        assert_eq!((request.head_bytes, request.keep_alive), (head.len(), true));
        assert_eq!(request.map_ids[1..], ["b", "c"]);
    }

    #[test]
    fn malformed_requests_get_hadoops_statuses() {
        assert_eq!(status(&head(QUERY).replace("GET", "POST")), "405");
        assert_eq!(status(&head(QUERY).replace("1.0.0", "2.0.0")), "400");
        assert_eq!(status(&head(QUERY).replace("Name", "Content-Length: 1\r\nName")), "400");
        assert_eq!(status(&format!("GET /{}", "a".repeat(HEAD_BYTES_MAX))), "400");
        for query in [
            "job=j&map=m",
            "job=j&reduce=0",
            "job=j&job=k&reduce=0&map=m",
            "job=j&reduce=-1&map=m",
            "job=j&reduce=0&map=m,",
            "job=j&reduce=0&map=../m",
            "job=j&reduce=0&map=%2e%2e",
        ] {
            assert_eq!(status(&head(query)), "400", "{query}");
        }
    }
}
