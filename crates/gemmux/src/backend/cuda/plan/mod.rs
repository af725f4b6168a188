//! Turns a product and a family of kernels into a program of launches, without any hardware.

mod builder;
mod grouped;
mod launch;
mod main_kernel;
mod panel;
mod product;
mod quantised;

pub(super) use builder::Builder;
pub(super) use launch::{Launch, Map, Parts};
pub(super) use panel::Panel;
pub(super) use product::{Array, Place, Product};

use self::builder::SizeChoices;
use super::gpu::Gpu;
use super::kernels::pipelined::{self, Unit};
use super::kernels::wgmma::{self, Method};
use super::kernels::{self, Raster, Source, direct};

/// Each panel prepares the smaller operand again, so more panels would cost more than they save.
const MAX_PANELS: usize = 64;

/// A main kernel, before it is specialised for a product's types, layouts and epilogue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Wgmma(Method, wgmma::Shape),
    Pipelined(Unit, pipelined::Shape),
    Direct(direct::Shape),
    Quantised(kernels::quantised::Shape),
}

impl Family {
    /// The rows and columns of one work item, and the length of a k tile.
    pub fn tile(&self) -> ([usize; 2], usize) {
        let (mn, k) = match self {
            Self::Wgmma(method, shape) => {
                let mn = [0, 1].map(|side| shape.tile()[side] * shape.cluster[side]);
                (mn, method.tile_k() * shape.slices)
            }
            Self::Pipelined(_, shape) => (shape.tile, shape.tile_k),
            Self::Direct(shape) => ([shape.rows, shape.cols], shape.tile_k()),
            Self::Quantised(shape) => ([shape.rows, shape.cols()], shape.tile_k()),
        };
        (mn.map(|len| len as usize), k as usize)
    }

    /// The number of work items that the GPU runs at once.
    pub fn slots(&self, gpu: &Gpu) -> usize {
        let (blocks, for_each_item) = match self {
            Self::Wgmma(_, shape) => (shape.blocks_per_sm, shape.cluster_size()),
            Self::Pipelined(_, shape) => (shape.blocks_per_sm, 1),
            Self::Quantised(shape) => (shape.blocks_per_sm, shape.cluster),
            // The direct kernel's items belong to teams, so its threads are counted instead.
            Self::Direct(shape) => (1024, shape.team),
        };
        gpu.multiprocessors * blocks as usize / for_each_item as usize
    }

    pub fn is_emulated(&self) -> bool {
        matches!(
            self,
            Self::Wgmma(Method::Emulated | Method::Fused, _)
                | Self::Pipelined(Unit::EmulatedMma, _)
        )
    }
}

/// The launches of one product, in order.
#[derive(Clone, Debug, Default)]
pub(crate) struct Program {
    pub launches: Vec<Launch>,
    pub workspace_bytes: usize,
    /// The panels that the launches were made from, in the same order.
    pub panels: Vec<Panel>,
}

impl Program {
    /// Plans a product with at most `parts` parts of k. If its workspace would exceed `max_bytes`,
    /// it is cut into panels. The result is `None` if the family can't run the product.
    pub fn new(
        gpu: &Gpu,
        product: &Product,
        family: Family,
        parts: usize,
        max_bytes: usize,
    ) -> Option<Self> {
        let may_cut = match Builder::program(gpu, product, family, parts, SizeChoices::default()) {
            Some(whole) if whole.workspace_bytes <= max_bytes => return Some(whole),
            Some(whole) => whole.workspace_bytes / MAX_PANELS <= max_bytes,
            // A gather has a thread for each element, and an invariant product has no other way.
            None => product.is_invariant && product.mn()[0] * product.k() > Raster::MAX_ITEMS,
        };
        let [first, second] = product.halves().filter(|_| may_cut)?;
        let mut program = Self::new(gpu, &first, family, parts, max_bytes)?;
        let second = Self::new(gpu, &second, family, parts, max_bytes)?;
        program.launches.extend(second.launches);
        program.panels.extend(second.panels);
        program.workspace_bytes = program.workspace_bytes.max(second.workspace_bytes);
        Some(program)
    }

    pub fn family(&self) -> Family {
        self.panels[0].family
    }

    pub fn name(&self) -> String {
        self.family().to_string()
    }

    /// The source of each launch.
    pub fn sources(&self) -> impl Iterator<Item = Source> {
        self.launches.iter().map(Launch::source)
    }
}
