//! Pooled device memory, and copies to and from it. Kernels reach a buffer by its address, so the
//! limit on a descriptor's range doesn't apply.

use std::any::Any;
use std::sync::Arc;
use std::{mem, slice};

use ash::vk;
use gpu_allocator::MemoryLocation;
use gpu_allocator::vulkan::{Allocation, AllocationCreateDesc, AllocationScheme};

use super::queue::Queue;
use super::stream::{Stage, Stream};
use crate::backend::gpu::Pooled;
use crate::backend::{Buffer, STAGING_BYTES, StagingBuffer};
use crate::error::{Result, bail, error};
use crate::sync::lock;

/// Every buffer starts on a cache line of any device.
const ALIGNMENT: u64 = 256;

/// A `VkBuffer` with its memory.
pub(super) struct Block {
    pub raw: vk::Buffer,
    address: u64,
    allocation: Allocation,
    /// Commands on this stream may outlast their buffer's owner.
    stream: Arc<Stream>,
}

impl Block {
    pub fn new(stream: &Arc<Stream>, bytes: usize, location: MemoryLocation) -> Result<Self> {
        use vk::BufferUsageFlags as Usage;
        let (gpu, action) = (&stream.gpu, format!("allocate {bytes} bytes"));
        let (name, largest, failed) =
            (&gpu.name, gpu.physical.hardware.max_buffer_bytes, gpu.failed(&action));
        if bytes > largest && location == MemoryLocation::GpuOnly {
            bail!(
                OutOfMemory,
                "{name} allocates at most {largest} bytes at once, not {bytes}: multiply in parts"
            );
        }
        let reach = if location == MemoryLocation::CpuToGpu {
            Usage::UNIFORM_BUFFER
        } else {
            Usage::STORAGE_BUFFER
        };
        let info = vk::BufferCreateInfo::default()
            .size(bytes.next_multiple_of(16) as u64)
            .usage(reach | Usage::TRANSFER_SRC | Usage::TRANSFER_DST | Usage::SHADER_DEVICE_ADDRESS)
            .sharing_mode(if gpu.families.len() > 1 {
                vk::SharingMode::CONCURRENT
            } else {
                vk::SharingMode::EXCLUSIVE
            })
            .queue_family_indices(&gpu.families);
        // SAFETY: the size is within the device's limit, and the allocation meets the buffer's needs.
        unsafe {
            let raw = gpu.device.create_buffer(&info, None).map_err(failed)?;
            let mut block = Self {
                raw,
                address: 0,
                allocation: Allocation::default(),
                stream: Arc::clone(stream),
            };
            let mut requirements = gpu.device.get_buffer_memory_requirements(raw);
            requirements.alignment = requirements.alignment.max(ALIGNMENT);
            let allocation_scheme = AllocationScheme::GpuAllocatorManaged;
            let request = AllocationCreateDesc {
                name: "",
                requirements,
                location,
                linear: true,
                allocation_scheme,
            };
            let allocation = lock(&gpu.allocator).allocate(&request);
            block.allocation =
                allocation.map_err(|_| failed(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY))?;
            gpu.device
                .bind_buffer_memory(raw, block.allocation.memory(), block.allocation.offset())
                .map_err(failed)?;
            block.address = gpu
                .device
                .get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(raw));
            Ok(block)
        }
    }

    /// Where the host sees it, if it is not only the GPU's.
    pub fn mapped(&self) -> *mut u8 {
        self.allocation.mapped_ptr().expect("the memory is visible to the host").as_ptr().cast()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        _ = self.stream.wait();
        // SAFETY: no command that uses it is under way.
        unsafe { self.stream.gpu.device.destroy_buffer(self.raw, None) };
        _ = lock(&self.stream.gpu.allocator).free(mem::take(&mut self.allocation));
    }
}

pub(in crate::backend::vulkan) struct DeviceBuffer {
    block: Pooled<Block>,
    bytes: usize,
    queue: Arc<Queue>,
}

impl DeviceBuffer {
    pub(super) fn new(queue: &Arc<Queue>, bytes: usize) -> Result<Self> {
        let block = queue
            .pool
            .take(bytes, |size| Block::new(&queue.stream, size, MemoryLocation::GpuOnly))?;
        Ok(Self { block, bytes, queue: Arc::clone(queue) })
    }

    pub(super) fn address(&self) -> u64 {
        self.block.address
    }

    /// Two staging buffers on the kernels' stream, so that the host fills or empties one while the
    /// device copies the other.
    fn staging_pair(&self) -> Result<[Staging; 2]> {
        let staging = || Staging::new(&self.queue, &self.queue.stream);
        Ok([staging()?, staging()?])
    }
}

impl Buffer for DeviceBuffer {
    fn write(&self, offset: usize, source: &[u8]) -> Result<()> {
        let mut pair = self.staging_pair()?;
        for (nth, piece) in source.chunks(STAGING_BYTES).enumerate() {
            let staging = &mut pair[nth % 2];
            staging.finish()?;
            staging.bytes()[..piece.len()].copy_from_slice(piece);
            staging.copy(piece.len(), (self, offset + nth * STAGING_BYTES), true)?;
        }
        pair.iter_mut().try_for_each(Staging::finish)
    }

    fn read(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        let (mut pair, len) = (self.staging_pair()?, target.len());
        let fetch = |staging: &mut Staging, nth: usize| match len.checked_sub(nth * STAGING_BYTES) {
            Some(left @ 1..) => {
                staging.copy(left.min(STAGING_BYTES), (self, offset + nth * STAGING_BYTES), false)
            }
            _ => Ok(()),
        };
        fetch(&mut pair[0], 0)?;
        // Waiting first leaves the target untouched by the results of failed work.
        self.queue.stream.wait()?;
        for (nth, piece) in target.chunks_mut(STAGING_BYTES).enumerate() {
            fetch(&mut pair[1 - nth % 2], nth + 1)?;
            pair[nth % 2].finish()?;
            piece.copy_from_slice(&pair[nth % 2].bytes()[..piece.len()]);
        }
        Ok(())
    }

    fn clear(&self) -> Result<()> {
        let (stream, bytes) = (&self.queue.stream, self.bytes.max(1).next_multiple_of(4) as u64);
        // SAFETY: the batch is open, and the block holds whole vectors.
        stream.record((Stage::COPY, 0.0), &[], |batch, _| unsafe {
            stream.gpu.device.cmd_fill_buffer(batch, self.block.raw, 0, bytes, 0)
        })
    }
}

/// Host memory that the device can copy to and from.
pub(super) struct Staging {
    block: Pooled<Block>,
    stream: Arc<Stream>,
    /// The stream's count of batches after the copy under way.
    copy: Option<u64>,
}

impl Staging {
    pub fn new(queue: &Queue, stream: &Arc<Stream>) -> Result<Self> {
        let block = queue.staging_buffers.take(STAGING_BYTES, |bytes| {
            let block = Block::new(&queue.stream, bytes, MemoryLocation::GpuToCpu)?;
            // SAFETY: that many bytes are mapped.
            unsafe { block.mapped().write_bytes(0, bytes) };
            Ok(block)
        })?;
        Ok(Self { block, stream: Arc::clone(stream), copy: None })
    }

    fn copy(
        &mut self,
        len: usize,
        (other, offset): (&dyn Buffer, usize),
        is_sent: bool,
    ) -> Result<()> {
        let stream = &self.stream;
        let fits =
            |it: &&DeviceBuffer| len <= STAGING_BYTES && offset.saturating_add(len) <= it.bytes;
        let other = (other as &dyn Any).downcast_ref().filter(fits);
        let other = other.ok_or_else(|| {
            error!(DeviceFailure, "{} can't copy beyond its buffers", stream.gpu.name)
        })?;
        let ends = [(self.block.raw, 0), (other.block.raw, offset as u64)];
        let [(from, src_offset), (to, dst_offset)] =
            if is_sent { ends } else { [ends[1], ends[0]] };
        if len > 0 {
            stream.record((Stage::COPY, 0.0), &[], |batch, _| {
                let region = vk::BufferCopy { src_offset, dst_offset, size: len as u64 };
                // SAFETY: the batch is open, and the range lies within both buffers.
                unsafe { stream.gpu.device.cmd_copy_buffer(batch, from, to, &[region]) };
                stream.barrier(batch, Stage::COPY, Stage::HOST);
            })?;
        }
        self.copy = Some(stream.submit()?);
        Ok(())
    }
}

impl StagingBuffer for Staging {
    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are mapped and initialised, and each copy ends before their next use.
        unsafe { slice::from_raw_parts_mut(self.block.mapped(), STAGING_BYTES) }
    }

    unsafe fn send(&mut self, len: usize, target: &dyn Buffer, offset: usize) -> Result<()> {
        self.copy(len, (target, offset), true)
    }

    unsafe fn fetch(&mut self, len: usize, source: &dyn Buffer, offset: usize) -> Result<()> {
        self.copy(len, (source, offset), false)
    }

    fn finish(&mut self) -> Result<()> {
        self.copy.take().map_or(Ok(()), |count| self.stream.wait_for(count))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        _ = self.finish();
    }
}
