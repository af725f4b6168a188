//! The mainloop that splits A in registers, so that a large operand passes through memory only once.
//!
//! A row's largest value is not known in advance. As in FlashAttention's online softmax, the scale follows
//! the largest so far, and the sums are rescaled when it changes. A value that was split under an earlier
//! scale has lost no more than it would have under the last, so the guard's limits hold as they are.
//!
//! The tiles are narrow enough for a second level of sums, which gains the accuracy of split-K without its
//! traffic.

use super::guard::Record;
use super::record::*;
use super::split::planes_of;
use super::{HIGH, LOW};
use crate::backend::cuda::kernels::wgmma::{Consumer, Item, K_BLOCKS, Reader, Spec};
use crate::backend::cuda::kernels::{Major, argument};
use crate::backend::cuda::ptx::*;
use crate::format::Float;

/// A scaled value is below this.
const SCALED_LIMIT: f64 = 32768.0;

/// Twice a value's bits plus this orders magnitudes as signed integers, with zero last.
const ZERO_KEY: u32 = i32::MAX as u32;

/// What a lane knows of one of its two rows. Four lanes share a row, and always have the same scale.
struct Row {
    scale: Real,
    /// The extremes of the nonzero magnitudes.
    largest: Real,
    smallest: Real,
    /// At least this many values are nonzero, and at most this many have underflowed.
    nonzeros: Word,
    underflows: Word,
}

/// Combines a value over the four lanes of a row.
fn over_row(value: Word, combine: fn(Word, Word) -> Word) -> Word {
    let other = |value, mask| shuffle_xor(Real::Single(value), mask).words()[0];
    [1, 2].into_iter().fold(value, |value, mask| combine(value, other(value, mask)))
}

/// Combines values in pairs, which keeps the chains of dependent instructions short.
fn pairwise<T: Copy>(values: &[T], combine: fn(T, T) -> T) -> T {
    match values.split_at(values.len() / 2) {
        ([], &[only]) => only,
        (first, second) => combine(pairwise(first, combine), pairwise(second, combine)),
    }
}

impl Row {
    fn new() -> Self {
        let [largest, smallest] = [0.0, f64::INFINITY].map(|it| Real::constant(Float::F32, it));
        let [nonzeros, underflows] = [Word::ZERO; 2].map(Word::variable);
        Self { scale: scale_of(Word::ZERO.variable()), largest, smallest, nonzeros, underflows }
    }

    fn exponent(&self) -> Word {
        Word::from(LARGEST_SCALE_EXPONENT) - (self.scale.words()[0] >> 23)
    }

    fn underflows_at(&self, magnitude: Real) -> Pred {
        (magnitude * self.scale).below(UNDERFLOW_THRESHOLD)
    }

    fn has_outgrown_scale(&self) -> Pred {
        !(self.largest * self.scale).below(SCALED_LIMIT)
    }

    /// Takes the scale of the largest value so far, and returns the factor that brings sums to it.
    fn rescale(&self) -> Real {
        let exponent = recorded_exponent(over_row(self.largest.words()[0], Word::max));
        let factor = (self.exponent() - exponent + 127).max(0) << 23;
        self.scale.set(scale_of(exponent));
        Real::Single(factor)
    }

    /// Notes a stage's smallest nonzero magnitude, which is Inf if there is none.
    fn note_smallest(&self, smallest: Real) {
        self.smallest.set(self.smallest.min(smallest));
        self.nonzeros.set(self.nonzeros + smallest.below(f64::INFINITY).select(1, 0));
    }

    fn record(&self) -> Record {
        // Rescaled sums may have left the range of f32, which costs less than one underflow does.
        let underflows = self.underflows + self.underflows_at(self.smallest).select(1, 0);
        let [nonzeros, underflows] =
            [self.nonzeros, underflows].map(|it| over_row(it, |a, b| a + b));
        let (exponent, largest) = (self.exponent(), over_row(self.largest.words()[0], Word::max));
        let loses_integers = underflows.above(0) & !exponent.below(INTEGER_UNDERFLOW_EXPONENT);
        let always = is_special(largest, nonzeros) | loses_integers;
        Record::decode(exponent, always.select(ALWAYS_FALLS_BACK, nonzeros.min(1) + underflows))
    }
}

/// The smallest nonzero magnitude, or Inf.
fn smallest_nonzero(values: &[Real]) -> Real {
    let keys = Vec::from_iter(values.iter().map(|it| it.words()[0] * 2 + ZERO_KEY));
    let least =
        pairwise(&keys, Word::min).min((f32::INFINITY.to_bits() * 2).wrapping_add(ZERO_KEY));
    Real::Single((least - ZERO_KEY) >> 1)
}

/// The row among eight that a lane reads. Neighbouring rows of a K-major A would share banks.
fn row_of_lane(spec: &Spec) -> Word {
    if spec.majors[0] == Major::K { lane() / 4 % 4 * 2 + lane() / 16 } else { lane() / 4 }
}

/// Moves a tile's values from the lanes that read their rows to those that the epilogue expects.
pub(super) fn in_usual_rows(spec: &Spec, values: Vec<Real>) -> Vec<Real> {
    if spec.majors[0] == Major::Mn {
        return values;
    }
    let reader = (lane() & 4) * 4 + lane() / 8 * 4 + lane() % 4;
    values.iter().map(|it| Real::Single(shuffle(it.words()[0], reader))).collect()
}

/// A lane's values in one row of a stage: two pairs of each k block.
fn load_row(consumer: &Consumer<'_>, reader: &Reader<'_>, row: u32) -> Vec<Real> {
    let address = |k| reader.address(consumer.stage_address(), row, k);
    let pair = |k| match consumer.spec.majors[0] {
        Major::K => unpack(Float::F32, &load(address(k), 8, Pred::ALWAYS), 2),
        Major::Mn => vec![load_real(address(k), Float::F32), load_real(address(k + 1), Float::F32)],
    };
    (0..consumer.spec.method.tile_k()).step_by(8).flat_map(pair).collect()
}

/// Notes a stage's values in their rows. If one is too large for its scale, the warp's rows and `sums` are
/// rescaled. NaN is left to show in the sums.
fn follow_range(rows: &[Row; 2], values: &[Vec<Real>; 2], sums: [&[Real]; 3]) {
    let in_any_lane = |of: &dyn Fn(usize) -> Pred| lanes_with(of(0) | of(1)).above(0);
    let smallest = [0, 1].map(|half| {
        let magnitudes = Vec::from_iter(values[half].iter().map(|it| it.abs()));
        rows[half].largest.set(rows[half].largest.max(pairwise(&magnitudes, Real::max)));
        pairwise(&magnitudes, Real::min)
    });
    // These instructions set the pace, so only a stage with a zero or an extreme value takes the rest.
    when(
        in_any_lane(&|it| rows[it].has_outgrown_scale() | rows[it].underflows_at(smallest[it])),
        || {
            when(in_any_lane(&|it| rows[it].has_outgrown_scale()), || {
                let factors = rows.each_ref().map(Row::rescale);
                for (index, &sum) in sums.into_iter().flat_map(|it| it.iter().enumerate()) {
                    sum.set(sum * factors[index / 2 % 2]);
                }
            });
            for ((row, values), smallest) in rows.iter().zip(values).zip(smallest) {
                smallest.set(smallest_nonzero(values));
                row.underflows.set(
                    row.underflows + row.underflows_at(smallest).select(values.len() as u32, 0),
                );
            }
        },
    );
    rows.iter().zip(smallest).for_each(|(row, smallest)| row.note_smallest(smallest));
}

/// Returns the sums of the high planes, the cross sums, and the records of the lane's rows.
pub(super) fn multiply_tile(consumer: &Consumer<'_>, item: Item) -> ([Vec<Real>; 2], Vec<Record>) {
    let spec = consumer.spec;
    let interval = spec.promotion_interval.expect("an emulated product has an interval");
    let run = K_BLOCKS * interval / spec.method.tile_k();
    let [totals, sums, cross] =
        [(); 3].map(|()| consumer.accumulators(|| Real::constant(Float::F32, 0.0)));
    let main = consumer.accumulators(|| Real::undefined(Float::F32));
    let add =
        |to: &[Real], from: &[Real]| to.iter().zip(from).for_each(|(&to, &from)| to.set(to + from));
    let reader = Reader::new(spec, 0, [consumer.warp_row() + row_of_lane(spec), lane() % 4 * 2], 0);
    let (rows, stages_left) = ([Row::new(), Row::new()], argument!(run_stages).variable());

    consumer.mainloop(item, |stage, _, release_previous| {
        let values = [0, 8].map(|row| load_row(consumer, &reader, row));
        wgmma_wait(0);
        release_previous();
        follow_range(&rows, &values, [&totals, &sums, &cross]);
        let split = |k_block: u32| {
            // An instruction takes a pair from each row, and then the next pair from each.
            let scaled = |i: usize| {
                values[i / 2 % 2][4 * k_block as usize + i / 4 * 2 + i % 2] * rows[i / 2 % 2].scale
            };
            planes_of(&Vec::from_iter((0..8).map(scaled))).map(|it| [it[0], it[1], it[2], it[3]])
        };
        let multiply =
            |sums, [of_a, of_b]: [u32; 2], (k_block, planes): (u32, [[Word; 4]; 2]), adds| {
                let operands =
                    (planes[of_a as usize], consumer.descriptor(stage, (1, of_b), (0, k_block)));
                wgmma_from_registers(WgmmaTypes::Halves(Float::F16), sums, operands, adds);
            };
        for first in (0..K_BLOCKS).step_by(run as usize) {
            let planes =
                Vec::from_iter((first..first + run).map(|k_block| (k_block, split(k_block))));
            if first > 0 {
                wgmma_wait(1);
                add(&sums, &main);
            }
            wgmma_fence();
            planes.iter().for_each(|&it| multiply(&main, [HIGH, HIGH], it, it.0 > first));
            wgmma_commit();
            for &it in &planes {
                multiply(&cross, [LOW, HIGH], it, true);
                multiply(&cross, [HIGH, LOW], it, true);
            }
            wgmma_commit();
        }
        wgmma_wait(1);
        add(&sums, &main);
        stages_left.set(stages_left - 1);
        when(stages_left.equals(0), || {
            add(&totals, &sums);
            sums.iter().for_each(|sum| sum.set(Real::constant(Float::F32, 0.0)));
            stages_left.set(argument!(run_stages));
        });
    });
    add(&totals, &sums);
    ([totals, cross], rows.iter().map(Row::record).collect())
}
