//! Seeded complex, integer and triangular products through the public API. Their values are small
//! integers, so every result is exact.

use fastrand::Rng;
use gemmux::{AnyGemm, AnyTensor, Complex64, DType, Device, Result, Triangle};

use crate::cases::{Array, for_each_index, for_each_seed, shapes};

/// An array with any layout, whose gaps hold numbers too.
struct Numbers {
    layout: Array,
    values: Vec<Complex64>,
    tensor: AnyTensor,
}

impl Numbers {
    fn new(
        random: &mut Rng,
        dtype: DType,
        shape: Vec<usize>,
        is_input: bool,
        home: Option<&Device>,
    ) -> Result<Self> {
        let layout = Array::new(random, DType::F32, shape, is_input);
        let mut tensor = AnyTensor::zeros(dtype, [layout.data.len()])?;
        for element in tensor.as_bytes_mut()?.chunks_exact_mut(dtype.size()) {
            dtype.encode_complex(
                Complex64::new(random.i8(-2..=2).into(), random.i8(-2..=2).into()),
                element,
            );
        }
        let values = values_of(&tensor)?;
        let tensor = match home.filter(|_| random.u8(..4) > 0) {
            Some(device) => device.upload_any(tensor.view())?,
            None => tensor,
        };
        Ok(Self { layout, values, tensor })
    }

    fn at(&self, batch: &[usize], row: usize, col: usize) -> Complex64 {
        self.values[self.layout.position(&[batch, &[row, col]].concat())]
    }
}

fn values_of(tensor: &AnyTensor) -> Result<Vec<Complex64>> {
    let (dtype, on_host) = (tensor.dtype(), tensor.view().to_host()?);
    Ok(on_host.as_bytes()?.chunks_exact(dtype.size()).map(|it| dtype.decode_complex(it)).collect())
}

/// The value that a result of this type holds: rounded, or wrapped around.
fn stored(dtype: DType, value: Complex64) -> Complex64 {
    let mut bytes = (value.re as i128).to_le_bytes();
    if !dtype.is_integer() || dtype == DType::Bool {
        dtype.encode_complex(value, &mut bytes);
    }
    dtype.decode_complex(&bytes)
}

/// The types of A, B and C, all of which the device serves.
fn types(random: &mut Rng, device: &Device) -> [DType; 3] {
    use DType::{Bf16, C64, C128, F32, F64};
    let members = device.members();
    let is_served = |dtype| {
        device.name() == "auto"
            || members.iter().all(|it| it.info().unwrap().dtypes.contains(&dtype))
    };
    loop {
        let any = [(); 2].map(|()| DType::ALL[random.usize(..DType::ALL.len())]);
        let a = [C64, C64, C128, F32, F64, Bf16, any[0], any[0]][random.usize(..8)];
        let b = [a, a, a, a.part(), any[1]][random.usize(..5)];
        let c = if random.bool() { a.promoted(b) } else { a.promoted(b).accumulator() };
        if [a, b, c].into_iter().all(is_served) {
            return if random.bool() { [a, b, c] } else { [b, a, c] };
        }
    }
}

fn run(random: &mut Rng, device: &Device) -> Result<Option<String>> {
    let types @ [a_type, b_type, c_type] = types(random, device);
    let [a_shape, mut b_shape, mut c_shape] = shapes(random);
    let (rank, is_aliased) = (c_shape.len(), a_type == b_type && random.bool());
    let triangle = [None, None, Some(Triangle::Lower), Some(Triangle::Upper)][random.usize(..4)];
    let (m, k) = (a_shape[rank - 2], a_shape[rank - 1]);
    if is_aliased {
        c_shape.clone_from(&a_shape);
    }
    if is_aliased || triangle.is_some() {
        (b_shape[rank - 1], c_shape[rank - 1]) = (m, m);
    }
    let home = Some(device).filter(|it| it.info().is_some() && random.bool());
    let (a, b) = (
        Numbers::new(random, a_type, a_shape, true, home)?,
        Numbers::new(random, b_type, b_shape, true, home)?,
    );
    let mut c = Numbers::new(random, c_type, c_shape, false, home)?;
    let [alpha, beta] = [1.0, 0.0].map(|usual| match random.u8(..4) {
        0 => Complex64::new(2.0, if c_type.is_complex() { -1.0 } else { 0.0 }),
        _ => usual.into(),
    });
    let conjugates = [random.bool(), random.bool()];
    let a_view = a.layout.view(&a.tensor)?;
    let views = [a_view, if is_aliased { a_view.t() } else { b.layout.view(&b.tensor)? }];
    let [x, y] = [0, 1].map(|it| if conjugates[it] { views[it].conj() } else { views[it] });
    let gemm = AnyGemm::new(x, y).alpha(alpha).beta(beta).triangle(triangle).on(device);
    gemm.write_to(c.tensor.strided_mut(&c.layout.shape, &c.layout.strides, c.layout.offset)?)?;

    let mut expected = c.values.clone();
    let conjugated =
        |side: usize, value: Complex64| if conjugates[side] { value.conj() } else { value };
    for_each_index(&c.layout.shape, |index| {
        let (batch, row, col) = (&index[..rank - 2], index[rank - 2], index[rank - 1]);
        if triangle.is_some_and(|side| if side == Triangle::Lower { col > row } else { col < row })
        {
            return;
        }
        let of_b = |term| if is_aliased { a.at(batch, col, term) } else { b.at(batch, term, col) };
        let sum: Complex64 =
            (0..k).map(|it| conjugated(0, a.at(batch, row, it)) * conjugated(1, of_b(it))).sum();
        let old = &mut expected[c.layout.position(index)];
        *old = stored(c_type, alpha * sum + beta * *old);
    });
    let shape = &c.layout.shape;
    Ok((values_of(&c.tensor)? != expected)
        .then(|| format!("{types:?} of {shape:?}, {triangle:?}, aliased: {is_aliased}")))
}

#[test]
fn random_complex_integer_and_triangular_products_are_exact() {
    for_each_seed(run);
}
