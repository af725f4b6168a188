//! The loop nest on described machines, with far more threads than there are cores.

use std::sync::LazyLock;

use gemmux_microkernels::InstructionSet;

use super::{Blocked, Loops, Product, Products, Slabs, Work};
use crate::backend::cpu::Cores;
use crate::backend::cpu::machine::Machine;
use crate::backend::cpu::topology::Topology;
use crate::backend::{Address, Operands};
use crate::format::Float;
use crate::problem::{Batch, BatchAxis, Problem, Rest, Triangle, Triangular};

/// Returns C, and whether slabs were shared. A is stored by columns if it is to be packed.
fn multiply(
    topology: fn() -> &'static Topology,
    threads: usize,
    ([batch, m, n, k], packs_a, beta): ([usize; 4], bool, f64),
    triangle: Option<Triangular>,
) -> (Vec<f32>, bool) {
    let mut random = fastrand::Rng::with_seed(21);
    let [a, b, mut c] = [m * k, k * n, m * n]
        .map(|len| Vec::from_iter((0..batch * len).map(|_| random.f32() - 0.5)));
    let mut problem = Problem { triangle, ..Problem::plain(Float::F32, [m, n, k]) };
    if packs_a {
        problem.a = Problem::plain(Float::F32, [k, n, m]).a.transposed();
    }
    let [a_step, b_step, c_step] = [m * k, k * n, m * n].map(|len| len as isize);
    problem.batch =
        Batch::new([BatchAxis { len: batch, a: a_step, b: b_step, c: c_step, bias: 0 }]);
    let cores = Cores {
        sets: InstructionSet::available(0),
        machine: Machine { topology, ..Machine::detect() },
    };
    let context = cores.context(cores.sets[0], &problem);
    let [a, b, to] = [a.as_ptr().cast_mut(), b.as_ptr().cast_mut(), c.as_mut_ptr()]
        .map(|it| Address::Host(it.cast()));
    let product =
        Product::new(&problem, &Operands::plain(a, b, to).scaled(2.0, beta), context.kernels);
    let products = &Products::new(product, &problem.batch);
    let mut nest = Blocked::packed(products, context);
    // On some processors, the cost model would read such an A in place.
    nest.packs_a |= packs_a;
    let work = Work { products, threads, cycles: 1e10, context };
    let shares = Slabs::new(&nest, &work).is_some();
    // SAFETY: the vectors hold the operands.
    unsafe { nest.run(&work) }.unwrap();
    (c, shares)
}

#[test]
fn every_topology_gives_the_bits_of_one_thread() {
    static MACHINES: LazyLock<[Topology; 3]> = LazyLock::new(|| {
        [&[8; 24][..], &[8, 8, 4, 1], &[64]].map(|cores| Topology::described(cores, 16))
    });
    let machines: [(fn() -> _, _); 3] =
        [(|| &MACHINES[0], 192), (|| &MACHINES[1], 19), (|| &MACHINES[2], 64)];
    // Their slabs cut k, keep it whole for beta, cut the rows and the columns, and serve a batch.
    for case in [
        ([1, 1301, 1303, 1100], true, 0.0),
        ([1, 1301, 1303, 1100], false, 0.0),
        ([1, 703, 1409, 2100], true, 0.5),
        ([1, 9001, 1100, 90], true, 0.5),
        ([3, 517, 1200, 300], true, 0.0),
    ] {
        let (alone, _) = multiply(machines[0].0, 1, case, None);
        for (topology, threads) in machines {
            let (found, shares) = multiply(topology, threads, case, None);
            assert!(found == alone, "{case:?} on {threads} threads");
            assert!(
                shares || !case.1 || threads == 192,
                "{case:?} on {threads} threads shares nothing"
            );
        }
    }
}

#[test]
fn a_triangle_is_right_where_the_first_domain_gets_no_thread() {
    static CONTAINER: LazyLock<Topology> = LazyLock::new(|| Topology::described(&[1, 8, 8], 16));
    let triangle = Triangular::new(Triangle::Lower, Rest::Kept, false);
    let on = |threads| {
        multiply(|| &CONTAINER, threads, ([1, 2100, 2100, 600], true, 0.0), Some(triangle))
    };
    // The threads go first, because one thread would leave the right slab in the workspace.
    let ((found, shares), (alone, _)) = (on(16), on(1));
    assert!(shares && found == alone);
}
