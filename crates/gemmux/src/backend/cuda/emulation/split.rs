//! The kernel that splits an f32 operand into its two f16 planes, and writes each row's record.
//!
//! A is the operand, and C holds the planes. A block takes a strip of rows over one split-K part.
//! It reads the strip once to find each row's largest value, and again to convert it. If there are
//! too few strips to fill the GPU, k is cut into n pieces: one launch then measures each piece, and
//! a second one combines the results and converts.

use super::LOW_SCALE;
use super::record::*;
use crate::backend::cuda::kernels::{Access, Major, Run, Slot, Tile, argument};
use crate::backend::cuda::ptx::*;
use crate::format::Float;

const THREADS: u32 = 256;
/// The vectors that a thread loads at once.
const VECTORS: u32 = 4;
const STATISTICS_BYTES: u32 = 16;
const MAGNITUDE_BITS: u32 = 0x7fff_ffff;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pass {
    Measure,
    Split,
    Both,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Spec {
    pub access: Access,
    /// The number of threads along the operand's major axis.
    pub threads_along: u32,
    pub pass: Pass,
}

impl Spec {
    /// The elements in one vector.
    pub const VECTOR: u32 = 4;

    pub fn block(&self) -> Block {
        Block::plain(THREADS, self.rows() * STATISTICS_BYTES, 4)
    }

    /// The rows and the k that the block covers with one vector for each thread.
    fn sweep(&self) -> (u32, u32) {
        self.access.major.orient(self.threads_along * Self::VECTOR, THREADS / self.threads_along)
    }

    pub fn rows(&self) -> u32 {
        self.sweep().0
    }

    pub fn tile_k(&self) -> u32 {
        self.sweep().1 * VECTORS
    }
}

/// A thread's share of a block's strip.
struct Strip<'a> {
    spec: &'a Spec,
    tile: Tile,
    /// The thread's first row in the strip, and the same row in the operand.
    local_row: Word,
    row: Word,
    first_k: Word,
}

pub(crate) fn generate(spec: &Spec, block: Word) {
    let tile = Tile::locate(block);
    let (along, across) =
        (thread() % spec.threads_along * Spec::VECTOR, thread() / spec.threads_along);
    let (local_row, first_k) = spec.access.major.orient(along, across);
    let first_row = tile.row * spec.rows();
    let strip = Strip { spec, tile, local_row, row: first_row + local_row, first_k };

    // The block's first threads also keep the statistics and the record of one row each.
    let (own_row, row) = (thread() % spec.rows(), first_row + thread() % spec.rows());
    let (is_first, is_inside) = (thread().below(spec.rows()), row.below(argument!(m)));
    let owns_record = is_first & is_inside & tile.col.equals(0);
    let record = Slot::RecordsOfA.origin_of_part(&tile).element(row, RECORD_BYTES);
    let partials = Slot::Auxiliary.origin_of_part(&tile).element(row, RECORD_BYTES);
    let partial = |piece| partials.step(piece, Slot::Auxiliary.col_stride());
    let zeros = [Word::ZERO.variable(); 4];
    store(statistics(own_row), STATISTICS_BYTES, &zeros, is_first);
    sync_block();
    wait_for_earlier_kernels();
    let_next_kernel_start();

    if spec.pass == Pass::Split {
        for_each(thread() / spec.rows(), argument!(n), THREADS / spec.rows(), |piece| {
            let found = load(partial(piece), RECORD_BYTES, is_inside);
            report(own_row, found[0], found[1]);
        });
    } else {
        store(record, RECORD_BYTES, &zeros[..2], owns_record);
        strip.measure();
    }
    sync_block();
    let found = load(statistics(own_row), RECORD_BYTES, Pred::ALWAYS);
    if spec.pass == Pass::Measure {
        store(partial(tile.col), RECORD_BYTES, &found, is_first & is_inside);
    } else {
        when(owns_record, || write_record(record, found[0], found[1]));
        strip.convert();
        sync_block();
        let underflows = load(underflow_count(own_row), 4, is_first)[0];
        when(underflows.above(0), || add_underflows(record, found[0], underflows));
    }
}

/// The shared address of a row's statistics: the bits of its largest magnitude, and the number of
/// its nonzero values.
fn statistics(local_row: Word) -> Word {
    shared_base() + local_row * STATISTICS_BYTES
}

/// Underflows are counted in shared memory first, because atomics on one record would contend.
fn underflow_count(local_row: Word) -> Word {
    statistics(local_row) + RECORD_BYTES
}

fn report(local_row: Word, largest: Word, nonzeros: Word) {
    atomic_max(statistics(local_row), largest);
    atomic_add(statistics(local_row) + 4, nonzeros, Pred::ALWAYS);
}

fn write_record(record: Long, largest: Word, nonzeros: Word) {
    let status = record.element(1, 4);
    store(record, 4, &[recorded_exponent(largest)], Pred::ALWAYS);
    atomic_add(status, nonzeros.min(1), Pred::ALWAYS);
    when(is_special(largest, nonzeros), || atomic_max(status, ALWAYS_FALLS_BACK.into()));
}

fn add_underflows(record: Long, largest: Word, count: Word) {
    let status = record.element(1, 4);
    atomic_add(status, count, Pred::ALWAYS);
    let are_fractions = recorded_exponent(largest).below(INTEGER_UNDERFLOW_EXPONENT);
    atomic_max(status, are_fractions.select(0, ALWAYS_FALLS_BACK));
}

/// The high and the low plane of scaled values, as memory holds them.
pub(super) fn planes_of(scaled: &[Real]) -> [Vec<Word>; 2] {
    let high = pack(Float::F16, scaled);
    let rest = |(&value, high): (&Real, Real)| (value - high) * LOW_SCALE;
    let low =
        Vec::from_iter(scaled.iter().zip(unpack(Float::F16, &high, scaled.len() as u32)).map(rest));
    [high, pack(Float::F16, &low)]
}

impl Strip<'_> {
    fn row_count(&self) -> u32 {
        if self.spec.access.major == Major::Mn { Spec::VECTOR } else { 1 }
    }

    fn counters(&self) -> Vec<Word> {
        (0..self.row_count()).map(|_| Word::ZERO.variable()).collect()
    }

    /// The block's range of k, which is empty for a piece beyond the end.
    fn k_range(&self) -> (Word, Word) {
        let (start, end) = self.tile.k_range();
        if self.spec.pass == Pass::Both {
            return (start, end);
        }
        let step = self.spec.tile_k();
        let len = argument!(part_len).div_ceil(argument!(n) * step) * step;
        let start = start + self.tile.col * len;
        (start, end.min(start + len))
    }

    /// Calls `visit` with each of the thread's vectors, its k, and whether to store it. The planes
    /// are padded with zeros up to a multiple of 16 bytes.
    fn for_each_vector(&self, is_backwards: bool, visit: impl Fn(&[Word], Word, Pred)) {
        let (access, (start, end)) = (self.spec.access, self.k_range());
        let run = Run { element_bytes: 4, width: access.width, stride: access.strides(Slot::A).0 };
        let rows = Slot::A.origin(&self.tile).step(self.row, Slot::A.row_stride());
        let padded = |end: Word| (end + 7) & !7;
        let loop_end = if access.major == Major::K { padded(end) } else { end };
        let step = self.spec.tile_k();
        let last_step = is_backwards.then(|| start + (loop_end - start - 1) / step * step);
        for_each(start, loop_end, step, |forwards| {
            let k = last_step.map_or(forwards, |last| last - (forwards - start)) + self.first_k;
            let load_vector = |index: u32| {
                let k = k + index * self.spec.sweep().1;
                let (along, across) = access.major.orient((self.row, argument!(m)), (k, end));
                let is_inside = across.0.below(across.1);
                let first = rows.step(k, Slot::A.col_stride());
                let values = run.load(first, Spec::VECTOR, is_inside.select(along.1 - along.0, 0));
                (values, k, is_inside & along.0.below(padded(along.1)))
            };
            for (values, k, is_stored) in (0..VECTORS).map(load_vector).collect::<Vec<_>>() {
                visit(&values, k, is_stored);
            }
        });
    }

    fn measure(&self) {
        let (largest, nonzeros) = (self.counters(), self.counters());
        self.for_each_vector(false, |values, _, _| {
            for (&value, (&largest, &nonzeros)) in
                values.iter().zip(largest.iter().zip(&nonzeros).cycle())
            {
                let magnitude = value & MAGNITUDE_BITS;
                largest.set(largest.max(magnitude));
                nonzeros.set(nonzeros + magnitude.min(1));
            }
        });
        for (index, (&largest, &nonzeros)) in (0..).zip(largest.iter().zip(&nonzeros)) {
            report(self.local_row + index, largest, nonzeros);
        }
    }

    fn convert(&self) {
        let scale = |index| {
            let largest = load(statistics(self.local_row + index), 4, Pred::ALWAYS)[0];
            scale_of(recorded_exponent(largest))
        };
        let (scales, underflows): (Vec<_>, _) =
            ((0..self.row_count()).map(scale).collect(), self.counters());
        let rows = Slot::C.origin(&self.tile).step(self.row, Slot::C.row_stride());

        // The conversion goes backwards, because the end of the strip is likeliest to be cached.
        self.for_each_vector(self.spec.pass == Pass::Both, |values, k, is_stored| {
            let mut scaled = Vec::new();
            for (&bits, (&scale, &count)) in
                values.iter().zip(scales.iter().zip(&underflows).cycle())
            {
                let value = Real::Single(bits) * scale;
                let underflows =
                    value.abs().below(UNDERFLOW_THRESHOLD) & (bits & MAGNITUDE_BITS).above(0);
                count.set(count + underflows.select(1, 0));
                scaled.push(value);
            }
            let [high, low] = planes_of(&scaled);
            let place = rows.step(k, Slot::C.col_stride());
            store(place, 2 * Spec::VECTOR, &high, is_stored);
            let place = place.step(1, Slot::C.part_stride());
            store(place, 2 * Spec::VECTOR, &low, is_stored);
        });

        for (index, &underflows) in (0..).zip(&underflows) {
            atomic_add(underflow_count(self.local_row + index), underflows, underflows.above(0));
        }
    }
}
