//! The file of `gemmux check --report`, which tells us how hardware that we lack behaves.

mod peers;
mod speed;

use std::path::Path;

use anyhow::{Context, Result};
use gemmux::{DType, Device};
use serde_json::{Value, json};

/// The file is written again after each step, so a driver that ends the process leaves the steps
/// before, and the name of the one that it was in.
pub struct ReportFile<'a> {
    path: &'a Path,
    contents: Value,
}

impl<'a> ReportFile<'a> {
    pub fn create(path: &'a Path) -> Result<Self> {
        let contents = json!({
            "gemmux": env!("CARGO_PKG_VERSION"),
            "system": std::env::consts::OS,
            "architecture": std::env::consts::ARCH,
            "debug_build": cfg!(debug_assertions),
            "threads": gemmux::num_threads(),
            "unfinished": null,
            "absent": crate::devices::absent_as_json(&gemmux::devices()),
            "devices": [],
        });
        let file = Self { path, contents };
        file.save().map(|()| file)
    }

    /// Describes the device, and notes that its check is under way.
    pub fn begin(&mut self, device: &Device) -> Result<()> {
        let mut facts = device.info().map_or(json!({}), crate::devices::facts_as_json);
        if let Some(limits) = facts["limits"].as_object_mut() {
            limits.retain(|name, _| !name.ends_with("_id"));
        }
        self.devices().push(facts);
        self.contents["unfinished"] = format!("the check of {device}").into();
        self.save()
    }

    /// Adds the outcome of the check, and then measures the device in these types, or else in all.
    pub fn finish(&mut self, device: &Device, check: Value, dtypes: &[DType]) -> Result<()> {
        self.add("check", check, format!("the benchmark of {device}").into())?;
        self.add("speed", speed::measure(device, dtypes), Value::Null)
    }

    fn add(&mut self, key: &str, value: Value, unfinished: Value) -> Result<()> {
        self.devices().last_mut().expect("a device was begun")[key] = value;
        self.contents["unfinished"] = unfinished;
        self.save()
    }

    fn devices(&mut self) -> &mut Vec<Value> {
        self.contents["devices"].as_array_mut().expect("it was made a list")
    }

    fn save(&self) -> Result<()> {
        let home = std::env::home_dir().unwrap_or_default();
        let mut contents = self.contents.clone();
        remove_folders(&mut contents, &home.to_string_lossy());
        std::fs::write(self.path, format!("{contents:#}\n"))
            .with_context(|| format!("can't write {}", self.path.display()))
    }
}

/// Drivers' messages quote paths, whose folders may name the user. Only the files' names stay.
fn remove_folders(value: &mut Value, home: &str) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| remove_folders(item, home)),
        Value::Object(fields) => fields.values_mut().for_each(|item| remove_folders(item, home)),
        Value::String(text) => {
            // The home folder's name may have spaces.
            let plain = if home.len() > 1 { text.replace(home, "/~") } else { text.clone() };
            let ends_a_word = |c: char| c.is_whitespace() || "\"'`(=".contains(c);
            let name_only = |word| {
                let is_path = str::starts_with(word, ['/', '\\']) || word.contains(":\\");
                let name = word.rsplit(['/', '\\']).next().filter(|name| !name.trim().is_empty());
                name.filter(|_| is_path).unwrap_or(word)
            };
            *text = plain.split_inclusive(ends_a_word).map(name_only).collect();
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_lose_their_folders_and_cases_keep_their_names() {
        let mut value = json!([{
            "log": "case tiles/17, 1 / 2: \"/data/ada/k.cl\":3 (C:\\Users\\ada\\k.cl) /Users/Ada L/x/k.cl",
        }]);
        remove_folders(&mut value, "/Users/Ada L");
        assert_eq!(value[0]["log"], "case tiles/17, 1 / 2: \"k.cl\":3 (k.cl) k.cl");
    }
}
