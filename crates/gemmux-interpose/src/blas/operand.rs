//! The matrices and scalars among a routine's arguments.

use gemmux::Complex64;

use crate::Matrices;

/// What a call does to a matrix before it multiplies.
#[derive(Clone, Copy, Default)]
pub struct Operation {
    /// Whether the product uses the transpose.
    pub is_transposed: bool,
    /// Whether the product uses the conjugate, which for a real matrix is itself.
    pub is_conjugated: bool,
}

impl Operation {
    /// Reads Fortran's letter. OpenBLAS accepts `R`, which only conjugates.
    #[inline]
    pub fn from_letter(letter: u8) -> Option<Self> {
        let (is_transposed, is_conjugated) = match letter.to_ascii_uppercase() {
            b'N' => (false, false),
            b'T' => (true, false),
            b'C' => (true, true),
            b'R' => (false, true),
            _ => return None,
        };
        Some(Self { is_transposed, is_conjugated })
    }
}

/// A matrix argument, or a batch of them.
#[derive(Clone, Copy)]
pub struct Operand {
    /// The address of the first element.
    pub origin: usize,
    /// How the product uses it.
    pub operation: Operation,
    /// The leading dimension.
    pub leading: i64,
    /// The elements from one matrix of the batch to the next.
    pub stride: i64,
}

impl Operand {
    /// One matrix, as it is stored.
    #[inline]
    pub fn new(origin: usize, leading: i64) -> Self {
        Self { origin, operation: Operation::default(), leading, stride: 0 }
    }

    /// A batch with this stride.
    #[inline]
    #[must_use]
    pub fn strided(self, stride: i64) -> Self {
        Self { stride, ..self }
    }

    #[inline]
    pub(super) fn has_room_for(self, rows: i64, cols: i64) -> bool {
        self.leading >= if self.operation.is_transposed { cols } else { rows }.max(1)
    }

    /// The sizes are those after the operation.
    #[inline]
    pub(super) fn matrices(self, count: i64, rows: i64, cols: i64) -> Matrices {
        let shape = [rows as usize, cols as usize];
        Matrices::new(self.origin, shape, self.leading as isize, self.operation)
            .repeated(count as usize, self.stride as isize)
    }
}

/// An alpha or a beta, as a routine receives it.
pub trait Scalar: Copy {
    /// # Safety
    /// A pointer must point to a value.
    unsafe fn value(self) -> Complex64;
}

impl Scalar for f32 {
    #[inline]
    unsafe fn value(self) -> Complex64 {
        f64::from(self).into()
    }
}

impl Scalar for f64 {
    #[inline]
    unsafe fn value(self) -> Complex64 {
        self.into()
    }
}

impl<T: gemmux::Scalar> Scalar for *const T {
    #[inline]
    unsafe fn value(self) -> Complex64 {
        // SAFETY: the caller's contract.
        unsafe { self.read_unaligned() }.widened()
    }
}
