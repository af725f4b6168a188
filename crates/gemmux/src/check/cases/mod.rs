//! The cases, in named groups.

mod builder;
mod formats;
pub(super) mod grouped;
mod known;
mod numerics;
mod quantised;
mod random;
mod regimes;

use std::collections::HashMap;

use gemmux_quantised::{Encoding, WeightFormat};

use crate::backend::fixture::Case;
use crate::format::{DType, Float};

/// One of [`Encoding::examples`]: a format, its encoding, and whether its columns are permuted.
pub(super) type Example = (WeightFormat, Encoding, bool);

/// Products of thousands of tiles.
pub(super) const LARGE: &str = "large";
/// Operands and outputs of over 2^31 elements.
pub(super) const HUGE: &str = "huge";
/// The random cases that the caller adds.
pub(super) const EXTRA: &str = "extra";

/// Operands that are decoded, or that differ in format.
const FORMATS: &str = "formats";
/// Quantised weights.
pub(super) const QUANTISED: &str = "quantised";
/// As `FORMATS`, with so little workspace that the operands are converted in several panels.
pub(super) const PANELS: &str = "panels";
pub(super) const PANEL_BUDGET_BYTES: usize = 32 << 10;

/// Copies of other cases that ask for invariance, which has kernels and orders of its own.
const INVARIANT_ACCURACY: &str = "invariant-accuracy";
const CASES_PER_INVARIANT_COPY: usize = 29;

/// Numbers the cases of each group as they come.
#[derive(Default)]
struct Suite {
    cases: Vec<Case>,
    counts: HashMap<&'static str, usize>,
}

impl Suite {
    fn add(&mut self, group: &'static str, case: Case) {
        let count = self.counts.entry(group).or_default();
        let options = case.options.resolved_for(case.c.dtype);
        self.cases.push(Case { group, number: *count, options, ..case });
        *count += 1;
    }
}

/// Every case, and `extra` random ones whose inputs have these types. Except for the extra ones, a
/// case has the same name and data on every device.
pub(super) fn all(dtypes: &[DType], extra: usize) -> Vec<Case> {
    let mut suite = Suite::default();
    for &float in Float::ALL {
        let dtype = float.dtype();
        known::add(&mut suite, dtype);
        regimes::add(&mut suite, dtype);
        numerics::add(&mut suite, float);
        random::add(&mut suite, dtype);
    }
    formats::add(&mut suite);
    quantised::add(&mut suite);
    let usual = suite.cases.iter().filter(|case| ![LARGE, HUGE, PANELS].contains(&case.group));
    for mut case in Vec::from_iter(usual.step_by(CASES_PER_INVARIANT_COPY).cloned()) {
        case.options.is_invariant = true;
        suite.add(INVARIANT_ACCURACY, case);
    }
    let floats = Vec::from_iter(dtypes.iter().copied().filter(|dtype| dtype.is_real_float()));
    random::add_extra(&mut suite, &floats, extra);
    suite.cases
}
