//! The conversion pass, for operands that the kernels don't read as they are stored.

use std::mem::MaybeUninit;
use std::ops::Range;

use gemmux_microkernels::{Kernels, Panels, RawMatrix};

use super::integer::Integers;
use super::pool;
use super::product::{blocks, host};
use crate::backend::Address;
use crate::error::Result;
use crate::format::{Conversion, Decoder, Float, Integer};
use crate::host::interrupt::Watch;
use crate::host::limits::available_threads;

/// Converting this many elements takes some tens of microseconds, which repays a thread.
const TASK_LEN: usize = 1 << 16;

/// This many elements pass through `f32` at once, in L1. It is a multiple of every vector's lanes.
const BUFFER_LEN: usize = 1024;

/// Converts a run of the finest axis, given its source, its target and its length.
type ConvertRun<'a> = &'a (dyn Fn(*mut u8, *mut u8, usize) + Sync);

/// # Safety
/// As for [`Conversion::run_on_host`]. The kernels must accumulate in `f32`.
pub(super) unsafe fn run(
    job: &Conversion,
    from: *mut u8,
    to: *mut u8,
    kernels: &Kernels,
) -> Result<()> {
    let stride = job.strides[0] * job.source.size() as isize;
    // SAFETY: each run is a part of the arrays that the caller guarantees.
    unsafe {
        match (job.source.decoder(), job.target) {
            (Decoder::Byte(value_of), Float::F16 | Float::Bf16) => {
                look_up::<2>(job, value_of, from, to)
            }
            (Decoder::Byte(value_of), Float::F32) => look_up::<4>(job, value_of, from, to),
            (Decoder::Byte(value_of), Float::F64) => look_up::<8>(job, value_of, from, to),
            (Decoder::Integer(format), target) => {
                for_each_run(job, from, to, &|origin, to, len| {
                    to_floats(Integers { origin, strides: [0, stride], format }, len, (to, target));
                })
            }
            (Decoder::Complex(_), _) => unreachable!("the parts of complex numbers are converted"),
            // The kernels read such an operand in place, so no product waits for this copy.
            (Decoder::Float(source), target) if source == target => {
                job.run_on_host(from, to);
                Ok(())
            }
            (Decoder::Float(source), target) => for_each_run(job, from, to, &|origin, to, len| {
                let row =
                    RawMatrix { origin, row_stride: 0, col_stride: stride, dtype: source.into() };
                widen(row, len, (to, target), kernels);
            }),
        }
    }
}

/// Decodes bytes through a table of their values, which are `SIZE` bytes wide.
unsafe fn look_up<const SIZE: usize>(
    job: &Conversion,
    value_of: fn(u8) -> f32,
    from: *mut u8,
    to: *mut u8,
) -> Result<()> {
    let (mut table, stride) = ([[0; SIZE]; 256], job.strides[0]);
    for (code, entry) in (0..=u8::MAX).zip(&mut table) {
        job.target.encode(value_of(code).into(), entry);
    }
    for_each_run(job, from, to, &|from, to, len| {
        let (to, table, stride) = (to.cast::<[u8; SIZE]>(), &table, stride);
        for index in 0..len {
            // SAFETY: both elements are within the run, which the caller guarantees.
            unsafe {
                to.add(index).write(table[usize::from(*from.offset(index as isize * stride))])
            };
        }
    })
}

/// Converts a row of integers to the nearest floats.
unsafe fn to_floats(row: Integers, len: usize, (to, target): (*mut u8, Float)) {
    let mut buffer = [0_i64; BUFFER_LEN / 4];
    for part in blocks(len, buffer.len()) {
        let wide = Integers::row_major(buffer.as_mut_ptr().cast(), 0, Integer::Signed(8));
        // SAFETY: the caller guarantees the row and its copy, and the buffer holds the part.
        unsafe {
            row.at(0, part.start).copy_to(wide, (1, part.len()));
            for (index, &value) in part.zip(&buffer) {
                let value = if row.format == Integer::Unsigned(8) {
                    value as u64 as f64
                } else {
                    value as f64
                };
                let mut bytes = [0; size_of::<f64>()];
                match target {
                    Float::F32 => to.cast::<f32>().add(index).write(value as f32),
                    Float::F64 => to.cast::<f64>().add(index).write(value),
                    Float::F16 | Float::Bf16 => {
                        target.encode(value, &mut bytes);
                        to.cast::<[u8; 2]>().add(index).write([bytes[0], bytes[1]]);
                    }
                }
            }
        }
    }
}

/// Converts a row of `f32` or a narrower type to `f32` or `f64`.
unsafe fn widen(row: RawMatrix, len: usize, (to, target): (*mut u8, Float), kernels: &Kernels) {
    let mut buffer = MaybeUninit::<[f32; BUFFER_LEN]>::uninit();
    let buffer = RawMatrix::row_major(buffer.as_mut_ptr().cast(), BUFFER_LEN, kernels.accumulator);
    for part in blocks(len, BUFFER_LEN) {
        let (pack, to) =
            (kernels.of(row.dtype).pack_b, to.wrapping_add(part.start * target.size()));
        // SAFETY: the caller guarantees the row and its copy, and packing fills the buffer's start.
        unsafe {
            pack(row.at(0, part.start), (1, part.len()), Panels::whole(buffer));
            let values = std::slice::from_raw_parts(buffer.origin.cast::<f32>(), part.len());
            if target == Float::F32 {
                to.copy_from_nonoverlapping(buffer.origin, size_of_val(values));
                continue;
            }
            for (index, &value) in values.iter().enumerate() {
                to.cast::<f64>().add(index).write_unaligned(value.into());
            }
        }
    }
}

/// Cuts the target into tasks for the thread pool, and each task into runs of the finest axis.
fn for_each_run(
    job: &Conversion,
    from: *mut u8,
    to: *mut u8,
    convert: ConvertRun<'_>,
) -> Result<()> {
    let Conversion { lens: [inner, middle, _], strides, .. } = *job;
    let [from, to] = [from, to].map(Address::Host);
    let convert_range = |Range { mut start, end }: Range<usize>| {
        while start < end {
            let position = [start % inner, start / inner % middle, start / inner / middle];
            let offset: isize = position.iter().zip(strides).map(|(&i, s)| i as isize * s).sum();
            let from = from.moved_by(offset * job.source.size() as isize);
            let len = (inner - position[0]).min(end - start);
            convert(host(from), host(to.moved_by((start * job.target.size()) as isize)), len);
            start += len;
        }
    };
    in_tasks(job.len(), TASK_LEN, &convert_range)
}

/// Cuts `0..len` into ranges of `each` for the thread pool.
pub(super) fn in_tasks(len: usize, each: usize, run: &(dyn Fn(Range<usize>) + Sync)) -> Result<()> {
    let tasks = len.div_ceil(each);
    if tasks == 1 {
        run(0..len);
        return Ok(());
    }
    Watch::with_current(|watch| {
        pool::run(available_threads(), tasks, watch, &|_, task| {
            if !watch.poll() {
                run(task * each..len.min((task + 1) * each));
            }
        });
        watch.outcome()
    })
}
