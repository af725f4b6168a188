//! What each thread did with its recent calls, so that a repeated one takes a few nanoseconds.
//!
//! BLAS has no plans, so a program that multiplies a stack of small matrices states the same product
//! again and again, and judging it would take longer than running it. A plan gives the bits of a plain
//! call, so no result depends on what is remembered.

use std::cell::RefCell;
use std::ops::Range;
use std::ptr;

use gemmux::{Complex32, Complex64, DType, Device, Gemm, Plan, Precision, Result, ResultOf, View};

use super::{Blas, Call, Serve, Served};
use crate::{Matrices, Product};

/// Beyond this many multiply-adds, choosing a kernel is a small part of a call.
const MAX_PLANNED: usize = 1 << 21;

/// No product of so few multiply-adds uses a second thread, so it needs no thread limit.
const MAX_ON_ONE_THREAD: usize = 1 << 12;

/// Planning takes as long as about this many plain calls, so it waits until they have been made.
const CALLS_BEFORE_PLANNING: u32 = 16;

/// The cache is two-way set-associative, so that an inner loop's calls seldom evict each other.
const SETS: usize = 32;

/// All of a call but its addresses.
#[derive(Clone, Copy, Default)]
pub struct Key([u64; 12]);

impl Key {
    /// `modes` are the layout, triangle and transposes. The routine and its type go with the site's `Blas`.
    #[inline]
    pub fn new(
        blas: &'static Blas,
        modes: [u8; 4],
        integers: [i64; 6],
        scalars: [Complex64; 2],
    ) -> Self {
        let [m, n, k, lda, ldb, ldc] = integers.map(i64::cast_unsigned);
        let modes = u32::from_le_bytes(modes).into();
        let site = ptr::from_ref(blas).addr() as u64;
        let [alpha, beta] = scalars.map(|it| [it.re.to_bits(), it.im.to_bits()]);
        Self([m, n, k, modes, site, lda, ldb, ldc, alpha[0], beta[0], alpha[1], beta[1]])
    }

    #[inline]
    fn set(&self) -> usize {
        let [m, n, k, modes, site, ..] = self.0;
        let mixed = m ^ n << 12 ^ k << 24 ^ modes << 36 ^ site;
        (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SETS.ilog2())) as usize
    }

    /// `==` would store the key and call `memcmp`.
    #[inline]
    fn is(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).all(|(ours, theirs)| ours == theirs)
    }
}

#[derive(Default)]
struct Entry {
    key: Key,
    state: State,
}

enum State {
    /// The call has been multiplied this many times.
    Counting(u32),
    Planned(Box<Planned>),
    PassOn,
}

impl Default for State {
    fn default() -> Self {
        Self::Counting(0)
    }
}

struct Planned {
    plan: TypedPlan,
    /// Whether the plan's A is the call's second operand.
    is_swapped: bool,
    /// The product's sizes, if it is large enough to need a thread limit.
    threaded: Option<[usize; 4]>,
    /// The bytes that the plan's A, B and C reach, from their origins.
    spans: [usize; 3],
}

enum TypedPlan {
    F32(Plan<f32>),
    F64(Plan<f64>),
    C64(Plan<Complex32>),
    C128(Plan<Complex64>),
}

thread_local! {
    /// In each set, the newer entry is first.
    static RECENT: RefCell<Vec<[Entry; 2]>> = const { RefCell::new(Vec::new()) };
}

/// Does with a call what this thread did with the same call before: `Some(None)` passes it on, and
/// `Some(Some(()))` has multiplied it. `None` leaves it to be judged.
///
/// # Safety
/// The origins must be the call's operands, and valid.
#[inline(always)]
pub unsafe fn repeat(blas: &Blas, key: &Key, origins: [usize; 3]) -> Option<Option<()>> {
    let repeat = |recent: &RefCell<Vec<[Entry; 2]>>| {
        let recent = recent.try_borrow().ok()?;
        match &recent.get(key.set())?.iter().find(|entry| entry.key.is(key))?.state {
            State::PassOn => Some(None),
            // SAFETY: the caller's contract, and the plan was made for this key.
            State::Planned(planned) => unsafe { planned.run(blas, origins) }.map(Some),
            State::Counting(_) => None,
        }
    };
    RECENT.try_with(repeat).ok().flatten()
}

/// Judges and serves a call, and remembers the outcome. `check` reads the call with given operands.
///
/// # Safety
/// As for [`repeat`] and `serve`.
#[inline(never)]
pub unsafe fn serve_anew(
    blas: &Blas,
    key: Key,
    origins: [usize; 3],
    check: &dyn Fn([usize; 3]) -> Call,
    serve: Serve,
) -> Option<()> {
    let call = check(origins);
    // SAFETY: the caller's contract.
    let served = unsafe { serve(blas, call) };
    let remember = |recent: &RefCell<Vec<[Entry; 2]>>| {
        let mut recent = recent.try_borrow_mut().ok()?;
        recent.resize_with(SETS, Default::default);
        let set = &mut recent[key.set()];
        if !set.iter().any(|entry| entry.key.is(&key)) {
            set[1] = std::mem::replace(&mut set[0], Entry { key, state: State::default() });
        }
        let state = &mut set.iter_mut().find(|entry| entry.key.is(&key))?.state;
        match (served, &mut *state) {
            (Served::AlwaysPassOn, _) => *state = State::PassOn,
            (Served::AlwaysOn(device, precision), State::Counting(calls)) => {
                *calls = calls.saturating_add(1);
                if *calls == CALLS_BEFORE_PLANNING {
                    let is_swapped = check([0, 1, 2]).ok()?.row_major().a.origin == 1;
                    // SAFETY: the caller's contract.
                    let planned =
                        unsafe { Planned::new(&call.ok()?, is_swapped, device, precision) };
                    *state = State::Planned(Box::new(planned?));
                }
            }
            _ => {}
        }
        Some(())
    };
    if matches!(served, Served::AlwaysPassOn | Served::AlwaysOn(..)) {
        _ = RECENT.try_with(remember);
    }
    served.result()
}

impl Planned {
    /// `None` for a product that is large, reads nothing or runs backwards, that is not for the CPU,
    /// or while every call is to be logged.
    ///
    /// # Safety
    /// The product's operands must be valid.
    #[cold]
    unsafe fn new(
        product: &Product,
        is_swapped: bool,
        device: &Device,
        precision: Precision,
    ) -> Option<Self> {
        let (product, work) = (product.row_major(), product.multiply_adds());
        let is_logged = tracing::enabled!(tracing::Level::DEBUG);
        if !(1..=MAX_PLANNED).contains(&work) || product.alpha == Complex64::ZERO || is_logged {
            return None;
        }
        let span = |Matrices { shape: [_, rows, cols], strides: [_, down, across], .. }| {
            let [down, across] = [down, across].map(|stride| usize::try_from(stride).ok());
            Some(((rows - 1) * down? + (cols - 1) * across? + 1) * product.input.size())
        };
        let spans = [span(product.a)?, span(product.b)?, span(product.c)?];
        // SAFETY: the caller's contract.
        let plan = unsafe {
            match product.input {
                DType::F32 => TypedPlan::F32(plan_on_cpu(&product, device, precision)?),
                DType::F64 => TypedPlan::F64(plan_on_cpu(&product, device, precision)?),
                DType::C64 => TypedPlan::C64(plan_on_cpu(&product, device, precision)?),
                DType::C128 => TypedPlan::C128(plan_on_cpu(&product, device, precision)?),
                _ => return None,
            }
        };
        let threaded = (work > MAX_ON_ONE_THREAD).then(|| product.sizes());
        Some(Self { plan, is_swapped, threaded, spans })
    }

    /// `None`, with C untouched, if C may overlap an input or working memory is exhausted. A plain
    /// call then looks into that.
    ///
    /// # Safety
    /// As for [`repeat`], with a call like the one that this was made for.
    #[inline(always)]
    unsafe fn run(&self, blas: &Blas, [a, b, c]: [usize; 3]) -> Option<()> {
        let (a, b) = if self.is_swapped { (b, a) } else { (a, b) };
        let written = c..c + self.spans[2];
        let is_apart = |read: Range<usize>| read.end <= written.start || written.end <= read.start;
        if !is_apart(a..a + self.spans[0]) || !is_apart(b..b + self.spans[1]) {
            return None;
        }
        // SAFETY: the caller's contract, and the operands are apart and in the plan's order.
        let run = || unsafe {
            match &self.plan {
                TypedPlan::F32(plan) => plan.run_unchecked(a as _, b as _, c as _),
                TypedPlan::F64(plan) => plan.run_unchecked(a as _, b as _, c as _),
                TypedPlan::C64(plan) => plan.run_unchecked(a as _, b as _, c as _),
                TypedPlan::C128(plan) => plan.run_unchecked(a as _, b as _, c as _),
            }
        };
        self.threaded.map_or_else(run, |sizes| blas.on_its_threads(sizes, run)).ok()
    }
}

/// # Safety
/// The product's operands must be valid, and `T` must be their type.
unsafe fn plan_on_cpu<T: ResultOf<T>>(
    product: &Product,
    device: &Device,
    precision: Precision,
) -> Option<Plan<T>> {
    let Product { alpha, a, b, beta, c, triangle, is_hermitian, .. } = *product;
    let view = |it: Matrices| {
        // SAFETY: the caller's contract.
        let view = unsafe { View::from_raw_parts(it.origin as *const T, it.shape, it.strides) };
        view.map(|view| if it.is_conjugated { view.conj() } else { view })
    };
    let plan = || -> Result<Plan<T>> {
        let gemm = Gemm::new(view(a)?, view(b)?).alpha(alpha).beta(beta);
        let gemm = match triangle {
            Some(triangle) if is_hermitian => gemm.hermitian(triangle),
            _ => gemm.triangle(triangle),
        };
        gemm.precision(precision).on(device).plan(view(c)?)
    };
    plan().ok().filter(|plan| plan.device().name() == "cpu")
}
