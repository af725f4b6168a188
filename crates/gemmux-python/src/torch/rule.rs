//! Whether gemmux is faster than PyTorch on a call, from the call's properties alone.

use gemmux::drop_in::{self, CpuLibrary};
use gemmux::{DType, Device, Precision, Workload};
use once_cell::race::OnceBox;
use pyo3::prelude::*;
use pyo3::types::PyString;

use super::reason::{Exit, Reason, require};
use crate::strided::Strided;

/// cuBLAS's fastest kernels need rows that start at multiples of this many bytes.
pub const ROW_ALIGNMENT: usize = 16;

/// A smaller product on the CPU takes less time than reading its tensors through Python.
const MIN_MULTIPLY_ADDS: usize = 1 << 12;

/// Groups of up to this many rows or terms wait for memory, whichever library multiplies them.
const MAX_SHORT_GROUP: usize = 32;

/// What PyTorch's own kernels would do.
#[derive(FromPyObject)]
pub struct Peer {
    /// Each names the precision that the program allows for products of `float32`.
    cpu_precision: Py<PyAny>,
    cuda_precision: Py<PyAny>,
    /// Whether oneDNN multiplies `float16` and `bfloat16` on this CPU.
    onednn_has: (bool, bool),
    /// The argument of `enable`.
    invariant: bool,
}

/// The sizes of a legal call of `mm`, `bmm` or `mv`.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

impl Sizes {
    /// These operators don't broadcast. `ranks` are those that the operator takes.
    pub fn of(a: &Strided, b: &Strided, ranks: (usize, usize)) -> Result<Self, Reason> {
        require((a.shape.len(), b.shape.len()) == ranks, Reason::Arguments)?;
        match (&a.shape[..], &b.shape[..]) {
            (&[m, k], &[depth]) if k == depth => Ok(Self { batch: 1, m, n: 1, k }),
            (&[m, k], &[depth, n]) if k == depth => Ok(Self { batch: 1, m, n, k }),
            (&[batch, m, k], &[count, depth, n]) if (batch, k) == (count, depth) => {
                Ok(Self { batch, m, n, k })
            }
            _ => Err(Reason::Arguments),
        }
    }

    fn workload(self, a: &Strided, b: &Strided) -> Workload {
        let is_transposed =
            |array: &Strided| matches!(array.strides[..], [.., 1, last] if last != 1);
        let workload = Workload::new(a.dtype, self.m, self.n, self.k).batch(self.batch);
        let workload = workload.shared([a, b].map(|it| matches!(it.strides[..], [0, _, _])));
        workload.transpose_a(is_transposed(a)).transpose_b(is_transposed(b))
    }
}

impl Peer {
    /// PyTorch's kernels are not invariant, so every call that gemmux can serve is then taken.
    pub fn is_invariant(&self) -> bool {
        self.invariant || drop_in::is_invariant()
    }

    /// The device that beats PyTorch on these operands in host memory.
    pub fn on_host(
        &self,
        py: Python<'_>,
        library: &CpuLibrary,
        [a, b]: [&Strided; 2],
        sizes: Sizes,
    ) -> Result<&'static Device, Exit> {
        let (cpu, default) = devices()?;
        let workload = sizes.workload(a, b);
        if self.is_invariant() || drop_in::through_gpu(&workload, default).is_ok() {
            return Ok(default);
        }
        let work = [sizes.m, sizes.n, sizes.k].into_iter().fold(sizes.batch, usize::saturating_mul);
        require(work >= MIN_MULTIPLY_ADDS, Reason::Rule(drop_in::Reason::TooSmall))?;
        library.is_slower_on(&workload).map_err(Reason::Rule)?;
        let (has_f16, has_bf16) = self.onednn_has;
        let goes_to_onednn = match a.dtype {
            DType::F16 => has_f16,
            DType::Bf16 => has_bf16,
            DType::F32 => has_bf16 && allows_rounding(self.cpu_precision.bind(py))?,
            _ => false,
        };
        require(!goes_to_onednn, Reason::OneDnn)?;
        Ok(cpu)
    }

    /// As [`on_host`](Self::on_host), for groups of these average sizes. PyTorch has its threads
    /// meet after each group, so only oneDNN's kernels on long groups and the best BLAS keep up.
    pub fn grouped_on_host(
        &self,
        py: Python<'_>,
        library: &CpuLibrary,
        operands: [&Strided; 2],
        sizes: Sizes,
    ) -> Result<&'static Device, Exit> {
        let short = Sizes { m: sizes.m.clamp(2, MAX_SHORT_GROUP), k: sizes.k.max(2), ..sizes };
        match self.on_host(py, library, operands, short) {
            Err(Exit::PassOn(Reason::OneDnn)) if sizes.m.min(sizes.k) <= MAX_SHORT_GROUP => {
                Ok(&devices()?.0)
            }
            outcome => outcome,
        }
    }

    /// Whether gemmux's grouped kernels beat PyTorch's on this GPU.
    pub fn grouped_on_gpu(&self, gpu: usize) -> Result<(), Reason> {
        let is_measured = open_gpu(gpu)?.info().is_some_and(drop_in::is_measured);
        require(is_measured || self.is_invariant(), Reason::Rule(drop_in::Reason::UnmeasuredGpu))
    }

    /// The workload if it could beat cuBLAS at some alignment. Most calls that are passed on end
    /// here, before their addresses and their GPU are looked up.
    pub fn screen(
        &self,
        py: Python<'_>,
        [a, b]: [&Strided; 2],
        sizes: Sizes,
    ) -> Result<(Workload, Precision), Exit> {
        let workload = sizes.workload(a, b);
        if !self.is_invariant() {
            drop_in::on_hopper(&workload, false).map_err(Reason::Rule)?;
        }
        let allows_tf32 = matches!(a.dtype, DType::F32 | DType::C64)
            && allows_rounding(self.cuda_precision.bind(py))?;
        let precision = if allows_tf32 { Precision::Fast } else { Precision::Accurate };
        Ok((workload.precision(precision), precision))
    }
}

fn open_gpu(ordinal: usize) -> Result<Device, Reason> {
    Device::open(&format!("cuda:{ordinal}")).map_err(|_| Reason::Failed)
}

/// The CPU, and the default device.
fn devices() -> Result<&'static (Device, Device), Reason> {
    static DEVICES: OnceBox<Option<(Device, Device)>> = OnceBox::new();
    let open = || Box::new(Device::open("cpu").ok().zip(Device::from_env().ok()));
    DEVICES.get_or_init(open).as_ref().ok_or(Reason::Failed)
}

/// Whether gemmux beats cuBLAS on this GPU. `out` is `None` for a new row-major result.
pub fn on_gpu(
    gpu: usize,
    workload: &Workload,
    [a, b]: [&Strided; 2],
    out: Option<&Strided>,
    sizes: Sizes,
) -> Result<(), Reason> {
    let is_result_aligned = (sizes.n * a.dtype.size()).is_multiple_of(ROW_ALIGNMENT);
    let is_aligned = has_aligned_rows(a)
        && has_aligned_rows(b)
        && out.map_or(is_result_aligned, has_aligned_rows);
    drop_in::on_hopper(workload, is_aligned).map_err(Reason::Rule)?;
    let device = open_gpu(gpu)?;
    drop_in::on_gpu(workload, is_aligned, device.info().ok_or(Reason::Failed)?)
        .map_err(Reason::Rule)
}

pub fn has_aligned_rows(array: &Strided) -> bool {
    let axes = array.shape.iter().zip(&array.strides);
    let steps = axes.filter(|&(&len, &stride)| len > 1 && stride != 1);
    let bits = steps
        .fold(array.origin, |bits, (_, &stride)| bits | (stride as usize * array.dtype.size()));
    bits.is_multiple_of(ROW_ALIGNMENT)
}

fn allows_rounding(getter: &Bound<'_, PyAny>) -> PyResult<bool> {
    let name = getter.call0()?.cast_into::<PyString>()?;
    Ok(matches!(&*name.to_cow()?, "tf32" | "bf16" | "high" | "medium"))
}
