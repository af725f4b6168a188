//! Products in which the activations have 8 bits too, as quantised codes or as plain floats.
//!
//! The tensor cores multiply the codes' exact numbers, and both operands' scales are applied to the
//! sums: once at the end if each row has one scale, and else after each stage.

use gemmux_quantised::{Codes, Encoding, Factor, Offset, TILE_ROWS, TileLayout, WORD_BYTES};

use super::rows::{Memory, Rows};
use super::untile::SCALE_UNITS;
use super::{Spec, UNIT};
use crate::backend::cuda::kernels::{Fragment, Slot, Tile, argument};
use crate::backend::cuda::ptx::*;
use crate::format::{DType, Float};
use crate::problem::Precision;

const INT8: Codes = Codes::Integer { bits: 8, zero: 128 };

/// A stored int8 has 128 added, which flips its sign bit.
pub(super) const INT8_SIGNS: u32 = 0x8080_8080;

/// A 32-bit sum of this many products of bytes can't overflow.
const MAX_INTEGER_TERMS: usize = (1 << 17) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Coded {
    pub activations: Codes,
    /// Whether the activations are quantised, and not plain 8-bit floats without scales.
    pub is_tiled: bool,
    /// The weights' type comes first.
    pub types: WgmmaTypes,
    /// Whether the scales are applied to each stage: a row has several, or too many integers to sum.
    pub has_groups: bool,
}

impl Coded {
    /// How activations of this type or layout are multiplied by such weights, if they can be. The
    /// tensor cores' sums of fp8 don't keep the error bound, so outside `fast` the codes are widened.
    pub fn new(
        (format, tiled): (DType, Option<TileLayout>),
        weights: TileLayout,
        precision: Precision,
    ) -> Option<Self> {
        let is_readable = |TileLayout { encoding, is_permuted, .. }| {
            let Encoding { group, factor, offset, .. } = encoding;
            (factor, offset, is_permuted) == (Factor::F32, Offset::None, false)
                && u32::from(group).is_multiple_of(SCALE_UNITS * UNIT as u32)
        };
        let kinds =
            [(DType::F8E4M3, Codes::E4M3, Fp8::E4M3), (DType::F8E5M2, Codes::E5M2, Fp8::E5M2)];
        let plain = kinds.into_iter().find(|kind| kind.0 == format).map(|kind| kind.1);
        let activations = tiled.map(|it| it.encoding.codes).or(plain)?;
        let fp8 = |codes| kinds.into_iter().find(|kind| kind.1 == codes).map(|kind| kind.2);
        let layouts = || tiled.into_iter().chain([weights]);
        let are_integers = [activations, weights.encoding.codes] == [INT8; 2];
        let has_groups = layouts().any(|it| it.encoding.group != Encoding::WHOLE_ROW)
            || are_integers && weights.cols() > MAX_INTEGER_TERMS;
        let types = match (fp8(weights.encoding.codes).zip(fp8(activations)), precision) {
            (_, Precision::Strict) => return None,
            (Some(kinds), Precision::Fast) => WgmmaTypes::Fp8(kinds.into()),
            (Some(_), Precision::Accurate) => WgmmaTypes::Halves(Float::F16),
            (None, _) => are_integers.then_some(WgmmaTypes::Int8)?,
        };
        let is_tiled = tiled.is_some();
        layouts().all(is_readable).then_some(Self { activations, is_tiled, types, has_groups })
    }
}

impl Spec {
    pub fn types(&self) -> WgmmaTypes {
        self.coded.map_or(WgmmaTypes::Halves(self.input), |coded| coded.types)
    }

    pub fn has_grouped_scales(&self) -> bool {
        self.coded.is_some_and(|coded| coded.has_groups)
    }

    /// Whether each stage has scales of the activations.
    pub fn stages_activation_scales(&self) -> bool {
        self.coded.is_some_and(|coded| coded.has_groups && coded.is_tiled)
    }

    /// Whether each stage is summed apart, and then added to a total in f32.
    pub fn promotes(&self) -> bool {
        self.has_grouped_scales() || matches!(self.types(), WgmmaTypes::Fp8(_))
    }

    /// Whether the sums stay integers until the epilogue.
    pub fn has_integer_sums(&self) -> bool {
        self.types() == WgmmaTypes::Int8 && !self.promotes()
    }
}

/// The registers of a `wgmma` on one unit of a stage's codes.
pub(super) fn fragment(spec: &Spec, rows: &Rows, unit: u32) -> [Word; 4] {
    let Memory::Stage { codes, .. } = rows.memory else { unreachable!("the tile is in a stage") };
    // Every other word of a row is in one bank, so half of the lanes load their second row first.
    let word_bytes = WORD_BYTES as u32;
    let of_lane = |turn: u32| {
        lane_constant(|lane| lane % 4 * word_bytes + lane / 4 * 8 + ((lane % 4 / 2) ^ turn) * 4)
    };
    let is_swapped = lane_constant(|lane| lane & 2).above(0);
    let flip = if spec.types() == WgmmaTypes::Int8 { INT8_SIGNS } else { 0 };
    let [low, high] = [0, 4].map(|word| {
        let at = |turn| codes + of_lane(turn) + (8 * unit + word) * word_bytes;
        let [a, b] = [0, 1].map(|turn| load(at(turn), 4, Pred::ALWAYS)[0]);
        [is_swapped.select(b, a) ^ flip, is_swapped.select(a, b) ^ flip]
    });
    [low[0], low[1], high[0], high[1]]
}

/// Two factors whose product is the sum times both scales. Neither leaves the range of f32 unless that
/// product does, because the smaller scale meets a sum that is 0 or at least 1.
fn factors(spec: &Spec, sum: Real, [a, b]: [Real; 2]) -> (Real, Real) {
    /// Every product of two 8-bit floats is a multiple of 1 over this.
    const TWO_TO_32: f64 = (1_u64 << 32) as f64;
    let is_first = a.abs().below(b.abs());
    let (whole, [a_last, b_last]) = match spec.types() {
        WgmmaTypes::Int8 => (Real::from_integer(sum.words()[0]), [a, b]),
        WgmmaTypes::Halves(_) | WgmmaTypes::Fp8(_) => {
            (sum * TWO_TO_32, [a, b].map(|scale| scale * TWO_TO_32.recip()))
        }
    };
    (whole * a.or_else(is_first, b), b_last.or_else(is_first, a_last))
}

/// Adds a stage's sums to their totals. The activations' scales are at `scales` in shared memory.
pub(super) fn promote(spec: &Spec, (rows, scales): (&Rows, Word), sums: &[Real], totals: &[Real]) {
    if !spec.has_grouped_scales() {
        return totals.iter().zip(sums).for_each(|(&total, &sum)| total.set(total + sum));
    }
    let of_weights = rows.scales_at(Word::ZERO);
    if !spec.stages_activation_scales() {
        let scales = of_weights.iter().flat_map(|scale| [scale.of_sums(); 2]).cycle();
        return totals
            .iter()
            .zip(sums)
            .zip(scales)
            .for_each(|((it, &sum), by)| it.accumulate(sum, by));
    }
    for (piece, (sums, totals)) in (0..).zip(sums.chunks(4).zip(totals.chunks(4))) {
        let address = scales + lane_constant(|lane| lane % 4 * 8) + piece * 32_u32;
        let of_rows = unpack(Float::F32, &load(address, 8, Pred::ALWAYS), 2);
        for (index, (&sum, total)) in sums.iter().zip(totals).enumerate() {
            let scales = [of_weights[index / 2].of_sums(), of_rows[index % 2]];
            let (partly_scaled, scale) = factors(spec, sum, scales);
            total.accumulate(partly_scaled, scale);
        }
    }
}

/// The finished sums of two columns, with the scales of whole rows applied.
pub(super) fn scaled(spec: &Spec, tile: &Tile, mut sums: Fragment) -> Fragment {
    let Some(Coded { is_tiled, has_groups: false, .. }) = spec.coded else { return sums };
    let weights = Rows::of_lane(spec.encoding, tile, sums.col / TILE_ROWS as u32);
    let (of_cols, scales) = (weights.scales_at(Word::ZERO), Slot::RecordsOfA.origin(tile));
    for (&offset, values) in sums.rows.iter().zip(&mut sums.values) {
        let row = (sums.row + offset).min(argument!(m) - 1);
        let of_row = is_tiled.then(|| load_real(scales.element(row, 4), Float::F32));
        for (value, of_col) in values.iter_mut().zip(&of_cols) {
            let with_both = |of_row| factors(spec, *value, [of_col.of_sums(), of_row]);
            let (partly_scaled, scale) = of_row.map_or((*value, of_col.of_sums()), with_both);
            *value = partly_scaled * scale;
        }
    }
    sums
}
