//! Metal's catalogue: the shared kernels, the matrix kernel's tiles, and Apple's libraries.

use std::fmt;

use super::description::{Class, Description};
use super::library::{Library, LibraryCall};
use crate::backend::SumOrder;
use crate::backend::gpu::waves;
use crate::backend::ranking::{Catalogue, rank};
use crate::backend::shader::{
    CostModel, Hardware, KernelName, Method, Plan, Tile, Units, is_col_major,
};
use crate::format::Float;
use crate::problem::{Precision, Problem};

/// The SIMD groups stand in `rows` of two. Each thread holds one vector of every 8x16 piece of its
/// group's share.
const fn matrix_tile([m, n, k]: [usize; 3], rows: usize) -> Tile {
    Tile { m, n, k, thread_m: m / rows / 8, thread_n: n / 2 / 4, units: Units::Own }
}

const SQUARE: Tile = matrix_tile([64, 64, 16], 2);
const SQUARE_IN_HALVES: Tile = matrix_tile([64, 64, 16], 1);
const TALL: Tile = matrix_tile([64, 32, 32], 2);
const WIDE: Tile = matrix_tile([32, 64, 16], 1);
const SMALL: Tile = matrix_tile([32, 32, 16], 2);
pub(super) const MATRIX_TILES: &[Tile] = &[SQUARE, SQUARE_IN_HALVES, TALL, WIDE, SMALL];

/// Beside matrix units, a tile of plain multiply-adds is assumed to be this much slower than the
/// cost model says. Nobody has measured it.
const PLAIN_TILE_SLOWDOWN: f64 = 1.8;
/// Others' measurements count for more than our model, so any other unsplit tile is priced at no
/// less than this multiple of the [`usual_tile`].
const BEHIND_THE_USUAL_TILE: f64 = 1.05;
/// Nothing predicts a library on the ordinary units. Priced at this multiple of our best kernel, it
/// is not the default, but is among the candidates that the tuner measures.
const BEHIND_OUR_BEST: f64 = 1.1;
/// The M5's tensor units were measured at four times the rate of its f32 multiply-adds, on 16-bit
/// tiles of at least this side (Zakharko, 2025). A whole product is assumed to keep three quarters.
const TENSOR_UNITS_SPEED_UP: f64 = 3.0;
const TENSOR_TILE: usize = 32;

/// The tile that MLX and candle have found best, by the GPU's class and the problem.
fn usual_tile(problem: &Problem, class: Class) -> Tile {
    let (m, n, k) = (problem.m(), problem.n(), problem.k());
    let is_nt = !is_col_major(problem.a) && is_col_major(problem.b);
    let is_large = problem.batch.len() * m * n >= 1 << 20;
    let [f32_nt, f32_other, half_nt, half_other] = match class {
        _ if m < 16 => [SMALL; 4],
        Class::Phone | Class::Base => [TALL, SQUARE, TALL, SQUARE_IN_HALVES],
        _ if !is_large => [WIDE, TALL, TALL, SQUARE_IN_HALVES],
        _ if k < 2 * m.max(n) => [SQUARE, SQUARE, SQUARE_IN_HALVES, SQUARE_IN_HALVES],
        _ => [SQUARE, SQUARE, TALL, WIDE],
    };
    match (problem.input == Float::F32, is_nt) {
        (true, true) => f32_nt,
        (true, false) => f32_other,
        (false, true) => half_nt,
        (false, false) => half_other,
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Name {
    Shader(KernelName),
    Library(Library),
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shader(name) => name.fmt(f),
            Self::Library(library) => f.write_str(library.name()),
        }
    }
}

#[derive(Debug)]
pub(super) enum Config {
    Shader(Box<Plan>),
    Library(Box<LibraryCall>),
}

impl Description {
    /// The cost model's time, adjusted for what is known of the matrix units.
    fn plan_seconds(&self, plan: &Plan, problem: &Problem, model: &CostModel) -> f64 {
        let (hardware, method) = (&self.hardware(), plan.program.method);
        let seconds = model.seconds(hardware, plan);
        let may_use_matrix_units =
            self.has_matrix_units() && problem.precision != Precision::Strict;
        if !may_use_matrix_units || !matches!(method, Method::Tile(_)) {
            return seconds;
        }
        let seconds = seconds * if method.uses_matrix_units() { 1.0 } else { PLAIN_TILE_SLOWDOWN };
        let oriented = if is_col_major(problem.c) { &problem.transposed() } else { problem };
        let usual = Method::Tile(usual_tile(oriented, self.class()));
        if plan.split.is_some() || method == usual {
            return seconds;
        }
        let usual = hardware.unsplit_plan(usual, problem).map(|it| model.seconds(hardware, &it));
        seconds.max(BEHIND_THE_USUAL_TILE * usual.unwrap_or(0.0))
    }

    /// The time of the arithmetic and of one trip through memory. The cores must all have a tile.
    fn tensor_units_seconds(&self, problem: &Problem) -> f64 {
        let Hardware { core, cores, cycles_per_second, .. } = self.hardware();
        let [rows, cols] = [problem.m(), problem.n()].map(|len| len.div_ceil(TENSOR_TILE));
        let terms = waves(rows * cols, cores) as f64 * (TENSOR_TILE.pow(2) * problem.k()) as f64;
        let arithmetic = terms / (core.lanes as f64 * TENSOR_UNITS_SPEED_UP);
        (arithmetic + problem.bytes() / (core.bytes_per_cycle * cores as f64)) / cycles_per_second
    }
}

impl Catalogue for Description {
    type Kernel = Name;
    type Config = Config;
    type Constants = CostModel;

    fn kernels(&self) -> impl Iterator<Item = Name> {
        let shaders = Vec::from_iter(self.hardware().kernels().map(Name::Shader));
        let libraries = Library::ALL.into_iter().filter(|library| library.is_supported_by(self));
        shaders.into_iter().chain(libraries.map(Name::Library))
    }

    fn configs(&self, kernel: Name, problem: &Problem) -> impl IntoIterator<Item = Config> {
        match kernel {
            _ if !self.can_count(problem.k()) => Vec::new(),
            Name::Shader(name) => self
                .hardware()
                .configs(name, problem)
                .into_iter()
                .map(|plan| Config::Shader(Box::new(plan)))
                .collect(),
            Name::Library(library) => {
                let call = LibraryCall::new(library, problem, self);
                Vec::from_iter(call.map(|call| Config::Library(Box::new(call))))
            }
        }
    }

    fn seconds(&self, config: &Config, problem: &Problem, model: &CostModel) -> f64 {
        match config {
            Config::Shader(plan) => self.plan_seconds(plan, problem, model),
            Config::Library(call) if call.uses_tensor_units(self) => {
                self.tensor_units_seconds(problem) + call.host_seconds()
            }
            Config::Library(call) => {
                let plans = rank(&self.hardware(), problem).into_iter();
                let own = plans.map(|it| self.plan_seconds(&it.config, problem, model));
                BEHIND_OUR_BEST * own.reduce(f64::min).unwrap_or(0.0) + call.host_seconds()
            }
        }
    }

    fn workspace_bytes(&self, config: &Config, problem: &Problem) -> usize {
        match config {
            Config::Shader(plan) => self.hardware().workspace_bytes(plan, problem),
            Config::Library(call) => call.workspace_bytes(),
        }
    }

    fn sum_order(&self, config: &Config, problem: &Problem) -> SumOrder {
        match config {
            Config::Shader(plan) => self.hardware().sum_order(plan, problem),
            Config::Library(_) => SumOrder::sequential("Apple's library, in an unknown order"),
        }
    }

    fn is_invariant(&self, config: &Config, problem: &Problem) -> bool {
        matches!(config, Config::Shader(plan) if self.hardware().is_invariant(plan, problem))
    }
}
