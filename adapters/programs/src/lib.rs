//! The clock that the programs share.

use std::time::Instant;

const ROUNDS: usize = 15;

/// Prints the median time of a step, and its first result, which both builds should agree on.
pub fn time(name: &str, mut step: impl FnMut() -> f32) {
    let result = step();
    let mut seconds = [(); ROUNDS].map(|()| {
        let start = Instant::now();
        std::hint::black_box(step());
        start.elapsed().as_secs_f64()
    });
    seconds.sort_by(f64::total_cmp);
    println!("{name}: {:.3} ms; the result is {result:.4e}", seconds[ROUNDS / 2] * 1e3);
}

/// A value between -0.5 and 0.5 that depends only on its index.
pub fn value(index: usize) -> f32 {
    (index.wrapping_mul(index).wrapping_mul(7919) % 10_007) as f32 / 10_007.0 - 0.5
}
