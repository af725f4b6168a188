//! OpenCL and Vulkan say little of a device's speed, so the rest is assumed from its vendor.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Core, Hardware};

/// PoCL runs the kernels up to this much slower than its lanes suggest. Streamed tiles are cut by their
/// predicted time, so an interrupt would wait that much longer without it.
const CPU_SLOWDOWN: f64 = 8.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Vendor {
    Nvidia,
    Amd,
    Intel,
    Cpu,
    /// Any other device is taken for a mobile GPU.
    Other,
}

impl Vendor {
    /// The vendor of a GPU with this PCI id.
    pub fn of(id: u32) -> Self {
        match id {
            0x10de => Self::Nvidia,
            // The second of each pair is what Apple's OpenCL reports.
            0x1002 | 0x0102_1e00 => Self::Amd,
            0x8086 | 0x0102_4500 => Self::Intel,
            _ => Self::Other,
        }
    }

    /// The vendor of each GPU that has a device file under `root`, where Linux tells it.
    pub fn of_gpus(root: &Path) -> Vec<Option<Self>> {
        let render_node = |path: PathBuf| {
            let name = path.file_name()?.to_str().filter(|name| name.starts_with("renderD"))?;
            let vendor =
                fs::read_to_string(root.join(format!("sys/class/drm/{name}/device/vendor")));
            let id =
                vendor.ok().and_then(|text| u32::from_str_radix(text.trim().get(2..)?, 16).ok());
            Some(id.map(Self::of))
        };
        // ROCm, WSL, and the drivers of Arm, Qualcomm and Vivante have device files of their own.
        let others = [
            ("kfd", Some(Self::Amd)),
            ("dxg", None),
            ("mali0", None),
            ("kgsl-3d0", None),
            ("galcore", None),
        ];
        let others = others.into_iter().filter(|(name, _)| root.join("dev").join(name).exists());
        let nodes = fs::read_dir(root.join("dev/dri")).into_iter().flatten().flatten();
        nodes
            .filter_map(|it| render_node(it.path()))
            .chain(others.map(|(_, vendor)| vendor))
            .collect()
    }

    /// `chip` is the device's name, or for NVIDIA in OpenCL its compute capability, as in `sm_86`.
    /// The limits are a workgroup's threads, its local memory, and the size of a buffer.
    pub fn hardware(
        self,
        chip: &str,
        compute_units: usize,
        megahertz: u32,
        [max_group_threads, max_shared_bytes, max_buffer_bytes]: [usize; 3],
    ) -> Hardware {
        let (lanes, registers, thread_acc_words, shared_kib, bytes_per_cycle) = match self {
            Self::Nvidia => (128, 64 << 10, 128, 192, 11.5),
            Self::Amd => (64, 64 << 10, 128, 64, 6.0),
            Self::Intel => (128, 112 << 10, 32, 64, 7.0),
            Self::Cpu => (16, 16 << 10, 128, 64, 4.0),
            Self::Other => (32, 16 << 10, 16, 32, 3.0),
        };
        let shared_bytes = shared_kib << 10;
        Hardware {
            core: Core { lanes, registers, thread_acc_words, shared_bytes, bytes_per_cycle },
            // Intel counts each of a core's 16 vector engines as a compute unit.
            cores: compute_units.div_ceil(if self == Self::Intel { 16 } else { 1 }).max(1),
            // Some drivers report a clock of 0 or 1 MHz, which then gives way to a modest one.
            cycles_per_second: match megahertz {
                100.. if self == Self::Cpu => 1e6 * f64::from(megahertz) / CPU_SLOWDOWN,
                100.. => 1e6 * f64::from(megahertz),
                _ if self == Self::Other => 500e6,
                _ => 1e9,
            },
            f64_cost: self.f64_cost(chip),
            max_group_threads,
            max_shared_bytes,
            max_buffer_bytes,
            // A display's watchdog resets the GPU after a launch of 2 s. The margin is widest where
            // the cost model was not fitted, and a CPU has no watchdog.
            seconds_per_launch: match self {
                Self::Cpu => 0.2,
                Self::Nvidia => 0.1,
                _ => 0.025,
            },
            max_groups: usize::MAX,
            matrix_speed: match self {
                Self::Nvidia if self.f64_cost(chip) == 2.0 => 10.0,
                Self::Intel => 8.0,
                Self::Amd => 4.0,
                // GeForce cards sum in f32 at half their rate.
                Self::Nvidia | Self::Other => 2.0,
                Self::Cpu => 1.0,
            },
            matrix_tiles: &[],
        }
    }

    /// Only data-centre GPUs run f64 at half the rate of f32, by their vendors' published figures.
    fn f64_cost(self, chip: &str) -> f64 {
        let is_one_of = |names: &[&str]| names.iter().any(|name| chip.contains(name));
        match self {
            Self::Cpu => 2.0,
            Self::Nvidia if is_one_of(&["sm_60", "sm_70", "sm_80", "sm_90", "sm_100"]) => 2.0,
            Self::Nvidia
                if is_one_of(&["P100", "V100", "A100", "A800", "H100", "H200", "H800", "B200"]) =>
            {
                2.0
            }
            Self::Nvidia => 64.0,
            Self::Amd if is_one_of(&["gfx908", "gfx90a", "gfx94", "gfx95", "Instinct"]) => 2.0,
            Self::Amd if is_one_of(&["gfx906", "vega20"]) => 4.0,
            Self::Amd if is_one_of(&["gfx11", "gfx12", "navi3"]) => 32.0,
            Self::Intel if is_one_of(&["GPU Max"]) => 2.0,
            Self::Amd | Self::Intel | Self::Other => 16.0,
        }
    }
}
