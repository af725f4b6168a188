//! The kernel that decodes a rectangle of quantised weights into a row-major array.
//!
//! A thread decodes one column of a few tiles. So a warp's stores are coalesced for any rectangle and
//! any order of the columns, and each of its loads takes the bytes of several rows at once.
//!
//! B is the weights, and C is the target as if it began with the weights' first row and column. The
//! rectangle starts at `first_row` and `first_col`, and ends before row m.

use gemmux_quantised::{Codes, Encoding, Plane, TILE_ROWS, UNIT};

use super::codes::{Decoder, lossless_pairs, planes};
use super::rows::{Memory, Rows, tile_address};
use crate::backend::cuda::kernels::{Slot, Tile, argument};
use crate::backend::cuda::ptx::*;
use crate::format::Float;

pub(crate) const BLOCK: Block = Block::plain(256, 0, 3);

/// A thread decodes this many tiles, which share the work of locating its column.
pub(crate) const TILES: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Spec {
    pub encoding: Encoding,
    pub is_permuted: bool,
    pub target: Float,
}

pub(crate) fn generate(spec: &Spec) {
    let (encoding, count) = (spec.encoding, TILE_ROWS as u32);
    let item = block() * BLOCK.threads + thread();
    // A table is looked up by shuffles, so threads without an item or a tile repeat the last one.
    let place = Tile::locate(item.min(Tile::items() - 1));
    let (first_tile, last_tile) = (argument!(first_row) / count, (argument!(m) - 1) / count);
    let end = item.below(Tile::items()).select(argument!(m), 0);
    let (col, matrix) = (argument!(first_col) + place.col, Slot::B.origin(&place));
    let target = Slot::C.origin(&place).element(col, spec.target.size() as u32);
    let decoder = Decoder::new(encoding.codes);
    // The kernel before this one may still read an earlier panel in the target.
    wait_for_earlier_kernels();
    let_next_kernel_start();

    let position = match spec.is_permuted {
        true => {
            let positions = matrix.element(argument!(weights.header) / 2, 1);
            load(positions.element(col, 4), 4, Pred::ALWAYS)[0]
        }
        false => col,
    };
    for_each(Word::ZERO, TILES.into(), 1, |nth| {
        let index = first_tile + place.row * TILES + nth;
        let memory = Memory::Global(tile_address(matrix, index.min(last_tile)));
        let rows = Rows { encoding, memory, first: Word::ZERO, count };
        let values = match encoding.codes {
            Codes::Bf16In12 => lossless_column(&rows, position),
            _ => column(&rows, &decoder, position),
        };
        let top = index * count;
        let inside = [argument!(first_row) - top, end - top];
        store_column(spec.target, target.step(top, Slot::C.row_stride()), &values, inside);
    });
}

/// Stores the values of a tile's rows from `start` to `end`, which may lie outside the tile.
fn store_column(dtype: Float, top: Long, values: &[Real], [start, end]: [Word; 2]) {
    let elements = Vec::from_iter(values.iter().map(|value| pack(dtype, &[value.convert(dtype)])));
    let store_where = |is_inside: &dyn Fn(u32) -> Pred| {
        let mut address = top;
        for (row, words) in (0..).zip(&elements) {
            store(address, dtype.size() as u32, words, is_inside(row));
            address = address.step(1, Slot::C.row_stride());
        }
    };
    either(
        start.below(1) & end.above(TILE_ROWS as u32 - 1),
        || store_where(&|_| Pred::ALWAYS),
        || store_where(&|row| start.below(row + 1) & end.above(row)),
    );
}

/// Each row's value at a position.
fn column(rows: &Rows, decoder: &Decoder, position: Word) -> Vec<Real> {
    let codes = rows.encoding.codes;
    let (unit, quad, byte) = (position / UNIT as u32, position / 4 % 8, position % 4);
    let load_plane = |Plane { bits, first }| {
        let word = unit * codes.bits() as u32 + first as u32 + quad % bits as u32;
        (rows.words((word, 0)), quad / bits as u32 * bits as u32)
    };
    let stored = Vec::from_iter(planes(codes).map(load_plane));
    let scales = rows.scales_at(position);

    // The codes of four rows are brought together, and then decoded like four neighbours in a row.
    let same_byte_of_both = byte * 0x11 + 0x40;
    let four_rows = |first: usize| {
        let gather = |(words, shift): &(Vec<Word>, Word)| {
            let [low, high] = [first, first + 2]
                .map(|it| pick_bytes(words[it], words[it + 1], same_byte_of_both));
            pick_bytes(low, high, 0x5410) >> *shift
        };
        decoder.numbers(decoder.quad(&Vec::from_iter(stored.iter().map(gather)), 0))
    };
    let numbers = (0..TILE_ROWS).step_by(4).flat_map(four_rows);
    numbers.zip(scales).map(|(number, scale)| scale.value(number)).collect()
}

fn lossless_column(rows: &Rows, position: Word) -> Vec<Real> {
    let (unit, octet, pair) = (position / UNIT as u32, position / 8 % 4, position / 2 % 4);
    let first_word = unit * Codes::Bf16In12.bits() as u32 + octet * 3;
    // One word gets the halves of two rows, which are then decoded like two neighbours in a row.
    let same_half_of_both = position % 2 * 0x2222 + 0x5410;
    let paired = |words: Vec<Word>| -> Vec<_> {
        words.chunks(2).map(|two| pick_bytes(two[0], two[1], same_half_of_both)).collect()
    };
    let words = [0, 1, 2].map(|word| paired(rows.words((first_word, word))));
    let escapes = paired(rows.escapes((unit, 0), octet));
    let (_, bases) = rows.group_at(position).scales.expect("a group has a scale");
    let two_rows = |index: usize| {
        let [a, b, c, d] =
            lossless_pairs(words.each_ref().map(|it| it[index]), escapes[index], bases[index]);
        pair.below(2).select(pair.equals(0).select(a, b), pair.equals(2).select(c, d))
    };
    unpack(Float::Bf16, &Vec::from_iter((0..TILE_ROWS / 2).map(two_rows)), TILE_ROWS as u32)
}
