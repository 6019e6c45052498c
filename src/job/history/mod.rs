//! A job's history (`.jhist`): how many maps it had, and which attempt of each succeeded.
//!
//! The map outputs alone show neither. A mapper that throws leaves a short output whose checksums
//! are valid, and nothing marks the last map.

mod avro;
mod events;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::allowance::Allowance;
use super::error::usage;
use super::maps::AttemptId;
use super::text_file;
use events::Fields;

pub struct History {
    pub job_id: String,
    pub reduces: u32,
    /// The number of each map's successful attempt.
    pub attempts: Vec<u32>,
}

impl History {
    pub fn read(path: &Path, allowance: &Allowance) -> Result<Self> {
        let read = || {
            let mut replay = Replay::default();
            events::read(text_file::open(path)?, allowance, |kind, event| {
                replay.apply(kind, event)
            })?;
            replay.finish()
        };
        read().map_err(|error| usage!("--history {}: {error:#}", path.display()))
    }

    pub fn attempt_id(&self, map: u32) -> String {
        let job = self.job_id.replacen("job_", "attempt_", 1);
        format!("{job}_m_{map:06}_{}", self.attempts[map as usize])
    }
}

#[derive(Default)]
struct Replay {
    /// The job's id, and its numbers of maps and reduces.
    job: Option<(String, u32, u32)>,
    succeeded: BTreeMap<u32, u32>,
}

impl Replay {
    fn apply(&mut self, kind: &str, event: Fields) -> Result<()> {
        let attempt = event.successful_attempt_id.as_deref().or(event.attempt_id.as_deref());
        match (kind, attempt.and_then(AttemptId::parse)) {
            ("JOB_INITED", _) => {
                let job = || Some((event.jobid.clone()?, event.total_maps?, event.total_reduces?));
                ensure!(self.job.is_none(), "a second job starts here");
                self.job = Some(job().context("JOB_INITED lacks the job's id or its counts")?);
            }
            // Of two speculative attempts that both finish, Hadoop keeps the first.
            ("MAP_ATTEMPT_FINISHED", Some(id)) => {
                _ = self.succeeded.entry(id.task).or_insert(id.attempt)
            }
            ("TASK_FINISHED", Some(id)) => _ = self.succeeded.insert(id.task, id.attempt),
            // Hadoop withdraws an attempt that had succeeded if its output cannot be fetched.
            ("MAP_ATTEMPT_FAILED" | "MAP_ATTEMPT_KILLED", Some(id))
                if self.succeeded.get(&id.task) == Some(&id.attempt) =>
            {
                self.succeeded.remove(&id.task);
            }
            _ => {}
        }
        Ok(())
    }

    fn finish(self) -> Result<History> {
        let (job_id, maps, reduces) =
            self.job.context("the job never started: no JOB_INITED event")?;
        if let Some(map) = (0..maps).find(|map| !self.succeeded.contains_key(map)) {
            bail!(
                "no attempt of map {map} succeeded ({job_id} has {maps} maps); either the job \
                 failed, or this history was copied before its maps had ended"
            );
        }
        ensure!(
            self.succeeded.len() == maps as usize,
            "more maps succeed in it than the {maps} that {job_id} has"
        );
        Ok(History { job_id, reduces, attempts: self.succeeded.into_values().collect() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The successful attempt of a job's only map, after events of these types and attempts.
    fn winner(events: &[(&str, u32)]) -> Option<u32> {
        let mut replay = Replay { job: Some(("job_1_1".into(), 1, 1)), ..Replay::default() };
        for &(kind, attempt) in events {
            let attempt_id = Some(format!("attempt_1_1_m_000000_{attempt}"));
            replay.apply(kind, Fields { attempt_id, ..Fields::default() }).unwrap();
        }
        replay.finish().ok().map(|history| history.attempts[0])
    }

    #[test]
    fn speculative_and_withdrawn_attempts_are_not_the_maps_output() {
        let [done, task] = ["MAP_ATTEMPT_FINISHED", "TASK_FINISHED"];
        let [failed, killed] = ["MAP_ATTEMPT_FAILED", "MAP_ATTEMPT_KILLED"];
        assert_eq!(winner(&[(done, 0), (task, 0), (done, 1), (killed, 1)]), Some(0));
        assert_eq!(winner(&[(done, 0), (done, 1), (task, 1)]), Some(1));
        assert_eq!(winner(&[(done, 0), (task, 0), (failed, 0), (done, 1000)]), Some(1000));
        assert_eq!(winner(&[(done, 0), (task, 0), (killed, 0)]), None);
        assert_eq!(winner(&[("MAP_ATTEMPT_STARTED", 0)]), None);
    }
}
