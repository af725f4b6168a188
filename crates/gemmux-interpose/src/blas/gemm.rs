//! The column-major matrix-matrix product.

use std::ffi::c_int;

use gemmux::{Complex64, DType};

use super::{Operand, Operation};
use crate::Product;

/// An argument that can be illegal, in the order in which they are checked.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "these are the arguments' names")]
pub enum Argument {
    M,
    N,
    K,
    Lda,
    StrideA,
    Ldb,
    StrideB,
    Ldc,
    StrideC,
    BatchSize,
}

impl Argument {
    /// The argument that takes its place in [`Gemm::transposed`].
    pub fn transposed(self) -> Self {
        match self {
            Self::M => Self::N,
            Self::N => Self::M,
            Self::Lda => Self::Ldb,
            Self::Ldb => Self::Lda,
            Self::StrideA => Self::StrideB,
            Self::StrideB => Self::StrideA,
            other => other,
        }
    }

    /// The argument's position in a call of `dgemm`, counted from 1.
    pub fn position(self) -> c_int {
        match self {
            Self::M | Self::N | Self::K => 3 + self as c_int,
            Self::Lda | Self::StrideA => 8,
            Self::Ldb | Self::StrideB => 10,
            Self::Ldc | Self::StrideC | Self::BatchSize => 13,
        }
    }

    /// The argument's position in a call of `cblas_dgemm_batch_strided`.
    pub fn position_in_batch(self) -> c_int {
        [4, 5, 6, 9, 10, 12, 13, 16, 17, 18][self as usize]
    }
}

/// The arguments of a `gemm`, batched or not.
#[derive(Clone, Copy)]
pub struct Gemm {
    /// The type of A and B. C has their accumulator's.
    pub dtype: DType,
    /// m, n and k.
    pub sizes: [i64; 3],
    /// alpha and beta.
    pub scalars: [Complex64; 2],
    /// A, B and C.
    pub operands: [Operand; 3],
    /// The number of products.
    pub batch_size: i64,
}

impl Gemm {
    /// One product, from m, n, k and the leading dimensions.
    pub fn single(
        dtype: DType,
        integers: [i64; 6],
        scalars: [Complex64; 2],
        [a, b, c]: [usize; 3],
    ) -> Self {
        let [m, n, k, lda, ldb, ldc] = integers;
        let operands = [Operand::new(a, lda), Operand::new(b, ldb), Operand::new(c, ldc)];
        Self { dtype, sizes: [m, n, k], scalars, operands, batch_size: 1 }
    }

    /// Applies the operations of A and B that the call asks for.
    #[inline]
    #[must_use]
    pub fn with_operations(mut self, [a, b]: [Operation; 2]) -> Self {
        (self.operands[0].operation, self.operands[1].operation) = (a, b);
        self
    }

    /// The column-major call that does what these arguments mean in row-major order.
    #[inline]
    #[must_use]
    pub fn transposed(self) -> Self {
        let ([m, n, k], [a, b, c]) = (self.sizes, self.operands);
        Self { sizes: [n, m, k], operands: [b, a, c], ..self }
    }

    /// The product, or the first illegal argument.
    #[inline]
    pub fn check(self) -> Result<Product, Argument> {
        let Self { dtype, sizes: [m, n, k], scalars, operands: [a, b, c], batch_size } = self;
        let require = |argument, holds: bool| if holds { Ok(()) } else { Err(argument) };
        require(Argument::M, m >= 0)?;
        require(Argument::N, n >= 0)?;
        require(Argument::K, k >= 0)?;
        require(Argument::Lda, a.has_room_for(m, k))?;
        require(Argument::StrideA, a.stride >= 0)?;
        require(Argument::Ldb, b.has_room_for(k, n))?;
        require(Argument::StrideB, b.stride >= 0)?;
        require(Argument::Ldc, c.has_room_for(m, n))?;
        require(Argument::StrideC, batch_size <= 1 || self.outputs_are_apart())?;
        require(Argument::BatchSize, batch_size >= 0)?;
        let (a, b) = (a.matrices(batch_size, m, k), b.matrices(batch_size, k, n));
        Ok(Product::plain(dtype, scalars, [a, b, c.matrices(batch_size, m, n)]))
    }

    /// Each C must come after the one before, or below it in the same columns.
    fn outputs_are_apart(self) -> bool {
        let ([m, n, _], c) = (self.sizes.map(i128::from), self.operands[2]);
        let [count, leading, stride] = [self.batch_size, c.leading, c.stride].map(i128::from);
        let are_stacked = stride >= m && (count - 1) * stride + m <= leading;
        m == 0 || n == 0 || stride >= (n - 1) * leading + m || are_stacked
    }
}
