//! Finds the map outputs in a tree that Hadoop left behind.
//!
//! Invariant: the result is one job, with one attempt of every map. With a history, these are the
//! attempts that it names. Without, each is the latest finished attempt, for every map up to the
//! highest that left any trace. A missing map is an error, never a smaller job.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Context, Result, bail};
use walkdir::WalkDir;

use super::history::History;
use super::maps::{AttemptId, DATA_FILE, INDEX_FILE, Map, Maps, Place};
use crate::job::error::usage;

/// An attempt's directory, and which of the two files are in it.
struct Sighting {
    id: Box<str>,
    task: u32,
    attempt: u32,
    data_place: Option<u32>,
    index_place: Option<u32>,
}

/// Returns the job's id and its maps. With `wanted`, other jobs in the tree are passed over.
pub fn discover(
    root: &Path,
    wanted: Option<&str>,
    history: Option<&History>,
) -> Result<(String, Maps)> {
    // The attempt's directory may be the root itself, or one of its ancestors.
    let absolute = root.canonicalize().with_context(|| root.display().to_string())?;
    let mut jobs = BTreeSet::new();
    let mut places = HashMap::new();
    let mut sightings: Vec<Sighting> = Vec::new();

    let walk = WalkDir::new(&absolute)
        .follow_links(true)
        .into_iter()
        .filter_entry(|entry| entry.depth() == 0 || !holds_no_output(entry.file_name()));
    for entry in walk {
        let entry = entry.with_context(|| {
            format!("cannot search all of {}; name a directory further down", root.display())
        })?;
        let (path, name) = (entry.path(), entry.file_name());
        let is_output = name == DATA_FILE || name == INDEX_FILE;
        let attempt =
            if is_output { path.ancestors().find_map(attempt_of) } else { attempt_of(path) };
        let Some((dir, id, attempt)) = attempt else {
            if is_output {
                return Err(usage!(
                    "{} is not under a directory named after its map attempt, such as \
                     attempt_1700000000000_0001_m_000000_0, so its job and map are unknown",
                    path.display()
                ));
            }
            continue;
        };
        let job_id = format!("job_{}", attempt.job);
        let skip = wanted.is_some_and(|wanted| wanted != job_id);
        jobs.insert(job_id);
        if skip {
            continue;
        }
        if sightings.last().is_none_or(|last| *last.id != *id) {
            let AttemptId { task, attempt, .. } = attempt;
            sightings.push(Sighting {
                id: id.into(),
                task,
                attempt,
                data_place: None,
                index_place: None,
            });
        }
        if let (true, Some(sighting)) = (is_output, sightings.last_mut()) {
            let place = Place {
                before: dir.parent().unwrap_or(dir).into(),
                after: path.parent().unwrap_or(path).strip_prefix(dir)?.into(),
            };
            let next = places.len() as u32;
            let slot = if name == DATA_FILE {
                &mut sighting.data_place
            } else {
                &mut sighting.index_place
            };
            *slot = Some(*places.entry(place).or_insert(next));
        }
    }

    let job_id = only_job(root, jobs, wanted)?;
    let list = one_attempt_each(sightings, history)
        .with_context(|| format!("{job_id} in {}", root.display()))?;
    let mut places: Vec<_> = places.into_iter().collect();
    places.sort_unstable_by_key(|&(_, number)| number);
    Ok((job_id, Maps { list, places: places.into_iter().map(|(place, _)| place).collect() }))
}

/// Directories on a NodeManager's disks that are often private, or full of dangling links.
fn holds_no_output(name: &OsStr) -> bool {
    let name = name.as_encoded_bytes();
    name.starts_with(b"container_") || matches!(name, b"nmPrivate" | b"filecache" | b"lost+found")
}

fn attempt_of(dir: &Path) -> Option<(&Path, &str, AttemptId<'_>)> {
    let id = dir.file_name()?.to_str()?;
    Some((dir, id, AttemptId::parse(id)?))
}

fn only_job(root: &Path, jobs: BTreeSet<String>, wanted: Option<&str>) -> Result<String> {
    let (root, jobs) = (root.display(), Vec::from_iter(jobs));
    match (wanted, &jobs[..]) {
        (_, []) => Err(usage!(
            "{root} holds no job: there is no job.json in it and no map's {DATA_FILE} under it; \
             `ringmerge pack` makes a job of text files"
        )),
        (Some(wanted), _) if jobs.iter().any(|job| job == wanted) => Ok(wanted.into()),
        (Some(wanted), _) => Err(usage!("{root} holds {}, but not {wanted}", jobs.join(", "))),
        (None, [job]) => Ok(job.clone()),
        (None, _) => {
            Err(usage!("{root} holds several jobs: {}; choose one with --job", jobs.join(", ")))
        }
    }
}

fn one_attempt_each(mut sightings: Vec<Sighting>, history: Option<&History>) -> Result<Vec<Map>> {
    sightings.sort_unstable_by_key(|seen| (seen.task, seen.attempt, seen.data_place));
    if sightings.iter().all(|seen| seen.data_place.is_none()) {
        bail!(
            "no map has a {DATA_FILE}; Hadoop deletes them when the job ends, so copy the tree \
             before that, or set yarn.nodemanager.delete.debug-delay-sec"
        );
    }
    match history {
        Some(history) => successful_attempts(&mut sightings, history),
        None => latest_attempts(&mut sightings),
    }
}

/// The map, if the sightings of one attempt have both its files.
fn finished(attempt: &mut [Sighting]) -> Option<Map> {
    let data_place = attempt.iter().find_map(|seen| seen.data_place)?;
    let index_place = attempt.iter().find_map(|seen| seen.index_place)?;
    let (number, id) = (attempt[0].task, std::mem::take(&mut attempt[0].id));
    Some(Map { id, number, data_place, index_place })
}

fn successful_attempts(sightings: &mut [Sighting], history: &History) -> Result<Vec<Map>> {
    let maps = history.attempts.len();
    if let Some(extra) = sightings.last().filter(|seen| seen.task as usize >= maps) {
        bail!("found output of {}, but the history has only {maps} maps", extra.id);
    }
    let find = |(map, &attempt)| {
        let start = sightings.partition_point(|seen| (seen.task, seen.attempt) < (map, attempt));
        let end = sightings.partition_point(|seen| (seen.task, seen.attempt) <= (map, attempt));
        finished(&mut sightings[start..end]).with_context(|| {
            format!(
                "there is no whole output of {}, the attempt of map {map} that succeeded; \
                 gather the local directories of every node that ran a map",
                history.attempt_id(map)
            )
        })
    };
    (0..).zip(&history.attempts).map(find).collect()
}

fn latest_attempts(sightings: &mut [Sighting]) -> Result<Vec<Map>> {
    let mut maps = Vec::new();
    for task in sightings.chunk_by_mut(|a, b| a.task == b.task) {
        let number = maps.len() as u32;
        if task[0].task != number {
            bail!(
                "there is no output of map {number}, although map {} has one; \
                 gather the local directories of every node that ran a map",
                task[0].task
            );
        }
        let attempts = task.chunk_by_mut(|a, b| a.attempt == b.attempt);
        let Some(map) = attempts.rev().find_map(finished) else {
            let last = &task[task.len() - 1];
            let missing = if last.data_place.is_some() { INDEX_FILE } else { DATA_FILE };
            bail!("no attempt of map {number} finished: {} has no {missing}", last.id);
        };
        maps.push(map);
    }
    Ok(maps)
}
