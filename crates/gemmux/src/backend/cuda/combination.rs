//! [`Backend::combine`](crate::backend::Backend::combine), as launches of the combination kernel.

use super::driver::{Module, Stream};
use super::kernels::{Arguments, MatrixArguments, Raster, Slot, Source, Spec, combine};
use super::queue::device_address;
use crate::backend::Address;
use crate::backend::gpu::CombineArguments;
use crate::error::Result;
use crate::format::{Combination, DType};

/// To transpose, a warp takes this many columns, and so a whole sector or more of each row.
const TRANSPOSING_WIDTH: usize = 8;

/// The source code of the kernel that combines these two types.
pub(super) fn source(types: [DType; 2]) -> Source {
    Source { first: Spec::Combine(combine::Spec(types)), second: None }
}

/// The arguments of each launch. An array that is too large for one is halved along its longest axis.
fn launches(job: Combination, origins: [u64; 2]) -> Vec<Arguments> {
    let Combination { lens: lens @ [cols, rows, matrices], types, .. } = job;
    let threads = combine::BLOCK.threads as usize;
    let width =
        cols.next_power_of_two().min(if job.transposes() { TRANSPOSING_WIDTH } else { threads });
    let tiles = [rows.div_ceil(threads / width * combine::ROWS as usize), cols.div_ceil(width)];
    let bytes = |side: usize, elements: isize| elements as i64 * types[side].size() as i64;
    let raster =
        Raster::new(tiles, 1, 1, [matrices, 1]).filter(|_| rows.max(cols) <= Raster::MAX_ITEMS);
    let Some(raster) = raster else {
        let axis = (0..3).max_by_key(|&axis| lens[axis]).unwrap_or(0);
        let (mut first, mut second, mut start) = (job, job, [0; 3]);
        start[axis] = lens[axis] / 2;
        (first.lens[axis], second.lens[axis]) = (start[axis], lens[axis] - start[axis]);
        second.band = job.band.at(start[1], start[0]);
        let skipped = |side: usize| bytes(side, job.strides[side][axis] * start[axis] as isize);
        let middle = [0, 1].map(|side| origins[side].wrapping_add_signed(skipped(side)));
        return [launches(first, origins), launches(second, middle)].concat();
    };
    let is_double = types[1].part() == DType::F64;
    let [alpha, beta] = [job.alpha.re, job.beta.re]
        .map(|it| if is_double { it.to_bits() } else { (it as f32).to_bits().into() });
    let combination = CombineArguments { width_log: width.ilog2(), ..CombineArguments::new(&job) };
    let (m, n, blocks) = (rows as u32, cols as u32, raster.items);
    let mut arguments =
        Arguments { alpha, beta, m, n, blocks, raster, combination, ..Arguments::default() };
    for (side, slot) in [Slot::A, Slot::C].into_iter().enumerate() {
        let [col, row, inner] = job.strides[side].map(|stride| bytes(side, stride));
        let part = job.twins[side].map_or(0, |(offset, _)| bytes(side, offset));
        arguments.matrices[slot as usize] =
            MatrixArguments { address: origins[side], row, col, inner, outer: 0, part };
    }
    vec![arguments]
}

/// Queues a combination from the first address into the second.
///
/// # Safety
/// As for `Backend::combine`, and `module` must be the kernel for the job's two types.
pub(super) unsafe fn queue(
    stream: &Stream,
    module: &Module,
    job: &Combination,
    addresses: [Address<'_>; 2],
) -> Result<()> {
    // SAFETY: the caller's contract, and the launches reach only the job's elements.
    unsafe {
        super::conversion::queue_all(stream, module, launches(*job, addresses.map(device_address)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_row_is_cut_into_launches_that_follow_each_other() {
        let copy = Combination::copy(DType::C64, DType::C128);
        let job = Combination { lens: [(1 << 33) + 1, 1, 1], strides: [[1, 0, 0]; 2], ..copy };
        let mut done = 0;
        for Arguments { matrices, n, .. } in launches(job, [0, 0]) {
            assert_eq!(
                [Slot::A, Slot::C].map(|it| matrices[it as usize].address),
                [8 * done, 16 * done]
            );
            done += u64::from(n);
        }
        assert_eq!(done, job.lens[0] as u64);
    }
}
