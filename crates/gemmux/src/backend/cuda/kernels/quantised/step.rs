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
    /// In each two units, it takes eight neighbours from both halves of unit `member / 2`, as four
    /// halves of its own. So it loads wider activations, and decodes half as many short groups' scales.
    Octets,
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

impl Order {
    /// The halves in a span, which is the longest run in which each lane stays within one group, in
    /// every step.
    pub fn span_halves(self, encoding: Encoding, units: u32) -> u32 {
        // `WHOLE_ROW` is 0, and so a multiple of everything.
        let halves = 1 << ((u32::from(encoding.group) / HALF) | (2 * units)).trailing_zeros();
        if self == Self::Octets && halves <= 2 { 2 * halves } else { halves }
    }

    /// For a half of a step, the unit of the lane's loads and the half of that unit.
    fn place(self, half: usize) -> (usize, usize) {
        match self {
            Self::Quads | Self::Fragments => (half / 2, half % 2),
            Self::Octets => (half / 4 * 2 + half % 2, half / 2 % 2),
        }
    }

    /// The unit of the step that the lane's nth loads come from, and its first quad there.
    fn source(self, nth: u32, lane: Word) -> (Word, Word) {
        match self {
            Self::Quads => (nth.into(), lane % 4),
            Self::Fragments => (nth.into(), lane % 4 / 2),
            Self::Octets => (lane % 4 / 2 + nth / 2 * 2, lane % 2 * 2 + nth % 2),
        }
    }
}

fn member() -> Word {
    lane_constant(|lane| lane % 4)
}

impl Step {
    /// The halves of each span.
    pub fn spans(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let len = self.order.span_halves(self.encoding, self.units) as usize;
        (0..2 * self.units as usize).step_by(len).map(move |first| first..first + len)
    }

    pub fn load_weights(&self, rows: Rows) -> Stored {
        let (position, group_len) = (self.first_unit * UNIT as u32, u32::from(self.encoding.group));
        let group = |span: Range<usize>| {
            let (unit, half) = self.order.place(span.start);
            let within = unit as u32 * UNIT as u32 + half as u32 * HALF;
            // With octets, half of the lanes are one unit further on.
            let is_apart =
                self.order == Order::Octets && !group_len.is_multiple_of(2 * UNIT as u32);
            let own = |len| lane_constant(|lane| lane % 4 / 2 * len * u32::from(is_apart));
            match group_len.is_power_of_two() && group_len <= self.units * UNIT as u32 {
                true => rows.group((
                    position / group_len + own(UNIT as u32 / group_len),
                    within / group_len,
                )),
                false => rows.group_at(position + within + own(UNIT as u32)),
            }
        };
        Stored {
            rows,
            units: (0..self.units).map(|unit| self.load_unit(&rows, unit)).collect(),
            groups: self.spans().map(group).collect(),
            super_group: rows.super_group_at(position),
        }
    }

    fn load_unit(&self, rows: &Rows, unit: u32) -> Vec<Vec<Word>> {
        let (codes, bits) = (self.encoding.codes, self.encoding.codes.bits() as u32);
        if codes == Codes::Bf16In12 {
            let index = |word| (self.first_unit * bits, unit * bits + word);
            let words = [0, 1, 2].map(|word| rows.lane_words(index(word), |lane| lane % 4 * 3));
            return words
                .into_iter()
                .chain([rows.escapes((self.first_unit, unit), member())])
                .collect();
        }
        let of_plane = |plane: Plane| {
            // The first unit of each two is a constant, so that both share the lanes' offsets.
            let (first, nth) =
                if self.order == Order::Octets { (unit & !1, unit % 2) } else { (unit, 0) };
            let own = move |lane| {
                let (further, quad) = self.order.source(nth, lane);
                further * bits + quad % plane.bits as u32
            };
            let index =
                move |word| (self.first_unit * bits, first * bits + plane.first as u32 + word);
            self.further_words(plane).iter().map(move |word| rows.lane_words(index(word), own))
        };
        planes(codes).flat_map(of_plane).collect()
    }

    /// The words of a plane that the lane loads, counted from that of its first quad. Below 8 bits,
    /// a word has a quad of the second half 4 bits above each of the first.
    fn further_words(&self, plane: Plane) -> &'static [u32] {
        match (self.order, plane.bits) {
            (Order::Quads | Order::Octets, 8) => &[0, 4],
            (Order::Fragments, 8) => &[0, 2, 4, 6],
            (Order::Fragments, 4) => &[0, 2],
            _ => &[0],
        }
    }

    /// One word that has the lane's bits of a plane in its four bytes, from the `loaded` words.
    fn own_bits(&self, plane: Plane, loaded: &[Word], (unit, half): (usize, usize)) -> Word {
        let first_quad = |lane| self.order.source(unit as u32, lane).1;
        let (first, second) = match plane.bits as u32 {
            8 => (loaded[half * loaded.len() / 2], loaded.get(2 * half + 1).copied()),
            4 => (loaded[0], loaded.get(1).copied()),
            bits => (loaded[0] >> lane_constant(|lane| first_quad(lane) / bits * bits), None),
        };
        match self.order {
            Order::Quads | Order::Octets => first,
            Order::Fragments => {
                let same_half_of_both = lane_constant(|lane| lane % 2 * 0x2222 + 0x5410);
                pick_bytes(first, second.unwrap_or_else(|| first >> 2), same_half_of_both)
            }
        }
    }

    /// The four activations that meet the lane's weights in each half, from the start of their row.
    pub fn load_activations(&self, row: Long, dtype: Float) -> Vec<Vec<Word>> {
        let is_octets = self.order == Order::Octets;
        // A lane takes this many neighbours from each run.
        let run = if is_octets || self.encoding.codes == Codes::Bf16In12 { 8 } else { 4 };
        let own = lane_constant(|lane| match is_octets {
            true => lane % 4 / 2 * UNIT as u32 + lane % 2 * run,
            false => lane % 4 * run,
        });
        let starts = |nth: u32| match is_octets {
            true => nth / 2 * 2 * UNIT as u32 + nth % 2 * HALF,
            false => nth * 4 * run,
        };
        let size = dtype.size() as u32;
        let first = row.element(self.first_unit * UNIT as u32 + own, size);
        let runs = (0..self.units * UNIT as u32 / 4 / run).map(starts);
        let words = runs.flat_map(|offset| load_words(first.element(offset, size), run * size));
        Vec::from_iter(words).chunks(size as usize).map(<[_]>::to_vec).collect()
    }

    /// The lane's weights in one half, for its first or second row.
    pub fn quad(&self, stored: &Stored, half: usize, row: usize) -> Quad {
        let (codes, (unit, half)) = (self.encoding.codes, self.order.place(half));
        let words = Vec::from_iter(stored.units[unit].iter().map(|both| both[row]));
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
                    self.own_bits(plane, &Vec::from_iter(words), (unit, half))
                });
                let shift = if codes.bits() == 8 { 0 } else { 4 * half as u32 };
                Quad::Codes(self.decoder.quad(&Vec::from_iter(own), shift))
            }
        }
    }

    /// The quad's values in f32, as the reference decoder gives them.
    pub fn values(&self, quad: Quad, scale: &Scale) -> Vec<Real> {
        match quad {
            Quad::Codes(codes) => self.decoder.values(codes, scale, self.encoding.factor),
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
