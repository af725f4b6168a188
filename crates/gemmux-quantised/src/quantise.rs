//! Quantising weights by rounding each to the nearest value, after a search for its group's scale.

use std::ops::RangeInclusive;

use float8::F8E4M3;
use half::f16;

use crate::error::{Error, Result, bail};
use crate::grid::Grid;
use crate::packing::filled;
use crate::search::{Freedom, Search};
use crate::tiled::dimensions;
use crate::{
    Blocks, Codes, Encoding, Factor, Offset, RowWriter, Scalar, Table, TileLayout, Tiled,
    WeightFormat, lossless,
};

/// The range of a group, and any value that it is rounded to, is finite below this.
const MAX_MAGNITUDE: f32 = f32::MAX / 4.0;

impl Encoding {
    /// The encoding that a format usually has.
    pub fn usual(format: WeightFormat) -> Self {
        use Factor::{E4M3TimesF32, F16, F32};
        use WeightFormat::*;
        let (integers, row) = (|bits, zero| Codes::Integer { bits, zero }, Encoding::WHOLE_ROW);
        let (codes, group, factor, offset) = match format {
            Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0 | Q2_K | Q3_K | Q4_K | Q5_K | Q6_K | Iq4Nl | Iq4Xs
            | MxFp4 => return Blocks::of(format).expect("the format is GGUF's").encoding,
            Gptq4 => (integers(4, 8), 128, F16, Offset::None),
            Gptq8 => (integers(8, 128), 128, F16, Offset::None),
            Awq4 => (integers(4, 0), 128, F16, Offset::ZeroPoint),
            Mlx4 => (integers(4, 0), 64, F16, Offset::LikeScale),
            Mlx8 => (integers(8, 0), 64, F16, Offset::LikeScale),
            Nf4 => (Codes::Table(Table::Nf4), 64, F32, Offset::None),
            NvFp4 => (Codes::Table(Table::E2M1), 16, E4M3TimesF32, Offset::None),
            Fp8 => (Codes::E4M3, row, F32, Offset::None),
            Fp8E5M2 => (Codes::E5M2, row, F32, Offset::None),
            Int8 => (integers(8, 128), row, F32, Offset::None),
            Bf16In12 => return lossless::ENCODING,
        };
        Self { codes, group, factor, offset }
    }
}

fn freedom_of(Encoding { codes, factor, offset, .. }: Encoding) -> Freedom {
    match (offset, codes) {
        (Offset::None, Codes::Table(Table::E2M1 | Table::Nf4)) => Freedom::PositiveScale,
        (Offset::None, _) => Freedom::SignedScale,
        (Offset::ZeroPoint, _) => Freedom::ZeroPoint,
        (Offset::LikeScale, _) if factor == Factor::I8TimesF16 => Freedom::NegativeOffset,
        (Offset::LikeScale, _) => Freedom::AnyOffset,
    }
}

/// What a format lets the first level of a scale be, if that is one byte.
fn bytes_of(format: WeightFormat) -> Option<RangeInclusive<i32>> {
    use WeightFormat::*;
    let ranges = [
        (Q2_K, 0..=15),
        (Q3_K, -32..=31),
        (Q4_K, 0..=63),
        (Q5_K, 0..=63),
        (Q6_K, -128..=127),
        (Iq4Xs, -32..=31),
        (MxFp4, 0..=254),
        (NvFp4, 0..=0x7e),
    ];
    ranges.into_iter().find_map(|(it, range)| (it == format).then_some(range))
}

/// How the scales, or the offsets, of one super-group are stored.
struct Storage {
    scalar: Scalar,
    bytes: Option<RangeInclusive<i32>>,
    /// The bits of the second level.
    super_bits: u32,
    /// The value of the second level, or else 1.
    unit: f32,
}

impl Storage {
    fn new(format: WeightFormat, factor: Factor, wanted: impl Iterator<Item = f32>) -> Self {
        let (scalar, bytes) = (factor.of_group(), bytes_of(format));
        let (Some(second_level), Some(range)) = (factor.of_super_group(), &bytes) else {
            return Self { scalar, bytes, super_bits: 0, unit: 1.0 };
        };
        let extreme = wanted.fold(0.0, |x: f32, y| if y.abs() > x.abs() { y } else { x });
        let end = if *range.start() < 0 { range.start() } else { range.end() };
        let unit = without_clipping(second_level, extreme / scalar.decode(*end as u32));
        let super_bits = nearest(second_level, unit) as u32;
        Self { scalar, bytes, super_bits, unit: second_level.decode(super_bits) }
    }

    fn store(&self, value: f32) -> i32 {
        let bits = nearest(self.scalar, if self.unit == 0.0 { 0.0 } else { value / self.unit });
        self.bytes.as_ref().map_or(bits, |range| bits.clamp(*range.start(), *range.end()))
    }

    fn value(&self, bits: i32) -> f32 {
        self.scalar.decode(bits as u32) * self.unit
    }

    /// One byte is coarse enough for a neighbour of the nearest value to be better.
    fn neighbours(&self, bits: i32) -> impl Iterator<Item = i32> {
        let steps = self.bytes.iter().flat_map(|range| [(range, -1), (range, 1)]);
        steps.filter_map(move |(range, step)| Some(bits + step).filter(|it| range.contains(it)))
    }
}

/// The bits of the scalar nearest to `value`.
fn nearest(scalar: Scalar, value: f32) -> i32 {
    match scalar {
        Scalar::U8 | Scalar::I8 => value.round() as i32,
        Scalar::E4M3 => F8E4M3::from_f32(value.abs()).to_bits().into(),
        Scalar::E8M0 => ((value.abs() * std::f32::consts::SQRT_2).to_bits() >> 23) as i32 + 1,
        Scalar::F16 => f16::from_f32(value).to_bits().into(),
        Scalar::Bf16 => half::bf16::from_f32(value).to_bits().into(),
        Scalar::F32 => value.to_bits() as i32,
    }
}

/// Rounds a scale away from 0 if it is a subnormal `f16`, since a much smaller one would clip. One
/// far below the least is left, since a table without 0 would then magnify the weights.
fn without_clipping(scalar: Scalar, scale: f32) -> f32 {
    let least = f16::MIN_POSITIVE_SUBNORMAL.to_f32();
    match scalar == Scalar::F16 && (least / 16.0..f16::MIN_POSITIVE.to_f32()).contains(&scale.abs())
    {
        true => ((scale.abs() / least).ceil() * least).copysign(scale),
        false => scale,
    }
}

struct Quantiser<'a> {
    format: WeightFormat,
    layout: TileLayout,
    search: Search<'a>,
    /// The scale and offset that each group of a super-group wants.
    fits: Vec<[f32; 2]>,
    codes: Vec<u8>,
}

impl Quantiser<'_> {
    fn row(&mut self, values: &[f32], writer: &mut RowWriter<'_>) -> Result<()> {
        let Self { format, layout, .. } = *self;
        if let Some(value) = values.iter().find(|it| it.is_nan() || it.abs() > MAX_MAGNITUDE) {
            bail!(Unsupported, "{format} can't hold the weight {value:e}");
        }
        let (Encoding { factor, offset, .. }, len) = (layout.encoding, layout.group_len());
        for (index, values) in values.chunks(layout.super_group_len()).enumerate() {
            self.fits.clear();
            self.fits.extend(values.chunks(len).map(|values| self.search.fit(values)));
            let [scales, offsets] = [0, 1]
                .map(|part| Storage::new(format, factor, self.fits.iter().map(|it| it[part])));
            if factor.of_super_group().is_some() {
                writer.super_scale(index, scales.super_bits);
                if offset == Offset::LikeScale {
                    writer.super_offset(index, offsets.super_bits);
                }
            }
            let first = index * layout.super_group_len() / len;
            for (group, values) in values.chunks(len).enumerate() {
                let (bits, decoded) = self.settle(values, self.fits[group], [&scales, &offsets]);
                if !decoded.iter().all(|it| it.is_finite()) {
                    let largest = values.iter().fold(0.0, |most, it| it.abs().max(most));
                    bail!(Unsupported, "the weights are too large for {format}, near {largest:e}");
                }
                writer.scale(first + group, bits[0] as u32);
                if offset != Offset::None {
                    writer.offset(first + group, bits[1] as u32);
                }
                let Search { grid, numbers, .. } = &mut self.search;
                let numbers = &mut numbers[..values.len()];
                grid.round(values, decoded, numbers);
                let codes = self.codes[(first + group) * len..].iter_mut();
                codes.zip(numbers).for_each(|(code, number)| *code = grid.code(*number));
            }
        }
        writer.codes(&self.codes);
        Ok(())
    }

    /// The stored bits of a group's scale and offset, and their values.
    fn settle(
        &mut self,
        values: &[f32],
        [scale, offset]: [f32; 2],
        [scales, offsets]: [&Storage; 2],
    ) -> ([i32; 2], [f32; 2]) {
        let (kind, high) = (self.layout.encoding.offset, self.search.grid.high);
        let with_offset = |scale_bits: i32| {
            let stored = scales.value(scale_bits);
            // The offset moves so that the middle of the grid stays in place.
            let offset = offset + 0.5 * high * (scale - stored);
            let (bits, offset) = match kind {
                Offset::None => (0, 0.0),
                Offset::ZeroPoint => {
                    let zero = ((-offset / stored).round() as i32).clamp(0, high as i32);
                    (zero, -stored * zero as f32)
                }
                Offset::LikeScale => (offsets.store(offset), offsets.value(offsets.store(offset))),
            };
            ([scale_bits, bits], [stored, offset])
        };
        let nearest = with_offset(scales.store(without_clipping(scales.scalar, scale)));
        if scales.bytes.is_none() || scale == 0.0 {
            return nearest;
        }
        let trials = [nearest].into_iter().chain(scales.neighbours(nearest.0[0]).map(with_offset));
        let errors = trials.map(|trial| (self.search.error(values, trial.1, scale), trial));
        errors.min_by(|x, y| x.0.total_cmp(&y.0)).map_or(nearest, |(_, trial)| trial)
    }
}

impl Tiled {
    /// Quantises finite weights. `read_row` fills in a row, whose index counts through all the
    /// matrices. Groups have their usual length, and the last of a row may be short.
    pub fn quantise<E: From<Error>>(
        format: WeightFormat,
        shape: &[usize],
        mut read_row: impl FnMut(usize, &mut [f32]) -> Result<(), E>,
    ) -> Result<Self, E> {
        if format == WeightFormat::Bf16In12 {
            let reason = format!("{format} is lossless, so it takes only bf16 weights");
            return Err(Error::Unsupported(reason).into());
        }
        let ([.., cols], encoding) = (dimensions(shape)?, Encoding::usual(format));
        let (layout, grid) = (TileLayout::new(encoding, cols)?, Grid::new(encoding.codes));
        let search = Search {
            grid: &grid,
            freedom: freedom_of(encoding),
            normalised: filled(0.0, layout.group_len())?,
            numbers: filled(0.0, layout.group_len())?,
            steps: ((1 << encoding.codes.bits()) - 1) as f32,
        };
        let (fits, codes) = (filled([0.0; 2], layout.groups())?, filled(0, cols)?);
        let mut quantiser = Quantiser { format, layout, search, fits, codes };
        let (mut values, mut outcome) = (filled(0.0, cols)?, Ok(()));
        let tiled = Self::build(format, layout, shape, |row, writer| {
            if outcome.is_ok() {
                outcome =
                    read_row(row, &mut values).and_then(|()| Ok(quantiser.row(&values, writer)?));
            }
        })?;
        outcome.map(|()| tiled)
    }
}
