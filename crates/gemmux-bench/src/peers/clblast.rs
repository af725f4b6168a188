//! CLBlast, in a context of its own on the same device.

use std::cell::RefCell;
use std::ffi::c_int;
use std::ops::Range;
use std::ptr::null_mut;

use anyhow::{Context as _, Result, ensure};
use gemmux::{DType, Element};
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::device::{CL_DEVICE_TYPE_ALL, Device};
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE, ClMem};
use opencl3::types::{CL_BLOCKING, cl_command_queue, cl_event, cl_mem};

use super::blas::{ROW_MAJOR, operation};
use super::library::Library;
use crate::fixtures::queue::{self, largest, placement};
use crate::input::data::{Placement, decoded};
use crate::input::settings::Case;
use crate::input::shape::MatrixVector;
use crate::measure::compare::{Call, Candidate, Fixture, Timer};

/// Some of CLBlast's kernels multiply C by a beta of 0, so its poison is huge instead of NaN.
const FINITE_POISON: u8 = 0x71;

/// CLBlast lays a batch along an axis of the grid, which NVIDIA's driver limits to this.
const MAX_BATCH: usize = 65535;

type Queue<'a> = &'a cl_command_queue;
#[rustfmt::skip]
type TempBufferSize = unsafe extern "C" fn(
    c_int, c_int, c_int, usize, usize, usize,
    usize, usize, usize, usize, usize, usize, Queue<'_>, &mut usize,
) -> c_int;
#[rustfmt::skip]
type GemmWithTempBuffer<T> = unsafe extern "C" fn(
    c_int, c_int, c_int, usize, usize, usize, T, cl_mem, usize, usize, cl_mem, usize, usize,
    T, cl_mem, usize, usize, Queue<'_>, *mut cl_event, cl_mem,
) -> c_int;
#[rustfmt::skip]
type GemmStridedBatched<T> = unsafe extern "C" fn(
    c_int, c_int, c_int, usize, usize, usize,
    T, cl_mem, usize, usize, usize, cl_mem, usize, usize, usize,
    T, cl_mem, usize, usize, usize, usize, Queue<'_>, *mut cl_event,
) -> c_int;
#[rustfmt::skip]
type Gemv<T> = unsafe extern "C" fn(
    c_int, c_int, usize, usize, T, cl_mem, usize, usize, cl_mem, usize, usize,
    T, cl_mem, usize, usize, Queue<'_>, *mut cl_event,
) -> c_int;

fn check(status: c_int) -> Result<()> {
    ensure!(status == 0, "CLBlast status {status}");
    Ok(())
}

pub struct ClBlast {
    library: Library,
    queue: CommandQueue,
    context: Context,
}

/// The memory of all cases of one type.
pub struct ClBlastArena<'a> {
    clblast: &'a ClBlast,
    inputs: Buffer<u8>,
    outputs: RefCell<Buffer<u8>>,
}

pub struct ClBlastFixture<'a> {
    arena: &'a ClBlastArena<'a>,
    case: &'a Case,
    placement: Placement,
}

impl ClBlast {
    pub fn open(model: &str) -> Result<Self> {
        let library = Library::open(&["libclblast.so.1", "libclblast.dylib", "clblast.dll"])?;
        let is_named = |name: String| name.trim() == model;
        let device = (opencl3::platform::get_platforms()?.iter())
            .flat_map(|platform| platform.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default())
            .map(Device::new)
            .find(|device| {
                [device.name(), device.board_name_amd()].into_iter().flatten().any(is_named)
            })
            .with_context(|| format!("no device is called {model}"))?;
        let context = Context::from_device(&device)?;
        Ok(Self { library, queue: CommandQueue::create_default(&context, 0)?, context })
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer<u8>> {
        // SAFETY: no host memory is involved.
        Ok(unsafe { Buffer::create(&self.context, CL_MEM_READ_WRITE, bytes.max(1), null_mut()) }?)
    }
}

impl<'a> ClBlastArena<'a> {
    pub fn new(clblast: &'a ClBlast, cases: &[Case], period: &[u8]) -> Result<Self> {
        let size = cases[0].dtype.size();
        let repeats = (largest(cases, Placement::input_len) * size).div_ceil(period.len());
        let (queue, bytes) = (&clblast.queue, size_of_val(period));
        let (mut first, mut inputs) =
            (clblast.allocate(bytes)?, clblast.allocate(repeats * bytes)?);
        // SAFETY: the write blocks, and the driver checks every range.
        unsafe {
            queue.enqueue_write_buffer(&mut first, CL_BLOCKING, 0, period, &[])?;
            for repeat in 0..repeats {
                queue.enqueue_copy_buffer(&first, &mut inputs, 0, repeat * bytes, bytes, &[])?;
            }
        }
        let outputs = clblast.allocate(largest(cases, Placement::output_len) * size)?;
        Ok(Self { clblast, inputs, outputs: RefCell::new(outputs) })
    }

    pub fn fixture<'r>(&'r self, case: &'r Case) -> ClBlastFixture<'r> {
        ClBlastFixture { arena: self, case, placement: placement(case) }
    }
}

impl ClBlastFixture<'_> {
    /// The case must be in f32 or f64.
    pub fn candidates(&self) -> Vec<Result<Candidate<'_>>> {
        if self.case.dtype == DType::F64 { self.calls::<f64>() } else { self.calls::<f32>() }
    }

    fn calls<T: Element + From<f32>>(&self) -> Vec<Result<Candidate<'_>>> {
        let shape = &self.case.shape;
        if shape.batch > 1 {
            return vec![self.batched::<T>()];
        }
        let gemv = shape.as_matrix_vector().map(|form| self.gemv::<T>(form));
        [self.gemm::<T>()].into_iter().chain(gemv).collect()
    }

    /// # Safety
    /// `F` must be the function's pointer type.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        let letter = if self.case.dtype == DType::F64 { 'D' } else { 'S' };
        // SAFETY: the caller's contract.
        unsafe { self.arena.clblast.library.function(&format!("CLBlast{letter}{name}")) }
    }

    fn handles(&self) -> (cl_command_queue, cl_mem, cl_mem) {
        let ClBlastArena { clblast, inputs, outputs } = self.arena;
        (clblast.queue.get(), inputs.get(), outputs.borrow().get())
    }

    #[rustfmt::skip]
    fn gemm<T: Element + From<f32>>(&self) -> Result<Candidate<'_>> {
        let (shape, (queue, inputs, outputs)) = (&self.case.shape, self.handles());
        let (m, n, k, one, zero) = (shape.m, shape.n, shape.k, T::from(1.0), T::from(0.0));
        let [(a_op, lda), (b_op, ldb)] =
            [shape.a(), shape.b()].map(|matrix| (operation(matrix.transposed), matrix.leading()));
        let mut temp_bytes = 0;
        // SAFETY: the types are those of clblast_c.h, and CLBlast checks the buffers' sizes.
        unsafe {
            // An offset makes it copy an operand, so this asks for the most that a call can need.
            check(self.function::<TempBufferSize>("GemmTempBufferSize")?(
                ROW_MAJOR, a_op, b_op, m, n, k, 1, lda, 1, ldb, 1, n, &queue, &mut temp_bytes,
            ))?;
            let temp = self.arena.clblast.allocate(temp_bytes)?;
            let gemm: GemmWithTempBuffer<T> = self.function("gemmWithTempBuffer")?;
            Ok(Candidate::new("clblast".into(), self, move |copy| {
                let [a, b, c] = self.placement.offsets(copy);
                check(gemm(
                    ROW_MAJOR, a_op, b_op, m, n, k, one, inputs, a, lda, inputs, b, ldb,
                    zero, outputs, c, n, &queue, null_mut(), temp.get(),
                ))
            }))
        }
    }

    #[rustfmt::skip]
    fn batched<T: Element + From<f32>>(&self) -> Result<Candidate<'_>> {
        let (shape, (queue, inputs, outputs)) = (&self.case.shape, self.handles());
        let (m, n, k, one, zero) = (shape.m, shape.n, shape.k, T::from(1.0), T::from(0.0));
        let [(a_op, lda), (b_op, ldb)] =
            [shape.a(), shape.b()].map(|matrix| (operation(matrix.transposed), matrix.leading()));
        // SAFETY: the type is that of clblast_c.h, and CLBlast checks the buffers' sizes.
        unsafe {
            let gemm: GemmStridedBatched<T> = self.function("gemmStridedBatched")?;
            Ok(Candidate::new("clblast".into(), self, move |copy| {
                let [a, b, c] = self.placement.offsets(copy);
                (0..shape.batch).step_by(MAX_BATCH).try_for_each(|first| check(gemm(
                    ROW_MAJOR, a_op, b_op, m, n, k,
                    one, inputs, a + first * m * k, lda, m * k, inputs, b + first * k * n, ldb, k * n,
                    zero, outputs, c + first * m * n, n, m * n,
                    MAX_BATCH.min(shape.batch - first), &queue, null_mut(),
                )))
            }))
        }
    }

    #[rustfmt::skip]
    fn gemv<T: Element + From<f32>>(&self, form: MatrixVector) -> Result<Candidate<'_>> {
        let (queue, inputs, outputs) = self.handles();
        let (rows, cols, op) = (form.stored_rows, form.stored_cols, operation(form.transposed));
        let (one, zero) = (T::from(1.0), T::from(0.0));
        // SAFETY: the type is that of clblast_c.h, and CLBlast checks the buffers' sizes.
        unsafe {
            let gemv: Gemv<T> = self.function("gemv")?;
            Ok(Candidate::new("clblast gemv".into(), self, move |copy| {
                let [a, b, y] = self.placement.offsets(copy);
                let (matrix, x) = if form.matrix_is_a { (a, b) } else { (b, a) };
                check(gemv(
                    ROW_MAJOR, op, rows, cols, one, inputs, matrix, cols, inputs, x, 1,
                    zero, outputs, y, 1, &queue, null_mut(),
                ))
            }))
        }
    }
}

impl Fixture for ClBlastFixture<'_> {
    fn timer<'a>(&'a self, call: Call<'a>) -> Result<Timer<'a>> {
        queue::timer(call, self.placement.copies, || Ok(self.arena.clblast.queue.finish()?))
    }

    fn poison(&self) -> Result<()> {
        let (ClBlastArena { clblast, outputs, .. }, Case { shape, dtype, .. }) =
            (self.arena, self.case);
        let bytes = (shape.batch * shape.c().len() * dtype.size()).next_multiple_of(16);
        let (outputs, pattern) = (&mut outputs.borrow_mut(), [FINITE_POISON; 16]);
        // SAFETY: the driver copies the pattern, and checks the range.
        unsafe { clblast.queue.enqueue_fill_buffer(outputs, &pattern, 0, bytes, &[]) }?;
        Ok(())
    }

    fn read(&self, elements: Range<usize>) -> Result<Vec<f64>> {
        let (ClBlastArena { clblast, outputs, .. }, size) = (self.arena, self.case.dtype.size());
        let (offset, mut bytes) = (elements.start * size, vec![0; elements.len() * size]);
        // SAFETY: the read blocks, and the driver checks the range.
        unsafe {
            clblast.queue.enqueue_read_buffer(
                &outputs.borrow(),
                CL_BLOCKING,
                offset,
                &mut bytes,
                &[],
            )
        }?;
        Ok(decoded(self.case.dtype, &bytes))
    }

    fn drain(&self) -> Option<Result<()>> {
        Some(self.arena.clblast.queue.finish().map_err(Into::into))
    }
}
