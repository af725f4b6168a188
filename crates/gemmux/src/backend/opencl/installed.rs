//! The OpenCL drivers that are installed, and which of them `auto` needs, without loading any.
//!
//! The system's ICD loader can only load them all. That takes time and hundreds of megabytes, so on
//! Linux we read its settings and load each driver ourselves.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use crate::backend::shader::vendor::Vendor;
use crate::sort::sort_few;

/// When `auto` loads a driver. Devices are numbered in this order, so that their numbers don't
/// depend on whether the later drivers are loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    Always,
    /// The driver's GPUs are those of the CUDA or Metal back end, if that has any.
    AsFallback,
    /// The driver runs on the CPU, or the machine has no GPU for it.
    Never,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Library {
    /// An installable client driver.
    Icd(PathBuf),
    /// The system's OpenCL library, with whatever it loads.
    System,
    /// The system's OpenCL library, but only if it is a driver itself, as Arm's is.
    SystemIfIcd,
}

/// The drivers that `auto` needs at this time, in a fixed order.
pub(super) fn libraries(need: Need) -> Vec<Library> {
    if !cfg!(target_os = "linux") {
        let own = if cfg!(target_os = "macos") { Need::AsFallback } else { Need::Always };
        return Vec::from_iter((need == own).then_some(Library::System));
    }
    let setting = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty());
    let vendors = Vendor::of_gpus(Path::new("/"));
    let mut libraries = registered(&setting);
    libraries.retain(|library| need_of(library, &vendors) == need);
    libraries
}

/// What the Khronos loader and ocl-icd would load between them, given these variables.
fn registered(setting: &dyn Fn(&str) -> Option<OsString>) -> Vec<Library> {
    let list = setting("OCL_ICD_FILENAMES").unwrap_or_default();
    let mut paths: Vec<_> = std::env::split_paths(&list).collect();
    // Each loader has its folder compiled in: the usual one, conda's or NixOS's.
    let usual = [
        Some("/etc/OpenCL/vendors".into()),
        setting("CONDA_PREFIX").map(|prefix| Path::new(&prefix).join("etc/OpenCL/vendors")),
        Some("/run/opengl-driver/etc/OpenCL/vendors".into()),
    ];
    let folders = match setting("OPENCL_VENDOR_PATH") {
        Some(folder) => vec![PathBuf::from(folder)],
        None => usual.into_iter().flatten().collect(),
    };
    let chosen = setting("OCL_ICD_VENDORS").map(PathBuf::from);
    match &chosen {
        None => paths.extend(folders.iter().flat_map(|folder| named_in_folder(folder))),
        Some(folder) if folder.is_dir() => paths.extend(named_in_folder(folder)),
        Some(file) if is_icd_file(file) => {
            paths.extend(named_in(&folders[0].join(file)).or_else(|| named_in(file)));
        }
        Some(library) => paths.push(library.clone()),
    }
    paths.retain(|path| !path.as_os_str().is_empty());
    let system = if paths.is_empty() { Library::System } else { Library::SystemIfIcd };
    paths.into_iter().map(Library::Icd).chain(chosen.is_none().then_some(system)).collect()
}

fn is_icd_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "icd")
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn named_in_folder(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = entries(folder).filter(|path| is_icd_file(path)).collect();
    sort_few(&mut files, PathBuf::lt);
    files.iter().filter_map(|file| named_in(file)).collect()
}

fn named_in(icd_file: &Path) -> Option<PathBuf> {
    Some(fs::read_to_string(icd_file).ok()?.lines().next()?.trim().into())
}

/// An unknown driver is always loaded, because it may be the only way to a GPU.
fn need_of(library: &Library, vendors: &[Option<Vendor>]) -> Need {
    let if_any = |drives: fn(Vendor) -> bool| {
        if vendors.iter().any(|vendor| vendor.is_none_or(drives)) {
            Need::Always
        } else {
            Need::Never
        }
    };
    let Library::Icd(path) = library else { return if_any(|vendor| vendor != Vendor::Nvidia) };
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_one_of = |words: &[&str]| words.iter().any(|word| name.contains(word));
    match () {
        () if is_one_of(&["pocl", "oclgrind", "intelocl", "alteracl", "xilinx"]) => Need::Never,
        () if is_one_of(&["nvidia"]) => Need::AsFallback,
        () if is_one_of(&["amdocl"]) => if_any(|vendor| vendor == Vendor::Amd),
        () if is_one_of(&["igdrcl"]) => if_any(|vendor| vendor == Vendor::Intel),
        () if is_one_of(&["rusticl", "mesaopencl"]) => if_any(|vendor| vendor != Vendor::Nvidia),
        () => Need::Always,
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn auto_needs_only_the_drivers_of_the_machines_gpus() {
        const DRIVERS: [&str; 7] = [
            "libpocl.so.2.10.0",
            "/opt/intel/oneapi/lib/libintelocl.so",
            "libnvidia-opencl.so.1",
            "/opt/rocm/lib/libamdocl64.so",
            "/usr/lib/intel-opencl/libigdrcl.so",
            "libRusticlOpenCL.so.1",
            "libmali.so",
        ];
        let needed = |files: &[(&str, &str)], need| {
            let vendors = Vendor::of_gpus(tree(files).path());
            let has_need =
                |&nth: &usize| need_of(&Library::Icd(DRIVERS[nth].into()), &vendors) == need;
            Vec::from_iter((0..DRIVERS.len()).filter(has_need))
        };
        let gpu = |vendor| {
            [("dev/dri/renderD128", ""), ("sys/class/drm/renderD128/device/vendor", vendor)]
        };
        assert_eq!(needed(&[("dev/dri/card0", "")], Need::Always), [6]);
        assert_eq!(needed(&gpu("0x10de\n"), Need::Always), [6]);
        assert_eq!(needed(&gpu("0x10de\n"), Need::AsFallback), [2]);
        assert_eq!(needed(&gpu("0x1002\n"), Need::Always), [3, 5, 6]);
        assert_eq!(needed(&gpu("0x8086\n"), Need::Always), [4, 5, 6]);
        assert_eq!(needed(&[("dev/dxg", "")], Need::Always), [3, 4, 5, 6]);
        assert_eq!(needed(&[("dev/dri/renderD128", "")], Need::Always), [3, 4, 5, 6]);
    }

    #[test]
    fn the_loaders_variables_are_honoured() {
        let root =
            tree(&[("b.icd", "libb.so\n"), ("a.icd", "/liba.so"), ("c.txt", "c"), ("d.icd", "")]);
        let folder = root.path().to_str().unwrap();
        let with = |variables: &[(&str, &str)]| {
            registered(&|name| {
                variables.iter().find(|each| each.0 == name).map(|each| each.1.into())
            })
        };
        let [a, b, x, y] = ["/liba.so", "libb.so", "x", "y"].map(|path| Library::Icd(path.into()));
        let usual = ("OPENCL_VENDOR_PATH", folder);
        assert_eq!(with(&[usual]), [a.clone(), b.clone(), Library::SystemIfIcd]);
        assert_eq!(with(&[usual, ("OCL_ICD_VENDORS", "b.icd")]), std::slice::from_ref(&b));
        assert_eq!(with(&[("OCL_ICD_VENDORS", "x")]), std::slice::from_ref(&x));
        assert_eq!(
            with(&[("OCL_ICD_VENDORS", folder), ("OCL_ICD_FILENAMES", "x:y")]),
            [x, y, a, b]
        );
        assert_eq!(with(&[("OPENCL_VENDOR_PATH", "/no/such/folder")]), [Library::System]);
    }
}
