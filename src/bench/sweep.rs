//! From `--sweep` flags to the list of settings to measure.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::ValueEnum;

use super::machine;
use crate::job::error::usage;
use crate::job::runner::{Io, Tuning};
use crate::job::units::{self, Cores};

/// One setting, and the values to try, each with its spelling.
#[derive(Clone, Debug)]
pub struct Axis {
    name: String,
    values: Vec<(String, Setting)>,
}

#[derive(Clone, Copy, Debug)]
enum Setting {
    Memory(u64),
    /// How many, not which.
    Cores(usize),
    MergeFactor(u32),
    Io(Io),
}

/// One row of the table.
#[derive(Clone)]
pub struct Point {
    /// The swept settings, as they were spelled.
    pub swept: BTreeMap<String, String>,
    pub tuning: Tuning,
}

impl Axis {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (name, list) =
            text.split_once('=').ok_or("expected NAME=LIST, such as memory=64m,256m,1g")?;
        let at_least = |least: u32, value: &str| {
            let number = value.parse().ok().filter(|&number| number >= least);
            number.ok_or(format!("expected a number from {least}"))
        };
        let setting = |value: &str| match name {
            "memory" => units::memory(value).map(Setting::Memory),
            "cores" => at_least(1, value).map(|count| Setting::Cores(count as usize)),
            "merge-factor" => at_least(2, value).map(Setting::MergeFactor),
            "io" => Io::from_str(value, false)
                .map(Setting::Io)
                .or(Err("expected auto, uring or sync".into())),
            _ => Err("only memory, cores, merge-factor and io can be swept".into()),
        };
        let values = list.split(',').map(str::trim).map(|value| match setting(value) {
            Ok(setting) => Ok((value.into(), setting)),
            Err(problem) => Err(format!("{name}={value}: {problem}")),
        });
        Ok(Self { name: name.into(), values: values.collect::<Result<_, _>>()? })
    }
}

/// Every combination of the axes' values, the last axis changing fastest.
pub fn points(axes: &[Axis], tuning: &Tuning) -> Result<Vec<Point>> {
    let allowed = machine::allowed_cores()?;
    let cores = tuning.resources.cores.as_ref().map_or(&allowed, |cores| &cores.0);
    if let Some(core) = cores.iter().find(|core| !allowed.contains(core)) {
        return Err(usage!("--cores: this process may not run on core {core}"));
    }
    cross(axes, tuning, cores)
}

fn cross(axes: &[Axis], tuning: &Tuning, cores: &[usize]) -> Result<Vec<Point>> {
    let mut points = vec![Point { swept: BTreeMap::new(), tuning: tuning.clone() }];
    for Axis { name, values } in axes {
        let mut crossed = Vec::new();
        for (point, (spelling, setting)) in
            points.iter().flat_map(|point| values.iter().map(move |value| (point, value)))
        {
            let Point { mut swept, mut tuning } = point.clone();
            if swept.insert(name.clone(), spelling.clone()).is_some() {
                return Err(usage!("--sweep {name} is given twice; list its values in one"));
            }
            match *setting {
                Setting::Memory(bytes) => tuning.resources.memory = Some(bytes),
                Setting::MergeFactor(runs) => tuning.resources.merge_factor = Some(runs),
                Setting::Io(io) => tuning.resources.io = io,
                Setting::Cores(count) => {
                    let have = units::show_count(cores.len() as u64, "core");
                    let first = cores
                        .get(..count)
                        .ok_or_else(|| usage!("--sweep cores={count}: there are {have} to use"))?;
                    tuning.resources.cores = Some(Cores(first.to_vec()));
                }
            }
            crossed.push(Point { swept, tuning });
        }
        points = crossed;
    }
    Ok(points)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn crossed(flags: &[&str]) -> Result<Vec<Point>> {
        let axes: Vec<_> = flags.iter().map(|flag| Axis::parse(flag).unwrap()).collect();
        cross(&axes, &Tuning::default(), &[4, 6, 7])
    }

    #[test]
    fn axes_are_crossed_and_cores_are_the_first_so_many() {
        let points = crossed(&["memory=16m,1g", "cores=1,2"]).unwrap();
        let settings: Vec<_> = points
            .into_iter()
            .map(|Point { tuning, .. }| {
                (tuning.resources.memory.unwrap() >> 20, tuning.resources.cores.unwrap().0)
            })
            .collect();
        assert_eq!(
            settings,
            [(16, vec![4]), (16, vec![4, 6]), (1024, vec![4]), (1024, vec![4, 6])]
        );
        assert_eq!(crossed(&[]).unwrap().len(), 1);
    }

    #[test]
    fn a_sweep_that_cannot_run_is_refused() {
        for flag in
            ["memory", "memory=", "memory=1m", "cores=0", "merge-factor=1", "io=aio", "maps=1,2"]
        {
            assert!(Axis::parse(flag).is_err(), "{flag}");
        }
        assert!(crossed(&["cores=4"]).is_err());
        assert!(crossed(&["io=sync", "io=uring"]).is_err());
    }
}
