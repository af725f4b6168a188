//! NumPy's `.npy` format.

use std::io::Write;

use anyhow::{Context, Result, bail, ensure};
use gemmux::DType;
use npyz::{WriteOptions, WriterBuilder};
use py_literal::Value;

use super::{Fill, Header, literal};
use crate::escape::escaped;

/// The limit of `numpy.load`. An array of numbers needs about 128.
const MAX_HEADER_BYTES: usize = 10_000;

/// The types that NumPy itself has, without `ml_dtypes`. Each has the letter of its kind, which is
/// followed by its size, and then its other spellings that mean the same on every system.
const NATIVE: [(DType, char, &[&str]); 14] = [
    (DType::F16, 'f', &["e", "half"]),
    (DType::F32, 'f', &["f", "single"]),
    (DType::F64, 'f', &["d", "double", "float", "float_"]),
    (DType::C64, 'c', &["F", "csingle"]),
    (DType::C128, 'c', &["D", "cdouble", "complex"]),
    (DType::I8, 'i', &["b", "byte"]),
    (DType::I16, 'i', &["h", "short"]),
    (DType::I32, 'i', &["i", "intc"]),
    (DType::I64, 'i', &["q", "longlong"]),
    (DType::U8, 'u', &["B", "ubyte"]),
    (DType::U16, 'u', &["H", "ushort"]),
    (DType::U32, 'u', &["I", "uintc"]),
    (DType::U64, 'u', &["Q", "ulonglong"]),
    (DType::Bool, 'b', &["?"]),
];

fn kind_of(dtype: DType) -> Option<char> {
    NATIVE.iter().find(|row| row.0 == dtype).map(|row| row.1)
}

pub(super) fn is_native(dtype: DType) -> bool {
    kind_of(dtype).is_some()
}

/// `void` is the type of an array whose header gives only the size of its elements.
pub(super) fn read(file: &[u8], void: Option<DType>) -> Result<Header> {
    let (text, data) = split(file)?;
    let Value::Dict(fields) = literal::parse(&String::from_utf8_lossy(text))? else {
        bail!("its header is damaged: it is no dictionary");
    };
    // As in Python, the last of two equal keys counts.
    let field = |name: &str| {
        let found = fields.iter().rfind(|(key, _)| key.as_string().is_some_and(|key| key == name));
        found.map(|(_, value)| value).with_context(|| format!("its header has no '{name}'"))
    };
    let (dtype, is_big_endian) = element(field("descr")?, void)?;
    let is_column_major =
        field("fortran_order")?.as_boolean().context("its 'fortran_order' is not True or False")?;
    let shape = sizes(field("shape")?)
        .context("its shape must be a tuple of integers, none of them negative or too large")?;

    let Some(len) = shape.iter().copied().try_fold(dtype.size(), usize::checked_mul) else {
        bail!("its shape {shape:?} has more elements than can be addressed");
    };
    let present = data.len();
    ensure!(
        len <= present,
        "it is truncated: {dtype} of shape {shape:?} needs {len} bytes, and it has {present}"
    );
    let start = file.len() - present;
    Ok(Header { dtype, shape, is_column_major, is_big_endian, bytes: start..start + len })
}

/// The header's text, and what follows it.
fn split(file: &[u8]) -> Result<(&[u8], &[u8])> {
    const TRUNCATED: &str = "it is truncated within its header";
    let (len, rest) = match file.strip_prefix(b"\x93NUMPY") {
        Some(&[1, 0, a, b, ref rest @ ..]) => (u16::from_le_bytes([a, b]).into(), rest),
        Some(&[2 | 3, 0, a, b, c, d, ref rest @ ..]) => {
            (u32::from_le_bytes([a, b, c, d]) as usize, rest)
        }
        Some([major, minor, _, _, _, _, ..]) => bail!("its version {major}.{minor} is unknown"),
        Some(_) => bail!(TRUNCATED),
        None => bail!("it doesn't start as an .npy file does: write it with numpy.save"),
    };
    ensure!(len <= MAX_HEADER_BYTES, "its header claims an implausible {len} bytes");
    rest.split_at_checked(len).context(TRUNCATED)
}

fn sizes(shape: &Value) -> Option<Vec<usize>> {
    let sizes = shape.as_tuple().or(shape.as_list())?;
    sizes.iter().map(|size| size.as_integer()?.try_into().ok()).collect()
}

/// The type that `numpy.dtype` makes of a description, and whether it is big-endian.
fn element(descr: &Value, void: Option<DType>) -> Result<(DType, bool)> {
    let refusal = |what: &str| {
        let descr = escaped(descr);
        format!(
            "its type {descr} is {what} a number that gemmux multiplies: convert it with astype"
        )
    };
    let text = match descr {
        Value::String(text) => text,
        Value::List(_) => bail!(refusal("a record, not")),
        // A subarray of one element is that element.
        Value::Tuple(parts) => match &parts[..] {
            [base, shape] if sizes(shape).is_some_and(|it| it.iter().all(|&size| size == 1)) => {
                return element(base, void);
            }
            _ => bail!(refusal("not")),
        },
        _ => bail!(refusal("not")),
    };
    let code = text.strip_prefix(['<', '>', '=', '|']).unwrap_or(text);
    let width = |kind| code.strip_prefix(kind)?.parse::<usize>().ok();
    let native = NATIVE.iter().find(|&&(dtype, kind, spellings)| {
        // Only a letter may follow a byte order.
        let is_spelt = |it: &&str| *it == if it.len() == 1 { code } else { text };
        width(kind) == Some(dtype.size())
            || text == dtype.numpy_name()
            || spellings.iter().any(is_spelt)
    });
    let dtype = match (text.as_str(), native) {
        (_, Some(&(dtype, ..))) => dtype,
        // NumPy saves the bfloat16 of ml_dtypes as a void with a byte order, which true voids lack.
        ("bfloat16" | "<V2" | ">V2", _) => DType::Bf16,
        // It saves 8-bit floats as `V1` or `f1`, neither of which says which format they have.
        _ => match width('V').or(width('f')) {
            Some(size @ (1 | 2)) => void.filter(|void| void.size() == size).with_context(|| {
                let formats = DType::ALL.iter().filter(|&&it| it.size() == size && !is_native(it));
                let advice =
                    formats.map(|it| format!("for {}, add --void-dtype {it}", it.numpy_name()));
                format!(
                    "its type {text:?} may hold anything: {}",
                    Vec::from_iter(advice).join("; ")
                )
            })?,
            _ => bail!(refusal("not")),
        },
    };
    Ok((dtype, text.starts_with('>')))
}

pub(super) fn write(
    out: &mut dyn Write,
    dtype: DType,
    shape: &[usize],
    fill: Fill<'_>,
) -> Result<()> {
    let kind = kind_of(dtype).with_context(|| format!("NumPy has no {dtype}"))?;
    let order = if dtype.size() == 1 { '|' } else { '<' };
    let descr = npyz::DType::Plain(format!("{order}{kind}{}", dtype.size()).parse()?);
    let shape = Vec::from_iter(shape.iter().map(|&len| len as u64));
    let header = WriteOptions::new_header_only().dtype(descr).shape(&shape);
    fill(header.writer(out).write_header_only()?)
}
