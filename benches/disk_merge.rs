//! Compares disk-to-disk merges on both I/O back ends with what fio gets from the same disk.
//!
//! The job is `terasort`, 2 GiB in 2000 maps, with 64 MiB of memory and a merge factor of 16. A merge pass reads and
//! writes each byte once, so fio does half reads and half writes. Both rates count only the bytes written.

mod support;

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use ringmerge::format::Writable;
use ringmerge::report::{Phase, StageName};
use ringmerge::{IoMode, Job, Node, Order, Source};

fn fio_bytes_per_s(dir: &Path) -> Option<f64> {
    let flags = "--name=pass --ioengine=io_uring --direct=1 --rw=rw --bs=256k --iodepth=32 --size=2g --unlink=1 --output-format=json";
    let output = Command::new("fio").args(flags.split(' ')).current_dir(dir).output().ok()?;
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).ok()?;
    report["jobs"][0]["write"]["bw_bytes"].as_f64()
}

/// Returns the bytes per second of the merge passes after the last map arrived, which have the disk to themselves.
fn reduce(files: &[std::path::PathBuf], scratch: &Path, io: IoMode) -> f64 {
    let node = Node::builder()
        .memory(64 << 20)
        .concurrent_reduces(1)
        .scratch_dir(scratch)
        .io(io)
        .start()
        .unwrap();
    let start = Instant::now();
    let (inputs, mut groups) = node
        .reduce(&Job::new(Order::of(Writable::Text)).merge_factor(16), files.len() as u32)
        .unwrap();
    (0..).zip(files).for_each(|(map, file)| inputs.add(map, Source::map_output(file, 0)).unwrap());
    let (control, mut fetched) = (groups.control(), None);
    let mark = || (Instant::now(), node.snapshot());
    while !groups.wait_ready(Duration::from_millis(2)).unwrap() {
        if control.progress().phase == Phase::Merging {
            fetched.get_or_insert_with(mark);
        }
    }
    let ((last_map, before), (ready, after)) =
        (fetched.expect("passes are left after the last map"), mark());
    let during_fetch = before.merges.disk_to_disk;
    assert!(support::Totals::of(groups).0 > 20_000_000);

    let (wall_s, snapshot) = (start.elapsed().as_secs_f64(), node.snapshot());
    let stage = snapshot.stages.iter().find(|stage| stage.stage == StageName::DiskMerge).unwrap();
    println!(
        "  {io:?}: {wall_s:.2} s in all; {} passes, {during_fetch} during the fetch, at {:.2} GB/s and {:.2} GB for each CPU second; {:.1} I/Os a system call",
        snapshot.merges.disk_to_disk,
        snapshot.merges.disk_to_disk_bytes as f64 / stage.active_s / 1e9,
        snapshot.merges.disk_to_disk_bytes as f64 / stage.cpu_s / 1e9,
        snapshot.io.operations as f64 / snapshot.io.system_calls as f64,
    );
    (after.scratch.written_bytes - before.scratch.written_bytes) as f64
        / (ready - last_map).as_secs_f64()
}

fn main() {
    let (job, scratch) = (
        support::generate("--workload terasort --maps 2000 --partitions 1 --bytes 2g"),
        support::temp_dir(),
    );
    let files = support::map_outputs(&job);
    // Otherwise the job's own write-back would compete for the disk.
    nix::unistd::sync();
    let [uring, sync, fio] = support::medians(
        3,
        [
            &mut || reduce(&files, scratch.path(), IoMode::Uring),
            &mut || reduce(&files, scratch.path(), IoMode::Sync),
            &mut || fio_bytes_per_s(scratch.path()).unwrap_or(f64::NAN),
        ],
    );
    println!("io_uring, direct       {:.2} GB/s, {:.0}% of fio", uring / 1e9, 100.0 * uring / fio);
    println!("fallback, page cache   {:.2} GB/s", sync / 1e9);
    println!("fio, if installed      {:.2} GB/s", fio / 1e9);
}
