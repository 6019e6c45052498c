//! The merge alone, over the caller's cursors.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use ringmerge::format::Writable;
use ringmerge::{Cursor, Merge, MergeError, Order};

use crate::support::{Keys, Pair};

struct Run<'a> {
    rest: &'a [Pair],
    current: Option<&'a Pair>,
}

impl Cursor for Run<'_> {
    type Error = &'static str;

    fn advance(&mut self) -> Result<bool, Self::Error> {
        self.current = self.rest.split_off_first();
        match self.current {
            Some((_, value)) if value == b"bad block" => Err("bad block"),
            next => Ok(next.is_some()),
        }
    }

    fn key(&self) -> &[u8] {
        &self.current.unwrap().0
    }
}

fn start(order: Order, runs: &[Vec<Pair>]) -> Merge<Run<'_>> {
    Merge::new(order, runs.iter().map(|rest| Run { rest, current: None }))
}

fn merge(order: Order, runs: &[Vec<Pair>]) -> Result<Vec<(Pair, bool)>, MergeError<&'static str>> {
    let (mut merge, mut records) = (start(order, runs), Vec::new());
    while let Some(next) = merge.next_key()? {
        records.push((next.cursor.current.unwrap().clone(), next.starts_group));
    }
    assert!(merge.next_key()?.is_none());
    Ok(records)
}

fn run(pairs: &[(&str, &str)]) -> Vec<Pair> {
    pairs.iter().map(|(key, value)| (key.as_bytes().to_vec(), value.as_bytes().to_vec())).collect()
}

#[test]
fn every_tiny_input_equals_a_stable_sort() {
    let keys: [&[u8]; 4] = [b"", b"abcdef", b"abcdef\0", b"b"];
    for choice in 0..1u32 << 12 {
        let run = |input: u8| {
            (0..4)
                .filter(|key| choice >> (4 * input + key) & 1 == 1)
                .map(|key| (keys[key as usize].to_vec(), vec![input]))
                .collect()
        };
        let runs = [0, 1, 2].map(run);
        assert_eq!(merge(Order::raw(), &runs).unwrap(), Keys::Raw.merge(&runs));
    }
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_order_equals_a_stable_sort(
        keys in prop::sample::select(&Keys::ALL[..]),
        lengths in prop::collection::vec(0..25usize, 0..20),
        key_bytes_max in prop::sample::select(&[12, 12, 100, 100, 100, 49_140][..]),
        seed: u64,
    ) {
        let random = &mut fastrand::Rng::with_seed(seed);
        let run = |&len| {
            let mut run: Vec<Pair> = (0..len).map(|_| (keys.random(random, key_bytes_max), random.u32(..).to_be_bytes().into())).collect();
            run.sort_by(|a, b| keys.compare(&a.0, &b.0));
            run
        };
        let runs: Vec<_> = lengths.iter().map(run).collect();
        prop_assert!(merge(keys.order(), &runs).unwrap() == keys.merge(&runs));
    }
}

#[test]
fn an_unsorted_cursor_is_named_with_its_keys() {
    let error =
        merge(Order::raw(), &[run(&[("a", "")]), run(&[("c", ""), ("b", "")])]).unwrap_err();
    assert_eq!(error.to_string(), r#"input 1 is not sorted: "c" comes before "b""#);
}

#[test]
fn a_key_of_another_type_is_refused() {
    let error = merge(Order::of(Writable::Long), &[run(&[("short", "")])]).unwrap_err();
    assert!(matches!(error, MergeError::WrongKeyType { input: 0, .. }), "{error}");
}

#[test]
fn a_cursor_keeps_its_error_and_the_merge_never_ends_short() {
    let runs = [run(&[("a", ""), ("b", "bad block")]), run(&[("c", "")])];
    let mut merge = start(Order::raw(), &runs);
    assert_eq!(merge.next_key().unwrap().unwrap().input, 0);
    assert!(matches!(merge.next_key(), Err(MergeError::Cursor { input: 0, cause: "bad block" })));
    assert!(matches!(merge.next_key(), Err(MergeError::Failed)));
}

#[test]
fn boxed_and_lent_cursors_and_plain_iterators_are_merged_and_given_back() {
    let runs = ["ac", "bd"].map(|keys| Vec::from_iter(keys.bytes().map(|key| (vec![key], vec![]))));
    let [mut lent, owned] = runs.each_ref().map(|rest| Run { rest, current: None });
    let cursors: [Box<dyn Cursor<Error = _>>; 2] = [Box::new(&mut lent), Box::new(owned)];
    let mut merge = Merge::new(Order::raw(), cursors);
    (0..2).for_each(|input| assert_eq!(merge.next_key().unwrap().unwrap().input, input));
    assert!(merge.into_cursors().iter().map(Cursor::key).eq([b"c", b"b"]));

    let iters = [vec![Ok("a"), Ok("c"), Ok("e")], vec![Ok("b"), Err(7)]];
    let mut merge = Merge::of_results(Order::raw(), iters, |item| item.as_bytes());
    assert!(merge.by_ref().take(2).map(Result::unwrap).eq(["a", "b"]));
    assert!(
        matches!(merge.next(), Some(Err(MergeError::Cursor { input: 1, cause: 7 })))
            && merge.next().is_none()
    );
    let (taken, rest) = merge.into_cursors().remove(0).into_parts();
    assert_eq!((taken, rest.as_slice()), (Some("c"), &[Ok("e")][..]));
}
