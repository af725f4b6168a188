//! The arguments that every kernel takes: the struct that the host fills in, and the loads that
//! read it.

use std::mem::offset_of;

use super::quantised::WeightArguments;
use super::{GroupArguments, Raster, Tile, distance_to_up};
use crate::backend::cuda::ptx::*;
use crate::backend::gpu::CombineArguments;
use crate::format::Float;

/// The arrays that a kernel may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Slot {
    A,
    /// B is given as n by k.
    B,
    C,
    Bias,
    /// In an emulated product, these hold the scale and the status of each row of an operand.
    /// The first also holds the scales of quantised activations.
    RecordsOfA,
    RecordsOfB,
    /// In an emulated product, this holds the split kernel's partial results or the fallback flags.
    Auxiliary,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Arguments {
    pub matrices: [MatrixArguments; Slot::COUNT],
    /// Each scalar is the bits of a value of the accumulator type.
    pub alpha: u64,
    pub beta: u64,
    pub m: u32,
    pub n: u32,
    pub k: u32,
    /// The length of each split-K part, which is a multiple of the kernel's k tile.
    pub part_len: u32,
    /// A fused emulation adds its sums to their totals after this many stages.
    pub run_stages: u32,
    /// No tile of `wgmma` starts beyond this row or this column.
    pub last_row: u32,
    pub last_col: u32,
    /// How many of the tiles that run together read the same rows of A, and of B.
    pub readers_of_a: u32,
    pub readers_of_b: u32,
    /// The blocks of this job, which may share the grid with a second job.
    pub blocks: u32,
    pub raster: Raster,
    pub combination: CombineArguments,
    /// The layout of B, if it is quantised.
    pub weights: WeightArguments,
    /// The corner of the rectangle of weights that is decoded.
    pub first_row: u32,
    pub first_col: u32,
    pub groups: GroupArguments,
}

/// An address, and strides in bytes.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct MatrixArguments {
    pub address: u64,
    pub row: i64,
    pub col: i64,
    /// The strides of the two batch axes.
    pub inner: i64,
    pub outer: i64,
    /// The stride between split-K parts, or between the two planes of an emulated operand.
    pub part: i64,
}

/// Loads the `u32` argument with this path.
macro_rules! argument {
    ($($field:ident).+) => {
        $crate::backend::cuda::ptx::Word::argument(std::mem::offset_of!(
            $crate::backend::cuda::kernels::Arguments,
            $($field).+
        ))
    };
}
pub(crate) use argument;

/// Writes `body` for the second job of a launch: see [`Source`](super::Source).
pub(crate) fn in_second_job<T>(body: impl FnOnce() -> T) -> T {
    with_second_arguments::<Arguments, T>(body)
}

fn scalar(offset: usize, dtype: Float) -> Real {
    match dtype {
        Float::F64 => Real::Double(Long::argument(offset)),
        Float::F32 | Float::F16 | Float::Bf16 => Real::Single(Word::argument(offset)),
    }
}

pub(crate) fn alpha(dtype: Float) -> Real {
    scalar(offset_of!(Arguments, alpha), dtype)
}

pub(crate) fn beta(dtype: Float) -> Real {
    scalar(offset_of!(Arguments, beta), dtype)
}

impl Slot {
    pub const COUNT: usize = 7;
    pub const OPERANDS: [Self; 2] = [Self::A, Self::B];

    fn field(self, offset: usize) -> Long {
        let matrix = offset_of!(Arguments, matrices) + self as usize * size_of::<MatrixArguments>();
        Long::argument(matrix + offset)
    }

    pub fn row_stride(self) -> Long {
        self.field(offset_of!(MatrixArguments, row))
    }

    pub fn col_stride(self) -> Long {
        self.field(offset_of!(MatrixArguments, col))
    }

    pub fn part_stride(self) -> Long {
        self.field(offset_of!(MatrixArguments, part))
    }

    pub fn batch_strides(self) -> [Long; 2] {
        [offset_of!(MatrixArguments, inner), offset_of!(MatrixArguments, outer)]
            .map(|offset| self.field(offset))
    }

    /// The first element of the matrix for the tile's product.
    pub fn origin(self, tile: &Tile) -> Long {
        let [inner, outer] = self.batch_strides();
        let address = self.field(offset_of!(MatrixArguments, address));
        let origin = address.step(tile.inner, inner).step(tile.outer, outer);
        match self {
            Self::B | Self::Bias if tile.is_of_up => origin.step(1, distance_to_up(self)),
            _ => origin,
        }
    }

    /// As [`origin`](Self::origin), for an array that has a matrix for each split-K part.
    pub fn origin_of_part(self, tile: &Tile) -> Long {
        self.origin(tile).step(tile.part, self.part_stride())
    }

    pub fn at(self, origin: Long, row: Word, col: Word) -> Long {
        origin.step(row, self.row_stride()).step(col, self.col_stride())
    }

    /// The number of rows of an operand: m for A, and n for B.
    pub fn rows(self) -> Word {
        if self == Self::B { argument!(n) } else { argument!(m) }
    }
}
