//! The consumer for the f64 tensor cores. Its warps load both operands into registers and multiply them
//! with `mma.sync`. Unlike those of the multistage kernel, they copy nothing and never wait for each other.

use super::consumer::BLOCK_ROWS;
use super::{Consumer, Reader, store_tile};
use crate::backend::cuda::kernels::pipelined::serpentine;
use crate::backend::cuda::ptx::*;
use crate::format::Float;

/// A group's four lanes take these terms at once, which lie in different banks whichever axis is major.
/// The second list has the bits that each load flips in them, so that all loads cover the stage.
fn order_of_terms(input: Float) -> ([u32; 2], &'static [u32]) {
    match input {
        Float::F64 => ([3, 12], &[0, 1, 4, 5]),
        _ => ([3, 5], &[0, 1, 8, 9, 16, 17, 24, 25]),
    }
}

pub(super) fn run(consumer: &Consumer<'_>, input: Float) {
    let (spec, ([odd, late], flips)) = (consumer.spec, order_of_terms(input));
    let k = (lane() % 2 * odd) ^ (lane() / 2 % 2 * late);
    let [a, b] = [(0, consumer.warp_row()), (1, Word::ZERO)]
        .map(|(side, first)| Reader::new(spec, side, [first + lane() / 4, k], odd | late));
    let (blocks, cols) = (spec.shape.consumer_rows / BLOCK_ROWS, spec.shape.cols / 8);
    consumer.for_each_tile(|item, epilogue, corner| {
        let zeros = |_| consumer.accumulators(|| Real::constant(Float::F64, 0.0));
        let sums = Vec::from_iter((0..blocks).map(zeros));
        let multiply_stage = |_, _, release_previous: &dyn Fn()| {
            release_previous();
            let stage = consumer.stage_address();
            for flips in flips.chunks(2) {
                let load = |reader: &Reader<'_>, rows: &[u32]| {
                    let places = flips.iter().flat_map(|&k| rows.iter().map(move |&mn| (mn, k)));
                    let values =
                        places.map(|(mn, k)| load_real(reader.address(stage, mn, k), input));
                    Vec::from_iter(values.map(|it| it.convert(Float::F64)))
                };
                let of_a = Vec::from_iter(
                    (0..blocks).map(|it| load(&a, &[0, 8].map(|row| it * BLOCK_ROWS + row))),
                );
                let of_b = Vec::from_iter((0..cols).map(|it| load(&b, &[8 * it])));
                for (row, col) in serpentine(of_a.len(), of_b.len()) {
                    mma(Float::F64, &sums[row][4 * col..][..4], &of_a[row], &of_b[col]);
                }
            }
        };
        consumer.mainloop(item, multiply_stage);
        let rounded = |sums: &Vec<Real>| sums.iter().map(|it| it.convert(input)).collect();
        store_tile(spec, epilogue, corner, &Vec::from_iter(sums.iter().map(rounded)));
    });
}
