//! The circular buffer of stages between the producer and the consumers. Each stage has a *full*
//! and an *empty* barrier, as in CUTLASS's `PipelineTmaAsync`.

use super::{Producer, Spec, WARPS_PER_WARPGROUP};
use crate::backend::cuda::ptx::*;

pub(crate) struct Pipeline {
    stages: u32,
    cluster_size: u32,
    /// The warps, in the whole cluster, that must be done with a stage before anyone refills it.
    readers: u32,
    /// The arrivals that fill a stage.
    writers: u32,
    barriers: Word,
}

/// A thread's position in the pipeline.
#[derive(Clone, Copy)]
pub(crate) struct PipelineState {
    pub stage: Word,
    /// The parity of the number of times that the thread has wrapped around.
    phase: Word,
}

impl Pipeline {
    pub fn new(spec: &Spec) -> Self {
        let cluster_size = spec.shape.multicast_size();
        Self {
            stages: spec.stages(),
            cluster_size,
            readers: spec.shape.consumers_per_tile() * WARPS_PER_WARPGROUP * cluster_size,
            writers: Producer::arrivals(spec.epilogue.grouping, spec.shape.producers()),
            barriers: shared_base() + spec.barriers_offset(),
        }
    }

    /// The pipeline of one block, whose barriers are at this offset in shared memory.
    pub fn of_block(stages: u32, [writers, readers]: [u32; 2], barriers_offset: u32) -> Self {
        Self {
            stages,
            cluster_size: 1,
            readers,
            writers,
            barriers: shared_base() + barriers_offset,
        }
    }

    pub fn full(&self, stage: Word) -> Barrier {
        Barrier(self.barriers + stage * Barrier::BYTES)
    }

    fn empty(&self, stage: Word) -> Barrier {
        Barrier(self.full(stage).0 + self.stages * Barrier::BYTES)
    }

    pub fn initialize(&self) {
        when(thread().below(self.stages), || {
            self.full(thread()).initialize(self.writers);
            self.empty(thread()).initialize(self.readers);
            publish_shared_writes();
        });
    }

    pub fn start(&self) -> PipelineState {
        PipelineState { stage: Word::ZERO.variable(), phase: Word::ZERO.variable() }
    }

    pub fn advance(&self, state: PipelineState) {
        let wraps = state.stage.equals(self.stages - 1);
        state.phase.set(wraps.select(state.phase ^ 1, state.phase));
        state.stage.set(wraps.select(0, state.stage + 1));
    }

    pub fn skip(&self, state: PipelineState, k_tiles: Word) {
        let position = state.stage + k_tiles;
        state.phase.set(state.phase ^ (position / self.stages % 2));
        state.stage.set(position % self.stages);
    }

    pub fn wait_until_empty(&self, state: PipelineState) {
        self.empty(state.stage).wait(state.phase ^ 1);
    }

    pub fn wait_until_full(&self, state: PipelineState) {
        self.full(state.stage).wait(state.phase);
        if self.writers > 1 {
            // `wgmma` reads through another proxy than the one that `cp.async` wrote through.
            publish_shared_writes();
        }
    }

    /// Tells every block of the cluster that this warp is done with a stage.
    pub fn release(&self, stage: Word, condition: Pred) {
        let signals = condition & lane().below(self.cluster_size);
        match self.cluster_size {
            1 => self.empty(stage).arrive(signals),
            size => self.empty(stage).arrive_in_block(lane() % size, signals),
        }
    }
}
