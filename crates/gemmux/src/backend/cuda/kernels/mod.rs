//! The kernels, each as a generator of PTX. Sizes, strides and scalars are run-time [`Arguments`].
//!
//! As in CUTLASS, kernels see A as m by k and B as n by k, so one piece of code serves both. Its
//! `side` is 0 for A and 1 for B, and `mn` is an index along m or n. A mainloop takes one *k tile*
//! in each iteration, and an instruction one *k block*. Split-K cuts k into *parts*.

mod access;
mod activation;
mod arguments;
pub(super) mod combine;
pub(super) mod convert;
pub(super) mod direct;
mod epilogue;
mod groups;
pub(super) mod pipelined;
pub(super) mod quantised;
mod raster;
pub(super) mod repack;
pub(super) mod wgmma;

use self::quantised::{dequantise, gather, untile};
pub(super) use self::{access::*, arguments::*, epilogue::*, groups::*, raster::*};
use super::emulation::{self, split};
use super::ptx::{self, Block, Target, Word, block, either};

/// Everything that the code for one job is specialised for. A job is a kernel's task, such as a
/// repacking or a mainloop with its epilogue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Spec {
    Wgmma(wgmma::Spec),
    Pipelined(pipelined::Spec),
    Direct(direct::Spec),
    Repack(repack::Spec),
    Split(split::Spec),
    Combine(combine::Spec),
    Convert(convert::Spec),
    Quantised(quantised::Spec),
    Gather(gather::Spec),
    Untile(untile::Spec),
    Dequantise(dequantise::Spec),
}

/// The source of one compiled kernel.
///
/// A launch costs the host 2 us, so a kernel may have a second job, with arguments of its own. That
/// job either prepares B while the first prepares A, or is the fallback of an emulated product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Source {
    pub first: Spec,
    pub second: Option<Spec>,
}

impl Spec {
    pub fn block(&self) -> Block {
        match self {
            Self::Wgmma(spec) => spec.block(),
            Self::Pipelined(spec) => spec.block(),
            Self::Direct(spec) => spec.block(),
            Self::Repack(_) => repack::BLOCK,
            Self::Split(spec) => spec.block(),
            Self::Combine(_) => combine::BLOCK,
            Self::Convert(_) => convert::BLOCK,
            Self::Quantised(spec) => spec.block(),
            Self::Gather(_) => gather::BLOCK,
            Self::Untile(_) => untile::BLOCK,
            Self::Dequantise(_) => dequantise::BLOCK,
        }
    }

    /// Whether the job prepares an operand. As a second job, it then has blocks of its own.
    pub fn prepares(&self) -> bool {
        matches!(self, Self::Repack(_) | Self::Split(_) | Self::Gather(_) | Self::Untile(_))
    }

    /// `block` is the block's index among those of this job.
    fn generate(&self, block: Word) {
        match self {
            Self::Wgmma(spec) => wgmma::generate(spec),
            Self::Pipelined(spec) => pipelined::generate(spec),
            Self::Direct(spec) => direct::generate(spec),
            Self::Repack(spec) => repack::generate(spec, block),
            Self::Split(spec) => split::generate(spec, block),
            Self::Combine(spec) => combine::generate(spec, block),
            Self::Convert(spec) => convert::generate(spec, block),
            Self::Quantised(spec) => quantised::generate(spec),
            Self::Gather(spec) => gather::generate(spec, block),
            Self::Untile(spec) => untile::generate(spec, block),
            Self::Dequantise(spec) => dequantise::generate(spec),
        }
    }
}

impl Source {
    /// The name of the kernel's function, which profilers show.
    pub fn entry(&self) -> &'static str {
        match self.first {
            Spec::Wgmma(_) => "gemmux_wgmma",
            Spec::Pipelined(_) => "gemmux_pipelined",
            Spec::Direct(_) => "gemmux_direct",
            Spec::Repack(_) => "gemmux_repack",
            Spec::Split(_) => "gemmux_split",
            Spec::Combine(_) => "gemmux_combine",
            Spec::Convert(_) => "gemmux_convert",
            Spec::Quantised(_) => "gemmux_quantised",
            Spec::Gather(_) => "gemmux_gather",
            Spec::Untile(_) => "gemmux_untile",
            Spec::Dequantise(_) => "gemmux_dequantise",
        }
    }

    pub fn block(&self) -> Block {
        let first = self.first.block();
        let second_bytes = self.second.map_or(0, |second| second.block().shared_bytes);
        Block { shared_bytes: first.shared_bytes.max(second_bytes), ..first }
    }

    pub fn ptx(&self, target: Target) -> String {
        ptx::kernel::<Arguments>(self.entry(), target, self.block(), || {
            let (first, index) = (&self.first, block());
            match &self.second {
                None => first.generate(index),
                Some(Spec::Pipelined(fallback)) => emulation::generate(first, fallback),
                Some(second) => {
                    let beyond = index - argument!(blocks);
                    let second = || in_second_job(|| second.generate(beyond));
                    either(beyond.below(0), || first.generate(block()), second);
                }
            }
        })
    }
}
