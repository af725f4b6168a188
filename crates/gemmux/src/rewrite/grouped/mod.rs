//! Grouped and gated products that a device's own kernels don't take as they are stored.
//!
//! - [`converted`] decodes the operands for the device's grouped kernel, so the host never waits.
//! - [`looped`] runs a plain product for each of the [`pieces`] of each group. On the CPU, that is
//!   one parallel pass.

mod converted;
mod looped;
mod pieces;

use std::sync::Arc;

use converted::Converted;
use looped::Looped;

use super::workspace_budget;
use crate::backend::{Backend, GroupedKernel};
use crate::error::{Result, bail};
use crate::problem::GroupedProduct;

/// The names of the kernels that can run the product, the best first.
pub(crate) fn kernels(device: &dyn Backend, product: &GroupedProduct) -> Vec<String> {
    kernels_within(workspace_budget(device), device, product)
}

/// As [`kernels`], for [`prepare_within`].
pub(crate) fn kernels_within(
    budget: usize,
    device: &dyn Backend,
    product: &GroupedProduct,
) -> Vec<String> {
    let own = product.fused().map(|it| device.grouped_candidates(&it)).filter(|it| !it.is_empty());
    let converted = || Some(Converted::plan(budget, device, product)?.candidates(device));
    let candidates = own.or_else(converted).unwrap_or_default();
    let mut names = Vec::from_iter(candidates.into_iter().map(|it| it.name));
    if names.is_empty() || product.first.groups.is_none() {
        names.push(looped::NAME.into());
    }
    names
}

/// Compiles the named kernel, or else the best. The product must have a group and not be empty.
pub(crate) fn prepare(
    device: &Arc<dyn Backend>,
    product: &GroupedProduct,
    kernel: Option<&str>,
) -> Result<Arc<dyn GroupedKernel>> {
    prepare_within(workspace_budget(&**device), device, product, kernel)
}

/// As [`prepare`], within `budget` bytes of workspace.
pub(crate) fn prepare_within(
    budget: usize,
    device: &Arc<dyn Backend>,
    product: &GroupedProduct,
    kernel: Option<&str>,
) -> Result<Arc<dyn GroupedKernel>> {
    if let Some(name) = kernel {
        let names = kernels_within(budget, &**device, product);
        if !names.iter().any(|it| it == name) {
            let (device, names) = (&device.info().name, names.join(", "));
            bail!(Unsupported, "{device} has no kernel {name:?} for this product: use {names}");
        }
    }
    if kernel != Some(looped::NAME) {
        if let Some(fused) = product.fused()
            && let Some(own) = device.prepare_grouped(&fused, kernel)?
        {
            return Ok(own);
        }
        if let Some(plan) = Converted::plan(budget, &**device, product) {
            return Ok(Arc::new(plan.prepare(device, kernel)?));
        }
    }
    Ok(Arc::new(Looped::new(budget, device, product)))
}
