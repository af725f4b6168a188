//! The tensor-core instructions of one warp.
//!
//! As in the PTX manual, a lane's *group* is `lane / 4`, and its *member* index is `lane % 4`.

use super::{Real, Target, Word, list, target};
use crate::format::Float;

/// `ldmatrix` loads four 8x8 matrices of 16-bit elements. Lane `l` gives the address of row `l % 8`
/// of matrix `l / 8`. From each matrix it gets two neighbours: those in row *group*, from column `2
/// * member`.
pub(crate) fn load_matrices(row_address: Word, transposed: bool) -> [Word; 4] {
    let words = [(); 4].map(|()| Word::fresh());
    let transposed = if transposed { ".trans" } else { "" };
    emit!(
        "ldmatrix.sync.aligned.m8n8.x4{transposed}.shared.b16 {}, [{row_address}];",
        list(&words)
    );
    words
}

/// `stmatrix` is the reverse of [`load_matrices`]. It needs compute capability 9.0.
pub(crate) fn store_matrices(row_address: Word, words: [Word; 4], transposed: bool) {
    let transposed = if transposed { ".trans" } else { "" };
    emit!(
        "stmatrix.sync.aligned.m8n8.x4{transposed}.shared.b16 [{row_address}], {};",
        list(&words)
    );
}

/// `mma.sync` adds a 16x8 product, whose k is 16 for 16-bit elements and 8 for TF32 (`F32`) and
/// f64. Turing has only f16, and takes one half of k.
///
/// `a[i + 2 * d]` holds half `i` of the rows and half `d` of k, and `b[d]` holds half `d` of k.
/// `sums[2 * i + j]` is at row `group + 8 * i` and column `2 * member + j`.
pub(crate) fn mma(dtype: Float, sums: &[Real], a: &[Real], b: &[Real]) {
    let shape = match dtype {
        Float::F16 if b.len() == 1 => "m16n8k8.row.col.f32.f16.f16.f32",
        Float::F16 => "m16n8k16.row.col.f32.f16.f16.f32",
        Float::Bf16 => "m16n8k16.row.col.f32.bf16.bf16.f32",
        Float::F32 => "m16n8k8.row.col.f32.tf32.tf32.f32",
        Float::F64 if target() >= Target::Sm90 => "m16n8k8.row.col.f64.f64.f64.f64",
        Float::F64 => {
            for (index, &a) in a.iter().enumerate() {
                let sums = &sums[index % 2 * 2..][..2];
                instruction("m8n8k4.row.col.f64.f64.f64.f64", sums, &[a], &[b[index / 2]]);
            }
            return;
        }
    };
    instruction(shape, sums, a, b);
}

fn instruction(shape: &str, sums: &[Real], a: &[Real], b: &[Real]) {
    let sums = list(sums);
    emit!("mma.sync.aligned.{shape} {sums}, {}, {}, {sums};", list(a), list(b));
}
