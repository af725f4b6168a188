//! Apple's libraries as kernels: which of them takes a problem, and their known-answer test.

use std::sync::Arc;

use super::description::Description;
use super::driver::Driver;
use super::graph::{GraphKernel, GraphShape};
use super::memory::{MetalBuffer, Stream};
use super::mps::{MpsKernel, MpsPlan};
use crate::backend::Kernel;
use crate::backend::known_answer::{self, Verdict};
use crate::backend::shader::{Shaders, is_col_major};
use crate::error::{Result, error};
use crate::problem::{Batch, BatchAxis, Bias, Epilogue, Matrix, Precision, Problem};

/// These nominal times on the host, which nobody has measured, only put the libraries in order.
const MPS_ENCODE_SECONDS: f64 = 20e-6;
const GRAPH_ENCODE_SECONDS: f64 = 100e-6;

/// A library may sum all of k in one piece, which loses too much to rounding beyond this length. It
/// is not offered such a product if the result is small enough for split-K to serve it well.
const MAX_UNSPLIT_TERMS: usize = 1 << 15;
const MAX_ELEMENTS_TO_SPLIT: usize = 1 << 18;

/// The libraries pick their own code by the sizes, so no small product can run the very same code
/// as the real one. They are tested at these sizes, which are ragged or whole tiles as the real
/// ones are.
const KNOWN_RAGGED_SIZES: [usize; 3] = [70, 70, 261];
const KNOWN_WHOLE_SIZES: [usize; 3] = [128, 128, 256];
const LIBRARY_TILE: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Library {
    Mps,
    MpsVector,
    Graph,
}

impl Library {
    pub const ALL: [Self; 3] = [Self::Mps, Self::MpsVector, Self::Graph];

    pub fn name(self) -> &'static str {
        match self {
            Self::Mps => "mps",
            Self::MpsVector => "mps_vector",
            Self::Graph => "mps_graph",
        }
    }

    pub fn is_supported_by(self, device: &Description) -> bool {
        device.supports_mps && (self != Self::Graph || GraphShape::is_supported_by(device))
    }
}

/// A problem that a library accepts.
#[derive(Clone, Debug)]
pub(super) struct LibraryCall {
    pub library: Library,
    /// The caller's problem, or `C' = B' * A'` if `is_transposed`.
    pub problem: Problem,
    pub is_transposed: bool,
    plan: LibraryPlan,
}

#[derive(Clone, Copy, Debug)]
enum LibraryPlan {
    Mps(MpsPlan),
    Graph(GraphShape),
}

impl LibraryCall {
    pub fn new(library: Library, problem: &Problem, device: &Description) -> Option<Self> {
        let is_transposed = match library {
            Library::MpsVector => problem.n() < problem.m(),
            Library::Mps | Library::Graph => is_col_major(problem.c),
        };
        let problem = if is_transposed { problem.transposed() } else { problem.clone() };
        let elements = problem.batch.len() * problem.m() * problem.n();
        let plan = match library {
            _ if problem.quantised != [None; 2] => None,
            _ if problem.k() > MAX_UNSPLIT_TERMS && elements <= MAX_ELEMENTS_TO_SPLIT => None,
            // Apple doesn't say how its libraries round.
            _ if problem.precision == Precision::Strict => None,
            Library::Mps => MpsPlan::matrix(&problem).map(LibraryPlan::Mps),
            Library::MpsVector => MpsPlan::vector(&problem).map(LibraryPlan::Mps),
            Library::Graph => GraphShape::of(&problem, device).map(LibraryPlan::Graph),
        }?;
        Some(Self { library, problem, is_transposed, plan })
    }

    pub fn host_seconds(&self) -> f64 {
        match self.plan {
            LibraryPlan::Mps(plan) => MPS_ENCODE_SECONDS * plan.encodes as f64,
            LibraryPlan::Graph(_) => GRAPH_ENCODE_SECONDS,
        }
    }

    pub fn uses_tensor_units(&self, device: &Description) -> bool {
        let takes_them = |shape: GraphShape| shape.multiplies_in_16_bits(&self.problem);
        device.has_tensor_units()
            && matches!(self.plan, LibraryPlan::Graph(shape) if takes_them(shape))
    }

    pub fn workspace_bytes(&self) -> usize {
        match self.plan {
            LibraryPlan::Mps(_) => 0,
            LibraryPlan::Graph(shape) => shape.result_bytes(),
        }
    }

    /// `seconds` is the predicted time. See [`MpsKernel`] for `fallback`.
    pub fn kernel<D: Driver>(
        self,
        (shaders, stream): (&Shaders<Stream<D>>, &Arc<Stream<D>>),
        seconds: f64,
        fallback: Option<Arc<dyn Kernel>>,
    ) -> Result<Arc<dyn Kernel>> {
        let stream = Arc::clone(stream);
        Ok(match self.plan {
            LibraryPlan::Mps(plan) => {
                Arc::new(MpsKernel { stream, call: self, plan, seconds, fallback })
            }
            LibraryPlan::Graph(shape) => {
                Arc::new(GraphKernel::new(shaders, stream, self, shape, seconds)?)
            }
        })
    }

    /// The product that tests this call. It has the same types, transpositions and epilogue, and a
    /// batch of two if the library gets a batch in one call.
    pub fn known_problem(&self) -> Problem {
        let real = &self.problem;
        let is_whole = [real.m(), real.n(), real.k()].map(|len| len.is_multiple_of(LIBRARY_TILE));
        let [m, n, k] = [0, 1, 2].map(|axis| match is_whole[axis] {
            true => KNOWN_WHOLE_SIZES[axis],
            false => KNOWN_RAGGED_SIZES[axis],
        });
        let m = if self.library == Library::MpsVector { 1 } else { m };
        let dense = |like, rows: usize, cols: usize| match is_col_major(like) {
            true => Matrix::new((rows, 1), (cols, rows as isize)),
            false => Matrix::new((rows, cols as isize), (cols, 1)),
        };
        let bias = real.epilogue.bias.map(|it| Bias { matrix: Matrix::new((m, 0), (n, 1)), ..it });
        let calls = if let LibraryPlan::Mps(plan) = self.plan { plan.encodes } else { 1 };
        let pair = |axis: &BatchAxis| {
            let stride = |real: isize, len: usize| if real == 0 { 0 } else { len as isize };
            let (a, b) = (stride(axis.a, m * k), stride(axis.b, k * n));
            BatchAxis { len: 2, a, b, c: (m * n) as isize, bias: 0 }
        };
        Problem {
            batch: Batch::new(real.batch.axes().first().filter(|_| calls == 1).map(pair)),
            a: dense(real.a, m, k),
            b: dense(real.b, k, n),
            output: real.output,
            epilogue: Epilogue { bias, ..real.epilogue },
            ..Problem::plain(real.input, [m, n, k])
        }
    }
}

pub(super) fn test<D: Driver>(
    (shaders, stream): (&Shaders<Stream<D>>, &Arc<Stream<D>>),
    (library, problem): &(Library, Problem),
) -> Result<Verdict> {
    let call = LibraryCall::new(*library, problem, &stream.gpu.description)
        .ok_or_else(|| error!(Unsupported, "it refuses the product that tests it"))?;
    let kernel = call.kernel((shaders, stream), 0.0, None)?;
    known_answer::run(problem, &*kernel, &|bytes| Ok(Box::new(MetalBuffer::new(stream, bytes)?)))
}
