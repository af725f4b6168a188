//! The emulating multiplier of the multistage kernel, which promotes after every `mma.sync`.

use super::LOW_SCALE;
use super::fallback::recompute_tile;
use super::guard::{read_rows, unscale};
use crate::backend::cuda::kernels::pipelined::mma::{Sums, TensorCores, zeros};
use crate::backend::cuda::kernels::pipelined::{
    Multiplier, Registers, Spec, TileThreads, accumulate, serpentine,
};
use crate::backend::cuda::kernels::{Epilogue, Fragment};
use crate::backend::cuda::ptx::*;
use crate::format::Float::F16;

struct ThreeProducts {
    cores: TensorCores,
    cross: Sums,
}

impl Multiplier for ThreeProducts {
    fn k_blocks(&self) -> u32 {
        self.cores.k_blocks()
    }

    fn load(&self, side: usize, tile: Word, k_block: u32) -> Vec<Real> {
        self.cores.load(side, tile, k_block)
    }

    fn multiply(&self, [a, b]: &Registers) {
        // Each operand's registers are those of its high plane, and then those of its low plane.
        let (a, b) = (Vec::from_iter(a.chunks(4)), Vec::from_iter(b.chunks(2)));
        let (rows, cols) = (self.cross.len(), self.cross[0].len());
        for (row, col) in serpentine(rows, cols) {
            let main = [(); 4].map(|()| Real::constant(F16, 0.0));
            mma(F16, &main, a[row], b[col]);
            mma(F16, &self.cross[row][col], a[rows + row], b[col]);
            mma(F16, &self.cross[row][col], a[row], b[cols + col]);
            self.cores.sums[row][col].iter().zip(main).for_each(|(&sum, main)| sum.set(sum + main));
        }
    }

    fn fragment(&self) -> Fragment {
        let Self { cores, cross } = self;
        cores.fragment_of(|pick| pick(cross).mul_add(1.0 / LOW_SCALE, pick(&cores.sums)))
    }
}

pub(super) fn generate(spec: &Spec, fallback: &Spec) {
    let new =
        |it: &Spec| Box::new(ThreeProducts { cores: TensorCores::new(it), cross: zeros(it, F16) });
    let threads = TileThreads::whole_block(spec);
    let (products, sums) =
        accumulate(spec, spec.shape.locate(), threads, new, wait_for_earlier_kernels);
    // The tile is located again, so that the mainloop need not keep it in registers.
    let (tile, corner) = spec.shape.locate();
    let cross = products.cores.fragment_of(|pick| pick(&products.cross));
    let (values, needs_fallback) =
        unscale(&tile, (&sums, &cross.values), &read_rows(&tile, &sums), threads.barrier);
    let store = || Epilogue::new(spec.epilogue, &tile).write(&Fragment { values, ..sums });
    either(needs_fallback, || recompute_tile(fallback, (tile, corner), threads), store);
}
