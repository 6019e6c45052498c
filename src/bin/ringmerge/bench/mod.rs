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

use crate::exit::{AfterCommit, Slower};
use crate::report_file::{ReportFile, refuse_to_overwrite};
use crate::stdio;
use crate::trace::Trace;
use call::{CommandLine, Variant};
pub use flags::Args;
use flags::Verb;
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

    protect_inputs(&args)?;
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

    // A file that cannot be written must not cost the user the printed results.
    let saved = (timed_runs.trace.map_or(Ok(()), Trace::finish))
        .and(json.map_or(Ok(()), |file| file.write_json(&report)))
        .and(page.map_or(Ok(()), |file| file.write(report.page()?.as_bytes())));
    let text = report.render(runs.format)?;
    match runs.interval {
        Some(_) => stdio::stderr().write_all(&text)?,
        None => stdio::stdout().write_all(&text).context(Stdout)?,
    }
    interrupt.check()?;
    ensure!(!(runs.fail_if_slower && report.is_slower()), Slower);
    saved.context(AfterCommit)
}

/// Fails if an output of the benchmark would replace a file that it reads. Only the new report may
/// replace the baseline.
fn protect_inputs(Args { runs, own, verb, .. }: &Args) -> Result<()> {
    let sorted = verb.iter().flat_map(|Verb::Sort(flags)| flags.files());
    let outputs = [
        ("--report", &runs.report),
        ("--html", &runs.html),
        ("--trace", &runs.trace),
        ("--histogram-log", &runs.histogram_log),
    ];
    refuse_to_overwrite(&outputs, sorted.chain(&own.conf).chain(&own.history))?;
    refuse_to_overwrite(&outputs[1..], runs.baseline.iter())
}

/// Fails unless the baseline has a result for some point of the sweep; with `--fail-if-slower`, for every point.
fn check_counterparts(baseline: &Baseline, variants: &[Variant], is_gate: bool) -> Result<()> {
    let points = variants.iter().map(|variant| &variant.swept);
    let missing = Vec::from_iter(points.filter(|swept| baseline.counterpart(swept).is_none()));
    match missing.first() {
        Some(swept) if swept.is_empty() => {
            Err(usage!("--baseline is a sweep; use the same --sweep flags as the baseline"))
        }
        Some(swept) if is_gate || missing.len() == variants.len() => Err(usage!(
            "--baseline has no result for \"{}\"; use the same --sweep flags as the baseline",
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
