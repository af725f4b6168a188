//! The microkernels for integers, whose sums wrap around and so are the same in any order.
//!
//! They are plain loops, which the compiler turns into each instruction set's vectors. Only x86's
//! multiplication of 16-bit pairs needs intrinsics.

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

/// A word of A or B, or a sum.
trait Word: Copy + Default {
    /// Adds the product of the terms in `a` and `b`.
    fn plus(self, a: Self, b: Self) -> Self;
}

impl Word for u32 {
    #[inline(always)]
    fn plus(self, a: Self, b: Self) -> Self {
        self.wrapping_add(a.wrapping_mul(b))
    }
}

impl Word for u64 {
    #[inline(always)]
    fn plus(self, a: Self, b: Self) -> Self {
        self.wrapping_add(a.wrapping_mul(b))
    }
}

/// The body of a tile's kernel. `$plus` adds the product of a word of A and a `$vector` of B.
macro_rules! tile {
    ($features:meta, $word:ty, $vector:ty, [$rows:expr, $vectors:expr], $plus:expr) => {{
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
        tile
    }};
}

#[inline(always)]
fn plus_each<W: Word, const LANES: usize>(mut sums: [W; LANES], a: W, b: [W; LANES]) -> [W; LANES] {
    for lane in 0..LANES {
        sums[lane] = sums[lane].plus(a, b[lane]);
    }
    sums
}

/// The kernels for a plain word, given the bytes of a vector, and the rows and vectors of a tile.
macro_rules! plain {
    ($features:meta, $word:ty, $bytes:literal, [$rows:literal, $vectors:literal]) => {{
        const LANES: usize = $bytes / size_of::<$word>();
        #[$features]
        unsafe fn dot(steps: usize, a: *const u8, b: *const u8, c: *mut u8) {
            let (a, b, c) = (a.cast::<$word>(), b.cast::<$word>(), c.cast::<$word>());
            // SAFETY: the caller guarantees both runs and the sum.
            unsafe {
                let mut sum = *c;
                for step in 0..steps {
                    sum = sum.plus(*a.add(step), *b.add(step));
                }
                *c = sum;
            }
        }
        let tile = tile!($features, $word, [$word; LANES], [$rows, $vectors], plus_each);
        IntegerKernel { mr: $rows, nr: $vectors * LANES, tile, dot }
    }};
}

/// The kernels for words of two `i16`s.
#[cfg(target_arch = "x86_64")]
macro_rules! pairs {
    ($features:meta, $vector:ty, [$rows:literal, $vectors:literal], $plus:expr) => {{
        #[$features]
        unsafe fn dot(steps: usize, a: *const u8, b: *const u8, c: *mut u8) {
            let (a, b, c) = (a.cast::<i16>(), b.cast::<i16>(), c.cast::<u32>());
            // SAFETY: the caller guarantees both runs and the sum.
            unsafe {
                let mut sum = *c;
                for term in 0..2 * steps {
                    sum = sum.plus(*a.add(term) as u32, *b.add(term) as u32);
                }
                *c = sum;
            }
        }
        let tile = tile!($features, i32, $vector, [$rows, $vectors], $plus);
        Some(IntegerKernel { mr: $rows, nr: $vectors * size_of::<$vector>() / 4, tile, dot })
    }};
}

#[cfg(target_arch = "x86_64")]
pub fn avx512() -> &'static IntegerKernels {
    use std::arch::x86_64::*;
    static PLAIN: IntegerKernels = IntegerKernels {
        pairs: pairs!(target_feature(enable = "avx512bw"), __m512i, [6, 4], |sums, a, b| {
            _mm512_add_epi32(sums, _mm512_madd_epi16(_mm512_set1_epi32(a), b))
        }),
        words: plain!(target_feature(enable = "avx512f"), u32, 64, [6, 4]),
        longs: plain!(target_feature(enable = "avx512dq"), u64, 64, [6, 4]),
    };
    static WITH_VNNI: IntegerKernels = IntegerKernels {
        pairs: pairs!(
            target_feature(enable = "avx512bw,avx512vnni"),
            __m512i,
            [6, 4],
            |sums, a, b| { _mm512_dpwssd_epi32(sums, _mm512_set1_epi32(a), b) }
        ),
        ..PLAIN
    };
    if is_x86_feature_detected!("avx512vnni") { &WITH_VNNI } else { &PLAIN }
}

#[cfg(target_arch = "x86_64")]
pub fn avx2() -> &'static IntegerKernels {
    use std::arch::x86_64::*;
    static KERNELS: IntegerKernels = IntegerKernels {
        pairs: pairs!(target_feature(enable = "avx2"), __m256i, [6, 2], |sums, a, b| {
            _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_set1_epi32(a), b))
        }),
        words: plain!(target_feature(enable = "avx2"), u32, 32, [6, 2]),
        // Each product takes three multiplications of halves, which need registers.
        longs: plain!(target_feature(enable = "avx2"), u64, 32, [4, 2]),
    };
    &KERNELS
}

#[cfg(target_arch = "aarch64")]
pub fn neon() -> &'static IntegerKernels {
    static KERNELS: IntegerKernels = IntegerKernels {
        pairs: None,
        words: plain!(target_feature(enable = "neon"), u32, 16, [6, 4]),
        // NEON can't multiply 64 bits, so these sums are in the general registers.
        longs: plain!(target_feature(enable = "neon"), u64, 8, [4, 4]),
    };
    &KERNELS
}

pub fn portable() -> &'static IntegerKernels {
    static KERNELS: IntegerKernels = IntegerKernels {
        pairs: None,
        words: plain!(inline(never), u32, 16, [4, 2]),
        longs: plain!(inline(never), u64, 8, [4, 2]),
    };
    &KERNELS
}
