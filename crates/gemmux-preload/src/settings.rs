//! The options of `gemmux run`, which reach every process through its environment.

use std::env;

use gemmux::{Precision, drop_in};
use gemmux_interpose::report::Counts;
use gemmux_interpose::start_logging;
use once_cell::race::OnceBox;

pub struct Settings {
    pub precision: Precision,
    /// Whether to take every call that gemmux can serve, faster or not.
    pub takes_all: bool,
    /// NVIDIA's switch, which makes cuBLAS ignore a program's leave to use TF32.
    pub forbids_tf32: bool,
    pub counts: Option<Counts>,
}

#[inline]
pub fn settings() -> &'static Settings {
    static SETTINGS: OnceBox<Settings> = OnceBox::new();
    SETTINGS.get_or_init(|| {
        start_logging();
        let is = |name, value: &str| env::var_os(name).is_some_and(|it| it == value);
        let precision = env::var("GEMMUX_RUN_PRECISION").ok().and_then(|name| name.parse().ok());
        Box::new(Settings {
            precision: precision.unwrap_or_default(),
            takes_all: is("GEMMUX_RUN_TAKE_ALL", "1") || drop_in::is_invariant(),
            forbids_tf32: is("NVIDIA_TF32_OVERRIDE", "0"),
            counts: Counts::inherited(),
        })
    })
}
