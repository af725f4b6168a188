//! Running a product tile by tile, while threads upload later panels and download earlier ones.
//!
//! The calling thread schedules: it gives panels their slots, launches a tile when its panels have
//! arrived, and waits for it. So the device needs no events, and no copy ever waits for a kernel.

use std::collections::VecDeque;
use std::iter::Peekable;

use super::assignment::Assignment;
use super::copier::{Copier, Report, with_copier};
use super::tiling::Tiling;
use super::transfer::Transfer;
use crate::backend::{Address, Buffer, Memory, Operands};
use crate::error::{Error, Result};
use crate::host::interrupt::{POLLING_INTERVAL, Watch};
use crate::problem::{K_AXIS, Role, Space};
use crate::rewrite::Passes;
use crate::tensor::{Region, Sizes, compact_strides};

/// This many uploads keep the copy threads busy, and still leave them time for downloads.
const MAX_UPLOADS_IN_FLIGHT: usize = 3;
const MAX_TILES_AHEAD: usize = 256;

const C: usize = Role::C as usize;

/// A failure, and the parts of the product that are still to do. C is unchanged in those.
pub(super) struct Unfinished {
    pub cause: Error,
    pub regions: Vec<Region>,
}

/// The device memory of a stream.
pub(super) struct Buffers {
    /// The buffers that hold each [`Role`]'s panels.
    slots: [Vec<Box<dyn Buffer>>; 4],
    sums: Option<Box<dyn Buffer>>,
}

/// One device's assignment, as a sequence of tiles. It is not a CUDA stream.
pub(super) struct TileStream<'a> {
    pub assignment: &'a Assignment,
    pub tiling: &'a Tiling,
    pub passes: &'a Passes,
}

impl TileStream<'_> {
    fn memory(&self) -> &dyn Memory {
        self.assignment.device.memory().expect("only a device with its own memory streams")
    }

    /// Allocates all buffers before any work, so that a lack of memory leaves C untouched.
    pub fn reserve(&self) -> Result<Buffers> {
        let (memory, Tiling { slots, panel_bytes, sums_bytes, .. }) = (self.memory(), self.tiling);
        let sums = (*sums_bytes > 0).then(|| memory.allocate(*sums_bytes)).transpose()?;
        let mut buffers = Buffers { slots: Default::default(), sums };
        for role in 0..4 {
            let allocations = (0..slots[role]).map(|_| memory.allocate(panel_bytes[role]));
            buffers.slots[role] = allocations.collect::<Result<_>>()?;
        }
        // Pinned copies bypass the queue, which may still hold work of these buffers' last owners.
        self.assignment.device.wait()?;
        Ok(buffers)
    }

    /// # Safety
    /// The operands must be those of the assignment's problem, as for `Kernel::run` but for the
    /// copied ones, which are in host memory.
    pub unsafe fn run(&self, buffers: &Buffers, operands: &Operands<'_>) -> Result<(), Unfinished> {
        Watch::with_current(|watch| {
            with_copier(self.memory(), |copier| {
                let scheduler = Scheduler {
                    stream: self,
                    buffers,
                    operands,
                    space: Space::of(&self.assignment.problem),
                    copier,
                    watch,
                    slots: self.tiling.slots.map(|count| vec![Slot::default(); count]),
                    oldest: [0; 4],
                    steps: VecDeque::new(),
                    failure: None,
                    undelivered: Vec::new(),
                };
                scheduler.run(self.tiling.in_order())
            })
        })
    }
}

/// The state of a device buffer that holds one panel at a time.
#[derive(Clone, Default)]
struct Slot {
    /// The start of the panel that the slot holds. See [`Space::panel_start`].
    panel: Option<Sizes>,
    /// The number of planned tiles that use the slot and have not finished.
    users: usize,
    /// The number of chunks in flight into or out of the slot.
    chunks: usize,
    is_arriving: bool,
}

/// A tile with a slot for each of its copied operands.
struct Step {
    tile: Region,
    slots: [Option<usize>; 4],
}

/// Names a slot by its role and its index.
type Label = (usize, usize);

/// The state of one run. Only [`TileStream::run`] makes it, and that contract covers its accesses.
struct Scheduler<'s, 'scope, 'a> {
    stream: &'a TileStream<'a>,
    buffers: &'a Buffers,
    operands: &'a Operands<'a>,
    space: Space,
    copier: Copier<'s, 'scope, 'a, Label>,
    watch: Watch<'s>,
    slots: [Vec<Slot>; 4],
    /// For each role, the slot that was filled longest ago.
    oldest: [usize; 4],
    /// The tiles that are planned or running, in order.
    steps: VecDeque<Step>,
    failure: Option<Error>,
    undelivered: Vec<Region>,
}

impl<'a> Scheduler<'_, '_, 'a> {
    fn run(mut self, tiles: impl Iterator<Item = Region>) -> Result<(), Unfinished> {
        let mut tiles = tiles.peekable();
        if let Err(cause) = self.run_tiles(&mut tiles) {
            self.failure.get_or_insert(cause);
            // A kernel may still be reading what the caller lent.
            _ = self.stream.assignment.device.wait();
        }
        while self.slots.iter().flatten().any(|slot| slot.chunks > 0) {
            self.await_report();
        }
        let Some(cause) = self.failure.take() else { return Ok(()) };
        let not_run = self.steps.iter().map(|step| step.tile).chain(tiles);
        let not_run = not_run.filter(|tile| self.stream.passes.completes(tile));
        let not_run = not_run.filter_map(|tile| self.own_part(&tile));
        let mut regions: Vec<_> = self.undelivered.iter().copied().chain(not_run).collect();
        for region in &mut regions {
            (region.starts[K_AXIS], region.lens[K_AXIS]) = (0, self.space.lens[K_AXIS]);
        }
        Err(Unfinished { cause, regions })
    }

    fn run_tiles(&mut self, tiles: &mut Peekable<impl Iterator<Item = Region>>) -> Result<()> {
        let mut is_running = false;
        loop {
            self.plan_ahead(tiles);
            if is_running {
                self.stream.assignment.device.wait()?;
            } else if self.steps.is_empty() && tiles.peek().is_none() {
                return Ok(());
            } else if !self.steps.front().is_some_and(|step| self.is_ready(step)) {
                self.await_report();
            }
            // A kernel's failure may have been reported to a copy through the queue instead.
            self.collect_reports()?;
            self.watch.poll();
            self.watch.outcome()?;
            let finished = is_running.then(|| self.steps.pop_front()).flatten();
            let next = self.steps.front().filter(|step| self.is_ready(step));
            // The device gets its next tile before anything else takes time.
            let launched = next.map(|step| self.launch(step));
            if let Some(step) = finished {
                self.release(&step);
            }
            is_running = launched.transpose()?.is_some();
        }
    }

    fn plan_ahead(&mut self, tiles: &mut Peekable<impl Iterator<Item = Region>>) {
        while self.steps.len() < MAX_TILES_AHEAD
            && self.uploads_in_flight() < MAX_UPLOADS_IN_FLIGHT
            && let Some(tile) = tiles.next_if(|tile| self.has_room_for(tile))
        {
            let slots = Role::ALL.map(|role| self.claim(role, &tile));
            self.steps.push_back(Step { tile, slots });
        }
    }

    fn uploads_in_flight(&self) -> usize {
        self.slots.iter().flatten().filter(|slot| slot.is_arriving && slot.chunks > 0).count()
    }

    fn find(&self, role: Role, tile: &Region) -> Option<usize> {
        let panel = Some(self.space.panel_start(role, tile));
        self.slots[role as usize].iter().position(|slot| slot.panel == panel)
    }

    fn has_room_for(&self, tile: &Region) -> bool {
        Role::ALL.into_iter().all(|role| {
            let oldest = self.slots[role as usize].get(self.oldest[role as usize]);
            oldest.is_none_or(|slot| slot.users + slot.chunks == 0)
                || self.find(role, tile).is_some()
        })
    }

    /// Finds the slot that holds a tile's panel, or else starts to upload the panel into the
    /// oldest.
    fn claim(&mut self, role: Role, tile: &Region) -> Option<usize> {
        let (index, count) = (role as usize, self.slots[role as usize].len());
        if count == 0 {
            return None;
        }
        let slot = self.find(role, tile).unwrap_or_else(|| {
            let slot = self.oldest[index];
            self.oldest[index] = (slot + 1) % count;
            self.slots[index][slot].panel = Some(self.space.panel_start(role, tile));
            if self.stream.tiling.uploads[index] > 0 {
                self.copy(role, slot, tile, true);
            }
            slot
        });
        self.slots[index][slot].users += 1;
        Some(slot)
    }

    fn is_ready(&self, step: &Step) -> bool {
        let slots = step.slots.iter().zip(&self.slots);
        slots.filter_map(|(slot, all)| Some(&all[(*slot)?])).all(|slot| slot.chunks == 0)
    }

    fn launch(&self, Step { tile, slots }: &Step) -> Result<()> {
        let start = |buffer: &'a dyn Buffer| Address::Device { buffer, byte: 0 };
        let computed = self.stream.tiling.tiles.computed(tile);
        let in_place =
            self.operands.at(self.space.offsets(&computed), &self.stream.assignment.problem);
        let [a, b, c, bias] = Role::ALL.map(|role| match slots[role as usize] {
            Some(slot) => start(&*self.buffers.slots[role as usize][slot]),
            None => in_place.of(role),
        });
        let sums = self.buffers.sums.as_deref().map_or(Address::NULL, start);
        // SAFETY: each slot holds this tile's compact panel, and no copy is using it.
        unsafe { self.stream.passes.launch(tile, &Operands { a, b, c, bias, ..in_place }, sums) }
    }

    fn release(&mut self, Step { tile, slots }: &Step) {
        for (slot, all) in slots.iter().zip(&mut self.slots) {
            slot.inspect(|&slot| all[slot].users -= 1);
        }
        if let Some(slot) = slots[C].filter(|_| self.stream.passes.completes(tile)) {
            self.copy(Role::C, slot, tile, false);
        }
    }

    /// The part of a tile whose results no other tile or device delivers.
    fn own_part(&self, tile: &Region) -> Option<Region> {
        tile.cropped(&self.stream.assignment.own, |axis| axis != K_AXIS)
    }

    /// Starts the copy of a tile's panel into its slot, or out of it.
    fn copy(&mut self, role: Role, slot: usize, tile: &Region, is_upload: bool) {
        let (index, strides) = (role as usize, self.space.strides[role as usize]);
        let computed = self.stream.tiling.tiles.computed(tile);
        let transfer = Transfer {
            memory: self.stream.memory(),
            is_upload,
            dtype: self.stream.assignment.problem.dtype(role).expect("it has slots"),
            region: computed,
            own: if role == Role::C { self.own_part(tile) } else { Some(computed) },
            host: (self.operands.of(role), strides),
            device: (
                &*self.buffers.slots[index][slot],
                0,
                compact_strides(&computed.lens, &strides),
            ),
        };
        self.slots[index][slot].is_arriving = is_upload;
        // SAFETY: the operands are valid for the run, no two tiles own the same part of C, and no tile
        // is launched on a slot that has chunks on their way.
        self.slots[index][slot].chunks = unsafe { self.copier.send((index, slot), transfer) };
    }

    fn note(&mut self, Report { label: (role, slot), region, outcome }: Report<Label>) {
        let slot = &mut self.slots[role][slot];
        slot.chunks -= 1;
        if let Err(cause) = outcome {
            self.failure.get_or_insert(cause);
            self.undelivered.extend(region.filter(|_| !slot.is_arriving));
        }
    }

    fn await_report(&mut self) {
        if let Some(report) = self.copier.next_report(POLLING_INTERVAL) {
            self.note(report);
        }
        if self.watch.poll()
            && let Err(cause) = self.watch.outcome()
        {
            self.copier.cancel(&cause);
            self.failure = Some(cause);
        }
    }

    fn collect_reports(&mut self) -> Result<()> {
        while let Ok(report) = self.copier.reports.try_recv() {
            self.note(report);
        }
        self.failure.clone().map_or(Ok(()), Err)
    }
}
