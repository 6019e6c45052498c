//! Reads an earlier JSON report, of any version, and finds what has changed since.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::noise::{Difference, Sample, Spread};
use super::sweep::Swept;
use crate::job::error::usage;
use crate::job::text_file;
use crate::job::units::show_bytes;

/// A probe is one short, noisy measurement, so it counts as changed only if it differs by at least this factor.
const PROBE_CHANGE_MIN: f64 = 1.5;

pub struct Baseline(Vec<Summary>);

/// The figures of one result that are compared between reports.
#[derive(Clone, Serialize, Deserialize)]
pub struct Summary {
    /// Reports of version 0.1.0 have no date.
    #[serde(default)]
    pub date: Option<String>,
    pub swept: Swept,
    pub bytes: u64,
    pub bytes_per_s: f64,
    pub wall_s: Spread,
    pub cpu_s: Spread,
    pub peak_rss_bytes: Option<u64>,
    pub runs: Vec<Run>,
    /// The mean of one run.
    #[serde(default)]
    pub scratch_written_bytes: u64,
    #[serde(default)]
    pub latency: BTreeMap<String, Latency>,
    /// The machine and the settings, by their names in the JSON.
    #[serde(skip)]
    conditions: BTreeMap<String, Value>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Run {
    pub wall_s: f64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Latency {
    pub count: u64,
    pub p50_us: u64,
    pub p90_us: u64,
    pub p99_us: u64,
    pub p999_us: u64,
    pub max_us: u64,
}

#[derive(Serialize)]
pub struct Change {
    /// The change in the time per byte.
    #[serde(flatten)]
    pub time: Difference,
    /// The differences in the machine and the settings.
    pub conditions: Vec<Condition>,
    pub baseline: Summary,
}

#[derive(Serialize)]
pub struct Condition {
    pub name: String,
    pub before: Value,
    pub now: Value,
}

impl Baseline {
    pub fn read(path: &Path) -> Result<Self> {
        let refusal = |problem: String| usage!("--baseline {}: {problem}", path.display());
        let file = text_file::open(path).map_err(|error| refusal(error.to_string()))?;
        let summaries =
            serde_json::from_reader(file).map_err(Into::into).and_then(|json| summaries(&json));
        summaries.map(Self).map_err(|error| {
            refusal(format!("{error}; expected a file written by `ringmerge bench --report FILE`"))
        })
    }

    /// The baseline's result to compare a point with: its only result, or else the one with the same swept flags.
    pub fn counterpart(&self, swept: &Swept) -> Option<&Summary> {
        self.0.iter().find(|before| self.0.len() == 1 || before.swept == *swept)
    }

    /// For each result of `report`, how it differs from its counterpart.
    pub(super) fn changes(&self, report: &Value, tolerance: f64) -> Vec<Option<Change>> {
        let change = |now: Summary| {
            let before = self.counterpart(&now.swept)?;
            let [times_before, times] = [before, &now].map(|each| {
                Sample::of(each.runs.iter().map(|run| run.wall_s / each.bytes.max(1) as f64))
            });
            Some(Change {
                time: Difference::between(&times_before, &times, tolerance),
                conditions: changed_conditions(&before.conditions, now.conditions),
                baseline: before.clone(),
            })
        };
        summaries(report).expect("a report has results").into_iter().map(change).collect()
    }
}

fn summaries(report: &Value) -> Result<Vec<Summary>> {
    let results = report["results"].as_array().map_or(&[][..], Vec::as_slice);
    ensure!(!results.is_empty(), "it has no results");
    let summary = |result: &Value| {
        let (summary, engine) = (Summary::deserialize(result)?, &result["engine"]);
        let runs = &summary.runs;
        ensure!(
            !runs.is_empty() && runs.iter().all(|run| run.wall_s > 0.0),
            "a result has no times"
        );
        let written_bytes = u64::deserialize(&engine["scratch"]["written_bytes"])?;
        Ok(Summary {
            date: report["date"].as_str().map(String::from),
            scratch_written_bytes: written_bytes / runs.len() as u64,
            latency: BTreeMap::deserialize(&engine["latency"])?,
            conditions: conditions(report, result),
            ..summary
        })
    };
    results.iter().map(summary).collect()
}

fn conditions(report: &Value, result: &Value) -> BTreeMap<String, Value> {
    // Version 0.1.0 has some of these only at the report's top level, and not in each result.
    let own = [
        "version",
        "machine",
        "server",
        "workload",
        "reducer",
        "limits",
        "merge_factor",
        "one_pass",
    ]
    .map(|name| (name, result.get(name).or(report.get(name))));
    let engine =
        [("settings", "/settings"), ("io.backend", "/io/backend"), ("io.direct", "/io/direct")]
            .map(|(name, path)| (name, result["engine"].pointer(path)));
    let mut conditions = BTreeMap::new();
    for (name, value) in own.into_iter().chain(engine) {
        value.into_iter().for_each(|value| flatten(name.into(), value, &mut conditions));
    }
    // The workload's defaults may have been overridden, and the settings already list the scratch directories.
    conditions.retain(|name, _| !name.starts_with("workload.default_") && !name.ends_with(".dir"));
    conditions
}

fn flatten(name: String, value: &Value, into: &mut BTreeMap<String, Value>) {
    match value {
        Value::Object(fields) => {
            fields
                .iter()
                .for_each(|(field, value)| flatten(format!("{name}.{field}"), value, into));
        }
        Value::Array(items) if items.iter().any(Value::is_object) => {
            (0..)
                .zip(items)
                .for_each(|(index, item)| flatten(format!("{name}[{index}]"), item, into));
        }
        _ => _ = into.insert(name, value.clone()),
    }
}

/// Conditions that only one of the two reports has are left out. Probes come last.
fn changed_conditions(
    before: &BTreeMap<String, Value>,
    now: BTreeMap<String, Value>,
) -> Vec<Condition> {
    let changed = |(name, now): (String, Value)| {
        let before = before.get(&name).filter(|&before| *before != now)?.clone();
        let is_probe = name.starts_with("limits.") && before.is_f64() && now.is_f64();
        let ratio = before.as_f64().zip(now.as_f64()).map(|(a, b)| (a / b).max(b / a));
        (!is_probe || ratio >= Some(PROBE_CHANGE_MIN)).then_some(Condition { name, before, now })
    };
    let is_visible = |condition: &Condition| matches!(condition.shown(), [a, b] if a != b);
    let mut changed = Vec::from_iter(now.into_iter().filter_map(changed).filter(is_visible));
    changed.sort_by_key(|condition| condition.name.starts_with("limits."));
    changed
}

impl Condition {
    /// The old and the new value, formatted for display.
    pub fn shown(&self) -> [String; 2] {
        [&self.before, &self.now].map(|value| match (value, value.as_f64()) {
            (_, Some(bytes)) if self.name.ends_with("bytes") => show_bytes(bytes as u64),
            (_, Some(rate)) if self.name.ends_with("bytes_per_s") => show_bytes(rate as u64) + "/s",
            (Value::Null, _) => "none".into(),
            (Value::String(text), _) => text.clone(),
            _ => value.to_string(),
        })
    }
}
