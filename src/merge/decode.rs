//! The uncompressed bytes of a segment, from its pages, from a decoder or from its supply.

use std::future::poll_fn;
use std::sync::Arc;

use bytes::{Buf, Bytes};

use super::window::Window;
use super::{Layout, Rules};
use crate::error::{Error, Result};
use crate::format::{Codec, Decoder, FormatError};
use crate::io::Reader;
use crate::report::{Meter, Wait};
use crate::supply::{SharedValues, Supply};
use crate::task::Signal;

pub(super) struct Plain {
    pub reader: Reader,
    decoding: Option<Box<Decoding>>,
    supplying: Option<Supplying>,
    /// The shared values that the bytes returned last refer to, if any.
    pub values: Option<SharedValues>,
    /// Whether the supply's last buffer was less than half full.
    pub is_slow: bool,
    /// The map that errors name. Meaningless for a run, whose pages have their own checksums.
    pub map: u32,
    pub window: Arc<Window>,
    signal: Arc<Signal>,
    meter: Meter,
}

struct Supplying {
    supply: Box<Supply>,
    buffer_bytes: usize,
    shared_bytes_max: Option<usize>,
}

struct Decoding {
    decoder: Decoder,
    input: Bytes,
    output_bytes: usize,
    staging_bytes: usize,
}

impl Plain {
    pub fn new(
        reader: Reader,
        layout: Layout,
        rules: &Rules,
        window: Arc<Window>,
        signal: Arc<Signal>,
        meter: Meter,
    ) -> Result<Self> {
        let map = layout.map().unwrap_or(0);
        let codec = match layout {
            Layout::Compressed { state_bytes, .. } => {
                Some((rules.codec, rules.codec_buffer_bytes, state_bytes))
            }
            Layout::Run { is_compressed: true } => {
                Some((Codec::Lz4, rules.limits.page_bytes as usize, 0))
            }
            Layout::Plain { .. } | Layout::Run { .. } => None,
        };
        let decoding = |(codec, buffer_bytes, state_bytes): (Codec, usize, usize)| {
            Ok(Box::new(Decoding {
                decoder: Decoder::new(codec, buffer_bytes, state_bytes).map_err(malformed(map))?,
                input: Bytes::new(),
                output_bytes: codec.output_bytes(buffer_bytes),
                staging_bytes: codec.staging_bytes(buffer_bytes),
            }))
        };
        let decoding = codec.map(decoding).transpose()?;
        Ok(Self {
            reader,
            decoding,
            supplying: None,
            values: None,
            is_slow: false,
            map,
            window,
            signal,
            meter,
        })
    }

    /// Reads from `supply` once the reader has ended. `may_share` says that the merge accepts
    /// references to shared values.
    pub fn pull_from(&mut self, supply: Box<Supply>, may_share: bool, rules: &Rules) {
        let shared_bytes_max = may_share.then_some(rules.limits.record_bytes_max as usize);
        self.supplying = Some(Supplying {
            supply,
            buffer_bytes: rules.supply_bytes() as usize,
            shared_bytes_max,
        });
    }

    /// Whether it is already certain that nothing follows.
    pub fn has_ended(&self) -> bool {
        let is_supplied = self.supplying.as_ref().is_some_and(|from| !from.supply.has_ended());
        !is_supplied && self.decoding.is_none() && self.reader.has_ended()
    }

    /// The next bytes, which are not empty. There must be room for a block.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        // A task usually notices a stop when it waits, but a source may not wait for a long time.
        if self.signal.is_stopped() {
            return Err(Error::Cancelled);
        }
        if let Some(Supplying { supply, buffer_bytes, shared_bytes_max }) = &mut self.supplying
            && self.reader.has_ended()
        {
            let next = supply.next(|| self.window.buffers.take(*buffer_bytes), *shared_bytes_max);
            let (bytes, values) = next.await?.unzip();
            self.values = values.flatten();
            let shared_bytes = self.values.as_ref().map_or(0, |values| values.bytes);
            self.is_slow = bytes.as_ref().map_or(0, Bytes::len) + shared_bytes < *buffer_bytes / 2;
            return Ok(bytes);
        }
        let Some(decoding) = &mut self.decoding else {
            return next_page(&mut self.reader, &self.meter).await;
        };
        let Decoding { decoder, input, output_bytes, staging_bytes } = &mut **decoding;
        let mut staging = self.window.buffers.take(*staging_bytes);
        loop {
            let permit = self.window.decoders.acquire().await;
            let (mut output, mut unread) = (self.window.buffers.take(*output_bytes), &input[..]);
            let len = decoder.decode(&mut unread, &mut staging, &mut output);
            input.advance(input.len() - unread.len());
            if let len @ 1.. = len.map_err(malformed(self.map))? {
                drop(staging);
                return Ok(Some(Bytes::from_owner(output).slice(..len)));
            }
            drop((output, permit, std::mem::take(input)));
            match next_page(&mut self.reader, &self.meter).await? {
                Some(page) => *input = page,
                None => return decoder.finish().map(|()| None).map_err(malformed(self.map)),
            }
        }
    }
}

async fn next_page(reader: &mut Reader, meter: &Meter) -> Result<Option<Bytes>> {
    let cause = if reader.is_on_network() { Wait::Network } else { Wait::Disk };
    meter.wait(cause, poll_fn(|cx| reader.poll_next(cx))).await
}

pub(super) fn malformed(map: u32) -> impl Fn(FormatError) -> Error {
    move |error| Error::Malformed { map, problem: error.to_string() }
}
