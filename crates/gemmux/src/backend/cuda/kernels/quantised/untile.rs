//! The kernel that copies quantised activations out of their tiles, into the rows that `wgmma` reads.
//!
//! B is the activations, and C is the copy of their codes. Both have m rows, padded to whole tiles.
//! `RecordsOfA` gets a row of scales for every [`SCALE_UNITS`] units. A thread takes 16 codes of each
//! of four rows, so that its loads and its stores are all vectors.

use gemmux_quantised::{Encoding, TILE_ROWS, UNIT};

use super::coded::INT8_SIGNS;
use super::codes::Decoder;
use super::rows::{Memory, Rows, tile_address};
use crate::backend::cuda::kernels::{Slot, Tile};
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
    pub encoding: Encoding,
    pub types: WgmmaTypes,
}

pub(crate) fn generate(&Spec { encoding, types }: &Spec, block: Word) {
    let item = block * BLOCK.threads + thread();
    let place = Tile::locate(item);
    wait_for_earlier_kernels();
    let_next_kernel_start();
    exit_if(!item.below(Tile::items()));

    let across = TILE_ROWS as u32 / THREAD_ROWS;
    let (first, first_word) = (place.col % across * THREAD_ROWS, place.col / across * THREAD_WORDS);
    let memory = Memory::Global(tile_address(Slot::B.origin(&place), place.row));
    let (rows, top) = (
        Rows { encoding, memory, first, count: THREAD_ROWS },
        place.row * TILE_ROWS as u32 + first,
    );
    let words = Vec::from_iter((0..THREAD_WORDS).map(|word| rows.words((first_word, word))));
    let decoder = Decoder::new(encoding.codes);
    for row in 0..THREAD_ROWS {
        let quads = words.iter().map(|words| words[row as usize]);
        let copy = match types {
            WgmmaTypes::Halves(dtype) => {
                quads.flat_map(|it| decoder.pairs(it, dtype, None)).collect()
            }
            WgmmaTypes::Int8 => quads.map(|quad| quad ^ INT8_SIGNS).collect(),
            WgmmaTypes::Fp8(_) => Vec::from_iter(quads),
        };
        let start = Slot::C.origin(&place).step(top + row, Slot::C.row_stride());
        let start = start.element(first_word, copy.len() as u32 / THREAD_WORDS * 4);
        for (nth, vector) in (0..).zip(copy.chunks(4)) {
            store(start.element(nth, 16), 16, vector, Pred::ALWAYS);
        }
    }

    let (position, span) = (first_word * 4, SCALE_UNITS * UNIT as u32);
    when((position % span).equals(0), || {
        let scales = Vec::from_iter(rows.scales_at(position).iter().map(|scale| scale.factor));
        let target = Slot::RecordsOfA.at(Slot::RecordsOfA.origin(&place), position / span, top);
        store(target, 4 * THREAD_ROWS, &pack(Float::F32, &scales), Pred::ALWAYS);
    });
}
