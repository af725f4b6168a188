//! A product as the caller states it, with the element types erased.

use std::sync::Arc;

use once_cell::race::OnceBox;

use super::{DeviceSet, Request, Target};
use crate::backend::{Address, Backend, Operands, registry};
use crate::error::{Result, bail};
use crate::format::{DType, Quantisation};
use crate::problem::{Alignment, Domain, Options, Problem, Signature};
use crate::tensor::{Footprint, Layout};

/// A view without its type. Every element that the layout reaches from `origin` is valid for `'a`.
#[derive(Clone, Copy)]
pub struct Array<'a> {
    pub(crate) origin: Address<'a>,
    pub(crate) dtype: DType,
    pub(crate) layout: Layout,
    /// The array's home: the device that it was uploaded to, and that its products run on. Plain
    /// host memory has no home, and may be multiplied on any device.
    pub(crate) home: Option<&'a Arc<dyn Backend>>,
    /// Whether the array is a B that its home device has packed. The strides then mean nothing,
    /// unless it is quantised too.
    pub(crate) is_packed: bool,
    /// How the array is stored if it is quantised. It then has a home, and `dtype` is what its
    /// values decode to.
    pub(crate) quantisation: Option<Quantisation>,
    /// Whether each element stands for its complex conjugate. It is never set for a real type.
    pub(crate) is_conjugated: bool,
}

impl<'a> Array<'a> {
    /// A plain array with no home.
    #[inline]
    pub(crate) fn at(origin: Address<'a>, dtype: DType, layout: Layout) -> Self {
        Self {
            origin,
            dtype,
            layout,
            home: None,
            is_packed: false,
            quantisation: None,
            is_conjugated: false,
        }
    }

    #[inline]
    pub(crate) fn quantised(
        origin: Address<'a>,
        quantisation: Quantisation,
        layout: Layout,
        home: &'a Arc<dyn Backend>,
    ) -> Self {
        let plain = Self::at(origin, quantisation.decoded(), layout);
        Self { home: Some(home), quantisation: Some(quantisation), ..plain }
    }

    /// An array in plain host memory.
    #[inline]
    pub(crate) fn on_host(origin: *mut u8, dtype: DType, layout: Layout) -> Self {
        Self::at(Address::Host(origin), dtype, layout)
    }

    /// Whether the two arrays may share memory. If the result is `false`, they certainly don't.
    #[inline]
    pub(crate) fn may_overlap(&self, other: &Array<'_>) -> bool {
        let (ours, theirs) = match (self.origin, other.origin) {
            _ if self.is_packed || other.is_packed => return false,
            // Borrowed blocks are the caller's memory, and their strides don't describe it.
            _ if self.quantisation.is_some() || other.quantisation.is_some() => {
                return [self, other]
                    .iter()
                    .any(|it| it.quantisation.is_some_and(|it| it.is_blocks));
            }
            (Address::Host(ours), Address::Host(theirs)) => (ours.addr(), theirs.addr()),
            (Address::Device { buffer, byte }, Address::Device { buffer: other, byte: theirs })
                if std::ptr::addr_eq(buffer, other) =>
            {
                (byte, theirs)
            }
            _ => return false,
        };
        let ours = Footprint::new(ours, self.dtype, &self.layout);
        ours.may_overlap(&Footprint::new(theirs, other.dtype, &other.layout))
    }

    /// Another layout over the same memory, with its origin `offset` elements on.
    #[inline]
    pub(crate) fn with_layout(self, (layout, offset): (Layout, isize)) -> Self {
        let origin = self.origin.moved_by(offset.wrapping_mul(self.dtype.size() as isize));
        Self { origin, layout, ..self }
    }

    #[inline]
    pub(crate) fn conjugated(self) -> Self {
        Self { is_conjugated: self.is_conjugated != self.dtype.is_complex(), ..self }
    }

    #[inline]
    pub(crate) fn is_in_host_memory(&self) -> bool {
        matches!(self.origin, Address::Host(_))
    }
}

/// The operands and options of one product. `c` is borrowed exclusively, and has no element twice.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub a: &'a Array<'a>,
    pub b: &'a Array<'a>,
    pub c: &'a Array<'a>,
    pub bias: Option<&'a Array<'a>>,
    /// The scalars are rounded to the accumulator type.
    pub options: Options,
}

impl<'a> Call<'a> {
    /// Each operand with the name that errors give it.
    #[inline]
    pub fn arrays(&self) -> [(&'static str, Option<&'a Array<'a>>); 4] {
        [("A", Some(self.a)), ("B", Some(self.b)), ("C", Some(self.c)), ("the bias", self.bias)]
    }

    #[inline]
    pub fn alignment(&self) -> Alignment {
        let [a, b, c] = [self.a, self.b, self.c].map(|array| array.origin.alignment());
        Alignment { a, b, c }
    }

    #[inline]
    pub fn problem(&self) -> Result<Problem> {
        if self.a.is_packed {
            bail!(InvalidArgument, "only B can be packed, but A is: transpose the product");
        }
        let signature = Signature {
            a: (self.a.dtype, &self.a.layout),
            b: (self.b.dtype, &self.b.layout),
            c: (self.c.dtype, &self.c.layout),
            bias: self.bias.map(|bias| (bias.dtype, &bias.layout)),
            alignment: self.alignment(),
            quantised: [self.a.quantisation, self.b.quantisation],
            conjugated: [
                self.a.is_conjugated,
                self.b.is_conjugated,
                self.bias.is_some_and(|it| it.is_conjugated),
            ],
        };
        let mut problem = Problem::new(signature, &self.options);
        if let Ok(problem) = &mut problem {
            problem.b_is_packed = self.b.is_packed && self.b.quantisation.is_none();
            if problem.b_is_packed && (problem.domain != Domain::Real || problem.triangle.is_some())
            {
                bail!(
                    Unsupported,
                    "a packed B gives only whole results of real floats: pass it unpacked"
                );
            }
            if self.a.origin.is(self.b.origin) {
                problem.triangle = problem.triangle_if_aliased(self.options.complex_alpha());
            }
        }
        problem
    }

    /// The device that holds an operand, if one does, and the target: `named`, or else that of the
    /// environment. Operands on a device overrule the environment, but not a named device.
    #[inline]
    pub fn destination(
        &self,
        named: Option<&'a Target>,
        dtype: DType,
    ) -> Result<(Option<&'a Arc<dyn Backend>>, &'a Target)> {
        static AUTO: OnceBox<Target> = OnceBox::new();
        let Some((operand, home)) = common_home(self.arrays())? else {
            let target = match named {
                Some(target) => target,
                None => Target::from_environment()?,
            };
            if let Err(cause) = check_support(target.members.named(), dtype) {
                return if target.falls_back_to_cpu { Ok((None, the_cpu()?)) } else { Err(cause) };
            }
            return Ok((None, target));
        };
        let target =
            named.unwrap_or_else(|| AUTO.get_or_init(|| Box::new(Target::of(DeviceSet::Auto))));
        let sent_to = target.members.named();
        if !sent_to.is_empty() && !sent_to.iter().any(|device| Arc::ptr_eq(device, home)) {
            bail!(
                DeviceMismatch,
                "{operand} is on {} but the product was sent to {}: upload it there",
                home.info().name,
                distinguished(target.members.name(), home)
            );
        }
        check_support(std::slice::from_ref(home), dtype)?;
        Ok((Some(home), target))
    }

    #[inline]
    pub fn is_addressable_by(&self, device: &dyn Backend) -> bool {
        device.memory().is_none() || !self.in_host_memory().contains(&true)
    }

    #[inline]
    fn in_host_memory(&self) -> [bool; 4] {
        self.arrays().map(|(_, array)| array.is_some_and(Array::is_in_host_memory))
    }

    pub fn request(
        &self,
        problem: Problem,
        home: Option<&Arc<dyn Backend>>,
        target: &Target,
        kernel: Option<&str>,
    ) -> Request {
        Request {
            home: home.cloned(),
            in_host_memory: self.in_host_memory(),
            kernel: kernel.map(String::from),
            ..Request::on_host(problem, target)
        }
    }

    #[inline]
    pub fn operands(&self, problem: &Problem) -> Operands<'a> {
        let Options { alpha, beta, imaginary, .. } = self.options;
        // An empty sum adds nothing, even when it is scaled by Inf.
        let (alpha, of_alpha) = if problem.k() == 0 { (0.0, 0.0) } else { (alpha, imaginary[0]) };
        Operands {
            a: self.a.origin,
            b: self.b.origin,
            c: self.c.origin,
            bias: self.bias.map_or(Address::NULL, |bias| bias.origin),
            alpha,
            beta,
            imaginary: [of_alpha, imaginary[1]],
        }
    }
}

#[cold]
fn the_cpu() -> Result<&'static Target> {
    static CPU: OnceBox<Target> = OnceBox::new();
    let target = Target::of(DeviceSet::One(Arc::clone(registry::cpu()?)));
    Ok(CPU.get_or_init(|| Box::new(target)))
}

/// Refuses devices that lack the type, or that this process can't use.
#[inline(always)]
pub(crate) fn check_support(devices: &[Arc<dyn Backend>], dtype: DType) -> Result<()> {
    for device in devices {
        registry::check_process(&**device)?;
        if !device.info().dtypes.contains(&dtype) {
            bail!(Unsupported, "{} can't multiply {dtype}: use cpu", device.info().name);
        }
    }
    Ok(())
}

/// The device that the operands were put on, if any was. Two different ones are an error.
#[inline]
pub(crate) fn common_home<'a>(
    arrays: impl IntoIterator<Item = (&'static str, Option<&'a Array<'a>>)>,
) -> Result<Option<(&'static str, &'a Arc<dyn Backend>)>> {
    let mut homes = arrays.into_iter().filter_map(|(name, array)| Some((name, array?.home?)));
    let Some((first, home)) = homes.next() else { return Ok(None) };
    if let Some((other, elsewhere)) = homes.find(|(_, device)| !Arc::ptr_eq(device, home)) {
        bail!(
            DeviceMismatch,
            "{first} is on {} but {other} is on {}: upload both to one device",
            home.info().name,
            distinguished(&elsewhere.info().name, home)
        );
    }
    Ok(Some((first, home)))
}

/// Words `name` for an error message, so that two streams of one GPU can be told apart.
fn distinguished(name: &str, other: &Arc<dyn Backend>) -> String {
    if name == other.info().name { format!("another stream of {name}") } else { name.into() }
}
