//! Buffers, and the copies between them and the host.

use std::any::Any;
use std::ptr::{self, NonNull};
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, OnceLock};

use super::driver::{BLIT_ALIGNMENT, Command, Driver, Position, Storage};
use super::gpu::Gpu;
use super::queue::{Queue, Staging};
use crate::backend::gpu::{Pool, Pooled};
use crate::backend::{Address, Buffer};
use crate::error::{ErrorKind, Result, bail, error};

/// This rate, about that of a PCIe 3 link, only decides when a command buffer is committed.
const COPIED_BYTES_PER_SECOND: f64 = 10e9;

pub(super) fn seconds_to_copy(bytes: usize) -> f64 {
    bytes as f64 / COPIED_BYTES_PER_SECOND
}

/// A queue, and the memory that is reused in its order.
pub(super) struct Stream<D: Driver> {
    pub gpu: Arc<Gpu<D>>,
    pub queue: Queue<D>,
    blocks: Arc<Pool<Arc<D::Buffer>>>,
    staging: Arc<Pool<Arc<D::Buffer>>>,
    placeholder: OnceLock<Arc<D::Buffer>>,
}

/// A range of an `MTLBuffer`, after which there is room up to the next [`BLIT_ALIGNMENT`].
pub(super) struct MetalBuffer<D: Driver> {
    stream: Arc<Stream<D>>,
    backing: Backing<D>,
    start: usize,
    len: usize,
}

enum Backing<D: Driver> {
    Pooled(Pooled<Arc<D::Buffer>>),
    Unpooled(Arc<D::Buffer>),
    HostPages(Arc<D::Buffer>),
}

impl<D: Driver> Stream<D> {
    pub fn new(gpu: &Arc<Gpu<D>>) -> Arc<Self> {
        Arc::new(Self {
            gpu: Arc::clone(gpu),
            queue: Queue::new(Arc::clone(gpu)),
            blocks: Pool::new(gpu.limits.idle_bytes),
            staging: Pool::new(4 * gpu.limits.staging_bytes),
            placeholder: OnceLock::new(),
        })
    }

    fn storage(&self) -> Storage {
        if self.gpu.description.has_unified_memory { Storage::Shared } else { Storage::Private }
    }

    /// The working set is checked here, because Metal hands out more, and then fails the commands.
    fn new_buffer(&self, bytes: usize, storage: Storage) -> Result<Arc<D::Buffer>> {
        let Gpu { driver, description, .. } = &*self.gpu;
        let (used, total) = (driver.allocated_bytes(), description.working_set_bytes);
        let fits = bytes <= description.largest_buffer_bytes()
            && (storage != self.storage() || bytes <= total.saturating_sub(used));
        let buffer = fits.then(|| driver.new_buffer(bytes, storage)).flatten();
        buffer.map(Arc::new).ok_or_else(|| {
            error!(
                OutOfMemory,
                "can't allocate {bytes} bytes on {}, which has {used} of {total} in use: \
                 drop some tensors, or multiply in parts",
                description.model
            )
        })
    }

    /// Tries again after freeing the memory that queued commands and the pools hold.
    fn retrying<T>(&self, allocate: impl Fn() -> Result<T>) -> Result<T> {
        match allocate() {
            Err(cause) if cause.kind() == ErrorKind::OutOfMemory => {
                self.queue.drain();
                self.blocks.release_idle();
                self.staging.release_idle();
                allocate()
            }
            outcome => outcome,
        }
    }

    fn take_staging(&self, bytes: usize) -> Result<Staging<D>> {
        self.retrying(|| self.staging.take(bytes, |bytes| self.new_buffer(bytes, Storage::Shared)))
    }

    /// Host memory as a buffer, where the GPU shares it.
    ///
    /// # Safety
    /// The bytes must stay valid until the buffer is dropped.
    pub unsafe fn borrow(
        self: &Arc<Self>,
        origin: *mut u8,
        len: usize,
        is_written: bool,
    ) -> Option<MetalBuffer<D>> {
        let start = origin.addr() % self.gpu.description.page_bytes;
        let bytes = self.gpu.borrowed_bytes(start, len, is_written)?;
        let first_page = NonNull::new(origin.wrapping_sub(start))?;
        // SAFETY: these pages hold the caller's bytes, and dropping the buffer waits for its commands.
        let pages = Arc::new(unsafe { self.gpu.driver.wrap_pages(first_page, bytes) }?);
        Some(MetalBuffer {
            stream: Arc::clone(self),
            backing: Backing::HostPages(pages),
            start,
            len,
        })
    }

    /// The buffer that is bound in place of an operand that a kernel doesn't touch.
    pub fn placeholder(&self) -> Result<&Arc<D::Buffer>> {
        if let Some(buffer) = self.placeholder.get() {
            return Ok(buffer);
        }
        let buffer = self.retrying(|| self.new_buffer(16, self.storage()))?;
        Ok(self.placeholder.get_or_init(|| buffer))
    }
}

/// The position of an address in its `MTLBuffer`, and the bytes from there to the end of its range.
pub(super) fn locate<D: Driver>(address: Address<'_>) -> Result<(Position<D>, usize)> {
    if let Address::Device { buffer, byte } = address
        && let Some(buffer) = (buffer as &dyn Any).downcast_ref::<MetalBuffer<D>>()
    {
        return Ok((buffer.position(byte), buffer.len.saturating_sub(byte)));
    }
    bail!(DeviceMismatch, "an operand is not in Metal's memory: upload it first")
}

impl<D: Driver> MetalBuffer<D> {
    pub fn new(stream: &Arc<Stream<D>>, len: usize) -> Result<Self> {
        let description = &stream.gpu.description;
        if len > description.largest_buffer_bytes() {
            bail!(
                OutOfMemory,
                "can't allocate {len} bytes on {}, whose buffers have at most {}: multiply in parts",
                description.model,
                description.largest_buffer_bytes()
            );
        }
        let bytes = len.max(1).next_multiple_of(BLIT_ALIGNMENT);
        let new_buffer = |bytes| stream.new_buffer(bytes, stream.storage());
        let backing = stream.retrying(|| {
            if bytes > stream.gpu.limits.idle_bytes {
                new_buffer(bytes).map(Backing::Unpooled)
            } else {
                stream.blocks.take(bytes, new_buffer).map(Backing::Pooled)
            }
        })?;
        Ok(Self { stream: Arc::clone(stream), backing, start: 0, len })
    }

    pub fn raw(&self) -> &Arc<D::Buffer> {
        match &self.backing {
            Backing::Pooled(buffer) => buffer,
            Backing::Unpooled(buffer) | Backing::HostPages(buffer) => buffer,
        }
    }

    pub fn position(&self, byte: usize) -> Position<D> {
        Position::new(self.raw(), self.start + byte)
    }

    fn host_address(&self, byte: usize) -> *mut u8 {
        self.stream.gpu.driver.contents(self.raw()).wrapping_add(self.start + byte)
    }

    /// Whether no command holds the buffer. An earlier owner's commands count too.
    fn is_idle(&self) -> bool {
        let has_one_owner = || Arc::strong_count(self.raw()) == 1;
        if !has_one_owner() {
            self.stream.queue.poll();
        }
        let is_idle = has_one_owner();
        fence(Ordering::Acquire);
        is_idle
    }

    fn check_range(&self, offset: usize, len: usize) -> Result<()> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            bail!(InvalidArgument, "{len} bytes at {offset} exceed a buffer of {}", self.len);
        }
        Ok(())
    }

    /// The aligned pieces, as first byte and size, that cover a range.
    fn pieces(&self, offset: usize, len: usize) -> impl Iterator<Item = (usize, usize)> {
        let piece = self.stream.gpu.limits.staging_bytes;
        let end = (offset + len).next_multiple_of(BLIT_ALIGNMENT);
        let firsts = (offset - offset % BLIT_ALIGNMENT..end).step_by(piece);
        firsts.map(move |first| (first, piece.min(end - first)))
    }

    fn write_through_staging(&self, offset: usize, source: &[u8]) -> Result<()> {
        let stream = &self.stream;
        let end = offset + source.len();
        for (first, bytes) in self.pieces(offset, source.len()) {
            let staging = stream.take_staging(bytes)?;
            let staged = stream.gpu.driver.contents(&staging);
            // SAFETY: the staging buffer is shared, has `bytes`, and no command holds it.
            let staged = unsafe { std::slice::from_raw_parts_mut(staged, bytes) };
            let (from, to) = (offset.max(first), end.min(first + bytes));
            // A copy moves whole words, so bytes that share one with the range make a round trip.
            for kept in [first..from, to..self.len.min(first + bytes)] {
                if !kept.is_empty() {
                    self.read(kept.start, &mut staged[kept.start - first..kept.end - first])?;
                }
            }
            staged[from - first..to - first].copy_from_slice(&source[from - offset..to - offset]);
            let (source, target) = (Position::new(&*staging, 0), self.position(first));
            let copy = Command::Copy { source, target, bytes };
            // SAFETY: the piece is aligned, and within both buffers.
            unsafe { stream.queue.push_holding(copy, seconds_to_copy(bytes), Some(staging)) };
        }
        Ok(())
    }

    fn read_through_staging(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        let stream = &self.stream;
        let end = offset + target.len();
        for (first, bytes) in self.pieces(offset, target.len()) {
            let staging = stream.take_staging(bytes)?;
            let source = self.position(first);
            let copy = Command::Copy { source, target: Position::new(&*staging, 0), bytes };
            // SAFETY: the piece is aligned, and within both buffers.
            unsafe { stream.queue.push(copy, seconds_to_copy(bytes)) };
            stream.queue.wait()?;
            let staged = stream.gpu.driver.contents(&staging);
            // SAFETY: the staging buffer is shared, has `bytes`, and the copy into it is done.
            let staged = unsafe { std::slice::from_raw_parts(staged, bytes) };
            let (from, to) = (offset.max(first), end.min(first + bytes));
            target[from - offset..to - offset].copy_from_slice(&staged[from - first..to - first]);
        }
        Ok(())
    }
}

impl<D: Driver> Buffer for MetalBuffer<D> {
    fn write(&self, offset: usize, source: &[u8]) -> Result<()> {
        self.check_range(offset, source.len())?;
        if source.is_empty() {
            return Ok(());
        }
        if self.stream.storage() == Storage::Private || !self.is_idle() {
            return self.write_through_staging(offset, source);
        }
        // SAFETY: the range is within the buffer, which is shared and which no command holds.
        unsafe { ptr::copy(source.as_ptr(), self.host_address(offset), source.len()) };
        Ok(())
    }

    fn read(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        self.check_range(offset, target.len())?;
        if self.stream.storage() == Storage::Private && !target.is_empty() {
            return self.read_through_staging(offset, target);
        }
        self.stream.queue.wait()?;
        if !target.is_empty() {
            // SAFETY: the range is within the buffer, which is shared and whose writers are done.
            unsafe { ptr::copy(self.host_address(offset), target.as_mut_ptr(), target.len()) };
        }
        Ok(())
    }

    fn clear(&self) -> Result<()> {
        let bytes = self.len.next_multiple_of(BLIT_ALIGNMENT);
        if bytes > 0 {
            let zero = Command::Zero { target: self.position(0), bytes };
            // SAFETY: the buffer has room for its length rounded up.
            unsafe { self.stream.queue.push(zero, seconds_to_copy(bytes)) };
        }
        Ok(())
    }
}

impl<D: Driver> Drop for MetalBuffer<D> {
    fn drop(&mut self) {
        if matches!(self.backing, Backing::HostPages(_)) && !self.is_idle() {
            self.stream.queue.drain();
        }
    }
}
