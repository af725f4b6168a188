//! The program, from a list of shapes to the docs' table and chart.

use std::path::Path;
use std::process::{Command, Output};

fn bench(folder: &Path, arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gemmux-bench"));
    command.current_dir(folder).args(arguments.split(' ')).output().unwrap()
}

fn printed(folder: &Path, arguments: &str) -> String {
    let output = bench(folder, arguments);
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_list_of_shapes_becomes_json_a_table_and_a_chart() {
    let folder = tempfile::tempdir().unwrap();
    let list = "suite,what,batch,m,n,k,layout\nmine,a|<b>,3,5,7,9,tn\nother,row,1,1,8,8,nt\n";
    std::fs::write(folder.path().join("list.csv"), list).unwrap();
    let run = "cpu --shapes list.csv --suite mine --dtype bf16 --threads 1,2 --json saved.json";
    assert!(printed(folder.path(), run).contains("bf16, 2 threads: 1 shapes, 0 failed"));

    let table = printed(folder.path(), "table saved.json");
    assert!(table.contains("| Work | Shape | bf16, 1 thread | bf16, 2 threads |"), "{table}");
    assert!(table.contains(r"| a\|\<b> | 3x5x7x9 tn |"), "{table}");
    assert!(printed(folder.path(), "chart saved.json").contains("a|&lt;b&gt;, 3x5x7x9:tn"));
}

#[test]
fn complex_products_and_triangles_are_checked() {
    for form in ["", " --syrk"] {
        let run = format!("cpu --shape 9x20x7,2x6x5x40:tn --dtype c64,c128 --threads 1{form}");
        assert_eq!(printed(Path::new("."), &run).matches("2 shapes, 0 failed").count(), 2);
    }
}

#[test]
fn a_failure_is_a_row_and_the_run_goes_on() {
    let output = bench(Path::new("."), "cpu --shape 4x4x4,2x2x2 --threads 1 --kernel no-such");
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(!output.status.success());
    assert!(text.contains("FAILED no-such") && text.contains("2 shapes, 2 failed"), "{text}");
}

#[test]
#[cfg(unix)]
fn another_build_is_the_peer_and_gets_the_same_options() {
    use std::os::unix::fs::PermissionsExt;

    let folder = tempfile::tempdir().unwrap();
    let (program, script) = (env!("CARGO_BIN_EXE_gemmux-bench"), folder.path().join("old"));
    std::fs::write(&script, format!("#!/bin/sh\necho \"$@\" >> calls\nexec '{program}' \"$@\"\n"))
        .unwrap();
    std::fs::set_permissions(&script, PermissionsExt::from_mode(0o755)).unwrap();
    let run = "cpu --shape 4x4x4,2x3x5x7:nt --threads 1 --epilogue --passes 2 --baseline";
    let text = printed(folder.path(), &format!("{run} ./old"));
    assert_eq!(text.matches(" baseline ").count(), 2, "{text}");
    assert!(text.contains("2 shapes, 0 failed") && text.contains("geometric mean"), "{text}");
    let calls = std::fs::read_to_string(folder.path().join("calls")).unwrap();
    assert_eq!(calls.matches("--threads=1 --epilogue").count(), 2, "{calls}");
    assert!(refusal(folder.path(), &format!("{run} ./absent")).starts_with("error: ./absent"));
}

fn refusal(folder: &Path, arguments: &str) -> String {
    let output = bench(folder, arguments);
    assert!(!output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn measured_times_become_constants_and_a_wrong_file_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let shapes = "4x4x4,16x16x16:nt,1x40x30,3x9x20x7:tn";
    printed(folder.path(), &format!("fit measure cpu --shape {shapes} --sweep 2 --csv times.csv"));
    let times = std::fs::read_to_string(folder.path().join("times.csv")).unwrap();
    assert!(times.starts_with("# device: cpu\n# hardware: ") && times.contains("# method: median"));
    assert!(times.contains("\n3x9x20x7:tn,f32,,accurate,"), "{times}");

    let text = printed(folder.path(), "fit solve times.csv");
    assert!(text.starts_with("8 times; 0 more") && text.contains("new/old"), "{text}");
    assert!(
        text.contains("fitted   new             3") && text.contains("held out new             1")
    );

    for (text, complaint) in [
        (times.replace("# hardware: ", "# hardware: another "), "the times are of another"),
        (times.replace("# device", "# nothing"), "no `# device:` line"),
        (times.replace("accurate,", "accurate,old_"), "no time of a kernel that this build has"),
        (times.clone() + "4x4x4:nn,f32,,accurate,any,-1\n", "must be positive, not -1"),
    ] {
        std::fs::write(folder.path().join("wrong.csv"), text).unwrap();
        let refusal = refusal(folder.path(), "fit solve wrong.csv");
        assert!(refusal.contains(complaint), "{refusal}");
    }
}
