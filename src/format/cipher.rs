//! AES in counter mode, for Hadoop's encrypted map outputs and for scratch.
//!
//! ```text
//! encrypted segment = i64 offset in its file, 16-byte IV, the usual segment with its checksum
//!                     ╰──────── in the clear ───────────╯
//! ```
//!
//! Nothing authenticates the data, so a wrong key shows as a wrong checksum.

use aes::cipher::{KeyIvInit, StreamCipher, StreamCipherSeek};
use aes::{Aes128, Aes192, Aes256};
use ctr::Ctr128BE;

/// The offset and IV before an encrypted segment. The segment's raw and stored lengths include
/// them.
pub(crate) type CipherPrefix = [u8; CIPHER_PREFIX_BYTES];
pub(crate) const CIPHER_PREFIX_BYTES: usize = 24;

/// Encrypts or decrypts the next bytes of a stream, in place.
pub(crate) type KeyStream = Box<dyn FnMut(&mut [u8]) + Send + Sync>;

/// An AES key. It has no `Debug`, so that it cannot reach a log.
#[derive(Clone)]
pub(crate) struct CipherKey(Box<[u8]>);

impl CipherKey {
    /// `None` unless the key has 16, 24 or 32 bytes.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        matches!(bytes.len(), 16 | 24 | 32).then(|| Self(bytes.into()))
    }

    /// Hadoop places the key stream by the position in the map's file, not in the segment.
    pub fn segment_stream(&self, prefix: &CipherPrefix) -> KeyStream {
        let (offset, iv) = prefix.split_first_chunk().expect("it has an offset");
        self.stream(iv, u64::from_be_bytes(*offset).wrapping_add(CIPHER_PREFIX_BYTES as u64))
    }

    /// The key stream whose counter starts at the 16 bytes of `iv`, from byte `position` on.
    pub fn stream(&self, iv: &[u8], position: u64) -> KeyStream {
        let start = match self.0.len() {
            16 => start::<Ctr128BE<Aes128>>,
            24 => start::<Ctr128BE<Aes192>>,
            _ => start::<Ctr128BE<Aes256>>,
        };
        start(&self.0, iv, position)
    }
}

fn start<C>(key: &[u8], iv: &[u8], position: u64) -> KeyStream
where
    C: KeyIvInit + StreamCipher + StreamCipherSeek + Send + Sync + 'static,
{
    let mut cipher = C::new_from_slices(key, iv).expect("both have their lengths");
    cipher.seek(position);
    Box::new(move |bytes| cipher.apply_keystream(bytes))
}
