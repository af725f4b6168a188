//! Which devices run a product, and how the operands get there. `docs/devices.md` describes it.
//!
//! [`placement`] gives each device an [`assignment`], which is its part of the product and predicts
//! its time from the [`rates`] of kernels and links. Each assignment is [`compiled`], and they all
//! [`run`] side by side: in place, after [`staging`] their operands whole, or as a [`stream`] of tiles.

mod assignment;
mod call;
mod compiled;
mod copier;
mod grouped;
mod job;
mod machine;
mod partition;
mod placement;
mod profile;
mod rates;
mod run;
mod staging;
mod stream;
mod subnormals;
mod target;
#[cfg(test)]
pub(crate) mod tests;
mod tiling;
mod transfer;
mod triangular;

pub(crate) use assignment::Assignment;
pub(crate) use call::{Array, Call, check_support, common_home};
pub(crate) use grouped::GroupedCall;
pub(crate) use job::{Job, run_once};
pub(crate) use machine::Machine;
pub(crate) use placement::{Placement, Reason, Request};
pub(crate) use profile::{Profile, Tuned};
pub(crate) use staging::{download, upload};
pub(crate) use target::{DeviceSet, Target};
