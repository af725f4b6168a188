//! Making quantised weights from plain ones, or from codes and scales.

use gemmux_quantised::{Scaled, Tiled};

use super::{AnyTensor, AnyView, Quantised};
use crate::WeightFormat;
use crate::error::{Result, bail};
use crate::format::DType;
use crate::host::float::in_default_mode;
use crate::host::interrupt::Watch;
use crate::tensor::zeroed_vec;

impl Quantised {
    /// Quantises a matrix, or a stack of matrices, along its last axis. The work is done on this
    /// thread, is [`interruptible`](crate::interruptible), and leaves the result on the CPU.
    ///
    /// Each weight is rounded to the nearest value, after a short search for the scale that gives
    /// its group the least squared error. Nothing is calibrated, so `Gptq4` and `Awq4` only name
    /// layouts. Rows may have any length. Inf and NaN are errors, except for
    /// [`Bf16In12`](WeightFormat::Bf16In12), which takes only `bf16` and loses nothing.
    ///
    /// ```
    /// use gemmux::{Quantised, View, WeightFormat};
    ///
    /// let weights = [254.0_f32, -100.0, 0.9, 7.2];
    /// let w = Quantised::quantise(View::new(&weights, [1, 4])?.into(), WeightFormat::Int8)?;
    /// assert_eq!(w.view().decode()?.to_vec()?, [254.0, -100.0, 0.0, 8.0]);
    /// # Ok::<(), gemmux::Error>(())
    /// ```
    pub fn quantise(weights: AnyView<'_>, format: WeightFormat) -> Result<Self> {
        if weights.dtype().is_complex() {
            bail!(InvalidArgument, "{format} holds real numbers, not {}", weights.dtype());
        }
        // A device is asked for its elements once, and not for each row.
        let copy = weights.device().map(|_| weights.to_host()).transpose()?;
        let weights = copy.as_ref().map_or(weights, AnyTensor::view);
        let tiled = in_default_mode(|| match format {
            WeightFormat::Bf16In12 => lossless(weights),
            _ => Tiled::quantise(format, weights.shape(), |row, values| {
                narrow(&row_of(weights, row)?, values)
            }),
        })?;
        Self::from_tiles(tiled)
    }

    /// Copies row-major `Fp8`, `Fp8E5M2` or `Int8` codes to the CPU, with the scales that multiply
    /// them. For weights of shape `[..., n, k]`:
    ///
    /// | The scales' shape | One scale covers |
    /// |---|---|
    /// | any with one element | the tensor |
    /// | `[..., n]` or `[..., n, 1]` | a row |
    /// | `[..., 1, k]` | a column |
    /// | `[..., p, q]` | a block of `n / p` by `k / q`, one of which is a multiple of 16 |
    ///
    /// `block` is the block's rows and columns. It is needed only if the last blocks are partial.
    ///
    /// ```
    /// use gemmux::{Quantised, View, WeightFormat};
    ///
    /// let scales = View::new(&[0.5_f32, 2.0], [2])?.into();
    /// let w = Quantised::scaled(WeightFormat::Int8, &[1, 2, 3, 0xff], [2, 2], scales, None)?;
    /// assert_eq!(w.view().decode()?.to_vec()?, [0.5, 1.0, 6.0, -2.0]);
    /// # Ok::<(), gemmux::Error>(())
    /// ```
    pub fn scaled(
        format: WeightFormat,
        codes: &[u8],
        shape: impl AsRef<[usize]>,
        scales: AnyView<'_>,
        block: Option<[usize; 2]>,
    ) -> Result<Self> {
        if scales.dtype().accumulator() != DType::F32 {
            bail!(InvalidArgument, "the scales are {}: convert them to f32", scales.dtype());
        }
        let mut values = zeroed_vec(scales.array.layout.len())?;
        in_default_mode(|| narrow(&scales.to_host()?, &mut values))?;
        let (shape, scales_shape) = (shape.as_ref(), scales.shape());
        let scaled = Scaled { format, codes, shape, scales: &values, scales_shape, block };
        let (tiled, is_transposed) = scaled.repack()?;
        let weights = Self::from_tiles(tiled)?;
        Ok(if is_transposed { weights.into_transposed() } else { weights })
    }
}

fn narrow(source: &AnyTensor, target: &mut [f32]) -> Result<()> {
    target.iter_mut().zip(source.values()?).for_each(|(target, value)| *target = value as f32);
    Ok(())
}

/// A copy of one row, whose index counts through all the matrices, unless there was an interrupt.
fn row_of(mut weights: AnyView<'_>, mut row: usize) -> Result<AnyTensor> {
    if Watch::with_current(|watch| watch.poll()) {
        bail!(Interrupted, "quantising was interrupted");
    }
    for axis in (0..weights.shape().len() - 1).rev() {
        let len = weights.shape()[axis];
        weights = weights.index(axis, row % len)?;
        row /= len;
    }
    weights.to_host()
}

fn lossless(weights: AnyView<'_>) -> Result<Tiled> {
    if weights.dtype() != DType::Bf16 {
        let (format, dtype) = (WeightFormat::Bf16In12, weights.dtype());
        bail!(InvalidArgument, "{format} is lossless, so it takes only bf16 weights, not {dtype}");
    }
    let mut outcome = Ok(());
    let tiled = Tiled::lossless(weights.shape(), |row, bits| {
        if outcome.is_ok() {
            outcome = row_of(weights, row).and_then(|row| {
                row.as_bytes().map(|it| bytemuck::cast_slice_mut(bits).copy_from_slice(it))
            });
        }
    })?;
    outcome.map(|()| tiled)
}
