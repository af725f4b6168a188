//! The block sizes of the loop nest, and how the microkernel reaches B.
//!
//! | Size | What it bounds | Where that stays |
//! |---|---|---|
//! | MR x NR | a tile of C | the registers |
//! | KC | an MR x KC micro-panel of A | a quarter to a half of L1 |
//! | NC | a KC x NC block of B | half of L2, or a quarter if the next block is prefetched |
//! | MC | MC rows of packed A, or of sums that await the epilogue | half of L1 |

use gemmux_microkernels::{CACHE_LINE, MIN_PREFETCHING_COLS, MIN_PREFETCHING_MR};

use super::{Context, Product, Products, SHORT_K, cost, even_block, order};

/// This is MC if packing transposes A. It is a multiple of every MR and of every vector's lanes.
pub(super) const TRANSPOSING_MC: usize = 48;

/// This bounds the sums of a chunk when `k` is small.
const MAX_NC: usize = 2048;

/// With AVX2, a smaller KC spends too much on C beside the arithmetic.
const MIN_AVX2_KC: usize = 256;

/// With this KC, the blocks of a product with a small C are read from L1.
const SMALL_KC: usize = 64;

/// With more rows than this, each block of B takes so long that the next needs no prefetch.
const MAX_ROWS_PREFETCHING_B: usize = 256;

/// This is KC if a single micro-panel of A goes along whole rows of B.
const ALONG_ROWS_KC: usize = 32;

/// KC lies between these if tiles prefetch along whole rows of B. Long rows get the smallest.
const PREFETCHING_KC: (usize, usize) = (16, 64);

/// Such tiles serve up to this many micro-panels of A, and rows of B with at least this many bytes.
const MAX_PREFETCHING_MICRO_PANELS: usize = 8;
const MIN_PREFETCHED_ROW_BYTES: usize = 640;

/// Along whole rows, this NC keeps the sums in cache.
const ALONG_ROWS_NC: usize = 4096;

/// A C of at most this many vectors is one tile, which is bound by the FMA's latency.
const MAX_LATENCY_BOUND_VECTORS: usize = 2;

/// With this KC, such a tile's packed A still fits on the stack.
const MAX_SHORT_BLOCKS_KC: usize = 960;

/// The hardware prefetcher follows a tile down rows that are closer than this.
const WIDE_ROW_BYTES: usize = 2048;

/// From memory, or with AVX2, it follows rows side by side only if each has its own pages.
const PAGED_ROW_BYTES: usize = 4096;

/// On AMD's AVX-512, the axpy kernel's own prefetch keeps up with rows of at least this many bytes.
const MIN_AXPY_ROW_BYTES: usize = 512;

/// One core can count on the larger of these two shares of L3.
const L2_SIZES_IN_L3: usize = 8;
const MIN_L3_BYTES: usize = 8 << 20;

pub(super) struct BlockSizes {
    pub kc: usize,
    pub nc: usize,
    pub b_access: BAccess,
    /// Whether each block of B is prefetched during the one before.
    pub prefetches_b: bool,
}

/// How the kernels reach B. All but the first read it in place.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum BAccess {
    Packed,
    /// The blocks are as large as packed ones.
    InPlace,
    /// A block is a few whole rows, and each sum resumes where the block before left it.
    AlongRows,
    /// The same for rows from beyond L2, which the fused axpy kernel reads. It prefetches those from memory.
    Axpy {
        is_in_memory: bool,
    },
    /// C is a single small tile, which is summed in blocks of [`SHORT_K`] to hide the FMA's
    /// latency.
    ShortBlocks,
}

/// Whether a few micro-panels of A read a large B faster along whole rows than block by block. With
/// AVX-512, AMD's cores keep their speed down the long rows of a block in L2, and Intel's lose
/// half.
pub(super) fn prefers_whole_rows(Context { kernels, machine, .. }: Context<'_>) -> bool {
    kernels.prefetches_each_line || cfg!(target_arch = "x86_64") && !machine.is_amd
}

impl BlockSizes {
    /// The sizes in the table above.
    pub fn for_l2(products: &Products<'_>, context: Context<'_>, b_access: BAccess) -> Self {
        let Product { m, n, k, a, b, b_is_packed, .. } = products.first;
        let Context { kernels, machine, .. } = context;
        let (size, nr, prefetches_lines) =
            (kernels.accumulator.size(), kernels.nr, kernels.prefetches_each_line);
        // Packing wide rows prefetches them itself, and many rows of A outweigh any other wait for
        // B.
        let leaves_b_to_packing = prefetches_lines
            && b_access == BAccess::Packed
            && !b_is_packed
            && n >= MIN_PREFETCHING_COLS
            && (b.has_contiguous_rows() || m > MAX_ROWS_PREFETCHING_B);
        let misses_l2 = cost::exceeds_l2(products, context) && !leaves_b_to_packing;
        let stalls_on_b = misses_l2 && m <= MAX_ROWS_PREFETCHING_B;
        let b_len = machine.l2 / if stalls_on_b { 4 } else { 2 } / size;
        let quarter_l1_kc = machine.l1 / 4 / kernels.mr / size;
        let min_kc = match prefetches_lines {
            // A square block makes the fewest passes over A and C together.
            true if leaves_b_to_packing => b_len.isqrt().max(MIN_AVX2_KC),
            true => 2 * quarter_l1_kc,
            false => quarter_l1_kc,
        };
        // With a single panel of B, A is read once and needs no room in L1.
        let reads_a_once = n <= nr && a.has_contiguous_rows() && a.dtype == kernels.accumulator;
        let max_kc = if prefetches_lines && reads_a_once { usize::MAX } else { 2 * quarter_l1_kc };
        // A narrow B leaves room for a larger KC, whose longer rows of A come from memory faster.
        let steps = match misses_l2 && suits_small_kc(&products.first, context) {
            true => SMALL_KC,
            false => (b_len / n.next_multiple_of(nr)).max(min_kc).min(max_kc),
        };
        let kc = match context.is_invariant {
            true => order::block_len(k, context),
            false => even_block(k, steps * kernels.terms_per_step, 16),
        };
        let max_nc = (b_len / kernels.steps(kc).max(1)).clamp(nr, MAX_NC) / nr * nr;
        let prefetches_b = stalls_on_b || prefetches_lines && misses_l2;
        Self { kc, nc: even_block(n, max_nc, nr), b_access, prefetches_b }
    }

    /// The sizes for reading B in place, if its rows are contiguous.
    pub fn stream(products: &Products<'_>, context: Context<'_>) -> Option<Self> {
        let (Product { m, n, k, b, b_is_packed, .. }, kernels) = (products.first, context.kernels);
        if !b.has_contiguous_rows() {
            return None;
        }
        let is_one_small_tile =
            m.saturating_mul(kernels.vectors_for(n)) <= MAX_LATENCY_BOUND_VECTORS;
        if is_one_small_tile && k >= 4 * SHORT_K && !context.is_invariant {
            let kc = even_block(k, MAX_SHORT_BLOCKS_KC, SHORT_K);
            return Some(Self { kc, nc: n, b_access: BAccess::ShortBlocks, prefetches_b: false });
        }
        let (micro_panels, l2) = (m.div_ceil(kernels.mr), context.machine.l2);
        let b_bytes = cost::bytes(b, k, n) * products.len() as f64;
        let is_in_memory = b_bytes > MIN_L3_BYTES.max(L2_SIZES_IN_L3 * l2) as f64;
        let needs_pages = is_in_memory || kernels.prefetches_each_line;
        let row_bytes = if b_is_packed { 0 } else { b.row_stride.unsigned_abs() };
        let along_rows = |kc: usize, b_access| {
            let nc = even_block(n, ALONG_ROWS_NC, kernels.nr);
            Some(Self { kc: kc.min(k).max(1), nc, b_access, prefetches_b: false })
        };
        // A single micro-panel reads each element of B once, so it gains nothing from a block in
        // L2.
        let reads_b_once = micro_panels == 1
            && row_bytes >= if needs_pages { PAGED_ROW_BYTES } else { WIDE_ROW_BYTES };
        // With more rows, the axpy kernel's many passes over the sums pay only for a B from memory.
        let suits_axpy = is_in_memory || m < MIN_PREFETCHING_MR && b_bytes > l2 as f64;
        // Tiles of so few rows would take as long to prefetch the next block as to multiply theirs.
        let axpy_prefetches_faster = is_in_memory
            && m < MIN_PREFETCHING_MR
            && kernels.lanes * kernels.accumulator.size() >= CACHE_LINE
            && !prefers_whole_rows(context)
            && row_bytes.min(n * b.dtype.size()) >= MIN_AXPY_ROW_BYTES;
        if reads_b_once && suits_axpy || axpy_prefetches_faster {
            return along_rows(ALONG_ROWS_KC, BAccess::Axpy { is_in_memory });
        }
        let max_cached_bytes = if kernels.prefetches_each_line { l2 / 2 } else { l2 };
        let tiles_prefetch = prefers_whole_rows(context)
            && micro_panels <= MAX_PREFETCHING_MICRO_PANELS
            && n * b.dtype.size() >= MIN_PREFETCHED_ROW_BYTES
            && b_bytes > max_cached_bytes as f64;
        if tiles_prefetch && !b_is_packed {
            // The micro-panels after the first find these rows in L2.
            let (min, max) = PREFETCHING_KC;
            return along_rows((l2 / 3 / row_bytes.max(1)).clamp(min, max), BAccess::AlongRows);
        }
        if reads_b_once {
            return along_rows(ALONG_ROWS_KC, BAccess::AlongRows);
        }
        let sizes = Self::for_l2(products, context, BAccess::InPlace);
        // A single micro-panel has too little arithmetic to hide a prefetch from L3.
        let prefetches_b = sizes.prefetches_b && (is_in_memory || micro_panels > 1);
        Some(Self { prefetches_b, ..sizes })
    }
}

/// Whether passes over C cost next to nothing, and blocks with [`SMALL_KC`] are still long runs of
/// memory.
fn suits_small_kc(&Product { m, n, a, b, .. }: &Product, context: Context<'_>) -> bool {
    let Context { kernels, machine, .. } = context;
    kernels.prefetches_each_line
        && m.saturating_mul(n) <= machine.l1 / 2 / kernels.accumulator.size()
        && m > kernels.mr
        && b.has_contiguous_rows()
        && (!a.has_contiguous_rows() || 4 * m <= n)
}
