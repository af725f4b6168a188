//! A stream as the driver of the shared kernels.

use std::sync::Arc;

use super::description::{APPLE_SIMD_WIDTH, Description};
use super::driver::{Command, Dispatch, Driver, PipelineLimits};
use super::memory::{MetalBuffer, Stream};
use crate::backend::shader::{self, Launch, Program};
use crate::error::{Result, bail, error};

impl Description {
    pub fn source(&self, program: &Program) -> String {
        let source = program.source(include_str!("dialect.metal"), include_str!("matrix.metal"));
        format!("#define HAS_64_BIT_INTEGERS {}\n{source}", u8::from(self.has_64_bit_integers()))
    }
}

impl<D: Driver> shader::Driver for Stream<D> {
    type Compiled = Arc<D::Pipeline>;
    type Buffer = MetalBuffer<D>;

    fn source(&self, program: &Program) -> String {
        self.gpu.description.source(program)
    }

    fn compile(&self, program: &Program) -> Result<(Arc<D::Pipeline>, usize)> {
        let (pipeline, PipelineLimits { simd_width, max_threads }) =
            (self.gpu.driver.compile(&self.source(program)))
                .map_err(|cause| error!(Unsupported, "Metal failed to build {program}: {cause}"))?;
        if program.method.uses_matrix_units() && simd_width != APPLE_SIMD_WIDTH {
            bail!(Unsupported, "{program} is not written for SIMD groups of {simd_width} threads");
        }
        Ok((Arc::new(pipeline), max_threads))
    }

    fn allocate(self: &Arc<Self>, bytes: usize) -> Result<MetalBuffer<D>> {
        MetalBuffer::new(self, bytes)
    }

    fn first_byte(buffer: &MetalBuffer<D>) -> usize {
        buffer.position(0).byte
    }

    unsafe fn launch(&self, code: &Self::Compiled, launch: &Launch<MetalBuffer<D>>) -> Result<()> {
        let placeholder = self.placeholder()?;
        let dispatch = Dispatch {
            pipeline: Arc::clone(code),
            params: launch.params,
            scalars: launch.scalars.map(|scalar| scalar as f32),
            buffers: launch.buffers.map(|it| Arc::clone(it.map_or(placeholder, MetalBuffer::raw))),
            // Every kernel declares the argument, so even one that doesn't use it gets some.
            threadgroup_bytes: launch.program.shared_bytes().max(16),
            groups: launch.grid_threads / launch.group_threads,
            threads: launch.group_threads,
        };
        // SAFETY: the caller's contract.
        unsafe { self.queue.push(Command::Dispatch(Box::new(dispatch)), launch.seconds) };
        Ok(())
    }

    /// A Metal queue reports each failure only once, so the tests get a stream of their own.
    fn for_known_answers(self: &Arc<Self>) -> Arc<Self> {
        Self::new(&self.gpu)
    }
}
