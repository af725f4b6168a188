//! Finds the host operands that need subnormal numbers, which `auto` keeps from a GPU that flushes them.

use crate::backend::{Address, Operands};
use crate::format::{DType, Float};
use crate::problem::{Problem, Role};
use crate::sort::sort_few;
use crate::tensor::Layout;

/// The biased exponent of an f32 that is 1, and of the smallest number of any narrower format but bf16.
const ONE: u32 = 127;
const NARROW: u32 = ONE - 24;

/// An operand's origin, its type unless it is quantised, and the length and stride of each axis.
pub(super) type Values<'a> = (Address<'a>, Option<DType>, Vec<(usize, isize)>);

/// The smallest biased exponent of a value that is not 0, which is 0 for a subnormal one.
///
/// # Safety
/// A host address must be valid at every index of the axes.
unsafe fn smallest_exponent((origin, dtype, mut axes): Values<'_>) -> u32 {
    let (Address::Host(origin), Some(dtype)) = (origin, dtype) else { return NARROW };
    let (size, parts) = (dtype.part().size() as isize, 1 + isize::from(dtype.is_complex()));
    axes.iter_mut().for_each(|axis| axis.1 *= parts);
    axes.push((parts as usize, 1));
    axes.retain(|&(len, stride)| len != 1 && (stride != 0 || len == 0));
    sort_few(&mut axes, |one, other| one.1.unsigned_abs() > other.1.unsigned_abs());
    let (mut len, step) = axes.pop().unwrap_or((1, 1));
    while let Some((outer, _)) = axes.pop_if(|outer| outer.1 == len as isize * step) {
        len *= outer;
    }
    let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
    let rows = Layout::strided(&shape, &strides).expect("they are the axes of an operand");
    let of_row = |start: isize| {
        let at = |index: isize| origin.wrapping_offset((start + index) * size);
        // SAFETY: the caller's contract.
        unsafe {
            match dtype.part().as_float() {
                Some(Float::F32) => least(len, step, |it| at(it).cast::<u32>().read_unaligned()),
                Some(Float::Bf16) => {
                    least(len, step, |it| u32::from(at(it).cast::<u16>().read_unaligned()) << 16)
                }
                Some(Float::F16 | Float::F64) | None => NARROW,
            }
        }
    };
    rows.offsets().map(of_row).min().unwrap_or(ONE)
}

/// The same for one row of f32 bits.
#[inline(always)]
fn least(len: usize, step: isize, bits: impl Fn(isize) -> u32) -> u32 {
    // The shift drops the sign, and the subtraction makes 0 the largest.
    let key = |index| (bits(index) << 1).wrapping_sub(1);
    let least = match step {
        1 => (0..len as isize).map(key).min(),
        _ => (0..len as isize).map(|index| key(index * step)).min(),
    };
    least.unwrap_or(u32::MAX).saturating_add(1) >> 24
}

/// Whether flushing could break the bound of a product of these operands in `input`. It can't if they
/// are normal, and every term is so large that a flushed sum is within its rounding.
///
/// # Safety
/// As for [`smallest_exponent`].
pub(super) unsafe fn matter(input: Float, operands: [Values<'_>; 2]) -> bool {
    matches!(input, Float::F32 | Float::Bf16) && {
        // SAFETY: the caller's contract.
        let [a, b] = operands.map(|it| unsafe { smallest_exponent(it) });
        a.min(b) == 0 || a + b <= ONE + f32::MANTISSA_DIGITS
    }
}

/// As [`matter`], for a plain product.
///
/// # Safety
/// The operands must be those of the problem.
pub(super) unsafe fn matter_in(problem: &Problem, operands: &Operands<'_>) -> bool {
    let values = [(Role::A, problem.a), (Role::B, problem.b)].map(|(role, matrix)| {
        let batch = problem.batch.axes().iter().map(|it| (it.len, [it.a, it.b][role as usize]));
        let axes =
            batch.chain([(matrix.rows, matrix.row_stride), (matrix.cols, matrix.col_stride)]);
        let dtype = problem.dtype(role).filter(|_| problem.quantisation(role).is_none());
        (operands.of(role), dtype, axes.collect())
    });
    // SAFETY: the caller's contract.
    unsafe { matter(problem.input, values) }
}
