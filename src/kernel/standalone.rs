//! The kernel over the caller's own cursors, on the caller's thread.

use super::{
    Code, Coder, Contender, EXHAUSTED, Heads, Key, Lead, Order, Tree, WINDOW_BYTES, prefetch,
    starts_key, with_coder,
};

/// A sorted sequence of keys, and whatever the caller keeps beside them.
pub trait Cursor {
    /// Why the cursor can fail to move.
    type Error;

    /// Moves to the next key, or to the first on the first call. Returns false at the end, and is
    /// not called again after that.
    fn advance(&mut self) -> Result<bool, Self::Error>;

    /// The current key. Called only after [`advance`](Self::advance) has returned true.
    fn key(&self) -> &[u8];
}

/// Forwards a cursor through a pointer, so that cursors of several types can be boxed or lent.
macro_rules! forward_cursor {
    ($pointer:ty) => {
        impl<C: Cursor + ?Sized> Cursor for $pointer {
            type Error = C::Error;

            #[inline]
            fn advance(&mut self) -> Result<bool, Self::Error> {
                (**self).advance()
            }

            #[inline]
            fn key(&self) -> &[u8] {
                (**self).key()
            }
        }
    };
}
forward_cursor!(Box<C>);
forward_cursor!(&mut C);

/// Why a [`Merge`] has ended early. `input` is a cursor's position among those given.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message shows what its fields mean")]
pub enum MergeError<E> {
    /// A cursor failed to advance.
    #[error("input {input}: {cause}")]
    Cursor { input: usize, cause: E },

    /// A cursor's key is less than its key before.
    #[error("input {input} is not sorted: {previous} comes before {key}")]
    Unsorted { input: usize, previous: String, key: String },

    /// A cursor's key is not of the order's type.
    #[error("input {input}: the key {key} is not a serialized {expected}")]
    WrongKeyType { input: usize, key: String, expected: String },

    /// An earlier call has returned an error.
    #[error("the merge has already failed")]
    Failed,
}

/// The cursor that holds the next key of a [`Merge`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Merged<'a, C> {
    /// The cursor, on that key.
    pub cursor: &'a C,
    /// Its position among the cursors given.
    pub input: usize,
    /// Whether the key differs from the one before.
    pub starts_group: bool,
}

/// A k-way merge with no node, thread or buffer behind it, to use in place of a binary heap.
///
/// Equal keys come in the order of their cursors. So with the newest run first, keeping the records
/// that start a group is a compaction:
///
/// ```
/// use ringmerge::{Cursor, Merge, Order};
///
/// struct Run<'a> { rest: &'a [(&'a str, u32)], current: (&'a str, u32) }
///
/// impl Cursor for Run<'_> {
///     type Error = std::convert::Infallible;
///     fn advance(&mut self) -> Result<bool, Self::Error> {
///         Ok(self.rest.split_off_first().map(|next| self.current = *next).is_some())
///     }
///     fn key(&self) -> &[u8] {
///         self.current.0.as_bytes()
///     }
/// }
///
/// let runs = [&[("b", 20), ("c", 30)], &[("a", 1), ("b", 2)]];
/// let mut merge = Merge::new(Order::raw(), runs.map(|rest| Run { rest, current: ("", 0) }));
/// let mut live = Vec::new();
/// while let Some(next) = merge.next_key()? {
///     if next.starts_group {
///         live.push(next.cursor.current);
///     }
/// }
/// assert_eq!(live, [("a", 1), ("b", 20), ("c", 30)]);
/// # Ok::<(), ringmerge::MergeError<std::convert::Infallible>>(())
/// ```
pub struct Merge<C> {
    order: Order,
    state: State<C>,
}

struct State<C> {
    cursors: Vec<C>,
    keys: Keys,
    /// Receives a cursor's next key while its previous key is still needed.
    spare: SavedKey,
    /// The tree and its last winner, once the merge has started.
    tree: Option<(Tree, Contender)>,
    failed: bool,
}

impl<C: Cursor> Merge<C> {
    /// Takes cursors that are before their first keys. None is advanced yet.
    pub fn new(order: Order, cursors: impl IntoIterator<Item = C>) -> Self {
        let cursors: Vec<_> = cursors.into_iter().collect();
        assert!(u32::try_from(cursors.len()).is_ok(), "a merge has fewer than 2^32 inputs");
        let keys = Keys(vec![SavedKey::default(); cursors.len()]);
        Self {
            order,
            state: State { cursors, keys, spare: SavedKey::default(), tree: None, failed: false },
        }
    }

    /// The cursors, in the order in which they were given. Once the merge has started, each that
    /// has not ended is on the key that was returned last, or on one that has not been returned
    /// yet.
    pub fn into_cursors(self) -> Vec<C> {
        self.state.cursors
    }

    /// The merge has its own copy of each key, so the rest of a cursor's record may be taken.
    pub(super) fn cursor_mut(&mut self, input: usize) -> &mut C {
        &mut self.state.cursors[input]
    }

    /// Advances the cursor that was returned last, and returns the one with the least key.
    ///
    /// # Errors
    /// Every key is checked against the one before it in its cursor. The first error ends the
    /// merge.
    #[inline]
    pub fn next_key(&mut self) -> Result<Option<Merged<'_, C>>, MergeError<C::Error>> {
        if std::mem::replace(&mut self.state.failed, true) {
            return Err(MergeError::Failed);
        }
        let Contender { code, head: input } = with_coder!(self.order, |coder| coder.run(
            #[inline(always)]
            |coder| self.state.step(coder, &self.order)
        ))?;
        self.state.failed = false;
        Ok((code != EXHAUSTED).then(|| Merged {
            cursor: &self.state.cursors[input],
            input,
            starts_group: starts_key(code),
        }))
    }
}

impl<C: Cursor> State<C> {
    #[inline(always)]
    fn step(
        &mut self,
        coder: &impl Coder,
        order: &Order,
    ) -> Result<Contender, MergeError<C::Error>> {
        let Some((tree, winner)) = &mut self.tree else {
            return self.start(coder, order);
        };
        if winner.code == EXHAUSTED {
            return Ok(*winner);
        }
        let input = winner.head;
        let mut rising = Contender::EXHAUSTED;
        if self.spare.advance(&mut self.cursors[input], input, coder, order)? {
            let (previous, key) = (&mut self.keys.0[input], &mut self.spare);
            let code = key.lead.code_after(previous.lead, input as u32, coder, || {
                [previous.sort_key(), key.sort_key()]
            });
            rising = Contender {
                code: code.ok_or_else(|| unsorted(order, input, previous, key))?,
                head: input,
            };
            std::mem::swap(previous, key);
        }
        // The same key from the same input wins again, and changes no code in the tree.
        *winner = if rising.code == input as Code {
            rising
        } else {
            tree.replay(input, rising, coder, &self.keys)
        };
        Ok(*winner)
    }

    #[cold]
    fn start(
        &mut self,
        coder: &impl Coder,
        order: &Order,
    ) -> Result<Contender, MergeError<C::Error>> {
        let mut firsts = vec![Contender::EXHAUSTED; self.cursors.len()];
        for (input, (cursor, key)) in self.cursors.iter_mut().zip(&mut self.keys.0).enumerate() {
            if key.advance(cursor, input, coder, order)? {
                firsts[input] = Contender { code: key.lead.first_code(), head: input };
            }
        }
        Ok(self.tree.insert(Tree::new(&firsts, coder, &self.keys)).1)
    }
}

/// Each cursor's current key.
struct Keys(Vec<SavedKey>);

impl Heads for Keys {
    #[inline(always)]
    fn key(&self, input: usize) -> Key<'_> {
        self.0[input].sort_key()
    }

    #[inline(always)]
    fn rank(&self, input: usize) -> u32 {
        input as u32
    }
}

/// A copy of a key, since the order check needs it after its cursor has moved on. The copy is
/// padded for the kernel's wide loads.
#[derive(Clone, Default)]
struct SavedKey {
    padded: Box<[u8]>,
    len: u32,
    prefix_bytes: u32,
    lead: Lead,
}

impl SavedKey {
    /// Moves `cursor` on and copies its key. Returns false at its end.
    #[inline(always)]
    fn advance<C: Cursor>(
        &mut self,
        cursor: &mut C,
        input: usize,
        coder: &impl Coder,
        order: &Order,
    ) -> Result<bool, MergeError<C::Error>> {
        if !cursor.advance().map_err(|cause| MergeError::Cursor { input, cause })? {
            return Ok(false);
        }
        let key = cursor.key();
        // Keys mostly lie one after another in a block. If not, this costs little.
        prefetch(key, 256);
        prefetch(key, 320);
        self.prefix_bytes = coder
            .prefix_bytes(Key::exact(key))
            .ok_or_else(|| wrong_type(order, input, key))? as u32;
        self.len = key.len().try_into().expect("a key is shorter than 4 GiB");
        if self.padded.len() < key.len() + WINDOW_BYTES {
            self.padded = vec![0; (key.len() + WINDOW_BYTES).next_power_of_two()].into();
        }
        self.padded[..key.len()].copy_from_slice(key);
        self.lead = coder.lead(self.sort_key());
        Ok(true)
    }

    #[inline(always)]
    fn sort_key(&self) -> Key<'_> {
        Key::new(&self.padded, self.len as usize).skip(self.prefix_bytes as usize)
    }
}

#[cold]
fn unsorted<E>(order: &Order, input: usize, previous: &SavedKey, key: &SavedKey) -> MergeError<E> {
    let [previous, key] = [previous, key].map(|key| order.quote(&key.padded[..key.len as usize]));
    MergeError::Unsorted { input, previous, key }
}

#[cold]
fn wrong_type<E>(order: &Order, input: usize, key: &[u8]) -> MergeError<E> {
    MergeError::WrongKeyType { input, key: crate::format::quote(key), expected: order.key_name() }
}
