//! The costs of a product by quantised weights: in its own kernel, and through decoded panels.

use gemmux_quantised::{Codes, TILE_ROWS, UNIT};

use super::cost::norm;
use super::{Constants, CudaCatalogue, Estimate};
use crate::backend::cuda::kernels::Slot;
use crate::backend::cuda::kernels::quantised::{self, MMA_ROWS, Method, Scaling, Stage};
use crate::backend::cuda::ptx::WgmmaTypes;
use crate::backend::gpu::waves;
use crate::backend::ranking::{CostConstants, rank};
use crate::format::{Float, Quantisation};
use crate::problem::{Alignment, ByWeights, Matrix, Problem, Role};

impl CudaCatalogue {
    /// Whether a kernel takes the problem's quantised operand, and is predicted to be faster than
    /// decoding that operand for a dense kernel.
    pub fn prefers_quantised_kernel(&self, problem: &Problem) -> bool {
        let best = |problem| rank(self, problem).first().map(|it| it.seconds);
        let Some(own) = best(problem) else { return false };
        // Two 8-bit operands would be decoded to f32, which is far slower, and inexact for integers.
        let Some(product) = problem.by_weights().filter(|it| it.problem.is_native(Role::A)) else {
            return true;
        };
        // The kernels multiply a row's padding by zeros, which gives NaN if its scale is Inf.
        if !problem.k().is_multiple_of(UNIT) {
            return false;
        }
        // Decoding would sum in another order.
        if problem.is_invariant {
            return true;
        }
        let (c, dense) = (Constants::FITTED, Problem { quantised: [None; 2], ..problem.clone() });
        let values = product.problem.n() as f64 * problem.k() as f64;
        let bytes = values * (product.weights.bytes_per_value() + problem.input.size() as f64);
        let rate = self.gpu.bytes_per_second * c.memory_efficiency * c.repack_efficiency;
        let decoding = c.repack_start / self.gpu.cycles_per_second + bytes / rate;
        best(&dense).is_none_or(|dense| own < decoding + dense)
    }
}

/// Whether a quantised problem's operands are laid out as the kernels need.
pub(super) fn is_readable(problem: &Problem) -> bool {
    let is_whole = |matrix: Matrix, stored: Quantisation| {
        let rows = (matrix.rows, stored.row_stride() as isize);
        !stored.is_blocks && matrix == Matrix::new(rows, (stored.layout.cols(), 1))
    };
    // Whether two 8-bit operands are read depends on the batch and on how A is laid out.
    let takes_codes =
        (problem.batch.len(), problem.input) == (1, Float::F32) && !problem.is_invariant;
    let has_operands = match (problem.quantised, problem.by_weights()) {
        ([Some(a), Some(b)], _) => {
            let is_aligned = problem.alignment.a.min(problem.alignment.b) >= Alignment::MAX;
            takes_codes
                && is_aligned
                && is_whole(problem.a, a)
                && is_whole(problem.b.transposed(), b)
        }
        (_, Some(ByWeights { problem, weights, .. })) => {
            (takes_codes || problem.is_native(Role::A))
                && !weights.is_blocks
                && problem.alignment.b >= 8
        }
        (_, None) => false,
    };
    has_operands && problem.is_native(Role::Bias)
}

/// The work of one block.
struct BlockCost {
    /// The cycles of one step: on a multiprocessor that has enough warps, and for one warp alone.
    throughput: f64,
    latency: f64,
    /// The cycles before the first step, and a multiprocessor's for finishing the block.
    start: f64,
    finish: f64,
    /// The cycles between two waves, in which a multiprocessor loads nothing.
    gap: f64,
}

impl Estimate<'_> {
    pub(super) fn quantised(&self, spec: &quantised::Spec) -> f64 {
        let (shape, launch, c) = (&spec.shape, self.launch, self.constants);
        let ([_, n, k], layout) = (launch.sizes, launch.weights.expect("the launch has weights"));
        let tile_bytes = layout.sections().end as f64;
        let unit_bytes = tile_bytes / layout.units() as f64;
        let work = match shape.method {
            Method::Wgmma => self.wgmma_cost(spec, unit_bytes),
            Method::Mma | Method::Fma => self.sliced_cost(spec, unit_bytes),
        };
        let steps = launch.parts.len.min(k).div_ceil(spec.units() as usize * UNIT);
        let [of_block, of_warp] =
            [shape.cluster, shape.slices()].map(|it| steps.div_ceil(it as usize) as f64);
        let all_blocks = launch.raster.items as usize * shape.cluster as usize;
        let matrices = if launch.groups.is_some() { launch.batch[0] } else { 1 };
        let copies = launch.parts.count as f64 + f64::from(spec.epilogue.reads_c);
        let memory = self.moving_bytes((matrices * n.div_ceil(TILE_ROWS)) as f64 * tile_bytes)
            + self.moving(Slot::A, 1.0)
            + self.moving(Slot::C, copies);
        // A block that isn't persistent starts by waiting twice for the offsets.
        let finds_group = launch.groups.is_some() && shape.method != Method::Wgmma;
        let latency =
            of_warp * work.latency + f64::from(finds_group) * 2.0 * c.quantised_memory_latency;
        let wave = |blocks: usize, crowding: f64| {
            let on_fullest = waves(blocks, self.gpu.multiprocessors) as f64 + crowding;
            let throughput = on_fullest * (of_block * work.throughput + work.finish);
            let memory = memory * blocks as f64 / all_blocks as f64;
            norm(c.quantised_overlap, [throughput, latency, memory]) + work.gap
        };
        // A last wave that is nearly empty can't keep memory busy, so it is priced by itself.
        let slots = self.gpu.multiprocessors * shape.blocks_per_sm as usize;
        let cycles = match (all_blocks / slots, all_blocks % slots) {
            // Blocks that start beside the previous kernel's take any free slot, and spread unevenly.
            (0, blocks) if blocks <= slots - self.gpu.multiprocessors => {
                wave(blocks, c.quantised_crowding)
            }
            (0, blocks) => wave(blocks, 0.0),
            (whole, 0) => whole as f64 * wave(slots, 0.0),
            (whole, rest) => {
                let merged = wave(slots, 0.0) * rest as f64 / slots as f64;
                let share = if shape.method == Method::Wgmma { 1.0 } else { c.quantised_last_wave };
                whole as f64 * wave(slots, 0.0)
                    + merged
                    + share * (wave(rest, 0.0) - merged).max(0.0)
            }
        };
        work.start + f64::from(launch.parts.count > 1) * c.quantised_split_k + cycles
    }

    /// A warp's instructions to decode one step of one tile. A lane has 16 weights of each unit.
    fn decoding(&self, spec: &quantised::Spec) -> f64 {
        let (c, codes) = (self.constants, spec.encoding.codes);
        let extracting = match codes {
            Codes::Bf16In12 => c.quantised_lossless,
            Codes::Integer { bits, .. } => c.quantised_plane * f64::from(bits.count_ones()),
            Codes::Table(_) => 3.2 * c.quantised_plane,
            Codes::E4M3 | Codes::E5M2 => c.quantised_plane,
        };
        let scaling = match spec.scaling() {
            Scaling::None => 0.0,
            _ if spec.shape.method == Method::Fma => c.quantised_to_f32,
            Scaling::Sums | Scaling::Mantissas => c.quantised_to_pairs,
            Scaling::Pairs => c.quantised_to_pairs + c.quantised_pair_product,
            Scaling::TwoParts => c.quantised_to_pairs + 2.0 * c.quantised_pair_product,
            Scaling::Singles => c.quantised_to_f32 + c.quantised_rounding,
        };
        16.0 * f64::from(spec.units()) * (extracting + scaling)
            + f64::from(spec.spans()) * c.quantised_group
    }

    fn sliced_cost(&self, spec: &quantised::Spec, unit_bytes: f64) -> BlockCost {
        let (shape, c) = (&spec.shape, self.constants);
        let [tiles, rows, loaded_rows, units, spans] =
            [shape.tiles, shape.rows, shape.loaded_rows(), spec.units(), spec.spans()]
                .map(f64::from);
        let (multiplying, on_tensor_cores) = match self.gpu.mma_rate(spec.input) {
            Some(rate) if shape.method == Method::Mma => {
                let scaling = if spec.scaling().is_of_sums() { 4.0 * spans } else { 0.0 };
                let products = tiles * units * rows * (TILE_ROWS * UNIT) as f64;
                let instructions = c.quantised_mma * units + scaling;
                (loaded_rows * instructions, products / (rate * c.mma_efficiency))
            }
            _ => (16.0 * units * rows * c.quantised_fma, 0.0),
        };
        let instructions = tiles * (self.decoding(spec) + multiplying)
            + units * loaded_rows * c.quantised_load
            + c.quantised_step;
        let used_rows = rows.min(self.launch.sizes[0] as f64);
        let cache_lines = units * (used_rows + tiles * (unit_bytes / 128.0).ceil());
        let from_l2 = units * (tiles * unit_bytes + used_rows * (UNIT * spec.input.size()) as f64);
        let throughput = self.overlapped([
            instructions * c.quantised_instruction * 128.0 / self.gpu.fma_rate(spec.input),
            on_tensor_cores,
            cache_lines * c.quantised_cache_line,
            from_l2 / c.quantised_l2_bytes_per_cycle,
        ]);
        let waiting = match shape.steps_ahead {
            0 => c.quantised_memory_latency,
            _ => {
                c.quantised_l2_latency + tiles * units * unit_bytes * c.quantised_prefetch_per_byte
            }
        };
        let pieces = f64::from(shape.warps * shape.tiles * shape.rows.div_ceil(MMA_ROWS));
        BlockCost {
            throughput,
            latency: waiting + instructions * c.quantised_instruction_latency,
            start: c.quantised_start,
            finish: pieces * c.quantised_piece,
            gap: c.quantised_wave_gap / f64::from(shape.blocks_per_sm.pow(2)),
        }
    }

    fn wgmma_cost(&self, spec: &quantised::Spec, unit_bytes: f64) -> BlockCost {
        let (shape, c, stage) = (&spec.shape, self.constants, Stage(*spec));
        let [tiles, warps, rows, cols, units, row_bytes] =
            [shape.tiles, shape.warps, shape.rows, shape.cols(), spec.units(), stage.row_bytes()]
                .map(f64::from);
        let is_decoded = matches!(spec.types(), WgmmaTypes::Halves(_));
        let decoding = if is_decoded { self.decoding(spec) } else { 12.0 * units };
        // Each sum takes one addition, or else six instructions that apply two scales.
        let promoting =
            f64::from(spec.promotes()) + 5.0 * f64::from(spec.stages_activation_scales());
        let instructions = tiles / warps * (decoding + promoting * rows * c.quantised_promotion)
            + c.quantised_wgmma_stage;
        let from_l2 =
            units * tiles * unit_bytes + rows.min(self.launch.sizes[0] as f64) * row_bytes;
        let multiplied = self.multiplied_rows(rows, cols, spec.row_step().into());
        let multiplying =
            multiplied * cols * row_bytes / 128.0 / c.quantised_wgmma_elements_per_cycle;
        let limits = [
            warps * instructions * c.quantised_wgmma_instruction,
            multiplying,
            from_l2 / c.quantised_wgmma_l2_bytes_per_cycle,
        ];
        let (start, reducing) = match shape.cluster {
            1 => (c.quantised_wgmma_start, 0.0),
            _ => (c.quantised_cluster_start, c.quantised_cluster_element),
        };
        let storing = c.quantised_wgmma_store_per_byte * spec.epilogue.dtype.size() as f64;
        BlockCost {
            throughput: norm(c.quantised_wgmma_overlap, limits),
            latency: c.quantised_wgmma_latency / f64::from(stage.count())
                + instructions * c.quantised_wgmma_instruction_latency,
            start,
            gap: 0.0,
            finish: multiplied * cols * (reducing + storing / f64::from(shape.cluster)),
        }
    }
}

#[cfg(test)]
mod tests {
    use gemmux_quantised::Encoding;

    use super::*;
    use crate::backend::cuda::examples::{by_weights, choices_on, codes_by_codes, problem};
    use crate::backend::cuda::gpu::Gpu;
    use crate::backend::cuda::kernels::Spec;
    use crate::format::DType;
    use crate::problem::Precision;

    fn layer(input: Float, [m, k]: [usize; 2]) -> Problem {
        by_weights(&problem(input, [1, m, 28672, k], "nt"), Encoding::examples()[0])
    }

    #[test]
    fn few_rows_read_the_weights_and_many_rows_decode_them_without_wgmma() {
        for gpu in [Gpu::H100, Gpu::A100, Gpu::RTX_4090, Gpu::T4] {
            for example in Encoding::examples() {
                let [one, few, many] = [1, 16, 1 << 16].map(|m| {
                    let layer = by_weights(&layer(Float::Bf16, [m, 4096]), example);
                    CudaCatalogue::new(gpu).prefers_quantised_kernel(&layer)
                });
                assert!(one && few && (!many || gpu.capability == 90), "{example:?} on {gpu:?}");
            }
        }
    }

    #[test]
    fn only_fast_sums_fp8_on_tensor_cores_and_integer_sums_are_never_split() {
        for problem in codes_by_codes() {
            assert!(CudaCatalogue::new(Gpu::H100).prefers_quantised_kernel(&problem));
            assert!(!CudaCatalogue::new(Gpu::A100).prefers_quantised_kernel(&problem));
            for launch in
                choices_on(&Gpu::H100, &problem).iter().flat_map(|it| &it.program.launches)
            {
                let Spec::Quantised(spec) = launch.spec else { continue };
                let sums_fp8 = matches!(spec.types(), WgmmaTypes::Fp8(_));
                assert!(!sums_fp8 || problem.precision == Precision::Fast);
                assert!(!spec.has_integer_sums() || launch.parts.count == 1);
            }
            let strict = Problem { precision: Precision::Strict, ..problem };
            assert!(!CudaCatalogue::new(Gpu::H100).prefers_quantised_kernel(&strict));
        }
    }

    #[test]
    fn operands_that_need_converting_leave_the_weights_to_be_decoded() {
        let reads = |problem| CudaCatalogue::new(Gpu::H100).prefers_quantised_kernel(&problem);
        let plain = layer(Float::F32, [2, 4096]);
        assert!(reads(plain.transposed()));
        assert!(!reads(Problem { a_format: DType::F8E4M3, ..plain.clone() }));
        assert!(!reads(Problem { quantised: [plain.quantised[1]; 2], ..plain }));
        assert!(!reads(layer(Float::F64, [2, 4096])));
        assert!(!reads(layer(Float::F32, [2, 4080])));
    }

    #[test]
    fn tensor_cores_take_neither_f32_nor_strict_products() {
        let uses_mma = |input, precision| {
            let problem = Problem { precision, ..layer(input, [8, 4096]) };
            choices_on(&Gpu::H100, &problem).iter().any(|it| it.name.contains("mma"))
        };
        assert!(uses_mma(Float::F16, Precision::Accurate));
        assert!(!uses_mma(Float::F16, Precision::Strict) && !uses_mma(Float::F32, Precision::Fast));
    }

    #[test]
    fn only_ragged_misaligned_or_permuted_activations_are_gathered() {
        let gathers = |problem| {
            matches!(choices_on(&Gpu::H100, &problem)[0].program.launches[0].spec, Spec::Gather(_))
        };
        let (plain, mut misaligned) = [(); 2].map(|()| layer(Float::F16, [4, 4096])).into();
        misaligned.alignment.a = 2;
        let permuted = Encoding::examples().into_iter().find(|it| it.2).unwrap();
        assert!(gathers(by_weights(&plain, permuted)) && gathers(misaligned));
        assert!(gathers(layer(Float::F16, [4, 4080])) && !gathers(plain));
    }
}
