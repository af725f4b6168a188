//! Where gemmux beats cuBLAS, and where a GPU beats a BLAS.
//!
//! The limits come from `crates/gemmux-bench/programs/shapes.py torch-cuda --take-all`.

use super::{Reason, multiply_adds, require};
use crate::format::Float;
use crate::{DType, Device, DeviceInfo, DeviceKind, Precision, Workload};

/// The H200 is the H100's processor with faster memory.
fn is_a_measured_model(model: &str) -> bool {
    ["H100", "H200"].iter().any(|name| model.contains(name))
}

/// Whether this is a whole GPU of a measured model. A MIG slice has fewer multiprocessors.
pub fn is_measured(gpu: &DeviceInfo) -> bool {
    gpu.architecture == "sm_90" && gpu.compute_units >= 100 && is_a_measured_model(&gpu.model)
}

/// Answers without initialising CUDA, after which a program could no longer choose its GPUs or use
/// them in forked workers.
fn may_have_a_measured_gpu() -> bool {
    #[cfg(feature = "cuda")]
    return crate::backend::cuda::installed_models()
        .is_none_or(|models| models.iter().any(|model| is_a_measured_model(model)));
    #[cfg(not(feature = "cuda"))]
    false
}

/// Whether gemmux beats cuBLAS on operands in this GPU's memory.
///
/// The workload's precision is `Fast` if the program allows TF32, and `Strict` if only IEEE
/// multiply-adds will do. `is_aligned` says whether every row of A, B and C starts at a multiple of
/// 16 bytes, as cuBLAS's fastest kernels need.
pub fn on_gpu(workload: &Workload, is_aligned: bool, gpu: &DeviceInfo) -> Result<(), Reason> {
    require(is_measured(gpu), Reason::UnmeasuredGpu)?;
    on_hopper(workload, is_aligned)
}

/// As [`on_gpu`] for a GPU that is measured. It is quick enough to ask before finding the GPU.
pub fn on_hopper(workload: &Workload, is_aligned: bool) -> Result<(), Reason> {
    let Workload { dtype, batch, sizes: [m, n, k], precision, triangle, .. } = *workload;
    if dtype.is_complex() || triangle.is_some() {
        return with_extra_passes(workload);
    }
    let float = dtype.as_float().ok_or(Reason::NoFaster)?;
    if batch >= 4096 && m.max(n).max(k) <= 16 && m.min(n).min(k) >= 2 {
        return Ok(());
    }
    // We launch up to three kernels, which takes the host about 10 us longer than cuBLAS's one. So a
    // product must keep cuBLAS busy for about 40 us, by its arithmetic or by its reads.
    let (work, shortest) = (multiply_adds(workload), m.min(n).min(k));
    let is_wide = work / shortest.max(1) >= 1 << 24;
    require(work >= 1 << 30 || is_wide, Reason::TooSmall)?;
    // Our tensor cores need aligned rows too, and the copy that makes them must be repaid.
    let is_ragged =
        |least_work, least_side| !is_aligned && work >= least_work && shortest >= least_side;
    match (float, precision) {
        (Float::F64, _) => require(is_ragged(1 << 32, 32), Reason::NoFaster),
        (_, Precision::Strict) => Err(Reason::NoFaster),
        (Float::F32, Precision::Accurate) => {
            require(shortest >= 32 || (is_aligned && shortest >= 4), Reason::NoFaster)
        }
        (Float::F32, Precision::Fast) => require(is_ragged(1 << 31, 128), Reason::AllowsTf32),
        (Float::F16 | Float::Bf16, _) => {
            // With a ragged k the large operand is copied, which few rows or columns don't repay. A
            // long batch has enough tiles for the kernel that reads it in place.
            let is_repaid = k.is_multiple_of(8) || m.min(n) >= 96 || batch >= 32;
            require(is_ragged(1 << 31, 32) && is_repaid, Reason::NoFaster)
        }
    }
}

/// Complex numbers and triangles are rewritten to real products, with passes of their own over the
/// operands. Only the tensor cores' lead in `f32` repays those, and only with long sides.
fn with_extra_passes(workload: &Workload) -> Result<(), Reason> {
    require(multiply_adds(workload) >= 1 << 32, Reason::TooSmall)?;
    let Workload { batch, sizes: [m, n, k], shared, triangle, .. } = *workload;
    // An operand's passes are repaid by the columns or rows that meet it, in the whole batch.
    let uses = |len: usize, is_shared| len as f64 * if is_shared { batch as f64 } else { 1.0 };
    let mean_uses = 2.0 / (uses(n, shared[0]).recip() + uses(m, shared[1]).recip());
    let is_repaid = match triangle {
        Some(_) => m.min(k) >= 512,
        None => k >= 256 && m.min(n) >= 64 && mean_uses >= 256.0,
    };
    require(is_repaid, Reason::NoFaster)?;
    match (workload.dtype.part(), workload.precision) {
        (DType::F32, Precision::Accurate) => Ok(()),
        (DType::F32, Precision::Fast) => Err(Reason::AllowsTf32),
        _ => Err(Reason::NoFaster),
    }
}

/// Whether a GPU among the device's members beats the CPU on operands in host memory, with its
/// copies. Under `auto` only a measured GPU counts.
#[inline]
pub fn through_gpu(workload: &Workload, device: &Device) -> Result<(), Reason> {
    // A smaller product takes a CPU some milliseconds, and few programs would repay a GPU's start.
    require(multiply_adds(workload) >= 1 << 33, Reason::TooSmall)?;
    is_placed_on_a_gpu(workload, device)
}

fn is_placed_on_a_gpu(workload: &Workload, device: &Device) -> Result<(), Reason> {
    require(device.name() != "auto" || may_have_a_measured_gpu(), Reason::UnmeasuredGpu)?;
    let explanation = device.explain(workload).map_err(|_| Reason::NoFaster)?;
    let members = explanation.chosen.shares.iter().filter_map(|it| Device::open(&it.device).ok());
    let gpu = members.filter_map(|it| it.info().cloned()).find(|it| it.kind != DeviceKind::Cpu);
    let gpu = gpu.ok_or(Reason::NoFaster)?;
    require(device.name() != "auto" || is_measured(&gpu), Reason::UnmeasuredGpu)
}

/// The ordinal and description of the GPU on which this thread would queue work for a `CUstream`.
///
/// It is `None` unless the stream is in that GPU's primary context, as
/// [`Device::from_cuda_stream`] requires.
///
/// # Safety
/// The stream must be null or valid.
#[cfg(feature = "cuda")]
pub unsafe fn gpu_of_stream(stream: *mut std::ffi::c_void) -> Option<(usize, &'static DeviceInfo)> {
    let devices = crate::backend::registry::devices_of("cuda").ok()?;
    // SAFETY: the caller's contract.
    unsafe { crate::backend::cuda::gpu_of_stream(devices, stream) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ragged_k_is_taken_with_many_rows_or_a_long_batch() {
        let verdict = |batch, m, n, k| {
            on_hopper(&Workload { batch, ..Workload::new(DType::Bf16, m, n, k) }, false)
        };
        assert_eq!(verdict(1, 90, 8000, 4099), Err(Reason::NoFaster));
        assert_eq!([verdict(1, 96, 8000, 4099), verdict(160, 1044, 64, 1044)], [Ok(()); 2]);
    }
}
