//! A safe face for libbzip2. The `bzip2` crate has one too, but takes no allocator.

use std::ffi::{c_int, c_uint, c_void};
use std::io;
use std::ptr::{self, NonNull};

use libbz2_rs_sys as sys;

use super::{Step, allocator};

/// Always makes one block at level 9. A block holds 899,981 bytes after a first run-length
/// encoding, which can make five bytes of four.
pub const ONE_BLOCK_BYTES: usize = 719_000;

/// A `bz_stream` at a fixed address, since the library's state points back to it.
struct Stream {
    raw: NonNull<sys::bz_stream>,
    end: unsafe extern "C" fn(*mut sys::bz_stream) -> c_int,
}

// SAFETY: the stream owns its state, which is tied to no thread.
unsafe impl Send for Stream {}
// SAFETY: nothing can be done with a shared stream.
unsafe impl Sync for Stream {}

impl Stream {
    fn new(end: unsafe extern "C" fn(*mut sys::bz_stream) -> c_int) -> Self {
        extern "C" fn allocate(_opaque: *mut c_void, count: c_int, size: c_int) -> *mut c_void {
            // The library zeroes all that it gets.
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

/// Decodes one stream.
pub struct Decoder(Stream);

impl Decoder {
    pub fn new() -> io::Result<Self> {
        let stream = Stream::new(sys::BZ2_bzDecompressEnd);
        // SAFETY: the stream is new, and has an allocator.
        check(unsafe { sys::BZ2_bzDecompressInit(stream.raw.as_ptr(), 0, 0) })?;
        Ok(Self(stream))
    }

    pub fn step(&mut self, input: &[u8], output: &mut [u8]) -> io::Result<Step> {
        // SAFETY: the stream was started for decoding, and `step` lends it valid buffers.
        self.0.step(input, output, |raw| unsafe { sys::BZ2_bzDecompress(raw) })
    }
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
