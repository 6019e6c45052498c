use super::*;

const GB: f64 = 1e9;

fn rates(bytes_per_s: f64) -> Option<Rates> {
    Some(Rates { write_bytes_per_s: bytes_per_s, read_bytes_per_s: bytes_per_s })
}

/// A run of one gigabyte in ten seconds, with every resource far from its limit.
fn idle() -> Figures {
    Figures {
        wall_s: 10.0,
        cpu_s: 2.0,
        cores: 4,
        bytes: GB,
        shuffle_bytes: GB,
        stage_cpu_s: vec![(StageName::Iterator, 0.3), (StageName::Reducer, 0.1)],
        busiest_thread: ("rm-fetch-0".into(), 0.5),
        concurrent_reduces: 1,
        scratch_written_bytes: GB,
        scratch_read_bytes: GB,
        scratch_busy_s: 1.0,
        io_threads: 1,
        is_generated: true,
        scratch_rates: rates(2.0 * GB),
        network_bytes_per_s: Some(3.0 * GB),
        server_bytes_per_s: Some(3.0 * GB),
        memory_copy_bytes_per_s: 10.0 * GB,
        ..Figures::default()
    }
}

#[track_caller]
fn assert_verdict(figures: Figures, resource: Resource, percent: f64, advice: &str) {
    let verdict = judge(&figures);
    assert_eq!(verdict.bottleneck, Some(resource), "{verdict:?}");
    assert_eq!((verdict.loads[0].share * 100.0).round(), percent);
    assert!(verdict.advice.contains(advice), "{verdict:?}");
}

#[test]
fn nothing_is_blamed_while_all_is_far_from_its_limit() {
    assert_eq!(judge(&idle()).bottleneck, None);
    let crowded = Figures { other_cores: 3.0, scratch_busy_s: 9.5, ..idle() };
    assert!(judge(&crowded).advice.contains("other process"));
}

#[test]
fn a_slow_path_is_the_servers_fault_only_if_it_is_as_slow_at_home() {
    let slow_path = Figures { network_bytes_per_s: Some(GB / 9.0), ..idle() };
    let slow_server = Figures { server_bytes_per_s: Some(GB / 8.0), ..slow_path.clone() };
    assert_verdict(slow_path.clone(), Resource::Network, 90.0, "faster link");
    assert_verdict(Figures { is_loopback: true, ..slow_path }, Resource::Server, 90.0, "--serve");
    assert_verdict(slow_server.clone(), Resource::Server, 90.0, "--codec");
    assert_verdict(
        Figures { is_rate_limited: true, ..slow_server },
        Resource::Server,
        90.0,
        "--rate",
    );
}

#[test]
fn a_slow_drive_is_blamed_for_writes_and_reads_together() {
    let slow = Figures { scratch_rates: rates(GB / 4.0), scratch_busy_s: 8.5, ..idle() };
    assert_verdict(slow.clone(), Resource::Scratch, 80.0, "one more --scratch");
    assert_verdict(
        Figures { rewritten_bytes: GB / 2.0, ..slow.clone() },
        Resource::Scratch,
        80.0,
        "--merge-factor",
    );
    assert_eq!(judge(&Figures { scratch_busy_s: 1.0, ..slow.clone() }).bottleneck, None);
    let unused = Figures { scratch_written_bytes: 0.0, scratch_read_bytes: 0.0, ..slow };
    assert_eq!(judge(&unused).bottleneck, None);
}

#[test]
fn a_drive_that_slowed_after_its_probe_or_had_none_is_judged_by_its_busy_time() {
    let busy = Figures { scratch_busy_s: 9.5, ..idle() };
    assert_verdict(busy.clone(), Resource::Scratch, 95.0, "faster drive");
    assert_verdict(
        Figures { scratch_rates: None, scratch_busy_s: 6.0, ..idle() },
        Resource::Scratch,
        60.0,
        "faster drive",
    );
    assert_verdict(Figures { cpu_s: 36.0, ..busy }, Resource::Cores, 90.0, "more cores");
}

#[test]
fn the_reducers_thread_is_named_for_its_larger_part_and_shared_out_by_partitions() {
    let thread = |merge_s, reducer_s| Figures {
        stage_cpu_s: vec![(StageName::Iterator, merge_s), (StageName::Reducer, reducer_s)],
        ..idle()
    };
    assert_verdict(thread(1.0, 8.0), Resource::Reducer, 90.0, "cheaper reducer");
    assert_verdict(thread(6.0, 1.0), Resource::LastMerge, 70.0, "--partitions");
    assert_eq!(judge(&Figures { concurrent_reduces: 4, ..thread(1.0, 8.0) }).bottleneck, None);
}

#[test]
fn one_thread_or_all_cores_can_be_the_limit() {
    let hot = Figures { busiest_thread: ("rm-final-0".into(), 7.0), ..idle() };
    assert_verdict(hot.clone(), Resource::Thread, 70.0, "--threads");
    assert_verdict(
        Figures { cpu_s: 28.0, server_cpu_s: 10.0, ..hot },
        Resource::Cores,
        95.0,
        "--serve",
    );
}

#[test]
fn two_throttled_drives_that_take_turns_are_blamed_for_all_of_their_time() {
    let pair =
        Figures { scratch_rates: rates(GB / 4.5), scratch_busy_s: 4.7, io_threads: 2, ..idle() };
    assert_verdict(pair.clone(), Resource::Scratch, 90.0, "faster drive");
    assert_eq!(judge(&Figures { is_scratch_in_ram: true, ..pair }).bottleneck, None);
}

#[test]
fn cpu_parts_add_up_although_the_reducers_thread_counts_elapsed_time() {
    let stage_cpu_s = vec![(StageName::Fetch, 0.5), (StageName::Reducer, 9.0)];
    let parts = Figures { stage_cpu_s, pipe_cpu_s: 7.0, ..idle() }.cpu_parts();
    let parts = Vec::from_iter(parts.iter().map(|part| (part.name, part.cpu_s)));
    assert_eq!(parts, [("pipe", 7.0), ("other", 1.5), ("fetch", 0.5)]);
}
