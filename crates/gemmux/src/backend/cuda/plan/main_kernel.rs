//! The launch of each family's main kernel, specialised for a product's layout and epilogue.

use super::grouped::most_tile_rows;
use super::{Builder, Family, Launch, Map, Parts, Product};
use crate::backend::cuda::gpu::Gpu;
use crate::backend::cuda::kernels::pipelined::{self, Unit};
use crate::backend::cuda::kernels::wgmma::{self, Method, Store};
use crate::backend::cuda::kernels::{Access, Major, Raster, Slot, Spec, direct};
use crate::backend::cuda::ptx::Target;
use crate::backend::gpu::waves;
use crate::format::Float;

impl Builder<'_> {
    /// A launch of a main kernel, with one block for each tile of the product.
    pub(super) fn tiled(
        &self,
        product: &Product,
        family: Family,
        spec: Spec,
        parts: Parts,
    ) -> Option<Launch> {
        let ([m, n], [rows, cols], [a, b]) = (product.mn(), family.tile().0, product.operands);
        // The multistage kernel runs a gated tile twice, and the others share its columns out.
        let grouping = product.grouping();
        let sharers = if matches!(spec, Spec::Pipelined(_)) { 1 } else { grouping.matrices() };
        let tiles = [m.div_ceil(rows), n.div_ceil(cols / sharers as usize)];
        let band_rows = band_rows(self.gpu, product, family, tiles);
        let mut launch =
            Launch::new(spec, [m, n, product.k()], tiles, band_rows, parts, product.batch)?;
        let band_cols = family.slots(self.gpu).div_ceil(band_rows).min(tiles[1]);
        launch.readers = [band_cols as u32, band_rows as u32];
        let can_fold = matches!(spec, Spec::Wgmma(_) | Spec::Pipelined(_));
        if let Some(slope) = product.slope([rows, cols]).filter(|_| can_fold) {
            launch.raster =
                Raster::triangular(tiles, slope, band_rows, parts.count, product.batch)?;
            launch.blocks = launch.raster.items;
        }
        if let Some(groups) = product.groups.filter(|_| grouping.has_grouped_rows()) {
            let tiles = [most_tile_rows(m, rows, groups.count), tiles[1]];
            launch.raster = Raster::new(tiles, 1, 1, [1, 1])?;
            launch.blocks = launch.raster.items;
        }
        launch.groups = product.groups;
        launch.is_scaled = product.is_scaled;
        launch.arrays[Slot::Bias as usize] = product.bias;
        Some(launch.with(Slot::A, a).with(Slot::B, b).with(Slot::C, product.c))
    }

    /// The grid of a persistent kernel, in clusters. It is the smallest that needs no more waves,
    /// because further blocks would only draw power.
    pub(super) fn persistent_grid(&self, launch: &Launch) -> u32 {
        let (items, slots) = (launch.raster.items as usize, self.family.slots(self.gpu));
        // With groups, the items are only a bound.
        let rounds = if launch.groups.is_some() { 1 } else { waves(items, slots) };
        items.div_ceil(rounds).min(slots) as u32
    }

    /// The operands must suit the TMA.
    pub fn wgmma_launch(
        &self,
        product: &Product,
        method: Method,
        shape: wgmma::Shape,
    ) -> Option<Launch> {
        let (family, parts, grouping) = (self.family, self.parts, product.grouping());
        let promotion_interval = self.choices.emulation.promotion_interval;
        // The TMA writes whole 16 bytes, even where a row ends within them.
        let takes_tma = |major| {
            let can_mask =
                major == Major::ROW && product.c.can_be_masked(major) && !grouping.scatters;
            product.c.suits_tma(major)
                && product.c.has_vectors(major)
                && (can_mask || !grouping.has_grouped_rows())
        };
        let store = match product.c.dtype {
            // In a tensor map, the parts take the place of the outer batch axis.
            _ if parts.count > 1 && product.batch[1] > 1 => Store::Direct,
            _ if product.outer.is_some() => Store::Direct,
            _ if takes_tma(Major::ROW) => Store::Tma(Major::ROW),
            Float::F16 | Float::Bf16 if takes_tma(Major::COLUMN) => Store::Tma(Major::COLUMN),
            Float::F64 => Store::Direct,
            _ if product.c.matrix.has_contiguous_rows() => Store::Staged,
            _ => Store::Direct,
        };
        let (rounds, epilogue) = (method == Method::Plain(Float::F32), product.epilogue(2));
        let majors = [0, 1].map(|side| if rounds { Major::K } else { product.major_of(side) });
        let spec = wgmma::Spec { shape, method, majors, promotion_interval, store, epilogue };
        if !spec.takes_grouping() || spec.stages() < 3 || !spec.has_registers_for_epilogue() {
            return None;
        }
        let mut launch = self.tiled(product, family, Spec::Wgmma(spec), parts)?;
        // Slices add their sums in the pipeline's stages, so they are not persistent.
        let clusters = if shape.slices > 1 { launch.blocks } else { self.persistent_grid(&launch) };
        launch.blocks = clusters.checked_mul(shape.cluster_size())?;

        // The TMA is slow on boxes that reach beyond the edge. So where loads outweigh stores, the
        // last tiles move back, and store the same values as their neighbours where they overlap.
        let may_overlap = !family.is_emulated() && !product.reads_c && grouping.is_plain();
        if parts.len >= 8 * method.tile_k() as usize && may_overlap {
            let end = product.mn().map(|len| (len as u32).next_multiple_of(8));
            launch.last_corner = [0, 1].map(|side| end[side].saturating_sub(shape.tile()[side]));
        }
        for (side, operand) in product.operands.into_iter().enumerate() {
            let (major, mut box_size) = (majors[side], spec.operand_box(side));
            if side == 0 && spec.loads_rows() {
                launch.box_rows = product.box_rows(shape.tile()[0]);
                box_size[1] = launch.box_rows;
            }
            // An operand streams if only one tile reads it, along its contiguous rows.
            let readers =
                product.mn()[1 - side] / product.groups.map_or(1, |it| [1, it.count][side]);
            let streams = major == Major::K && readers <= family.tile().0[1 - side];
            let planes = (0..method.planes(side) as isize)
                .map(|it| operand.moved_by(it * operand.part_stride));
            for array in planes.chain((side == 1 && product.is_gated).then(|| operand.of_up())) {
                let map = Map::new(array, operand.own_batch(product.batch), major, box_size);
                let map = if grouping.has_grouped_terms() { map.masked()? } else { map };
                launch.maps.push(Map { rounds, streams, ..map });
            }
        }
        if let Store::Tma(major) = store {
            let box_size = major.orient(wgmma::Spec::CHUNK_ROWS, spec.chunk_cols()).into();
            let (mut array, mut batch) = (product.c, product.batch);
            if parts.count > 1 {
                (array.batch_strides[1], batch[1]) = (array.part_stride, parts.count);
            }
            let map = Map::new(array, batch, major, box_size);
            launch.maps.push(if grouping.has_grouped_rows() { map.masked()? } else { map });
        }
        Some(launch)
    }

    pub fn pipelined_launch(
        &self,
        product: &Product,
        unit: Unit,
        mut shape: pipelined::Shape,
    ) -> Option<Launch> {
        let (input, is_fma) = (product.input(), unit == Unit::Fma);
        let has_16_bits = |dtype| matches!(dtype, Float::F16 | Float::Bf16);
        // The FMA kernel transposes a K-major operand, element by element.
        let accesses = [0, 1].map(|side| {
            let (operand, major) = (product.operands[side], product.major_of(side));
            let own = if is_fma { operand.access(4, 1) } else { operand.access(8, 8) };
            if own.major == major { own } else { Access { major, width: 1 } }
        });
        // `cp.async` can neither widen 16-bit elements nor copy single ones.
        let needs_registers = has_16_bits(input)
            && (matches!(unit, Unit::Fma | Unit::TuringMma)
                || accesses.iter().any(|it| it.width == 1));
        let uses_cp_async = self.gpu.target() >= Target::Sm80 && !needs_registers;
        // Single elements in flight take more registers than two large blocks can have.
        if unit == Unit::RaggedMma && !uses_cp_async && shape.threads() > 128 {
            shape.blocks_per_sm = 1;
        }
        let mut epilogue =
            product.epilogue(if is_fma || has_16_bits(product.c.dtype) { 4 } else { 2 });
        epilogue.clears_sign_of_zero = product.is_invariant;
        let spec = pipelined::Spec { unit, shape, input, accesses, uses_cp_async, epilogue };
        self.tiled(product, Family::Pipelined(unit, shape), Spec::Pipelined(spec), self.parts)
    }

    pub fn direct_launch(
        &self,
        product: &Product,
        spec: direct::Spec,
        parts: Parts,
    ) -> Option<Launch> {
        let launch = self.tiled(product, Family::Direct(spec.shape), Spec::Direct(spec), parts)?;
        Some(Launch { blocks: launch.blocks.div_ceil(spec.shape.teams()), ..launch })
    }
}

/// The rows of tiles in a band of the rasterisation.
fn band_rows(gpu: &Gpu, product: &Product, family: Family, [rows, cols]: [usize; 2]) -> usize {
    match family {
        Family::Direct(_) => return 1,
        // The blocks that read the same weights should run together.
        Family::Quantised(_) => return rows,
        Family::Wgmma(..) | Family::Pipelined(..) => {}
    }
    let ([a, b], slots, tile) = (product.operands, family.slots(gpu), family.tile().0);
    let straddles = [a, b].iter().any(|it| it.straddles_cache_lines(it.major()));
    let [a, b, c] = [a, b, product.c].map(|array| array.bytes([1, 1]));
    let stays_cached = |bytes: f64| c > a + b && bytes < gpu.l2_bytes as f64 / 8.0;
    match product.c.major() {
        // Neighbouring tiles share the cache lines that their rows straddle.
        _ if straddles && rows * cols <= slots => 1,
        // Where writing is most of the work, concurrent tiles should be neighbours in C's memory.
        Major::ROW if stays_cached(b) => 1,
        Major::COLUMN if stays_cached(a) => rows,
        // Otherwise they should cover a square, which needs the fewest rows of the operands.
        _ => {
            let square_rows = ((slots * tile[1]) as f64 / tile[0] as f64).sqrt();
            rows.div_ceil(((rows as f64 / square_rows).round() as usize).max(1))
        }
    }
}
