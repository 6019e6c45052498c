//! A tree is reduced only with evidence that it is complete. This one is from a real YARN job whose
//! map 1 threw in its first attempt, and left a short output with valid checksums.

use std::fs;

use crate::support::Sandbox;

const REDUCE: &str = "reduce job/tree --conf job/job.xml";
const HISTORIES: [&str; 2] = ["--history job/binary.jhist", "--history job/json.jhist"];

fn attempt(disk: u32, map_and_attempt: &str) -> String {
    format!("job/tree/disk{disk}/attempt_1798758784813_0001_m_{map_and_attempt}")
}

/// Hadoop leaves the order of one key's values open.
fn sorted(text: &str) -> Vec<String> {
    let mut lines: Vec<_> = text.lines().map(String::from).collect();
    lines.sort();
    lines
}

fn hadoops_result(sandbox: &Sandbox) -> Vec<String> {
    let parts = [sandbox.read("job/part-r-00000"), sandbox.read("job/part-r-00001")];
    sorted(&String::from_utf8(parts.concat()).unwrap())
}

#[test]
fn either_form_of_history_gives_hadoops_result_and_no_evidence_is_refused() {
    let sandbox = Sandbox::with_job("yarn-tree");
    sandbox.exits(REDUCE, 2, &["--history", "--trust-tree"]);
    for evidence in HISTORIES.into_iter().chain(["--trust-tree"]) {
        assert_eq!(sorted(&sandbox.ok(&format!("{REDUCE} {evidence}"))), hadoops_result(&sandbox));
    }
}

#[test]
fn a_later_attempt_that_did_not_succeed_is_not_read_served_or_inspected() {
    let sandbox = Sandbox::with_job("yarn-tree");
    let [failed, later] = ["000001_0", "000001_2"].map(|id| sandbox.path(attempt(3, id)));
    fs::rename(failed, later).unwrap();
    sandbox.write("job/tree/secret", "key");
    for history in HISTORIES {
        let (_server, address) = sandbox.serve(&format!("job/tree {history}"));
        for line in [
            format!("{REDUCE} {history}"),
            format!("{REDUCE} {history} --from {address}"),
            format!("inspect job/tree --conf job/job.xml --records {history}"),
        ] {
            assert_eq!(sorted(&sandbox.ok(&line)), hadoops_result(&sandbox), "{line}");
        }
    }
    sandbox.exits("inspect job/tree", 0, &["without --history"]);
}

#[test]
fn a_tree_that_lacks_a_successful_attempt_or_has_another_map_fails() {
    for (from, to, word) in [
        (attempt(2, "000001_1"), None, "m_000001_1"),
        (attempt(2, "000002_0"), None, "m_000002_0"),
        (attempt(3, "000001_0"), Some(attempt(3, "000003_0")), "only 3 maps"),
    ] {
        let sandbox = Sandbox::with_job("yarn-tree");
        fs::rename(sandbox.path(from), sandbox.path(to.unwrap_or("gone".into()))).unwrap();
        for history in HISTORIES {
            let types = "--key-type long --value-type text";
            sandbox.exits(&format!("reduce job/tree {types} {history} --output out"), 1, &[word]);
            assert_eq!(sandbox.list("out"), [""; 0]);
        }
    }
}

#[test]
fn a_history_that_is_cut_short_serves_only_if_every_map_had_succeeded() {
    let sandbox = Sandbox::with_job("yarn-tree");
    for name in ["job/binary.jhist", "job/json.jhist"] {
        let whole = sandbox.read(name);
        let at = |text: &[u8]| memchr::memmem::find(&whole, text).unwrap();
        sandbox.write("cut", &whole[..at(b"0001_r_000001_0")]);
        assert_eq!(
            sorted(&sandbox.ok(&format!("{REDUCE} --history cut"))),
            hadoops_result(&sandbox)
        );
        sandbox.write("cut", &whole[..at(b"m_000001_1")]);
        sandbox.exits(&format!("{REDUCE} --history cut"), 2, &["no attempt of map"]);
    }
    sandbox.exits(&format!("{REDUCE} --history job/job.xml"), 2, &["not a .jhist"]);
}

#[test]
fn a_history_must_agree_with_the_settings_and_with_job_json() {
    let sandbox = Sandbox::with_job("yarn-tree");
    let reduce = "reduce job/tree --key-type long --reducer count --history job/binary.jhist";
    sandbox.exits(&format!("{reduce} -D mapreduce.job.maps=2"), 2, &["2 in -D", "3 in --history"]);
    sandbox.exits(&format!("{reduce} -D mapreduce.job.reduces=1"), 2, &["2 in --history"]);
    sandbox.exits(&format!("{reduce} --job job_1_0001"), 2, &["not job_1_0001"]);

    let maps = ["0_0", "1_0", "2_0"].map(|id| format!("attempt_1798758784813_0001_m_00000{id}"));
    let manifest = serde_json::json!({
        "job_id": "job_1798758784813_0001", "user": "u", "partitions": 2, "maps": maps,
    });
    sandbox.write("job/tree/job.json", manifest.to_string());
    sandbox.exits(reduce, 2, &["m_000001_0", "did not succeed"]);
}
