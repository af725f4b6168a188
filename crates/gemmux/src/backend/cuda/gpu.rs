//! The description of a GPU from which kernels are chosen.

use super::ptx::Target;
use crate::format::Float;

#[derive(Clone, Copy, Debug)]
pub(super) struct Gpu {
    /// The compute capability, such as 86 for 8.6.
    pub capability: u32,
    pub multiprocessors: usize,
    /// The most shared memory that one block may use.
    pub block_shared_bytes: u32,
    pub l2_bytes: usize,
    pub memory_bytes: usize,
    pub cycles_per_second: f64,
    /// The peak bandwidth of its memory.
    pub bytes_per_second: f64,
    /// See [`has_tensor_cores`].
    pub has_tensor_cores: bool,
}

/// Some Turing GPUs, such as the GTX 16 series and the T1000, run `mma.sync` on slow stand-ins for tensor
/// cores. Only the model's name tells them apart.
pub(super) fn has_tensor_cores(capability: u32, model: &str) -> bool {
    let mut words = model.split(|it: char| !it.is_ascii_alphanumeric());
    match capability {
        75 => words.any(|it| it.starts_with("RTX") || ["T4", "T4G", "T10", "T40"].contains(&it)),
        _ => capability >= 70,
    }
}

impl Gpu {
    pub const OLDEST_CAPABILITY: u32 = 60;

    /// Some drivers report a clock or a bus of 0, as Jetson Thor's does. Such a GPU is given 1 GHz,
    /// and 8 bytes in a cycle for each multiprocessor: Thor has about 9, an RTX 4090 3, an H100 13.
    pub fn with_plausible_rates(self) -> Self {
        let cycles_per_second =
            if self.cycles_per_second < 1e8 { 1e9 } else { self.cycles_per_second };
        let all_cycles = cycles_per_second * self.multiprocessors as f64;
        let is_reported = self.bytes_per_second >= all_cycles / 2.0;
        let bytes_per_second = if is_reported { self.bytes_per_second } else { 8.0 * all_cycles };
        Self { cycles_per_second, bytes_per_second, ..self }
    }

    pub fn target(&self) -> Target {
        match self.capability {
            ..75 => Target::Sm60,
            75..80 => Target::Sm75,
            80..90 => Target::Sm80,
            90 => Target::Sm90a,
            _ => Target::Sm90,
        }
    }

    /// Whether the f64 tensor cores are at least as fast as f32 FMAs.
    pub fn widens_f32(&self) -> bool {
        self.mma_rate(Float::F64) >= Some(self.fma_rate(Float::F32))
    }

    /// The workspace that one product may use.
    pub fn max_workspace_bytes(&self) -> usize {
        (self.memory_bytes / 16).min(2 << 30)
    }

    /// The rate of copies from pinned memory, over the generation of PCIe that such a GPU has.
    pub fn link_bytes_per_second(&self) -> f64 {
        match self.capability {
            ..80 => 12e9,
            80..90 => 24e9,
            _ => 42e9,
        }
    }

    fn is_for_data_centres(&self) -> bool {
        matches!(self.capability, 60 | 70 | 80 | 90 | 100)
    }

    /// The published FMAs per cycle and multiprocessor, in `dtype`'s accumulator type.
    pub fn fma_rate(&self, dtype: Float) -> f64 {
        match (dtype, self.capability) {
            (Float::F64, _) if !self.is_for_data_centres() => 2.0,
            (Float::F64, ..90) => 32.0,
            (Float::F64, _) | (_, 60 | 70..=80) => 64.0,
            (Float::F32 | Float::F16 | Float::Bf16, _) => 128.0,
        }
    }

    /// The same rate in f16 through Turing's form of `mma.sync`, which later GPUs have too.
    pub fn turing_mma_rate(&self) -> Option<f64> {
        match self.capability {
            // This is a GeForce card's rate, and half of a T4's, whose power limit lowers its clock.
            75 => self.has_tensor_cores.then_some(256.0),
            _ => self.mma_rate(Float::F16).map(|rate| rate / 2.0),
        }
    }

    /// The same rate through Ampere's forms of `mma.sync`, where `F32` is TF32. It is `None` where the GPU lacks the
    /// instruction or gains nothing from it.
    pub fn mma_rate(&self, dtype: Float) -> Option<f64> {
        let half_precision = match self.capability {
            ..80 => return None,
            80 | 90..=103 => 1024.0,
            // GeForce cards halve the rate when they accumulate in f32.
            _ => 256.0,
        };
        match dtype {
            Float::F16 | Float::Bf16 => Some(half_precision),
            Float::F32 => Some(half_precision / 2.0),
            Float::F64 if self.capability == 90 => Some(128.0),
            Float::F64 => self.is_for_data_centres().then_some(64.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_some_turing_gpus_have_tensor_cores() {
        for model in [
            "Tesla T4",
            "GRID T4-16Q",
            "NVIDIA T4G",
            "NVIDIA GeForce RTX 2060 SUPER",
            "GRID RTX6000-8Q",
        ] {
            assert!(has_tensor_cores(75, model), "{model}");
        }
        for model in
            ["NVIDIA GeForce GTX 1660 Ti", "NVIDIA T400 4GB", "Quadro T1000", "GeForce MX450"]
        {
            assert!(!has_tensor_cores(75, model), "{model}");
        }
    }
}
