//! The order of summation that each kernel states is the one that it uses.

use std::collections::HashMap;

use gemmux::{Gemm, ViewMut};

use crate::support::{Number, cpu, for_each_type, fractions, matrices};

/// m, n and k of products that several methods run, in one block of `k`, in several and with split-K.
const SHAPES: [[usize; 3]; 8] = [
    [3, 3, 3],
    [37, 2, 4],
    [9, 21, 17],
    [5, 131, 3],
    [2, 7, 203],
    [13, 70, 40],
    [7, 9, 2600],
    [3, 4, 30_002],
];

/// Returns how many kernels were compared with another.
fn compare_kernels<T: Number>([m, n, k]: [usize; 3], layout: u8) -> usize {
    let (device, a, b) = (cpu(), fractions::<T>(m * k, 1), fractions::<T>(k * n, 2));
    let (a, b) =
        (matrices(&a, [1, m, k], layout & 1 != 0), matrices(&b, [1, k, n], layout & 2 != 0));
    let (gemm, mut c) = (Gemm::new(a, b).on(&device), vec![T::of(0.0); m * n]);
    let kernels = gemm.plan(matrices(&c, [1, m, n], false)).unwrap().candidates();
    let mut results = HashMap::new();
    for kernel in &kernels {
        let mut view = ViewMut::new(&mut c, [1, m, n]).unwrap();
        let plan = gemm.clone().kernel(kernel).plan(&view).unwrap();
        plan.run(a, b, &mut view).unwrap();
        let order =
            plan.to_string().split_once("sums by ").expect("a plan states its order").1.to_owned();
        let set = kernel.split('_').next();
        let (other, expected) = results.entry((set, order)).or_insert((kernel, c.clone()));
        assert!(c == *expected, "{plan} differs from {other}");
    }
    kernels.len() - results.len()
}

fn equal_orders_give_equal_bits<T: Number>() {
    let layouts = |shape| (0..4).map(move |layout| compare_kernels::<T>(shape, layout));
    assert!(SHAPES.into_iter().flat_map(layouts).sum::<usize>() > SHAPES.len());
}

#[test]
fn kernels_of_one_instruction_set_with_equal_orders_give_equal_bits() {
    for_each_type!(equal_orders_give_equal_bits());
}

/// Redoes the sums of every kernel that states sequential FMAs, with blocks or split-K or neither.
#[test]
fn the_stated_blocks_and_parts_are_the_real_ones() {
    let device = cpu();
    let shapes = SHAPES.into_iter().chain([[1, 1101, 301], [8, 700, 401]]);
    for [m, n, k] in shapes {
        let (a, b) = (fractions::<f32>(m * k, 1), fractions::<f32>(k * n, 2));
        let gemm =
            Gemm::new(matrices(&a, [1, m, k], false), matrices(&b, [1, k, n], false)).on(&device);
        let like = gemm.compute().unwrap();
        for kernel in gemm.plan(&like).unwrap().candidates() {
            let gemm = gemm.clone().kernel(&kernel);
            let plan = gemm.plan(&like).unwrap().to_string();
            if !plan.contains("sums by fma") || plan.contains("lanes") {
                continue;
            }
            let len = |before| {
                plan.split_once(before)
                    .map_or(k, |it| it.1.split(' ').next().unwrap().parse().unwrap())
            };
            let (block_len, part_len) = (len("blocks of "), len("parts of "));
            let terms = Vec::from_iter((0..k).map(|it| (a[it], b[it * n + n - 1])));
            let block =
                |terms: &[(f32, f32)]| terms.iter().fold(0.0, |sum, (x, y)| x.mul_add(*y, sum));
            let part = |terms: &[(f32, f32)]| terms.chunks(block_len).map(block).sum::<f32>();
            let expected = terms.chunks(part_len).map(part).sum::<f32>();
            assert_eq!(gemm.compute().unwrap().as_slice().unwrap()[n - 1], expected, "{plan}");
        }
    }
}
