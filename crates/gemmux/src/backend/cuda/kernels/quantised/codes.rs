//! Decodes codes to their numbers, a quad at a time. A quad is four codes, one in each byte of a word.

use std::array;

use gemmux_quantised::{Codes, Factor, Plane, Table};

use super::rows::Scale;
use crate::backend::cuda::ptx::*;
use crate::format::Float;

/// The registers that decoding needs.
#[derive(Clone, Copy)]
pub(super) struct Decoder {
    codes: Codes,
    /// For a table that is not integral, this is the number of the code `lane % 16`.
    table_entry: Option<Word>,
}

/// What a quad's bytes hold once an integral table has been looked up.
#[derive(Clone, Copy)]
enum Bytes {
    /// A byte of this many bits is its number plus `zero`.
    Integer {
        bits: u8,
        zero: u8,
    },
    /// A byte is the lane that holds its number.
    Lane(Word),
    E4M3,
    E5M2,
}

impl Decoder {
    /// All the lanes of a warp must decode together.
    pub fn new(codes: Codes) -> Self {
        let table_entry = match codes {
            Codes::Table(table) if !table.is_integral() => {
                let bytes = table.numbers().map(f32::to_le_bytes);
                let entry = constant_table(bytes.as_flattened()).element(lane() % 16, 4);
                Some(load(entry, 4, Pred::ALWAYS)[0])
            }
            _ => None,
        };
        Self { codes, table_entry }
    }

    fn bytes(&self) -> Bytes {
        match (self.codes, self.table_entry) {
            (Codes::Integer { bits, zero }, _) => Bytes::Integer { bits, zero },
            (Codes::Table(_), Some(entry)) => Bytes::Lane(entry),
            (Codes::Table(table), None) => {
                let (bytes, zero) = unsigned_entries(table);
                Bytes::Integer { bits: if bytes.iter().all(|&it| it < 128) { 7 } else { 8 }, zero }
            }
            (Codes::E4M3, _) => Bytes::E4M3,
            (Codes::E5M2, _) => Bytes::E5M2,
            (Codes::Bf16In12, _) => unreachable!("codes of 12 bits are not in quads"),
        }
    }

    /// The quad that starts at bit 0 or 4 of each byte, in one word of each of the [`planes`].
    pub fn quad(&self, words: &[Word], shift: u32) -> Word {
        match self.codes {
            Codes::Table(table) if table.is_integral() => look_up(table, words[0], shift),
            codes => {
                let part = |(plane, &word): (Plane, &Word)| {
                    let first = plane.first as u32;
                    let moved = word >> shift.saturating_sub(first) << first.saturating_sub(shift);
                    moved & (plane.mask() << first)
                };
                planes(codes).zip(words).map(part).reduce(|low, high| low | high).expect("a plane")
            }
        }
    }

    /// The quad's numbers, in f32.
    pub fn numbers(&self, quad: Word) -> Vec<Real> {
        /// The low bits of this float's mantissa count in ones.
        const TWO_TO_23: f32 = (1 << 23) as f32;
        let widened = |pairs: [Word; 2]| unpack(Float::F16, &pairs, 4);
        match self.bytes() {
            Bytes::Integer { zero, .. } => {
                let biased = |byte| pick_bytes(quad, TWO_TO_23.to_bits(), 0x7440 + byte);
                let bias = f64::from(TWO_TO_23) + f64::from(zero);
                (0..4_u32).map(|byte| Real::Single(biased(byte)) - bias).collect()
            }
            // A shuffle reads only the low 5 bits of its lane.
            Bytes::Lane(entry) => {
                (0..4).map(|byte| Real::Single(shuffle(entry, quad >> (8 * byte)))).collect()
            }
            Bytes::E4M3 => widened(e4m3_pairs(quad)),
            Bytes::E5M2 => widened(in_high_bytes(quad)),
        }
    }

    /// The quad's values in f32, as the reference decoder gives them.
    pub fn values(&self, quad: Word, scale: &Scale, stored_as: Factor) -> Vec<Real> {
        /// The smallest f16 is 1 over this.
        const TWO_TO_24: f64 = (1 << 24) as f64;
        let has_room = matches!(stored_as, Factor::F16 | Factor::I8TimesF16);
        if !matches!(self.codes, Codes::Integer { zero: 0, .. }) || !has_room {
            return self.numbers(quad).into_iter().map(|number| scale.value(number)).collect();
        }
        // An unsigned code is a subnormal f16 as it is, which takes fewer instructions to widen.
        let numbers = unpack(Float::F16, &[quad & 0x00ff_00ff, (quad >> 8) & 0x00ff_00ff], 4);
        let scale = Scale { factor: scale.factor * TWO_TO_24, ..*scale };
        [0, 2, 1, 3].map(|byte| scale.value(numbers[byte])).into()
    }

    /// The quad's numbers less `zero_point` and times a power of two, as two pairs of bf16. The codes
    /// must be integers of up to 7 bits, so that this is exact.
    pub fn pairs_times(&self, quad: Word, power: Real, zero_point: Option<Real>) -> [Word; 2] {
        let Codes::Integer { zero, .. } = self.codes else {
            unreachable!("the codes are integers")
        };
        let bias = Real::constant(Float::F32, -128.0 - f64::from(zero));
        let bias = zero_point.map_or(bias, |point| bias - point);
        let [factor, term] = [power, bias * power].map(|it| twice(Float::Bf16, it));
        let biased = [0x4140, 0x4342].map(|bytes| pick_bytes(quad, 0x43, bytes));
        biased.map(|pair| mul_add_pairs(Float::Bf16, pair, factor, term))
    }

    /// The quad's numbers less `zero_point`, as two pairs of a 16-bit type. They are exact if
    /// [`has_exact_pairs`] says so.
    pub fn pairs(&self, quad: Word, dtype: Float, zero_point: Option<Real>) -> [Word; 2] {
        // With this high byte, a float is `first` plus a low byte of up to `room` bits.
        let (high_byte, first, room) =
            if dtype == Float::F16 { (0x64, 1024.0, 8) } else { (0x43, 128.0, 7) };
        match (self.bytes(), dtype, zero_point) {
            (Bytes::Integer { bits, zero }, ..) if bits <= room => {
                let (bias, one) = (-first - f64::from(zero), constant_pair(dtype, 1.0));
                let less_point = |point| twice(dtype, Real::constant(dtype, bias) - point);
                let bias = zero_point.map_or_else(|| constant_pair(dtype, bias), less_point);
                let biased = [0x4140, 0x4342].map(|bytes| pick_bytes(quad, high_byte, bytes));
                biased.map(|pair| mul_add_pairs(dtype, pair, one, bias))
            }
            (Bytes::E4M3, Float::F16, None) => e4m3_pairs(quad),
            (Bytes::E5M2, Float::F16, None) => in_high_bytes(quad),
            _ => {
                let shifted = |number| zero_point.map_or(number, |point| number - point);
                rounded_pairs(dtype, &Vec::from_iter(self.numbers(quad).into_iter().map(shifted)))
            }
        }
    }
}

/// Whether both 16-bit types hold each number exactly.
pub(super) fn has_exact_pairs(codes: Codes) -> bool {
    match codes {
        Codes::Table(table) => table.is_integral(),
        Codes::Integer { .. } | Codes::E4M3 | Codes::E5M2 | Codes::Bf16In12 => true,
    }
}

/// The planes of codes of up to 8 bits, the low one first.
pub(super) fn planes(codes: Codes) -> impl Iterator<Item = Plane> {
    let (low, high) = Plane::of(codes.bits());
    [low].into_iter().chain(high)
}

/// A pair with the value in both halves.
pub(super) fn twice(dtype: Float, value: Real) -> Word {
    pack(dtype, &[value, value])[0]
}

/// The same for a constant.
pub(super) fn constant_pair(dtype: Float, value: f64) -> Word {
    let mut bytes = [0; size_of::<f64>()];
    dtype.encode(value, &mut bytes);
    Word::from(u32::from_le_bytes([bytes[0], bytes[1], bytes[0], bytes[1]])).variable()
}

/// Four values, rounded to a 16-bit type.
pub(super) fn rounded_pairs(dtype: Float, values: &[Real]) -> [Word; 2] {
    pack(dtype, values).try_into().expect("a quad has two pairs")
}

/// An integral table with its smallest number subtracted, and the entry that 0 would have.
fn unsigned_entries(table: Table) -> ([u8; 16], u8) {
    let zero = -table.numbers().iter().copied().fold(0.0, f32::min);
    (table.numbers().map(|number| (number + zero) as u8), zero as u8)
}

/// The entries of the codes from bit `shift` of each byte. `prmt` takes its indices as nibbles, so
/// both of the word's quads are looked up together, and the compiler shares that work between them.
fn look_up(table: Table, word: Word, shift: u32) -> Word {
    let bytes = unsigned_entries(table).0;
    let entries = |index: usize| Word::from(u32::from_le_bytes(bytes.as_chunks().0[index]));
    let (within_eight, which_eight) = (word & 0x7777_7777, (word >> 1) & 0x4444_4444 | 0x3210_3210);
    let [low, high] = [0, 16].map(|first: u32| {
        let [a, b] =
            [0, 2].map(|it| pick_bytes(entries(it), entries(it + 1), within_eight >> first));
        pick_bytes(a, b, which_eight >> first)
    });
    pick_bytes(low, high, if shift == 0 { 0x6420 } else { 0x7531 })
}

/// Two pairs, with each of the quad's bytes above a zero byte. That turns an E5M2 into an f16.
fn in_high_bytes(quad: Word) -> [Word; 2] {
    [0x1404, 0x3424].map(|bytes| pick_bytes(quad, 0, bytes))
}

/// Four E4M3 values as two pairs of f16.
pub(super) fn e4m3_pairs(quad: Word) -> [Word; 2] {
    const SIGNS: u32 = 0x8000_8000;
    if target() >= Target::Sm90 {
        return [quad, quad >> 16].map(widen_e4m3_pair);
    }
    // The exponents' biases differ by 8.
    let [factor, term] = [256.0, -0.0].map(|it| constant_pair(Float::F16, it));
    in_high_bytes(quad).map(|pair| {
        // Only NaN has all seven bits set, and its carry completes the exponent of an f16 NaN.
        let magnitudes = pair & !SIGNS;
        let carries = (magnitudes + 0x0100_0100) & SIGNS;
        mul_add_pairs(Float::F16, pair & SIGNS | (magnitudes | carries) >> 1, factor, term)
    })
}

/// The four pairs of bf16 in three words and an escape word, as [`ESCAPE_WORDS`] describes them.
/// Each half of `bases` is the base of that half of the words.
///
/// [`ESCAPE_WORDS`]: gemmux_quantised::ESCAPE_WORDS
pub(super) fn lossless_pairs(words: [Word; 3], escape: Word, bases: Word) -> [Word; 4] {
    const SIGNS: u32 = 0x8000_8000;
    const NIBBLES: u32 = 0x000f_000f;
    let spare = |word: u32| words[word as usize] >> (11 - 4 * word) & (NIBBLES << (4 * word));
    let last = spare(0) | spare(1) | spare(2);
    array::from_fn(|pair| {
        let (low, signs) = words.get(pair).map_or_else(|| (last, last << 4), |&word| (word, word));
        let from = 4 * pair as u32;
        let high = escape >> from.saturating_sub(11) << 11_u32.saturating_sub(from);
        let magnitudes = low & 0x07ff_07ff | high & (NIBBLES << 11);
        // Neither term has a sign bit, so nothing carries from one half into the other.
        (magnitudes + (bases & !SIGNS)) & !SIGNS | signs & SIGNS
    })
}
