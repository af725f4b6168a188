//! An assignment that is compiled and ready to run.

use std::sync::Arc;

use super::assignment::{Assignment, Route};
use super::rates::Rates;
use super::staging::run_staged;
use super::stream::{Buffers, TileStream, Unfinished};
use super::target::MIN_MEMORY_LIMIT;
use super::tiling::Tiling;
use crate::backend::{Kernel, Operands};
use crate::error::{Error, ErrorKind, Result, error};
use crate::problem::Problem;
use crate::rewrite::Passes;

pub(super) struct CompiledAssignment {
    pub assignment: Assignment,
    route: CompiledRoute,
}

/// An assignment's `Route`, with its kernels compiled.
enum CompiledRoute {
    InPlace(Arc<dyn Kernel>),
    Whole(Arc<dyn Kernel>),
    Tiles(Box<Tiling>, Box<Passes>),
}

/// A compiled assignment with the device memory for one run.
pub(super) struct Reserved<'a> {
    wanted: &'a CompiledAssignment,
    /// The same work in smaller tiles, if the device had too little free memory for `wanted`.
    smaller: Option<CompiledAssignment>,
    buffers: Option<Buffers>,
}

impl CompiledAssignment {
    pub fn new(assignment: Assignment, rates: &Rates) -> Result<Self> {
        let prepare_pass = |problem: &Problem, multiplies: bool| {
            let named = assignment.kernel.as_deref().filter(|_| multiplies);
            rates.prepare(&assignment.device, problem, named)
        };
        let prepare = || prepare_pass(&assignment.whole_on_device(), true);
        let route = match assignment.route(rates) {
            Some(Route::InPlace) => CompiledRoute::InPlace(prepare()?),
            Some(Route::Whole) => CompiledRoute::Whole(prepare()?),
            Some(Route::Tiles(tiling)) => {
                let passes = Passes::new(
                    &assignment.problem,
                    assignment.copies(),
                    tiling.tiles,
                    prepare_pass,
                )?;
                CompiledRoute::Tiles(tiling, Box::new(passes))
            }
            None => {
                // If the device has no kernel at all, its own error says why.
                prepare()?;
                let name = &assignment.device.info().name;
                return Err(error!(
                    OutOfMemory,
                    "no part of the product fits the memory of {name}"
                ));
            }
        };
        Ok(Self { assignment, route })
    }

    /// Its kernel, or that of its first tile.
    pub fn kernel(&self) -> &dyn Kernel {
        match &self.route {
            CompiledRoute::InPlace(kernel) | CompiledRoute::Whole(kernel) => &**kernel,
            CompiledRoute::Tiles(_, passes) => passes.first_kernel(),
        }
    }

    /// The kernel, if the assignment needs no copies and only runs that kernel.
    pub fn only_kernel(&self) -> Option<&Arc<dyn Kernel>> {
        if let CompiledRoute::InPlace(kernel) = &self.route { Some(kernel) } else { None }
    }

    fn stream(&self) -> Option<TileStream<'_>> {
        let CompiledRoute::Tiles(tiling, passes) = &self.route else { return None };
        Some(TileStream { assignment: &self.assignment, tiling, passes })
    }

    /// Plans the same work in half the memory after an allocation has failed. Any other `cause` is
    /// returned, and so is this one once the memory limit can't be halved.
    fn smaller(&self, cause: Error, rates: &Rates) -> Result<Self> {
        let bytes = match &self.route {
            CompiledRoute::InPlace(_) => 0,
            CompiledRoute::Whole(_) => self.assignment.copies().bytes().iter().sum(),
            CompiledRoute::Tiles(tiling, _) => tiling.bytes(),
        };
        let memory_limit = bytes / 2;
        if cause.kind() != ErrorKind::OutOfMemory || memory_limit < MIN_MEMORY_LIMIT {
            return Err(cause);
        }
        tracing::info!("trying again within {memory_limit} bytes: {cause}");
        Self::new(Assignment { memory_limit, ..self.assignment.clone() }, rates)
    }

    pub fn reserve(&self, rates: &Rates) -> Result<Reserved<'_>> {
        let mut reserved = Reserved { wanted: self, smaller: None, buffers: None };
        loop {
            match reserved.current().stream().map(|stream| stream.reserve()).transpose() {
                Ok(buffers) => return Ok(Reserved { buffers, ..reserved }),
                Err(cause) => reserved.smaller = Some(reserved.current().smaller(cause, rates)?),
            }
        }
    }

    /// Reports a failure that has left all of this assignment's C unchanged.
    pub fn untouched(&self, cause: Error) -> Unfinished {
        Unfinished { cause, regions: vec![self.assignment.own] }
    }
}

impl Reserved<'_> {
    fn current(&self) -> &CompiledAssignment {
        self.smaller.as_ref().unwrap_or(self.wanted)
    }

    /// # Safety
    /// The operands must be those of the assignment's problem, as for [`Kernel::run`] but for the
    /// copied ones, which are in host memory.
    pub unsafe fn run(self, operands: &Operands<'_>, rates: &Rates) -> Result<(), Unfinished> {
        let current = self.current();
        let untouched = |cause| current.untouched(cause);
        // SAFETY: the caller's contract.
        unsafe {
            match (current.stream().zip(self.buffers.as_ref()), &current.route) {
                (Some((stream, buffers)), _) => stream.run(buffers, operands),
                (None, CompiledRoute::Whole(kernel)) => {
                    let Err(cause) = run_staged(&current.assignment, &**kernel, operands) else {
                        return Ok(());
                    };
                    let smaller = current.smaller(cause, rates).map_err(untouched)?;
                    smaller.reserve(rates).map_err(untouched)?.run(operands, rates)
                }
                (None, _) => current.kernel().run(operands).map_err(untouched),
            }
        }
    }
}
