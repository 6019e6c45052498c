//! The report as one HTML page that needs no other file and runs no script.

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::chart::{Chart, Curve};
use super::noise::Spread;
use super::report::{Measurement, Report};
use super::sweep::label;
use super::wording::Line;

const MIB: f64 = (1 << 20) as f64;

/// More points than this would only blur a curve.
const TRAFFIC_POINTS_MAX: usize = 400;

const STYLE: &str = "\
body { font: 15px/1.45 sans-serif; max-width: 880px; margin: 2em auto; padding: 0 1em; color: #222; background: #fff }
h1 { font-size: 1.4em } h2 { font-size: 1.1em; margin: 1.6em 0 .4em }
table { border-collapse: collapse } td, th { padding: .15em 1.2em .15em 0; text-align: left; vertical-align: top }
td { overflow-wrap: anywhere } th, .figure { white-space: nowrap }
meter { width: 8em } svg { max-width: 100%; height: auto } p { margin: .3em 0 }
.key { display: inline-block; width: 1.6em; margin: 0 .4em .25em 1em }";

impl Report {
    pub fn page(&self) -> Result<String> {
        let (best, is_sweep) = (self.contenders()[0], !self.results[0].swept.is_empty());
        let point = if is_sweep { format!(", with {}", label(&best.swept)) } else { String::new() };
        let [(_, limit), advice] = best.verdict.conclusion();
        let headline = match &best.change {
            _ if is_sweep && self.is_slower() => "The sweep is slower than its baseline".into(),
            _ if is_sweep => format!("Fastest: {}", self.ranking()),
            Some(change) => format!(
                "Against the baseline, {}",
                best.change_verdict(change, self.call.tolerance)
            ),
            None => format!("Limit: {limit}"),
        };
        let notes = self.notes.iter().map(|note| ("Note", note.clone()));
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width";
                    title { (self.title()) }
                    style { (PreEscaped(STYLE)) }
                }
                body {
                    h1 { (headline) }
                    p { (self.title()) }
                    (lines(self.setup().into_iter().chain([("Limit", limit), advice]).chain(notes)))
                    @if self.results.iter().any(|result| result.change.is_some()) {
                        h2 { "Against the baseline" }
                        (lines(self.changes()))
                    }
                    @if is_sweep {
                        (figure("The sweep: the median, and the range of the runs", &self.sweep_chart())?)
                        (table(&self.sweep_rows()))
                    }
                    (figure(&format!("Speed, run by run{point}"), &best.speed_chart())?)
                    h2 { "The median run" (point) }
                    (lines(best.settings().into_iter().chain(best.figures())))
                    h2 { (best.loads_heading()) }
                    (best.loads())
                    (figure(&format!("Traffic over time{point}"), &best.traffic_chart())?)
                    (figure(&format!("Latency{point}"), &best.latency_chart())?)
                }
            }
        };
        Ok(page.into_string())
    }

    /// The flag with the most values is the x axis. Each combination of the others has a curve.
    fn sweep_chart(&self) -> Chart {
        let values = |name: &String| {
            let mut values = Vec::new();
            for value in self.results.iter().map(|result| &result.swept[name]) {
                values.extend((!values.contains(value)).then(|| value.clone()));
            }
            values
        };
        let names = self.results[0].swept.keys();
        let axis = names.max_by_key(|name| values(name).len()).expect("a flag is swept");
        let mut chart = Chart {
            x_title: axis.clone(),
            y_title: "MiB/s",
            categories: values(axis),
            ..Chart::default()
        };
        for result in &self.results {
            let mut others = result.swept.clone();
            let value = others.remove(axis).expect("every point has each flag");
            let x = chart.categories.iter().position(|each| *each == value).expect("it is listed")
                as f64;
            let name = if others.is_empty() { "now".into() } else { label(&others) };
            let before = result
                .change
                .as_ref()
                .map(|change| (change.baseline.bytes, change.baseline.wall_s));
            for (is_baseline, figures) in
                [(false, Some((result.bytes, result.wall_s))), (true, before)]
            {
                let Some((bytes, Spread { median, min, max })) = figures else { continue };
                let [speed, least, most] = [median, max, min].map(|time| bytes as f64 / MIB / time);
                let curve = curve_named(&mut chart.curves, &name, is_baseline);
                curve.points.push((x, speed));
                curve.ranges.push([x, least, most]);
            }
        }
        chart
    }
}

/// Finds or adds a curve. A baseline's curve gets the colour of the current curve with the same name.
fn curve_named<'a>(curves: &'a mut Vec<Curve>, name: &str, is_baseline: bool) -> &'a mut Curve {
    let found =
        curves.iter().position(|curve| curve.name == name && curve.is_baseline == is_baseline);
    let index = found.unwrap_or_else(|| {
        let twin = curves.iter().find(|curve| curve.name == name);
        let colour = twin
            .map_or(curves.iter().filter(|curve| !curve.is_baseline).count(), |twin| twin.colour);
        curves.push(Curve { name: name.into(), colour, is_baseline, ..Curve::default() });
        curves.len() - 1
    });
    &mut curves[index]
}

impl Measurement {
    fn speed_chart(&self) -> Chart {
        let speeds = |bytes: u64, times: &mut dyn Iterator<Item = f64>| {
            let ends = times.scan(0.0, |elapsed_s, wall_s| {
                *elapsed_s += wall_s;
                Some((*elapsed_s, bytes as f64 / MIB / wall_s))
            });
            ends.collect()
        };
        let mut curves = Vec::new();
        curve_named(&mut curves, "now", false).points =
            speeds(self.bytes, &mut self.runs.iter().map(|run| run.wall_s));
        if let Some(baseline) = self.change.as_ref().map(|change| &change.baseline) {
            curve_named(&mut curves, "now", true).points =
                speeds(baseline.bytes, &mut baseline.runs.iter().map(|run| run.wall_s));
        }
        Chart { x_title: "seconds".into(), y_title: "MiB/s", curves, ..Chart::default() }
    }

    fn traffic_chart(&self) -> Chart {
        let step = self.traffic.len().div_ceil(TRAFFIC_POINTS_MAX).max(1);
        let samples = Vec::from_iter(self.traffic.iter().step_by(step));
        let mut curves = Vec::new();
        for (kind, name) in
            ["fetched", "written to scratch", "read from scratch"].into_iter().enumerate()
        {
            if self.traffic.last().is_some_and(|last| last.bytes[kind] > 0) {
                let rates = samples.iter().zip(&samples[1..]).map(|(before, now)| {
                    let mib = (now.bytes[kind] - before.bytes[kind]) as f64 / MIB;
                    (now.elapsed_s, mib / (now.elapsed_s - before.elapsed_s))
                });
                curve_named(&mut curves, name, false).points = rates.collect();
            }
        }
        Chart { x_title: "seconds".into(), y_title: "MiB/s", curves, ..Chart::default() }
    }

    fn latency_chart(&self) -> Chart {
        let points = |times_us: [u64; 5]| {
            (0..)
                .zip(times_us)
                .map(|(x, us)| (f64::from(x), (us.max(1) as f64 / 1e3).log10()))
                .collect()
        };
        let (latency, mut curves) = (&self.engine.latency, Vec::new());
        for (key, name, now) in [
            ("fetch", "fetch a map output", &latency.fetch),
            ("write", "write a page", &latency.write),
            ("read", "read a page", &latency.read),
        ] {
            if now.count > 0 {
                curve_named(&mut curves, name, false).points =
                    points([now.p50_us, now.p90_us, now.p99_us, now.p999_us, now.max_us]);
            }
            let before = self.change.as_ref().and_then(|change| change.baseline.latency.get(key));
            if let Some(old) = before.filter(|before| before.count > 0) {
                curve_named(&mut curves, name, true).points =
                    points([old.p50_us, old.p90_us, old.p99_us, old.p999_us, old.max_us]);
            }
        }
        Chart {
            x_title: "percentile".into(),
            y_title: "ms",
            categories: ["50", "90", "99", "99.9", "100"].map(String::from).into(),
            is_logarithmic: true,
            curves,
        }
    }

    fn loads(&self) -> Markup {
        html! {
            table { @for load in &self.verdict.loads { tr {
                th { (load.resource.name()) }
                td.figure { (format!("{:.3} s", load.needs_s)) }
                td.figure { meter value=(load.share) {} (format!(" {:.0}%", 100.0 * load.share)) }
                td { (load.basis) }
            } } }
        }
    }
}

fn lines(lines: impl IntoIterator<Item = Line>) -> Markup {
    html! { table { @for (heading, text) in lines { tr { th { (heading) } td { (text) } } } } }
}

/// The first row is the headings.
fn table(rows: &[Vec<String>]) -> Markup {
    html! {
        table {
            tr { @for heading in &rows[0] { th { (heading) } } }
            @for row in &rows[1..] { tr { @for cell in row { td { (cell) } } } }
        }
    }
}

/// A chart with its heading and legend, or nothing if the chart has no curve.
fn figure(heading: &str, chart: &Chart) -> Result<Markup> {
    Ok(html! {
        @if !chart.curves.is_empty() {
            h2 { (heading) }
            p { @for curve in &chart.curves {
                span.key style=(curve.style()) {}
                @match (curve.is_baseline, curve.name.as_str()) {
                    (true, "now") => "baseline",
                    (true, name) => { (name) ", baseline" },
                    (false, name) => (name),
                }
            } }
            (PreEscaped(chart.svg()?))
        }
    })
}
