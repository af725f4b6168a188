//! The programs that a device may be asked to compile, for the tests that need no device.

use std::collections::HashSet;

use gemmux_quantised::Encoding;

use super::{product_by_weights, product_of_codes};
use crate::backend::ranking::{Catalogue, rank};
use crate::backend::shader::{Elements, Hardware, Method, Program};
use crate::format::{DType, Float};

/// Each kernel in each type, with and without blocked sums, and each format's decoding kernels.
pub(crate) fn every_program(hardware: &Hardware, inputs: &[Float]) -> Vec<Program> {
    let typed = |method| inputs.iter().filter_map(move |&input| hardware.fit(method, input));
    let mut programs = HashSet::new();
    let methods =
        hardware.kernels().map(|it| it.method).filter(|it| it.elements() != Some(Elements::Int8));
    for program in methods.flat_map(typed) {
        // The blocked form also stands for the other layouts.
        let method = program.method.with_layout([false; 2]);
        let sums_in_blocks = method.elements() != Some(Elements::EmulatedF32);
        programs.extend([program, Program { method, sums_in_blocks, ..program }]);
    }
    programs
        .extend([Method::Reduce, Method::Epilogue, Method::Dequantise].into_iter().flat_map(typed));
    let grouped = hardware.grouped_methods().flat_map(typed);
    programs.extend(grouped.map(|it| Program { is_grouped: true, ..it }));
    programs.extend(hardware.fit(Method::Route, Float::F32));
    for source in DType::real_floats() {
        let decodes = |program: &Program| source.decodes_to().contains(&program.input);
        programs.extend(typed(Method::Convert(source)).filter(decodes));
    }
    let combined = [DType::F32, DType::F16, DType::Bf16, DType::C64];
    for types in combined.into_iter().flat_map(|source| combined.map(|target| [source, target])) {
        let input = types[1].part().as_float().unwrap();
        programs.extend(hardware.fit(Method::Combine(types), input));
    }
    let wide = hardware.fit(Method::Combine([DType::C64, DType::C128]), Float::F64);
    programs.extend(wide.filter(|_| inputs.contains(&Float::F64)));
    let by_weights = |format| [4, 64].map(|rows| product_by_weights(format, [rows, 4096, 4096]));
    for problem in Encoding::examples()
        .into_iter()
        .flat_map(|it| by_weights(it.0))
        .chain([product_of_codes([4096; 3])])
    {
        programs.extend(rank(hardware, &problem).iter().map(|it| it.config.program));
    }
    programs.into_iter().collect()
}
