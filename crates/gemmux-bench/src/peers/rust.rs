//! faer, gemm and matrixmultiply.

use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::traits::ComplexField;
use gemmux::{Complex32, Complex64, DType, Element};

use crate::fixtures::host::HostFixture;
use crate::input::settings::Settings;
use crate::measure::compare::Candidate;

#[rustfmt::skip]
type MatrixMultiply<T> = unsafe fn(
    usize, usize, usize, T, *const T, isize, isize, *const T, isize, isize, T, *mut T, isize, isize,
);

/// The fixture must hold one of BLAS's four types. None of these crates can be limited to AVX2.
pub fn candidates<'a>(fixture: &'a HostFixture, settings: &Settings) -> Vec<Candidate<'a>> {
    let all = match fixture.dtype {
        DType::C128 => calls::<Complex64>(fixture, None),
        DType::C64 => calls::<Complex32>(fixture, None),
        DType::F64 => calls::<f64>(fixture, Some(matrixmultiply::dgemm)),
        _ => calls::<f32>(fixture, Some(matrixmultiply::sgemm)),
    };
    all.into_iter().filter(|candidate| !settings.avx2 && settings.wants(&candidate.name)).collect()
}

fn looped<'a, T>(
    name: &str,
    fixture: &'a HostFixture,
    multiply: impl Fn((*const T, *const T, *mut T)) + 'a,
) -> Candidate<'a> {
    Candidate::new(name.into(), fixture, move |_| {
        (0..fixture.shape.batch).for_each(|index| multiply(fixture.pointers(index)));
        Ok(())
    })
}

#[rustfmt::skip]
fn calls<T: Element + ComplexField>(
    fixture: &HostFixture,
    matrixmultiply: Option<MatrixMultiply<T>>,
) -> Vec<Candidate<'_>> {
    let shape = &fixture.shape;
    let (m, n, k) = (shape.m, shape.n, shape.k);
    let [[a_row, a_col], [b_row, b_col], [c_row, c_col]] =
        [shape.a(), shape.b(), shape.c()].map(|matrix| matrix.strides().map(|step| step as isize));
    let (one, zero) = (T::one_impl(), T::zero_impl());
    let (faer_threads, gemm_threads) = match fixture.threads {
        1 => (faer::Par::Seq, gemm::Parallelism::None),
        threads => (faer::Par::rayon(threads), gemm::Parallelism::Rayon(threads)),
    };
    let (replace, whole) = (faer::Accum::Replace, BlockStructure::Rectangular);
    // SAFETY: the fixture holds operands of these sizes and strides at its pointers.
    unsafe {
        let in_faer = move |(a, b, c): (*const T, *const T, *mut T)| (
            faer::MatRef::from_raw_parts(a, m, k, a_row, a_col),
            faer::MatRef::from_raw_parts(b, k, n, b_row, b_col),
            faer::MatMut::from_raw_parts_mut(c, m, n, c_row, c_col),
        );
        if shape.is_syrk {
            return vec![looped("faer", fixture, move |pointers| {
                let ((a, b, c), lower) = (in_faer(pointers), BlockStructure::TriangularLower);
                triangular::matmul(c, lower, replace, a, whole, b, whole, one, faer_threads);
            })];
        }
        let mut candidates = vec![
            looped("faer", fixture, move |pointers| {
                let (a, b, c) = in_faer(pointers);
                faer::linalg::matmul::matmul(c, replace, a, b, one, faer_threads);
            }),
            looped("gemm", fixture, move |(a, b, c)| {
                gemm::gemm(
                    m, n, k, c, c_col, c_row, false, a, a_col, a_row, b, b_col, b_row,
                    zero, one, false, false, false, gemm_threads,
                );
            }),
        ];
        candidates.extend(matrixmultiply.map(|multiply| looped("matrixmultiply", fixture, move |(a, b, c)| {
            multiply(m, k, n, one, a, a_row, a_col, b, b_row, b_col, zero, c, c_row, c_col);
        })));
        candidates
    }
}
