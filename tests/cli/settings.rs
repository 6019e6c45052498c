//! Where settings come from, and which are refused.

use serde_json::json;

use crate::support::Sandbox;

fn write_conf(sandbox: &Sandbox, properties: &[(&str, &str)]) {
    let element = |(name, value): &(_, _)| {
        format!("<property><name>{name}</name><value>{value}</value></property>\r\n")
    };
    let elements: String = properties.iter().map(element).collect();
    sandbox.write(
        "job.xml",
        format!("\u{feff}<?xml version=\"1.0\"?><configuration>{elements}</configuration>"),
    );
}

#[test]
fn flags_win_over_definitions_over_job_xml_over_job_json() {
    let sandbox = Sandbox::with_job("real-map-snappy");
    let expected = sandbox.ok("reduce job");
    sandbox.edit_manifest(|manifest| manifest["codec"] = json!("in.Json"));
    sandbox.exits("reduce job", 2, &["in.Json"]);
    write_conf(
        &sandbox,
        &[("mapreduce.map.output.compress.codec", "${where}.Xml"), ("where", "in")],
    );
    sandbox.exits("reduce job --conf job.xml", 2, &["in.Xml"]);
    let defined = "reduce job -Dmapred.map.output.compression.codec=in.Definition --conf job.xml";
    sandbox.exits(defined, 2, &["in.Definition"]);
    assert_eq!(sandbox.ok(&format!("{defined} --codec snappy")), expected);
}

#[test]
fn a_job_xml_alone_gives_the_jobs_own_output() {
    let sandbox = Sandbox::with_job("real-map-default");
    write_conf(
        &sandbox,
        &[
            ("mapred.output.key.class", "org.apache.hadoop.io.Text"),
            ("mapreduce.job.output.value.class", "org.apache.hadoop.io.IntWritable"),
            ("mapred.compress.map.output", "true"),
            ("mapreduce.job.reduce.class", "org.apache.hadoop.mapreduce.lib.reduce.IntSumReducer"),
            ("mapreduce.output.textoutputformat.separator", " "),
        ],
    );
    let expected = String::from_utf8(sandbox.read("job/sum-1.txt")).unwrap().replace('\t', " ");
    assert_eq!(
        sandbox.ok("reduce job/usercache --trust-tree --conf job.xml --partition 1"),
        expected
    );
}

#[test]
fn settings_that_cannot_be_honoured_are_refused_by_name() {
    let sandbox = Sandbox::with_job("key-text");
    for (flags, words) in [
        ("--key-type com.example.Pair", &["com.example.Pair", "text, bytes"][..]),
        ("--value-type lnog --reducer null", &["lnog"]),
        (
            "-D mapreduce.job.output.key.comparator.class=my.Order",
            &["my.Order", "KeyFieldBasedComparator"],
        ),
        ("-D mapred.output.value.groupfn.class=my.Groups", &["my.Groups"]),
        ("-D mapreduce.job.encrypted-intermediate-data=true", &["encrypted"]),
        (
            "-D mapreduce.shuffle.ssl.enabled=true --from 127.0.0.1:1",
            &["mapreduce.shuffle.ssl.enabled"],
        ),
        ("-D mapred.reducer.class=my.Reducer", &["my.Reducer", "--reducer"]),
        (
            "-D mapreduce.job.outputformat.class=my.Format --output out",
            &["my.Format", "--output-format"],
        ),
        ("-D mapreduce.map.output.compress=yes", &["true or false"]),
        ("--memory 512", &["did you mean 512m?"]),
        ("--partition 9", &["--partition 9"]),
        ("--from 127.0.0.1", &["HOST:PORT"]),
        ("--output-format sequence", &["--output"]),
        ("--report absent/report.json", &["absent/report.json"]),
        ("--conf job/job.json", &["--conf job/job.json"]),
    ] {
        sandbox.exits(&format!("reduce job {flags}"), 2, words);
    }
}

#[test]
fn values_of_an_unknown_class_pass_through_unless_they_must_be_printed() {
    let sandbox = Sandbox::with_job("key-text");
    let reduce = "reduce job --value-type com.example.Row";
    sandbox.exits(reduce, 2, &["com.example.Row"]);
    assert_eq!(
        sandbox.ok(&format!("{reduce} --reducer count")),
        sandbox.ok("reduce job --reducer count")
    );
    sandbox.ok(&format!("{reduce} --output out --output-format sequence"));
    assert!(
        sandbox
            .read("out/part-r-00000")
            .starts_with(b"SEQ\x06\x19org.apache.hadoop.io.Text\x0fcom.example.Row")
    );
}

#[test]
fn a_job_json_that_would_give_a_wrong_result_is_refused() {
    let refused = |change: fn(&mut serde_json::Value), status, word| {
        let sandbox = Sandbox::with_job("real-map-none");
        sandbox.edit_manifest(change);
        sandbox.exits("reduce job", status, &[word]);
    };
    refused(
        |manifest| manifest["maps"][1] = manifest["maps"][0].clone(),
        2,
        "one attempt of each map",
    );
    refused(|manifest| manifest["maps"][1] = json!("../elsewhere"), 2, "../elsewhere");
    refused(|manifest| manifest["user"] = json!("../.."), 2, "user");
    refused(|manifest| manifest["partitions"] = json!(1), 1, "has 2 partitions");
}

#[test]
fn the_old_api_groups_by_whole_keys_and_the_new_one_by_their_fields() {
    let sandbox = Sandbox::new();
    sandbox.write("lines", "a.x\t1\na.y\t2\nb.x\t4\n");
    sandbox.ok("pack lines --out job");
    let fields = "org.apache.hadoop.mapred.lib.KeyFieldBasedComparator \
        -D mapred.text.key.comparator.options=-k1,1 -D map.output.key.field.separator=.";
    for comparator in ["mapred.output.key.comparator.class", "mapred.output.value.groupfn.class"] {
        for (new_api, sums) in [(true, "a.x\t3\nb.x\t4\n"), (false, "a.x\t1\na.y\t2\nb.x\t4\n")] {
            let flags = format!("-D {comparator}={fields} -D mapred.reducer.new-api={new_api}");
            assert_eq!(
                sandbox.ok(&format!("reduce job --reducer sum --report report.json {flags}")),
                sums
            );
            assert_eq!(
                sandbox.json("report.json")["partitions"][0]["groups"],
                sums.lines().count()
            );
        }
    }
}

#[test]
fn completions_know_the_flags() {
    assert!(Sandbox::new().ok("completions bash").contains("--merge-factor"));
}

#[test]
fn no_source_overrides_anothers_count_of_maps_or_partitions() {
    let sandbox = Sandbox::with_job("real-map-none");
    sandbox.ok("reduce job -D mapreduce.job.maps=3 -D mapreduce.job.reduces=2");
    sandbox.exits("reduce job -D mapred.map.tasks=4", 2, &["3 in job.json", "4 in -D"]);
    sandbox.exits("inspect job -D mapreduce.job.reduces=1", 2, &["2 in job.json", "1 in -D"]);
    write_conf(&sandbox, &[("mapreduce.job.maps", "4")]);
    let tree = "reduce job/usercache --trust-tree --key-type text --conf job.xml";
    sandbox.exits(&format!("{tree} -D mapreduce.job.maps=3"), 2, &["4 in --conf", "3 in -D"]);
}

#[test]
fn the_jobs_own_new_api_sum_writes_the_last_key_of_a_group() {
    let sandbox = Sandbox::new();
    // Groups of one record, of a few, and of many chunks.
    let sizes = (0..3000).map(|group| if group % 1000 == 7 { 100_000 } else { 1 + group % 3 });
    let sizes = Vec::from_iter(sizes.enumerate());
    let key = |group: usize, member: usize| format!("{group:04}.{member:06}");
    let lines = sizes.iter().flat_map(|&(group, size)| {
        (0..size).map(move |member| format!("{}\t1\n", key(group, member)))
    });
    sandbox.write("lines", String::from_iter(lines));
    sandbox.ok("pack lines --out job");
    let reduce = "reduce job --memory 16m --threads 4 -D mapreduce.map.output.key.field.separator=. \
        -D mapreduce.partition.keycomparator.options=-k1,1 -D mapreduce.job.output.group.comparator.class=\
        org.apache.hadoop.mapreduce.lib.partition.KeyFieldBasedComparator \
        -D mapreduce.job.reduce.class=org.apache.hadoop.mapreduce.lib.reduce.IntSumReducer";
    for (flags, is_last) in [("", true), ("--digest", true), ("--reducer sum", false)] {
        let expected = sizes.iter().map(|&(group, size)| {
            format!("{}\t{size}\n", key(group, if is_last { size - 1 } else { 0 }))
        });
        assert!(sandbox.ok(&format!("{reduce} {flags}")) == String::from_iter(expected), "{flags}");
    }
}
