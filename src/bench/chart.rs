//! A line chart as SVG. Its legend is left to the page, which wraps and escapes text.

use anyhow::Result;
use plotters::prelude::*;

const SIZE: (u32, u32) = (860, 280);
const FONT: (&str, u32) = ("sans-serif", 17);

/// Colours that people with the common kinds of colour blindness can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0x00, 0x72, 0xb2),
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x56, 0xb4, 0xe9),
];

#[derive(Default)]
pub(super) struct Chart {
    pub x_title: String,
    pub y_title: &'static str,
    /// The labels for x = 0, 1 and so on. If there are none, the x axis is numeric.
    pub categories: Vec<String>,
    /// Whether the y values are base-10 logarithms. The labels then show the original values.
    pub is_logarithmic: bool,
    pub curves: Vec<Curve>,
}

#[derive(Default)]
pub(super) struct Curve {
    pub name: String,
    pub colour: usize,
    /// A baseline's curve is dashed.
    pub is_baseline: bool,
    pub points: Vec<(f64, f64)>,
    /// Error bars, each as `[x, lowest y, highest y]`.
    pub ranges: Vec<[f64; 3]>,
}

impl Curve {
    fn colour(&self) -> RGBColor {
        COLOURS[self.colour % COLOURS.len()]
    }

    /// The CSS for this curve's sample line in the legend.
    pub fn style(&self) -> String {
        let (RGBColor(red, green, blue), line) =
            (self.colour(), if self.is_baseline { "dashed" } else { "solid" });
        format!("border-top: 3px {line} #{red:02x}{green:02x}{blue:02x}")
    }
}

impl Chart {
    pub fn svg(&self) -> Result<String> {
        let points = || self.curves.iter().flat_map(|curve| curve.points.iter().copied());
        let tops = self.curves.iter().flat_map(|curve| &curve.ranges).map(|[_, _, most]| *most);
        let y_max = points().map(|(_, y)| y).chain(tops).fold(1e-9, f64::max);
        let y_range = match self.is_logarithmic {
            true => points().map(|(_, y)| y).fold(0.0, f64::min).floor()..y_max.ceil(),
            false => 0.0..1.08 * y_max,
        };
        let (x_range, x_labels) = match self.categories.len() {
            0 => (0.0..1.02 * points().map(|(x, _)| x).fold(1e-9, f64::max), 10),
            count => (-0.3..count as f64 - 0.7, count.min(12) + 1),
        };
        let y_labels =
            if self.is_logarithmic { (y_range.end - y_range.start) as usize + 1 } else { 6 };

        let mut svg = String::new();
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(12)
            .x_label_area_size(44)
            .y_label_area_size(70)
            .build_cartesian_2d(x_range, y_range)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.08))
            .label_style(FONT)
            .x_labels(x_labels)
            .y_labels(y_labels)
            .x_desc(&self.x_title)
            .y_desc(self.y_title)
            .x_label_formatter(&|&x| self.x_label(x))
            .y_label_formatter(&|&y| number(if self.is_logarithmic { 10f64.powf(y) } else { y }))
            .draw()?;
        for curve in &self.curves {
            let (colour, points) = (curve.colour(), curve.points.iter().copied());
            match curve.is_baseline {
                true => chart.draw_series(DashedLineSeries::new(
                    points.clone(),
                    6,
                    5,
                    colour.stroke_width(2),
                ))?,
                false => {
                    chart.draw_series(LineSeries::new(points.clone(), colour.stroke_width(2)))?
                }
            };
            if curve.points.len() <= 50 {
                let dot = ShapeStyle { filled: !curve.is_baseline, ..colour.into() };
                chart.draw_series(points.map(|point| Circle::new(point, 3, dot)))?;
            }
            chart.draw_series(curve.ranges.iter().map(|&[x, least, most]| {
                PathElement::new([(x, least), (x, most)], colour.mix(0.35).stroke_width(7))
            }))?;
        }
        area.present()?;
        drop((chart, area));
        Ok(svg)
    }

    fn x_label(&self, x: f64) -> String {
        match self.categories.get(x.round() as usize) {
            None if self.categories.is_empty() => number(x),
            Some(name) if (x - x.round()).abs() < 1e-6 => name.clone(),
            _ => String::new(),
        }
    }
}

/// Formats a number with up to three decimals, and no trailing zeros.
fn number(value: f64) -> String {
    ((value * 1e3).round() / 1e3 + 0.0).to_string()
}
