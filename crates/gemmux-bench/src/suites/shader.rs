//! The comparison with CLBlast, for our OpenCL and Vulkan back ends. `fit` measures Metal the same way, without a peer.
//!
//! OpenCL has no graphs, and our queue is not public, so both sides are timed by the host's clock,
//! from the first call of a round until their queue is empty. Each has its own copies of the data.

use std::cell::RefCell;

use anyhow::Result;
use gemmux::{AnyView, Device, ResultOf, Tensor, View};

use crate::fixtures::queue::{TensorFixture, largest, placement};
use crate::input::data::{Placement, Values};
use crate::input::settings::{Case, Platform, Settings};
use crate::measure::compare::compare;
use crate::measure::message::{Message, send_row};
use crate::measure::ours::{self, Copies, Operands, axes, with_type};
use crate::peers;
use crate::peers::clblast::{ClBlast, ClBlastArena};
use crate::report::Row;

pub fn measure(platform: Platform, cases: &[Case], settings: &Settings) -> Result<()> {
    let device = Device::open(&settings.device_name(platform))?;
    let info = device.info().expect("it is one device");
    Message::Started(format!("{} through {}", info.model, info.name)).send();
    let clblast = peers::load(settings, "clblast", || ClBlast::open(&info.model));
    for cases in cases.chunk_by(|a, b| a.dtype == b.dtype) {
        let dtype = cases[0].dtype;
        let clblast =
            clblast.as_ref().filter(|_| dtype == dtype.accumulator() && !settings.epilogue);
        if !with_type!(dtype, T => measure_type::<T>(&device, clblast, cases, settings))? {
            break;
        }
    }
    Ok(())
}

/// Returns whether the device is still usable.
fn measure_type<T: bytemuck::Pod + ResultOf<T>>(
    device: &Device,
    clblast: Option<&ClBlast>,
    cases: &[Case],
    settings: &Settings,
) -> Result<bool> {
    let values = Values::new(T::DTYPE, settings.data);
    let bytes = values.period();
    let period: Vec<T> = bytemuck::pod_collect_to_vec(&bytes);
    let repeats = [largest(cases, Placement::input_len).div_ceil(period.len()), period.len()];
    let inputs = device.upload(View::new(&period, [period.len()])?.broadcast(repeats)?)?;
    let peer = clblast.map(|clblast| ClBlastArena::new(clblast, cases, &bytes)).transpose()?;
    let tensors = [inputs, device.zeros([largest(cases, Placement::output_len)])?];
    ours::compile_ahead(device, settings, cases, |case| operands(&tensors, case, 0));
    for case in cases {
        let row = measure_case(device, &tensors, peer.as_ref(), case, settings, &values);
        if !send_row(case, row) && device.wait().is_err() {
            return Ok(false);
        }
    }
    Ok(true)
}

/// All results lie in one tensor. So Vulkan runs the products one after another, as most programs need.
fn operands<'a, T: ResultOf<T>>(
    [inputs, outputs]: &'a [Tensor<T>; 2],
    case: &Case,
    copy: usize,
) -> Result<Operands<'a, T>> {
    let (shape, [a, b, c]) = (&case.shape, placement(case).offsets(copy));
    let [a_axes, b_axes, c_axes] = [shape.a(), shape.b(), shape.c()].map(|m| axes(shape, m));
    let c = AnyView::from(outputs.strided(&c_axes.0, &c_axes.1, c)?);
    Ok(Operands {
        a: inputs.strided(&a_axes.0, &a_axes.1, a)?,
        b: inputs.strided(&b_axes.0, &b_axes.1, b)?,
        bias: inputs.strided([shape.n], [1], 0)?,
        // SAFETY: no reference points into a device's memory, and the queue orders all accesses.
        c: unsafe { c.assume_mut()? }.typed().expect("it has that type"),
    })
}

fn measure_case<T: ResultOf<T>>(
    device: &Device,
    tensors: &[Tensor<T>; 2],
    peer: Option<&ClBlastArena<'_>>,
    case: &Case,
    settings: &Settings,
    values: &Values,
) -> Result<Row> {
    let copy = |index| operands(tensors, case, index).map(RefCell::new);
    let copies: Copies<'_, T> = (0..placement(case).copies).map(copy).collect::<Result<_>>()?;
    let fixture = TensorFixture { device, copies: copies.clone() };
    let peer_fixture = peer.map(|peer| peer.fixture(case));
    let peers = peer_fixture.as_ref().map_or_else(Vec::new, |fixture| fixture.candidates());
    compare(case, settings, values, ours::side(device, settings, &fixture, copies), peers)
}
