//! [`Backend::convert`](crate::backend::Backend::convert), as launches of the conversion kernel.

use super::driver::{Module, Stream};
use super::kernels::{Arguments, MatrixArguments, Raster, Slot, Source, Spec, convert};
use super::queue::device_address;
use crate::backend::Address;
use crate::error::Result;
use crate::format::{Conversion, DType, Float};

/// The source code of the kernel that converts between these two types.
pub(super) fn source(source: DType, target: Float) -> Source {
    Source { first: Spec::Convert(convert::Spec { source, target }), second: None }
}

/// The arguments of each launch. An array with too many elements for one launch is halved along its
/// outermost axis, so that each half of the target has no gaps.
fn launches(conversion: Conversion, [source, target]: [u64; 2]) -> Vec<Arguments> {
    let Conversion { lens: lens @ [cols, rows, matrices], strides, .. } = conversion;
    let from = strides.map(|stride| stride as i64 * conversion.source.size() as i64);
    let to = [1, cols, cols * rows].map(|stride| (stride * conversion.target.size()) as i64);
    let tiles = [rows.div_ceil(convert::ROWS as usize), cols];
    let raster = Raster::new(tiles, 1, 1, [matrices, 1]).filter(|_| rows <= Raster::MAX_ITEMS);
    let Some(raster) = raster else {
        let axis = lens.iter().rposition(|&len| len > 1).expect("one element fits a launch");
        let (mut first, mut second, half) = (conversion, conversion, lens[axis] / 2);
        (first.lens[axis], second.lens[axis]) = (half, lens[axis] - half);
        let middle =
            |start: u64, bytes: [i64; 3]| start.wrapping_add_signed(half as i64 * bytes[axis]);
        let second = launches(second, [middle(source, from), middle(target, to)]);
        return [launches(first, [source, target]), second].concat();
    };
    let blocks = raster.items.div_ceil(convert::BLOCK.threads);
    let mut arguments = Arguments { m: rows as u32, blocks, raster, ..Arguments::default() };
    for (slot, address, [col, row, inner]) in [(Slot::A, source, from), (Slot::C, target, to)] {
        arguments.matrices[slot as usize] =
            MatrixArguments { address, row, col, inner, outer: 0, part: 0 };
    }
    vec![arguments]
}

/// Queues a conversion from the first address to the second.
///
/// # Safety
/// As for `Backend::convert`, and `module` must be the kernel for the conversion's two types.
pub(super) unsafe fn queue(
    stream: &Stream,
    module: &Module,
    conversion: &Conversion,
    addresses: [Address<'_>; 2],
) -> Result<()> {
    // SAFETY: the caller's contract, and the launches reach only the conversion's elements.
    unsafe { queue_all(stream, module, launches(*conversion, addresses.map(device_address))) }
}

/// # Safety
/// Each launch's arguments must suit the module, and reach only valid elements.
pub(super) unsafe fn queue_all(
    stream: &Stream,
    module: &Module,
    launches: Vec<Arguments>,
) -> Result<()> {
    let current = stream.enter()?;
    if stream.capture(&current)?.is_some() {
        module.note_capture();
    }
    for arguments in launches {
        // SAFETY: the caller's contract.
        unsafe { stream.launch(&current, module, arguments.blocks, &[arguments], &[])? };
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_huge_array_is_cut_into_launches_that_follow_each_other() {
        let (source, target) = (DType::F16, Float::F32);
        for lens in [[1 << 33, 1, 1], [1, (1 << 32) + 1, 1], [70_001, 300_001, 3]] {
            // The source is the target backwards, so each launch's start is known in both.
            let strides = [1, lens[0], lens[0] * lens[1]].map(|stride| -(stride as isize));
            let conversion = Conversion { source, target, lens, strides };
            let all = launches(conversion, [1 << 50, 0]);
            let mut done = 0;
            for Arguments { matrices, m, raster, .. } in &all {
                assert_eq!(matrices[Slot::A as usize].address, (1 << 50) - 2 * done);
                assert_eq!(matrices[Slot::C as usize].address, 4 * done);
                done += u64::from(raster.items / m.div_ceil(convert::ROWS)) * u64::from(*m);
            }
            assert!(all.len() > 1 && done == conversion.len() as u64, "{lens:?}");
        }
    }
}
