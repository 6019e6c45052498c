//! The heap memory for sorting one chunk. It is reused for the next chunk, to avoid page faults.

use super::sizes::workspace_pages;
use crate::memory::{Charge, release};

pub(super) struct SortWorkspace {
    /// The radix sort's items and its spare array: twice as many entries as `places`.
    pub items: Vec<u64>,
    /// Where each record is: its page's number times the size of a page, plus its offset.
    pub places: Vec<u32>,
    pub pages: u64,
    _charge: Charge,
}

impl SortWorkspace {
    /// Allocates room for `records`, and takes the memory for it out of `charge`.
    pub fn new(records: usize, charge: &mut Charge) -> Self {
        let limits = *charge.account().limits();
        let pages = workspace_pages(records, &limits);
        let mut charge = charge.split(pages, 0);
        charge.spend_on_heap(pages * limits.page_bytes);
        Self { items: vec![0; 2 * records], places: vec![0; records], pages, _charge: charge }
    }
}

impl Drop for SortWorkspace {
    fn drop(&mut self) {
        release(std::mem::take(&mut self.items));
        release(std::mem::take(&mut self.places));
    }
}
