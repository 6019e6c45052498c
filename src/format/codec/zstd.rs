//! A safe wrapper for libzstd. The `zstd` crate's wrapper takes no custom allocator.

use std::ffi::{CStr, c_void};
use std::io;
use std::ptr::{self, NonNull};

use zstd_sys::{self as sys, ZSTD_cParameter, ZSTD_inBuffer, ZSTD_outBuffer};

use super::{Step, allocator};

/// The level of Hadoop's codec.
const LEVEL: i32 = 3;
/// A window of 1 MiB covers a whole piece, so a larger one is of no use.
const WINDOW_LOG: i32 = 20;
/// The frame header: the magic number, an empty descriptor and the window size.
const HEADER_BYTES: usize = 6;

const ALLOCATOR: sys::ZSTD_customMem = {
    extern "C" fn allocate(_opaque: *mut c_void, size_bytes: usize) -> *mut c_void {
        allocator::allocate(size_bytes, false)
    }
    sys::ZSTD_customMem {
        customAlloc: Some(allocate),
        customFree: Some(allocator::free),
        opaque: ptr::null_mut(),
    }
};

unsafe extern "C" {
    /// Stops the next block from referring to the offsets of earlier matches. It is how libzstd's
    /// own threads make pieces of one frame. It has no public header, hence the `vendored` feature.
    fn ZSTD_invalidateRepCodes(context: *mut sys::ZSTD_CCtx);
}

fn check(code: usize) -> io::Result<usize> {
    // SAFETY: both calls take any number, and the name is a static C string.
    unsafe {
        match sys::ZSTD_getErrorCode(code) {
            sys::ZSTD_ErrorCode::ZSTD_error_no_error => Ok(code),
            sys::ZSTD_ErrorCode::ZSTD_error_memory_allocation => {
                Err(io::ErrorKind::OutOfMemory.into())
            }
            _ => Err(io::Error::other(
                CStr::from_ptr(sys::ZSTD_getErrorName(code)).to_string_lossy(),
            )),
        }
    }
}

fn buffers(input: &[u8], output: &mut [u8]) -> (ZSTD_inBuffer, ZSTD_outBuffer) {
    (
        ZSTD_inBuffer { src: input.as_ptr().cast(), size: input.len(), pos: 0 },
        ZSTD_outBuffer { dst: output.as_mut_ptr().cast(), size: output.len(), pos: 0 },
    )
}

/// Decodes one frame.
pub struct Decoder(NonNull<sys::ZSTD_DCtx>);

// SAFETY: a context is tied to no thread.
unsafe impl Send for Decoder {}
// SAFETY: no method takes `&self`, so a shared decoder cannot be used.
unsafe impl Sync for Decoder {}

impl Decoder {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the allocator's two functions belong together.
        let context = unsafe { sys::ZSTD_createDCtx_advanced(ALLOCATOR) };
        Ok(Self(NonNull::new(context).ok_or(io::ErrorKind::OutOfMemory)?))
    }

    pub fn step(&mut self, input: &[u8], output: &mut [u8]) -> io::Result<Step> {
        let (mut input, mut output) = buffers(input, output);
        // SAFETY: the context is live, and the buffers outlast the call, which keeps neither.
        let left = unsafe { sys::ZSTD_decompressStream(self.0.as_ptr(), &mut output, &mut input) };
        Ok(Step { read_bytes: input.pos, written_bytes: output.pos, is_end: check(left)? == 0 })
    }
}

impl Drop for Decoder {
    fn drop(&mut self) {
        // SAFETY: the context is live, and is not used again.
        unsafe { sys::ZSTD_freeDCtx(self.0.as_ptr()) };
    }
}

/// Makes Zstandard blocks that are valid after any other blocks in a frame.
pub struct Encoder(NonNull<sys::ZSTD_CCtx>);

// SAFETY: a context is tied to no thread.
unsafe impl Send for Encoder {}
// SAFETY: no method takes `&self`, so a shared encoder cannot be used.
unsafe impl Sync for Encoder {}

impl Encoder {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the allocator's two functions belong together.
        let context = unsafe { sys::ZSTD_createCCtx_advanced(ALLOCATOR) };
        let encoder = Self(NonNull::new(context).ok_or(io::ErrorKind::OutOfMemory)?);
        for (name, value) in [
            (ZSTD_cParameter::ZSTD_c_compressionLevel, LEVEL),
            (ZSTD_cParameter::ZSTD_c_windowLog, WINDOW_LOG),
        ] {
            // SAFETY: the context is live.
            check(unsafe { sys::ZSTD_CCtx_setParameter(context, name, value) })?;
        }
        Ok(encoder)
    }

    /// Returns where in `out` the blocks are. None of them is marked as the frame's last.
    pub fn compress(&mut self, plain: &[u8], out: &mut [u8]) -> io::Result<std::ops::Range<usize>> {
        use sys::ZSTD_EndDirective::{ZSTD_e_continue, ZSTD_e_flush};
        let context = self.0.as_ptr();
        let (mut input, mut output) = buffers(plain, out);
        let mut nothing = ZSTD_inBuffer { size: 0, ..input };
        // SAFETY: the context is live, and the buffers outlast the calls. The call with no input
        // starts a frame, which sets up the state that `ZSTD_invalidateRepCodes` then changes.
        let unwritten_bytes = unsafe {
            check(sys::ZSTD_CCtx_reset(
                context,
                sys::ZSTD_ResetDirective::ZSTD_reset_session_only,
            ))?;
            check(sys::ZSTD_compressStream2(context, &mut output, &mut nothing, ZSTD_e_continue))?;
            ZSTD_invalidateRepCodes(context);
            check(sys::ZSTD_compressStream2(context, &mut output, &mut input, ZSTD_e_flush))?
        };
        assert!(
            unwritten_bytes == 0 && input.pos == plain.len(),
            "there is room for the worst case"
        );
        assert_eq!(out[4], 0, "the header has no optional field");
        Ok(HEADER_BYTES..output.pos)
    }
}

impl Drop for Encoder {
    fn drop(&mut self) {
        // SAFETY: the context is live, and is not used again.
        unsafe { sys::ZSTD_freeCCtx(self.0.as_ptr()) };
    }
}
