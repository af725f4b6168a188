//! AArch64's NEON, and its dot-product extension.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{Dot, Words, intrinsics};

#[derive(Clone, Copy)]
pub struct Vector(uint32x4_t);

impl Vector {
    intrinsics! {
        fn f32s(self) -> float32x4_t { vreinterpretq_f32_u32(self.0) }
        fn bytes(self) -> uint8x16_t { vreinterpretq_u8_u32(self.0) }
        unsafe fn of(values: float32x4_t) -> Self { Self(vreinterpretq_u32_f32(values)) }
        unsafe fn load_four(from: *const u8) -> uint8x8_t {
            vreinterpret_u8_u32(vdup_n_u32(from.cast::<u32>().read_unaligned()))
        }
    }
}

impl Words for Vector {
    const LANES: usize = 4;

    intrinsics! {
        unsafe fn splat(bits: u32) -> Self { Self(vdupq_n_u32(bits)) }
        unsafe fn load(from: *const u8) -> Self { Self(vreinterpretq_u32_u8(vld1q_u8(from))) }
        unsafe fn load_u16(from: *const u8) -> Self { Self(vmovl_u16(vreinterpret_u16_u8(vld1_u8(from)))) }
        unsafe fn load_u8(from: *const u8) -> Self { Self(vmovl_u16(vget_low_u16(vmovl_u8(Self::load_four(from))))) }
        unsafe fn load_i8(from: *const u8) -> Self {
            let halves = vmovl_s8(vreinterpret_s8_u8(Self::load_four(from)));
            Self(vreinterpretq_u32_s32(vmovl_s16(vget_low_s16(halves))))
        }
        unsafe fn store(self, to: *mut f32) { vst1q_f32(to, self.f32s()) }
        fn and(self, other: Self) -> Self { Self(vandq_u32(self.0, other.0)) }
        fn or(self, other: Self) -> Self { Self(vorrq_u32(self.0, other.0)) }
        fn xor(self, other: Self) -> Self { Self(veorq_u32(self.0, other.0)) }
        fn add_integers(self, other: Self) -> Self { Self(vaddq_u32(self.0, other.0)) }
        fn shifted_left(self, counts: Self) -> Self { Self(vshlq_u32(self.0, vreinterpretq_s32_u32(counts.0))) }
        fn shifted_right(self, counts: Self) -> Self {
            Self(vshlq_u32(self.0, vnegq_s32(vreinterpretq_s32_u32(counts.0))))
        }
        fn integer_to_f32(self) -> Self { Self::of(vcvtq_f32_s32(vreinterpretq_s32_u32(self.0))) }
        fn low_f16_to_f32(self) -> Self {
            let widened;
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) widened, in(vreg) vmovn_u32(self.0), options(pure, nomem, nostack));
            Self(widened)
        }
        fn look_up(self, table: &[f32; 16]) -> Self {
            let indices = vmlaq_n_u32(vdupq_n_u32(0x0302_0100), self.masked(15).0, 0x0404_0404);
            Self(vreinterpretq_u32_u8(vqtbl4q_u8(vld1q_u8_x4(table.as_ptr().cast()), Self(indices).bytes())))
        }
        fn sub(self, other: Self) -> Self { Self::of(vsubq_f32(self.f32s(), other.f32s())) }
        fn mul(self, other: Self) -> Self { Self::of(vmulq_f32(self.f32s(), other.f32s())) }
        fn fma(self, factor: Self, term: Self) -> Self { Self::of(vfmaq_f32(term.f32s(), self.f32s(), factor.f32s())) }
        fn byte(self, index: usize) -> Self {
            let first = 0xffff_ff00 + index as u32;
            let selectors = Self(vld1q_u32([first, first + 4, first + 8, first + 12].as_ptr()));
            Self(vreinterpretq_u32_u8(vqtbl1q_u8(self.bytes(), selectors.bytes())))
        }
    }
}

pub struct Sdot;

impl Dot for Sdot {
    type Words = Vector;
    const TAKES_UNSIGNED: bool = false;

    /// The instruction has no stable intrinsic, and the assembler takes it only with the feature.
    #[inline]
    #[target_feature(enable = "dotprod")]
    unsafe fn narrow(mut sum: Vector, weights: Vector, x: Vector) -> Vector {
        // SAFETY: the caller answers for the CPU, and only registers are touched.
        unsafe {
            asm!(
                "sdot {:v}.4s, {:v}.16b, {:v}.16b",
                inout(vreg) sum.0, in(vreg) weights.0, in(vreg) x.0,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sum
    }

    intrinsics! {
        unsafe fn look_up_bytes(indices: Vector, table: &[u8; 16]) -> Vector {
            Vector(vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), indices.bytes())))
        }
    }
}

/// The i8mm extension. A single row still takes `sdot`.
pub struct Smmla;

impl Dot for Smmla {
    type Words = Vector;
    const TAKES_UNSIGNED: bool = false;
    const MULTIPLIES_MATRICES: bool = true;

    intrinsics! {
        unsafe fn narrow(sum: Vector, weights: Vector, x: Vector) -> Vector { Sdot::narrow(sum, weights, x) }
        unsafe fn look_up_bytes(indices: Vector, table: &[u8; 16]) -> Vector { Sdot::look_up_bytes(indices, table) }
        unsafe fn exchange_halves(sums: [Vector; 2]) -> [Vector; 2] {
            let (first, second) = (vreinterpretq_u64_u32(sums[0].0), vreinterpretq_u64_u32(sums[1].0));
            let (lows, highs) = (vzip1q_u64(first, second), vzip2q_u64(first, second));
            [Vector(vreinterpretq_u32_u64(lows)), Vector(vreinterpretq_u32_u64(highs))]
        }
    }

    /// The instruction has no stable intrinsic, and the assembler takes it only with the feature.
    #[inline]
    #[target_feature(enable = "i8mm")]
    unsafe fn add_matrices(squares: &mut [Vector; 2], quads: [Vector; 2], x: [*const u32; 2]) {
        // SAFETY: the caller answers for the CPU, and for two words at each address.
        unsafe {
            let unused = vdup_n_u32(0);
            let rows = vzip1q_u32(
                vcombine_u32(vld1_u32(x[0]), unused),
                vcombine_u32(vld1_u32(x[1]), unused),
            );
            let (left, right) =
                (vzip1q_u32(quads[0].0, quads[1].0), vzip2q_u32(quads[0].0, quads[1].0));
            asm!(
                "smmla {0:v}.4s, {2:v}.16b, {3:v}.16b",
                "smmla {1:v}.4s, {2:v}.16b, {4:v}.16b",
                inout(vreg) squares[0].0, inout(vreg) squares[1].0,
                in(vreg) rows, in(vreg) left, in(vreg) right,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
    }
}
