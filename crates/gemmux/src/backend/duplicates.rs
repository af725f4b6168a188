//! Finding one processor that is listed under several names. OpenCL and Vulkan also reach those that
//! have a back end of their own, and a GPU may have two drivers for each.

use std::sync::Arc;

use super::{Backend, DeviceKind};

/// How a device is reached.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Interface {
    /// A back end for its own kind of processor.
    Native,
    OpenCl,
    Vulkan {
        has_matrix_units: bool,
    },
}

/// What tells a device from others.
#[derive(Clone, Copy)]
struct Identity<'a> {
    interface: Interface,
    is_cpu: bool,
    model: &'a str,
    driver: &'a str,
    pci_address: Option<[u32; 3]>,
}

impl<'a> Identity<'a> {
    fn of(device: &'a dyn Backend) -> Self {
        let info = device.info();
        Self {
            interface: match info.backend() {
                "opencl" => Interface::OpenCl,
                "vulkan" => {
                    Interface::Vulkan { has_matrix_units: !info.matrix_unit_dtypes.is_empty() }
                }
                _ => Interface::Native,
            },
            is_cpu: info.kind == DeviceKind::Cpu,
            model: &info.model,
            driver: info.driver.as_deref().unwrap_or_default(),
            pci_address: device.pci_address(),
        }
    }

    /// The model, without what drivers add: their own names, remarks in brackets, Arm's revision, and
    /// the suffix that Apple's OpenCL gives AMD's GPUs.
    fn plain_model(&self) -> Vec<String> {
        let model = self.model.trim().trim_end_matches("Compute Engine");
        let outside = model.split('(').map(|part| part.rsplit(')').next().unwrap_or(part));
        let is_revision = |word: &str| word.replace(|c: char| c.is_ascii_digit(), "") == "rp";
        let words = outside.flat_map(str::split_whitespace).map(str::to_lowercase);
        words
            .filter(|word| {
                !["mesa", "turnip", "qualcomm"].contains(&word.as_str()) && !is_revision(word)
            })
            .collect()
    }

    /// Not every driver tells a PCI address, and Apple's and mobile GPUs have none.
    fn is_like(&self, other: &Self) -> bool {
        match self.pci_address.zip(other.pci_address) {
            _ if self.is_cpu || other.is_cpu => self.is_cpu == other.is_cpu,
            Some((own, other)) => own == other,
            None => self.plain_model() == other.plain_model(),
        }
    }

    fn is_native(&self) -> bool {
        self.interface == Interface::Native
    }

    /// The sort key of the device's driver. Our own back ends come first, and then matrix units. Without
    /// those the kernels are the same, and a maker's OpenCL more often keeps subnormal values and has
    /// f64. Last are Mesa's old driver and the layers over other interfaces.
    fn driver_rank(&self) -> u8 {
        let driver = self.driver.to_lowercase();
        let is_one_of = |names: &[&str]| names.iter().any(|name| driver.starts_with(name));
        match self.interface {
            Interface::Native => 0,
            _ if is_one_of(&["clover", "openclon12", "clvk", "portable computing", "dozen"]) => 5,
            Interface::OpenCl if is_one_of(&["rusticl"]) => 4,
            Interface::Vulkan { has_matrix_units: false } => 3,
            Interface::OpenCl => 2,
            Interface::Vulkan { has_matrix_units: true } => 1,
        }
    }
}

/// The position of the best name for the processor at `own`.
fn preferred(own: usize, all: &[Identity<'_>]) -> usize {
    // A driver lists each GPU once, so equal GPUs under two drivers pair up in their order.
    let place_among_like = |nth: usize, like: usize| {
        let earlier =
            all[..nth].iter().filter(|it| !it.is_native() && it.driver == all[nth].driver);
        earlier.filter(|it| it.is_like(&all[like])).count()
    };
    let is_the_same = |&other: &usize| {
        all[own].is_like(&all[other])
            && (all[other].is_native()
                || place_among_like(own, other) == place_among_like(other, own))
    };
    (0..all.len()).filter(is_the_same).min_by_key(|&nth| all[nth].driver_rank()).unwrap_or(own)
}

/// The device to use in place of an OpenCL or Vulkan device, because it is the same processor under a better
/// driver. `all` includes the device.
pub(crate) fn preferred_duplicate<'a>(
    device: &dyn Backend,
    all: impl IntoIterator<Item = &'a Arc<dyn Backend>>,
) -> Option<&'a Arc<dyn Backend>> {
    let all = Vec::from_iter((!Identity::of(device).is_native()).then_some(all)?);
    let own = all.iter().position(|other| other.info().name == device.info().name)?;
    let identities: Vec<_> = all.iter().map(|device| Identity::of(&***device)).collect();
    Some(preferred(own, &identities)).filter(|&best| best != own).map(|best| all[best])
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROCM: &str = "AMD Accelerated Parallel Processing 3649.0";
    const RUSTICL: &str = "rusticl 25.0.7";

    fn gpu(driver: &'static str, model: &'static str, bus: Option<u32>) -> Identity<'static> {
        let pci_address = bus.map(|bus| [0, bus, 0]);
        Identity {
            interface: if driver.starts_with("CUDA") {
                Interface::Native
            } else {
                Interface::OpenCl
            },
            is_cpu: false,
            model,
            driver,
            pci_address,
        }
    }

    fn chosen(all: &[Identity<'_>]) -> Vec<usize> {
        (0..all.len()).map(|own| preferred(own, all)).collect()
    }

    #[test]
    fn a_gpu_with_two_drivers_counts_once_under_the_better() {
        assert_eq!(chosen(&[gpu(RUSTICL, "A", Some(3)), gpu(ROCM, "B", Some(3))]), [1, 1]);
        for (mesa, maker) in [
            ("AMD Radeon RX 6800 (radeonsi, navi21, LLVM 19.1.7)", "AMD Radeon RX 6800"),
            ("Mesa Intel(R) UHD Graphics 620 (KBL GT2)", "Intel(R) UHD Graphics 620"),
            ("Mali-G610 (Panfrost)", "Mali-G610 r0p0"),
            ("Turnip Adreno (TM) 740", "QUALCOMM Adreno(TM) 740"),
        ] {
            let all = [
                gpu("Clover 22.3", mesa, None),
                gpu(RUSTICL, mesa, Some(1)),
                gpu("Maker", maker, None),
            ];
            assert_eq!(chosen(&all), [2, 2, 2], "{maker}");
            assert_eq!(chosen(&all[..2]), [1, 1], "{maker}");
        }
    }

    #[test]
    fn other_gpus_and_equal_ones_stay_apart() {
        assert_eq!(chosen(&[gpu(RUSTICL, "RX 6800", None), gpu(ROCM, "RX 6800 XT", None)]), [0, 1]);
        assert_eq!(chosen(&[gpu(RUSTICL, "A", Some(1)), gpu(ROCM, "A", Some(2))]), [0, 1]);
        // The two tiles of one card have one address.
        for buses in [[None, None], [Some(1), Some(2)], [Some(1), Some(1)]] {
            let [first, second] = buses.map(|bus| gpu(ROCM, "A", bus));
            assert_eq!(chosen(&[first, second]), [0, 1]);
            let mesa = gpu(RUSTICL, "A (radeonsi)", None);
            assert_eq!(chosen(&[mesa, mesa, first, second]), [2, 3, 2, 3]);
        }
    }

    #[test]
    fn vulkan_comes_before_a_makers_opencl_only_with_matrix_units() {
        let vulkan = |has_matrix_units| Identity {
            interface: Interface::Vulkan { has_matrix_units },
            ..gpu("radv Mesa 25.0.7", "AMD Radeon RX 7900 XTX (RADV NAVI31)", None)
        };
        let [cuda, rocm, rusticl] =
            ["CUDA 13.0", ROCM, RUSTICL].map(|it| gpu(it, "AMD Radeon RX 7900 XTX", Some(3)));
        assert_eq!(chosen(&[rocm, rusticl, vulkan(true)]), [2, 2, 2]);
        assert_eq!(chosen(&[rocm, rusticl, vulkan(false)]), [0, 0, 0]);
        assert_eq!(chosen(&[rusticl, vulkan(false)]), [1, 1]);
        assert_eq!(chosen(&[cuda, vulkan(true)]), [0, 0]);
    }

    #[test]
    fn an_intel_macs_gpus_count_once() {
        let (amd, intel) = ("AMD Radeon Pro 5500M", "Intel(R) UHD Graphics 630");
        let metal =
            |model| Identity { interface: Interface::Native, ..gpu("macOS 15.2", model, None) };
        let opencl = |model| gpu("Apple 1.2", model, None);
        let through_opencl = [intel, "AMD Radeon Pro 5500M Compute Engine"].map(opencl);
        assert_eq!(chosen(&[[amd, intel].map(metal), through_opencl].concat()), [0, 1, 1, 0]);
    }

    #[test]
    fn a_back_end_of_its_own_comes_before_opencl() {
        let pocl = Identity { is_cpu: true, ..gpu("Portable Computing Language 6.0", "A", None) };
        let cpu = Identity { interface: Interface::Native, model: "B", driver: "", ..pocl };
        let [cuda, twin, other] =
            [("CUDA 13.0", 1), ("NVIDIA CUDA 580", 1), ("NVIDIA CUDA 580", 2)]
                .map(|(driver, bus)| gpu(driver, "A", Some(bus)));
        assert_eq!(chosen(&[cpu, cuda, other, twin, pocl, pocl]), [0, 1, 2, 1, 0, 0]);
    }
}
