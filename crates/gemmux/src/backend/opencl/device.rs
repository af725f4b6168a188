//! One OpenCL device as a back end.

use std::sync::Arc;

use super::driver::{Description, Queue};
use crate::backend::shader::device::{Adapter, ShaderDevice};
use crate::backend::{Backend, DeviceInfo, StagingBuffer};
use crate::error::Result;
use crate::format::{DType, Float};

impl Description {
    pub fn into_device(self, index: usize) -> Arc<dyn Backend> {
        let has = |dtype: &Float| *dtype != Float::F64 || self.has_f64;
        let info = DeviceInfo {
            name: format!("opencl:{index}"),
            model: self.model.clone(),
            kind: self.kind,
            architecture: self.language.clone(),
            driver: Some(self.driver.clone()),
            memory_bytes: Some(self.memory_bytes),
            compute_units: self.compute_units,
            dtypes: DType::served_by(&Vec::from_iter(Float::ALL.iter().copied().filter(has))),
            matrix_unit_dtypes: Vec::new(),
            limits: vec![
                ("work_group_items", self.hardware.max_group_threads as u64),
                ("local_memory_bytes", self.hardware.max_shared_bytes as u64),
                ("largest_allocation_bytes", self.hardware.max_buffer_bytes as u64),
            ],
        };
        Arc::new(ShaderDevice::new(info, self.hardware, self.policy.clone(), self))
    }
}

impl Adapter for Description {
    type Queue = Queue;

    fn start(&self, name: &str) -> Result<Arc<Queue>> {
        Queue::start(name, self)
    }

    fn pci_address(&self) -> Option<[u32; 3]> {
        self.pci_address
    }

    fn keeps_f32_subnormals(&self) -> bool {
        self.keeps_f32_subnormals
    }

    fn wait(queue: &Queue) -> Result<()> {
        queue.wait()
    }

    fn staging_buffer(queue: &Queue) -> Result<Box<dyn StagingBuffer>> {
        Ok(Box::new(queue.staging_buffer()?))
    }
}
