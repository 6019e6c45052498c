//! Finds out whether the servers have more partitions than the settings say.
//!
//! The shuffle protocol never gives the number of partitions, and a setting that is too low would
//! silently drop the rest of the job. So each server is asked for the partition after the last.

use std::io;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use futures_lite::future;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::Shuffle;
use crate::fetch::shuffle::pool::KEPT_FOR;
use crate::format::shuffle::{self, MapHeader, Reply};

const CONNECTIONS_MAX: usize = 16;
const PAUSE: Duration = Duration::from_millis(50);
/// A server that hangs up this many times without replying is taken to refuse the partition.
const HANG_UPS_MAX: u32 = 3;

enum Answer {
    Served,
    Refused,
    HungUp,
}

/// Fails if a host serves the partition of `shuffle` for the map attempt that is paired with it.
pub fn check<'a>(
    shuffle: &Shuffle,
    hosts_and_attempts: impl Iterator<Item = (&'a str, &'a str)>,
    has_stopped: impl Fn() -> bool,
) -> Result<()> {
    let ask_all = async {
        let mut asking = JoinSet::new();
        for (host, attempt) in hosts_and_attempts {
            if asking.len() == CONNECTIONS_MAX {
                asking.join_next().await.expect("the set is full")??;
            }
            asking.spawn(ask_until_answered(shuffle.clone(), host.into(), attempt.into()));
        }
        while let Some(outcome) = asking.join_next().await {
            outcome??;
        }
        Ok(())
    };
    let stop = async {
        while !has_stopped() {
            sleep(PAUSE).await;
        }
        Err(anyhow!("the run has stopped"))
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(future::or(ask_all, stop));
    // Dropping the runtime would wait for any name lookup that hangs.
    runtime.shutdown_background();
    outcome
}

async fn ask_until_answered(shuffle: Shuffle, host: String, attempt: String) -> Result<()> {
    let (started, mut hang_ups, count) = (Instant::now(), 0, shuffle.partition);
    for tries in 1.. {
        let answer = timeout(shuffle.read_timeout, ask(&shuffle, &host, &attempt)).await;
        match answer.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())) {
            Ok(Answer::Served) => bail!(
                "{host} has partition {count} of {attempt}, but the job's last partition is {}; \
                 correct `partitions` in job.json, or mapreduce.job.reduces",
                count - 1
            ),
            Ok(Answer::HungUp) if hang_ups + 1 < HANG_UPS_MAX => hang_ups += 1,
            Ok(Answer::Refused | Answer::HungUp) => break,
            // The node's own idle connections may be filling the server, so retry until they have
            // expired.
            Err(_) if started.elapsed() < 2 * KEPT_FOR => {}
            Err(error) if started.elapsed() >= shuffle.retry_for => {
                bail!(
                    "cannot ask {host} whether the job has more partitions: {error} (see --retry-for)"
                )
            }
            Err(_) => {}
        }
        sleep(PAUSE * tries.min(20)).await;
    }
    Ok(())
}

async fn ask(shuffle: &Shuffle, host: &str, attempt: &str) -> io::Result<Answer> {
    let Shuffle { job_id, partition, .. } = shuffle;
    let stream = TcpStream::connect(host).await?;
    let port = stream.peer_addr()?.port();
    let mut stream = match &shuffle.tls {
        Some(tls) => tls.handshake(stream, host).await?,
        None => Box::new(stream),
    };
    let request = shuffle::request(host, port, shuffle.secret(), job_id, *partition, &[attempt]);
    stream.write_all(&request.bytes).await?;
    stream.flush().await?;

    // Both parsers refuse overlong input, which bounds this buffer.
    let mut bytes = Vec::with_capacity(shuffle::HEAD_BYTES_MAX);
    while let Ok(1..) = stream.read_buf(&mut bytes).await {
        match shuffle::parse_reply(&bytes, &request.reply_hash).map_err(io::Error::other)? {
            None => {}
            // Hadoop's server refuses with a 200 whose body is a whole 500 reply.
            Some((Reply::Ok, head_bytes)) => match MapHeader::parse(&bytes[head_bytes..]) {
                Ok(None) => {}
                Ok(Some((header, _))) if header.partition == *partition => {
                    return Ok(Answer::Served);
                }
                _ => return Ok(Answer::Refused),
            },
            Some((Reply::Refused { status: 400 | 404 | 500 }, _)) => return Ok(Answer::Refused),
            Some((reply, _)) => return Err(io::Error::other(reply.to_string())),
        }
    }
    Ok(Answer::HungUp)
}
