//! Output appears whole or not at all, and replaces nothing.

use std::fs;
use std::io::Write;
use std::path::Path;

use ringmerge::reduce::output::{OutputDir, OutputError, Partitions};
use tempfile::TempDir;

/// On the build's own disk, since tmpfs would hide a misaligned direct write.
fn temp_dir() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn create(dir: &Path, partitions: Partitions) -> Result<OutputDir, OutputError> {
    OutputDir::create(dir, partitions, "part-r", "")
}

fn write_part(dir: &OutputDir, partition: u32, bytes: &[u8]) {
    let mut part = dir.part(partition).unwrap();
    part.write_all(bytes).unwrap();
    part.finish().unwrap();
}

fn names(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn parts_of_any_size_appear_together() {
    let sizes = [0, 1, 1 << 20, (1 << 20) + 1, (7 << 20) + 4095];
    let mut bytes = vec![0; 8 << 20];
    fastrand::Rng::with_seed(2).fill(&mut bytes);
    let temp = temp_dir();
    let path = temp.path().join("new/out");

    let dir = create(&path, Partitions::All(5)).unwrap();
    std::thread::scope(|scope| {
        for (partition, len) in (0..).zip(sizes) {
            let (dir, bytes) = (&dir, &bytes[..len]);
            scope.spawn(move || write_part(dir, partition, bytes));
        }
    });
    assert_eq!(names(&path), ["_temporary"]);
    dir.commit().unwrap();

    assert_eq!(names(&path)[..2], ["_SUCCESS", "part-r-00000"]);
    assert_eq!(names(&path).len(), 6);
    for (partition, len) in (0..).zip(sizes) {
        assert!(fs::read(path.join(format!("part-r-0000{partition}"))).unwrap() == bytes[..len]);
    }
}

#[test]
fn a_run_that_fails_leaves_nothing() {
    let temp = temp_dir();
    for path in [temp.path().join("out"), temp.path().to_owned()] {
        let dir = create(&path, Partitions::All(2)).unwrap();
        write_part(&dir, 0, b"whole");
        dir.part(1).unwrap().write_all(&vec![0; 3 << 20]).unwrap();
        drop(dir);
        assert_eq!(names(temp.path()), [""; 0]);
    }
}

#[test]
fn existing_output_is_refused_and_untouched() {
    for (name, partitions, is_refused) in [
        ("_SUCCESS", Partitions::One(0), true),
        ("part-r-00007", Partitions::All(1), true),
        ("part-r-00000.gz", Partitions::One(0), true),
        ("part-00000", Partitions::One(0), true),
        ("part-r-00007", Partitions::One(0), false),
        ("notes", Partitions::All(1), false),
    ] {
        let temp = temp_dir();
        fs::write(temp.path().join(name), "old").unwrap();
        let refused = matches!(create(temp.path(), partitions), Err(OutputError::Exists(_)));
        assert_eq!(refused, is_refused, "{name}");
        assert_eq!(names(temp.path()), [name]);
    }
    let temp = temp_dir();
    assert!(OutputDir::create(temp.path(), Partitions::One(0), "../part", "").is_err());
}

#[test]
fn of_two_runs_of_one_partition_the_first_to_commit_wins() {
    let temp = temp_dir();
    let slow = create(temp.path(), Partitions::All(2)).unwrap();
    let fast = create(temp.path(), Partitions::One(1)).unwrap();
    write_part(&slow, 0, b"slow");
    write_part(&slow, 1, b"slow");
    write_part(&fast, 1, b"fast");
    fast.commit().unwrap();
    assert!(matches!(slow.commit(), Err(OutputError::Exists(_))));
    assert_eq!(names(temp.path()), ["part-r-00001"]);
    assert_eq!(fs::read(temp.path().join("part-r-00001")).unwrap(), b"fast");
}

#[test]
fn runs_share_a_directory_while_others_fail() {
    for _ in 0..20 {
        let temp = temp_dir();
        let path = &temp.path().join("out");
        std::thread::scope(|scope| {
            for partition in 0..8 {
                scope.spawn(move || {
                    let dir = create(path, Partitions::One(partition)).unwrap();
                    if partition >= 6 {
                        write_part(&dir, partition, b"x");
                        dir.commit().unwrap();
                    }
                });
            }
        });
        assert_eq!(names(path), ["part-r-00006", "part-r-00007"]);
    }
}

#[test]
fn only_our_own_dead_attempts_are_cleared() {
    let temp = temp_dir();
    let temporary = temp.path().join("_temporary");
    for attempt in ["ringmerge-killed", "0"] {
        fs::create_dir_all(temporary.join(attempt)).unwrap();
        fs::write(temporary.join(attempt).join("part-r-00000"), "half").unwrap();
    }
    drop(create(temp.path(), Partitions::All(1)).unwrap());
    assert_eq!(names(&temporary), ["0"]);
}

/// What a kill leaves after the commit has moved `moved` of its three files.
fn killed_in_commit(dir: &Path, moved: usize) {
    let (attempt, names) =
        (dir.join("_temporary/ringmerge-killed"), ["extra", "part-r-00000", "_SUCCESS"]);
    fs::create_dir_all(attempt.join("files")).unwrap();
    fs::write(attempt.join("moving"), names.join("\0")).unwrap();
    for (number, name) in names.iter().enumerate() {
        let place = if number < moved { dir.to_owned() } else { attempt.join("files") };
        fs::write(place.join(name), "old").unwrap();
    }
}

#[test]
fn a_commit_that_a_kill_cut_short_is_taken_back_and_a_whole_one_stays() {
    for moved in 0..=3 {
        let temp = temp_dir();
        killed_in_commit(temp.path(), moved);
        assert_eq!(create(temp.path(), Partitions::All(1)).is_ok(), moved < 3);
        assert_eq!(names(temp.path()).len(), if moved < 3 { 0 } else { 3 });
    }
}

#[test]
fn a_file_is_the_same_with_and_without_the_ring_and_on_any_thread() {
    let mut bytes = vec![0; (9 << 20) + 77];
    fastrand::Rng::with_seed(3).fill(&mut bytes);
    for is_allowed in [true, false] {
        let temp = temp_dir();
        let dir = create(temp.path(), Partitions::All(1)).unwrap().io_uring(is_allowed);
        let mut part = dir.part(0).unwrap();
        // Each thread ends with its writes in flight, and the kernel may cancel them.
        for piece in bytes.chunks(2_500_001) {
            std::thread::scope(|scope| _ = scope.spawn(|| part.write_all(piece).unwrap()));
        }
        part.finish().unwrap();
        dir.commit().unwrap();
        assert!(fs::read(temp.path().join("part-r-00000")).unwrap() == bytes);
    }
}

#[test]
#[should_panic(expected = "unfinished partitions")]
fn an_unfinished_part_is_never_committed() {
    let temp = temp_dir();
    let dir = create(temp.path(), Partitions::All(1)).unwrap();
    drop(dir.part(0).unwrap());
    _ = dir.commit();
}
