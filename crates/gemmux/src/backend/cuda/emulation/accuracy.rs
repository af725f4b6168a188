//! The accuracy rule, which limits the promotion interval and sets the least split of k.
//!
//! Every interval and every split keeps the promised worst-case bound, so the rule is about typical
//! error: [`expected_error`] must be within [`error_budget`], which is never above the error of a
//! plain f32 FMA sum. Errors here are relative and root-mean-square, on values of one sign. That is
//! the hard case, because the tensor cores' truncation never cancels in it. The tests check both
//! models against a simulation of the arithmetic.

/// The elements of k that tensor cores may sum before a promotion, the fastest first.
pub(super) const PROMOTION_INTERVALS: [u32; 3] = [64, 32, 16];

/// The error from truncation and the last rounding at each interval, as measured on an H100.
const TRUNCATION: [f64; 3] = [1.9e-7, 0.92e-7, 0.58e-7];

/// The error of `additions` in f32, shared among `parts` of k that are added last.
///
/// Roundings are independent, so their variances add. Each is uniform within half a unit in the last
/// place of a running sum that grows evenly, which averages to about `2^-24 / sqrt(21)` of the total.
/// A part's roundings are smaller in proportion to the part.
pub(super) fn rounding(additions: f64, parts: f64) -> f64 {
    const ONE_ADDITION: f64 = 1.33e-8;
    ONE_ADDITION * (additions / (parts * parts) + parts - 1.0).sqrt()
}

/// The error of an emulated product. `interval` is one of [`PROMOTION_INTERVALS`]. Each part is summed
/// in `runs`, which have their own sums.
pub(crate) fn expected_error(k: usize, interval: u32, parts: usize, runs: usize) -> f64 {
    let truncation = TRUNCATION[(PROMOTION_INTERVALS[0] / interval).ilog2() as usize];
    let (parts, additions) = (parts as f64, k as f64 / f64::from(interval));
    let in_parts = rounding(additions / parts, runs as f64) / parts.sqrt();
    truncation.hypot(in_parts).hypot(rounding(0.0, parts))
}

/// The runs of a part's promotions with the least [`rounding`].
pub(super) fn best_runs(part_len: usize, interval: u32) -> usize {
    (2.0 * part_len as f64 / f64::from(interval)).cbrt().round().max(1.0) as usize
}

/// The most error that an emulated product may have, where C is `[m, n, matrices]`.
///
/// The requirement is `rounding(k, 1)`, the error of a plain FMA sum. But an FMA kernel that has
/// too few tiles splits k to fill the GPU, which also makes it more accurate. So the budget is
/// lowered to the error of such a kernel, with 128x128 tiles and generous split-K.
///
/// The limits on that split, and the floors, are a chosen margin: docs/precision.md says how they
/// were set. The requirement holds whatever their values.
pub(super) fn error_budget(k: usize, [m, n, matrices]: [usize; 3], multiprocessors: usize) -> f64 {
    const TILE: f64 = 128.0;
    let [k, m, n, matrices] = [k, m, n, matrices].map(|size| size as f64);
    let tiles = m * n * matrices / (TILE * TILE);
    let tiles_per_sm = tiles / multiprocessors as f64;
    // Two tiles share a multiprocessor. If the last wave is nearly full, split-K has less to gain.
    let waves = (m / TILE).ceil() * (n / TILE).ceil() * matrices / (2 * multiprocessors) as f64;
    let is_balanced = waves >= 0.95 * waves.ceil();
    // The floors stop the budget short of f32's own rounding, 0.6e-7, which would take many parts
    // to approach. They are lower where split-K is cheap: with a GPU that is not full, or a long k.
    let (max_parts_per_sm, floor) = match (tiles_per_sm, k) {
        (..=1.5, _) => (36.0, 0.85e-7),
        (_, 8192.0..) => (36.0, 1.05e-7),
        _ => (if is_balanced { 20.0 } else { 36.0 }, 1.45e-7),
    };
    // A part is at least one tile long, and longer where C has many tiles.
    let parts = (k / tiles.max(TILE)).min(max_parts_per_sm / tiles_per_sm);
    // `rounding(k, parts)` has its minimum here.
    let best_parts = (2.0 * k).cbrt();
    rounding(k, parts.min(best_parts).max(1.0)).max(floor).min(rounding(k, 1.0))
}
