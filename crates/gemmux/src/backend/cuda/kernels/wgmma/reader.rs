//! Loading a lane's elements from a stage, for the consumers that take an operand in registers.

use super::Spec;
use crate::backend::cuda::kernels::Major;
use crate::backend::cuda::ptx::*;

pub(crate) struct Reader<'a> {
    spec: &'a Spec,
    side: usize,
    /// The offset of the lane's first element in the operand's tile.
    first: Word,
    /// The bits that this offset may have in common with that of a further element.
    shared_bits: u32,
}

impl<'a> Reader<'a> {
    /// The lane's first element is at `mn` and `k`. No lane's `k` has a bit outside `k_bits`.
    pub fn new(spec: &'a Spec, side: usize, [mn, k]: [Word; 2], k_bits: u32) -> Self {
        let rows = if spec.majors[side] == Major::Mn { k_bits } else { 0 };
        let shared_bits = (rows + 1) * SharedOperand::ROW_BYTES - 1;
        Self { spec, side, first: offset(spec, side, mn, k), shared_bits }
    }

    /// The address of the element that is `mn` rows further on, and whose k differs from the first's in
    /// the bits of `k`.
    pub fn address(&self, stage: Word, mn: u32, k: u32) -> Word {
        let further = offset(self.spec, self.side, mn.into(), k.into());
        let constant = (further & !self.shared_bits) + self.spec.plane_offset(self.side, 0);
        (self.first ^ (further & self.shared_bits)) + stage + constant
    }
}

/// The TMA's swizzle exchanges the 16-byte pieces of a row, by the row's index among eight.
fn offset(spec: &Spec, side: usize, mn: Word, k: Word) -> Word {
    let ((along, across), row_len) = (spec.majors[side].orient(mn, k), spec.method.row_len(side));
    let byte = (along % row_len * spec.method.dtype(side).size() as u32) ^ (across % 8 * 16);
    along / row_len * spec.panels(side).1 + across * SharedOperand::ROW_BYTES + byte
}
