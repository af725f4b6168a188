//! Arrays in `.npy` files and in checkpoints.

mod access;
mod array;
mod checkpoint;
mod draft;
mod literal;
mod npy;
mod output;
mod safetensors;
mod target;

use std::ffi::OsString;
use std::fmt;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use gemmux::DType;
use memmap2::Mmap;

pub use self::array::Array;
use self::array::Header;
pub use self::output::Output;
use crate::escape::escaped;

const _: () = assert!(cfg!(target_endian = "little"), "files are written in the host's byte order");

type Fill<'a> = &'a mut dyn FnMut(&mut dyn Write) -> Result<()>;

/// `FILE.npy`, or a checkpoint with an optional `:NAME`.
#[derive(Clone, PartialEq)]
pub struct Location {
    path: PathBuf,
    format: Format,
    name: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Npy,
    Safetensors,
    /// Any other checkpoint, which can only be read.
    Model,
}

const CHECKPOINTS: [(&str, Format); 3] = [
    (".safetensors", Format::Safetensors),
    (".gguf", Format::Model),
    (".index.json", Format::Model),
];

/// The format that a path's ending stands for.
fn format_of(path: &Path) -> Option<Format> {
    let path = path.to_string_lossy().to_ascii_lowercase();
    let mut formats = CHECKPOINTS.into_iter().chain([(".npy", Format::Npy)]);
    formats.find_map(|(ending, format)| path.ends_with(ending).then_some(format))
}

impl Location {
    pub fn parse(argument: OsString) -> Result<Self> {
        // A tensor's name may hold colons and dots, and so may the path before it.
        let text = argument.to_str().unwrap_or_default();
        let splits =
            text.match_indices(':').map(|(at, _)| (Path::new(&text[..at]), &text[at + 1..]));
        let by_ending = splits.clone().find_map(|(path, name)| {
            Some((path, format_of(path).filter(|&format| format != Format::Npy)?, Some(name)))
        });
        let whole = Path::new(&argument);
        // Only the file system can tell where the path of a folder ends.
        let mut others = splits.map(|(path, name)| (path, Some(name))).chain([(whole, None)]);
        let found = by_ending.or_else(|| Some((whole, format_of(whole)?, None))).or_else(|| {
            let (path, name) =
                others.find(|(path, _)| format_of(path).is_none() && path.exists())?;
            Some((path, Format::Model, name))
        });
        let Some((path, format, name)) = found else {
            bail!(
                "expected FILE.npy, or MODEL:NAME with a .safetensors file, a .gguf file or a folder"
            );
        };
        ensure!(name != Some(""), "the tensor's name after the colon is empty");
        Ok(Self { path: path.into(), format, name: name.map(String::from) })
    }

    /// Whether the file's own readers know this type.
    pub fn can_hold(&self, dtype: DType) -> bool {
        if self.format == Format::Npy { npy::is_native(dtype) } else { dtype != DType::C128 }
    }

    /// `void` is the type of an `.npy` array whose elements are bytes of no type.
    pub fn read(&self, void: Option<DType>) -> Result<Array> {
        if self.format != Format::Npy {
            return checkpoint::read(self);
        }
        let read = || {
            let file = map(&self.path)?;
            let header = npy::read(&file, void)?;
            Array::mapped(self.to_string(), file, header)
        };
        read().with_context(|| self.failure("read"))
    }

    fn failure(&self, verb: &str) -> String {
        format!("can't {verb} {}", escaped(self.path.display()))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = escaped(self.path.display());
        match &self.name {
            Some(name) => write!(f, "{path}:{}", escaped(name)),
            None => f.write_str(&path),
        }
    }
}

fn map(path: &Path) -> Result<Mmap> {
    ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
    map_file(&File::open(path)?)
}

fn map_file(file: &File) -> Result<Mmap> {
    // SAFETY: this program never changes a file in place. It trusts others not to while it runs.
    let file = unsafe { Mmap::map(file) }?;
    ensure!(!file.is_empty(), "the file is empty");
    Ok(file)
}
