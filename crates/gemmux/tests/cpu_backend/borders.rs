//! Operands that touch an unreadable page, so that a stray access ends the test with a signal.

use std::{ptr, slice};

use gemmux::{Activation, Gemm, ViewMut};

use crate::support::{
    Number, cpu, exact_product, for_each_type, integers, is_rounding_of, matrices,
    product_of_integers,
};

/// A multiple of every system's page size.
const PAGE: usize = 64 << 10;
const USABLE_BYTES: usize = 640 * PAGE;

/// Usable memory between two unreadable pages.
struct Fenced(*mut u8);

impl Fenced {
    fn new() -> Self {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the mapping is new, and the middle of it is made usable.
        unsafe {
            let start =
                libc::mmap(ptr::null_mut(), USABLE_BYTES + 2 * PAGE, libc::PROT_NONE, flags, -1, 0);
            assert_ne!(start, libc::MAP_FAILED);
            let usable = start.byte_add(PAGE);
            assert_eq!(libc::mprotect(usable, USABLE_BYTES, libc::PROT_READ | libc::PROT_WRITE), 0);
            Self(usable.cast())
        }
    }

    /// A copy that touches the page after it, or else the page before it.
    fn holding<T: Number>(&mut self, data: &[T], at_end: bool) -> &mut [T] {
        // SAFETY: the usable bytes are mapped, aligned and borrowed exclusively.
        let all =
            unsafe { slice::from_raw_parts_mut(self.0.cast(), USABLE_BYTES / size_of::<T>()) };
        let start = if at_end { all.len() - data.len() } else { 0 };
        all[start..][..data.len()].copy_from_slice(data);
        &mut all[start..][..data.len()]
    }
}

impl Drop for Fenced {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows it any more.
        unsafe { libc::munmap(self.0.sub(PAGE).cast(), USABLE_BYTES + 2 * PAGE) };
    }
}

/// Batch, m, n and k: each a little off the lanes and the tiles, and together reaching every method.
const SHAPES: [[usize; 4]; 15] = [
    [1, 1, 1, 1],
    [7, 2, 2, 2],
    [3, 3, 3, 3],
    [9, 1, 2, 1],
    [1, 23, 3, 3],
    [1, 9, 2, 4],
    [2, 5, 7, 9],
    [1, 1, 67, 35],
    [1, 3, 13, 70],
    [1, 15, 17, 18],
    [1, 9, 47, 31],
    [1, 13, 65, 6],
    [1, 50, 5, 33],
    [1, 7, 9, 531],
    [1, 2, 3, 10_001],
];

/// B is far larger than any level 2 cache. k is cut into parts with and without a rest.
const AXPY_SHAPES: [[usize; 4]; 5] = [
    [1, 1, 1101, 1024],
    [1, 2, 1040, 1037],
    [1, 1, 250_003, 5],
    [1, 5, 2103, 2061],
    [1, 2, 261, 16_411],
];

/// B exceeds half of any level 2 cache, and meets one to a few micro-panels of A.
const FEW_ROW_SHAPES: [[usize; 4]; 4] =
    [[1, 3, 1003, 601], [1, 13, 333, 1801], [1, 29, 701, 803], [1, 2, 131, 4603]];

/// 16-bit batches in several groups and a rest, with whole vectors of B and without.
const GROUPED_SHAPES: [[usize; 4]; 5] =
    [[101, 4, 4, 4], [37, 3, 5, 2], [11, 9, 16, 7], [5, 13, 19, 3], [3, 7, 32, 17]];

fn stay_inside<T: Number>(shapes: &[[usize; 4]], variants: &[u8], method: &str) {
    let (device, mut memory) = (cpu(), [(); 4].map(|()| Fenced::new()));
    for &[batch, m, n, k] in shapes {
        let mut products = [const { None }; 4];
        for &variant in variants {
            let [a_by_columns, b_by_columns, has_epilogue] =
                [1, 2, 4].map(|bit| variant & bit != 0);
            let [a, b, c, bias] = &mut memory;
            let at_end = variant != 3 && variant != 4;
            let a = matrices(
                a.holding(&integers::<T>(batch * m * k, 1), at_end),
                [batch, m, k],
                a_by_columns,
            );
            let b = matrices(
                b.holding(&integers::<T>(batch * k * n, 2), at_end),
                [batch, k, n],
                b_by_columns,
            );
            let bias = &*bias.holding(&integers::<T>(n, 3), at_end);
            let product = || product_of_integers([batch, m, n, k], [a_by_columns, b_by_columns]);
            let mut exact = products[usize::from(variant % 4)].get_or_insert_with(product).clone();
            let mut gemm = Gemm::new(a, b).on(&device);
            if has_epilogue {
                gemm = gemm.beta(2.0).bias(bias).activation(Activation::Relu);
                for (x, bias) in exact.iter_mut().zip(bias.iter().cycle()) {
                    *x = (*x + 2.0 + bias.value()).max(0.0);
                }
            }
            let ones = vec![T::of(1.0); exact.len()];
            let mut kernels =
                gemm.plan(matrices(&ones, [batch, m, n], false)).unwrap().candidates();
            kernels.retain(|kernel| kernel.ends_with(method));
            assert!(!kernels.is_empty());
            for kernel in kernels {
                let c = c.holding(&ones, at_end);
                gemm.clone()
                    .kernel(&kernel)
                    .write_to(ViewMut::new(c, [batch, m, n]).unwrap())
                    .unwrap();
                assert!(
                    is_rounding_of(c, &exact),
                    "{kernel}, {} {batch}x{m}x{n}x{k}, {variant}",
                    T::DTYPE
                );
            }
        }
    }
}

#[test]
fn no_kernel_reaches_past_its_operands() {
    for_each_type!(stay_inside(&SHAPES, &[0, 1, 2, 3, 4, 5, 6, 7], ""));
}

#[test]
fn the_axpy_kernel_reads_a_large_matrix_to_its_ends() {
    for_each_type!(stay_inside(&AXPY_SHAPES, &[0, 4], "stream"));
}

#[test]
fn few_rows_read_a_matrix_in_place_to_its_ends() {
    for_each_type!(stay_inside(&FEW_ROW_SHAPES, &[0, 4], "stream"));
    let shapes = [[1, 1, 1031, 1101], [1, 2, 1030, 1055], [1, 5, 3001, 91], [1, 11, 2503, 101]];
    for_each_type!(stay_inside(&shapes, &[2], "dot"));
}

#[test]
fn small_batches_are_multiplied_in_groups_to_their_ends() {
    for_each_type!(stay_inside(&GROUPED_SHAPES, &[0, 1, 4, 5], "direct"));
}

#[test]
fn batches_beyond_the_caches_are_multiplied_to_their_ends() {
    stay_inside::<f32>(&[[40_009, 5, 7, 6], [7_001, 17, 13, 9]], &[0, 1], "direct");
    stay_inside::<f64>(&[[60_013, 3, 3, 3], [3_001, 19, 11, 10]], &[0, 1], "direct");
}

/// Whole vectors reach into the rows that follow, however few those are.
#[test]
fn overlapping_vectors_stop_at_the_last_row() {
    let shapes: Vec<_> =
        (1..40).flat_map(|len| [[1, len, 1, 2], [len, 1, 1, 1], [1, len, 2, 1]]).collect();
    for_each_type!(stay_inside(&shapes, &[0], "shuffle"));
    for_each_type!(stay_inside(&[[1, 67, 3, 3], [41, 2, 2, 2], [1, 35, 1, 4]], &[0, 2], ""));
}

#[test]
fn wide_tiles_cover_every_width() {
    let shapes: Vec<_> =
        (1..=3).flat_map(|m| (9..140).step_by(5).map(move |n| [1, m, n, 5])).collect();
    for_each_type!(stay_inside(&shapes, &[0, 4], ""));
}

/// The widths move the rows of C through every alignment. The last two take several runs.
#[test]
fn thin_products_are_stored_row_after_row_to_their_ends() {
    let widths = (9..150).step_by(7).chain([1031, 4099]);
    let shapes: Vec<_> = widths.flat_map(|n| (1..=4).map(move |k| [1, 4, n, k])).collect();
    for_each_type!(stay_inside(&shapes, &[0, 1, 3], ""));
}

#[test]
fn one_tile_is_summed_in_short_blocks_to_its_ends() {
    let shapes = [[1, 1, 1, 64], [3, 2, 2, 79], [1, 1, 7, 1000], [2, 1, 13, 1931], [1, 2, 3, 2051]];
    for_each_type!(stay_inside(&shapes, &[0, 1, 4, 5], "stream"));
}

fn write_columns_inside<T: Number>() {
    let (device, mut memory) = (cpu(), Fenced::new());
    for [m, n, k] in [[2, 3, 5], [16, 32, 3], [19, 37, 9], [53, 7, 70]] {
        let (a, b) = (integers::<T>(m * k, 1), integers::<T>(k * n, 2));
        for by_columns in [false, true] {
            let (a, b) = (matrices(&a, [1, m, k], by_columns), matrices(&b, [1, k, n], false));
            let exact: Vec<_> = exact_product(b.t(), a.t()).iter().map(|x| -2.0 * x).collect();
            let (gemm, ones) = (Gemm::new(a, b).alpha(-2.0).on(&device), vec![T::of(1.0); m * n]);
            for kernel in gemm.plan(matrices(&ones, [1, m, n], true)).unwrap().candidates() {
                let c = memory.holding(&ones, true);
                gemm.clone()
                    .kernel(&kernel)
                    .write_to(ViewMut::new(c, [1, n, m]).unwrap().t())
                    .unwrap();
                assert!(is_rounding_of(c, &exact), "{kernel}, {} {m}x{n}x{k}", T::DTYPE);
            }
        }
    }
}

#[test]
fn a_result_by_columns_is_written_to_its_ends() {
    for_each_type!(write_columns_inside());
}

fn pack_inside<T: Number>() {
    let mut memory = Fenced::new();
    for (by_columns, at_end) in [(false, false), (false, true), (true, false), (true, true)] {
        let (row, data) = (integers::<T>(67, 1), integers::<T>(67 * 131, 2));
        let b = matrices(memory.holding(&data, at_end), [1, 67, 131], by_columns);
        let packed = cpu().pack(b.index(0, 0).unwrap()).unwrap();
        let c = gemmux::matmul(&row, &packed).unwrap().to_vec().unwrap();
        assert!(is_rounding_of(&c, &exact_product(matrices(&row, [1, 1, 67], false), b)));
    }
}

#[test]
fn packing_weights_stays_inside_them() {
    for_each_type!(pack_inside());
}
