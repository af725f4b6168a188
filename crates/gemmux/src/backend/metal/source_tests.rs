//! Every kernel through Apple's own compiler. That needs no GPU, so it also reaches the kernels that
//! this Mac can't run, such as the matrix kernel in a virtual machine.

use std::process::Command;

use rayon::prelude::*;

use super::description::{Description, Family};
use crate::backend::ranking::Catalogue;
use crate::backend::shader::Program;
use crate::backend::shader::tests::every_program;
use crate::format::Float;

fn programs(device: &Description) -> Vec<Program> {
    every_program(&device.hardware(), &[Float::F32, Float::F16, Float::Bf16])
}

/// The options are those that `apple::ieee_options` gives at run time.
fn compile(source: &str) -> Result<(), String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("kernel.metal"), source).unwrap();
    let output = (Command::new("xcrun").current_dir(&folder))
        .args(["--sdk", "macosx", "metal", "-std=macos-metal2.3", "-fno-fast-math"])
        .args(["kernel.metal", "-o", "kernel.metallib"])
        .output()
        .map_err(|cause| format!("can't run xcrun: {cause}"))?;
    output.status.success().then_some(()).ok_or(String::from_utf8_lossy(&output.stderr).into())
}

#[test]
fn the_list_of_programs_has_every_kernel() {
    let device = Description::example();
    let programs = programs(&device);
    for kernel in device.hardware().kernels() {
        assert!(programs.iter().any(|program| program.method == kernel.method), "{kernel}");
    }
    assert!(programs.iter().any(|it| it.method.uses_matrix_units() && it.decoding.is_some()));
}

#[cfg_attr(target_os = "macos", test, ignore = "needs Xcode's Metal compiler, and a minute")]
#[cfg_attr(not(target_os = "macos"), expect(dead_code, reason = "only a Mac has that compiler"))]
fn apples_compiler_takes_every_kernel() {
    let old =
        Description { family: Family::Mac2, supports_metal3: false, ..Description::example() };
    for device in [Description::example(), old] {
        programs(&device).par_iter().for_each(|program| {
            compile(&device.source(program)).unwrap_or_else(|log| panic!("{program:?}: {log}"));
        });
    }
}
