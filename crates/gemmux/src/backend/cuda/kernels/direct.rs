//! The kernel for work that reads each element about once: a matrix and a few vectors (GEMV), or
//! batches of tiny matrices. It loads from global memory into registers, with no shared-memory
//! tiles. It also serves as the split-K reduction.
//!
//! A team of threads owns a small tile of C. Its members take slices of k in turn (CUTLASS's
//! sliced-K), and then add their sums by shuffles and through shared memory, in a fixed order.

use super::{Access, Epilogue, EpilogueSpec, Fragment, Major, Run, Slot, Tile};
use crate::backend::cuda::ptx::*;
use crate::format::Float;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    /// The tile of one team.
    pub rows: u32,
    pub cols: u32,
    /// The elements of k that one thread takes in each iteration.
    pub thread_k: u32,
    /// The threads in a team.
    pub team: u32,
    /// The threads of this many teams alternate, so that a warp reads neighbouring columns. It is
    /// at most 32.
    pub interleaved: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Spec {
    pub shape: Shape,
    pub input: Float,
    pub operation: Operation,
    pub epilogue: EpilogueSpec,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Operation {
    Multiply([Access; 2]),
    /// The split-K reduction adds the k matrices in A, which are read in vectors of this width. Its
    /// tile has one row.
    AddParts(u32),
}

impl Shape {
    pub fn threads(&self) -> u32 {
        (self.team * self.interleaved).max(256)
    }

    pub fn teams(&self) -> u32 {
        self.threads() / self.team
    }

    /// The elements of k that a team takes in each iteration.
    pub fn tile_k(&self) -> u32 {
        self.thread_k * self.team
    }

    fn members_per_warp(&self) -> u32 {
        self.team.min(WARP / self.interleaved)
    }

    fn warps_per_team(&self) -> u32 {
        self.team / self.members_per_warp()
    }
}

impl Spec {
    pub fn block(&self) -> Block {
        let shape = &self.shape;
        let tile_bytes = shape.rows * shape.cols * self.input.accumulator().size() as u32;
        let tiles = match shape.warps_per_team() {
            1 => 0,
            warps => warps * shape.teams(),
        };
        Block::plain(shape.threads(), tiles * tile_bytes, 1)
    }

    /// The consecutive elements of k that one thread takes before the next member's turn.
    pub fn k_run(&self) -> u32 {
        let Operation::Multiply(accesses) = self.operation else { return 1 };
        let k_major = accesses.into_iter().filter(|access| access.major == Major::K);
        k_major.map(|access| access.width).max().unwrap_or(1)
    }
}

/// A thread's rows of one operand.
struct OperandRows {
    dtype: Float,
    access: Access,
    /// The address of each row, or of each vector of rows, at the thread's next k.
    pointers: Vec<Long>,
    k_stride: Long,
}

impl OperandRows {
    /// Rows beyond the edge read the last rows again, so the loop needs no test for them.
    fn new(
        dtype: Float,
        access: Access,
        (start, row_stride, k_stride): (Long, Long, Long),
        (first, count, total): (Word, u32, Word),
    ) -> Self {
        let together = if access.major == Major::Mn { access.width } else { 1 };
        let row = |offset| (first + offset).min(total - together);
        let offsets = (0..count).step_by(together as usize);
        let pointers =
            offsets.map(|offset| start.step(row(offset), row_stride).variable()).collect();
        Self { dtype, access, pointers, k_stride }
    }

    /// Loads the rows' values at each of `count` indices of k from `offset`. They are zeros unless
    /// `inside`.
    fn load(&self, offset: u32, count: u32, inside: Pred) -> Vec<Vec<Real>> {
        let Access { major, width } = self.access;
        let element_bytes = self.dtype.size() as u32;
        let together = if major == Major::K { width } else { 1 };
        let run = Run { element_bytes, width: together, stride: self.k_stride };
        let mut values = vec![Vec::new(); count as usize];
        for k in (0..count).step_by(together as usize) {
            for &pointer in &self.pointers {
                let words = load(run.at(pointer, offset + k), width * element_bytes, inside);
                for (index, value) in (0..).zip(unpack(self.dtype, &words, width)) {
                    values[(k + index % together) as usize].push(value);
                }
            }
        }
        values
    }

    fn advance(&self, k: u32) {
        for pointer in &self.pointers {
            pointer.set(pointer.step(k, self.k_stride));
        }
    }
}

pub(crate) fn generate(spec: &Spec) {
    let shape = &spec.shape;
    let member = thread() / shape.interleaved % shape.team;
    let team = thread() / (shape.interleaved * shape.team) * shape.interleaved
        + thread() % shape.interleaved;
    let item = block() * shape.teams() + team;
    // Teams without an item repeat the last one, because they must still reach the barrier.
    let tile = Tile::locate(item.min(Tile::items() - 1));
    let (row, col) = (tile.row * shape.rows, tile.col * shape.cols);
    let (start, end) = tile.k_range();
    let start = start + member * spec.k_run();
    let operands = operands(spec, &tile, [row, col], start);
    let zeros = |_| (0..shape.cols).map(|_| Real::constant(spec.input, 0.0)).collect();
    let sums: Vec<Vec<_>> = (0..shape.rows).map(zeros).collect();

    wait_for_earlier_kernels();
    for_each(start, end, shape.tile_k(), |k| accumulate(spec, &operands, end - k, &sums));
    reduce_team(shape, team, member, &sums.concat());

    exit_if(member.above(0) | !item.below(Tile::items()));
    let (rows, cols) = ((0..shape.rows).collect(), (0..shape.cols).collect());
    Epilogue::new(spec.epilogue, &tile).write(&Fragment { row, col, rows, cols, values: sums });
}

fn operands(spec: &Spec, tile: &Tile, [row, col]: [Word; 2], k: Word) -> Vec<OperandRows> {
    let rows = [(row, spec.shape.rows, Slot::A.rows()), (col, spec.shape.cols, Slot::B.rows())];
    match spec.operation {
        Operation::Multiply(accesses) => {
            let operand = |index: usize| {
                let slot = Slot::OPERANDS[index];
                let start = slot.origin(tile).step(k, slot.col_stride());
                let walk = (start, slot.row_stride(), slot.col_stride());
                OperandRows::new(spec.input, accesses[index], walk, rows[index])
            };
            vec![operand(0), operand(1)]
        }
        Operation::AddParts(width) => {
            let (slot, access) = (Slot::A, Access { major: Major::Mn, width });
            let start = slot.origin(tile).step(row, slot.row_stride()).step(k, slot.part_stride());
            let walk = (start, slot.col_stride(), slot.part_stride());
            vec![OperandRows::new(spec.input, access, walk, rows[1])]
        }
    }
}

fn accumulate(spec: &Spec, operands: &[OperandRows], k_left: Word, sums: &[Vec<Real>]) {
    let run = spec.k_run();
    let offsets = (0..spec.shape.tile_k()).step_by((run * spec.shape.team) as usize);
    let load_all = |offset| -> Vec<_> {
        let inside = k_left.above(offset);
        operands.iter().map(|operand| operand.load(offset, run, inside)).collect()
    };
    for values in offsets.map(load_all).collect::<Vec<_>>() {
        for k in 0..run as usize {
            for (row, sums) in sums.iter().enumerate() {
                for (col, &sum) in sums.iter().enumerate() {
                    match &values[..] {
                        [a, b] => sum.accumulate(a[k][row], b[k][col]),
                        _ => sum.set(sum + values[0][k][col]),
                    }
                }
            }
        }
    }
    operands.iter().for_each(|operand| operand.advance(spec.shape.tile_k()));
}

/// Adds up the team's sums in a fixed order, and leaves the totals with its first member.
fn reduce_team(shape: &Shape, team: Word, member: Word, sums: &[Real]) {
    let (in_a_warp, warps) = (shape.members_per_warp(), shape.warps_per_team());
    for level in 0..in_a_warp.ilog2() {
        for &sum in sums {
            sum.set(sum + shuffle_xor(sum, shape.interleaved << level));
        }
    }
    if warps == 1 {
        return;
    }
    let dtype = sums[0].dtype();
    let size = dtype.size() as u32;
    let first = shared_base() + team * size;
    let place = |index: u32, warp: Word| first + (warp + index * warps) * (shape.teams() * size);
    for (index, &sum) in (0..).zip(sums) {
        let is_warp_leader = (member % in_a_warp).equals(0);
        store(place(index, member / in_a_warp), size, &pack(dtype, &[sum]), is_warp_leader);
    }
    sync_block();
    exit_if(member.above(0));
    let add_sums_of = |warp: Word| {
        for (index, &sum) in (0..).zip(sums) {
            sum.set(sum + load_real(place(index, warp), dtype));
        }
    };
    // When the loop is unrolled, all its loads come first, and each takes a register.
    if sums.len() as u32 * warps <= 128 {
        (1..warps).map(Word::from).for_each(add_sums_of);
    } else {
        for_each(1.into(), warps.into(), 1, add_sums_of);
    }
}
