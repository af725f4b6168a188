//! A started device as the shader layer sees it.

use std::sync::Arc;
use std::time::Instant;

use arrayvec::ArrayVec;
use ash::vk;
use gemmux_spirv::FloatControl;

use super::Physical;
use super::gpu::Gpu;
use super::memory::{Block, DeviceBuffer, Staging};
use super::pipelines::{Bindings, Pipeline, SLOT_BYTES};
use super::stream::{Stage, Stream, Use};
use crate::backend::gpu::{MAX_IDLE_STAGING_BUFFERS, Pool};
use crate::backend::shader::device::Adapter;
use crate::backend::shader::signals::keeping_handlers;
use crate::backend::shader::{Driver, Elements, Launch, Params, Program};
use crate::backend::{STAGING_BYTES, StagingBuffer};
use crate::error::{Result, error};
use crate::format::Float;

/// Idle buffers in the pool may hold the device's memory divided by this.
const IDLE_SHARE: u64 = 8;

pub(in crate::backend::vulkan) struct Queue {
    pub(super) stream: Arc<Stream>,
    /// The stream for copies beside the kernels. On a device with one queue it is the same one.
    copies: Arc<Stream>,
    pub(super) pool: Arc<Pool<Block>>,
    pub(super) staging_buffers: Arc<Pool<Block>>,
    bindings: Bindings,
}

/// The parameters of the dialect's `KERNEL`, whose scalars have the type `T`.
#[repr(C)]
struct Arguments<T> {
    params: Params,
    scalars: [T; 2],
    addresses: [u64; 5],
}

const _: () = assert!(size_of::<Arguments<f64>>() <= SLOT_BYTES);

impl Adapter for Physical {
    type Queue = Queue;

    fn start(&self, name: &str) -> Result<Arc<Queue>> {
        let gpu = keeping_handlers(|| Gpu::start(name, self))?;
        let stream = Stream::new(&gpu, gpu.families[0])?;
        let copies = gpu.families.get(1).map(|&family| Stream::new(&gpu, family));
        Ok(Arc::new(Queue {
            copies: copies.transpose()?.unwrap_or_else(|| Arc::clone(&stream)),
            pool: Pool::new(
                usize::try_from(self.description.memory_bytes / IDLE_SHARE).unwrap_or(usize::MAX),
            ),
            staging_buffers: Pool::new(MAX_IDLE_STAGING_BUFFERS * STAGING_BYTES),
            bindings: Bindings::new(&stream)?,
            stream,
        }))
    }

    fn pci_address(&self) -> Option<[u32; 3]> {
        self.pci_address
    }

    fn keeps_f32_subnormals(&self) -> bool {
        // No control says what the matrix units make of subnormal bf16 values.
        let has_bf16_matrices = self.description.matrices.iter().any(|it| it.0 == Elements::Bf16);
        self.description.follows(FloatControl::KeepsSubnormals, 32) && !has_bf16_matrices
    }

    fn wait(queue: &Queue) -> Result<()> {
        queue.stream.wait()
    }

    fn staging_buffer(queue: &Queue) -> Result<Box<dyn StagingBuffer>> {
        Ok(Box::new(Staging::new(queue, &queue.copies)?))
    }
}

/// The stream decides when to submit, and a launch that is long enough for a watchdog ends its batch.
impl Driver for Queue {
    type Compiled = Pipeline;
    type Buffer = DeviceBuffer;

    fn source(&self, program: &Program) -> String {
        let physical = &self.stream.gpu.physical;
        let source = physical.description.source(program);
        physical
            .planted_fault
            .iter()
            .fold(source, |source, [text, mistake]| source.replace(text, mistake))
    }

    fn compile(&self, program: &Program) -> Result<(Pipeline, usize)> {
        let Gpu { name, physical, .. } = &*self.stream.gpu;
        let words =
            gemmux_spirv::translate(&self.source(program), &physical.description.options(program));
        let words = words
            .map_err(|cause| error!(DeviceFailure, "{name} failed to build {program}: {cause}"))?;
        let start = Instant::now();
        let pipeline = keeping_handlers(|| self.bindings.build(program, &words))?;
        tracing::debug!(
            "{name} built {program} from {} words in {:.2?}",
            words.len(),
            start.elapsed()
        );
        Ok((pipeline, program.threads))
    }

    fn allocate(self: &Arc<Self>, bytes: usize) -> Result<DeviceBuffer> {
        DeviceBuffer::new(self, bytes)
    }

    unsafe fn launch(&self, pipeline: &Pipeline, launch: &Launch<DeviceBuffer>) -> Result<()> {
        let (device, Bindings { arguments, set, layout, .. }) =
            (&self.stream.gpu.device, &self.bindings);
        let (params, addresses) =
            (launch.params, launch.buffers.map(|it| it.map_or(0, DeviceBuffer::address)));
        // Only C and the carry are written.
        let uses =
            addresses.into_iter().zip([false, false, true, false, true]).filter(|it| it.0 != 0);
        let uses = ArrayVec::<_, 5>::from_iter(
            uses.map(|(buffer, is_written)| Use { buffer, is_written }),
        );
        // SAFETY: the caller's contract. The batch is open, and the slot is this command's own.
        self.stream.record((Stage::KERNEL, launch.seconds), &uses, |batch, slot| unsafe {
            let (to, compute) =
                (arguments.mapped().add(slot * SLOT_BYTES), vk::PipelineBindPoint::COMPUTE);
            match launch.program.input {
                Float::F64 => to.cast::<Arguments<f64>>().write(Arguments {
                    params,
                    scalars: launch.scalars,
                    addresses,
                }),
                Float::F32 | Float::F16 | Float::Bf16 => {
                    let scalars = launch.scalars.map(|it| it as f32);
                    to.cast::<Arguments<f32>>().write(Arguments { params, scalars, addresses });
                }
            }
            device.cmd_bind_pipeline(batch, compute, pipeline.raw);
            device.cmd_bind_descriptor_sets(
                batch,
                compute,
                *layout,
                0,
                &[*set],
                &[(slot * SLOT_BYTES) as u32],
            );
            device.cmd_dispatch(batch, (launch.grid_threads / launch.group_threads) as u32, 1, 1);
        })
    }
}
