//! NEON: 32 registers of 16 bytes, on every AArch64 CPU.

use std::arch::aarch64::*;

use bytemuck::cast;

use super::{Vector, intrinsics, read_first, write_first};

#[derive(Clone, Copy)]
pub struct F32(pub float32x4_t);

#[derive(Clone, Copy)]
pub struct F64(float64x2_t);

/// Rounds to the nearest `bf16`, ties to even.
#[inline(always)]
unsafe fn round_to_bf16(x: float32x4_t) -> uint16x4_t {
    // SAFETY: the CPU has the instructions.
    unsafe {
        let bits = vreinterpretq_u32_f32(x);
        let is_odd = vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1));
        let rounded = vaddq_u32(vaddq_u32(bits, is_odd), vdupq_n_u32(0x7fff));
        let quieted = vorrq_u32(bits, vdupq_n_u32(0x40_0000));
        vshrn_n_u32::<16>(vbslq_u32(vceqq_f32(x, x), rounded, quieted))
    }
}

impl Vector for F32 {
    type Scalar = f32;
    const LANES: usize = 4;

    intrinsics! {
        unsafe fn splat(value: f32) -> Self { Self(vdupq_n_f32(value)) }
        unsafe fn load(from: *const f32, len: usize) -> Self {
            let zeros = vdup_n_f32(0.0);
            Self(match len {
                1 => vcombine_f32(vld1_lane_f32::<0>(from, zeros), zeros),
                2 => vcombine_f32(vld1_f32(from), zeros),
                3 => vcombine_f32(vld1_f32(from), vld1_lane_f32::<0>(from.add(2), zeros)),
                _ => vld1q_f32(from),
            })
        }
        unsafe fn store(self, to: *mut f32, len: usize) {
            write_first::<f32, 4>(cast(self.0), to, len)
        }
        unsafe fn load_f16(from: *const u16, len: usize) -> Self {
            Self(vcvt_f32_f16(vreinterpret_f16_u16(cast(read_first::<u16, 4>(from, len)))))
        }
        unsafe fn load_bf16(from: *const u16, len: usize) -> Self {
            Self(vreinterpretq_f32_u32(vshll_n_u16::<16>(cast(read_first::<u16, 4>(from, len)))))
        }
        unsafe fn load_pairs(lows: *const u16, highs: *const u16, len: usize) -> Self {
            let lows = vmovl_u16(cast(read_first::<u16, 4>(lows, len)));
            let highs = vshll_n_u16::<16>(cast(read_first::<u16, 4>(highs, len)));
            Self(vreinterpretq_f32_u32(vorrq_u32(lows, highs)))
        }
        unsafe fn store_f16(self, to: *mut u16, len: usize) {
            write_first::<u16, 4>(cast(vreinterpret_u16_f16(vcvt_f16_f32(self.0))), to, len)
        }
        unsafe fn store_bf16(self, to: *mut u16, len: usize) {
            write_first::<u16, 4>(cast(round_to_bf16(self.0)), to, len)
        }
        fn add(self, other: Self) -> Self { Self(vaddq_f32(self.0, other.0)) }
        fn sub(self, other: Self) -> Self { Self(vsubq_f32(self.0, other.0)) }
        fn mul(self, other: Self) -> Self { Self(vmulq_f32(self.0, other.0)) }
        fn div(self, other: Self) -> Self { Self(vdivq_f32(self.0, other.0)) }
        fn or(self, other: Self) -> Self { Self(cast(vorrq_u32(cast(self.0), cast(other.0)))) }
        fn mul_add(self, factor: Self, term: Self) -> Self {
            Self(vfmaq_f32(term.0, self.0, factor.0))
        }
        fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
            Self(vbslq_f32(vcltq_f32(self.0, bound.0), then.0, otherwise.0))
        }
        fn low_bits_as_exponent(self) -> Self {
            Self(vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(self.0))))
        }
        fn exchange(self, other: Self, block: usize) -> (Self, Self) {
            if block == 1 {
                return (Self(vtrn1q_f32(self.0, other.0)), Self(vtrn2q_f32(self.0, other.0)));
            }
            let (evens, odds) = F64(cast(self.0)).exchange(F64(cast(other.0)), 1);
            (Self(cast(evens.0)), Self(cast(odds.0)))
        }
        fn permute(self, selectors: Self) -> Self {
            Self(cast(vqtbl1q_u8(cast(self.0), cast(selectors.0))))
        }
    }

    /// A lane is named by the indices of its bytes.
    fn selector(lane: usize) -> u64 {
        0x0302_0100 + 0x0404_0404 * lane as u64
    }
}

impl Vector for F64 {
    type Scalar = f64;
    const LANES: usize = 2;

    intrinsics! {
        unsafe fn splat(value: f64) -> Self { Self(vdupq_n_f64(value)) }
        unsafe fn load(from: *const f64, len: usize) -> Self {
            Self(match len {
                1 => vcombine_f64(vld1_f64(from), vdup_n_f64(0.0)),
                _ => vld1q_f64(from),
            })
        }
        unsafe fn store(self, to: *mut f64, len: usize) {
            write_first::<f64, 2>(cast(self.0), to, len)
        }
        fn add(self, other: Self) -> Self { Self(vaddq_f64(self.0, other.0)) }
        fn sub(self, other: Self) -> Self { Self(vsubq_f64(self.0, other.0)) }
        fn mul(self, other: Self) -> Self { Self(vmulq_f64(self.0, other.0)) }
        fn div(self, other: Self) -> Self { Self(vdivq_f64(self.0, other.0)) }
        fn or(self, other: Self) -> Self { Self(cast(vorrq_u64(cast(self.0), cast(other.0)))) }
        fn mul_add(self, factor: Self, term: Self) -> Self {
            Self(vfmaq_f64(term.0, self.0, factor.0))
        }
        fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
            Self(vbslq_f64(vcltq_f64(self.0, bound.0), then.0, otherwise.0))
        }
        fn low_bits_as_exponent(self) -> Self {
            Self(vreinterpretq_f64_u64(vshlq_n_u64::<52>(vreinterpretq_u64_f64(self.0))))
        }
        fn exchange(self, other: Self, _block: usize) -> (Self, Self) {
            (Self(vtrn1q_f64(self.0, other.0)), Self(vtrn2q_f64(self.0, other.0)))
        }
        fn permute(self, selectors: Self) -> Self {
            Self(cast(vqtbl1q_u8(cast(self.0), cast(selectors.0))))
        }
    }

    /// A lane is named by the indices of its bytes.
    fn selector(lane: usize) -> u64 {
        0x0706_0504_0302_0100 + 0x0808_0808_0808_0808 * lane as u64
    }
}
