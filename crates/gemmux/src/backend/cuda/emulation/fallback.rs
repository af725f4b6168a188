//! The fallback, which computes a tile again from the f32 operands with IEEE arithmetic.
//!
//! It is the multistage kernel's code, as the launch's second job, on the same threads. So the host
//! never waits to learn whether a tile needs it.

use super::record::{ALWAYS_FALLS_BACK, RECORD_BYTES};
use crate::backend::cuda::kernels::pipelined::{Spec, TileThreads, accumulate};
use crate::backend::cuda::kernels::wgmma::{self, Consumer};
use crate::backend::cuda::kernels::{Epilogue, Fragment, Slot, Tile, argument, in_second_job};
use crate::backend::cuda::ptx::*;

/// The named barriers below this one belong to the block and to the consumers' turns.
const FIRST_BARRIER: u32 = 3;

/// A look at the records delays the start, which only a block with this many terms can afford.
const MIN_TERMS_FOR_SAMPLING: u32 = 4096;

/// Whether the emulation is worth running. It is not if half of a sample of an operand's rows always
/// fall back, as in a permutation matrix. Every warp takes the same sample.
pub(super) fn is_worth_trying(spec: &wgmma::Spec) -> Pred {
    let clusters = blocks() / spec.shape.cluster_size();
    let terms = Real::from_count(Tile::items()) * Real::from_count(argument!(part_len));
    let is_long = !terms.below(Real::from_count(clusters * MIN_TERMS_FOR_SAMPLING));
    let most_special = Word::ZERO.variable();
    when(is_long, || {
        let spread = |count: Word| count.high_product(lane() << 27);
        let tile = Tile::locate(spread(Tile::items()));
        let slots =
            [Slot::RecordsOfA, Slot::RecordsOfB].into_iter().zip(Slot::OPERANDS).enumerate();
        let statuses = slots.filter(|&(side, _)| spec.method.planes(side) > 1).map(
            |(_, (records, operand))| {
                let record =
                    records.origin_of_part(&tile).element(spread(operand.rows()), RECORD_BYTES);
                load(record, RECORD_BYTES, Pred::ALWAYS)[1]
            },
        );
        for status in Vec::from_iter(statuses) {
            most_special.set(most_special.max(lanes_with(!status.below(ALWAYS_FALLS_BACK))));
        }
    });
    uniform(most_special).below(WARP / 2)
}

/// Multiplies and stores one tile. No thread may still be using the shared memory of `threads`.
pub(super) fn recompute_tile(spec: &Spec, place: (Tile, [Word; 2]), threads: TileThreads) {
    assert_eq!(spec.shape.threads(), threads.barrier.threads, "the fallback needs other threads");
    in_second_job(|| {
        let (_, sums) = accumulate(spec, place, threads, Spec::multiplier, || ());
        write_in_a_loop(
            &Epilogue::new(spec.epilogue, &place.0),
            &sums,
            1 + usize::from(spec.epilogue.outer.is_some()),
        );
    });
}

/// As [`Epilogue::write`], in a loop that takes `step` rows at a time, which is slower but much quicker
/// to compile. Registers can't be indexed, so each iteration moves the rows up.
fn write_in_a_loop(epilogue: &Epilogue, sums: &Fragment, step: usize) {
    let rows: Vec<_> = sums.rows.iter().map(|&row| (sums.row + row).variable()).collect();
    let variables = |row: &Vec<Real>| row.iter().map(|value| value.variable()).collect();
    let values: Vec<Vec<_>> = sums.values.iter().map(variables).collect();
    let offsets = sums.rows[..step].iter().map(|row| row - sums.rows[0]).collect();
    let top =
        Fragment { row: rows[0], rows: offsets, values: values[..step].into(), ..sums.clone() };
    for_each(Word::ZERO, (rows.len() as u32).into(), step as u32, |_| {
        epilogue.write(&top);
        for next in step..rows.len() {
            rows[next - step].set(rows[next]);
            values[next - step].iter().zip(&values[next]).for_each(|(to, &from)| to.set(from));
        }
    });
}

/// The flags, in the workspace, of the tiles that one `wgmma` consumer leaves to the fallback. The
/// fallback needs the pipeline's shared memory, so it runs after the consumer's last tile.
pub(super) struct FallbackFlags<'a>(pub &'a Consumer<'a>);

impl FallbackFlags<'_> {
    /// A barrier for the consumer's own threads.
    pub fn barrier(&self) -> NamedBarrier {
        NamedBarrier { id: self.0.warpgroup + FIRST_BARRIER, threads: WARPGROUP }
    }

    /// Where the consumer's share of a tile starts in C.
    fn corner(&self, tile: &Tile) -> [Word; 2] {
        let shape = &self.0.spec.shape;
        let [row, col] = self.0.scheduler.corner(shape, tile);
        [row + shape.first_row_of(self.0.warpgroup), col]
    }

    /// The address of a tile's flag, and whether it has one: a share may lie wholly outside C.
    fn flag_of(&self, tile: &Tile) -> (Long, Pred) {
        let (shape, [row, col]) = (&self.0.spec.shape, self.corner(tile));
        let flags = Slot::Auxiliary.origin_of_part(tile);
        let flag = Slot::Auxiliary.at(flags, row / shape.consumer_rows, col / shape.cols);
        (flag, row.below(argument!(m)) & col.below(argument!(n)))
    }

    pub fn set(&self, tile: &Tile, needs_fallback: Pred) {
        let ((flag, is_inside), value) = (self.flag_of(tile), needs_fallback.select(1, 0));
        store(flag, 4, &[value], is_inside & (thread() % WARPGROUP).equals(0));
        self.0.has_deferred.set(self.0.has_deferred | value);
    }

    /// With `takes_all`, the flags were never written.
    pub fn recompute_flagged_tiles(&self, fallback: &Spec, takes_all: Pred) {
        let Consumer { spec, scheduler, warpgroup, has_deferred, .. } = *self.0;
        let (shape, bytes) = (&spec.shape, fallback.block().shared_bytes);
        assert!(shape.consumers * bytes <= spec.buffers_offset(), "the stages are too small");
        // Once all consumers are here, every load into the stages has landed and been read.
        let id = (FIRST_BARRIER + shape.consumers).into();
        NamedBarrier { id, threads: shape.consumers * WARPGROUP }.wait();
        when(has_deferred.above(0) | takes_all, || {
            let shared = shared_base() + warpgroup * bytes;
            let threads = TileThreads { shared, barrier: self.barrier() };
            let (first_item, item_step) = scheduler.items_of(shape, warpgroup);
            for_each(first_item, Tile::items(), item_step, |item| {
                let tile = Tile::locate_in_triangle(item);
                let (flag, is_inside) = self.flag_of(&tile);
                let is_flagged = load(flag, 4, is_inside & !takes_all)[0].above(0);
                let ([row, col], piece) = (self.corner(&tile), fallback.shape.tile[1]);
                let recompute = |offset: Word| {
                    // This barrier also waits for the threads that still read the previous tile.
                    let is_set = threads.barrier.any(is_flagged | (takes_all & is_inside));
                    when(is_set, || recompute_tile(fallback, (tile, [row, col + offset]), threads));
                };
                match piece == shape.cols {
                    true => recompute(Word::ZERO),
                    false => for_each(Word::ZERO, shape.cols.into(), piece, recompute),
                }
            });
        });
    }
}
