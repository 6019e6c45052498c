//! The memory budget, and the pages that it pays for.
//!
//! Invariant: whoever holds a page or a large heap buffer also holds a [`Charge`] for it, and
//! dropping the holder frees both. No path, failed or cancelled, has any accounting to undo.

mod arena;
mod budget;
mod buffers;
mod holding;
mod ledger;
mod limits;
mod packer;
mod page;
mod room;

pub(crate) use budget::{Account, Budget, Charge, Want};
pub(crate) use buffers::{Buffer, Buffers, release};
pub(crate) use holding::Use;
pub(crate) use limits::Limits;
pub(crate) use packer::Packer;
pub(crate) use page::{Page, PagePool};
pub(crate) use room::Room;
