//! Handles termination signals. Each ends the process within a second, whatever the process is doing.
//!
//! A signal first asks the work to stop, so that it unwinds and cleans up as after any error. Work
//! that is stuck in a system call, such as a write to a pipe that nobody reads, cannot unwind:
//! after [`GRACE`] the signal thread cleans up in its place and exits.

use std::time::Duration;
use std::{io, thread};

use libc::{
    SIGALRM, SIGHUP, SIGINT, SIGIO, SIGPWR, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGVTALRM, SIGXCPU,
    SIGXFSZ,
};
use ringmerge::job::interrupt::Interrupt;
use signal_hook::iterator::Signals;

use crate::out_of_memory;

const GRACE: Duration = Duration::from_millis(600);

/// The other signals that end a process by default, except faults and the profilers' SIGPROF. Batch
/// systems send SIGUSR1, SIGUSR2 or SIGXCPU before they kill a job.
const ALSO_ENDING: [libc::c_int; 9] =
    [SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGVTALRM, SIGXCPU, SIGPWR, SIGIO];

/// Takes over the signals for the rest of the process's life.
pub fn install() -> io::Result<Interrupt> {
    out_of_memory::catch_aborts()?;
    // Catching SIGXFSZ turns a file size limit into a failed write, which is reported.
    let always = [SIGINT, SIGTERM, SIGXFSZ].into_iter();
    let mut signals = Signals::new(always.chain(ALSO_ENDING.into_iter().filter(is_default)))?;
    let interrupt = Interrupt::default();
    let watcher = interrupt.clone();
    thread::Builder::new().name("signals".into()).spawn(move || {
        let Some(signal) = signals.forever().find(|&signal| signal != SIGXFSZ) else {
            return;
        };
        let status = if out_of_memory::has_happened() { 1 } else { 128 + signal };
        watcher.raise(status as u8);
        thread::sleep(GRACE);
        out_of_memory::make_room_for_cleaning();
        watcher.abandon();
        // This is `_exit`, since the handlers of `exit` may wait for a stuck thread. Each Streaming
        // reducer's guard process sees this process end, and kills that reducer.
        signal_hook::low_level::exit(status);
    })?;
    out_of_memory::keep_reserves()?;
    Ok(interrupt)
}

/// Whether `signal` has its default action. The parent may have set it to be ignored, as `nohup` does with SIGHUP.
fn is_default(&signal: &libc::c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with a null new action the call changes nothing.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_DFL
    }
}
