//! Arm's Scalable Matrix Extension, whose instruction adds an outer product to a square of sums.
//!
//! Rust has no intrinsics for it, and compiled code may not run in its streaming mode. So one block
//! of assembly enters that mode, multiplies a whole block of C, and leaves it.

/// A tile has at most this many rows and columns, which is two of the longest vectors of `f32`.
pub const MAX_SME_SIDE: usize = 128;

/// The arguments of an [`SmeKernel`]. All three matrices have the accumulator type.
#[derive(Clone, Copy, Debug)]
pub struct SmeArgs {
    /// A transposed, in panels of `k` rows and a tile's side. Nothing lies between rows or panels.
    pub a: *const u8,
    /// B, in the same form.
    pub b: *const u8,
    /// The sums have contiguous rows, and room for whole tiles.
    pub sums: *mut u8,
    /// The bytes from one row of sums to the next.
    pub sums_row_stride: isize,
    /// The tiles down and across, of which there is at least one each.
    pub tiles: [usize; 2],
    /// The terms in each sum.
    pub k: usize,
}

/// The SME kernel for one accumulator type.
pub struct SmeKernel {
    /// Gives the rows and columns of a tile, which are a power of two. Linux lets each thread
    /// choose its length of vector.
    pub side: unsafe fn() -> usize,
    /// Writes A times B to the sums. Each starts at 0, and takes its terms in the order of `k` by
    /// fused multiply-adds, in this thread's rounding and flushing. It raises no exception flag.
    /// The padding of the panels may hold anything.
    pub multiply: unsafe fn(&SmeArgs),
}

#[cfg(target_arch = "aarch64")]
pub use instructions::{SME_F32, SME_F64};

#[cfg(target_arch = "aarch64")]
mod instructions {
    use std::arch::asm;

    use super::{SmeArgs, SmeKernel};

    /// # Safety
    /// The CPU must have SME.
    unsafe fn side<T>() -> usize {
        let bytes: usize;
        // SAFETY: the instruction only reads the vectors' length, which it may do in either mode.
        unsafe {
            asm!(".arch_extension sme", "rdsvl {}, #2", out(reg) bytes, options(nomem, nostack, preserves_flags));
        }
        bytes / size_of::<T>()
    }

    /// A caller further up the stack may have left sums in ZA, the array of tiles. Arm's calling
    /// convention then has TPIDR2_EL0 point to a buffer and its rows, and whoever takes ZA saves it.
    ///
    /// # Safety
    /// The CPU must have SME.
    unsafe fn save_callers_sums() {
        // SAFETY: the convention guarantees the block, and the buffer that it names.
        unsafe {
            asm!(
                ".arch_extension sme",
                "mrs {buffer}, tpidr2_el0",
                "cbz {buffer}, 4f",
                "ldrh {rows:w}, [{buffer}, #8]",
                "ldr {buffer}, [{buffer}]",
                "cbz {buffer}, 3f",
                "mov w12, #0",
                "2:",
                "cmp w12, {rows:w}",
                "b.hs 3f",
                "str za[w12, 0], [{buffer}]",
                "addsvl {buffer}, {buffer}, #1",
                "add w12, w12, #1",
                "b 2b",
                "3:",
                "msr tpidr2_el0, xzr",
                "4:",
                buffer = out(reg) _, rows = out(reg) _, out("x12") _, options(nostack),
            );
        }
    }

    /// A tile is 2 by 2 of ZA's squares, so that four outer products are in flight. `$lane` is the
    /// suffix of a register's lanes, `$word` that of instructions, and `$shift` gives their bytes.
    macro_rules! kernel {
        ($type:ty, $extension:literal, $lane:literal, $word:literal, $shift:literal) => {
            SmeKernel {
                side: side::<$type>,
                // SAFETY: the caller keeps the kernel's contract, on a CPU with the extension.
                // Changing the mode clears the vector registers, which count as clobbered, and sets
                // the exception flags, which are restored.
                multiply: |args: &SmeArgs| unsafe {
                    save_callers_sums();
                    asm!(
                        concat!(".arch_extension ", $extension),
                        "mrs x7, fpsr",
                        "smstart",
                        concat!("ptrue p0.", $lane),
                        concat!("cnt", $word, " x8"),
                        // This starts a row of tiles. x9 walks through B, and x10 along the sums.
                        "2:",
                        "mov x9, x1",
                        "mov x10, x2",
                        "mov x11, x5",
                        // This starts a tile. x13 walks down the panel of A.
                        "3:",
                        "zero {{za}}",
                        "mov x13, x0",
                        "mov x14, x6",
                        "cbz x14, 5f",
                        // This adds one term to each sum.
                        "4:",
                        "ldr z0, [x13]",
                        "ldr z2, [x9]",
                        "ldr z3, [x9, #1, mul vl]",
                        "ldr z1, [x13, #1, mul vl]",
                        concat!("fmopa za0.", $lane, ", p0/m, p0/m, z0.", $lane, ", z2.", $lane),
                        concat!("fmopa za1.", $lane, ", p0/m, p0/m, z0.", $lane, ", z3.", $lane),
                        concat!("fmopa za2.", $lane, ", p0/m, p0/m, z1.", $lane, ", z2.", $lane),
                        concat!("fmopa za3.", $lane, ", p0/m, p0/m, z1.", $lane, ", z3.", $lane),
                        "addvl x13, x13, #2",
                        "addvl x9, x9, #2",
                        "subs x14, x14, #1",
                        "b.ne 4b",
                        // This stores the tile. x14 walks down its upper half, and x15 its lower.
                        "5:",
                        "mov w12, #0",
                        "mov x14, x10",
                        "madd x15, x8, x3, x10",
                        "6:",
                        concat!("st1", $word, " {{za0h.", $lane, "[w12, 0]}}, p0, [x14]"),
                        concat!("st1", $word, " {{za1h.", $lane, "[w12, 0]}}, p0, [x14, x8, lsl #", $shift, "]"),
                        concat!("st1", $word, " {{za2h.", $lane, "[w12, 0]}}, p0, [x15]"),
                        concat!("st1", $word, " {{za3h.", $lane, "[w12, 0]}}, p0, [x15, x8, lsl #", $shift, "]"),
                        "add x14, x14, x3",
                        "add x15, x15, x3",
                        "add w12, w12, #1",
                        "cmp w12, w8",
                        "b.lo 6b",
                        "addvl x10, x10, #2",
                        "subs x11, x11, #1",
                        "b.ne 3b",
                        // The next panel of A follows this one, and its sums lie a tile lower.
                        "mov x0, x13",
                        "madd x2, x8, x3, x2",
                        "madd x2, x8, x3, x2",
                        "subs x4, x4, #1",
                        "b.ne 2b",
                        "smstop",
                        "msr fpsr, x7",
                        in("x0") args.a, in("x1") args.b, in("x2") args.sums,
                        in("x3") args.sums_row_stride, in("x4") args.tiles[0],
                        in("x5") args.tiles[1], in("x6") args.k,
                        clobber_abi("C"), options(nostack),
                    );
                },
            }
        };
    }

    /// Its functions need a CPU with SME.
    pub static SME_F32: SmeKernel = kernel!(f32, "sme", "s", "w", 2);
    /// Its functions need a CPU with SME's extension for `f64`.
    pub static SME_F64: SmeKernel = kernel!(f64, "sme-f64f64", "d", "d", 3);
}
