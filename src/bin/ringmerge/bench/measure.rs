//! Measures one point of a sweep: a warm-up that is checked in full, then the timed runs.
//!
//! Invariant: a run with a wrong result gives an error and no figures. The timed runs share a node
//! that has done nothing else, so its counters are their totals.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use ringmerge::Node;
use ringmerge::job::digest::Totals;
use ringmerge::job::interrupt::Interrupt;
use ringmerge::job::parallel;
use ringmerge::job::runner::{self, PartitionReport, Plan, Tuning, run_plan};
use ringmerge::job::units;

use super::Runs;
use super::limits::Limits;
use super::machine::{self, Placement};
use super::offer::Offer;
use super::perf::PerfControl;
use super::report::{Measurement, Run, Spread};
use super::series::{HistogramLog, Intervals, Reading};
use super::server::LocalServer;
use super::sweep::Point;
use super::verdict::{self, Figures};
use crate::reduce::Console;
use crate::trace::{self, Trace};

const HUGE_PAGES_PERIOD: Duration = Duration::from_millis(50);

/// What watches the timed runs, if the flags ask for it.
pub struct Instruments {
    pub trace: Option<Trace>,
    pub histograms: Option<HistogramLog>,
    pub perf: Option<PerfControl>,
}

pub struct Bench<'a> {
    pub plan: &'a mut Plan,
    pub offer: &'a Offer,
    pub limits: &'a Limits,
    /// `None` if it was started elsewhere.
    pub server: Option<&'a LocalServer>,
    pub runs: &'a Runs,
    pub instruments: &'a mut Instruments,
    pub status: ProgressBar,
    pub interrupt: &'a Interrupt,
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
    /// After a signal, gives the points that have at least one finished run, if there are any.
    pub fn measure_all(&mut self, points: Vec<Point>) -> Result<Vec<Measurement>> {
        let mut results = Vec::new();
        for point in points {
            match self.interrupt.check().and_then(|()| self.measure(point)) {
                Ok(measurement) => results.push(measurement),
                Err(_) if self.interrupt.check().is_err() && !results.is_empty() => break,
                Err(error) => return Err(error),
            }
        }
        Ok(results)
    }

    fn measure(&mut self, Point { swept, mut tuning }: Point) -> Result<Measurement> {
        tuning.memory.get_or_insert(self.offer.shape.default_memory_bytes);
        let allowed = machine::allowed_cores()?;
        // The engine pins its stages. A sweep over cores has to confine the reducer too.
        if let Some(cores) = &tuning.cores {
            machine::run_on(&cores.0)?;
        }
        let measurement = self.measure_here(swept, &tuning, &allowed);
        machine::run_on(&allowed)?;
        measurement
    }

    fn measure_here(
        &mut self,
        swept: BTreeMap<String, String>,
        tuning: &Tuning,
        allowed: &[usize],
    ) -> Result<Measurement> {
        let label: String = swept.iter().map(|(name, value)| format!("{name}={value} ")).collect();
        self.status.set_message(format!("{label}warm-up"));
        let (checked, huge_page_bytes) = self.warm_up(tuning)?;

        let has_own_peak = machine::reset_peak_rss();
        let node = tuning.start_node(self.plan)?;
        let before = Neighbours::now(self.server, allowed)?;
        let (runs, last, after) =
            self.watched_runs(&node, tuning, &checked, &swept, &label, allowed)?;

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
            is_loopback: self.server.is_some(),
            shuffle_bytes: shuffle_bytes as f64,
            bytes: bytes as f64,
            ..Figures::of(&engine, count, self.limits, self.offer)
        });
        Ok(Measurement {
            swept,
            bytes_per_s: bytes as f64 / wall_s.median,
            records_per_s: records as f64 / wall_s.median,
            wall_s,
            shuffle_s: Spread::of(runs.iter().map(|run| run.shuffle_s)),
            cpu_s: Spread::of(runs.iter().map(|run| run.cpu_s)),
            server_cpu_s: self.server.map(|_| server_cpu_s / count),
            other_cores,
            peak_rss_bytes: has_own_peak.then_some(last.peak_rss_bytes),
            huge_page_bytes,
            records,
            groups: sum(|partition| partition.groups),
            bytes,
            shuffle_bytes,
            verdict,
            merge_factor: tuning.merge_factor,
            placement: engine.threads.iter().map(Placement::of).collect(),
            engine,
            runs,
            checked,
        })
    }

    /// Returns its checked partitions, and the most memory that was in huge pages.
    fn warm_up(&mut self, tuning: &Tuning) -> Result<(Vec<PartitionReport>, Option<u64>)> {
        let node = tuning.start_node(self.plan)?;
        let mut huge_bytes = machine::huge_page_bytes();
        let sample = || huge_bytes = huge_bytes.max(machine::huge_page_bytes());
        self.plan.digest = true;
        let report = parallel::sampling(HUGE_PAGES_PERIOD, sample, || {
            run_plan(
                self.plan,
                tuning,
                &node,
                Box::new(io::sink()),
                Console::new(false),
                self.interrupt,
            )
        });
        self.plan.digest = false;
        let partitions = report?.partitions.iter().collect::<io::Result<Vec<_>>>()?;
        check_digests(&partitions, &self.offer.totals)?;
        Ok((partitions, huge_bytes))
    }

    /// The timed runs, under the instruments, with the last one's report and the CPU times at its
    /// end. After a signal they are the runs that had finished, if any had.
    fn watched_runs(
        &mut self,
        node: &Node,
        tuning: &Tuning,
        checked: &[PartitionReport],
        swept: &BTreeMap<String, String>,
        label: &str,
        allowed: &[usize],
    ) -> Result<(Vec<Run>, runner::Report, Neighbours)> {
        let Instruments { trace, histograms, perf } = self.instruments;
        let (started, runs_done) = (Instant::now(), AtomicUsize::new(0));
        // Set if the reader of the lines has gone, which ends a `--duration` of hours.
        let stdout_error = parking_lot::Mutex::new(None);
        let timed_runs = || {
            let (mut runs, mut last) = (Vec::new(), None);
            loop {
                let name = format!("{label}run {}", runs.len() + 1);
                self.status.set_message(name.clone());
                let before = Reading::of(node);
                perf.as_mut().map(|perf| perf.send("enable")).transpose()?;
                let report = run_plan(
                    self.plan,
                    tuning,
                    node,
                    Box::new(io::sink()),
                    Console::new(false),
                    self.interrupt,
                );
                let report = match (report, last.take()) {
                    (Err(_), Some((report, after))) if self.interrupt.check().is_err() => {
                        return Ok((runs, report, after));
                    }
                    (report, _) => report?,
                };
                perf.as_mut().map(|perf| perf.send("disable")).transpose()?;
                check_counts(&report.partitions.iter().collect::<io::Result<Vec<_>>>()?, checked)?;
                if let Some(log) = histograms {
                    log.append(&name, &before, &Reading::of(node))?;
                }
                runs.push(Run::of(&report));
                runs_done.store(runs.len(), Relaxed);
                stdout_error.lock().take().map_or(Ok(()), Err)?;
                let is_last = match self.runs.duration {
                    Some(duration) => started.elapsed() >= duration,
                    None => runs.len() == self.runs.repeat.get(),
                };
                let after = Neighbours::now(self.server, allowed)?;
                if is_last {
                    return Ok((runs, report, after));
                }
                last = Some((report, after));
            }
        };
        let traced_runs = || trace::record(trace.as_ref(), node, timed_runs);
        let Some(period) = self.runs.interval else {
            return traced_runs();
        };
        let mut intervals = Intervals::start(swept, Reading::of(node));
        let print = || {
            let printed =
                self.status.suspend(|| intervals.print(Reading::of(node), runs_done.load(Relaxed)));
            *stdout_error.lock() = printed.err();
        };
        parallel::sampling(period, print, traced_runs)
    }
}

impl Neighbours {
    fn now(server: Option<&LocalServer>, cores: &[usize]) -> Result<Self> {
        Ok(Self {
            at: Instant::now(),
            server_cpu_s: server.map_or(Ok(0.0), LocalServer::cpu_s)?,
            pipe_cpu_s: machine::children_cpu_s()?,
            idle_s: machine::idle_s(cores),
        })
    }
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
    use ringmerge::job::digest::Digester;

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
