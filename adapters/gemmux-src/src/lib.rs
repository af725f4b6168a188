//! Links every BLAS routine that ndarray's `blas` feature calls. Nothing names this crate, so one line
//! must:
//!
//! ```
//! extern crate gemmux_src;
//!
//! let a = ndarray::Array2::<f32>::ones((64, 100));
//! assert_eq!(a.dot(&a.t())[[63, 0]], 100.0);
//! ```

use std::ffi::c_int;
use std::iter::Sum;
use std::ops::{AddAssign, Mul};
use std::slice;

use gemmux_blas as _;

/// This many independent sums fill the vector units.
const LANES: usize = 16;

/// Programs take many dot products of a few dozen elements, each far shorter than the set-up of a matrix
/// product. So this is a plain loop.
///
/// # Safety
/// Each vector must have `len` valid elements, this far apart, from its lowest address on.
unsafe fn dot<T>(len: c_int, vectors: [(*const T, c_int); 2]) -> T
where
    T: Copy + Default + AddAssign + Mul<Output = T> + Sum,
{
    let len = len.max(0) as isize;
    if len > 0 && vectors.iter().all(|&(_, step)| step == 1) {
        // SAFETY: the caller's contract.
        let [x, y] =
            vectors.map(|(first, _)| unsafe { slice::from_raw_parts(first, len as usize) });
        let ((x, x_rest), (y, y_rest)) = (x.as_chunks::<LANES>(), y.as_chunks::<LANES>());
        let mut sums = [T::default(); LANES];
        for (x, y) in x.iter().zip(y) {
            (0..LANES).for_each(|lane| sums[lane] += x[lane] * y[lane]);
        }
        for width in [8, 4, 2, 1] {
            let (low, high) = sums.split_at_mut(width);
            low.iter_mut().zip(high).for_each(|(low, high)| *low += *high);
        }
        x_rest.iter().zip(y_rest).for_each(|(&x, &y)| sums[0] += x * y);
        return sums[0];
    }
    let term = |index: isize| {
        let [x, y] = vectors.map(|(lowest, step)| {
            // With a negative step, BLAS starts from the other end.
            let index = if step < 0 { index + 1 - len } else { index };
            // SAFETY: the caller's contract.
            unsafe { *lowest.offset(index * step as isize) }
        });
        x * y
    };
    (0..len).map(term).sum()
}

macro_rules! dots {
    ($($name:ident: $type:ty),+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            len: c_int, x: *const $type, x_step: c_int, y: *const $type, y_step: c_int,
        ) -> $type {
            // SAFETY: BLAS's callers guarantee both vectors.
            unsafe { dot(len, [(x, x_step), (y, y_step)]) }
        }
    )+};
}

dots!(cblas_sdot: f32, cblas_ddot: f64);
