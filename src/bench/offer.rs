//! The *offer* is what a benchmark's server tells its client: the job, and the totals that a reduce must find in it.
//!
//! The offer is sent as an extra map output with one record. So it needs no port or protocol of its
//! own, and it is signed and checksummed like any other map output.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::workload::Shape;
use crate::format::{Codec, MapOutputWriter};
use crate::job::digest::Totals;
use crate::job::runner::{JobPlan, Tuning, Work};
use crate::job::set;
use crate::job::units::MIB;
use crate::job::{JobDir, MANIFEST_FILE, Overrides, SECRET_FILE};
use crate::serve::MapFiles;
use crate::{Job, Node, Order, Shuffle, Source};

/// Every workload is served under this id, so that a client needs only the token.
pub const JOB_ID: &str = "job_bench";
pub const MAP_ID: &str = "offer";

#[derive(Clone, Serialize, Deserialize)]
pub struct Offer {
    pub shape: Shape,
    /// The text of `job.json`.
    pub manifest: String,
    /// The totals of each partition, as the generator counted them.
    pub totals: Vec<Totals>,
    /// The server's throughput to a client on the same machine.
    pub loopback_bytes_per_s: f64,
    pub rate_limit_bytes_per_s: Option<u64>,
}

impl Offer {
    pub fn files(dir: &Path) -> MapFiles {
        MapFiles { data: dir.join("offer.out"), index: dir.join("offer.out.index") }
    }

    pub fn write(&self, dir: &Path) -> Result<()> {
        let mut writer = MapOutputWriter::new(Vec::new(), Codec::None);
        writer.append(&[], &serde_json::to_vec(self)?)?;
        writer.end_partition()?;
        let ((data, index), files) = (writer.finish()?, Self::files(dir));
        fs::write(files.data, data)
            .and_then(|()| fs::write(files.index, index))
            .with_context(|| format!("writing in {}", dir.display()))
    }

    pub fn fetch(address: &str, token: &str, tuning: &Tuning) -> Result<Self> {
        let fetch = || -> Result<Self> {
            // A record may be an eighth of the budget, and a million maps' ids are 50 MiB.
            let node = Node::builder().memory(1024 * MIB).threads(1).scratch_limit(0).start()?;
            let shuffle = Shuffle::new(JOB_ID, 0, token.as_bytes()).retry_for(Duration::ZERO);
            let shuffle = set(shuffle, tuning.read_timeout, Shuffle::read_timeout);
            let (inputs, mut groups) = node.reduce(&Job::new(Order::raw()).shuffle(shuffle), 1)?;
            inputs.add(0, Source::shuffle(address, MAP_ID))?;
            let record =
                groups.next_record()?.context("its description of the workload is empty")?;
            serde_json::from_slice(record.value).context(
                "cannot parse its workload; run the same version of ringmerge at both ends",
            )
        };
        fetch().with_context(|| format!("no workload from {address} (see --from, --token)"))
    }

    /// Plans a reduce of the offered job.
    pub fn plan(&self, token: &str, work: &Work) -> Result<JobPlan> {
        let dir = tempfile::tempdir()?;
        fs::write(dir.path().join(MANIFEST_FILE), &self.manifest)?;
        fs::write(dir.path().join(SECRET_FILE), token)?;
        let mut job = JobDir::open(dir.path(), &Overrides::default())?;
        job.id = JOB_ID.into();
        ensure!(
            job.partitions()? as usize == self.totals.len(),
            "the server's workload has inconsistent partition counts"
        );
        JobPlan::new(job, work)
    }
}
