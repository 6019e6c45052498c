//! One node under a storage service's load: small requests beside compactions and sorts, with cancels,
//! idle readers and a budget that keeps changing. Every result is checked.
//!
//! `cargo bench --bench soak -- MINUTES` runs that long; the default is two. A small request's latency
//! counts from when it was due, so a stall shows in every request that it delays.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use hdrhistogram::Histogram;
use parking_lot::Mutex;
use ringmerge::{Error, Groups, Job, Node, Order, Result, Source};

const MIB: u64 = 1 << 20;
const BUDGETS_MIB: [u64; 4] = [256, 64, 384, 128];
const REQUEST_EVERY: Duration = Duration::from_millis(2);
const VALUE: [u8; 92] = [7; 92];

struct Service {
    node: Node,
    job: Job,
    end: Instant,
    latencies_us: Mutex<Histogram<u64>>,
    large_records: AtomicU64,
    cancels: AtomicU64,
}

/// A source whose keys are `input`, `input + inputs`, and so on, below `records`.
fn series(input: u64, inputs: u64, records: u64) -> Source {
    Source::from_fn(async move |mut out| {
        for number in (input..records).step_by(inputs as usize) {
            out.push(&number.to_be_bytes(), &VALUE).await;
        }
        Ok::<_, Infallible>(())
    })
}

impl Service {
    /// Merges 1 GB from 32 inputs, on all cores. One merge in five is dropped partway.
    fn compact(&self, rng: &mut Rng) -> Result<()> {
        const RECORDS: u64 = 10_000_000;
        let groups = self.node.merge(&self.job, (0..32).map(|input| series(input, 32, RECORDS)))?;
        let ranges =
            groups.fold_ranges(Option::default, |range: &mut Option<(u64, u64)>, record| {
                let number = u64::from_be_bytes(record.key.try_into().unwrap());
                let (_, next) = range.get_or_insert((number, number));
                assert_eq!(std::mem::replace(next, number + 1), number);
                Ok::<_, Error>(())
            });
        let (mut next, stop) = (0, rng.u64(..5 * RECORDS));
        for range in ranges {
            let (start, end) = range?.expect("a range has a record");
            assert_eq!(std::mem::replace(&mut next, end), start);
            self.large_records.fetch_add(end - start, Relaxed);
            if next > stop {
                self.cancels.fetch_add(1, Relaxed);
                return Ok(());
            }
        }
        assert_eq!(next, RECORDS);
        Ok(())
    }

    /// Sorts 13 to 420 MB, with a pause before `finish` and another while reading. One sort in five is cancelled.
    fn sort(&self, rng: &mut Rng) -> Result<()> {
        let (records, mut sorter) = (1u64 << rng.u32(17..23), self.node.sort(&self.job)?);
        for index in 0..records {
            sorter.push(&(index * 2_654_435_761 % records).to_be_bytes(), &VALUE)?;
        }
        thread::sleep(Duration::from_millis(rng.u64(..2000)));
        let (mut groups, stop) = (sorter.finish()?, rng.u64(..5 * records));
        for number in 0..records {
            if number == stop {
                groups.control().cancel();
                self.cancels.fetch_add(1, Relaxed);
                return Ok(());
            }
            assert_eq!(groups.next_record()?.unwrap().key, number.to_be_bytes());
            if number == 1000 {
                thread::sleep(Duration::from_millis(rng.u64(..2000)));
            }
        }
        self.large_records.fetch_add(records, Relaxed);
        Ok(())
    }

    /// Starts a reduce of 200 records. `kind` picks four sources, a sorter or four writers.
    async fn start_small(&self, kind: u64) -> Result<Groups> {
        if kind == 0 {
            return self.node.merge(&self.job, (0..4).map(|input| series(input, 4, 200)));
        }
        if kind == 1 {
            let mut sorter = self.node.sort(&self.job)?;
            for number in (0..200u64).rev() {
                sorter.push_async(&number.to_be_bytes(), &VALUE).await?;
            }
            return sorter.finish_async().await;
        }
        let (inputs, groups) = self.node.reduce(&self.job, 4)?;
        for input in 0..4 {
            let mut writer = inputs.writer(input)?;
            for number in (u64::from(input)..200).step_by(4) {
                writer.push_async(&number.to_be_bytes(), &VALUE).await?;
            }
            writer.finish_async().await?;
        }
        Ok(groups)
    }

    /// One request in a hundred has a reader that stops for two seconds, and then goes away.
    async fn request(self: Arc<Self>, number: u64, due: Instant) {
        let mut groups = self.start_small(number % 3).await.unwrap();
        for key in 0..200u64 {
            assert_eq!(groups.next_record_async().await.unwrap().unwrap().key, key.to_be_bytes());
            if number.is_multiple_of(100) {
                self.cancels.fetch_add(1, Relaxed);
                return tokio::time::sleep(Duration::from_secs(2)).await;
            }
        }
        assert!(groups.next_record_async().await.unwrap().is_none());
        self.latencies_us.lock().record(due.elapsed().as_micros() as u64).unwrap();
    }

    /// Changes the budget every three seconds, and prints up to ten lines.
    fn watch(&self) {
        println!(
            "minute  requests  p50 ms  p99 ms  max ms  large GB  cancels  slowest shrink s  RSS MiB: at 64  peak"
        );
        let (start, mut all) = (Instant::now(), Histogram::<u64>::new(3).unwrap());
        for line in 1..=10 {
            let (mut shrink_s, mut low_mib, mut peak_mib) = (0f64, 0, 0);
            while start.elapsed() < (self.end - start) * line / 10 {
                for budget_mib in BUDGETS_MIB {
                    let changed = Instant::now();
                    self.node.set_memory(budget_mib * MIB).unwrap();
                    assert!(self.node.wait_shrunk(Duration::from_secs(60)));
                    shrink_s = shrink_s.max(changed.elapsed().as_secs_f64());
                    for _ in 0..30 {
                        let rss_mib = rss_bytes() / MIB;
                        assert!(
                            rss_mib < budget_mib + 32,
                            "{rss_mib} MiB in a budget of {budget_mib}"
                        );
                        peak_mib = peak_mib.max(rss_mib);
                        low_mib = low_mib.max(if budget_mib == 64 { rss_mib } else { 0 });
                        thread::sleep(Duration::from_millis(100));
                    }
                }
            }
            if peak_mib == 0 {
                continue;
            }
            let latencies =
                std::mem::replace(&mut *self.latencies_us.lock(), Histogram::new(3).unwrap());
            let [p50, p99, max] =
                [0.5, 0.99, 1.0].map(|share| latencies.value_at_quantile(share) as f64 / 1e3);
            let (minute, requests) = (start.elapsed().as_secs_f64() / 60.0, latencies.len());
            let (large_gb, cancels) =
                (self.large_records.swap(0, Relaxed) / 10_000_000, self.cancels.swap(0, Relaxed));
            println!(
                "{minute:6.1} {requests:9} {p50:7.2} {p99:7.2} {max:7.0} {large_gb:9} {cancels:8} {shrink_s:17.2} {low_mib:15} {peak_mib:5}"
            );
            all.add(latencies).unwrap();
        }
        let [p50, p99] = [0.5, 0.99].map(|share| all.value_at_quantile(share) as f64 / 1e3);
        println!("{} small requests: p50 {p50:.2} ms, p99 {p99:.2} ms", all.len());
    }
}

fn rss_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.split("VmRSS:").nth(1).unwrap().split_whitespace().next().unwrap();
    kib.parse::<u64>().unwrap() << 10
}

fn main() {
    let minutes = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(2.0);
    let node =
        Node::builder().memory(BUDGETS_MIB[0] * MIB).scratch_dir(env!("CARGO_TARGET_TMPDIR"));
    let service = Arc::new(Service {
        node: node.start().unwrap(),
        job: Job::new(Order::raw()),
        end: Instant::now() + Duration::from_secs_f64(60.0 * minutes),
        latencies_us: Mutex::new(Histogram::new(3).unwrap()),
        large_records: 0.into(),
        cancels: 0.into(),
    });
    // A failure on any thread ends the run.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::exit(1);
    }));
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_time()
        .build()
        .unwrap();
    thread::scope(|scope| {
        for (seed, work) in (0..).zip([Service::compact, Service::sort]) {
            let (service, mut rng) = (&service, Rng::with_seed(seed));
            scope.spawn(move || {
                while Instant::now() < service.end {
                    work(service, &mut rng).unwrap();
                }
            });
        }
        scope.spawn(|| service.watch());
        let dues = std::iter::successors(Some(Instant::now()), |due| Some(*due + REQUEST_EVERY));
        for (number, due) in (0..).zip(dues.take_while(|due| *due < service.end)) {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            runtime.spawn(Arc::clone(&service).request(number, due));
        }
    });
    thread::sleep(Duration::from_secs(4));
    let memory = service.node.snapshot().memory;
    println!(
        "at rest: {} reduces, {} bytes charged, {} MiB resident",
        memory.reduces_running,
        memory.used_bytes,
        rss_bytes() / MIB
    );
}
