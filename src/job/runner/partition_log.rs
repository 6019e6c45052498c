//! Keeps the partitions' reports until the run ends. Those that do not fit in memory go to a file.

use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use parking_lot::Mutex;
use serde::ser::{Error, SerializeSeq};
use serde::{Serialize, Serializer};
use tempfile::SpooledTempFile;

use super::partition_report::{PartitionReport, Sums};

/// Room for some 4,000 partitions.
const MEMORY_BYTES_MAX: usize = 1 << 20;

pub struct PartitionLog {
    numbers: Range<u32>,
    state: Mutex<State>,
}

struct State {
    sums: Sums,
    /// Each report as JSON, in the order in which the partitions ended.
    file: SpooledTempFile,
    /// Where each partition's report starts. Empty if only the sums are kept.
    offsets: Vec<u64>,
}

impl PartitionLog {
    /// The most memory that a log of so many partitions takes.
    pub fn memory_bytes(partitions: usize) -> u64 {
        (MEMORY_BYTES_MAX + partitions * size_of::<u64>()) as u64
    }

    /// Without `keeps_each` it keeps only the sums, and lists no partition.
    pub(crate) fn new(numbers: Range<u32>, keeps_each: bool, scratch_dir: &Path) -> Self {
        let file = tempfile::spooled_tempfile_in(MEMORY_BYTES_MAX, scratch_dir);
        let offsets = vec![0; if keeps_each { numbers.len() } else { 0 }];
        Self { numbers, state: Mutex::new(State { sums: Sums::default(), file, offsets }) }
    }

    pub(crate) fn add(&self, report: &PartitionReport) -> io::Result<()> {
        let State { sums, file, offsets } = &mut *self.state.lock();
        sums.add(report);
        if let Some(offset) = offsets.get_mut((report.partition - self.numbers.start) as usize) {
            *offset = file.seek(SeekFrom::End(0))?;
            file.write_all(&serde_json::to_vec(&(report, report.misplaced))?)?;
        }
        Ok(())
    }

    pub fn sums(&self) -> Sums {
        self.state.lock().sums
    }

    /// The reports in partition order, once every partition has ended.
    pub fn iter(&self) -> impl Iterator<Item = io::Result<PartitionReport>> {
        let kept = self.state.lock().offsets.len();
        (0..kept).map(|position| {
            let State { file, offsets, .. } = &mut *self.state.lock();
            file.seek(SeekFrom::Start(offsets[position]))?;
            read_report(BufReader::with_capacity(1024, file))
        })
    }
}

fn read_report(input: impl Read) -> io::Result<PartitionReport> {
    let mut json = serde_json::Deserializer::from_reader(input);
    let (report, misplaced) = serde::Deserialize::deserialize(&mut json)?;
    Ok(PartitionReport { misplaced, ..report })
}

impl Serialize for PartitionLog {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut list = serializer.serialize_seq(None)?;
        for report in self.iter() {
            list.serialize_element(&report.map_err(S::Error::custom)?)?;
        }
        list.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_beyond_the_memory_come_back_from_the_file_in_order() {
        let log = PartitionLog::new(5..20_005, true, &std::env::temp_dir());
        for partition in (5..20_005).rev() {
            let (records, misplaced) = (2, partition.into());
            log.add(&PartitionReport { partition, records, misplaced, ..Default::default() })
                .unwrap();
        }
        assert!(log.state.lock().file.is_rolled());
        let read =
            log.iter().map(Result::unwrap).map(|report| (report.partition, report.misplaced));
        assert!(read.eq((5..20_005).map(|partition| (partition, partition.into()))));
        assert_eq!(log.sums().records, 40_000);
    }
}
