//! MPSGraph, as a compiled executable for each shape.
//!
//! A graph only multiplies dense arrays. Any other C, and any epilogue, take a second pass.

use std::sync::Arc;

use super::description::{Description, Family};
use super::driver::{BLIT_ALIGNMENT, Command, Driver};
use super::library::LibraryCall;
use super::memory::{MetalBuffer, Stream, locate, seconds_to_copy};
use crate::backend::pitched::Pitched;
use crate::backend::shader::{Method, Pass, Shaders};
use crate::backend::{Address, Kernel, Operands};
use crate::error::{Result, bail};
use crate::format::Float;
use crate::problem::{BatchAxis, Epilogue, Matrix, Problem};

/// MPSGraph is not known to index beyond 32 bits.
const MAX_ELEMENTS: usize = i32::MAX as usize;
/// From 32767 terms on, MPSGraph's sums are wrong on the M1 and M2.
const MAX_TERMS: usize = 32766;
/// Before macOS 14.4, a longer m or n gives wrong results (PyTorch's report 116769).
const MAX_SIDE_ON_OLD_SYSTEMS: usize = 32768;
const FIRST_SYSTEM_WITH_LONG_SIDES: (usize, usize) = (14, 4);
/// The first macOS whose MPSGraph can be kept off the Neural Engine, and the first that knows bf16.
const FIRST_SYSTEM: usize = 13;
const FIRST_SYSTEM_WITH_BF16: usize = 14;

/// A dense array of matrices, which the graph transposes if `is_transposed`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Feed {
    /// A batch of 1 is broadcast.
    pub shape: [usize; 3],
    pub is_transposed: bool,
}

/// Everything that an executable is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct GraphShape {
    pub feeds: [Feed; 2],
    pub result: [usize; 3],
    pub input: Float,
    /// The graph casts its inputs to this type before it multiplies.
    pub output: Float,
}

impl Feed {
    fn of(matrix: Matrix, batch_len: usize, batch_stride: isize) -> Option<Self> {
        let Pitched { is_transposed, rows, cols, pitch } = Pitched::of(matrix)?;
        let batch = if batch_stride == 0 { 1 } else { batch_len };
        let is_dense = pitch == cols && (batch == 1 || batch_stride == (rows * cols) as isize);
        (is_dense && batch * rows * cols <= MAX_ELEMENTS)
            .then_some(Self { shape: [batch, rows, cols], is_transposed })
    }
}

impl GraphShape {
    /// MPSGraph is unstable on an Intel GPU while a discrete one runs.
    pub fn is_supported_by(device: &Description) -> bool {
        device.system.0 >= FIRST_SYSTEM && !device.is_low_power
    }

    /// The graph that leaves the problem's sums in f32.
    pub fn of(problem: &Problem, device: &Description) -> Option<Self> {
        let axis = single_axis(problem)?;
        let feeds =
            [Feed::of(problem.a, axis.len, axis.a)?, Feed::of(problem.b, axis.len, axis.b)?];
        let knows_bf16 = device.has_matrix_units() && device.system.0 >= FIRST_SYSTEM_WITH_BF16;
        // On the M5, 16-bit arrays with three axes give wrong results (PyTorch's report 180776).
        let has_faulty_batches = device.family >= Family::Apple(10) && problem.input != Float::F32;
        let is_legal = (1..=MAX_TERMS).contains(&problem.k())
            && (problem.m().max(problem.n()) <= MAX_SIDE_ON_OLD_SYSTEMS
                || device.system >= FIRST_SYSTEM_WITH_LONG_SIDES)
            && (problem.input != Float::Bf16 || knows_bf16)
            && (axis.len == 1 || !has_faulty_batches)
            && feeds.iter().any(|feed| feed.shape[0] == axis.len)
            && axis.len * problem.m() * problem.n() <= MAX_ELEMENTS
            && problem.alignment.a.min(problem.alignment.b) >= BLIT_ALIGNMENT;
        let result = [axis.len, problem.m(), problem.n()];
        is_legal.then_some(Self { feeds, result, input: problem.input, output: Float::F32 })
    }

    /// The axes that the graph gives one of its arrays. A single product has no batch axis.
    pub fn axes<'a>(&self, shape: &'a [usize; 3]) -> &'a [usize] {
        &shape[usize::from(self.result[0] == 1)..]
    }

    /// Whether the product itself is of 16-bit arrays. For any epilogue, and for a result in `f32`,
    /// the graph widens its inputs first, because MPSGraph would round the sums.
    pub fn multiplies_in_16_bits(self, problem: &Problem) -> bool {
        self.writing_c(problem).is_some_and(|graph| graph.output != Float::F32)
    }

    pub fn result_bytes(&self) -> usize {
        self.result.iter().product::<usize>() * self.output.size()
    }

    /// The graph whose result is C itself, if the problem allows one.
    fn writing_c(self, problem: &Problem) -> Option<Self> {
        let c = Feed::of(problem.c, self.result[0], single_axis(problem)?.c)?;
        (!c.is_transposed && problem.epilogue == Epilogue::default())
            .then_some(Self { output: problem.output, ..self })
    }
}

fn single_axis(problem: &Problem) -> Option<BatchAxis> {
    match *problem.batch.axes() {
        [] => Some(BatchAxis::SINGLE),
        [axis] => Some(axis),
        _ => None,
    }
}

pub(super) struct GraphKernel<D: Driver> {
    stream: Arc<Stream<D>>,
    call: LibraryCall,
    /// The predicted time.
    seconds: f64,
    /// This graph leaves f32 sums in a workspace, for the epilogue pass.
    summing: GraphShape,
    /// This graph serves the runs with an alpha of 1 and a C that starts its buffer.
    writing_c: Option<GraphShape>,
    epilogue: Pass<Stream<D>>,
}

impl<D: Driver> GraphKernel<D> {
    pub fn new(
        shaders: &Shaders<Stream<D>>,
        stream: Arc<Stream<D>>,
        call: LibraryCall,
        summing: GraphShape,
        seconds: f64,
    ) -> Result<Self> {
        let writing_c = summing.writing_c(&call.problem);
        stream.gpu.graph(&writing_c.unwrap_or(summing))?;
        let epilogue = Pass::reduce(shaders, &stream, (Method::Epilogue, &call.problem), [1, 1])?;
        Ok(Self { stream, call, seconds, summing, writing_c, epilogue })
    }

    /// A graph can't be given an offset, so an input that has one is copied, into `copies`.
    fn feed(
        &self,
        address: Address<'_>,
        feed: Feed,
        copies: &mut Vec<MetalBuffer<D>>,
    ) -> Result<Arc<D::Buffer>> {
        let (source, room) = locate::<D>(address)?;
        let needed = feed.shape.iter().product::<usize>() * self.summing.input.size();
        if needed > room || !source.byte.is_multiple_of(BLIT_ALIGNMENT) {
            let byte = source.byte;
            bail!(InvalidArgument, "MPSGraph needs {needed} aligned bytes, not {room} at {byte}");
        }
        if source.byte == 0 {
            return Ok(source.buffer);
        }
        let copy = MetalBuffer::new(&self.stream, needed)?;
        let (target, bytes) = (copy.position(0), needed.next_multiple_of(BLIT_ALIGNMENT));
        let buffer = Arc::clone(&target.buffer);
        // SAFETY: both buffers have room for their ranges rounded up.
        unsafe {
            self.stream.queue.push(Command::Copy { source, target, bytes }, seconds_to_copy(bytes));
        }
        copies.push(copy);
        Ok(buffer)
    }
}

impl<D: Driver> Kernel for GraphKernel<D> {
    fn name(&self) -> String {
        self.call.library.name().into()
    }

    unsafe fn run(&self, operands: &Operands<'_>) -> Result<()> {
        let stream = &self.stream;
        let operands = if self.call.is_transposed { operands.transposed() } else { *operands };
        let (c, _) = locate::<D>(operands.c)?;
        let (shape, sums) = match self.writing_c {
            Some(shape) if operands.alpha == 1.0 && c.byte == 0 => (shape, None),
            _ => (self.summing, Some(MetalBuffer::new(stream, self.summing.result_bytes())?)),
        };
        let graph = stream.gpu.graph(&shape)?;
        let mut copies = Vec::new();
        let buffers = [
            self.feed(operands.a, shape.feeds[0], &mut copies)?,
            self.feed(operands.b, shape.feeds[1], &mut copies)?,
            sums.as_ref().map_or(c, |sums| sums.position(0)).buffer,
        ];
        // SAFETY: `feed` checked the inputs. The result is a dense C, which the caller vouches
        // for, or sums that were allocated for it.
        unsafe {
            stream.queue.push(Command::Graph { graph, buffers }, self.seconds);
            let Some(buffer) = &sums else { return Ok(()) };
            let a = Address::Device { buffer, byte: 0 };
            self.epilogue.launch(stream, &Operands { a, ..operands }, Address::NULL)
        }
    }
}
