//! Triangles of products whose operands are copied to a device, or which several devices share.
//!
//! Copies and assignments are rectangles. So rectangles are computed, and the device that holds C then
//! finishes the triangle.

use super::Request;
use super::run::run_request;
use crate::backend::{Address, Operands};
use crate::error::Result;
use crate::format::Combination;
use crate::problem::{Alignment, Domain, M_AXIS, N_AXIS, Problem, Rest, Role, Space};
use crate::rewrite::{Combined, triangle};
use crate::tensor::{compact_strides, zeroed_vec};

/// The sums of one band of rows take at most this much, unless a single row is larger.
const BAND_BYTES: usize = 64 << 20;

/// Runs a request that has a triangle. `run_whole` computes at least that triangle in place.
///
/// # Safety
/// The operands must be those of the request's problem, and where it says.
pub(super) unsafe fn run(
    request: &Request,
    operands: &Operands<'_>,
    run_whole: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let problem = &request.problem;
    let holder = match request.home.as_ref().filter(|_| !request.in_host_memory[Role::C as usize]) {
        Some(home) => &**home,
        None => &**request.target.machine.cpu()?,
    };
    let Some(kept) = problem.triangle.filter(|it| it.rest == Rest::Kept) else {
        // SAFETY: the caller's contract, and C is in the holder's memory.
        return run_whole()
            .and_then(|()| unsafe { triangle::complete(holder, problem, operands.c) });
    };
    let (space, output) = (Space::of(problem), problem.dtype(Role::C).expect("C is written"));
    let (size, row_len) = (problem.accumulator_bytes(), space.len(Role::C) / problem.m());
    let mut band_lens = space.lens;
    band_lens[M_AXIS] = (BAND_BYTES / (row_len * size)).clamp(1, problem.m());
    let bytes = band_lens[M_AXIS] * row_len * size;
    let buffer = holder.memory().map(|memory| memory.allocate(bytes)).transpose()?;
    let mut words = zeroed_vec::<u64>(if buffer.is_some() { 0 } else { bytes.div_ceil(8) })?;
    let sums = match &buffer {
        Some(buffer) => Address::Device { buffer: &**buffer, byte: 0 },
        None => Address::Host(words.as_mut_ptr().cast()),
    };
    let mut like = Problem { output: problem.output.accumulator(), ..problem.clone() };
    like.epilogue.reads_c = false;
    if let Domain::Complex { has_complex_scalars, .. } = &mut like.domain {
        *has_complex_scalars = false;
    }
    let [alpha, beta] = operands.scalars();
    for mut band in space.region().pieces(band_lens) {
        let rows = band.starts[M_AXIS]..band.starts[M_AXIS] + band.lens[M_AXIS];
        let cols = kept.side.band().cols(rows.clone(), 0..problem.n());
        (band.starts[N_AXIS], band.lens[N_AXIS]) = (cols.start, cols.len());
        let (mut part, in_place) =
            (space.resized(band.lens), operands.at(space.offsets(&band), problem));
        let target = (in_place.c, space.strides[Role::C as usize]);
        part.strides[Role::C as usize] = compact_strides(&band.lens, &target.1);
        like.alignment =
            Alignment { a: in_place.a.alignment(), b: in_place.b.alignment(), c: Alignment::MAX };
        let source = (sums, part.strides[Role::C as usize]);
        let arrays = Combined { lens: band.lens, matrix_axes: [N_AXIS, M_AXIS], source, target };
        let band = kept.side.band().at(rows.start, cols.start);
        let finish =
            Combination { band, alpha, beta, ..Combination::copy(output.accumulator(), output) };
        let product =
            Operands::plain(in_place.a, in_place.b, sums).scaled(f64::from(problem.k() > 0), 0.0);
        // SAFETY: the caller's contract, and the sums hold one band in the holder's memory.
        unsafe {
            run_request(Request { problem: part.problem(&like), ..request.clone() }, &product)?;
            arrays.run(holder, finish)?;
        }
    }
    // SAFETY: the caller's contract, and C is in the holder's memory.
    unsafe { triangle::complete(holder, problem, operands.c) }
}
