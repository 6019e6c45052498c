//! The files that describe a job or a benchmark: `job.json`, `job.xml`, a `.jhist` and a baseline.
//! Each is read or refused, within the least budget.
#![no_main]

use std::sync::LazyLock;

use ringmerge::bench::baseline::Baseline;
use ringmerge::job::{JobDir, Overrides};

static DIR: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let file = DIR.path().join("job.json");
    std::fs::write(&file, data).unwrap();
    for (conf, history) in [(None, None), (Some(file.clone()), None), (None, Some(file.clone()))] {
        let dir = if conf.is_some() { &*file.with_file_name("tree") } else { DIR.path() };
        std::fs::create_dir_all(dir).unwrap();
        let memory_bytes = Some(16 << 20);
        let _ =
            JobDir::open(dir, &Overrides { conf, history, memory_bytes, ..Overrides::default() });
    }
    let _ = Baseline::read(&file);
});
