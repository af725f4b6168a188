//! What a device says of itself, and what follows from it.

use gemmux_spirv::{FloatControl, Options};

use crate::backend::shader::vendor::Vendor;
use crate::backend::shader::{Elements, Hardware, Method, Program, Tile};
use crate::backend::{DeviceInfo, DeviceKind};
use crate::format::{DType, Float};

#[derive(Clone, Debug)]
pub(super) struct Description {
    pub model: String,
    pub kind: DeviceKind,
    pub vendor: Vendor,
    /// The driver's name and version.
    pub driver: String,
    /// The major and minor version of Vulkan.
    pub version: [u32; 2],
    pub memory_bytes: u64,
    /// Only NVIDIA's, AMD's and Arm's drivers say how many cores a GPU has.
    pub cores: Option<usize>,
    /// The most threads and shared memory of a workgroup, and the largest buffer.
    pub limits: [usize; 3],
    /// The most workgroups in one launch.
    pub max_groups: usize,
    pub max_subgroups: usize,
    /// The size of subgroup that the matrix kernels ask for.
    pub subgroup_threads: usize,
    /// Each kind of cooperative matrix that has sums of 32 bits, with its m, n and k.
    pub matrices: Vec<(Elements, [usize; 3])>,
    pub has_f16: bool,
    pub has_f64: bool,
    /// The rules that it can follow, for floats of each width in bits.
    pub float_controls: Vec<(FloatControl, u32)>,
}

impl Description {
    pub fn follows(&self, control: FloatControl, bits: u32) -> bool {
        self.float_controls.contains(&(control, bits))
    }

    /// Whether its own conversions to and from `f16` are IEEE's.
    fn has_exact_f16(&self) -> bool {
        let controls = [
            FloatControl::KeepsSubnormals,
            FloatControl::KeepsSpecialValues,
            FloatControl::RoundsToNearest,
        ];
        self.has_f16 && controls.into_iter().all(|control| self.follows(control, 16))
    }

    /// No promise excuses flushing `f64`. NVIDIA's GPUs can't flush it, whatever their driver says.
    fn multiplies_f64(&self) -> bool {
        self.has_f64
            && (self.follows(FloatControl::KeepsSubnormals, 64) || self.vendor == Vendor::Nvidia)
    }

    /// Of the device's shapes, the one nearest to 16x16x16 leaves the most tiles.
    fn shape_for(&self, elements: Elements) -> Option<[usize; 3]> {
        let wanted = if elements == Elements::EmulatedF32 { Elements::F16 } else { elements };
        let is_usable =
            |shape: &[usize; 3]| shape.iter().all(|len| len.is_power_of_two() && *len >= 8);
        let shapes =
            self.matrices.iter().filter(|it| it.0 == wanted).map(|it| it.1).filter(is_usable);
        shapes.min_by_key(|shape| shape.map(|len| len.ilog2().abs_diff(4)).iter().sum::<u32>())
    }

    fn matrix_tiles(&self, plain: &Hardware) -> Vec<Tile> {
        // Three products and the split must beat one of plain multiply-adds. A software device has
        // emulation too, since it is there to test kernels.
        let emulates = plain.matrix_speed > 4.0 || self.kind == DeviceKind::Cpu;
        let kinds = [Elements::F16, Elements::Bf16, Elements::Int8]
            .into_iter()
            .chain(emulates.then_some(Elements::EmulatedF32));
        let tiles = kinds.filter_map(|it| {
            Some(it.tiles(self.shape_for(it)?, self.subgroup_threads, plain.core.thread_acc_words))
        });
        tiles
            .flatten()
            .filter(|it| it.threads() <= self.max_subgroups * self.subgroup_threads)
            .collect()
    }

    /// The list of tiles is leaked, as a device lasts as long as its process.
    pub fn hardware(&self) -> Hardware {
        let assumed_cores = match self.kind {
            DeviceKind::Discrete => 24,
            DeviceKind::Integrated | DeviceKind::Cpu => 6,
        };
        // Vulkan tells no clock.
        let megahertz = if self.vendor == Vendor::Other { 800 } else { 1800 };
        let plain = self.vendor.hardware(&self.model, 1, megahertz, self.limits);
        Hardware {
            cores: self.cores.unwrap_or(assumed_cores),
            max_groups: self.max_groups,
            matrix_tiles: self.matrix_tiles(&plain).leak(),
            ..plain
        }
    }

    pub fn info(&self, index: usize, hardware: &Hardware) -> DeviceInfo {
        let floats = || Float::ALL.iter().copied();
        let has_matrices = |input: &Float| {
            let methods = hardware.matrix_tiles.iter().copied().map(Method::Tile);
            let mut of_floats = methods.filter(|it| it.elements() != Some(Elements::Int8));
            of_floats.any(|method| hardware.fit(method, *input).is_some())
        };
        DeviceInfo {
            name: format!("vulkan:{index}"),
            model: self.model.clone(),
            kind: self.kind,
            architecture: format!("Vulkan {}.{}", self.version[0], self.version[1]),
            driver: Some(self.driver.clone()),
            memory_bytes: Some(self.memory_bytes),
            compute_units: self.cores.unwrap_or(0),
            dtypes: DType::served_by(&Vec::from_iter(
                floats().filter(|it| *it != Float::F64 || self.multiplies_f64()),
            )),
            matrix_unit_dtypes: floats().filter(has_matrices).map(Float::dtype).collect(),
            limits: vec![
                ("workgroup_threads", hardware.max_group_threads as u64),
                ("subgroup_threads", self.subgroup_threads as u64),
                ("shared_memory_bytes", hardware.max_shared_bytes as u64),
                ("largest_allocation_bytes", hardware.max_buffer_bytes as u64),
            ],
        }
    }

    pub fn source(&self, program: &Program) -> String {
        let defines = format!("#define HAS_EXACT_F16 {}\n", u8::from(self.has_exact_f16()));
        program.source(&(defines + include_str!("dialect.h")), "")
    }

    pub fn options(&self, program: &Program) -> Options {
        Options {
            threads: program.threads as u32,
            shared_bytes: program.shared_bytes(),
            float_controls: self.float_controls.clone(),
        }
    }
}
