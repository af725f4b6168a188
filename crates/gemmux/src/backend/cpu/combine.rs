//! The combination pass on the thread pool, with SIMD for copies that transpose.

use std::ops::Range;

use gemmux_microkernels::{InstructionSet, RawMatrix, TransposeKernel};
use num_complex::Complex64;

use super::convert::in_tasks;
use super::product::host;
use crate::backend::Address;
use crate::error::Result;
use crate::format::{Combination, Float};

/// Combining this many elements takes some microseconds, which repays a thread.
const TASK_LEN: usize = 1 << 14;

/// # Safety
/// As for [`Combination::run_on_host`].
pub(super) unsafe fn run(
    job: &Combination,
    origins: [Address<'_>; 2],
    set: &InstructionSet,
) -> Result<()> {
    let (group_len, kernel) =
        (job.lens[0] * job.lens[1].min(Combination::GROUP_ROWS), transposing_kernel(job, set));
    // SAFETY: the caller's contract, and each group of rows belongs to one call.
    let run = |groups: Range<usize>| unsafe {
        match kernel {
            Some(kernel) => {
                groups.for_each(|group| transpose(job, group, origins.map(host), kernel))
            }
            None => job.run_on_host(groups, origins.map(host)),
        }
    };
    in_tasks(job.groups(), TASK_LEN.div_ceil(group_len), &run)
}

/// The kernel and its type, if the job is a plain copy from contiguous columns to contiguous rows.
fn transposing_kernel(job: &Combination, set: &InstructionSet) -> Option<(TransposeKernel, Float)> {
    let Combination { types: [source, target], strides, twins, alpha, beta, .. } = *job;
    let float =
        source.part().as_float().filter(|it| *it == it.accumulator() && source == target)?;
    let is_copy = (alpha, beta, twins) == (Complex64::ONE, Complex64::ZERO, [None; 2]);
    let kernels = set.kernels(float.into()).of(float.into()).transpose;
    (is_copy && job.transposes() && [strides[0][1], strides[1][0]] == [1; 2])
        .then_some((kernels[usize::from(source.is_complex())], float))
}

/// Copies one group of rows. The kernel takes the columns that the band has in all of them.
unsafe fn transpose(
    job: &Combination,
    group: usize,
    origins: [*mut u8; 2],
    (kernel, float): (TransposeKernel, Float),
) {
    let ((matrix, rows), size) = (job.group(group), job.types[0].size() as isize);
    let [source, target] = [0, 1].map(|side| {
        let [col_stride, row_stride, across] = job.strides[side].map(|stride| stride * size);
        let origin = origins[side].wrapping_offset(matrix as isize * across);
        RawMatrix { origin, row_stride, col_stride, dtype: float.into() }.at(rows.start, 0)
    });
    let (band, height, all) = (job.band.at(rows.start, 0), rows.len(), 0..job.lens[0]);
    let (top, bottom) = (band.cols(0..1, all.clone()), band.cols(height - 1..height, all));
    let whole = bottom.start..top.end.max(bottom.start);
    // SAFETY: the three ranges of columns are parts of the group, and don't overlap.
    unsafe {
        kernel(
            source.at(0, whole.start),
            (height, whole.len()),
            job.conjugates,
            target.at(0, whole.start),
        );
        for edge in
            [top.start..whole.start, whole.end..bottom.end].iter().filter(|it| !it.is_empty())
        {
            let part =
                Combination { lens: [edge.len(), height, 1], band: band.at(0, edge.start), ..*job };
            part.run_on_host(0..1, [source, target].map(|it| it.address(0, edge.start)));
        }
    }
}
