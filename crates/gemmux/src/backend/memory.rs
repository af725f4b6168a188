//! The contract of a device's own memory, and of the ways to it.

use std::any::Any;

use serde::{Deserialize, Serialize};

use super::Address;
use crate::error::{Result, bail};

/// The size of a staging buffer. It stays in a core's L2 cache, and is large enough for the
/// driver's time per copy to count for little. A quarter of it, or four times it, loses a third of
/// the rate.
pub(crate) const STAGING_BYTES: usize = 1 << 20;

/// A device's own memory, which the host can't address.
pub(crate) trait Memory: Sync {
    /// A buffer of unspecified contents, aligned for every kernel. `bytes` may be 0.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Buffer>>;

    /// Calls `work` with the address of `bytes` that are reserved for whatever it queues. A captured
    /// graph of that work keeps them. `work` may run kernels, and may call this once more.
    fn with_workspace(&self, bytes: usize, work: &dyn Fn(Address<'_>) -> Result<()>) -> Result<()> {
        work(Address::Device { buffer: &*self.allocate(bytes)?, byte: 0 })
    }

    /// The most that one buffer may hold.
    fn largest_buffer_bytes(&self) -> usize {
        usize::MAX
    }

    /// The expected speed of copies to and from it, which is known without starting the device.
    fn link(&self) -> Link;

    /// A staging buffer for one thread, if the link has staging buffers. They are pooled.
    fn staging_buffer(&self) -> Result<Box<dyn StagingBuffer>> {
        bail!(Unsupported, "this device copies only through its queue")
    }

    /// The expected time of [`borrow`](Self::borrow), or `None` if it would refuse these bytes.
    fn borrowing_seconds(&self, _bytes: usize, _is_written: bool) -> Option<f64> {
        None
    }

    /// Host memory as a buffer, if the device can work on it in place. Dropping that buffer waits
    /// for the work that is queued on it.
    ///
    /// # Safety
    /// Until then the bytes must stay valid, and the host must not write them, nor read them if
    /// the device writes them.
    unsafe fn borrow(
        &self,
        _origin: *mut u8,
        _bytes: usize,
        _is_written: bool,
    ) -> Option<Box<dyn Buffer>> {
        None
    }
}

/// Device memory. Copies take their turn in the queue, and dropping it is safe while work is queued.
pub(crate) trait Buffer: Any + Send + Sync {
    /// Copies from the host. `source` is free again on return.
    fn write(&self, offset: usize, source: &[u8]) -> Result<()>;

    /// Waits for queued work, reports any failure in it, and copies to the host.
    fn read(&self, offset: usize, target: &mut [u8]) -> Result<()>;

    /// Sets every byte to 0.
    fn clear(&self) -> Result<()>;
}

/// The speed of copies between pageable host memory and a device.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Link {
    /// The time of a whole product of tiny host matrices: three copies, a launch and a wait.
    pub round_trip_seconds: f64,
    /// The rate of [`Buffer::write`] and [`Buffer::read`].
    pub queue_bytes_per_second: f64,
    /// The rate through staging buffers that enough threads fill, or `None` if the device has none.
    #[serde(rename = "lane_bytes_per_second")]
    pub pinned_bytes_per_second: Option<f64>,
}

/// [`STAGING_BYTES`] of pinned host memory, whose copies bypass the device's queue and so overlap
/// with kernels.
pub(crate) trait StagingBuffer {
    /// The buffer's contents, which are aligned for every element type.
    fn bytes(&mut self) -> &mut [u8];

    /// Starts to copy its first `len` bytes to a buffer of the same device.
    ///
    /// # Safety
    /// If this succeeds, [`finish`](Self::finish) must be the staging buffer's next use. Until then the
    /// buffer must live, and no queued work may use it.
    unsafe fn send(&mut self, len: usize, target: &dyn Buffer, offset: usize) -> Result<()>;

    /// Starts to fill its first `len` bytes from a buffer of the same device.
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    unsafe fn fetch(&mut self, len: usize, source: &dyn Buffer, offset: usize) -> Result<()>;

    /// Waits for the copy, if one was started.
    fn finish(&mut self) -> Result<()>;
}
