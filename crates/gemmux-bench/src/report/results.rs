//! The rows of a run, their means, and their JSON file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::input::settings::Case;
use crate::input::shape::Shape;

#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    pub device: String,
    /// The settings that differ from the standard method.
    pub variations: Vec<String>,
    pub notes: Vec<String>,
    pub rows: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    #[serde(flatten)]
    pub shape: Shape,
    pub dtype: String,
    pub threads: Option<usize>,
    pub ours: Option<Measurement>,
    pub best_peer: Option<Measurement>,
    pub other_peers: Vec<Measurement>,
    /// Our kernels in the order of their rank.
    pub sweep: Vec<Measurement>,
    /// The larger of operations / peak rate and bytes / bandwidth.
    pub limit_seconds: Option<f64>,
    pub plan_seconds: Option<f64>,
    pub failures: Vec<String>,
    pub peer_failures: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Measurement {
    pub name: String,
    pub seconds: f64,
    pub rounds: usize,
    /// The error of a sample of the result, relative to f64 in the Frobenius norm.
    pub error: f64,
    pub host_seconds: Option<f64>,
    pub predicted_seconds: Option<f64>,
}

impl Row {
    pub fn new(case: &Case) -> Self {
        Self {
            shape: case.shape.clone(),
            dtype: case.dtype.to_string(),
            threads: case.threads,
            ours: None,
            best_peer: None,
            other_peers: Vec::new(),
            sweep: Vec::new(),
            limit_seconds: None,
            plan_seconds: None,
            failures: Vec::new(),
            peer_failures: Vec::new(),
        }
    }

    pub fn failed(case: &Case, cause: String) -> Self {
        Self { failures: vec![cause], ..Self::new(case) }
    }

    /// How many times as fast as the best peer we are.
    pub(super) fn ratio(&self) -> Option<f64> {
        Some(self.best_peer.as_ref()?.seconds / self.ours.as_ref()?.seconds)
    }

    pub(super) fn percent_of_limit(&self) -> Option<f64> {
        Some(100.0 * self.limit_seconds? / self.ours.as_ref()?.seconds)
    }

    pub(super) fn gigaflops(&self, measurement: &Measurement) -> f64 {
        let is_complex = self.dtype.parse().is_ok_and(gemmux::DType::is_complex);
        self.shape.operations() * if is_complex { 4.0 } else { 1.0 } / measurement.seconds / 1e9
    }
}

/// The rows of one type and thread count.
pub(super) struct Series<'a> {
    pub title: String,
    pub rows: &'a [Row],
}

/// The ratios of a group of rows.
pub(super) struct Mean {
    pub geometric: f64,
    pub median: f64,
    pub lowest: f64,
    /// The median of our shares of the limit.
    pub percent_of_limit: Option<f64>,
    pub count: usize,
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    Some(values.get(values.len() / 2)?.midpoint(values[(values.len() - 1) / 2]))
}

impl Series<'_> {
    /// The mean ratio of one suite, or of all rows.
    pub(super) fn mean(&self, suite: Option<&str>) -> Option<Mean> {
        let rows = self.rows.iter().filter(|row| suite.is_none_or(|name| row.shape.suite == name));
        let ratios: Vec<f64> = rows.clone().filter_map(Row::ratio).collect();
        let logarithms: f64 = ratios.iter().map(|ratio| ratio.ln()).sum();
        Some(Mean {
            geometric: (logarithms / ratios.len() as f64).exp(),
            lowest: ratios.iter().copied().reduce(f64::min)?,
            percent_of_limit: median(rows.filter_map(Row::percent_of_limit).collect()),
            count: ratios.len(),
            median: median(ratios)?,
        })
    }

    pub(super) fn row(&self, shape: &Shape) -> Option<&Row> {
        self.rows.iter().find(|row| row.shape == *shape)
    }
}

/// Drops repeats, and keeps the order of first appearance.
pub fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut seen = Vec::new();
    for item in items {
        if !seen.contains(&item) {
            seen.push(item);
        }
    }
    seen
}

pub(super) fn shapes(reports: &[Report]) -> Vec<&Shape> {
    distinct(reports.iter().flat_map(|report| &report.rows).map(|row| &row.shape))
}

impl Report {
    pub fn load_all(paths: &[PathBuf]) -> Result<Vec<Self>> {
        let load = |path| -> Result<Self> { Ok(serde_json::from_slice(&std::fs::read(path)?)?) };
        paths.iter().map(|path| load(path).with_context(|| path.display().to_string())).collect()
    }

    /// The file is replaced atomically, so a crash never leaves half of one.
    pub fn save(&self, path: &Path) -> Result<()> {
        let save = || -> Result<()> {
            let file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
            std::fs::write(&file, serde_json::to_vec_pretty(self)?)?;
            Ok(file.into_temp_path().persist(path)?)
        };
        save().with_context(|| format!("can't write {}", path.display()))
    }

    pub(super) fn series(&self) -> impl Iterator<Item = Series<'_>> {
        self.rows.chunk_by(|a, b| (&a.dtype, a.threads) == (&b.dtype, b.threads)).map(|rows| {
            let mut words = vec![rows[0].dtype.clone()];
            words.extend(rows[0].threads.map(|threads| match threads {
                1 => "1 thread".into(),
                _ => format!("{threads} threads"),
            }));
            words.extend_from_slice(&self.variations);
            Series { title: words.join(", "), rows }
        })
    }
}
