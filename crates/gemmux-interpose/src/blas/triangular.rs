//! The products that update one triangle of C: `gemmt`, `syrk` and `herk`.

use std::ffi::c_int;

use gemmux::Triangle;

use super::Operation;
use super::gemm::{Argument, Gemm};
use crate::Product;

/// Each is a `gemm` with a square C.
#[derive(Clone, Copy, PartialEq)]
pub enum Routine {
    /// A and B each have an operation of their own.
    Gemmt,
    /// B's operation follows from A's, and transposes.
    Syrk,
    /// B's operation follows from A's, and takes the adjoint. C's diagonal is real.
    Herk,
}

/// The arguments of one of those routines. A mode is `None` if its value is illegal.
#[derive(Clone, Copy)]
pub struct Triangular {
    /// Which routine is called.
    pub routine: Routine,
    /// The order of all the matrices.
    pub is_row_major: bool,
    /// The part of C that is read and written.
    pub triangle: Option<Triangle>,
    /// The operations of A and B. Only `gemmt` uses the second.
    pub operations: [Option<Operation>; 2],
    /// The other arguments, with m equal to n.
    pub gemm: Gemm,
}

impl Triangular {
    /// The product, or the position of the first illegal argument in the Fortran routine.
    pub fn check(self) -> Result<Product, c_int> {
        let Self { routine, is_row_major, triangle, operations: [a, b], gemm } = self;
        let (triangle, a) = (triangle.ok_or(1)?, a.ok_or(2)?);
        let is_hermitian = routine == Routine::Herk;
        let b = match routine {
            Routine::Gemmt => b.ok_or(3)?,
            _ if gemm.dtype.is_complex()
                && a.is_conjugated != (is_hermitian && a.is_transposed) =>
            {
                return Err(2);
            }
            _ => Operation {
                is_transposed: !a.is_transposed,
                is_conjugated: is_hermitian && !a.is_conjugated,
            },
        };
        let gemm = gemm.with_operations([a, b]);
        let (product, triangle) = match is_row_major {
            true => {
                (gemm.transposed().check().map_err(Argument::transposed), triangle.transposed())
            }
            false => (gemm.check(), triangle),
        };
        let product = product.map_err(|illegal| match (routine, illegal) {
            (Routine::Gemmt, Argument::M) => 4,
            (Routine::Gemmt, _) => illegal.position(),
            (_, Argument::M | Argument::N) => 3,
            (_, Argument::K) => 4,
            (_, Argument::Lda | Argument::Ldb) => 7,
            _ => 10,
        })?;
        Ok(Product { triangle: Some(triangle), is_hermitian, ..product })
    }
}
