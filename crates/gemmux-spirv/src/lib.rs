//! Translates gemmux's shared kernels into SPIR-V. Use the `gemmux` crate instead: this one follows
//! its needs, and promises no stable interface.
//!
//! OpenCL's and Metal's drivers compile the kernels' text, but Vulkan's take only SPIR-V. The kernels
//! can't be compiled ahead of time, because they depend on the device's matrix shapes and on each
//! encoding of weights. So this crate translates just the C that they use. It inlines every call and
//! unrolls the loops that ask for it, and leaves all other optimisation to the driver.
//!
//! | Part | Rule |
//! |---|---|
//! | Types | OpenCL's scalars and vectors, arrays, structs, `bfloat` and `__matrix(T, rows, columns, use)`. Qualifiers are ignored. |
//! | Statements | `if`, `for`, `do`, `continue`, and `return` outside loops |
//! | Pointers | A pointer to global memory is a 64-bit address. Any other can't be reassigned or stored. |
//! | Arithmetic | Only `a * b + c` is fused, and the driver may not rearrange any of it. |
//! | `entry` | Its parameters lie in one uniform buffer, as the members of a struct would. |
//! | `shared_memory` | It points to the workgroup's memory. |
//! | `__input(T, n)` | It reads SPIR-V's built-in variable `n`. |
//! | `__op(T, n, ...)`, `__glsl(T, n, ...)` | They emit instruction `n` of SPIR-V or of GLSL.std.450. `__literal(n)` is an operand that is no id. |

mod lower;
mod module;
mod parser;
mod preprocessor;
mod syntax;
#[cfg(test)]
mod tests;
mod types;

/// What a kernel needs beside its source.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The threads of a workgroup.
    pub threads: u32,
    /// The size of `shared_memory`.
    pub shared_bytes: usize,
    /// The rules that floats of each width in bits must follow.
    pub float_controls: Vec<(FloatControl, u32)>,
}

/// A rule of IEEE arithmetic that Vulkan follows only on request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FloatControl {
    /// Subnormal values are not flushed.
    KeepsSubnormals,
    /// Inf, NaN and the sign of zero are kept.
    KeepsSpecialValues,
    /// Results are rounded to nearest, with ties to even.
    RoundsToNearest,
}

type Result<T> = std::result::Result<T, String>;

/// Returns the words of a module for Vulkan 1.3, or says what it can't translate.
pub fn translate(source: &str, options: &Options) -> Result<Vec<u32>> {
    let unit = parser::parse_unit(&preprocessor::preprocess(source)?)?;
    lower::lower(&unit, options)
}
