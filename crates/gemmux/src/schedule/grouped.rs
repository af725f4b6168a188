//! Placing and running a grouped or gated product. It runs on one device, and host operands are
//! copied there whole.

use std::sync::Arc;

use super::run::is_the_callers;
use super::{
    Array, Call, DeviceSet, Request, Target, common_home, download, run_once, subnormals, upload,
};
use crate::backend::{Address, Backend, Buffer, GroupedOperands};
use crate::error::{Result, bail};
use crate::format::Float;
use crate::host::float::{has_default_mode, in_default_mode};
use crate::problem::{
    Batch, BatchAxis, GroupedAxis, GroupedProduct, GroupedSignature, Options, Part, Problem,
    Routing, Stored,
};
use crate::rewrite;
use crate::tensor::Layout;

const C: usize = Part::C as usize;

/// A grouped or gated product as the caller states it. A is a matrix.
#[derive(Clone, Copy)]
pub(crate) struct GroupedCall<'a> {
    /// The arrays by their [`Part`]. C is borrowed exclusively, and has no element twice.
    pub arrays: [Option<Array<'a>>; Part::COUNT],
    pub options: Options,
    pub target: Option<&'a Target>,
    pub kernel: Option<&'a str>,
}

/// A product that moves as many bytes and takes as many operations, if its groups are even.
fn stand_in(product: &GroupedProduct) -> Problem {
    let (problem, groups) = (&product.first.problem, product.first.groups);
    let (mut sizes, count) =
        ([problem.m(), problem.n(), problem.k()], groups.map_or(1, |it| it.count));
    let axis = if groups.is_some_and(|it| it.axis == GroupedAxis::Terms) { 2 } else { 0 };
    sizes[axis] = sizes[axis].div_ceil(count);
    sizes[1] *= product.halves().count();
    let [m, n, k] = sizes.map(|len| len as isize);
    let [a, b, c] = [(m, k), (k, n), (m, n)].map(|(rows, cols)| rows.saturating_mul(cols));
    let batch = Batch::new([BatchAxis { len: count, a, b, c, bias: 0 }]);
    let Problem { output, precision, is_invariant, .. } = *problem;
    Problem { batch, output, precision, is_invariant, ..Problem::plain(problem.input, sizes) }
}

impl<'a> GroupedCall<'a> {
    pub fn signature(&self) -> GroupedSignature {
        GroupedSignature(self.arrays.each_ref().map(|array| {
            array.as_ref().map(
                |&Array { origin, dtype, layout, quantisation, is_packed, .. }| Stored {
                    dtype,
                    layout,
                    quantisation,
                    is_packed,
                    alignment: origin.alignment(),
                },
            )
        }))
    }

    /// The first array that was put on a device, if any was. Two different devices are an error.
    pub fn homed(&self) -> Result<Option<&Array<'a>>> {
        common_home(Part::NAMES.into_iter().zip(self.arrays.iter().map(Option::as_ref)))?;
        Ok(self.arrays.iter().flatten().find(|array| array.home.is_some()))
    }

    /// The device that runs the product, and the target that it was chosen from.
    fn place(&self, product: &GroupedProduct) -> Result<(Arc<dyn Backend>, &Target)> {
        let dtype = product.first.problem.input.dtype();
        let any = self.homed()?.or(self.arrays[0].as_ref()).expect("there is an A");
        let plain = Call { a: any, b: any, c: any, bias: None, options: self.options };
        let (home, target) = plain.destination(self.target, dtype)?;
        let device = match (home, &target.members) {
            (Some(device), _) | (None, DeviceSet::One(device)) => device,
            (None, members) if members.may_choose_the_cpu() && !has_default_mode() => {
                target.machine.cpu()?
            }
            (None, DeviceSet::Several { .. }) => target.home(dtype)?,
            (None, DeviceSet::Auto) if !is_runnable(product) => target.machine.cpu()?,
            (None, DeviceSet::Auto) => {
                let request = Request::on_host(stand_in(product), target);
                let (placement, _) = in_default_mode(|| request.place())?;
                return Ok((Arc::clone(&placement.assignments[0].device), target));
            }
        };
        Ok((Arc::clone(device), target))
    }

    /// The names of the kernels that can run the product where it is placed, the best first.
    pub fn kernels(&self) -> Result<Vec<String>> {
        let product = GroupedProduct::new(&self.signature(), &self.options)?;
        let (device, _) = self.place(&product)?;
        let list = || in_default_mode(|| rewrite::grouped::kernels(&*device, &product));
        Ok(if is_runnable(&product) { list() } else { Vec::new() })
    }

    /// Checks, places and runs the product.
    pub fn run(&self) -> Result<()> {
        let product = GroupedProduct::new(&self.signature(), &self.options)?;
        let (device, target) = self.place(&product)?;
        if !is_runnable(&product) {
            return self.check_host_indices(&product).and_then(|()| self.clear_spare_rows());
        }
        if device.memory().is_none() {
            return self.run_in_place(&device, &product);
        }
        self.check_host_indices(&product)?;
        if !self.arrays.iter().flatten().any(Array::is_in_host_memory) {
            return in_default_mode(|| self.run_in_place(&device, &product));
        }
        let is_automatic = matches!(target.members, DeviceSet::Auto) || target.falls_back_to_cpu;
        let may_move = is_automatic && self.kernel.is_none() && self.homed()?.is_none();
        let flushes = device.accuracy_exceptions().flushes_subnormals;
        if may_move && flushes && self.needs_subnormals(product.first.problem.input) {
            return self.run_in_place(target.machine.cpu()?, &product);
        }
        match in_default_mode(|| self.run_staged(&device, target.memory_limit)) {
            Err(cause) if may_move && !is_the_callers(&cause) => {
                target.machine.note_failure(&*device, &cause);
                self.run_in_place(target.machine.cpu()?, &product)
            }
            outcome => outcome,
        }
    }

    fn needs_subnormals(&self, input: Float) -> bool {
        let values = |part: Part| {
            let Array { origin, dtype, layout, quantisation, .. } = self.arrays[part as usize]?;
            Some((origin, quantisation.is_none().then_some(dtype), layout.axes().collect()))
        };
        let pairs =
            [Part::B, Part::Up].into_iter().filter_map(|it| Some([values(Part::A)?, values(it)?]));
        // SAFETY: an array is valid at every index of its layout.
        pairs.into_iter().any(|pair| unsafe { subnormals::matter(input, pair) })
    }

    fn check_host_indices(&self, product: &GroupedProduct) -> Result<()> {
        let Some(groups) = &product.first.groups else { return Ok(()) };
        let origins = Part::INDICES.map(|part| match self.arrays[part as usize]?.origin {
            Address::Host(origin) => Some(origin.cast_const()),
            Address::Device { .. } => None,
        });
        // SAFETY: the product was made from these arrays.
        unsafe { Routing::read(groups, origins) }.map(drop)
    }

    /// Without any group, every row of a C that is not scattered comes after the last offset.
    fn clear_spare_rows(&self) -> Result<()> {
        let c = self.arrays[C].as_ref().expect("the product was lowered");
        let (&[m, n], None) = (c.layout.shape(), self.arrays[Part::Scatter as usize]) else {
            return Ok(());
        };
        let (a, b) = (Layout::contiguous(&[m, 0])?, Layout::contiguous(&[0, n])?);
        let [a, b] = &[a, b].map(|layout| Array { layout, ..*c });
        run_once(&Call { a, b, c, bias: None, options: Options::PLAIN }, self.target)
    }

    /// Runs the product on a device that can address all its arrays.
    fn run_in_place(&self, device: &Arc<dyn Backend>, product: &GroupedProduct) -> Result<()> {
        let origins =
            self.arrays.each_ref().map(|it| it.as_ref().map_or(Address::NULL, |it| it.origin));
        let operands = GroupedOperands::new(origins, &product.first.problem);
        let kernel = in_default_mode(|| rewrite::grouped::prepare(device, product, self.kernel))?;
        // SAFETY: the product was made from these arrays, which are in the device's memory.
        unsafe { kernel.run(&operands) }
    }

    /// Copies the host's arrays to the device, runs the product there, and brings a host C back.
    fn run_staged(&self, device: &Arc<dyn Backend>, memory_limit: usize) -> Result<()> {
        let memory = device.memory().expect("only a device with its own memory stages");
        let on_host = self.arrays.map(|array| array.filter(Array::is_in_host_memory));
        let bytes = |it: &Array<'_>| it.layout.compacted().span().len() * it.dtype.size();
        let total: usize = on_host.iter().flatten().map(bytes).sum();
        if total > memory_limit {
            bail!(
                OutOfMemory,
                "a grouped product copies its {total} bytes to {} at once, and the limit is \
                 {memory_limit}: raise it, or upload the weights",
                device.info().name
            );
        }
        let is_scattered = self.arrays[Part::Scatter as usize].is_some();
        let mut copies: Vec<(usize, Box<dyn Buffer>)> = Vec::new();
        for (part, array) in on_host.iter().enumerate() {
            let Some(array) = array else { continue };
            let buffer = memory.allocate(bytes(array))?;
            if part != C || is_scattered {
                upload(array, (&**device, &*buffer), &array.layout.compacted())?;
            }
            copies.push((part, buffer));
        }
        let mut staged: GroupedCall<'_> = *self;
        for (part, buffer) in &copies {
            let (origin, home) = (Address::Device { buffer: &**buffer, byte: 0 }, Some(device));
            staged.arrays[*part] = on_host[*part].map(|it| Array {
                origin,
                home,
                layout: it.layout.compacted(),
                ..it
            });
        }
        staged.run_in_place(device, &GroupedProduct::new(&staged.signature(), &self.options)?)?;
        match (on_host[C], &staged.arrays[C]) {
            // SAFETY: C is borrowed exclusively, and its copy has its shape.
            (Some(Array { origin: Address::Host(origin), layout, .. }), Some(copy)) => unsafe {
                download(copy, origin, &layout)
            },
            _ => Ok(()),
        }
    }
}

/// Whether the product has a group and an element to write, as back ends require.
fn is_runnable(product: &GroupedProduct) -> bool {
    !product.first.problem.is_empty() && product.first.groups.is_none_or(|it| it.count > 0)
}
