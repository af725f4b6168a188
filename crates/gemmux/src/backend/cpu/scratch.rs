//! Working memory, kept by each calling thread from one product to the next.

use std::cell::RefCell;
use std::mem::MaybeUninit;

use crate::error::{Result, error};

#[repr(align(64))]
pub(super) struct Line(#[expect(dead_code, reason = "reached through pointers")] [u8; 64]);

/// Small products take this much of the stack instead, so that they never allocate.
pub(super) const STACK_BYTES: usize = 8 << 10;
const STACK_LINES: usize = STACK_BYTES / size_of::<Line>();

/// A product that is cut along `k` holds one buffer while it borrows another.
const BUFFERS_KEPT: usize = 2;

thread_local! {
    static SPARE: RefCell<Vec<Vec<Line>>> = const { RefCell::new(Vec::new()) };
}

/// Lends `bytes` of uninitialised memory that starts a cache line.
#[inline]
pub(super) fn with_scratch<R>(bytes: usize, work: impl FnOnce(*mut u8) -> R) -> Result<R> {
    let mut on_stack = MaybeUninit::<[Line; STACK_LINES]>::uninit();
    let lines = bytes.div_ceil(size_of::<Line>());
    let mut buffer = if lines > STACK_LINES { Some(take(lines)?) } else { None };
    let result = work(buffer.as_mut().map_or(on_stack.as_mut_ptr().cast(), Vec::as_mut_ptr).cast());
    if let Some(buffer) = buffer {
        keep(buffer);
    }
    Ok(result)
}

fn take(lines: usize) -> Result<Vec<Line>> {
    let spare = SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten();
    spare.filter(|buffer| buffer.capacity() >= lines).map_or_else(|| allocate(lines), Ok)
}

fn keep(buffer: Vec<Line>) {
    // A thread that is ending has nowhere to keep it, and frees it.
    let _ = SPARE.try_with(|spare| {
        let mut spare = spare.borrow_mut();
        if spare.len() < BUFFERS_KEPT {
            spare.push(buffer);
        }
    });
}

/// An empty vector with room for this many lines.
pub(super) fn allocate(lines: usize) -> Result<Vec<Line>> {
    let mut buffer = Vec::new();
    buffer.try_reserve_exact(lines).map_err(|_| {
        let bytes = lines as u128 * size_of::<Line>() as u128;
        error!(OutOfMemory, "can't allocate {bytes} bytes of host memory for packed operands")
    })?;
    Ok(buffer)
}
