//! Recognising the quantised layers among the tensors of a safetensors checkpoint.

mod bitsandbytes;
mod eight_bits;
mod fp4;
mod gptq;
mod layer;
mod mlx;
mod pack_quantised;
mod zero_points;

use gemmux::DType;
use safetensors::Dtype;
use serde_json::{Map, Value};

use self::layer::{Found, Layer};
use crate::config::QUANTISATION;
use crate::entry::{Content, Entry, TensorInfo};
use crate::error::{Fault, Result, bail};
use crate::shards::{Stored, Tensors};

/// A way to store a layer. Each part's name is the layer's and a suffix.
#[derive(Clone, Copy)]
struct Scheme {
    /// The layer is listed as this if it can't be read.
    name: &'static str,
    /// A layer has all these parts.
    marks: &'static [&'static str],
    /// It may have these too.
    others: &'static [&'static str],
    read: fn(&Layer<'_>) -> Result<Found, Fault>,
}

const fn unsupported(name: &'static str, marks: &'static [&'static str]) -> Scheme {
    let read =
        |layer: &Layer<'_>| bail!(Unsupported, "gemmux doesn't read the format {}", layer.scheme);
    Scheme { name, marks, others: &[], read }
}

/// The first scheme that fits takes a layer's parts.
const SCHEMES: &[Scheme] = &[
    gptq::SCHEME,
    pack_quantised::SCHEME,
    bitsandbytes::NF4,
    unsupported("bitsandbytes fp4", &[".weight", ".weight.quant_state.bitsandbytes__fp4"]),
    fp4::MODELOPT,
    fp4::GPT_OSS[0],
    fp4::GPT_OSS[1],
    mlx::SCHEME,
    unsupported("aqlm", &[".codes", ".codebooks"]),
    unsupported("exl2", &[".q_weight", ".q_scale"]),
    unsupported("exl3", &[".trellis"]),
    unsupported("hqq", &[".W_q"]),
    unsupported("marlin", &[".B", ".s"]),
    unsupported("quanto", &[".weight._data"]),
    unsupported("torchao", &["._weight_qdata"]),
    unsupported("compressed-tensors sparse", &[".compressed", ".bitmask"]),
];

/// Whether a tensor's elements are codes, if it has scales.
fn may_be_codes(tensor: &Stored) -> bool {
    !matches!(tensor.dtype, Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64 | Dtype::I64)
}

/// Whether no configuration could change what the tensors mean.
pub(crate) fn are_plain(tensors: &Tensors) -> bool {
    !tensors.values().any(may_be_codes)
}

/// The tensors in the order of their names, with the parts of each quantised layer as one.
pub(crate) fn recognise(mut tensors: Tensors, config: &Map<String, Value>) -> Vec<Entry> {
    let nested = || config.get("text_config")?.get(QUANTISATION);
    let settings = config.get("quantization").filter(|it| it.is_object());
    let settings = settings.or(config.get(QUANTISATION)).or_else(nested).unwrap_or(&Value::Null);
    let names_of_codes = |tensors: &Tensors, suffix: &str| {
        let codes = tensors.iter().filter(|(name, it)| name.ends_with(suffix) && may_be_codes(it));
        Vec::from_iter(codes.map(|(name, _)| name[..name.len() - suffix.len()].to_owned()))
    };
    let mut entries = Vec::new();
    for scheme in SCHEMES {
        for prefix in names_of_codes(&tensors, scheme.marks[0]) {
            if scheme.marks.iter().all(|mark| tensors.contains_key(&format!("{prefix}{mark}"))) {
                let parts = scheme.marks.iter().chain(scheme.others).copied();
                let layer = Layer::take(&mut tensors, (&prefix, parts), scheme.name, settings);
                entries.push(layer.entry(format!("{prefix}.weight"), scheme.read));
            }
        }
    }
    for name in names_of_codes(&tensors, "") {
        entries.extend(eight_bits::recognise(&mut tensors, name, settings));
    }
    entries.extend(tensors.iter().map(|(name, tensor)| plain(name, tensor, &tensors, settings)));
    entries.sort_by(|x, y| x.0.name.cmp(&y.0.name));
    entries
}

/// A tensor that belongs to no layer that was recognised.
fn plain(name: &str, tensor: &Stored, all: &Tensors, settings: &Value) -> Entry {
    let Stored { dtype: stored, shape, span } = tensor.clone();
    let dtype = tensor.element_type();
    let format = dtype.map_or_else(|| stored.to_string().to_lowercase(), |it| it.name().into());
    let info = TensorInfo { name: name.into(), shape, format, bytes: span.len() };
    let scales = || {
        let layer = name.strip_suffix("weight").unwrap_or(name);
        let mut siblings = all
            .range(layer.to_owned()..)
            .map_while(|(other, _)| other.strip_prefix(layer).map(|suffix| (other, suffix)));
        let (other, _) = siblings.find(|(_, suffix)| suffix.contains("scale"))?;
        Some(format!("a format with {other:?}"))
    };
    let method = settings["quant_method"].as_str().map(|method| format!("the format {method:?}"));
    // BitNet stores its codes of -1, 0 and 1 as floats.
    let is_ternary = settings["quant_method"] == "bitnet" && scales().is_some();
    let is_codes = (may_be_codes(tensor) || is_ternary) && info.shape.len() >= 2;
    let content = match (is_codes.then(|| method.or_else(scales)).flatten(), dtype) {
        (Some(format), _) => Content::Unsupported(format!(
            "it holds {stored} codes in {format}, whose other parts are missing or unknown to gemmux"
        )),
        (None, Some(dtype)) => Content::Dense(dtype, span),
        (None, None) => {
            let known = Vec::from_iter(DType::ALL.iter().map(|dtype| dtype.safetensors_name()));
            Content::Unsupported(format!(
                "its type is {stored}, and not one of {}",
                known.join(", ")
            ))
        }
    };
    (info, content)
}
