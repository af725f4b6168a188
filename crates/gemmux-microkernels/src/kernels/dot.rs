//! Dot products of a few rows of A with columns of B that are contiguous along `k`.
//!
//! A layer's weights meet a few tokens this way. B is read once, in place. Each dot product has one
//! vector of partial sums, which takes the ragged end of `k` first and then the whole vectors in
//! order. At the end, the lanes are added pairwise.

use crate::RawMatrix;
use crate::float::Element;
use crate::prefetch::{CACHE_LINE, Prefetcher, prefetch_l2};
use crate::simd::{Vector, opaque, unrolled};

/// The kernel multiplies this many columns of B at once.
pub const DOT_COLS: usize = 4;

/// The arguments of a [`DotKernel`].
#[derive(Clone, Copy)]
pub struct DotArgs {
    /// A has the accumulator type and contiguous rows.
    pub a: RawMatrix,
    /// B has contiguous columns.
    pub b: RawMatrix,
    /// The result has the accumulator type and contiguous rows.
    pub sums: RawMatrix,
    /// The columns of B.
    pub cols: usize,
    /// The length of each dot product.
    pub k: usize,
    /// Whether the products are added to `sums`, instead of replacing them.
    pub accumulates: bool,
    /// Each cache line of B prefetches the one this many bytes further on, unless this is 0.
    pub prefetch_distance: isize,
}

/// Computes `sums = A * B` for as many rows as the kernel has, and advances the prefetchers. Every
/// element of the three matrices must be valid.
pub type DotKernel = unsafe fn(&DotArgs, &mut [Prefetcher]);

/// # Safety
/// The CPU must have `V`'s instructions, and every element of the three matrices must be valid.
#[inline(always)]
pub unsafe fn multiply_dots<V: Vector, B: Element, const ROWS: usize>(
    args: &DotArgs,
    prefetchers: &mut [Prefetcher],
) {
    let DotArgs { a, b, cols, .. } = *args;
    let mut first_col = 0;
    while first_col < cols {
        let mut cursor = Cursor {
            a: a.origin,
            b: b.address(0, first_col),
            rows: [0; ROWS],
            cols: [0; DOT_COLS],
        };
        unrolled!(for row in ..ROWS - 1, {
            cursor.rows[row + 1] = opaque(a.row_stride.wrapping_mul(row as isize + 1));
        });
        // Past the edge, the last column is read again, and those sums are dropped.
        unrolled!(for col in ..DOT_COLS - 1, {
            let steps = (col + 1).min(cols - 1 - first_col);
            cursor.cols[col + 1] = opaque(b.col_stride.wrapping_mul(steps as isize));
        });
        // SAFETY: the caller's contract holds, and the steps cover the elements below `k`.
        unsafe {
            let sums = match cols - first_col {
                1 => sum_products::<V, B, ROWS, 1>(cursor, args, prefetchers),
                _ => sum_products::<V, B, ROWS, DOT_COLS>(cursor, args, prefetchers),
            };
            unrolled!(for row in ..ROWS, {
                let to = args.sums.address(row, first_col).cast();
                store_totals(sums[row], to, DOT_COLS.min(cols - first_col), args.accumulates);
            });
        }
        first_col += DOT_COLS;
    }
}

/// A position along `k` in A and B, and the bytes from there to the same position in each row and
/// column.
#[derive(Clone, Copy)]
struct Cursor<const ROWS: usize> {
    a: *const u8,
    b: *const u8,
    rows: [isize; ROWS],
    cols: [isize; DOT_COLS],
}

impl<const ROWS: usize> Cursor<ROWS> {
    #[inline(always)]
    fn after<V: Vector, B>(self, steps: usize) -> Self {
        let a = self.a.wrapping_add(steps * size_of::<V>());
        Self { a, b: self.b.wrapping_add(steps * V::LANES * size_of::<B>()), ..self }
    }
}

/// Computes the partial sums of the first `COLS` columns. The others are 0.
#[inline(always)]
unsafe fn sum_products<V: Vector, B: Element, const ROWS: usize, const COLS: usize>(
    mut cursor: Cursor<ROWS>,
    &DotArgs { k, prefetch_distance, .. }: &DotArgs,
    prefetchers: &mut [Prefetcher],
) -> [[V; DOT_COLS]; ROWS] {
    let (mut steps_left, rest) = (k / V::LANES, k % V::LANES);
    // SAFETY: the caller guarantees `k` elements of each row and column.
    unsafe {
        let mut sums = [[V::zero(); DOT_COLS]; ROWS];
        if rest > 0 {
            add_products::<V, B, ROWS, COLS>(&mut sums, cursor.after::<V, B>(steps_left), rest);
        }
        let steps_per_line = CACHE_LINE / (V::LANES * size_of::<B>());
        while V::PREFETCHES_EACH_LINE && prefetch_distance != 0 && steps_left >= steps_per_line {
            unrolled!(for col in ..COLS, {
                prefetch_l2(cursor.b.wrapping_offset(prefetch_distance).wrapping_offset(cursor.cols[col]));
            });
            for _ in 0..steps_per_line {
                add_products::<V, B, ROWS, COLS>(&mut sums, cursor, V::LANES);
                cursor = cursor.after::<V, B>(1);
            }
            steps_left -= steps_per_line;
        }
        while steps_left > 0 {
            let steps = Prefetcher::run_rounds::<V>(prefetchers, 1, steps_left);
            steps_left -= steps;
            for _ in 0..steps {
                add_products::<V, B, ROWS, COLS>(&mut sums, cursor, V::LANES);
                cursor = cursor.after::<V, B>(1);
            }
        }
        sums
    }
}

#[inline(always)]
unsafe fn add_products<V: Vector, B: Element, const ROWS: usize, const COLS: usize>(
    sums: &mut [[V; DOT_COLS]; ROWS],
    cursor: Cursor<ROWS>,
    len: usize,
) {
    // SAFETY: the caller guarantees `len` elements of each row and column.
    unsafe {
        let mut rows = [V::zero(); ROWS];
        unrolled!(for row in ..ROWS, {
            rows[row] = V::load(cursor.a.wrapping_offset(cursor.rows[row]).cast(), len);
        });
        unrolled!(for col in ..COLS, {
            let column = V::load_as::<B>(cursor.b.wrapping_offset(cursor.cols[col]), len);
            unrolled!(for row in ..ROWS, {
                sums[row][col] = rows[row].mul_add(column, sums[row][col]);
            });
        });
    }
}

/// Adds up the lanes of each vector, all in the same order.
#[inline(always)]
unsafe fn store_totals<V: Vector>(
    sums: [V; DOT_COLS],
    to: *mut V::Scalar,
    len: usize,
    accumulates: bool,
) {
    let pairs = [fold(sums[0], sums[1], 1), fold(sums[2], sums[3], 1)];
    // SAFETY: the caller guarantees `len` elements.
    unsafe {
        if const { V::LANES == 2 } {
            store_or_add(pairs[0], to, len.min(2), accumulates);
            if len > 2 {
                store_or_add(pairs[1], to.add(2), len - 2, accumulates);
            }
        } else {
            let mut totals = fold(pairs[0], pairs[1], 2);
            unrolled!(for stage in ..V::LANES.ilog2().saturating_sub(2), {
                // Only the first block is wanted. The others repeat its sums, and so its flags.
                totals = fold(totals, totals, DOT_COLS << stage);
            });
            if len == DOT_COLS && !accumulates {
                // A masked store is as wide as the vector, and would mostly span two cache lines.
                let first = (&raw const totals).cast::<[V::Scalar; DOT_COLS]>().read();
                to.cast::<[V::Scalar; DOT_COLS]>().write_unaligned(first);
            } else {
                store_or_add(totals, to, len, accumulates);
            }
        }
    }
}

/// The sums of neighbouring blocks: those of `a` in the even blocks, and of `b` in the odd.
#[inline(always)]
fn fold<V: Vector>(a: V, b: V, block: usize) -> V {
    let (evens, odds) = a.exchange(b, block);
    evens.add(odds)
}

#[inline(always)]
pub(super) unsafe fn store_or_add<V: Vector>(
    totals: V,
    to: *mut V::Scalar,
    len: usize,
    accumulates: bool,
) {
    // SAFETY: the caller guarantees `len` elements.
    unsafe { if accumulates { totals.add(V::load(to, len)) } else { totals }.store(to, len) }
}
