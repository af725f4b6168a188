//! Multiplying by activations that are bytes, with integer dot-product instructions.

use gemmux_quantised::{Codes, Offset, Plane, TILE_ROWS, UNIT};

use crate::rounding::{Rounded, Step, centre};
use crate::scales::scales_and_offsets;
use crate::simd::{Dot, Words};
use crate::strip::{Strip, whole_word};

/// A kernel's `KIND` is the width of its integer codes, or one of these.
///
/// The codes index a table of integers.
pub(crate) const TABLE: usize = 0;
/// The codes are bytes, and an activation may be -128.
pub(crate) const EXACT: usize = 9;

/// The loop takes half a unit at a time, because a group may be that short.
const HALF: usize = UNIT / 2;

const fn bits(kind: usize) -> usize {
    match kind {
        TABLE => 4,
        EXACT => 8,
        bits => bits,
    }
}

/// One quad of the unit whose first word is `first`, as the instruction takes it.
#[inline(always)]
unsafe fn weights<D: Dot, const KIND: usize>(
    first: *const u8,
    quad: usize,
    table: &[u8; 16],
) -> D::Words {
    let (low, high) = const { Plane::of(bits(KIND)) };
    // SAFETY: the caller's contract holds.
    unsafe {
        let (word, shift) = low.place(quad);
        let mut codes = whole_word::<D::Words>(first, word).shr(shift).masked(low.mask());
        if let Some(high) = high {
            let (word, shift) = high.place(quad);
            let word = whole_word::<D::Words>(first, word);
            let moved = if shift > high.first {
                word.shr(shift - high.first)
            } else {
                word.shl(high.first - shift)
            };
            codes = codes.or(moved.masked(high.mask() << high.first));
        }
        match KIND {
            TABLE => D::look_up_bytes(codes, table),
            8 | EXACT if !D::TAKES_UNSIGNED => codes.xor(codes.constant(0x8080_8080)),
            _ => codes,
        }
    }
}

/// Adds the products of one quad of each column and each row.
#[inline(always)]
unsafe fn add_quad<D: Dot, const KIND: usize, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[D::Words; VECTORS]; ROWS],
    (unit, quad, table): ([*const u8; VECTORS], usize, &[u8; 16]),
    x: *const u32,
) {
    // SAFETY: the caller's contract holds.
    unsafe {
        if const { D::MULTIPLIES_MATRICES && ROWS > 1 } {
            // An even quad takes the next one with it.
            if quad % 2 == 0 {
                for (vector, first) in unit.into_iter().enumerate() {
                    let quads = [
                        weights::<D, KIND>(first, quad, table),
                        weights::<D, KIND>(first, quad + 1, table),
                    ];
                    for (pair, [upper, lower]) in sums.as_chunks_mut().0.iter_mut().enumerate() {
                        let (mut squares, x) =
                            ([upper[vector], lower[vector]], x.add(quad % 4 * ROWS + 2 * pair));
                        D::add_matrices(&mut squares, quads, [x, x.add(ROWS)]);
                        [upper[vector], lower[vector]] = squares;
                    }
                }
            }
            return;
        }
        let mut columns = sums[0];
        for (column, first) in columns.iter_mut().zip(unit) {
            *column = weights::<D, KIND>(first, quad, table);
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            let x = D::Words::splat(x.add(quad % 4 * ROWS + row).read());
            for (sum, weights) in sums.iter_mut().zip(columns) {
                *sum = match KIND {
                    TABLE | 8 => D::wide(*sum, weights, x),
                    EXACT => D::exact(*sum, weights, x),
                    _ => D::narrow(*sum, weights, x),
                };
            }
        }
    }
}

/// Turns rows of sums into the squares of an instruction that multiplies matrices, or back.
#[inline(always)]
unsafe fn exchange_halves<D: Dot, const VECTORS: usize>(sums: &mut [[D::Words; VECTORS]]) {
    if D::MULTIPLIES_MATRICES {
        for [upper, lower] in sums.as_chunks_mut().0 {
            for (upper, lower) in upper.iter_mut().zip(lower) {
                // SAFETY: the caller answers for the CPU.
                [*upper, *lower] = unsafe { D::exchange_halves([*upper, *lower]) };
            }
        }
    }
}

/// Scales a step's integer sums, and adds them to the target. They fill the registers, so the sums
/// in `f32` stay in L1.
#[inline(always)]
unsafe fn add_step<D: Dot, const KIND: usize, const ROWS: usize, const VECTORS: usize>(
    sums: [[D::Words; VECTORS]; ROWS],
    (scales, offsets): ([D::Words; VECTORS], Option<[D::Words; VECTORS]>),
    steps: *const Step,
    target: *mut f32,
) {
    for (row, sums) in sums.into_iter().enumerate() {
        // SAFETY: the caller's contract holds.
        unsafe {
            let step = &*steps.add(row);
            let (scale, total) =
                (D::Words::splat(step.scale.to_bits()), D::Words::splat(step.sum.to_bits()));
            for (vector, sum) in sums.into_iter().enumerate() {
                let sum = if matches!(KIND, TABLE | 8 | EXACT) { sum } else { D::total(sum) };
                let at = target.add((row * VECTORS + vector) * D::Words::LANES);
                let mut old = D::Words::load(at.cast());
                if let Some(offsets) = offsets {
                    old = offsets[vector].fma(total, old);
                }
                sum.integer_to_f32().fma(scales[vector].mul(scale), old).store(at);
            }
        }
    }
}

/// # Safety
/// As for [`Int8Kernel`](crate::Int8Kernel). The CPU must have `D`'s instructions, and the codes
/// must be of this `KIND`.
#[inline(always)]
pub(crate) unsafe fn multiply<
    D: Dot,
    const KIND: usize,
    const ROWS: usize,
    const VECTORS: usize,
>(
    strip: &Strip<'_>,
    Rounded { quads: mut x, mut steps, step_len, .. }: Rounded,
    target: *mut f32,
) {
    let (layout, lanes) = (*strip.layout, D::Words::LANES);
    let (columns, codes) = (strip.columns::<D::Words, VECTORS>(), layout.encoding.codes);
    let (len, group_len) = (layout.padded_cols(), layout.group_len());
    // Half a unit of a tile has this many cache lines of codes, and at most one more of scales.
    let lines = (bits(KIND).div_ceil(2) + 1) * VECTORS * lanes / TILE_ROWS;
    let mut prefetcher = strip.prefetcher(len / HALF, lines);
    let (mut table, mut shift) = ([0; 16], 0.0);
    if let Codes::Table(numbers) = codes {
        for (byte, &number) in table.iter_mut().zip(numbers.numbers()) {
            *byte = number as i8 as u8 ^ if D::TAKES_UNSIGNED { 0x80 } else { 0 };
        }
    } else {
        shift = codes.number(centre(codes) as u8);
    }
    let has_offsets = layout.encoding.offset != Offset::None || shift != 0.0;
    // SAFETY: the caller's contract holds, and every step and quad is within a row.
    unsafe {
        // With these copies, the compiler knows that storing the sums changes neither.
        let (sections, zero) = (*strip.sections, D::Words::splat(0));
        let strip = Strip { layout: &layout, sections: &sections, ..*strip };
        target.write_bytes(0, ROWS * VECTORS * lanes);
        let (mut unit, mut position, mut group, mut group_end) = (columns.words, 0, 0, group_len);
        while position < len {
            let (start, mut sums) = (position, [[zero; VECTORS]; ROWS]);
            for (row, sums) in sums.iter_mut().enumerate() {
                *sums = [zero.constant((*steps.add(row)).initial); VECTORS];
            }
            exchange_halves::<D, VECTORS>(&mut sums);
            loop {
                prefetcher.advance();
                macro_rules! add_quads {
                    ($($quad:literal)+) => {
                        $(add_quad::<D, KIND, ROWS, VECTORS>(&mut sums, (unit, $quad, &table), x);)+
                    };
                }
                if position % UNIT == 0 {
                    add_quads!(0 1 2 3);
                } else {
                    add_quads!(4 5 6 7);
                    for first in &mut unit {
                        *first = first.wrapping_add(bits(KIND) * 4 * TILE_ROWS);
                    }
                }
                (x, position) = (x.add(4 * ROWS), position + HALF);
                if position == len.min(start + step_len) {
                    break;
                }
            }
            exchange_halves::<D, VECTORS>(&mut sums);
            if start == group_end {
                (group, group_end) = (group + 1, group_end + group_len);
            }
            let (scales, mut offsets) =
                scales_and_offsets::<D::Words, VECTORS>(&strip, &columns, (group, start));
            if has_offsets {
                for (offset, scale) in offsets.iter_mut().zip(scales) {
                    *offset = scale.fma(zero.constant(shift.to_bits()), *offset);
                }
                add_step::<D, KIND, ROWS, VECTORS>(sums, (scales, Some(offsets)), steps, target);
            } else {
                add_step::<D, KIND, ROWS, VECTORS>(sums, (scales, None), steps, target);
            }
            steps = steps.add(ROWS);
        }
    }
}
