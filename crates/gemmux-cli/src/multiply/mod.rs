//! `gemmux multiply`: the product of arrays in files.

mod options;
mod summary;

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use gemmux::{AnyGemm, AnyTensor, DType, Device, DeviceKind};
use indicatif::{ProgressBar, ProgressStyle};

pub use self::options::Arguments;
use self::summary::{Summary, Tally};
use crate::arguments::Method;
use crate::blocks::{self, Block, Cut, Limits};
use crate::files::{Array, Location, Output};
use crate::operand::{self, Operand};
use crate::preview::Corners;
use crate::{interrupt, shape};

/// The arguments, with their files and device open.
struct Job<'a> {
    arguments: &'a Arguments,
    device: Device,
    a: Array,
    /// `None` if B is the same array as A, so that a symmetric product is noticed.
    b: Option<Array>,
    add: Option<Array>,
    bias: Option<Array>,
    output: Option<Output<'a>>,
}

pub fn run(arguments: &Arguments, out: &mut dyn Write) -> Result<()> {
    let Arguments { a, b, add, bias, output, void_dtype, .. } = arguments;
    if output.is_some() {
        interrupt::watch().context("can't handle signals")?;
    }
    let inputs = Vec::from_iter([a, b].into_iter().chain(add).chain(bias));
    let output = output.as_ref().map(|output| Output::open(output, &inputs)).transpose()?;
    let read = |input: &Location| input.read(*void_dtype);
    let mut job = Job {
        arguments,
        a: read(a)?,
        b: (a != b).then(|| read(b)).transpose()?,
        add: add.as_ref().map(read).transpose()?,
        bias: bias.as_ref().map(read).transpose()?,
        output,
        device: arguments.place.open()?,
    };
    let dtype = job.output_type()?;
    let shape = job.shape().with_context(|| job.roles())?;
    job.place_weights(&shape).with_context(|| job.roles())?;
    job.finish((dtype, &shape), out)
}

impl Job<'_> {
    /// The type of the result, once the operands' types are known to go together.
    fn output_type(&self) -> Result<DType> {
        let Self { add, bias, arguments, .. } = self;
        let [a, b] = operand::types(self.operands()?);
        let promoted = a.promoted(b);
        let is_result = |dtype: &DType| AnyGemm::accepts(a, b, None, *dtype);
        let fits = |dtype| arguments.output.as_ref().is_none_or(|file| file.can_hold(dtype));
        let holds = |wide: DType, array: &Array| wide.promoted(array.dtype()) == wide;
        let accumulator = promoted.accumulator();
        if let Some(wide) = add.iter().chain(bias).find(|array| !holds(accumulator, array)) {
            let (label, dtype) = (&wide.label, wide.dtype());
            bail!("{label} is {dtype}, but it is added in {accumulator}: convert it, or A or B");
        }

        let natural = match add {
            Some(add) if is_result(&add.dtype()) => add.dtype(),
            Some(add) => promoted.promoted(add.dtype()),
            None => promoted,
        };
        let usual = if is_result(&natural) && fits(natural) { natural } else { accumulator };
        let output = arguments.output_dtype.unwrap_or(usual);
        if !is_result(&output) {
            let choices = DType::ALL.iter().filter(|it| is_result(it)).map(|it| it.name());
            bail!("the result must be {}, not {output}", Vec::from_iter(choices).join(" or "));
        }
        if let Some(add) = add.as_ref().filter(|add| !holds(output, add)) {
            bail!("the added array is {}, so the result can't be {output}", add.dtype());
        }
        match output {
            _ if fits(output) => {}
            DType::C128 => bail!("safetensors has no {output}: write an .npy file"),
            _ => bail!("NumPy has no {output}: write f32, or a .safetensors file"),
        }
        // A larger integer may have been rounded as it was parsed.
        let mut scalars = [arguments.alpha].into_iter().chain(arguments.beta);
        let are_exact = scalars.all(|scalar| scalar.re.abs() < 2_f64.powi(53));
        ensure!(are_exact || !output.is_integer(), "alpha and beta of integers must be below 2^53");
        Ok(output)
    }

    fn operands(&self) -> Result<[Operand<'_>; 2]> {
        let Arguments { ref method, conjugate_a, conjugate_b, .. } = *self.arguments;
        let [a, b] =
            [(&self.a, conjugate_a), (self.b(), conjugate_b)].map(|(array, is_conjugated)| {
                anyhow::Ok(
                    array
                        .operand()?
                        .map_plain(|it| Ok(if is_conjugated { it.conj() } else { it }))?,
                )
            });
        Ok(method.operands(a?, b?))
    }

    fn b(&self) -> &Array {
        self.b.as_ref().unwrap_or(&self.a)
    }

    /// The result's last axes that every block must span. A part of a matrix has no triangle of its
    /// own, and a symmetric matrix that fits in memory is computed from one.
    fn whole_axes(&self, (dtype, shape): (DType, &[usize])) -> Result<usize> {
        let Arguments { method, triangle, .. } = self.arguments;
        let bytes =
            shape.iter().rev().take(2).fold(dtype.size(), |all, &len| all.saturating_mul(len));
        let is_symmetric = self.b.is_none() && method.transpose_a != method.transpose_b;
        let is_whole = triangle.is_some() || is_symmetric && bytes <= Limits::GPU.bytes;
        Ok(blocks::whole_axes(self.operands()?).max(if is_whole { 2 } else { 0 }))
    }

    /// The shape of the result, once all operands are known to fit it.
    fn shape(&self) -> Result<Vec<usize>> {
        let [a, b] = self.operands()?;
        let shape = AnyGemm::new(a, b).shape().map_err(|cause| self.with_advice(cause, [a, b]))?;
        let add = self.add.as_ref().map(Array::view).transpose()?;
        if let Some(add) = add.filter(|add| add.shape() != shape) {
            bail!("C has shape {:?}, but the product needs {shape:?}", add.shape());
        }
        if let Some(bias) = &self.bias {
            bias.view()?.broadcast(&shape).context("the bias must fit the result")?;
        }
        Ok(shape)
    }

    /// Adds the change of flags with which A and B would have a product.
    fn with_advice(&self, cause: gemmux::Error, [a, b]: [Operand<'_>; 2]) -> anyhow::Error {
        let Method { transpose_a, transpose_b, .. } = self.arguments.method;
        let mut changes = [(a, b.t(), 'b', transpose_b), (a.t(), b, 'a', transpose_a)];
        // A flag that was given is the likelier mistake.
        if transpose_a && !transpose_b {
            changes.reverse();
        }
        let cures = changes.iter().filter(|it| AnyGemm::new(it.0, it.1).shape().is_ok());
        let cure = |&(.., flag, is_given): &(_, _, char, bool)| {
            format!("{} --transpose-{flag}", if is_given { "drop" } else { "add" })
        };
        match Vec::from_iter(cures.map(cure)).join(", or ") {
            advice if advice.is_empty() => cause.into(),
            advice => anyhow!("{cause}: {advice}"),
        }
    }

    /// Moves quantised operands to the one device that multiplies them.
    fn place_weights(&mut self, shape: &[usize]) -> Result<()> {
        let method = &self.arguments.method;
        let Some(home) = operand::home(self.operands()?, shape, method, &self.device)? else {
            return Ok(());
        };
        let mut move_to = |device: &Device| {
            [&mut self.a].into_iter().chain(&mut self.b).try_for_each(|it| it.move_to(device))
        };
        match move_to(&home) {
            Ok(()) => self.device = home,
            Err(_) if self.device.name() == "auto" => {
                self.device = Device::open("cpu")?;
                move_to(&self.device)?;
            }
            Err(cause) => return Err(cause.into()),
        }
        Ok(())
    }

    /// One block of the result.
    fn compute(
        &self,
        (block, output): (&Block, DType),
        device: &Device,
        tally: &mut Tally,
    ) -> Result<AnyTensor> {
        let Arguments { method, alpha, beta, activation, triangle, .. } = self.arguments;
        let [a, b] = block.operands(self.operands()?)?;
        let bias =
            self.bias.as_ref().map(|bias| anyhow::Ok(block.of(bias.view()?)?)).transpose()?;
        let gemm = (AnyGemm::new(a, b).on(device).precision(method.precision))
            .invariant(method.invariant)
            .alpha(*alpha)
            .beta(beta.unwrap_or(if self.add.is_some() { 1.0 } else { 0.0 }.into()))
            .triangle(*triangle)
            .bias(bias)
            .activation(*activation);
        let mut c = match &self.add {
            None => AnyTensor::zeros(output, block.shape())?,
            Some(add) => widened(block.of(add.view()?)?.to_host()?, output)?,
        };
        // Planning compiles the kernel, which is no part of the product's time.
        let plan = gemm.plan(c.view())?;
        let start = Instant::now();
        gemm.write_to(c.view_mut())?;
        tally.time += start.elapsed();
        tally.elements += c.shape().iter().product::<usize>();
        tally.devices.push(plan.device().to_string());
        tally.devices.dedup();
        tally.kernel.get_or_insert_with(|| plan.kernel());
        Ok(c)
    }

    fn cut(&self, shape: (&[usize], usize), depth: usize, dtype: DType) -> Cut {
        let cut = |limits| blocks::cut(shape, depth, dtype.size(), limits);
        let is_a_gpu = |it: &Device| it.info().is_some_and(|info| info.kind != DeviceKind::Cpu);
        // Small work doesn't ask for the GPUs, which would load their drivers.
        let has_a_gpu = cut(Limits::CPU).len() > 1 && self.device.members().iter().any(is_a_gpu);
        cut(if has_a_gpu { Limits::GPU } else { Limits::CPU })
    }

    fn finish(&self, (dtype, shape): (DType, &[usize]), out: &mut dyn Write) -> Result<()> {
        let operands = self.operands()?;
        let depth = operands[0].shape().last().copied().unwrap_or(0);
        let operations_per_element = 2.0 * shape::real_products(dtype) * depth as f64;
        let cut = self.cut((shape, self.whole_axes((dtype, shape))?), depth, dtype);
        let (mut tally, mut corners) = (Tally::default(), Corners::of(shape));
        // A result that is only printed needs only the blocks with its corners.
        let mut shown = Vec::from_iter(corners.cells.keys().map(|element| cut.around(element)));
        shown.dedup();
        let count = if self.output.is_some() { cut.len() } else { shown.len() };
        // The process ends after this product, so only its own later blocks can repay a GPU's start.
        let device = self.device.clone().with_start_up_counted(count == 1);
        let bar =
            progress_bar(count, operations_per_element * shape.iter().product::<usize>() as f64)?;
        let mut compute = |block: &Block| {
            let c =
                self.compute((block, dtype), &device, &mut tally).with_context(|| self.roles())?;
            corners.take(block, &c)?;
            bar.inc(1);
            anyhow::Ok(c)
        };
        match &self.output {
            Some(output) => output.write(dtype, shape, &mut |file| {
                cut.blocks().try_for_each(|block| Ok(file.write_all(compute(&block)?.as_bytes()?)?))
            })?,
            None if shown.is_empty() => cut.blocks().try_for_each(|it| compute(&it).map(drop))?,
            None => shown.iter().try_for_each(|block| compute(block).map(drop))?,
        }
        bar.finish_and_clear();
        let operations = operations_per_element * tally.elements as f64;
        let output = self.output.as_ref().map(|output| output.location);
        let summary = Summary { output, dtype, shape, operands, corners, tally, operations };
        match if self.arguments.json { summary.write_json(out) } else { summary.write(out) } {
            // The file has been replaced, and a failure would invite a retry that adds twice.
            Err(_) if self.output.is_some() => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    /// Which file is which operand, for the library's errors, which name only the operands.
    fn roles(&self) -> String {
        let method = &self.arguments.method;
        let operand = |array: &Array, is_transposed| {
            format!("{}{}", array.label, if is_transposed { " transposed" } else { "" })
        };
        let (a, b) = (operand(&self.a, method.transpose_a), operand(self.b(), method.transpose_b));
        let others = [("C", &self.add), ("the bias", &self.bias)].into_iter();
        let others: String = others
            .filter_map(|(role, array)| Some(format!(", {role} is {}", array.as_ref()?.label)))
            .collect();
        format!("A is {a}, B is {b}{others}")
    }
}

/// The same values in a type that holds them.
fn widened(tensor: AnyTensor, dtype: DType) -> Result<AnyTensor> {
    let own = tensor.dtype();
    if own == dtype {
        return Ok(tensor);
    }
    let mut wide = AnyTensor::zeros(dtype, tensor.shape())?;
    let targets = wide.as_bytes_mut()?.chunks_exact_mut(dtype.size());
    for (target, source) in targets.zip(tensor.as_bytes()?.chunks_exact(own.size())) {
        dtype.encode_complex(own.decode_complex(source), target);
    }
    Ok(wide)
}

/// On a terminal, for long work. One block can show only its time.
fn progress_bar(blocks: usize, operations: f64) -> Result<ProgressBar> {
    let template = match blocks {
        1 if operations < Limits::CPU.operations => return Ok(ProgressBar::hidden()),
        1 => "{spinner} {elapsed}",
        _ => "{wide_bar} {percent}%, {eta} left",
    };
    let bar = ProgressBar::new(blocks as u64).with_style(ProgressStyle::with_template(template)?);
    bar.enable_steady_tick(Duration::from_millis(500));
    Ok(bar)
}
