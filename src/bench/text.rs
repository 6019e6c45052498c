//! The report as text: one measurement in full, or a table of a sweep.

use std::fmt::{self, Formatter};

use super::report::{Measurement, Report};
use super::verdict::Load;
use super::wording::Line;

impl fmt::Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.title())?;
        write_lines(f, self.setup())?;
        match &self.results[..] {
            [result] if result.swept.is_empty() => {
                write_lines(f, result.settings())?;
                writeln!(f)?;
                write_lines(f, result.figures())?;
                result.explain(f)?;
            }
            _ => self.table(f)?,
        }
        if self.results.iter().any(|result| result.change.is_some()) {
            writeln!(f)?;
            write_lines(f, self.changes())?;
        }
        write_lines(f, self.notes.iter().map(|note| ("Note", note.clone())))
    }
}

fn write_lines(f: &mut Formatter<'_>, lines: impl IntoIterator<Item = Line>) -> fmt::Result {
    lines.into_iter().try_for_each(|(heading, text)| writeln!(f, "{heading:10}{text}"))
}

impl Report {
    fn table(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let rows = self.sweep_rows();
        let width =
            |column: usize| rows.iter().map(|row| row[column].chars().count()).fold(5, usize::max);
        let (swept, last) = (self.results[0].swept.len(), rows[0].len() - 1);
        writeln!(f)?;
        for row in &rows {
            for (column, cell) in row[..last].iter().enumerate() {
                match column < swept {
                    true => write!(f, "{cell:0$} ", width(column))?,
                    false => write!(f, "  {cell:>0$}", width(column))?,
                }
            }
            writeln!(f, "  {}", row[last])?;
        }
        writeln!(f)?;
        write_lines(f, [("Fastest", self.ranking())])?;
        self.contenders()[0].explain(f)
    }
}

impl Measurement {
    fn explain(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "\n{}", self.loads_heading())?;
        for Load { resource, basis, needs_s, share } in &self.verdict.loads {
            writeln!(f, "  {:15}{needs_s:7.3} s{:5.0}%  {basis}", resource.name(), 100.0 * share)?;
        }
        writeln!(f)?;
        write_lines(f, self.verdict.conclusion())
    }
}
