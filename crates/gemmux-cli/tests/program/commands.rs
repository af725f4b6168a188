//! `devices`, `check`, `bench` and `--help`.

use serde_json::Value;

use crate::Folder;

fn json(arguments: &str) -> Value {
    serde_json::from_str(&Folder::new().succeeds(arguments)).unwrap()
}

#[test]
fn every_help_has_examples() {
    let folder = Folder::new();
    for command in ["", "multiply", "inspect", "devices", "check", "bench", "explain", "tune"] {
        let help = folder.succeeds(&format!("{command} --help"));
        assert!(help.contains(&format!("Examples:\n  gemmux {command}")), "{help}");
    }
}

#[test]
fn devices_lists_each_back_end_or_why_it_is_absent() {
    let list = json("devices --json");
    let cpu = &list["devices"][0];
    assert!(cpu["name"] == "cpu" && cpu["kind"] == "cpu" && cpu["limits"].is_object(), "{cpu}");
    assert_eq!(cpu["dtypes"].as_array().unwrap().len(), gemmux::DType::ALL.len());
    let [present, absent] = ["devices", "absent"].map(|key| list[key].as_array().unwrap());
    let has_cuda = present.iter().any(|device| device["name"] == "cuda:0");
    assert_ne!(has_cuda, absent.iter().any(|it| it["name"] == "cuda" && it["reason"] != ""));

    assert_eq!(list["auto"].as_array().unwrap().last().unwrap(), "cpu");

    let text = Folder::new().succeeds("devices");
    assert!(text.starts_with("cpu: ") && text.contains("cuda"), "{text}");
}

#[test]
fn check_counts_each_kernel() {
    let report = &json("check --device cpu --dtype f16 --case edges --json")["devices"][0];
    assert!(report["ok"] == true && report["failures"] == Value::Array(vec![]), "{report}");
    let kernels = report["kernels"].as_array().unwrap();
    let runs: u64 = kernels.iter().map(|kernel| kernel["passed"].as_u64().unwrap()).sum();
    assert!(runs >= report["cases"].as_u64().unwrap() && runs > 100, "{report}");

    let folder = Folder::new();
    let text = folder.succeeds("check --device cpu --case extra --random 20");
    assert!(text.contains("cpu: ok. 20 cases"), "{text}");
    folder.fails("check --device cpu --kernel nil", &["no kernel of cpu has \"nil\""]);
    folder.fails("check --device cpu --case nil", &["no case"]);
}

#[test]
fn a_report_has_the_check_and_the_speeds_and_no_folder() {
    let folder = Folder::new();
    let check = "check --device cpu --dtype f32 --case extra --random 5 --report";
    folder.fails(&format!("{check} no/such.json"), &["can't write no/such.json"]);
    // The reason that OpenCL is absent quotes this path.
    let driver = folder.path("ada/driver.so");
    let mut command = folder.gemmux(&format!("{check} r.json"));
    assert!(command.env("OCL_ICD_VENDORS", driver).output().unwrap().status.success());
    let text = String::from_utf8(folder.bytes("r.json")).unwrap();
    assert!(!text.contains("/ada"), "{text}");
    let report: Value = serde_json::from_str(&text).unwrap();
    let (cpu, product) = (&report["devices"][0], &report["devices"][0]["speed"]["products"][0]);
    assert!(report["unfinished"].is_null() && cpu["check"]["ok"] == true, "{text}");
    let rates = product["kernels"].as_object().unwrap();
    assert!(rates.len() > 1 && rates.values().all(|rate| rate.as_f64() > Some(0.0)), "{text}");
    let has_library = !cpu["speed"]["library"].as_str().unwrap().starts_with("none of");
    assert_eq!(product["library"].as_f64() > Some(0.0), has_library, "{text}");
}

#[test]
fn bench_reports_each_shape_and_type() {
    let report = json("bench 8x4x16 3x2x5x7 --device cpu --dtype f32,bf16 --transpose-b --json");
    let results = report["results"].as_array().unwrap();
    let sizes = |row: &Value| ["batch", "m", "n", "k"].map(|key| row[key].as_u64().unwrap());
    assert_eq!(Vec::from_iter(results.iter().map(sizes)), [[1, 8, 4, 16], [3, 2, 5, 7]].repeat(2));
    let [gflops, seconds] = ["gflops", "seconds"].map(|key| results[2][key].as_f64().unwrap());
    assert!((gflops * 1e9 * seconds - 1024.0).abs() < 1e-6 && results[2]["dtype"] == "bf16");

    let folder = Folder::new();
    assert!(folder.succeeds("bench 8x8x8 --device cpu --dtype f64").contains("FLOP/s"));
    folder.fails("bench 512x512", &["MxNxK"]);
    folder.fails("bench 0x1x1", &["size of 0"]);
    folder.fails("bench 100000000x100000000x1 --device cpu", &["can't allocate"]);
}

#[test]
fn the_installed_library_says_what_it_is_for() {
    let output = Folder::new().command(env!("CARGO_BIN_EXE_gemmux-preload")).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).ends_with("gemmux run -- COMMAND\n"));
}
