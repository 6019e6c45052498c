//! A safe wrapper for libbzip2. The `bzip2` crate's wrapper takes no custom allocator.

use std::ffi::{c_int, c_uint, c_void};
use std::io;
use std::ptr::{self, NonNull};

use libbz2_rs_sys as sys;

use super::{Step, allocator};

/// This much input always fits in one block at level 9. A block holds 899,981 bytes after a first
/// run-length encoding, which can turn four bytes into five.
pub const ONE_BLOCK_BYTES: usize = 719_000;
/// The most input that `decode_short` tries, which bounds the work wasted on a longer stream.
const SHORT_BYTES_MAX: usize = 16 << 10;

/// A `bz_stream` at a fixed address, since the library's state points back to it.
struct Stream {
    raw: NonNull<sys::bz_stream>,
    end: unsafe extern "C" fn(*mut sys::bz_stream) -> c_int,
}

// SAFETY: the stream owns its state, which is tied to no thread.
unsafe impl Send for Stream {}
// SAFETY: no method takes `&self`, so a shared stream cannot be used.
unsafe impl Sync for Stream {}

impl Stream {
    fn new(end: unsafe extern "C" fn(*mut sys::bz_stream) -> c_int) -> Self {
        extern "C" fn allocate(_opaque: *mut c_void, count: c_int, size: c_int) -> *mut c_void {
            // The library zeroes all the memory that it gets, so fault the pages in at once.
            allocator::allocate(count as usize * size as usize, true)
        }
        let stream = Box::new(sys::bz_stream {
            next_in: ptr::null(),
            avail_in: 0,
            total_in_lo32: 0,
            total_in_hi32: 0,
            next_out: ptr::null_mut(),
            avail_out: 0,
            total_out_lo32: 0,
            total_out_hi32: 0,
            state: ptr::null_mut(),
            bzalloc: Some(allocate),
            bzfree: Some(allocator::free),
            opaque: ptr::null_mut(),
        });
        Self { raw: NonNull::from(Box::leak(stream)), end }
    }

    fn for_decoding() -> io::Result<Self> {
        let stream = Self::new(sys::BZ2_bzDecompressEnd);
        // SAFETY: the stream is new, and has an allocator.
        check(unsafe { sys::BZ2_bzDecompressInit(stream.raw.as_ptr(), 0, 0) })?;
        Ok(stream)
    }

    /// Only for a stream from [`for_decoding`](Self::for_decoding).
    fn decode(&mut self, input: &[u8], output: &mut [u8]) -> io::Result<Step> {
        // SAFETY: the stream was started for decoding, and `step` lends it valid buffers.
        self.step(input, output, |raw| unsafe { sys::BZ2_bzDecompress(raw) })
    }

    /// Lends the buffers to the stream for one `call`.
    fn step(
        &mut self,
        input: &[u8],
        output: &mut [u8],
        call: impl FnOnce(*mut sys::bz_stream) -> c_int,
    ) -> io::Result<Step> {
        let [offered, room] = [input.len(), output.len()].map(|len| len.min(1 << 30) as c_uint);
        let raw = self.raw.as_ptr();
        // SAFETY: `raw` is ours until the drop, and no reference to it exists.
        let (code, unread, unfilled) = unsafe {
            ((*raw).next_in, (*raw).avail_in) = (input.as_ptr().cast(), offered);
            ((*raw).next_out, (*raw).avail_out) = (output.as_mut_ptr().cast(), room);
            (call(raw), (*raw).avail_in, (*raw).avail_out)
        };
        Ok(Step {
            read_bytes: (offered - unread) as usize,
            written_bytes: (room - unfilled) as usize,
            is_end: check(code)? == sys::BZ_STREAM_END,
        })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: `end` matches the stream's direction, and refuses one that never started. `raw`
        // came from a box.
        unsafe {
            (self.end)(self.raw.as_ptr());
            drop(Box::from_raw(self.raw.as_ptr()));
        }
    }
}

fn check(code: c_int) -> io::Result<c_int> {
    match code {
        0.. => Ok(code),
        sys::BZ_MEM_ERROR => Err(io::ErrorKind::OutOfMemory.into()),
        sys::BZ_DATA_ERROR_MAGIC => Err(io::Error::other("the bzip2 header is missing")),
        _ => Err(io::Error::other("invalid data")),
    }
}

/// Decodes one stream. `None` until the first step.
#[derive(Default)]
pub struct Decoder(Option<Stream>);

impl Decoder {
    pub fn step(&mut self, input: &[u8], output: &mut [u8]) -> io::Result<Step> {
        let stream = match &mut self.0 {
            Some(stream) => stream,
            none => match decode_short(input, output) {
                Some(whole) => return Ok(whole),
                None => none.insert(Stream::for_decoding()?),
            },
        };
        stream.decode(input, output)
    }
}

/// Decodes a stream that ends within one step, with the tables of level 1. Hadoop's header always
/// says level 9, and clearing those tables takes many times as long as decoding a few records.
fn decode_short(input: &[u8], output: &mut [u8]) -> Option<Step> {
    let [b'B', b'Z', b'h', b'2'..=b'9', blocks @ ..] = input else { return None };
    let mut stream = Stream::for_decoding().ok()?;
    let header = stream.decode(b"BZh1", output).ok()?;
    let step = stream.decode(&blocks[..blocks.len().min(SHORT_BYTES_MAX)], output).ok()?;
    step.is_end.then_some(Step { read_bytes: header.read_bytes + step.read_bytes, ..step })
}

/// Makes a whole stream with one block, and returns its length.
pub fn compress(plain: &[u8], out: &mut [u8]) -> io::Result<usize> {
    assert!((1..=ONE_BLOCK_BYTES).contains(&plain.len()));
    // The level only sets the size of a block, and so the memory.
    let level = (plain.len() * 5 / 4 + 100).div_ceil(100_000) as c_int;
    let mut stream = Stream::new(sys::BZ2_bzCompressEnd);
    // SAFETY: the stream is new, and has an allocator.
    check(unsafe { sys::BZ2_bzCompressInit(stream.raw.as_ptr(), level, 0, 0) })?;
    // SAFETY: the stream was started for encoding, and `step` lends it valid buffers.
    let step =
        stream.step(plain, out, |raw| unsafe { sys::BZ2_bzCompress(raw, sys::BZ_FINISH) })?;
    assert!(step.is_end, "there is room for the worst case");
    Ok(step.written_bytes)
}
