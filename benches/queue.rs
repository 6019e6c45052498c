//! Measures a hand-off between stages: the bounded lock-free queue against the standard library's
//! channel, and the engine's whole cost for one tiny map output.

#[path = "../src/task/queue.rs"]
#[expect(dead_code, unused_imports, reason = "only sending and receiving are timed")]
mod queue;
mod support;

use std::time::{Duration, Instant};

use futures_lite::future::block_on;
use ringmerge::format::{Codec, MapOutputWriter};
use ringmerge::{Job, Node, Order, Source};

const ITEMS: u32 = 400_000;
/// The capacity of the queue between the fetchers and the planner.
const CAPACITY: usize = 256;

/// About the size of a segment's description.
type Item = [u64; 12];

fn ns_each<S: Clone + Send>(
    producers: u32,
    sender: S,
    send: fn(&S, Item),
    receive: impl Fn() -> Item,
) -> f64 {
    let start = Instant::now();
    std::thread::scope(|scope| {
        for sender in std::iter::repeat_n(sender, producers as usize) {
            scope.spawn(move || (0..ITEMS / producers).for_each(|_| send(&sender, [1; 12])));
        }
        assert_eq!((0..ITEMS).map(|_| receive()[0]).sum::<u64>(), u64::from(ITEMS));
    });
    start.elapsed().as_nanos() as f64 / f64::from(ITEMS)
}

fn through_the_engine(node: &Node) -> f64 {
    let mut writer = MapOutputWriter::new(Vec::new(), Codec::None);
    writer.append(b"key", b"value").unwrap();
    let raw_bytes = writer.end_partition().unwrap().raw_bytes;
    let segment = bytes::Bytes::from(writer.finish().unwrap().0);

    let start = Instant::now();
    let (inputs, mut groups) = node.reduce(&Job::new(Order::raw()), ITEMS).unwrap();
    (0..ITEMS).for_each(|map| inputs.add(map, Source::bytes(segment.clone(), raw_bytes)).unwrap());
    assert!(groups.wait_ready(Duration::from_secs(60)).unwrap());
    assert_eq!(support::Totals::of(groups).0, u64::from(ITEMS));
    start.elapsed().as_nanos() as f64 / f64::from(ITEMS)
}

fn main() {
    println!("ns for each item    ours  std::sync::mpsc");
    for producers in [1, 4] {
        let [ours, standard] = support::medians(
            5,
            [
                &mut || {
                    let (sender, receiver) = queue::bounded(CAPACITY);
                    ns_each(
                        producers,
                        sender,
                        |sender, item| block_on(sender.send(item)),
                        || block_on(receiver.recv()).unwrap(),
                    )
                },
                &mut || {
                    let (sender, receiver) = std::sync::mpsc::sync_channel(CAPACITY);
                    ns_each(
                        producers,
                        sender,
                        |sender, item| sender.send(item).unwrap(),
                        || receiver.recv().unwrap(),
                    )
                },
            ],
        );
        println!("{producers} producer(s)   {ours:8.0} {standard:8.0}");
    }
    let node = Node::builder().memory(256 << 20).start().unwrap();
    let [whole] = support::medians(3, [&mut || through_the_engine(&node)]);
    println!("a one-record map, verified, planned and merged: {whole:.0} ns");
}
