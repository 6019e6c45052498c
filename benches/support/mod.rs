//! Generated jobs, and a way to time contenders side by side.
#![allow(dead_code, reason = "each benchmark uses a part")]

use std::path::PathBuf;
use std::process::{Command, Stdio};

use ringmerge::Groups;
use tempfile::TempDir;

pub const COMMAND: &str = env!("CARGO_BIN_EXE_ringmerge");

pub fn temp_dir() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Runs `ringmerge gen` with these flags.
pub fn generate(flags: &str) -> TempDir {
    let dir = temp_dir();
    let mut command = Command::new(COMMAND);
    command.arg("gen").args(flags.split(' ')).arg("--out").arg(dir.path());
    assert!(
        command.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().success(),
        "gen {flags}"
    );
    dir
}

/// Each map's `file.out`, in map order.
pub fn map_outputs(job: &TempDir) -> Vec<PathBuf> {
    let entries =
        walkdir::WalkDir::new(job.path()).sort_by_file_name().into_iter().map(Result::unwrap);
    entries
        .filter(|entry| entry.file_name() == "file.out")
        .map(walkdir::DirEntry::into_path)
        .collect()
}

/// Whether a case is among those named after `cargo bench --bench NAME --`. With none, all are.
pub fn is_selected(case: &str) -> bool {
    let filters: Vec<_> =
        std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    filters.is_empty() || filters.iter().any(|filter| case.contains(filter))
}

/// Records, groups, and the sum of the values' first bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals(pub u64, pub u64, pub u64);

impl Totals {
    #[inline(always)]
    pub fn add(&mut self, starts_group: bool, value: &[u8]) {
        *self = Self(self.0 + 1, self.1 + u64::from(starts_group), self.2 + u64::from(value[0]));
    }

    pub fn of(mut groups: Groups) -> Self {
        let mut totals = Self::default();
        while let Some(record) = groups.next_record().unwrap() {
            totals.add(record.starts_group, record.value);
        }
        totals
    }
}

/// Runs the contenders in turn, `rounds` times, and gives the median of what each returns.
pub fn medians<const N: usize>(
    rounds: usize,
    mut contenders: [&mut dyn FnMut() -> f64; N],
) -> [f64; N] {
    let rounds: Vec<_> =
        (0..rounds).map(|_| contenders.each_mut().map(|contender| contender())).collect();
    std::array::from_fn(|contender| median(rounds.iter().map(|round| round[contender])))
}

pub fn median(figures: impl Iterator<Item = f64>) -> f64 {
    let mut figures = Vec::from_iter(figures);
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// The CPU time of all threads so far.
pub fn cpu_s() -> f64 {
    let time = nix::time::ClockId::CLOCK_PROCESS_CPUTIME_ID.now().unwrap();
    std::time::Duration::from(time).as_secs_f64()
}

/// Touches and frees 768 MiB of huge pages. In a virtual machine, the first touch of a page can
/// cost ten times as much as a later one.
pub fn warm_memory() {
    let node = ringmerge::Node::builder().memory(2 << 30).scratch_limit(0).start().unwrap();
    let (inputs, _groups) = node.reduce(&ringmerge::Job::new(ringmerge::Order::raw()), 2).unwrap();
    let (mut writer, value) = (inputs.writer(0).unwrap(), vec![0; 1 << 16]);
    (0..12 << 10).for_each(|_| writer.push(b"", &value).unwrap());
}
