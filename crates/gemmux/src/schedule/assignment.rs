//! One device's work on one product: how the operands get there, and how long it all takes.

use std::sync::Arc;

use super::rates::Rates;
use super::tiling::{Budget, TileCosts, Tiling};
use crate::backend::{Backend, Candidate, Link, Memory};
use crate::problem::{Offsets, Problem, Rest, Role, Space, Triangular};
use crate::rewrite::Copies;
use crate::tensor::{Region, Sizes};

/// Operands up to this size are copied through the device's queue, which is quicker than waking the
/// copy threads.
const MAX_BYTES_STAGED_WHOLE: usize = 1 << 20;

/// The share of a device's memory that a product may plan with. Other programs need some.
const USABLE_MEMORY: f64 = 0.75;

/// A stream pays this once, for waking the copy threads and downloading its last chunk.
const STREAM_SECONDS: f64 = 350e-6;
/// Each tile pays this for its launch and for the wait after it.
const TILE_SECONDS: f64 = 25e-6;

/// The problem that one device must compute, and the operands that must be copied to it.
#[derive(Clone)]
pub(crate) struct Assignment {
    pub device: Arc<dyn Backend>,
    pub problem: Problem,
    /// Where the problem starts in each of the whole product's operands.
    pub offsets: Offsets,
    /// For each [`Role`], whether the operand is in host memory that the device can't address.
    pub copied: [bool; 4],
    pub memory_limit: usize,
    /// The caller's own limit, which a failed allocation doesn't lower.
    pub first_memory_limit: usize,
    /// Whether other devices write other parts of C meanwhile.
    pub is_shared: bool,
    /// The part of the problem whose results this device delivers. Where assignments overlap,
    /// another device delivers the rest.
    pub own: Region,
    /// The kernel that the caller named, if any.
    pub kernel: Option<String>,
    /// It is `None` until the assignment is [estimated](Self::estimated), or if the device can't run it.
    pub estimate: Option<Estimate>,
}

/// How the operands reach the device: they are there already, are copied whole through its queue,
/// or are streamed tile by tile.
pub(super) enum Route {
    InPlace,
    Whole,
    Tiles(Box<Tiling>),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Estimate {
    pub seconds: f64,
    /// The part of `seconds` during which the host's cores and memory are fully busy.
    pub host_seconds: f64,
    pub kernel: String,
    pub tiles: usize,
}

impl Assignment {
    /// The number of C's elements that it delivers.
    pub fn len(&self) -> usize {
        Space::of(&self.problem).resized(self.own.lens).len(Role::C)
    }

    /// The operands that cross the link.
    pub fn copies(&self) -> Copies {
        Copies::new(&self.problem, self.copied)
    }

    /// A tile of the product, as the device sees it.
    pub fn on_device(&self, tile: Sizes) -> Problem {
        Space::of(&self.problem).resized(tile).compacted(self.copied).problem(&self.problem)
    }

    pub fn whole_on_device(&self) -> Problem {
        match self.copied.contains(&true) {
            true => {
                // The device that holds C completes the triangle.
                let mirrored = self.problem.triangle.filter(|it| it.rest == Rest::Mirrored);
                let space = Space::of(&self.problem).compacted(self.copied);
                space.triangular_problem(&self.problem, mirrored.map(Triangular::before_mirror))
            }
            false => self.problem.clone(),
        }
    }

    /// How the operands reach the device. It is `None` if no tile fits the memory, or if the device
    /// has no kernel for any tile.
    pub(super) fn route(&self, rates: &Rates) -> Option<Route> {
        let Some(memory) = self.device.memory().filter(|_| self.copied.contains(&true)) else {
            return Some(Route::InPlace);
        };
        let total = self.device.info().memory_bytes.map_or(f64::MAX, |bytes| bytes as f64);
        let (usable, largest_buffer_bytes) =
            ((total * USABLE_MEMORY) as usize, memory.largest_buffer_bytes());
        let budget = Budget { bytes: self.memory_limit.min(usable), largest_buffer_bytes };
        // B may take two slots, and must leave room for the other operands and for a workspace.
        let for_b = (self.first_memory_limit.min(usable) / 4).min(largest_buffer_bytes);
        let (copies, link) = (self.copies().with_b_cut_to(for_b), memory.link());
        let is_small = copies.bytes().iter().sum::<usize>() <= MAX_BYTES_STAGED_WHOLE;
        let can_pin = link.pinned_bytes_per_second.is_some();
        // A named kernel may not suit a tile as it does the whole product.
        let overlaps = can_pin && self.kernel.is_none();
        let tiling =
            Tiling::choose(&copies, budget, overlaps, &StreamCost { of: self, rates, link })?;
        let is_one_pass = tiling.tiles.len() == 1 && tiling.sums_bytes == 0;
        let is_whole = is_one_pass && (is_small || !can_pin) && !self.is_shared;
        Some(if is_whole { Route::Whole } else { Route::Tiles(Box::new(tiling)) })
    }

    /// Whether staging tries to work on this operand in place. Borrowing makes the call wait, which
    /// it does anyway for a C in host memory. A C that is read must survive a failure.
    pub fn may_borrow(&self, role: Role) -> bool {
        self.copied[Role::C as usize] && !(role == Role::C && self.problem.epilogue.reads_c)
    }

    /// The bytes that [`Route::Whole`] copies, and its time for the operands that it borrows.
    fn staged_bytes_and_borrowing_seconds(&self) -> (f64, f64) {
        let (space, sizes) = (Space::of(&self.problem), self.copies().bytes());
        let compact = space.compacted(self.copied);
        let (mut bytes, mut seconds) = (0, 0.0);
        for role in Role::ALL.into_iter().filter(|&role| sizes[role as usize] > 0) {
            let (size, is_c) = (sizes[role as usize], role == Role::C);
            let layout = |space: Space| space.region().layout(&space.strides[role as usize]);
            let is_borrowable = self.may_borrow(role) && layout(space) == layout(compact);
            let memory = self.device.memory().filter(|_| is_borrowable);
            match memory.and_then(|memory| memory.borrowing_seconds(size, is_c)) {
                Some(borrowing) => seconds += borrowing,
                None if is_c && self.problem.epilogue.reads_c => bytes += 2 * size,
                None => bytes += size,
            }
        }
        (bytes as f64, seconds)
    }

    pub fn estimated(self, rates: &Rates) -> Self {
        Self { estimate: self.predict(rates), ..self }
    }

    /// The predicted time, which assumes that the device is started and has compiled its kernels.
    fn predict(&self, rates: &Rates) -> Option<Estimate> {
        if !self.device.info().dtypes.contains(&self.problem.required_dtype()) {
            return None;
        }
        let link = |memory: &dyn Memory| rates.link(&*self.device, memory);
        let (route, link) = (self.route(rates)?, self.device.memory().map(link));
        if let (Route::Tiles(tiling), Some(link)) = (&route, link) {
            return StreamCost { of: self, rates, link }.estimate(tiling);
        }
        let best = rates.best_candidate(&*self.device, &self.whole_on_device())?;
        let (seconds, host_seconds) = match (route, link) {
            (Route::Whole, Some(link)) => {
                let (bytes, borrowing) = self.staged_bytes_and_borrowing_seconds();
                let copying = link.round_trip_seconds + bytes / link.queue_bytes_per_second;
                (copying + borrowing + best.seconds, bytes / rates.copied_bytes_per_second())
            }
            (_, Some(_)) => (best.seconds, 0.0),
            (_, None) => {
                let reading = self.problem.bytes() / rates.read_bytes_per_second();
                (best.seconds.max(reading), best.seconds.max(reading))
            }
        };
        Some(Estimate { seconds, host_seconds, kernel: best.name, tiles: 1 })
    }
}

/// A lower bound on any GPU's time for a product of host matrices. The host must copy them, except
/// on a Mac, whose GPU may read them in place.
pub(super) fn least_gpu_seconds(problem: &Problem, rates: &Rates) -> f64 {
    let rate = match cfg!(target_os = "macos") {
        true => rates.read_bytes_per_second(),
        false => rates.copied_bytes_per_second(),
    };
    TILE_SECONDS + problem.bytes() / rate
}

/// The cost model of a stream of tiles over one link.
struct StreamCost<'a> {
    of: &'a Assignment,
    rates: &'a Rates,
    link: Link,
}

impl StreamCost<'_> {
    fn kernel(&self, tile: Sizes) -> Option<Candidate> {
        self.rates.best_candidate(&*self.of.device, &self.of.on_device(tile))
    }

    fn estimate(&self, tiling: &Tiling) -> Option<Estimate> {
        let (bytes, tiles, c) = (self.of.copies().bytes(), tiling.tiles.len(), Role::C as usize);
        let uploads =
            bytes.iter().zip(tiling.uploads).map(|(&all, times)| all as f64 * times as f64);
        let traffic = uploads.sum::<f64>() + bytes[c] as f64;
        let kernel = self.kernel(tiling.tiles.lens)?;
        let volume = |lens: Sizes| lens.iter().map(|&len| len.max(1) as f64).product::<f64>();
        let full_tiles = volume(Space::of(&self.of.problem).lens) / volume(tiling.tiles.lens);
        let computing = kernel.seconds * full_tiles + TILE_SECONDS * tiles as f64;
        let overlapped = |rate: f64| {
            // The first tile's upload overlaps with nothing, and neither do the last tile's product
            // and download.
            let ends = tiling.panel_bytes.iter().sum::<usize>() as f64 / rate;
            STREAM_SECONDS + (traffic / rate + computing / tiles as f64).max(ends + computing)
        };
        let in_turn = traffic / self.link.queue_bytes_per_second + computing;
        Some(Estimate {
            seconds: self.link.round_trip_seconds
                + self.link.pinned_bytes_per_second.map_or(in_turn, overlapped),
            host_seconds: traffic / self.rates.copied_bytes_per_second(),
            kernel: kernel.name,
            tiles,
        })
    }
}

impl TileCosts for StreamCost<'_> {
    fn workspace_bytes(&self, tile: Sizes) -> Option<usize> {
        Some(self.kernel(tile)?.workspace_bytes)
    }

    fn tile_seconds(&self, tile: Sizes) -> f64 {
        self.kernel(tile).map_or(0.0, |kernel| kernel.seconds)
    }

    fn seconds(&self, tiling: &Tiling) -> f64 {
        self.estimate(tiling).map_or(f64::MAX, |estimate| estimate.seconds)
    }
}
