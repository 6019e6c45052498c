//! `ringmerge bench`: how fast a reduce goes on this machine, what limits it and what to change.

mod call;
mod flags;
mod perf;
mod points;
mod runs;
mod series;
mod server;

use std::io::Write;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use ringmerge::bench::baseline::Baseline;
use ringmerge::bench::machine::Machine;
use ringmerge::bench::report::{Call, Measurement, Report};
use ringmerge::bench::sweep::label;
use ringmerge::job::error::{Stdout, usage};
use ringmerge::job::interrupt::Interrupt;

use crate::exit::Slower;
use crate::report_file::ReportFile;
use crate::stdio;
use crate::trace::Trace;
use call::{CommandLine, Variant};
pub use flags::Args;
use points::Points;
use runs::TimedRuns;

pub fn run(args: Args, interrupt: &Interrupt) -> Result<()> {
    let Args { workload, runs, ends, tuning, .. } = &args;
    if ends.serve_parent {
        return server::serve_parent(workload, tuning, interrupt);
    }
    let (line, started) = (CommandLine::of_this_process(), SystemTime::now());
    let variants = line.variants(&args)?;
    if let Some(address) = &ends.serve {
        return server::serve(address, ends.token.clone(), workload, tuning, interrupt);
    }

    let baseline = runs.baseline.as_deref().map(Baseline::read).transpose()?;
    if let Some(baseline) = &baseline {
        check_counterparts(baseline, &variants, runs.fail_if_slower)?;
    }
    let [json, page] = [("--report", &runs.report), ("--html", &runs.html)].map(|(flag, path)| {
        path.as_deref().map(|path| ReportFile::prepare(flag, path)).transpose()
    });
    let (json, page, mut timed_runs) = (json?, page?, TimedRuns::new(runs, interrupt)?);
    let results = measure(variants, &mut timed_runs, interrupt);
    timed_runs.status.finish_and_clear();
    let call = Call {
        version: env!("CARGO_PKG_VERSION"),
        date: humantime::format_rfc3339_seconds(started).to_string(),
        command: line.without_secrets(),
        machine: Machine::this()?,
        server: (!ends.from.is_empty()).then(|| ends.from.join(",")),
        tolerance: runs.tolerance,
        interrupted: interrupt.check().is_err(),
    };
    let report = Report::new(call, results?, baseline.as_ref());

    timed_runs.trace.map(Trace::finish).transpose()?;
    json.map(|file| file.write_json(&report)).transpose()?;
    page.map(|file| file.write(report.page()?.as_bytes())).transpose()?;
    let text = report.render(runs.format)?;
    match runs.interval {
        Some(_) => stdio::stderr().write_all(&text)?,
        None => stdio::stdout().write_all(&text).context(Stdout)?,
    }
    interrupt.check()?;
    ensure!(!(runs.fail_if_slower && report.is_slower()), Slower);
    Ok(())
}

/// Fails unless the baseline has a result for some point of the sweep; with `--fail-if-slower`, for every point.
fn check_counterparts(baseline: &Baseline, variants: &[Variant], is_gate: bool) -> Result<()> {
    let points = variants.iter().map(|variant| &variant.swept);
    let missing = Vec::from_iter(points.filter(|swept| baseline.counterpart(swept).is_none()));
    match missing.first() {
        Some(swept) if is_gate || missing.len() == variants.len() => Err(usage!(
            "--baseline is of a sweep that has no point \"{}\"; give the --sweep flags that it had",
            label(swept)
        )),
        _ => Ok(()),
    }
}

/// Measures each point. After a signal, returns the points that have a finished run, and fails if there are none.
fn measure(
    variants: Vec<Variant>,
    runs: &mut TimedRuns,
    interrupt: &Interrupt,
) -> Result<Vec<Measurement>> {
    let (mut points, mut results) = (Points::new(runs.status.clone(), interrupt), Vec::new());
    for variant in variants {
        let point = label(&variant.swept);
        match interrupt.check().and_then(|()| runs.measure(points.prepare(variant)?)) {
            Ok(result) => results.extend(result),
            Err(_) if interrupt.check().is_err() => break,
            Err(error) if point.is_empty() => return Err(error),
            Err(error) => return Err(error.context(point)),
        }
    }
    if results.is_empty() {
        interrupt.check()?;
    }
    Ok(results)
}
