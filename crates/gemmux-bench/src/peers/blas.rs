//! OpenBLAS, MKL and BLIS, through CBLAS.

use std::ffi::{CStr, c_char, c_int};

use anyhow::{Context, Result};
use gemmux::{Complex32, Complex64, DType};

use super::library::Library;
use crate::fixtures::host::HostFixture;
use crate::input::settings::Settings;
use crate::measure::compare::Candidate;
use crate::measure::message::Message;

/// With these variables, idle threads spin for about 2 ms: from call to call, but not into another
/// library's round.
pub const SHORT_SPINS: [(&str, &str); 2] =
    [("OPENBLAS_THREAD_TIMEOUT", "22"), ("KMP_BLOCKTIME", "2")];

pub(super) const ROW_MAJOR: c_int = 101;
const LOWER: c_int = 122;

/// Each peer's file names. MKL makes its symbols global, so it comes after the others are bound:
/// BLIS's CBLAS would call MKL's `sgemm_` instead of its own.
const PEERS: [(&str, &[&str]); 3] = [
    ("openblas", &["libscipy_openblas.so", "libopenblas.so.0", "libopenblas.dylib"]),
    ("blis", &["libblis.so.4", "libblis.so", "libblis.dylib"]),
    ("mkl", &["libmkl_rt.so.3", "libmkl_rt.so.2"]),
];

// `S` is the type of alpha and beta: a real number, or a reference to a complex one.
#[rustfmt::skip]
type Gemm<T, S> = unsafe extern "C" fn(
    c_int, c_int, c_int, c_int, c_int, c_int,
    S, *const T, c_int, *const T, c_int, S, *mut T, c_int,
);
#[rustfmt::skip]
type Gemv<T, S> = unsafe extern "C" fn(
    c_int, c_int, c_int, c_int, S, *const T, c_int, *const T, c_int, S, *mut T, c_int,
);
type Syrk<T, S> =
    unsafe extern "C" fn(c_int, c_int, c_int, c_int, c_int, S, *const T, c_int, S, *mut T, c_int);
#[rustfmt::skip]
type GemmBatchStrided<T, S> = unsafe extern "C" fn(
    c_int, c_int, c_int, c_int, c_int, c_int,
    S, *const T, c_int, c_int, *const T, c_int, c_int, S, *mut T, c_int, c_int, c_int,
);
#[rustfmt::skip]
type GemmBatch<T> = unsafe extern "C" fn(
    c_int, &c_int, &c_int, &c_int, &c_int, &c_int,
    &T, *const *const T, &c_int, *const *const T, &c_int, &T, *const *mut T, &c_int, c_int, &c_int,
);

/// CLBlast numbers its layouts and transpositions as CBLAS does.
pub(super) fn operation(transposed: bool) -> c_int {
    if transposed { 112 } else { 111 }
}

pub struct Blas {
    name: &'static str,
    library: Library,
}

impl Blas {
    /// Loads the wanted libraries, and notes the version or the absence of each.
    pub fn load_all(settings: &Settings) -> Vec<Self> {
        let load = |(name, files)| {
            let blas = Library::open(files).map(|library| Self { name, library });
            Message::Note(match &blas {
                Ok(blas) => format!("{name}: {}", blas.version().unwrap_or("loaded".into())),
                Err(cause) => format!("{name} is missing: {cause}"),
            })
            .send();
            blas.ok()
        };
        PEERS.into_iter().filter(|(name, _)| settings.wants(name)).filter_map(load).collect()
    }

    /// Loads every library that is there.
    pub fn load_installed() -> Vec<Self> {
        let load = |(name, files)| Library::open(files).ok().map(|library| Self { name, library });
        PEERS.into_iter().filter_map(load).collect()
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Computes `y = x * w'` for contiguous rows of `k` terms, with `gemv` if x has only one.
    #[rustfmt::skip]
    pub fn multiply_by_rows(&self, x: &[f32], w: &[f32], y: &mut [f32], k: usize) -> Result<()> {
        let [m, n] = [x.len() / k, w.len() / k];
        assert_eq!(y.len(), m * n);
        let ([m, n, k], [plain, transposed]) = ([m, n, k].map(|it| it as c_int), [false, true].map(operation));
        let (x, w, y) = (x.as_ptr(), w.as_ptr(), y.as_mut_ptr());
        // SAFETY: the types are those of CBLAS with 32-bit integers, and the slices have these sizes.
        unsafe {
            if m == 1 {
                let gemv = self.function::<Gemv<f32, f32>>("cblas_sgemv").context("it has no gemv")?;
                gemv(ROW_MAJOR, plain, n, k, 1.0, w, k, x, 1, 0.0, y, 1);
            } else {
                let gemm = self.function::<Gemm<f32, f32>>("cblas_sgemm").context("it has no gemm")?;
                gemm(ROW_MAJOR, plain, transposed, m, n, k, 1.0, x, k, w, k, 0.0, y, n);
            }
        }
        Ok(())
    }

    /// # Safety
    /// `F` must be the function's pointer type.
    unsafe fn function<F: Copy>(&self, name: &str) -> Option<F> {
        // SciPy's build of OpenBLAS prefixes its symbols.
        let mut names = [name.to_owned(), format!("scipy_{name}")].into_iter();
        // SAFETY: the caller's contract.
        names.find_map(|name| unsafe { self.library.function(&name) }.ok())
    }

    fn version(&self) -> Option<String> {
        type Text = unsafe extern "C" fn() -> *const c_char;
        // SAFETY: the types are those of each library's header, and the texts end in a zero.
        unsafe {
            let text = |text| CStr::from_ptr(text).to_string_lossy().trim().to_owned();
            Some(match self.name {
                "openblas" => text(self.function::<Text>("openblas_get_config")?()),
                "blis" => {
                    let id: unsafe extern "C" fn() -> c_int = self.function("bli_arch_query_id")?;
                    let kernels: unsafe extern "C" fn(c_int) -> *const c_char =
                        self.function("bli_arch_string")?;
                    let version = text(self.function::<Text>("bli_info_get_version_str")?());
                    self.function::<unsafe extern "C" fn()>("bli_init")?();
                    format!("{version}, {} kernels", text(kernels(id())))
                }
                _ => {
                    let describe: unsafe extern "C" fn(*mut c_char, c_int) =
                        self.function("MKL_Get_Version_String")?;
                    let mut buffer = [0; 256];
                    describe(buffer.as_mut_ptr(), 255);
                    text(buffer.as_ptr())
                }
            })
        }
    }

    /// The fixture must hold one of BLAS's four types.
    pub fn candidates<'a>(&self, fixture: &'a HostFixture) -> Vec<Candidate<'a>> {
        match fixture.dtype {
            DType::C128 => self.calls(fixture, 'z', &[Complex64::ONE, Complex64::ZERO], |it| it),
            DType::C64 => self.calls(fixture, 'c', &[Complex32::ONE, Complex32::ZERO], |it| it),
            DType::F64 => self.calls(fixture, 'd', &[1.0_f64, 0.0], |&it| it),
            _ => self.calls(fixture, 's', &[1.0_f32, 0.0], |&it| it),
        }
    }

    #[rustfmt::skip]
    fn calls<'a, T, S: Copy + 'static>(
        &self,
        fixture: &'a HostFixture,
        letter: char,
        [alpha, beta]: &'static [T; 2],
        as_scalar: fn(&'static T) -> S,
    ) -> Vec<Candidate<'a>> {
        let shape = &fixture.shape;
        let [batch, m, n, k] = [shape.batch, shape.m, shape.n, shape.k].map(|size| size as c_int);
        let matrices = [shape.a(), shape.b(), shape.c()];
        let [a_op, b_op, _] = matrices.map(|matrix| operation(matrix.transposed));
        let [lda, ldb, ldc] = matrices.map(|matrix| matrix.leading() as c_int);
        let steps = matrices.map(|matrix| c_int::try_from(matrix.len()).ok().filter(|_| batch > 1));
        let (one, zero) = (as_scalar(alpha), as_scalar(beta));
        let name = |call: &str| format!("{} {call}", self.name);
        let symbol = |call: &str| format!("cblas_{letter}{call}");
        let mut candidates = Vec::new();

        // SAFETY: the types are those of CBLAS with 32-bit integers, and the fixture holds dense
        // operands of these sizes at its pointers.
        unsafe {
            if shape.is_syrk {
                let syrk = self.function::<Syrk<T, S>>(&symbol("syrk"));
                return Vec::from_iter(syrk.map(|syrk| Candidate::new(name("syrk"), fixture, move |_| {
                    for (a, _, c) in (0..shape.batch).map(|index| fixture.pointers(index)) {
                        syrk(ROW_MAJOR, LOWER, a_op, n, k, one, a, lda, zero, c, ldc);
                    }
                    Ok(())
                })));
            }
            if let Some(gemm) = self.function::<Gemm<T, S>>(&symbol("gemm")) {
                candidates.push(Candidate::new(self.name.into(), fixture, move |_| {
                    for (a, b, c) in (0..shape.batch).map(|index| fixture.pointers(index)) {
                        gemm(ROW_MAJOR, a_op, b_op, m, n, k, one, a, lda, b, ldb, zero, c, ldc);
                    }
                    Ok(())
                }));
            }
            if let Some(form) = shape.as_matrix_vector()
                && let Some(gemv) = self.function::<Gemv<T, S>>(&symbol("gemv"))
            {
                let (rows, cols) = (form.stored_rows as c_int, form.stored_cols as c_int);
                let op = operation(form.transposed);
                candidates.push(Candidate::new(name("gemv"), fixture, move |_| {
                    for (a, b, y) in (0..shape.batch).map(|index| fixture.pointers(index)) {
                        let (matrix, x) = if form.matrix_is_a { (a, b) } else { (b, a) };
                        gemv(ROW_MAJOR, op, rows, cols, one, matrix, cols, x, 1, zero, y, 1);
                    }
                    Ok(())
                }));
            }
            if let [Some(a_step), Some(b_step), Some(c_step)] = steps
                && let Some(gemm) = self.function::<GemmBatchStrided<T, S>>(&symbol("gemm_batch_strided"))
            {
                candidates.push(Candidate::new(name("strided"), fixture, move |_| {
                    let (a, b, c) = fixture.pointers(0);
                    gemm(
                        ROW_MAJOR, a_op, b_op, m, n, k,
                        one, a, lda, a_step, b, ldb, b_step, zero, c, ldc, c_step, batch,
                    );
                    Ok(())
                }));
            }
            if batch > 1 && let Some(gemm) = self.function::<GemmBatch<T>>(&symbol("gemm_batch")) {
                let (a, b, c): (Vec<_>, Vec<_>, Vec<_>) =
                    (0..shape.batch).map(|index| fixture.pointers(index)).collect();
                candidates.push(Candidate::new(name("batch"), fixture, move |_| {
                    gemm(
                        ROW_MAJOR, &a_op, &b_op, &m, &n, &k,
                        alpha, a.as_ptr(), &lda, b.as_ptr(), &ldb, beta, c.as_ptr(), &ldc, 1, &batch,
                    );
                    Ok(())
                }));
            }
        }
        candidates
    }
}
