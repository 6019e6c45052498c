//! Keeps small segments, and the tails of large ones, without a page for each.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::{Account, Charge, Page, Use};

/// Copies short byte strings into shared pages. A reduce's first half page of them goes on the heap
/// instead, so that a small reduce holds no page at all.
pub(crate) struct Packer {
    account: Account,
    state: Mutex<State>,
}

struct State {
    open: Option<Unused>,
    heap_bytes_left: usize,
}

impl Packer {
    pub fn new(account: Account) -> Self {
        let heap_bytes_left = account.limits().page_bytes as usize / 2;
        Self { account, state: Mutex::new(State { open: None, heap_bytes_left }) }
    }

    /// Stops filling the current page, so that it is freed when its last slice is dropped.
    pub fn close(&self) {
        self.state.lock().open = None;
    }

    /// Copies `bytes`, which are at most a page, and returns the one or two slices that hold them.
    /// Returns `None`, and copies nothing, if a new page is needed and `new_page` gives no charge.
    pub fn pack(
        &self,
        mut bytes: &[u8],
        new_page: impl FnOnce() -> Option<Charge>,
    ) -> Option<Vec<Bytes>> {
        let State { open, heap_bytes_left } = &mut *self.state.lock();
        if open.is_none()
            && let Some(left) = heap_bytes_left.checked_sub(bytes.len())
            && let Some(charge) = self.account.try_charge(Use::Data, 0, bytes.len() as u64)
        {
            *heap_bytes_left = left;
            return Some(vec![Bytes::from_owner(OnHeap { bytes: bytes.into(), _charge: charge })]);
        }
        let fits = open.as_ref().is_some_and(|unused| unused.range.len() >= bytes.len());
        let next = if fits { None } else { Some(Unused::new(Page::new(new_page()?))) };

        let mut slices =
            Vec::from_iter(open.as_mut().and_then(|unused| unused.fill_from(&mut bytes)));
        if let Some(next) = next {
            slices.extend(open.insert(next).fill_from(&mut bytes));
        }
        assert!(bytes.is_empty());
        Some(slices)
    }
}

struct OnHeap {
    bytes: Box<[u8]>,
    _charge: Charge,
}

impl AsRef<[u8]> for OnHeap {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Sole access to the part of a shared page that is not yet written.
struct Unused {
    page: Arc<Page>,
    range: Range<usize>,
}

/// A part of a shared page that is never written again.
struct Written {
    page: Arc<Page>,
    range: Range<usize>,
}

impl Unused {
    fn new(page: Page) -> Self {
        Self { range: 0..page.capacity(), page: Arc::new(page) }
    }

    fn fill_from(&mut self, bytes: &mut &[u8]) -> Option<Bytes> {
        let fits =
            bytes.split_off(..self.range.len().min(bytes.len())).filter(|fits| !fits.is_empty())?;
        let range = self.range.start..self.range.start + fits.len();
        // SAFETY: `range` is inside `self.range`, which is inside the frame and which no reference
        // covers: the page's own `len` is zero, and every `Written` lies before it.
        unsafe {
            self.page
                .frame
                .start()
                .add(range.start)
                .copy_from_nonoverlapping(fits.as_ptr(), fits.len())
        };
        self.range.start = range.end;
        Some(Bytes::from_owner(Written { page: Arc::clone(&self.page), range }))
    }
}

impl AsRef<[u8]> for Written {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range is inside the frame, and `Unused` has moved past it for good.
        unsafe {
            std::slice::from_raw_parts(
                self.page.frame.start().add(self.range.start),
                self.range.len(),
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;

    use super::*;
    use crate::memory::{Budget, Limits};

    #[test]
    fn packed_slices_share_pages_and_free_them() {
        let budget =
            Budget::new(Limits::new(1 << 20, 1, 1, Some(4096), 256).unwrap(), || ()).unwrap();
        let account = block_on(budget.admit()).unwrap();
        let packer = Packer::new(account.clone());

        let inputs: Vec<_> = (0..9).map(|n| vec![n; 1000]).collect();
        let packed: Vec<_> = inputs
            .iter()
            .map(|bytes| packer.pack(bytes, || account.try_data(1)).unwrap())
            .collect();
        assert_eq!(packed.iter().map(|slices| slices.concat()).collect::<Vec<_>>(), inputs);
        assert_eq!(budget.usage().pages_in_use, 2, "the first two are on the heap");
        assert!(packer.pack(&[0; 4000], || None).is_none());

        drop((packed, packer));
        assert_eq!((budget.usage().pages_in_use, budget.usage().used_bytes), (0, 0));
    }
}
