//! The column-major matrix-vector product.

use gemmux::{Complex64, DType};

use super::{Operand, Operation};
use crate::{Matrices, Product};

/// An argument that can be illegal, as its place among those of `dgemv`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "these are the arguments' names")]
pub enum Argument {
    M = 2,
    N = 3,
    Lda = 6,
    IncX = 8,
    IncY = 11,
}

impl Argument {
    /// The argument that takes its place in [`Gemv::transposed`].
    pub fn transposed(self) -> Self {
        match self {
            Self::M => Self::N,
            Self::N => Self::M,
            other => other,
        }
    }
}

/// The arguments of a `gemv`, batched or not.
#[derive(Clone, Copy)]
pub struct Gemv {
    /// The type of A and x.
    pub dtype: DType,
    /// The rows and columns of A as it is stored.
    pub sizes: [i64; 2],
    /// alpha and beta.
    pub scalars: [Complex64; 2],
    /// A, x and y. A vector has its lowest address, and its increment as its leading dimension.
    pub operands: [Operand; 3],
    /// The number of products, which must not be negative.
    pub batch_size: i64,
}

impl Gemv {
    /// One product, from m, n, a value that is not used, the leading dimension and the increments.
    pub fn single(
        dtype: DType,
        integers: [i64; 6],
        scalars: [Complex64; 2],
        [a, x, y]: [usize; 3],
    ) -> Self {
        let [m, n, _, lda, incx, incy] = integers;
        let operands = [Operand::new(a, lda), Operand::new(x, incx), Operand::new(y, incy)];
        Self { dtype, sizes: [m, n], scalars, operands, batch_size: 1 }
    }

    /// Applies the operation of A that the call asks for.
    #[inline]
    #[must_use]
    pub fn with_operation(mut self, operation: Operation) -> Self {
        self.operands[0].operation = operation;
        self
    }

    /// The column-major call that does what these arguments mean in row-major order.
    #[inline]
    #[must_use]
    pub fn transposed(mut self) -> Self {
        self.sizes.reverse();
        self.operands[0].operation.is_transposed ^= true;
        self
    }

    /// The product, or the first illegal argument.
    #[inline]
    pub fn check(self) -> Result<Product, Argument> {
        let Self { dtype, sizes: [m, n], scalars, operands: [a, x, y], batch_size } = self;
        let require = |argument, holds: bool| if holds { Ok(()) } else { Err(argument) };
        require(Argument::M, m >= 0)?;
        require(Argument::N, n >= 0)?;
        require(Argument::Lda, a.leading >= m.max(1))?;
        require(Argument::IncX, x.leading != 0)?;
        require(Argument::IncY, y.leading != 0)?;
        let [rows, depth] = match [m as usize, n as usize] {
            // Unlike `gemm`, an empty sum doesn't even scale the output.
            [0, _] | [_, 0] => [0, 0],
            [m, n] if a.operation.is_transposed => [n, m],
            sizes => sizes,
        };
        let matrix = Matrices::new(a.origin, [rows, depth], a.leading as isize, a.operation);
        let operands = [(matrix, a), (column(x, depth, dtype), x), (column(y, rows, dtype), y)]
            .map(|(first, all)| first.repeated(batch_size as usize, all.stride as isize));
        Ok(Product::plain(dtype, scalars, operands))
    }
}

/// With a negative increment, the first element is the one at the highest address.
#[inline]
fn column(vector: Operand, len: usize, dtype: DType) -> Matrices {
    let increment = vector.leading as isize;
    let elements = len.saturating_sub(1).wrapping_mul(increment.min(0).unsigned_abs());
    let origin = vector.origin.wrapping_add(elements.wrapping_mul(dtype.size()));
    Matrices::new(origin, [1, len], increment, Operation::default()).transposed()
}
