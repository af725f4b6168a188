//! The relative error on values of one sign, where the tensor cores' truncation never cancels.
//! A split product must not be worse there than SGEMM.

/// The terms that tensor cores may sum before an f32 addition takes over, the fastest first.
pub(crate) const TERMS: [u32; 3] = [64, 32, 16];

/// What truncation and the last rounding cost with each, as measured on an H100.
const TRUNCATION: [f64; 3] = [1.9e-7, 0.92e-7, 0.58e-7];

/// Of `additions` in f32, which are shared among `parts` of k that are added last.
fn rounding(additions: f64, parts: f64) -> f64 {
    const ONE_ADDITION: f64 = 1.33e-8;
    ONE_ADDITION * (additions / (parts * parts) + parts - 1.0).sqrt()
}

/// `terms` is one of [`TERMS`].
pub(crate) fn expected_error(k: usize, terms: u32, parts: usize) -> f64 {
    let truncation = TRUNCATION[(TERMS[0] / terms).ilog2() as usize];
    truncation.hypot(rounding(k as f64 / f64::from(terms), parts as f64))
}

/// The least to expect of an SGEMM whose C is `[m, n, matrices]`. With too few tiles to fill the GPU
/// evenly it splits k, which averages its roundings. The limits enclose what cuBLAS 13.1 does on an
/// H100.
pub(crate) fn sgemm_error(k: usize, [m, n, matrices]: [usize; 3], multiprocessors: usize) -> f64 {
    const TILE: f64 = 128.0;
    let [k, m, n, matrices] = [k, m, n, matrices].map(|size| size as f64);
    let tiles = m * n * matrices / (TILE * TILE);
    let waves = tiles / multiprocessors as f64;
    // A multiprocessor takes two tiles at a time.
    let turns = (m / TILE).ceil() * (n / TILE).ceil() * matrices / (2 * multiprocessors) as f64;
    let is_even = turns >= 0.95 * turns.ceil();
    let (most_waves, least_error) = match (waves, k) {
        (..=1.5, _) => (36.0, 0.85e-7),
        (_, 8192.0..) => (36.0, 1.05e-7),
        _ => (if is_even { 20.0 } else { 36.0 }, 1.45e-7),
    };
    // From here on, adding the parts costs more than they save.
    let best_parts = (2.0 * k).cbrt();
    let parts = (k / tiles.max(128.0)).min(most_waves / waves).min(best_parts).max(1.0);
    rounding(k, parts).max(least_error)
}
