//! Disks that are full, fail or give back other bytes than they took.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};
use std::{io, ptr};

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};

use crate::job::{JobDir, Shape};
use crate::run::{BACK_ENDS, Ended, MIB, eventually, skip};
use crate::server::Mock;

fn with_a_small_disk<'a>(dir: &'a JobDir, flags: &str) -> Option<Ended<'a>> {
    with_a_disk_of(2 * MIB, dir, flags)
}

/// Runs the command with a file system at `small`, which no other process can see.
fn with_a_disk_of<'a>(bytes: u64, dir: &'a JobDir, flags: &str) -> Option<Ended<'a>> {
    fn mount(target: &CStr, flags: libc::c_ulong, options: &CStr) -> io::Result<()> {
        let (kind, options) = (c"tmpfs".as_ptr(), options.as_ptr().cast());
        // SAFETY: every pointer is null or a C string.
        let result = unsafe { libc::mount(ptr::null(), target.as_ptr(), kind, flags, options) };
        Ok(Errno::result(result).map(drop)?)
    }
    fs::create_dir_all(dir.path("small")).unwrap();
    let size = CString::new(format!("size={bytes}")).unwrap();
    let isolate = move || {
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount(c"/", libc::MS_REC | libc::MS_PRIVATE, c"")?;
        mount(c"small", 0, &size)
    };
    // SAFETY: it is three system calls.
    match unsafe { dir.reduce(flags).after_fork(isolate) }.try_start() {
        Ok(running) => Some(running.wait()),
        Err(cause) => {
            assert_eq!(cause.kind(), io::ErrorKind::PermissionDenied, "{cause}");
            skip(format_args!("cannot mount a file system: {cause}"));
            None
        }
    }
}

#[test]
fn a_full_scratch_disk_is_blamed_unless_another_stands_in() {
    let dir = JobDir::new(Shape::SPILLING);
    let server = dir.serve("127.0.0.1:0").unwrap();
    for io in BACK_ENDS {
        let flags = format!("{io} --from {} --scratch small", server.address());
        let Some(ended) = with_a_small_disk(&dir, &flags) else {
            return;
        };
        assert!(!ended.stderr.contains("attempt_"), "{}", ended.stderr);
        ended.fails(&["scratch directory small", "No space"]);

        // Passes on disk write to it too.
        let flags = format!("{flags} --scratch scratch --merge-factor 4");
        let report = with_a_small_disk(&dir, &flags).unwrap().finishes();
        assert_eq!(report["partitions"][0]["fetch_failures"], 0);
    }
}

#[test]
fn a_disk_with_just_enough_room_for_scratch_and_output() {
    let dir = JobDir::new(Shape::SPILLING);
    let server = dir.serve("127.0.0.1:0").unwrap();
    // No more than all of the records can spill, and the output is as large again.
    let Shape { maps, records, value_bytes, .. } = dir.shape;
    let data_bytes = u64::from(maps) * records * (value_bytes as u64 + 20);
    for io in BACK_ENDS {
        let flags = format!("{io} --from {} --scratch small --output small/out", server.address());
        let Some(ended) = with_a_disk_of(2 * data_bytes + MIB, &dir, &flags) else {
            return;
        };
        assert!(ended.status.success(), "{}", ended.stderr);
    }
}

#[test]
fn a_full_output_disk() {
    let dir = JobDir::new(Shape::of(4, 1000, 1000));
    for io in BACK_ENDS {
        let Some(ended) = with_a_small_disk(&dir, &format!("{io} --output small/out")) else {
            return;
        };
        ended.fails(&["small/out", "No space"]);
    }
}

/// Applies `change` to the scratch file after most of the job is in it, and before any is read.
fn with_changed_scratch(change: fn(&File)) {
    let dir = JobDir::new(Shape::SPILLING);
    for io in BACK_ENDS {
        let changed = Arc::new(OnceLock::new());
        let gate = Arc::clone(&changed);
        let mock = Mock::start(&dir, move |exchange| {
            if exchange.first_map() == Shape::SPILLING.maps - 1 {
                gate.wait();
            }
            exchange.answer();
        });
        let running = dir.reduce(&format!("{io} {}", mock.flag())).start();
        eventually(|| running.scratch_file().is_some());
        let file = File::options().read(true).write(true).open(running.scratch_file().unwrap());
        let file = file.unwrap();
        eventually(|| {
            let mut block = [0; 512];
            file.read_exact_at(&mut block, 12 * MIB).is_ok() && block != [0; 512]
        });
        change(&file);
        file.sync_all().unwrap();
        changed.set(()).unwrap();
        running.wait().fails(&["scratch directory scratch"]);
    }
}

#[test]
fn a_scratch_block_with_a_flipped_bit() {
    with_changed_scratch(|file| {
        for offset in (500..4 * MIB).step_by(MIB as usize) {
            let mut byte = [0];
            file.read_exact_at(&mut byte, offset).unwrap();
            file.write_all_at(&[byte[0] ^ 1], offset).unwrap();
        }
    });
}

#[test]
fn scratch_blocks_that_are_whole_but_in_the_wrong_place() {
    with_changed_scratch(|file| {
        let mut blocks = vec![0; MIB as usize];
        file.read_exact_at(&mut blocks, 0).unwrap();
        file.write_all_at(&blocks, MIB).unwrap();
    });
}

#[test]
fn a_scratch_file_that_has_lost_its_blocks() {
    with_changed_scratch(|file| file.set_len(0).unwrap());
}
