//! Pulls records from the caller's own code, one buffer at a time.
//!
//! ```text
//!  the caller's future ──push──► OUTLET ──full buffers──► SUPPLY ──► the merge's blocks
//!                                       ◄──empty ones───
//! ```
//!
//! A buffer holds IFile records. In a buffer of *shared* records, each value is only a reference
//! into memory that the caller holds already.

mod nesting;
mod outlet;
mod puller;
mod shared;

pub(crate) use nesting::Nesting;
pub use outlet::Outlet;
pub(crate) use puller::{Producer, Supply};
pub(crate) use shared::SharedValues;
