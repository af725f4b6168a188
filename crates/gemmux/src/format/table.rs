//! The table of formats. Everything else learns about a format from its row.

use num_complex::Complex64;

use super::Float::{self, Bf16, F16, F32, F64};
use super::Integer;
use crate::names::named_variants;

/// One row of the table.
struct Format {
    /// The name that NumPy, `ml_dtypes` and PyTorch share.
    numpy_name: &'static str,
    /// The `dtype` of a tensor in a safetensors header.
    safetensors_name: &'static str,
    /// DLPack's `DLDataTypeCode`.
    dlpack_code: u8,
    /// The types that hold every value, or each part of it, the narrowest first. They hold it
    /// exactly, except that `f64` rounds integers of 64 bits, as in NumPy.
    decodes_to: &'static [Float],
    decoder: Decoder,
}

/// How the bytes of an element become its value.
#[derive(Clone, Copy)]
pub(crate) enum Decoder {
    /// Kernels read the element as it is.
    Float(Float),
    /// The element is one byte, so devices decode it with a table of this function's 256 values.
    Byte(fn(u8) -> f32),
    /// The element is a real and an imaginary part of this type.
    Complex(Float),
    Integer(Integer),
}

macro_rules! formats {
    ($($(#[$doc:meta])+ $variant:ident($name:literal) { $($field:ident: $value:expr,)+ })+) => {
        /// The format of an array's elements, as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])+ $variant),+
        }

        named_variants!(DType, "type", { $($variant => $name),+ });

        impl DType {
            #[inline]
            const fn row(self) -> &'static Format {
                match self {
                    $(Self::$variant => const { &Format { $($field: $value),+ } }),+
                }
            }
        }
    };
}

formats! {
    /// IEEE single precision.
    F32("f32") {
        numpy_name: "float32",
        safetensors_name: "F32",
        dlpack_code: 2,
        decodes_to: &[F32, F64],
        decoder: Decoder::Float(F32),
    }
    /// IEEE double precision.
    F64("f64") {
        numpy_name: "float64",
        safetensors_name: "F64",
        dlpack_code: 2,
        decodes_to: &[F64],
        decoder: Decoder::Float(F64),
    }
    /// IEEE half precision.
    F16("f16") {
        numpy_name: "float16",
        safetensors_name: "F16",
        dlpack_code: 2,
        decodes_to: &[F16, F32, F64],
        decoder: Decoder::Float(F16),
    }
    /// bfloat16: the range of `f32` with 8 significant bits.
    Bf16("bf16") {
        numpy_name: "bfloat16",
        safetensors_name: "BF16",
        dlpack_code: 4,
        decodes_to: &[Bf16, F32, F64],
        decoder: Decoder::Float(Bf16),
    }
    /// The OCP's 8-bit float with 4 significant bits. It reaches 448, and has NaN but no Inf.
    F8E4M3("f8e4m3") {
        numpy_name: "float8_e4m3fn",
        safetensors_name: "F8_E4M3",
        dlpack_code: 10,
        decodes_to: &[F16, Bf16, F32, F64],
        decoder: Decoder::Byte(|bits| float8::F8E4M3::from_bits(bits).to_f32()),
    }
    /// The OCP's 8-bit float with 3 significant bits. It has the range, Inf and NaN of `f16`.
    F8E5M2("f8e5m2") {
        numpy_name: "float8_e5m2",
        safetensors_name: "F8_E5M2",
        dlpack_code: 12,
        decodes_to: &[F16, Bf16, F32, F64],
        decoder: Decoder::Byte(|bits| float8::F8E5M2::from_bits(bits).to_f32()),
    }
    /// Two `f32`s: the real part, and then the imaginary one.
    C64("c64") {
        numpy_name: "complex64",
        safetensors_name: "C64",
        dlpack_code: 5,
        decodes_to: &[F32, F64],
        decoder: Decoder::Complex(F32),
    }
    /// Two `f64`s: the real part, and then the imaginary one.
    C128("c128") {
        numpy_name: "complex128",
        safetensors_name: "C128",
        dlpack_code: 5,
        decodes_to: &[F64],
        decoder: Decoder::Complex(F64),
    }
    /// A signed integer of 8 bits.
    I8("i8") {
        numpy_name: "int8",
        safetensors_name: "I8",
        dlpack_code: 0,
        decodes_to: &[F16, Bf16, F32, F64],
        decoder: Decoder::Integer(Integer::Signed(1)),
    }
    /// A signed integer of 16 bits.
    I16("i16") {
        numpy_name: "int16",
        safetensors_name: "I16",
        dlpack_code: 0,
        decodes_to: &[F32, F64],
        decoder: Decoder::Integer(Integer::Signed(2)),
    }
    /// A signed integer of 32 bits.
    I32("i32") {
        numpy_name: "int32",
        safetensors_name: "I32",
        dlpack_code: 0,
        decodes_to: &[F64],
        decoder: Decoder::Integer(Integer::Signed(4)),
    }
    /// A signed integer of 64 bits.
    I64("i64") {
        numpy_name: "int64",
        safetensors_name: "I64",
        dlpack_code: 0,
        decodes_to: &[F64],
        decoder: Decoder::Integer(Integer::Signed(8)),
    }
    /// An unsigned integer of 8 bits.
    U8("u8") {
        numpy_name: "uint8",
        safetensors_name: "U8",
        dlpack_code: 1,
        decodes_to: &[F16, Bf16, F32, F64],
        decoder: Decoder::Integer(Integer::Unsigned(1)),
    }
    /// An unsigned integer of 16 bits.
    U16("u16") {
        numpy_name: "uint16",
        safetensors_name: "U16",
        dlpack_code: 1,
        decodes_to: &[F32, F64],
        decoder: Decoder::Integer(Integer::Unsigned(2)),
    }
    /// An unsigned integer of 32 bits.
    U32("u32") {
        numpy_name: "uint32",
        safetensors_name: "U32",
        dlpack_code: 1,
        decodes_to: &[F64],
        decoder: Decoder::Integer(Integer::Unsigned(4)),
    }
    /// An unsigned integer of 64 bits.
    U64("u64") {
        numpy_name: "uint64",
        safetensors_name: "U64",
        dlpack_code: 1,
        decodes_to: &[F64],
        decoder: Decoder::Integer(Integer::Unsigned(8)),
    }
    /// One byte, which is true unless it is 0. A sum of booleans is their `or`.
    Bool("bool") {
        numpy_name: "bool",
        safetensors_name: "BOOL",
        dlpack_code: 6,
        decodes_to: &[F16, Bf16, F32, F64],
        decoder: Decoder::Integer(Integer::Bool),
    }
}

impl DType {
    /// The width of one element in bits.
    pub const fn bits(self) -> usize {
        self.size() * 8
    }

    /// The name that NumPy, `ml_dtypes` and PyTorch share, such as `bfloat16`.
    pub const fn numpy_name(self) -> &'static str {
        self.row().numpy_name
    }

    /// The name in a safetensors header, such as `BF16`.
    pub const fn safetensors_name(self) -> &'static str {
        self.row().safetensors_name
    }

    /// DLPack's `DLDataTypeCode`, which identifies the format together with [`bits`](Self::bits).
    pub const fn dlpack_code(self) -> u8 {
        self.row().dlpack_code
    }

    /// The value of the element at the start of `bytes`, in the machine's byte order. It is the real
    /// part of a complex number, and the nearest to an integer of over 53 bits.
    ///
    /// # Panics
    /// If `bytes` is shorter than an element.
    #[inline]
    pub fn decode(self, bytes: &[u8]) -> f64 {
        match self.decoder() {
            Decoder::Float(float) | Decoder::Complex(float) => float.decode(bytes),
            Decoder::Integer(integer) => integer.decode(bytes) as f64,
            Decoder::Byte(value_of) => value_of(bytes[0]).into(),
        }
    }

    /// Writes the element nearest to `value` to the start of `bytes`, in the machine's byte order.
    /// An integer or an 8-bit format saturates, and breaks a tie towards the even code.
    ///
    /// # Panics
    /// If `bytes` is shorter than an element.
    pub fn encode(self, value: f64, bytes: &mut [u8]) {
        match self.decoder() {
            Decoder::Float(float) => float.encode(value, bytes),
            Decoder::Byte(value_of) => bytes[0] = nearest_code(value_of, value),
            Decoder::Complex(_) => self.encode_complex(value.into(), bytes),
            Decoder::Integer(integer) => integer.encode(integer.nearest(value), bytes),
        }
    }

    /// As [`decode`](Self::decode), with the imaginary part, which is 0 in a real type.
    #[inline]
    pub fn decode_complex(self, bytes: &[u8]) -> Complex64 {
        let part = self.part();
        let im = if self.is_complex() { part.decode(&bytes[part.size()..]) } else { 0.0 };
        Complex64::new(part.decode(bytes), im)
    }

    /// As [`encode`](Self::encode), with the imaginary part, which a real type drops.
    pub fn encode_complex(self, value: Complex64, bytes: &mut [u8]) {
        let part = self.part();
        part.encode(value.re, bytes);
        if self.is_complex() {
            part.encode(value.im, &mut bytes[part.size()..]);
        }
    }

    /// Whether it is `c64` or `c128`.
    #[inline]
    pub const fn is_complex(self) -> bool {
        matches!(self.decoder(), Decoder::Complex(_))
    }

    /// Whether it is an integer type or `bool`.
    #[inline]
    pub const fn is_integer(self) -> bool {
        matches!(self.decoder(), Decoder::Integer(_))
    }

    /// Whether it is a real floating-point format, of any width.
    #[inline]
    pub const fn is_real_float(self) -> bool {
        matches!(self.decoder(), Decoder::Float(_) | Decoder::Byte(_))
    }

    /// The type of a complex number's parts. Any other type is its own. An element in host memory
    /// must be aligned to the size of its part.
    #[inline]
    #[must_use]
    pub const fn part(self) -> Self {
        if let Decoder::Complex(float) = self.decoder() { float.dtype() } else { self }
    }

    /// The real floating-point formats, which every back end can convert.
    pub(crate) fn real_floats() -> Vec<Self> {
        Self::ALL.iter().copied().filter(|dtype| dtype.is_real_float()).collect()
    }

    /// The width of one element in bytes.
    #[inline]
    pub const fn size(self) -> usize {
        match self.decoder() {
            Decoder::Float(float) => float.size(),
            Decoder::Byte(_) => 1,
            Decoder::Complex(float) => 2 * float.size(),
            Decoder::Integer(integer) => integer.size(),
        }
    }

    #[inline]
    pub(crate) const fn decoder(self) -> Decoder {
        self.row().decoder
    }

    /// The types that hold every value of this format exactly, the narrowest first.
    #[inline]
    pub(crate) const fn decodes_to(self) -> &'static [Float] {
        self.row().decodes_to
    }

    /// The type that kernels read this format as, if it needs no decoding.
    #[inline]
    pub(crate) const fn as_float(self) -> Option<Float> {
        match self.decoder() {
            Decoder::Float(float) => Some(float),
            Decoder::Byte(_) | Decoder::Complex(_) | Decoder::Integer(_) => None,
        }
    }

    #[inline]
    pub(crate) const fn as_integer(self) -> Option<Integer> {
        if let Decoder::Integer(integer) = self.decoder() { Some(integer) } else { None }
    }

    /// The formats that a device serves if its kernels compute in these types. Integers need
    /// kernels of their own.
    #[allow(dead_code, reason = "a build may have only the CPU, which serves every format")]
    pub(crate) fn served_by(floats: &[Float]) -> Vec<Self> {
        let is_served =
            |dtype: &Self| !dtype.is_integer() && floats.contains(&dtype.decodes_to()[0]);
        Self::ALL.iter().copied().filter(is_served).collect()
    }
}

/// Finds the code nearest to `wanted` by trying all 256, so that a format needs no encoder.
fn nearest_code(value_of: fn(u8) -> f32, wanted: f64) -> u8 {
    // Without the clamp, a huge value's distances from all the codes would round to one number.
    let clamped =
        if wanted.is_finite() { wanted.clamp(-1e12, 1e12) } else { wanted.signum() * 1e12 };
    let distance = |&code: &u8| {
        let value = f64::from(value_of(code));
        let is_exact = value == wanted || (value.is_nan() && wanted.is_nan());
        let error = if is_exact { 0.0 } else { (value - clamped).abs() };
        (error.to_bits(), value.is_sign_negative() != wanted.is_sign_negative(), code % 2)
    };
    (0..=u8::MAX).min_by_key(distance).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn eight_bit_floats_have_the_values_of_their_specification() {
        let e4m3 = |bits: u8| DType::F8E4M3.decode(&[bits]);
        let values = [0x01, 0x08, 0x38, 0x78, 0x7e, 0xc4].map(e4m3);
        assert_eq!(values, [1.0 / 512.0, 1.0 / 64.0, 1.0, 256.0, 448.0, -3.0]);
        assert!(e4m3(0x7f).is_nan() && e4m3(0xff).is_nan());
        for bits in 0..=u8::MAX {
            let top_of_f16 = half::f16::from_bits(u16::from(bits) << 8).to_f64();
            let value = DType::F8E5M2.decode(&[bits]);
            assert!(value == top_of_f16 || (value.is_nan() && top_of_f16.is_nan()), "{bits:#x}");
        }
    }

    #[test]
    fn each_format_is_exact_in_the_types_that_it_decodes_to() {
        for &dtype in DType::ALL.iter().filter(|&&it| it.size() <= 2 && it != DType::Bool) {
            for bits in 0..=(u16::MAX >> (16 - dtype.bits())) {
                let value = dtype.decode(&bits.to_le_bytes());
                let mut again = bits.to_le_bytes();
                dtype.encode(value, &mut again);
                assert!(value.is_nan() || again == bits.to_le_bytes(), "{dtype} {bits:#x}");
                for &float in dtype.decodes_to() {
                    let mut bytes = [0; 8];
                    float.encode(value, &mut bytes);
                    let decoded = float.decode(&bytes);
                    let is_same = decoded.to_bits() == value.to_bits();
                    assert!(is_same || (decoded.is_nan() && value.is_nan()), "{dtype} {bits:#x}");
                }
            }
        }
    }
}
