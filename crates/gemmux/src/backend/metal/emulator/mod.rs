//! A driver that runs the kernels' own source on the host, and is strict about Metal's rules.
//!
//! Commands run as late as they may, when someone waits for them, so that a missing wait shows.

mod buffer;
mod compiler;
mod declarations;
mod libraries;
mod threads;

use std::collections::VecDeque;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

pub(super) use compiler::{has_clang, is_sanitized, lint, sanitizer_runtime};

use self::buffer::EmulatedBuffer;
use self::compiler::Library;
use self::threads::{Entry, Grid, Scheduler};
use super::description::Description;
use super::driver::{BLIT_ALIGNMENT, Command, Dispatch, Driver, PipelineLimits, Position, Storage};
use super::graph::GraphShape;
use crate::backend::DeviceUsage;
use crate::error::{Result, error};
use crate::sync::lock;

/// The most that `setBytes` takes.
const MAX_INLINE_BYTES: usize = 4096;

/// How the emulated GPU behaves, beyond its description.
#[derive(Clone, Default)]
pub(super) struct Traits {
    pub simd_width: usize,
    /// What its pipelines allow, if that is less than the device's limit.
    pub max_pipeline_threads: Option<usize>,
    pub mps_sums_in_f16: bool,
    /// A planted fault: text to replace in each source, and its replacement.
    pub edit: Option<(&'static str, &'static str)>,
}

#[derive(Default)]
pub(super) struct Counts {
    pub pipelines: AtomicUsize,
    pub graphs: AtomicUsize,
    pub buffers: AtomicUsize,
    pub wrapped_buffers: AtomicUsize,
    pub commits: AtomicUsize,
    pub copies: AtomicUsize,
    pub mps_encodes: AtomicUsize,
}

pub(super) struct Emulator {
    description: Description,
    traits: Traits,
    pub counts: Counts,
    /// Makes the next command buffer fail without running.
    pub fails_next_commit: AtomicBool,
    allocated: Arc<AtomicUsize>,
    graph_in_use: Mutex<()>,
    committed: Mutex<VecDeque<Committed>>,
    scheduler: Mutex<Scheduler>,
}

type Outcome = Arc<OnceLock<Result<()>>>;

struct Committed {
    commands: Arc<[Command<Emulator>]>,
    must_fail: bool,
    outcome: Outcome,
}

fn count(counter: &AtomicUsize) {
    counter.fetch_add(1, Relaxed);
}

impl Emulator {
    pub fn new(description: Description, traits: Traits) -> Self {
        Self {
            description,
            traits,
            counts: Counts::default(),
            fails_next_commit: AtomicBool::new(false),
            allocated: Arc::default(),
            graph_in_use: Mutex::default(),
            committed: Mutex::default(),
            scheduler: Mutex::default(),
        }
    }

    fn max_pipeline_threads(&self) -> usize {
        self.traits.max_pipeline_threads.unwrap_or(self.description.max_threads)
    }

    /// Panics if another thread is using MPSGraph, which it gives the chance to.
    fn use_graph(&self) {
        let _alone = self.graph_in_use.try_lock().expect("two threads use MPSGraph at once");
        std::thread::yield_now();
    }

    fn execute(&self, command: &Command<Self>, scheduler: &mut Scheduler) -> Result<()> {
        let blit_range = |Position { buffer, byte }: &Position<Self>, bytes: usize| {
            assert!(
                bytes > 0 && (byte | bytes).is_multiple_of(BLIT_ALIGNMENT),
                "{bytes} at {byte}"
            );
            buffer.range(*byte, bytes)
        };
        match command {
            Command::Dispatch(dispatch) => return self.dispatch(dispatch, scheduler),
            Command::Copy { source, target, bytes } => {
                count(&self.counts.copies);
                // SAFETY: both ranges were checked.
                unsafe {
                    ptr::copy(blit_range(source, *bytes), blit_range(target, *bytes), *bytes)
                };
            }
            // SAFETY: the range was checked.
            Command::Zero { target, bytes } => unsafe {
                blit_range(target, *bytes).write_bytes(0, *bytes);
            },
            Command::Mps { product, operands } => {
                count(&self.counts.mps_encodes);
                libraries::run_mps(product, operands, self.traits.mps_sums_in_f16);
            }
            Command::Graph { graph, buffers } => {
                let buffers = buffers.each_ref().map(|buffer| &**buffer);
                libraries::run_graph(graph, buffers, self.description.family);
            }
        }
        Ok(())
    }

    /// Makes the checks of Metal's validation layer.
    fn validate(&self, dispatch: &Dispatch<Self>, block_bytes: usize) {
        let &Dispatch { threadgroup_bytes, groups, threads, params, .. } = dispatch;
        assert!(threads <= self.max_pipeline_threads());
        assert!(threadgroup_bytes > 0 && threadgroup_bytes.is_multiple_of(16));
        assert!(threadgroup_bytes <= self.description.max_threadgroup_bytes);
        assert!(groups > 0 && u32::try_from(groups * threads).is_ok());
        assert!(block_bytes == size_of_val(&params) && block_bytes <= MAX_INLINE_BYTES);
    }

    fn dispatch(&self, dispatch: &Dispatch<Self>, scheduler: &mut Scheduler) -> Result<()> {
        let Library { code, buffer_indices, .. } = &*dispatch.pipeline;
        // SAFETY: runtime.h defines these three with these types.
        let (entry, block_bytes, set_flushing) = unsafe {
            (
                *code.get::<Entry>("run_entry").unwrap(),
                code.get::<extern "C" fn() -> usize>("block_bytes").unwrap(),
                code.get::<extern "C" fn(bool)>("set_flushing").unwrap(),
            )
        };
        self.validate(dispatch, block_bytes());

        let (mut params, mut scalars) = (dispatch.params, dispatch.scalars);
        let mut buffers = vec![(&raw mut params).cast()];
        buffers.extend(scalars.iter_mut().map(|scalar| ptr::from_mut(scalar).cast::<u8>()));
        buffers.extend(dispatch.buffers.iter().map(|buffer| buffer.range(0, 0)));
        assert!(buffer_indices.iter().all(|&index| index < buffers.len()), "a buffer is not bound");
        let bytes = dispatch.threadgroup_bytes;
        let memory = EmulatedBuffer::new(bytes, Storage::Private, &Arc::default());
        let (groups, threads, simd_width) =
            (dispatch.groups, dispatch.threads, self.traits.simd_width);
        let grid = Grid { entry, buffers: &buffers, memory: &memory, groups, threads, simd_width };
        set_flushing(self.description.may_flush_subnormals);
        // SAFETY: whoever submitted the dispatch vouched for it.
        let outcome = unsafe { scheduler.run(&grid) };
        set_flushing(false);
        outcome
    }
}

impl Driver for Emulator {
    type Buffer = EmulatedBuffer;
    type Pipeline = Library;
    type Graph = GraphShape;
    type Submission = Outcome;

    fn allocated_bytes(&self) -> usize {
        self.allocated.load(Relaxed)
    }

    fn usage(&self) -> DeviceUsage {
        DeviceUsage { used_memory_bytes: Some(self.allocated_bytes() as u64), ..Default::default() }
    }

    fn new_buffer(&self, bytes: usize, storage: Storage) -> Option<EmulatedBuffer> {
        assert!(bytes <= self.description.max_buffer_bytes, "Metal aborts on {bytes} bytes");
        count(&self.counts.buffers);
        Some(EmulatedBuffer::new(bytes, storage, &self.allocated))
    }

    unsafe fn wrap_pages(&self, start: NonNull<u8>, bytes: usize) -> Option<EmulatedBuffer> {
        assert!((start.addr().get() | bytes).is_multiple_of(self.description.page_bytes));
        count(&self.counts.wrapped_buffers);
        Some(EmulatedBuffer::over(start, bytes))
    }

    fn contents(&self, buffer: &EmulatedBuffer) -> *mut u8 {
        assert_eq!(buffer.storage, Storage::Shared, "the host can't address private memory");
        buffer.range(0, 0)
    }

    fn compile(&self, source: &str) -> Result<(Library, PipelineLimits)> {
        count(&self.counts.pipelines);
        let edited = self.traits.edit.map(|(text, replacement)| source.replace(text, replacement));
        let library = Library::new(edited.as_deref().unwrap_or(source))?;
        let (simd_width, max_threads) = (self.traits.simd_width, self.max_pipeline_threads());
        Ok((library, PipelineLimits { simd_width, max_threads }))
    }

    fn compile_graph(&self, shape: &GraphShape) -> Result<GraphShape> {
        count(&self.counts.graphs);
        self.use_graph();
        Ok(*shape)
    }

    unsafe fn submit(&self, commands: &Arc<[Command<Self>]>) -> Outcome {
        count(&self.counts.commits);
        if commands.iter().any(|command| matches!(command, Command::Graph { .. })) {
            self.use_graph();
        }
        let outcome = Outcome::default();
        lock(&self.committed).push_back(Committed {
            commands: Arc::clone(commands),
            must_fail: self.fails_next_commit.swap(false, Relaxed),
            outcome: Arc::clone(&outcome),
        });
        outcome
    }

    fn is_finished(&self, submission: &Outcome) -> bool {
        submission.get().is_some()
    }

    fn wait(&self, submission: &Outcome) -> Result<()> {
        while submission.get().is_none() {
            let mut scheduler = lock(&self.scheduler);
            if submission.get().is_some() {
                break;
            }
            let oldest = lock(&self.committed).pop_front().expect("an earlier command panicked");
            let outcome = if oldest.must_fail {
                Err(error!(DeviceFailure, "the command buffer was aborted"))
            } else {
                oldest.commands.iter().try_for_each(|command| self.execute(command, &mut scheduler))
            };
            drop(oldest.commands);
            oldest.outcome.get_or_init(|| outcome);
        }
        submission.wait().clone()
    }
}
