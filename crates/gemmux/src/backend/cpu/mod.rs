//! The host's cores. `docs/cpu.md` describes how they multiply.
//!
//! A product passes through these layers, from the outside in:
//!
//! - [`plan`] chooses a method by the [`cost`] model, and [`catalogue`] offers the same choices to
//!   the shared ranking loop. An invariant product keeps one [`order`] whatever the method.
//! - [`split_k`] and [`work`] cut the product into tasks for the thread [`pool`], along the lines of the
//!   caches' [`topology`].
//! - [`methods`] has the BLIS-like loop nest, and the independent paths for small or thin products.
//! - [`macrokernel`] covers one block of C with the microkernels of [`gemmux_microkernels`].
//!
//! A prepared small product skips the middle layers through its [`fast_path`]. Products with
//! [`quantised`] weights, and [`integer`] ones, have loops of their own.

mod catalogue;
mod combine;
mod convert;
mod cost;
mod fast_path;
mod integer;
mod machine;
mod macrokernel;
mod methods;
mod order;
mod partition;
mod plan;
mod pool;
mod product;
mod quantised;
mod split_k;
mod topology;
mod triangle;
mod units;
mod weights;
mod work;
mod workspace;

use std::sync::Arc;

use gemmux_microkernels::{InstructionSet, Kernels, PairKernels};
use once_cell::race::OnceBox;

use super::ranking::{CostConstants, Ranked, rank};
use super::{
    Abilities, Address, Backend, DeviceInfo, DeviceKind, DeviceUsage, Discovery, Kernel, Memory,
    Operands, PackedMatrix, Ranking, not_a_candidate,
};
use crate::error::Result;
use crate::format::{Combination, Conversion, DType, Dequantisation, Float};
use crate::host::float::in_default_mode;
use crate::host::interrupt::Watch;
use crate::host::{limits, setting};
use crate::problem::{Domain, Matrix, Precision, Problem, Role};
use catalogue::{AnyPlan, CpuKernel};
use cost::Costs;
use fast_path::FastPath;
use integer::IntegerProduct;
use machine::Machine;
use methods::{Accelerate, Small, Tiny};
use plan::Plan;
use product::{Product, Products, host, raw_matrix};
use quantised::WeightProduct;
use weights::Weights;

/// What planning and running a product need besides the product.
#[derive(Clone, Copy)]
struct Context<'a> {
    kernels: &'static Kernels,
    /// The `bf16` pair kernels, if the CPU, the input type and the precision allow them.
    pairs: Option<&'static PairKernels>,
    /// Apple's library, if the system has it and the precision allows it.
    accelerate: Option<&'static Accelerate>,
    machine: &'a Machine,
    costs: &'a Costs,
    /// Whether only plans that keep the invariant [`order`] are made.
    is_invariant: bool,
    /// The watch polls for the caller's interrupt. It is active only in a long product.
    watch: Watch<'a>,
}

/// The hardware that the environment lets gemmux use.
struct Cores {
    /// The instruction sets, the fastest first.
    sets: Vec<&'static InstructionSet>,
    machine: Machine,
}

struct Cpu {
    info: DeviceInfo,
    cores: &'static Cores,
}

pub(super) fn discover() -> Discovery {
    static CORES: OnceBox<Result<Cores, String>> = OnceBox::new();
    let cores = CORES.get_or_init(|| Box::new(Cores::from_environment())).as_ref()?;
    let cache_names = [(1, "l1_cache_bytes"), (2, "l2_cache_bytes"), (3, "l3_cache_bytes")];
    let cache = |(level, name)| Some((name, machine::cache_bytes(level)? as u64));
    let info = DeviceInfo {
        name: "cpu".into(),
        model: machine::model().unwrap_or_else(|| std::env::consts::ARCH.into()),
        kind: DeviceKind::Cpu,
        architecture: cores.sets[0].name.into(),
        driver: None,
        memory_bytes: machine::memory_bytes(),
        compute_units: cores.machine.cores,
        dtypes: DType::ALL.to_vec(),
        matrix_unit_dtypes: Vec::new(),
        limits: cache_names.into_iter().filter_map(cache).collect(),
    };
    Ok(vec![Arc::new(Cpu { info, cores })])
}

impl Cores {
    fn from_environment() -> Result<Self, String> {
        limits::check_environment()?;
        let names = Vec::from_iter(InstructionSet::names());
        let first_set = setting("GEMMUX_CPU_ISA").map_or(Ok(0), |text| {
            let index = names.iter().position(|name| name.eq_ignore_ascii_case(&text));
            index.ok_or(format!("GEMMUX_CPU_ISA is {text:?}: use one of {}", names.join(", ")))
        })?;
        Ok(Self { sets: InstructionSet::available(first_set), machine: Machine::detect() })
    }

    #[inline]
    fn context(&self, set: &'static InstructionSet, problem: &Problem) -> Context<'_> {
        let is_strict = problem.precision == Precision::Strict;
        let may_pair = problem.input == Float::Bf16 && !is_strict;
        Context {
            kernels: match problem.domain {
                Domain::Interleaved { conjugated } => {
                    set.complex_kernels(problem.input.into(), conjugated)
                }
                _ => set.kernels(problem.input.into()),
            },
            pairs: if may_pair { self.pairs(set) } else { None },
            accelerate: self.machine.units.accelerate.filter(|_| !is_strict),
            machine: &self.machine,
            costs: &Costs::FITTED,
            is_invariant: problem.is_invariant,
            watch: Watch::NEVER,
        }
    }

    /// This is out of line, so that a tiny dense product doesn't pay for its stack frame.
    ///
    /// # Safety
    /// As for [`Backend::multiply`].
    #[inline(never)]
    unsafe fn multiply_in_own_loops(
        &self,
        problem: &Problem,
        operands: &Operands<'_>,
    ) -> Result<()> {
        if let Domain::Integer { .. } = problem.domain {
            // SAFETY: the caller's contract holds.
            return unsafe { IntegerProduct::new(self.sets[0], problem).run(operands) };
        }
        let product = WeightProduct::of(problem).expect("other quantised operands were decoded");
        let context = self.context(self.sets[0], problem);
        let plan = in_default_mode(|| quantised::Plan::fastest(self.sets[0], &product, context));
        // SAFETY: the caller's contract holds, and the plan was made for this product.
        unsafe { plan.run(&product, operands, context) }
    }

    /// On x86, the bf16 dot-product kernels are used only on AMD's cores, where their gain is
    /// measured. Intel's cores run the instruction at a lower rate.
    fn pairs(&self, set: &InstructionSet) -> Option<&'static PairKernels> {
        (set.pairs)().filter(|_| self.machine.is_amd || cfg!(target_arch = "aarch64"))
    }
}

impl Backend for Cpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn usage(&self) -> DeviceUsage {
        DeviceUsage::default()
    }

    fn ranking(&self) -> &dyn Ranking {
        self.cores
    }

    /// Packing and the kernels' loads convert any type that has the product's accumulator.
    fn reads(&self, problem: &Problem, role: Role) -> bool {
        let is_readable = |float: Float| float.accumulator() == problem.input.accumulator();
        match problem.quantisation(role) {
            None => {
                problem.dtype(role).is_none_or(|dtype| dtype.as_float().is_some_and(is_readable))
            }
            Some(_) => quantised::reads(problem, role),
        }
    }

    fn abilities(&self) -> Abilities {
        // Apple doesn't say in which order Accelerate sums.
        let sums_symmetrically = !self.cores.machine.units.is_apple;
        Abilities {
            expands_complex: true,
            combines_parts: false,
            keeps_triangles: true,
            sums_symmetrically,
        }
    }

    unsafe fn combine(&self, job: &Combination, from: Address<'_>, to: Address<'_>) -> Result<()> {
        // SAFETY: the caller's contract holds.
        unsafe { combine::run(job, [from, to], self.cores.sets[0]) }
    }

    unsafe fn convert(&self, job: &Conversion, from: Address<'_>, to: Address<'_>) -> Result<()> {
        let kernels = self.cores.sets[0].kernels(Float::F32.into());
        // SAFETY: the caller's contract holds.
        in_default_mode(|| unsafe { convert::run(job, host(from), host(to), kernels) })
    }

    unsafe fn dequantise(
        &self,
        job: &Dequantisation,
        from: Address<'_>,
        to: Address<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's contract holds.
        in_default_mode(|| unsafe { quantised::dequantise(job, (from, to), self.cores.sets[0]) })
    }

    fn prepare(&self, problem: &Problem, name: Option<&str>) -> Result<Arc<dyn Kernel>> {
        let is_wanted = |it: &Ranked<Cores>| name.is_none_or(|name| it.kernel.is_named(name));
        let Some(Ranked { kernel, config, .. }) =
            rank(self.cores, problem).into_iter().find(is_wanted)
        else {
            return Err(not_a_candidate(name.unwrap_or_default(), self, problem));
        };
        let context = self.cores.context(kernel.set, problem);
        let plan = match config.plan {
            AnyPlan::Dense(plan) => plan,
            AnyPlan::Integer => return Ok(Arc::new(IntegerProduct::new(kernel.set, problem))),
            AnyPlan::Quantised(plan, product) => {
                return Ok(Arc::new(PreparedQuantised { kernel, context, plan, product }));
            }
        };
        let products = Products::outline(problem, context.kernels);
        let fast_path = plan.fast_path(&products, context);
        let small = Small::alone(&products, context.kernels).filter(|_| kernel.is_packed());
        Ok(Arc::new(Prepared { kernel, context, plan, fast_path, small, problem: problem.clone() }))
    }

    /// This chooses as [`prepare`](Self::prepare) does, but allocates nothing.
    unsafe fn multiply(&self, problem: &Problem, operands: &Operands<'_>) -> Result<()> {
        if problem.is_quantised() || matches!(problem.domain, Domain::Integer { .. }) {
            // SAFETY: the caller's contract holds.
            return unsafe { self.cores.multiply_in_own_loops(problem, operands) };
        }
        let context = self.cores.context(self.cores.sets[0], problem);
        let products =
            Products::new(Product::new(problem, operands, context.kernels), &problem.batch);
        // SAFETY: the caller's contract holds.
        unsafe {
            match Tiny::new(&products, context) {
                Some(tiny) => tiny.run(&products, context),
                None => match Small::alone(&products, context.kernels) {
                    Some(small) => {
                        small.run(&products, 0..1, context.kernels);
                        Ok(())
                    }
                    None => in_default_mode(|| Plan::fastest(&products, context))
                        .run(&products, context),
                },
            }
        }
    }

    fn on_threads(&self, threads: usize, watch: Watch<'_>, work: &(dyn Fn(usize) + Sync)) {
        pool::run(threads, threads, watch, &|_, task| work(task));
    }

    unsafe fn pack(
        &self,
        origin: Address<'_>,
        matrix: Matrix,
        dtype: Float,
    ) -> Result<Option<Box<dyn PackedMatrix>>> {
        let kernels = self.cores.sets[0].kernels(dtype.into());
        // A narrower matrix would be mostly padding, and its row-major copy is as good as a panel.
        if matrix.cols < kernels.nr {
            return Ok(None);
        }
        let source = raw_matrix(origin, matrix, dtype);
        // SAFETY: the caller's contract holds.
        Ok(Some(Box::new(unsafe { Weights::new(source, (matrix.rows, matrix.cols), kernels)? })))
    }

    /// Narrower vectors take longer to decode the weights than memory takes to deliver them, and so
    /// does any vector for a matrix that stays in the caches.
    fn gains_by_fewer_bits(&self, bytes: usize) -> bool {
        let Cores { sets, machine } = self.cores;
        sets[0].kernels(Float::F32.into()).lanes >= 16 && bytes >= 4 * machine.l2
    }

    fn memory(&self) -> Option<&dyn Memory> {
        None
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }
}

struct Prepared {
    kernel: CpuKernel,
    context: Context<'static>,
    plan: Plan,
    fast_path: Option<FastPath>,
    small: Option<Small>,
    problem: Problem,
}

impl Prepared {
    /// This is out of line, so that the fast path doesn't pay for its stack frame.
    #[inline(never)]
    unsafe fn run_plan(&self, operands: &Operands<'_>) -> Result<()> {
        let product = Product::new(&self.problem, operands, self.context.kernels);
        let products = Products::new(product, &self.problem.batch);
        // SAFETY: the caller's contract holds, and both were made for this problem.
        unsafe {
            let Some(small) = &self.small else { return self.plan.run(&products, self.context) };
            small.run(&products, 0..1, self.context.kernels);
        }
        Ok(())
    }
}

impl Kernel for Prepared {
    fn name(&self) -> String {
        self.kernel.to_string()
    }

    unsafe fn run(&self, operands: &Operands<'_>) -> Result<()> {
        // SAFETY: the caller's contract holds, and both were made for this problem.
        unsafe {
            match &self.fast_path {
                Some(fast_path) if fast_path.accepts(operands) => fast_path.run(operands),
                _ => self.run_plan(operands),
            }
        }
    }
}

struct PreparedQuantised {
    kernel: CpuKernel,
    context: Context<'static>,
    plan: quantised::Plan,
    product: WeightProduct,
}

impl Kernel for PreparedQuantised {
    fn name(&self) -> String {
        self.kernel.to_string()
    }

    unsafe fn run(&self, operands: &Operands<'_>) -> Result<()> {
        // SAFETY: the caller's contract holds, and the plan was made for this product.
        unsafe { self.plan.run(&self.product, operands, self.context) }
    }
}
