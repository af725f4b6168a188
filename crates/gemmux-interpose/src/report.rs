//! Counts of calls, in a file that all the processes of one command map.
//!
//! A count is in the file as soon as it is made, so those of a process that is killed or that skips
//! its exit handlers are kept too.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::{io, slice};

use memmap2::MmapRaw;

/// The environment variable that names the file.
pub const VARIABLE: &str = "GEMMUX_RUN_REPORT";

/// The outcome of a call that gemmux multiplied. Any other is the reason for passing it on.
pub const TAKEN: &str = "taken";

/// Far more than the routines, types and outcomes that one program has.
const SLOTS: usize = 1024;

#[repr(C)]
struct Slot {
    /// The hash of the label, or 0 while the slot is free.
    key: AtomicU64,
    calls: AtomicU64,
    multiply_adds: AtomicU64,
    /// The routine, the type and the outcome, with tabs between them and zeros after.
    label: [AtomicU8; 104],
}

/// The calls to one routine with one type and outcome.
#[derive(Debug, PartialEq, Eq)]
pub struct Row {
    /// The routine, the input type and the outcome.
    pub label: [String; 3],
    /// How many there were.
    pub calls: u64,
    /// Their work, where their arguments were read.
    pub multiply_adds: u64,
}

/// An open-addressed hash table of rows.
pub struct Counts(MmapRaw);

impl Counts {
    /// Maps a file, which is empty or holds counts.
    pub fn map(file: &File) -> io::Result<Self> {
        file.set_len((SLOTS * size_of::<Slot>()) as u64)?;
        MmapRaw::map_raw(file).map(Self)
    }

    /// The counts of the `gemmux run --report` that this process runs under. A process that outlives
    /// that command finds no file, and has nobody to report to.
    pub fn inherited() -> Option<Self> {
        let file = File::options().read(true).write(true).open(std::env::var_os(VARIABLE)?);
        Self::map(&file.ok()?).ok()
    }

    fn slots(&self) -> &[Slot] {
        // SAFETY: the map is aligned and this long, and any bytes are valid atomic integers.
        unsafe { slice::from_raw_parts(self.0.as_ptr().cast(), SLOTS) }
    }

    /// Counts one call.
    pub fn add(&self, label: [&str; 3], multiply_adds: usize) {
        self.add_calls(label, 1, multiply_adds as u64);
    }

    /// Counts several calls, with the work of them all.
    pub fn add_calls(&self, label: [&str; 3], calls: u64, multiply_adds: u64) {
        let mut hasher = DefaultHasher::new();
        label.hash(&mut hasher);
        let key = hasher.finish() | 1;
        for slot in self.slots().iter().cycle().skip((key >> 1) as usize % SLOTS).take(SLOTS) {
            match slot.key.compare_exchange(0, key, Relaxed, Relaxed) {
                Ok(_) => {
                    let text = label.join("\t");
                    slot.label
                        .iter()
                        .zip(text.bytes())
                        .for_each(|(to, byte)| to.store(byte, Relaxed));
                }
                Err(other) if other != key => continue,
                Err(_) => {}
            }
            slot.calls.fetch_add(calls, Relaxed);
            slot.multiply_adds.fetch_add(multiply_adds, Relaxed);
            return;
        }
    }

    /// The counts are in no particular order.
    pub fn rows(&self) -> Vec<Row> {
        let row = |slot: &Slot| {
            let bytes = slot.label.iter().map(|byte| byte.load(Relaxed));
            let text: String = bytes.take_while(|&byte| byte != 0).map(char::from).collect();
            let mut fields = text.split('\t').map(String::from);
            let label = [fields.next()?, fields.next()?, fields.next()?];
            let [calls, multiply_adds] =
                [&slot.calls, &slot.multiply_adds].map(|it| it.load(Relaxed));
            Some(Row { label, calls, multiply_adds })
        };
        self.slots().iter().filter_map(row).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn maps_of_one_file_add_up_and_keep_their_rows_apart() {
        let file = tempfile::tempfile().unwrap();
        let names: Vec<_> = (0..600).map(|index| format!("routine_{index}")).collect();
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    let counts = Counts::map(&file).unwrap();
                    names.iter().for_each(|name| counts.add([name, "f32", TAKEN], name.len()));
                });
            }
        });
        let rows = Counts::map(&file).unwrap().rows();
        assert_eq!(rows.len(), names.len());
        for Row { label: [name, dtype, outcome], calls, multiply_adds } in rows {
            assert_eq!((&*dtype, &*outcome), ("f32", TAKEN));
            assert_eq!((calls, multiply_adds), (4, 4 * name.len() as u64));
        }
    }
}
