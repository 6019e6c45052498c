//! What memory is held for, and how much one reduce or all of them hold.

use super::Limits;

/// What a charge is for. The use decides how much the charge must leave free, and whether its
/// memory can be reclaimed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Use {
    /// Stored records, which a spill can free.
    Data,
    /// Data within a reduce's first few pages. It may take any free memory.
    FirstData,
    /// Data that can go to scratch instead, so it leaves room for the data that others wait for.
    SpareData,
    /// A page that an input passes through.
    Transit,
    /// A spill, or a merge that writes a run. It ends without the caller's help.
    Pass,
    /// A final merge, which holds its memory for as long as the caller takes to read it.
    Pinned,
    /// The page for a connection's headers. It is held while the connection waits for other pages.
    Inbox,
    /// A long record that is assembled in one buffer for the reader.
    Record,
}

impl Use {
    pub(super) const COUNT: usize = Self::Record as usize + 1;
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum State {
    #[default]
    Filling,
    /// The final merge is open, and its inputs can still spill what they have not reached.
    Reading,
    /// The final merge has nothing more that it could spill.
    Settled,
}

/// What one reduce holds, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Holding {
    pub state: State,
    pub data: i64,
    pub transit: i64,
    pub pass: i64,
    pub pinned: i64,
    pub record: i64,
}

impl Holding {
    pub fn of(&mut self, kind: Use) -> &mut i64 {
        match kind {
            Use::Data | Use::FirstData | Use::SpareData => &mut self.data,
            Use::Transit => &mut self.transit,
            Use::Pass => &mut self.pass,
            Use::Pinned | Use::Inbox => &mut self.pinned,
            Use::Record => &mut self.record,
        }
    }

    pub fn total(&self) -> i64 {
        self.data + self.transit + self.pass + self.pinned + self.record
    }

    /// The bytes that the reduce may hold for as long as its reader takes.
    pub fn kept(&self) -> i64 {
        self.pinned + if self.state == State::Filling { 0 } else { self.data }
    }

    pub fn can_spill(&self) -> bool {
        self.data > 0 && self.state != State::Settled
    }
}

/// The sums over some reduces' holdings.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Totals {
    /// The sum for each use. Its `state` is meaningless.
    pub held: Holding,
    pub reading_data: i64,
    pub settled_data: i64,
    pub readers: i64,
    /// The numbers of reduces that hold more than a few pages, before and during their final merge;
    /// and the bytes that all other reduces hold.
    pub large_fillers: i64,
    pub large_readers: i64,
    pub small_bytes: i64,
}

impl Totals {
    /// Adds `holding` if `sign` is 1, and subtracts it if `sign` is -1.
    pub fn count(mut self, sign: i64, holding: &Holding, limits: &Limits) -> Self {
        let Holding { state, data, transit, pass, pinned, record } = *holding;
        self.held.data += sign * data;
        self.held.transit += sign * transit;
        self.held.pass += sign * pass;
        self.held.pinned += sign * pinned;
        self.held.record += sign * record;
        match state {
            State::Filling => {}
            State::Reading => self.reading_data += sign * data,
            State::Settled => self.settled_data += sign * data,
        }
        self.readers += sign * i64::from(state != State::Filling);
        match data + pinned > limits.small_reduce_bytes() as i64 {
            true if state == State::Filling => self.large_fillers += sign,
            true => self.large_readers += sign,
            false => self.small_bytes += sign * (data + pinned),
        }
        self
    }
}
