//! An open file, with what direct I/O needs to know about it.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, OFlag, fallocate, fcntl};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use nix::sys::statvfs::fstatvfs;
use parking_lot::Mutex;

use crate::memory::Page;

pub(crate) struct DiskFile {
    pub file: File,
    /// For error messages: the file's path, or its directory if the file has no name.
    pub path: PathBuf,
    /// Offsets and lengths are multiples of this. It is 1 for a file that uses the page cache.
    pub alignment: usize,
    allocated_bytes: Mutex<u64>,
}

impl DiskFile {
    pub fn buffered(file: File, path: PathBuf) -> Self {
        Self { file, path, alignment: 1, allocated_bytes: Mutex::new(0) }
    }

    /// Makes a file that has no name, so that nothing is left of it however the process ends.
    pub fn scratch(dir: &Path) -> io::Result<Self> {
        Ok(Self::buffered(tempfile::tempfile_in(dir)?, dir.to_owned()))
    }

    /// Bypasses the page cache from now on, or says why that is not possible.
    pub fn make_direct(&mut self, page_bytes: usize) -> io::Result<()> {
        // Since Linux 6.6 tmpfs takes the flag, and ignores it.
        if self.is_in_ram() {
            return Err(io::Error::other(
                "it is in RAM, where what is spilled takes memory outside the budget",
            ));
        }
        let alignment = self.direct_alignment();
        if alignment == 0 || !page_bytes.is_multiple_of(alignment) {
            return Err(io::Error::other(
                "the file system offers no direct I/O for pages of this size",
            ));
        }
        fcntl(&self.file, FcntlArg::F_SETFL(OFlag::O_DIRECT))?;
        // Some file systems accept the flag and refuse the I/O, so test with one aligned write.
        let buffer = vec![0; 2 * alignment];
        let block = &buffer[buffer.as_ptr().align_offset(alignment)..][..alignment];
        if let Err(error) = self.file.write_at(block, 0)
            && error.kind() == io::ErrorKind::InvalidInput
        {
            fcntl(&self.file, FcntlArg::F_SETFL(OFlag::empty()))?;
            return Err(error);
        }
        self.alignment = alignment;
        Ok(())
    }

    pub fn is_in_ram(&self) -> bool {
        fstatfs(&self.file).is_ok_and(|stat| stat.filesystem_type() == TMPFS_MAGIC)
    }

    /// The alignment that direct I/O needs, or zero if the file system reports no direct I/O.
    fn direct_alignment(&self) -> usize {
        // Less than a file system block makes the kernel zero the rest of it, and serializes
        // writes.
        const BLOCK_BYTES: u32 = 4096;
        let mut stat = MaybeUninit::<libc::statx>::zeroed();
        // SAFETY: the path is a C string and the buffer is a whole `statx`. It is all integers, so
        // it is initialized even if the call fails, and then its mask is empty.
        let stat = unsafe {
            // glibc has a wrapper only from 2.28.
            libc::syscall(
                libc::SYS_statx,
                self.file.as_raw_fd(),
                c"".as_ptr(),
                libc::AT_EMPTY_PATH,
                libc::STATX_DIOALIGN,
                stat.as_mut_ptr(),
            );
            stat.assume_init()
        };
        let known = stat.stx_mask & libc::STATX_DIOALIGN != 0;
        match stat.stx_dio_offset_align {
            0 if known => 0,
            offset => BLOCK_BYTES.max(offset).max(stat.stx_dio_mem_align) as usize,
        }
    }

    /// Reads only what the page cache has, and returns the number of bytes. It never waits for a
    /// disk. Returns 0 if the kernel or the file system does not support such reads.
    pub fn read_cached(&self, buffer: &mut [u8], offset: u64) -> usize {
        let vector = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        let (fd, high_offset) = (self.file.as_raw_fd(), 0usize);
        // SAFETY: the one vector describes `buffer`. The call is made by number since glibc has had
        // it only from 2.26.
        let read_bytes = unsafe {
            libc::syscall(
                libc::SYS_preadv2,
                fd,
                &raw const vector,
                1usize,
                offset,
                high_offset,
                libc::RWF_NOWAIT,
            )
        };
        read_bytes.try_into().unwrap_or(0)
    }

    /// The length of a transfer that holds `data_bytes` and a page's trailer.
    pub fn sealed_bytes(&self, data_bytes: usize) -> usize {
        (data_bytes + Page::TRAILER_BYTES).next_multiple_of(self.alignment)
    }

    /// Allocates blocks ahead of the writes, since the kernel serializes direct writes that extend
    /// a file.
    pub fn allocate_through(&self, end_bytes: u64, limit_bytes: u64) {
        let mut allocated = self.allocated_bytes.lock();
        if end_bytes > *allocated {
            let free_bytes = fstatvfs(&self.file)
                .map_or(0, |disk| disk.blocks_available().saturating_mul(disk.fragment_size()));
            let target =
                (end_bytes + ahead_bytes(end_bytes, free_bytes)).min(limit_bytes.max(end_bytes));
            let (offset, length) =
                (*allocated as libc::off_t, (target - *allocated) as libc::off_t);
            // If the disk is full, the writes will report it. They do not need `fallocate` to work.
            if fallocate(&self.file, FallocateFlags::empty(), offset, length) == Err(Errno::ENOSPC)
            {
                // ext4 keeps the blocks of a failed call. No write reaches past `allocated` yet.
                let _ = self.file.set_len(*allocated);
            }
            *allocated = target;
        }
    }

    /// Closes a scratch file without waiting for its blocks to be freed. On a file system that is
    /// mounted with `discard` that takes a third of a second for each GiB.
    ///
    /// The file is registered with a temporary ring, which then holds the last reference. A kernel
    /// worker tears the ring down, and does the waiting.
    pub fn close_in_background(self) {
        if self.alignment > 1
            && *self.allocated_bytes.lock() > 64 << 20
            && let Ok(ring) = io_uring::IoUring::new(1)
        {
            let _ = ring.submitter().register_files(&[self.file.as_raw_fd()]);
            drop(self);
        }
    }

    /// Frees some of the file's blocks, few enough to be quick. Returns false if none was freed. No
    /// operation on the file may be in flight.
    pub fn shrink(&self) -> bool {
        let mut allocated = self.allocated_bytes.lock();
        let left_bytes = allocated.saturating_sub(64 << 20);
        let has_shrunk = *allocated > 0 && self.file.set_len(left_bytes).is_ok();
        if has_shrunk {
            *allocated = left_bytes;
        }
        has_shrunk
    }
}

/// How far to allocate ahead. The output may need the rest of the disk, so this takes only a small
/// part of the free space.
fn ahead_bytes(end_bytes: u64, free_bytes: u64) -> u64 {
    (end_bytes / 2).clamp(4 << 20, 1 << 30).min(free_bytes / 256)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn little_of_the_free_space_is_taken_ahead() {
        assert_eq!(ahead_bytes(1 << 30, 1 << 40), 512 << 20);
        assert_eq!(ahead_bytes(1 << 30, 1 << 30), 4 << 20);
        assert_eq!(ahead_bytes(1 << 20, 0), 0);
    }
}
