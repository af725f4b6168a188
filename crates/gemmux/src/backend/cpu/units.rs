//! The CPU's matrix hardware, and where it is the default.
//!
//! None of it has been timed with gemmux. So each kernel can be named or tuned wherever it runs, but
//! is the default only where published rates put it far ahead: docs/cpu.md lists them.

use gemmux_microkernels::SmeKernel;

use super::methods::Accelerate;

#[derive(Default)]
pub(super) struct Units {
    /// The SME kernels for `f32` and `f64`.
    pub sme: [Option<&'static SmeKernel>; 2],
    pub accelerate: Option<&'static Accelerate>,
    /// Whether this is Apple silicon, which has one matrix unit for each cluster of cores.
    pub is_apple: bool,
    /// The cores whose matrix units are fast, if others have slow ones.
    pub performance_cores: Option<usize>,
    /// Whether `bfmmla` and `smmla` issue as often as a multiply-add, as in Arm's own cores.
    pub has_fast_mmla: bool,
}

impl Units {
    pub fn detect() -> Self {
        let units = Self { accelerate: Accelerate::of_this_system(), ..Self::default() };
        #[cfg(target_arch = "aarch64")]
        let units = arm::described(units);
        units
    }
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use gemmux_microkernels::{SME_F32, SME_F64};

    use super::{SmeKernel, Units};

    #[allow(dead_code, reason = "some systems don't say whether they have SME")]
    fn sme(has_sme: bool, has_f64: bool) -> [Option<&'static SmeKernel>; 2] {
        [has_sme.then_some(&SME_F32), (has_sme && has_f64).then_some(&SME_F64)]
    }

    #[cfg(target_vendor = "apple")]
    pub fn described(units: Units) -> Units {
        use crate::backend::cpu::machine::sysctl;

        let number = |name| sysctl(name).map_or(0, u32::from_le_bytes) as usize;
        let has = |name| number(name) != 0;
        // Some chips have two levels of fast cores, and no efficiency cores.
        let is_slow = |name: [u8; 32]| name.starts_with(b"Efficiency");
        let has_slow_cores = sysctl(c"hw.perflevel1.name").is_some_and(is_slow);
        Units {
            sme: sme(has(c"hw.optional.arm.FEAT_SME"), has(c"hw.optional.arm.FEAT_SME_F64F64")),
            is_apple: true,
            performance_cores: has_slow_cores.then(|| number(c"hw.perflevel0.logicalcpu").max(1)),
            ..units
        }
    }

    #[cfg(any(target_os = "linux", target_os = "android"))]
    pub fn described(units: Units) -> Units {
        const HWCAP_CPUID: u64 = 1 << 11;
        const HWCAP2_SME: u64 = 1 << 23;
        const HWCAP2_SME_F64F64: u64 = 1 << 25;
        /// These are Arm, and Microsoft, whose Cobalt has Arm's cores.
        const MAKERS_OF_ARMS_CORES: [u64; 2] = [0x41, 0x6d];

        // SAFETY: the function only reports.
        let has = |word, bit| unsafe { libc::getauxval(word) } & bit != 0;
        let maker = has(libc::AT_HWCAP, HWCAP_CPUID).then(|| {
            let identity: u64;
            // SAFETY: with that capability, the kernel emulates reading this register.
            unsafe {
                std::arch::asm!("mrs {}, midr_el1", out(reg) identity, options(nomem, nostack));
            }
            identity >> 24 & 0xff
        });
        Units {
            sme: sme(has(libc::AT_HWCAP2, HWCAP2_SME), has(libc::AT_HWCAP2, HWCAP2_SME_F64F64)),
            has_fast_mmla: maker.is_some_and(|maker| MAKERS_OF_ARMS_CORES.contains(&maker)),
            ..units
        }
    }

    #[cfg(not(any(target_vendor = "apple", target_os = "linux", target_os = "android")))]
    pub fn described(units: Units) -> Units {
        units
    }
}
