//! A complex product, or one triangle of a real one, as a real product between [`Combination`]s.
//!
//! [`method`] chooses how the parts are laid out, and [`plan`] cuts the product into tiles whose
//! copies fit a bounded workspace. Each tile copies what the real kernels can't read in place, runs
//! one real product, and finishes the sums unless they went straight to C.

mod interleaved;
mod invariant;
mod method;
mod plan;

use std::sync::Arc;

use interleaved::Interleaved;
use method::{Choice, Method, conjugated};
pub(super) use plan::InducedPlan;
use plan::{MATRIX_AXES, ROLES};

use super::Combined;
use super::decode::pass_seconds;
use super::workspace::with_workspace_or_retry;
use crate::backend::{Address, Backend, Candidate, Kernel, Operands};
use crate::error::Result;
use crate::format::{Band, Combination, Factor};
use crate::host::float::in_default_mode;
use crate::problem::{Alignment, K_AXIS, M_AXIS, N_AXIS, Problem, Rest, Role};
use crate::tensor::{AXES, Region, Sizes};

/// Runs a real problem.
type Multiply<'a> = &'a dyn Fn(&Problem, &Operands<'_>) -> Result<()>;

/// # Safety
/// As for [`Kernel::run`].
pub(super) unsafe fn multiply(
    device: &Arc<dyn Backend>,
    problem: &Problem,
    operands: &Operands<'_>,
) -> Result<()> {
    // SAFETY: the caller's contract, and each real problem describes its operands.
    unsafe {
        if let Some(real) = Interleaved::new(&**device, problem) {
            return device.multiply(&real.problem, &real.operands(operands));
        }
        let plan = InducedPlan::new(&**device, problem);
        plan.run(&**device, operands, &|real, operands| super::multiply(device, real, operands))
    }
}

pub(super) fn prepare(
    device: &Arc<dyn Backend>,
    problem: &Problem,
    kernel: Option<&str>,
) -> Result<Arc<dyn Kernel>> {
    Ok(match Interleaved::new(&**device, problem) {
        Some(real) if !real.is_transposed => device.prepare(&real.problem, kernel)?,
        Some(real) => Arc::new((device.prepare(&real.problem, kernel)?, real)),
        None => Arc::new(InducedPlan::new(&**device, problem).prepare(device, kernel)?),
    })
}

impl InducedPlan {
    fn first_problem(&self) -> Problem {
        self.real_problem(&self.tiles.get(&[0; AXES]), self.problem.alignment)
    }

    pub fn candidates(&self, device: &dyn Backend) -> Vec<Candidate> {
        let bytes = self.workspace_offsets()[3];
        let passes = if bytes == 0 { 0.0 } else { pass_seconds(device, &self.problem, bytes) };
        let mut candidates = super::candidates(device, &self.first_problem());
        for candidate in &mut candidates {
            candidate.seconds = (passes + candidate.seconds) * self.tiles.len() as f64;
            candidate.workspace_bytes += bytes;
        }
        candidates
    }

    pub fn prepare(self, device: &Arc<dyn Backend>, kernel: Option<&str>) -> Result<InducedKernel> {
        let first = self.first_problem();
        let first = (super::prepare(device, &first, kernel)?, first);
        Ok(InducedKernel {
            plan: self,
            device: Arc::clone(device),
            first,
            name: kernel.map(String::from),
        })
    }

    /// # Safety
    /// As for [`Kernel::run`], with the operands of the caller's problem.
    unsafe fn run(
        &self,
        device: &dyn Backend,
        operands: &Operands<'_>,
        multiply: Multiply<'_>,
    ) -> Result<()> {
        let oriented = if self.choice.is_transposed { operands.transposed() } else { *operands };
        let bytes = self.workspace_offsets()[3];
        // SAFETY: the caller's contract, and the workspace has the plan's size.
        let run = |it: Address<'_>| unsafe { self.run_tiles(device, &oriented, it, multiply) };
        with_workspace_or_retry(device, bytes, &run, &|budget, refusal| {
            let smaller = Self { problem: self.problem.clone(), ..*self }.cut_to(budget);
            match smaller.workspace_offsets()[3] < bytes {
                // SAFETY: the caller's contract.
                true => unsafe { smaller.run(device, operands, multiply) },
                false => Err(refusal),
            }
        })
    }

    /// # Safety
    /// As for [`Kernel::run`], and `workspace` must have the plan's size.
    unsafe fn run_tiles(
        &self,
        device: &dyn Backend,
        operands: &Operands<'_>,
        workspace: Address<'_>,
        multiply: Multiply<'_>,
    ) -> Result<()> {
        let Self { problem, choice: Choice { copies, .. }, space, tiles } = self;
        let stored = self.workspace_offsets().map(|offset| workspace.moved_by(offset as isize));
        let band = problem.triangle.map_or(Band::ALL, |it| it.side.band());
        // `held` identifies each operand's copy, so that consecutive tiles share it.
        let mut held: [Option<(Sizes, usize)>; 2] = [None; 2];
        for index in Region::whole(tiles.counts()).pieces([1; AXES]) {
            let own = tiles.get(&index.starts);
            let (tile, range) =
                (tiles.computed(&own), |it: usize| own.starts[it]..own.starts[it] + own.lens[it]);
            if band.cols(range(M_AXIS), range(N_AXIS)).is_empty() {
                continue;
            }
            let in_place = operands.at(space.offsets(&tile), problem);
            let [a, b, c] = ROLES.map(|role| match copies[role as usize] {
                true => stored[role as usize],
                false => in_place.of(role),
            });
            let (alpha, beta) =
                if copies[2] { (1.0, 0.0) } else { (operands.alpha, operands.beta) };
            let beta = if tile.starts[K_AXIS] > 0 { 1.0 } else { beta };
            let real =
                Operands::plain(a, b, c).scaled(if problem.k() == 0 { 0.0 } else { alpha }, beta);
            let alignment = Alignment { a: a.alignment(), b: b.alignment(), c: c.alignment() };
            // SAFETY: the caller's contract, and each copy is a part of the workspace.
            unsafe {
                for role in [Role::A, Role::B].into_iter().filter(|&it| copies[it as usize]) {
                    let panel = Some((space.panel_start(role, &tile), tile.lens[K_AXIS]));
                    if std::mem::replace(&mut held[role as usize], panel) != panel {
                        self.copy(device, (role, tile.lens), in_place.of(role), real.of(role))?;
                    }
                }
                let oriented = if self.transposes_back() { real.transposed() } else { real };
                multiply(&self.real_problem(&tile, alignment), &oriented)?;
                if copies[2] && range(K_AXIS).end == problem.k() {
                    self.finish(device, [&tile, &own], c, operands)?;
                }
            }
        }
        let (Some(bias), Some(output)) = (problem.dtype(Role::Bias), problem.dtype(Role::C)) else {
            // SAFETY: the caller's contract. A product with a triangle has no bias.
            return unsafe { super::triangle::complete(device, problem, operands.c) };
        };
        let [source, target] =
            [Role::Bias, Role::C].map(|it| (operands.of(it), space.strides[it as usize]));
        let add = Combination {
            conjugates: conjugated(problem)[2],
            beta: 1.0.into(),
            ..Combination::copy(bias, output)
        };
        // SAFETY: the caller's contract.
        unsafe {
            Combined { lens: space.lens, matrix_axes: MATRIX_AXES[2], source, target }
                .run(device, add)
        }
    }

    /// Copies a tile's part of A or B into the workspace.
    unsafe fn copy(
        &self,
        device: &dyn Backend,
        (role, lens): (Role, Sizes),
        from: Address<'_>,
        to: Address<'_>,
    ) -> Result<()> {
        let (stored, [of_a, of_b, _]) =
            (self.stored(role, self.tiles.lens), conjugated(&self.problem));
        let dtype = self.problem.dtype(role).expect("only operands that are read get copied");
        // Along n, the rows `b` and `i * b` meet A's two parts. Along k, the columns `conj(b)` and
        // `i * conj(b)` give C's two parts. Conjugating A negates what meets its imaginary part.
        let conjugates = match (role, self.choice.method) {
            (Role::B, Method::Expanded) if self.expands_along_k() => of_a == of_b,
            (Role::B, Method::Expanded | Method::ByReal) => of_b,
            _ => false,
        };
        let twins = [None, stored.twin.map(|offset| (offset, factor(of_a)))];
        let (source, target) = ((from, self.space.strides[role as usize]), (to, stored.strides));
        let arrays = Combined { lens, matrix_axes: MATRIX_AXES[role as usize], source, target };
        // SAFETY: the caller guarantees the operand and its copy.
        unsafe {
            arrays.run(device, Combination { conjugates, twins, ..Combination::copy(dtype, dtype) })
        }
    }

    /// Takes the sums of a tile to the part of C that is its own.
    unsafe fn finish(
        &self,
        device: &dyn Backend,
        [tile, own]: [&Region; 2],
        sums: Address<'_>,
        operands: &Operands<'_>,
    ) -> Result<()> {
        let Self { problem, choice: Choice { method, copies, .. }, space, .. } = self;
        let (stored, [of_a, of_b, _]) =
            (self.stored(Role::C, self.tiles.lens), conjugated(problem));
        let (output, [alpha, beta]) =
            (problem.dtype(Role::C).expect("C is written"), operands.scalars());
        let band = problem.triangle.map_or(Band::ALL, |it| it.side.band());
        let job = Combination {
            conjugates: of_b
                && (*method == Method::Outer || (*method == Method::ByReal && !copies[1])),
            twins: [stored.twin.map(|offset| (offset, factor(of_a))), None],
            band: band.at(own.starts[M_AXIS], own.starts[N_AXIS]),
            alpha,
            beta,
            ..Combination::copy(output.accumulator(), output)
        };
        let skipped = own.offset(&stored.strides) - tile.offset(&stored.strides);
        let source = (sums.moved_by(skipped * job.types[0].size() as isize), stored.strides);
        let target = (operands.at(space.offsets(own), problem).c, space.strides[Role::C as usize]);
        // SAFETY: the caller guarantees C, and the real product has written the sums in the band.
        unsafe {
            Combined { lens: own.lens, matrix_axes: MATRIX_AXES[2], source, target }
                .run(device, job)
        }
    }
}

/// The factor of A's imaginary part.
fn factor(is_conjugated: bool) -> Factor {
    if is_conjugated { Factor::MinusI } else { Factor::I }
}

/// An [`InducedPlan`] whose first real product is compiled. Most plans have no other kind.
pub(super) struct InducedKernel {
    plan: InducedPlan,
    device: Arc<dyn Backend>,
    first: (Arc<dyn Kernel>, Problem),
    name: Option<String>,
}

impl Kernel for InducedKernel {
    fn name(&self) -> String {
        self.first.0.name()
    }

    fn remark(&self) -> Option<String> {
        let (real, count) = (&self.first.1, self.plan.tiles.len());
        let keeps_rest = self.plan.problem.triangle.is_some_and(|it| it.rest == Rest::Kept);
        let what = if keeps_rest { "one triangle of " } else { "" };
        Some(match count {
            1 => format!("as {what}one real product of {real}"),
            _ => format!("as {what}{count} real products of {real}"),
        })
    }

    unsafe fn run(&self, operands: &Operands<'_>) -> Result<()> {
        let Self { plan, device, first: (kernel, first), name } = self;
        // SAFETY: the caller's contract, and each real problem describes its operands.
        unsafe {
            plan.run(&**device, operands, &|real, operands| match name {
                _ if real == first => kernel.run(operands),
                None => super::multiply(device, real, operands),
                Some(name) => {
                    in_default_mode(|| super::prepare(device, real, Some(name)))?.run(operands)
                }
            })
        }
    }
}
