//! Vector instructions: AVX2 where the CPU has it, else SSE2, and plain integers off x86-64.

pub(super) const VECTOR_BYTES: usize = 32;

type Vector = [u8; VECTOR_BYTES];

/// Which instructions may be used. Only [`detect`](Self::detect) can allow more than the baseline.
#[derive(Clone, Copy)]
pub(crate) struct Vectors {
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    has_avx2: bool,
}

impl Vectors {
    pub const BASELINE: Self = Self { has_avx2: false };

    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
        {
            return Self { has_avx2: true };
        }
        Self::BASELINE
    }

    /// Calls a copy of `work` that is compiled for these instructions, with `has_avx2` a constant.
    /// For that, `work` and what it calls must be `#[inline(always)]`.
    #[inline(always)]
    pub fn run<T>(self, work: impl FnOnce(Self) -> T) -> T {
        #[inline(never)]
        fn baseline<T>(work: impl FnOnce(Vectors) -> T) -> T {
            work(Vectors::BASELINE)
        }
        #[cfg(target_arch = "x86_64")]
        if self.has_avx2 {
            #[target_feature(enable = "avx2,bmi1,bmi2")]
            #[inline(never)]
            fn avx2<T>(work: impl FnOnce(Vectors) -> T) -> T {
                work(Vectors { has_avx2: true })
            }
            // SAFETY: `detect` has seen these features.
            return unsafe { avx2(work) };
        }
        baseline(work)
    }

    /// A mask whose trailing ones are as many as the bytes that `a` and `b` start with alike.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn equal_bytes(self, a: &Vector, b: &Vector) -> u32 {
        use std::arch::x86_64::*;
        let (a, b) = (a.as_ptr(), b.as_ptr());
        // SAFETY: every x86-64 has SSE2, `detect` has seen AVX2, and the unaligned loads stay
        // inside the arrays.
        unsafe {
            if self.has_avx2 {
                return _mm256_movemask_epi8(_mm256_cmpeq_epi8(
                    _mm256_loadu_si256(a.cast()),
                    _mm256_loadu_si256(b.cast()),
                )) as u32;
            }
            let half = |at| {
                _mm_movemask_epi8(_mm_cmpeq_epi8(
                    _mm_loadu_si128(a.add(at).cast()),
                    _mm_loadu_si128(b.add(at).cast()),
                )) as u32
            };
            half(0) | half(16) << 16
        }
    }

    /// A mask whose trailing ones are as many as the bytes that `a` and `b` start with alike.
    #[cfg(not(target_arch = "x86_64"))]
    #[inline(always)]
    pub fn equal_bytes(self, a: &Vector, b: &Vector) -> u32 {
        equal_bytes_portable(a, b)
    }
}

#[cfg(any(test, not(target_arch = "x86_64")))]
#[inline(always)]
fn equal_bytes_portable(a: &Vector, b: &Vector) -> u32 {
    let half = |n: usize| {
        let differences =
            u128::from_le_bytes(a.as_chunks().0[n]) ^ u128::from_le_bytes(b.as_chunks().0[n]);
        (1u32 << (differences.trailing_zeros() / 8)) - 1
    };
    half(0) | half(1) << 16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_path_finds_the_first_difference() {
        for shared in 0..=VECTOR_BYTES {
            let (a, b) =
                (
                    [7; VECTOR_BYTES],
                    std::array::from_fn(|at| {
                        if at >= shared && (at - shared) % 2 == 0 { 0x87 } else { 7 }
                    }),
                );
            let masks = [
                Vectors::BASELINE.equal_bytes(&a, &b),
                Vectors::detect().equal_bytes(&a, &b),
                equal_bytes_portable(&a, &b),
            ];
            assert_eq!(masks.map(u32::trailing_ones), [shared as u32; 3]);
        }
    }
}
