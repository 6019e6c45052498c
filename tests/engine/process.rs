//! What a node costs its process. Each test measures a process that runs nothing else.

use std::process::Command;
use std::sync::{Barrier, Mutex};
use std::time::Duration;
use std::{env, fs, io, thread};

use ringmerge::format::{Codec, DecodeReader};
use ringmerge::report::Backend;
use ringmerge::{Error, IoMode, Job, Node, Order, Source};

use crate::series::{MIB, Series, assert_emptied, eventually, small_node};
use crate::support::{drain, segment, temp_dir, write_segment};

/// Starts the calling test again in a new process, and runs `test` there.
fn alone(test: impl FnOnce()) {
    const MARK: &str = "RINGMERGE_TEST_IS_ALONE";
    if env::var_os(MARK).is_some() {
        return test();
    }
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()])
        .env(MARK, "1")
        .output()
        .unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(stdout.contains("ok. 1 passed"), "{output:?}\n{stdout}");
}

/// A line of `/proc/self/status`.
fn status_bytes(name: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name));
    let kib = line.unwrap().trim_matches(|c: char| !c.is_ascii_digit());
    kib.parse::<u64>().unwrap() << 10
}

/// The open descriptors, and the threads that are not io_uring's own workers.
fn handles() -> (usize, usize) {
    let names = fs::read_dir("/proc/self/task").unwrap();
    let names = names.flat_map(|task| fs::read_to_string(task?.path().join("comm")));
    let threads = names.filter(|name| !name.starts_with("iou-")).count();
    (fs::read_dir("/proc/self/fd").unwrap().count(), threads)
}

#[test]
fn ten_thousand_small_reduces_leak_no_memory_descriptor_or_thread() {
    alone(|| {
        let (node, dir) = (small_node().start().unwrap(), temp_dir());
        let (records, path) = ([(b"key".into(), b"value".into())], dir.path().join("run"));
        let range = write_segment(&path, &records, Codec::None);
        let bytes = segment(&records, Codec::None).0;
        let reduce = |number: u32| {
            let (inputs, mut groups) = node.reduce(&Job::new(Order::raw()), 2).unwrap();
            inputs.add(0, Source::file_range(&path, range)).unwrap();
            inputs.add(1, Source::bytes(bytes.clone(), range.raw_bytes)).unwrap();
            // One in ten is abandoned.
            if !number.is_multiple_of(10) {
                assert_eq!(drain(&mut groups).unwrap().len(), 2);
            }
        };
        let measure = |reduces| {
            (0..reduces).for_each(reduce);
            assert_emptied(&node);
            (handles(), status_bytes("RssAnon"))
        };
        let ((handles_before, before), (handles_after, after)) = (measure(500), measure(10_000));
        assert_eq!(handles_before, handles_after);
        assert!(after < before + MIB / 2, "from {before} to {after} bytes");
    });
}

#[test]
fn a_dropped_node_leaves_no_descriptor_thread_or_page() {
    alone(|| {
        let (handles_before, before) = (handles(), status_bytes("RssAnon"));
        for io in [IoMode::Auto, IoMode::Sync, IoMode::Auto] {
            Series::SPILLING.run(&small_node().io(io).start().unwrap()).unwrap();
        }
        eventually(|| handles() == handles_before);
        assert!(status_bytes("RssAnon") < before + 6 * MIB);
    });
}

#[test]
fn a_thousand_nodes_leak_no_memory() {
    alone(|| {
        let resident_after = |nodes| {
            (0..nodes).for_each(|_| drop(small_node().threads(1).start().unwrap()));
            status_bytes("RssAnon")
        };
        let (before, after) = (resident_after(100), resident_after(900));
        assert!(after < before + 4 * MIB, "from {before} to {after} bytes");
    });
}

#[test]
fn a_ring_that_is_refused_later_on_fails_each_reduce_that_needs_it() {
    alone(|| {
        let node = small_node().concurrent_reduces(1).start().unwrap();
        if node.snapshot().io.backend == Backend::Sync {
            return crate::ring::refused("io_uring is refused from the start");
        }
        let filter = seccompiler::SeccompFilter::new(
            [(libc::SYS_io_uring_enter, vec![])].into(),
            seccompiler::SeccompAction::Allow,
            seccompiler::SeccompAction::Errno(libc::EPERM as u32),
            env::consts::ARCH.try_into().unwrap(),
        );
        let program: seccompiler::BpfProgram = filter.unwrap().try_into().unwrap();
        seccompiler::apply_filter_all_threads(&program).unwrap();
        for _ in 0..2 {
            assert!(matches!(Series::SPILLING.run(&node), Err(Error::Panicked(_))));
        }
        Series::TINY.run(&node).unwrap();
    });
}

#[test]
fn a_caller_that_pushes_eight_times_the_budget_is_held_back() {
    alone(|| {
        Series::of(2, 64 << 10).run(&small_node().start().unwrap()).unwrap();
        assert!(status_bytes("VmHWM") < (16 + 32) * MIB);
    });
}

#[test]
fn an_idle_node_uses_no_cpu_and_gives_its_pages_and_disk_blocks_back() {
    fn is_asleep(node: &Node) -> bool {
        let cpu_s = || Vec::from_iter(node.snapshot().threads.iter().map(|thread| thread.cpu_s));
        let before = cpu_s();
        thread::sleep(Duration::from_millis(300));
        before == cpu_s()
    }
    alone(|| {
        for io in [IoMode::Auto, IoMode::Sync] {
            let (dir, before) = (temp_dir(), status_bytes("RssAnon"));
            let node = Node::builder().memory(64 * MIB).concurrent_reduces(1);
            let node = node.scratch_dir(dir.path()).threads(2).io(io).start().unwrap();
            Series::of(64, 1000).run(&node).unwrap();
            assert!(status_bytes("VmHWM") > before + 32 * MIB);
            assert!(node.snapshot().scratch.written_bytes > 0);

            assert!((0..20).any(|_| is_asleep(&node)), "a thread keeps waking");
            eventually(|| status_bytes("RssAnon") < before + 12 * MIB);
            let open = fs::read_dir("/proc/self/fd").unwrap().map(|fd| fd.unwrap().path());
            let scratch = open.filter(|fd| fd.read_link().is_ok_and(|to| to.starts_with(&dir)));
            assert_eq!(Vec::from_iter(scratch.map(|fd| fd.metadata().unwrap().len())), [0]);
        }
    });
}

#[test]
fn memory_goes_back_under_light_traffic_and_at_once_when_the_budget_is_lowered() {
    alone(|| {
        let (node, series) =
            (small_node().memory(512 * MIB).start().unwrap(), Series::of(1, 200_000));
        series.run(&node).unwrap();
        assert!(status_bytes("VmHWM") > 200 * MIB);
        let _idle = Series::TINY.start(&node);
        eventually(|| {
            Series::of(2, 300).run(&node).unwrap();
            status_bytes("VmRSS:") < 40 * MIB
        });

        let (inputs, mut groups) = series.start(&node);
        series.push(&inputs, [0]).unwrap();
        node.set_memory(64 * MIB).unwrap();
        assert!(
            node.wait_shrunk(Duration::from_secs(60)) && status_bytes("VmRSS:") < (64 + 32) * MIB
        );
        series.check(&mut groups).unwrap();
    });
}

#[test]
fn a_codecs_state_is_not_kept_by_the_threads_that_used_it() {
    alone(|| {
        // Once glibc has freed a block this large, it keeps smaller ones in each thread's arena.
        drop(std::hint::black_box(vec![0u8; 20 << 20]));
        let records = [(b"key".to_vec(), vec![7; 2 << 20])];
        for codec in [Codec::Bzip2, Codec::Zstd].into_iter().filter(|it| it.check_built().is_ok()) {
            let stored = segment(&records, codec).0;
            let stored = &stored[..stored.len() - 4];
            let before = status_bytes("VmRSS:");
            let (turn, all_done) = (Mutex::new(()), Barrier::new(12));
            thread::scope(|scope| {
                for _ in 0..12 {
                    scope.spawn(|| {
                        let turn = turn.lock().unwrap();
                        let state_bytes = codec.state_bytes(stored);
                        let mut plain = DecodeReader::new(stored, codec, 0, state_bytes).unwrap();
                        assert!(io::copy(&mut plain, &mut io::sink()).unwrap() > 2 * MIB);
                        drop((plain, turn));
                        all_done.wait();
                    });
                }
            });
            let after = status_bytes("VmRSS:");
            assert!(after < before + 8 * MIB, "{codec}: from {before} to {after} bytes");
        }
    });
}
