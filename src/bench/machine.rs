//! Facts from the kernel about this machine and this process, so that two reports can be compared.
//!
//! A figure that `/proc` or `/sys` does not give is `None`, never a guess.

use std::fs;

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::unistd::{Pid, SysconfVar, sysconf};
use serde::Serialize;

use crate::job::error::usage;
use crate::job::units::available_cores;
use crate::report::ThreadUse;

const THIS_THREAD: Pid = Pid::from_raw(0);

#[derive(Serialize)]
pub struct Machine {
    pub kernel: String,
    pub architecture: &'static str,
    pub cpu: Option<String>,
    /// The number of cores that the affinity mask and the cgroup's quota allow.
    pub cores: usize,
    pub memory_bytes: u64,
    /// The kernel's policy: `always`, `madvise` or `never`.
    pub transparent_huge_pages: Option<String>,
    /// Whether this is a build with debug assertions, whose speed says little.
    pub debug_build: bool,
}

impl Machine {
    pub fn this() -> Result<Self> {
        let policy =
            fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap_or_default();
        Ok(Self {
            kernel: nix::sys::utsname::uname()?.release().to_string_lossy().into(),
            architecture: std::env::consts::ARCH,
            cpu: field("/proc/cpuinfo", "model name"),
            cores: available_cores(),
            memory_bytes: nix::sys::sysinfo::sysinfo()?.ram_total(),
            transparent_huge_pages: policy.split(['[', ']']).nth(1).map(String::from),
            debug_build: cfg!(debug_assertions),
        })
    }
}

/// Where one of the engine's threads ran last.
#[derive(Serialize)]
pub struct Placement {
    pub name: String,
    pub core: Option<usize>,
    pub numa_node: Option<usize>,
    /// Whether the thread's affinity mask has only one core.
    pub pinned: bool,
}

impl Placement {
    pub fn of(thread: &ThreadUse) -> Self {
        let stat =
            fs::read_to_string(format!("/proc/self/task/{}/stat", thread.id)).unwrap_or_default();
        // The core is the 39th field. The second field is the name, in parentheses, and may contain spaces.
        let core = stat
            .rsplit_once(')')
            .and_then(|(_, rest)| rest.split_whitespace().nth(36)?.parse().ok());
        Self {
            name: thread.name.clone(),
            core,
            numa_node: core.and_then(numa_node),
            pinned: cores_of(Pid::from_raw(thread.id)).is_ok_and(|cores| cores.len() == 1),
        }
    }
}

fn numa_node(core: usize) -> Option<usize> {
    let entries = fs::read_dir(format!("/sys/devices/system/cpu/cpu{core}")).ok()?;
    entries
        .flatten()
        .find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
}

/// The value of the first `name: value` line.
fn field(path: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    Some(pairs.find(|pair| pair.0.trim() == name)?.1.trim().into())
}

/// This process's memory in transparent huge pages. Reading it walks the page tables, so avoid it in timed runs.
pub fn huge_page_bytes() -> Option<u64> {
    let kib = field("/proc/self/smaps_rollup", "AnonHugePages")?;
    Some(1024 * kib.strip_suffix(" kB")?.parse::<u64>().ok()?)
}

/// Resets this process's peak resident memory, which the probes have raised. Returns whether that worked.
pub fn reset_peak_rss() -> bool {
    fs::write("/proc/self/clear_refs", "5").is_ok()
}

/// The total idle time of `cores` since boot.
pub fn idle_s(cores: &[usize]) -> Option<f64> {
    let stat = fs::read_to_string("/proc/stat").ok()?;
    let ticks = |core: &usize| -> Option<u64> {
        let label = format!("cpu{core} ");
        let times = stat.lines().find_map(|line| line.strip_prefix(&label))?;
        // User, nice and system time come first; then idle, and idle with I/O in flight.
        times.split_whitespace().skip(3).take(2).map(|ticks| ticks.parse::<u64>().ok()).sum()
    };
    let ticks: u64 = cores.iter().map(ticks).sum::<Option<_>>()?;
    Some(ticks as f64 / sysconf(SysconfVar::CLK_TCK).ok()?? as f64)
}

/// The CPU time of the child processes that have ended.
pub fn children_cpu_s() -> Result<f64> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    Ok((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
}

pub fn allowed_cores() -> Result<Vec<usize>> {
    cores_of(THIS_THREAD)
}

fn cores_of(thread: Pid) -> Result<Vec<usize>> {
    let set = sched_getaffinity(thread).context("cannot read the affinity mask")?;
    Ok((0..CpuSet::count()).filter(|&core| set.is_set(core) == Ok(true)).collect())
}

/// Restricts this thread, and the threads that it starts from now on, to `cores`.
pub fn run_on(cores: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    let filled = cores.iter().try_for_each(|&core| set.set(core));
    filled
        .and_then(|()| sched_setaffinity(THIS_THREAD, &set))
        .map_err(|error| usage!("--cores: cannot run on {cores:?}: {}", error.desc()))
}
