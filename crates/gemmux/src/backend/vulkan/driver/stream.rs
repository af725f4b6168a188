//! An in-order stream of commands. A submission costs the host more than a short kernel takes, so
//! commands are gathered into batches.

use std::sync::{Arc, Mutex};

use ash::prelude::VkResult;
use ash::vk::{self, AccessFlags as Access};

use super::gpu::Gpu;
use crate::error::{Result, error};
use crate::sync::lock;

/// The batches that may be under way, and the commands in each.
const BATCHES: usize = 32;
const BATCH_LEN: usize = 32;

/// Each command has one of this many slots to itself until it has run.
pub(super) const SLOTS: usize = BATCHES * BATCH_LEN;

/// A batch is submitted once its commands are predicted to take this long.
const BATCH_SECONDS: f64 = 200e-6;

/// This limit bounds the search for a conflict.
const MAX_USES: usize = 128;

#[derive(Clone, Copy)]
pub(super) struct Use {
    /// The buffer's address.
    pub buffer: u64,
    pub is_written: bool,
}

/// Where a command runs, and how it accesses memory. A barrier that names no more is the cheapest.
#[derive(Clone, Copy)]
pub(super) struct Stage {
    flag: vk::PipelineStageFlags,
    reads: Access,
    writes: Access,
}

impl Stage {
    pub const KERNEL: Self = Self {
        flag: vk::PipelineStageFlags::COMPUTE_SHADER,
        reads: Access::SHADER_READ,
        writes: Access::SHADER_WRITE,
    };
    pub const COPY: Self = Self {
        flag: vk::PipelineStageFlags::TRANSFER,
        reads: Access::TRANSFER_READ,
        writes: Access::TRANSFER_WRITE,
    };
    pub const HOST: Self =
        Self { flag: vk::PipelineStageFlags::HOST, reads: Access::HOST_READ, writes: Access::NONE };
}

pub(super) struct Stream {
    pub gpu: Arc<Gpu>,
    queue: vk::Queue,
    pool: vk::CommandPool,
    /// It counts the batches that have run.
    timeline: vk::Semaphore,
    /// This lock also guards the queue and the pool.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    batches: Vec<vk::CommandBuffer>,
    submitted: u64,
    last_stage: Option<Stage>,
    /// What the kernels since the last barrier use. It is empty after any other command.
    uses: Vec<Use>,
    /// The commands in the open batch, and their predicted time.
    len: usize,
    seconds: f64,
    /// A failure is never cleared, because the commands that it lost came before all later ones.
    failure: Option<vk::Result>,
}

impl State {
    fn is_independent(&self, uses: &[Use]) -> bool {
        let conflicts = |new: &Use| {
            self.uses
                .iter()
                .any(|old| old.buffer == new.buffer && (old.is_written || new.is_written))
        };
        (1..MAX_USES).contains(&self.uses.len()) && !uses.is_empty() && !uses.iter().any(conflicts)
    }

    fn open_batch(&self) -> usize {
        self.submitted as usize % BATCHES
    }
}

impl Stream {
    pub fn new(gpu: &Arc<Gpu>, family: u32) -> Result<Arc<Self>> {
        let (device, failed) = (&gpu.device, gpu.failed("start"));
        let pool = vk::CommandPoolCreateInfo::default()
            .queue_family_index(family)
            .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER);
        let mut timeline =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let timeline = vk::SemaphoreCreateInfo::default().push_next(&mut timeline);
        // SAFETY: the device has one queue of this family, which no other stream takes.
        unsafe {
            let (gpu, queue) = (Arc::clone(gpu), device.get_device_queue(family, 0));
            let (state, null) = (Mutex::default(), Default::default());
            let mut stream =
                Self { gpu, queue, pool: null, timeline: vk::Semaphore::null(), state };
            stream.pool = device.create_command_pool(&pool, None).map_err(failed)?;
            stream.timeline = device.create_semaphore(&timeline, None).map_err(failed)?;
            let batches = vk::CommandBufferAllocateInfo::default()
                .command_pool(stream.pool)
                .command_buffer_count(BATCHES as u32);
            lock(&stream.state).batches =
                device.allocate_command_buffers(&batches).map_err(failed)?;
            Ok(Arc::new(stream))
        }
    }

    /// Runs a step with the lock held, unless the stream has failed.
    fn step<T>(&self, work: impl FnOnce(&mut State) -> VkResult<T>) -> Result<T> {
        let mut state = lock(&self.state);
        let outcome = state.failure.map_or_else(|| work(&mut state), Err);
        state.failure = outcome.as_ref().err().copied();
        // Even a lack of memory ends the stream, so freeing some would not help.
        outcome.map_err(|code| {
            error!(DeviceFailure, "{} failed to run queued work: VK_{code:?}", self.gpu.name)
        })
    }

    /// Has `record` add one command after all earlier ones, given the batch and the command's slot. A
    /// kernel that lists the buffers that it `uses` may run beside earlier ones that can't affect it.
    pub fn record(
        &self,
        (stage, seconds): (Stage, f64),
        uses: &[Use],
        record: impl FnOnce(vk::CommandBuffer, usize),
    ) -> Result<()> {
        self.step(|state| {
            let batch = state.batches[state.open_batch()];
            if state.len == 0 {
                self.block_until((state.submitted + 1).saturating_sub(BATCHES as u64))?;
                let info = vk::CommandBufferBeginInfo::default()
                    .flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
                // SAFETY: the batch's last use has ended.
                unsafe { self.gpu.device.begin_command_buffer(batch, &info)? };
            }
            let earlier = state.last_stage.replace(stage).unwrap_or(stage);
            if !state.is_independent(uses) {
                self.barrier(batch, earlier, stage);
                state.uses.clear();
            }
            state.uses.extend(uses);
            record(batch, state.open_batch() * BATCH_LEN + state.len);
            (state.len, state.seconds) = (state.len + 1, state.seconds + seconds);
            if state.len == BATCH_LEN || state.seconds >= BATCH_SECONDS {
                self.submit_open(state)
            } else {
                Ok(())
            }
        })
    }

    /// Makes the writes of one stage, and of all commands before it, visible to another.
    pub fn barrier(&self, batch: vk::CommandBuffer, earlier: Stage, later: Stage) {
        let order = [vk::MemoryBarrier::default()
            .src_access_mask(earlier.writes)
            .dst_access_mask(later.reads | later.writes)];
        // SAFETY: only a caller within `record` has a batch, which is open and locked.
        unsafe {
            self.gpu.device.cmd_pipeline_barrier(
                batch,
                earlier.flag,
                later.flag,
                Default::default(),
                &order,
                &[],
                &[],
            )
        };
    }

    fn submit_open(&self, state: &mut State) -> VkResult<()> {
        if state.len == 0 {
            return Ok(());
        }
        let (batch, count, timeline) =
            ([state.batches[state.open_batch()]], [state.submitted + 1], [self.timeline]);
        let mut values = vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&count);
        let info = vk::SubmitInfo::default()
            .command_buffers(&batch)
            .signal_semaphores(&timeline)
            .push_next(&mut values);
        // SAFETY: the batch is open, and the lock is held.
        unsafe {
            self.gpu.device.end_command_buffer(batch[0])?;
            self.gpu.device.queue_submit(self.queue, &[info], vk::Fence::null())?;
        }
        (state.submitted, state.len, state.seconds) = (count[0], 0, 0.0);
        Ok(())
    }

    /// Starts every command so far, and returns the count of batches that [`wait_for`](Self::wait_for) takes.
    pub fn submit(&self) -> Result<u64> {
        self.step(|state| self.submit_open(state).map(|()| state.submitted))
    }

    fn block_until(&self, count: u64) -> VkResult<()> {
        let (timeline, count) = ([self.timeline], [count]);
        let info = vk::SemaphoreWaitInfo::default().semaphores(&timeline).values(&count);
        // SAFETY: the semaphore is ours. A lost device ends the wait.
        unsafe { self.gpu.device.wait_semaphores(&info, u64::MAX) }
    }

    pub fn wait_for(&self, count: u64) -> Result<()> {
        let outcome = self.block_until(count);
        self.step(|_| outcome)
    }

    /// It waits for what did start even if the rest fails, so that an object may then be destroyed.
    pub fn wait(&self) -> Result<()> {
        let submitted = self.submit().unwrap_or_else(|_| lock(&self.state).submitted);
        self.wait_for(submitted)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        _ = self.wait();
        // SAFETY: no command is under way, and destroying a null handle does nothing.
        unsafe {
            self.gpu.device.destroy_command_pool(self.pool, None);
            self.gpu.device.destroy_semaphore(self.timeline, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// lavapipe runs kernels one after another, so no result there would show a missing barrier.
    #[test]
    fn a_kernel_overlaps_only_with_kernels_that_cannot_affect_it() {
        let product =
            |[a, b, c]: [u64; 3]| [a, b, c].map(|buffer| Use { buffer, is_written: buffer == c });
        let after = |uses: &[Use]| State { uses: uses.into(), ..State::default() };
        let first = after(&product([1, 2, 3]));
        assert!(first.is_independent(&product([1, 2, 4])));
        for buffers in [[3, 2, 4], [4, 5, 3], [4, 5, 1]] {
            assert!(!first.is_independent(&product(buffers)), "{buffers:?}");
        }
        // A copy lists no buffers, and nothing overlaps with it.
        assert!(!first.is_independent(&[]) && !after(&[]).is_independent(&product([1, 2, 4])));
    }
}
