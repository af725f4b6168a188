//! Each instruction set's kernels, as function pointers.

use std::ops::Range;

use gemmux_quantised::{Codes, TileLayout};

use crate::decode::{self, Decoder, Scaled};
use crate::int8::{self, EXACT, TABLE};
use crate::lossless::Lossless;
use crate::numbers::{E4M3, E5M2, Integers, LookUp};
use crate::rounding::{self, Rounded, RowOfBytes, centre, rounding_step};
use crate::simd::{self, Dot, Words};
use crate::strip::Strip;

/// Multiplies some rows of activations by a strip, which it decodes in registers.
///
/// It takes the activations with the elements from one row to the next, and writes row-major sums
/// of the kernel's whole width. Each sum takes its terms in the order of k. The strip must be valid,
/// and its rows must be whole units.
pub type Fused = unsafe fn(&Strip<'_>, (*const f32, usize), *mut f32);

/// As [`Fused`], for activations that were [rounded](Int8::round) for as many rows as it has.
pub type Int8Kernel = unsafe fn(&Strip<'_>, Rounded, *mut f32);

/// Rounds an even number of a panel's rows to `bf16`, with two rows in each lane of the target. It
/// returns a bit for each column that has a nonzero value whose biased exponent is below the given one.
pub type ToPairs = unsafe fn(*const f32, usize, u16, *mut u32) -> u64;

/// The kernels that decode one kind of codes exactly.
pub struct Decoders {
    /// The kernels for 1, 2, 4 and so on rows.
    pub fused: &'static [Fused],
    /// Decodes whole units of a valid strip to a row-major panel of the kernel's whole width.
    pub panel: unsafe fn(&Strip<'_>, Range<usize>, *mut f32),
}

/// One instruction set's kernels. A reference to them proves that the CPU has the instructions.
pub struct WeightKernels {
    /// The columns of a [`Fused`] kernel.
    pub fused_width: usize,
    /// The columns of a panel, which is the NR of the set's dense kernels.
    pub panel_width: usize,
    has_fast_look_up: bool,
    decoders: [Decoders; 6],
    /// Gives the fastest integer kernels that the CPU has beside this set.
    pub int8: fn() -> &'static Int8,
    /// Gives the conversion, if the CPU has `bf16` instructions beside this set.
    pub to_pairs: fn() -> Option<ToPairs>,
}

/// The kernels of one integer dot-product instruction.
pub struct Int8 {
    /// The name of the instruction.
    pub arithmetic: &'static str,
    /// The columns of each kernel.
    pub width: usize,
    /// Rounds a row of activations, which is padded like the weights' rows, into that row of the
    /// target. It returns `false` if some value is not finite, or too large to be summed.
    pub round: unsafe fn(&[f32], &TileLayout, (Rounded, usize)) -> bool,
    /// Copies a valid row that has as many values as the weights' rows into that row of the target.
    pub copy: unsafe fn(RowOfBytes<'_>, (Rounded, usize)),
    /// The kernels for copied activations, and weights that are signed bytes without offsets. A
    /// step may have up to [`MAX_STEP`](Self::MAX_STEP) values.
    pub exact: &'static [Int8Kernel],
    sums_pairs: bool,
    /// The index is the kind of codes.
    kernels: [&'static [Int8Kernel]; 9],
}

impl WeightKernels {
    /// The kernels of the instruction set with this name.
    ///
    /// # Safety
    /// The CPU must have that set, as `gemmux-microkernels` defines it.
    pub unsafe fn of(set: &str) -> &'static Self {
        match set {
            #[cfg(target_arch = "x86_64")]
            "avx512" => &avx512::KERNELS,
            #[cfg(target_arch = "x86_64")]
            "avx2" => &avx2::KERNELS,
            #[cfg(target_arch = "aarch64")]
            "neon" => &neon::KERNELS,
            _ => &portable::KERNELS,
        }
    }

    /// The kernels that decode these codes.
    pub fn decoders(&self, codes: Codes) -> &Decoders {
        &self.decoders[match codes {
            Codes::Table(_) => 0,
            Codes::Integer { bits: 2 | 4, .. } if self.has_fast_look_up => 0,
            Codes::Integer { bits, .. } => 1 + usize::from(!bits.is_power_of_two()),
            Codes::E4M3 => 3,
            Codes::E5M2 => 4,
            Codes::Bf16In12 => 5,
        }]
    }
}

impl Int8 {
    /// The products of this many bytes can't overflow 32 bits.
    pub const MAX_STEP: usize = 1 << 16;

    /// The kernels with `smmla` in place of this instruction, if the CPU has that.
    pub fn on_matrices(&self) -> Option<&'static Self> {
        #[cfg(target_arch = "aarch64")]
        if std::ptr::eq(self, &sdot::KERNELS) && std::arch::is_aarch64_feature_detected!("i8mm") {
            return Some(&smmla::KERNELS);
        }
        None
    }

    /// The kernels for 1, 2, 4 and so on rows of rounded activations, if the weights' numbers are
    /// integers and the instruction repays the rounding.
    pub fn kernels(&self, layout: &TileLayout) -> Option<&'static [Int8Kernel]> {
        let codes = layout.encoding.codes;
        let largest_pair_sum = centre(codes) * 127 * rounding_step(layout) as i32 / 2;
        let overflows = self.sums_pairs && largest_pair_sum > i16::MAX.into();
        let kind = match codes {
            Codes::Integer { bits: ..8, .. } if overflows => return None,
            Codes::Integer { bits, .. } => bits.into(),
            Codes::Table(table) if table.is_integral() => TABLE,
            Codes::Table(_) | Codes::E4M3 | Codes::E5M2 | Codes::Bf16In12 => return None,
        };
        Some(self.kernels[kind]).filter(|kernels| !kernels.is_empty())
    }
}

/// Defines a module with the exact kernels for the vector in the module of that name in [`simd`].
macro_rules! weight_kernels {
    (
        $name:ident, #[$features:meta], fused: [$($rows:literal)+] by $fused:literal,
        panel: $panel:literal, int8: $int8:expr, to_pairs: $to_pairs:expr
    ) => {
        mod $name {
            use super::*;
            use simd::$name::Vector as V;

            #[$features]
            unsafe fn fused<D: Decoder<V>, const ROWS: usize>(strip: &Strip<'_>, a: (*const f32, usize), sums: *mut f32) {
                // SAFETY: the caller keeps the kernel's contract, and got it from a table that only
                // a CPU with the instructions has.
                unsafe { decode::multiply::<V, D, ROWS, $fused>(strip, a, sums) }
            }

            #[$features]
            unsafe fn panel<D: Decoder<V>>(strip: &Strip<'_>, positions: Range<usize>, target: *mut f32) {
                // SAFETY: as above.
                unsafe { decode::to_panel::<V, D, $panel>(strip, positions, target) }
            }

            const fn decoders<D: Decoder<V>>() -> Decoders {
                Decoders { fused: &[$(fused::<D, $rows>),+], panel: panel::<D> }
            }

            pub static KERNELS: WeightKernels = WeightKernels {
                fused_width: $fused * V::LANES,
                panel_width: $panel * V::LANES,
                has_fast_look_up: V::HAS_FAST_LOOK_UP,
                decoders: [
                    decoders::<Scaled<LookUp<V>>>(),
                    decoders::<Scaled<Integers<V, false>>>(),
                    decoders::<Scaled<Integers<V, true>>>(),
                    decoders::<Scaled<E4M3>>(),
                    decoders::<Scaled<E5M2>>(),
                    decoders::<Lossless>(),
                ],
                int8: || $int8,
                to_pairs: || $to_pairs,
            };
        }
    };
}

/// Defines a module with the kernels of an integer instruction.
macro_rules! int8_kernels {
    ($name:ident, $dot:ty, #[$features:meta], rows: [$($rows:literal)+] by $vectors:literal) => {
        mod $name {
            use super::*;

            #[$features]
            unsafe fn multiply<const KIND: usize, const ROWS: usize>(strip: &Strip<'_>, x: Rounded, sums: *mut f32) {
                // SAFETY: the caller keeps the kernel's contract, and got it from a table that only
                // a CPU with the instructions has.
                unsafe { int8::multiply::<$dot, KIND, ROWS, $vectors>(strip, x, sums) }
            }

            #[$features]
            unsafe fn round(values: &[f32], layout: &TileLayout, target: (Rounded, usize)) -> bool {
                // SAFETY: as above.
                unsafe { rounding::round::<$dot>(values, layout, target) }
            }

            const fn of_kind<const KIND: usize>() -> &'static [Int8Kernel] {
                if KIND == EXACT || <$dot>::IS_FAST { &[$(multiply::<KIND, $rows>),+] } else { &[] }
            }

            pub static KERNELS: Int8 = Int8 {
                arithmetic: stringify!($name),
                width: $vectors * <$dot as Dot>::Words::LANES,
                round,
                copy: rounding::copy::<$dot>,
                exact: of_kind::<EXACT>(),
                sums_pairs: <$dot>::SUMS_PAIRS,
                kernels: [
                    of_kind::<TABLE>(), &[], of_kind::<2>(), of_kind::<3>(), of_kind::<4>(),
                    of_kind::<5>(), of_kind::<6>(), &[], of_kind::<8>(),
                ],
            };
        }
    };
}

#[cfg(target_arch = "x86_64")]
weight_kernels! {
    avx512, #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi2")],
    fused: [1 2 4] by 4, panel: 4,
    int8: if is_x86_feature_detected!("avx512vnni") { &avx512_vnni::KERNELS } else { &maddubs::KERNELS },
    to_pairs: is_x86_feature_detected!("avx512bf16").then_some(crate::pairs::to_pairs)
}

#[cfg(target_arch = "x86_64")]
weight_kernels! {
    avx2, #[target_feature(enable = "avx2,fma,f16c")],
    fused: [1 2] by 2, panel: 2,
    // A CPU with AVX-512 gets here only on request, and then stands in for one with plain AVX2.
    int8: match is_x86_feature_detected!("avxvnni") && !is_x86_feature_detected!("avx512f") {
        true => &avx_vnni::KERNELS,
        false => &maddubs::KERNELS,
    },
    to_pairs: None
}

#[cfg(target_arch = "aarch64")]
weight_kernels! {
    neon, #[target_feature(enable = "neon")],
    fused: [1 2 4] by 4, panel: 4,
    int8: if std::arch::is_aarch64_feature_detected!("dotprod") { &sdot::KERNELS } else { &integers::KERNELS },
    to_pairs: None
}

weight_kernels! {
    portable, #[inline(never)], fused: [1] by 2, panel: 2, int8: &integers::KERNELS, to_pairs: None
}

int8_kernels! { integers, simd::portable::Plain, #[inline(never)], rows: [1 2] by 2 }

#[cfg(target_arch = "x86_64")]
int8_kernels! {
    avx512_vnni, simd::avx512::Vnni,
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,bmi2")],
    rows: [1 2 4 8] by 2
}

#[cfg(target_arch = "x86_64")]
int8_kernels! {
    avx_vnni, simd::avx2::Vnni, #[target_feature(enable = "avx2,fma,f16c,avxvnni")], rows: [1 2 4] by 2
}

#[cfg(target_arch = "x86_64")]
int8_kernels! {
    maddubs, simd::avx2::Pairs, #[target_feature(enable = "avx2,fma,f16c")], rows: [1 2 4] by 2
}

#[cfg(target_arch = "aarch64")]
int8_kernels! {
    sdot, simd::neon::Sdot, #[target_feature(enable = "neon,dotprod")], rows: [1 2 4] by 4
}

#[cfg(target_arch = "aarch64")]
int8_kernels! {
    smmla, simd::neon::Smmla, #[target_feature(enable = "neon,dotprod,i8mm")], rows: [1 2 4 8] by 2
}
