//! Measures one point of a sweep: a warm-up that is checked in full, then the timed runs.
//!
//! Invariant: a run with a wrong result gives an error and no figures. The timed runs share a node
//! that has done nothing else, so its counters are their totals.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::time::ClockId;

use super::limits::Limits;
use super::machine::{self, Placement};
use super::offer::Offer;
use super::report::{Measurement, Run, Spread};
use super::sweep::Point;
use super::verdict::{self, Figures};
use crate::Node;
use crate::job::digest::Totals;
use crate::job::interrupt::Interrupt;
use crate::job::runner::{self, Observer, PartitionReport, Passes, Plan, Tuning, run_plan};
use crate::job::{parallel, units};

const HUGE_PAGES_PERIOD: Duration = Duration::from_millis(50);

/// What every point of a sweep shares.
pub struct Bench<'a> {
    pub plan: Plan,
    pub offer: &'a Offer,
    pub limits: &'a Limits,
    /// The CPU clock of a server on this machine.
    pub server: Option<ClockId>,
    pub observer: Arc<dyn Observer>,
    pub interrupt: &'a Interrupt,
}

/// A point that has been warmed up, and takes timed runs.
pub struct Trial<'a> {
    bench: &'a Bench<'a>,
    point: Point,
    node: Arc<Node>,
    /// The warm-up's partitions.
    checked: Vec<PartitionReport>,
    huge_page_bytes: Option<u64>,
    has_own_peak: bool,
    before: Neighbours,
    runs: Vec<Run>,
    /// The last run's report, and the CPU times at its end.
    last: Option<(runner::Report, Neighbours)>,
    confinement: Confinement,
}

/// Keeps this thread on a point's cores. The engine pins its stages, but not the reducer.
struct Confinement {
    /// The cores that the thread had before.
    allowed: Vec<usize>,
}

/// CPU time outside this process.
struct Neighbours {
    at: Instant,
    server_cpu_s: f64,
    /// Of the Streaming reducers that have ended.
    pipe_cpu_s: f64,
    idle_s: Option<f64>,
}

impl Bench<'_> {
    /// Runs the point once, untimed, and checks its result in full.
    pub fn warm_up(&mut self, mut point: Point) -> Result<Trial<'_>> {
        let tuning = &mut point.tuning;
        // The benchmark is there to measure the disk too.
        tuning.one_pass.get_or_insert(Passes::Never);
        tuning.resources.memory.get_or_insert(self.offer.shape.default_memory_bytes);
        let confinement = Confinement { allowed: machine::allowed_cores()? };
        if let Some(cores) = &tuning.resources.cores {
            machine::run_on(&cores.0)?;
        }

        let node = tuning.start_node(&self.plan)?;
        let mut huge_page_bytes = machine::huge_page_bytes();
        let sample = || huge_page_bytes = huge_page_bytes.max(machine::huge_page_bytes());
        self.plan.digest = true;
        let report = parallel::sampling(HUGE_PAGES_PERIOD, sample, || self.run(tuning, &node));
        self.plan.digest = false;
        drop(node);
        let checked = partitions(&report?)?;
        check_digests(&checked, &self.offer.totals)?;

        Ok(Trial {
            has_own_peak: machine::reset_peak_rss(),
            node: Arc::new(tuning.start_node(&self.plan)?),
            before: Neighbours::now(self.server, &confinement.allowed)?,
            bench: self,
            point,
            checked,
            huge_page_bytes,
            runs: Vec::new(),
            last: None,
            confinement,
        })
    }

    fn run(&self, tuning: &Tuning, node: &Node) -> Result<runner::Report> {
        let observer = Arc::clone(&self.observer);
        run_plan(&self.plan, tuning, node, Box::new(io::sink()), observer, self.interrupt)
    }
}

impl Trial<'_> {
    pub fn node(&self) -> Arc<Node> {
        Arc::clone(&self.node)
    }

    /// One timed run, and nothing else. It counts once it is given to [`Self::record`].
    pub fn run(&self) -> Result<runner::Report> {
        self.bench.run(&self.point.tuning, &self.node)
    }

    /// Checks a run's result, and returns the number of runs so far.
    pub fn record(&mut self, report: runner::Report) -> Result<usize> {
        check_counts(&partitions(&report)?, &self.checked)?;
        self.runs.push(Run::of(&report));
        self.last = Some((report, Neighbours::now(self.bench.server, &self.confinement.allowed)?));
        Ok(self.runs.len())
    }

    /// Returns `None` if no run was recorded.
    pub fn finish(self) -> Result<Option<Measurement>> {
        let Self { bench, point, checked, huge_page_bytes, has_own_peak, before, runs, .. } = self;
        let (Point { swept, tuning }, allowed) = (point, &self.confinement.allowed[..]);
        let Some((last, after)) = self.last else {
            return Ok(None);
        };
        let (engine, count) = (last.node, runs.len() as f64);
        let total = |figure: fn(&Run) -> f64| runs.iter().map(figure).sum::<f64>();
        let sum = |figure: fn(&PartitionReport) -> u64| checked.iter().map(figure).sum::<u64>();
        let server_cpu_s = after.server_cpu_s - before.server_cpu_s;
        let cpu_s = total(|run| run.cpu_s) + after.pipe_cpu_s - before.pipe_cpu_s;
        let elapsed_s = (after.at - before.at).as_secs_f64();
        let other_cores = after.idle_s.zip(before.idle_s).map(|(after, before)| {
            let ours_s = after - before + server_cpu_s + cpu_s;
            (allowed.len() as f64 - ours_s / elapsed_s).max(0.0)
        });
        let shares_cores = machine::allowed_cores()? == allowed;
        let wall_s = Spread::of(runs.iter().map(|run| run.wall_s));
        let (records, bytes) =
            (sum(|partition| partition.records), sum(|partition| partition.bytes));
        let shuffle_bytes = sum(|partition| partition.shuffle_bytes);
        let verdict = verdict::judge(&Figures {
            wall_s: total(|run| run.wall_s) / count,
            cpu_s: cpu_s / count,
            server_cpu_s: if shares_cores { server_cpu_s / count } else { 0.0 },
            cores: units::available_cores(),
            other_cores: other_cores.filter(|_| shares_cores).unwrap_or(0.0),
            is_loopback: bench.server.is_some(),
            shuffle_bytes: shuffle_bytes as f64,
            bytes: bytes as f64,
            ..Figures::of(&engine, count, bench.limits, bench.offer)
        });
        Ok(Some(Measurement {
            swept,
            bytes_per_s: bytes as f64 / wall_s.median,
            records_per_s: records as f64 / wall_s.median,
            wall_s,
            shuffle_s: Spread::of(runs.iter().map(|run| run.shuffle_s)),
            cpu_s: Spread::of(runs.iter().map(|run| run.cpu_s)),
            server_cpu_s: bench.server.map(|_| server_cpu_s / count),
            other_cores,
            peak_rss_bytes: has_own_peak.then_some(last.peak_rss_bytes),
            huge_page_bytes,
            records,
            groups: sum(|partition| partition.groups),
            bytes,
            shuffle_bytes,
            verdict,
            merge_factor: tuning.resources.merge_factor,
            placement: engine.threads.iter().map(Placement::of).collect(),
            engine,
            runs,
            checked,
        }))
    }
}

impl Drop for Confinement {
    fn drop(&mut self) {
        // The thread has run on these cores before. If they are gone, the next point says so.
        let _ = machine::run_on(&self.allowed);
    }
}

impl Neighbours {
    fn now(server: Option<ClockId>, cores: &[usize]) -> Result<Self> {
        let server_cpu = server.map(ClockId::now).transpose()?.map(Duration::from);
        Ok(Self {
            at: Instant::now(),
            server_cpu_s: server_cpu.unwrap_or_default().as_secs_f64(),
            pipe_cpu_s: machine::children_cpu_s()?,
            idle_s: machine::idle_s(cores),
        })
    }
}

fn partitions(report: &runner::Report) -> io::Result<Vec<PartitionReport>> {
    report.partitions.iter().collect()
}

const WRONG: &str = "wrong result, which is a bug in ringmerge or a fault of this machine";

/// The reducer got the generator's records, each once, in key order and grouped by key.
fn check_digests(partitions: &[PartitionReport], generated: &[Totals]) -> Result<()> {
    ensure!(partitions.len() == generated.len(), "{WRONG}: partitions are missing");
    for (report, totals) in partitions.iter().zip(generated) {
        let PartitionReport { partition, records, bytes, misplaced, .. } = *report;
        let crc_sum = report.digests.as_ref().map(|digests| digests.records_crc_sum.clone());
        let found = (records, bytes, crc_sum.unwrap_or_default());
        let expected = (totals.records, totals.bytes, format!("{:016x}", totals.records_crc_sum));
        ensure!(
            found == expected,
            "{WRONG}: partition {partition} has the records, bytes and CRC sum {found:?}, not {expected:?}"
        );
        ensure!(
            misplaced == 0,
            "{WRONG}: partition {partition} has {misplaced} records out of order or in the wrong group"
        );
    }
    Ok(())
}

/// A timed run counts what `reduce` always counts, so this check costs it nothing.
fn check_counts(partitions: &[PartitionReport], checked: &[PartitionReport]) -> Result<()> {
    let counts = |report: &PartitionReport| (report.records, report.groups, report.bytes);
    ensure!(
        partitions.iter().map(counts).eq(checked.iter().map(counts)),
        "{WRONG}: a timed run's records, groups or bytes are not the warm-up's"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::digest::Digester;

    fn reduced(records: &[[&[u8]; 2]]) -> [PartitionReport; 1] {
        let mut digester = Digester::default();
        records.iter().for_each(|[key, value]| digester.add(key, value));
        [PartitionReport {
            records: records.len() as u64,
            bytes: records.concat().concat().len() as u64,
            digests: Some(digester.finish()),
            ..PartitionReport::default()
        }]
    }

    #[test]
    fn a_changed_lost_or_misplaced_record_fails_the_check() {
        let records: [[&[u8]; 2]; 2] = [[b"a", b"1"], [b"b", b"2"]];
        let mut totals = Totals::default();
        records.iter().for_each(|record| totals.add(record));
        assert!(check_digests(&reduced(&records), &[totals]).is_ok());

        let [right] = reduced(&records);
        let misplaced = [PartitionReport { misplaced: 1, ..right }];
        for wrong in [reduced(&[records[0], [b"b", b"3"]]), reduced(&records[..1]), misplaced] {
            assert!(check_digests(&wrong, &[totals]).is_err());
        }
        assert!(check_digests(&[], &[totals]).is_err());

        assert!(check_counts(&reduced(&records), &reduced(&records)).is_ok());
        assert!(check_counts(&reduced(&records[..1]), &reduced(&records)).is_err());
    }
}
