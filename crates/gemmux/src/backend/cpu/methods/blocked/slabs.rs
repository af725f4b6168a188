//! Packing each operand once for all the threads that share a last-level cache, a slab at a time.
//!
//! A passes through a thread's L2 one micro-panel at a time, so a single copy serves every block of
//! columns and every thread. Its slab has the place that the KC x NC panel of B has in BLIS. With few
//! threads each packs its own blocks of B, straight into its L2. With many, several would pack the same
//! ones, so B gets a slab too.

use std::ops::Range;

use gemmux_microkernels::{CACHE_LINE, Kernels, Panels, RawMatrix};

use super::{
    Blocked, Product, Products, Result, Sums, TRANSPOSING_MC, Work, blocks, even_block, pack_a,
};
use crate::backend::cpu::partition::Partition;
use crate::backend::cpu::pool::{self, Group};
use crate::backend::cpu::workspace::{ThreadWorkspaces, with_workspace};
use crate::host::float::in_default_mode;
use crate::problem::Batch;

/// A domain packs at most this much at once: the first for A alone, and up to the second with B, if
/// that is half of its cache.
const SLAB_BYTES: [usize; 2] = [8 << 20, 32 << 20];

/// The other operand is packed or read again for each slab, which takes this many rows or columns to repay.
const MIN_SLAB_EXTENT: usize = 256;

/// B is shared among at least this many threads.
const MIN_THREADS_SHARING_B: usize = 4;

/// One task packs this many rows of A, or about as many columns of B, in one block of KC terms.
const TASK_EXTENT: usize = 2 * TRANSPOSING_MC;

/// What a domain has packed, for some blocks of KC terms.
#[derive(Clone, Copy)]
pub(super) struct Packed {
    /// The first block's row-major A and its panels of B, if they are shared.
    pub a: Option<RawMatrix>,
    pub b: Option<Panels>,
    pub block_stride: isize,
    pub first_block: usize,
    pub blocks: usize,
}

impl Packed {
    /// The same from this row of A and this column of B, which must start a panel.
    pub fn at(self, row: usize, col: usize) -> Self {
        let b = self.b.map(|b| Panels { first: b.panel(col / b.width), ..b });
        Self { a: self.a.map(|a| a.at(row, 0)), b, ..self }
    }

    /// The same from the block with this index in the slab.
    pub fn of_block(self, index: usize) -> Self {
        let moved = |it: RawMatrix| it.moved_by(self.block_stride * index as isize);
        Self {
            a: self.a.map(moved),
            b: self.b.map(|b| Panels { first: moved(b.first), ..b }),
            ..self
        }
    }
}

pub(super) struct Slabs<'a> {
    nest: &'a Blocked,
    kernels: &'a Kernels,
    /// Whether A and B are shared.
    shares: [bool; 2],
    /// The rows and columns of C that all domains cover with one slab each.
    sizes: [usize; 2],
    /// A slab has this many blocks of KC terms.
    slab_blocks: usize,
}

impl<'a> Slabs<'a> {
    /// Gives `None` if packing each chunk when it is needed is no worse.
    #[inline]
    pub fn new(nest: &'a Blocked, work: &Work<'a>) -> Option<Self> {
        let Product { n, k, mask, .. } = work.products.first;
        // Threads that each have products of their own have nothing to share.
        let may_share = work.threads == 1 || work.products.len() < work.threads;
        let shares_a = nest.packs_a && n > nest.nc;
        // Products that are packed one after another must each be worth all the threads.
        let may_share_b = nest.packs_b()
            && work.threads >= MIN_THREADS_SHARING_B * work.products.len()
            && work.products.first.m >= MIN_SLAB_EXTENT
            && mask.is_none();
        if !(shares_a || may_share_b) || k == 0 || !may_share || nest.resumes_sums() {
            return None;
        }
        let with_b = may_share_b.then(|| Self::sharing(nest, work, [shares_a, true])).flatten();
        with_b.or_else(|| shares_a.then(|| Self::sharing(nest, work, [true, false]))?)
    }

    fn sharing(nest: &'a Blocked, work: &Work<'a>, shares: [bool; 2]) -> Option<Self> {
        let (Product { m, n, k, .. }, kernels) = (work.products.first, work.context.kernels);
        let cycles = in_default_mode(|| work.cycles / work.products.len() as f64);
        let whole = work.partition([1, m, n], &nest.needs(kernels), cycles);
        let has_sharers = whole.groups.iter().any(|it| it.threads >= MIN_THREADS_SHARING_B);
        if shares[1] && !(has_sharers && whole.blocks.iter().any(|it| it.repeats_b())) {
            return None;
        }
        let [least, most] = SLAB_BYTES;
        let bytes = if shares[1] {
            ((work.context.machine.topology)().cache_bytes / 2).clamp(least, most)
        } else {
            least
        };
        let row_bytes =
            kernels.leading_dimension(kernels.steps(nest.kc)) * kernels.accumulator.size();
        let (k_blocks, room) = (k.div_ceil(nest.kc), bytes / row_bytes);
        // A cut through `k` repeats no packing, but only sums in C last from one slab to the next.
        let cuts_k = nest.sums == Sums::RawInC;
        let max_extent = if cuts_k { room } else { room / k_blocks };
        let wanted = Self::extents(&whole, shares);
        let allowed =
            [0, 1].map(|side| wanted[side].min(max_extent - wanted[1 - side].min(max_extent / 2)));
        (0..2).all(|side| allowed[side] >= MIN_SLAB_EXTENT.min(wanted[side])).then(|| {
            let sizes = [(0, m, kernels.mr), (1, n, kernels.nr)].map(|(side, len, unit)| {
                even_block(
                    len,
                    (len * allowed[side]).checked_div(wanted[side]).unwrap_or(len),
                    unit,
                )
            });
            let extent = (sizes[0] * wanted[0]).div_ceil(m) + (sizes[1] * wanted[1]).div_ceil(n);
            let slab_blocks =
                if cuts_k { even_block(k_blocks, room / extent, 1) } else { k_blocks };
            Self { nest, kernels, shares, sizes, slab_blocks }
        })
    }

    /// The most rows of A and columns of B that any domain packs.
    fn extents(partition: &Partition, shares: [bool; 2]) -> [usize; 2] {
        let lens = partition.blocks.iter().map(|it| [it.rows.len(), it.cols.len()]);
        [0, 1]
            .map(|side| lens.clone().map(|it| it[side]).max().filter(|_| shares[side]).unwrap_or(0))
    }

    /// A slab for this many rows and columns.
    fn slab(&self, start: *mut u8, [rows, cols]: [usize; 2], k_blocks: Range<usize>) -> Packed {
        let (Self { nest, kernels, .. }, dtype) = (self, self.kernels.accumulator);
        let a =
            RawMatrix::row_major(start, kernels.leading_dimension(kernels.steps(nest.kc)), dtype);
        let a_bytes = (rows * a.row_stride as usize).next_multiple_of(CACHE_LINE);
        let b = nest.panels(kernels, start.wrapping_add(a_bytes));
        let b_bytes = (cols.div_ceil(b.width) * b.stride as usize).next_multiple_of(CACHE_LINE);
        Packed {
            a: self.shares[0].then_some(a),
            b: self.shares[1].then_some(b),
            block_stride: (a_bytes + b_bytes) as isize,
            first_block: k_blocks.start,
            blocks: k_blocks.len(),
        }
    }

    /// Has each domain pack its own slab, so that the pages lie in its own node.
    ///
    /// # Safety
    /// The product must be valid, and each slab must have room for its block.
    unsafe fn pack(
        &self,
        work: &Work<'_>,
        (product, partition): (&Product, &Partition),
        slabs: &(dyn Fn(usize) -> Packed + Sync),
    ) {
        let (Self { nest, kernels, shares, .. }, k_blocks) = (self, slabs(0).blocks);
        let widths = [TASK_EXTENT, TASK_EXTENT.next_multiple_of(kernels.nr)];
        let counts = Vec::from_iter(partition.blocks.iter().map(|block| {
            [(0, &block.rows), (1, &block.cols)]
                .map(|(side, range)| usize::from(shares[side]) * range.len().div_ceil(widths[side]))
        }));
        let mut end = 0;
        let group_of = |(&[of_a, of_b], group): (&[usize; 2], &Group)| {
            let start = end;
            // A single block is for all groups, even if the first has no threads.
            let is_empty = counts.len() > 1 && group.tasks.is_empty();
            end += if is_empty { 0 } else { (of_a + of_b) * k_blocks };
            Group { threads: group.threads, tasks: start..end }
        };
        let groups = Vec::from_iter(counts.iter().zip(&partition.groups).map(group_of));
        let pack_one = |_, task| {
            let nth = groups.partition_point(|group| group.tasks.end <= task);
            let ([of_a, of_b], task, block) =
                (counts[nth], task - groups[nth].tasks.start, &partition.blocks[nth]);
            let (piece, index) = (task % (of_a + of_b), task / (of_a + of_b));
            let (packed, part) =
                (slabs(nth).of_block(index), product.part(block.rows.clone(), block.cols.clone()));
            let start = (packed.first_block + index) * nest.kc;
            let terms = start..part.k.min(start + nest.kc);
            // SAFETY: each task has its own part of an operand and of its copy.
            unsafe {
                if let Some(target) = packed.a.filter(|_| piece < of_a) {
                    let row = piece * widths[0];
                    pack_a(
                        kernels,
                        part.a.at(row, start),
                        (widths[0].min(part.m - row), terms.len()),
                        target.at(row, 0),
                    );
                } else {
                    let col = (piece - of_a) * widths[1];
                    let (part, target) = (
                        part.part(0..part.m, col..part.n.min(col + widths[1])),
                        packed.at(0, col).b,
                    );
                    nest.for_each_b_packing(
                        &part,
                        &terms,
                        target.expect("B has tasks"),
                        |source, size, target| {
                            (kernels.of(source.dtype).pack_b)(source, size, target);
                        },
                    );
                }
            }
        };
        match groups.len() {
            1 => pool::run(work.threads, end, work.context.watch, &pack_one),
            _ => pool::run_in_groups(&groups, work.context.watch, &pack_one),
        }
    }

    /// # Safety
    /// As for [`Loops::run`](super::Loops::run).
    pub unsafe fn run(&self, work: &Work<'_>) -> Result<()> {
        let Work { products, threads, cycles, context } = *work;
        let (Self { nest, sizes, slab_blocks, .. }, Product { m, n, k, .. }) =
            (self, products.first);
        let (needs, k_slabs) =
            (nest.needs(self.kernels), || blocks(k.div_ceil(nest.kc), *slab_blocks));
        let count =
            products.len() * m.div_ceil(sizes[0]) * n.div_ceil(sizes[1]) * k_slabs().count();
        let cycles = in_default_mode(|| cycles / count as f64);
        let areas = blocks(m, sizes[0])
            .flat_map(|rows| blocks(n, sizes[1]).map(move |cols| (rows.clone(), cols)));
        let areas = Vec::from_iter(areas.map(|(rows, cols)| {
            (work.partition([1, rows.len(), cols.len()], &needs, cycles), rows, cols)
        }));
        let bytes_of = |partition: &Partition| {
            self.slab(std::ptr::null_mut(), Self::extents(partition, self.shares), 0..0)
                .block_stride as usize
                * slab_blocks
        };
        let of_slabs = |partition: &Partition| {
            ThreadWorkspaces::bytes(bytes_of(partition), partition.blocks.len())
        };
        let slab_bytes = areas.iter().map(|it| of_slabs(&it.0)).fold(0, usize::max);
        with_workspace(
            slab_bytes + ThreadWorkspaces::bytes(needs.workspace_bytes, threads),
            |start| {
                let workspaces =
                    ThreadWorkspaces::new(start.wrapping_add(slab_bytes), needs.workspace_bytes);
                let single = Batch::default();
                for (product, (partition, rows, cols)) in
                    products.iter().flat_map(|it| areas.iter().map(move |area| (it, area)))
                {
                    let (product, extents) = (
                        product.part(rows.clone(), cols.clone()),
                        Self::extents(partition, self.shares),
                    );
                    let starts = ThreadWorkspaces::new(start, bytes_of(partition));
                    for k_blocks in k_slabs() {
                        if context.watch.poll() {
                            return;
                        }
                        let slabs = |nth| self.slab(starts.get(nth), extents, k_blocks.clone());
                        // SAFETY: the caller's contract holds, and the workspace has a slab for each block.
                        unsafe { self.pack(work, (&product, partition), &slabs) };
                        let area = Products::new(product, &single);
                        partition.run(context.watch, &|thread, task, nth| {
                            let block = &partition.blocks[nth];
                            let packed = slabs(nth).at(
                                task.rows.start - block.rows.start,
                                task.cols.start - block.cols.start,
                            );
                            // SAFETY: each task has its own part of C, and each thread its own workspace.
                            unsafe {
                                nest.run_task(
                                    (&area, task),
                                    Some(packed),
                                    context,
                                    workspaces.get(thread),
                                )
                            }
                        });
                    }
                }
            },
        )
    }
}
