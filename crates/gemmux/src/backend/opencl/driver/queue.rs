//! A started device: its context, and the in-order queue of its work.

use std::collections::VecDeque;
use std::ptr;
use std::sync::{Arc, Mutex};

use opencl_sys::{CL_COMPLETE, CL_CONTEXT_PLATFORM, CL_EVENT_COMMAND_EXECUTION_STATUS};

use super::api::{self, Handle, Status, call, code_name, create};
use super::memory::MemObject;
use super::staging_buffer::MappedStagingBuffer;
use super::{Description, failure};
use crate::backend::STAGING_BYTES;
use crate::backend::gpu::{MAX_IDLE_STAGING_BUFFERS, Pool};
use crate::backend::shader::signals::keeping_handlers;
use crate::error::{Error, Result, bail};
use crate::sync::lock;

/// Idle buffers in the pool may hold the device's memory divided by this.
const IDLE_SHARE: u64 = 8;

/// Once this many events are held, those of finished commands are checked and released.
const UNCHECKED_COMMANDS: usize = 256;

pub(in crate::backend::opencl) struct Queue {
    pub(super) name: String,
    pub(super) description: Description,
    pub(super) pool: Arc<Pool<MemObject>>,
    commands: Mutex<Commands>,
    pub(super) staging_buffers: Arc<Pool<MappedStagingBuffer>>,
    pub(super) queue: Handle,
    /// All staging buffers share this queue, since only one queue at a time may write to a buffer.
    pub(super) copy_queue: Arc<Handle>,
    pub(super) context: Handle,
}

/// A driver need report a command's failure only in that command's event.
#[derive(Default)]
struct Commands {
    unchecked: VecDeque<Handle>,
    /// A failure is never cleared, because OpenCL doesn't say what a queue does after one.
    first_failure: Option<i32>,
}

impl Commands {
    fn check_finished(&mut self) {
        while let Some(event) = self.unchecked.front() {
            let name = CL_EVENT_COMMAND_EXECUTION_STATUS;
            // SAFETY: `value` passes room for the size that it gives.
            let status = api::value::<i32>(|size, to, needed| unsafe {
                call!(event.api, clGetEventInfo(event.raw, name, size, to, needed))
            });
            match status.unwrap_or_else(|code| code) {
                CL_COMPLETE => {}
                code if code < 0 => _ = self.first_failure.get_or_insert(code),
                _ => return,
            }
            self.unchecked.pop_front();
        }
    }
}

impl Queue {
    pub fn start(name: &str, description: &Description) -> Result<Arc<Self>> {
        keeping_handlers(|| Self::create(name, description))
    }

    fn create(name: &str, description: &Description) -> Result<Arc<Self>> {
        let (Handle { raw: id, api, .. }, failed) =
            (&*description.device, |code| failure(name, "start", code));
        let properties = [CL_CONTEXT_PLATFORM, description.platform.raw as isize, 0];
        let (properties, no_data) = (properties.as_ptr(), ptr::null_mut());
        // SAFETY: the properties end in 0, and the one device is their platform's.
        let context = unsafe {
            create!(*api, clCreateContext(properties, 1, id, None, no_data), clReleaseContext)
        };
        let context = context.map_err(failed)?;
        let new_queue = || {
            // SAFETY: the device is the context's.
            let queue = unsafe {
                create!(*api, clCreateCommandQueue(context.raw, *id, 0), clReleaseCommandQueue)
            };
            queue.map_err(failed)
        };
        Ok(Arc::new(Self {
            name: name.into(),
            description: description.clone(),
            pool: Pool::new(
                usize::try_from(description.memory_bytes / IDLE_SHARE).unwrap_or(usize::MAX),
            ),
            commands: Mutex::default(),
            staging_buffers: Pool::new(MAX_IDLE_STAGING_BUFFERS * STAGING_BYTES),
            queue: new_queue()?,
            copy_queue: Arc::new(new_queue()?),
            context,
        }))
    }

    pub(super) fn failure(&self, action: &str, code: i32) -> Error {
        failure(&self.name, action, code)
    }

    /// Takes over the event of a command that was just queued, or reports its refusal.
    pub(super) fn track(&self, action: &str, queued: Status<Handle>) -> Result<()> {
        let event = queued.map_err(|code| self.failure(action, code))?;
        let mut commands = lock(&self.commands);
        commands.unchecked.push_back(event);
        if commands.unchecked.len() >= UNCHECKED_COMMANDS {
            commands.check_finished();
        }
        Ok(())
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the queue is ours.
        let finished = unsafe { call!(self.queue.api, clFinish(self.queue.raw)) };
        let mut commands = lock(&self.commands);
        commands.check_finished();
        commands.first_failure = commands.first_failure.or(finished.err());
        if let Some(code) = commands.first_failure {
            bail!(DeviceFailure, "{} failed to run queued work: {}", self.name, code_name(code));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use opencl_sys::CL_OUT_OF_RESOURCES;

    use super::*;
    use crate::backend::Buffer;
    use crate::backend::opencl::tests::first_description;
    use crate::backend::shader::Driver;

    #[test]
    fn a_failure_that_only_its_event_shows_is_reported_by_every_later_read() {
        let Some(description) = first_description() else { return };
        let queue = Queue::start("opencl:0", &description).unwrap();
        let buffer = queue.allocate(4).unwrap();
        let Handle { raw, api, .. } = queue.context;
        // SAFETY: the context is the queue's.
        let failed = unsafe { create!(api, clCreateUserEvent(raw), clReleaseEvent) }.unwrap();
        // SAFETY: it is a user event, whose status is set once.
        unsafe { call!(api, clSetUserEventStatus(failed.raw, CL_OUT_OF_RESOURCES)) }.unwrap();
        queue.track("fail", Ok(failed)).unwrap();
        for _ in 0..2 * UNCHECKED_COMMANDS {
            buffer.write(0, &[1; 4]).unwrap();
        }
        assert!(lock(&queue.commands).unchecked.len() <= UNCHECKED_COMMANDS);

        let mut target = [0; 4];
        for _ in 0..2 {
            let report = buffer.read(0, &mut target).unwrap_err().to_string();
            assert_eq!(report, "opencl:0 failed to run queued work: CL_OUT_OF_RESOURCES");
            assert_eq!(target, [0; 4]);
        }
    }
}
