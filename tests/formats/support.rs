//! The fixtures, and records in their serialized form.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use ringmerge::format::{Codec, DecodeReader, Writable};
use serde_json::Value;

pub type Records = Vec<(Vec<u8>, Vec<u8>)>;

pub fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

pub fn json(path: PathBuf) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn strings(list: &Value) -> impl Iterator<Item = &str> {
    let items = list.as_array().unwrap().iter();
    items.map(|item| item.as_str().unwrap())
}

/// A job that Hadoop wrote, and its results.
#[derive(Clone)]
pub struct Fixture {
    pub dir: PathBuf,
    pub job: Value,
}

impl Fixture {
    pub fn all() -> Vec<Self> {
        let entries = fs::read_dir(fixtures()).unwrap();
        let dirs = entries.map(|entry| entry.unwrap().path());
        let open = |dir: PathBuf| Self { job: json(dir.join("job.json")), dir };
        let all: Vec<_> = dirs.filter(|dir| dir.join("job.json").exists()).map(open).collect();
        assert!(all.len() >= 30);
        all
    }

    /// A string of `job.json`; empty if it is null.
    pub fn field(&self, name: &str) -> &str {
        self.job[name].as_str().unwrap_or_default()
    }

    /// The directory of each map's `file.out`.
    pub fn maps(&self) -> Vec<PathBuf> {
        let (user, application) =
            (self.field("user"), self.field("job_id").replace("job", "application"));
        let outputs = self.dir.join(format!("usercache/{user}/appcache/{application}/output"));
        strings(&self.job["maps"]).map(|attempt| outputs.join(attempt)).collect()
    }

    /// Hadoop's result for each partition.
    pub fn expected(&self) -> Vec<Value> {
        let expected = json(self.dir.join("expected.json"));
        expected["partitions"].as_array().unwrap().clone()
    }
}

pub fn serialized(kind: Writable, payload: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    kind.serialize(payload, &mut out);
    out
}

pub fn text(payload: &str) -> Vec<u8> {
    serialized(Writable::Text, payload.as_bytes())
}

pub fn decoded(stored: &[u8], codec: Codec) -> Vec<u8> {
    decoded_within(stored, codec, Codec::BUFFER_BYTES)
}

/// Fails, as Hadoop does, on a chunk that is larger than the codec's buffer.
pub fn decoded_within(stored: &[u8], codec: Codec, buffer_bytes: usize) -> Vec<u8> {
    let state_bytes = codec.state_bytes(stored);
    let mut reader = DecodeReader::new(stored, codec, buffer_bytes, state_bytes).unwrap();
    let mut plain = Vec::new();
    reader.read_to_end(&mut plain).unwrap();
    plain
}
