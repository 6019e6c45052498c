//! Turns the engine's errors into Java exceptions. Their messages name Hadoop's and the plugin's
//! settings, since a job's owner cannot change the library's.

use ringmerge::{Damage, Error};

const GENERAL: &str = "java/io/IOException";
const UNSORTED: &str = "ringmerge/hadoop/Engine$UnsortedException";
const DAMAGED: &str = "ringmerge/hadoop/Engine$DamagedException";

/// The Java class to throw, and its message.
pub fn describe(error: &anyhow::Error) -> (&'static str, String) {
    let message = match error.downcast_ref() {
        Some(Error::Unsorted { map, previous, key }) => {
            return (UNSORTED, format!("map {map} is not sorted: {previous} comes before {key}"));
        }
        Some(Error::Damaged { damage: Damage::Checksum, .. }) => {
            return (DAMAGED, error.to_string());
        }
        Some(Error::WrongKeyType { map, key, expected }) => format!(
            "map {map}: the key {key} is not a serialized {expected}; check ringmerge.key.order"
        ),
        Some(Error::KeyTooLarge { map, size_bytes, limit_bytes }) => format!(
            "map {map}: a key of {size_bytes} bytes is over the engine's limit of {limit_bytes}; \
             if this job always has such keys, set ringmerge.native.attempts=0"
        ),
        Some(Error::RecordTooLarge { map, size_bytes, limit_bytes }) => format!(
            "map {map}: a record of {size_bytes} bytes is over the engine's limit of \
             {limit_bytes}, an eighth of its memory; lower -Xmx or raise ringmerge.memory"
        ),
        Some(Error::CodecTooLarge { map, size_bytes, limit_bytes }) => format!(
            "map {map}: decompressing it takes {size_bytes} bytes and the engine has \
             {limit_bytes} for that; lower -Xmx or raise ringmerge.memory"
        ),
        Some(Error::Panicked(problem)) => problem.clone(),
        Some(Error::Scratch { dir, cause }) => {
            format!("scratch in {} (mapreduce.cluster.local.dir): {cause}", dir.display())
        }
        _ => format!("{error:#}"),
    };
    (GENERAL, message)
}
