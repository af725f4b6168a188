//! The launches that compute each tile of a product that is cut into [`Tiles`].
//!
//! Where k is cut, the parts are added up in a workspace of the accumulator's type, and the
//! epilogue runs after the last part. Every pass is a plain product, so any device can run it.

use std::sync::Arc;

use super::{Copies, Tiles};
use crate::backend::{Address, Kernel, Operands};
use crate::error::Result;
use crate::problem::{Alignment, Bias, Domain, Epilogue, K_AXIS, Problem, Role};
use crate::tensor::{AXES, Region, Sizes, Strides, compact_strides};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    /// The whole product of the tile, with its epilogue.
    Whole,
    /// `sums = A * B`
    FirstSum,
    /// `sums += A * B`
    NextSum,
    /// `sums = alpha * sums + bias`
    Scale,
    /// `C = act(sums + beta * C)`
    Finish,
}

/// A compiled kernel for each pass over each kind of tile.
pub(crate) struct Passes {
    problem: Problem,
    copies: Copies,
    tiles: Tiles,
    kernels: Vec<(Pass, Sizes, Arc<dyn Kernel>)>,
}

/// The strides of a tile's sums, which are row-major.
fn strides_of_sums(lens: &Sizes) -> Strides {
    compact_strides(lens, &std::array::from_fn(|axis| axis as isize))
}

impl Passes {
    /// `problem` has the types of the copies, and the strides of the originals. `prepare` compiles
    /// one pass, and is told whether that pass multiplies.
    pub fn new(
        problem: &Problem,
        copies: Copies,
        tiles: Tiles,
        prepare: impl Fn(&Problem, bool) -> Result<Arc<dyn Kernel>>,
    ) -> Result<Self> {
        let mut passes = Self { problem: problem.clone(), copies, tiles, kernels: Vec::new() };
        for tile in tiles.kinds() {
            for &pass in passes.for_tile(&tile) {
                let lens = passes.region(pass, &tile).lens;
                if passes.find(pass, lens).is_none() {
                    let kernel = prepare(&passes.problem_of(pass, &tile), pass.multiplies())?;
                    passes.kernels.push((pass, lens, kernel));
                }
            }
        }
        Ok(passes)
    }

    /// The problem of the first tile's first pass.
    pub fn first_problem(problem: &Problem, copies: Copies, tiles: Tiles) -> Problem {
        let passes = Self { problem: problem.clone(), copies, tiles, kernels: Vec::new() };
        let tile = tiles.get(&[0; AXES]);
        passes.problem_of(passes.for_tile(&tile)[0], &tile)
    }

    /// The kernel of the first tile's first pass.
    pub fn first_kernel(&self) -> &dyn Kernel {
        &*self.kernels[0].2
    }

    /// Whether the tile holds the end of k, and so completes its part of C.
    pub fn completes(&self, tile: &Region) -> bool {
        tile.starts[K_AXIS] + tile.lens[K_AXIS] == self.problem.k()
    }

    /// The passes that a tile needs, in order.
    fn for_tile(&self, tile: &Region) -> &'static [Pass] {
        match (tile.starts[K_AXIS] == 0, self.completes(tile)) {
            (true, true) if self.copies.sums_bytes(self.tiles.lens) == 0 => &[Pass::Whole],
            (true, true) => &[Pass::FirstSum, Pass::Scale, Pass::Finish],
            (true, false) => &[Pass::FirstSum],
            (false, false) => &[Pass::NextSum],
            (false, true) => &[Pass::NextSum, Pass::Scale, Pass::Finish],
        }
    }

    /// The region that a pass covers. If C is used in place, `Finish` leaves out the overlap with
    /// the tile before, so that `beta` is applied only once.
    fn region(&self, pass: Pass, tile: &Region) -> Region {
        match pass == Pass::Finish && !self.copies.is_copied(Role::C) {
            true => *tile,
            false => self.tiles.computed(tile),
        }
    }

    fn find(&self, pass: Pass, wanted: Sizes) -> Option<&dyn Kernel> {
        let found = self.kernels.iter().find(|it| (it.0, it.1) == (pass, wanted));
        found.map(|(.., kernel)| &**kernel)
    }

    /// Queues one tile. The operands are those of the region that is [computed](Tiles::computed)
    /// for it.
    ///
    /// # Safety
    /// As for [`Kernel::run`], with each copied operand's panel compact. `sums` must hold
    /// [`Copies::sums_bytes`], and tiles that share a part of C must follow each other along k.
    pub unsafe fn launch(
        &self,
        tile: &Region,
        operands: &Operands<'_>,
        sums: Address<'_>,
    ) -> Result<()> {
        let computed = self.tiles.computed(tile);
        let (in_sums, [alpha, beta]) = (Operands { c: sums, ..*operands }, operands.scalars());
        for &pass in self.for_tile(tile) {
            let region = self.region(pass, tile);
            let skipped_bytes = |strides: &Strides, element_bytes: usize| {
                (region.offset(strides) - computed.offset(strides)) * element_bytes as isize
            };
            let operands = match pass {
                Pass::Whole => *operands,
                Pass::FirstSum => in_sums.scaled(1.0, 0.0),
                Pass::NextSum => in_sums.scaled(1.0, 1.0),
                Pass::Scale => in_sums.scaled(0.0, alpha),
                Pass::Finish => {
                    let (problem, strides) = (&self.problem, self.copies.space.strides);
                    let in_c =
                        skipped_bytes(&strides[Role::C as usize], problem.element_bytes(Role::C));
                    let in_sums = skipped_bytes(
                        &strides_of_sums(&computed.lens),
                        problem.accumulator_bytes(),
                    );
                    let (c, bias) = (operands.c.moved_by(in_c), sums.moved_by(in_sums));
                    Operands { c, bias, ..operands.scaled(0.0, beta) }
                }
            };
            let kernel = self.find(pass, region.lens).expect("every kind of tile was prepared");
            // SAFETY: the caller's contract, and the kernel's problem has the sums in their place.
            unsafe { kernel.run(&operands)? };
        }
        Ok(())
    }

    /// Expresses a pass as a plain product. `Scale` and `Finish` have k = 0, so they run only an
    /// epilogue, and `Finish` reads the sums as its bias.
    fn problem_of(&self, pass: Pass, tile: &Region) -> Problem {
        let mut lens = self.region(pass, tile).lens;
        let copied = Role::ALL.map(|role| self.copies.is_copied(role));
        let mut space = self.copies.space.resized(lens).compacted(copied);
        let mut like = Problem { alignment: self.alignment(), ..self.problem.clone() };
        let sums = strides_of_sums(&self.tiles.computed(tile).lens);
        let accumulator = like.input.accumulator();
        match pass {
            Pass::Whole => {}
            Pass::Finish => {
                space.strides[Role::Bias as usize] = sums;
                like.epilogue.bias = Some(Bias { dtype: accumulator, matrix: like.c });
                if let Domain::Complex { conjugated, has_complex_bias, .. } = &mut like.domain {
                    (conjugated[2], *has_complex_bias) = (false, true);
                }
            }
            Pass::FirstSum | Pass::NextSum | Pass::Scale => {
                space.strides[Role::C as usize] = sums;
                (like.output, like.alignment.c) = (accumulator, Alignment::MAX);
                let bias = like.epilogue.bias.filter(|_| pass == Pass::Scale);
                like.epilogue =
                    Epilogue { reads_c: pass != Pass::FirstSum, bias, activation: None };
            }
        }
        if !pass.multiplies() {
            (lens[K_AXIS], like.b_is_packed) = (0, false);
        }
        space.resized(lens).problem(&like)
    }

    /// The alignment that every tile has. A tile of an operand that is used in place starts
    /// somewhere within it.
    fn alignment(&self) -> Alignment {
        let (space, tile) = (&self.copies.space, &self.tiles.lens);
        let of = |role: Role, origin: usize| {
            if self.copies.is_copied(role) {
                return Alignment::MAX;
            }
            let cut_axes = (0..AXES).filter(|&axis| tile[axis] < space.lens[axis]);
            let step = |axis: usize| {
                let stride = space.strides[role as usize][axis].unsigned_abs();
                // The last tile ends with the axis, unless that is k.
                let last_start = if axis == K_AXIS { 0 } else { space.lens[axis] - tile[axis] };
                let bytes = stride * self.problem.element_bytes(role);
                (tile[axis] * bytes) | (last_start * bytes)
            };
            1 << cut_axes.map(step).fold(origin, |all, step| all | step).trailing_zeros()
        };
        let Alignment { a, b, c } = self.problem.alignment;
        Alignment { a: of(Role::A, a), b: of(Role::B, b), c: of(Role::C, c) }
    }
}

impl Pass {
    fn multiplies(self) -> bool {
        !matches!(self, Self::Scale | Self::Finish)
    }
}
