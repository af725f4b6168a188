//! Judges a device's conversion of a strided array against the host's.

use super::Verdict;
use crate::backend::Address;
use crate::backend::fixture::Allocator;
use crate::error::Result;
use crate::format::{Conversion, Decoder};

/// Tests `convert` with `real`'s two types, on an array whose finest axis has `cols` elements.
///
/// With at least 7, the array has every code of an 8-bit format. Of a float, it has zero, subnormal
/// values, Inf, NaN and scattered bits. `convert` gets buffers that hold all of both arrays.
pub(in crate::backend) fn run_conversion(
    real: &Conversion,
    cols: usize,
    allocate: Allocator<'_>,
    convert: &dyn Fn(&Conversion, Address<'_>, Address<'_>) -> Result<()>,
) -> Result<Verdict> {
    let conversion = Conversion { lens: [cols, 13, 3], strides: [-39, 1, 13], ..*real };
    let (source_size, target) = (real.source.size(), real.target);
    let (origin, len) = ((cols - 1) * 39 * source_size, conversion.len());
    let mut source = vec![0; len * source_size];
    for (index, element) in source.chunks_exact_mut(source_size).enumerate() {
        let bits = match real.source.decoder() {
            Decoder::Float(float) if index < 3 => {
                float.encode([-0.0, f64::NEG_INFINITY, f64::NAN][index], element);
                continue;
            }
            Decoder::Float(_) if index >= 16 => (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15),
            _ => index as u64,
        };
        element.copy_from_slice(&bits.to_le_bytes()[..source_size]);
    }
    // The elements after the target must keep their value.
    let mut found = vec![0x3c; (len + 4) * target.size()];
    let mut right = found.clone();
    // SAFETY: the strides reach exactly the source's elements from that origin, and `right` has
    // room for as many.
    unsafe { conversion.run_on_host(source.as_ptr().add(origin), right.as_mut_ptr()) };

    let (from, to) = (allocate(source.len())?, allocate(found.len())?);
    from.write(0, &source)?;
    to.write(0, &found)?;
    let at = |buffer, byte| Address::Device { buffer, byte };
    convert(&conversion, at(&*from, origin), at(&*to, 0))?;
    to.read(0, &mut found)?;
    let is_nan = |bytes| target.decode(bytes).is_nan();
    let pairs = found.chunks_exact(target.size()).zip(right.chunks_exact(target.size()));
    Ok(match pairs.filter(|&(x, y)| x != y && !(is_nan(x) && is_nan(y))).count() {
        0 => Verdict::Right,
        wrong => Verdict::Wrong(format!(
            "it got {wrong} elements of a known conversion to {target} wrong"
        )),
    })
}
