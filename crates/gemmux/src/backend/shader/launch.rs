//! The launcher, and the contract of the driver layer under it.

use std::any::Any;
use std::sync::Arc;

use super::{CostModel, LaunchLimit, Method, Params, Plan, Program, Shaders, unary};
use crate::backend::gpu::GridBatch;
use crate::backend::ranking::CostConstants;
use crate::backend::{Address, Buffer, Kernel, Operands};
use crate::error::{Result, bail, error};
use crate::format::{Conversion, Dequantisation, Float};
use crate::problem::{Problem, Role};

/// An in-order queue of a device that compiles kernels.
pub(crate) trait Driver: Send + Sync + 'static {
    type Compiled: Send + Sync;
    type Buffer: Buffer;

    /// Calls [`Program::source`] with the back end's dialect.
    fn source(&self, program: &Program) -> String;

    /// Also returns the most threads that a workgroup of this code may have.
    fn compile(&self, program: &Program) -> Result<(Self::Compiled, usize)>;

    fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Self::Buffer>;

    /// Where the buffer starts within the object that a launch binds.
    fn first_byte(_buffer: &Self::Buffer) -> usize {
        0
    }

    /// Queues one launch.
    ///
    /// # Safety
    /// The buffers must hold all that the parameters reach in them.
    unsafe fn launch(
        &self,
        compiled: &Self::Compiled,
        launch: &Launch<'_, Self::Buffer>,
    ) -> Result<()>;

    /// Hands the launches so far to the device, unless the driver layer decides that itself.
    fn flush(&self) -> Result<()> {
        Ok(())
    }

    /// The queue for known-answer tests, whose waits must leave a failure to the caller's own.
    fn for_known_answers(self: &Arc<Self>) -> Arc<Self> {
        Arc::clone(self)
    }
}

/// One one-dimensional grid, with the arguments of the dialects' `KERNEL` in their order.
pub(crate) struct Launch<'a, B> {
    pub program: Program,
    pub params: Params,
    /// `alpha` and `beta`, which the kernel takes in its accumulator's type.
    pub scalars: [f64; 2],
    /// A, B, C, the bias and the carry. The kernel doesn't touch one that is absent.
    pub buffers: [Option<&'a B>; 5],
    pub grid_threads: usize,
    pub group_threads: usize,
    /// The predicted time.
    #[allow(dead_code, reason = "OpenCL doesn't gather launches by their time")]
    pub seconds: f64,
}

/// A compiled program.
pub(super) struct Pipeline<D: Driver> {
    pub compiled: D::Compiled,
    pub program: Program,
    /// This is `program.threads`, or less if the kernel allows that and the device needs it.
    pub group_threads: usize,
    pub max_groups: usize,
}

/// A compiled program with its parameters, which runs in as many launches as its limit requires.
pub(crate) struct Pass<D: Driver> {
    pipeline: Arc<Pipeline<D>>,
    params: Params,
    /// The size of an element of A, B, C and the bias, or 0 if the pass doesn't touch it.
    element_bytes: [usize; 4],
    limit: LaunchLimit,
    seconds_per_group: f64,
}

/// The buffer that holds an address, and the address's index among elements of this size.
fn locate<D: Driver>(address: Address<'_>, element_bytes: usize) -> Result<(&D::Buffer, usize)> {
    if let Address::Device { buffer, byte } = address
        && let Some(buffer) = (buffer as &dyn Any).downcast_ref()
    {
        return Ok((buffer, (D::first_byte(buffer) + byte) / element_bytes));
    }
    bail!(DeviceMismatch, "an operand is not in the device's memory: upload it first")
}

impl<D: Driver> Pass<D> {
    pub(super) fn elementwise(
        shaders: &Shaders<D>,
        driver: &D,
        (method, input): (Method, Float),
        params: Params,
        element_bytes: [usize; 4],
    ) -> Result<Self> {
        let too_small = || error!(Unsupported, "{} is too small for {method}", shaders.device);
        let program = shaders.hardware.fit(method, input).ok_or_else(too_small)?;
        let (limit, seconds_per_group) = LaunchLimit::of_elementwise(&shaders.hardware, program);
        // The bound on its workspace already keeps the reduction of split-K short.
        let limit = if method == Method::Reduce { LaunchLimit::NONE } else { limit };
        let pipeline = shaders.pipeline(driver, program)?;
        Ok(Self { pipeline, params, element_bytes, limit, seconds_per_group })
    }

    /// The pass that runs a plan's own program.
    pub(super) fn multiply(
        (shaders, driver): (&Shaders<D>, &D),
        plan: &Plan,
        params: Params,
        mut element_bytes: [usize; 4],
        limit: LaunchLimit,
    ) -> Result<Self> {
        for (bytes, quantised) in element_bytes.iter_mut().zip(plan.problem.quantised) {
            // The origin of a quantised operand is counted in bytes.
            *bytes = quantised.map_or(*bytes, |_| 1);
        }
        let seconds = CostModel::FITTED.seconds(&shaders.hardware, plan);
        let seconds_per_group = seconds / plan.groups() as f64;
        let pipeline = shaders.pipeline(driver, plan.program)?;
        Ok(Self { pipeline, params, element_bytes, limit, seconds_per_group })
    }

    pub(super) fn convert(shaders: &Shaders<D>, driver: &D, what: &Conversion) -> Result<Self> {
        let kernel = (Method::Convert(what.source), what.target);
        let element_bytes = [what.source.size(), 0, what.target.size(), 0];
        Self::elementwise(shaders, driver, kernel, Params::convert(what), element_bytes)
    }

    /// Decodes the weights that it is given as A, into a C with this alignment.
    pub(super) fn dequantise(
        shaders: &Shaders<D>,
        driver: &D,
        job: &Dequantisation,
        alignment: usize,
    ) -> Result<Self> {
        let (kernel, params) =
            ((Method::Dequantise, job.target), Params::dequantise(job, alignment));
        Self::elementwise(shaders, driver, kernel, params, [1, 0, job.target.size(), 0])
    }

    /// Adds the parts of the sums that it is given as A, and applies the epilogue.
    pub fn reduce(
        shaders: &Shaders<D>,
        driver: &D,
        (method, problem): (Method, &Problem),
        parts_and_lanes: [usize; 2],
    ) -> Result<Self> {
        let grid = GridBatch::new(&problem.batch);
        let params = Params::reduce(problem, &grid, method, parts_and_lanes);
        let [_, _, c, bias] = Role::ALL.map(|role| problem.element_bytes(role));
        let element_bytes = [problem.input.accumulator().size(), 0, c, bias];
        Self::elementwise(shaders, driver, (method, problem.input), params, element_bytes)
    }

    pub(super) fn program(&self) -> Program {
        self.pipeline.program
    }

    /// # Safety
    /// The operands must hold all that the pass's parameters reach from them, and `carry` as many
    /// bytes as its limit asks for.
    pub unsafe fn launch(&self, driver: &D, operands: &Operands, carry: Address<'_>) -> Result<()> {
        let Pipeline { ref compiled, program, group_threads, max_groups } = *self.pipeline;
        let (mut params, mut buffers) = (self.params, [None; 5]);
        for (index, role) in Role::ALL.into_iter().enumerate() {
            if self.element_bytes[index] > 0 {
                let (buffer, origin) = locate::<D>(operands.of(role), self.element_bytes[index])?;
                (buffers[index], params.operands[index].origin) = (Some(buffer), origin as i64);
            }
        }
        if let Address::Device { .. } = carry {
            buffers[4] = Some(locate::<D>(carry, 1)?.0);
        }
        let groups = params.groups(program.threads);
        let max_groups = self.limit.groups.min(max_groups);
        // Even an empty k has one chunk.
        let chunk_starts = (0..params.part_len.max(1) as usize).step_by(self.limit.chunk_len);
        let is_cut = groups > max_groups || chunk_starts.len() > 1;
        params.chunk_len = params.part_len.min(self.limit.chunk_len as i64);
        for first_group in (0..groups).step_by(max_groups) {
            let groups = max_groups.min(groups - first_group);
            for chunk_start in chunk_starts.clone() {
                (params.first_group, params.chunk_start) = (first_group as i64, chunk_start as i64);
                let launch = Launch {
                    program,
                    params,
                    scalars: [operands.alpha, operands.beta],
                    buffers,
                    grid_threads: groups * program.threads,
                    group_threads,
                    seconds: self.seconds_per_group * groups as f64 / chunk_starts.len() as f64,
                };
                // SAFETY: the caller's contract, and this is a part of the pass's grid.
                unsafe { driver.launch(compiled, &launch)? };
                // A watchdog may time all that was handed to the device together as one launch.
                if is_cut {
                    driver.flush()?;
                }
            }
        }
        Ok(())
    }
}

/// A plan whose programs are compiled.
pub(super) struct Product<D: Driver> {
    driver: Arc<D>,
    plan: Plan,
    grid: GridBatch,
    multiply: Pass<D>,
    reduce: Option<Pass<D>>,
}

impl<D: Driver> Product<D> {
    pub fn new(
        shaders: &Shaders<D>,
        driver: &Arc<D>,
        plan: &Plan,
        limit: LaunchLimit,
    ) -> Result<Self> {
        let (problem, grid) = (&*plan.problem, GridBatch::new(&plan.problem.batch));
        let mut element_bytes = Role::ALL.map(|role| problem.element_bytes(role));
        if plan.split.is_some() {
            element_bytes[2..].copy_from_slice(&[problem.input.accumulator().size(), 0]);
        }
        let params = Params::multiply(plan, &grid);
        let multiply = Pass::multiply((shaders, driver), plan, params, element_bytes, limit)?;
        let reduce = plan.split.map(|split| {
            let parts_and_lanes = [split.k.parts, split.reduce_lanes];
            Pass::reduce(shaders, driver, (Method::Reduce, problem), parts_and_lanes)
        });
        let (driver, plan) = (Arc::clone(driver), plan.clone());
        Ok(Self { driver, plan, grid, multiply, reduce: reduce.transpose()? })
    }
}

impl<D: Driver> Kernel for Product<D> {
    fn name(&self) -> String {
        self.plan.name()
    }

    unsafe fn run(&self, operands: &Operands<'_>) -> Result<()> {
        let Self { driver, plan, multiply, .. } = self;
        let operands = if plan.is_transposed { operands.transposed() } else { *operands };
        let allocate = |bytes| (bytes > 0).then(|| driver.allocate(bytes)).transpose();
        let workspace = [allocate(plan.parts_bytes())?, allocate(multiply.limit.carry_bytes)?];
        let [sums, carry] = workspace.each_ref().map(|buffer| {
            buffer.as_ref().map_or(Address::NULL, |buffer| Address::Device { buffer, byte: 0 })
        });
        for offsets in self.grid.launches() {
            let operands = operands.at(offsets, &plan.problem);
            // SAFETY: the parameters were made from the problem that the caller vouches for, and
            // the workspace holds every part and the carry.
            unsafe {
                if let Some(reduce) = &self.reduce {
                    let into_sums = Operands { b: operands.b, ..unary(operands.a, sums) };
                    multiply.launch(driver, &into_sums, carry)?;
                    reduce.launch(driver, &Operands { a: sums, ..operands }, Address::NULL)?;
                } else {
                    multiply.launch(driver, &operands, carry)?;
                }
            }
            // Many short grids of one batch could add up to a watchdog's limit too.
            if multiply.limit != LaunchLimit::NONE {
                driver.flush()?;
            }
        }
        driver.flush()
    }
}
