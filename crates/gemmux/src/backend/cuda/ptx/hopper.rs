//! What compute capability 9.0 adds: clusters, `mbarrier`, the tensor memory accelerator (TMA), and
//! `wgmma`, which a warpgroup of four warps issues together.

use std::fmt;

use super::threads::special;
use super::{Long, Pointer, Pred, Real, Word, list, repeat};
use crate::format::Float;

pub(crate) const WARPGROUP: u32 = 128;

const LOAD_BOX: &str =
    "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes";

/// The block's index in its cluster.
pub(crate) fn cluster_rank() -> Word {
    special("cluster_ctarank")
}

/// Waits for all threads of the cluster, after which they may use each other's new barriers.
pub(crate) fn sync_cluster() {
    emit!("fence.mbarrier_init.release.cluster;");
    emit!("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;");
}

/// Waits for all threads of the cluster, after which they see each other's writes.
pub(crate) fn sync_cluster_memory() {
    emit!("barrier.cluster.arrive; barrier.cluster.wait;");
}

/// An address in the shared memory of any block in the cluster.
#[derive(Clone, Copy)]
pub(crate) struct Remote(Word);

impl Remote {
    /// The place in block `rank` that has this address there.
    pub fn new(address: Word, rank: Word) -> Self {
        Self(define!(Word::fresh(), "mapa.shared::cluster.u32 {}, {address}, {rank};"))
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Pointer for Remote {
    const SPACE: &str = "shared::cluster";
}

/// Holds in one lane of the warp, in a form that lets the compiler issue TMA copies without a loop.
pub(crate) fn elect_one() -> Pred {
    define!(Pred::fresh(), "elect.sync _|{}, -1;")
}

/// Lowers the warpgroup's registers for each thread, so that others can claim them.
pub(crate) fn release_registers(keep: u32) {
    emit!("setmaxnreg.dec.sync.aligned.u32 {keep};");
}

pub(crate) fn claim_registers(total: u32) {
    emit!("setmaxnreg.inc.sync.aligned.u32 {total};");
}

/// An `mbarrier` in shared memory. Its phase ends when all arrivals and all expected bytes have
/// come.
#[derive(Clone, Copy)]
pub(crate) struct Barrier(pub Word);

impl Barrier {
    pub const BYTES: u32 = 8;

    pub fn initialize(self, arrivals: u32) {
        emit!("mbarrier.init.shared::cta.b64 [{}], {arrivals};", self.0);
    }

    /// Waits for the end of the phase with this parity. A new barrier has just ended an odd one.
    pub fn wait(self, parity: Word) {
        repeat(|| {
            let ended = Pred::fresh();
            emit!("mbarrier.try_wait.parity.shared::cta.b64 {ended}, [{}], {parity};", self.0);
            !ended
        });
    }

    pub fn arrive(self, condition: Pred) {
        emit!("{}mbarrier.arrive.shared::cta.b64 _, [{}];", condition.guard(), self.0);
    }

    pub fn arrive_expecting(self, bytes: Word) {
        emit!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {bytes};", self.0);
    }

    /// Arrives once the thread's earlier `cp.async` copies have landed.
    pub fn arrive_after_copies(self) {
        emit!("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [{}];", self.0);
    }

    /// Arrives at the same barrier of block `rank` in the cluster.
    pub fn arrive_in_block(self, rank: Word, condition: Pred) {
        let remote = Remote::new(self.0, rank);
        emit!("{}mbarrier.arrive.shared::cluster.b64 _, [{remote}];", condition.guard());
    }
}

/// The TMA's description of an array with four axes, the contiguous one first.
#[derive(Clone, Copy)]
pub(crate) struct TensorMap(Long);

impl TensorMap {
    pub fn argument(index: u32) -> Self {
        let map = Long::fresh();
        emit!("mov.b64 {map}, map{index}; cvta.param.u64 {map}, {map};");
        Self(map)
    }

    pub fn prefetch(self) {
        emit!("prefetch.tensormap [{}];", self.0);
    }

    /// Brings the box at `corner` into the L2 cache.
    pub fn prefetch_box(self, corner: [Word; 4]) {
        let corner = list(&corner.map(Word::variable));
        emit!("cp.async.bulk.prefetch.tensor.4d.L2.global [{}, {corner}];", self.0);
    }

    /// Starts to copy the box at `corner`, with zeros beyond the array, and counts its bytes at
    /// `done`. With a mask of `blocks`, the copy is multicast to each of them.
    pub fn load(self, target: Word, corner: [Word; 4], done: Barrier, blocks: Option<Word>) {
        let corner = list(&corner.map(Word::variable));
        let operands = format!("[{target}], [{}, {corner}], [{}]", self.0, done.0);
        match blocks {
            None => emit!("{LOAD_BOX} {operands};"),
            Some(mask) => {
                emit!("{{ .reg .b16 mask; cvt.u16.u32 mask, {mask};");
                emit!("{LOAD_BOX}.multicast::cluster {operands}, mask; }}");
            }
        }
    }

    /// As [`load`](Self::load), for a box that no other block reads, which L2 should evict first.
    pub fn load_once(self, target: Word, corner: [Word; 4], done: Barrier) {
        let corner = list(&corner.map(Word::variable));
        emit!("{{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;");
        emit!(
            "{LOAD_BOX}.L2::cache_hint [{target}], [{}, {corner}], [{}], policy; }}",
            self.0,
            done.0
        );
    }

    /// Starts to store the part of the box at `corner` that is inside the array.
    pub fn store(self, source: Word, corner: [Word; 4], condition: Pred) {
        let (guard, corner) = (condition.guard(), list(&corner.map(Word::variable)));
        let copy = "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group";
        emit!("{guard}{copy} [{}, {corner}], [{source}];", self.0);
        emit!("cp.async.bulk.commit_group;");
    }
}

/// Waits until only the thread's newest `pending` TMA stores still read shared memory.
pub(crate) fn wait_for_stores(pending: u32) {
    emit!("cp.async.bulk.wait_group.read {pending};");
}

/// Orders the thread's accesses to shared memory before the TMA's.
pub(crate) fn publish_shared_writes() {
    emit!("fence.proxy.async.shared::cta;");
}

/// An operand of `wgmma` in shared memory: rows of 128 bytes, swizzled in groups of 8.
#[derive(Clone, Copy)]
pub(crate) struct SharedOperand {
    /// The address in units of 16 bytes, from [`SharedOperand::units`].
    pub start: Word,
    /// Whether the operand is MN-major. It then lies in panels of 64 by 64 elements.
    pub transposed: bool,
}

impl SharedOperand {
    pub const UNIT: u32 = 16;
    pub const ROW_BYTES: u32 = 128;
    pub const PANEL_BYTES: u32 = 64 * Self::ROW_BYTES;

    /// Addresses in a cluster hold the block's rank in their upper bits, which descriptors must not.
    pub fn units(address: Word) -> Word {
        (address & 0x3_ffff) / Self::UNIT
    }

    fn descriptor(self) -> Long {
        const SWIZZLE_128_BYTES: u32 = 1 << 30;
        let to_next_panel = if self.transposed { Self::PANEL_BYTES / Self::UNIT } else { 1 };
        let to_next_group = 8 * Self::ROW_BYTES / Self::UNIT;
        let high = Word::from(SWIZZLE_128_BYTES | to_next_group).variable();
        Long::from_halves(self.start + (to_next_panel << 16), high)
    }
}

/// This fence must separate any other use of the accumulators from a [`wgmma`].
pub(crate) fn wgmma_fence() {
    emit!("wgmma.fence.sync.aligned;");
}

/// Starts a product of 64 rows, `2 * sums.len()` columns and 32 bytes of k. It is added to the
/// accumulators where `add` holds, and else replaces them. `F32` stands for TF32, which must be
/// K-major.
///
/// Warp `w` has the 16 rows from `16 * w`. Each four accumulators are laid out as for
/// [`mma`](super::mma), 8 columns further on than the four before.
pub(crate) fn wgmma(dtype: Float, sums: &[Real], [a, b]: [SharedOperand; 2], add: Pred) {
    let (kind, layouts) = match dtype {
        Float::F32 => ("k8.f32.tf32.tf32".into(), String::new()),
        Float::F64 => unreachable!("wgmma has no f64 form"),
        Float::F16 | Float::Bf16 => (
            format!("k16.f32.{dtype}.{dtype}"),
            format!(", {}, {}", u8::from(a.transposed), u8::from(b.transposed)),
        ),
    };
    let (cols, sums, a, b) = (2 * sums.len(), list(sums), a.descriptor(), b.descriptor());
    emit!("wgmma.mma_async.sync.aligned.m64n{cols}{kind} {sums}, {a}, {b}, {add}, 1, 1{layouts};");
}

/// The types of the two operands of [`wgmma_from_registers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum WgmmaTypes {
    Halves(Float),
    /// Signed bytes, whose accumulators are 32-bit integers.
    Int8,
    /// The tensor cores keep only about 14 bits of their sums.
    Fp8([Fp8; 2]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Fp8 {
    E4M3,
    E5M2,
}

/// As [`wgmma`], with A in registers that are laid out as for [`mma`](super::mma). They must keep
/// their values until the product is waited for. A B of 8 bits must be K-major.
pub(crate) fn wgmma_from_registers(
    types: WgmmaTypes,
    sums: &[Real],
    (a, b): ([Word; 4], SharedOperand),
    adds: bool,
) {
    let (kind, options) = match types {
        WgmmaTypes::Halves(dtype) => (
            format!("k16.f32.{dtype}.{dtype}"),
            if b.transposed { ", 1, 1, 1" } else { ", 1, 1, 0" },
        ),
        WgmmaTypes::Int8 => ("k32.s32.s8.s8".into(), ""),
        WgmmaTypes::Fp8([a, b]) => (format!("k32.f32.{a:?}.{b:?}").to_lowercase(), ", 1, 1"),
    };
    let add = Pred::constant(adds);
    let (cols, sums, a, b) = (2 * sums.len(), list(sums), list(&a), b.descriptor());
    emit!("wgmma.mma_async.sync.aligned.m64n{cols}{kind} {sums}, {a}, {b}, {add}{options};");
}

/// Commits the `wgmma`s that were started since the last commit, as one group.
pub(crate) fn wgmma_commit() {
    emit!("wgmma.commit_group.sync.aligned;");
}

/// Waits until only the newest `pending` groups of `wgmma`s are in flight.
pub(crate) fn wgmma_wait(pending: u32) {
    emit!("wgmma.wait_group.sync.aligned {pending};");
}
