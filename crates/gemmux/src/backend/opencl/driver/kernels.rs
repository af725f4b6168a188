//! Building the shared kernels, and launching them.

use std::ptr::{self, null};
use std::sync::{Arc, Mutex};

use opencl_sys::{CL_KERNEL_LOCAL_MEM_SIZE, CL_KERNEL_WORK_GROUP_SIZE, CL_PROGRAM_BUILD_LOG};

use super::Queue;
use super::api::{self, Handle, Status, call, create, enqueue};
use super::memory::DeviceBuffer;
use crate::backend::shader::signals::keeping_handlers;
use crate::backend::shader::{Driver, Launch, Program};
use crate::error::{Error, Result, bail};
use crate::format::Float;
use crate::sync::lock;

/// A kernel object, which keeps its program alive. It is locked from the setting of its arguments
/// until it is queued.
pub(in crate::backend::opencl) struct CompiledKernel(Mutex<Handle>);

fn set_arguments(kernel: &Handle, launch: &Launch<'_, DeviceBuffer>) -> Status {
    fn set<T>(kernel: &Handle, index: u32, value: &T) -> Status {
        let value = ptr::from_ref(value).cast();
        // SAFETY: the driver copies the value, and checks its size against the parameter's.
        unsafe { call!(kernel.api, clSetKernelArg(kernel.raw, index, size_of::<T>(), value)) }
    }
    set(kernel, 0, &launch.params)?;
    for (index, scalar) in (1..).zip(launch.scalars) {
        match launch.program.input {
            Float::F64 => set(kernel, index, &scalar)?,
            Float::F32 | Float::F16 | Float::Bf16 => set(kernel, index, &(scalar as f32))?,
        }
    }
    (3..).zip(launch.buffers).try_for_each(|(index, buffer)| {
        set(kernel, index, &buffer.map_or(ptr::null_mut(), DeviceBuffer::raw))
    })
}

impl Queue {
    /// The error of a failed build holds the compiler's log.
    fn build(&self, program: &Program) -> Result<(CompiledKernel, usize)> {
        let action = format!("build {program}");
        let (device, failed) = (self.description.device.raw, |code| self.failure(&action, code));
        let (Handle { raw: context, api, .. }, source) = (&self.context, self.source(program));
        let (mut text, len) = (source.as_ptr().cast(), source.len());
        // SAFETY: the driver copies the one source, of that length.
        let compiled = unsafe {
            create!(*api, clCreateProgramWithSource(*context, 1, &mut text, &len), clReleaseProgram)
        };
        let compiled = compiled.map_err(failed)?;
        let (raw, options) = (compiled.raw, c"-cl-std=CL1.2".as_ptr());
        // SAFETY: the device is the context's, and without a callback the call ends with the build.
        let outcome =
            unsafe { call!(api, clBuildProgram(raw, 1, &device, options, None, ptr::null_mut())) };
        // SAFETY: `text` passes room for the size that it gives.
        let log = api::text(|size, to, needed| unsafe {
            call!(api, clGetProgramBuildInfo(raw, device, CL_PROGRAM_BUILD_LOG, size, to, needed))
        });
        let log = log.unwrap_or_default();
        if let Err(cause) = outcome.map_err(failed) {
            return Err(Error::new(cause.kind(), format!("{cause}\n{log}")));
        }
        tracing::debug!("{} built {program:?} {log}", self.name);

        // SAFETY: the program is built, and the name is a C string.
        let kernel =
            unsafe { create!(*api, clCreateKernel(raw, c"entry".as_ptr()), clReleaseKernel) };
        let kernel = kernel.map_err(failed)?;
        let raw = kernel.raw;
        let query = |name| {
            // SAFETY: `value` passes room for the size that it gives.
            move |size, to, needed| unsafe {
                call!(api, clGetKernelWorkGroupInfo(raw, device, name, size, to, needed))
            }
        };
        let max_threads = api::value(query(CL_KERNEL_WORK_GROUP_SIZE)).map_err(failed)?;
        let bytes = api::value::<u64>(query(CL_KERNEL_LOCAL_MEM_SIZE)).map_err(failed)?;
        if bytes > self.description.hardware.max_shared_bytes as u64 {
            let device = &self.name;
            bail!(
                Unsupported,
                "{device} failed to {action}: it needs {bytes} bytes of local memory"
            );
        }
        Ok((CompiledKernel(Mutex::new(kernel)), max_threads))
    }
}

impl Driver for Queue {
    type Compiled = CompiledKernel;
    type Buffer = DeviceBuffer;

    fn source(&self, program: &Program) -> String {
        let source = program.source(include_str!("../dialect.cl"), "");
        match self.description.planted_fault {
            Some([text, mistake]) => source.replace(text, mistake),
            None => source,
        }
    }

    fn compile(&self, program: &Program) -> Result<(CompiledKernel, usize)> {
        keeping_handlers(|| self.build(program))
    }

    fn allocate(self: &Arc<Self>, bytes: usize) -> Result<DeviceBuffer> {
        DeviceBuffer::new(self, bytes)
    }

    unsafe fn launch(&self, kernel: &CompiledKernel, launch: &Launch<DeviceBuffer>) -> Result<()> {
        let (queue, grid, group) = (&self.queue, &launch.grid_threads, &launch.group_threads);
        let kernel = lock(&kernel.0);
        // SAFETY: the caller's contract. Each size is for the one dimension.
        let queued = set_arguments(&kernel, launch).and_then(|()| unsafe {
            enqueue!(queue, clEnqueueNDRangeKernel(kernel.raw, 1, null(), grid, group))
        });
        drop(kernel);
        self.track("queue a kernel", queued)
    }

    /// A driver need not start queued work before a wait.
    fn flush(&self) -> Result<()> {
        self.queue.flush().map_err(|code| self.failure("start queued work", code))
    }
}
