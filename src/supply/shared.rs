//! The values that a buffer's records refer to, in the caller's own blocks.

use bytes::Bytes;

/// A value's offset in its block, its length, and the block's number: 8, 4 and 4 bytes.
pub(super) type Reference = [u8; 16];

#[derive(Default)]
pub(crate) struct SharedValues {
    blocks: Vec<Bytes>,
    /// The sum of the values' lengths.
    pub bytes: usize,
}

impl SharedValues {
    /// Keeps `block` alive, for the value of `len` bytes at `offset` in it.
    #[inline]
    pub(super) fn add(&mut self, block: &Bytes, offset: usize, len: usize) -> Reference {
        if !self.blocks.last().is_some_and(|last| std::ptr::eq(&**last, &**block)) {
            self.blocks.push(block.clone());
        }
        self.bytes += len;
        (offset as u128 | (len as u128) << 64 | (self.blocks.len() as u128 - 1) << 96).to_le_bytes()
    }

    #[inline(always)]
    fn len_of(reference: &[u8]) -> usize {
        (fields(reference) >> 64) as u32 as usize
    }

    #[inline(always)]
    pub fn get(&self, reference: &[u8]) -> &[u8] {
        let fields = fields(reference);
        &self.blocks[(fields >> 96) as usize][fields as u64 as usize..][..Self::len_of(reference)]
    }
}

#[inline(always)]
fn fields(reference: &[u8]) -> u128 {
    u128::from_le_bytes(reference.try_into().expect("a shared record has a reference"))
}
