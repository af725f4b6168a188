//! A GPU's [`Catalogue`]: its kernels, their legal programs for a product, and their predicted times.

mod constants;
mod cost;
mod families;
mod invariance;
mod quantised;
#[cfg(test)]
mod tests;
mod warp_specialised;

pub(super) use constants::Constants;
pub(super) use cost::Estimate;

use self::families::{families, grouped_families, quantised_families};
use super::emulation;
use super::gpu::Gpu;
use super::kernels::pipelined::Unit;
use super::kernels::quantised::{Method, Stage};
use super::kernels::{Major, Raster, Spec, wgmma};
use super::plan::{Family, Launch, Panel, Product, Program};
use super::ptx::Target;
use crate::backend::SumOrder;
use crate::backend::gpu::GridBatch;
use crate::backend::ranking::{Catalogue, CostConstants, rank};
use crate::format::Float;
use crate::problem::{Grouped, GroupedAxis, Groups, Precision, Problem, Role};

/// Groups of this mean length leave about a tenth of their clusters' blocks without rows.
const MIN_ROWS_FOR_CLUSTERS: usize = 1024;

/// The longest m, n or k. Kernels count in 32 bits, though their offsets have 64.
pub(super) const MAX_AXIS_LEN: usize = Raster::MAX_ITEMS;

/// The arithmetic of the kernels for quantised weights, for steps of 1, 2, 4 and 8 units.
const MMA_STEPS: [&str; 4] =
    ["mma, steps of 32", "mma, steps of 64", "mma, steps of 128", "mma, steps of 256"];
const FMA_STEPS: [&str; 4] =
    ["fma, steps of 32", "fma, steps of 64", "fma, steps of 128", "fma, steps of 256"];

/// The lanes of `wgmma` are the blocks of a cluster, and each takes one run of its stages.
const WGMMA_STEPS: [&str; 2] = ["wgmma, a run of steps of 64", "wgmma, a run of steps of 128"];

/// The model is too kind to two plain products in the place of a gate, by about this factor.
const GATE_MARGIN: f64 = 1.1;

/// The catalogue of one GPU's kernels.
#[derive(Clone, Copy)]
pub(super) struct CudaCatalogue {
    gpu: Gpu,
    /// The workspace that one product may use.
    workspace_bytes: usize,
    /// A catalogue for [`Grouped`] products has their groups, and whether they are gated.
    grouped: Option<(Option<Groups>, bool)>,
}

impl CudaCatalogue {
    pub fn new(gpu: Gpu) -> Self {
        Self { gpu, workspace_bytes: gpu.max_workspace_bytes(), grouped: None }
    }

    /// The same kernels with another limit on their workspace.
    pub fn within(self, workspace_bytes: usize) -> Self {
        Self { workspace_bytes, ..self }
    }

    /// The catalogue in which this product's own problem stands for all of it.
    pub fn for_grouped(self, grouped: &Grouped) -> Self {
        // Such a product can't be cut into panels, and an invariant one has no other kernel.
        let is_unlimited = grouped.problem.is_invariant;
        let workspace_bytes =
            if is_unlimited { self.gpu.memory_bytes } else { self.workspace_bytes };
        Self { grouped: Some((grouped.groups, grouped.is_gated)), workspace_bytes, ..self }
    }

    pub fn is_for_grouped(&self) -> bool {
        self.grouped.is_some()
    }

    /// Whether a dense gated product is predicted to be faster as two plain ones, whose sums go
    /// through memory to a third pass. Only those can split k, or emulate f32.
    pub fn prefers_two_products(&self, grouped: &Grouped) -> bool {
        let (problem, c) = (&grouped.problem, Constants::FITTED);
        if grouped.groups.is_some() || problem.is_invariant {
            return false;
        }
        let best = |kernels: Self| rank(&kernels, problem).first().map(|it| it.seconds);
        let bytes = (problem.m() * problem.n()) as f64 * 3.0 * problem.accumulator_bytes() as f64;
        let pass = c.repack_start / self.gpu.cycles_per_second + bytes / self.gpu.bytes_per_second;
        let both = best(*self).zip(best(self.for_grouped(grouped)));
        both.is_some_and(|(plain, own)| GATE_MARGIN * (2.0 * plain + pass) < own)
    }
}

impl Catalogue for CudaCatalogue {
    type Kernel = Family;
    type Config = Program;
    type Constants = Constants;

    fn kernels(&self) -> impl Iterator<Item = Family> {
        let modes =
            Float::ALL.iter().flat_map(|it| Precision::ALL.iter().map(move |mode| (it, mode)));
        let lists = [families, quantised_families].into_iter();
        lists.flat_map(move |list| {
            modes.clone().flat_map(move |(&input, &precision)| list(&self.gpu, input, precision))
        })
    }

    fn kernels_for(&self, problem: &Problem) -> impl Iterator<Item = Family> {
        let fits = problem.m().max(problem.n()).max(problem.k()) <= MAX_AXIS_LEN;
        if let Some((groups, is_gated)) = self.grouped {
            let is_readable = match problem.quantised {
                [None, None] => problem.is_native(Role::B) && problem.is_native(Role::Bias),
                // The gate and `up` may differ in their order of columns.
                [_, b] => {
                    quantised::is_readable(problem)
                        && !b.is_some_and(|it| is_gated && it.layout.is_permuted)
                }
            };
            // A row that is out of range reads the first, so there must be one.
            let has_rows = groups
                .and_then(|it| it.gather)
                .is_none_or(|it| (1..=MAX_AXIS_LEN).contains(&it.limit));
            return match fits && has_rows && is_readable && problem.is_native(Role::A) {
                true => grouped_families(&self.gpu, problem, is_gated).into_iter(),
                false => Vec::new().into_iter(),
            };
        }
        let families = match problem.quantised {
            [None, None] if fits => families(&self.gpu, problem.input, problem.precision),
            _ if fits && quantised::is_readable(problem) => {
                quantised_families(&self.gpu, problem.input, problem.precision)
            }
            _ => Vec::new(),
        };
        families.into_iter()
    }

    /// A family is tried with either operand first, and with several splits of k.
    fn configs(&self, family: Family, problem: &Problem) -> impl IntoIterator<Item = Program> {
        let (grid, gpu) = (GridBatch::new(&problem.batch), &self.gpu);
        let products = match self.grouped {
            Some((groups, is_gated)) => [Some(Product::grouped(problem, groups, is_gated)), None],
            None => {
                let product = Product::new(problem, [grid.inner, grid.outer]);
                [Some(product), product.outer.is_none().then(|| product.transposed())]
            }
        };
        let mut programs = Vec::new();
        for product in products.iter().flatten().filter(|it| suits(family, it, gpu)) {
            let plan = |parts| Program::new(gpu, product, family, parts, self.workspace_bytes);
            programs.extend(splits_to_try(family, product, gpu).into_iter().filter_map(plan));
        }
        programs
    }

    fn is_invariant(&self, program: &Program, _: &Problem) -> bool {
        let Panel { product, family, parts, .. } = &program.panels[0];
        *parts == 1 && invariance::keeps_order(*family, product, &self.gpu)
    }

    fn seconds(&self, program: &Program, problem: &Problem, constants: &Constants) -> f64 {
        let (gpu, grouping) = (&self.gpu, program.panels[0].product.grouping());
        let price = |launch: &Launch| Estimate { launch, gpu, constants }.cycles();
        let cycles = program.launches.iter().map(|launch| {
            if grouping.is_plain() || launch.spec.prepares() {
                return price(launch);
            }
            price(&launch.as_expected(program.family().tile().0[0], grouping))
        });
        let risk = if program.family().is_emulated() { emulation::RISK } else { 1.0 };
        // The program covers two batch axes, and runs again for each index of the others.
        let runs = problem.batch.len() / program.panels[0].product.whole_c[2];
        risk * cycles.sum::<f64>() / gpu.cycles_per_second * runs as f64
    }

    /// `wgmma` was measured to beat `mma` on the operands that suit both, except on a few plain rows. For a
    /// gate of a few rows its narrowest tile was best, because the blocks then end together. Long groups
    /// need clusters, which save the power that limits the clock, and short ones leave them half empty.
    fn tier(&self, family: Family, _: &Program, problem: &Problem) -> u8 {
        let has_wgmma =
            self.gpu.target() == Target::Sm90a && matches!(problem.input, Float::F16 | Float::Bf16);
        let groups = match (family, self.grouped) {
            // Later GPUs have Turing's kernels only so that they can be checked there.
            (Family::Pipelined(Unit::TuringMma, _), _) if self.gpu.target() > Target::Sm75 => {
                return 3;
            }
            _ if !has_wgmma => return 0,
            (Family::Pipelined(Unit::Mma, shape), None) => {
                return (shape.tile[0] > 16 || problem.m().min(problem.n()) > 16).into();
            }
            (_, None) => return 0,
            (_, Some((groups, _))) => groups,
        };
        let streams_rows =
            groups.is_none() && problem.m() <= 32 && !problem.b.has_contiguous_rows();
        let rows = groups.filter(|it| it.axis == GroupedAxis::Rows);
        let wants_cluster = rows.map(|it| problem.m() / it.count >= MIN_ROWS_FOR_CLUSTERS);
        match family {
            Family::Pipelined(Unit::Mma, _) => 2,
            Family::Wgmma(_, shape) if streams_rows => 2 * u8::from(shape.cols > 32),
            Family::Wgmma(_, shape) => (wants_cluster == Some(shape.cluster_size() == 1)).into(),
            Family::Pipelined(..) => (wants_cluster == Some(true)).into(),
            Family::Direct(_) | Family::Quantised(_) => 0,
        }
    }

    fn workspace_bytes(&self, program: &Program, _: &Problem) -> usize {
        program.workspace_bytes
    }

    fn sum_order(&self, program: &Program, problem: &Problem) -> SumOrder {
        let main =
            program.launches.iter().find(|it| !it.spec.prepares()).expect("a product multiplies");
        let (arithmetic, lanes, block_len) = match (main.spec, problem.input) {
            (Spec::Wgmma(spec), _) => {
                let arithmetic = match spec.method {
                    wgmma::Method::Plain(Float::F32) => "wgmma, tf32",
                    wgmma::Method::Plain(_) if spec.shape.slices > 1 => "wgmma, 64 terms a turn",
                    wgmma::Method::Plain(_) => "wgmma",
                    wgmma::Method::Emulated => "wgmma, 3 x f16",
                    wgmma::Method::Fused => "wgmma, 3 x f16, in runs",
                    wgmma::Method::F64Mma(_) => "mma, f64, permuted",
                };
                let block_len = spec.promotion_interval.map(|it| it as usize);
                (arithmetic, spec.shape.slices as usize, block_len)
            }
            (Spec::Pipelined(spec), input) => match spec.unit {
                Unit::Fma | Unit::RepackedFma => ("fma", 1, None),
                Unit::EmulatedMma => ("mma, 3 x f16", 1, Some(16)),
                Unit::WideMma => ("mma, f64", 1, None),
                Unit::TuringMma => ("mma, steps of 8", 1, None),
                Unit::Mma if input == Float::F32 => ("mma, tf32", 1, None),
                Unit::Mma | Unit::RaggedMma => ("mma", 1, None),
            },
            (Spec::Direct(spec), _) => {
                // Each member of a team takes a whole vector of consecutive terms in its turn.
                let names =
                    ["fma", "fma, 2 terms a turn", "fma, 4 terms a turn", "fma, 8 terms a turn"];
                let run = if spec.shape.team > 1 { spec.k_run() } else { 1 };
                (names[run.ilog2() as usize], spec.shape.team as usize, None)
            }
            (Spec::Quantised(spec), _) => {
                // The warps take steps in turn. With FMAs, four lanes share each step too.
                let (steps, warps) = (spec.units().ilog2() as usize, spec.shape.warps as usize);
                match spec.shape.method {
                    Method::Fma => (FMA_STEPS[steps], 4 * warps, None),
                    Method::Mma => (MMA_STEPS[steps], warps, None),
                    Method::Wgmma => {
                        let block_len = spec.promotes().then(|| Stage(spec).k() as usize);
                        (WGMMA_STEPS[steps - 1], spec.shape.cluster as usize, block_len)
                    }
                }
            }
            (
                Spec::Repack(_)
                | Spec::Split(_)
                | Spec::Combine(_)
                | Spec::Convert(_)
                | Spec::Gather(_)
                | Spec::Untile(_)
                | Spec::Dequantise(_),
                _,
            ) => {
                unreachable!("they only copy")
            }
        };
        let part_len = (main.parts.count > 1).then_some(main.parts.len);
        let part_lanes = program.panels[0].choices.reduction_team.unwrap_or(1) as usize;
        SumOrder { arithmetic, lanes, block_len, part_len, part_lanes }
    }
}

/// Whether the product is in the regime that the family is for. Every product suits some family.
fn suits(family: Family, product: &Product, gpu: &Gpu) -> bool {
    let ([m, n], k, ([rows, cols], _)) = (product.mn(), product.k(), family.tile());
    let is_aligned = || (0..2).all(|it| product.operands[it].has_vectors(product.major_of(it)));
    let tiles = || m.div_ceil(rows) * n.div_ceil(cols) * product.batch_len();
    match family {
        Family::Direct(_) | Family::Pipelined(Unit::Fma | Unit::RepackedFma, _)
            if product.outer.is_some() =>
        {
            false
        }
        Family::Quantised(shape) => {
            // Only the smallest tile of each method may be half empty.
            let is_in_regime = match shape.method {
                Method::Fma => m <= 4 * rows && (rows == 1 || 2 * m > rows),
                Method::Mma => m <= 4 * rows && (rows == 8 || 2 * m > rows),
                Method::Wgmma => {
                    (m <= 4 * rows || rows > 64) && (rows == 16 || 2 * m > rows || product.is_gated)
                }
            };
            // Clusters, and the largest blocks, are for products with too few tiles to fill the GPU.
            let is_needed = match (shape.cluster, shape.slices()) {
                (2.., _) => tiles() < 3 * family.slots(gpu),
                (_, 16..) => tiles() <= family.slots(gpu),
                _ => true,
            };
            // A group may have any part of the rows, and an invariant product has few kernels.
            let has_size = match product.groups {
                _ if product.is_invariant => true,
                Some(_) => rows <= 16 || 4 * m > rows,
                None => is_in_regime && is_needed,
            };
            let has_plain_rows =
                (product.formats[0], product.quantised[0]) == (product.input().dtype(), None);
            let takes_types = match (has_plain_rows, shape.method) {
                (true, Method::Wgmma) => product.input() != Float::F32,
                (true, Method::Mma | Method::Fma) => true,
                (false, method) => method == Method::Wgmma && product.coded().is_some(),
            };
            product.quantised[1].is_some() && has_size && takes_types
        }
        Family::Pipelined(Unit::Fma, _) if k == 0 => !product.grouping().is_plain(),
        Family::Direct(shape) if shape.team == 1 => k <= 16 || m.max(n) <= 32,
        _ if k == 0 => false,
        // Slices are for products with too few tiles to fill the GPU.
        Family::Wgmma(_, shape) if shape.slices > 1 && tiles() > family.slots(gpu) => false,
        Family::Pipelined(Unit::RaggedMma, _) if is_aligned() => false,
        Family::Pipelined(Unit::RepackedFma, _)
            if product.operands.iter().all(|it| it.has_vectors(Major::Mn)) =>
        {
            false
        }
        Family::Direct(shape) => {
            let major = if shape.interleaved == 1 { Major::K } else { Major::Mn };
            m <= 4 * rows && 4 * m > rows && product.operands[1].major() == major
        }
        // A large tile should be a quarter full, and a narrow one should not be needed many times.
        _ if !product.grouping().is_plain() => {
            (rows <= 64 || 4 * m > rows) && (cols <= 128 || 8 * n > cols)
        }
        _ => [(m, rows), (n, cols)]
            .into_iter()
            .all(|(len, tile)| (tile <= 64 || 4 * len > tile) && (tile >= 32 || len <= 4 * tile)),
    }
}

/// The numbers of parts to price. k is split only if there are too few tiles to keep the GPU evenly
/// busy, or if the emulation's accuracy needs it.
fn splits_to_try(family: Family, product: &Product, gpu: &Gpu) -> Vec<usize> {
    if product.is_invariant || !product.grouping().is_plain() {
        return vec![1];
    }
    let ([m, n], ([rows, cols], tile_k)) = (product.mn(), family.tile());
    let (tiles, slots) =
        (m.div_ceil(rows) * n.div_ceil(cols) * product.batch_len(), family.slots(gpu));
    let max_parts = if tiles < 3 * slots { (product.k() / tile_k.max(64)).max(1) } else { 1 };
    let filling = [slots / 4, slots / 2, slots, 2 * slots].map(|slots| slots / tiles);
    let for_speed = [1, 2, 3, 4].into_iter().chain(filling).map(|parts| parts.clamp(1, max_parts));
    let mut splits =
        Vec::from_iter(for_speed.chain(emulation::accurate_splits(family, product, gpu)));
    splits.sort_unstable();
    splits.dedup();
    splits
}
