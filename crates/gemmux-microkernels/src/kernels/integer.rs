//! The microkernels for integers, whose sums wrap around and so are the same in any order.
//!
//! Each instruction set gives one operation for each width: add a broadcast word times a vector.

use crate::simd::unrolled;

/// One instruction set's kernels for each width.
pub struct IntegerKernels {
    /// Multiplies `i16`s two at a time into 32 bits, if the set can.
    pub pairs: Option<IntegerKernel>,
    /// Multiplies 32 bits into 32.
    pub words: IntegerKernel,
    /// Multiplies 64 bits into 64.
    pub longs: IntegerKernel,
}

/// The kernels for one width. A *word* is as wide as a sum, and holds the terms of one step.
#[derive(Clone, Copy)]
pub struct IntegerKernel {
    /// The rows of a tile.
    pub mr: usize,
    /// The columns of a tile.
    pub nr: usize,
    /// Adds to a whole tile of sums. It takes the steps, A, B, the sums, and the words in one of
    /// their rows. A is MR rows of one word for each step, and B is one row of NR words for each.
    /// All must be valid and aligned for a word.
    pub tile: unsafe fn(usize, *const u8, *const u8, *mut u8, usize),
    /// Adds a dot product to one sum. It takes the steps, two runs of that many words, and the sum.
    pub dot: unsafe fn(usize, *const u8, *const u8, *mut u8),
}

/// Makes an [`IntegerKernel`]. Its terms have the type `$term`, its tile has so many rows and
/// vectors, and `$plus` adds the product of a word of A and a vector of B to a vector of sums.
macro_rules! kernel {
    ($features:meta, $term:ty => $word:ty, [$rows:literal, $vectors:literal] of $vector:ty, $plus:expr) => {{
        #[$features]
        unsafe fn tile(steps: usize, a: *const u8, b: *const u8, c: *mut u8, row_words: usize) {
            type Row = [$vector; $vectors];
            let (a, b, c) = (a.cast::<$word>(), b.cast::<Row>(), c.cast::<$word>());
            // SAFETY: every access is within the tile's operands, which the caller guarantees.
            unsafe {
                let mut sums: [Row; $rows] = std::mem::zeroed();
                unrolled!(for row in ..$rows, {
                    sums[row] = c.add(row * row_words).cast::<Row>().read_unaligned();
                });
                for step in 0..steps {
                    let b_row = b.add(step).read_unaligned();
                    unrolled!(for row in ..$rows, {
                        let a_word = a.add(row * steps + step).read();
                        unrolled!(for it in ..$vectors, {
                            sums[row][it] = $plus(sums[row][it], a_word, b_row[it]);
                        });
                    });
                }
                unrolled!(for row in ..$rows, {
                    c.add(row * row_words).cast::<Row>().write_unaligned(sums[row]);
                });
            }
        }

        /// The compiler turns this loop into vectors by itself.
        #[$features]
        unsafe fn dot(steps: usize, a: *const u8, b: *const u8, c: *mut u8) {
            let (a, b, c) = (a.cast::<$term>(), b.cast::<$term>(), c.cast::<$word>());
            // SAFETY: the caller guarantees both runs and the sum.
            unsafe {
                let mut sum = *c;
                for term in 0..steps * size_of::<$word>() / size_of::<$term>() {
                    let product = <$word>::from(*a.add(term)).wrapping_mul((*b.add(term)).into());
                    sum = sum.wrapping_add(product);
                }
                *c = sum;
            }
        }
        let nr = $vectors * size_of::<$vector>() / size_of::<$word>();
        IntegerKernel { mr: $rows, nr, tile, dot }
    }};
}

/// A kernel whose sums are in the general registers.
macro_rules! scalar {
    ($word:ty, $tile:tt) => {
        kernel!(inline(never), $word => $word, $tile of $word, |sum: $word, a: $word, b| {
            sum.wrapping_add(a.wrapping_mul(b))
        })
    };
}

#[cfg(target_arch = "x86_64")]
pub fn avx512() -> &'static IntegerKernels {
    use std::arch::x86_64::*;
    static PLAIN: IntegerKernels = IntegerKernels {
        pairs: Some(
            kernel!(target_feature(enable = "avx512bw"), i16 => i32, [6, 4] of __m512i, |sums, a, b| {
                _mm512_add_epi32(sums, _mm512_madd_epi16(_mm512_set1_epi32(a), b))
            }),
        ),
        words: kernel!(target_feature(enable = "avx512f"), i32 => i32, [6, 4] of __m512i, |sums, a, b| {
            _mm512_add_epi32(sums, _mm512_mullo_epi32(_mm512_set1_epi32(a), b))
        }),
        longs: kernel!(target_feature(enable = "avx512dq"), i64 => i64, [6, 4] of __m512i, |sums, a, b| {
            _mm512_add_epi64(sums, _mm512_mullo_epi64(_mm512_set1_epi64(a), b))
        }),
    };
    static WITH_VNNI: IntegerKernels = IntegerKernels {
        pairs: Some(
            kernel!(target_feature(enable = "avx512bw,avx512vnni"), i16 => i32, [6, 4] of __m512i, |sums, a, b| {
                _mm512_dpwssd_epi32(sums, _mm512_set1_epi32(a), b)
            }),
        ),
        ..PLAIN
    };
    if is_x86_feature_detected!("avx512vnni") { &WITH_VNNI } else { &PLAIN }
}

#[cfg(target_arch = "x86_64")]
pub fn avx2() -> &'static IntegerKernels {
    use std::arch::x86_64::*;
    static KERNELS: IntegerKernels = IntegerKernels {
        pairs: Some(
            kernel!(target_feature(enable = "avx2"), i16 => i32, [6, 2] of __m256i, |sums, a, b| {
                _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_set1_epi32(a), b))
            }),
        ),
        words: kernel!(target_feature(enable = "avx2"), i32 => i32, [6, 2] of __m256i, |sums, a, b| {
            _mm256_add_epi32(sums, _mm256_mullo_epi32(_mm256_set1_epi32(a), b))
        }),
        // AVX2 multiplies only halves. The product of the two upper ones is beyond 64 bits.
        longs: kernel!(target_feature(enable = "avx2"), i64 => i64, [4, 2] of __m256i, |sums, a, b| {
            let a = _mm256_set1_epi64x(a);
            let (upper_a, upper_b) = (_mm256_srli_epi64::<32>(a), _mm256_srli_epi64::<32>(b));
            let crossed = _mm256_add_epi64(_mm256_mul_epu32(upper_a, b), _mm256_mul_epu32(a, upper_b));
            let product = _mm256_add_epi64(_mm256_mul_epu32(a, b), _mm256_slli_epi64::<32>(crossed));
            _mm256_add_epi64(sums, product)
        }),
    };
    &KERNELS
}

#[cfg(target_arch = "aarch64")]
pub fn neon() -> &'static IntegerKernels {
    use std::arch::aarch64::*;
    static KERNELS: IntegerKernels = IntegerKernels {
        pairs: None,
        words: kernel!(target_feature(enable = "neon"), i32 => i32, [6, 4] of int32x4_t, |sums, a, b| {
            vmlaq_n_s32(sums, b, a)
        }),
        // NEON can't multiply 64 bits.
        longs: scalar!(i64, [4, 4]),
    };
    &KERNELS
}

pub fn portable() -> &'static IntegerKernels {
    static KERNELS: IntegerKernels =
        IntegerKernels { pairs: None, words: scalar!(i32, [2, 4]), longs: scalar!(i64, [2, 4]) };
    &KERNELS
}
