//! The fused axpy kernel, for a few rows of A against a row-major B that comes from memory.
//!
//! It reads [`AXPY_ROWS`] rows of B side by side from end to end, and adds their multiples to the
//! rows of C. Each row of B has its own load instruction with a constant stride, which the hardware
//! prefetcher follows. It restarts at each page, so with AVX-512 the kernel can also prefetch.

use std::hint::black_box;

use super::gemm::GemmArgs;
use super::tile::{start_tile, store_tile};
use crate::float::Element;
use crate::prefetch::{CACHE_LINE, prefetch_l1};
use crate::simd::{Vector, unrolled};

/// The axpy kernel reads this many rows of B at once. The hardware prefetcher follows no more
/// streams from memory.
pub const AXPY_ROWS: usize = 8;

/// Acts as a microkernel for adjacent tiles of one whole vector, with a `k` of [`AXPY_ROWS`], an
/// `alpha` of 1 and a `beta` of 0. Its prefetch distance is along the rows, and 0 turns that
/// prefetch off.
///
/// # Safety
/// The CPU must have `V`'s instructions, and every element of every tile must be valid.
#[inline(always)]
pub unsafe fn fused_axpy<V: Vector, B: Element, const ROWS: usize>(
    args: &GemmArgs,
    (a, mut b, mut c): (*const u8, *const u8, *mut u8),
) {
    // A tile has only eight FMAs for each row, so the loops test neither scalar nor the distance.
    let args = &GemmArgs { alpha: 1.0, beta: 0.0, ..*args };
    let GemmArgs { mut count, a_row_stride, a_col_stride, b_row_stride, .. } = *args;
    // SAFETY: the CPU has the instructions.
    let mut a_values = [[unsafe { V::zero() }; ROWS]; AXPY_ROWS];
    for (step, column) in a_values.iter_mut().enumerate() {
        for (row, a_value) in column.iter_mut().enumerate() {
            let from =
                a.wrapping_offset(row as isize * a_row_stride + step as isize * a_col_stride);
            // SAFETY: this is an element of the tiles' A.
            *a_value = unsafe { V::splat(from.cast::<V::Scalar>().read_unaligned()) };
        }
    }
    if const { ROWS > 1 && !V::HAS_MASKS } {
        // The broadcast elements outnumber the registers. Spill slots would not be aligned, but
        // this array is.
        black_box(&mut a_values);
    }
    let vector_bytes = V::LANES * size_of::<B>();
    let distance = args.b_prefetch_distance;
    let to_next_rows =
        b_row_stride.wrapping_mul(AXPY_ROWS as isize).wrapping_sub_unsigned(count * vector_bytes);
    macro_rules! axpy {
        ($vectors:literal, prefetches: $prefetches:literal) => {
            while count >= $vectors {
                if $prefetches {
                    // Near the end of these rows, the prefetch goes on with the start of the next.
                    let wraps = (count * vector_bytes) as isize <= distance;
                    let ahead = b.wrapping_offset(distance).wrapping_offset(if wraps { to_next_rows } else { 0 });
                    for step in 0..AXPY_ROWS as isize {
                        prefetch_l1(ahead.wrapping_offset(step * b_row_stride));
                    }
                }
                // SAFETY: the caller's contract holds for these tiles, which lie side by side.
                unsafe {
                    let mut sums = start_tile::<V, ROWS, $vectors>(args, c, V::LANES);
                    unrolled!(for step in ..AXPY_ROWS, {
                        let from = b.wrapping_offset(step as isize * b_row_stride);
                        unrolled!(for vector in ..$vectors, {
                            let b_row = V::load_as::<B>(from.add(vector * vector_bytes), V::LANES);
                            unrolled!(for row in ..ROWS, {
                                let sum = &mut sums[row][vector];
                                *sum = a_values[step][row].mul_add(b_row, *sum);
                            });
                        });
                    });
                    store_tile(args, sums, c, V::LANES);
                }
                b = b.wrapping_add($vectors * vector_bytes);
                c = c.wrapping_add($vectors * size_of::<V>());
                count -= $vectors;
            }
        };
    }
    if const { size_of::<V>() >= CACHE_LINE } && distance > 0 {
        axpy!(1, prefetches: true);
    }
    // With AVX2, widening is bound by the instruction count, so each iteration takes a whole cache
    // line.
    if const { V::PREFETCHES_EACH_LINE && size_of::<B>() < size_of::<V::Scalar>() && ROWS <= 2 } {
        axpy!(4, prefetches: false);
    }
    axpy!(1, prefetches: false);
}
