//! Brings map outputs into a reduce: from shuffle servers, local files and the caller.
//!
//! Invariant: a staged map output reaches the planner only whole and with its checksum verified.
//! What a failed attempt had received is freed by dropping its [`Landing`]. A map output that is to
//! be read in [one pass](OnePass) reaches the planner unread, as an open file or connection.

mod draft;
mod feed;
mod landing;
mod local;
mod one_pass;
mod roster;
#[cfg(feature = "net")]
pub(crate) mod shuffle;
mod supplied;
mod writer;

pub(crate) use draft::Drafts;
pub(crate) use feed::{Arrival, Feed, Intake, MAPS_MAX};
pub use landing::Lengths;
use landing::{Landing, Refusal};
pub(crate) use local::{Local, load_all};
pub(crate) use one_pass::Gate;
pub use one_pass::OnePass;
pub(crate) use roster::Roster;
pub(crate) use supplied::load_supply;
pub use writer::MapWriter;
pub(crate) use writer::read_from;
