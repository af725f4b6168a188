//! A thread's neighbouring rows of one tile, and their scales and offsets.

use gemmux_quantised::{Encoding, Offset, SUPER_GROUP, Scalar, TILE_ROWS, TileLayout};
use gemmux_quantised::{Factor, WORD_BYTES};

use super::codes::e4m3_pairs;
use crate::backend::cuda::kernels::{Slot, Tile, argument};
use crate::backend::cuda::ptx::*;
use crate::format::Float;

/// Where the parts of quantised weights are, in bytes. See [`gemmux_quantised::Sections`].
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct WeightArguments {
    pub header: u32,
    pub scales: u32,
    pub super_scales: u32,
    pub offsets: u32,
    pub super_offsets: u32,
    pub escapes: u32,
    pub tile: u32,
}

impl WeightArguments {
    pub fn new(layout: &TileLayout) -> Self {
        let sections = layout.sections();
        Self {
            header: layout.header_bytes() as u32,
            scales: sections.scales as u32,
            super_scales: sections.super_scales as u32,
            offsets: sections.offsets as u32,
            super_offsets: sections.super_offsets as u32,
            escapes: sections.escapes as u32,
            tile: sections.end as u32,
        }
    }
}

/// The address of a tile of the weights that start at `matrix`.
pub(super) fn tile_address(matrix: Long, tile: Word) -> Long {
    let tile_bytes = Long::from_halves(argument!(weights.tile), Word::ZERO);
    matrix.element(argument!(weights.header), 1).step(tile, tile_bytes)
}

/// An index with a constant part, which becomes part of the load instruction.
pub(super) type Index = (Word, u32);

/// The parts of a tile that hold scales and offsets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Section {
    Scales,
    Offsets,
    SuperScales,
    SuperOffsets,
}

impl Section {
    pub const ALL: [Self; 4] = [Self::Scales, Self::Offsets, Self::SuperScales, Self::SuperOffsets];

    /// What the section holds, unless it is empty.
    pub fn scalar(self, Encoding { factor, offset, .. }: Encoding) -> Option<Scalar> {
        match (self, offset) {
            (Self::Scales, _) | (Self::Offsets, Offset::LikeScale) => Some(factor.of_group()),
            (Self::SuperScales, _) | (Self::SuperOffsets, Offset::LikeScale) => {
                factor.of_super_group()
            }
            (Self::Offsets, Offset::ZeroPoint) => Some(Scalar::U8),
            (Self::Offsets, Offset::None)
            | (Self::SuperOffsets, Offset::None | Offset::ZeroPoint) => None,
        }
    }

    /// The weights in a row that share each item, unless all do.
    pub fn span(self, encoding: Encoding) -> Option<u32> {
        match self {
            Self::Scales | Self::Offsets => {
                (encoding.group != Encoding::WHOLE_ROW).then_some(encoding.group.into())
            }
            Self::SuperScales | Self::SuperOffsets => {
                (encoding.factor == Factor::I8TimesF16).then_some(SUPER_GROUP as u32)
            }
        }
    }

    /// The item that covers this position of a row.
    pub fn index(self, encoding: Encoding, position: Word) -> Word {
        self.span(encoding).map_or(Word::ZERO, |len| position / len)
    }

    /// Its offset in a tile, in bytes.
    pub fn start(self) -> Word {
        match self {
            Self::Scales => argument!(weights.scales),
            Self::Offsets => argument!(weights.offsets),
            Self::SuperScales => argument!(weights.super_scales),
            Self::SuperOffsets => argument!(weights.super_offsets),
        }
    }
}

/// Where a tile is read from.
#[derive(Clone, Copy)]
pub(super) enum Memory {
    Global(Long),
    /// A stage has a run of the codes, and the items of each [`Section`] that cover it. Positions
    /// count from the start of that run.
    Stage {
        codes: Word,
        sections: [Word; 4],
    },
}

/// `count` rows from row `first` of the tile. Both are even.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub encoding: Encoding,
    pub memory: Memory,
    pub first: Word,
    pub count: u32,
}

/// The rows' scales and offsets for one group or one super-group, as they are stored.
pub(super) struct Level {
    pub scales: Option<(Scalar, Vec<Word>)>,
    offsets: Option<(Scalar, Vec<Word>)>,
}

/// What turns one row's numbers into values, within a group.
#[derive(Clone, Copy)]
pub(super) struct Scale {
    pub factor: Real,
    pub offset: Option<Real>,
    /// If there is one, `offset` is `-zero_point * factor`.
    pub zero_point: Option<Real>,
}

impl Scale {
    /// The factor for a sum of numbers. Inf becomes NaN, as any zero or mixed signs in the sum make it.
    pub fn of_sums(&self) -> Real {
        self.factor.mul_add(0.0, self.factor)
    }

    /// This rounds as the reference decoder does.
    pub fn value(&self, number: Real) -> Real {
        self.offset.map_or_else(|| number * self.factor, |it| number.mul_add(self.factor, it))
    }
}

impl Rows {
    /// The lane's two rows of a tile of B. A tile beyond the edge reads the last one again.
    pub fn of_lane(encoding: Encoding, item: &Tile, index: Word) -> Self {
        let last = (argument!(n) - 1) / TILE_ROWS as u32;
        let memory = Memory::Global(tile_address(Slot::B.origin(item), index.min(last)));
        Self::in_memory(encoding, memory)
    }

    /// The lane's two rows of the tile that is there.
    pub fn in_memory(encoding: Encoding, memory: Memory) -> Self {
        Self { encoding, memory, first: lane_constant(|lane| lane / 4 * 2), count: 2 }
    }

    /// The address of a tile that is in global memory.
    pub fn tile(&self) -> Long {
        let Memory::Global(tile) = self.memory else { unreachable!("the tile is in a stage") };
        tile
    }

    /// The bytes of all the rows' items of this size, at an index in a section.
    fn items(&self, section: Section, size: u32, (index, further): Index) -> Vec<Word> {
        let (offset, bytes) = ((index * TILE_ROWS as u32 + self.first) * size, self.count * size);
        let further = further * TILE_ROWS as u32 * size;
        match self.memory {
            Memory::Global(tile) => {
                load_words(tile.element(section.start() + offset, 1).element(further, 1), bytes)
            }
            Memory::Stage { sections, .. } => {
                load(sections[section as usize] + offset + further, bytes, Pred::ALWAYS)
            }
        }
    }

    /// Each row's word of codes, at an index that counts through all the units.
    pub fn words(&self, (index, further): Index) -> Vec<Word> {
        let start = self.tile().element(index * WORD_BYTES as u32 + self.first * 4, 1);
        load_words(start.element(further, WORD_BYTES as u32), self.count * 4)
    }

    /// The same for the lane's two rows, with each lane's `own` words further on. Nothing reads them
    /// twice.
    pub fn lane_words(&self, (index, further): Index, own: impl Fn(Word) -> Word) -> Vec<Word> {
        let of_lane = lane_constant(|lane| own(lane) * WORD_BYTES as u32 + lane / 4 * 8);
        let (offset, further) = (of_lane + index * WORD_BYTES as u32, further * WORD_BYTES as u32);
        match self.memory {
            Memory::Global(tile) => load_once(tile.element(offset, 1).element(further, 1), 8),
            Memory::Stage { codes, .. } => load(codes + offset + further, 8, Pred::ALWAYS),
        }
    }

    /// Each row's escape word for eight values of a unit, which is 0 if the unit has no escape.
    pub fn escapes(&self, (unit, further): Index, octet: Word) -> Vec<Word> {
        let entry =
            self.tile().element(argument!(weights.escapes) + unit * 4, 1).element(further, 4);
        let distance = load(entry, 4, Pred::ALWAYS)[0];
        let escape = self.tile().element(distance, WORD_BYTES as u32);
        let first = escape.element(octet * WORD_BYTES as u32 + self.first * 4, 1);
        let (bytes, exists) = ((self.count * 4).min(16), !distance.equals(0));
        let vectors = 0..self.count * 4 / bytes;
        vectors.flat_map(|vector| load(first.element(vector, bytes), bytes, exists)).collect()
    }

    fn level(&self, sections: [Section; 2], index: Index) -> Level {
        let [scales, offsets] = sections.map(|section| {
            let scalar = section.scalar(self.encoding)?;
            Some((scalar, self.items(section, scalar.size() as u32, index)))
        });
        Level { scales, offsets }
    }

    pub fn group(&self, index: Index) -> Level {
        self.level([Section::Scales, Section::Offsets], index)
    }

    /// The group that has this position of a row.
    pub fn group_at(&self, position: Word) -> Level {
        self.group((Section::Scales.index(self.encoding, position), 0))
    }

    /// The super-group that has this position of a row.
    pub fn super_group_at(&self, position: Word) -> Level {
        let index = Section::SuperScales.index(self.encoding, position);
        self.level([Section::SuperScales, Section::SuperOffsets], (index, 0))
    }

    /// Each row's scale at this position of a row.
    pub fn scales_at(&self, position: Word) -> Vec<Scale> {
        self.scales(&self.group_at(position), &self.super_group_at(position))
    }

    /// Each row's scale.
    pub fn scales(&self, group: &Level, super_group: &Level) -> Vec<Scale> {
        let of_row = |row| {
            let product = |levels: [&Option<(Scalar, Vec<Word>)>; 2]| {
                let values = levels.into_iter().flatten().map(|(it, words)| value(*it, words, row));
                values.reduce(|first, second| first * second)
            };
            let factor =
                product([&group.scales, &super_group.scales]).expect("a group has a scale");
            let stored = product([&group.offsets, &super_group.offsets]);
            let zero_point = stored.filter(|_| self.encoding.offset == Offset::ZeroPoint);
            let offset = zero_point.map(|point| -factor * point).or(stored);
            Scale { factor, offset, zero_point }
        };
        (0..self.count).map(of_row).collect()
    }
}

/// One of the scalars that are packed into `words`.
fn value(scalar: Scalar, words: &[Word], index: u32) -> Real {
    let (per_word, size) = (4 / scalar.size() as u32, scalar.size() as u32);
    let (word, index) = (words[(index / per_word) as usize], index % per_word);
    let element = |dtype, words: &[Word]| unpack(dtype, words, index + 1)[index as usize];
    let low = || word >> (8 * size * index);
    match scalar {
        Scalar::U8 | Scalar::I8 => widen_byte(low(), scalar == Scalar::I8),
        Scalar::E4M3 => element(Float::F16, &e4m3_pairs(word)),
        Scalar::E8M0 => {
            // The two smallest powers are subnormal.
            let power = low() & 0xff;
            Real::Single(power.below(2).select((power + 1) << 21, (power - 1) << 23))
        }
        Scalar::F16 => element(Float::F16, &[word]),
        Scalar::Bf16 => element(Float::Bf16, &[word]),
        Scalar::F32 => Real::Single(word),
    }
}
