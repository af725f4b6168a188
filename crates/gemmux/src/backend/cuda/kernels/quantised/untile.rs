//! The kernel that copies 8-bit activations into the rows that `wgmma` reads: out of their tiles if
//! they are quantised, and widened if the tensor cores take f16.
//!
//! B is the activations, and C is the copy, whose rows are padded to whole tiles. `RecordsOfA` gets a
//! row of scales for every [`SCALE_UNITS`] units. A thread takes 16 codes of each of four rows, so that
//! its loads and its stores are all vectors.

use gemmux_quantised::{Encoding, TILE_ROWS, UNIT};

use super::Coded;
use super::coded::INT8_SIGNS;
use super::codes::Decoder;
use super::rows::{Memory, Rows, Scale, tile_address};
use crate::backend::cuda::kernels::{Slot, Tile, argument};
use crate::backend::cuda::ptx::*;
use crate::format::Float;

pub(crate) const BLOCK: Block = Block::plain(256, 0, 1);

/// This many units share their scales in every product that the tensor cores take.
pub(crate) const SCALE_UNITS: u32 = 4;

const THREAD_ROWS: u32 = 4;
const THREAD_WORDS: u32 = 4;

/// The threads that copy one unit of a tile.
pub(crate) const UNIT_THREADS: u32 =
    TILE_ROWS as u32 / THREAD_ROWS * UNIT as u32 / 4 / THREAD_WORDS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Spec {
    pub coded: Coded,
    /// The encoding of quantised activations.
    pub encoding: Option<Encoding>,
}

pub(crate) fn generate(&Spec { coded, encoding }: &Spec, block: Word) {
    let item = block * BLOCK.threads + thread();
    let place = Tile::locate(item);
    wait_for_earlier_kernels();
    let_next_kernel_start();
    exit_if(!item.below(Tile::items()));

    let across = TILE_ROWS as u32 / THREAD_ROWS;
    let (first, first_word) = (place.col % across * THREAD_ROWS, place.col / across * THREAD_WORDS);
    let (source, top) = (Slot::B.origin(&place), place.row * TILE_ROWS as u32 + first);
    let tiled = encoding.map(|encoding| {
        let memory = Memory::Global(tile_address(source, place.row));
        Rows { encoding, memory, first, count: THREAD_ROWS }
    });
    let quads_of_rows: Vec<Vec<Word>> = match &tiled {
        Some(rows) => {
            let words =
                Vec::from_iter((0..THREAD_WORDS).map(|word| rows.words((first_word, word))));
            (0..THREAD_ROWS as usize).map(|row| words.iter().map(|it| it[row]).collect()).collect()
        }
        None => {
            let start = |row| source.step(top + row, Slot::B.row_stride()).element(first_word, 4);
            (0..THREAD_ROWS)
                .map(|row| load(start(row), 16, (top + row).below(argument!(m))))
                .collect()
        }
    };
    let decoder = Decoder::new(coded.activations);
    for (row, quads) in (0_u32..).zip(quads_of_rows) {
        let copy = match coded.types {
            WgmmaTypes::Halves(dtype) => {
                quads.into_iter().flat_map(|quad| decoder.pairs(quad, dtype, None)).collect()
            }
            WgmmaTypes::Int8 => quads.into_iter().map(|quad| quad ^ INT8_SIGNS).collect(),
            WgmmaTypes::Fp8(_) => quads,
        };
        let start = Slot::C.origin(&place).step(top + row, Slot::C.row_stride());
        let start = start.element(first_word, copy.len() as u32 / THREAD_WORDS * 4);
        for (nth, vector) in (0..).zip(copy.chunks(4)) {
            store(start.element(nth, 16), 16, vector, Pred::ALWAYS);
        }
    }

    let Some(rows) = tiled else { return };
    let (position, span) = (first_word * 4, SCALE_UNITS * UNIT as u32);
    when((position % span).equals(0), || {
        let scales = Vec::from_iter(rows.scales_at(position).iter().map(Scale::of_sums));
        let target = Slot::RecordsOfA.at(Slot::RecordsOfA.origin(&place), position / span, top);
        store(target, 4 * THREAD_ROWS, &pack(Float::F32, &scales), Pred::ALWAYS);
    });
}
