//! The loser tree.
//!
//! Invariant: each node holds the record that lost there, coded against the record that beat it.
//! So all codes on the winner's path have the winner as their base, as does its successor.
//!
//! ```text
//!            [1]
//!       [2]       [3]         input i enters at node (4 + i) / 2
//!      0   1     2   -        spare leaves are exhausted, so that every path is equally long
//! ```

use std::hint::select_unpredictable;

use super::{Code, Coder, EXHAUSTED, Key, cold_path, starts_key};

/// An input's current record, in the tournament.
#[derive(Clone, Copy)]
pub(crate) struct Contender {
    pub code: Code,
    /// Whatever lets [`Heads`] find the record.
    pub head: usize,
}

impl Contender {
    pub const EXHAUSTED: Self = Self { code: EXHAUSTED, head: 0 };
}

/// The inputs' current records. They are looked at only when two codes are equal.
pub(crate) trait Heads {
    /// The part of the key that is compared.
    fn key(&self, head: usize) -> Key<'_>;

    fn rank(&self, head: usize) -> u32;
}

/// The losers, from the root down. Codes and heads are separate arrays of 8-byte items, so that one
/// scaled index addresses both.
#[derive(Default)]
pub(crate) struct Tree {
    codes: Box<[Code]>,
    heads: Box<[usize]>,
}

impl Tree {
    /// Plays the inputs' first records against each other, and also returns the winner.
    pub fn new(firsts: &[Contender], coder: &impl Coder, heads: &impl Heads) -> (Self, Contender) {
        let leaves = firsts.len().next_power_of_two();
        let mut winners = vec![Contender::EXHAUSTED; 2 * leaves];
        winners[leaves..][..firsts.len()].copy_from_slice(firsts);
        let mut tree =
            Self { codes: vec![0; leaves - 1].into(), heads: vec![0; leaves - 1].into() };
        for node in (1..leaves).rev() {
            let loser;
            (winners[node], loser) = play(winners[2 * node], winners[2 * node + 1], coder, heads);
            (tree.codes[node - 1], tree.heads[node - 1]) = (loser.code, loser.head);
        }
        (tree, winners[1])
    }

    /// Takes the successor of the last winner, which came from `input`, and returns the next
    /// winner, coded against the last winner.
    #[inline(always)]
    pub fn replay(
        &mut self,
        input: usize,
        mut rising: Contender,
        coder: &impl Coder,
        heads: &impl Heads,
    ) -> Contender {
        // The slices end at the current node. Halving them needs no bounds check.
        let node = (self.codes.len() + 1 + input) / 2;
        let mut path = (&mut self.codes[..node], &mut self.heads[..node]);
        while let ([.., code], [.., head]) = &mut path {
            let loser;
            (rising, loser) = play(rising, Contender { code: *code, head: *head }, coder, heads);
            (*code, *head) = (loser.code, loser.head);
            let parent = path.0.len() / 2;
            path = (&mut path.0[..parent], &mut path.1[..parent]);
        }
        rising
    }
}

/// Returns the winner and the loser. Who wins is a coin toss, so that is never branched on.
#[inline(always)]
fn play(
    a: Contender,
    b: Contender,
    coder: &impl Coder,
    heads: &impl Heads,
) -> (Contender, Contender) {
    if a.code != b.code {
        return by_code(a, b);
    }
    cold_path();
    if a.code == EXHAUSTED || !starts_key(a.code) {
        return (a, b);
    }
    let ranks = [heads.rank(a.head).into(), heads.rank(b.head).into()];
    let codes = coder.break_tie(
        a.code,
        #[inline(always)]
        || [heads.key(a.head), heads.key(b.head)],
    );
    let [a_code, b_code] = select_unpredictable(codes[0] == codes[1], ranks, codes);
    let (winner, loser) = by_code(Contender { code: a_code, ..a }, Contender { code: b_code, ..b });
    (Contender { code: a.code, ..winner }, loser)
}

/// Returns the contender with the lesser code, then the other. Without the assembly, a match is a
/// third longer.
#[cfg(all(target_arch = "x86_64", not(miri)))]
#[inline(always)]
fn by_code(mut a: Contender, mut b: Contender) -> (Contender, Contender) {
    // SAFETY: the assembly changes only the flags and the registers that it names.
    unsafe {
        std::arch::asm!(
            "cmp {b}, {a}",
            "mov {old}, {a}",
            "cmovb {a}, {b}",
            "cmovb {b}, {old}",
            "mov {old}, {a_head}",
            "cmovb {a_head}, {b_head}",
            "cmovb {b_head}, {old}",
            a = inout(reg) a.code,
            b = inout(reg) b.code,
            a_head = inout(reg) a.head,
            b_head = inout(reg) b.head,
            old = out(reg) _,
            options(pure, nomem, nostack),
        );
    }
    (a, b)
}

#[cfg(not(all(target_arch = "x86_64", not(miri))))]
#[inline(always)]
fn by_code(a: Contender, b: Contender) -> (Contender, Contender) {
    select_unpredictable(a.code < b.code, (a, b), (b, a))
}
