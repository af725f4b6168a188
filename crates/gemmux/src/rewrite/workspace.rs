//! The memory in which a rewrite keeps its panels and sums.

use std::cell::Cell;

use crate::backend::{Address, Backend};
use crate::error::{Error, ErrorKind, Result};
use crate::tensor::reserved_words;

/// Panels in host memory should still be in the last-level cache when the kernel reads them.
pub(super) const HOST_WORKSPACE_BYTES: usize = 8 << 20;
/// A GPU needs tiles of thousands of rows and columns to fill its multiprocessors.
const DEVICE_WORKSPACE_BYTES: usize = 256 << 20;
/// A device that is short of memory gets smaller panels, down to this size.
const MIN_WORKSPACE_BYTES: usize = 256 << 10;

/// Each part of the workspace starts on a cache line of any device.
pub(super) const PART_ALIGNMENT: usize = 256;

/// The workspace that a rewrite may take for its panels.
pub(crate) fn workspace_budget(device: &dyn Backend) -> usize {
    device.memory().map_or(HOST_WORKSPACE_BYTES, |memory| {
        DEVICE_WORKSPACE_BYTES.min(memory.largest_buffer_bytes() / 2)
    })
}

/// Where each of these parts ends if they follow each other, with its padding.
pub(super) fn part_ends<const N: usize>(sizes: [usize; N]) -> [usize; N] {
    let mut end = 0_usize;
    sizes.map(|bytes| {
        end = end.saturating_add(bytes.div_ceil(PART_ALIGNMENT).saturating_mul(PART_ALIGNMENT));
        end
    })
}

/// Calls `work` with the address of `bytes` that the device can reach, with unspecified contents.
pub(super) fn with_workspace(
    device: &dyn Backend,
    bytes: usize,
    work: &dyn Fn(Address<'_>) -> Result<()>,
) -> Result<()> {
    if bytes == 0 {
        return work(Address::NULL);
    }
    if let Some(memory) = device.memory() {
        return memory.with_workspace(bytes, work);
    }
    let mut words = reserved_words(bytes + PART_ALIGNMENT)?;
    let start = words.as_mut_ptr().cast::<u8>();
    work(Address::Host(start.wrapping_add(start.align_offset(PART_ALIGNMENT))))
}

/// As [`with_workspace`]. If that memory is refused, nothing has been queued, so `retry` can still do
/// all the work. It gets a smaller budget and the refusal.
pub(super) fn with_workspace_or_retry(
    device: &dyn Backend,
    bytes: usize,
    work: &dyn Fn(Address<'_>) -> Result<()>,
    retry: &dyn Fn(usize, Error) -> Result<()>,
) -> Result<()> {
    let (has_started, budget) = (Cell::new(false), bytes / 4);
    let outcome = with_workspace(device, bytes, &|workspace| {
        has_started.set(true);
        work(workspace)
    });
    let may_retry = !has_started.get() && budget >= MIN_WORKSPACE_BYTES;
    match outcome {
        Err(cause) if may_retry && cause.kind() == ErrorKind::OutOfMemory => retry(budget, cause),
        outcome => outcome,
    }
}
