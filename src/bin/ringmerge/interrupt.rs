//! SIGINT and SIGTERM end the process within a second, whatever it is doing.
//!
//! A signal first asks the work to stop, so that it unwinds and cleans up as after any error. Work
//! that is stuck in a system call, such as a write to a pipe that nobody reads, cannot unwind:
//! after [`GRACE`] the signal thread cleans up in its place and exits.

use std::time::Duration;
use std::{io, thread};

use ringmerge::job::interrupt::Interrupt;
use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

const GRACE: Duration = Duration::from_millis(600);

/// Takes over the signals for the rest of the process's life.
pub fn install() -> io::Result<Interrupt> {
    // Catching SIGXFSZ turns a file size limit into a failed write, which is reported.
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGXFSZ])?;
    let interrupt = Interrupt::default();
    let watcher = interrupt.clone();
    thread::Builder::new().name("signals".into()).spawn(move || {
        let Some(signal) = signals.forever().find(|&signal| signal != SIGXFSZ) else {
            return;
        };
        watcher.raise(128 + signal as u8);
        thread::sleep(GRACE);
        watcher.abandon();
        // Not `exit`, which would wait for the lock of a blocked stdout.
        signal_hook::low_level::exit(128 + signal);
    })?;
    Ok(interrupt)
}
