//! The kernel that decodes a strided array of any format into a type that the other kernels read.
//!
//! A is the source and C is the target. Neighbouring threads take neighbouring columns, so accesses
//! are coalesced wherever rows are contiguous. Each thread loads from several rows before it
//! stores, which keeps enough bytes in flight. A one-byte format is looked up in a table of its 256
//! values, which is part of the module.

use super::{Slot, Tile, argument};
use crate::backend::cuda::ptx::*;
use crate::format::{DType, Decoder, Float};

pub(crate) const BLOCK: Block = Block::plain(256, 0, 1);

/// A thread converts one element in each of this many rows.
pub(crate) const ROWS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Spec {
    pub source: DType,
    pub target: Float,
}

pub(crate) fn generate(spec: &Spec, block: Word) {
    let item = block * BLOCK.threads + thread();
    let tile = Tile::locate(item);
    let row = tile.row * ROWS;
    let [source, target] = [Slot::A, Slot::C].map(|it| it.at(it.origin(&tile), row, tile.col));
    // The kernel before this one may still write the source, or read an earlier panel in the target.
    wait_for_earlier_kernels();
    let_next_kernel_start();
    exit_if(!item.below(Tile::items()));

    let is_inside = Vec::from_iter((0..ROWS).map(|down| (row + down).below(argument!(m))));
    let load_row = |(down, &is_inside): (u32, _)| {
        load(source.step(down, Slot::A.row_stride()), spec.source.size() as u32, is_inside)
    };
    let values = decode(spec, (0..).zip(&is_inside).map(load_row).collect());
    for (down, (words, is_inside)) in (0..).zip(values.iter().zip(is_inside)) {
        store(target.step(down, Slot::C.row_stride()), spec.target.size() as u32, words, is_inside);
    }
}

/// Turns the words of each source element into those of its target element. Every step is exact.
fn decode(&Spec { source, target }: &Spec, elements: Vec<Vec<Word>>) -> Vec<Vec<Word>> {
    match source.decoder() {
        Decoder::Float(float) => {
            let widen =
                |words: &Vec<_>| pack(target, &[unpack(float, words, 1)[0].convert(target)]);
            elements.iter().map(widen).collect()
        }
        Decoder::Complex(_) | Decoder::Integer(_) => unreachable!("only real floats are converted"),
        Decoder::Byte(value_of) => {
            let mut bytes = vec![0; 256 * target.size()];
            for (code, entry) in (0..=u8::MAX).zip(bytes.chunks_mut(target.size())) {
                target.encode(value_of(code).into(), entry);
            }
            let (table, size) = (constant_table(&bytes), target.size() as u32);
            // A row beyond the edge was loaded as code 0, so every lookup is within the table.
            elements
                .iter()
                .map(|code| load(table.element(code[0], size), size, Pred::ALWAYS))
                .collect()
        }
    }
}
