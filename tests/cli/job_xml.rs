//! `--conf` is read as Hadoop's `Configuration` reads it.

use crate::support::{Sandbox, succeeds};

fn with_one_record(sandbox: Sandbox) -> Sandbox {
    sandbox.write("lines", "a\t1\n");
    sandbox.ok("pack lines --out one");
    sandbox
}

#[test]
fn each_file_gives_the_properties_that_hadoop_read_from_it() {
    use ringmerge::job::{Overrides, Properties};

    let sandbox = Sandbox::with_job("configuration");
    let expected = sandbox.json("job/expected.json");
    assert!(expected.as_object().unwrap().len() >= 11);
    for (name, expected) in expected.as_object().unwrap() {
        let conf = Some(sandbox.path("job").join(name));
        let properties = Overrides { conf, ..Overrides::default() }.apply(Properties::default());
        let mut found = properties.unwrap().expanded().unwrap();
        found.remove("mapred.textoutputformat.separator");
        assert_eq!(&serde_json::json!(found), expected, "{name}");
    }
}

#[test]
fn a_reducer_sees_a_setting_that_names_itself_as_it_was_written() {
    let sandbox = with_one_record(Sandbox::with_job("configuration"));
    let mut command = sandbox.command("reduce one --conf job/variables.xml");
    let printed = succeeds(command.args(["--pipe", "sh -c 'cat >/dev/null; printenv itself'"]));
    assert_eq!(printed, "${itself}\t\n");
}

#[test]
fn hexadecimal_counts_and_unknown_booleans_mean_what_they_do_to_hadoop() {
    let sandbox = with_one_record(Sandbox::new());
    sandbox.write(
        "job.xml",
        "<configuration><property name='mapreduce.job.reduces' value=' 0x1 '/>
         <property name='mapreduce.map.output.compress' value='yes'/></configuration>",
    );
    assert_eq!(sandbox.ok("reduce one --conf job.xml"), "a\t1\n");
}

#[test]
fn only_a_jobs_own_file_implies_hadoops_default_classes() {
    let sandbox = Sandbox::with_job("yarn-tree");
    assert!(sandbox.ok("reduce job/tree --trust-tree --conf job/job.xml").contains("\n12\tdog\n"));
    sandbox.write("site.xml", "<configuration><property name='a' value='1'/></configuration>");
    sandbox.exits("reduce job/tree --trust-tree --conf site.xml", 2, &["--key-type"]);
}

#[test]
fn what_cannot_be_read_as_hadoop_would_is_refused() {
    let sandbox = with_one_record(Sandbox::new());
    let in_root = |body: &str| format!("<configuration>{body}</configuration>");
    for (xml, word) in [
        (in_root("<include href='absent.xml'/>"), "absent.xml"),
        (in_root("<include href='job.xml'/>"), "cycle"),
        (in_root("<include href='http://127.0.0.1:1/a.xml'><fallback/></include>"), "only local"),
        (format!("<!DOCTYPE c [<!ENTITY e SYSTEM 'more.xml'>]>{}", in_root("&e;")), "external"),
        (in_root(&"<a>".repeat(100_000)), "nested"),
        ("<configuration><property name='a' value='1'/>".into(), "well-formed"),
        ("<project/>".into(), "<configuration>"),
    ] {
        sandbox.write("job.xml", xml);
        sandbox.exits("reduce one --conf job.xml", 2, &["--conf job.xml", word]);
    }
}
