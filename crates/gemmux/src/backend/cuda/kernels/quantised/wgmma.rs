//! The persistent, warp-specialised kernel for quantised weights, on compute capability 9.0.
//!
//! A producer thread has the TMA bring the weights, as they are stored, and the activations into a
//! pipeline of [stages](super::stage). Each consumer warp decodes its tiles into the registers of a
//! `wgmma`, whose other operand is the activations. So the weights are on the instruction's side
//! that has 64 rows, and the number of activations may be as low as 8.

use gemmux_quantised::TILE_ROWS;

use super::codes::Decoder;
use super::reduce::{Pieces, reduce};
use super::rows::Rows;
use super::stage::TmaLoad;
use super::step::{Step, Stored};
use super::{Shape, Spec, Stage, coded, unit_range};
use crate::backend::cuda::kernels::wgmma::{Level, Pipeline, PipelineState, Producer};
use crate::backend::cuda::kernels::{Epilogue, Fragment, Items, Tile};
use crate::backend::cuda::ptx::*;
use crate::format::Float;

/// A thread finishes this many pieces at once, which keeps their loads in flight together.
const PIECES_TOGETHER: usize = 8;

/// A multiprocessor's four schedulers each have this many registers for each lane.
const SCHEDULER_REGISTERS: u32 = 512;

/// The registers that a consumer needs: its accumulators, its fragments and the rest.
fn needed_registers(spec: &Spec) -> u32 {
    let (shape, tiles) = (&spec.shape, spec.shape.tiles / spec.shape.warps);
    let fragments = match spec.types() {
        WgmmaTypes::Halves(_) if spec.promotes() => 32,
        WgmmaTypes::Halves(_) if shape.units > 2 && spec.encoding.codes.bits() > 4 => 48 * tiles,
        WgmmaTypes::Halves(_) => 24 * tiles,
        // The compiler delays a promotion by single scales, and so keeps more.
        WgmmaTypes::Fp8(_) if spec.has_grouped_scales() && !spec.stages_activation_scales() => 48,
        WgmmaTypes::Int8 | WgmmaTypes::Fp8(_) => 24,
    };
    shape.rows / 2 * (tiles + u32::from(spec.promotes())) + fragments + 24
}

/// The registers of each thread, if the producer is one warp with as many as the consumers.
fn even_registers(shape: &Shape) -> u32 {
    SCHEDULER_REGISTERS / ((shape.warps + 1) * shape.blocks_per_sm).div_ceil(4) / 8 * 8
}

/// The registers of each producer thread and each consumer thread, where an even share would leave
/// the consumers too few.
fn registers(spec: &Spec) -> Option<(u32, u32)> {
    let grouping = spec.epilogue.grouping;
    let is_tight = needed_registers(spec) > even_registers(&spec.shape) || grouping.axis.is_some();
    let can_share = (spec.shape.warps, spec.shape.blocks_per_sm) == (8, 1);
    (is_tight && can_share).then(|| Producer::registers(grouping))
}

fn producers(spec: &Spec) -> u32 {
    if registers(spec).is_some() { WARPGROUP } else { WARP }
}

impl Spec {
    /// A tile multiplies a multiple of this many rows. With groups, it has a mainloop for each quarter,
    /// if there are registers for what the compiler hoists out of them.
    pub fn row_step(&self) -> u32 {
        let has_room = registers(self).is_some_and(|it| needed_registers(self) + 40 <= it.1);
        self.shape.rows / if has_room && self.epilogue.grouping.has_grouped_rows() { 4 } else { 1 }
    }

    pub fn has_registers(&self) -> bool {
        let most_gathered = if registers(self).is_some() { 8 } else { 16 };
        let gathered = Producer::rows_per_thread(self.shape.rows, producers(self));
        needed_registers(self) <= registers(self).map_or(even_registers(&self.shape), |it| it.1)
            && (gathered <= most_gathered || !self.epilogue.grouping.gathers)
    }
}

pub(super) fn block_of(spec: &Spec) -> Block {
    let (shape, stage) = (&spec.shape, Stage(*spec));
    Block {
        threads: shape.warps * WARP + producers(spec),
        shared_bytes: stage.barriers_offset() + 2 * stage.count() * Barrier::BYTES,
        blocks_per_sm: shape.blocks_per_sm,
        cluster: shape.cluster,
        tensor_maps: stage.tensor_maps(),
    }
}

/// What the producer and the consumers share.
struct Kernel<'a> {
    spec: &'a Spec,
    stage: Stage,
    pipeline: Pipeline,
    warp: Word,
    /// The block's index in its cluster.
    rank: Word,
    items: Items,
}

pub(super) fn generate(spec: &Spec) {
    let (shape, stage) = (&spec.shape, Stage(*spec));
    let grouping = spec.epilogue.grouping;
    let arrivals = [Producer::arrivals(grouping, producers(spec)), shape.warps];
    let pipeline = Pipeline::of_block(stage.count(), arrivals, stage.barriers_offset());
    let rank = if shape.cluster > 1 { cluster_rank() } else { Word::ZERO };
    let mut kernel = Kernel { spec, stage, pipeline, warp: warp(), rank, items: Items::PLAIN };
    kernel.pipeline.initialize();
    sync_block();
    when(kernel.warp.equals(shape.warps), || when(elect_one(), || kernel.load_first_weights()));
    wait_for_earlier_kernels();
    let_next_kernel_start();
    kernel.items = Items::new(&spec.epilogue, shape.rows, block_of(spec).threads);

    let consume = || {
        registers(spec).inspect(|&(_, consumer)| claim_registers(consumer));
        kernel.consume();
    };
    let produce = || {
        registers(spec).inspect(|&(producer, _)| release_registers(producer));
        let producer = Producer::new(grouping, producers(spec), kernel.warp.equals(shape.warps));
        producer.at(Level::Kernel, || kernel.produce(&producer));
        // The consumers meet twice to add up their sums.
        (0..2).filter(|_| shape.cluster > 1).for_each(|_| sync_cluster_memory());
    };
    either(kernel.warp.below(shape.warps), consume, produce);
}

impl Kernel<'_> {
    /// The block's part of an item's k, in units.
    fn unit_range(&self, tile: &Tile) -> (Word, Word) {
        let (shape, (start, end)) = (&self.spec.shape, unit_range(tile));
        let stages = (end - start + (shape.units - 1)) / shape.units;
        let boundary = |rank: Word| start + stages * rank / shape.cluster * shape.units;
        (boundary(self.rank), boundary(self.rank + 1))
    }

    /// A cluster has only one item, because its reduction overwrites the stages.
    fn for_each_item(&self, body: impl FnOnce(Tile)) {
        match self.spec.shape.cluster {
            1 => for_each(block(), self.items.count(), blocks(), |item| {
                body(self.items.locate(item, Tile::locate));
            }),
            size => body(Tile::locate(block() / size)),
        }
    }

    /// The block's first item, and the units of it that fit the empty pipeline. Groups are not known
    /// this early.
    fn first_stages(&self) -> Option<(Tile, Word, Word)> {
        self.spec.epilogue.grouping.axis.is_none().then(|| {
            let tile = Tile::locate(block() / self.spec.shape.cluster);
            let (start, end) = self.unit_range(&tile);
            (tile, start, end.min(start + self.stage.count() * self.spec.shape.units))
        })
    }

    fn load(&self, loads: Vec<TmaLoad>, stage: Word) {
        let (target, full) = (self.stage.address(stage), self.pipeline.full(stage));
        for TmaLoad { map, corner, offset } in loads {
            TensorMap::argument(map).load(target + offset, corner, full, None);
        }
    }

    /// Starts to load an empty stage's weights, and says how many `bytes` will fill it.
    fn load_weights(&self, stage: Word, (tile, unit): (&Tile, Word), bytes: Word) {
        self.pipeline.full(stage).arrive_expecting(bytes);
        self.load(self.stage.weight_loads(tile, unit), stage);
    }

    /// No kernel ever writes quantised weights, so this need not wait for the one before.
    fn load_first_weights(&self) {
        (0..self.stage.tensor_maps()).for_each(|map| TensorMap::argument(map).prefetch());
        let Some((tile, start, end)) = self.first_stages() else { return };
        let state = self.pipeline.start();
        for_each(start, end, self.spec.shape.units, |unit| {
            self.load_weights(state.stage, (&tile, unit), self.stage.loaded_bytes(None));
            self.pipeline.advance(state);
        });
    }

    fn produce(&self, producer: &Producer) {
        let Some((.., loaded_end)) = self.first_stages() else {
            return self.produce_groups(producer);
        };
        let (state, loaded_end) = (self.pipeline.start(), loaded_end.variable());
        self.for_each_item(|tile| {
            let (start, end) = self.unit_range(&tile);
            for_each(start, end, self.spec.shape.units, |unit| {
                when(!unit.below(loaded_end), || {
                    self.pipeline.wait_until_empty(state);
                    self.load_weights(state.stage, (&tile, unit), self.stage.loaded_bytes(None));
                });
                self.load(self.stage.activation_loads(&tile, unit), state.stage);
                self.pipeline.advance(state);
            });
            loaded_end.set(0);
        });
    }

    fn produce_groups(&self, producer: &Producer) {
        let (Self { stage, pipeline, .. }, shape) = (self, &self.spec.shape);
        let state = pipeline.start();
        self.for_each_item(|tile| {
            let rows = producer.rows(&tile, tile.row_at(tile.row * shape.rows), shape.rows);
            let (bytes, (start, end)) = (stage.loaded_bytes(Some(&rows)), self.unit_range(&tile));
            let load_stage = |unit: Word| {
                pipeline.wait_until_empty(state);
                let (target, full) = (stage.address(state.stage), pipeline.full(state.stage));
                let boxes = stage.activation_loads(&tile, unit).into_iter();
                let boxes = Vec::from_iter(boxes.map(|it| (target + it.offset, it.corner[0])));
                producer.at(Level::Stage, || {
                    self.load_weights(state.stage, (&tile, unit), bytes);
                    boxes.iter().for_each(|&(target, k)| rows.load(target, k, full));
                });
                rows.gather(boxes.into_iter(), full);
                pipeline.advance(state);
            };
            producer.at(Level::Item, || for_each(start, end, shape.units, load_stage));
        });
        producer.finish();
    }

    /// The warp's tiles, among those of the block. It has the same ones of the gate and of `up`.
    fn tiles(&self) -> Vec<Word> {
        let (Shape { tiles, warps, .. }, each) = (self.spec.shape, self.spec.tiles_of_c());
        let count = each / warps;
        let own = |first: u32| (0..count).map(move |nth| self.warp * count + (first + nth));
        (0..tiles).step_by(each as usize).flat_map(own).collect()
    }

    fn consume(&self) {
        let (spec, state) = (self.spec, self.pipeline.start());
        let (rows, step) = (spec.shape.rows, spec.row_step());
        let decoder = Decoder::new(spec.encoding.codes);
        self.for_each_item(|tile| {
            let run = |rows: u32| {
                let zeros = |_| (0..rows / 2).map(|_| Real::constant(Float::F32, 0.0));
                let sums = Vec::from_iter(self.tiles().into_iter().map(zeros).map(Vec::from_iter));
                self.mainloop(&tile, (state, decoder), &sums);
                self.finish(&tile, &sums);
            };
            if step == rows {
                return run(rows);
            }
            let needed = (tile.end_row() - tile.row_at(tile.row * rows)).min(rows);
            let steps = uniform((needed + (step - 1)) / step);
            (1..=rows / step).for_each(|count| when(steps.equals(count), || run(count * step)));
        });
    }

    fn mainloop(
        &self,
        tile: &Tile,
        (state, decoder): (PipelineState, Decoder),
        sums: &[Vec<Real>],
    ) {
        let Self { spec, stage, pipeline, .. } = self;
        let (encoding, units) = (spec.encoding, spec.shape.units);
        let step =
            Step { first_unit: Word::ZERO, units, order: spec.order(units), decoder, encoding };
        let ((start, end), previous) = (self.unit_range(tile), Word::ZERO.variable());
        for_each(start, end, units, |unit| {
            pipeline.wait_until_full(state);
            let of_tile = |nth| Weights::load(spec, step, stage.rows(state.stage, nth));
            let weights = Vec::from_iter(self.tiles().into_iter().map(of_tile));
            if spec.promotes() {
                self.multiply_and_promote(state.stage, &weights, sums);
                if spec.has_grouped_scales() {
                    // No `wgmma` has waited for the loads of the scales, so a fence must.
                    publish_shared_writes();
                    sync_warp();
                }
                pipeline.release(state.stage, Pred::ALWAYS);
            } else {
                let release = || pipeline.release(previous, unit.above(start));
                self.multiply(state.stage, &weights, sums, release);
                previous.set(state.stage);
            }
            pipeline.advance(state);
        });
        if !spec.promotes() {
            wgmma_wait(0);
            pipeline.release(previous, end.above(start));
        }
    }

    /// Decodes each unit while the one before it is multiplied. The previous stage is no longer read
    /// once the first unit has been started.
    fn multiply(&self, stage: Word, weights: &[Weights], sums: &[Vec<Real>], release: impl Fn()) {
        for unit in 0..self.spec.shape.units {
            let fragments = Vec::from_iter(weights.iter().map(|it| it.fragments(self.spec, unit)));
            wgmma_fence();
            for (fragments, sums) in fragments.into_iter().zip(sums) {
                self.start_unit(stage, unit, fragments, sums, true);
            }
            wgmma_commit();
            wgmma_wait(1);
            if unit == 0 {
                release();
            }
        }
    }

    /// Sums each tile's stage apart, and adds that to its total in f32. The other warpgroup keeps the
    /// tensor cores busy meanwhile.
    fn multiply_and_promote(&self, stage: Word, weights: &[Weights], totals: &[Vec<Real>]) {
        for (weights, totals) in weights.iter().zip(totals) {
            let units = 0..self.spec.shape.units;
            let fragments = Vec::from_iter(units.map(|unit| weights.fragments(self.spec, unit)));
            let sums = Vec::from_iter(totals.iter().map(|_| Real::undefined(Float::F32)));
            wgmma_fence();
            for (unit, fragments) in (0..).zip(fragments) {
                self.start_unit(stage, unit, fragments, &sums, unit > 0);
            }
            wgmma_commit();
            wgmma_wait(0);
            let scales = self.stage.address(stage) + self.stage.activation_scales_offset();
            coded::promote(self.spec, (&weights.rows, scales), &sums, totals);
        }
    }

    fn start_unit(&self, stage: Word, unit: u32, of: Vec<[Word; 4]>, sums: &[Real], adds: bool) {
        let first = unit * of.len() as u32;
        for (nth, fragment) in (first..).zip(of) {
            let start = self.stage.activations(stage, nth);
            let operands = (fragment, SharedOperand { start, transposed: false });
            wgmma_from_registers(self.spec.types(), sums, operands, adds || nth > first);
        }
    }

    fn finish(&self, tile: &Tile, sums: &[Vec<Real>]) {
        let (spec, shape) = (self.spec, &self.spec.shape);
        let write =
            |sums| Epilogue::new(spec.epilogue, tile).write(&coded::scaled(spec, tile, sums));
        let pieces = |sums: &[Real]| Vec::from_iter(sums.chunks(4).map(Pieces::values_of_mma));
        if shape.cluster > 1 {
            // Every block must be done with its stages before the sums overwrite them.
            sync_cluster_memory();
            let per_tile = Pieces::new(shape).per_tile;
            let own = self.tiles().into_iter().zip(sums).flat_map(|(nth, sums)| {
                (0..).map(move |piece: u32| nth * per_tile + piece).zip(pieces(sums))
            });
            return reduce(spec, tile, self.rank, own, write);
        }
        let count = (spec.tiles_of_c() / shape.warps) as usize;
        for (index, nth) in self.tiles().into_iter().enumerate().take(count) {
            let together = 4 * PIECES_TOGETHER;
            for first in (0..sums[index].len()).step_by(together) {
                let fragment = |sums: &Vec<Real>| {
                    let pieces = pieces(&sums[first..sums.len().min(first + together)]);
                    Fragment {
                        row: tile.row_at(tile.row * shape.rows + lane() % 4 * 2 + 2 * first as u32),
                        col: (tile.col * spec.tiles_of_c() + nth) * TILE_ROWS as u32
                            + lane() / 4 * 2,
                        rows: (0..pieces.len() as u32)
                            .flat_map(|it| [8 * it, 8 * it + 1])
                            .collect(),
                        cols: vec![0, 1],
                        values: pieces.concat().chunks(2).map(<[_]>::to_vec).collect(),
                    }
                };
                let matrices = sums[index..].iter().step_by(count).map(fragment);
                write(matrices.reduce(Fragment::with_up).expect("there is a B"));
            }
        }
    }
}

/// One tile's part of a stage.
struct Weights {
    rows: Rows,
    /// The bits to decode, unless the tensor cores take the codes themselves.
    stored: Option<(Step, Stored)>,
}

impl Weights {
    fn load(spec: &Spec, step: Step, rows: Rows) -> Self {
        let is_decoded = matches!(spec.types(), WgmmaTypes::Halves(_));
        Self { rows, stored: is_decoded.then(|| (step, step.load_weights(rows))) }
    }

    /// The registers of each `wgmma` in a unit.
    fn fragments(&self, spec: &Spec, unit: u32) -> Vec<[Word; 4]> {
        let halves = 2 * unit as usize..2 * unit as usize + 2;
        match &self.stored {
            Some((step, stored)) => halves.map(|half| spec.fragment(step, stored, half)).collect(),
            None => vec![coded::fragment(spec, &self.rows, unit)],
        }
    }
}
