//! Deals the inputs of a sort to the threads that read them. Performs no I/O.
//!
//! Each thread gets one *stripe*: a contiguous range of the concatenated inputs. The sorter orders
//! equal keys by writer, so equal keys keep the order of their lines.

use std::ops::Range;

/// A shorter stripe is not worth its thread.
const STRIPE_BYTES_MIN: u64 = 4 << 20;

/// An input's index and a byte range. The part has the lines that start in that range.
pub(super) type Part = (usize, Range<u64>);

/// Splits `inputs`, each given as its size and whether it can be split, into at most `threads`
/// stripes.
pub(super) fn stripes(inputs: &[(u64, bool)], threads: usize) -> Vec<Vec<Part>> {
    let total_bytes: u64 = inputs.iter().map(|(size_bytes, _)| size_bytes).sum();
    let stripe_bytes = total_bytes.div_ceil(threads as u64).max(STRIPE_BYTES_MIN);
    let (mut stripes, mut filled_bytes) = (vec![Vec::new()], 0);
    for (input, &(size_bytes, can_split)) in inputs.iter().enumerate() {
        let mut start = 0;
        while start < u64::MAX {
            if filled_bytes >= stripe_bytes && stripes.len() < threads {
                stripes.push(Vec::new());
                filled_bytes = 0;
            }
            let end = start + stripe_bytes.saturating_sub(filled_bytes);
            // A file's last part reads to its end, wherever that is by then.
            let end = if can_split && end < size_bytes && stripes.len() < threads {
                end
            } else {
                u64::MAX
            };
            stripes.last_mut().expect("there is a stripe").push((input, start..end));
            filled_bytes += end.min(size_bytes) - start;
            start = end;
        }
    }
    stripes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stripes_are_even_and_split_only_what_can_be() {
        const M: u64 = 1 << 20;
        const END: u64 = u64::MAX;
        assert_eq!(stripes(&[(3 * M, true), (0, true)], 64), [[(0, 0..END), (1, 0..END)]]);
        assert_eq!(
            stripes(&[(15 * M, true), (12 * M, false), (3 * M, true)], 3),
            [vec![(0, 0..10 * M)], vec![(0, 10 * M..END), (1, 0..END)], vec![(2, 0..END)]]
        );
    }
}
