//! Completing a triangle: its mirror image, and the real diagonal of a Hermitian matrix.

use std::sync::Arc;

use super::Combined;
use crate::backend::{Address, Backend, Kernel, Operands};
use crate::error::Result;
use crate::format::{Band, Combination};
use crate::problem::{
    Domain, K_AXIS, M_AXIS, N_AXIS, Problem, Rest, Role, Space, Triangle, Triangular,
};

/// With a shorter `m` or `k`, a mirror takes longer than computing the second triangle.
const MIN_MIRRORED_SIDE: usize = 96;
const MIN_MIRRORED_K: usize = 48;

/// Whether the device's full product is as symmetric as a mirrored one, and no slower.
#[inline]
pub(crate) fn needs_no_mirror(device: &dyn Backend, problem: &Problem) -> bool {
    let is_small = problem.m() < MIN_MIRRORED_SIDE || problem.k() < MIN_MIRRORED_K;
    let is_exact = problem.domain == Domain::Real && device.abilities().sums_symmetrically;
    is_small && is_exact && problem.triangle.is_none_or(|it| it.rest == Rest::Mirrored)
}

/// The product that comes before [`complete`].
pub(super) fn inner(device: &dyn Backend, problem: &Problem) -> Problem {
    let triangle = problem.triangle.filter(|_| !needs_no_mirror(device, problem));
    Problem { triangle: triangle.map(Triangular::before_mirror), ..problem.clone() }
}

/// Queues the passes that follow the product of the problem's triangle.
///
/// # Safety
/// As for [`Kernel::run`], for C alone.
pub(crate) unsafe fn complete(
    device: &dyn Backend,
    problem: &Problem,
    c: Address<'_>,
) -> Result<()> {
    let Some(Triangular { side, rest, is_hermitian, .. }) = problem.triangle else { return Ok(()) };
    if rest != Rest::Mirrored && !is_hermitian {
        return Ok(());
    }
    let (space, dtype) = (Space::of(problem), problem.dtype(Role::C).expect("C is always written"));
    let (mut lens, strides) = (space.lens, space.strides[Role::C as usize]);
    if rest == Rest::Mirrored && problem.m() > 1 {
        let mut mirrored = strides;
        mirrored.swap(N_AXIS, M_AXIS);
        let above = Band { first: 1, ..Band::ALL };
        let band = if side == Triangle::Lower { above } else { above.transposed() };
        let arrays = Combined {
            lens,
            matrix_axes: [N_AXIS, M_AXIS],
            source: (c, mirrored),
            target: (c, strides),
        };
        let mirror =
            Combination { band, conjugates: is_hermitian, ..Combination::copy(dtype, dtype) };
        // SAFETY: the caller's contract, and the pass reads one triangle and writes the other.
        unsafe { arrays.run(device, mirror)? };
    }
    if is_hermitian {
        // The diagonal is one row, whose real parts are copied onto itself.
        let mut diagonal = strides;
        (diagonal[N_AXIS], lens[K_AXIS]) = (strides[N_AXIS] + strides[M_AXIS], 1);
        let (source, target) = ((c, diagonal.map(|stride| 2 * stride)), (c, diagonal));
        let arrays = Combined { lens, matrix_axes: [N_AXIS, K_AXIS], source, target };
        // SAFETY: the caller's contract, and each element is read and written at one index.
        unsafe { arrays.run(device, Combination::copy(dtype.part(), dtype))? };
    }
    Ok(())
}

/// # Safety
/// As for [`Kernel::run`].
pub(super) unsafe fn multiply(
    device: &Arc<dyn Backend>,
    problem: &Problem,
    operands: &Operands<'_>,
) -> Result<()> {
    let inner = inner(&**device, problem);
    // SAFETY: the caller's contract, and the inner problem has the same operands.
    unsafe {
        super::multiply(device, &inner, operands)?;
        inner.triangle.map_or(Ok(()), |_| complete(&**device, problem, operands.c))
    }
}

pub(super) fn prepare(
    device: &Arc<dyn Backend>,
    problem: &Problem,
    kernel: Option<&str>,
) -> Result<Arc<dyn Kernel>> {
    let inner = inner(&**device, problem);
    let product = super::prepare(device, &inner, kernel)?;
    // Only the device's own choice is known to sum symmetrically.
    let is_complete = inner.triangle.is_none() && kernel.is_none();
    Ok(if is_complete { product } else { around(product, device, problem) })
}

/// Follows the kernel of the [`inner`] problem with [`complete`].
pub(super) fn around(
    product: Arc<dyn Kernel>,
    device: &Arc<dyn Backend>,
    problem: &Problem,
) -> Arc<dyn Kernel> {
    Arc::new(CompletingKernel { product, device: Arc::clone(device), problem: problem.clone() })
}

struct CompletingKernel {
    product: Arc<dyn Kernel>,
    device: Arc<dyn Backend>,
    problem: Problem,
}

impl Kernel for CompletingKernel {
    fn name(&self) -> String {
        self.product.name()
    }

    fn remark(&self) -> Option<String> {
        let own = ["one triangle computed and mirrored".into()];
        self.product.remark().into_iter().chain(own).reduce(|one, other| format!("{one}; {other}"))
    }

    unsafe fn run(&self, operands: &Operands<'_>) -> Result<()> {
        // SAFETY: the caller's contract, and the inner problem has the same operands.
        unsafe {
            self.product.run(operands)?;
            complete(&*self.device, &self.problem, operands.c)
        }
    }
}
