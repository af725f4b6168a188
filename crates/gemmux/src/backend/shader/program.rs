//! The kernels as programs: what each is compiled for, and its source.

use std::fmt;

use gemmux_quantised::UNIT;

use super::cooperative::{Cooperative, Elements};
use super::weights::{Decoding, decoder_defines};
use crate::format::{DType, Decoder, Float};

/// The terms in a block of a blocked sum. On values of one sign, a sum of this length in f32 is off
/// by about 2e-6 at most, as NumPy's are at a k of 2^19.
pub(super) const BLOCK_TERMS: usize = 4096;

/// The threads that multiply one of the [`Units::Own`] matrices together.
const SUBGROUP_THREADS: usize = 32;

/// The sizes of kernels/tile.h: a workgroup's tile, its step along k, and a thread's share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tile {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub thread_m: usize,
    pub thread_n: usize,
    pub units: Units,
}

/// What multiplies a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Units {
    Fma,
    /// The back end's own multiply step, on matrices of 8x8, takes the place of kernels/fma.h.
    #[allow(dead_code, reason = "only Metal has one")]
    Own,
    Cooperative(Cooperative),
}

/// A kernel family with its sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Method {
    Tile(Tile),
    /// Several threads slice the k of each micro-tile of `rows` by 4.
    Gemv {
        rows: usize,
    },
    /// One thread computes each micro-tile of `rows` by 4.
    Direct {
        rows: usize,
    },
    /// The second pass of split-K.
    Reduce,
    /// The same code as `Reduce`, on sums whose rows are not padded.
    #[allow(dead_code, reason = "only MPSGraph leaves such sums")]
    Epilogue,
    /// The conversion from this format to the program's input type.
    Convert(DType),
    /// The decoding of quantised weights, in any encoding, to the program's input type.
    Dequantise,
    /// The combination of these two types, the second of which has the program's input as its parts.
    Combine([DType; 2]),
    /// The check of a grouped product's indices, which writes its table.
    Route,
}

/// All that one compilation depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Program {
    pub method: Method,
    pub input: Float,
    /// The threads of a workgroup.
    pub threads: usize,
    /// Whether it sums in blocks of [`BLOCK_TERMS`], which only long sums pay for.
    pub sums_in_blocks: bool,
    /// How it decodes B, if that is quantised.
    pub decoding: Option<Decoding>,
    /// Whether each tile finds its group in a table.
    pub is_grouped: bool,
}

impl Tile {
    pub const fn threads(self) -> usize {
        self.m / self.thread_m * (self.n / self.thread_n)
    }
}

impl Method {
    /// The rows and columns of its tile of C, and the terms in one step along a plain k.
    pub fn tile(self) -> [usize; 3] {
        match self {
            Self::Tile(tile) => [tile.m, tile.n, tile.k],
            Self::Gemv { rows } | Self::Direct { rows } => [rows, 4, 4],
            Self::Dequantise | Self::Combine(_) => [4, 4, 1],
            Self::Reduce | Self::Epilogue | Self::Convert(_) | Self::Route => [1, 4, 1],
        }
    }

    /// The sums that one thread holds.
    pub fn thread_sums(self) -> usize {
        match self {
            Self::Tile(tile) => tile.thread_m * tile.thread_n,
            _ => self.tile()[0] * 4,
        }
    }

    pub fn uses_matrix_units(self) -> bool {
        matches!(self, Self::Tile(tile) if tile.units != Units::Fma)
    }

    pub fn cooperative(self) -> Option<Cooperative> {
        match self {
            Self::Tile(Tile { units: Units::Cooperative(it), .. }) => Some(it),
            _ => None,
        }
    }

    pub fn elements(self) -> Option<Elements> {
        self.cooperative().map(|it| it.elements)
    }

    /// Whether it serves products of this type.
    pub fn takes(self, input: Float) -> bool {
        self.elements().is_none_or(|it| it.input() == input)
    }

    /// The same method for panels of A and B that run along k or across it.
    pub fn with_layout(mut self, col_major: [bool; 2]) -> Self {
        if let Self::Tile(Tile { units: Units::Cooperative(it), .. }) = &mut self {
            it.col_major = col_major;
        }
        self
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [m, n, k] = self.tile();
        match self {
            Self::Tile(tile) => match tile.units {
                Units::Fma => write!(f, "tile_{m}x{n}"),
                Units::Own => {
                    write!(f, "matrix_{m}x{n}x{k}_s{}", tile.threads() / SUBGROUP_THREADS)
                }
                Units::Cooperative(Cooperative { elements, subgroups, .. }) => {
                    let family = match elements {
                        Elements::F16 | Elements::Bf16 => "matrix",
                        Elements::Int8 => "int8",
                        Elements::EmulatedF32 => "emulated",
                    };
                    write!(f, "{family}_{m}x{n}x{k}_s{}", subgroups.iter().product::<usize>())
                }
            },
            Self::Gemv { .. } => write!(f, "gemv_{m}x{n}"),
            Self::Direct { .. } => write!(f, "direct_{m}x{n}"),
            Self::Reduce => f.write_str("reduce"),
            Self::Epilogue => f.write_str("epilogue"),
            Self::Convert(source) => write!(f, "convert_{source}"),
            Self::Dequantise => f.write_str("dequantise"),
            Self::Route => f.write_str("route"),
            Self::Combine([source, target]) => write!(f, "combine_{source}_{target}"),
        }
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} for {}", self.method, self.input)
    }
}

impl Program {
    /// The terms in one step along k.
    pub fn step(&self) -> usize {
        match (self.method, self.decoding) {
            (Method::Gemv { .. }, Some(_)) => UNIT,
            (method, _) => method.tile()[2],
        }
    }

    /// The size of an accumulator in 32-bit words.
    pub fn acc_words(&self) -> usize {
        self.input.accumulator().size() / 4
    }

    /// The 32-bit words of sums that a thread holds. Emulation keeps two sums for each element, and each
    /// slice of k its own.
    pub fn sum_words(&self) -> usize {
        let copies = match self.method.cooperative() {
            Some(Cooperative { elements: Elements::EmulatedF32, .. }) => 2,
            other => other.map_or(1, |it| it.subgroups[2]),
        };
        copies * self.method.thread_sums() * self.acc_words()
    }

    /// Whether its panels keep the input's type. Matrix units take `f16`, but decoded weights need
    /// all of `f32`.
    fn stages_input(&self) -> bool {
        self.method.uses_matrix_units() && self.input == Float::F16 && self.decoding.is_none()
    }

    /// The size of the kernel's `SHARED_ARRAY`.
    pub fn shared_bytes(&self) -> usize {
        let sums = match self.method {
            Method::Tile(tile @ Tile { units: Units::Cooperative(it), .. }) => {
                return it.shared_bytes(tile);
            }
            Method::Tile(tile) if self.stages_input() => {
                return tile.k * (tile.m + tile.n + 16) * self.input.size();
            }
            Method::Tile(tile) => {
                let stages = if tile.units == Units::Fma { 2 } else { 1 };
                stages * tile.k * (tile.m + tile.n + 8)
            }
            Method::Gemv { .. } | Method::Reduce | Method::Epilogue => {
                self.threads * self.method.thread_sums()
            }
            Method::Direct { .. }
            | Method::Convert(_)
            | Method::Dequantise
            | Method::Combine(_)
            | Method::Route => 0,
        };
        sums * self.input.accumulator().size()
    }

    /// Whether the kernel runs only in workgroups of exactly `threads`.
    pub fn has_fixed_group_size(&self) -> bool {
        self.shared_bytes() > 0
    }

    /// The whole source, given a back end's dialect and its multiply step for matrix units.
    pub fn source(&self, dialect: &str, matrix_multiply: &str) -> String {
        macro_rules! files {
            ($($name:literal),+) => { concat!($(include_str!(concat!("kernels/", $name))),+) };
        }
        let is_matrix = self.method.uses_matrix_units();
        let ([m, n, _], k) = (self.method.tile(), self.step());
        let if_quantised = |file| if self.decoding.is_some() { file } else { "" };
        let mut defines = vec![
            format!("INPUT_{}", self.input.name().to_uppercase()),
            format!("THREADS {}", self.threads),
            format!("FIXED_GROUP_SIZE {}", u8::from(self.has_fixed_group_size())),
            format!("USES_MATRIX_UNITS {}", u8::from(is_matrix)),
            format!("BLOCKED_SUM {}", u8::from(self.sums_in_blocks)),
            format!("QUANTISED {}", u8::from(self.decoding.is_some())),
            format!("GROUPED {}", u8::from(self.is_grouped)),
            format!("BLOCK_TERMS {BLOCK_TERMS}"),
            format!("TILE_M {m}"),
            format!("TILE_N {n}"),
            format!("TILE_K {k}"),
        ];
        let kernel = match self.method {
            Method::Tile(tile) => {
                defines.push(format!("STAGES_INPUT {}", u8::from(self.stages_input())));
                defines.push(format!("THREAD_M {}", tile.thread_m));
                defines.push(format!("THREAD_N {}", tile.thread_n));
                defines.push(format!("THREAD_VECTORS {}", tile.thread_n / 4));
                let cooperative = self.method.cooperative();
                defines.push(format!("VECTOR_LEN {}", cooperative.map_or(4, |it| it.vector_len())));
                let has_whole_steps = cooperative.is_some_and(|it| it.takes_halves());
                defines.push(format!("WHOLE_STEPS {}", u8::from(has_whole_steps)));
                defines.extend(cooperative.iter().flat_map(Cooperative::defines));
                let matrices = files!("cooperative/matrices.h");
                let (panels, multiply) =
                    (files!("loader.h", "panel.h"), files!("cooperative/multiply.h"));
                let (of_c, main_loop) = (files!("tile_of_c.h"), files!("tile.h"));
                &match self.method.elements() {
                    None => {
                        let multiply = if is_matrix { matrix_multiply } else { files!("fma.h") };
                        [
                            panels,
                            if_quantised(files!("weights_loader.h")),
                            multiply,
                            of_c,
                            main_loop,
                        ]
                        .concat()
                    }
                    Some(Elements::F16 | Elements::Bf16) => {
                        let panels =
                            files!("cooperative/vectors.h", "loader.h", "cooperative/panel.h");
                        let weights = if_quantised(files!("cooperative/weights.h"));
                        [matrices, multiply, panels, weights, of_c, main_loop].concat()
                    }
                    Some(Elements::Int8) => {
                        [matrices, multiply, of_c, files!("cooperative/int8.h")].concat()
                    }
                    Some(Elements::EmulatedF32) => {
                        let emulation = files!("cooperative/emulation.h");
                        [panels, files!("fma.h"), matrices, emulation, of_c, main_loop].concat()
                    }
                }
            }
            Method::Gemv { .. } => {
                defines.push("SLICED_K".into());
                &[if_quantised(files!("gemv_weights.h")), files!("gemv.h")].concat()
            }
            Method::Direct { .. } => files!("gemv.h"),
            Method::Reduce | Method::Epilogue => {
                defines.push(format!("PADDED_ROWS {}", u8::from(self.method == Method::Reduce)));
                files!("reduce.h")
            }
            Method::Convert(source) => {
                defines.extend(conversion_defines(source, self.input));
                files!("convert.h")
            }
            Method::Route => files!("route.h"),
            Method::Dequantise => files!("dequantise.h"),
            Method::Combine(types) => {
                defines.extend(super::combine::defines(types));
                files!("combine.h")
            }
        };
        let mut decoder = "";
        if self.decoding.is_some() || self.method == Method::Dequantise {
            defines.extend(decoder_defines(self.decoding));
            decoder = files!("decoder.h");
        }
        let defines: String = defines.iter().map(|line| format!("#define {line}\n")).collect();
        let common = files!("elements.h", "params.h", "groups.h", "blocked_sum.h", "epilogue.h");
        [&defines, dialect, common, decoder, kernel].concat()
    }
}

/// The unsigned type that holds a float's bits, and the widths of its exponent and its fraction.
fn encoding(float: Float) -> (&'static str, u32, u32) {
    match float {
        Float::F16 => ("ushort", 5, 10),
        Float::Bf16 => ("ushort", 8, 7),
        Float::F32 => ("uint", 8, 23),
        Float::F64 => ("ulong", 11, 52),
    }
}

/// The definitions that kernels/convert.h needs.
fn conversion_defines(source: DType, target: Float) -> Vec<String> {
    let describe = |prefix: &str, float| {
        let (bits, exponent, fraction) = encoding(float);
        vec![
            format!("{prefix}_TYPE {bits}"),
            format!("{prefix}_EXPONENT_BITS {exponent}"),
            format!("{prefix}_FRACTION_BITS {fraction}"),
        ]
    };
    let of_source = match source.decoder() {
        Decoder::Float(float) => describe("SOURCE", float),
        Decoder::Complex(_) | Decoder::Integer(_) => unreachable!("only real floats are converted"),
        Decoder::Byte(value_of) => {
            let entry = |code| {
                let mut bytes = [0; 8];
                let unused = if cfg!(target_endian = "big") { 8 - target.size() } else { 0 };
                target.encode(value_of(code).into(), &mut bytes[unused..]);
                format!("{:#x}u, ", u64::from_ne_bytes(bytes))
            };
            let table: String = (0..=u8::MAX).map(entry).collect();
            vec!["SOURCE_TYPE uchar".into(), format!("DECODED_BYTES {table}")]
        }
    };
    [of_source, describe("TARGET", target)].concat()
}
