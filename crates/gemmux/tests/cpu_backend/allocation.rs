//! What products ask of the allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use gemmux::{ErrorKind, Gemm, View, ViewMut, bf16};

use crate::support::{Number, cpu, for_each_type, integers, matrices};

thread_local! {
    static BYTES_ASKED: Cell<usize> = const { Cell::new(0) };
    static LARGEST_GRANTED: Cell<usize> = const { Cell::new(usize::MAX) };
}

struct Watched;

// SAFETY: it passes everything on to the system's allocator, or fails.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BYTES_ASKED.set(BYTES_ASKED.get().wrapping_add(layout.size()));
        if layout.size() > LARGEST_GRANTED.get() {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watched = Watched;

/// On a new thread, which has no workspace from earlier products.
fn bytes_asked_by(work: impl FnOnce() + Send) -> usize {
    let measure = || {
        let before = BYTES_ASKED.get();
        work();
        BYTES_ASKED.get() - before
    };
    std::thread::scope(|scope| scope.spawn(measure).join().unwrap())
}

fn allocate_nothing<T: Number>() {
    let device = cpu();
    for (side, layout) in
        [4, 16].into_iter().flat_map(|side| (0..4).map(move |layout| (side, layout)))
    {
        let (data, shape) = (integers::<T>(side * side, 1), [1, side, side]);
        let [a, b] = [1, 2].map(|bit| matrices(&data, shape, layout & bit != 0));
        let (gemm, mut c) = (Gemm::new(a, b).on(&device), data.clone());
        let mut c = ViewMut::new(&mut c, shape).unwrap();
        let plan = gemm.plan(&c).unwrap();
        assert_eq!(bytes_asked_by(|| plan.run(a, b, &mut c).unwrap()), 0, "{plan}");
        assert_eq!(bytes_asked_by(|| gemm.write_to(&mut c).unwrap()), 0, "{plan}");
    }
}

#[test]
fn small_products_allocate_nothing() {
    for_each_type!(allocate_nothing());
}

fn allocate_nothing_for_a_batch<T: Number>() {
    let device = cpu();
    for shape @ [batch, side, _] in [[100, 4, 4], [3, 23, 23]] {
        let data = integers::<T>(batch * side * side, 1);
        let (a, mut c) = (matrices(&data, shape, false), data.clone());
        let (gemm, mut c) = (Gemm::new(a, a).on(&device), ViewMut::new(&mut c, shape).unwrap());
        assert_eq!(bytes_asked_by(|| gemm.write_to(&mut c).unwrap()), 0, "{} {shape:?}", T::DTYPE);
    }
}

#[test]
fn small_batches_allocate_nothing() {
    for_each_type!(allocate_nothing_for_a_batch());
}

#[test]
fn the_workspace_does_not_grow_with_the_operands() {
    let (device, one) = (cpu(), [bf16::ONE]);
    let bound = (10 << 20) + gemmux::num_threads() * (8 << 20);
    // Packing a whole operand, or keeping all the sums, would take over 60 MB.
    for [m, n, k] in [[4, 4, 8_000_000], [16, 2100, 8000], [40_000, 24, 800], [16_000, 1024, 2]] {
        let ones = |shape| View::new(&one, [1, 1]).unwrap().broadcast(shape).unwrap();
        let gemm = Gemm::new(ones([m, k]), ones([k, n])).beta(1.0).on(&device);
        let mut c = vec![bf16::ZERO; m * n];
        let bytes =
            bytes_asked_by(|| gemm.write_to(ViewMut::new(&mut c, [m, n]).unwrap()).unwrap());
        assert!(bytes <= bound, "{m}x{n}x{k} took {bytes} bytes");
        assert!(c.iter().all(|&x| x == bf16::from_f32(k as f32)));
    }
}

#[test]
fn exhausted_memory_is_an_error_that_leaves_c_untouched() {
    let (device, data, mut c) = (cpu(), integers::<f32>(200 * 200, 1), vec![7.0_f32; 200 * 200]);
    let a = View::new(&data, [200, 200]).unwrap();
    // Accelerate, which a Mac would take, needs no workspace.
    let gemm = Gemm::new(a, a.t()).on(&device).precision(gemmux::Precision::Strict);
    bytes_asked_by(|| {
        LARGEST_GRANTED.set(8 << 10);
        let product = gemm.write_to(ViewMut::new(&mut c, [200, 200]).unwrap());
        let packing = device.pack(a);
        LARGEST_GRANTED.set(usize::MAX);
        assert_eq!(product.unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(packing.unwrap_err().kind(), ErrorKind::OutOfMemory);
    });
    assert!(c.iter().all(|&x| x == 7.0));
}
