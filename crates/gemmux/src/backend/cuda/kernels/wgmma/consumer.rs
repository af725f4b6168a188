//! The consumer: a warpgroup that runs the mainloop and the epilogue of each of its tiles.

use super::pipeline::{Pipeline, PipelineState};
use super::producer::k_len;
use super::slices::add_slices;
use super::store::{Corner, finish_stores, store_tile};
use super::{Method, Spec, TileScheduler, WARPS_PER_WARPGROUP};
use crate::backend::cuda::kernels::{Epilogue, Major, argument};
use crate::backend::cuda::ptx::*;
use crate::format::Float;

/// The rows of one `wgmma`.
pub(super) const BLOCK_ROWS: u32 = 64;
/// The number of `wgmma`s along the k of one stage.
pub(crate) const K_BLOCKS: u32 = 4;

pub(crate) struct Consumer<'a> {
    pub spec: &'a Spec,
    pub scheduler: &'a TileScheduler,
    pipeline: &'a Pipeline,
    state: PipelineState,
    warp: Word,
    pub warpgroup: Word,
    /// The warpgroup's first row in a tile.
    first_row: Word,
    k_tiles: Word,
    /// The warpgroup's first item, and the step to its next.
    items: (Word, Word),
    /// A register that starts at 0, in which an epilogue may note that it left a tile for later.
    pub has_deferred: Word,
}

/// A work item, and the number of its stages.
#[derive(Clone, Copy)]
pub(crate) struct Item {
    index: Word,
    k_tiles: Word,
}

impl<'a> Consumer<'a> {
    pub(super) fn new(
        spec: &'a Spec,
        scheduler: &'a TileScheduler,
        pipeline: &'a Pipeline,
        warp: Word,
    ) -> Self {
        let (shape, warpgroup) = (&spec.shape, warp / WARPS_PER_WARPGROUP);
        let (first_row, state) = (shape.first_row_of(warpgroup), pipeline.start());
        let k_tiles = argument!(part_len) / spec.k_step();
        let (items, has_deferred) = (scheduler.items_of(shape, warpgroup), Word::ZERO.variable());
        if shape.is_pingpong {
            pipeline.skip(state, warpgroup * k_tiles);
        }
        Self {
            spec,
            scheduler,
            pipeline,
            state,
            warp,
            warpgroup,
            first_row,
            k_tiles,
            items,
            has_deferred,
        }
    }

    /// Computes and stores every tile of a product that is not emulated.
    pub fn run(&self) {
        let (shape, grouping) = (&self.spec.shape, self.spec.epilogue.grouping);
        let all = shape.consumer_rows / BLOCK_ROWS;
        self.for_each_tile(|item, epilogue, corner| {
            let undefined = |_| self.accumulators(|| Real::undefined(Float::F32));
            let sums = Vec::from_iter((0..all).map(undefined));
            if !grouping.has_grouped_rows() {
                return self.run_tile(item, epilogue, corner, &sums);
            }
            // A group's last tile may leave some of this consumer's blocks of rows empty.
            let first_row = corner.row - self.warp % WARPS_PER_WARPGROUP * Spec::CHUNK_ROWS;
            let rows = (corner.tile.end_row() - first_row).max(0);
            let blocks = uniform(((rows + (BLOCK_ROWS - 1)) / BLOCK_ROWS).min(all));
            let fewest = u32::from(shape.consumers_per_tile() * shape.cluster[0] == 1);
            for count in fewest..=all {
                when(blocks.equals(count), || {
                    self.run_tile(item, epilogue, corner, &sums[..count as usize])
                });
            }
        });
    }

    /// Computes and stores as many of the consumer's blocks of rows as there are accumulators for.
    fn run_tile(&self, item: Item, epilogue: &Epilogue, corner: &Corner, sums: &[Vec<Real>]) {
        let multiply_stage = |stage: Word, continues: Pred, release_previous: &dyn Fn()| {
            wgmma_fence();
            for k_block in 0..K_BLOCKS {
                let add = if k_block == 0 { continues } else { Pred::constant(true) };
                for (block, sums) in (0..).zip(sums) {
                    self.multiply(sums, stage, [0, 0], (block, k_block), add);
                }
            }
            wgmma_commit();
            wgmma_wait(1);
            release_previous();
        };
        self.mainloop(item, multiply_stage);
        let store = || store_tile(self.spec, epilogue, corner, sums);
        match self.spec.shape.slices {
            1 => store(),
            _ => when(add_slices(self.spec, self.warp, &sums.concat()), store),
        }
    }

    /// Runs `body` on each of the consumer's items, when it is this consumer's turn to multiply.
    pub fn for_each_tile(&self, body: impl FnOnce(Item, &Epilogue, &Corner)) {
        let (spec, shape, warp) = (self.spec, &self.spec.shape, self.warp);
        for_each(self.items.0, self.scheduler.items.count(), self.items.1, |item| {
            let (tile, tile_k) = (self.scheduler.locate(item), spec.method.tile_k());
            let k_tiles = match spec.epilogue.grouping.has_grouped_terms() {
                true => uniform((k_len(spec, &tile) + (tile_k - 1)) / tile_k),
                false => self.k_tiles,
            };
            let [row, col] = self.scheduler.corner(shape, &tile);
            let row = row + self.warp_row();
            let epilogue = Epilogue::new(spec.epilogue, &tile);
            let offsets =
                (0..shape.consumer_rows).step_by(BLOCK_ROWS as usize).flat_map(|it| [it, it + 8]);
            let rows = Vec::from_iter(offsets.map(|offset| row + lane() / 4 + offset));
            epilogue.prefetch(&rows, col, spec.cols_of_c(), lane() % 4);

            // Taking turns keeps a consumer from waiting on a phase that the producer has not reached.
            if shape.is_pingpong {
                when(item.above(self.scheduler.first_item), || turn_of(self.warpgroup).wait());
            }
            body(Item { index: item, k_tiles }, &epilogue, &Corner { tile, row, col, warp });
        });
        finish_stores(spec);
    }

    /// The registers for 64 rows of the tile.
    pub fn accumulators(&self, make: impl Fn() -> Real) -> Vec<Real> {
        (0..self.spec.shape.cols / 2).map(|_| make()).collect()
    }

    /// Goes through the k tiles of one item. `multiply_stage` gets each full stage, whether it is not the
    /// first, and a function to call once nothing reads the stage before.
    pub fn mainloop(
        &self,
        Item { index, k_tiles }: Item,
        multiply_stage: impl FnOnce(Word, Pred, &dyn Fn()),
    ) {
        let Self { spec, pipeline, state, .. } = *self;
        let base = SharedOperand::units(shared_base());
        let (done, previous) = (Word::ZERO.variable(), Word::ZERO.variable());
        repeat(|| {
            pipeline.wait_until_full(state);
            let stage = base + state.stage * (spec.stage_bytes() / SharedOperand::UNIT);
            multiply_stage(stage, done.above(0), &|| pipeline.release(previous, done.above(0)));
            previous.set(state.stage);
            pipeline.advance(state);
            done.set(done + 1);
            done.below(k_tiles)
        });
        if spec.shape.is_pingpong {
            let has_next = (index + self.scheduler.item_step).below(self.scheduler.items.count());
            when(has_next, || turn_of(self.warpgroup ^ 1).arrive());
            pipeline.skip(state, k_tiles);
        }
        if !matches!(spec.method, Method::F64Mma(_)) {
            wgmma_wait(0);
        }
        pipeline.release(previous, Pred::ALWAYS);
    }

    /// Issues the `wgmma` for one block of 64 rows and one k block, on these planes of A and B.
    pub fn multiply(
        &self,
        sums: &[Real],
        stage: Word,
        planes: [u32; 2],
        (block, k_block): (u32, u32),
        add: Pred,
    ) {
        let operands = [(0, block), (1, 0)]
            .map(|(side, block)| self.descriptor(stage, (side, planes[side]), (block, k_block)));
        wgmma(self.spec.method.dtype(1), sums, operands, add);
    }

    /// Where `wgmma` finds one block of rows and one k block, in a plane of an operand.
    pub fn descriptor(
        &self,
        stage: Word,
        (side, plane): (usize, u32),
        (block, k_block): (u32, u32),
    ) -> SharedOperand {
        const ROW_UNITS: u32 = SharedOperand::ROW_BYTES / SharedOperand::UNIT;
        let transposed = self.spec.majors[side] == Major::Mn;
        let k_units = if transposed { self.spec.method.tile_k() * ROW_UNITS } else { ROW_UNITS };
        let plane = self.spec.plane_offset(side, plane) / SharedOperand::UNIT;
        let start = if side == 0 { stage + self.first_row * ROW_UNITS } else { stage };
        let start = start + (plane + block * BLOCK_ROWS * ROW_UNITS + k_block * k_units / K_BLOCKS);
        SharedOperand { start, transposed }
    }

    /// The warp's first row in a tile.
    pub fn warp_row(&self) -> Word {
        self.first_row + self.warp % WARPS_PER_WARPGROUP * Spec::CHUNK_ROWS
    }

    /// The address of the stage that the mainloop is at.
    pub fn stage_address(&self) -> Word {
        shared_base() + self.state.stage * self.spec.stage_bytes()
    }
}

/// The barrier at which a ping-pong consumer waits for its turn. The two have the ids 1 and 2.
fn turn_of(warpgroup: Word) -> NamedBarrier {
    NamedBarrier { id: warpgroup + 1, threads: 2 * WARPGROUP }
}
