//! One GPU, with the graphs that have been compiled for it.

use std::sync::{Arc, Mutex, MutexGuard};

use super::description::{APPLE_SIMD_WIDTH, Description};
use super::driver::Driver;
use super::graph::GraphShape;
use crate::backend::shader::Method;
use crate::error::Result;
use crate::format::Float;
use crate::sync::{Cache, lock};

/// The bounds on what the back end keeps and queues. Tests lower them.
#[derive(Clone, Copy, Debug)]
pub(super) struct QueueLimits {
    pub graphs: usize,
    /// The pool keeps this much. A larger buffer is neither pooled nor rounded up.
    pub idle_bytes: usize,
    /// A command buffer is committed at this many commands, or this much predicted work.
    pub commands_per_commit: usize,
    pub seconds_per_commit: f64,
    /// Beyond this the host waits for the GPU, which bounds the memory that commands hold.
    pub commits_in_flight: usize,
    /// Work that is predicted to take longer is cut into several dispatches.
    pub seconds_per_launch: f64,
    /// Copies pass through staging buffers of this size, a multiple of the blit alignment.
    pub staging_bytes: usize,
    /// Smaller host arrays are copied, which is quicker than mapping their pages.
    pub min_borrowed_bytes: usize,
}

impl QueueLimits {
    pub fn of(description: &Description) -> Self {
        Self {
            graphs: 64,
            idle_bytes: (description.working_set_bytes / 8).min(2 << 30),
            commands_per_commit: 32,
            seconds_per_commit: 1e-3,
            commits_in_flight: 8,
            seconds_per_launch: description.hardware().seconds_per_launch,
            staging_bytes: 16 << 20,
            min_borrowed_bytes: 1 << 20,
        }
    }
}

pub(super) struct Gpu<D: Driver> {
    pub driver: D,
    pub description: Description,
    pub limits: QueueLimits,
    graphs: Cache<GraphShape, Arc<D::Graph>>,
    graph_lock: Mutex<()>,
}

impl<D: Driver> Gpu<D> {
    pub fn new(driver: D, description: Description, limits: QueueLimits) -> Self {
        let graphs = Cache::new(limits.graphs);
        Self { driver, description, limits, graphs, graph_lock: Mutex::default() }
    }

    /// Only a compiled pipeline tells the width of other vendors' GPUs.
    pub fn simd_width(&self) -> Option<usize> {
        if self.description.has_matrix_units() {
            return Some(APPLE_SIMD_WIDTH);
        }
        let program = self.description.hardware().fit(Method::Direct { rows: 1 }, Float::F32)?;
        let warn = |cause: &_| tracing::warn!("{}: {cause}", self.description.model);
        let source = self.description.source(&program);
        Some(self.driver.compile(&source).inspect_err(warn).ok()?.1.simd_width)
    }

    /// The pages to map for `len` bytes of host memory that begin `start` bytes into a page, if the
    /// GPU may work on them in place. An output must be whole pages, so that the GPU never writes
    /// to a page while the host may.
    pub fn borrowed_bytes(&self, start: usize, len: usize, is_written: bool) -> Option<usize> {
        let bytes = (start + len).next_multiple_of(self.description.page_bytes);
        let is_allowed = self.description.has_unified_memory
            && len >= self.limits.min_borrowed_bytes
            && bytes <= self.description.largest_buffer_bytes()
            && (!is_written || bytes == len);
        is_allowed.then_some(bytes)
    }

    pub fn graph(&self, shape: &GraphShape) -> Result<Arc<D::Graph>> {
        self.graphs.get_or_make(shape, || {
            let _alone = self.lock_graphs();
            self.driver.compile_graph(shape).map(Arc::new)
        })
    }

    /// MPSGraph is not safe to use from two threads on one device.
    pub fn lock_graphs(&self) -> MutexGuard<'_, ()> {
        lock(&self.graph_lock)
    }
}
