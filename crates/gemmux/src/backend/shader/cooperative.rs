//! The tiles for cooperative matrices, which are fitted to whatever shapes and subgroups a device has.

use gemmux_quantised::UNIT;

use super::{Tile, Units};
use crate::format::Float;

const VECTOR_BYTES: usize = 16;

/// What the matrix units multiply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(not(feature = "vulkan"), allow(dead_code, reason = "only Vulkan has such matrices"))]
pub(crate) enum Elements {
    F16,
    Bf16,
    /// The codes of two quantised operands.
    Int8,
    /// Two `f16` parts of each `f32`.
    EmulatedF32,
}

/// The sizes of kernels/cooperative/matrices.h.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cooperative {
    pub elements: Elements,
    /// The m, n and k of one multiplication.
    pub shape: [usize; 3],
    /// The grid of subgroups along m, n and k.
    pub subgroups: [usize; 3],
    /// Whether the panels of A and B run along k. A plan sets this from its operands.
    pub col_major: [bool; 2],
}

/// A tile's sizes, its threads, and the most subgroups that slice k before any share out C.
type Entry = ([usize; 3], usize, usize);

/// No tile is taller than wide. Steps of 64 terms or more load whole cache lines. With few rows, slices
/// spare each subgroup from loading all of A, but invariant products need tiles without them.
const HALF_TILES: &[Entry] = &[
    ([128, 128, 64], 128, 1),
    ([128, 128, 32], 256, 1),
    ([64, 64, 64], 128, 1),
    ([32, 128, 128], 128, 1),
    ([16, 64, 128], 128, 1),
    ([16, 64, 256], 128, 4),
    ([16, 32, 256], 128, 4),
    ([16, 32, 256], 64, 2),
];

/// Each thread copies 64 codes of each operand.
const INT8_TILES: &[Entry] = &[([128, 128, 64], 128, 1), ([64, 64, 128], 128, 1)];

/// These are tiles of kernels/fma.h too, which takes over where the guard fails.
const EMULATING_TILES: &[Entry] = &[([128, 128, 16], 256, 1), ([64, 64, 16], 128, 1)];

impl Elements {
    /// The type of the products that they serve.
    pub fn input(self) -> Float {
        match self {
            Self::F16 => Float::F16,
            Self::Bf16 => Float::Bf16,
            Self::Int8 | Self::EmulatedF32 => Float::F32,
        }
    }

    /// The tiles that matrices of this shape divide. One gets twice the threads if each would hold more
    /// than `max_sums`.
    #[allow(dead_code, reason = "only Vulkan has cooperative matrices")]
    pub fn tiles(
        self,
        shape: [usize; 3],
        subgroup_threads: usize,
        max_sums: usize,
    ) -> impl Iterator<Item = Tile> {
        let table = match self {
            Self::F16 | Self::Bf16 => HALF_TILES,
            Self::Int8 => INT8_TILES,
            Self::EmulatedF32 => EMULATING_TILES,
        };
        table.iter().filter_map(move |&(sizes @ [m, n, k], threads, slices)| {
            let threads = threads
                << u8::from(m * n > threads * max_sums && matches!(self, Self::F16 | Self::Bf16));
            let subgroups = grid_of_subgroups(sizes, shape, threads / subgroup_threads, slices)?;
            let cooperative =
                Cooperative { elements: self, shape, subgroups, col_major: [true; 2] };
            let thread_m = if self == Self::EmulatedF32 { 8 } else { m * n / 4 / threads };
            let (thread_n, units) = (m * n / threads / thread_m, Units::Cooperative(cooperative));
            // Each pass of sums through shared memory must have a whole number for every thread.
            let spills_evenly = match self {
                Self::EmulatedF32 => {
                    subgroups[2] == 1 && (m / 2).is_multiple_of(subgroups[0] * shape[0])
                }
                _ => (subgroups[0] * shape[0] * n / 4).is_multiple_of(threads),
            };
            spills_evenly.then_some(Tile { m, n, k, thread_m, thread_n, units })
        })
    }
}

/// Halves the longer side of a subgroup's share until there are `count` of them, because a square
/// needs the fewest loads. Where neither side can be halved, the subgroups slice k.
fn grid_of_subgroups(
    mut share: [usize; 3],
    shape: [usize; 3],
    count: usize,
    slices: usize,
) -> Option<[usize; 3]> {
    let mut grid = [1, 1, slices.min(count)];
    share[2] = share[2].checked_div(grid[2])?;
    for _ in 0..(count / grid[2]).ilog2() {
        let axis =
            (0..2).filter(|&it| share[it] > shape[it]).max_by_key(|&it| share[it]).unwrap_or(2);
        (share[axis], grid[axis]) = (share[axis] / 2, grid[axis] * 2);
    }
    (0..3).all(|axis| share[axis] >= shape[axis]).then_some(grid)
}

impl Cooperative {
    /// The elements that a thread loads at once.
    pub fn vector_len(&self) -> usize {
        if self.takes_halves() { 8 } else { 4 }
    }

    pub fn takes_halves(&self) -> bool {
        matches!(self.elements, Elements::F16 | Elements::Bf16)
    }

    /// Whether it adds the terms of each element in one sum, in the order of k.
    pub fn is_sequential(&self) -> bool {
        self.takes_halves() && self.subgroups[2] == 1
    }

    /// Whether each thread has one unit of four rows, as kernels/cooperative/weights.h needs.
    pub fn decodes_weights(&self, tile: Tile) -> bool {
        self.takes_halves() && tile.k * tile.n == 4 * UNIT * tile.threads()
    }

    /// The elements in each vector of a panel.
    fn terms_in_vector(&self) -> usize {
        if self.elements == Elements::Int8 { self.shape[2].min(VECTOR_BYTES) } else { 8 }
    }

    pub fn shared_bytes(&self, Tile { m, n, k, .. }: Tile) -> usize {
        let (is_emulated, terms) = (self.elements == Elements::EmulatedF32, self.terms_in_vector());
        // Emulation has two parts of each value, and two stages.
        let parts = 1 + usize::from(is_emulated);
        let panel = |width: usize, runs_along_k| {
            parts * width * k / terms + if runs_along_k { width } else { k }
        };
        let stages = parts * (panel(m, self.col_major[0]) + panel(n, self.col_major[1]))
            + usize::from(is_emulated);
        let [down, _, slices] = self.subgroups;
        let spilled_rows = if is_emulated { m / 2 } else { slices * down * self.shape[0] };
        let of_fma = if is_emulated { 2 * k * (m + n + 8) / 4 } else { 0 };
        VECTOR_BYTES * stages.max(spilled_rows * (n / 4 + 1)).max(of_fma)
    }

    /// The definitions that the files in kernels/cooperative need.
    pub fn defines(&self) -> Vec<String> {
        let (kind, element, sum) = match self.elements {
            Elements::F16 => ("HALVES", "half", "float"),
            Elements::Bf16 => ("HALVES", "bfloat", "float"),
            Elements::Int8 => ("INT8", "char", "int"),
            Elements::EmulatedF32 => ("EMULATED_F32", "half", "float"),
        };
        let sizes = ["MATRIX_M", "MATRIX_N", "MATRIX_K", "SUBGROUPS_M", "SUBGROUPS_N", "SLICES"]
            .into_iter()
            .zip(self.shape.into_iter().chain(self.subgroups))
            .chain(
                ["A_IS_COL_MAJOR", "B_IS_COL_MAJOR"]
                    .into_iter()
                    .zip(self.col_major.map(usize::from)),
            )
            .chain([("TERMS_IN_VECTOR", self.terms_in_vector())]);
        let types = [
            kind.into(),
            format!("ELEMENT {element}"),
            format!("SUM {sum}"),
            format!("SUM_VECTOR {sum}4"),
        ];
        sizes.map(|(name, value)| format!("{name} {value}")).chain(types).collect()
    }
}
