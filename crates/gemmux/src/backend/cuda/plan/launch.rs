//! One launch of a kernel: its specialisation, its grid, its arrays and its tensor maps.

use gemmux_quantised::TileLayout;

use super::{Array, Place};
use crate::backend::cuda::kernels::quantised::WeightArguments;
use crate::backend::cuda::kernels::{
    Arguments, GroupArguments, Index, Major, Raster, Slot, Source, Spec,
};
use crate::backend::gpu::SplitK;
use crate::format::Float;
use crate::problem::Groups;

#[derive(Clone, Debug)]
pub(crate) struct Launch {
    pub spec: Spec,
    pub blocks: u32,
    pub arrays: [Option<Array>; Slot::COUNT],
    pub maps: Vec<Map>,
    /// The product's m, n and k.
    pub sizes: [usize; 3],
    pub batch: [usize; 2],
    pub parts: Parts,
    /// No tile of `wgmma` starts beyond this row or this column.
    pub last_corner: [u32; 2],
    /// See [`Arguments::readers_of_a`].
    pub readers: [u32; 2],
    pub raster: Raster,
    /// See [`Product::is_scaled`](super::Product::is_scaled).
    pub is_scaled: bool,
    /// The layout of B, if it is quantised.
    pub weights: Option<TileLayout>,
    pub groups: Option<Groups>,
    /// See [`GroupArguments::box_rows`].
    pub box_rows: u32,
    /// See [`Arguments::run_stages`].
    pub run_stages: u32,
    /// See [`Source`].
    pub second_job: Option<Box<Launch>>,
}

/// The parameters of a tensor map, apart from its address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Map {
    pub array: Array,
    pub batch: [usize; 2],
    pub major: Major,
    /// The length of one copy along the major axis, and across it.
    pub box_size: [u32; 2],
    /// Whether loads round f32 to TF32.
    pub rounds: bool,
    /// Whether loads prefetch the next 128 bytes into L2, for the next k tile.
    pub streams: bool,
    /// Whether a box's rows are swizzled in shared memory.
    pub swizzles: bool,
}

impl Map {
    /// A swizzled map whose loads do no more than copy.
    pub fn new(array: Array, batch: [usize; 2], major: Major, box_size: [u32; 2]) -> Self {
        Self { array, batch, major, box_size, rounds: false, streams: false, swizzles: true }
    }
}

/// Split-K's parts, which all have the same length. The last may reach beyond k.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parts {
    pub count: usize,
    pub len: usize,
}

impl Parts {
    pub fn new(k: usize, tile_k: usize, max_count: usize) -> Self {
        let split = SplitK::new(k.div_ceil(tile_k), max_count);
        Self { count: split.parts, len: split.steps_per_part * tile_k }
    }
}

impl Launch {
    /// A launch with one block for each work item, and no arrays yet.
    pub fn new(
        spec: Spec,
        sizes: [usize; 3],
        tiles: [usize; 2],
        band_rows: usize,
        parts: Parts,
        batch: [usize; 2],
    ) -> Option<Self> {
        let raster = Raster::new(tiles, band_rows, parts.count, batch)?;
        Some(Self {
            spec,
            blocks: raster.items,
            arrays: [None; Slot::COUNT],
            maps: Vec::new(),
            sizes,
            batch,
            parts,
            last_corner: [i32::MAX as u32; 2],
            readers: [1; 2],
            raster,
            is_scaled: false,
            weights: None,
            groups: None,
            box_rows: 0,
            run_stages: 0,
            second_job: None,
        })
    }

    pub fn with(mut self, slot: Slot, array: Array) -> Self {
        self.arrays[slot as usize] = Some(array);
        self
    }

    pub fn with_second_job(self, job: Self) -> Self {
        Self { second_job: Some(Box::new(job)), ..self }
    }

    pub fn source(&self) -> Source {
        Source { first: self.spec, second: self.second_job.as_ref().map(|job| job.spec) }
    }

    /// This launch as its own first job, and then its second job.
    pub fn jobs(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.second_job.as_deref())
    }

    /// The size of the grid. A fallback has no blocks of its own.
    pub fn all_blocks(&self) -> u32 {
        let beside = self.second_job.as_ref().filter(|job| job.spec.prepares());
        self.blocks + beside.map_or(0, |job| job.blocks)
    }

    pub fn array(&self, slot: Slot) -> Option<&Array> {
        self.arrays[slot as usize].as_ref()
    }

    /// This job's arguments, in a product of `input`s.
    pub fn arguments(
        &self,
        input: Float,
        [alpha, beta]: [f64; 2],
        origin: impl Fn(Place) -> u64,
    ) -> Arguments {
        let bits = |value: f64| match input {
            Float::F64 => value.to_bits(),
            Float::F32 | Float::F16 | Float::Bf16 => (value as f32).to_bits().into(),
        };
        let Self { last_corner: [last_row, last_col], blocks, raster, run_stages, .. } = *self;
        let matrices =
            self.arrays.map(|it| it.map(|it| it.arguments(origin(it.place))).unwrap_or_default());
        let (alpha, beta) = (bits(if self.is_scaled { alpha } else { 1.0 }), bits(beta));
        let ([m, n, k], part_len) = (self.sizes.map(|size| size as u32), self.parts.len as u32);
        let weights = self.weights.as_ref().map(WeightArguments::new).unwrap_or_default();
        Arguments {
            matrices,
            alpha,
            beta,
            m,
            n,
            k,
            part_len,
            run_stages,
            last_row,
            last_col,
            readers_of_a: self.readers[0],
            readers_of_b: self.readers[1],
            blocks,
            raster,
            weights,
            groups: self.group_arguments(origin),
            ..Arguments::default()
        }
    }

    fn group_arguments(&self, origin: impl Fn(Place) -> u64) -> GroupArguments {
        let up = [(Place::Up, Place::B), (Place::UpBias, Place::Bias)]
            .map(|(up, gate)| origin(up).wrapping_sub(origin(gate)));
        let mut arguments = GroupArguments { up, box_rows: self.box_rows, ..Default::default() };
        let Some(Groups { count, offsets, gather, scatter, .. }) = self.groups else {
            return arguments;
        };
        (arguments.count, arguments.fault) = (count as u32, origin(Place::FaultFlag));
        for (index, indices, place) in [
            (Index::Offsets, Some(offsets), Place::Offsets),
            (Index::Gather, gather, Place::Gather),
            (Index::Scatter, scatter, Place::Scatter),
        ] {
            let own = indices.map(|it| index.arguments(it, origin(place)));
            arguments.indices[index as usize] = own.unwrap_or_default();
        }
        arguments
    }
}
