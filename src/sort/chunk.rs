//! A chunk: pages of one writer's records as they came, and how they become a run.
//!
//! Invariant: a chunk reserves the memory for its workspace and its run as it grows, so sorting it
//! never waits for memory.

use super::sizes::{run_pages, workspace_pages};
use super::workspace::SortWorkspace;
use crate::error::{Error, Result};
use crate::format::quote;
use crate::io::Spool;
use crate::kernel::{Coder, Key, Order, prefetch, radix, with_coder};
use crate::memory::{Charge, Limits, Page};
use crate::merge::{Combining, RANK_BYTES, Record, Rules, append_to_run, header};

/// How many records ahead to prefetch while copying records out in sorted order.
const AHEAD_RECORDS: usize = 16;

/// IFile records, none of which straddles two pages.
#[derive(Default)]
pub(super) struct Chunk {
    pages: Vec<Page>,
    pub records: usize,
    pub bytes: usize,
    /// Memory reserved for the chunk's workspace and run.
    pub reserved: Option<Charge>,
}

impl Chunk {
    /// The chunk's own pages plus its reserved pages.
    pub fn charged_pages(&self) -> u64 {
        self.pages.len() as u64 + self.reserved.as_ref().map_or(0, Charge::pages)
    }

    /// How many more pages the chunk must reserve to take `records` more records, of `bytes` in
    /// all.
    pub fn missing_pages(&self, records: usize, bytes: usize, limits: &Limits) -> u64 {
        let records = self.records + records;
        let pages = self.pages.len() as u64 + u64::from(self.needs_page(bytes));
        (pages + run_pages(records, self.bytes + bytes, limits) + workspace_pages(records, limits))
            .saturating_sub(self.charged_pages())
    }

    pub fn pay(&mut self, charge: Charge) {
        match &mut self.reserved {
            Some(reserved) => reserved.absorb(charge),
            None => self.reserved = Some(charge),
        }
    }

    /// Appends `parts`: `records` whole records that fit a page, and whose memory is reserved.
    pub fn append(&mut self, parts: &[&[u8]], records: usize) {
        let bytes = parts.iter().map(|part| part.len()).sum();
        if self.needs_page(bytes) {
            self.pages.push(Page::new(self.reserved.as_mut().expect("it has paid").split(1, 0)));
        }
        let page = self.pages.last_mut().expect("there is a page");
        parts.iter().for_each(|&(mut part)| page.fill_from(&mut part));
        (self.records, self.bytes) = (self.records + records, self.bytes + bytes);
    }

    fn needs_page(&self, bytes: usize) -> bool {
        self.pages.last().is_none_or(|page| page.capacity() - page.len() < bytes)
    }

    /// Sorts the chunk's records in `workspace`. `writer` is only used in errors.
    pub fn sort<'a>(
        &'a self,
        workspace: &'a mut SortWorkspace,
        rules: &'a Rules,
        writer: u32,
    ) -> Result<Sorted<'a>> {
        let (items, spare) = workspace.items[..2 * self.records].split_at_mut(self.records);
        let places = &mut workspace.places[..self.records];
        let pages: Vec<_> = self.pages.iter().map(Page::as_ref).collect();
        let page_shift = rules.limits.page_bytes.ilog2();
        let records = with_coder!(rules.order, |coder| {
            find_places(&pages, page_shift, places, coder)
                .map_err(|key| wrong_type(writer, key, &rules.order))?;
            let records = Places { pages, places, page_shift };
            radix::sort(items, spare, coder, (&records, coder));
            records
        });
        Ok(Sorted { records, items, rules })
    }
}

pub(super) fn wrong_type(writer: u32, key: &[u8], order: &Order) -> Error {
    Error::WrongKeyType { map: writer, key: quote(key), expected: order.key_name() }
}

/// Fills `places`, or returns a key that is not of the order's type.
#[inline(never)]
fn find_places<'a>(
    pages: &[&'a [u8]],
    page_shift: u32,
    places: &mut [u32],
    coder: &impl Coder,
) -> Result<(), &'a [u8]> {
    let mut places = places.iter_mut();
    for (number, page) in pages.iter().enumerate() {
        let mut offset = 0;
        while offset < page.len() {
            prefetch(page, offset + 1024);
            let record = Stored::at(&page[offset..]);
            coder.prefix_bytes(record.key()).ok_or_else(|| record.key().bytes())?;
            *places.next().expect("the records were counted") =
                ((number << page_shift) + offset) as u32;
            offset += record.end;
        }
    }
    Ok(())
}

/// A chunk's records by their indices.
struct Places<'a> {
    pages: Vec<&'a [u8]>,
    places: &'a [u32],
    page_shift: u32,
}

impl<'a> Places<'a> {
    #[inline(always)]
    fn bytes_from(&self, index: usize) -> &'a [u8] {
        let place = self.places[index] as usize;
        &self.pages[place >> self.page_shift][place % (1 << self.page_shift)..]
    }

    #[inline(always)]
    fn get(&self, index: usize) -> Stored<'a> {
        Stored::at(self.bytes_from(index))
    }
}

impl<'a, C: Coder> radix::Keys<'a> for (&Places<'a>, &C) {
    #[inline(always)]
    fn get(self, index: usize) -> Key<'a> {
        let key = self.0.get(index).key();
        key.skip(self.1.prefix_bytes(key).expect("the key was checked"))
    }
}

/// A record, and what follows it in its page.
#[derive(Clone, Copy)]
struct Stored<'a> {
    bytes: &'a [u8],
    key_at: usize,
    value_at: usize,
    end: usize,
}

impl<'a> Stored<'a> {
    #[inline(always)]
    fn at(bytes: &'a [u8]) -> Self {
        let (_, header) = header::<0>(bytes).expect("a writer has made the record");
        let value_at = header.header_bytes + header.key_bytes;
        Self { bytes, key_at: header.header_bytes, value_at, end: value_at + header.value_bytes }
    }

    #[inline(always)]
    fn key(self) -> Key<'a> {
        Key::new(&self.bytes[self.key_at..], self.value_at - self.key_at)
    }
}

/// A chunk's records that have not been written yet, in sorted order.
pub(super) struct Sorted<'a> {
    records: Places<'a>,
    items: &'a [u64],
    rules: &'a Rules,
}

impl<'a> Sorted<'a> {
    /// Whether enough keys repeat for a combiner to gain more than it costs.
    pub fn is_worth_combining(&self) -> bool {
        self.items.iter().filter(|&&item| radix::is_repeat(item)).count() > self.items.len() / 8
    }

    /// Writes the records as a run, without the end marker.
    pub async fn write(
        mut self,
        rank: u32,
        mut combining: Option<Combining>,
        spool: &mut Spool,
    ) -> Result<()> {
        let len_max = self.rules.limits.page_bytes as usize / 8;
        let mut gathered = Vec::with_capacity(len_max);
        while let [first, ..] = *self.items {
            let left = self.items.len();
            match &mut combining {
                Some(combining) => self.combine(rank, combining, &mut gathered, len_max)?,
                None => self.gather(rank, &mut gathered, len_max),
            }
            if self.items.len() < left {
                continue;
            }
            if gathered.is_empty() {
                // A record too large for the buffer is written directly, and is not combined.
                let record = self.records.get(radix::index(first));
                spool.write(&rank.to_le_bytes()).await?;
                spool.write(&record.bytes[..record.end]).await?;
                self.items = &self.items[1..];
            }
            spool.write(&gathered).await?;
            gathered.clear();
        }
        spool.write(&gathered).await
    }

    /// The record at `position` among those that are left.
    #[inline(always)]
    fn record(&self, position: usize) -> Stored<'a> {
        if let Some(&ahead) = self.items.get(position + AHEAD_RECORDS) {
            let bytes = self.records.bytes_from(radix::index(ahead));
            [0, 64, 127].into_iter().for_each(|offset| prefetch(bytes, offset));
        }
        self.records.get(radix::index(self.items[position]))
    }

    /// Appends the next records for as long as `out` stays within `len_max`.
    #[inline(never)]
    fn gather(&mut self, rank: u32, out: &mut Vec<u8>, len_max: usize) {
        let mut taken = 0;
        while taken < self.items.len()
            && let Stored { bytes, end, .. } = self.record(taken)
            && out.len() + RANK_BYTES + end <= len_max
        {
            append_to_run(rank, bytes, end, out, len_max);
            taken += 1;
        }
        self.items = &self.items[taken..];
    }

    /// As [`gather`](Self::gather), for one batch of records and through the combiner.
    fn combine(
        &mut self,
        rank: u32,
        combining: &mut Combining,
        out: &mut Vec<u8>,
        len_max: usize,
    ) -> Result<()> {
        let Rules { grouping, keying, .. } = self.rules;
        let (mut len, mut taken) = (out.len(), 0);
        // With a grouping comparator, a batch's first record always starts a group, since the
        // combiner may have replaced the previous record's key.
        let mut previous: Option<Record<'_>> = None;
        let batch = self.items.iter().take(self.rules.batch_len()).map_while(|&item| {
            let stored = self.record(taken);
            len += RANK_BYTES + stored.end;
            (len <= len_max).then_some(())?;
            taken += 1;
            let (key, value) = (stored.key().bytes(), &stored.bytes[stored.value_at..stored.end]);
            let mut record = Record {
                key,
                value,
                map: rank,
                partition: 0,
                starts_group: !radix::is_repeat(item),
            };
            if let Some(same_group) = grouping {
                let own = keying.own(record);
                record.starts_group |=
                    previous.replace(own).is_none_or(|previous| !same_group(previous.key, own.key));
            }
            Some(record)
        });
        combining.combine(batch, out)?;
        self.items = &self.items[taken..];
        Ok(())
    }
}
