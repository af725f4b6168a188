//! Cutting a product into tiles whose panels stream through a device's memory.
//!
//! The device has a few slots for each operand's panels, and a new panel takes the oldest slot.

use std::iter;

use arrayvec::ArrayVec;

use crate::problem::{K_AXIS, M_AXIS, N_AXIS, Role};
use crate::rewrite::{Copies, Tiles};
use crate::tensor::{AXES, Region, Sizes};

/// With more tiles than this, copies overlap no better with kernels, and the kernels get slower.
const MAX_TILES_FOR_OVERLAP: f64 = 16.0;

/// Each tile has a fixed cost, and the copies that no kernel hides shrink with their number. So the best
/// number grows as the root of the size.
const MEBIBYTES_PER_TILE_SQUARED: f64 = 12.0;

/// Overlap is not worth a shorter side: copies would move short runs, and kernels lose their reuse.
const MIN_SIDE_FOR_OVERLAP: usize = 256;

/// A product can be interrupted only between two tiles.
const MAX_TILE_SECONDS: f64 = 0.06;

/// Spare slots are filled or drained while a kernel uses the others.
const SPARE_SLOTS: usize = 3;
const SPARE_SLOTS_WHEN_SHORT: usize = 1;

/// One of the nested loops over the tiles.
#[derive(Clone, Copy, Debug)]
struct Loop {
    axis: usize,
    count: usize,
    /// How many tiles one iteration advances along the axis.
    step: usize,
}

#[derive(Clone, Debug)]
pub(super) struct Tiling {
    pub tiles: Tiles,
    /// The loops over the tiles, the innermost first: k, a band of the smaller operand's panels,
    /// the other operand's panels, the bands, and the batch.
    loops: ArrayVec<Loop, { AXES + 1 }>,
    /// The number of slots for each [`Role`].
    pub slots: [usize; 4],
    pub panel_bytes: [usize; 4],
    /// For each role, how many times an element is uploaded.
    pub uploads: [usize; 4],
    /// See [`Copies::sums_bytes`].
    pub sums_bytes: usize,
}

/// How long an operand's panels stay on the device to be used again.
#[derive(Clone, Copy)]
enum Reuse {
    Everywhere,
    /// The panels stay while a band of this many is in use.
    InBands(usize),
    Nowhere,
}

/// The memory that a tiling may take.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    pub bytes: usize,
    pub largest_buffer_bytes: usize,
}

/// The predictions that choosing a tiling needs.
pub(super) trait TileCosts {
    fn workspace_bytes(&self, tile: Sizes) -> Option<usize>;
    fn tile_seconds(&self, tile: Sizes) -> f64;
    fn seconds(&self, tiling: &Tiling) -> f64;
}

impl Tiling {
    fn new(copies: &Copies, tile: Sizes, reuse: Reuse) -> Self {
        let (space, whole) = (&copies.space, copies.space.region());
        let (counts, bytes) = (whole.counts(&tile), copies.bytes());
        let is_a_smaller = bytes[Role::A as usize] <= bytes[Role::B as usize];
        let (kept, passing) = if is_a_smaller { (M_AXIS, N_AXIS) } else { (N_AXIS, M_AXIS) };
        let (band, reach, spare) = match reuse {
            Reuse::Everywhere => (counts[kept], usize::MAX, SPARE_SLOTS),
            Reuse::InBands(band) => (band, 3, SPARE_SLOTS_WHEN_SHORT),
            Reuse::Nowhere => (1, 1, SPARE_SLOTS_WHEN_SHORT),
        };
        let all_of = |axis| Loop { axis, count: counts[axis], step: 1 };
        let within_band = Loop { axis: kept, count: band, step: 1 };
        let bands = Loop { axis: kept, count: counts[kept].div_ceil(band), step: band };
        let loops: ArrayVec<_, _> = [all_of(K_AXIS), within_band, all_of(passing), bands]
            .into_iter()
            .chain((M_AXIS + 1..AXES).map(all_of))
            .collect();

        let (mut slots, mut uploads) = ([0; 4], [0; 4]);
        for role in Role::ALL.into_iter().filter(|&role| bytes[role as usize] > 0) {
            let repeats = |it: &Loop| it.count > 1 && !space.varies(role, it.axis);
            let reached = &loops[..reach.min(loops.len())];
            let (inner, outer) =
                loops.split_at(reached.iter().rposition(repeats).map_or(0, |last| last + 1));
            let panels = |loops: &[Loop]| -> usize {
                loops.iter().filter(|it| !repeats(it)).map(|it| it.count).product()
            };
            let is_uploaded = role != Role::C || copies.reads_c;
            let all_panels = (0..AXES).filter(|&axis| space.varies(role, axis)).map(|i| counts[i]);
            slots[role as usize] = (panels(inner) + spare).min(all_panels.product());
            uploads[role as usize] = usize::from(is_uploaded)
                * outer.iter().filter(|it| repeats(it)).map(|it| it.count).product::<usize>();
        }
        let (panel_bytes, sums_bytes) = (copies.panel_bytes(tile), copies.sums_bytes(tile));
        Self { tiles: Tiles { whole, lens: tile }, loops, slots, panel_bytes, uploads, sums_bytes }
    }

    /// If memory allows each operand to be uploaded once, the tiles are sized to overlap copies
    /// with kernels. Otherwise the fastest tiling that fits is taken. The choice is a pure
    /// function, so that results repeat.
    pub fn choose(
        copies: &Copies,
        budget: Budget,
        overlaps: bool,
        costs: &impl TileCosts,
    ) -> Option<Self> {
        let whole = copies.space.region();
        let mebibytes = copies.bytes().iter().sum::<usize>() as f64 / f64::from(1 << 20);
        let wanted = if overlaps {
            (mebibytes / MEBIBYTES_PER_TILE_SQUARED).sqrt().min(MAX_TILES_FOR_OVERLAP)
        } else {
            1.0
        };
        let halved = |tile: &Sizes, k_weight: f64, min_side| {
            let weight = |axis| if axis == K_AXIS { k_weight } else { 1.0 };
            copies.halved(*tile, weight, min_side)
        };
        let lacks_overlap =
            |tile: &Sizes| (Tiles { whole, lens: *tile }.len() as f64) < wanted.floor();
        let finer =
            |tile: &Sizes| lacks_overlap(tile).then(|| halved(tile, 0.0, MIN_SIDE_FOR_OVERLAP))?;
        let coarse = iter::successors(Some(copies.largest_tile), finer).last()?;
        let shorter = |tile: &Sizes| {
            // k is cut last, since its parts' sums need memory and passes of their own.
            let halved = |weight| halved(tile, weight, MIN_SIDE_FOR_OVERLAP);
            let half = halved(0.0).or_else(|| halved(1.0))?;
            (overlaps && costs.tile_seconds(*tile) > MAX_TILE_SECONDS).then_some(half)
        };
        let fitting = |tile, reuse| {
            let tiling = Self::new(copies, tile, reuse);
            let fits = tiling.fits(budget, 0)
                && costs.workspace_bytes(tile).is_some_and(|bytes| tiling.fits(budget, bytes));
            fits.then_some(tiling)
        };
        let widest_band = |tile: Sizes| {
            // A tile that doesn't fit even without reuse needn't be tried with every band.
            let without_reuse = fitting(tile, Reuse::Nowhere)?;
            let panels = without_reuse.loops[3].count;
            let widths = (1..=panels.min(64)).map(|bands| panels.div_ceil(bands)).chain([1]);
            let reuses = iter::once(Reuse::Everywhere).chain(widths.map(Reuse::InBands));
            reuses.filter_map(|reuse| fitting(tile, reuse)).next().or(Some(without_reuse))
        };
        fitting(iter::successors(Some(coarse), shorter).last()?, Reuse::Everywhere).or_else(|| {
            // Two shapes are tried: tiles with all of k, whose panels can be reused, and cubes,
            // which need the least memory.
            let first_few = |k_weight| {
                let finer = move |tile: &Sizes| halved(tile, k_weight, 1);
                let tiles = iter::successors(Some(coarse), finer)
                    .skip_while(|tile| shorter(tile).is_some());
                tiles.filter_map(widest_band).take(4)
            };
            let timed = first_few(1.0 / 64.0).chain(first_few(1.0));
            let timed = timed.map(|tiling| (costs.seconds(&tiling), tiling));
            Some(timed.min_by(|one, other| one.0.total_cmp(&other.0))?.1)
        })
    }

    /// The memory of its slots and sums. Pools round a buffer up by as much as an eighth.
    pub fn bytes(&self) -> usize {
        let slots = self.slots.iter().zip(self.panel_bytes);
        let exact = slots.fold(self.sums_bytes, |sum, (&slots, bytes)| {
            sum.saturating_add(slots.saturating_mul(bytes))
        });
        exact.saturating_add(exact / 8)
    }

    fn fits(&self, budget: Budget, workspace_bytes: usize) -> bool {
        let largest = self.panel_bytes.into_iter().fold(self.sums_bytes, usize::max);
        largest <= budget.largest_buffer_bytes
            && self.bytes().saturating_add(workspace_bytes) <= budget.bytes
    }

    /// The parts of the product that each launch delivers, in the order in which they run. Those
    /// that share their part of C follow each other.
    pub fn in_order(&self) -> impl Iterator<Item = Region> {
        let counts = self.tiles.counts();
        let rounds = self.loops.iter().map(|it| it.count).fold(1, usize::saturating_mul);
        (0..rounds).filter_map(move |mut number| {
            let mut indices = [0; AXES];
            for Loop { axis, count, step } in &self.loops {
                indices[*axis] += number % count * step;
                number /= count;
            }
            let exists = indices.iter().zip(counts).all(|(&index, count)| index < count);
            exists.then(|| self.tiles.get(&indices))
        })
    }
}
