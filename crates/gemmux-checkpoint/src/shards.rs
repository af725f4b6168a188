//! The tensors of safetensors files, as they are stored.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Component, Path};
use std::sync::Arc;

use gemmux::DType;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::config;
use crate::error::{Fault, Result, bail, within};
use crate::source::{Source, Span};

/// The format's own limit on a header, which suits an index too.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// A tensor as its file has it, which may be a part of a quantised layer.
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub span: Span,
}

pub(crate) type Tensors = BTreeMap<String, Stored>;

impl Stored {
    /// The type of the elements, if gemmux has it.
    pub fn element_type(&self) -> Option<DType> {
        let name = self.dtype.to_string();
        DType::ALL.iter().copied().find(|it| it.safetensors_name() == name)
    }
}

/// A file's table of contents, and where its data starts.
fn header(source: &Arc<Source>) -> Result<(Metadata, u64), Fault> {
    let len = source.len;
    let header_len = source.span(0..len.min(8)).read()?.try_into().map_or(0, u64::from_le_bytes);
    if header_len > MAX_HEADER_BYTES {
        bail!(Malformed, "it doesn't start as a safetensors file does");
    }
    let data = 8 + header_len;
    if data > len {
        bail!(Malformed, "it is truncated within its header");
    }
    match serde_json::from_slice::<Metadata>(&source.span(8..data).read()?) {
        Ok(contents) if contents.data_len() as u64 == len - data => Ok((contents, data)),
        Ok(_) => {
            bail!(Malformed, "it is truncated or extended: its header doesn't fit its {len} bytes")
        }
        Err(cause) => bail!(Malformed, "its header is damaged: {cause}"),
    }
}

pub(crate) fn open(path: &Path) -> Result<Tensors> {
    let source = Source::open(path)?;
    let (contents, data) = within(path, || header(&source))?;
    let tensors = contents.tensors().into_iter().map(|(name, info)| {
        let (start, end) = info.data_offsets;
        let span = source.span(data + start as u64..data + end as u64);
        (name, Stored { dtype: info.dtype, shape: info.shape.clone(), span })
    });
    Ok(tensors.collect())
}

/// The tensors of all the shards that an index names.
pub(crate) fn open_all(index: &Path) -> Result<Tensors> {
    within(index, || {
        let json = config::parse_object(&config::read(index, MAX_HEADER_BYTES)?)?;
        let map = json.get("weight_map").and_then(|map| map.as_object());
        let homes: Option<HashMap<&str, &str>> = map.and_then(|map| {
            map.iter().map(|(name, shard)| Some((&name[..], shard.as_str()?))).collect()
        });
        let Some(homes) = homes else {
            bail!(Malformed, "it has no \"weight_map\" from tensors to files");
        };
        let mut tensors = Tensors::new();
        for shard in BTreeSet::from_iter(homes.values().copied()) {
            // Links are followed, since Hugging Face's cache consists of them.
            let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
            if !Path::new(shard).components().all(is_inside) {
                bail!(Malformed, "its shard {shard:?} is outside its folder");
            }
            let is_here = |name: &str| homes.get(name).is_none_or(|&home| home == shard);
            let stored = open(&index.with_file_name(shard))?;
            tensors.extend(stored.into_iter().filter(|(name, _)| is_here(name)));
        }
        let missing = homes.iter().filter(|(name, _)| !tensors.contains_key(**name)).min();
        if let Some((name, shard)) = missing {
            bail!(Malformed, "it puts tensor {name:?} in {shard:?}, which lacks it");
        }
        Ok(tensors)
    })
}
