//! The file of measured times: comment lines that describe the device and the method, then CSV.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use gemmux::{DType, Device, Precision, WeightFormat, Workload};
use serde::{Deserialize, Serialize};

use crate::input::shape::Shape;
use crate::report::Report;

/// One kernel's time on one product.
#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub shape: String,
    /// The type of A, and of B too unless that is quantised.
    pub dtype: String,
    pub weights: Option<String>,
    pub precision: String,
    pub kernel: String,
    pub seconds: f64,
}

pub struct Samples {
    /// The `# key: value` lines.
    header: Vec<(String, String)>,
    pub rows: Vec<Sample>,
}

/// Kernels' names with their times in seconds.
pub type Times = Vec<(String, f64)>;

/// A product with its measured kernels.
pub struct Product {
    pub shape: String,
    pub workload: Workload,
    pub quantised: [Option<WeightFormat>; 2],
    pub times: Times,
}

/// Ranks a product's kernels by a cost model with these constants, the chosen kernel first.
pub type Predict<'a> = &'a (dyn Fn(&Product, &[f64]) -> Result<Times> + Sync);

impl Product {
    /// The logarithm of each measured kernel's predicted time over its measured time.
    pub fn log_errors(&self, predicted: &Times) -> Result<Vec<f64>> {
        let log_error = |(kernel, measured): &(String, f64)| {
            let seconds = time_of(kernel, predicted).filter(|it| *it > 0.0 && it.is_finite());
            let missing = || format!("the model has no time for {kernel} on {}", self.workload);
            Ok((seconds.with_context(missing)? / measured).ln())
        };
        self.times.iter().map(log_error).collect()
    }
}

pub fn time_of(kernel: &str, times: &Times) -> Option<f64> {
    times.iter().find(|(name, _)| name == kernel).map(|&(_, seconds)| seconds)
}

/// The part of a device's description that must match for its times to be of any use.
fn hardware(device: &Device) -> String {
    let describe = |it: &gemmux::DeviceInfo| {
        format!("{}, {}, {} compute units", it.model, it.architecture, it.compute_units)
    };
    device.info().map(describe).unwrap_or_default()
}

impl Samples {
    pub fn new(device: &Device, method: String, rows: Vec<Sample>) -> Self {
        let info = device.info().expect("a platform has one device");
        let limits = info.limits.iter().map(|(name, value)| format!("{name}={value}"));
        let header = [
            ("device", device.name().into()),
            ("hardware", hardware(device)),
            ("driver", info.driver.clone().unwrap_or_else(|| "none".into())),
            ("limits", Vec::from_iter(limits).join(" ")),
            ("gemmux", env!("CARGO_PKG_VERSION").into()),
            ("command", Vec::from_iter(std::env::args().skip(1)).join(" ")),
            ("method", method),
        ];
        Self { header: header.map(|(key, value)| (key.into(), value)).into(), rows }
    }

    pub fn of_report(
        device: &Device,
        method: String,
        report: &Report,
        precision: Precision,
    ) -> Self {
        let rows = report.rows.iter().flat_map(|row| {
            row.sweep.iter().map(move |measurement| Sample {
                shape: row.shape.to_string(),
                dtype: row.dtype.clone(),
                weights: None,
                precision: precision.to_string(),
                kernel: measurement.name.clone(),
                seconds: measurement.seconds,
            })
        });
        Self::new(device, method, rows.collect())
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let mut file = std::fs::File::create(path)?;
        for (key, value) in &self.header {
            writeln!(file, "# {key}: {}", value.replace(char::is_control, " "))?;
        }
        let mut writer = csv::Writer::from_writer(file);
        self.rows.iter().try_for_each(|row| writer.serialize(row))?;
        Ok(writer.flush()?)
    }

    pub fn load(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path)?;
        let entries = text.lines().filter_map(|line| line.strip_prefix("# ")?.split_once(": "));
        let header = entries.map(|(key, value)| (key.into(), value.into())).collect();
        let mut reader = csv::ReaderBuilder::new().comment(Some(b'#')).from_reader(text.as_bytes());
        let rows: Vec<Sample> = reader.deserialize().collect::<csv::Result<_>>()?;
        for Sample { shape, kernel, seconds, .. } in &rows {
            let is_time = *seconds > 0.0 && seconds.is_finite();
            ensure!(is_time, "the time of {kernel} on {shape} must be positive, not {seconds}");
        }
        Ok(Self { header, rows })
    }

    /// Opens the device that the file names, if it is the same hardware here.
    pub fn open_device(&self) -> Result<Device> {
        let entry = |key: &str| {
            let value = self.header.iter().find(|it| it.0 == key).map(|it| &it.1);
            value.with_context(|| format!("the file has no `# {key}:` line: use `fit measure`"))
        };
        let (device, measured) = (Device::open(entry("device")?)?, entry("hardware")?);
        let here = hardware(&device);
        ensure!(here == *measured, "the times are of {measured}, but {device} here is {here}");
        Ok(device)
    }

    pub fn products(&self) -> Result<Vec<Product>> {
        let key = |it: &Sample| {
            ([&it.shape, &it.dtype, &it.precision].map(String::clone), it.weights.clone())
        };
        let product = |rows: &[Sample]| {
            let Sample { shape: name, dtype, weights, precision, .. } = &rows[0];
            let shape: Shape = name.parse()?;
            let quantised = [dtype.parse().ok(), weights.as_deref().map(str::parse).transpose()?];
            let dtype = if quantised[0].is_some() { DType::F32 } else { dtype.parse()? };
            let workload = Workload::new(dtype, shape.m, shape.n, shape.k)
                .batch(shape.batch)
                .transpose_a(shape.a().transposed)
                .transpose_b(shape.b().transposed)
                .precision(precision.parse()?);
            let times = rows.iter().map(|row| (row.kernel.clone(), row.seconds)).collect();
            Ok(Product { shape: name.clone(), workload, quantised, times })
        };
        self.rows.chunk_by(|a, b| key(a) == key(b)).map(product).collect()
    }
}
