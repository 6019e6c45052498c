//! Hosts that refuse things: resource limits, system call filters, and an ordinary user's rights.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use nix::sys::resource::Resource::{
    RLIMIT_AS, RLIMIT_FSIZE, RLIMIT_MEMLOCK, RLIMIT_NOFILE, RLIMIT_NPROC,
};
use nix::unistd::{Gid, Uid, setgid, setgroups, setuid};
use ringmerge::format::Codec;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::job::{JobDir, Shape};
use crate::run::{BACK_ENDS, MIB, Reduce};

/// Root is exempt from some limits, so it becomes the user `id`, who should run nothing else.
fn as_user<'a>(id: u32, dir: &'a JobDir, flags: &str) -> Reduce<'a> {
    let reduce = dir.reduce(flags);
    if !Uid::effective().is_root() {
        return reduce;
    }
    for name in [".", "scratch"] {
        fs::set_permissions(dir.path(name), Permissions::from_mode(0o777)).unwrap();
    }
    let drop_rights = move || {
        setgroups(&[])?;
        setgid(Gid::from_raw(id))?;
        Ok(setuid(Uid::from_raw(id))?)
    };
    // SAFETY: it is three system calls.
    unsafe { reduce.after_fork(drop_rights) }
}

/// Makes `call` fail with `errno` where one of `rules` matches, or always if there is none.
fn refusing(reduce: Reduce<'_>, call: i64, rules: Vec<SeccompRule>, errno: i32) -> Reduce<'_> {
    let filter = SeccompFilter::new(
        BTreeMap::from([(call, rules)]),
        SeccompAction::Allow,
        SeccompAction::Errno(errno as u32),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    let program: BpfProgram = filter.unwrap().try_into().unwrap();
    let apply =
        move || seccompiler::apply_filter(&program).map_err(|_| std::io::Error::last_os_error());
    // SAFETY: it is two system calls, on a program that was made before the fork.
    unsafe { reduce.after_fork(apply) }
}

/// Returns whether the run finished. If not, it has named `cause` and committed nothing.
#[track_caller]
fn finishes_or_names(dir: &JobDir, reduce: Reduce, cause: &str) -> bool {
    let ended = reduce.start().wait();
    let status = ended.status.code();
    if status == Some(0) {
        ended.finishes();
    } else {
        assert!(ended.stderr.contains(cause), "{status:?}: {}", ended.stderr);
        // Cleaning up takes descriptors too.
        let _ = fs::remove_dir_all(dir.path("out/_temporary"));
        ended.stops_with(if status == Some(2) { 2 } else { 1 });
    }
    status == Some(0)
}

#[test]
fn an_ordinary_user_with_no_lockable_memory() {
    let dir = JobDir::new(Shape::SPILLING);
    let server = dir.serve("127.0.0.1:0").unwrap();
    for memlock_bytes in [0, 64 << 10] {
        let reduce = as_user(61_001, &dir, &format!("--from {}", server.address()));
        let io = &reduce.limit(RLIMIT_MEMLOCK, memlock_bytes).finishes()["io"];
        assert!(io["backend"] == "io_uring" || io["fallbacks"][0].is_string(), "{io}");
    }
}

/// The other tests here take whatever back end `--io auto` gives them.
#[test]
fn with_no_limit_the_ring_is_used() {
    let io = &JobDir::new(Shape::SMALL).reduce("").finishes()["io"];
    if io["backend"] != "io_uring" {
        crate::ring::refused(&io["fallbacks"]);
    }
}

#[test]
fn every_limit_on_address_space_finishes_or_says_so() {
    let dir = JobDir::new(Shape { codec: Codec::Bzip2, ..Shape::of(4, 1000, 1000) });
    let program_bytes = fs::metadata(env!("CARGO_BIN_EXE_ringmerge")).unwrap().len();
    let mut limits = (program_bytes.min(32 * MIB)..1024 * MIB).step_by(1_500_000);
    let enough = limits.position(|limit| {
        let mut ended = dir.reduce("").limit(RLIMIT_AS, limit).start().wait();
        if ended.status.success() {
            return ended.finishes().is_object();
        }
        let is_named = ["memory", "thread"].iter().any(|word| ended.stderr.contains(word));
        assert!(is_named, "{limit}: {}: {}", ended.status, ended.stderr);
        // The standard library has its own say if a thread is refused its signal stack.
        if ended.stderr.contains("alternative stack") {
            ended.stderr.clear();
        }
        ended.stops_with(1);
        false
    });
    assert!(enough > Some(0));
}

#[test]
fn a_file_system_with_only_plain_rename() {
    let dir = JobDir::new(Shape::SMALL);
    let flags = SeccompCondition::new(4, SeccompCmpArgLen::Dword, SeccompCmpOp::Ne, 0).unwrap();
    let with_flags = vec![SeccompRule::new(vec![flags]).unwrap()];
    let reduce = refusing(dir.reduce(""), libc::SYS_renameat2, with_flags, libc::EINVAL);
    refusing(reduce, libc::SYS_linkat, vec![], libc::EPERM).finishes();
}

#[test]
fn every_limit_on_descriptors_finishes_or_says_so() {
    let dir = JobDir::new(Shape::of(12, 10, 10));
    dir.by_every_route(|route| {
        let enough = (5..64).find(|&limit| {
            let reduce = dir.reduce(&format!("{route} --retry-for 200ms"));
            finishes_or_names(&dir, reduce.limit(RLIMIT_NOFILE, limit), "Too many open files")
        });
        assert!(enough > Some(5));
    });
}

#[test]
fn more_files_to_merge_in_place_than_can_be_open() {
    let dir = JobDir::new(Shape::of(150, 300, 1000));
    dir.reduce("").limit(RLIMIT_NOFILE, 64).finishes();
}

/// Raises the limit on threads until the run finishes. Each caller needs a `user` of its own.
fn at_every_thread_limit(user: u32, dir: &JobDir, flags: &str) {
    let enough = (1..48).find(|&limit| {
        let reduce = as_user(user, dir, flags).limit(RLIMIT_NPROC, limit);
        finishes_or_names(dir, reduce, "Resource temporarily unavailable")
    });
    // Another user than root has other processes, which count too.
    assert!(enough > Some(1) || !Uid::effective().is_root());
}

#[test]
fn every_limit_on_threads_finishes_or_says_so() {
    let dir = JobDir::new(Shape::of(16, 1000, 1000));
    dir.by_every_route(|route| at_every_thread_limit(61_002, &dir, route));
}

#[test]
fn a_host_name_with_no_thread_to_resolve_it() {
    let dir = JobDir::new(Shape::of(1, 1, 1));
    let server = dir.serve("127.0.0.1:0").unwrap();
    let flags = format!("--from localhost:{} --retry-for 100ms", server.address().port());
    at_every_thread_limit(61_003, &dir, &flags);
}

#[test]
fn a_limit_on_file_size_is_an_error_and_not_a_signal() {
    let dir = JobDir::new(Shape::SPILLING);
    let server = dir.serve("127.0.0.1:0").unwrap();
    for io in BACK_ENDS {
        let flags = format!("{io} --from {}", server.address());
        let limited = |bytes| dir.reduce(&flags).limit(RLIMIT_FSIZE, bytes);
        limited(4 * MIB).fails(&["scratch directory", "too large"]);
        limited(30 * MIB).fails(&["out", "too large"]);
    }
}

#[test]
fn a_filter_that_refuses_io_uring() {
    let dir = JobDir::new(Shape::SPILLING);
    let server = dir.serve("127.0.0.1:0").unwrap();
    for (call, errno) in [
        (libc::SYS_io_uring_setup, libc::EPERM),
        (libc::SYS_io_uring_enter, libc::ENOSYS),
        (libc::SYS_io_uring_register, libc::EPERM),
    ] {
        let reduce = |io| {
            let flags = format!("--io {io} --from {}", server.address());
            refusing(dir.reduce(&flags), call, vec![], errno)
        };
        let io = &reduce("auto").finishes()["io"];
        assert_eq!(io["backend"], "sync");
        assert!(io["fallbacks"][0].as_str().unwrap().contains("seccomp"));
        reduce("uring").fails(&["io_uring", "seccomp"]);
    }
}

#[test]
fn a_file_system_without_direct_io_or_fallocate() {
    let dir = JobDir::new(Shape::SPILLING);
    let server = dir.serve("127.0.0.1:0").unwrap();
    let argument = |index, test, value: i32| {
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, test, value as u64).unwrap()
    };
    let is_direct =
        |index| argument(index, SeccompCmpOp::MaskedEq(libc::O_DIRECT as u64), libc::O_DIRECT);
    let set_flags = vec![argument(1, SeccompCmpOp::Eq, libc::F_SETFL), is_direct(2)];

    let mut reduce = dir.reduce(&format!("--from {}", server.address()));
    for (call, conditions) in [(libc::SYS_fcntl, set_flags), (libc::SYS_openat, vec![is_direct(2)])]
    {
        reduce = refusing(reduce, call, vec![SeccompRule::new(conditions).unwrap()], libc::EINVAL);
    }
    let report = refusing(reduce, libc::SYS_fallocate, vec![], libc::EOPNOTSUPP).finishes();
    assert_eq!(report["io"]["direct"], false);
    assert!(report["io"]["fallbacks"].to_string().contains("direct I/O is refused"));
    assert!(report["scratch_bytes_written"].as_u64() > Some(0));
}

#[test]
fn a_scratch_disk_that_fails_every_write() {
    let dir = JobDir::new(Shape::SPILLING);
    let server = dir.serve("127.0.0.1:0").unwrap();
    let reduce = dir.reduce(&format!("--io sync --from {}", server.address()));
    refusing(reduce, libc::SYS_pwrite64, vec![], libc::EIO)
        .fails(&["scratch directory", "Input/output"]);
}
