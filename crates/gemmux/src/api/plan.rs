//! Products that are prepared once and run many times.

use std::fmt;
use std::marker::PhantomData;

use super::{AnyPlan, Device, Explanation, Operand, Output, RightOperand};
use crate::error::Result;
use crate::format::{Element, ResultOf};

/// A product of `T`s into `R`s that is checked, placed and compiled, made by
/// [`Gemm::plan`](crate::Gemm::plan).
///
/// It keeps the options, and runs on any operands with the shapes, strides and devices of those it
/// was made with. `Display` says in words which device and kernel it uses, and why.
///
/// ```
/// use gemmux::{Gemm, Tensor};
///
/// let turn = Tensor::from_vec(vec![0.0_f32, -1.0, 1.0, 0.0], [2, 2])?;
/// let (mut point, mut next) = ([1.0_f32, 0.0], [0.0_f32; 2]);
/// let plan = Gemm::new(&turn, &point).plan(&next)?;
/// println!("{plan}");
/// for _ in 0..2 {
///     plan.run(&turn, &point, &mut next)?;
///     point = next;
/// }
/// assert_eq!(point, [-1.0, 0.0]);
/// # Ok::<(), gemmux::Error>(())
/// ```
pub struct Plan<T: Element, R: Element = T> {
    any: AnyPlan,
    types: PhantomData<fn(T) -> R>,
}

impl<T: Element, R: Element> Plan<T, R> {
    pub(super) fn wrap(any: AnyPlan) -> Self {
        Self { any, types: PhantomData }
    }

    /// Computes into `c`, as [`Gemm::write_to`](crate::Gemm::write_to) does.
    #[inline]
    pub fn run<'a, 'c>(
        &self,
        a: impl Operand<'a, Element = T>,
        b: impl RightOperand<'a, Element = T>,
        c: impl Output<'c, Element = R>,
    ) -> Result<()> {
        a.lend(|a| b.lend(|b| c.lend(|c| self.any.run_arrays(a, b, None, c))))
    }

    /// As [`run`](Self::run), for a plan that was made with a bias.
    #[inline]
    pub fn run_with_bias<'a, 'c>(
        &self,
        a: impl Operand<'a, Element = T>,
        b: impl RightOperand<'a, Element = T>,
        bias: impl Operand<'a, Element: ResultOf<T>>,
        c: impl Output<'c, Element = R>,
    ) -> Result<()> {
        a.lend(|a| {
            b.lend(|b| bias.lend(|bias| c.lend(|c| self.any.run_arrays(a, b, Some(bias), c))))
        })
    }

    /// As [`run`](Self::run) on host memory, without the checks, which take as long as a product of
    /// 4x4 matrices.
    ///
    /// # Safety
    /// The plan must have been made for operands in host memory, none packed or quantised, and without a
    /// bias. Each pointer must be the origin of such an operand, valid as for
    /// [`ViewMut::from_raw_parts`](crate::ViewMut::from_raw_parts), and C must overlap no input.
    #[inline]
    pub unsafe fn run_unchecked(&self, a: *const T, b: *const T, c: *mut R) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.any.run_at([a.cast_mut().cast(), b.cast_mut().cast(), c.cast()]) }
    }

    /// The same plan with run-time types, which also runs the operands of a
    /// [mixed](crate::Gemm::mixed) product.
    pub fn as_any(&self) -> &AnyPlan {
        &self.any
    }

    /// See [`AnyPlan::device`].
    pub fn device(&self) -> Device {
        self.any.device()
    }

    /// See [`AnyPlan::explain`].
    pub fn explain(&self) -> Explanation {
        self.any.explain()
    }

    /// See [`AnyPlan::kernel`].
    pub fn kernel(&self) -> String {
        self.any.kernel()
    }

    /// See [`AnyPlan::candidates`].
    pub fn candidates(&self) -> Vec<String> {
        self.any.candidates()
    }
}

impl<T: Element, R: Element> fmt::Display for Plan<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.any, f)
    }
}

impl<T: Element, R: Element> fmt::Debug for Plan<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.any, f)
    }
}
