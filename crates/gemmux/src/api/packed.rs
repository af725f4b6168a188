//! Weights that are rearranged once for a device's kernels.

use std::fmt;
use std::sync::Arc;

use super::{Device, Quantised, Tensor, View};
use crate::WeightFormat;
use crate::backend::{Backend, PackedMatrix};
use crate::error::{ErrorKind, Result, bail};
use crate::format::{DType, Element};
use crate::problem::Matrix;
use crate::schedule::Array;
use crate::tensor::Layout;

/// A shorter side would leave the kernels for 12-bit weights with partial tiles or short loops.
const MIN_LOSSLESS_SIDE: usize = 256;

/// A matrix to use as the B of many products, kept on a device in the order that its kernels read
/// fastest. [`Device::pack`] makes one.
///
/// It is a copy, of about the matrix's own size, and can't be read back. Large `bf16` weights take a
/// quarter less, with the same values, on a device where that is faster. Products with it run on
/// its device. They keep every promise, but may round differently from those with the plain matrix.
///
/// ```
/// use gemmux::{Device, View};
///
/// let weights = View::new(&[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0], [3, 2])?; // outputs by inputs
/// let packed = Device::open("cpu")?.pack(weights.t())?;
/// assert_eq!(gemmux::matmul(&[1.0_f32, 1.0], &packed)?.to_vec()?, [3.0, 7.0, 11.0]);
/// # Ok::<(), gemmux::Error>(())
/// ```
pub struct Packed<T: Element> {
    storage: Storage<T>,
    layout: Layout,
    home: Arc<dyn Backend>,
}

enum Storage<T: Element> {
    Rearranged(Box<dyn PackedMatrix>),
    /// The transpose, in 12 bits.
    Lossless(Box<Quantised>),
    /// A plain copy, for a device or a format that has no packed layout.
    RowMajor(Box<Tensor<T>>),
}

impl<T: Element> Packed<T> {
    pub(super) fn new(source: View<'_, T>, home: &Arc<dyn Backend>) -> Result<Self> {
        let (&[rows, cols], &[row_stride, col_stride]) = (source.shape(), source.strides()) else {
            bail!(Shape, "only a matrix can be packed, not shape {:?}: upload it", source.shape());
        };
        if !source.array.is_in_host_memory() {
            return Self::new(source.to_host()?.view(), home);
        }
        let (layout, bytes) = (Layout::contiguous(source.shape())?, rows * cols * size_of::<T>());
        if let Some(weights) = Self::lossless(source, home, bytes)? {
            let (storage, home) = (Storage::Lossless(Box::new(weights)), Arc::clone(home));
            return Ok(Self { storage, layout, home });
        }
        let matrix = Matrix::new((rows, row_stride), (cols, col_stride));
        // Lowering may fold a batch into a single column, which a rearranged matrix wouldn't allow.
        let rearranged = match T::DTYPE.as_float().filter(|_| rows > 0 && cols > 1) {
            // SAFETY: the view is in host memory, and has these sizes and strides.
            Some(dtype) => unsafe { home.pack(source.array.origin, matrix, dtype)? },
            None => None,
        };
        let storage = match rearranged {
            Some(matrix) => Storage::Rearranged(matrix),
            None => Storage::RowMajor(Box::new(Tensor::copy_of(source, Some(home))?)),
        };
        Ok(Self { storage, layout, home: Arc::clone(home) })
    }

    /// The transpose of a matrix of this many bytes in 12 bits, if that pays.
    fn lossless(
        source: View<'_, T>,
        home: &Arc<dyn Backend>,
        bytes: usize,
    ) -> Result<Option<Quantised>> {
        let has_room = source.shape().iter().all(|&len| len >= MIN_LOSSLESS_SIDE);
        if T::DTYPE != DType::Bf16 || !has_room || !home.gains_by_fewer_bits(bytes) {
            return Ok(None);
        }
        match Quantised::quantise(source.t().into(), WeightFormat::Bf16In12) {
            // Many zeros, or values of every magnitude, need their whole exponents after all.
            Ok(weights) => Ok((weights.bytes() <= bytes / 5 * 4).then_some(weights)),
            Err(cause) if cause.kind() == ErrorKind::Interrupted => Err(cause),
            Err(_) => Ok(None),
        }
    }

    /// The rows and columns of the matrix.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The memory that it takes, apart from a little padding.
    pub fn bytes(&self) -> usize {
        match &self.storage {
            Storage::Lossless(weights) => weights.bytes(),
            Storage::Rearranged(_) | Storage::RowMajor(_) => self.layout.len() * size_of::<T>(),
        }
    }

    /// The device that holds it.
    pub fn device(&self) -> Device {
        Device::of(&self.home)
    }

    #[inline]
    pub(super) fn array(&self) -> Array<'_> {
        match &self.storage {
            Storage::RowMajor(tensor) => tensor.view().array,
            Storage::Lossless(weights) => Array { is_packed: true, ..weights.t().array },
            Storage::Rearranged(matrix) => Array {
                home: Some(&self.home),
                is_packed: true,
                ..Array::at(matrix.origin(), T::DTYPE, self.layout)
            },
        }
    }
}

impl<T: Element> fmt::Debug for Packed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Packed<{}> of shape {:?} on {}", T::DTYPE, self.shape(), self.home.info().name)
    }
}
