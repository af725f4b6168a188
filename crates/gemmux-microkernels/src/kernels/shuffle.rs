//! Products so small that one vector holds a group of them, or a group of rows of one.
//!
//! Each lane computes one element of C. A group's elements are contiguous in each operand, and are
//! loaded as one vector. For each step along `k`, two permutations bring every lane its own element
//! of A and of B.

use crate::float::Element;
use crate::prefetch::prefetch_l1;
use crate::simd::{Accumulator, MAX_LANES, Vector, unrolled};
use crate::{Float, Kernels};

/// The shuffle kernels exist for a `k` of up to this.
pub const MAX_SHUFFLE_K: usize = 4;

/// The operands are prefetched this many groups ahead, which is about 1 KiB if they are dense.
const PREFETCH_DISTANCE: isize = 20;

/// For each step along `k`, the permutations that bring each lane its element of A and of B. An
/// `f64` lane takes two words.
#[derive(Clone, Copy, Debug, Default)]
pub struct Permutations([[[u32; MAX_LANES]; 2]; MAX_SHUFFLE_K]);

impl Permutations {
    /// Makes `lane` multiply these lanes of A's and B's vectors in this step along `k`.
    #[inline]
    pub fn set(&mut self, kernels: &Kernels, step: usize, lane: usize, sources: [usize; 2]) {
        for (words, source) in self.0[step].iter_mut().zip(sources) {
            let bits = (kernels.selector)(source);
            match kernels.accumulator {
                Float::F64 => words[2 * lane..][..2].copy_from_slice(bytemuck::cast_slice(&[bits])),
                Float::F32 | Float::F16 | Float::Bf16 => words[lane] = bits as u32,
            }
        }
    }
}

/// The arguments of a [`ShuffleKernel`].
#[derive(Clone, Copy, Debug)]
pub struct ShuffleArgs {
    /// The number of groups.
    pub count: usize,
    /// The elements of A, B and C in each group, from 1 to all lanes.
    pub lens: [usize; 3],
    /// The bytes from one group to the next in A, B and C.
    pub strides: [isize; 3],
    /// If all groups have the same B, this is the bytes from one of its rows to the next.
    pub b_row_stride: isize,
    /// The scale of the product.
    pub alpha: f64,
    /// The scale of the old C. With 0, C is not read.
    pub beta: f64,
}

impl ShuffleArgs {
    /// The number of leading groups that may be accessed as whole vectors. Those reach into later
    /// groups, whose own stores then replace the excess.
    #[inline(always)]
    fn overlapping<V: Vector, T>(&self) -> usize {
        let is_dense = |it: usize| self.strides[it] == (self.lens[it] * size_of::<T>()) as isize;
        let may_overlap = !V::HAS_MASKS
            && self.count >= V::LANES
            && self.beta == 0.0
            && is_dense(0)
            && (is_dense(1) || self.strides[1] == 0)
            && is_dense(2);
        // Each group has at least one element.
        if may_overlap { self.count - (V::LANES - 1) } else { 0 }
    }
}

/// Computes `C = alpha * A * B + beta * C` for a run of groups, given the origins of the first in
/// A, B and C. Every element of every group must be valid.
pub type ShuffleKernel = unsafe fn(&Permutations, &ShuffleArgs, *const u8, *const u8, *mut u8);

/// # Safety
/// The CPU must have `V`'s instructions, and every element of every group must be valid.
#[inline(always)]
pub unsafe fn multiply_groups<V: Vector, T: Element, const K: usize>(
    permutations: &Permutations,
    args: &ShuffleArgs,
    (mut a, mut b, mut c): (*const u8, *const u8, *mut u8),
) {
    let ShuffleArgs { count, lens, strides, b_row_stride, alpha, beta } = *args;
    // SAFETY: the caller's contract holds, and each table of selectors holds a vector.
    unsafe {
        let mut selectors = [[V::zero(); 2]; K];
        unrolled!(for step in ..K, {
            let [into_a, into_b] = &permutations.0[step];
            selectors[step][0] = V::load(into_a.as_ptr().cast(), V::LANES);
            selectors[step][1] = V::load(into_b.as_ptr().cast(), V::LANES);
        });
        let (scale, padding) = (V::splat(V::Scalar::from_f64(alpha)), V::padding(lens[2]));
        let mut b_values = [V::zero(); K];
        if strides[1] == 0 {
            unrolled!(for step in ..K, {
                let row = b.wrapping_offset(step as isize * b_row_stride);
                b_values[step] = V::load_as::<T>(row, lens[1]).permute(selectors[step][1]);
            });
        }
        macro_rules! multiply {
            ($count:expr, $lens:expr, $reads_c:expr) => {
                for _ in 0..$count {
                    // On Zen 5, masked accesses that miss the cache take up to 4 times as long.
                    if V::HAS_MASKS {
                        for (origin, step) in [a, b, c.cast_const()].into_iter().zip(strides) {
                            prefetch_l1(origin.wrapping_offset(step.wrapping_mul(PREFETCH_DISTANCE)));
                        }
                    }
                    if strides[1] != 0 {
                        let b_lanes = V::load_as::<T>(b, $lens[1]);
                        unrolled!(for step in ..K, {
                            b_values[step] = b_lanes.permute(selectors[step][1]);
                        });
                    }
                    let (a_lanes, mut sums) = (V::load_as::<T>(a, $lens[0]), padding);
                    unrolled!(for step in ..K, {
                        let a_values = a_lanes.permute(selectors[step][0]).padded_multiplicand(lens[2]);
                        sums = a_values.mul_add(b_values[step], sums);
                    });
                    sums = sums.mul(scale);
                    if $reads_c {
                        let old = V::load_as::<T>(c, $lens[2]).padded_multiplicand(lens[2]);
                        sums = old.mul_add(sums.constant(beta), sums);
                    }
                    sums.store_as::<T>(c, $lens[2]);
                    a = a.wrapping_offset(strides[0]);
                    b = b.wrapping_offset(strides[1]);
                    c = c.wrapping_offset(strides[2]);
                }
            };
        }
        let overlapping = args.overlapping::<V, T>();
        multiply!(overlapping, [V::LANES; 3], false);
        multiply!(count - overlapping, lens, beta != 0.0);
    }
}
