//! Words a report's figures, for both the text and the HTML output. Performs no I/O.

use super::baseline::Change;
use super::noise::{Difference, Direction, RUNS_MIN, Spread};
use super::report::{Call, Measurement, Report};
use super::sweep::label;
use super::verdict::{Verdict, show_rate};
use crate::job::units::{show_bytes, show_count};
use crate::report::Backend;

const CPU_PARTS_SHOWN_MAX: usize = 4;

/// One line of a report: its heading and its text.
pub(super) type Line = (&'static str, String);

impl Report {
    pub(super) fn title(&self) -> String {
        let Call { version, date, machine, .. } = &self.call;
        let cores = show_count(machine.cores as u64, "core");
        let cpu = machine.cpu.as_deref().unwrap_or(machine.architecture);
        format!("ringmerge {version} at {date}, Linux {}, {cores} of {cpu}", machine.kernel)
    }

    /// The command, the workload and the scratch directories. For a sweep, the workload is the first point's.
    pub(super) fn setup(&self) -> Vec<Line> {
        let Self { call, workload, reducer, .. } = self;
        let input = match workload.skew {
            _ if workload.name == "sort" => "file",
            true => "skewed map",
            false => "map",
        };
        let mut parts = vec![format!(
            "{}: {} of {} in {}",
            workload.source.as_ref().unwrap_or(&workload.name),
            show_bytes(workload.bytes),
            workload.records,
            show_count(workload.maps.into(), input),
        )];
        parts.extend(
            (workload.partitions > 1).then(|| format!("{} partitions", workload.partitions)),
        );
        parts.extend((workload.codec != "none").then(|| workload.codec.clone()));
        parts.extend(call.server.as_ref().map(|server| format!("from {server}")));
        let mut lines = vec![
            ("Command", Vec::from_iter(call.command.iter().map(|word| quote(word))).join(" ")),
            ("Workload", format!("{}; reducer {reducer}", parts.join(", "))),
        ];
        for scratch in self.results.iter().flat_map(|result| &result.limits.scratch) {
            let mount = scratch.mount.as_ref().map(|mount| {
                format!(": {} on {}, {}", mount.file_system, mount.device, mount.mount_options)
            });
            let line =
                ("Spills to", format!("{}{}", scratch.dir.display(), mount.unwrap_or_default()));
            if !lines.contains(&line) {
                lines.push(line);
            }
        }
        lines
    }

    /// The table of a sweep, under a row of headings.
    pub(super) fn sweep_rows(&self) -> Vec<Vec<String>> {
        let headings = ["runs", "time s", "noise", "speed", "CPU s", "spilled", "limit"];
        let headings = self.results[0].swept.keys().cloned().chain(headings.map(String::from));
        let row = |result: &Measurement| {
            let Verdict { bottleneck, loads, .. } = &result.verdict;
            let cells = [
                result.runs.len().to_string(),
                format!("{:.3}", result.wall_s.median),
                result.shown_noise(),
                show_rate(result.bytes_per_s),
                format!("{:.2}", result.cpu_s.median),
                show_bytes(result.each_run(result.engine.scratch.written_bytes)),
                bottleneck.map_or("none".into(), |resource| {
                    format!(
                        "{}, {:.3} s: {:.0}%",
                        resource.name(),
                        loads[0].needs_s,
                        100.0 * loads[0].share
                    )
                }),
            ];
            result.swept.values().cloned().chain(cells).collect()
        };
        [headings.collect()].into_iter().chain(self.results.iter().map(row)).collect()
    }

    /// Which point of a sweep is the fastest, if that can be told.
    pub(super) fn ranking(&self) -> String {
        let contenders = self.contenders();
        let labels = Vec::from_iter(contenders.iter().map(|result| label(&result.swept)));
        match &self.fastest {
            Some(swept) => label(swept),
            None if self.results.len() == 1 => "only one point was measured".into(),
            None if contenders.iter().any(|result| result.runs.len() < RUNS_MIN) => {
                format!("unknown; ranking needs at least {RUNS_MIN} runs of each point")
            }
            None => format!(
                "a tie, within the noise or {:.0}%, between {}",
                100.0 * self.call.tolerance,
                labels.join("; ")
            ),
        }
    }

    /// Compares each result with its baseline. A changed condition that all results share is listed once.
    pub(super) fn changes(&self) -> Vec<Line> {
        let conditions = |change: &Change| {
            Vec::from_iter(change.conditions.iter().map(|condition| {
                let [before, now] = condition.shown();
                ("Changed", format!("{}: {before} -> {now}", condition.name))
            }))
        };
        let changes = self.results.iter().filter_map(|result| result.change.as_ref());
        let each = Vec::from_iter(changes.map(conditions));
        let is_common = |line: &Line| each.iter().all(|lines| lines.contains(line));
        let mut lines =
            Vec::from_iter(each.iter().take(1).flatten().filter(|line| is_common(line)).cloned());
        if each.iter().all(Vec::is_empty) {
            lines.push(("Changed", "nothing in the machine or the settings".into()));
        }
        for result in &self.results {
            lines.extend((!result.swept.is_empty()).then(|| ("Point", label(&result.swept))));
            let Some(change) = &result.change else {
                lines.push(("Baseline", "it has no result for this point".into()));
                continue;
            };
            lines.push(("Baseline", result.comparison(change)));
            lines.extend(conditions(change).into_iter().filter(|line| !is_common(line)));
            lines.push(("Verdict", result.change_verdict(change, self.call.tolerance)));
        }
        lines
    }
}

impl Measurement {
    pub(super) fn settings(&self) -> Vec<Line> {
        let (settings, io) = (&self.engine.settings, &self.engine.io);
        let backend = match io.backend {
            Backend::IoUring => "io_uring",
            Backend::Sync => "plain system calls",
        };
        let path = if io.direct { "direct I/O" } else { "page cache" };
        let (memory, threads) =
            (show_bytes(settings.memory_bytes), show_count(settings.threads as u64, "thread"));
        let check = if self.workload.source.is_some() {
            "the same number in every run"
        } else {
            "as generated"
        };
        vec![
            ("Settings", format!("{memory} of memory, {threads} per stage, {backend}, {path}")),
            ("Checked", format!("{}, in order and {check}", show_count(self.records, "record"))),
        ]
    }

    pub(super) fn figures(&self) -> Vec<Line> {
        let (Spread { median, min, max }, runs) = (self.wall_s, self.runs.len());
        let speed = format!(
            "{}, {:.1} million records/s",
            show_rate(self.bytes_per_s),
            self.records_per_s / 1e6
        );
        let time = format!(
            "{median:.3} s {} (median of {runs}, from {min:.3} to {max:.3}); {:.3} s before the final merge",
            self.shown_noise(),
            self.shuffle_s.median,
        );
        let latency = &self.engine.latency;
        let latencies =
            [("fetch", &latency.fetch), ("write", &latency.write), ("read", &latency.read)];
        let latencies =
            latencies.into_iter().filter(|(_, times)| times.count > 0).map(|(name, times)| {
                format!(
                    "{name} {:.1} / {:.1}",
                    times.p50_us as f64 / 1e3,
                    times.p99_us as f64 / 1e3
                )
            });
        let latencies = Vec::from_iter(latencies).join(", ");
        let mut lines = vec![
            ("Speed", speed),
            ("Time", time),
            ("CPU", self.shown_cpu()),
            ("Memory", self.shown_memory()),
            ("Scratch", self.shown_scratch()),
        ];
        lines.extend(
            (!latencies.is_empty()).then(|| ("Latency", format!("ms, p50 / p99: {latencies}"))),
        );
        lines
    }

    fn shown_noise(&self) -> String {
        if self.runs.len() < RUNS_MIN {
            "±?".into()
        } else {
            format!("±{:.0}%", 100.0 * self.noise)
        }
    }

    /// The parts are rounded first, so that the printed ones never exceed the printed total.
    fn shown_cpu(&self) -> String {
        let parts_ms = self.cpu_parts.iter().map(|part| (part.name, (part.cpu_s * 1e3).round()));
        let total_ms = parts_ms.clone().map(|(_, ms)| ms).sum::<f64>();
        let shown =
            parts_ms.take(CPU_PARTS_SHOWN_MAX).map(|(name, ms)| format!("{name} {:.3}", ms / 1e3));
        format!("{:.3} s: {}", total_ms / 1e3, Vec::from_iter(shown).join(", "))
    }

    fn shown_memory(&self) -> String {
        let process = self.peak_rss_bytes.zip(self.huge_page_bytes).map(|(resident, huge)| {
            format!("; {} resident, {} in huge pages", show_bytes(resident), show_bytes(huge))
        });
        format!(
            "{} at the peak{}",
            show_bytes(self.engine.memory.peak_bytes),
            process.unwrap_or_default()
        )
    }

    fn shown_scratch(&self) -> String {
        let merges = &self.engine.merges;
        match self.each_run(self.engine.scratch.written_bytes) {
            0 => "not needed".into(),
            written => format!(
                "{} written; {} from memory to disk, {} from disk to disk",
                show_bytes(written),
                show_count(self.each_run(merges.memory_to_disk), "merge"),
                self.each_run(merges.disk_to_disk),
            ),
        }
    }

    pub(super) fn loads_heading(&self) -> String {
        let point = if self.swept.is_empty() {
            String::new()
        } else {
            format!(" with {}", label(&self.swept))
        };
        format!(
            "Time that each resource needs at full speed, and its share of the {:.3} s run{point}:",
            self.wall_s.median
        )
    }

    fn comparison(&self, Change { baseline, .. }: &Change) -> String {
        let spilled =
            [baseline.scratch_written_bytes, self.each_run(self.engine.scratch.written_bytes)];
        let mut parts = vec![
            format!("time {:.3} -> {:.3} s", baseline.wall_s.median, self.wall_s.median),
            format!("CPU {:.2} -> {:.2} s", baseline.cpu_s.median, self.cpu_s.median),
        ];
        let mib = |bytes: u64| (bytes as f64 / f64::from(1 << 20)).round();
        if baseline.bytes != self.bytes {
            let speeds = [baseline.bytes_per_s, self.bytes_per_s].map(show_rate);
            parts.insert(1, format!("speed {}", speeds.join(" -> ")));
        }
        let resident = baseline.peak_rss_bytes.zip(self.peak_rss_bytes);
        parts.extend(
            resident.map(|(before, now)| format!("resident {} -> {} MiB", mib(before), mib(now))),
        );
        parts.push(format!("spilled {} -> {} MiB", mib(spilled[0]), mib(spilled[1])));
        parts.join(", ")
    }

    pub(super) fn change_verdict(&self, change: &Change, tolerance: f64) -> String {
        let Difference { verdict, time_change, noise } = change.time;
        let verdict = match verdict {
            Direction::Faster => "faster",
            Direction::Slower => "slower",
            Direction::Same => "same",
            Direction::Unclear => "unclear",
        };
        let unit = if change.baseline.bytes == self.bytes { "" } else { " for each byte" };
        let [time_change, noise, tolerance] =
            [time_change, noise, tolerance].map(|share| 100.0 * share);
        format!(
            "{verdict}: {time_change:+.1}% in time{unit}; noise ±{noise:.1}%, tolerance {tolerance:.0}%"
        )
    }
}

impl Verdict {
    pub(super) fn conclusion(&self) -> [Line; 2] {
        let percent = 100.0 * self.loads[0].share;
        let limit = match self.bottleneck {
            Some(resource) => {
                format!("the {}, at {percent:.0}% of capacity over the whole run", resource.name())
            }
            None => "none; no resource is busy for half of the run".into(),
        };
        [("Limit", limit), ("Try", self.advice.clone())]
    }
}

/// Quotes `word` for a shell, if it needs quoting.
pub fn quote(word: &str) -> String {
    let is_plain = |letter: char| letter.is_alphanumeric() || "-_=,.:/+@%".contains(letter);
    match !word.is_empty() && word.chars().all(is_plain) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
