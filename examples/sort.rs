//! Sorts random records that total four times the node's memory, pushed from several threads.

use ringmerge::{Error, Job, Node, Order, SortWriter};

const THREADS: u64 = 4;
const RECORDS_EACH: u64 = 300_000;

fn push_random(mut writer: SortWriter, seed: u64) -> Result<(), Error> {
    let mut random = fastrand::Rng::with_seed(seed);
    for _ in 0..RECORDS_EACH {
        // Big-endian numbers sort as their bytes do.
        writer.push(&random.u64(..).to_be_bytes(), &[0; 100])?;
    }
    writer.finish()
}

fn main() -> Result<(), Error> {
    let node = Node::builder().memory(32 << 20).start()?;
    let sorter = node.sort(&Job::new(Order::raw()))?;
    std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for seed in 0..THREADS {
            let writer = sorter.writer()?;
            threads.push(scope.spawn(move || push_random(writer, seed)));
        }
        threads.into_iter().try_for_each(|thread| thread.join().expect("no thread panics"))
    })?;

    let (mut previous, mut records) = (Vec::new(), 0);
    sorter.finish()?.try_for_each(|record| {
        assert!(previous[..] <= *record.key);
        record.key.clone_into(&mut previous);
        records += 1;
        Ok::<_, Error>(())
    })?;
    assert_eq!(records, THREADS * RECORDS_EACH);
    println!(
        "{records} records in order; {} MiB went through scratch",
        node.snapshot().scratch.written_bytes >> 20
    );
    Ok(())
}
