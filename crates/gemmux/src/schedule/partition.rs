//! Splitting one product over several devices, so that they finish together.

use crate::backend::Backend;
use crate::problem::{N_AXIS, Problem, Role, Space};
use crate::rewrite::even_len;
use crate::tensor::{AXES, Region};

/// The devices of a list share an invariant product as if it had this many rows.
const NOMINAL_ROWS: usize = 1024;

/// A device's time for a share `s` of a product is about `fixed + s * per_whole`. The fixed part is
/// mostly the upload of the operand that all devices need.
#[derive(Clone, Copy)]
pub(super) struct ShareCost {
    fixed: f64,
    per_whole: f64,
}

impl ShareCost {
    /// Fits the line to the times for the whole product and for half of it.
    pub fn new(whole: f64, half: f64) -> Self {
        let fixed = (2.0 * half - whole).clamp(0.0, 0.9 * whole);
        Self { fixed, per_whole: (whole - fixed).max(f64::MIN_POSITIVE.sqrt()) }
    }

    /// The cost of an invariant product's columns, in which its rows and tuning have no part.
    pub fn of_columns(device: &dyn Backend, problem: &Problem) -> Self {
        let nominal = Problem::plain(problem.input, [NOMINAL_ROWS, problem.n(), problem.k()]);
        let whole = device.candidates(&nominal).first().map_or(1.0, |best| best.seconds);
        Self::new(whole, whole / 2.0)
    }
}

/// A product, and the axis of its result along which it is split.
pub(super) struct Partition {
    whole: Region,
    axis: usize,
}

impl Partition {
    /// Takes the axis that leaves the least for all devices to read, among those long enough for
    /// fair shares: usually the batch, or else the longer of rows and columns. An invariant product
    /// is split by columns, so that every row meets the same devices.
    pub fn new(problem: &Problem, devices: usize) -> Self {
        let space = Space::of(problem);
        let shared_len = |axis| -> usize {
            let roles = [Role::A, Role::B].into_iter().filter(|&role| !space.varies(role, axis));
            roles.map(|role| space.len(role)).sum()
        };
        let coarseness = |axis: usize| (16 * devices).saturating_sub(space.lens[axis]);
        let axes = (N_AXIS..if problem.is_invariant { N_AXIS + 1 } else { AXES }).rev();
        let axis = axes.min_by_key(|&axis| (coarseness(axis), shared_len(axis))).unwrap_or(N_AXIS);
        Self { whole: space.region(), axis }
    }

    fn range(&self, start: usize, end: usize) -> Region {
        let mut region = self.whole;
        (region.starts[self.axis], region.lens[self.axis]) = (start, end - start);
        region
    }

    pub fn half(&self) -> Region {
        self.range(0, self.whole.lens[self.axis].div_ceil(2))
    }

    /// Regions of one size for devices that are alike, so that all choose the same kernel. The last
    /// may overlap the one before, so each region is paired with the part of it that its device
    /// delivers.
    pub fn equal_regions(&self, devices: usize) -> impl Iterator<Item = (Region, Region)> {
        let mut lens = self.whole.lens;
        lens[self.axis] = even_len(lens[self.axis], devices);
        self.whole.pieces(lens).map(move |piece| {
            let region = piece.extended_back(&lens);
            let starts = std::array::from_fn(|axis| piece.starts[axis] - region.starts[axis]);
            (region, Region { starts, ..piece })
        })
    }

    /// A region for each device, sized so that all finish together. A device gets `None` only if
    /// the axis has fewer indices than there are devices.
    pub fn regions(&self, costs: &[ShareCost]) -> Vec<Option<Region>> {
        let len = self.whole.lens[self.axis];
        let unit = [16, 4].into_iter().find(|unit| len >= 16 * unit * costs.len()).unwrap_or(1);
        let speed: f64 = costs.iter().map(|cost| 1.0 / cost.per_whole).sum();
        let lost: f64 = costs.iter().map(|cost| cost.fixed / cost.per_whole).sum();
        let share =
            |cost: &ShareCost| (((1.0 + lost) / speed - cost.fixed) / cost.per_whole).max(0.0);
        let (units, total) = (len.div_ceil(unit), costs.iter().map(share).sum::<f64>());
        let (mut given, mut cumulative) = (0, 0.0);
        let region = |(index, cost)| {
            cumulative += share(cost) / total;
            let others = costs.len() - 1 - index;
            let fair =
                if others == 0 { units } else { (cumulative * units as f64).round() as usize };
            let end = fair.min(units.saturating_sub(others)).max(given + 1).min(units);
            let start = std::mem::replace(&mut given, end);
            (start < end).then(|| self.range(start * unit, (end * unit).min(len)))
        };
        costs.iter().enumerate().map(region).collect()
    }
}
