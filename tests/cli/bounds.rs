//! Settings, files and reports stay inside the memory cap, and a partition's cost is its own.

use std::fs;

use serde_json::json;

use crate::support::{Sandbox, succeeds};

const CAP_BYTES: u64 = (16 + 32) << 20;

fn one_record() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("lines", "a\t1\n");
    sandbox.ok("pack lines --out job");
    sandbox
}

#[test]
fn a_job_xml_that_is_large_or_expands_needs_a_larger_budget() {
    let sandbox = one_record();
    let entity = format!("<!DOCTYPE c [<!ENTITY e '{}'>]>", "x".repeat(100_000));
    let references = "&e;".repeat(40);
    let properties: String =
        (0..30_000).map(|n| format!("<property name='{n}' value=''/>")).collect();
    for (head, body) in [
        (&*entity, format!("<property><name>a</name><value>{references}</value></property>")),
        (&*entity, format!("<property name='a' value='{references}'/>")),
        ("", properties),
        ("", format!("<!--{}-->", " ".repeat(3 << 20))),
    ] {
        sandbox.write("job.xml", format!("{head}<configuration>{body}</configuration>"));
        sandbox.exits("reduce job --conf job.xml --memory 16m", 2, &["job.xml", "raise --memory"]);
        assert_eq!(sandbox.ok("reduce job --conf job.xml --memory 256m"), "a\t1\n");
    }
    sandbox.exits("reduce job --conf /dev/zero --memory 16m", 2, &["raise --memory"]);
}

#[test]
fn variables_cannot_multiply_the_settings_past_the_budget() {
    let sandbox = one_record();
    let mut conf = json!({"large": "x".repeat(100_000)});
    (0..100).for_each(|n| conf[n.to_string()] = json!("${large}"));
    sandbox.edit_manifest(|manifest| manifest["conf"] = conf);
    sandbox.exits("reduce job --memory 16m --pipe cat", 2, &["raise --memory"]);
}

#[test]
fn job_json_may_list_any_number_of_maps_and_little_else() {
    let sandbox = one_record();
    sandbox.edit_manifest(|manifest| {
        let prefix = manifest["job_id"].as_str().unwrap().replace("job", "attempt");
        manifest["maps"] = (0..100_000).map(|map| format!("{prefix}_m_{map:06}_0")).collect();
    });
    sandbox.exits("reduce job --memory 16m", 1, &["m_000001_0", "No such file"]);
    sandbox.edit_manifest(|manifest| manifest["user"] = json!("x".repeat(3 << 20)));
    sandbox.exits("reduce job --memory 16m", 2, &["job.json", "raise --memory"]);
}

#[test]
fn a_history_event_that_claims_a_gigabyte_is_refused() {
    let sandbox = one_record();
    sandbox.write("history", b"Avro-Binary\n\"string\"\n\x80\x80\x80\x80\x08");
    sandbox.exits("reduce job --history history --memory 16m", 2, &["event 1", "raise --memory"]);
}

#[test]
fn counters_and_a_status_are_cut_to_hadoops_limits() {
    let sandbox = one_record();
    let long = "x".repeat(1000);
    let script = format!(
        "cat; echo reporter:status:{long} >&2
         for n in $(seq 200); do echo reporter:counter:{long},$n-{long},1 >&2; done"
    );
    sandbox.write("script", script);
    let pipe = format!("sh {}", sandbox.path("script").display());
    succeeds(sandbox.command("reduce job --report report.json").args(["--pipe", &pipe]));
    let partition = &sandbox.json("report.json")["partitions"][0];
    let counters = partition["counters"][&long[..128]].as_object().unwrap();
    assert_eq!(counters.len(), 120);
    assert!(counters.keys().all(|name| name.len() == 64));
    assert_eq!(partition["status"], long[..512]);
}

#[test]
fn many_partitions_fit_the_cap_and_read_each_index_about_once() {
    const PARTITIONS: usize = 6000;
    let sandbox = Sandbox::new();
    sandbox.ok(&format!("gen --out job --maps 2 --partitions {PARTITIONS} --bytes 100k"));
    // A shell's count of bytes read includes the children that it has waited for.
    let line = "$0 reduce job --memory 16m --reducer null --digest --report report.json
                grep rchar /proc/$$/io; true";
    let mut shell = std::process::Command::new("sh");
    shell.args(["-ec", line, env!("CARGO_BIN_EXE_ringmerge")]).current_dir(sandbox.path(""));
    let read_bytes: usize = succeeds(&mut shell)["rchar:".len()..].trim().parse().unwrap();
    assert!(read_bytes < 10_000 * PARTITIONS, "{read_bytes} bytes were read");

    let report = sandbox.json("report.json");
    let numbers =
        report["partitions"].as_array().unwrap().iter().map(|one| one["partition"].clone());
    assert!(numbers.eq((0..PARTITIONS).map(|number| json!(number))));
    assert!(report["peak_rss_bytes"].as_u64().unwrap() < CAP_BYTES);
}

#[test]
fn a_large_index_is_verified_beyond_the_entry_that_is_read() {
    let sandbox = Sandbox::new();
    sandbox.ok("gen --out job --maps 2 --partitions 1000 --bytes 100k");
    let (_server, address) = sandbox.serve("job");
    let local = "reduce job --partition 3 --retry-for 100ms";
    let served = format!("{local} --from {address}");
    assert_eq!(sandbox.ok(local), sandbox.ok(&served));

    let index = sandbox.map_outputs("job")[1].with_extension("out.index");
    let mut bytes = sandbox.read(&index);
    bytes[900 * 24 + 7] ^= 1;
    sandbox.write("changed", bytes);
    fs::rename(sandbox.path("changed"), index).unwrap();
    sandbox.exits(local, 1, &["m_000001_0", "checksum"]);
    sandbox.exits(&served, 1, &["m_000001_0"]);
}
