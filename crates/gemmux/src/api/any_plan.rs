//! Prepared products whose types are known only at run time.

use std::fmt;
use std::sync::Arc;

use super::{AnyOperand, AnyView, AnyViewMut, Device, Explanation};
use crate::backend::{Address, Backend, Operands};
use crate::error::{Error, Result, error};
use crate::format::{DType, Quantisation};
use crate::host::float::in_default_mode;
use crate::problem::Options;
use crate::schedule::{Array, Call, Job, Target, run_once};
use crate::tensor::Layout;

/// A [`Plan`](crate::Plan) that checks its operands' types at run time, made by
/// [`AnyGemm::plan`](crate::AnyGemm::plan).
pub struct AnyPlan {
    job: Job,
    options: Options,
    /// The scalars that a kernel gets, with no addresses.
    scalars: Operands<'static>,
    /// Whether the plan is for three arrays with no home, which are never packed or quantised.
    is_plain: bool,
    /// The operands that the plan is for, in the order of [`Call::arrays`].
    specs: [Option<OperandSpec>; 4],
}

/// Everything about an operand except its address.
struct OperandSpec {
    dtype: DType,
    layout: Layout,
    home: Option<Arc<dyn Backend>>,
    is_packed: bool,
    quantisation: Option<Quantisation>,
    is_conjugated: bool,
}

impl OperandSpec {
    fn of(array: &Array<'_>) -> Self {
        let Array { dtype, layout, home, is_packed, quantisation, is_conjugated, .. } = *array;
        Self { dtype, layout, home: home.cloned(), is_packed, quantisation, is_conjugated }
    }

    #[inline]
    fn shares_a_home_with(&self, array: &Array<'_>) -> bool {
        let address = |home: &Arc<dyn Backend>| Arc::as_ptr(home).addr();
        self.home.as_ref().map(address) == array.home.map(address)
    }

    /// Whether the array has no home, and is otherwise like this one.
    #[inline(always)]
    fn is_like_plain(&self, array: &Array<'_>) -> bool {
        array.home.is_none()
            && (self.dtype, self.is_conjugated) == (array.dtype, array.is_conjugated)
            && self.layout == array.layout
    }

    #[inline(always)]
    fn check(spec: &Option<Self>, (name, array): (&str, Option<&Array<'_>>)) -> Result<()> {
        match (spec, array) {
            (None, None) => Ok(()),
            (Some(spec), Some(array))
                if spec.dtype == array.dtype
                    && spec.layout == array.layout
                    && spec.is_packed == array.is_packed
                    && spec.is_conjugated == array.is_conjugated
                    && spec.quantisation == array.quantisation
                    && spec.shares_a_home_with(array) =>
            {
                Ok(())
            }
            _ => Err(Self::mismatch(spec.as_ref(), name, array)),
        }
    }

    #[cold]
    fn mismatch(spec: Option<&Self>, name: &str, array: Option<&Array<'_>>) -> Error {
        let (spec, array) = match (spec, array) {
            (Some(spec), Some(array)) => (spec, array),
            (Some(_), None) => {
                return error!(
                    InvalidArgument,
                    "the plan has a bias: use `run_with_bias`, or pass it to `AnyPlan::run`"
                );
            }
            (None, _) => return error!(InvalidArgument, "the plan has no bias: use `run`"),
        };
        let message =
            format!("{name} is {}, but the plan is for {spec}: make another", Self::of(array));
        if spec.shares_a_home_with(array) {
            error!(Shape, "{message}")
        } else {
            error!(DeviceMismatch, "{message}")
        }
    }
}

impl fmt::Display for OperandSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self.home.as_ref().map_or("the host", |home| &home.info().name);
        if let Some(Quantisation { format, layout, .. }) = self.quantisation {
            let (shape, group) = (self.layout.shape(), layout.group_len());
            return write!(f, "{format} in groups of {group} of shape {shape:?} on {place}");
        }
        if self.is_conjugated {
            f.write_str("conjugated ")?;
        }
        match self.is_packed {
            true => {
                write!(f, "packed {} of shape {:?} on {place}", self.dtype, self.layout.shape())
            }
            false => write!(f, "{} of {:?} on {place}", self.dtype, self.layout),
        }
    }
}

impl AnyPlan {
    pub(super) fn new(call: &Call<'_>, job: Job) -> Self {
        let specs = call.arrays().map(|(_, array)| array.map(OperandSpec::of));
        let Operands { alpha, beta, imaginary, .. } = call.operands(job.problem());
        let [a, b, c, bias] = [Address::NULL; 4];
        let scalars = Operands { a, b, c, bias, alpha, beta, imaginary };
        let is_plain = call.bias.is_none() && specs.iter().flatten().all(|it| it.home.is_none());
        Self { job, options: call.options, scalars, is_plain, specs }
    }

    /// Computes into `c`, as [`AnyGemm::write_to`](crate::AnyGemm::write_to) does.
    #[inline]
    pub fn run<'a>(
        &self,
        a: impl Into<AnyOperand<'a>>,
        b: impl Into<AnyOperand<'a>>,
        bias: Option<AnyView<'_>>,
        c: AnyViewMut<'_>,
    ) -> Result<()> {
        self.run_arrays(&a.into().0, &b.into().0, bias.as_ref().map(|bias| &bias.array), &c.array)
    }

    /// Runs the plan on the host arrays A, B and C that start at these addresses.
    ///
    /// # Safety
    /// They must be valid, and like those that the plan was made for.
    #[inline(always)]
    pub(super) unsafe fn run_at(&self, origins: [*mut u8; 3]) -> Result<()> {
        let [a, b, c] = origins.map(Address::Host);
        match self.job.on_cpu(a.is(b)) {
            // SAFETY: the caller's contract.
            Some(kernel) => unsafe { kernel.run(&Operands { a, b, c, ..self.scalars }) },
            None => self.run_in_steps_at(origins[0], origins[1], origins[2]),
        }
    }

    /// The origins are separate arguments, so that the fast path keeps them in registers.
    #[inline(never)]
    fn run_in_steps_at(&self, a: *mut u8, b: *mut u8, c: *mut u8) -> Result<()> {
        let [a, b, c] = [(0, a), (1, b), (2, c)].map(|(role, origin)| {
            let OperandSpec { dtype, layout, is_conjugated, .. } =
                *self.specs[role].as_ref().expect("only a bias is optional");
            Array { is_conjugated, ..Array::on_host(origin, dtype, layout) }
        });
        self.check_and_run(&a, &b, None, &c)
    }

    /// A tiny product takes no longer than its checks, so plain arrays get the fewest.
    #[inline(always)]
    pub(super) fn run_arrays(
        &self,
        a: &Array<'_>,
        b: &Array<'_>,
        bias: Option<&Array<'_>>,
        c: &Array<'_>,
    ) -> Result<()> {
        if let (true, None, [Some(of_a), Some(of_b), Some(of_c), _]) =
            (self.is_plain, bias, &self.specs)
            && of_a.is_like_plain(a)
            && of_b.is_like_plain(b)
            && of_c.is_like_plain(c)
            && let (Address::Host(a), Address::Host(b), Address::Host(c)) =
                (a.origin, b.origin, c.origin)
        {
            // SAFETY: arrays are valid, and these are like the plan's.
            return unsafe { self.run_at([a, b, c]) };
        }
        self.check_and_run(a, b, bias, c)
    }

    #[inline(never)]
    fn check_and_run(
        &self,
        a: &Array<'_>,
        b: &Array<'_>,
        bias: Option<&Array<'_>>,
        c: &Array<'_>,
    ) -> Result<()> {
        let call = Call { a, b, c, bias, options: self.options };
        let ([spec_of_a, spec_of_b, spec_of_c, spec_of_bias], [a, b, c, bias]) =
            (&self.specs, call.arrays());
        OperandSpec::check(spec_of_a, a)?;
        let of_b = OperandSpec::check(spec_of_b, b);
        OperandSpec::check(spec_of_c, c)?;
        OperandSpec::check(spec_of_bias, bias)?;
        match of_b {
            Ok(()) => self.job.run(&call),
            Err(mismatch) => self.run_packed_otherwise(&call, mismatch),
        }
    }

    /// Whether weights are packed in 12 bits depends on their values, so a plan takes either kind.
    /// The other kind has other kernels, and runs as a plain call.
    #[cold]
    fn run_packed_otherwise(&self, call: &Call<'_>, mismatch: Error) -> Result<()> {
        let (spec, b) = (self.specs[1].as_ref().expect("only a bias is optional"), call.b);
        let is_alike = (spec.dtype, spec.layout.shape()) == (b.dtype, b.layout.shape());
        match spec.is_packed && b.is_packed && is_alike && spec.shares_a_home_with(b) {
            true => run_once(call, None),
            false => Err(mismatch),
        }
    }

    /// The device that runs the product, or the list of those that share it. It is never `auto`.
    pub fn device(&self) -> Device {
        let members = self.job.members();
        let target = match self.job.decision() {
            Some((request, ..)) => Target { members, ..request.target.clone() },
            None => Target::of(members),
        };
        Device { target }
    }

    /// The devices, shares and kernels, with the predicted times of the alternatives.
    pub fn explain(&self) -> Explanation {
        let Some((request, placement, reason)) = self.job.decision() else {
            return Explanation::of_an_empty_product();
        };
        let mut explanation = in_default_mode(|| Explanation::new(request, placement, reason));
        for (share, kernel) in explanation.chosen.shares.iter_mut().zip(self.job.kernel_names()) {
            share.kernel = kernel;
        }
        explanation
    }

    /// The name of the kernel that runs most of the product, or `none` if the result is empty.
    pub fn kernel(&self) -> String {
        self.job.kernel_name()
    }

    /// The names of the device's kernels that can run the product, the fastest by its model first.
    pub fn candidates(&self) -> Vec<String> {
        self.job.candidates().into_iter().map(|candidate| candidate.name).collect()
    }
}

impl fmt::Display for AnyPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.job.fmt(f)
    }
}

impl fmt::Debug for AnyPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({self})")
    }
}
