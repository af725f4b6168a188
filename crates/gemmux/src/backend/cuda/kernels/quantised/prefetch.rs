//! Prefetches of weights into L2, which keep memory busy without taking registers.

use gemmux_quantised::WORD_BYTES;

use super::Spec;
use super::rows::Rows;
use crate::backend::cuda::kernels::argument;
use crate::backend::cuda::ptx::*;

/// At most this much of each tile's scales is prefetched, which covers a k of over 50,000.
const MAX_SCALE_BYTES: u32 = 128 << 10;

/// One warp's prefetches. Its steps are `stride` units apart, and stop at the unit `end`.
pub(super) struct Prefetcher<'a> {
    pub spec: &'a Spec,
    pub weights: &'a [Rows],
    pub stride: u32,
    pub end: Word,
}

impl Prefetcher<'_> {
    /// Prefetches the steps from the unit `first`, and everything after each tile's codes. This
    /// thread is number `own` of those that share the tiles.
    ///
    /// L2 is coherent, so this need not wait for the kernel before this one.
    pub fn start(&self, first: Word, (own, sharers): (Word, u32)) {
        if self.spec.shape.steps_ahead == 0 {
            return;
        }
        (0..self.spec.shape.steps_ahead).for_each(|ahead| self.codes(first + ahead * self.stride));
        let start = argument!(weights.scales);
        let end = argument!(weights.tile).min(start + MAX_SCALE_BYTES);
        for_each(start + own * WORD_BYTES as u32, end, sharers * WORD_BYTES as u32, |byte| {
            for rows in self.weights {
                prefetch_to_l2(rows.tile().element(byte, 1), Pred::ALWAYS);
            }
        });
        sync_warp();
    }

    /// Prefetches one more step, during the step from `unit`.
    pub fn advance(&self, unit: Word) {
        if let ahead @ 1.. = self.spec.shape.steps_ahead {
            self.codes(unit + ahead * self.stride);
        }
    }

    /// Each lane takes one word of all the rows.
    fn codes(&self, unit: Word) {
        let (bits, units) = (self.spec.encoding.codes.bits() as u32, self.spec.units());
        let (first, end) = (unit * bits, (unit + units).min(self.end) * bits);
        for offset in (0..units * bits).step_by(WARP as usize) {
            let word = first + offset + lane();
            for rows in self.weights {
                prefetch_to_l2(rows.tile().element(word, WORD_BYTES as u32), word.below(end));
            }
        }
    }
}
