//! A node's settings, and its startup: probing the machine and starting the threads.

use std::fmt;
use std::iter::{once, repeat_n};
use std::path::PathBuf;
use std::sync::Arc;

use super::engine::Queues;
use super::machine;
use super::{Engine, Node};
use crate::error::{Error, Result};
use crate::format::CipherKey;
use crate::io::{Disk, DiskFile, DiskQueue, DiskRing, Scratch, Unusable};
use crate::memory::Limits;
use crate::report::{Backend, Metrics, Settings, StageName};
use crate::task::{StartHook, Threads};

pub(crate) const THREADS_MAX: usize = 1024;

/// Without io_uring, a scratch directory's queue depth is its number of threads.
const SYNC_THREADS_PER_DIR: usize = 4;

/// Which I/O path a node takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IoMode {
    /// io_uring and direct I/O, and a fallback for whichever of them the host refuses.
    #[default]
    Auto,
    /// As `Auto`, but a host that refuses io_uring is an error.
    Uring,
    /// No io_uring and no direct I/O: epoll, and blocking calls through the page cache.
    Sync,
}

/// The settings of a [`Node`].
#[derive(Clone, Default)]
#[must_use]
pub struct NodeBuilder {
    memory_bytes: Option<u64>,
    reserved_bytes: u64,
    scratch_dirs: Vec<PathBuf>,
    scratch_limit_bytes: Option<u64>,
    scratch_bytes_per_second: u64,
    encrypts_scratch: bool,
    concurrent_reduces: Option<usize>,
    are_reduces_alike: bool,
    threads: Option<usize>,
    cores: Vec<usize>,
    io: IoMode,
    sqpoll: bool,
    #[cfg(feature = "net")]
    has_no_fetchers: bool,
    max_key_bytes: Option<u64>,
    page_bytes: Option<u64>,
    on_thread_start: Option<StartHook>,
}

impl NodeBuilder {
    /// The hard cap on pages, codec state and assembled records, for all reduces together. Memory
    /// becomes resident only when it is used. 16 MiB is enough for any number of records, unless a codec's window needs more. A record may be up to
    /// an eighth of the cap.
    ///
    /// The default is [`default_memory`](Self::default_memory).
    pub fn memory(mut self, bytes: u64) -> Self {
        self.memory_bytes = Some(bytes);
        self
    }

    /// Sets aside a part of the memory for the caller's own buffers. The record limit stays as it
    /// is.
    #[cfg(feature = "cli")]
    pub(crate) fn reserve(mut self, bytes: u64) -> Self {
        self.reserved_bytes = bytes;
        self
    }

    /// Omits the threads, rings and descriptors that only a job with a shuffle would use.
    #[cfg(feature = "cli")]
    pub(crate) fn without_fetchers(mut self) -> Self {
        self.has_no_fetchers = true;
        self
    }

    /// A quarter of the machine's memory or half of the cgroup's limit, whichever is less.
    pub fn default_memory() -> u64 {
        machine::default_memory_bytes()
    }

    /// Adds a directory to spill to. With several, their bandwidth adds up, and a write that fails
    /// in one is retried in another. No file is ever visible in them.
    ///
    /// The default is the first of `$TMPDIR`, `/var/tmp` and the working directory that is not in
    /// RAM.
    pub fn scratch_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.scratch_dirs.push(dir.into());
        self
    }

    /// Caps the scratch space of all reduces together. A reduce that needs more fails. Zero forbids
    /// spilling, and no file is made.
    pub fn scratch_limit(mut self, bytes: u64) -> Self {
        self.scratch_limit_bytes = Some(bytes);
        self
    }

    /// Limits what all reduces together read from and write to scratch, so that they leave the
    /// disks to the rest of the process. Zero is no limit, and the default.
    pub fn scratch_rate(mut self, bytes_per_second: u64) -> Self {
        self.scratch_bytes_per_second = bytes_per_second;
        self
    }

    /// Encrypts all scratch with AES-256 in counter mode, under a random key that never leaves the
    /// process. Off by default.
    pub fn encrypt_scratch(mut self, encrypts: bool) -> Self {
        self.encrypts_scratch = encrypts;
        self
    }

    /// Limits how many reduces run at once. The others wait, in order, until a running reduce is
    /// read to its end or dropped. By default there is no limit.
    ///
    /// With a limit of 1, no memory is kept free for other reduces. With a higher limit, a second
    /// eighth of the memory is reserved for long records.
    pub fn concurrent_reduces(mut self, reduces: usize) -> Self {
        self.concurrent_reduces = Some(reduces);
        self
    }

    /// Runs `reduces` partitions of one job at once. Each gets an equal share of the memory, which
    /// must be enough for it to finish.
    #[cfg(feature = "cli")]
    pub(crate) fn partitions_at_once(self, reduces: usize) -> Self {
        Self { are_reduces_alike: true, ..self.concurrent_reduces(reduces) }
    }

    /// The number of threads in each parallel stage. They sleep when their stage has no work. The
    /// default is the number of [`cores`](Self::cores), or of the cores that the process may use.
    /// Threads cost memory, so a stage has at most three, plus one for each 16 MiB of memory.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Pins the node's threads to these cores.
    pub fn cores(mut self, cores: impl IntoIterator<Item = usize>) -> Self {
        self.cores = cores.into_iter().collect();
        self
    }

    /// Chooses the I/O path. Results are the same on every path.
    pub fn io(mut self, mode: IoMode) -> Self {
        self.io = mode;
        self
    }

    /// Has a kernel thread poll each scratch ring for submissions (`SQPOLL`). That takes the block
    /// layer's work off the I/O threads and burns a core while they are busy, so it can only win
    /// where cores are spare. Off by default, and without effect on the fallback.
    pub fn sqpoll(mut self, polled: bool) -> Self {
        self.sqpoll = polled;
        self
    }

    /// The longest serialized key: 64 KiB by default, and at least 128 bytes. Each cursor reserves
    /// room for one key, so a higher limit lowers the fan-in.
    pub fn max_key_bytes(mut self, bytes: u64) -> Self {
        self.max_key_bytes = Some(bytes);
        self
    }

    /// The unit of buffering and of scratch I/O: a power of two from 4 KiB to 16 MiB. By default
    /// it is 64 to 512 KiB, growing with the memory.
    pub fn page_bytes(mut self, bytes: u64) -> Self {
        self.page_bytes = Some(bytes);
        self
    }

    /// Runs `hook` first on each of the node's threads, with the thread's name.
    pub fn on_thread_start(mut self, hook: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.on_thread_start = Some(Arc::new(hook));
        self
    }

    /// Starts the node.
    ///
    /// # Errors
    /// If a setting is out of range, a scratch directory that was named cannot be written, or the
    /// system refuses memory or threads.
    pub fn start(self) -> Result<Node> {
        let limits = self.limits()?;
        let mut fallbacks = Vec::new();
        let backend = self.backend(&mut fallbacks)?;
        let (files, unusable) = self.scratch_files(limits.page_bytes, &mut fallbacks)?;
        let limits = Limits { can_spill: !files.is_empty(), ..limits };
        let direct = !files.is_empty() && files.iter().all(|file| file.alignment > 1);
        let settings = Settings {
            memory_bytes: limits.memory_bytes,
            page_bytes: limits.page_bytes,
            max_key_bytes: limits.key_bytes_max,
            max_record_bytes: limits.record_bytes_max,
            concurrent_reduces: limits.reduces_max,
            connections: limits.streams_max(),
            threads: limits.threads,
            cores: self.cores.clone(),
            sqpoll: self.sqpoll && backend == Backend::IoUring,
            scratch_dirs: files.iter().map(|file| file.path.clone()).collect(),
            scratch_limit_bytes: self.scratch_limit_bytes,
        };

        let metrics = Arc::new(Metrics::default());
        let (disks, disk_queues): (Vec<_>, Vec<_>) =
            (0..files.len().max(1)).map(|_| Disk::new(&metrics)).unzip();
        let volumes = files.into_iter().zip(disks.clone()).collect();
        let key = self.encrypts_scratch.then(random_key).transpose()?;
        let scratch =
            Scratch::new(volumes, unusable, limits.page_bytes, self.scratch_limit_bytes, key);
        let (engine, queues) =
            Engine::new(limits, scratch, disks, machine::descriptors(), metrics)?;

        #[cfg(feature = "net")]
        let queues =
            if self.has_no_fetchers { Queues { fetchers: Vec::new(), ..queues } } else { queues };

        // The node exists before its threads, so that a failure to start one stops the others.
        let threads = Threads::new(self.cores, self.on_thread_start);
        let mut node = Node { engine, settings, backend, direct, fallbacks, threads };
        node.set_scratch_rate(self.scratch_bytes_per_second);
        start_threads(&mut node.threads, queues, disk_queues, backend, &node.settings)?;
        Ok(node)
    }

    /// Whether the memory is enough for this node to start and to accept a reduce of `job`.
    #[cfg(feature = "cli")]
    pub(crate) fn has_room_for(&self, job: &super::Job) -> bool {
        use super::engine::{checked_policy, rules};
        self.limits()
            .and_then(|limits| checked_policy(&rules(job, limits), 1, job.merge_factor))
            .is_ok()
    }

    fn limits(&self) -> Result<Limits> {
        let memory_bytes = self.memory_bytes.unwrap_or_else(Self::default_memory);
        let reduces_max = self.concurrent_reduces.unwrap_or(usize::MAX);
        let shares = if self.are_reduces_alike {
            reduces_max
        } else {
            reduces_max.min(Limits::default_shares(memory_bytes))
        };
        let threads = self
            .threads
            .or(Some(self.cores.len()).filter(|&cores| cores > 0))
            .unwrap_or_else(machine::cores);
        let key_bytes_max = self.max_key_bytes.unwrap_or(Limits::KEY_BYTES_DEFAULT);
        let check = |holds: bool, rule: &str| {
            holds.then_some(()).ok_or_else(|| Error::Invalid(rule.to_owned()))
        };
        check(memory_bytes <= Limits::MEMORY_BYTES_MAX, "the memory must be at most 64 TiB")?;
        check(reduces_max > 0, "a node must be allowed at least one reduce")?;
        check(
            (1..=THREADS_MAX).contains(&threads),
            "the threads of a stage must be from 1 to 1024",
        )?;
        check(
            (128..=1 << 30).contains(&key_bytes_max),
            "the maximum key size must be from 128 bytes to 1 GiB",
        )?;
        let is_page_size =
            |bytes: u64| bytes.is_power_of_two() && (4 << 10..=16 << 20).contains(&bytes);
        check(
            self.page_bytes.is_none_or(is_page_size),
            "the page size must be a power of two from 4 KiB to 16 MiB",
        )?;
        let (threads, threads_bytes) = Limits::affordable_threads(memory_bytes, threads);
        let limits = |shares, threads, threads_bytes| {
            let outside_bytes = self.reserved_bytes + threads_bytes;
            Limits::beside(
                outside_bytes,
                memory_bytes,
                shares,
                threads,
                self.page_bytes,
                key_bytes_max,
            )
        };
        // If the threads' memory leaves too little for these settings, use at most two threads.
        let limits = |shares| {
            limits(shares, threads, threads_bytes).or_else(|_| limits(shares, threads.min(2), 0))
        };
        if self.are_reduces_alike {
            return limits(shares);
        }
        limits(shares)
            .or_else(|_| limits(1))
            .map(|limits| limits.admitting(self.concurrent_reduces))
    }

    fn backend(&self, fallbacks: &mut Vec<String>) -> Result<Backend> {
        const WHY: &str = "a seccomp filter or kernel.io_uring_disabled may forbid it";
        if self.io == IoMode::Sync {
            fallbacks.push("io_uring and direct I/O are turned off".into());
            return Ok(Backend::Sync);
        }
        match DiskRing::new(self.sqpoll) {
            Ok(_) => Ok(Backend::IoUring),
            Err(cause) if self.io == IoMode::Uring => {
                Err(Error::system(format!("use io_uring ({WHY})"), cause))
            }
            Err(cause) => {
                fallbacks.push(format!("io_uring is refused: {cause}; {WHY}"));
                Ok(Backend::Sync)
            }
        }
    }

    /// Opens the scratch files. If no default directory is usable, returns the reason instead of
    /// failing, since only a reduce that spills needs one.
    fn scratch_files(
        &self,
        page_bytes: u64,
        fallbacks: &mut Vec<String>,
    ) -> Result<(Vec<DiskFile>, Option<Unusable>)> {
        let mut files = if self.scratch_limit_bytes == Some(0) {
            Vec::new()
        } else if self.scratch_dirs.is_empty() {
            match machine::default_scratch() {
                Ok(file) => vec![file],
                Err(unusable) => return Ok((Vec::new(), Some(unusable))),
            }
        } else {
            let open = |dir: &PathBuf| {
                DiskFile::scratch(dir).map_err(|cause| Error::Scratch { dir: dir.clone(), cause })
            };
            self.scratch_dirs.iter().map(open).collect::<Result<_>>()?
        };
        for file in files.iter_mut().filter(|_| self.io != IoMode::Sync) {
            if let Err(cause) = file.make_direct(page_bytes as usize) {
                fallbacks
                    .push(format!("direct I/O is refused in {}: {cause}", file.path.display()));
            }
        }
        Ok((files, None))
    }
}

fn random_key() -> Result<CipherKey> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|cause| {
        Error::system(
            "generate the key that encrypts scratch",
            std::io::Error::other(cause.to_string()),
        )
    })?;
    Ok(CipherKey::new(&bytes).expect("AES-256 has keys of this length"))
}

fn start_threads(
    threads: &mut Threads,
    queues: Queues,
    disks: Vec<DiskQueue>,
    backend: Backend,
    settings: &Settings,
) -> Result<()> {
    let (count, sqpoll) = (settings.threads, settings.sqpoll);
    #[cfg(feature = "net")]
    {
        let hosts = crate::fetch::shuffle::Hosts::new(machine::descriptors());
        let fetcher = |queue| {
            let hosts = Arc::clone(&hosts);
            move || {
                let runtime = crate::fetch::shuffle::FetchRuntime::new(backend)
                    .map_err(|cause| Error::system("start a fetcher", cause))?;
                Ok(move || runtime.serve(&queue, hosts))
            }
        };
        threads.start(StageName::Fetch, queues.fetchers.into_iter().map(fetcher))?;
    }
    for (stage, queue) in queues.stages {
        let queues = repeat_n(queue, if stage == StageName::Plan { 1 } else { count });
        threads.start(stage, queues.map(|queue| move || Ok(move || queue.serve())))?;
    }
    threads.start(StageName::Plan, once(move || Ok(move || queues.janitor.serve())))?;

    // An I/O thread checksums about 10 GB/s, so one ring keeps up with eight merging cores.
    let per_dir = if backend == Backend::Sync {
        SYNC_THREADS_PER_DIR
    } else {
        count.div_ceil(8 * disks.len())
    };
    let io_thread = |queue: DiskQueue| {
        move || {
            let ring = (backend == Backend::IoUring)
                .then(|| DiskRing::new(sqpoll))
                .transpose()
                .map_err(|cause| Error::system("set up io_uring", cause))?;
            Ok(move || match ring {
                Some(ring) => ring.serve(&queue),
                None => queue.serve(),
            })
        }
    };
    disks
        .into_iter()
        .try_for_each(|queue| threads.start(StageName::Io, repeat_n(queue, per_dir).map(io_thread)))
}

impl fmt::Debug for NodeBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NodeBuilder")
            .field("memory_bytes", &self.memory_bytes)
            .finish_non_exhaustive()
    }
}
