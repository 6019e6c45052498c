//! A node keeps to the limits, threads and runtime that its host gives it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::{Pid, gettid};
use ringmerge::report::{Phase, StageName};
use ringmerge::{Control, Error, Groups, Inputs, Job, MapWriter, Node, Source};

use crate::series::{MIB, Series, assert_emptied, eventually, small_node};

#[test]
fn scratch_stays_under_its_cap_and_zero_forbids_it() {
    for limit_bytes in [0, 12 * MIB] {
        let node = small_node().concurrent_reduces(1).scratch_limit(limit_bytes);
        let node = node.start().unwrap();
        let error = Series::SPILLING.run(&node).unwrap_err();
        assert!(matches!(error, Error::ScratchLimit { .. }), "{error}");
        assert_emptied(&node);

        // The space is whole again: this needs some of it, if there is any.
        Series::of(if limit_bytes == 0 { 3 } else { 12 }, 1000).run(&node).unwrap();
        let snapshot = node.snapshot();
        assert!(snapshot.scratch.peak_bytes <= limit_bytes);
        assert_eq!(snapshot.settings.scratch_dirs.is_empty(), limit_bytes == 0);
    }
}

#[test]
fn every_thread_is_named_pinned_and_shown_to_the_hook() {
    let cores_of = |thread| {
        let set = sched_getaffinity(thread).unwrap();
        Vec::from_iter((0..CpuSet::count()).filter(|&core| set.is_set(core).unwrap()))
    };
    let own_cores = cores_of(gettid());
    let core = *own_cores.last().unwrap();
    let seen = Arc::new(Mutex::new(BTreeMap::new()));
    let hook = {
        let seen = Arc::clone(&seen);
        move |name: &str| _ = seen.lock().unwrap().insert(name.to_owned(), gettid().as_raw())
    };
    let node = small_node().threads(3).cores([core]).on_thread_start(hook);
    let node = node.start().unwrap();
    Series::TINY.run(&node).unwrap();

    let snapshot = node.snapshot();
    let threads = snapshot.threads.into_iter().map(|thread| (thread.name, thread.id));
    assert_eq!(*seen.lock().unwrap(), threads.collect());
    for (name, &id) in seen.lock().unwrap().iter() {
        assert_eq!(cores_of(Pid::from_raw(id)), [core]);
        let shown = std::fs::read_to_string(format!("/proc/self/task/{id}/comm")).unwrap();
        assert_eq!(shown.trim_end(), name);
    }
    let mergers = snapshot.stages.iter().find(|stage| stage.stage == StageName::DiskMerge);
    assert_eq!(mergers.unwrap().threads, 3);
    assert_eq!(cores_of(gettid()), own_cores);
}

#[test]
fn a_hook_that_panics_is_an_error() {
    let node = small_node().on_thread_start(|name| assert!(!name.ends_with('1')));
    assert!(matches!(node.start(), Err(Error::Panicked(_))));
}

#[test]
fn a_snapshot_shows_a_reduce_while_it_runs() {
    let (node, series) = (small_node().start().unwrap(), Series::SPILLING);
    let (inputs, mut groups) = series.start(&node);
    let control = groups.control();
    series.push(&inputs, 1..series.maps).unwrap();
    eventually(|| control.progress().maps_done == series.maps - 1);
    assert_eq!(control.progress().phase, Phase::Fetching);
    let live = node.snapshot();
    assert_eq!(live.memory.reduces_running, 1);
    assert!(live.memory.used_bytes > 0 && live.scratch.used_bytes > 14 * MIB);
    assert!(live.latency.write.count > 0 && live.latency.write.max_us > 0);

    series.push(&inputs, [0]).unwrap();
    series.check(&mut groups).unwrap();
    let end = control.progress();
    assert_eq!((end.phase, end.records, end.reduced), (Phase::Done, series.records(), 1.0));
    let json = serde_json::to_value(node.snapshot()).unwrap();
    assert!(json["latency"]["read"]["count"].as_u64() > Some(0));
}

#[test]
fn a_tokio_worker_is_never_blocked() {
    fn is_shared<T: Send + Sync>() {}
    fn is_sent<T: Send>() {}
    is_shared::<(Node, Job, Inputs, Control, Error)>();
    is_sent::<(Groups, MapWriter, Source)>();

    let (node, series) = (small_node().start().unwrap(), Series::SPILLING);
    let (inputs, mut groups) = series.start(&node);
    series.push(&inputs, 1..series.maps).unwrap();
    let read = Arc::new(AtomicU64::new(0));
    let reader = {
        let read = Arc::clone(&read);
        async move {
            // A call that is dropped loses nothing.
            let early = tokio::time::timeout(Duration::from_millis(5), groups.next_record_async());
            assert!(early.await.is_err());
            let mut writer = inputs.writer(0).unwrap();
            for (key, value) in series.numbers(0).map(Series::record) {
                writer.push_async(&key, &value).await.unwrap();
            }
            writer.finish_async().await.unwrap();
            while let Some(record) = groups.next_record_async().await.unwrap() {
                assert_eq!(record.key, read.fetch_add(1, Relaxed).to_be_bytes());
            }
        }
    };
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let longest_turn = runtime.enable_time().build().unwrap().block_on(async {
        let reader = tokio::spawn(reader);
        let (mut before, mut longest_turn) = (0, 0);
        while !reader.is_finished() {
            tokio::task::yield_now().await;
            let now = read.load(Relaxed);
            (before, longest_turn) = (now, longest_turn.max(now - before));
        }
        reader.await.unwrap();
        longest_turn
    });
    assert_eq!(read.load(Relaxed), series.records());
    assert!(longest_turn < series.records(), "no other task had a turn");
}
