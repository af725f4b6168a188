//! Checks that each back end runs on its own devices.

mod programs;
mod weights;

pub(crate) use programs::every_program;
pub(crate) use weights::{
    dequantises_every_encoding, multiplies_by_weights, product_by_weights, product_of_codes,
};

use crate::backend::{Address, Backend};
use crate::format::{Conversion, DType};

/// Converts about `len` elements of each format to each type that the device has, and compares them
/// with the host's conversion. With a `len` of 2^16, that includes every code of a 16-bit format.
///
/// The strides are reversed, permuted and broadcast, and both arrays end where their buffers do.
pub(crate) fn converts_every_format(device: &dyn Backend, len: usize) {
    let memory = device.memory().unwrap();
    let mut random = fastrand::Rng::with_seed(17);
    let pairs = DType::real_floats()
        .into_iter()
        .flat_map(|it| it.decodes_to().iter().map(move |&to| (it, to)));
    for (source, target) in pairs.filter(|(_, to)| device.info().dtypes.contains(&to.dtype())) {
        let mut bytes = vec![0; len * source.size()];
        for (code, element) in bytes.chunks_exact_mut(source.size()).enumerate() {
            // Some wide codes get leading zeros, which makes them subnormal.
            let wide = random.u64(..) >> (64 - source.bits()) >> (code % 2 * 12);
            let bits = if source.size() <= 2 { code as u64 } else { wide };
            element.copy_from_slice(&bits.to_le_bytes()[..source.size()]);
        }
        let from = memory.allocate(bytes.len()).unwrap();
        from.write(0, &bytes).unwrap();
        let rows = len as isize / 16;
        for (lens, strides, origin) in [
            ([len, 1, 1], [1, 0, 0], 0),
            ([15, rows as usize - 1, 2], [-rows, 1, 0], len + 1 - rows as usize),
        ] {
            let conversion = Conversion { source, target, lens, strides };
            let mut right = vec![0; conversion.len() * target.size()];
            let (mut found, byte) = (right.clone(), origin * source.size());
            let room = right.len().next_power_of_two();
            let (to, start) = (memory.allocate(room).unwrap(), room - right.len());
            let from = Address::Device { buffer: &*from, byte };
            // SAFETY: the strides stay within the source, and both targets have room.
            unsafe {
                conversion.run_on_host(bytes.as_ptr().add(byte), right.as_mut_ptr());
                let to = Address::Device { buffer: &*to, byte: start };
                device.convert(&conversion, from, to).unwrap();
            }
            to.read(start, &mut found).unwrap();
            let is_nan = |bytes| target.decode(bytes).is_nan();
            for (found, right) in found.chunks(target.size()).zip(right.chunks(target.size())) {
                let is_same = found == right || (is_nan(found) && is_nan(right));
                assert!(is_same, "{conversion:?}: {found:x?} is not {right:x?}");
            }
        }
    }
}
