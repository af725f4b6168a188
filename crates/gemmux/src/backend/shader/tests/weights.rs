//! Checks of the kernels that decode quantised weights. Every operand ends where its buffer does.

use gemmux_quantised::{Codes, Encoding, Tiled, WeightFormat};

use crate::backend::fixture::OperandSpec;
use crate::backend::{Address, Backend, Buffer, Operands};
use crate::check::is_among_few_encodings;
use crate::format::{Dequantisation, Float, Quantisation};
use crate::problem::{Alignment, Matrix, Problem, Role};

type Example = (WeightFormat, Encoding, bool);

/// Bytes at the end of a buffer whose size no pool rounds up.
struct AtTheEnd {
    buffer: Box<dyn Buffer>,
    byte: usize,
}

impl AtTheEnd {
    fn new(device: &dyn Backend, bytes: &[u8]) -> Self {
        let room = bytes.len().next_power_of_two().max(1024);
        let (buffer, byte) = (device.memory().unwrap().allocate(room).unwrap(), room - bytes.len());
        buffer.write(byte, bytes).unwrap();
        Self { buffer, byte }
    }

    fn address(&self) -> Address<'_> {
        Address::Device { buffer: &*self.buffer, byte: self.byte }
    }
}

fn quantisation(example: Example, shape: &[usize]) -> Quantisation {
    OperandSpec::quantised(example, shape).quantisation.unwrap()
}

fn problem_of(example: Example, input: Float, sizes @ [_, n, k]: [usize; 3]) -> Problem {
    let weights = quantisation(example, &[n, k]);
    let b = Matrix::new((k, 1), (n, weights.row_stride() as isize));
    Problem { b, quantised: [None, Some(weights)], ..Problem::plain(input, sizes) }
}

/// A product of f16 activations by the format's last example.
pub(crate) fn product_by_weights(format: WeightFormat, sizes: [usize; 3]) -> Problem {
    let example = Encoding::examples().into_iter().rfind(|it| it.0 == format).unwrap();
    problem_of(example, Float::F16, sizes)
}

/// A product of two int8 operands with one scale for each row.
pub(crate) fn product_of_codes([m, n, k]: [usize; 3]) -> Problem {
    let example = (WeightFormat::Int8, Encoding::usual(WeightFormat::Int8), false);
    let problem = problem_of(example, Float::F32, [m, n, k]);
    let a = Matrix { rows: m, ..problem.b.transposed() };
    Problem { a, quantised: [problem.quantised[1]; 2], ..problem }
}

/// Weights whose codes and scales are any bits, so that some are subnormal, Inf or NaN.
fn any_bits(example: Example, shape: &[usize], random: &mut fastrand::Rng) -> Vec<u8> {
    if example.1.codes == Codes::Bf16In12 {
        let tiled = Tiled::lossless(shape, |_, row| row.fill_with(|| random.u16(..)));
        return tiled.unwrap().bytes().into();
    }
    let tiled = Tiled::sample(example, shape, &mut || random.u32(..)).unwrap();
    let mut bytes = tiled.bytes().to_vec();
    random.fill(&mut bytes[tiled.layout().header_bytes()..]);
    bytes
}

/// Decodes two rectangles of each encoding to each type that the device has, and compares their
/// bits with the host's. The weights have `rows` rows, which must be at least 19.
pub(crate) fn dequantises_every_encoding(device: &dyn Backend, rows: usize) {
    let (mut random, shape) = (fastrand::Rng::with_seed(18), [rows, 270]);
    for example in Encoding::examples() {
        let bytes = match device.accuracy_exceptions().flushes_subnormals {
            true => Tiled::sample(example, &shape, &mut || random.u32(..)).unwrap().bytes().into(),
            false => any_bits(example, &shape, &mut random),
        };
        let (source, from) = (quantisation(example, &shape), AtTheEnd::new(device, &bytes));
        for &target in Float::ALL.iter().filter(|it| device.info().dtypes.contains(&it.dtype())) {
            for (rows, cols) in [(14..rows, 2..270), (1..3, 251..270)] {
                let mut right = vec![0; rows.len() * cols.len() * target.size()];
                let (mut found, to) = (right.clone(), AtTheEnd::new(device, &right));
                let job = Dequantisation { source, target, rows, cols };
                // SAFETY: the weights have the job's layout and rows, and both targets have room.
                unsafe {
                    job.run_on_host(bytes.as_ptr(), right.as_mut_ptr()).unwrap();
                    device.dequantise(&job, from.address(), to.address()).unwrap();
                }
                to.buffer.read(to.byte, &mut found).unwrap();
                let is_nan = |bytes| target.decode(bytes).is_nan();
                for (found, right) in found.chunks(target.size()).zip(right.chunks(target.size())) {
                    let is_same = found == right || (is_nan(found) && is_nan(right));
                    assert!(is_same, "{job:?}: {found:x?} is not {right:x?}");
                }
            }
        }
    }
}

/// Runs every kernel that decodes weights on ragged products, in a few encodings.
pub(crate) fn multiplies_by_weights(device: &dyn Backend) {
    for example in Encoding::examples() {
        let weights = quantisation(example, &[1, 1]);
        let mut inputs = [Float::Bf16, Float::F16, Float::F32].into_iter();
        let Some(input) = inputs.find(|it| is_among_few_encodings(weights, it.dtype())) else {
            continue;
        };
        for sizes in [[3, 21, 77], [6, 13, 76]] {
            multiply(device, example, input, sizes);
        }
    }
}

fn multiply(device: &dyn Backend, example: Example, input: Float, sizes @ [m, n, k]: [usize; 3]) {
    let mut random = fastrand::Rng::with_seed(19);
    let tiled = Tiled::sample(example, &[n, k], &mut || random.u32(..)).unwrap();
    let terms = Vec::from_iter((0..m * k).map(|_| f64::from(random.i8(-9..=9))));
    let mut bytes = vec![0; m * k * input.size()];
    bytes.chunks_mut(input.size()).zip(&terms).for_each(|(to, &term)| input.encode(term, to));
    let mut found = vec![0_f32; m * n];
    let [a, b, c] = [&bytes, tiled.bytes(), bytemuck::cast_slice(&found)]
        .map(|bytes| AtTheEnd::new(device, bytes));
    let [a_at, b_at, c_at] = [&a, &b, &c].map(AtTheEnd::address);
    let problem = Problem {
        output: Float::F32,
        alignment: Alignment { a: a_at.alignment(), b: b_at.alignment(), c: c_at.alignment() },
        ..problem_of(example, input, sizes)
    };
    assert!(device.reads(&problem, Role::B), "{problem}");
    let operands = Operands::plain(a_at, b_at, c_at);
    let values = Vec::from_iter(tiled.values().map(f64::from));
    for name in device.candidates(&problem).into_iter().map(|it| it.name) {
        c.buffer.clear().unwrap();
        // SAFETY: the buffers hold the problem's operands.
        unsafe { device.prepare(&problem, Some(&name)).unwrap().run(&operands).unwrap() };
        c.buffer.read(c.byte, bytemuck::cast_slice_mut(&mut found)).unwrap();
        // The bound is that of f32, so no weight may have been rounded to a 16-bit input.
        for (index, &found) in found.iter().enumerate() {
            let products = (0..k).map(|p| terms[index / n * k + p] * values[index % n * k + p]);
            let scale = (k + 8) as f64 * f64::from(f32::EPSILON);
            let bound = scale * products.clone().map(f64::abs).sum::<f64>();
            let error = (f64::from(found) - products.sum::<f64>()).abs();
            assert!(error <= bound, "{name} on {problem}: element {index} is off by {error}");
        }
    }
}
