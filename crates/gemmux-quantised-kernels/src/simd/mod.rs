//! The vector operations that the kernels are written in.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod portable;

/// One register of 32-bit lanes. Each operation takes them for integers or for `f32`s.
///
/// The functions that make one are unsafe, and need a CPU with its instruction set. So a value is
/// proof of that CPU, and arithmetic on it is safe.
pub(crate) trait Words: Copy {
    const LANES: usize;
    /// Whether [`look_up`](Self::look_up) is quicker than converting an integer.
    const HAS_FAST_LOOK_UP: bool = false;

    unsafe fn splat(bits: u32) -> Self;
    /// These read one element for each lane, and extend it to 32 bits.
    unsafe fn load(from: *const u8) -> Self;
    unsafe fn load_u16(from: *const u8) -> Self;
    unsafe fn load_u8(from: *const u8) -> Self;
    unsafe fn load_i8(from: *const u8) -> Self;
    /// Reads an `f16` for each lane, as an `f32`.
    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> Self {
        // SAFETY: the caller's contract holds.
        unsafe { Self::load_u16(from) }.low_f16_to_f32()
    }
    unsafe fn store(self, to: *mut f32);

    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    fn add_integers(self, other: Self) -> Self;
    /// These shift each lane by the same lane of `counts`, which is below 32.
    fn shifted_left(self, counts: Self) -> Self;
    fn shifted_right(self, counts: Self) -> Self;

    fn integer_to_f32(self) -> Self;
    fn low_f16_to_f32(self) -> Self;
    /// The entries that the low 4 bits of each lane index.
    fn look_up(self, table: &[f32; 16]) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    /// Computes `self * factor + term`, rounded once.
    fn fma(self, factor: Self, term: Self) -> Self;
    /// Adds a product to a sum, as the dense kernels of the same instruction set do.
    #[inline(always)]
    fn accumulate(self, factor: Self, sum: Self) -> Self {
        self.fma(factor, sum)
    }

    #[inline(always)]
    fn constant(self, bits: u32) -> Self {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { Self::splat(bits) }
    }
    #[inline(always)]
    fn masked(self, mask: u32) -> Self {
        self.and(self.constant(mask))
    }
    #[inline(always)]
    fn shl(self, count: usize) -> Self {
        self.shifted_left(self.constant(count as u32))
    }
    #[inline(always)]
    fn shr(self, count: usize) -> Self {
        self.shifted_right(self.constant(count as u32))
    }
    /// One byte of each lane, as an unsigned integer.
    #[inline(always)]
    fn byte(self, index: usize) -> Self {
        self.shr(8 * index).masked(0xff)
    }
}

/// Instructions that add the four products of two lanes' bytes to a sum. The activations' bytes are
/// signed, and only [`exact`](Self::exact) takes -128.
pub(crate) trait Dot {
    type Words: Words;
    /// Whether [`wide`](Self::wide) takes the weights with 128 added, and not as signed bytes.
    const TAKES_UNSIGNED: bool;
    /// Whether [`narrow`](Self::narrow) keeps a wrapping 16-bit sum for each pair of bytes.
    const SUMS_PAIRS: bool = false;
    /// Whether the instructions beat FMAs, so that rounding the activations pays.
    const IS_FAST: bool = true;

    /// The weights' bytes are from 0 to 63.
    unsafe fn narrow(sum: Self::Words, weights: Self::Words, x: Self::Words) -> Self::Words;
    /// The 32-bit total of what [`narrow`](Self::narrow) has summed.
    #[inline(always)]
    unsafe fn total(sum: Self::Words) -> Self::Words {
        sum
    }
    #[inline(always)]
    unsafe fn wide(sum: Self::Words, weights: Self::Words, x: Self::Words) -> Self::Words {
        // SAFETY: the caller's contract holds.
        unsafe { Self::narrow(sum, weights, x) }
    }
    #[inline(always)]
    unsafe fn exact(sum: Self::Words, weights: Self::Words, x: Self::Words) -> Self::Words {
        // SAFETY: the caller's contract holds.
        unsafe { Self::wide(sum, weights, x) }
    }
    /// The entries that each byte indexes. Bytes are below 16.
    unsafe fn look_up_bytes(indices: Self::Words, table: &[u8; 16]) -> Self::Words;

    /// Whether it multiplies two rows by two quads at once, with the next two functions.
    const MULTIPLIES_MATRICES: bool = false;
    /// Turns the sums of two rows into two 2x2 squares, or back.
    unsafe fn exchange_halves(sums: [Self::Words; 2]) -> [Self::Words; 2] {
        sums
    }
    /// Adds two quads of weights to the squares. Each address has that quad of both rows.
    unsafe fn add_matrices(
        _: &mut [Self::Words; 2],
        _quads: [Self::Words; 2],
        _x: [*const u32; 2],
    ) {
        unreachable!("only NEON multiplies matrices")
    }
}

/// Defines methods that are made of intrinsics.
macro_rules! intrinsics {
    () => {};
    (fn $name:ident $parameters:tt -> $result:ty $body:block $($rest:tt)*) => {
        #[inline(always)]
        fn $name $parameters -> $result {
            // SAFETY: `self` proves that the CPU has the instructions, and only its arguments are read.
            unsafe { $body }
        }
        intrinsics!($($rest)*);
    };
    (unsafe fn $name:ident $parameters:tt $(-> $result:ty)? $body:block $($rest:tt)*) => {
        #[inline(always)]
        unsafe fn $name $parameters $(-> $result)? {
            // SAFETY: the caller answers for the CPU, and for an element of memory for each lane.
            unsafe { $body }
        }
        intrinsics!($($rest)*);
    };
}

use intrinsics;

/// Brings a cache line into L2. The address needn't be valid.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every AArch64 CPU has the instruction, and it never faults.
    unsafe {
        let address = address.addr();
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
    let _ = address;
}
