//! Turns a waiting `perf record` or `perf stat` on and off, through the FIFOs of its `--control`.

use std::fs::File;
use std::io::{Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use ringmerge::job::error::usage;

pub struct PerfControl {
    commands: File,
    answers: File,
}

impl PerfControl {
    /// Returns `None` if `--perf-control` was not given.
    pub fn open(paths: &[PathBuf]) -> Result<Option<Self>> {
        let [commands, answers] = paths else {
            return Ok(None);
        };
        let open = |path: &PathBuf, writes: bool| {
            let file = File::options().read(!writes).write(writes).open(path);
            file.map_err(|error| usage!("--perf-control {}: {error}", path.display()))
        };
        Ok(Some(Self { commands: open(commands, true)?, answers: open(answers, false)? }))
    }

    /// Sends `enable` or `disable`, and returns once perf has done it.
    pub fn send(&mut self, command: &str) -> Result<()> {
        let mut exchange = || {
            self.commands.write_all(format!("{command}\n").as_bytes())?;
            let mut answer = [0; 16];
            let length = self.answers.read(&mut answer)?;
            ensure!(answer[..length].starts_with(b"ack"), "perf did not answer");
            Ok(())
        };
        exchange().context("--perf-control")
    }
}
