//! Joins separately compressed pieces into one stream.
//!
//! Concatenated streams would be simpler, but not every reader takes them: Hadoop's bzip2 reader
//! and zlib's `uncompress` stop after the first stream, and the Zstandard reader of Hadoop 2.10 can
//! reset itself in the middle of the second.

use std::io::{self, Write};

use super::Codec;
use super::piece::Piece;

/// What ends a bzip2 stream, before its checksum.
const BZIP2_END: u64 = 0x1772_4538_5090;

/// Writes a stream's header, its pieces in order, and its trailer.
pub struct Joiner {
    codec: Codec,
    has_header: bool,
    plain_bytes: u64,
    /// The stream's checksum so far, in the codec's own kind.
    checksum: u32,
    bits: Bits,
}

impl Joiner {
    pub fn new(codec: Codec) -> Self {
        let checksum = u32::from(codec == Codec::Zlib);
        Self { codec, has_header: false, plain_bytes: 0, checksum, bits: Bits::default() }
    }

    pub fn append(&mut self, piece: Piece<'_>, out: &mut impl Write) -> io::Result<()> {
        if !std::mem::replace(&mut self.has_header, true) {
            out.write_all(match self.codec {
                Codec::Zlib => b"\x78\x9c",
                // No name, no time and an unknown system.
                Codec::Gzip => b"\x1f\x8b\x08\0\0\0\0\0\0\xff",
                Codec::Bzip2 => b"BZh9",
                // No content size, and the 2 MiB window of Hadoop's level.
                Codec::Zstd => b"\x28\xb5\x2f\xfd\0\x58",
                _ => b"",
            })?;
        }
        let added_bytes = piece.plain_bytes as u64;
        self.plain_bytes += added_bytes;
        match self.codec {
            Codec::Zlib => self.checksum = join_adler(self.checksum, piece.checksum, added_bytes),
            Codec::Gzip => {
                let mut crc = crc32fast::Hasher::new_with_initial(self.checksum);
                crc.combine(&crc32fast::Hasher::new_with_initial_len(piece.checksum, added_bytes));
                self.checksum = crc.finalize();
            }
            Codec::Bzip2 if added_bytes > 0 => return self.append_bzip2_block(piece.bytes, out),
            _ => {}
        }
        out.write_all(piece.bytes)
    }

    /// Writes the trailer. At least one piece must have been appended, even for an empty stream.
    pub fn finish(mut self, out: &mut impl Write) -> io::Result<()> {
        assert!(self.has_header);
        match self.codec {
            Codec::Zlib => out.write_all(&self.checksum.to_be_bytes()),
            Codec::Gzip => {
                let fields = [self.checksum, self.plain_bytes as u32];
                out.write_all(fields.map(u32::to_le_bytes).as_flattened())
            }
            Codec::Bzip2 => {
                let trailer =
                    [&BZIP2_END.to_be_bytes()[2..], &self.checksum.to_be_bytes()].concat();
                self.bits.write(&trailer, 8 * trailer.len(), out)?;
                self.bits.write(&[0], (8 - self.bits.count as usize) % 8, out)
            }
            // An empty block that is marked as the last.
            Codec::Zstd => out.write_all(&[1, 0, 0]),
            _ if self.plain_bytes == 0 => out.write_all(&[0; 4]),
            _ => Ok(()),
        }
    }

    /// Takes the block out of a stream of one block. Blocks end at any bit.
    ///
    /// ```text
    /// "BZh9", block (48-bit magic, 32-bit checksum, ...), end, the same checksum, 0 to 7 zero bits
    /// ```
    fn append_bzip2_block(&mut self, stream: &[u8], out: &mut impl Write) -> io::Result<()> {
        let block = &stream[4..];
        let checksum = u32::from_be_bytes(*block[6..].first_chunk().expect("a block's header"));
        let tail = u128::from_be_bytes(*block.last_chunk().expect("a block and a trailer"));
        let trailer = u128::from(BZIP2_END) << 32 | u128::from(checksum);
        let padding = (0..8).find(|padding| (tail >> padding) % (1 << 80) == trailer);
        self.checksum = self.checksum.rotate_left(1) ^ checksum;
        self.bits.write(block, 8 * block.len() - 80 - padding.expect("it has one block"), out)
    }
}

/// The Adler-32 of two byte strings end to end, from that of each (RFC 1950, section 8.2).
fn join_adler(first: u32, second: u32, second_bytes: u64) -> u32 {
    const MODULUS: u64 = 65521;
    let [(a1, b1), (a2, b2)] =
        [first, second].map(|sum| (u64::from(sum & 0xffff), u64::from(sum >> 16)));
    // The second string's running sum began at 1, and should have begun at `a1`.
    let offset = a1 + MODULUS - 1;
    let (a, b) = ((a2 + offset) % MODULUS, (b1 + b2 + second_bytes * offset) % MODULUS);
    (b << 16 | a) as u32
}

/// Writes bits, the highest first, and holds those that do not yet fill a byte.
#[derive(Default)]
struct Bits {
    /// The bits not yet written, in the low `count` bits.
    held: u8,
    count: u32,
}

impl Bits {
    /// Writes the first `bits` of `bytes`.
    fn write(&mut self, bytes: &[u8], bits: usize, out: &mut impl Write) -> io::Result<()> {
        let mut shifted = [0; 16 << 10];
        let count = self.count;
        let shift = |high: u8, low: u8| (u16::from_be_bytes([high, low]) >> count) as u8;
        for run in bytes[..bits / 8].chunks(shifted.len()) {
            shifted[0] = shift(self.held, run[0]);
            for ((byte, &high), &low) in shifted[1..].iter_mut().zip(run).zip(&run[1..]) {
                *byte = shift(high, low);
            }
            self.held = run[run.len() - 1];
            out.write_all(&shifted[..run.len()])?;
        }
        for bit in 0..bits % 8 {
            self.held = self.held << 1 | bytes[bits / 8] >> (7 - bit) & 1;
            self.count = (self.count + 1) % 8;
            if self.count == 0 {
                out.write_all(&[self.held])?;
            }
        }
        Ok(())
    }
}
