//! The arithmetic of one step, on tensor cores or with FMAs.

use gemmux_quantised::{Codes, Encoding, Factor, Offset, UNIT};

use super::codes::{constant_pair, has_exact_pairs, rounded_pairs, twice};
use super::rows::Scale;
use super::step::{Order, Quad, Step, Stored};
use super::{Method, Spec};
use crate::backend::cuda::ptx::*;
use crate::format::Float;

/// One row's activations in each half of a step.
pub(super) type Activations = Vec<Vec<Word>>;

/// Where a kernel on tensor cores applies scales. No weight is rounded more than once. An offset is never
/// taken out of a sum, because the cancellation would break the error bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scaling {
    /// The weights are stored in the activations' type.
    None,
    /// Exact numbers are multiplied, and each group's sums are scaled in f32.
    Sums,
    /// As `Sums`, but the numbers take each scale's exponent, and the sums only its mantissa. Beside
    /// bf16 activations, a sum of plain numbers could overflow where the product does not.
    Mantissas,
    /// Pairs of numbers are scaled in the activations' type, which is that of the scales too.
    Pairs,
    /// An f16 scale is the sum of two bf16 parts. A number of up to 6 bits times the small part is
    /// exact, so an FMA with the large part rounds the weight once.
    TwoParts,
    /// Each weight is decoded in f32, and then rounded.
    Singles,
}

impl Scaling {
    pub fn is_of_sums(self) -> bool {
        matches!(self, Self::Sums | Self::Mantissas)
    }
}

/// The power of two in a scale that an f16 holds, and the mantissa that is left. Both are 0 for 0, and
/// the power of Inf or NaN makes every number NaN.
fn split(scale: Real) -> (Real, Real) {
    const EXPONENT: u32 = 0x7f80_0000;
    const TWO_TO_127: u32 = 0x7f00_0000;
    let power = scale.words()[0] & EXPONENT;
    (Real::Single(power), scale * Real::Single(Word::from(TWO_TO_127) - power))
}

impl Spec {
    pub fn scaling(&self) -> Scaling {
        let Encoding { codes, factor, offset, .. } = self.encoding;
        let has_own_type = matches!(
            (factor, self.input),
            (Factor::F16, Float::F16) | (Factor::Bf16 | Factor::E8M0, Float::Bf16)
        );
        // More sums than this for each unit cost too many registers and instructions to scale.
        let max_sums = if has_own_type { 8 } else { 16 };
        let spans = 2 * self.units() / Order::Quads.span_halves(self.encoding, self.units());
        let has_few_sums = self.shape.method == Method::Mma
            && offset != Offset::LikeScale
            && 4 * self.shape.loaded_rows() * spans <= max_sums * self.units();
        match codes {
            Codes::Bf16In12 => Scaling::None,
            _ if self.coded.is_some() => Scaling::Sums,
            _ if !has_exact_pairs(codes) => Scaling::Singles,
            _ if self.input == Float::F16 && has_few_sums => Scaling::Sums,
            _ if has_own_type => Scaling::Pairs,
            // Splitting a scale pays only for a long group.
            Codes::Integer { bits: ..=6, .. }
                if factor == Factor::F16 && has_few_sums && 2 * spans <= self.units() =>
            {
                Scaling::Mantissas
            }
            Codes::Integer { bits: ..=6, .. }
                if factor == Factor::F16 && offset != Offset::LikeScale =>
            {
                Scaling::TwoParts
            }
            _ => Scaling::Singles,
        }
    }

    /// The order in which the lanes take the weights of a step of this many units.
    pub(super) fn order(&self, units: u32) -> Order {
        // All the weights of one `mma` must share their scale if its sums are scaled.
        let needs_one_unit = self.shape.method == Method::Mma
            && self.scaling().is_of_sums()
            && !usize::from(self.encoding.group).is_multiple_of(2 * UNIT);
        match self.shape.method {
            Method::Wgmma => Order::Fragments,
            _ if units == 1 || needs_one_unit || self.encoding.codes == Codes::Bf16In12 => {
                Order::Quads
            }
            Method::Fma | Method::Mma => Order::Octets,
        }
    }

    /// The registers of an `mma` for one half of a unit. The lane's two rows stand for rows `group`
    /// and `group + 8`.
    pub(super) fn fragment(&self, step: &Step, tile: &Stored, half: usize) -> [Word; 4] {
        let scales = tile.scales(half);
        let [upper, lower] =
            [0, 1].map(|row| self.pairs(step, step.quad(tile, half, row), &scales[row]));
        [upper[0], lower[0], upper[1], lower[1]]
    }

    /// A quad as two of the registers of an `mma`.
    fn pairs(&self, step: &Step, quad: Quad, scale: &Scale) -> [Word; 2] {
        let dtype = self.input;
        match (quad, self.scaling()) {
            (Quad::Values(pairs), _) => pairs,
            (Quad::Codes(_), Scaling::Singles) => rounded_pairs(dtype, &step.values(quad, scale)),
            (Quad::Codes(codes), Scaling::None | Scaling::Sums) => {
                step.decoder.pairs(codes, dtype, scale.zero_point)
            }
            (Quad::Codes(codes), Scaling::Mantissas) => {
                step.decoder.pairs_times(codes, split(scale.factor).0, scale.zero_point)
            }
            (Quad::Codes(codes), Scaling::Pairs) => {
                let offset = scale.offset.filter(|_| scale.zero_point.is_none());
                let term = offset.map_or_else(|| constant_pair(dtype, -0.0), |it| twice(dtype, it));
                let factor = twice(dtype, scale.factor);
                let numbers = step.decoder.pairs(codes, dtype, scale.zero_point);
                numbers.map(|pair| mul_add_pairs(dtype, pair, factor, term))
            }
            (Quad::Codes(codes), Scaling::TwoParts) => {
                let large = twice(dtype, scale.factor);
                // The limit only replaces the NaN that a scale of Inf leaves.
                let small = (scale.factor - unpack(dtype, &[large], 2)[1]).min(1024.0);
                let (small, zero) = (twice(dtype, small), constant_pair(dtype, -0.0));
                step.decoder.pairs(codes, dtype, scale.zero_point).map(|pair| {
                    mul_add_pairs(dtype, pair, large, mul_add_pairs(dtype, pair, small, zero))
                })
            }
        }
    }
}

/// The weights are the `mma`'s 16 rows, and each eight rows of activations are its columns.
pub(super) fn with_mma(
    spec: &Spec,
    step: &Step,
    (weights, activations): (&[Stored], &[Activations]),
    sums: &[Vec<Vec<Real>>],
) {
    let scales_sums = spec.scaling().is_of_sums();
    let of_sums = |it: &Scale| {
        if spec.scaling() == Scaling::Mantissas { split(it.factor).1 } else { it.of_sums() }
    };
    for halves in step.spans() {
        for (tile, sums) in weights.iter().zip(sums) {
            let scales = tile.scales(halves.start);
            let fragment = |half| (half, spec.fragment(step, tile, half).map(Real::Single));
            let fragments = Vec::from_iter(halves.clone().map(fragment));
            for (activations, sums) in activations.iter().zip(sums) {
                let own = |&sum| if scales_sums { Real::constant(spec.input, 0.0) } else { sum };
                let targets = Vec::from_iter(sums.iter().map(own));
                for (half, fragment) in &fragments {
                    let columns = [0, 1].map(|pair| Real::Single(activations[*half][pair]));
                    mma(spec.input, &targets, fragment, &columns);
                }
                for (index, sum) in sums.iter().enumerate().filter(|_| scales_sums) {
                    sum.accumulate(targets[index], of_sums(&scales[index / 2]));
                }
            }
        }
    }
}

/// Each lane sums its own quads, for every row of activations. Nothing is rounded below f32.
pub(super) fn with_fma(
    spec: &Spec,
    step: &Step,
    (weights, activations): (&[Stored], &[Activations]),
    sums: &[Vec<Vec<Real>>],
) {
    for halves in step.spans() {
        let scales = Vec::from_iter(weights.iter().map(|tile| tile.scales(halves.start)));
        for half in halves {
            let widened =
                Vec::from_iter(activations.iter().map(|row| unpack(spec.input, &row[half], 4)));
            for ((tile, scales), sums) in weights.iter().zip(&scales).zip(sums) {
                for (row, scale) in scales.iter().enumerate() {
                    let values = step.values(step.quad(tile, half, row), scale);
                    for (activations, sums) in widened.iter().zip(sums) {
                        values
                            .iter()
                            .zip(activations)
                            .for_each(|(&a, &b)| sums[row].accumulate(a, b));
                    }
                }
            }
        }
    }
}
