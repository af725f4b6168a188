//! The cost model. A plan's time comes from four limits: issuing instructions, the latency of
//! loads, the memory's bandwidth, and that of the last cache.

use super::{Plan, tiles};
use crate::backend::gpu::waves;
use crate::backend::ranking::cost_constants;
use crate::backend::shader::params::{Access, is_col_major, sums_per_part};
use crate::backend::shader::{Cooperative, Elements, Hardware, Method, Program};
use crate::format::Float;
use crate::problem::Epilogue;

cost_constants! {
    /// These are fitted to an H100 through OpenCL. A cost without a unit in its name is what one
    /// thread pays, as a multiple of one f32 multiply-add. Each access moves four elements.
    pub(crate) struct CostModel {
        launch_seconds: 7e-6,
        reduce_seconds: 7.5e-6,
        /// A thread finds its tile and sets up its loads once.
        prologue: 175.0,
        /// Each step along k has a branch, pointer updates and perhaps a barrier.
        step: 25.0,
        shared_load: 3.3,
        global_load: 31.0,
        /// A load pays this extra at an edge, or if it is not aligned.
        masked_load: 18.0,
        store: 12.0,
        /// A store pays this extra if it is not aligned.
        masked_store: 50.0,
        /// A store pays this extra if the rows of C are not contiguous.
        scattered_store: 650.0,
        /// Four sums pay this for an epilogue that does more than scale them.
        full_epilogue: 150.0,
        load_latency_cycles: 500.0,
        /// Sliced-K takes this long to add one lane's sum to the total.
        lane_cycles: 11.0,
        /// A thread that has its core to itself still issues one instruction at a time.
        lone_instruction_cycles: 1.2,
        /// A partial sum is written and read, by kernels that don't reach the memory's full speed.
        partial_sum_traffic: 3.3,
        cache_over_memory_bandwidth: 2.6,
        /// The constants from here on are for cooperative matrices, and are fitted through Vulkan. This is
        /// the cost of each 16 bytes that a thread loads or stores.
        matrix_access: 14.4,
        /// Four sums pass through shared memory after the last step.
        matrix_spill: 161.0,
        /// Emulation splits four values into their parts.
        matrix_split: 87.3,
    }
}

/// A thread holds about this many registers beside its accumulators.
const OTHER_REGISTERS: usize = 96;

/// A thread pays this to load and decode four quantised weights. It is counted, not fitted.
const DECODE: f64 = 20.0;

/// The workgroups that one core runs at a time.
pub(super) fn occupancy(hardware: &Hardware, program: Program) -> usize {
    let registers = program.sum_words() + OTHER_REGISTERS;
    let by_registers = hardware.core.registers / (program.threads * registers);
    by_registers.min(hardware.core.shared_bytes / program.shared_bytes().max(1)).max(1)
}

/// How many times B is read. Threads that each walk down their own long columns push cache lines
/// out of the first cache before they have used them up, unless eight lanes take a line at once.
fn rereads(plan: &Plan) -> f64 {
    let walks_down = is_col_major(plan.problem.b) && plan.program.decoding.is_none();
    let lanes_needed = if walks_down { (plan.problem.k() / 16).min(8) } else { 1 };
    (lanes_needed as f64 / plan.lanes as f64).clamp(1.0, 4.0)
}

impl CostModel {
    /// The instructions of one thread in a step on cooperative matrices. `masking` is what each load
    /// of A and of B pays for edges and misalignment.
    fn cooperative_step(
        &self,
        hardware: &Hardware,
        plan: &Plan,
        it: Cooperative,
        masking: [f64; 2],
    ) -> f64 {
        let (program, [down, along, _]) = (plan.program, it.subgroups.map(|len| len as f64));
        let [m, n, k] = program.method.tile().map(|len| len as f64);
        let (products, bytes) = match it.elements {
            Elements::F16 | Elements::Bf16 => (1.0, 2.0),
            Elements::Int8 => (0.5, 1.0),
            Elements::EmulatedF32 => (3.0, 4.0),
        };
        let copy = |masking: f64| match it.elements {
            Elements::EmulatedF32 => 2.0 * self.matrix_access + self.matrix_split + masking,
            _ => 2.0 * self.matrix_access + 2.0 * masking,
        };
        let decodes = program.decoding.is_some() && it.takes_halves();
        let of_b = if decodes { 2.0 * DECODE } else { copy(masking[1]) };
        let of_vectors =
            self.matrix_access * (m * along + n * down) + m * copy(masking[0]) + n * of_b;
        k * (products * m * n / hardware.matrix_speed + of_vectors * bytes / 16.0)
            / program.threads as f64
    }

    /// The same on any other units.
    fn plain_step(&self, hardware: &Hardware, program: Program, masking: [f64; 2]) -> f64 {
        let ([m, n, _], k) = (program.method.tile(), program.step());
        let (shared_loads, global_loads) = match program.method {
            Method::Tile(tile) => (
                // The 32 threads of a subgroup share the load of each 8x8 matrix.
                match program.method.uses_matrix_units() {
                    true => k * (tile.thread_m + tile.thread_n / 2) / 16,
                    false => k * (tile.thread_m + tile.thread_n) / 4,
                },
                [m, n].map(|width| (k * width / 4).div_ceil(program.threads)),
            ),
            _ => (0, [m, n].map(|width| k * width / 4)),
        };
        let [load_of_a, load_of_b] = masking.map(|masking| self.global_load + masking);
        let load_of_b = if program.decoding.is_some() { DECODE } else { load_of_b };
        let multiply_add = if program.input == Float::F64 { hardware.f64_cost } else { 1.0 };
        multiply_add * (k * program.method.thread_sums()) as f64
            + self.shared_load * (program.acc_words() * shared_loads) as f64
            + global_loads[0] as f64 * load_of_a
            + global_loads[1] as f64 * load_of_b
    }

    /// The instructions that one thread issues over `steps` along k.
    fn instructions(&self, hardware: &Hardware, plan: &Plan, steps: f64) -> f64 {
        let (problem, method) = (&*plan.problem, plan.program.method);
        let ([m, n, _], [a, b, c]) = (method.tile(), Access::of_operands(problem, method));
        let masking = [(a, m), (b, n)].map(|(operand, width)| {
            let len = operand.matrix.cols;
            let whole_share = (len / width) as f64 / len.div_ceil(width) as f64;
            let unmasked_share = if operand.is_aligned(problem) { whole_share } else { 0.0 };
            self.masked_load * (1.0 - unmasked_share)
        });
        let (work, spill) = match method.cooperative() {
            Some(it) => (self.cooperative_step(hardware, plan, it, masking), self.matrix_spill),
            None => (self.plain_step(hardware, plan.program, masking), 0.0),
        };
        let step = self.step + work;

        let is_split = plan.split.is_some();
        let only_scales = is_split || problem.epilogue == Epilogue::default();
        let has_fast_path = only_scales && matches!(method, Method::Tile(_));
        let epilogue = if has_fast_path { 0.0 } else { self.full_epilogue };
        let store = match problem.c.has_contiguous_rows() {
            _ if is_split || c.is_aligned(problem) => self.store,
            true => self.store + self.masked_store,
            false => self.store + self.scattered_store,
        };
        self.prologue
            + steps * step
            + (method.thread_sums() / 4) as f64 * (spill + epilogue + store)
    }

    /// The bytes that cross to and from memory, and those that tiles read from the last cache.
    fn traffic(&self, plan: &Plan) -> [f64; 2] {
        let (problem, method) = (&*plan.problem, plan.program.method);
        let [batch, m, n, k] =
            [problem.batch.len(), problem.m(), problem.n(), problem.k()].map(|size| size as f64);
        let [input, output, acc] = [problem.input, problem.output, problem.input.accumulator()]
            .map(|dtype| dtype.size() as f64);
        let partial_sums = plan.split.map_or(0, |it| it.k.parts * sums_per_part(problem)) as f64;
        let of_b = problem.quantised[1].map_or(input, |weights| weights.bytes_per_value());
        let memory = batch * ((m * input + n * of_b) * k + m * n * output)
            + partial_sums * acc * self.partial_sum_traffic;
        let Method::Tile(tile) = method else { return [memory * rereads(plan), 0.0] };
        let row_bytes = m.min(tile.m as f64) * input + n.min(tile.n as f64) * of_b;
        [memory, tiles(method, problem) as f64 * row_bytes * k]
    }

    pub fn seconds(&self, hardware: &Hardware, plan: &Plan) -> f64 {
        let (core, program, k_lanes) = (hardware.core, plan.program, plan.k_lanes());
        let steps = plan.part_len().div_ceil(program.step()).div_ceil(k_lanes) as f64;
        let instructions = self.instructions(hardware, plan, steps);

        let groups_per_core = waves(plan.groups(), hardware.cores);
        let issue =
            groups_per_core as f64 * program.threads as f64 * instructions / core.lanes as f64;
        let latency = waves(groups_per_core, occupancy(hardware, program)) as f64
            * ((steps + 1.0) * self.load_latency_cycles
                + instructions * self.lone_instruction_cycles
                + k_lanes as f64 * self.lane_cycles);

        let bandwidth = core.bytes_per_cycle * hardware.cores as f64;
        let [memory, cache] = self.traffic(plan).map(|bytes| bytes / bandwidth);
        // The limits overlap, but not perfectly, so their 3-norm stands in for their maximum.
        let limits = [issue, latency, memory, cache / self.cache_over_memory_bandwidth];
        let cycles = limits.iter().map(|limit| limit.powi(3)).sum::<f64>().cbrt();
        let fixed = self.launch_seconds + plan.split.map_or(0.0, |_| self.reduce_seconds);
        fixed + cycles / hardware.cycles_per_second
    }
}
