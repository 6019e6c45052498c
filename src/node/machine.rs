//! The defaults that depend on the machine and the cgroup.

use std::path::{Path, PathBuf};

use nix::sys::resource::{Resource, getrlimit};

use crate::io::{DiskFile, Unusable};

/// The cores that the affinity mask and the cgroup's quota allow.
pub(super) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// How many files and connections a node may keep open for its merges: a quarter of the process's
/// limit.
pub(crate) fn descriptors() -> usize {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(256, |(soft, _)| (soft / 4).min(1 << 16) as usize)
}

pub(super) fn default_memory_bytes() -> u64 {
    let machine_bytes = nix::sys::sysinfo::sysinfo().map_or(1 << 30, |info| info.ram_total());
    let cgroups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limits = limit_files(&cgroups)
        .filter_map(|path| std::fs::read_to_string(path).ok()?.trim().parse::<u64>().ok());
    limits.map(|limit_bytes| limit_bytes / 2).fold(machine_bytes / 4, u64::min).max(16 << 20)
}

/// The files that may hold a memory limit for this process: its cgroup's and its ancestors', in
/// either version of the hierarchy.
fn limit_files(cgroups: &str) -> impl Iterator<Item = PathBuf> {
    let memory_cgroups =
        cgroups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => Some(("/sys/fs/cgroup", path, "memory.max")),
            [_, "memory", path] => Some(("/sys/fs/cgroup/memory", path, "memory.limit_in_bytes")),
            _ => None,
        });
    memory_cgroups.flat_map(|(root, path, file)| {
        Path::new(path.trim_start_matches('/'))
            .ancestors()
            .map(move |group| Path::new(root).join(group).join(file))
    })
}

/// Makes a scratch file in the first default directory that is on a disk, since a spill to RAM
/// would break the memory cap. If there is no such directory, returns the reason.
pub(super) fn default_scratch() -> Result<DiskFile, Unusable> {
    let dirs = std::env::var_os("TMPDIR")
        .map(PathBuf::from)
        .into_iter()
        .chain(["/var/tmp".into(), ".".into()]);
    let file = dirs.filter_map(|dir| DiskFile::scratch(&dir).ok()).find(|file| !file.is_in_ram());
    file.ok_or_else(|| {
        (
            "/var/tmp".into(),
            "every default directory ($TMPDIR, /var/tmp, .) is in RAM or not writable".into(),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_sought_in_every_ancestor_of_both_hierarchies() {
        let files: Vec<_> = limit_files("5:cpu:/x\n4:memory:/job\n0::/a/b\n").collect();
        let expected = [
            "/sys/fs/cgroup/memory/job/memory.limit_in_bytes",
            "/sys/fs/cgroup/memory/memory.limit_in_bytes",
            "/sys/fs/cgroup/a/b/memory.max",
            "/sys/fs/cgroup/a/memory.max",
            "/sys/fs/cgroup/memory.max",
        ];
        assert_eq!(files, expected.map(PathBuf::from));
    }
}
