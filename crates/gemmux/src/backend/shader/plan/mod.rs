//! The planner: the kernels that fit a device, and the ways in which each can run a problem.

mod cost;
mod grouped;
mod limit;
mod weights;

use std::fmt;
use std::sync::Arc;

pub(crate) use cost::CostModel;
pub(crate) use limit::LaunchLimit;

use super::params::{is_col_major, sums_per_part};
use super::program::BLOCK_TERMS;
use super::weights::Decoding;
use super::{Elements, Hardware, Method, Program, Tile, Units};
use crate::backend::SumOrder;
use crate::backend::gpu::SplitK;
use crate::backend::ranking::Catalogue;
use crate::format::Float;
use crate::problem::{Precision, Problem};

const fn tile(m: usize, n: usize, thread_m: usize, thread_n: usize) -> Method {
    Method::Tile(Tile { m, n, k: 16, thread_m, thread_n, units: Units::Fma })
}

/// No tile is taller than wide, because a product with few columns is transposed.
const METHODS: [Method; 11] = [
    tile(128, 128, 8, 8),
    tile(64, 128, 8, 8),
    tile(64, 64, 8, 4),
    tile(32, 128, 8, 4),
    tile(16, 128, 4, 4),
    tile(32, 32, 4, 4),
    Method::Gemv { rows: 1 },
    Method::Gemv { rows: 4 },
    Method::Gemv { rows: 8 },
    Method::Direct { rows: 1 },
    Method::Direct { rows: 4 },
];

/// The size of a workgroup, for the kernels whose tile doesn't decide it.
const GROUP_THREADS: usize = 128;

/// A GEMV kernel reads B again for each row of micro-tiles, so it takes only this many.
const MAX_PASSES_OVER_B: usize = 4;

/// A tile that is this many times the size of C is not offered, unless batch * k is short.
const MAX_TILE_WASTE: usize = 32;
const SHORT_K: usize = 256;

/// Below this k, the error of emulated f32 would be above that of a plain sum.
const MIN_EMULATED_K: usize = 256;

/// Of a back end's own matrix tiles, only those up to this area are offered with split-K, as in MLX.
const MAX_SPLIT_MATRIX_TILE: usize = 32 * 32;

/// An invariant product takes matrix units if both sides of B are this long.
const MIN_INVARIANT_MATRIX_SIDE: usize = 16;

/// At least this many lanes read a column-major B side by side: four long runs of memory each.
const COALESCED_LANES: usize = 32;
/// At least this many micro-tiles lie side by side in a row-major B: a 32-byte sector, in f32.
const COALESCED_TILES: usize = 2;
/// In both passes of split-K, this many do: a 128-byte cache line.
const COALESCED_TILES_OF_SPLIT_K: usize = 8;

/// A core needs this many threads to keep the memory busy.
const THREADS_TO_FILL_A_CORE: usize = 512;

const MAX_WORKSPACE_BYTES: usize = 64 << 20;

/// A kernel as users name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct KernelName {
    pub method: Method,
    pub is_split: bool,
}

impl fmt::Display for KernelName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.method, if self.is_split { "_split" } else { "" })
    }
}

/// One way to run a problem.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    /// The caller's problem, or `C' = B' * A'` if `is_transposed`.
    pub problem: Arc<Problem>,
    pub is_transposed: bool,
    pub program: Program,
    /// The threads that share a tile of C.
    pub lanes: usize,
    pub split: Option<Split>,
}

/// The parts of split-K, and the pass that adds them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Split {
    pub k: SplitK,
    pub reduce: Program,
    /// The threads that take the parts of each sum in turn.
    pub reduce_lanes: usize,
}

impl Plan {
    pub fn name(&self) -> String {
        let name = KernelName { method: self.program.method, is_split: self.split.is_some() };
        format!("{}{name}", if self.program.is_grouped { "grouped_" } else { "" })
    }

    /// The workspace for the partial sums of split-K.
    pub fn parts_bytes(&self) -> usize {
        let acc_bytes = self.problem.input.accumulator().size();
        self.split.map_or(0, |split| split.k.parts * sums_per_part(&self.problem) * acc_bytes)
    }

    /// The threads that take the steps of k in turn.
    pub fn k_lanes(&self) -> usize {
        if matches!(self.program.method, Method::Gemv { .. }) { self.lanes } else { 1 }
    }

    /// The terms in each part of k.
    pub fn part_len(&self) -> usize {
        let step = self.program.step();
        self.split.map_or(self.problem.k(), |split| split.k.steps_per_part * step)
    }

    /// The workgroups of the whole batch.
    pub fn groups(&self) -> usize {
        let parts = self.split.map_or(1, |split| split.k.parts);
        let tiles = tiles(self.program.method, &self.problem);
        (tiles * parts).div_ceil(self.program.threads / self.lanes)
    }

    /// Turns on blocked summation if each part is long enough to need it. Invariant products always
    /// have it, because it also evens out the signs of zeros that padding along k can change.
    fn with_blocked_sum_if_long(mut self) -> Self {
        // Blocked summation slows the largest tiles most, so they start on it later.
        let is_largest = self.split.is_none() && self.program.method.thread_sums() >= 64;
        let longest = BLOCK_TERMS * if is_largest { 4 } else { self.k_lanes() };
        // Sums of integers are exact.
        let is_exact = self.program.method.elements() == Some(Elements::Int8);
        self.program.sums_in_blocks =
            (self.part_len() > longest && !is_exact) || self.problem.is_invariant;
        self
    }
}

/// The tiles of C in the whole batch.
fn tiles(method: Method, problem: &Problem) -> usize {
    let [rows, cols, _] = method.tile();
    problem.batch.len() * problem.m().div_ceil(rows) * problem.n().div_ceil(cols)
}

/// Kernels for few rows get the shorter side as their rows. The others get a C that they can write
/// along its rows. Quantised weights are always B.
fn should_transpose(method: Method, problem: &Problem) -> bool {
    let [rows, cols, _] = method.tile();
    let (m, n) = (problem.m(), problem.n());
    match method {
        _ if problem.quantised[0].is_some() != problem.quantised[1].is_some() => {
            problem.quantised[0].is_some()
        }
        Method::Gemv { .. } => m > n,
        Method::Tile(_) if n < cols && rows < cols && m > n => true,
        Method::Tile(_) if m < cols && rows < cols && m < n => false,
        _ => is_col_major(problem.c),
    }
}

/// Rejects a method that the precision forbids, or that could only lose by far.
fn suits(method: Method, problem: &Problem) -> bool {
    let [rows, cols, _] = method.tile();
    let used = problem.m().min(rows) * problem.n().min(cols);
    let is_short = problem.batch.len().saturating_mul(problem.k()) <= SHORT_K;
    match method {
        // Vendors don't say how their matrix units round.
        _ if method.uses_matrix_units() && problem.precision == Precision::Strict => false,
        _ if method.elements() == Some(Elements::Int8) => weights::suits_int8(problem),
        _ if problem.quantised != [None; 2] => weights::suits(method, problem),
        _ if method.elements() == Some(Elements::EmulatedF32) && problem.k() < MIN_EMULATED_K => {
            false
        }
        _ if method.uses_matrix_units() && problem.is_invariant => true,
        Method::Tile(_) => is_short || used * MAX_TILE_WASTE > rows * cols,
        Method::Gemv { .. } => problem.m() <= MAX_PASSES_OVER_B * rows && problem.k() > 4,
        _ => true,
    }
}

/// Whether A and B are best read along k, as quantised ones always are.
fn layout_of(problem: &Problem) -> [bool; 2] {
    let matrices = [problem.a.transposed(), problem.b];
    [0, 1].map(|side| problem.quantised[side].is_some() || is_col_major(matrices[side]))
}

/// Whether each element has one sum, which takes the terms in the order of k.
fn is_sequential(method: Method) -> bool {
    !matches!(method, Method::Gemv { .. })
        && method.cooperative().is_none_or(|it| it.is_sequential())
}

fn can_split(method: Method) -> bool {
    match method {
        Method::Tile(tile) => match tile.units {
            Units::Fma => true,
            Units::Own => tile.m * tile.n <= MAX_SPLIT_MATRIX_TILE,
            Units::Cooperative(it) => it.elements != Elements::Int8,
        },
        _ => matches!(method, Method::Gemv { .. }),
    }
}

impl Hardware {
    /// The method's program within this device's limits. To fit, a tile of plain multiply-adds may
    /// halve its step along k, and another kernel its workgroup.
    pub fn fit(&self, method: Method, input: Float) -> Option<Program> {
        let threads = GROUP_THREADS.min(1 << self.max_group_threads.ilog2());
        let variants = [1, 2].map(|divisor| {
            let (method, threads) = match method {
                Method::Tile(tile) if tile.units != Units::Fma => (method, tile.threads()),
                Method::Tile(tile) => {
                    (Method::Tile(Tile { k: tile.k / divisor, ..tile }), tile.threads())
                }
                _ => (method, threads.div_ceil(divisor)),
            };
            Program {
                method,
                input,
                threads,
                sums_in_blocks: false,
                decoding: None,
                is_grouped: false,
            }
        });
        variants.into_iter().find(|program| {
            let is_own = matches!(method, Method::Tile(Tile { units: Units::Own, .. }));
            method.takes(input)
                && (is_own || program.sum_words() <= self.core.thread_acc_words)
                && program.threads <= self.max_group_threads
                && program.shared_bytes() <= self.max_shared_bytes
        })
    }

    /// The power of two of lanes that fills the device, within `bounds` and with a step for each.
    fn lanes_to_fill(&self, tiles: usize, steps: usize, bounds: [usize; 2]) -> usize {
        let wanted = (self.cores * THREADS_TO_FILL_A_CORE / tiles).max(bounds[0]);
        1 << wanted.min(bounds[1]).min(steps.next_power_of_two()).max(1).ilog2()
    }

    fn lanes(&self, program: Program, problem: &Problem) -> usize {
        let bounds = match program.method {
            Method::Tile(_) => return program.threads,
            Method::Gemv { .. } if program.decoding.is_some() => weights::lanes(program),
            Method::Gemv { .. } if is_col_major(problem.b) => [COALESCED_LANES, program.threads],
            Method::Gemv { .. } => [2, program.threads / COALESCED_TILES],
            _ => return 1,
        };
        let steps = problem.k().div_ceil(program.step());
        self.lanes_to_fill(tiles(program.method, problem), steps, bounds)
    }

    /// Whether the problem may use matrix units that add each element's terms in the order of k.
    fn has_sequential_matrices(&self, problem: &Problem) -> bool {
        let serves = |method| is_sequential(method) && self.fit(method, problem.input).is_some();
        problem.precision != Precision::Strict
            && self.matrix_tiles.iter().copied().map(Method::Tile).any(serves)
    }

    /// Whether the method has the order of invariant products: one sum for each element, on matrix
    /// units if B fills them.
    fn keeps_the_order(&self, method: Method, problem: &Problem) -> bool {
        let needs_matrix_units = self.has_sequential_matrices(problem)
            && problem.n().min(problem.k()) >= MIN_INVARIANT_MATRIX_SIDE;
        is_sequential(method) && method.uses_matrix_units() == needs_matrix_units
    }

    /// The method's plan without split-K, if it suits the problem.
    pub fn unsplit_plan(&self, method: Method, problem: &Problem) -> Option<Plan> {
        if !method.takes(problem.input)
            || (problem.is_invariant && !self.keeps_the_order(method, problem))
        {
            return None;
        }
        let decoding = problem.quantised.iter().flatten().next().map(|it| Decoding::of(it.layout));
        let is_transposed = should_transpose(method, problem);
        let problem = if is_transposed { problem.transposed() } else { problem.clone() };
        let program = Program {
            decoding,
            ..self.fit(method.with_layout(layout_of(&problem)), problem.input)?
        };
        suits(method, &problem).then(|| {
            let (lanes, problem) = (self.lanes(program, &problem), Arc::new(problem));
            Plan { problem, is_transposed, program, lanes, split: None }.with_blocked_sum_if_long()
        })
    }

    /// The splits worth pricing: a few parts, or enough to give each core some workgroups.
    fn split_plans(&self, mut plan: Plan) -> Vec<Plan> {
        let (Program { method, input, threads, .. }, problem) = (plan.program, &*plan.problem);
        let Some(reduce) = self.fit(Method::Reduce, input) else { return Vec::new() };
        // Parts fill the device as well as lanes do, and leave more micro-tiles side by side.
        if matches!(method, Method::Gemv { .. }) && !is_col_major(problem.b) {
            plan.lanes = plan.lanes.min(threads.div_ceil(COALESCED_TILES_OF_SPLIT_K));
        }
        let (steps, groups) = (problem.k().div_ceil(plan.program.step()), plan.groups());
        let part_bytes = sums_per_part(problem).saturating_mul(input.accumulator().size());
        let max_parts = self.max_workspace_bytes() / part_bytes;
        let filling = [1, 2, 3, 4, 6, 8].map(|per_core| per_core * self.cores / groups);
        let counts = [2, 3, 4, 6].into_iter().chain(filling);
        let splits = counts.map(|parts| SplitK::new(steps, parts.min(max_parts)));
        let with_split = |k: SplitK| {
            let bounds = [1, reduce.threads / COALESCED_TILES_OF_SPLIT_K];
            let reduce_lanes =
                self.lanes_to_fill(tiles(Method::Reduce, problem), k.parts.div_ceil(4), bounds);
            let split = Some(Split { k, reduce, reduce_lanes });
            Plan { split, ..plan.clone() }.with_blocked_sum_if_long()
        };
        splits.filter(|split| split.parts > 1).map(with_split).collect()
    }

    fn max_workspace_bytes(&self) -> usize {
        MAX_WORKSPACE_BYTES.min(self.max_buffer_bytes)
    }
}

/// `direct_1x4` runs every problem on every device.
impl Catalogue for Hardware {
    type Kernel = KernelName;
    type Config = Plan;
    type Constants = CostModel;

    fn kernels(&self) -> impl Iterator<Item = KernelName> {
        // No type asks less of a device than f32.
        let input = |method: Method| method.elements().map_or(Float::F32, Elements::input);
        let fits = move |method| self.fit(method, input(method)).is_some();
        let methods = self.matrix_tiles.iter().copied().map(Method::Tile).chain(METHODS);
        let names = methods
            .filter(move |&method| fits(method))
            .flat_map(|method| [false, true].map(|is_split| KernelName { method, is_split }));
        names.filter(move |name| !name.is_split || (can_split(name.method) && fits(Method::Reduce)))
    }

    fn configs(&self, kernel: KernelName, problem: &Problem) -> impl IntoIterator<Item = Plan> {
        let mut plans = match self.unsplit_plan(kernel.method, problem) {
            Some(plan) if kernel.is_split => self.split_plans(plan),
            plan => Vec::from_iter(plan),
        };
        // Emulation would have to start again in each block.
        let is_emulated = kernel.method.elements() == Some(Elements::EmulatedF32);
        plans.retain(|plan| {
            !is_emulated || (!plan.program.sums_in_blocks && plan.part_len() >= MIN_EMULATED_K)
        });
        plans
    }

    fn seconds(&self, plan: &Plan, _: &Problem, model: &CostModel) -> f64 {
        model.seconds(self, plan)
    }

    fn workspace_bytes(&self, plan: &Plan, _: &Problem) -> usize {
        plan.parts_bytes() + LaunchLimit::new(self, plan).carry_bytes
    }

    fn sum_order(&self, plan: &Plan, _: &Problem) -> SumOrder {
        let arithmetic = match plan.program.method {
            method if method.elements() == Some(Elements::EmulatedF32) => "matrix units, 3 x f16",
            method if method.uses_matrix_units() => "matrix units",
            // Each lane also adds up its own blocks before the lanes are added.
            Method::Gemv { .. } if plan.program.decoding.is_some() => "fma, 32 terms a turn",
            Method::Gemv { .. } => "fma, four terms a turn",
            _ => "fma",
        };
        SumOrder {
            lanes: plan.program.method.cooperative().map_or(plan.k_lanes(), |it| it.subgroups[2]),
            block_len: plan.program.sums_in_blocks.then(|| BLOCK_TERMS * plan.k_lanes()),
            part_len: plan.split.map(|_| plan.part_len()),
            part_lanes: plan.split.map_or(1, |split| split.reduce_lanes),
            ..SumOrder::sequential(arithmetic)
        }
    }

    fn is_invariant(&self, plan: &Plan, problem: &Problem) -> bool {
        plan.split.is_none() && self.keeps_the_order(plan.program.method, problem)
    }
}
