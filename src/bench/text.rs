//! The report as a screen of text: the whole story of one measurement, or a table of a sweep.

use std::fmt::{self, Formatter};

use super::report::{Measurement, Report, Spread};
use super::verdict::{Load, Resource, Verdict, show_rate};
use crate::job::units::{show_bytes, show_count};
use crate::report::{Backend, StageName};

/// Other processes get a line once they have used this many cores.
const OTHER_CORES_SHOWN_MIN: f64 = 0.3;
const STAGES_SHOWN_MAX: usize = 4;

impl fmt::Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.heading(f)?;
        match &self.results[..] {
            [result] if result.swept.is_empty() => {
                result.figures(f)?;
                result.verdict.explain(f)?;
            }
            _ => self.table(f)?,
        }
        self.notes().iter().try_for_each(|note| writeln!(f, "Note      {note}"))
    }
}

impl Report {
    fn heading(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { version, machine, workload, reducer, .. } = self;
        writeln!(
            f,
            "ringmerge {version}, Linux {}, {} of {}",
            machine.kernel,
            show_count(machine.cores as u64, "core"),
            machine.cpu.as_deref().unwrap_or(machine.architecture),
        )?;
        write!(
            f,
            "Workload  {}: {} of {} in {}",
            workload.name,
            show_bytes(workload.bytes),
            workload.records,
            show_count(workload.maps.into(), if workload.skew { "skewed map" } else { "map" }),
        )?;
        if workload.partitions > 1 {
            write!(f, ", {} partitions", workload.partitions)?;
        }
        if workload.codec != "none" {
            write!(f, ", {}", workload.codec)?;
        }
        if let Some(server) = &self.server {
            write!(f, ", from {server}")?;
        }
        writeln!(f, "; reducer {reducer}")
    }

    fn table(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let names = || self.results[0].swept.keys();
        let width = |name: &String| name.len().max(5);
        writeln!(f)?;
        names().try_for_each(|name| write!(f, "{name:0$} ", width(name)))?;
        writeln!(f, "  time s  spread         speed   CPU s      spilled  limit")?;
        for result in &self.results {
            let Measurement { swept, wall_s, cpu_s, verdict, .. } = result;
            swept.iter().try_for_each(|(name, value)| write!(f, "{value:0$} ", width(name)))?;
            writeln!(
                f,
                "{:8.3}{:7.0}%{:>14}{:8.2}{:>13}  {}",
                wall_s.median,
                100.0 * (wall_s.max - wall_s.min) / wall_s.median,
                show_rate(result.bytes_per_s),
                cpu_s.median,
                show_bytes(result.each_run(result.engine.scratch.written_bytes)),
                match verdict.bottleneck {
                    Some(resource) =>
                        format!("{}, {:.0}%", resource.name(), 100.0 * verdict.loads[0].share),
                    None => "none".into(),
                },
            )?;
        }
        let best = self.results.iter().min_by(|a, b| a.wall_s.median.total_cmp(&b.wall_s.median));
        let best = best.expect("a sweep has a point");
        let settings: Vec<_> =
            best.swept.iter().map(|(name, value)| format!("{name}={value}")).collect();
        writeln!(f, "\nFastest   {}; every run was checked", settings.join(" "))?;
        best.verdict.explain(f)
    }

    /// Whatever makes the figures less than they seem.
    fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if self.interrupted {
            notes.push("a signal ended the benchmark; these are the runs that had finished".into());
        }
        if self.machine.debug_build {
            notes.push("this is a debug build; measure one built with --release".into());
        }
        for fallback in self.results.iter().flat_map(|result| &result.engine.io.fallbacks) {
            if !notes.contains(fallback) {
                notes.push(fallback.clone());
            }
        }
        let others =
            self.results.iter().filter_map(|result| result.other_cores).fold(0.0, f64::max);
        if others >= OTHER_CORES_SHOWN_MIN {
            notes.push(format!("other processes kept {others:.1} cores busy meanwhile"));
        }
        let runs = self.results.iter().flat_map(|result| &result.runs);
        match runs.map(|run| run.fetch_failures).sum() {
            0_u64 => {}
            failures => notes.push(format!("fetches that failed and were tried again: {failures}")),
        }
        notes
    }
}

impl Measurement {
    fn figures(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (engine, runs) = (&self.engine, self.runs.len());
        writeln!(
            f,
            "Settings  {} of memory, {} a stage, {}, {}",
            show_bytes(engine.settings.memory_bytes),
            show_count(engine.settings.threads as u64, "thread"),
            match engine.io.backend {
                Backend::IoUring => "io_uring",
                Backend::Sync => "plain system calls",
            },
            if engine.io.direct { "direct I/O" } else { "page cache" },
        )?;
        writeln!(f, "Checked   {}, in order and as generated", show_count(self.records, "record"))?;

        let Spread { median, min, max } = self.wall_s;
        writeln!(
            f,
            "\nSpeed     {}, {:.1} million records/s",
            show_rate(self.bytes_per_s),
            self.records_per_s / 1e6
        )?;
        writeln!(
            f,
            "Time      {median:.3} s a run (median of {runs}, from {min:.3} to {max:.3}), {:.0}% of it fetching",
            100.0 * self.shuffle_s.median / median,
        )?;
        let mut stages: Vec<_> = engine.stages.iter().collect();
        stages.sort_by(|a, b| b.cpu_s.total_cmp(&a.cpu_s));
        let stages: Vec<_> = stages[..STAGES_SHOWN_MAX]
            .iter()
            .map(|stage| format!("{} {:.2}", stage_name(stage.stage), stage.cpu_s / runs as f64))
            .collect();
        writeln!(f, "CPU       {:.2} s: {}", self.cpu_s.median, stages.join(", "))?;

        write!(f, "Memory    {} at the peak", show_bytes(engine.memory.peak_bytes))?;
        if let Some((resident, huge)) = self.peak_rss_bytes.zip(self.huge_page_bytes) {
            write!(f, "; {} resident, {} in huge pages", show_bytes(resident), show_bytes(huge))?;
        }
        match self.each_run(engine.scratch.written_bytes) {
            0 => writeln!(f, "\nScratch   not needed")?,
            written => writeln!(
                f,
                "\nScratch   {} written; {}, {} from disk to disk",
                show_bytes(written),
                show_count(self.each_run(engine.merges.memory_to_disk), "spill"),
                show_count(self.each_run(engine.merges.disk_to_disk), "merge"),
            )?,
        }
        let latency = &engine.latency;
        let latencies: Vec<_> =
            [("fetch", &latency.fetch), ("write", &latency.write), ("read", &latency.read)]
                .into_iter()
                .filter(|(_, times)| times.count > 0)
                .map(|(name, times)| {
                    format!(
                        "{name} {:.1} / {:.1}",
                        times.p50_us as f64 / 1e3,
                        times.p99_us as f64 / 1e3
                    )
                })
                .collect();
        writeln!(f, "Latency   ms, p50 / p99: {}", latencies.join(", "))
    }
}

impl Verdict {
    fn explain(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "\nAlone and at its limit, each of these would need, of a run's time:")?;
        for Load { resource, basis, needs_s, share } in &self.loads {
            writeln!(f, "  {:16}{:4.0}%{needs_s:8.3} s   {basis}", resource.name(), 100.0 * share)?;
        }
        let (name, percent) = (self.loads[0].resource.name(), 100.0 * self.loads[0].share);
        match self.bottleneck {
            Some(_) => writeln!(
                f,
                "\nLimit     the {name}, at {percent:.0}% of capacity over the whole run"
            )?,
            None => writeln!(
                f,
                "\nLimit     none is near its capacity: the stages spend the run waiting"
            )?,
        }
        writeln!(f, "Try       {}", self.advice)
    }
}

impl Resource {
    fn name(self) -> &'static str {
        match self {
            Self::Cores => "cores",
            Self::Server => "server",
            Self::Network => "network",
            Self::Scratch => "scratch device",
            Self::Reducer => "reducer",
            Self::LastMerge => "cutting slabs",
            Self::Thread => "busiest thread",
            Self::MemoryCopy => "memory copy",
        }
    }
}

fn stage_name(stage: StageName) -> &'static str {
    match stage {
        StageName::Fetch => "fetch",
        StageName::Load => "load",
        StageName::Plan => "plan",
        StageName::MemoryMerge => "spill",
        StageName::DiskMerge => "disk merge",
        StageName::Io => "file I/O",
        StageName::FinalMerge => "final merge",
        StageName::Iterator => "cut",
        StageName::Reducer => "reducer",
    }
}
