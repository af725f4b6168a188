//! The operands' values, and where the operands lie among them.

use clap::ValueEnum;
use gemmux::DType;

use super::shape::Shape;

/// The period is a prime, so that no two rows or columns of an operand repeat each other.
const PERIOD: usize = 1_048_573;

/// This many elements give every type the 256-byte alignment that cuBLASLt's heuristics assume.
const ALIGNMENT: usize = 128;

/// An element made of this byte is a NaN in every type.
pub const POISON: u8 = 0xff;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Distribution {
    Normal,
    /// In [0, 1)
    Uniform,
    /// Normal, with one value in a thousand 10,000 times as large
    Outliers,
    /// Normal, times 2^-20 to 2^40: more than the split of f32 can serve
    Spread,
}

/// The type of a number's real and imaginary parts, and how many of them it has.
pub fn parts_of(dtype: DType) -> (DType, usize) {
    (dtype.part(), 1 + usize::from(dtype.is_complex()))
}

pub fn rounded(dtype: DType, value: f64) -> f64 {
    let mut bytes = [0; size_of::<f64>()];
    dtype.encode(value, &mut bytes);
    dtype.decode(&bytes)
}

/// Each part of a complex number is a value.
pub fn decoded(dtype: DType, bytes: &[u8]) -> Vec<f64> {
    let dtype = dtype.part();
    bytes.chunks_exact(dtype.size()).map(|element| dtype.decode(element)).collect()
}

/// An endless periodic sequence of random values, of which every input is a slice. A device
/// gets one period, and repeats it in its own memory. A complex element takes two values.
pub struct Values {
    pub dtype: DType,
    period: Vec<f64>,
}

impl Values {
    pub fn new(dtype: DType, distribution: Distribution) -> Self {
        let mut random = fastrand::Rng::with_seed(7);
        let mut draw = || {
            let scale = match distribution {
                Distribution::Uniform => return random.f64(),
                Distribution::Outliers if random.u32(..1000) == 0 => 1e4,
                Distribution::Spread => 2f64.powi(random.i32(-20..=40)),
                Distribution::Normal | Distribution::Outliers => 1.0,
            };
            let radius = (-2.0 * (1.0 - random.f64()).ln()).sqrt();
            scale * radius * (std::f64::consts::TAU * random.f64()).cos()
        };
        Self { dtype, period: (0..PERIOD).map(|_| rounded(dtype.part(), draw())).collect() }
    }

    pub fn at(&self, index: usize) -> f64 {
        self.period[index % PERIOD]
    }

    /// The bytes of one period.
    pub fn period(&self) -> Vec<u8> {
        let mut bytes = vec![0; PERIOD * self.dtype.size()];
        self.fill(self.dtype, &mut bytes);
        bytes
    }

    /// Sets `target` to the start of the sequence, in elements of `dtype`.
    pub fn fill(&self, dtype: DType, target: &mut [u8]) {
        let dtype = dtype.part();
        let (period, rest) = target.split_at_mut(target.len().min(PERIOD * dtype.size()));
        for (element, &value) in period.chunks_exact_mut(dtype.size()).zip(&self.period) {
            dtype.encode(value, element);
        }
        for repeat in rest.chunks_mut(PERIOD * dtype.size()) {
            repeat.copy_from_slice(&period[..repeat.len()]);
        }
    }
}

/// Where copies of a product's operands lie in one block of inputs and one of outputs,
/// counted in elements. The bias comes first among the inputs.
#[derive(Clone, Copy)]
pub struct Placement {
    pub copies: usize,
    bias: usize,
    a: usize,
    b: usize,
    c: usize,
    is_syrk: bool,
}

impl Placement {
    pub fn new(shape: &Shape, copies: usize) -> Self {
        let [a, b, c] = [shape.a(), shape.b(), shape.c()]
            .map(|matrix| (shape.batch * matrix.len()).next_multiple_of(ALIGNMENT));
        Self { copies, bias: shape.n.next_multiple_of(ALIGNMENT), a, b, c, is_syrk: shape.is_syrk }
    }

    /// Enough copies to fill a cache three times over, but no more than `max_copies`.
    pub fn exceeding(shape: &Shape, dtype: DType, cache_bytes: usize, max_copies: usize) -> Self {
        let copies = (3 * cache_bytes).div_ceil(shape.elements() * dtype.size());
        Self::new(shape, copies.clamp(1, max_copies))
    }

    /// Where A and B start in the inputs, and C in the outputs.
    pub fn offsets(&self, copy: usize) -> [usize; 3] {
        let a = self.bias + copy * (self.a + self.b);
        [a, if self.is_syrk { a } else { a + self.a }, copy * self.c]
    }

    pub fn input_len(&self) -> usize {
        self.offsets(self.copies)[0]
    }

    pub fn output_len(&self) -> usize {
        self.copies * self.c
    }
}
