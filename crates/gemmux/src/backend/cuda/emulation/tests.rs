//! The split, the tensor core's truncating sums and the guard in plain Rust, to test them without a GPU.

use fastrand::Rng;
use half::f16;

use super::accuracy::{PROMOTION_INTERVALS, error_budget, expected_error, rounding};
use super::record::*;
use super::{LOW_SCALE, MIN_K};

/// The k of one instruction.
const SLICE: usize = 16;

/// The k of one stage of a fused kernel.
const STAGE: usize = 64;

struct SplitRow {
    high: Vec<f16>,
    low: Vec<f16>,
    /// The exponent under which each stage was split, and the row's own.
    exponents: Vec<u32>,
    exponent: u32,
    status: u32,
}

fn power_of_two(biased_exponent: u32) -> f32 {
    f32::from_bits(biased_exponent << 23)
}

/// A fused kernel knows only the values up to each stage's end.
fn split(row: &[f32], is_fused: bool) -> SplitRow {
    let largest_of =
        |values: &[f32]| values.iter().map(|value| value.abs().to_bits()).max().unwrap();
    let exponent_of = |values| (largest_of(values) >> 23).saturating_sub(EXPONENT_OFFSET);
    let (largest, exponent) = (largest_of(row), exponent_of(row));
    let follow = |so_far: &mut u32, stage| {
        *so_far = exponent_of(stage).max(*so_far);
        Some(if is_fused { *so_far } else { exponent })
    };
    let exponents = Vec::from_iter(row.chunks(STAGE).scan(0, follow));
    let scaled =
        |value: f32, exponent: u32| value * power_of_two(LARGEST_SCALE_EXPONENT - exponent);
    let underflows = |value: f32, exponent| {
        value != 0.0 && scaled(value, exponent).abs() < UNDERFLOW_THRESHOLD as f32
    };
    let values = || (0..row.len()).map(|index| (row[index], exponents[index / STAGE]));
    // The kernel counts at least this many.
    let underflowed = values().filter(|&(value, exponent)| underflows(value, exponent)).count()
        as u32
        + u32::from(is_fused && row.iter().any(|&value| underflows(value, exponent)));
    let selects =
        row.iter().filter(|&&value| value != 0.0).count() == 1 && largest.trailing_zeros() >= 23;
    let is_special = selects
        || largest > f32::MAX.to_bits()
        || (underflowed > 0 && exponent >= INTEGER_UNDERFLOW_EXPONENT);
    let planes = values().map(|(value, exponent)| {
        let (value, high) = (scaled(value, exponent), f16::from_f32(scaled(value, exponent)));
        (high, f16::from_f32((value - high.to_f32()) * LOW_SCALE as f32))
    });
    let (high, low) = planes.unzip();
    let status = if is_special { ALWAYS_FALLS_BACK } else { u32::from(largest > 0) + underflowed };
    SplitRow { high, low, exponents, exponent, status }
}

/// One instruction, as Fasi, Higham, Mikaitis and Pranesh (2021) measured tensor cores: the exact
/// products and the sum are cut to a grid below the largest exponent, added, and cut to 24 bits.
fn tensor_core(sum: f32, a: &[f16], b: &[f16]) -> f32 {
    let exponent = |value: f64| (value.abs().to_bits() >> 52) as i32 - 1023;
    let cut = |value: f64, unit: i32| (value / 2f64.powi(unit)).trunc() * 2f64.powi(unit);
    // Subnormal inputs are not normalised first.
    let stored_exponent = |value: &f16| exponent(value.to_f64()).max(-14);
    let products = || a.iter().zip(b).filter(|(a, b)| a.to_f64() * b.to_f64() != 0.0);
    let exponents = products().map(|(a, b)| stored_exponent(a) + stored_exponent(b));
    let unit = exponents.fold(exponent(sum.into()).max(-200), i32::max) - 25;
    let total = products().map(|(a, b)| cut(a.to_f64() * b.to_f64(), unit)).sum::<f64>()
        + cut(sum.into(), unit);
    cut(total, exponent(total).max(-200) - 23) as f32
}

/// Uses the longest promotion interval that the accuracy rule may allow, which truncates the most. With
/// `runs`, the kernel is fused.
fn trusted_product(a: &[f32], b: &[f32], runs: Option<usize>) -> Option<f32> {
    let is_allowed = |&it: &u32| expected_error(a.len(), it, 1, 1) <= rounding(a.len() as f64, 1.0);
    product_summing(
        (PROMOTION_INTERVALS.into_iter().find(is_allowed).unwrap() as usize, runs),
        a,
        b,
    )
}

/// One element of an emulated product, unless the guard leaves it to the fallback.
fn product_summing((interval, runs): (usize, Option<usize>), a: &[f32], b: &[f32]) -> Option<f32> {
    let (k, a, b) = (a.len(), split(a, runs.is_some()), split(b, false));
    let run_len = k.div_ceil(STAGE * runs.unwrap_or(1)) * STAGE;
    let ([mut total, mut sum, mut cross], mut exponent) = ([0.0; 3], 0);
    for step in (0..k).step_by(interval) {
        let factor =
            power_of_two((127 + exponent as i32 - a.exponents[step / STAGE] as i32).max(0) as u32);
        ([total, sum, cross], exponent) =
            ([total, sum, cross].map(|it| it * factor), a.exponents[step / STAGE]);
        if step % run_len == 0 {
            total += std::mem::take(&mut sum);
        }
        let mut main = 0.0;
        for start in (step..k.min(step + interval)).step_by(SLICE) {
            let slice = start..k.min(start + SLICE);
            main = tensor_core(main, &a.high[slice.clone()], &b.high[slice.clone()]);
            cross = tensor_core(cross, &a.low[slice.clone()], &b.high[slice.clone()]);
            cross = tensor_core(cross, &a.high[slice.clone()], &b.low[slice]);
        }
        sum += main;
    }
    let sum = cross.mul_add(LOW_SCALE.recip() as f32, total + sum);
    let threshold = |row: &SplitRow| match row.status {
        0 => f32::MIN,
        ALWAYS_FALLS_BACK.. => f32::INFINITY,
        status => (status - 1) as f32 * MIN_SUM_PER_UNDERFLOW as f32 / k as f32,
    };
    let half =
        |a: &SplitRow, b: &SplitRow| power_of_two(a.exponent.div_ceil(2) + b.exponent / 2 + 1);
    let unscaled = sum * half(&a, &b) * half(&b, &a);
    let witness = cross / ((k as u32 + CROSS_SUM_EXTRA_K) as f32 * CROSS_SUM_FACTOR as f32);
    let is_large = |value: f32| value.abs() >= threshold(&a) + threshold(&b);
    (is_large(sum) || is_large(witness)).then_some(unscaled)
}

fn exact(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

type Draw = fn(&mut Rng, usize) -> f32;

fn seeded() -> Rng {
    Rng::with_seed(7)
}

fn uniform(random: &mut Rng, _: usize) -> f32 {
    random.f32()
}

fn normal(random: &mut Rng, _: usize) -> f32 {
    (0..12).map(|_| random.f64() - 0.5).sum::<f64>() as f32
}

fn row(random: &mut Rng, k: usize, draw: Draw) -> Vec<f32> {
    (0..k).map(|index| draw(random, index)).collect()
}

/// The share of `count` products that the guard trusts. Each of those must keep half of the bound.
/// Every other one is fused.
fn trusted_share(k: usize, count: usize, [draw_a, draw_b]: [Draw; 2]) -> f64 {
    let random = &mut seeded();
    let is_trusted = |&turn: &usize| {
        let (a, b) = (row(random, k, draw_a), row(random, k, draw_b));
        let Some(product) = trusted_product(&a, &b, (turn % 2 == 1).then_some(3)) else {
            return false;
        };
        let magnitudes: f64 =
            a.iter().zip(&b).map(|(&a, &b)| (f64::from(a) * f64::from(b)).abs()).sum();
        let bound = (k + 8) as f64 * f64::from(f32::EPSILON) / 2.0 * magnitudes
            + f64::from(f32::from_bits(1));
        let error = (f64::from(product) - exact(&a, &b)).abs();
        assert!(error <= bound, "an error of {error:e} is above {bound:e}");
        true
    };
    (0..count).filter(is_trusted).count() as f64 / count as f64
}

#[test]
fn ordinary_data_keeps_the_bound_and_the_tensor_cores() {
    let outliers: Draw =
        |random, index| normal(random, index) * if index % 199 == 0 { 1e4 } else { 1.0 };
    let softmax: Draw = |random, index| (8.0 * normal(random, index) - 30.0).exp();
    let mostly_zeros: Draw =
        |random, index| if random.u32(..20) == 0 { normal(random, index) } else { 0.0 };
    let tiny: Draw = |random, index| normal(random, index) * 1e-30;
    let huge: Draw = |random, index| normal(random, index) * 1e30;
    let largest: Draw = |random, index| uniform(random, index) * f32::MAX;
    let subnormal: Draw = |random, _| f32::from_bits(random.u32(..1 << 23));
    let pairs: [[Draw; 2]; 9] = [
        [normal, normal],
        [uniform, uniform],
        [outliers, outliers],
        [softmax, normal],
        [mostly_zeros, mostly_zeros],
        [tiny, huge],
        [tiny, tiny],
        [largest, tiny],
        [subnormal, huge],
    ];
    for (pair, k) in pairs.into_iter().flat_map(|pair| [(pair, MIN_K), (pair, 1000)]) {
        assert_eq!(trusted_share(k, 100, pair), 1.0);
    }
    assert_eq!(trusted_share(1 << 20, 1, [uniform, uniform]), 1.0);
}

#[test]
fn small_values_that_meet_large_ones_keep_the_bound_or_fall_back() {
    let falling: Draw = |random, index| normal(random, index) * 0.5f32.powi(index as i32 % 61);
    let rising: Draw = |random, index| normal(random, index) * 0.5f32.powi(60 - index as i32 % 61);
    assert_eq!(trusted_share(512, 100, [falling, rising]), 0.0);
    // These are around the threshold: A's large value meets a zero, and underflowed ones make the
    // whole sum.
    let underflowed: Draw =
        |random, index| if index == 0 { 1.0 } else { uniform(random, index) * 0.5f32.powi(36) };
    let with_a_gap: Draw = |random, index| if index == 0 { 0.0 } else { normal(random, index) };
    let underflowed_but_one: Draw = |random, index| match index {
        0 => 1.0,
        1 => 0.5f32.powi(random.i32(18..30)),
        _ => uniform(random, index) * 0.5f32.powi(30),
    };
    assert_eq!(trusted_share(MIN_K, 100, [underflowed, with_a_gap]), 0.0);
    assert!((0.05..0.95).contains(&trusted_share(MIN_K, 500, [underflowed_but_one, with_a_gap])));
}

#[test]
fn a_scale_that_follows_the_row_keeps_the_bound_or_falls_back() {
    let growing: Draw = |random, index| normal(random, index) * 2f32.powi(index as i32 / 40 - 20);
    let late_giant: Draw =
        |random, index| if index == 900 { 1e8 } else { normal(random, index) * 1e-36 };
    let with_a_gap: Draw = |random, index| if index == 900 { 0.0 } else { normal(random, index) };
    assert_eq!(trusted_share(1000, 100, [growing, normal]), 1.0);
    assert_eq!(trusted_share(1000, 100, [late_giant, normal]), 1.0);
    assert_eq!(trusted_share(1000, 100, [late_giant, with_a_gap]), 0.0);
}

#[test]
fn a_sum_that_cancels_beside_an_underflow_keeps_the_tensor_cores() {
    let random = &mut seeded();
    for _ in 0..50 {
        let (mut a, mut b) = (row(random, 1024, normal), row(random, 1024, normal));
        (a[0], a[1], a[2], b[0]) = (2e4, 1e-9, 1.0, 0.0);
        (a[3], b[3], b[2]) = (0.0, 2e4, 0.0);
        (a[5], b[5], a[6], b[6]) = (1.7, 9e3, 9e3, normal(random, 0));
        b[2] = -exact(&a, &b) as f32;
        let product = trusted_product(&a, &b, None).expect("the cross sum vouches for it");
        assert!(product.abs() < 0.02 && (f64::from(product) - exact(&a, &b)).abs() < 0.01);
    }
}

#[test]
fn selections_and_non_finite_rows_fall_back() {
    let one_hot: Draw = |_, index| f32::from(index == 5);
    let zeros: Draw = |_, _| 0.0;
    let infinite: Draw =
        |random, index| if index == 9 { f32::INFINITY } else { normal(random, index) };
    let nan: Draw = |random, index| if index == 9 { f32::NAN } else { normal(random, index) };
    for special in [one_hot, infinite, nan] {
        for pair in [[special, normal], [normal, special], [zeros, special]] {
            assert_eq!(trusted_share(MIN_K, 3, pair), 0.0);
        }
    }
}

#[test]
fn integer_products_are_exact() {
    let random = &mut seeded();
    for bits in (0..=14).flat_map(|bits| [bits; 20]) {
        let mut integers = |bits: u32| -> Vec<_> {
            (0..MIN_K).map(|_| random.i32(-(1 << bits)..=1 << bits) as f32).collect()
        };
        let (mut a, mut b) = (integers(bits), integers(14 - bits));
        for interval in PROMOTION_INTERVALS {
            assert_eq!(
                product_summing((interval as usize, None), &a, &b).map(f64::from),
                Some(exact(&a, &b))
            );
        }
        // A huge value that meets a zero pushes the others far down their row's range.
        (a[0], b[0]) = (2f32.powi(random.i32(14..70)), 0.0);
        assert!(
            trusted_product(&a, &b, None).is_none_or(|product| f64::from(product) == exact(&a, &b))
        );
    }
}

#[test]
fn the_error_is_below_that_of_multiply_adds() {
    let random = &mut seeded();
    for (draw, k) in
        [normal as Draw, uniform].into_iter().flat_map(|draw| [(draw, MIN_K), (draw, 4096)])
    {
        let (mut ours, mut theirs) = (0.0, 0.0);
        for _ in 0..300 {
            let (a, b) = (row(random, k, draw), row(random, k, draw));
            let in_order = a.iter().zip(&b).fold(0.0, |sum, (a, &b)| a.mul_add(b, sum));
            ours += (f64::from(trusted_product(&a, &b, None).unwrap()) - exact(&a, &b)).powi(2);
            theirs += (f64::from(in_order) - exact(&a, &b)).powi(2);
        }
        assert!(ours < theirs, "at k = {k}: {ours:e} against {theirs:e}");
    }
}

#[test]
fn the_expected_error_is_that_of_the_arithmetic() {
    let random = &mut seeded();
    for (k, parts, runs) in
        [(256, 1, None), (2048, 1, None), (8192, 4, None), (8192, 1, Some(8)), (8192, 2, Some(4))]
    {
        for interval in PROMOTION_INTERVALS {
            let relative_error = |_| {
                let (a, b) = (row(random, k, uniform), row(random, k, uniform));
                let part = |(a, b)| product_summing((interval as usize, runs), a, b).unwrap();
                let sum: f32 = a.chunks(k / parts).zip(b.chunks(k / parts)).map(part).sum();
                f64::from(sum) / exact(&a, &b) - 1.0
            };
            let squares: f64 = (0..200).map(relative_error).map(|error| error * error).sum();
            let ratio =
                (squares / 200.0).sqrt() / expected_error(k, interval, parts, runs.unwrap_or(1));
            assert!((0.8..1.2).contains(&ratio), "{ratio} at k = {k}, an interval of {interval}");
        }
    }
}

#[test]
fn the_rounding_model_is_that_of_an_fma_sum() {
    let random = &mut seeded();
    for (k, parts) in [(MIN_K, 1), (4096, 1), (4096, 4), (4096, 16)] {
        let relative_error = |_| {
            let (a, b) = (row(random, k, uniform), row(random, k, uniform));
            let part = |(a, b): (&[f32], &[f32])| {
                a.iter().zip(b).fold(0.0, |sum, (a, &b)| a.mul_add(b, sum))
            };
            let sum: f32 = a.chunks(k / parts).zip(b.chunks(k / parts)).map(part).sum();
            f64::from(sum) / exact(&a, &b) - 1.0
        };
        let squares: f64 = (0..200).map(relative_error).map(|error| error * error).sum();
        let ratio = (squares / 200.0).sqrt() / rounding(k as f64, parts as f64);
        assert!((0.8..1.2).contains(&ratio), "{ratio} at k = {k} in {parts} parts");
    }
}

#[test]
fn the_budget_is_never_above_the_error_of_a_plain_fma_sum() {
    let random = &mut seeded();
    for _ in 0..10_000 {
        let [m, n, matrices, k] = [20, 20, 10, 28].map(|bits| {
            let end = 1 << random.u32(..=bits);
            random.usize(1..=end)
        });
        let (k, multiprocessors) = (MIN_K - 1 + k, random.usize(1..200));
        let budget = error_budget(k, [m, n, matrices], multiprocessors);
        assert!(budget <= rounding(k as f64, 1.0), "{matrices} times {m}x{n}x{k}");
    }
}
