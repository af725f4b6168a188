//! Rewrites turn a problem that a device's kernels can't run into simpler ones that they can.
//!
//! They are the same for every device, and use only its plain products and its
//! [`convert`](Backend::convert) and [`combine`](Backend::combine) passes. The functions here stand
//! in for a device's methods of the same names, and accept any problem.
//!
//! - [`triangle`] mirrors a symmetric product's triangle, and makes a Hermitian diagonal real.
//! - [`induced`] runs a complex product, or one triangle, as a real product between combinations.
//! - [`panels`] cuts a product into equal tiles, so that copies of its operands fit a budget.
//! - [`passes`] computes each tile, and adds up the parts where k is cut.
//! - [`decode`] uses both to convert the operands whose formats the kernels don't read.
//! - [`grouped`] has the rewrites of grouped and gated products.

mod combine;
mod decode;
pub(crate) mod grouped;
mod induced;
mod panels;
mod passes;
#[cfg(test)]
mod tests;
pub(crate) mod triangle;
mod workspace;

use std::sync::Arc;

pub(crate) use combine::Combined;
use decode::ConversionPlan;
use induced::InducedPlan;
pub(crate) use panels::{Copies, Tiles, even_len};
pub(crate) use passes::Passes;
pub(crate) use workspace::workspace_budget;

use crate::backend::{Backend, Candidate, Kernel, Operands};
use crate::error::Result;
use crate::host::float::in_default_mode;
use crate::problem::{Domain, Problem, Rest, Role, Triangular};

/// Whether the device's kernels run the problem as it is.
#[inline(always)]
fn is_readable(device: &dyn Backend, problem: &Problem) -> bool {
    let is_readable = |role| problem.is_native(role) || device.reads(problem, role);
    is_readable(Role::A) && is_readable(Role::B) && is_readable(Role::Bias)
}

/// The first rewrite that a problem needs. Each leaves problems that need only later ones.
enum Rewrite {
    Mirror,
    Induced,
    Decode,
    None,
}

impl Rewrite {
    fn of(device: &dyn Backend, problem: &Problem) -> Self {
        match (problem.domain, problem.triangle) {
            (Domain::Integer { .. } | Domain::Interleaved { .. } | Domain::Outer { .. }, _) => {
                Self::None
            }
            (_, Some(Triangular { rest: Rest::Mirrored, .. })) => Self::Mirror,
            (Domain::Complex { .. }, _) => Self::Induced,
            (Domain::Real, Some(Triangular { rest: Rest::Kept, .. })) => {
                let is_direct = device.abilities().keeps_triangles && is_readable(device, problem);
                if is_direct { Self::None } else { Self::Induced }
            }
            (Domain::Real, _) if is_readable(device, problem) => Self::None,
            (Domain::Real, _) => Self::Decode,
        }
    }
}

/// The kernels that can run `problem`, the best first. Their times and workspaces include those of
/// any other passes.
pub(crate) fn candidates(device: &dyn Backend, problem: &Problem) -> Vec<Candidate> {
    match Rewrite::of(device, problem) {
        Rewrite::Mirror => candidates(device, &triangle::inner(device, problem)),
        Rewrite::Induced => InducedPlan::new(device, problem).candidates(device),
        Rewrite::Decode => ConversionPlan::new(device, problem)
            .map_or_else(|_| Vec::new(), |it| it.candidates(device)),
        Rewrite::None => device.candidates(problem),
    }
}

/// As [`Backend::prepare`].
pub(crate) fn prepare(
    device: &Arc<dyn Backend>,
    problem: &Problem,
    kernel: Option<&str>,
) -> Result<Arc<dyn Kernel>> {
    Ok(match Rewrite::of(&**device, problem) {
        Rewrite::Mirror => triangle::prepare(device, problem, kernel)?,
        Rewrite::Induced => induced::prepare(device, problem, kernel)?,
        Rewrite::Decode => {
            Arc::new(ConversionPlan::new(&**device, problem)?.prepare(device, kernel)?)
        }
        Rewrite::None => device.prepare(problem, kernel)?,
    })
}

/// As [`Backend::multiply`].
///
/// # Safety
/// As for [`Kernel::run`].
#[inline(always)]
pub(crate) unsafe fn multiply(
    device: &Arc<dyn Backend>,
    problem: &Problem,
    operands: &Operands<'_>,
) -> Result<()> {
    // SAFETY: the caller's contract.
    unsafe {
        if problem.is_real_and_whole() && is_readable(&**device, problem) {
            return device.multiply(problem, operands);
        }
        multiply_rewritten(device, problem, operands)
    }
}

/// Runs a product that may need a rewrite. This is out of line, so that a tiny plain
/// product doesn't pay for its stack frame.
///
/// # Safety
/// As for [`Kernel::run`].
#[inline(never)]
unsafe fn multiply_rewritten(
    device: &Arc<dyn Backend>,
    problem: &Problem,
    operands: &Operands<'_>,
) -> Result<()> {
    // SAFETY: the caller's contract.
    unsafe {
        match Rewrite::of(&**device, problem) {
            Rewrite::Mirror => triangle::multiply(device, problem, operands),
            Rewrite::Induced => induced::multiply(device, problem, operands),
            Rewrite::Decode => in_default_mode(|| prepare(device, problem, None))?.run(operands),
            Rewrite::None => device.multiply(problem, operands),
        }
    }
}

/// As [`prepare`] with the device's own choice of kernels, within `budget` bytes of workspace.
/// It lets the conformance suite reach several panels with small data.
pub(crate) fn prepare_within(
    budget: usize,
    device: &Arc<dyn Backend>,
    problem: &Problem,
) -> Result<Arc<dyn Kernel>> {
    Ok(match Rewrite::of(&**device, problem) {
        Rewrite::Mirror => {
            let inner = prepare_within(budget, device, &triangle::inner(&**device, problem))?;
            triangle::around(inner, device, problem)
        }
        Rewrite::Induced => {
            Arc::new(InducedPlan::within(budget, &**device, problem).prepare(device, None)?)
        }
        Rewrite::Decode => {
            Arc::new(ConversionPlan::within(budget, &**device, problem)?.prepare(device, None)?)
        }
        Rewrite::None => device.prepare(problem, None)?,
    })
}
