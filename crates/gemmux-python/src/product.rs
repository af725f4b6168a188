//! A product of arrays whose types are known only at run time.

use gemmux::{Activation, AnyGemm, AnyOperand, AnyView, Complex64, Device, Gemm};
use gemmux::{Precision, Result, Triangle, View};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyFloat;

use crate::input::Input;
use crate::raise;
use crate::signals::detach_interruptibly;
use crate::strided::Strided;

/// Below this many multiply-adds, other threads would gain less than handing over the GIL costs.
const TERMS_WORTH_THE_GIL: usize = 1 << 15;

/// A larger integer may have been rounded on its way to an `f64`.
const EXACT_INTEGERS: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

/// The keyword arguments of `gemmux.matmul`, which it passes as a tuple.
pub struct Options {
    pub alpha: Complex64,
    pub beta: Complex64,
    pub activation: Option<Activation>,
    pub device: Option<PyBackedStr>,
    pub precision: Precision,
    pub triangle: Option<Triangle>,
    pub is_invariant: bool,
}

impl Options {
    /// The options of `C = A * B`.
    pub fn plain(is_invariant: bool) -> Self {
        let (alpha, beta, precision) = (Complex64::ONE, Complex64::ZERO, Precision::Accurate);
        Self {
            alpha,
            beta,
            activation: None,
            device: None,
            precision,
            triangle: None,
            is_invariant,
        }
    }

    pub fn parse(tuple: &Bound<'_, PyAny>) -> PyResult<Self> {
        type Name = Option<PyBackedStr>;
        type Number<'py> = Bound<'py, PyAny>;
        type Fields<'py> = (Number<'py>, Number<'py>, Name, Name, PyBackedStr, Name, bool);
        let (alpha, beta, activation, device, precision, triangle, is_invariant): Fields<'_> =
            tuple.extract()?;
        Ok(Self {
            alpha: scalar(&alpha)?,
            beta: scalar(&beta)?,
            activation: activation.map(|name| name.parse()).transpose().map_err(raise)?,
            device,
            precision: precision.parse().map_err(raise)?,
            triangle: triangle.map(|name| name.parse()).transpose().map_err(raise)?,
            is_invariant,
        })
    }

    /// Whether the output may start uninitialised.
    pub fn overwrites_output(&self) -> bool {
        self.beta == Complex64::ZERO && self.triangle.is_none()
    }

    /// The device that the caller named for arrays in host memory.
    pub fn host_device(&self) -> PyResult<Option<Device>> {
        self.device.as_deref().map(Device::open).transpose().map_err(raise)
    }

    /// Fails if the caller named another device than the GPU that holds the arrays.
    pub fn check_gpu(&self, ordinal: usize) -> PyResult<()> {
        match self.device.as_deref() {
            None | Some("auto" | "cuda") => Ok(()),
            Some(name) if name == format!("cuda:{ordinal}") => Ok(()),
            Some(name) => Err(PyValueError::new_err(format!(
                "the arrays are on cuda:{ordinal}, not on {name}: move them there"
            ))),
        }
    }
}

/// The general conversion looks up `__complex__`, which a plain float is spared.
pub fn scalar(number: &Bound<'_, PyAny>) -> PyResult<Complex64> {
    number.cast_exact::<PyFloat>().map_or_else(|_| number.extract(), |it| Ok(it.value().into()))
}

/// Where all the arrays of a product are.
#[derive(Clone, Copy)]
pub enum Place<'a> {
    /// In host memory, to be multiplied on this device or else on the default one.
    Host(Option<&'a Device>),
    /// On the GPU of this stream.
    Stream(&'a Device),
}

pub struct Product<'a> {
    pub a: &'a Input<'a>,
    pub b: &'a Input<'a>,
    pub c: &'a Strided,
    pub bias: Option<&'a Strided>,
    pub options: &'a Options,
    pub place: Place<'a>,
}

impl Product<'_> {
    /// Returns `false`, with nothing done, if the types don't go together or C overlaps an input.
    ///
    /// # Safety
    /// The arrays must be aligned and valid where `place` says, until the product is done. On a
    /// stream, weights must live as long.
    pub unsafe fn run(&self, py: Python<'_>) -> PyResult<bool> {
        // SAFETY: the caller's contract.
        unsafe { self.attempt(py) }?.map_err(raise)
    }

    /// As [`Self::run`], with the library's refusal apart from what a signal handler raised.
    ///
    /// # Safety
    /// As for [`Self::run`].
    pub unsafe fn attempt(&self, py: Python<'_>) -> PyResult<Result<bool>> {
        let Options { alpha, beta, .. } = self.options;
        if self.c.dtype.is_integer() && alpha.re.abs().max(beta.re.abs()) >= EXACT_INTEGERS {
            return Err(PyValueError::new_err("alpha and beta of integers must be below 2^53"));
        }
        let depth = self.a.shape().last().unwrap_or(&1);
        // SAFETY: the caller's contract.
        self.place
            .run(py, self.c.shape.iter().chain([depth.max(&1)]), || unsafe { self.multiply() })
    }

    /// # Safety
    /// As for [`Self::run`].
    unsafe fn multiply(&self) -> Result<bool> {
        let Self { a, b, c, bias, .. } = *self;
        let (a_type, b_type) = (a.dtype_beside(b), b.dtype_beside(a));
        // An integer beside a float is converted first, since GPUs can't read it and PyTorch has a
        // promotion of its own.
        if a_type.is_integer() != b_type.is_integer()
            || !AnyGemm::accepts(a_type, b_type, bias.map(|bias| bias.dtype), c.dtype)
        {
            return Ok(false);
        }
        // SAFETY: the caller's contract. C is written only if it is apart from the others.
        let (a, b, c, bias) = unsafe {
            let bias = bias.map(|bias| self.place.view(bias)).transpose()?;
            (self.place.operand(a)?, self.place.operand(b)?, self.place.view(c)?, bias)
        };
        let Options { alpha, beta, activation, precision, triangle, is_invariant, .. } =
            *self.options;
        let gemm = AnyGemm::new(a, b).alpha(alpha).beta(beta).bias(bias).invariant(is_invariant);
        let mut gemm = gemm.activation(activation).precision(precision).triangle(triangle);
        if gemm.may_overlap(&c) {
            return Ok(false);
        }
        if let Place::Host(Some(device)) | Place::Stream(device) = self.place {
            gemm = gemm.on(device);
        }
        // SAFETY: the caller's contract, and no input overlaps C.
        gemm.write_to(unsafe { c.assume_mut() }?).map(|()| true)
    }
}

impl<'a> Place<'a> {
    /// Runs a product whose multiply-adds these sizes count, without the GIL unless it is tiny.
    #[inline]
    pub fn run<'s, R: Send>(
        self,
        py: Python<'_>,
        sizes: impl Iterator<Item = &'s usize>,
        work: impl FnOnce() -> R + Send,
    ) -> PyResult<R> {
        match self {
            // The allocator takes the GIL, so no thread may hold it while it waits in the library.
            Self::Stream(_) => Ok(py.detach(work)),
            Self::Host(_)
                if sizes.copied().fold(1, usize::saturating_mul) < TERMS_WORTH_THE_GIL =>
            {
                Ok(work())
            }
            Self::Host(_) => detach_interruptibly(py, work),
        }
    }

    /// # Safety
    /// As for [`Product::run`].
    #[inline]
    pub unsafe fn operand(self, input: &Input<'a>) -> Result<AnyOperand<'a>> {
        match (input, self) {
            // SAFETY: the caller's contract.
            (Input::Array(array), _) => unsafe { self.view(array) }.map(AnyOperand::from),
            (Input::Weights(weights), Place::Host(_)) => Ok(weights.part().operand()),
            // SAFETY: weights are complete when they are made, and are never written again. The
            // caller keeps them until the stream has read them.
            (Input::Weights(weights), Place::Stream(stream)) => unsafe {
                weights.part().operand().on_cuda_stream(stream)
            },
        }
    }

    /// # Safety
    /// As for [`Product::run`].
    #[inline]
    pub unsafe fn view(self, array: &Strided) -> Result<AnyView<'a>> {
        let Strided { origin, dtype, ref shape, ref strides, is_conjugated } = *array;
        // SAFETY: the caller's contract.
        let view = unsafe {
            match self {
                Place::Host(_) => {
                    AnyView::from_raw_parts(dtype, origin as *const u8, shape, strides)
                }
                Place::Stream(stream) => {
                    AnyView::from_cuda_ptr(stream, dtype, origin as u64, shape, strides)
                }
            }
        }?;
        Ok(if is_conjugated { view.conj() } else { view })
    }
}

pub fn shape_of_product(a: &[usize], b: &[usize]) -> PyResult<Vec<usize>> {
    let stand_in = |shape| View::new(&[0.0_f32], [])?.broadcast(shape);
    (|| Gemm::new(stand_in(a)?, stand_in(b)?).shape())().map_err(raise)
}

/// The shape of the product of arrays with these shapes.
#[pyfunction]
pub fn result_shape(a: Vec<usize>, b: Vec<usize>) -> PyResult<Vec<usize>> {
    shape_of_product(&a, &b)
}
