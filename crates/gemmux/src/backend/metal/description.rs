//! What a GPU says of itself, and what follows from it.

use super::select::MATRIX_TILES;
use crate::backend::shader::{Core, Hardware};
use crate::backend::{DeviceInfo, DeviceKind};
use crate::error::{Result, bail, error};
use crate::format::{DType, Float};

/// The width that the matrix kernel is written for, and that all of Apple's GPUs have.
pub(super) const APPLE_SIMD_WIDTH: usize = 32;

/// An M1's 8 cores have 2.6 TFLOP/s and 68 GB/s, and both grow with the cores of larger chips. The
/// other figures are assumed. None was measured, and they only have to put the kernels in order.
const CORE: Core = Core {
    lanes: 128,
    registers: 48 << 10,
    thread_acc_words: 32,
    shared_bytes: 64 << 10,
    bytes_per_cycle: 6.7,
};
const CYCLES_PER_SECOND: f64 = 1.27e9;

/// With 32-bit indices, a buffer has at most this many bytes, and a sum half as many terms.
const MAX_BYTES_WITH_32_BITS: usize = 1 << 31;

/// The properties of an `MTLDevice`.
#[derive(Clone, Debug)]
pub(super) struct Description {
    pub model: String,
    pub registry_id: u64,
    pub family: Family,
    /// A name such as `applegpu_g15s`, which is empty before macOS 14.
    pub architecture: String,
    /// The major and minor version of macOS, of which the driver is part.
    pub system: (usize, usize),
    pub has_unified_memory: bool,
    pub is_low_power: bool,
    pub supports_metal3: bool,
    pub supports_mps: bool,
    pub may_flush_subnormals: bool,
    /// Only Apple's own GPUs report their number of cores.
    pub cores: Option<usize>,
    pub max_buffer_bytes: usize,
    pub working_set_bytes: usize,
    pub max_threads: usize,
    pub max_threadgroup_bytes: usize,
    pub page_bytes: usize,
}

/// The newest of Metal's feature families that a GPU supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Family {
    Mac1,
    /// AMD and Intel GPUs.
    Mac2,
    /// The M1 is generation 7, and the M5 generation 10. A virtual GPU on either is generation 5.
    Apple(u8),
}

/// The size of one of Apple's own GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Phone,
    /// This class includes the Pro chips.
    Base,
    Max,
    Ultra,
}

impl Description {
    /// The kind can't come from the GPU's name, because one vendor has GPUs of both kinds.
    pub fn kind(&self) -> DeviceKind {
        if self.has_unified_memory || self.is_low_power {
            DeviceKind::Integrated
        } else {
            DeviceKind::Discrete
        }
    }

    pub fn has_matrix_units(&self) -> bool {
        self.family >= Family::Apple(7)
    }

    /// Whether it has the neural accelerators that only Metal 4's tensor operations and Apple's
    /// libraries reach. MLX waits for this macOS too.
    pub fn has_tensor_units(&self) -> bool {
        self.family >= Family::Apple(10) && self.system >= (26, 2)
    }

    /// Apple doesn't promise them in the Mac families.
    pub fn has_64_bit_integers(&self) -> bool {
        self.supports_metal3 || self.family >= Family::Apple(3)
    }

    /// The largest buffer that both Metal and the kernels' indices allow.
    pub fn largest_buffer_bytes(&self) -> usize {
        let indexed = if self.has_64_bit_integers() { usize::MAX } else { MAX_BYTES_WITH_32_BITS };
        self.max_buffer_bytes.min(indexed)
    }

    /// Only operands that are broadcast along k can have more terms than the kernels count.
    pub fn can_count(&self, terms: usize) -> bool {
        self.has_64_bit_integers() || terms <= MAX_BYTES_WITH_32_BITS / 2
    }

    /// The last letter of the architecture's name gives the class.
    pub fn class(&self) -> Class {
        match self.architecture.chars().last() {
            Some('p') => Class::Phone,
            Some('g') => Class::Base,
            Some('d') => Class::Ultra,
            _ => Class::Max,
        }
    }

    /// The GPU's size in cores like Apple's, which is a guess where the system doesn't say.
    fn nominal_cores(&self) -> usize {
        self.cores.filter(|&cores| cores > 0).unwrap_or(match (self.family, self.class()) {
            (Family::Apple(..7), _) => 8,
            (Family::Apple(_), Class::Phone) => 5,
            (Family::Apple(_), Class::Base) => 10,
            (Family::Apple(_), Class::Max) => 32,
            (Family::Apple(_), Class::Ultra) => 64,
            _ if self.kind() == DeviceKind::Discrete => 20,
            _ => 3,
        })
    }

    pub fn hardware(&self) -> Hardware {
        Hardware {
            core: CORE,
            cores: self.nominal_cores(),
            cycles_per_second: CYCLES_PER_SECOND,
            f64_cost: f64::INFINITY,
            max_group_threads: self.max_threads,
            max_shared_bytes: self.max_threadgroup_bytes,
            max_buffer_bytes: self.largest_buffer_bytes(),
            // macOS kills a command buffer that holds the GPU for seconds.
            seconds_per_launch: 0.1,
            max_groups: usize::MAX,
            matrix_speed: 1.0,
            matrix_tiles: if self.has_matrix_units() { MATRIX_TILES } else { &[] },
        }
    }

    fn family_and_class(&self) -> String {
        let generation = match self.family {
            Family::Mac1 => return "mac1".into(),
            Family::Mac2 => return "mac2".into(),
            Family::Apple(generation) => generation,
        };
        let class = match self.class() {
            _ if self.architecture.is_empty() || !self.has_matrix_units() => "",
            Class::Phone => "-phone",
            Class::Base => "-base",
            Class::Max => "-max",
            Class::Ultra => "-ultra",
        };
        format!("apple{generation}{class}")
    }

    /// The features follow Apple's Metal Feature Set Tables.
    pub fn info(&self, ordinal: usize, simd_width: Option<usize>) -> DeviceInfo {
        let dtypes = [Float::F32, Float::F16, Float::Bf16];
        let is_apple7 = self.family >= Family::Apple(7);
        let has_simd_reductions = is_apple7 || self.family == Family::Mac2;
        let mut limits = vec![
            ("registry_id", self.registry_id),
            ("buffer_bytes", self.largest_buffer_bytes() as u64),
            ("working_set_bytes", self.working_set_bytes as u64),
            ("threadgroup_threads", self.max_threads as u64),
            ("threadgroup_memory_bytes", self.max_threadgroup_bytes as u64),
        ];
        limits.extend(simd_width.map(|width| ("simd_width_threads", width as u64)));
        limits.extend([
            ("integer_atomic_bits", if self.family >= Family::Apple(9) { 64 } else { 32 }),
            ("has_float_atomics", u64::from(has_simd_reductions && self.supports_metal3)),
            ("has_simd_reductions", u64::from(has_simd_reductions)),
            ("has_simd_matrices", u64::from(self.has_matrix_units())),
            ("has_tensor_units", u64::from(self.has_tensor_units())),
            ("has_64_bit_integers", u64::from(self.has_64_bit_integers())),
            ("has_unified_memory", u64::from(self.has_unified_memory)),
            ("is_low_power", u64::from(self.is_low_power)),
        ]);
        DeviceInfo {
            name: format!("metal:{ordinal}"),
            model: self.model.clone(),
            kind: self.kind(),
            architecture: self.family_and_class(),
            driver: Some(format!("macOS {}.{}", self.system.0, self.system.1)),
            memory_bytes: Some(self.working_set_bytes as u64),
            compute_units: self.cores.unwrap_or(0),
            matrix_unit_dtypes: Vec::from_iter(
                dtypes.iter().filter(|_| self.has_matrix_units()).map(|it| it.dtype()),
            ),
            dtypes: DType::served_by(&dtypes),
            limits,
        }
    }
}

/// The position in `devices` of the one that is `index`th of its kind.
pub(super) fn nth_of_kind(
    devices: &[&DeviceInfo],
    kind: DeviceKind,
    index: usize,
) -> Result<usize> {
    if kind == DeviceKind::Cpu {
        bail!(InvalidArgument, "a Metal device is integrated or discrete: open cpu by name");
    }
    let mut of_kind = (0..devices.len()).filter(|&position| devices[position].kind == kind);
    of_kind.nth(index).ok_or_else(|| {
        let all: Vec<_> =
            devices.iter().map(|info| format!("{} ({})", info.name, info.kind)).collect();
        error!(DeviceUnavailable, "there is no {kind} GPU {index}: use {}", all.join(" or "))
    })
}

#[cfg(test)]
impl Description {
    /// An M3.
    pub fn example() -> Self {
        Self {
            model: "Emulated Apple GPU".into(),
            registry_id: 0x1_0000_0a01,
            family: Family::Apple(9),
            architecture: "applegpu_g15g".into(),
            system: (15, 2),
            has_unified_memory: true,
            is_low_power: false,
            supports_metal3: true,
            supports_mps: true,
            may_flush_subnormals: false,
            cores: Some(10),
            max_buffer_bytes: 1 << 30,
            working_set_bytes: 4 << 30,
            max_threads: 1024,
            max_threadgroup_bytes: 32 << 10,
            page_bytes: 4096,
        }
    }
}
