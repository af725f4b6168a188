//! The tiles of an induced product, their arrays in the workspace, and their real problems.

use std::array;

use super::method::{Choice, Method, conjugated};
use crate::backend::Backend;
use crate::problem::{
    Alignment, Domain, Epilogue, K_AXIS, M_AXIS, N_AXIS, Problem, Rest, Role, Space, Triangular,
};
use crate::rewrite::panels::MIN_SIDE;
use crate::rewrite::workspace::{HOST_WORKSPACE_BYTES, part_ends};
use crate::rewrite::{Tiles, even_len};
use crate::tensor::{AXES, Region, Sizes, Strides};

/// A GPU's kernels may prepare each operand again for each tile, so tiles should be few.
const DEVICE_WORKSPACE_BYTES: usize = 1 << 30;

/// Rows of the workspace that are at least four times this long are padded to a multiple of it.
const ROW_MULTIPLE: usize = 16;

/// An expanded B with fewer columns has its parts along k, for kernels that take dot products.
const MAX_THIN_COLS: usize = 4;

pub(super) const ROLES: [Role; 3] = [Role::A, Role::B, Role::C];

/// The axes of the columns and the rows of A, B and C.
pub(super) const MATRIX_AXES: [[usize; 2]; 3] =
    [[K_AXIS, M_AXIS], [N_AXIS, K_AXIS], [N_AXIS, M_AXIS]];

/// How a complex product, or one triangle of a real one, runs on one device.
pub(in crate::rewrite) struct InducedPlan {
    /// The caller's problem, transposed if the choice says so.
    pub(super) problem: Problem,
    pub(super) choice: Choice,
    pub(super) space: Space,
    pub(super) tiles: Tiles,
}

/// An array of one tile in the workspace.
pub(super) struct Stored {
    pub strides: Strides,
    /// The elements from each row to its twin, if rows come in pairs.
    pub twin: Option<isize>,
    pub bytes: usize,
}

impl InducedPlan {
    pub fn new(device: &dyn Backend, problem: &Problem) -> Self {
        let budget = device.memory().map_or(HOST_WORKSPACE_BYTES, |memory| {
            let share =
                device.info().memory_bytes.map_or(usize::MAX, |bytes| (bytes / 16) as usize);
            DEVICE_WORKSPACE_BYTES.min(share).min(memory.largest_buffer_bytes() / 2)
        });
        Self::within(budget, device, problem)
    }

    pub fn within(budget: usize, device: &dyn Backend, problem: &Problem) -> Self {
        let choice = Choice::new(problem, device.abilities());
        let problem = if choice.is_transposed { problem.transposed() } else { problem.clone() };
        let space = Space::of(&problem);
        let tiles = Tiles { whole: space.region(), lens: space.lens };
        Self { problem, choice, space, tiles }.with_b_cut_to(budget / 8 * 5).cut_to(budget)
    }

    /// The same plan with tiles that are halved until they fit the budget.
    pub(super) fn cut_to(mut self, budget: usize) -> Self {
        while let Some(half) = self.halved(budget, |axis| !self.decides_the_order(axis)) {
            self.tiles.lens = half;
            // Tiles that overlap would both add to a C that is updated in place.
            let overlaps = |axis: usize| !self.space.lens[axis].is_multiple_of(half[axis]);
            self.choice.copies[2] |= self.problem.epilogue.reads_c && (N_AXIS..AXES).any(overlaps);
        }
        self
    }

    /// Halves a tile that exceeds the budget, along the axis that saves the most memory. A cut of k
    /// costs passes over the sums, so it comes last, unless the other cuts would spoil a triangle.
    pub(super) fn halved(&self, budget: usize, may_cut: impl Fn(usize) -> bool) -> Option<Sizes> {
        if self.workspace_offsets()[3] <= budget {
            return None;
        }
        let (tile, bytes) = (self.tiles.lens, |lens| {
            ROLES.map(|it| self.stored(it, lens).bytes).iter().sum::<usize>()
        });
        let half = |axis: usize| {
            let (mut half, whole) = (tile, self.space.lens[axis]);
            half[axis] = even_len(whole, 2 * whole.div_ceil(tile[axis].max(1)).max(1));
            let is_long = tile[axis] >= 2 * MIN_SIDE;
            let tier = match axis {
                K_AXIS if is_long && self.problem.triangle.is_some() => 0,
                K_AXIS if is_long => 2,
                _ if axis > M_AXIS => 0,
                _ if is_long => 1,
                _ => 3,
            };
            // A cut that saves little only makes more tiles.
            (bytes(half) < bytes(tile) / 8 * 7).then_some(((tier, bytes(half)), half))
        };
        (0..AXES)
            .filter(|&axis| may_cut(axis))
            .filter_map(half)
            .min_by_key(|(rank, _)| *rank)
            .map(|(_, half)| half)
    }

    /// Whether an expanded B has its parts along k, which it also has if it is stored that way.
    pub(super) fn expands_along_k(&self) -> bool {
        let b = self.problem.b;
        b.cols < MAX_THIN_COLS || (!b.has_contiguous_rows() && b.transposed().has_contiguous_rows())
    }

    /// The layout of A, B or the sums in the workspace, for a tile of this size.
    pub(super) fn stored(&self, role: Role, lens: Sizes) -> Stored {
        let (Choice { method, copies, .. }, mut strides) = (self.choice, [0; AXES]);
        if !copies[role as usize] {
            return Stored { strides, twin: None, bytes: 0 };
        }
        let [cols, rows] = MATRIX_AXES[role as usize];
        let (is_turned, has_twins) = match (role, method) {
            (Role::A, Method::Outer) => (true, false),
            (Role::B, Method::Expanded) => (self.expands_along_k(), true),
            (Role::C, Method::Outer) => (false, true),
            _ => (false, false),
        };
        let (along, down) = if is_turned { (rows, cols) } else { (cols, rows) };
        let row_len = lens[along].next_multiple_of(if lens[along] >= 4 * ROW_MULTIPLE {
            ROW_MULTIPLE
        } else {
            1
        });
        let mut len = row_len << usize::from(has_twins);
        strides[along] = 1;
        for axis in
            [down].into_iter().chain((M_AXIS + 1..AXES).filter(|&it| self.space.varies(role, it)))
        {
            (strides[axis], len) = (len as isize, len.saturating_mul(lens[axis]));
        }
        let size = match role {
            Role::C => self.problem.accumulator_bytes(),
            _ => self.problem.element_bytes(role),
        };
        let bytes = len.saturating_mul(size).min(usize::MAX / 4);
        Stored { strides, twin: has_twins.then_some(row_len as isize), bytes }
    }

    /// The offsets in the workspace of A, B and the sums. The last entry is the workspace's size.
    pub(super) fn workspace_offsets(&self) -> [usize; 4] {
        let [a, b, c] = ROLES.map(|role| self.stored(role, self.tiles.lens).bytes);
        part_ends([0, a, b, c])
    }

    /// The real product of a tile, given the alignment of what it uses in place.
    pub(super) fn real_problem(&self, tile: &Region, alignment: Alignment) -> Problem {
        let Self { problem, choice: Choice { method, copies, .. }, .. } = self;
        let lens = array::from_fn(|axis| tile.lens[axis] << usize::from(method.doubles(axis)));
        let mut space = self.space.resized(lens);
        for (index, role) in ROLES.into_iter().enumerate() {
            let strides = &mut space.strides[index];
            if copies[index] {
                *strides = self.stored(role, self.tiles.lens).strides;
            }
            if problem.dtype(role).is_some_and(|dtype| dtype.is_complex()) {
                for (axis, stride) in strides.iter_mut().enumerate() {
                    let is_own = MATRIX_AXES[index].contains(&axis);
                    *stride = real_stride(
                        (self.space.lens[axis], *stride),
                        is_own && method.doubles(axis),
                    );
                }
            }
        }
        let [a, b, c] = array::from_fn(|it| match copies[it] {
            true => Alignment::MAX,
            false => [alignment.a, alignment.b, alignment.c][it],
        });
        let mut like = Problem { alignment: Alignment { a, b, c }, ..real_types(problem, *method) };
        like.epilogue.reads_c = tile.starts[K_AXIS] > 0 || (problem.epilogue.reads_c && !copies[2]);
        if copies[2] {
            like.output = like.output.accumulator();
        } else if *method == Method::Outer {
            let [a, b, _] = conjugated(problem);
            like.domain = Domain::Outer { conjugated: [a, b] };
        }
        let is_diagonal = |axes: Sizes| axes[M_AXIS] == axes[N_AXIS];
        let triangle = like.triangle.filter(|_| is_diagonal(tile.starts) && is_diagonal(tile.lens));
        let rest = |it: Triangular| if copies[2] { Rest::Unneeded } else { it.rest };
        let triangle = triangle.map(|it| Triangular { rest: rest(it), is_hermitian: false, ..it });
        match self.transposes_back() {
            true => (space.transposed())
                .triangular_problem(&like.transposed(), triangle.map(Triangular::transposed)),
            false => space.triangular_problem(&like, triangle),
        }
    }
}

/// A complex axis's stride in real numbers. Along an axis that holds both parts, it is half as long.
#[inline]
pub(super) fn real_stride((len, stride): (usize, isize), is_doubled: bool) -> isize {
    match is_doubled {
        true if len == 1 && stride == 0 => 1,
        true => stride,
        false => 2 * stride,
    }
}

/// The problem with the types and the triangle of its real product, but still its own matrices.
#[inline]
pub(super) fn real_types(problem: &Problem, method: Method) -> Problem {
    let [a, b, _] = conjugated(problem);
    let is_interleaved = method == Method::Interleaved;
    let block = [M_AXIS, N_AXIS].map(|axis| 1 + u8::from(method.doubles(axis)));
    Problem {
        a_format: problem.a_format.part(),
        b_format: problem.b_format.part(),
        domain: if is_interleaved {
            Domain::Interleaved { conjugated: [a, b] }
        } else {
            Domain::Real
        },
        epilogue: Epilogue { bias: None, ..problem.epilogue },
        triangle: problem.triangle.map(|it| Triangular { block, ..it }),
        ..problem.clone()
    }
}
