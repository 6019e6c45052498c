//! The flags that give a node its memory, disks and cores.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;

use super::explain::{self, Shortage};
use crate::job::error::usage;
use crate::job::set;
use crate::job::units::{self, Cores};
use crate::{Error, IoMode, Job, Node, NodeBuilder};

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Tuning")]
pub struct Resources {
    /// The hard memory cap, 16m or more [default: a quarter of the RAM, or half of the cgroup's limit]
    #[arg(long, value_name = "SIZE", value_parser = units::memory)]
    pub memory: Option<u64>,
    /// Spill here; repeat for several disks [default: $TMPDIR, /var/tmp or ., whichever is on disk]
    #[arg(long, value_name = "DIR")]
    pub scratch: Vec<PathBuf>,
    /// Fail instead of using more scratch space; 0 forbids spilling
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub scratch_limit: Option<u64>,
    /// The most runs that one merge reads from disk [default: as many as the memory allows]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..))]
    pub merge_factor: Option<u32>,
    /// Threads for each stage [default: one for each core]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// Pin the stages to these cores, such as 0,2,4-7
    #[arg(long, value_name = "LIST", value_parser = units::cores)]
    pub cores: Option<Cores>,
    /// How I/O reaches the kernel
    #[arg(long, value_name = "MODE", default_value = "auto")]
    pub io: Io,
    /// Have a kernel thread poll each scratch ring; for machines with cores to spare
    #[arg(long)]
    pub sqpoll: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Io {
    /// io_uring and direct I/O, or a fallback where they are refused
    #[default]
    Auto,
    /// Fail if io_uring is refused
    Uring,
    /// Plain system calls, through the page cache
    Sync,
}

impl Resources {
    /// These settings, and those of `other` where these are at their defaults.
    pub fn or(self, other: Self) -> Self {
        Self {
            memory: self.memory.or(other.memory),
            scratch: if self.scratch.is_empty() { other.scratch } else { self.scratch },
            scratch_limit: self.scratch_limit.or(other.scratch_limit),
            merge_factor: self.merge_factor.or(other.merge_factor),
            threads: self.threads.or(other.threads),
            cores: self.cores.or(other.cores),
            io: if self.io == Io::Auto { other.io } else { self.io },
            sqpoll: self.sqpoll || other.sqpoll,
        }
    }

    pub fn memory_bytes(&self) -> u64 {
        self.memory.unwrap_or_else(NodeBuilder::default_memory)
    }

    pub fn cores(&self) -> usize {
        self.cores.as_ref().map_or_else(units::available_cores, |cores| cores.0.len())
    }

    pub fn threads(&self) -> usize {
        self.threads.map_or_else(|| self.cores(), usize::from)
    }

    /// A node whose engine has `engine_bytes` of the memory.
    pub fn builder(&self, engine_bytes: u64) -> NodeBuilder {
        let memory_bytes = self.memory_bytes();
        let mut builder = Node::builder()
            .memory(memory_bytes)
            .reserve(memory_bytes - engine_bytes)
            .sqpoll(self.sqpoll);
        builder = builder.io(match self.io {
            Io::Auto => IoMode::Auto,
            Io::Uring => IoMode::Uring,
            Io::Sync => IoMode::Sync,
        });
        builder = self.scratch.iter().fold(builder, NodeBuilder::scratch_dir);
        builder = set(builder, self.scratch_limit, NodeBuilder::scratch_limit);
        builder = set(builder, self.cores.clone().map(|cores| cores.0), NodeBuilder::cores);
        builder.threads(self.threads())
    }

    pub fn tune(&self, job: Job) -> Job {
        set(job, self.merge_factor, |job, runs| job.merge_factor(runs as usize))
    }
}

/// Starts a node, and puts a refusal in the command's terms.
pub fn start(builder: NodeBuilder) -> Result<Node> {
    builder.start().map_err(|error| match error {
        Error::Invalid(_) => usage!("{error}"),
        Error::Scratch { dir, cause } => usage!("--scratch {}: {cause}", dir.display()),
        error if explain::is_shortage(&error) => Shortage(error.to_string()).into(),
        error => error.into(),
    })
}
