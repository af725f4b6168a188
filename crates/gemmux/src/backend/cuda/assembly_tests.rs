//! Assembles the kernels with the `ptxas` that `GEMMUX_PTXAS` names, which needs no GPU.
//!
//! Every family is assembled for every type, in each layout. Alignments, output types and
//! epilogues take turns, as all their combinations would take hours.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::process::Command;
use std::{env, fs};

use gemmux_quantised::Encoding;
use rayon::prelude::*;

use super::examples::{
    GROUPINGS, LAYOUTS, by_weights, choices_on, codes_by_codes, grouped, grouped_choices, names,
    problem,
};
use super::gpu::Gpu;
use super::kernels::Source;
use super::{conversion, dequantisation};
use crate::format::{DType, Float};
use crate::problem::{Activation, Bias, Epilogue, Matrix, Precision, Problem};

/// Between them, these are in the regime of every family.
const SIZES: [[usize; 4]; 6] = [
    [1, 4096, 4096, 512],
    [1, 16, 4096, 512],
    [1, 4, 4096, 512],
    [1, 1, 4096, 512],
    [99, 8, 8, 8],
    [1, 64, 64, 1 << 16],
];

/// Problem `turn` of a cycle through the alignments, output types and epilogues.
fn variant(
    input: Float,
    precision: Precision,
    [batch, m, n, k]: [usize; 4],
    turn: usize,
) -> Problem {
    let ragged = [0, 0, 1, 0, 0, 2][turn % 6];
    let (m, n, k) = (m + ragged * usize::from(m > 64), n + ragged, k + ragged);
    let mut problem = Problem { precision, ..problem(input, [batch, m, n, k], LAYOUTS[turn % 4]) };
    let bias = |row_stride, col_stride| {
        Some(Bias { dtype: input, matrix: Matrix::new((m, row_stride), (n, col_stride)) })
    };
    let (reads_c, bias, activation) = [
        (false, None, None),
        (false, bias(0, 1), Some(Activation::GeluTanh)),
        (true, None, Some(Activation::Relu)),
        (true, bias(1, 0), Some(Activation::Gelu)),
        (true, bias(n as isize, 1), Some(Activation::Silu)),
    ][turn % 5];
    problem.epilogue = Epilogue { reads_c, bias, activation };
    if turn % 7 == 3 {
        problem.output = input.accumulator();
    }
    if turn % 7 == 5 {
        problem.c = Matrix::new((m, 1), (n, m as isize));
    }
    problem
}

/// The kernels of `variants` programs for each family and type.
fn kernels(gpu: &Gpu, variants: usize) -> Vec<(String, Source)> {
    let f32_modes = [Precision::Accurate, Precision::Fast].map(|precision| (Float::F32, precision));
    let others = [Float::F64, Float::F16, Float::Bf16].map(|input| (input, Precision::Accurate));
    let (mut kernels, mut seen, mut taken) = (Vec::new(), HashSet::new(), Vec::new());
    for (first_turn, (input, precision)) in
        (0..).step_by(4).zip(others.into_iter().chain(f32_modes))
    {
        for (turn, sizes) in
            (first_turn..first_turn + 4).flat_map(|turn| SIZES.map(|sizes| (turn, sizes)))
        {
            for choice in choices_on(gpu, &variant(input, precision, sizes, turn)) {
                let turns =
                    taken.iter().filter(|(name, dtype, _)| (name, *dtype) == (&choice.name, input));
                let turns: Vec<_> = turns.map(|&(.., turn)| turn).collect();
                if turns.len() < variants && !turns.contains(&turn) {
                    let sources = choice.program.sources();
                    let new = sources.filter(|&source| seen.insert(source));
                    kernels.extend(new.map(|source| (choice.name.clone(), source)));
                    taken.push((choice.name, input, turn));
                }
            }
        }
    }
    let quantised = quantised_kernels(gpu);
    let covered = taken.into_iter().map(|(name, ..)| name);
    let covered: BTreeSet<_> = covered.chain(quantised.iter().map(|it| it.0.clone())).collect();
    kernels.extend(quantised.into_iter().filter(|&(_, source)| seen.insert(source)));
    kernels.extend(dequantising_kernels(gpu));
    assert_eq!(Vec::from_iter(covered), names(gpu));
    use DType::{Bf16, C64, C128, F16, F32, F64};
    for types in [[F16, F16], [F32, Bf16], [F64, F64], [Bf16, C64], [C64, C64], [C64, C128]] {
        kernels.push(("combine".into(), super::combination::source(types)));
    }
    for source in DType::real_floats() {
        let kernel = |&target| conversion::source(source, target);
        kernels.extend(source.decodes_to().iter().map(|target| ("convert".into(), kernel(target))));
    }
    kernels
}

/// One program for each family, and on the H100 for each encoding. The pairs differ between GPUs.
fn quantised_kernels(gpu: &Gpu) -> Vec<(String, Source)> {
    let names = Vec::from_iter(names(gpu).into_iter().filter(|it| it.starts_with("quantised")));
    let examples = Encoding::examples();
    let program = |turn: usize| {
        let name = &names[turn % names.len()];
        let inputs = [Float::F32, Float::F16, Float::Bf16].into_iter().cycle().skip(turn).take(4);
        // `wgmma` needs an even number of units, also where the variant adds to k.
        let k = if turn % 3 == 2 { 510 } else { 512 };
        let problems = Vec::from_iter(inputs.flat_map(|input| {
            [4, 8, 16, 20, 64, 200]
                .map(|m| variant(input, Precision::Accurate, [1, m, 256, k], turn))
        }));
        // An encoding that the family refuses gives way to the next.
        let mut choices = examples.iter().cycle().skip(turn).take(3).flat_map(|&example| {
            problems.iter().flat_map(move |it| choices_on(gpu, &by_weights(it, example)))
        });
        choices.find(|it| it.name == *name).expect("some problem suits each family")
    };
    let (start, count) = match gpu.capability {
        90 => (0, names.len().max(examples.len())),
        capability => (capability as usize, names.len()),
    };
    let of_codes = codes_by_codes().filter_map(|it| choices_on(gpu, &it).into_iter().next());
    let choices = (start..start + count).map(program).chain(of_codes);
    choices
        .flat_map(|it| Vec::from_iter(it.program.sources().map(|source| (it.name.clone(), source))))
        .collect()
}

/// One in every `period` of the kernels for each kind of grouping, with dense and quantised weights.
fn grouped_kernels(gpu: &Gpu, period: usize) -> Vec<(String, Source)> {
    let (mut kernels, examples) = (Vec::new(), Encoding::examples());
    for (turn, grouping) in GROUPINGS.into_iter().enumerate() {
        let dense = [Float::Bf16, Float::F32, Float::F64].map(|input| {
            let mut dense = problem(input, [1, 512, 512, 512], LAYOUTS[turn % 2]);
            if turn % 2 == 1 {
                dense.epilogue =
                    variant(input, Precision::Accurate, [1, 512, 512, 512], 1).epilogue;
            }
            dense
        });
        let quantised = by_weights(&dense[0], examples[turn]);
        let problems =
            dense.into_iter().chain((!grouping.has_grouped_terms()).then_some(quantised));
        for choice in problems.flat_map(|it| grouped_choices(gpu, &grouped(&it, 8, grouping))) {
            kernels.extend(choice.program.sources().last().map(|source| (choice.name, source)));
        }
    }
    kernels.into_iter().skip(gpu.capability as usize % period).step_by(period).collect()
}

/// The decoding kernel for a quarter of the encodings, which differs from GPU to GPU.
fn dequantising_kernels(gpu: &Gpu) -> impl Iterator<Item = (String, Source)> {
    let examples = Encoding::examples().into_iter().skip(gpu.capability as usize % 4).step_by(4);
    examples.zip(Float::ALL.iter().cycle()).map(|(example, &target)| {
        let weights = by_weights(&problem(target, [1; 4], "nt"), example).quantised[1].unwrap();
        ("dequantise".into(), dequantisation::source(weights.layout, target))
    })
}

/// What is wrong with the kernel on `architecture`, if anything.
fn complaint(ptxas: &OsStr, ptx: &str, architecture: &str) -> Option<String> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("kernel.ptx"), ptx).unwrap();
    let arguments = ["--verbose", "--gpu-name", architecture, "kernel.ptx"];
    let output = Command::new(ptxas).args(arguments).current_dir(&folder).output().unwrap();
    let report = String::from_utf8_lossy(&output.stderr);
    let is_clean = output.status.success()
        && report.contains(" 0 bytes spill stores, 0 bytes spill loads")
        && !report.contains("Potential Performance Loss");
    let lines = report.lines().filter(|line| !line.contains("ptxas info") || line.contains("Loss"));
    (!is_clean).then(|| lines.take(4).collect::<Vec<_>>().join("\n"))
}

fn assemble(gpu: &Gpu, architecture: &str, variants: usize) {
    assemble_all(gpu, architecture, kernels(gpu, variants));
}

fn assemble_all(gpu: &Gpu, architecture: &str, kernels: Vec<(String, Source)>) {
    let Some(ptxas) = env::var_os("GEMMUX_PTXAS") else {
        assert!(env::var_os("GEMMUX_REQUIRE_TOOLS").is_none(), "GEMMUX_PTXAS is not set");
        return eprintln!("skipped: set GEMMUX_PTXAS to assemble the kernels for {architecture}");
    };
    let check = |(name, source): &(String, Source)| {
        let complaint = complaint(&ptxas, &source.ptx(gpu.target()), architecture)?;
        Some(format!("{name}: {complaint}\n  {source:?}"))
    };
    let complaints: Vec<_> = kernels.par_iter().filter_map(check).collect();
    assert!(
        complaints.is_empty(),
        "{} of {} kernels:\n{}",
        complaints.len(),
        kernels.len(),
        complaints.join("\n")
    );
}

#[test]
fn kernels_assemble_for_hopper() {
    assemble(&Gpu::H100, "sm_90a", 4);
}

#[test]
fn kernels_assemble_for_ampere_and_ada() {
    assemble(&Gpu::A100, "sm_80", 2);
    assemble(&Gpu { capability: 86, ..Gpu::RTX_4090 }, "sm_86", 1);
    assemble(&Gpu::RTX_4090, "sm_89", 1);
}

#[test]
fn kernels_assemble_for_blackwell() {
    assemble(&Gpu { capability: 100, ..Gpu::H100 }, "sm_100", 1);
    assemble(&Gpu { capability: 120, ..Gpu::RTX_4090 }, "sm_120", 1);
}

#[test]
fn kernels_assemble_for_pascal_and_turing() {
    assemble(&Gpu::P100, "sm_60", 1);
    assemble(&Gpu::T4, "sm_75", 1);
}

#[test]
fn grouped_kernels_assemble() {
    assemble_all(&Gpu::H100, "sm_90a", grouped_kernels(&Gpu::H100, 2));
    assemble_all(&Gpu::A100, "sm_80", grouped_kernels(&Gpu::A100, 17));
    assemble_all(&Gpu::P100, "sm_60", grouped_kernels(&Gpu::P100, 17));
}
