//! What the processor says about itself.

use super::topology::Topology;
use super::units::Units;
use crate::host::cores::machine_cores;

/// What block sizes and the cost model depend on.
pub(super) struct Machine {
    /// The bytes in one core's L1 data cache.
    pub l1: usize,
    /// The bytes in one core's L2 cache.
    pub l2: usize,
    pub cores: usize,
    pub is_amd: bool,
    pub units: Units,
    /// Small products never read it.
    pub topology: fn() -> &'static Topology,
}

impl Machine {
    /// A machine that doesn't say gets these sizes, which most cores of the last ten years reach.
    const FALLBACK: [usize; 2] = [32 << 10, 512 << 10];

    /// The sizes of the smallest performance core in Intel's hybrid CPUs since Alder Lake.
    const HYBRID: [usize; 2] = [48 << 10, 1280 << 10];

    pub fn detect() -> Self {
        Self::new(is_hybrid(), cache_bytes)
    }

    /// On a hybrid CPU, `cpuid` describes whichever core runs it. KC follows the sizes and decides
    /// the order of summation, so there they are fixed.
    fn new(is_hybrid: bool, of_this_core: impl Fn(u8) -> Option<usize>) -> Self {
        let [l1, l2] = if is_hybrid { Self::HYBRID } else { Self::FALLBACK };
        let cache_bytes = |level| of_this_core(level).filter(|_| !is_hybrid);
        // The limits also bound the workspace, and reject a hypervisor's false figures.
        Self {
            l1: cache_bytes(1).map_or(l1, |bytes| bytes.clamp(16 << 10, 128 << 10)),
            l2: cache_bytes(2).map_or(l2, |bytes| bytes.clamp(128 << 10, 2 << 20)),
            cores: machine_cores(),
            is_amd: is_amd(),
            units: Units::detect(),
            topology: Topology::get,
        }
    }
}

#[cfg(all(target_arch = "aarch64", target_vendor = "apple"))]
pub(super) use system::sysctl;
pub(super) use system::{cache_bytes, model};

#[cfg(target_arch = "x86_64")]
use system::is_amd;
#[cfg(target_arch = "x86_64")]
pub(super) use system::is_hybrid;

/// Elsewhere the sizes are those of one fixed core, whichever core asks.
#[cfg(not(target_arch = "x86_64"))]
pub(super) fn is_hybrid() -> bool {
    false
}

#[cfg(not(target_arch = "x86_64"))]
fn is_amd() -> bool {
    false
}

#[cfg(target_arch = "x86_64")]
mod system {
    use raw_cpuid::{CacheType, CpuId};

    pub fn is_hybrid() -> bool {
        // The flag is bit 15 of EDX in the leaf of extended features.
        CpuId::new().get_extended_feature_info().is_some()
            && raw_cpuid::cpuid!(7, 0).edx & 1 << 15 != 0
    }

    pub fn is_amd() -> bool {
        CpuId::new().get_vendor_info().is_some_and(|vendor| vendor.as_str() == "AuthenticAMD")
    }

    pub fn cache_bytes(level: u8) -> Option<usize> {
        let mut caches = CpuId::new().get_cache_parameters()?;
        let cache = caches
            .find(|cache| cache.level() == level && cache.cache_type() != CacheType::Instruction)?;
        Some(cache.associativity() * cache.sets() * cache.coherency_line_size())
    }

    pub fn model() -> Option<String> {
        Some(CpuId::new().get_processor_brand_string()?.as_str().trim().into())
    }
}

#[cfg(all(not(target_arch = "x86_64"), target_vendor = "apple"))]
mod system {
    use std::ffi::CStr;
    use std::ptr;

    pub fn sysctl<const BYTES: usize>(name: &CStr) -> Option<[u8; BYTES]> {
        let (mut value, mut len) = ([0; BYTES], BYTES);
        // SAFETY: the name ends in a NUL, and at most `len` bytes are written.
        let status = unsafe {
            libc::sysctlbyname(
                name.as_ptr(),
                value.as_mut_ptr().cast(),
                &mut len,
                ptr::null_mut(),
                0,
            )
        };
        (status == 0).then_some(value)
    }

    /// These are the sizes for a performance core, whose cluster shares its L2.
    pub fn cache_bytes(level: u8) -> Option<usize> {
        let number = |name| sysctl(name).map(usize::from_le_bytes);
        match level {
            1 => number(c"hw.perflevel0.l1dcachesize"),
            2 => number(c"hw.perflevel0.l2cachesize")?
                .checked_div(number(c"hw.perflevel0.cpusperl2")?),
            _ => None,
        }
    }

    pub fn model() -> Option<String> {
        let name = sysctl::<128>(c"machdep.cpu.brand_string")?;
        Some(CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy().into())
    }
}

#[cfg(not(any(target_arch = "x86_64", target_vendor = "apple")))]
mod system {
    /// These are the sizes that Linux gives for the first core.
    pub fn cache_bytes(level: u8) -> Option<usize> {
        let read = |index, name| {
            std::fs::read_to_string(format!(
                "/sys/devices/system/cpu/cpu0/cache/index{index}/{name}"
            ))
            .map_or_else(|_| String::new(), |text| text.trim().to_owned())
        };
        let index = (0..8).find(|&index| {
            read(index, "level").parse() == Ok(level) && read(index, "type") != "Instruction"
        })?;
        Some(read(index, "size").strip_suffix('K')?.parse::<usize>().ok()? << 10)
    }

    pub fn model() -> Option<String> {
        None
    }
}

#[cfg(unix)]
pub(super) fn memory_bytes() -> Option<u64> {
    // SAFETY: `sysconf` only reports.
    let ask = |name| u64::try_from(unsafe { libc::sysconf(name) }).ok();
    Some(ask(libc::_SC_PHYS_PAGES)? * ask(libc::_SC_PAGESIZE)?)
}

#[cfg(not(unix))]
pub(super) fn memory_bytes() -> Option<u64> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_core_of_a_hybrid_cpu_gets_the_same_block_sizes() {
        let [performance, efficiency] = [[48 << 10, 2 << 20], [32 << 10, 4 << 20]].map(|sizes| {
            let Machine { l1, l2, .. } =
                Machine::new(true, |level| Some(sizes[usize::from(level) - 1]));
            (l1, l2)
        });
        assert_eq!(performance, efficiency);
    }
}
