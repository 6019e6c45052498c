//! Puts the library's errors in the command's terms: attempt ids for map numbers, and flags.

use std::io::ErrorKind::{AlreadyExists, NotADirectory, PermissionDenied, ReadOnlyFilesystem};

use anyhow::{Error as Failure, anyhow};

use super::JobPlan;
use crate::job::error::{Stdout, usage};
use crate::reduce::builtin::{PipeError, ReducerError};
use crate::reduce::output::OutputError;
use crate::{Damage, Error};

/// A failure that a run with fewer partitions or threads at once may not have.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Shortage(pub String);

pub fn is_shortage(error: &Error) -> bool {
    match error {
        Error::CodecTooLarge { .. } | Error::ScratchLimit { .. } => true,
        Error::System { cause, .. } | Error::Unreadable { cause, .. } => lacks_descriptors(cause),
        _ => false,
    }
}

fn lacks_descriptors(cause: &std::io::Error) -> bool {
    cause.raw_os_error() == Some(libc::EMFILE)
}

pub fn reducer_error(plan: &JobPlan, error: ReducerError) -> Failure {
    match error {
        ReducerError::Input(error) if is_shortage(&error) => {
            Shortage(format!("{:#}", engine_error(plan, error))).into()
        }
        ReducerError::Output(OutputError::File { error: ref cause, .. })
            if lacks_descriptors(cause) =>
        {
            Shortage(error.to_string()).into()
        }
        ReducerError::Pipe(PipeError::SharedDir(_)) => Shortage(error.to_string()).into(),
        ReducerError::Input(error) => engine_error(plan, error),
        ReducerError::Output(OutputError::Write(cause)) if plan.files.is_none() => {
            Failure::new(cause).context(Stdout)
        }
        ReducerError::Output(OutputError::Format(_)) => {
            anyhow!("{error} (see --key-type, --value-type)")
        }
        error => error.into(),
    }
}

/// A directory that is taken or forbidden is a usage error. A full disk is a failed run.
pub fn output_dir_error(error: OutputError) -> Failure {
    let is_wrong_call = match &error {
        OutputError::Exists(_) => true,
        OutputError::File { error, .. } => matches!(
            error.kind(),
            AlreadyExists | NotADirectory | PermissionDenied | ReadOnlyFilesystem
        ),
        _ => false,
    };
    match is_wrong_call {
        true => usage!("--output: {error}"),
        false => error.into(),
    }
}

fn engine_error(plan: &JobPlan, error: Error) -> Failure {
    let (map, flags) = match error {
        Error::Invalid(reason) => return usage!("{reason}"),
        Error::Damaged { map, damage: Damage::Lengths { .. } | Damage::Codec(_), .. }
        | Error::Malformed { map, .. } => (Some(map), "--codec"),
        Error::WrongKeyType { map, .. } | Error::Unsorted { map, .. } => {
            (Some(map), "--key-type, --conf")
        }
        Error::KeyTooLarge { map, .. } => (Some(map), "--max-key-size"),
        Error::RecordTooLarge { map, .. } => (Some(map), "--memory"),
        Error::CodecTooLarge { map, .. } => (Some(map), "--memory, --concurrent-reduces"),
        Error::Fetch { .. } => (None, "--from, --read-timeout, --retry-for"),
        Error::Scratch { .. } => (None, "--scratch"),
        Error::ScratchLimit { .. } => (None, "--memory, --scratch-limit"),
        error => return error.into(),
    };
    let failure = match &error {
        Error::Unsorted { map, previous, key } => anyhow!(
            "map {map} is not sorted: {previous} comes before {key}; \
             check that the job's key type and comparator are those that the maps used (see {flags})"
        ),
        _ => anyhow!("{error} (see {flags})"),
    };
    match map.and_then(|number| plan.job.maps.list.iter().find(|map| map.number == number)) {
        Some(map) if !error.to_string().contains(&*map.id) => failure.context(map.id.clone()),
        _ => failure,
    }
}
