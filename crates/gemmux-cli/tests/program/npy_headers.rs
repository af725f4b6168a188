//! An `.npy` header means what it means to NumPy.

use std::fs;

use crate::{Folder, PRODUCT};

/// Writes `x.npy`, with this header and the data of another file. The data is rarely aligned.
fn with_header(folder: &Folder, header: &str, data_from: &str) {
    let length = (header.len() as u16).to_le_bytes();
    let data = &folder.bytes(data_from)[128..];
    let file = [b"\x93NUMPY\x01\x00", &length[..], header.as_bytes(), data].concat();
    fs::write(folder.path("x.npy"), file).unwrap();
}

fn with_type(folder: &Folder, descr: &str, data_from: &str) {
    let header = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': (2, 3), }}\n");
    with_header(folder, &header, data_from);
}

#[test]
fn every_way_to_write_the_dictionary() {
    let folder = Folder::new();
    for header in [
        "{'descr': '<f4', 'fortran_order': False, 'shape': (2L, 3L), }\n",
        "{u'descr': u'<f4', u'fortran_order': False, r'shape': (0x2L, +3 L,)}",
        r#"{"shape":(2,3),"fortran_order":False,"descr":"\x3cf4"}"#,
        " {\r\n\t'descr' :'f4',# '(((((((((((\n'fortran_order': False,\\\n'shape': (2,\n3)}\n\n",
        "{'descr': '<i8', 'descr': '<f4', 'fortran_order': False, 'shape': (2, 3)}",
    ] {
        with_header(&folder, header, "a.npy");
        assert_eq!(folder.product("x.npy b.npy"), (vec![2, 4], PRODUCT.into()), "{header}");
    }
}

#[test]
fn every_way_to_name_a_type() {
    let folder = Folder::new();
    for (names, data, b) in [
        ("'=f4' 'f4' '|f4' 'f' '<f' 'float32' 'single' ('<f4',())", "a.npy", "f32"),
        ("'>f' '>f4'", "a-big-endian.npy", "f32"),
        ("'=f2' 'e' '|e' 'float16' 'half'", "a-f16.npy", "f16"),
        ("'<V2' 'bfloat16'", "a-bf16.npy", "bf16"),
    ] {
        for descr in names.split(' ') {
            with_type(&folder, descr, data);
            let product = folder.product(&format!("x.npy b.safetensors:{b} --output-dtype f32"));
            assert_eq!(product.1, PRODUCT, "{descr}");
        }
    }
    folder.succeeds("multiply a-f64-big-endian-fortran.npy b.safetensors:f64 -o wide.npy");
    for descr in ["'f8'", "'=d'", "'float64'", "'double'", "'float'"] {
        let header = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': (2, 4)}}");
        with_header(&folder, &header, "wide.npy");
        folder.succeeds("multiply x.npy b.safetensors:f64 --transpose-b -o out.npy");
        assert_eq!(folder.npy::<f64>("out.npy").1[0], 276.0, "{descr}");
    }
    for descr in
        ["'<float32'", "'f16'", "'g'", "'G'", "'<c32'", "'l'", "''", "('<f4', (2,))", "None"]
    {
        with_type(&folder, descr, "a.npy");
        folder.fails("multiply x.npy b.npy", &["x.npy", "astype"]);
    }
}

#[test]
fn two_bytes_of_no_type_need_the_flag_and_records_are_refused() {
    let folder = Folder::new();
    for (dtype, data) in [("bf16", "a-bf16.npy"), ("f16", "a-f16.npy")] {
        let operands = format!("x.npy b.safetensors:{dtype} --output-dtype f32");
        with_type(&folder, "'|V2'", data);
        folder.fails(&format!("multiply {operands}"), &["x.npy", "|V2", "--void-dtype bf16"]);
        assert_eq!(folder.product(&format!("{operands} --void-dtype {dtype}")).1, PRODUCT);
    }
    for descr in ["[('a', '|u1'), ('b', '|u1')]", "[('a', '<V2')]", "[('', '|V2')]"] {
        with_type(&folder, descr, "a-bf16.npy");
        folder.fails("multiply x.npy b.safetensors:bf16 --void-dtype bf16", &["a record"]);
    }
}
