//! A run's report as a screen of text.

use std::fmt;

use indicatif::HumanCount;
use ringmerge::Snapshot;
use ringmerge::job::digest::Digests;
use ringmerge::job::runner::Report;
use ringmerge::job::units::{show_bytes, show_count};
use ringmerge::report::{Backend, Percentiles, StageName};

/// Beyond this many partitions, only the JSON has their digests and counters.
const PARTITIONS_SHOWN_MAX: usize = 4;

pub struct Text<'a>(pub &'a Report);

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.summary(f)?;
        self.stages(f)?;
        self.latencies(f)?;
        self.details(f)
    }
}

impl Text<'_> {
    fn is_of_lines(&self) -> bool {
        self.0.job_id.is_empty()
    }

    fn summary(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sums = self.0.partitions.sums();
        let Report { wall_s, cpu_s, node, .. } = self.0;
        let Snapshot { settings, io, merges, scratch, .. } = node;
        let (size, inputs) = (show_bytes(sums.bytes), self.0.maps as u64);
        if self.is_of_lines() {
            let [lines, keys] = [(sums.records, "line"), (sums.groups, "key")]
                .map(|(count, noun)| show_count(count, noun));
            writeln!(
                f,
                "Read     {lines} with {keys}, from {} of {size}",
                show_count(inputs, "file")
            )?;
        } else {
            writeln!(
                f,
                "Reduced  {} ({size}) in {}\nFrom     {}, {}",
                show_count(sums.records, "record"),
                show_count(sums.groups, "group"),
                show_count(inputs, "map"),
                show_count(sums.partitions, "partition"),
            )?;
        }
        writeln!(
            f,
            "Speed    {wall_s:.2} s: {}/s, {} records/s; {cpu_s:.2} s of CPU ({:.1} cores)",
            show_bytes(self.0.bytes_per_s as u64),
            HumanCount(self.0.records_per_s as u64),
            cpu_s / wall_s,
        )?;
        let [resident, used, budget] =
            [self.0.peak_rss_bytes, node.memory.peak_bytes, settings.memory_bytes].map(show_bytes);
        writeln!(
            f,
            "Memory   {used} of a {budget} budget at the peak; the whole process, {resident}"
        )?;
        self.routes(f)?;
        let [written, read] = [scratch.written_bytes, scratch.read_bytes].map(show_bytes);
        match scratch.written_bytes {
            0 => writeln!(f, "Scratch  not needed")?,
            _ => writeln!(f, "Scratch  {written} written, {read} read back")?,
        }
        writeln!(
            f,
            "Merges   {} memory to memory, {} memory to disk, {} disk to disk",
            merges.memory_to_memory, merges.memory_to_disk, merges.disk_to_disk
        )?;
        let backend = match io.backend {
            Backend::IoUring => "io_uring",
            Backend::Sync => "plain system calls",
        };
        write!(
            f,
            "I/O      {backend}, {}",
            if io.direct { "direct" } else { "through the page cache" }
        )?;
        if io.system_calls > 0 {
            let batch = io.operations as f64 / io.system_calls as f64;
            write!(
                f,
                "; {}, {batch:.1} for each system call",
                show_count(io.operations, "file I/O")
            )?;
        }
        writeln!(f)?;
        io.fallbacks.iter().try_for_each(|reason| writeln!(f, "         because {reason}"))
    }

    fn routes(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const WAYS: [&str; 6] = [
            "merged in one pass",
            "staged, to be verified before use (see --one-pass)",
            "staged, being small",
            "staged, for lack of memory to read more at once",
            "staged, for lack of descriptors (see ulimit -n)",
            "staged, since a server limits its connections",
        ];
        let sums = self.0.partitions.sums();
        let noun = if self.is_of_lines() { "file" } else { "map output" };
        let counts = sums.routes.into_iter().map(|count| (count, noun)).zip(WAYS).chain([
            ((sums.resumed, "request"), "to resume a connection"),
            ((sums.redone, "partition"), "restarted with staging after one pass failed"),
        ]);
        let mut title = "Inputs";
        for ((count, noun), way) in counts.filter(|((count, _), _)| *count > 0) {
            writeln!(f, "{:9}{} {way}", std::mem::take(&mut title), show_count(count, noun))?;
        }
        Ok(())
    }

    fn stages(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "\n{:39}seconds waiting, summed over tasks, for", "")?;
        writeln!(
            f,
            "Stage               threads   CPU s    input   memory   output     disk  network"
        )?;
        for stage in &self.0.node.stages {
            let waits = stage.waits;
            let waits =
                [waits.input_s, waits.pages_s, waits.output_s, waits.disk_s, waits.network_s];
            let name = match stage.stage {
                StageName::Iterator => "cutting slabs *",
                StageName::Reducer => "reducer and output *",
                _ if waits.iter().sum::<f64>() + stage.cpu_s < 0.005 => continue,
                StageName::Fetch => "fetch",
                StageName::Load => "load files",
                StageName::Plan => "plan",
                StageName::MemoryMerge if self.is_of_lines() => "sort, merge to disk",
                StageName::MemoryMerge => "in-memory merge",
                StageName::DiskMerge => "disk merge",
                StageName::Io => "file I/O",
                StageName::FinalMerge => "final merge",
                _ => "other",
            };
            let threads = if stage.threads == 0 { "-".into() } else { stage.threads.to_string() };
            write!(f, "{name:20}{threads:>7}{:8.2}", stage.cpu_s)?;
            for wait_s in waits {
                if wait_s < 0.005 { write!(f, "{:>9}", "-")? } else { write!(f, "{wait_s:9.2}")? }
            }
            writeln!(f)?;
        }
        writeln!(f, "* on the reducer's thread, where elapsed time stands for CPU time")
    }

    fn latencies(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "\nLatency, ms                   count      p50      p90      p99    p99.9      max"
        )?;
        let latency = &self.0.node.latency;
        for (name, percentiles) in [
            (if self.is_of_lines() { "open a file" } else { "fetch a map output" }, &latency.fetch),
            ("read a page", &latency.read),
            ("write a page", &latency.write),
            ("wait in a queue", &latency.queue_wait),
        ] {
            let &Percentiles { count, p50_us, p90_us, p99_us, p999_us, max_us, .. } = percentiles;
            if count > 0 {
                write!(f, "{name:24}{count:11}")?;
                for us in [p50_us, p90_us, p99_us, p999_us, max_us] {
                    write!(f, "{:9.3}", us as f64 / 1e3)?;
                }
                writeln!(f)?;
            }
        }
        Ok(())
    }

    fn details(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sums = self.0.partitions.sums();
        let failures = sums.fetch_failures;
        if failures > 0 {
            writeln!(f, "\nFetches that failed and were tried again: {failures}")?;
        }
        let violations = sums.order_violations;
        if violations > 0 {
            writeln!(
                f,
                "\nKeys out of order, where KeyFieldBasedComparator is inconsistent: {violations}"
            )?;
        }
        let mut detailed = self
            .0
            .partitions
            .iter()
            .map_while(Result::ok)
            .filter(|report| report.digests.is_some() || !report.counters.is_empty());
        for report in detailed.by_ref().take(PARTITIONS_SHOWN_MAX) {
            writeln!(f, "\nPartition {}", report.partition)?;
            if let Some(Digests { keys_sha256, records_crc_sum }) = &report.digests {
                writeln!(
                    f,
                    "  keys_sha256      {keys_sha256}\n  records_crc_sum  {records_crc_sum}"
                )?;
            }
            for (group, counters) in &report.counters {
                counters
                    .iter()
                    .try_for_each(|(name, amount)| writeln!(f, "  {group}, {name}: {amount}"))?;
            }
        }
        match detailed.count() {
            0 => Ok(()),
            more => {
                writeln!(f, "\n--report FILE has {}.", show_count(more as u64, "more partition"))
            }
        }
    }
}
