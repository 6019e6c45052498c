//! What a test of io_uring does on a host that refuses it.

use std::io::{self, Write};

/// Fails under CI, where a skip would go unseen. Elsewhere it says that the test is skipped, past
/// the harness, which hides the output of a test that passes.
#[track_caller]
pub fn refused(why: impl std::fmt::Display) {
    let is_ci = std::env::var("CI").is_ok_and(|value| !["", "0", "false"].contains(&&*value));
    assert!(!is_ci, "CI must run the tests of io_uring, but {why}");
    let thread = std::thread::current();
    let _ = writeln!(io::stderr(), "SKIPPED {}: {why}", thread.name().unwrap_or_default());
}
