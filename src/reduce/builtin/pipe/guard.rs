//! Cleans up after a reducer if this process ends without unwinding, as on SIGKILL.
//!
//! A shell waits on a pipe whose write end only we hold. The kernel closes that end however we
//! exit.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use nix::unistd::Pid;

/// At end of file, kills the process group named by the last line read, and removes the directory
/// `$1`, if any. A process that is being killed can still create a file, hence the second `rm`.
const SCRIPT: &str = r#"while read -r line; do group=$line; done
[ -z "$group" ] || kill -s KILL -- "-$group"
[ -z "$1" ] || rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }"#;

/// The cleanup shell, which is killed on drop. `None` on a system without `/bin/sh`.
pub struct Guard(Option<Child>);

impl Guard {
    pub fn start(workspace: &Path) -> io::Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", SCRIPT, "ringmerge-guard"]).arg(workspace).current_dir("/");
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // In its own process group, the shell survives a signal that is sent to our group.
        match shell.process_group(0).spawn() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self(None)),
            shell => Ok(Self(Some(shell?))),
        }
    }

    /// Sets the process group to kill. Clear it with `None` before the group's id can be reused.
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
