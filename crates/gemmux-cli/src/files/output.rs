//! Writing an array so that its file is left as it was or complete, and loses nothing else.

use std::fs::{self, File};

use anyhow::{Context, Result, ensure};
use gemmux::DType;
use indicatif::HumanBytes;
use memmap2::Mmap;

use super::draft::Draft;
use super::target::Target;
use super::{Fill, Format, Location, map_file, npy, safetensors};

/// A place for a result. Other runs that would replace the same file wait until it is written.
pub struct Output<'a> {
    pub location: &'a Location,
    target: Target,
}

impl<'a> Output<'a> {
    /// The inputs must be read after this, so that one which is also the output is up to date.
    pub fn open(location: &'a Location, inputs: &[&Location]) -> Result<Self> {
        let reason = "only .npy and .safetensors files are written";
        let is_written = matches!(location.format, Format::Npy | Format::Safetensors);
        ensure!(is_written, "{}: {reason}", location.failure("write"));
        // An input that first appeared after the lock was sought would be read without it.
        for input in inputs {
            fs::metadata(&input.path).with_context(|| input.failure("read"))?;
        }
        let target = Target::lock(&location.path).with_context(|| location.failure("write"))?;
        Ok(Self { location, target })
    }

    /// Writes the row-major array whose bytes `fill` gives. What can be refused is refused before
    /// `fill` is called.
    pub fn write(&self, dtype: DType, shape: &[usize], fill: Fill<'_>) -> Result<()> {
        let mut write = || {
            let mut draft = self.try_write(&self.target, dtype, shape, fill)?;
            // Another run created the file first, so the array is written again on top of that.
            while let Some(file) = draft {
                let target = Target::lock(&self.location.path)?;
                let bytes = map_file(&file)?;
                let array = match self.location.format {
                    Format::Npy => &bytes[npy::read(&bytes, None)?.bytes],
                    _ => safetensors::written(&bytes, self.location.name.as_deref())?,
                };
                draft =
                    self.try_write(&target, dtype, shape, &mut |out| Ok(out.write_all(array)?))?;
            }
            anyhow::Ok(())
        };
        write().with_context(|| self.location.failure("write"))
    }

    /// Returns what [`Draft::publish`] does.
    fn try_write(
        &self,
        target: &Target,
        dtype: DType,
        shape: &[usize],
        fill: Fill<'_>,
    ) -> Result<Option<File>> {
        let mut draft = Draft::new(target)?;
        let bytes = (shape.iter().product::<usize>() as u64).saturating_mul(dtype.size() as u64);
        let free = fs4::available_space(target.folder())?;
        let (needed, has) = (HumanBytes(bytes), HumanBytes(free));
        ensure!(bytes <= free, "the result needs {needed}, and its disk has {has} free");
        match &self.location.format {
            Format::Npy => npy::write(&mut draft.file, dtype, shape, fill)?,
            _ => {
                let old = contents(target)?;
                let place = (old.as_deref(), self.location.name.as_deref());
                safetensors::write(&mut draft.file, place, dtype, shape, fill)?;
            }
        }
        draft.publish()
    }
}

/// An empty file, such as `mktemp` makes, has nothing to lose.
fn contents(target: &Target) -> Result<Option<Mmap>> {
    match &target.old {
        Some(old) if old.metadata()?.len() > 0 => map_file(old).map(Some),
        _ => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(output: &Output<'_>, value: f32) -> Result<()> {
        output.write(DType::F32, &[1], &mut |out| Ok(out.write_all(&value.to_le_bytes())?))
    }

    fn read(location: &Location) -> Result<Vec<f32>> {
        Ok(location.read(None)?.view()?.typed().unwrap().to_vec()?)
    }

    #[test]
    fn runs_that_all_found_no_file_lose_nothing() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let [a, b, whole] = ["k.safetensors:a", "k.safetensors:b", "k.safetensors"]
            .map(|name| Location::parse(folder.path().join(name).into()).unwrap());
        let [first, second, third] = [&a, &b, &whole].map(|it| Output::open(it, &[]).unwrap());
        write(&first, 1.0)?;
        write(&second, 2.0)?;
        assert!(format!("{:#}", write(&third, 3.0).unwrap_err()).contains("would be lost"));
        assert_eq!((read(&a)?, read(&b)?), (vec![1.0], vec![2.0]));
        assert_eq!(fs::read_dir(&folder)?.count(), 1);
        Ok(())
    }

    #[test]
    fn a_file_that_was_replaced_without_the_lock_is_kept() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let [ours, theirs] = ["ours.npy", "theirs.npy"].map(|name| folder.path().join(name));
        fs::write(&ours, "old")?;
        fs::write(&theirs, "new")?;
        let location = Location::parse(ours.clone().into())?;
        let output = Output::open(&location, &[])?;
        fs::rename(theirs, &ours)?;
        assert!(format!("{:#}", write(&output, 1.0).unwrap_err()).contains("another program"));
        assert_eq!(fs::read(ours)?, b"new");
        Ok(())
    }
}
