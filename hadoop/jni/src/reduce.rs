//! One task's reduce, on a node of its own. Dropping it ends every thread and frees all memory.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::Result;
use ringmerge::{Control, Inputs, Job, Node};

use crate::hosts::Hosts;
use crate::reader::Reader;
use crate::settings::Settings;

pub struct Reduce {
    pub reader: Reader,
    pub control: Control,
    pub inputs: Inputs,
    pub partition: u32,
    /// The attempt, the host and the problem of each failed fetch. Java drains this while it fetches.
    pub failures: Receiver<[String; 3]>,
    /// The numbers of the maps that have been fetched. Java drains this too.
    pub fetched: Receiver<u32>,
    pub hosts: Arc<Hosts>,
    /// Declared after the reduce's handles, so that it is dropped after them.
    pub node: Node,
    /// Declared last, so that the job outlives the node's threads and its JNI references are
    /// released on a Java thread.
    _job: Job,
}

impl Reduce {
    pub fn start(settings: Settings) -> Result<Self> {
        let Settings { node, job, shuffle, maps, partition, is_order_foreign } = settings;
        let hosts = Arc::<Hosts>::default();
        let sums = Arc::clone(&hosts);
        let ((report, failures), (announce, fetched)) = (mpsc::channel(), mpsc::channel());
        // Retry forever, since Java decides when to give up. A send on either channel fails only
        // after the task has ended.
        let shuffle = shuffle
            .maps_can_rerun(true)
            .retry_for(Duration::MAX)
            .on_failure(move |failure| {
                let _ =
                    report.send([failure.attempt, failure.host, failure.problem].map(String::from));
            })
            .on_transfer(move |host, bytes, time| sums.add(host, bytes, time))
            .on_fetched(move |map| {
                let _ = announce.send(map);
            });
        let (node, job) = (node.start()?, job.shuffle(shuffle));
        let (inputs, groups) = node.reduce(&job, maps)?;
        let (control, reader) = (groups.control(), Reader::new(groups, is_order_foreign));
        Ok(Self { reader, control, inputs, partition, failures, fetched, hosts, node, _job: job })
    }
}
