//! The producer: one thread that issues the TMA loads which keep the pipeline full.

use super::pipeline::Pipeline;
use super::rows::masked_corner;
use super::{Level, Producer, Spec, TileScheduler};
use crate::backend::cuda::kernels::{Slot, Tile, argument};
use crate::backend::cuda::ptx::*;

/// A block prefetches this much into L2 while it waits for the kernel before it.
const PREFETCH_BYTES: u32 = 48 * 1024;

/// The coordinates at which a work item's operands start.
struct Origin {
    tile: Tile,
    corner: [Word; 2],
    k: Word,
    batch: [[Word; 2]; 2],
}

/// One box that the TMA loads.
struct TmaLoad {
    side: usize,
    map: TensorMap,
    corner: [Word; 4],
    /// The box's offset in a stage.
    offset: Word,
}

/// Prefetches the tensor maps and the first k tiles. The L2 cache is coherent, so this is harmless
/// even while the kernel before still writes the operands.
pub(crate) fn prefetch(spec: &Spec, scheduler: &TileScheduler) {
    (0..spec.block().tensor_maps).for_each(|map| TensorMap::argument(map).prefetch());
    // The narrowest tiles stream a matrix at the speed of memory, so one that starts beside the kernel
    // before would only slow that down. Groups are not known until that kernel has ended.
    let starts_early = spec.shape.cols <= 16 && spec.shape.blocks_per_sm > 1;
    if starts_early || spec.epilogue.grouping.axis.is_some() {
        return;
    }
    let origin = Origin::new(spec, scheduler, scheduler.first_item);
    // The tiles that read the same rows of an operand prefetch its k tiles in turn.
    let readers =
        [(origin.tile.col, argument!(readers_of_a)), (origin.tile.row, argument!(readers_of_b))];
    let turns = readers.map(|(index, count)| (index - index.divided_by(count) * count, count));
    for_each(Word::ZERO, (PREFETCH_BYTES / spec.stage_bytes()).max(1).into(), 1, |round| {
        for (side, (turn, count)) in turns.into_iter().enumerate() {
            let k = (round * count + turn) * spec.k_step();
            when(k.below(argument!(part_len)), || {
                let loads = origin.loads(spec, scheduler, k).into_iter();
                loads.filter(|it| it.side == side).for_each(|it| it.map.prefetch_box(it.corner));
            });
        }
    });
}

pub(crate) fn run(
    spec: &Spec,
    scheduler: &TileScheduler,
    pipeline: &Pipeline,
    producer: &Producer,
) {
    let state = pipeline.start();
    for_each(scheduler.first_item, scheduler.items.count(), scheduler.item_step, |item| {
        let origin = Origin::new(spec, scheduler, item);
        let (tile, corner) = (&origin.tile, origin.corner);
        let rows = spec.loads_rows().then(|| producer.rows(tile, corner[0], spec.shape.tile()[0]));
        let bytes = match &rows {
            Some(rows) => rows.loaded_bytes() + spec.plane_bytes(1),
            None => spec.stage_bytes().into(),
        };
        // The weights of a group with one row of tiles should not push A out of the L2 cache.
        let span = tile.span.filter(|_| spec.epilogue.grouping.has_grouped_rows());
        let is_only_reader = span.map(|it| !(it.end - it.start).above(spec.shape.tile()[0]));
        // Nor should a large A that meets only a few columns push those out.
        let is_narrow = spec.epilogue.grouping.is_plain() && spec.shape.cols <= 32;
        let streams_a = is_narrow.then(|| !argument!(n).above(spec.shape.cols));
        let load_stage = |k: Word| {
            pipeline.wait_until_empty(state);
            let full = pipeline.full(state.stage);
            let stage = shared_base() + state.stage * spec.stage_bytes();
            producer.at(Level::Stage, || {
                full.arrive_expecting(bytes);
                for TmaLoad { side, map, corner, offset } in origin.loads(spec, scheduler, k) {
                    let (target, mask) = (stage + offset, multicast_mask(spec, scheduler, side));
                    let load = || map.load(target, corner, full, mask);
                    match [streams_a, is_only_reader][side].filter(|_| mask.is_none()) {
                        Some(it) => either(it, || map.load_once(target, corner, full), load),
                        None => load(),
                    }
                }
                rows.iter().for_each(|rows| rows.load(stage, k, full));
            });
            rows.iter().for_each(|rows| rows.gather([(stage, k)].into_iter(), full));
            pipeline.advance(state);
        };
        producer.at(Level::Item, || {
            for_each(Word::ZERO, k_len(spec, tile), spec.k_step(), load_stage);
        });
    });
    // Idle multiprocessors can now prefetch for the next kernel without taking bandwidth from this one.
    let_next_kernel_start();
    if spec.shape.multicast_size() > 1 {
        // The block must stay until the others have made their last arrivals at its barriers.
        producer.at(Level::Item, || {
            for_each(Word::ZERO, spec.stages().into(), 1, |_| {
                pipeline.wait_until_empty(state);
                pipeline.advance(state);
            });
        });
    }
    producer.finish();
}

/// The length of a tile's mainloop, which is never 0. Every split-K part has the same. Beyond k or a
/// group of terms, the TMA gives zeros.
pub(super) fn k_len(spec: &Spec, tile: &Tile) -> Word {
    if !spec.epilogue.grouping.has_grouped_terms() {
        return argument!(part_len);
    }
    let (start, end) = tile.k_range();
    (end - start).max(1)
}

/// A tensor map can't have a stride of 0, so it gives a broadcast axis the length 1.
pub(crate) fn batch_position(slot: Slot, tile: &Tile) -> [Word; 2] {
    let strides = slot.batch_strides().map(|stride| stride.halves());
    let position = |index, [low, high]: [Word; 2]| (low | high).equals(0).select(0, index);
    [position(tile.inner, strides[0]), position(tile.outer, strides[1])]
}

impl Origin {
    fn new(spec: &Spec, scheduler: &TileScheduler, item: Word) -> Self {
        let tile = scheduler.locate(item);
        let has_own_k = spec.epilogue.grouping.has_grouped_terms();
        let slice = if spec.shape.slices > 1 { cluster_rank() } else { Word::ZERO };
        let in_part = || tile.part * argument!(part_len) + slice * spec.method.tile_k();
        Self {
            tile,
            corner: scheduler.corner(&spec.shape, &tile),
            k: if has_own_k { tile.k_range().0 } else { in_part() },
            batch: Slot::OPERANDS.map(|slot| batch_position(slot, &tile)),
        }
    }

    /// This block's share of the loads for one k tile, which it multicasts to the blocks that need
    /// them.
    fn loads(&self, spec: &Spec, scheduler: &TileScheduler, k: Word) -> Vec<TmaLoad> {
        let (mut loads, grouping) = (Vec::new(), spec.epilogue.grouping);
        let sides = self.batch.into_iter().enumerate().skip(spec.loads_rows().into());
        for (side, [inner, outer]) in sides {
            let ([length, rows], major) = (spec.operand_box(side), spec.majors[side]);
            let first_row = scheduler.position[1 - side] * rows;
            let (along, across) = major.orient(self.corner[side], self.k + k);
            // The gate and `up` lie in a stage as two planes would, at half the size.
            let matrices = if side == 1 { grouping.matrices() } else { 1 };
            let bytes = spec.plane_bytes(side) / matrices;
            let (panels, panel_bytes) = spec.panels(side);
            for plane in 0..spec.method.planes(side) * matrices {
                let map = TensorMap::argument(side as u32 * spec.method.planes(0) + plane);
                let start = first_row * SharedOperand::ROW_BYTES
                    + (spec.plane_offset(side, 0) + plane * bytes);
                for panel in 0..panels.div_ceil(matrices) {
                    let (mn, k) = major.orient(along + panel * length, across + first_row);
                    // The TMA is slow to fill in zeros, and rows beyond the edge may hold anything.
                    // A box that is wholly outside therefore loads the first rows instead.
                    let mn = mn.below(Slot::OPERANDS[side].rows()).select(mn, 0);
                    let (along, across) = major.orient(mn, k);
                    let offset = start + panel * panel_bytes;
                    let corner = match grouping.has_grouped_terms() {
                        true => masked_corner(along, (across, self.tile.k_range().1), rows),
                        false => [along, across, inner, outer],
                    };
                    loads.push(TmaLoad { side, map, corner, offset });
                }
            }
        }
        loads
    }
}

/// The multicast mask: the ranks of the blocks in the same row (for A) or column (for B) of the
/// cluster.
fn multicast_mask(spec: &Spec, scheduler: &TileScheduler, side: usize) -> Option<Word> {
    let rank_steps = [1, spec.shape.cluster[0]];
    let sharers = spec.shape.sharers(side);
    let first: u32 = (0..sharers).map(|index| 1 << (index * rank_steps[1 - side])).sum();
    (sharers > 1).then(|| Word::from(first) << (scheduler.position[side] * rank_steps[side]))
}
