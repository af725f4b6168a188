//! The workspaces of products, which all the streams of a GPU share.
//!
//! A product takes one of a few slots for its launches. The slot's event then tells a product on
//! another stream when its memory is free, so the GPU orders the two. The host waits only when a slot's
//! memory must grow. A graph may be replayed at any time, so it has memory of its own instead.
//!
//! A [rewrite](crate::rewrite) holds its workspace while its kernels take theirs. The two therefore
//! have separate slots, and a thread always locks a rewrite's slot before a kernel's.

use std::cell::Cell;
use std::num::NonZero;
use std::sync::{Mutex, MutexGuard, OnceLock};

use lru::LruCache;

use super::driver::{Capture, CaptureId, Current, DeviceMemory, Event, MemoryPool, Stream};
use crate::error::Result;
use crate::sync::lock;

/// A workspace up to this size stays allocated, because its product may be shorter than a call to
/// the driver's pool.
const MAX_KEPT_BYTES: usize = 16 << 20;
const MIN_BYTES: usize = 2 << 20;

/// There are several small slots, so that small products on different streams run concurrently.
const SMALL_SLOTS: usize = 8;
/// A large product fills the GPU, so a second slot only serves to overlap its start and end.
const LARGE_SLOTS: usize = 2;

/// Evicting a capture that is still recording is harmless: its graph gets a second workspace.
const MAX_CACHED_CAPTURES: NonZero<usize> = NonZero::new(64).unwrap();

/// An allocator of the application's, such as PyTorch's, that lends products their workspace.
///
/// # Safety
/// The memory that [`lend`](Self::lend) passes must be on the device's GPU and aligned to 256 bytes.
/// Nothing else may use it while the work that `queue` puts on the device's stream runs.
pub unsafe trait CudaAllocator: Send + Sync {
    /// Calls `queue` once with the address of `bytes`, or not at all if memory is exhausted. The
    /// memory may be freed in the stream's order as soon as `queue` returns. A product that converts
    /// an operand borrows twice, so `queue` may itself call `lend`.
    fn lend(&self, bytes: usize, queue: &mut dyn FnMut(u64));

    /// Whether memory that is lent during a capture stays reserved for the graph's replays.
    /// Otherwise gemmux gives the graph memory of its own.
    fn serves_captures(&self) -> bool;
}

/// Who asks for a workspace.
#[derive(Clone, Copy)]
pub(super) enum WorkspaceKind {
    Rewrite,
    /// A rewrite of a problem that another rewrite has made.
    InnerRewrite,
    Kernel,
}

impl WorkspaceKind {
    /// Runs a rewrite, given its kind, which depends on whether this thread is inside another.
    pub fn within_rewrite<R>(work: impl FnOnce(Self) -> R) -> R {
        thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });
        struct Restore(bool);
        impl Drop for Restore {
            fn drop(&mut self) {
                IS_INSIDE.set(self.0);
            }
        }
        let was_inside = Restore(IS_INSIDE.replace(true));
        work(if was_inside.0 { Self::InnerRewrite } else { Self::Rewrite })
    }
}

pub(super) struct Workspaces {
    /// Each [`WorkspaceKind`] has its own set of slots.
    sets: [Slots; 3],
    /// Large workspaces go back to this pool after each product. On a GPU without pools, their
    /// slots keep them.
    pool: OnceLock<Option<MemoryPool>>,
    /// The limit for one workspace.
    max_bytes: usize,
}

struct Slots {
    small: [Mutex<WorkspaceSlot>; SMALL_SLOTS],
    large: [Mutex<WorkspaceSlot>; LARGE_SLOTS],
    /// The address and size of the workspace that each captured stream uses now.
    captures: Mutex<LruCache<CaptureId, (u64, usize)>>,
}

#[derive(Default)]
pub(super) struct WorkspaceSlot {
    memory: Option<DeviceMemory>,
    /// The id of the stream that used the slot last, and an event that marks the end of that work.
    last_use: Option<(u64, Event)>,
}

/// A workspace that is reserved for the work that is queued until this is dropped.
pub(super) struct Lease<'a> {
    pub address: u64,
    stream: &'a Stream,
    holder: Holder<'a>,
}

enum Holder<'a> {
    WorkspaceSlot(MutexGuard<'a, WorkspaceSlot>, Option<&'a MemoryPool>, Current),
    /// The lock keeps another thread's launches from coming between those of this product.
    Graph {
        _captures: MutexGuard<'a, LruCache<CaptureId, (u64, usize)>>,
    },
}

impl Workspaces {
    pub fn new(max_bytes: usize) -> Self {
        let sets = std::array::from_fn(|_| Slots {
            small: Default::default(),
            large: Default::default(),
            captures: Mutex::new(LruCache::new(MAX_CACHED_CAPTURES)),
        });
        Self { sets, pool: OnceLock::new(), max_bytes }
    }

    pub fn lease<'a>(
        &'a self,
        kind: WorkspaceKind,
        stream: &'a Stream,
        bytes: usize,
        capture: Option<&Capture>,
    ) -> Result<Lease<'a>> {
        let (set, current) = (&self.sets[kind as usize], stream.enter()?);
        if let Some(capture) = capture {
            let mut captures = lock(&set.captures);
            let (mut address, size) = captures.get(&capture.id).copied().unwrap_or_default();
            if size < bytes {
                // The graph keeps the buffers that it outgrows. Sizes double, so together those are
                // smaller than the last.
                let memory = self.allocate(stream, bytes, 2 * size)?;
                let larger = (memory.address, memory.bytes);
                capture.keep(memory, &current)?;
                captures.put(capture.id, larger);
                address = larger.0;
            }
            return Ok(Lease { address, stream, holder: Holder::Graph { _captures: captures } });
        }
        let start_pool = || MemoryPool::new(&stream.context, self.max_bytes).ok();
        let (slots, pool) = match bytes <= MAX_KEPT_BYTES {
            true => (&set.small[..], None),
            false => (&set.large[..], self.pool.get_or_init(start_pool).as_ref()),
        };
        let id = stream.id(&current)?;
        let mut slot = choose(slots, id);
        slot.pass_to(stream, id, &current)?;
        let address = match (pool, &slot.memory) {
            (Some(pool), _) => pool.allocate(bytes, stream)?,
            (None, Some(memory)) if memory.bytes >= bytes => memory.address,
            (None, outgrown) => {
                if outgrown.is_some() {
                    slot.release();
                }
                slot.memory.insert(self.allocate(stream, bytes, bytes.next_power_of_two())?).address
            }
        };
        Ok(Lease { address, stream, holder: Holder::WorkspaceSlot(slot, pool, current) })
    }

    /// Allocates at least `bytes`, and `wanted` if there is room.
    fn allocate(&self, stream: &Stream, bytes: usize, wanted: usize) -> Result<DeviceMemory> {
        let roomy = wanted.max(MIN_BYTES).min(self.max_bytes).max(bytes);
        stream.context.allocate(roomy).or_else(|_| stream.context.allocate(bytes))
    }

    /// Gives back all the memory that no graph owns, after the work that uses it.
    pub fn release(&self) {
        let [rewrites, inner, kernels] =
            self.sets.each_ref().map(|set| set.small.iter().chain(&set.large));
        // A rewrite's slot that is locked is skipped, because this very thread may hold it.
        rewrites
            .chain(inner)
            .filter_map(|slot| slot.try_lock().ok())
            .for_each(|mut slot| slot.release());
        kernels.for_each(|slot| lock(slot).release());
        if let Some(Some(pool)) = self.pool.get() {
            pool.release_idle();
        }
    }
}

/// Locks the slot that the stream used last, or else an idle one, or else one that the stream must
/// wait for.
fn choose(slots: &[Mutex<WorkspaceSlot>], stream: u64) -> MutexGuard<'_, WorkspaceSlot> {
    let unlocked = || slots.iter().filter_map(|slot| slot.try_lock().ok());
    unlocked()
        .find(|slot| slot.last_use.as_ref().is_some_and(|(last, _)| *last == stream))
        .or_else(|| {
            unlocked().find(|slot| slot.last_use.as_ref().is_none_or(|(_, end)| end.has_passed()))
        })
        .unwrap_or_else(|| lock(&slots[stream as usize % slots.len()]))
}

impl WorkspaceSlot {
    /// Makes the stream's next work wait for the work that used the slot last.
    fn pass_to(&mut self, stream: &Stream, id: u64, current: &Current) -> Result<()> {
        match &mut self.last_use {
            None => self.last_use = Some((id, Event::new(stream, current)?)),
            Some((last, _)) if *last == id => {}
            Some((last, end)) => {
                end.block_stream(stream, current)?;
                *last = id;
            }
        }
        Ok(())
    }

    fn release(&mut self) {
        if let Some((_, end)) = &self.last_use {
            // A failure in that work stays with the context, so the next wait still reports it.
            _ = end.wait();
        }
        self.memory = None;
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let Holder::WorkspaceSlot(slot, pool, current) = &self.holder else { return };
        if let Some(pool) = pool {
            // SAFETY: the address came from the pool, on this stream.
            unsafe { pool.free(self.address, self.stream) };
        }
        if let Some((_, end)) = &slot.last_use
            && end.record(self.stream, current).is_err()
        {
            // Without the event, only a wait keeps the slot's next product from overtaking this one.
            _ = self.stream.wait();
        }
    }
}
