//! The multistage tiled kernel, which runs on every GPU.
//!
//! A block computes one tile of C. Its threads copy k tiles of A and B into a circular buffer of
//! stages in shared memory, with `cp.async` or through registers, and its warps multiply the oldest
//! stage with FMAs or `mma.sync`. Operand registers are double-buffered: each k block is loaded
//! from shared memory while the one before it is multiplied.

mod fma;
mod loader;
mod mainloop;
pub(crate) mod mma;
mod shared_tile;

pub(crate) use self::mainloop::{TileThreads, accumulate};
use self::shared_tile::SharedTile;
use super::{Access, Epilogue, EpilogueSpec, Fragment, Items, Tile};
use crate::backend::cuda::ptx::*;
use crate::format::Float;

/// The hardware that multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Unit {
    Fma,
    /// The same kernel after a pass that makes both operands MN-major, so that it need not transpose them.
    RepackedFma,
    /// Tensor cores, which take f32 as TF32.
    Mma,
    /// Tensor cores on unaligned 16-bit elements, which are copied in pairs, or singly through registers.
    RaggedMma,
    /// Turing's tensor cores, which take 8 terms of f16 at once. Copies go through registers.
    TuringMma,
    /// Three products of f16 planes, which [emulate](crate::backend::cuda::emulation) one of f32.
    EmulatedMma,
    /// The f64 tensor cores, on f32 inputs.
    WideMma,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    /// The rows and columns of a block's tile.
    pub tile: [u32; 2],
    pub tile_k: u32,
    /// The warps along m and n.
    pub warps: [u32; 2],
    pub stages: u32,
    pub blocks_per_sm: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Spec {
    pub unit: Unit,
    pub shape: Shape,
    pub input: Float,
    pub accesses: [Access; 2],
    /// Without `cp.async`, copies go through registers, and there are two stages.
    pub uses_cp_async: bool,
    pub epilogue: EpilogueSpec,
}

/// A [`Shape`] from its fields, in their order.
pub(crate) const fn tile(
    tile: [u32; 2],
    k: u32,
    warps: [u32; 2],
    stages: u32,
    per_sm: u32,
) -> Shape {
    Shape { tile, tile_k: k, warps, stages, blocks_per_sm: per_sm }
}

impl Shape {
    pub fn threads(&self) -> u32 {
        self.warps[0] * self.warps[1] * WARP
    }

    /// The thread's index among those of its tile.
    fn member(&self) -> Word {
        thread() % self.threads()
    }

    fn warp_tile(&self) -> [u32; 2] {
        [0, 1].map(|side| self.tile[side] / self.warps[side])
    }

    /// Where this thread's warp starts in the tile.
    fn warp_corner(&self) -> [Word; 2] {
        let (warp, [rows, cols]) = (self.member() / WARP, self.warp_tile());
        [warp / self.warps[1] * rows, warp % self.warps[1] * cols]
    }

    /// The block's work item, and the row and column of C at which its tile starts.
    pub fn locate(&self) -> (Tile, [Word; 2]) {
        let tile = Tile::locate_in_triangle(block());
        (tile, [tile.row * self.tile[0], tile.col * self.tile[1]])
    }
}

impl Spec {
    pub fn block(&self) -> Block {
        let (threads, blocks) = (self.shape.threads(), self.shape.blocks_per_sm);
        // Groups and gates take more registers, which this many threads on a multiprocessor may have.
        let most =
            if self.epilogue.grouping.is_plain() { blocks } else { 256_u32.div_ceil(threads) };
        Block::plain(threads, self.stages() * self.stage_bytes(), blocks.min(most))
    }

    fn stages(&self) -> u32 {
        if self.uses_cp_async { self.shape.stages } else { 2 }
    }

    fn stage_bytes(&self) -> u32 {
        self.operand_bytes(0) + self.operand_bytes(1)
    }

    /// The number of arrays that make up one operand.
    pub fn planes(&self) -> u32 {
        if self.unit == Unit::EmulatedMma { 2 } else { 1 }
    }

    fn operand_bytes(&self, side: usize) -> u32 {
        self.planes() * self.shared_tile(side).bytes()
    }

    fn shared_tile(&self, side: usize) -> SharedTile {
        let (mn, k) = (self.shape.tile[side], self.shape.tile_k);
        match self.unit {
            Unit::Fma => SharedTile::padded(self.input.accumulator(), mn, k),
            _ => SharedTile::swizzled(self.input, self.accesses[side].major, mn, k),
        }
    }

    /// A multiplier of one plane, with its accumulators set to 0.
    pub fn multiplier(&self) -> Box<dyn Multiplier> {
        match self.unit {
            Unit::Fma => Box::new(fma::OuterProducts::new(self)),
            _ => Box::new(mma::TensorCores::new(self)),
        }
    }
}

/// A thread's registers of A and of B for one k block.
pub(crate) type Registers = [Vec<Real>; 2];

/// The part of the kernel that differs between units: a warp's accumulators, and how it adds to them.
pub(crate) trait Multiplier {
    /// The number of k blocks in a k tile, which is at least 2.
    fn k_blocks(&self) -> u32;

    /// How many operands, from A on, have their first k block loaded in the iteration before.
    fn operands_loaded_ahead(&self) -> usize {
        2
    }

    /// Loads one k block of one operand, whose k tile is at `tile` in shared memory.
    fn load(&self, side: usize, tile: Word, k_block: u32) -> Vec<Real>;

    fn multiply(&self, registers: &Registers);

    /// The accumulators, placed in the block's tile.
    fn fragment(&self) -> Fragment;
}

/// Visits a grid column by column, going down and up in turn, so that each instruction reuses an
/// operand register of the one before it.
pub(crate) fn serpentine(rows: usize, cols: usize) -> impl Iterator<Item = (usize, usize)> {
    let row = move |step, col: usize| if col.is_multiple_of(2) { step } else { rows - 1 - step };
    (0..cols).flat_map(move |col| (0..rows).map(move |step| (row(step, col), col)))
}

pub(super) fn generate(spec: &Spec) {
    let threads = TileThreads::whole_block(spec);
    if !spec.epilogue.grouping.is_plain() {
        return generate_grouped(spec, threads);
    }
    let (_, sums) =
        accumulate(spec, spec.shape.locate(), threads, Spec::multiplier, wait_for_earlier_kernels);
    // The tile is located again, so that the mainloop need not keep it in registers.
    let (tile, _) = spec.shape.locate();
    Epilogue::new(spec.epilogue, &tile).write(&sums);
}

/// The grid has a block for as many tiles as any offsets could make. A gated tile runs the mainloop
/// twice.
fn generate_grouped(spec: &Spec, threads: TileThreads) {
    let [rows, cols] = spec.shape.tile;
    wait_for_earlier_kernels();
    let items = Items::new(&spec.epilogue, rows, spec.shape.threads());
    exit_if(!block().below(items.count()));
    let tile = items.locate(block(), Tile::locate);
    let corner = [tile.row_at(tile.row * rows), tile.col * cols];
    let sums = (0..spec.epilogue.grouping.matrices()).map(|nth| {
        let wait_for_readers = || (nth > 0).then(sync_block).unwrap_or(());
        accumulate(spec, (tile.of_matrix(nth), corner), threads, Spec::multiplier, wait_for_readers)
            .1
    });
    let sums = sums.reduce(Fragment::with_up).expect("there is a B");
    Epilogue::new(spec.epilogue, &tile).write(&sums);
}
