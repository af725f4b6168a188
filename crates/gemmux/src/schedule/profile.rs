//! What tuning has measured on a device, and the file that keeps it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::backend::{DeviceInfo, Link};
use crate::format::Float;
use crate::problem::Problem;

const FORMAT: u32 = 1;
const MAX_CLASSES: usize = 4096;

/// For a product with fewer operations, looking it up would cost more than tuning could save, and
/// its time says little of the device's rate.
pub(super) const MIN_TUNED_OPERATIONS: f64 = 1e6;

/// A measurement beyond this factor of any sane value is taken for damage.
const PLAUSIBLE: f64 = 1e6;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Profile {
    key: Key,
    pub link: Option<Link>,
    /// The measurements, with [`class_of`] as their key.
    classes: BTreeMap<String, Tuned>,
}

/// A profile is used only where every field of its key is the same.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Key {
    format: u32,
    gemmux: String,
    backend: String,
    model: String,
    architecture: String,
    driver: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tuned {
    /// A kernel that clearly beat the model's choice.
    pub kernel: Option<String>,
    /// The best measured time, over the time predicted for the model's choice.
    pub slowdown: f64,
}

/// The class of products that one measurement stands for. They share the type, precision and
/// layout, and each size to the nearest power of two.
fn class_of(problem: &Problem) -> String {
    let sizes = [problem.batch.len(), problem.m(), problem.n(), problem.k()];
    let [batch, m, n, k] = sizes.map(|size| (size as f64).log2().round().exp2());
    let matrices = [problem.a, problem.b, problem.c];
    let layout: String =
        matrices.iter().map(|it| if it.has_contiguous_rows() { 'n' } else { 't' }).collect();
    let is_aligned = matrices.iter().all(|it| {
        let pitch = it.row_stride.unsigned_abs().max(it.col_stride.unsigned_abs());
        pitch <= 1 || pitch.is_multiple_of(8)
    });
    let spacing = if is_aligned { "aligned" } else { "ragged" };
    let Problem { input, precision, .. } = problem;
    let order = if problem.is_invariant { " invariant" } else { "" };
    format!("{input} {precision}{order} {batch}x{m}x{n}x{k} {layout} {spacing}")
}

impl Profile {
    pub fn empty(device: &DeviceInfo) -> Self {
        let key = Key {
            format: FORMAT,
            gemmux: env!("CARGO_PKG_VERSION").into(),
            backend: device.backend().into(),
            model: device.model.clone(),
            architecture: device.architecture.clone(),
            driver: device.driver.clone().unwrap_or_default(),
        };
        Self { key, link: None, classes: BTreeMap::new() }
    }

    /// Each key has its own file, so that no release or driver overwrites another's.
    pub fn path(&self, cache: &Path) -> PathBuf {
        let Key { gemmux, backend, model, architecture, driver, .. } = &self.key;
        let words = [backend, model, architecture, driver, gemmux].map(|part| {
            let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '.';
            part.chars().take(48).map(|c| if is_plain(c) { c } else { '-' }).collect::<String>()
        });
        cache.join("profiles").join(format!("{}.json", words.join("_")))
    }

    /// The saved profile, or an empty one if there is none that is whole and current.
    pub fn load(device: &DeviceInfo, cache: &Path) -> Self {
        let empty = Self::empty(device);
        let path = empty.path(cache);
        let read = || -> io::Result<Self> {
            let saved: Self = serde_json::from_slice(&fs::read(&path)?)?;
            match (saved.key == empty.key, saved.is_plausible()) {
                (true, true) => Ok(saved),
                (false, _) => Err(io::Error::other("it is for another device, driver or release")),
                (_, false) => Err(io::Error::other("its figures are impossible")),
            }
        };
        read().unwrap_or_else(|cause| {
            if path.is_file() {
                tracing::warn!("ignoring {}: {cause}; `gemmux tune` replaces it", path.display());
            }
            empty
        })
    }

    fn is_plausible(&self) -> bool {
        let link = self.link.iter().flat_map(|link| {
            let pinned = link.pinned_bytes_per_second.unwrap_or(1e9);
            [link.round_trip_seconds * 1e3, link.queue_bytes_per_second / 1e9, pinned / 1e9]
        });
        let mut ratios = self.classes.values().map(|tuned| tuned.slowdown).chain(link);
        ratios.all(|ratio| (1.0 / PLAUSIBLE..PLAUSIBLE).contains(&ratio))
    }

    /// Replaces the file atomically, so that readers see either the old profile or the new one.
    pub fn save(&self, cache: &Path) -> io::Result<PathBuf> {
        let path = self.path(cache);
        let folder = path.parent().unwrap_or(cache);
        fs::create_dir_all(folder)?;
        // The file gets the usual permissions, since one user may tune for all.
        let file = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
        fs::write(&file, serde_json::to_vec_pretty(self)?)?;
        file.persist(&path)?;
        Ok(path)
    }

    pub fn record(&mut self, problem: &Problem, tuned: Tuned) {
        if problem.operations() < MIN_TUNED_OPERATIONS {
            return;
        }
        if self.classes.len() >= MAX_CLASSES {
            self.classes.pop_first();
        }
        self.classes.insert(class_of(problem), tuned);
    }

    #[inline]
    pub(super) fn find(&self, problem: &Problem) -> Option<&Tuned> {
        if self.classes.is_empty() { None } else { self.classes.get(&class_of(problem)) }
    }

    /// The median slowdown over the measured classes of one type.
    pub(super) fn typical_slowdown(&self, dtype: Float) -> Option<f64> {
        let has_type = |class: &str| class.split(' ').next() == Some(dtype.name());
        let classes = self.classes.iter().filter(|(class, _)| has_type(class));
        let mut slowdowns: Vec<_> = classes.map(|(_, tuned)| tuned.slowdown).collect();
        slowdowns.sort_by(f64::total_cmp);
        slowdowns.get(slowdowns.len() / 2).copied()
    }
}
