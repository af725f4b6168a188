//! The comparison with other CPU libraries.

use std::process::Command;

use anyhow::Result;
use gemmux::{DType, Device};

use super::cpu_limit;
use crate::fixtures::host::HostFixture;
use crate::input::data::{Values, parts_of};
use crate::input::settings::{Case, Settings};
use crate::measure::compare::{Candidate, compare};
use crate::measure::message::{Message, send_row};
use crate::peers::blas::{Blas, SHORT_SPINS};
use crate::report::Row;

/// Makes every library in the worker use `threads` threads and the same instruction set.
pub fn set_environment(worker: &mut Command, threads: usize, avx2: bool) {
    for prefix in ["OPENBLAS", "MKL", "BLIS", "OMP", "RAYON", "MATMUL"] {
        worker.env(format!("{prefix}_NUM_THREADS"), threads.to_string());
    }
    worker.env("GEMMUX_THREADS", threads.to_string());
    worker.envs(SHORT_SPINS);
    worker.env_remove("OPENBLAS_CORETYPE").env_remove("OPENBLAS_L2_SIZE");
    if avx2 {
        worker.env("GEMMUX_CPU_ISA", "avx2").env("OPENBLAS_CORETYPE", "Haswell");
        worker.env("MKL_ENABLE_INSTRUCTIONS", "AVX2").env("BLIS_ARCH_TYPE", "haswell");
    }
}

struct Suite<'a> {
    settings: &'a Settings,
    device: Device,
    libraries: Vec<Blas>,
    /// The peak rate of all threads in use, in f32 operations per second.
    peak: Option<f64>,
}

pub fn measure(cases: &[Case], settings: &Settings) -> Result<()> {
    let device = Device::open("cpu")?;
    let info = device.info().expect("the CPU is one device");
    Message::Started(format!("{} ({})", info.model, info.architecture)).send();
    let threads = cases[0].threads.unwrap_or(1);
    let peak = cpu_limit::fma_peak(settings.avx2);
    if let Some(peak) = peak {
        Message::Note(format!("f32 FMA peak, {threads} thread(s): {:.1} GFLOP/s", peak / 1e9))
            .send();
    }
    if !cfg!(feature = "rust-peers") {
        let note = "faer, gemm and matrixmultiply are missing: build with `--features rust-peers`";
        Message::Note(note.into()).send();
    }
    let suite = Suite { settings, device, libraries: Blas::load_all(settings), peak };
    for cases in cases.chunk_by(|a, b| a.dtype == b.dtype) {
        let values = Values::new(cases[0].dtype, settings.data);
        for case in cases {
            send_row(case, suite.measure(case, &values));
        }
    }
    Ok(())
}

impl Suite<'_> {
    fn measure(&self, case: &Case, values: &Values) -> Result<Row> {
        let Self { settings, device, .. } = self;
        let fixture = HostFixture::new(case, case.dtype, values)?;
        let has_16_bits = case.dtype != case.dtype.accumulator();
        let widened = (has_16_bits && settings.wants("gemmux-f32"))
            .then(|| HostFixture::new(case, DType::F32, values))
            .transpose()?;

        let default = &settings.without_invariance();
        let mut peers: Vec<Result<Candidate<'_>>> = Vec::new();
        if settings.invariant && settings.wants("gemmux-default") {
            let ours = fixture.our_side(device, default)?.chosen;
            peers.push(ours.map(|it| Candidate { name: format!("default {}", it.name), ..it }));
        }
        if let Some(fixture) = &widened {
            let ours = fixture.our_side(device, settings)?.chosen;
            peers.push(ours.map(|ours| Candidate { name: "gemmux-f32".into(), ..ours }));
        }
        if !has_16_bits && !settings.epilogue {
            for library in &self.libraries {
                peers.extend(library.candidates(&fixture).into_iter().map(Ok));
            }
            #[cfg(feature = "rust-peers")]
            peers.extend(crate::peers::rust::candidates(&fixture, settings).into_iter().map(Ok));
        }
        let our_side = fixture.our_side(device, settings)?;
        let mut row = compare(case, settings, values, our_side, peers)?;

        let (part, parts) = parts_of(case.dtype);
        let lanes = if part == DType::F64 { 0.5 } else { 1.0 };
        let operations = case.shape.operations() * (parts * parts) as f64;
        let computing = self.peak.map(|peak| operations / (peak * lanes));
        let moving = cpu_limit::seconds_to_read(case.shape.elements() * case.dtype.size());
        row.limit_seconds = computing.map(|computing| computing.max(moving));
        Ok(row)
    }
}
