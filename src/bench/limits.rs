//! Probes what this machine can do without the engine: copy memory, download from the server, and
//! write and read each scratch directory.
//!
//! A network or disk probe keeps the best of a few rounds. It ends after about two seconds, unless
//! a server or a disk stalls.

use std::collections::BTreeMap;
use std::fs::File;
use std::hint::black_box;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::fcntl::{FallocateFlags, FcntlArg, OFlag, fallocate, fcntl};
use serde::Serialize;
use socket2::SockRef;

use super::mount::Mount;
use super::subject::Subject;
use crate::format::shuffle::{self, Reply, Secret};
use crate::io::DiskFile;
use crate::job::error::usage;
use crate::job::interrupt::Interrupt;
use crate::job::parallel;
use crate::job::runner::Servers;
use crate::job::units::{MIB, available_cores};
use crate::job::{JobDir, Map};

const ROUNDS_MAX: usize = 3;
const PROBE_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Default, Serialize)]
pub struct Limits {
    /// The sum over all cores.
    pub memory_copy_bytes_per_s: f64,
    /// The servers' throughput to a client here that discards the bytes. `None` without servers, and under TLS.
    pub network_bytes_per_s: Option<f64>,
    /// The sum of the servers' loopback rates. It is known only for a generated workload.
    pub server_bytes_per_s: Option<f64>,
    /// The sum of the servers' `--rate` limits, if each has one.
    pub rate_limit_bytes_per_s: Option<u64>,
    pub scratch: Vec<ScratchLimit>,
}

#[derive(Clone, Default, Serialize)]
pub struct ScratchLimit {
    pub dir: PathBuf,
    #[serde(flatten)]
    pub mount: Option<Mount>,
    #[serde(skip)]
    device: u64,
    #[serde(skip)]
    pub is_in_ram: bool,
    /// `None` where direct I/O is refused.
    #[serde(flatten)]
    pub rates: Option<Rates>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Rates {
    pub write_bytes_per_s: f64,
    pub read_bytes_per_s: f64,
}

impl Limits {
    pub fn measure(
        subject: &Subject,
        scratch_dirs: &[PathBuf],
        interrupt: &Interrupt,
    ) -> Result<Self> {
        let (bytes, offers) = (subject.shape.bytes.max(MIB), subject.offers.iter());
        let scratch = scratch_dirs
            .iter()
            .map(|dir| ScratchLimit::measure(dir, bytes / scratch_dirs.len() as u64, interrupt));
        let drain = subject.servers().filter(|(servers, _)| servers.tls.is_none()).map(
            |(Servers { hosts, secret, hmac, .. }, job)| {
                let secret = Secret { algorithm: *hmac, key: secret };
                Drain { hosts, secret, job_id: &job.id, job }
            },
        );
        let rate_limits = offers.clone().map(|offer| offer.rate_limit_bytes_per_s);
        Ok(Self {
            scratch: scratch.collect::<Result<_>>()?,
            memory_copy_bytes_per_s: memory_copy_bytes_per_s(bytes)?,
            network_bytes_per_s: drain.map(|drain| drain.bytes_per_s(interrupt)).transpose()?,
            server_bytes_per_s: offers.map(|offer| offer.loopback_bytes_per_s).reduce(|a, b| a + b),
            rate_limit_bytes_per_s: rate_limits.reduce(|a, b| a?.checked_add(b?)).flatten(),
        })
    }

    /// The sum of the scratch directories' rates. Directories that share a file system count once.
    pub fn scratch_rates(&self) -> Option<Rates> {
        let devices = self.scratch.iter().map(|limit| Some((limit.device, limit.rates?)));
        let devices: BTreeMap<u64, Rates> = devices.collect::<Option<_>>()?;
        devices.into_values().reduce(|a, b| Rates {
            write_bytes_per_s: a.write_bytes_per_s + b.write_bytes_per_s,
            read_bytes_per_s: a.read_bytes_per_s + b.read_bytes_per_s,
        })
    }
}

/// Runs `work` on `threads` threads for each number below `count`, until the numbers or the time
/// run out. `work` is given a number and the deadline, and returns the bytes that it moved.
///
/// Returns the best rate of a few rounds, and how many numbers that round reached.
fn best_rate(
    threads: usize,
    count: u64,
    interrupt: &Interrupt,
    work: impl Fn(u64, Instant) -> Result<u64> + Sync,
) -> Result<(f64, u64)> {
    let (first, mut best) = (Instant::now(), (0.0, 0));
    for _ in (0..ROUNDS_MAX).take_while(|_| first.elapsed() < PROBE_TIME) {
        let (next, started) = (AtomicU64::new(0), Instant::now());
        let deadline = started + PROBE_TIME;
        let moved = parallel::run("probe", threads, || {
            let mut bytes = 0;
            while Instant::now() < deadline
                && let number = next.fetch_add(1, Relaxed)
                && number < count
            {
                interrupt.check()?;
                bytes += work(number, deadline)?;
            }
            Ok(bytes)
        })?;
        let rate = moved.iter().sum::<u64>() as f64 / started.elapsed().as_secs_f64();
        if rate > best.0 {
            best = (rate, next.into_inner().min(count));
        }
    }
    Ok(best)
}

/// An empty buffer with room for `bytes`. Its capacity is over 32 MiB, so that freeing it does not retune malloc.
///
/// Once glibc has freed a block of up to 32 MiB, each thread's heap keeps twice as much free memory
/// resident, which the report would charge to the engine. Untouched capacity costs nothing.
fn buffer_for(bytes: usize) -> Vec<u8> {
    Vec::with_capacity(bytes.max(33 * MIB as usize))
}

fn memory_copy_bytes_per_s(workload_bytes: u64) -> Result<f64> {
    let threads = available_cores();
    // Together the buffers are larger than the caches, if the workload is.
    let bytes = (128 * MIB as usize / threads).max(16 * MIB as usize);
    let bytes = bytes.min((workload_bytes as usize).div_ceil(threads));
    let all_ready = Barrier::new(threads);
    let rates = parallel::run("probe", threads, || {
        let (mut from, mut to) = (buffer_for(bytes), buffer_for(bytes));
        from.resize(bytes, 1);
        to.resize(bytes, 2);
        all_ready.wait();
        let started = Instant::now();
        for _ in 0..ROUNDS_MAX {
            black_box(&mut to).copy_from_slice(black_box(&from));
        }
        Ok((ROUNDS_MAX * bytes) as f64 / started.elapsed().as_secs_f64())
    })?;
    Ok(rates.iter().sum())
}

/// A shuffle client that discards what it is sent.
pub struct Drain<'a> {
    /// The servers. The job's maps are assigned to them round-robin.
    pub hosts: &'a [String],
    pub secret: Secret<'a>,
    pub job_id: &'a str,
    pub job: &'a JobDir,
}

impl<'a> Drain<'a> {
    /// This many map ids fit in one request line.
    const MAPS_AT_ONCE_MAX: usize = 64;
    const READ_BYTES: usize = 256 << 10;
    const TIMEOUT: Duration = Duration::from_secs(30);

    pub fn bytes_per_s(&self, interrupt: &Interrupt) -> Result<f64> {
        let (hosts, maps) = (self.hosts.len(), &self.job.maps.list);
        let connections = available_cores().clamp(4, 16).max(hosts.min(64));
        let at_once = maps.len().div_ceil(connections).clamp(1, Self::MAPS_AT_ONCE_MAX);
        let batches_of = |round: &'a [Map]| {
            self.hosts.iter().take(round.len()).enumerate().map(move |(turn, host)| {
                (host, Vec::from_iter(round[turn..].iter().step_by(hosts).map(|map| &*map.id)))
            })
        };
        let batches = Vec::from_iter(maps.chunks(at_once * hosts).flat_map(batches_of));
        let requests = batches.len() as u64 * u64::from(self.job.partitions()?);
        let request = |number, deadline| {
            let (partition, (host, ids)) =
                (number as usize / batches.len(), &batches[number as usize % batches.len()]);
            self.request(host, partition as u32, ids, deadline)
                .with_context(|| format!("measuring the path from {host}"))
        };
        Ok(best_rate(connections, requests, interrupt, request)?.0)
    }

    fn request(&self, host: &str, partition: u32, ids: &[&str], deadline: Instant) -> Result<u64> {
        let mut stream = TcpStream::connect(host)?;
        stream.set_read_timeout(Some(Self::TIMEOUT))?;
        let port = stream.peer_addr()?.port();
        let request = shuffle::request(host, port, self.secret, self.job_id, partition, ids);
        stream.write_all(&request.bytes)?;

        let (mut start, mut bytes) = ([0; shuffle::HEAD_BYTES_MAX], 0);
        let head_bytes = loop {
            let received = stream.read(&mut start[bytes..])?;
            bytes += received;
            match shuffle::parse_reply(&start[..bytes], &request.reply_hash)? {
                Some((Reply::Ok, head_bytes)) => break head_bytes,
                Some((reply, _)) => bail!("{reply}"),
                None if received == 0 => bail!("it closed the connection without a reply"),
                None => {}
            }
        };
        let body_bytes = shuffle::body_bytes(&start[..head_bytes]);
        let reply_bytes = body_bytes.map_or(usize::MAX, |body| body.saturating_add(head_bytes));
        // `MSG_WAITALL` waits for a full buffer, which costs half the CPU time of reading whatever has arrived.
        let mut buffer = Box::new_uninit_slice(Self::READ_BYTES);
        stream.set_read_timeout(Some(PROBE_TIME))?;
        while bytes < reply_bytes && Instant::now() < deadline {
            let buffer = &mut buffer[..Self::READ_BYTES.min(reply_bytes - bytes)];
            match SockRef::from(&stream).recv_with_flags(buffer, libc::MSG_WAITALL) {
                Ok(0) => break,
                Ok(received) => bytes += received,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(bytes as u64)
    }
}

impl ScratchLimit {
    const DEPTH: usize = 16;
    const BLOCK_BYTES: usize = 512 << 10;
    const HUGE_PAGE_BYTES: usize = 2 << 20;
    const FILE_BYTES_MAX: u64 = 1024 * MIB;

    fn measure(dir: &Path, bytes: u64, interrupt: &Interrupt) -> Result<Self> {
        let flag = format!("--scratch {}", dir.display());
        let file = DiskFile::scratch(dir).map_err(|error| usage!("{flag}: {error}"))?;
        let (is_in_ram, file) = (file.is_in_ram(), &file.file);
        let is_direct = !is_in_ram && fcntl(file, FcntlArg::F_SETFL(OFlag::O_DIRECT)).is_ok();
        let rates = is_direct.then(|| Self::rates(file, bytes, interrupt));
        // Some file systems accept `O_DIRECT`, and then refuse the I/O.
        let is_refusal = |error: &anyhow::Error| {
            error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::InvalidInput)
        };
        Ok(Self {
            dir: dir.into(),
            mount: Mount::of(file),
            is_in_ram,
            device: file.metadata()?.dev(),
            rates: rates
                .filter(|rates| !rates.as_ref().is_err_and(is_refusal))
                .transpose()
                .context(flag)?,
        })
    }

    fn rates(file: &File, bytes: u64, interrupt: &Interrupt) -> Result<Rates> {
        let block_bytes = Self::BLOCK_BYTES as u64;
        let blocks = bytes.min(Self::FILE_BYTES_MAX).div_ceil(block_bytes).max(1);
        // Preallocate, as the engine does, because the kernel serializes direct writes that extend a file.
        let _ = fallocate(file, FallocateFlags::empty(), 0, (blocks * block_bytes) as libc::off_t);

        // Use huge pages, as the engine does, because a transfer from small pages is split into many pieces.
        let buffer_bytes = Self::DEPTH * Self::BLOCK_BYTES;
        let mut memory = buffer_for(buffer_bytes + Self::HUGE_PAGE_BYTES);
        let skipped = memory.as_ptr().align_offset(Self::HUGE_PAGE_BYTES);
        let aligned = memory.spare_capacity_mut()[skipped..].as_mut_ptr();
        // SAFETY: the range is inside the vector's capacity, and this advice changes no contents.
        unsafe { libc::madvise(aligned.cast(), buffer_bytes, libc::MADV_HUGEPAGE) };
        // Random data, so that no drive can compress it.
        memory.resize(skipped + buffer_bytes, 0);
        fastrand::fill(&mut memory);
        let buffers: Vec<_> = memory[skipped..].chunks_exact_mut(Self::BLOCK_BYTES).collect();
        let buffers = parking_lot::Mutex::new(buffers);
        let rate = |blocks, transfer: fn(&File, &mut [u8], u64) -> io::Result<()>| {
            best_rate(Self::DEPTH, blocks, interrupt, |block, _| {
                let buffer = buffers.lock().pop().expect("there is one for each thread");
                let outcome = transfer(file, buffer, block * block_bytes);
                buffers.lock().push(buffer);
                Ok(outcome.map(|()| block_bytes)?)
            })
        };
        let (write_bytes_per_s, written) =
            rate(blocks, |file, buffer, at| file.write_all_at(buffer, at))?;
        // Read only the blocks that were written. For the others the kernel returns zeros without using the drive.
        let (read_bytes_per_s, _) = rate(written, File::read_exact_at)?;
        Ok(Rates { write_bytes_per_s, read_bytes_per_s })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn directories_add_up_unless_they_share_a_file_system() {
        let rates = |rate| Rates { write_bytes_per_s: rate, read_bytes_per_s: 2.0 * rate };
        let total = |dirs: &[(u64, Option<f64>)]| {
            let limit = |&(device, rate): &(u64, Option<f64>)| ScratchLimit {
                device,
                rates: rate.map(rates),
                ..ScratchLimit::default()
            };
            let limits = Limits { scratch: dirs.iter().map(limit).collect(), ..Limits::default() };
            limits.scratch_rates()
        };
        assert_eq!(total(&[(1, Some(5.0)), (2, Some(3.0)), (1, Some(5.0))]), Some(rates(8.0)));
        assert_eq!(total(&[(1, Some(5.0)), (2, None)]), None);
        assert_eq!(total(&[]), None);
    }
}
