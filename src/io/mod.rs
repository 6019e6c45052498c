//! Files: scratch space, and the threads that move pages to and from it.
//!
//! Invariant: an operation owns its page, its file and its place in that file until its own
//! completion. The task that asked for it may be gone by then.

mod appender;
mod evict;
mod file;
mod operation;
mod pulled;
mod queue;
mod reader;
mod ring;
mod scratch;
mod spool;
mod stream;
mod throttle;
#[cfg(feature = "net")]
mod tls;

pub(crate) use appender::Appender;
pub(crate) use evict::{evict, last_resident};
pub(crate) use file::DiskFile;
pub(crate) use operation::{Disk, DiskQueue};
#[cfg(all(test, feature = "net"))]
pub(crate) use operation::{Operation, Transfer};
pub(crate) use pulled::Pulled;
pub(crate) use reader::{FileRange, Piece, Reader};
pub(crate) use ring::DiskRing;
pub(crate) use scratch::{Scratch, Unusable};
pub(crate) use spool::{Keep, Spool};
#[cfg(feature = "net")]
pub(crate) use stream::{Given, PageRequests, Stream, Tap};
#[cfg(feature = "net")]
pub(crate) use tls::{Duplex, Tls};
