//! MKL's `cblas_?gemm_batch`: groups of products, each with arrays of pointers to its matrices.

use std::ffi::{c_int, c_void};

use gemmux::{Complex32, Complex64, DType};
use gemmux_interpose::blas::cblas::check_gemm;
use gemmux_interpose::blas::gemm::Gemm;
use gemmux_interpose::blas::{Blas, Illegal, Int, Naming, Operand, Scalar};
use gemmux_interpose::{Lookup, Matrices, Product, export};

use crate::blas::{choose_device, learn, run, serve};
use crate::outcome::{Refusal, count, require};

/// An array of integers, with 32 or 64 bits each as the displaced library has them.
type Integers = *const c_void;

/// A call's arguments. Each array has an entry for each group, or for each matrix of every group.
struct Groups<T> {
    layout: c_int,
    transposes: [*const c_int; 2],
    sizes: [Integers; 3],
    scalars: [*const T; 2],
    matrices: [*const usize; 3],
    leading: [Integers; 3],
    count: i64,
    lens: Integers,
}

/// One product, with the addresses of A, B and C for each time that it is repeated.
struct Group<'a> {
    first: Product,
    addresses: [&'a [usize]; 3],
    /// Whether the call is row-major, so that the product's A is the call's B.
    is_swapped: bool,
}

impl<T: gemmux::Scalar> Groups<T> {
    /// The groups that are not empty.
    ///
    /// # Safety
    /// The arrays must be as MKL describes them.
    unsafe fn read(&self, blas: &Blas) -> Result<Vec<Group<'_>>, Illegal> {
        let (mut groups, mut start) = (Vec::new(), 0);
        for index in 0..usize::try_from(self.count).map_err(|_| Illegal::at(15))? {
            // SAFETY: the caller's contract.
            let (len, gemm, [transa, transb]) = unsafe {
                let operand = |leading| Operand::new(0, blas.read(leading, index));
                let gemm = Gemm {
                    dtype: T::DTYPE,
                    sizes: self.sizes.map(|sizes| blas.read(sizes, index)),
                    scalars: self.scalars.map(|scalars| scalars.add(index).value()),
                    operands: self.leading.map(operand),
                    batch_size: 1,
                };
                (
                    blas.read(self.lens, index),
                    gemm,
                    self.transposes.map(|all| all.add(index).read()),
                )
            };
            let first = check_gemm([self.layout, transa, transb], gemm, false)?;
            let len = usize::try_from(len).map_err(|_| Illegal::at(16))?;
            if len > 0 {
                // SAFETY: the caller's contract.
                let of_group =
                    |all: *const usize| unsafe { std::slice::from_raw_parts(all.add(start), len) };
                let addresses = self.matrices.map(of_group);
                groups.push(Group { first, addresses, is_swapped: self.layout == 101 });
            }
            start += len;
        }
        Ok(groups)
    }
}

impl Group<'_> {
    fn with(&self, [a, b, c]: [(usize, usize, isize); 3]) -> Product {
        let (a, b) = if self.is_swapped { (b, a) } else { (a, b) };
        let place = |like: Matrices, (origin, count, stride)| {
            Matrices { origin, ..like }.repeated(count, stride)
        };
        let Product { a: like_a, b: like_b, c: like_c, .. } = self.first;
        Product { a: place(like_a, a), b: place(like_b, b), c: place(like_c, c), ..self.first }
    }

    /// The whole group as one product, if each operand's matrices are evenly spaced.
    fn as_strided(&self) -> Option<Product> {
        let [a, b, c] = self.addresses.map(|addresses| {
            Some((addresses[0], addresses.len(), even_stride(addresses, self.first.input)?))
        });
        Some(self.with([a?, b?, c?]))
    }

    fn one_by_one(&self) -> impl Iterator<Item = Product> {
        (0..self.addresses[0].len()).map(|at| self.with(self.addresses.map(|all| (all[at], 1, 0))))
    }
}

/// The steps are in elements.
fn even_stride(addresses: &[usize], dtype: DType) -> Option<isize> {
    let mut steps = addresses.windows(2).map(|pair| pair[1].wrapping_sub(pair[0]).cast_signed());
    let (step, size) = (steps.next().unwrap_or(0), dtype.size() as isize);
    (step % size == 0 && steps.all(|other| other == step)).then_some(step / size)
}

/// # Safety
/// The arguments must be as MKL describes them.
unsafe fn serve_groups<T: gemmux::Scalar>(blas: &Blas, call: &Groups<T>) -> Option<()> {
    if !blas.is_understood() {
        count(blas.routine, None, Some(Refusal::UnknownIntegers));
        return None;
    }
    // SAFETY: the caller's contract.
    let groups = match unsafe { call.read(blas) } {
        Ok(groups) => groups,
        // SAFETY: an illegal call has no operands.
        Err(illegal) => return unsafe { serve(blas, Err(illegal)) }.result(),
    };
    if blas.peer.is_none() {
        // SAFETY: the caller's contract.
        let multiply = |product| unsafe { serve(blas, Ok(product)) }.result();
        return groups.iter().flat_map(Group::one_by_one).try_for_each(multiply);
    }
    // A call is taken or passed on whole, so every group is judged before the first runs.
    let judge = |group: &Group<'_>| {
        let product = group.as_strided().ok_or(Refusal::Layout)?;
        Ok((product, choose_device(blas, &product)?))
    };
    let take = || {
        let judged = groups.iter().map(judge).collect::<Result<Vec<_>, Refusal>>()?;
        require(!judged.is_empty(), Refusal::Layout)?;
        for (index, (product, device)) in judged.iter().enumerate() {
            // SAFETY: the caller's contract.
            match unsafe { run(blas, product, device) } {
                Err(refusal) if index == 0 => return Err(refusal),
                // Some groups are done, so the rest can no longer be passed on.
                // SAFETY: the caller's contract.
                Err(_) => unsafe { finish_alone(blas, &groups[index], device) },
                Ok(()) => {}
            }
        }
        Ok(())
    };
    let refusal = take().err();
    let first = groups.first().map(|group| group.as_strided().unwrap_or(group.first));
    count(blas.routine, first.as_ref(), refusal);
    refusal.is_none().then_some(())
}

/// # Safety
/// The group's operands must be valid.
#[cold]
unsafe fn finish_alone(blas: &Blas, group: &Group<'_>, device: &gemmux::Device) {
    for product in group.one_by_one() {
        let precision = crate::settings::settings().precision;
        // SAFETY: the caller's contract.
        let outcome =
            unsafe { gemmux_interpose::run_on_host(&product, blas, device, precision, true) };
        outcome.unwrap_or_else(|cause| blas.abort(&cause));
    }
}

const NAMING: Naming = Naming { prefix: "", suffix: "" };

macro_rules! routine {
    ($name:literal, $type:ty) => {
        export!($name, Lookup::Plain, Blas = |site| learn(site, NAMING), floats: 0, fn(
            layout: c_int, transa: *const c_int, transb: *const c_int,
            m: Integers, n: Integers, k: Integers, alpha: *const $type,
            a: *const usize, lda: Integers, b: *const usize, ldb: Integers, beta: *const $type,
            c: *const usize, ldc: Integers, group_count: Int, group_size: Integers,
        ) -> (), |blas| {
            let call = Groups {
                layout,
                transposes: [transa, transb],
                sizes: [m, n, k],
                scalars: [alpha, beta],
                matrices: [a, b, c],
                leading: [lda, ldb, ldc],
                count: blas.integer(group_count),
                lens: group_size,
            };
            // SAFETY: the program passes arguments as MKL describes them.
            unsafe { serve_groups(blas, &call) }
        });
    };
}

routine!("cblas_sgemm_batch", f32);
routine!("cblas_dgemm_batch", f64);
routine!("cblas_cgemm_batch", Complex32);
routine!("cblas_zgemm_batch", Complex64);
