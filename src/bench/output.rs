//! A report as text, JSON or CSV.

use anyhow::Result;
use serde::Serialize;

use super::noise::Direction;
use super::report::{Measurement, Report};
use super::sweep::label;
use super::verdict::Resource;
use crate::Snapshot;
use crate::report::Backend;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    Csv,
}

/// A line of the CSV. Its columns are the same whatever was swept, and new ones go last.
#[derive(Serialize)]
struct Row<'a> {
    workload: &'a str,
    bytes: u64,
    memory_bytes: u64,
    cores: usize,
    merge_factor: Option<u32>,
    io: Backend,
    direct: bool,
    runs: usize,
    wall_s: f64,
    wall_min_s: f64,
    wall_max_s: f64,
    bytes_per_s: u64,
    records_per_s: u64,
    cpu_s: f64,
    peak_rss_bytes: Option<u64>,
    scratch_bytes_written: u64,
    bottleneck: Option<Resource>,
    share: f64,
    swept: String,
    noise: f64,
    change: Option<Direction>,
    time_change: Option<f64>,
    date: &'a str,
    notes: String,
}

impl Report {
    pub fn render(&self, format: Format) -> Result<Vec<u8>> {
        Ok(match format {
            Format::Text => self.to_string().into(),
            Format::Json => (serde_json::to_string_pretty(self)? + "\n").into(),
            Format::Csv => {
                let mut csv = csv::Writer::from_writer(Vec::new());
                self.results.iter().try_for_each(|result| csv.serialize(self.row(result)))?;
                csv.into_inner()?
            }
        })
    }

    fn row<'a>(&'a self, result: &'a Measurement) -> Row<'a> {
        let Snapshot { settings, io, scratch, .. } = &result.engine;
        let change = result.change.as_ref().map(|change| change.time);
        Row {
            workload: &result.workload.name,
            bytes: result.bytes,
            memory_bytes: settings.memory_bytes,
            cores: if settings.cores.is_empty() {
                self.call.machine.cores
            } else {
                settings.cores.len()
            },
            merge_factor: result.merge_factor,
            io: io.backend,
            direct: io.direct,
            runs: result.runs.len(),
            wall_s: result.wall_s.median,
            wall_min_s: result.wall_s.min,
            wall_max_s: result.wall_s.max,
            bytes_per_s: result.bytes_per_s as u64,
            records_per_s: result.records_per_s as u64,
            cpu_s: result.cpu_s.median,
            peak_rss_bytes: result.peak_rss_bytes,
            scratch_bytes_written: result.each_run(scratch.written_bytes),
            bottleneck: result.verdict.bottleneck,
            share: result.verdict.loads[0].share,
            swept: label(&result.swept),
            noise: result.noise,
            change: change.map(|change| change.verdict),
            time_change: change.map(|change| change.time_change),
            date: &self.call.date,
            notes: self.notes_on(result).join("; "),
        }
    }
}
