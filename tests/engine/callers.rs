//! The caller's own code inside a reduce: its order, grouping, combiner and reducer.

use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ringmerge::{Error, Job, Order};

use crate::series::{Series, assert_emptied, small_node};

#[test]
fn a_reducer_that_skips_values_gets_the_right_next_group() {
    let node = small_node().start().unwrap();
    let series = Series::SPILLING;
    // Groups of 256 keys, which is more than a page of records.
    let job = Job::new(Order::custom(<[u8]>::cmp)).grouping(|a, b| a[..7] == b[..7]);
    let (inputs, mut groups) = node.reduce(&job, series.maps).unwrap();
    series.push(&inputs, 0..series.maps).unwrap();

    for (first, wanted) in
        (0..series.records()).step_by(256).zip([0, 1, 100, 256, 300].into_iter().cycle())
    {
        let mut group = groups.next_group().unwrap().unwrap();
        for index in 0..wanted {
            let key = group.next_record().unwrap().map(|record| record.key);
            let expected = (first + index).to_be_bytes();
            assert_eq!(key, (index < 256).then_some(&expected[..]));
        }
        assert_eq!(group.key(), first.to_be_bytes());
    }
    assert!(groups.next_group().unwrap().is_none());
}

#[test]
fn a_combiner_keeps_its_own_error_type() {
    #[derive(Debug, PartialEq, thiserror::Error)]
    #[error("over quota by {0}")]
    struct OverQuota(u32);

    let node = small_node().start().unwrap();
    let job = Job::new(Order::raw()).combiner(|_, _| Err(OverQuota(7)));
    match Series::SPILLING.run_job(&node, &job) {
        Err(Error::Combiner(cause)) => {
            assert_eq!(*cause.downcast::<OverQuota>().unwrap(), OverQuota(7))
        }
        other => panic!("{other:?}"),
    }
    assert_emptied(&node);
}

#[test]
fn a_combiner_that_emits_another_key_is_named() {
    let node = small_node().start().unwrap();
    let job = Job::new(Order::raw()).combiner(|records, out| {
        out.emit(b"stray", records[0].value);
        Ok::<(), Infallible>(())
    });
    let error = Series::SPILLING.run_job(&node, &job).unwrap_err();
    assert!(matches!(error, Error::CombinerOrder { .. }), "{error}");
    assert!(error.to_string().contains("stray"));
}

#[test]
fn a_panic_on_the_nodes_threads_ends_that_reduce_alone() {
    let node = small_node().start().unwrap();
    let combiner = |_: &[ringmerge::Record],
                    _: &mut ringmerge::Emitter|
     -> Result<(), Infallible> { panic!("ouch") };
    let jobs = [
        Job::new(Order::raw()).combiner(combiner),
        Job::new(Order::custom(|_, _| panic!("ouch"))).merge_factor(2),
    ];
    // More often than a stage has threads, so that a panic that cost one would show.
    for job in jobs.iter().cycle().take(6) {
        match Series::SPILLING.run_job(&node, job) {
            Err(Error::Panicked(message)) => assert!(message.contains("ouch"), "{message}"),
            other => panic!("{other:?}"),
        }
        assert_emptied(&node);
    }
    let merging = Job::new(Order::raw()).merge_factor(2);
    Series::SPILLING.run_job(&node, &merging).unwrap();
}

#[test]
fn a_panic_in_a_grouping_or_an_order_is_never_an_end_wherever_it_runs() {
    let node = small_node().start().unwrap();
    let grouping = Job::new(Order::raw()).grouping(|_, _| panic!("ouch"));
    let (inputs, mut groups) = node.reduce(&grouping, 3).unwrap();
    Series::TINY.push(&inputs, 0..3).unwrap();
    assert!(matches!(groups.next_record(), Err(Error::Panicked(_))));

    // The caller's thread compares keys to cut the merge.
    let caller = std::thread::current().id();
    let order = Order::custom(move |a, b| {
        assert!(std::thread::current().id() != caller, "ouch");
        a.cmp(b)
    });
    let (series, job) = (Series::of(3, 1000), Job::new(order));
    let (inputs, mut groups) = node.reduce(&job, 3).unwrap();
    series.push(&inputs, 0..3).unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| series.check(&mut groups))).is_err());
    assert!(matches!(groups.next_record(), Err(Error::Panicked(_))));
    assert_emptied(&node);
}
