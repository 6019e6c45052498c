//! Adds up what each shuffle server has sent, to name the slowest.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

/// For each host, the bytes received and the total transfer time.
#[derive(Default)]
pub struct Hosts(Mutex<HashMap<String, (u64, Duration)>>);

impl Hosts {
    pub fn add(&self, host: &str, bytes: u64, time: Duration) {
        let mut hosts = self.0.lock().expect("nothing panics under it");
        let sums = hosts.entry(host.into()).or_default();
        *sums = (sums.0 + bytes, sums.1 + time);
    }

    /// Describes the host with the lowest rate, or returns an empty string if there are no hosts.
    /// Ignores hosts that took less than the mean time: a host with little to send has a low rate
    /// but delays nothing.
    pub fn slowest(&self) -> String {
        let hosts = self.0.lock().expect("nothing panics under it");
        let mean = hosts.values().map(|sums| sums.1).sum::<Duration>() / hosts.len().max(1) as u32;
        (hosts.iter().filter(|(_, sums)| sums.1 >= mean))
            .map(|(host, (bytes, time))| (host, *bytes as f64 / 1048576.0, time.as_secs_f64()))
            .min_by(|a, b| (a.1 / a.2).total_cmp(&(b.1 / b.2)))
            .map(|(host, mib, seconds)| format!("{host} ({mib:.1} MiB in {seconds:.2} s)"))
            .unwrap_or_default()
    }
}
