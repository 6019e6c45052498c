//! The file system that a file is on, as the kernel lists it.

use std::fs::{self, File};
use std::os::fd::AsRawFd;

use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Mount {
    pub device: String,
    pub file_system: String,
    pub mount_options: String,
}

impl Mount {
    /// Returns `None` if `/proc` cannot be read.
    pub fn of(file: &File) -> Option<Self> {
        let details = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd())).ok()?;
        let id = details.lines().find_map(|line| line.strip_prefix("mnt_id:"))?.trim();
        let mounts = fs::read("/proc/self/mountinfo").ok()?;
        String::from_utf8_lossy(&mounts).lines().find_map(|line| Self::parse(line, id))
    }

    /// Parses a line in the format of `proc_pid_mountinfo(5)`, if it describes mount `id`.
    fn parse(line: &str, id: &str) -> Option<Self> {
        let (mount, file_system) = line.strip_prefix(id)?.strip_prefix(' ')?.split_once(" - ")?;
        let [file_system, device, shared_options] = file_system.split(' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let mut options = Vec::from_iter(mount.split(' ').nth(4)?.split(','));
        let is_new = |option: &&str| !options.contains(option);
        options.extend(Vec::from_iter(shared_options.split(',').filter(is_new)));
        let mount_options = options.join(",");
        Some(Self { device: device.into(), file_system: file_system.into(), mount_options })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_found_by_its_whole_id_and_has_both_kinds_of_options() {
        let line = "36 25 259:1 / /my\\040data rw,noatime shared:1 - xfs /dev/nvme0n1 rw,noquota";
        assert_eq!(Mount::parse(line, "3"), None);
        let Mount { device, file_system, mount_options } = Mount::parse(line, "36").unwrap();
        assert_eq!(
            [device, file_system, mount_options],
            ["/dev/nvme0n1", "xfs", "rw,noatime,noquota"]
        );
    }
}
