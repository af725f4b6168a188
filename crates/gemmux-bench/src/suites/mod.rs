//! What a worker process does on each platform: it opens the device and the peers, and measures.

pub mod cpu;
mod cpu_limit;
mod cuda;
mod host;
mod shader;

use anyhow::Result;

use crate::input::settings::{Case, Platform, Settings};

/// Sends a row for each case, unless the device fails for good before the last one.
pub fn measure(platform: Platform, cases: &[Case], settings: &Settings) -> Result<()> {
    match platform {
        Platform::Cpu => cpu::measure(cases, settings),
        Platform::Cuda => cuda::measure(cases, settings),
        Platform::Opencl | Platform::Vulkan | Platform::Metal => {
            shader::measure(platform, cases, settings)
        }
        Platform::Host => host::measure(cases, settings),
    }
}
