//! Trees that Hadoop left behind, which have no `job.json`.

use std::fs;
use std::os::unix::fs::symlink;

use crate::support::Sandbox;

const REDUCE: &str =
    "reduce tree --trust-tree --key-type text --value-type int --codec snappy --reducer sum";

/// A job of three maps, and the sums that Hadoop gave for it.
fn job() -> (Sandbox, String) {
    let sandbox = Sandbox::with_job("real-map-snappy");
    let sums = [sandbox.read("job/sum-0.txt"), sandbox.read("job/sum-1.txt")].concat();
    (sandbox, String::from_utf8(sums).unwrap())
}

fn copy_file(sandbox: &Sandbox, map: usize, name: &str, dir: &str) {
    let from = sandbox.map_outputs("job")[map].with_file_name(name);
    sandbox.write(format!("tree/{dir}/{name}"), sandbox.read(from));
}

fn copy_map(sandbox: &Sandbox, map: usize, dir: &str) {
    copy_file(sandbox, map, "file.out", dir);
    copy_file(sandbox, map, "file.out.index", dir);
}

#[test]
fn a_local_job_runners_tree() {
    let (sandbox, sums) = job();
    for map in 0..3 {
        let job = "localRunner/me/jobcache/job_local42_0001";
        copy_map(&sandbox, map, &format!("{job}/attempt_local42_0001_m_00000{map}_0/output"));
    }
    assert_eq!(sandbox.ok(REDUCE), sums);
    sandbox.exits("reduce tree --trust-tree", 2, &["--key-type"]);
}

#[test]
fn several_disks_reruns_and_unfinished_attempts_give_each_map_once() {
    let (sandbox, sums) = job();
    let output = "usercache/me/appcache/application_1_0001/output";
    let dir = |disk, attempt| format!("{disk}/{output}/attempt_1_0001_m_{attempt}");
    copy_map(&sandbox, 0, &dir("a", "000000_0"));
    copy_map(&sandbox, 0, &dir("b", "000000_1"));
    copy_file(&sandbox, 1, "file.out", &dir("a", "000001_0"));
    copy_file(&sandbox, 1, "file.out.index", &dir("b", "000001_0"));
    copy_map(&sandbox, 2, &dir("b", "000002_0"));
    sandbox.write(format!("tree/{}/file.out", dir("a", "000002_1")), "half");
    assert_eq!(sandbox.ok(REDUCE), sums);

    sandbox.write("tree/secret", "key");
    let (_server, address) = sandbox.serve("tree");
    assert_eq!(sandbox.ok(&format!("{REDUCE} --from {address}")), sums);
}

#[test]
fn only_directories_without_outputs_may_be_unsearchable() {
    let (sandbox, sums) = job();
    for map in 0..3 {
        copy_map(&sandbox, map, &format!("attempt_1_0001_m_00000{map}_0"));
    }
    let dangle = |dir: &str| {
        let dir = sandbox.path("tree").join(dir);
        fs::create_dir(&dir).unwrap();
        symlink("gone", dir.join("link")).unwrap();
    };
    ["nmPrivate", "filecache", "container_1_0001_01_000001"].into_iter().for_each(dangle);
    assert_eq!(sandbox.ok(REDUCE), sums);
    dangle("disks");
    sandbox.exits(REDUCE, 1, &["cannot search", "disks/link", "No such file"]);
}

#[test]
fn classes_need_no_package() {
    let (sandbox, sums) = job();
    let types = "--key-type Text --value-type IntWritable --codec SnappyCodec";
    assert_eq!(
        sandbox.ok(&format!("reduce job/usercache --trust-tree {types} --reducer sum")),
        sums
    );
    sandbox.exits("reduce job --key-type my.own.Text", 2, &["my.own.Text"]);
}

#[test]
fn a_missing_map_is_never_skipped() {
    let (sandbox, _) = job();
    copy_map(&sandbox, 0, "attempt_1_0001_m_000000_0");
    sandbox.exits(&format!("{REDUCE} -D mapred.map.tasks=3"), 1, &["mapreduce.job.maps is 3"]);
    copy_map(&sandbox, 2, "attempt_1_0001_m_000002_0");
    sandbox.exits(REDUCE, 1, &["no output of map 1"]);
    copy_map(&sandbox, 1, "attempt_1_0001_m_000001_0");
    fs::create_dir(sandbox.path("tree/attempt_1_0001_m_000003_0")).unwrap();
    sandbox.exits(REDUCE, 1, &["map 3", "no file.out"]);
}

#[test]
fn a_tree_that_hadoop_has_emptied_says_how_to_keep_the_next() {
    let sandbox = Sandbox::new();
    fs::create_dir_all(sandbox.path("tree/attempt_1_0001_m_000000_0/output")).unwrap();
    sandbox.exits(REDUCE, 1, &["no map has a file.out", "debug-delay-sec"]);
}

#[test]
fn two_jobs_are_named_and_never_mixed() {
    let (sandbox, sums) = job();
    for map in 0..3 {
        copy_map(&sandbox, map, &format!("attempt_1_0001_m_00000{map}_0"));
    }
    copy_map(&sandbox, 0, "attempt_1_0002_m_000003_0");
    sandbox.exits(REDUCE, 2, &["job_1_0001, job_1_0002", "--job"]);
    assert_eq!(sandbox.ok(&format!("{REDUCE} --job job_1_0001")), sums);
}

#[test]
fn what_is_no_job_is_a_wrong_call() {
    let sandbox = Sandbox::new();
    sandbox.write("tree/notes.txt", "");
    sandbox.exits(REDUCE, 2, &["holds no job"]);
    sandbox.exits("reduce tree/notes.txt", 2, &["ringmerge pack"]);
    sandbox.exits("reduce absent", 2, &["absent"]);
    sandbox.exits("inspect tree/notes.txt", 2, &["notes.txt.index"]);
}
