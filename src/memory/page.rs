//! Pages: aligned buffers that pass between stages and the kernel by ownership.

use std::sync::Arc;

use async_lock::{Semaphore, SemaphoreGuardArc};
use bytes::Bytes;
use parking_lot::Mutex;

use super::arena::Frame;
use super::{Account, Charge, Use};

/// A buffer from the arena, filled from its start.
pub(crate) struct Page {
    // Declared first, so that the frame is free before dropping the lease wakes a waiter.
    pub(super) frame: Frame,
    len: usize,
    _lease: Lease,
}

enum Lease {
    Pool { _permit: SemaphoreGuardArc, _charge: Arc<Mutex<Charge>> },
    Transit { _charge: Charge, _permit: SemaphoreGuardArc },
    Own { _charge: Charge },
}

impl Page {
    /// The end of each page is kept for its checksum on scratch.
    pub const TRAILER_BYTES: usize = 4;

    pub fn new(charge: Charge) -> Self {
        assert_eq!(charge.pages(), 1);
        Self {
            frame: charge.account().take_frame(),
            len: 0,
            _lease: Lease::Own { _charge: charge },
        }
    }

    /// Pays for this page with `charge` from now on, so that its pool can give out another.
    pub fn charge_to(&mut self, charge: Charge) {
        assert_eq!(charge.pages(), 1);
        self._lease = Lease::Own { _charge: charge };
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn capacity(&self) -> usize {
        self.frame.size_bytes() - Self::TRAILER_BYTES
    }

    #[inline]
    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity());
        self.len = len;
    }

    /// Every byte, filled or not, the trailer included.
    #[inline]
    pub fn whole(&mut self) -> &mut [u8] {
        // SAFETY: the frame owns these initialized bytes, and `&mut self` excludes other access.
        unsafe { std::slice::from_raw_parts_mut(self.frame.start(), self.frame.size_bytes()) }
    }

    /// The trailer, which directly follows the filled part.
    pub fn trailer(&mut self) -> &mut [u8; Self::TRAILER_BYTES] {
        let len = self.len;
        self.whole()[len..].first_chunk_mut().expect("the capacity leaves room for it")
    }

    /// What is left to fill.
    #[inline]
    pub fn spare(&mut self) -> &mut [u8] {
        let range = self.len..self.capacity();
        &mut self.whole()[range]
    }

    /// Moves as much as fits from the front of `bytes` into the page.
    #[inline]
    pub fn fill_from(&mut self, bytes: &mut &[u8]) {
        let spare = self.spare();
        let (fits, rest) = bytes.split_at(spare.len().min(bytes.len()));
        spare[..fits.len()].copy_from_slice(fits);
        self.len += fits.len();
        *bytes = rest;
    }

    /// Leaks the frame. Its charge is still released, so that the reduce can end.
    pub fn leak(self) {
        std::mem::forget(self.frame);
    }

    /// The filled part, read-only from now on. The page is free when its last slice is dropped.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for Page {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `len` is inside the frame, and writing to that part takes `&mut self`.
        unsafe { std::slice::from_raw_parts(self.frame.start(), self.len) }
    }
}

/// A limited number of pages for one piece of work. Waiting for one is that work's back-pressure.
#[derive(Clone)]
pub(crate) struct PagePool {
    permits: Arc<Semaphore>,
    account: Account,
    /// `None` if each page is charged while it is in use.
    charge: Option<Arc<Mutex<Charge>>>,
}

impl PagePool {
    pub fn new(charge: Charge) -> Self {
        Self {
            permits: Arc::new(Semaphore::new(charge.pages() as usize)),
            account: charge.account().clone(),
            charge: Some(Arc::new(Mutex::new(charge))),
        }
    }

    /// The pages through which a reduce's inputs arrive. Each is charged only while it is in use.
    pub fn transit(account: Account) -> Self {
        let permits = Arc::new(Semaphore::new(account.limits().transit_pages as usize));
        Self { permits, account, charge: None }
    }

    /// Adds pages to a pool that was charged in advance.
    pub fn grow(&self, more: Charge) {
        let pages = more.pages() as usize;
        self.charge.as_ref().expect("the pool is paid for").lock().absorb(more);
        self.permits.add_permits(pages);
    }

    /// Removes a free page from the pool and returns its charge, if the pool is charged as data.
    pub fn give_up_data(&self) -> Option<Charge> {
        let mut charge = self.charge.as_ref()?.lock();
        self.permits.try_acquire().filter(|_| charge.is_data())?.forget();
        Some(charge.split(1, 0))
    }

    pub fn try_page(&self) -> Option<Page> {
        let _permit = self.permits.try_acquire_arc()?;
        Some(self.lend(match self.charge.clone() {
            Some(_charge) => Lease::Pool { _permit, _charge },
            None => {
                Lease::Transit { _charge: self.account.try_charge(Use::Transit, 1, 0)?, _permit }
            }
        }))
    }

    pub async fn page(&self) -> Page {
        self.page_for(Use::Transit).await
    }

    /// The page is charged as `kind`, unless the pool was charged in advance.
    pub async fn page_for(&self, kind: Use) -> Page {
        let _permit = self.permits.acquire_arc().await;
        self.lend(match self.charge.clone() {
            Some(_charge) => Lease::Pool { _permit, _charge },
            None => Lease::Transit { _charge: self.account.charge(kind, 1).await, _permit },
        })
    }

    fn lend(&self, lease: Lease) -> Page {
        Page { frame: self.account.take_frame(), len: 0, _lease: lease }
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;

    use super::*;
    use crate::memory::{Budget, Limits};

    #[test]
    fn a_page_that_is_kept_makes_room_in_its_pool() {
        let budget =
            Budget::new(Limits::new(1 << 20, 1, 1, Some(4096), 256).unwrap(), || ()).unwrap();
        let account = block_on(budget.admit()).unwrap();
        let pool = PagePool::new(account.try_charge(Use::Pass, 1, 0).unwrap());

        let mut page = pool.try_page().unwrap();
        page.fill_from(&mut &b"kept"[..]);
        assert!(pool.try_page().is_none());
        page.charge_to(account.try_data(1).unwrap());
        pool.try_page().unwrap().whole().fill(0);
        assert_eq!(page.freeze(), b"kept"[..]);
    }
}
