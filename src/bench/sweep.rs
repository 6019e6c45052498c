//! Expands the `--sweep` flags into *points*: one for each combination of their values. Performs no I/O.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::job::error::usage;

/// One flag, and the values to try.
#[derive(Clone, Debug)]
pub struct Axis {
    pub name: String,
    values: Vec<String>,
}

/// The name and value of each swept flag at one point, as the user wrote them.
pub type Swept = BTreeMap<String, String>;

impl Axis {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let (name, list) =
            text.split_once('=').ok_or("expected NAME=LIST, such as memory=64m,256m,1g")?;
        let values = list.split(',').map(|value| value.trim().into()).collect();
        Ok(Self { name: name.into(), values })
    }
}

/// Every combination of the axes' values, the last axis changing fastest.
pub fn points<'a>(axes: impl IntoIterator<Item = &'a Axis>) -> Result<Vec<Swept>> {
    const POINTS_MAX: usize = 10_000;
    let mut points = vec![Swept::new()];
    for Axis { name, values } in axes {
        if points[0].contains_key(name) {
            return Err(usage!("--sweep {name} is given twice; list its values in one"));
        }
        if points.len() * values.len() > POINTS_MAX {
            return Err(usage!("--sweep: that is more than {POINTS_MAX} combinations"));
        }
        let with_each_value = |point: Swept| {
            values.iter().map(move |value| {
                point.clone().into_iter().chain([(name.clone(), value.clone())]).collect()
            })
        };
        points = points.into_iter().flat_map(with_each_value).collect();
    }
    Ok(points)
}

/// Formats a point, such as `io=sync memory=1g`.
pub fn label(swept: &Swept) -> String {
    Vec::from_iter(swept.iter().map(|(name, value)| format!("{name}={value}"))).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn crossed(flags: &[&str]) -> Result<Vec<String>> {
        let axes = Vec::from_iter(flags.iter().map(|flag| Axis::parse(flag).unwrap()));
        Ok(points(&axes)?.iter().map(label).collect())
    }

    #[test]
    fn axes_are_crossed() {
        assert_eq!(
            crossed(&["b=1, 2", "a=x,y"]).unwrap(),
            ["a=x b=1", "a=y b=1", "a=x b=2", "a=y b=2"]
        );
        assert_eq!(crossed(&[]).unwrap(), [""]);
        assert!(crossed(&["io=sync", "io=uring"]).is_err());
    }
}
