//! A signal in each phase of a reduce that spills, with I/O in flight.

use std::fs;

use nix::sys::signal::Signal::{SIGINT, SIGKILL, SIGTERM};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use walkdir::WalkDir;

use crate::job::{JobDir, Shape};
use crate::run::{BACK_ENDS, MIB, Running, eventually};

fn in_phase(flags: &str, has_begun: fn(&JobDir, &Running) -> bool) {
    let dir = JobDir::new(Shape::of(16, 3000, 1000));
    let server = dir.serve("127.0.0.1:0").unwrap();
    for io in BACK_ENDS {
        let flags = format!("{io} --from {} {flags}", server.address());
        for signal in [SIGINT, SIGTERM, SIGKILL] {
            // On a busy machine the run can be over before the signal is sent.
            let landed = (0..10).find_map(|_| {
                let mut running = dir.reduce(&flags).start();
                eventually(|| has_begun(&dir, &running) || running.has_ended());
                if !running.has_ended() {
                    kill(Pid::from_raw(running.child.id() as i32), signal).unwrap();
                }
                let ended = running.wait();
                let Ok(part) = fs::File::open(dir.path("out/part-r-00000")) else {
                    return Some(ended);
                };
                dir.shape.check_text(part);
                fs::remove_dir_all(dir.path("out")).unwrap();
                None
            });
            let ended = landed.expect("the run never stops");
            if signal == SIGKILL {
                assert_eq!(ended.status.code(), None, "{}", ended.stderr);
                assert_eq!(dir.list("out"), ["_temporary"]);
                dir.reduce(&flags).finishes();
            } else {
                ended.stops_with(128 + signal as i32);
            }
        }
    }
}

#[test]
fn while_fetched_maps_go_to_scratch() {
    in_phase("--one-pass never", |_, running| {
        let file = running.scratch_file().and_then(|path| path.metadata().ok());
        file.is_some_and(|file| file.len() > MIB)
    });
}

#[test]
fn while_runs_are_merged_on_disk() {
    in_phase("--merge-factor 2", |_, running| {
        let tasks = fs::read_dir(format!("/proc/{}/task", running.child.id()));
        tasks.into_iter().flatten().flatten().any(|task| {
            let stat = fs::read_to_string(task.path().join("stat")).unwrap_or_default();
            // The fourteenth and fifteenth fields are the thread's CPU time.
            stat.contains("(rm-disk-") && stat.split(' ').skip(13).take(2).any(|ticks| ticks != "0")
        })
    });
}

#[test]
fn while_the_output_is_written() {
    in_phase("", |dir, _| {
        let files = WalkDir::new(dir.path("out")).into_iter().flatten();
        files.flat_map(|file| file.metadata()).any(|file| file.len() > MIB)
    });
}
