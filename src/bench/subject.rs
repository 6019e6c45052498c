//! What a benchmark runs: a generated workload, the user's own job, or a sort of the user's files.

use std::io;
use std::sync::Arc;

use anyhow::Result;

use super::offer::Offer;
use super::workload::{Shape, name_of};
use crate::job::JobDir;
use crate::job::error::usage;
use crate::job::interrupt::Interrupt;
use crate::job::runner::{self, JobPlan, Observer, Passes, Servers, Tuning, Work};
use crate::job::units::MIB;
use crate::{Node, lines};

/// The size that the probes assume for a job whose files are only on its servers.
const UNKNOWN_BYTES: u64 = 256 * MIB;

pub struct Subject {
    task: Task,
    /// For the user's own data, `shape.bytes` is the size of the files. The report replaces it with a run's count.
    pub shape: Shape,
    /// A built-in reducer's name, or the `--pipe` command.
    pub reducer: String,
    /// One for each server of a generated workload.
    pub offers: Vec<Offer>,
}

enum Task {
    Reduce(Box<JobPlan>),
    Sort(lines::Work),
}

impl Subject {
    /// `offers` has one offer for each host in `work.from`.
    pub fn generated(offers: Vec<Offer>, token: &str, mut work: Work) -> Result<Self> {
        let first = &offers[0];
        let content = |Offer { totals, shape, .. }: &Offer| {
            (totals.clone(), shape.maps, shape.skew, shape.codec.clone())
        };
        if let Some(other) = offers.iter().position(|offer| content(offer) != content(first)) {
            let [a, b] = [0, other].map(|index| &work.from[index]);
            return Err(usage!(
                "--from: {a} and {b} serve different workloads; give both the same flags"
            ));
        }
        work.reducer = work.reducer.or(Some(first.shape.reducer()?));
        let plan = first.plan(token, &Work { servers_gave_settings: true, ..discarding(&work) })?;
        Ok(Self::of_plan(plan, &work, first.shape.clone(), offers))
    }

    pub fn job(job: JobDir, work: &Work) -> Result<Self> {
        let sizes = job.maps.list.iter().map(|map| job.maps.files(map).data.metadata());
        let bytes = sizes.map(|file| file.map(|file| file.len())).sum::<io::Result<u64>>();
        let plan = JobPlan::new(job, &discarding(work))?;
        let shape = Shape {
            name: "job".into(),
            source: Some(plan.job.dir.display().to_string()),
            records: format!("records with {} keys", plan.records.key),
            bytes: bytes.unwrap_or(UNKNOWN_BYTES),
            maps: plan.job.maps.list.len() as u32,
            partitions: plan.partitions.numbers().len() as u32,
            codec: plan.records.codec.to_string(),
            ..Shape::default()
        };
        Ok(Self::of_plan(plan, work, shape, Vec::new()))
    }

    fn of_plan(plan: JobPlan, work: &Work, shape: Shape, offers: Vec<Offer>) -> Self {
        let reducer = work.pipe.clone().or(plan.reducer.name().map(name_of)).unwrap_or_default();
        Self { task: Task::Reduce(plan.into()), shape, reducer, offers }
    }

    /// `call` is the sort's flags and files, as the user wrote them.
    pub fn sort(work: lines::Work, call: String) -> Result<Self> {
        let files = &work.reading.files;
        if work.output.is_some() {
            return Err(usage!("-o: a benchmark discards the sorted lines"));
        }
        if files.iter().any(|path| path.as_os_str() == "-") {
            return Err(usage!("name the files to sort; a benchmark reads them many times"));
        }
        let size_of = |path: &std::path::PathBuf| match path.metadata() {
            Ok(file) if file.is_file() => Ok(file.len()),
            Ok(_) => Err(usage!(
                "{} is not a regular file; a benchmark reads its input many times",
                path.display()
            )),
            Err(error) => Err(usage!("{}: {error}", path.display())),
        };
        let shape = Shape {
            name: "sort".into(),
            source: Some(call),
            records: "lines".into(),
            bytes: files.iter().map(size_of).sum::<Result<_>>()?,
            maps: files.len() as u32,
            partitions: 1,
            codec: "none".into(),
            ..Shape::default()
        };
        let reducer = work.pipe.clone().or(work.reducer.map(name_of)).unwrap_or("identity".into());
        Ok(Self { task: Task::Sort(work), shape, reducer, offers: Vec::new() })
    }

    pub fn is_sort(&self) -> bool {
        matches!(self.task, Task::Sort(_))
    }

    pub fn servers(&self) -> Option<(&Servers, &JobDir)> {
        let Task::Reduce(plan) = &self.task else { return None };
        Some((plan.servers.as_ref()?, &plan.job))
    }

    /// Applies the defaults in which a benchmark differs from a plain run.
    pub fn with_defaults(&self, mut tuning: Tuning) -> Tuning {
        // One pass would bypass scratch, and the benchmark should measure the disk too.
        tuning.one_pass.get_or_insert(Passes::Never);
        let workloads = self.offers.first().map(|offer| offer.shape.default_memory_bytes);
        tuning.resources.memory = tuning.resources.memory.or(workloads);
        tuning
    }

    /// Turns the digests of a reduce's records on or off. A sort has none.
    pub fn set_digests(&mut self, takes_digests: bool) {
        if let Task::Reduce(plan) = &mut self.task {
            plan.digest = takes_digests;
        }
    }

    pub fn start_node(&self, tuning: &Tuning) -> Result<Node> {
        match &self.task {
            Task::Reduce(plan) => tuning.start_node(plan),
            Task::Sort(work) => sort_plan(work, tuning)?.start_node(),
        }
    }

    /// Runs the reduce or the sort once, and discards its output.
    pub fn run(
        &self,
        tuning: &Tuning,
        node: &Node,
        observer: Arc<dyn Observer>,
        interrupt: &Interrupt,
    ) -> Result<runner::Report> {
        let out = Box::new(io::sink());
        match &self.task {
            Task::Reduce(plan) => runner::run_plan(plan, tuning, node, out, observer, interrupt),
            Task::Sort(work) => {
                lines::run_plan(&sort_plan(work, tuning)?, node, out, observer, interrupt)
            }
        }
    }
}

fn discarding(work: &Work) -> Work {
    Work { discard: true, lists_partitions: true, ..work.clone() }
}

/// Makes a new plan for each run, because a plan tracks how much of its files has been read.
fn sort_plan(work: &lines::Work, tuning: &Tuning) -> Result<lines::SortPlan> {
    lines::SortPlan::new(lines::Verb::Sort, work, tuning.resources.clone())
}
