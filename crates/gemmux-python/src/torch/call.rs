//! One call of `mm`, `addmm` or their like, as a product of gemmux's.

use arrayvec::ArrayVec;
use gemmux::{Activation, Complex64, DType, Device, Precision};
use pyo3::prelude::*;
use pyo3::types::{PyComplex, PyDict, PyInt, PyString, PyTuple};

use super::reason::{Exit, Reason, require};
use super::rule::{self, Peer, Sizes};
use super::tensor::{self, Api, Tensor, is_number};
use crate::input::Input;
use crate::product::{self, Options, Place, Product};
use crate::strided::Strided;

#[derive(Clone, Copy, PartialEq)]
pub enum Backend {
    Cpu,
    Cuda,
}

/// What an operator takes.
#[derive(FromPyObject)]
pub struct Signature {
    ranks: (usize, usize),
    /// Whether a tensor comes before the operands, which is scaled by beta and added.
    pub has_addend: bool,
    has_activation: bool,
    is_in_place: bool,
    /// Whether it is `_grouped_mm`, whose offsets and options follow the operands.
    pub is_grouped: bool,
}

pub struct Call<'a, 'py> {
    pub api: &'a Api,
    pub signature: &'a Signature,
    pub peer: &'a Peer,
    /// The dispatch keys, the addend if there is one, and the two operands.
    pub args: &'a Bound<'py, PyTuple>,
    /// The dispatcher leaves out those that have their default values.
    pub kwargs: Option<&'a Bound<'py, PyDict>>,
}

/// A tensor with its layout, whose origin is set once the call is worth locating it for.
pub(super) struct Argument<'py> {
    tensor: Tensor<'py>,
    pub array: Strided,
}

impl<'py> Call<'_, 'py> {
    /// The type of the first operand. A subclass isn't asked, because that would run its code.
    pub fn dtype(&self) -> Result<Option<DType>, Exit> {
        let a = self.operand(0)?;
        require(self.api.has_plain_type(&a), Reason::CarriesMore)?;
        Ok(self.api.dtype(&a)?)
    }

    /// Computes the result, or says why not. A call that is passed on has lost none of its inputs.
    pub fn take(&self, backend: Backend, dtype: DType) -> Result<Tensor<'py>, Exit> {
        let py = self.args.py();
        // PyTorch raises an error for these, and the program must still get it.
        let is_refused = matches!(dtype, DType::Bool | DType::U16 | DType::U32 | DType::U64);
        require(!is_refused, Reason::Arguments)?;
        let mut a = self.argument(self.operand(0)?, dtype)?;
        let mut b = self.argument(self.operand(1)?, dtype)?;
        let sizes = Sizes::of(&a.array, &b.array, self.signature.ranks)?;
        let (host, for_gpu) = match backend {
            Backend::Cpu => (
                Some(self.peer.on_host(
                    py,
                    self.api.cpu_library(py),
                    [&a.array, &b.array],
                    sizes,
                )?),
                None,
            ),
            Backend::Cuda => (None, Some(self.peer.screen(py, [&a.array, &b.array], sizes)?)),
        };

        let gpu = self.api.gpu(&a.tensor).map_err(|_| Reason::OtherBackend)?;
        require(gpu.is_some() == for_gpu.is_some(), Reason::Arguments)?;
        self.locate(&mut a, gpu)?;
        self.locate(&mut b, gpu)?;
        let shape = result_shape(&a.array, &b.array);
        let addend = self.addend(dtype, gpu, &shape)?;
        let out = self.output(dtype, gpu, &shape)?;
        if let Some((gpu, (workload, _))) = gpu.zip(for_gpu.as_ref())
            && !self.peer.is_invariant()
        {
            let out = out.as_ref().map(|out| &out.array);
            rule::on_gpu(gpu, workload, [&a.array, &b.array], out, sizes)?;
        }

        let precision = for_gpu.map_or(Precision::Accurate, |(_, precision)| precision);
        let mut options = self.options(backend, dtype, precision)?;
        let addend = addend.filter(|_| options.beta != Complex64::ZERO);
        let c = match out {
            Some(out) => {
                let others = addend.iter().filter(|addend| addend.array != out.array);
                let mut inputs = [&a, &b].into_iter().chain(others);
                require(!inputs.any(|input| input.array.may_overlap(&out.array)), Reason::Output)?;
                out
            }
            None => {
                let (tensor, array) =
                    self.api.empty(&a.tensor, (dtype, gpu), &shape).map_err(Exit::Raise)?;
                Argument { tensor, array }
            }
        };
        let bias = place_addend(addend.as_ref(), &c, &mut options)?;
        let attempt = |place: Place<'_>| {
            let [a, b] = &[&a, &b].map(|operand| Input::Array(operand.array.clone()));
            let (c, options) = (&c.array, &options);
            // SAFETY: the tensors were checked to have their elements there, the dispatcher keeps
            // them alive, and PyTorch reuses their memory only in the order of its stream.
            unsafe { Product { a, b, c, bias, options, place }.attempt(py) }
        };
        self.finish(c.tensor.clone(), (gpu, host), sizes, attempt)
    }

    /// Makes the attempt on the GPU's current stream, or else on `host`, and returns its result.
    pub(super) fn finish(
        &self,
        result: Tensor<'py>,
        (gpu, host): (Option<usize>, Option<&Device>),
        sizes: Sizes,
        attempt: impl Fn(Place<'_>) -> PyResult<gemmux::Result<bool>>,
    ) -> Result<Tensor<'py>, Exit> {
        let py = self.args.py();
        let outcome = match gpu {
            None => self.api.with_its_limit(py, || {
                // PyTorch's own kernel would have used its threads here, so borrowing them is as safe.
                let Sizes { batch, m, n, k } = sizes;
                let library = self.api.cpu_library(py);
                library.on_its_threads([batch, m, n, k], || attempt(Place::Host(host)))
            }),
            Some(gpu) => {
                let stream = self.api.stream(py, gpu)?.map_err(|_| Reason::Failed)?;
                attempt(Place::Stream(&stream))
            }
        };
        match outcome.map_err(Exit::Raise)? {
            Ok(true) => Ok(result),
            Ok(false) => Err(Reason::Output.into()),
            Err(error) => Err(Reason::of(&error).into()),
        }
    }

    fn operand(&self, index: usize) -> PyResult<Tensor<'py>> {
        self.args.get_item(1 + usize::from(self.signature.has_addend) + index)
    }

    fn keyword(&self, name: &Bound<'py, PyString>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.kwargs.map_or(Ok(None), |kwargs| kwargs.get_item(name))
    }

    pub(super) fn argument(
        &self,
        tensor: Tensor<'py>,
        dtype: DType,
    ) -> Result<Argument<'py>, Exit> {
        require(self.api.has_plain_type(&tensor), Reason::CarriesMore)?;
        let array = tensor::layout(&tensor, dtype)?;
        Ok(Argument { tensor, array })
    }

    /// Checks all that the rule didn't need, and finds the argument's memory.
    pub(super) fn locate(
        &self,
        argument: &mut Argument<'py>,
        gpu: Option<usize>,
    ) -> Result<(), Exit> {
        let Argument { tensor, array } = argument;
        require(self.api.is_plain(tensor)?, Reason::CarriesMore)?;
        let is_alike = self.api.dtype(tensor)? == Some(array.dtype) && self.api.gpu(tensor)? == gpu;
        require(is_alike, Reason::Arguments)?;
        Ok(self.api.locate("an argument", tensor, array)?)
    }

    fn addend(
        &self,
        dtype: DType,
        gpu: Option<usize>,
        shape: &[usize],
    ) -> Result<Option<Argument<'py>>, Exit> {
        if !self.signature.has_addend {
            return Ok(None);
        }
        let mut addend = self.argument(self.args.get_item(1)?, dtype)?;
        let lens = &addend.array.shape;
        let mut axes = lens.iter().rev().zip(shape.iter().rev());
        let broadcasts =
            lens.len() <= shape.len() && axes.all(|(&len, &full)| len == full || len == 1);
        require(broadcasts, Reason::Arguments)?;
        self.locate(&mut addend, gpu)?;
        Ok(Some(addend))
    }

    /// The tensor that the caller wants written, if there is one.
    fn output(
        &self,
        dtype: DType,
        gpu: Option<usize>,
        shape: &[usize],
    ) -> Result<Option<Argument<'py>>, Exit> {
        let tensor = match self.signature.is_in_place {
            true => Some(self.args.get_item(1)?),
            false => self.keyword(intern!(self.args.py(), "out"))?,
        };
        let Some(tensor) = tensor else { return Ok(None) };
        let mut out = self.argument(tensor, dtype)?;
        require(out.array.shape[..] == *shape, Reason::Output)?;
        let mut axes = out.array.shape.iter().zip(&out.array.strides);
        require(axes.all(|(&len, &stride)| len == 1 || stride != 0), Reason::Arguments)?;
        self.locate(&mut out, gpu)?;
        require(!out.array.is_conjugated, Reason::Arguments)?;
        Ok(Some(out))
    }

    fn options(
        &self,
        backend: Backend,
        dtype: DType,
        precision: Precision,
    ) -> Result<Options, Exit> {
        let py = self.args.py();
        let alpha = self.scalar(intern!(py, "alpha"), dtype)?;
        let beta = match self.signature.has_addend {
            true => self.scalar(intern!(py, "beta"), dtype)?,
            false => Complex64::ZERO,
        };
        // PyTorch's kernels differ in whether a NaN survives an alpha of 0.
        require(alpha != Complex64::ZERO, Reason::Arguments)?;
        let mut activation = None;
        if self.signature.has_activation {
            require(dtype.is_real_float(), Reason::Arguments)?;
            let use_gelu = self.keyword(intern!(py, "use_gelu"))?;
            activation = Some(match (use_gelu.map_or(Ok(false), |it| it.is_truthy())?, backend) {
                (false, _) => Activation::Relu,
                (true, Backend::Cpu) => Activation::Gelu,
                // PyTorch follows cuBLASLt, which has only the approximation.
                (true, Backend::Cuda) => Activation::GeluTanh,
            });
        }
        Ok(Options {
            alpha,
            beta,
            activation,
            precision,
            ..Options::plain(self.peer.is_invariant())
        })
    }

    fn scalar(&self, name: &Bound<'py, PyString>, dtype: DType) -> Result<Complex64, Exit> {
        let Some(scalar) = self.keyword(name)? else { return Ok(Complex64::ONE) };
        let is_of_its_kind = match dtype.is_integer() {
            true => scalar.is_instance_of::<PyInt>(),
            false => dtype.is_complex() || !scalar.is_instance_of::<PyComplex>(),
        };
        require(is_number(&scalar) && is_of_its_kind, Reason::Arguments)?;
        let value = product::scalar(&scalar)?;
        // PyTorch refuses a scalar that overflows the accumulator, and these fit every one.
        let most = if dtype.is_integer() { i8::MAX.into() } else { f64::from(f32::MAX) };
        require(value.l1_norm() <= most, Reason::Arguments)?;
        Ok(value)
    }
}

fn result_shape(a: &Strided, b: &Strided) -> ArrayVec<usize, 3> {
    let rows = &a.shape[..a.shape.len() - 1];
    let columns = b.shape.last().filter(|_| b.shape.len() > 1);
    rows.iter().chain(columns).copied().collect()
}

/// Returns the addend as a bias if it isn't scaled, and otherwise leaves it in C for beta to scale.
fn place_addend<'a>(
    addend: Option<&'a Argument<'_>>,
    c: &Argument<'_>,
    options: &mut Options,
) -> Result<Option<&'a Strided>, Exit> {
    let Some(addend) = addend.filter(|addend| addend.array != c.array) else { return Ok(None) };
    if options.beta == Complex64::ONE {
        options.beta = Complex64::ZERO;
        return Ok(Some(&addend.array));
    }
    c.tensor.call_method1(intern!(c.tensor.py(), "copy_"), (&addend.tensor,))?;
    Ok(None)
}
