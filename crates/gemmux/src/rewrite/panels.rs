//! Cutting a product into tiles. A panel is the part of an operand that one tile needs.
//!
//! A device chooses its kernel and its split of k by a tile's size, and equal rows must get equal
//! results. So all tiles have one size, except along k, and the last tile along an axis overlaps the
//! one before it.

use std::array;

use crate::problem::{K_AXIS, M_AXIS, N_AXIS, Problem, Role, Space};
use crate::tensor::{AXES, Region, Sizes};

/// The operands of a product that are copied panel by panel, to a device or to another type.
#[derive(Clone, Copy)]
pub(crate) struct Copies {
    pub space: Space,
    /// The size of a copied element, by role. It is 0 for an operand that is used in place.
    pub element_bytes: [usize; 4],
    pub reads_c: bool,
    accumulator_bytes: usize,
    is_cuttable: [bool; AXES],
}

impl Copies {
    /// `problem` has the types of the copies, and `copied` is by role.
    pub fn new(problem: &Problem, copied: [bool; 4]) -> Self {
        let bytes = |role| if copied[role as usize] { problem.element_bytes(role) } else { 0 };
        Self {
            space: Space::of(problem),
            element_bytes: Role::ALL.map(bytes),
            reads_c: problem.epilogue.reads_c,
            accumulator_bytes: problem.accumulator_bytes(),
            is_cuttable: problem.cuttable_axes(),
        }
    }

    pub fn is_copied(&self, role: Role) -> bool {
        self.element_bytes[role as usize] > 0
    }

    /// The size of each operand's copy for one tile, by role.
    pub fn panel_bytes(&self, tile: Sizes) -> [usize; 4] {
        Role::ALL.map(|role| self.space.resized(tile).len(role) * self.element_bytes[role as usize])
    }

    /// The size of each operand's whole copy, by role.
    pub fn bytes(&self) -> [usize; 4] {
        self.panel_bytes(self.space.lens)
    }

    /// The size of a tile's accumulators, or 0 if its sums can go straight to C.
    pub fn sums_bytes(&self, tile: Sizes) -> usize {
        let lens = self.space.lens;
        // Where tiles overlap in a C that is updated in place, both would add to the same elements.
        let overlaps = |axis: usize| !lens[axis].is_multiple_of(tile[axis]);
        let adds_twice = self.reads_c && !self.is_copied(Role::C) && (N_AXIS..AXES).any(overlaps);
        match tile[K_AXIS] < lens[K_AXIS] || adds_twice {
            true => self.space.resized(tile).len(Role::C) * self.accumulator_bytes,
            false => 0,
        }
    }

    /// Halves the tile along the axis that saves the most memory. Each axis's saving is multiplied
    /// by its `weight`, and m, n and k stay at least `min_side` long.
    pub fn halved(
        &self,
        mut tile: Sizes,
        weight: impl Fn(usize) -> f64,
        min_side: usize,
    ) -> Option<Sizes> {
        let space = self.space.resized(tile);
        let saving = |axis: usize| {
            // An operand that is used in place counts a little, since workspace grows with it.
            let bytes = |role: Role| self.element_bytes[role as usize] as f64 + 0.01;
            let roles = Role::ALL.into_iter().filter(|&role| space.varies(role, axis));
            roles.map(|role| space.len(role) as f64 * bytes(role)).sum::<f64>() * weight(axis)
        };
        let is_long = |axis: usize| axis > M_AXIS || tile[axis] >= 2 * min_side;
        let axes =
            (0..AXES).filter(|&axis| self.is_cuttable[axis] && is_long(axis) && saving(axis) > 0.0);
        let axis = axes.max_by(|&one, &other| saving(one).total_cmp(&saving(other)))?;
        // Round lengths keep rows aligned, and kernels' tiles full.
        let half = tile[axis].div_ceil(2);
        let unit = [128, 8].into_iter().find(|unit| half >= 3 * unit).unwrap_or(1);
        tile[axis] = half.next_multiple_of(unit);
        if axis != K_AXIS {
            let len = self.space.lens[axis];
            tile[axis] = tile[axis].min(even_len(len, len.div_ceil(tile[axis])));
        }
        Some(tile)
    }
}

/// The length of each of `count` equal pieces that cover `len` with little overlap. A long piece is
/// rounded up to a multiple of 8, which keeps rows aligned.
pub(crate) fn even_len(len: usize, count: usize) -> usize {
    let least = len.div_ceil(count);
    least.next_multiple_of(if least >= 24 { 8 } else { 1 }).min(len)
}

/// The tiles of one size that cover a product.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiles {
    pub whole: Region,
    pub lens: Sizes,
}

impl Tiles {
    /// The number of tiles along each axis.
    pub fn counts(&self) -> Sizes {
        self.whole.counts(&self.lens)
    }

    pub fn len(&self) -> usize {
        self.counts().into_iter().fold(1, usize::saturating_mul)
    }

    /// The part of the product whose results come from the tile with these indices. These parts
    /// don't overlap.
    pub fn get(&self, indices: &Sizes) -> Region {
        self.whole.piece(&self.lens, indices)
    }

    /// The part of the product that is computed for a tile. At an edge it overlaps the tile before.
    pub fn computed(&self, tile: &Region) -> Region {
        let mut lens = self.lens;
        lens[K_AXIS] = tile.lens[K_AXIS];
        tile.extended_back(&lens)
    }

    /// One example of each kind of tile that may need its own kernels: each size, and the first,
    /// second and last position along k.
    pub fn kinds(&self) -> impl Iterator<Item = Region> {
        let counts = self.counts();
        let kinds = array::from_fn(|axis| match axis {
            K_AXIS => counts[axis].min(3),
            _ => 1 + usize::from(!self.whole.lens[axis].is_multiple_of(self.lens[axis])),
        });
        Region::whole(kinds).pieces([1; AXES]).map(move |kind| {
            let is_last = |axis: usize| kinds[axis] > 1 && kind.starts[axis] == kinds[axis] - 1;
            let index = |axis| if is_last(axis) { counts[axis] - 1 } else { kind.starts[axis] };
            self.get(&array::from_fn(index))
        })
    }
}
