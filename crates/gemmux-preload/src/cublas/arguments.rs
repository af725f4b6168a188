//! The arguments of cuBLAS's routines, as one product.

use std::ffi::{c_int, c_void};

use gemmux_interpose::Product;
use gemmux_interpose::blas::Operand;
use gemmux_interpose::blas::gemm::Gemm;
use gemmux_interpose::blas::gemv::Gemv;
use gemmux_interpose::blas::triangular::{Routine, Triangular};

use super::handle::{Handle, HandleGetters};
use super::types::{Types, operation, scalar, triangle};
use super::{Peer, Request, Status, serve};
use crate::outcome::{Refusal, require};

pub type Pointer = *const c_void;

/// The arguments of any form of any routine.
pub struct Arguments {
    pub handle: Handle,
    pub shape: Shape,
    /// alpha and beta.
    pub scalars: [Pointer; 2],
    /// The address, the leading dimension or increment, and the batch stride of each operand.
    pub operands: [(Pointer, i64, i64); 3],
    pub batch_size: i64,
    pub data_types: [c_int; 3],
    pub compute_type: c_int,
    pub algorithm: c_int,
}

/// The operations and the sizes.
#[derive(Clone, Copy)]
pub enum Shape {
    Gemm([c_int; 2], [i64; 3]),
    Gemv(c_int, [i64; 2]),
    /// The modes are the triangle and A's operation, and the sizes are n and k. The Hermitian
    /// routines have a real beta, and `herk` a real alpha too.
    RankK {
        routine: Routine,
        are_real: [bool; 2],
        modes: [c_int; 2],
        sizes: [i64; 2],
    },
}

impl Arguments {
    /// # Safety
    /// The arguments must be as cuBLAS's documentation describes them.
    #[inline]
    pub unsafe fn serve(&self, peer: &Peer<HandleGetters>) -> Option<Status> {
        // SAFETY: the caller's contract.
        unsafe { serve(peer, |getters| self.read(getters)) }
    }

    /// # Safety
    /// As for [`Self::serve`].
    unsafe fn read(&self, getters: &HandleGetters) -> Result<Request, Refusal> {
        // From compute capability 8.0, cuBLAS itself ignores the numbered algorithms.
        require(matches!(self.algorithm, -1..=23 | 99..=115), Refusal::Option)?;
        require(self.batch_size >= 0, Refusal::Illegal)?;
        let types = Types::new(self.data_types, self.compute_type)?;
        let scalar_type = |index: usize| match self.shape {
            Shape::RankK { are_real, .. } if are_real[index] => types.scalar.part(),
            _ => types.scalar,
        };
        // SAFETY: the caller's contract, and the handle says that the scalars are in host memory.
        let ((stream, asked), scalars) = unsafe {
            let read = |index: usize| scalar(self.scalars[index], scalar_type(index));
            (getters.read(self.handle, types)?, [read(0)?, read(1)?])
        };
        let (dtype, batch_size) = (types.input, self.batch_size);
        let operands = (self.operands).map(|(origin, leading, stride)| {
            Operand::new(origin as usize, leading).strided(stride)
        });
        let gemm = |sizes| Gemm { dtype, sizes, scalars, operands, batch_size };
        let product = match self.shape {
            Shape::Gemm([a, b], sizes) => {
                gemm(sizes).with_operations([operation(a)?, operation(b)?]).check().ok()
            }
            Shape::Gemv(a, sizes) => {
                // The start of a reversed vector is found with the size of the input type.
                require(types.output == dtype || operands[2].leading > 0, Refusal::Layout)?;
                let gemv = Gemv { dtype, sizes, scalars, operands, batch_size };
                gemv.with_operation(operation(a)?).check().ok()
            }
            Shape::RankK { routine, modes: [fill_mode, a], sizes: [n, k], .. } => {
                let (triangle, operations) = (triangle(fill_mode), [operation(a).ok(), None]);
                let gemm = gemm([n, n, k]);
                Triangular { routine, is_row_major: false, triangle, operations, gemm }.check().ok()
            }
        };
        let product = Product { output: types.output, ..product.ok_or(Refusal::Illegal)? };
        Ok(Request { product, asked, stream })
    }
}
