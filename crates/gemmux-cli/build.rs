//! Links the program `gemmux-preload` as a shared library, which exports only the routines.

use std::{env, fs, io, path::Path};

/// Fortran's names end in an underscore, as do those for 64-bit integers.
const EXPORTS: &str = "{ global: cblas_*; scipy_*; cublas*; [sdcz]*_; dlclose; local: *; };";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var("TARGET").is_ok_and(|target| target.contains("-linux-gnu")) {
        let script = Path::new(&env::var_os("OUT_DIR").unwrap_or_default()).join("exports.map");
        fs::write(&script, EXPORTS)?;
        for argument in [
            "-shared",
            "-Wl,--entry=gemmux_preload_start",
            &format!("-Wl,--version-script={}", script.display()),
        ] {
            println!("cargo::rustc-link-arg-bin=gemmux-preload={argument}");
        }
    }
    Ok(())
}
