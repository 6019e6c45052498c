//! The memory budget, and the pages that it pays for.
//!
//! Invariant: whoever holds a page or a large heap buffer also holds a [`Charge`] for it, and
//! dropping one drops the other. No path, failed or cancelled, has any accounting to undo.

mod arena;
mod budget;
mod buffers;
mod ledger;
mod limits;
mod page;

pub(crate) use budget::{Account, Budget, Charge};
pub(crate) use buffers::{Buffer, Buffers, release};
pub(crate) use ledger::Room;
pub(crate) use limits::Limits;
pub(crate) use page::{Packer, Page, PagePool};
