//! The parameters of a `wgmma` kernel, and the layout of shared memory that follows from them: the
//! stages, then the epilogue's buffers, then the barriers.

use super::{Producer, WARPS_PER_WARPGROUP};
use crate::backend::cuda::kernels::{BiasKind, EpilogueSpec, Major};
use crate::backend::cuda::ptx::*;
use crate::format::Float;
use crate::problem::GroupedAxis;

/// A multiprocessor's shared memory, and what the driver keeps of it for each block.
const SHARED_BYTES: u32 = 228 * 1024;
const RESERVED_BYTES: u32 = 1024;
const MAX_STAGES: u32 = 16;
const BARRIER_BYTES: u32 = 2 * MAX_STAGES * Barrier::BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    /// The warpgroups that multiply: 1 or 2.
    pub consumers: u32,
    /// The rows of one consumer: 64 or 128.
    pub consumer_rows: u32,
    pub cols: u32,
    /// Whether two consumers take whole tiles in turn, so that one runs its epilogue during the
    /// other's mainloop. Otherwise the consumers cooperate on each tile.
    pub is_pingpong: bool,
    /// The blocks along m and n in a cluster. Each loads a share of the operand that they have in
    /// common.
    pub cluster: [u32; 2],
    /// The blocks that [share out k](super::slices): 1, or 2 in a cluster that has no others.
    pub slices: u32,
    /// See [`Block::blocks_per_sm`].
    pub blocks_per_sm: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Method {
    /// One product of this type, where `F32` is rounded to TF32 as it is loaded.
    Plain(Float),
    /// Three products of f16 planes, which [emulate](crate::backend::cuda::emulation) one of f32.
    Emulated,
    /// The same, where the consumers split an A of f32 in their registers.
    Fused,
    /// One product of f64 or f32 on the f64 tensor cores, which have only `mma.sync`.
    F64Mma(Float),
}

/// How the epilogue's results get from the registers to C.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Store {
    /// They go through shared memory and the TMA. C must be aligned, and may be column-major only
    /// if its elements have 16 bits.
    Tma(Major),
    /// They go through shared memory, so that a warp stores whole sectors of rows at any alignment.
    Staged,
    Direct,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Spec {
    pub shape: Shape,
    pub method: Method,
    pub majors: [Major; 2],
    /// An emulated product's promotion interval, in elements of k.
    pub promotion_interval: Option<u32>,
    pub store: Store,
    pub epilogue: EpilogueSpec,
}

/// A tile on which consumers cooperate, with 64 rows each.
pub(crate) const fn cooperative(rows: u32, cols: u32, cluster: [u32; 2]) -> Shape {
    let consumers = rows / 64;
    // A small block leaves room for a block of the next kernel to start beside it.
    let blocks_per_sm = if consumers == 1 && cluster[0] * cluster[1] == 1 { 2 } else { 1 };
    let (is_pingpong, slices) = (false, 1);
    Shape { consumers, consumer_rows: 64, cols, is_pingpong, cluster, slices, blocks_per_sm }
}

/// A cooperative tile whose k is shared out between two blocks.
pub(crate) const fn sliced(rows: u32, cols: u32) -> Shape {
    Shape { slices: 2, blocks_per_sm: 1, ..cooperative(rows, cols, [1, 1]) }
}

/// A tile of 256 rows, of which each consumer has half.
pub(crate) const fn tall(cols: u32, cluster: [u32; 2]) -> Shape {
    Shape { consumer_rows: 128, ..cooperative(128, cols, cluster) }
}

pub(crate) const fn pingpong(rows: u32, cols: u32, cluster: [u32; 2]) -> Shape {
    Shape { consumer_rows: rows, is_pingpong: true, ..cooperative(128, cols, cluster) }
}

impl Shape {
    /// The rows and columns of a block's tile.
    pub fn tile(&self) -> [u32; 2] {
        [self.consumer_rows * self.consumers_per_tile(), self.cols]
    }

    pub fn cluster_size(&self) -> u32 {
        self.multicast_size() * self.slices
    }

    /// The blocks whose pipelines advance together, because they load for each other.
    pub fn multicast_size(&self) -> u32 {
        self.cluster[0] * self.cluster[1]
    }

    pub fn consumers_per_tile(&self) -> u32 {
        if self.is_pingpong { 1 } else { self.consumers }
    }

    /// A consumer's first row in a tile.
    pub fn first_row_of(&self, warpgroup: Word) -> Word {
        if self.is_pingpong { Word::ZERO } else { warpgroup * self.consumer_rows }
    }

    /// The number of blocks in a cluster that use the same rows of an operand.
    pub fn sharers(&self, side: usize) -> u32 {
        self.cluster[1 - side]
    }

    /// The threads beside the consumers'. Only a whole warpgroup can give up its registers.
    pub fn producers(&self) -> u32 {
        if self.consumers > 1 { WARPGROUP } else { WARP }
    }
}

impl Method {
    /// An operand's type in shared memory.
    pub fn dtype(self, side: usize) -> Float {
        match self {
            Self::Plain(dtype) | Self::F64Mma(dtype) => dtype,
            Self::Fused if side == 0 => Float::F32,
            Self::Emulated | Self::Fused => Float::F16,
        }
    }

    pub fn is_emulated(self) -> bool {
        matches!(self, Self::Emulated | Self::Fused)
    }

    /// The number of arrays that make up an operand.
    pub fn planes(self, side: usize) -> u32 {
        if self.is_emulated() && self.dtype(side) == Float::F16 { 2 } else { 1 }
    }

    /// An operand's elements in one swizzled row.
    pub fn row_len(self, side: usize) -> u32 {
        SharedOperand::ROW_BYTES / self.dtype(side).size() as u32
    }

    /// The k of one stage.
    pub fn tile_k(self) -> u32 {
        self.row_len(1)
    }
}

impl Spec {
    /// The rows that a warp stores at once.
    pub const CHUNK_ROWS: u32 = 16;

    pub fn block(&self) -> Block {
        let shape = &self.shape;
        Block {
            threads: shape.consumers * WARPGROUP + shape.producers(),
            shared_bytes: self.barriers_offset() + BARRIER_BYTES,
            blocks_per_sm: shape.blocks_per_sm,
            cluster: shape.cluster_size(),
            tensor_maps: self.map_of_c() + u32::from(matches!(self.store, Store::Tma(_))),
        }
    }

    /// The registers of each producer thread and each consumer thread, where an even share would
    /// leave the consumers too few.
    pub fn registers(&self) -> Option<(u32, u32)> {
        (self.shape.consumers > 1).then(|| match self.method {
            // A stage of f64 may have sixteen boxes, whose corners the producer keeps.
            Method::F64Mma(_) => (72, 216),
            _ => Producer::registers(self.epilogue.grouping),
        })
    }

    /// The k that a block passes with each stage, those of other slices included.
    pub fn k_step(&self) -> u32 {
        self.method.tile_k() * self.shape.slices
    }

    /// The columns of C in a tile.
    pub fn cols_of_c(&self) -> u32 {
        self.shape.cols / self.epilogue.grouping.matrices()
    }

    /// Whether A is loaded [by rows](super::rows), and not in whole tiles.
    pub fn loads_rows(&self) -> bool {
        let grouping = self.epilogue.grouping;
        !grouping.is_plain() && self.majors[0] == Major::K && self.shape.sharers(0) == 1
    }

    /// Whether the tile suits the product's groups and gate.
    pub fn takes_grouping(&self) -> bool {
        let (grouping, shape) = (self.epilogue.grouping, &self.shape);
        let granule = if self.majors[1] == Major::K { 16 } else { self.method.tile_k() };
        // A ping-pong consumer skips the other's stages, whose number would differ from its own. A
        // cluster's tiles are in one group, and each block loads its own rows.
        let suits_groups = match grouping.axis {
            Some(GroupedAxis::Terms) => !shape.is_pingpong,
            Some(GroupedAxis::Rows) => shape.sharers(0) == 1,
            None => true,
        };
        suits_groups && (!grouping.is_gated || self.cols_of_c().is_multiple_of(granule))
    }

    /// The largest tiles leave too few registers for an epilogue that loads a value for each
    /// element.
    pub fn has_registers_for_epilogue(&self) -> bool {
        let EpilogueSpec { reads_c, bias, .. } = self.epilogue;
        let has_full_bias = matches!(bias, Some((BiasKind::Elements, _)));
        if self.method.is_emulated() {
            return !(has_full_bias && self.shape.is_pingpong);
        }
        let has_room = match self.method {
            Method::F64Mma(_) => self.store != Store::Direct && !has_full_bias,
            _ => self.shape.consumer_rows * self.shape.cols / WARPGROUP < 192,
        };
        !(reads_c || has_full_bias) || has_room
    }

    /// The index of C's tensor map, which follows those of A's planes, B's planes and `up`.
    pub fn map_of_c(&self) -> u32 {
        self.method.planes(0) + self.method.planes(1) + u32::from(self.epilogue.grouping.is_gated)
    }

    /// The TMA's box for an operand: its length along the major axis, and across it.
    pub fn operand_box(&self, side: usize) -> [u32; 2] {
        let tile_k = self.method.tile_k();
        let tile = [self.shape.tile()[0], self.cols_of_c()];
        let rows = if self.majors[side] == Major::K { tile[side] } else { tile_k };
        [self.method.row_len(side), rows / self.shape.sharers(side)]
    }

    /// An operand's tile is cut into panels along its major axis, each one swizzled row long. This
    /// gives their number and their size.
    pub fn panels(&self, side: usize) -> (u32, u32) {
        let (along, across) =
            self.majors[side].orient(self.shape.tile()[side], self.method.tile_k());
        (along.div_ceil(self.method.row_len(side)), across * SharedOperand::ROW_BYTES)
    }

    /// The size of one plane of one operand in a stage.
    pub fn plane_bytes(&self, side: usize) -> u32 {
        let (count, bytes) = self.panels(side);
        count * bytes
    }

    pub fn plane_offset(&self, side: usize, plane: u32) -> u32 {
        side as u32 * self.method.planes(0) * self.plane_bytes(0) + plane * self.plane_bytes(side)
    }

    pub fn stage_bytes(&self) -> u32 {
        self.plane_offset(1, self.method.planes(1))
    }

    /// The columns that a warp stores at once: as many as divide the tile and fit 128 bytes.
    pub fn chunk_cols(&self) -> u32 {
        (128 / self.epilogue.dtype.size() as u32).min(1 << self.cols_of_c().trailing_zeros())
    }

    pub fn chunk_bytes(&self) -> u32 {
        Self::CHUNK_ROWS * self.chunk_cols() * self.epilogue.dtype.size() as u32
    }

    /// The number of chunks that one warp stores for each tile.
    pub fn chunks(&self) -> u32 {
        self.shape.consumer_rows / 64 * (self.cols_of_c() / self.chunk_cols())
    }

    /// The size of one chunk buffer for each consumer warp.
    fn buffer_set_bytes(&self) -> u32 {
        self.shape.consumers * WARPS_PER_WARPGROUP * self.chunk_bytes()
    }

    fn available_bytes(&self) -> u32 {
        SHARED_BYTES / self.shape.blocks_per_sm - RESERVED_BYTES - BARRIER_BYTES
    }

    fn min_buffers(&self) -> u32 {
        match self.store {
            Store::Tma(_) => self.chunks().min(2),
            Store::Staged => 2,
            Store::Direct => 0,
        }
    }

    pub fn stages(&self) -> u32 {
        let left = self.available_bytes() - self.min_buffers() * self.buffer_set_bytes();
        (left / self.stage_bytes()).min(MAX_STAGES)
    }

    /// The number of chunks that one warp can have in flight to C.
    pub fn buffers(&self) -> u32 {
        let left = self.available_bytes() - self.buffers_offset();
        match self.store {
            Store::Tma(_) => (left / self.buffer_set_bytes()).min(self.chunks()),
            _ => self.min_buffers(),
        }
    }

    pub fn buffers_offset(&self) -> u32 {
        self.stages() * self.stage_bytes()
    }

    pub fn barriers_offset(&self) -> u32 {
        self.buffers_offset() + self.buffers() * self.buffer_set_bytes()
    }
}
