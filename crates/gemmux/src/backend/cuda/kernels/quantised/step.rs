//! The loads of one step of the mainloop, which is a few units of k.
//!
//! A lane has rows `2 * group` and `2 * group + 1` of each tile. In each half of a unit it has four
//! weights of each row, which it decodes as one quad.

use std::ops::Range;

use gemmux_quantised::{Codes, Encoding, Plane, UNIT};

use super::codes::{Decoder, lossless_pairs, planes};
use super::rows::{Level, Rows, Scale};
use crate::backend::cuda::ptx::*;
use crate::format::Float;

/// The weights that one `mma` takes along k, which is also the shortest group.
const HALF: u32 = UNIT as u32 / 2;

/// Which four of a half's weights a lane takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    /// It takes quad `member` as it is stored, and loads the activations that match. Lossless
    /// weights have no groups, so there it takes the eight neighbours that share words.
    Quads,
    /// It takes the pairs from `2 * member` and `2 * member + 8`, as the tensor cores number them.
    /// Those are halves of quad `member / 2`, and of the second quad after it.
    Fragments,
}

/// A lane's four weights of one row.
#[derive(Clone, Copy)]
pub(super) enum Quad {
    Codes(Word),
    /// These are two pairs of bf16, which need no scale.
    Values([Word; 2]),
}

/// The units of one step.
#[derive(Clone, Copy)]
pub(super) struct Step {
    /// It is a multiple of `units`, which divides a super-group.
    pub first_unit: Word,
    pub units: u32,
    pub order: Order,
    pub decoder: Decoder,
    pub encoding: Encoding,
}

/// One tile's bits for a step.
pub(super) struct Stored {
    rows: Rows,
    /// For each unit, the words that the lane loads. Each is there for both of its rows.
    units: Vec<Vec<Vec<Word>>>,
    /// The group of each span.
    groups: Vec<Level>,
    super_group: Level,
}

/// The halves in a span, which is the longest run that lies within one group in every step.
pub(super) fn span_halves(encoding: Encoding, units: u32) -> u32 {
    // `WHOLE_ROW` is 0, and so a multiple of everything.
    1 << ((u32::from(encoding.group) / HALF) | (2 * units)).trailing_zeros()
}

fn member() -> Word {
    lane_constant(|lane| lane % 4)
}

impl Step {
    /// The halves of each span.
    pub fn spans(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let len = span_halves(self.encoding, self.units) as usize;
        (0..2 * self.units as usize).step_by(len).map(move |first| first..first + len)
    }

    pub fn load_weights(&self, rows: Rows) -> Stored {
        let (position, group_len) = (self.first_unit * UNIT as u32, self.encoding.group.into());
        let group = |(index, span): (u32, Range<usize>)| match span.len() as u32 * HALF == group_len
        {
            true => rows.group((position / group_len, index)),
            false => rows.group_at(position + span.start as u32 * HALF),
        };
        Stored {
            rows,
            units: (0..self.units).map(|unit| self.load_unit(&rows, unit)).collect(),
            groups: (0..).zip(self.spans()).map(group).collect(),
            super_group: rows.super_group_at(position),
        }
    }

    fn load_unit(&self, rows: &Rows, unit: u32) -> Vec<Vec<Word>> {
        let (codes, bits) = (self.encoding.codes, self.encoding.codes.bits() as u32);
        let index = |further| (self.first_unit * bits, unit * bits + further);
        if codes == Codes::Bf16In12 {
            let words = [0, 1, 2].map(|word| rows.lane_words(index(word), |lane| lane % 4 * 3));
            return words
                .into_iter()
                .chain([rows.escapes((self.first_unit, unit), member())])
                .collect();
        }
        let of_plane = |plane: Plane| {
            let own = move |lane| self.first_quad(lane) % plane.bits as u32;
            let words = self.further_words(plane).iter();
            words.map(move |word| rows.lane_words(index(plane.first as u32 + word), own))
        };
        planes(codes).flat_map(of_plane).collect()
    }

    fn first_quad(&self, lane: Word) -> Word {
        if self.order == Order::Quads { lane % 4 } else { lane % 4 / 2 }
    }

    /// The words of a plane that the lane loads, counted from that of its first quad. Below 8 bits,
    /// a word has a quad of the second half 4 bits above each of the first.
    fn further_words(&self, plane: Plane) -> &'static [u32] {
        match (self.order, plane.bits) {
            (Order::Quads, 8) => &[0, 4],
            (Order::Fragments, 8) => &[0, 2, 4, 6],
            (Order::Fragments, 4) => &[0, 2],
            _ => &[0],
        }
    }

    /// One word that has the lane's bits of a plane in its four bytes, from the `loaded` words.
    fn own_bits(&self, plane: Plane, loaded: &[Word], half: usize) -> Word {
        let (first, second) = match plane.bits as u32 {
            8 => (loaded[half * loaded.len() / 2], loaded.get(2 * half + 1).copied()),
            4 => (loaded[0], loaded.get(1).copied()),
            bits => (loaded[0] >> lane_constant(|lane| self.first_quad(lane) / bits * bits), None),
        };
        match self.order {
            Order::Quads => first,
            Order::Fragments => {
                let same_half_of_both = lane_constant(|lane| lane % 2 * 0x2222 + 0x5410);
                pick_bytes(first, second.unwrap_or_else(|| first >> 2), same_half_of_both)
            }
        }
    }

    /// The four activations that meet the lane's weights in each half, from the start of their row.
    pub fn load_activations(&self, row: Long, dtype: Float) -> Vec<Vec<Word>> {
        let (size, run) = (dtype.size() as u32, self.run());
        let first = row.element(self.first_unit * UNIT as u32 + member() * run, size);
        let runs = (0..self.units * UNIT as u32).step_by(4 * run as usize);
        let words = runs.flat_map(|offset| load_words(first.element(offset, size), run * size));
        Vec::from_iter(words).chunks(size as usize).map(<[_]>::to_vec).collect()
    }

    /// The neighbours in a row that one lane takes.
    fn run(&self) -> u32 {
        if self.encoding.codes == Codes::Bf16In12 { 8 } else { 4 }
    }

    /// The lane's weights in one half, for its first or second row.
    pub fn quad(&self, stored: &Stored, half: usize, row: usize) -> Quad {
        let words = Vec::from_iter(stored.units[half / 2].iter().map(|both| both[row]));
        let (codes, half) = (self.encoding.codes, half % 2);
        match (codes, &stored.groups[0].scales) {
            (Codes::Bf16In12, Some((_, bases))) => {
                let base = pick_bytes(bases[0], 0, [0x1010, 0x3232][row]);
                let pairs = lossless_pairs([words[0], words[1], words[2]], words[3], base);
                Quad::Values(pairs.as_chunks().0[half])
            }
            _ => {
                let mut loaded = words.into_iter();
                let own = planes(codes).map(|plane| {
                    let words = loaded.by_ref().take(self.further_words(plane).len());
                    self.own_bits(plane, &Vec::from_iter(words), half)
                });
                let shift = if codes.bits() == 8 { 0 } else { 4 * half as u32 };
                Quad::Codes(self.decoder.quad(&Vec::from_iter(own), shift))
            }
        }
    }

    /// The quad's values in f32, as the reference decoder gives them.
    pub fn values(&self, quad: Quad, scale: &Scale) -> Vec<Real> {
        match quad {
            Quad::Codes(codes) => {
                self.decoder.numbers(codes).into_iter().map(|it| scale.value(it)).collect()
            }
            Quad::Values(pairs) => unpack(Float::Bf16, &pairs, 4),
        }
    }
}

impl Stored {
    /// The scales of the lane's two rows in a half. The compiler shares them among a span's halves.
    pub fn scales(&self, half: usize) -> Vec<Scale> {
        let span = half * self.groups.len() / (2 * self.units.len());
        self.rows.scales(&self.groups[span], &self.super_group)
    }
}
