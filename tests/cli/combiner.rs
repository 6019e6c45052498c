//! `--combiner` never changes a result.

use crate::support::Sandbox;

#[test]
fn a_combiner_that_runs_on_spills_gives_the_same_sums_from_fewer_records() {
    let sandbox = Sandbox::new();
    sandbox.ok("gen --out job --workload wordcount --bytes 24m --maps 100");
    let (_server, address) = sandbox.serve("job");
    let reduce = "reduce job --reducer sum --scratch . --report";
    let plain = sandbox.ok(&format!("{reduce} plain.json --memory 256m"));
    let flags = format!("--memory 16m --combiner sum --from {address}");
    assert!(sandbox.ok(&format!("{reduce} combined.json {flags}")) == plain);

    let [plain, combined] = ["plain.json", "combined.json"].map(|name| sandbox.json(name));
    assert!(combined["scratch_bytes_written"].as_u64().unwrap() > 0);
    let records = |report: &serde_json::Value| report["partitions"][0]["records"].as_u64().unwrap();
    assert!(records(&combined) < records(&plain));
}

#[test]
fn a_combiner_is_refused_with_a_reducer_that_would_show_it() {
    let sandbox = Sandbox::with_job("real-map-none");
    for reducer in ["", "--reducer identity", "--reducer count", "--pipe cat"] {
        sandbox.exits(&format!("reduce job --combiner sum {reducer}"), 2, &["--reducer sum"]);
    }
}
