//! One task's reduce, on a node of its own. Dropping it ends every thread and frees all memory.

use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::Result;
use ringmerge::{Inputs, Node};

use crate::pump::Pump;
use crate::settings::Settings;

pub struct Reduce {
    pub pump: Pump,
    pub inputs: Inputs,
    pub partition: u32,
    /// The attempt, the host and the problem of each failed fetch. Java drains this while it fetches.
    pub failures: Receiver<[String; 3]>,
    /// The maps that have arrived, drained likewise.
    pub fetched: Receiver<u32>,
    /// Last, so that it is dropped last.
    pub node: Node,
}

impl Reduce {
    pub fn start(settings: Settings) -> Result<Self> {
        let Settings { node, job, shuffle, maps, partition } = settings;
        let ((report, failures), (announce, fetched)) = (mpsc::channel(), mpsc::channel());
        // Java decides when to give up. Nobody listens to either channel once the task has ended.
        let shuffle = shuffle
            .maps_can_rerun(true)
            .retry_for(Duration::MAX)
            .on_failure(move |failure| {
                let _ =
                    report.send([failure.attempt, failure.host, failure.problem].map(String::from));
            })
            .on_fetched(move |map| {
                let _ = announce.send(map);
            });
        let node = node.start()?;
        let (inputs, groups) = node.reduce(&job.shuffle(shuffle), maps)?;
        Ok(Self { pump: Pump::start(groups)?, inputs, partition, failures, fetched, node })
    }
}
