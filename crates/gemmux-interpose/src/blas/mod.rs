//! The matrix products of CBLAS and Fortran BLAS.
//!
//! Each routine is turned into the column-major one, as the reference does, so that bad arguments
//! are found in the reference's order.

pub mod cblas;
pub mod fortran;
pub mod gemm;
pub mod gemv;
mod library;
mod operand;
pub mod recent;
pub mod triangular;
mod xerbla;

use gemmux::{Device, Precision};
pub use library::{Blas, Int, Naming};
pub use operand::{Operand, Operation, Scalar};
pub use xerbla::Illegal;

use crate::Product;

/// A call's product, or its first illegal argument.
pub type Call = Result<Product, Illegal>;

/// Multiplies a call or passes it on. The call's operands must be valid.
pub type Serve = unsafe fn(&Blas, Call) -> Served;

/// What became of a call.
#[derive(Clone, Copy)]
pub enum Served {
    /// The call was multiplied, or its illegal argument was reported.
    Done,
    /// The call must be passed on to the displaced library.
    PassOn,
    /// The call was multiplied, and so may every call like it be, without asking the rules again.
    AlwaysOn(&'static Device, Precision),
    /// The call must be passed on, and so must every call like it.
    AlwaysPassOn,
}

impl Served {
    /// What the body of an [`export!`](crate::export) returns.
    #[inline]
    pub fn result(self) -> Option<()> {
        matches!(self, Self::Done | Self::AlwaysOn(..)).then_some(())
    }
}

/// Serves a call as this thread served the same call before, or else anew.
#[doc(hidden)]
#[macro_export]
macro_rules! serve_or_repeat {
    ($blas:ident, $serve:path, $modes:expr, $integers:ident, $scalars:ident, $origins:expr, $check:expr) => {{
        use $crate::blas::recent::{Key, repeat, serve_anew};
        let origins = $origins;
        let key = Key::new($blas, $modes, $integers, $scalars);
        // SAFETY: the program passes arguments as the reference BLAS describes them.
        unsafe {
            match repeat($blas, &key, origins) {
                Some(result) => result,
                None => serve_anew($blas, key, origins, &$check, $serve),
            }
        }
    }};
}

/// Exports every routine in both interfaces, named with a prefix and a suffix.
///
/// `$learn` makes the [`Blas`] of a site, and `$serve` is a [`Serve`].
#[macro_export]
macro_rules! blas_routines {
    ($prefix:literal, $suffix:literal, $learn:expr, $serve:path) => {
        const _: () = {
            use std::ffi::c_int;

            use gemmux::{Complex32, Complex64, DType};
            use $crate::blas::fortran::{self, Integer};
            use $crate::blas::gemm::Gemm;
            use $crate::blas::gemv::Gemv;
            use $crate::blas::triangular::Routine;
            use $crate::blas::{Blas, Int, Scalar, cblas};
            use $crate::{Lookup, blas_routines, export, serve_or_repeat};

            // Each row has a type's letter, its format, its scalars in Fortran and in C, and how many
            // of those C passes in floating-point registers.
            blas_routines!(@each [$prefix, $suffix, $learn, $serve]
                all "s" [F32, f32, f32, 2];
                all "d" [F64, f64, f64, 2];
                all "c" [C64, Complex32, *const Complex32, 0];
                all "z" [C128, Complex64, *const Complex64, 0];
                herk "c" [C64, f32, f32, 2];
                herk "z" [C128, f64, f64, 2];
                gemm "sb" [Bf16, f32, f32, 2];
            );
        };
    };
    (@each $family:tt $($routines:ident $letter:literal $types:tt;)+) => {
        $(blas_routines!($routines $family $letter $types);)+
    };
    (all $family:tt $letter:literal $types:tt) => {
        blas_routines!(gemm $family $letter $types);
        blas_routines!(@c batch "gemm_batch_strided" $family $letter $types);
        blas_routines!(@both gemv "gemv" $family $letter $types);
        blas_routines!(@both Syrk "syrk" $family $letter $types);
        blas_routines!(@both Gemmt "gemmt" $family $letter $types);
        // Netlib adopted `gemmt` under this name.
        blas_routines!(@both Gemmt "gemmtr" $family $letter $types);
    };
    (gemm $($rest:tt)+) => { blas_routines!(@both gemm "gemm" $($rest)+); };
    (herk $($rest:tt)+) => { blas_routines!(@both Herk "herk" $($rest)+); };
    (@both $($all:tt)+) => {
        blas_routines!(@c $($all)+);
        blas_routines!(@fortran $($all)+);
    };
    (
        @c $form:ident $name:literal [$prefix:literal, $suffix:literal, $learn:expr, $serve:path]
        $letter:literal [$dtype:ident, $_fortran:ty, $scalar:ty, $floats:literal]
    ) => {
        $crate::cblas_routine!(
            $form, concat!($prefix, "cblas_", $letter, $name, $suffix),
            [$dtype, $scalar, $floats], [$learn, $serve]
        );
    };
    (
        @fortran $form:ident $name:literal [$prefix:literal, $suffix:literal, $learn:expr, $serve:path]
        $letter:literal [$dtype:ident, $scalar:ty, $($_c:tt)+]
    ) => {
        $crate::fortran_routine!(
            $form, concat!($prefix, $letter, $name, "_", $suffix), [$dtype, $scalar], [$learn, $serve]
        );
    };
}
