//! The kernels for products with groups. The host doesn't know the groups' sizes, so it plans as if
//! they were even.

use std::sync::Arc;

use super::{CostModel, MAX_PASSES_OVER_B, Plan, layout_of, tile, weights};
use crate::backend::Candidate;
use crate::backend::ranking::{Catalogue, CostConstants};
use crate::backend::shader::weights::Decoding;
use crate::backend::shader::{Hardware, Method, Program, Units};
use crate::problem::{Batch, BatchAxis, Grouped, GroupedAxis, Groups, Problem, Role};
use crate::sort::sort_few;

/// Each is compiled apart from its plain form, so there are only a few.
const METHODS: [Method; 3] = [tile(128, 128, 8, 8), tile(32, 128, 8, 4), Method::Gemv { rows: 1 }];

/// The table of groups has entries of 32 bits, and several for each row.
const MAX_LEN: usize = 1 << 28;

/// The batch of products that even groups would be.
fn even_groups(problem: &Problem, groups: &Groups) -> Problem {
    let (mut even, stride) = (problem.clone(), groups.stride);
    let axis = match groups.axis {
        GroupedAxis::Rows => {
            let len = groups.count.min(problem.m());
            [even.a.rows, even.c.rows] = [problem.m().div_ceil(len); 2];
            BatchAxis { len, b: stride, ..BatchAxis::SINGLE }
        }
        GroupedAxis::Terms => {
            [even.a.cols, even.b.rows] = [problem.k().div_ceil(groups.count); 2];
            BatchAxis { len: groups.count, c: stride, ..BatchAxis::SINGLE }
        }
    };
    Problem { batch: Batch::new([axis]), ..even }
}

impl Hardware {
    /// The methods that some grouped product may get.
    pub fn grouped_methods(&self) -> impl Iterator<Item = Method> {
        // These are a square tile of matrix units, and those that have a loader for weights.
        let tiles =
            self.matrix_tiles.iter().enumerate().filter(|&(index, &tile)| match tile.units {
                Units::Cooperative(it) => {
                    it.takes_halves() && (tile.m == tile.n || it.decodes_weights(tile))
                }
                Units::Own | Units::Fma => index == 0 || tile.m < tile.n,
            });
        tiles.map(|(_, &tile)| Method::Tile(tile)).chain(METHODS)
    }

    fn grouped_plan(&self, method: Method, problem: &Problem, groups: &Groups) -> Option<Plan> {
        let has_units = self.has_sequential_matrices(problem);
        let is_allowed = match method {
            _ if problem.is_invariant => self.keeps_the_order(method, problem),
            Method::Tile(_) => method.uses_matrix_units() == has_units,
            _ => true,
        };
        let mut one_tile = problem.clone();
        [one_tile.a.rows, one_tile.c.rows] = [method.tile()[0]; 2];
        let reads_b = problem.is_native(Role::B) || weights::suits(method, &one_tile);
        let decoding = problem.quantised[1].map(|it| Decoding::of(it.layout));
        // Each of a group's rows is found by itself, so its vectors go along k.
        let [a, b] = layout_of(problem);
        let method = method.with_layout([a || groups.axis == GroupedAxis::Rows, b]);
        let program = Program { decoding, is_grouped: true, ..self.fit(method, problem.input)? };
        let even = Arc::new(even_groups(problem, groups));
        let lanes = self.lanes(program, &even);
        // Any group may have all the terms.
        let whole = Arc::new(problem.clone());
        let plan = Plan { problem: whole, is_transposed: false, program, lanes, split: None };
        (is_allowed && reads_b).then(|| Plan { problem: even, ..plan.with_blocked_sum_if_long() })
    }

    /// The plans for even groups, the best first, each with its description. A dense gated product
    /// has none, because two plain products have more kernels to choose from.
    pub fn grouped_plans(
        &self,
        Grouped { problem, groups, .. }: &Grouped,
    ) -> Vec<(Plan, Candidate)> {
        let Some(groups) = groups else { return Vec::new() };
        let limits = [groups.gather, groups.scatter].into_iter().flatten().map(|it| it.limit);
        let mut lens = [problem.m(), problem.k(), groups.count].into_iter().chain(limits);
        if !problem.is_native(Role::A)
            || !problem.is_native(Role::Bias)
            || lens.any(|it| it > MAX_LEN)
        {
            return Vec::new();
        }
        let plan = |method| self.grouped_plan(method, problem, groups);
        let mut plans = Vec::from_iter(self.grouped_methods().filter_map(plan));
        // The GEMV kernel reads B again for each row.
        let is_tile = |plan: &Plan| matches!(plan.program.method, Method::Tile(_));
        if plans.iter().any(is_tile) {
            plans.retain(|plan| is_tile(plan) || plan.problem.m() <= MAX_PASSES_OVER_B);
        }
        let described = |plan: Plan| {
            let (name, seconds) = (plan.name(), CostModel::FITTED.seconds(self, &plan));
            let sum_order = self.sum_order(&plan, problem);
            (plan, Candidate { name, seconds, workspace_bytes: 0, sum_order })
        };
        let mut plans = Vec::from_iter(plans.into_iter().map(described));
        sort_few(&mut plans, |one, other| one.1.seconds < other.1.seconds);
        plans
    }
}
