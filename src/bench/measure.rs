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
use super::noise::{Sample, Spread};
use super::report::{Measurement, Run};
use super::subject::Subject;
use super::sweep::Swept;
use super::verdict::{self, Figures};
use super::workload::{Shape, name_of};
use crate::job::digest::Totals;
use crate::job::interrupt::Interrupt;
use crate::job::runner::{self, Observer, PartitionReport, Tuning};
use crate::job::{parallel, units};
use crate::{Node, Snapshot};

const HUGE_PAGES_PERIOD: Duration = Duration::from_millis(50);

/// Everything that is needed to measure one point of a sweep.
pub struct Point<'a> {
    pub swept: Swept,
    pub tuning: Tuning,
    pub subject: Subject,
    pub limits: Limits,
    /// The CPU clock of a server on this machine.
    pub server: Option<ClockId>,
    pub observer: Arc<dyn Observer>,
    pub interrupt: &'a Interrupt,
}

/// A point that has been warmed up, and is ready for timed runs.
pub struct Trial<'a> {
    point: Point<'a>,
    node: Arc<Node>,
    /// The warm-up's partition reports, which each timed run must match.
    checked: Vec<PartitionReport>,
    huge_page_bytes: Option<u64>,
    /// `None` if the peak could not be reset after the probes.
    peak_rss_bytes: Option<u64>,
    /// The counters before the first timed run. `last` has those after the latest run.
    first: Neighbours,
    last: (Snapshot, Neighbours),
    runs: Vec<(Run, Figures)>,
    confinement: Confinement,
}

/// Restores this thread's affinity when dropped. `warm_up` sets it, as the engine does not pin the reducer's thread.
struct Confinement {
    /// The cores that the thread had before.
    allowed: Vec<usize>,
}

/// A reading of the CPU time that is spent outside this process.
#[derive(Clone, Copy)]
struct Neighbours {
    at: Instant,
    server_cpu_s: f64,
    /// The CPU time of the Streaming reducers that have ended.
    pipe_cpu_s: f64,
    idle_s: Option<f64>,
}

impl<'a> Point<'a> {
    /// Runs the point once, untimed, and checks its result in full.
    pub fn warm_up(mut self) -> Result<Trial<'a>> {
        self.tuning = self.subject.with_defaults(self.tuning);
        let confinement = Confinement { allowed: machine::allowed_cores()? };
        if let Some(cores) = &self.tuning.resources.cores {
            machine::run_on(&cores.0)?;
        }

        let node = self.subject.start_node(&self.tuning)?;
        let mut huge_page_bytes = machine::huge_page_bytes();
        let sample = || huge_page_bytes = huge_page_bytes.max(machine::huge_page_bytes());
        self.subject.set_digests(true);
        let report = parallel::sampling(HUGE_PAGES_PERIOD, sample, || self.run(&node));
        self.subject.set_digests(false);
        drop(node);
        let checked = partitions(&report?)?;
        if let Some(offer) = self.subject.offers.first() {
            check_digests(&checked, &offer.totals)?;
        }

        let peak_rss_bytes = machine::reset_peak_rss().then_some(0);
        let node = Arc::new(self.subject.start_node(&self.tuning)?);
        let first = Neighbours::now(self.server, &confinement.allowed)?;
        Ok(Trial {
            last: (node.snapshot(), first),
            point: self,
            node,
            checked,
            huge_page_bytes,
            peak_rss_bytes,
            first,
            runs: Vec::new(),
            confinement,
        })
    }

    fn run(&self, node: &Node) -> Result<runner::Report> {
        self.subject.run(&self.tuning, node, Arc::clone(&self.observer), self.interrupt)
    }
}

impl Trial<'_> {
    pub fn node(&self) -> Arc<Node> {
        Arc::clone(&self.node)
    }

    /// Does one timed run. Pass its report to [`Self::record`] to have it checked and counted.
    pub fn run(&self) -> Result<runner::Report> {
        self.point.run(&self.node)
    }

    /// Checks a run's result, and returns the number of runs so far.
    pub fn record(&mut self, report: runner::Report) -> Result<usize> {
        check_counts(&partitions(&report)?, &self.checked)?;
        let (engine_before, before) = &self.last;
        let now = Neighbours::now(self.point.server, &self.confinement.allowed)?;
        let figures = Figures {
            cpu_s: report.cpu_s,
            pipe_cpu_s: now.pipe_cpu_s - before.pipe_cpu_s,
            server_cpu_s: now.server_cpu_s - before.server_cpu_s,
            ..Figures::between(engine_before, &report.node, &self.point.limits)
        };
        let run = Run { cpu_s: figures.cpu_s + figures.pipe_cpu_s, ..Run::of(&report) };
        self.runs.push((run, figures));
        self.peak_rss_bytes = self.peak_rss_bytes.and(Some(report.peak_rss_bytes));
        self.last = (report.node, now);
        Ok(self.runs.len())
    }

    /// The wall times of the runs so far. At least one run must have been recorded.
    pub fn times(&self) -> Sample {
        Sample::of(self.runs.iter().map(|(run, _)| run.wall_s))
    }

    /// The mean number of cores that other processes kept busy during the runs.
    fn other_cores(&self) -> Option<f64> {
        let (before, (_, after)) = (&self.first, &self.last);
        let ours = self.runs.iter().map(|(_, run)| run.cpu_s + run.pipe_cpu_s + run.server_cpu_s);
        let not_others_s = after.idle_s? - before.idle_s? + ours.sum::<f64>();
        let cores = self.confinement.allowed.len() as f64;
        Some((cores - not_others_s / (after.at - before.at).as_secs_f64()).max(0.0))
    }

    /// Returns `None` if no run was recorded.
    pub fn finish(self) -> Result<Option<Measurement>> {
        if self.runs.is_empty() {
            return Ok(None);
        }
        let (times, other_cores) = (self.times(), self.other_cores());
        let shares_cores = machine::allowed_cores()? == self.confinement.allowed;
        let Self { point, checked, last: (engine, _), runs, .. } = self;
        let Point { swept, tuning, subject, limits, server, .. } = point;
        let sum = |figure: fn(&PartitionReport) -> u64| checked.iter().map(figure).sum::<u64>();
        let (records, bytes) = (sum(|each| each.records), sum(|each| each.bytes));
        let shuffle_bytes = sum(|each| each.shuffle_bytes);

        // Means would not add up to the median time, so the parts are those of the median run.
        let distance = |(run, _): &&(Run, Figures)| (run.wall_s - times.median()).abs();
        let (_, median_run) =
            runs.iter().min_by(|a, b| distance(a).total_cmp(&distance(b))).expect("there is one");
        let figures = Figures {
            wall_s: times.median(),
            server_cpu_s: if shares_cores { median_run.server_cpu_s } else { 0.0 },
            cores: units::available_cores(),
            other_cores: other_cores.filter(|_| shares_cores).unwrap_or(0.0),
            is_loopback: server.is_some(),
            is_sort: subject.is_sort(),
            is_generated: !subject.offers.is_empty(),
            shuffle_bytes: shuffle_bytes as f64,
            bytes: bytes as f64,
            ..median_run.clone()
        };
        let cpu_parts = figures.cpu_parts();
        let spread =
            |figure: fn(&Run) -> f64| Sample::of(runs.iter().map(|(run, _)| figure(run))).spread();
        Ok(Some(Measurement {
            swept,
            workload: match subject.shape.source {
                Some(_) => Shape { bytes, ..subject.shape },
                None => subject.shape,
            },
            reducer: subject.reducer,
            limits,
            bytes_per_s: bytes as f64 / times.median(),
            records_per_s: records as f64 / times.median(),
            wall_s: times.spread(),
            noise: times.noise(),
            shuffle_s: spread(|run| run.shuffle_s),
            cpu_s: Spread {
                median: cpu_parts.iter().map(|part| part.cpu_s).sum(),
                ..spread(|run| run.cpu_s)
            },
            cpu_parts,
            server_cpu_s: server.map(|_| median_run.server_cpu_s),
            other_cores,
            peak_rss_bytes: self.peak_rss_bytes,
            huge_page_bytes: self.huge_page_bytes,
            records,
            groups: sum(|partition| partition.groups),
            bytes,
            shuffle_bytes,
            verdict: verdict::judge(&figures),
            change: None,
            merge_factor: tuning.resources.merge_factor,
            one_pass: tuning.one_pass.map(name_of).unwrap_or_default(),
            placement: engine.threads.iter().map(Placement::of).collect(),
            engine,
            runs: runs.into_iter().map(|(run, _)| run).collect(),
            checked,
            traffic: Vec::new(),
        }))
    }
}

impl Drop for Confinement {
    fn drop(&mut self) {
        // This fails only if those cores are no longer available, and then the next point reports it.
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

/// Checks that the reducer got each generated record once, in key order and grouped by key.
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

/// Checks a timed run's counts against the warm-up's. A reduce always keeps these counts, so this adds no work to it.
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
