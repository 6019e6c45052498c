//! Merges plain iterators, each as a cursor.

use std::convert::Infallible;
use std::fmt;
use std::iter::Map;

use super::Order;
use super::standalone::{Cursor, Merge, MergeError};

/// An iterator as a [`Cursor`], in a [`Merge::of_iters`] or a [`Merge::of_results`].
pub struct Items<I, T, K> {
    iter: I,
    current: Option<T>,
    key: K,
}

type Infallibly<I> = Map<I, fn(<I as Iterator>::Item) -> Result<<I as Iterator>::Item, Infallible>>;

impl<I: Iterator<Item = Result<T, E>>, T, E, K: Fn(&T) -> &[u8]> Cursor for Items<I, T, K> {
    type Error = E;

    #[inline]
    fn advance(&mut self) -> Result<bool, E> {
        self.current = None;
        self.current = self.iter.next().transpose()?;
        Ok(self.current.is_some())
    }

    #[inline]
    fn key(&self) -> &[u8] {
        (self.key)(self.current.as_ref().expect("the cursor is on an item"))
    }
}

impl<I, T, K> Items<I, T, K> {
    /// The item that has been taken from the iterator and not yielded, if any, and the iterator.
    pub fn into_parts(self) -> (Option<T>, I) {
        (self.current, self.iter)
    }
}

impl<I, T, K> fmt::Debug for Items<I, T, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Items").finish_non_exhaustive()
    }
}

impl<I: Iterator<Item = T>, T, K: Fn(&T) -> &[u8] + Clone> Merge<Items<Infallibly<I>, T, K>> {
    /// Merges iterators that are sorted by `key`. The result is an iterator of their items.
    ///
    /// ```
    /// use ringmerge::{Merge, Order};
    ///
    /// let runs = [vec![("b", 20), ("c", 30)], vec![("a", 1), ("b", 2)]];
    /// let merged = Merge::of_iters(Order::raw(), runs, |(key, _)| key.as_bytes());
    /// assert_eq!(merged.collect::<Result<Vec<_>, _>>()?, [("a", 1), ("b", 20), ("b", 2), ("c", 30)]);
    /// # Ok::<(), ringmerge::MergeError<std::convert::Infallible>>(())
    /// ```
    pub fn of_iters(
        order: Order,
        iters: impl IntoIterator<Item: IntoIterator<IntoIter = I>>,
        key: K,
    ) -> Self {
        Self::of_results(
            order,
            iters.into_iter().map(|iter| iter.into_iter().map(Ok as fn(_) -> _)),
            key,
        )
    }
}

impl<I: Iterator<Item = Result<T, E>>, T, E, K: Fn(&T) -> &[u8] + Clone> Merge<Items<I, T, K>> {
    /// As [`of_iters`](Merge::of_iters), for iterators that can fail.
    pub fn of_results(
        order: Order,
        iters: impl IntoIterator<Item: IntoIterator<IntoIter = I>>,
        key: K,
    ) -> Self {
        let cursor = |iter: I| Items { iter, current: None, key: key.clone() };
        Self::new(order, iters.into_iter().map(IntoIterator::into_iter).map(cursor))
    }
}

/// The iterator ends after an error.
impl<I: Iterator<Item = Result<T, E>>, T, E, K: Fn(&T) -> &[u8]> Iterator
    for Merge<Items<I, T, K>>
{
    type Item = Result<T, MergeError<E>>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        match self.next_key().map(|next| next.map(|next| next.input)) {
            Ok(input) => self.cursor_mut(input?).current.take().map(Ok),
            Err(MergeError::Failed) => None,
            Err(error) => Some(Err(error)),
        }
    }
}
