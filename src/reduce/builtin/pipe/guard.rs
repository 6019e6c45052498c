//! Cleans up after a reducer if this process ends without unwinding, as on SIGKILL.
//!
//! A shell waits on a pipe whose other end only we hold. The kernel closes that however we end.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use nix::unistd::Pid;

/// The last line that it has read is the process group to kill. `$1` is the directory to remove, if any.
/// A process that is being killed can still make a file, hence the second try.
const SCRIPT: &str = r#"while read -r line; do group=$line; done
[ -z "$group" ] || kill -s KILL -- "-$group"
[ -z "$1" ] || rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }"#;

/// Dropping it dismisses the shell. There is none in a container that has no `/bin/sh`.
pub struct Guard(Option<Child>);

impl Guard {
    pub fn start(workspace: &Path) -> io::Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", SCRIPT, "ringmerge-guard"]).arg(workspace).current_dir("/");
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // In a group of its own, it outlives a signal that is sent to ours.
        match shell.process_group(0).spawn() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self(None)),
            shell => Ok(Self(Some(shell?))),
        }
    }

    /// Names the process group to kill, or takes it back before its id can pass to another.
    pub fn watch(&self, group: Option<Pid>) {
        if let Some(mut pipe) = self.0.as_ref().and_then(|shell| shell.stdin.as_ref()) {
            let line = group.map_or_else(|| "\n".into(), |group| format!("{group}\n"));
            // If someone has killed the shell, the reducer merely goes unguarded.
            _ = pipe.write_all(line.as_bytes());
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if let Some(shell) = &mut self.0 {
            _ = shell.kill();
            _ = shell.wait();
        }
    }
}
