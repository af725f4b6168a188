//! The Vulkan back end's tests validate and run every kernel. These cover what the kernels don't reach.

use crate::preprocessor::preprocess;
use crate::{Options, translate};

fn translated(body: &str) -> Result<Vec<u32>, String> {
    translate(&format!("void entry(int* c, int n) {{\n{body}\n}}"), &Options::default())
}

#[test]
fn macros_and_conditions_follow_c() {
    let source = "#define TWICE(x) (x) + \\\r\n(x)\r\n#define SPACED (y)\n#define F(x) x##f\n\
                  #if defined(NONE) || UNKNOWN\n#if 1 / 0\n#endif\nno\n\
                  #elif (TWICE(1)) * 2 == 4\nTWICE(TWICE(SPACED)) F(-1.0e-3) // no\n#else\nno\n#endif";
    let twice = "((y))+((y))";
    assert_eq!(preprocess(source).unwrap().concat(), format!("({twice})+({twice})-1.0e-3f"));
}

#[test]
fn constants_have_the_values_that_c_gives_them() {
    for truth in [
        "-1 > 0u",
        "(long)-1 < 0u",
        "-7 / 2 == -3 && -7 % 2 == -1",
        "-8 >> 1 == -4 && ~0u >> 31 == 1",
        "(ushort)0x12345 == 0x2345 && (uchar)200 + (uchar)200 == 400",
        "0xffffffff + 1 == 0 && (ulong)1 << 32 == 0x100000000",
        "1 + 2 * 3 << 1 == 14 && (1 | 2 ^ 3 & 4) == 3 && (0 ? 1 : 0 ? 2 : 3) == 3",
    ] {
        // A branch that is folded away is never looked at.
        assert!(translated(&format!("if (!({truth})) unknown;")).is_ok(), "{truth}");
        assert_eq!(
            translated(&format!("if ({truth}) unknown;")).unwrap_err(),
            "unknown is unknown"
        );
    }
}

#[test]
fn what_spirv_can_not_express_is_refused() {
    for (body, reason) in [
        ("for (int i = 0; i < n; i++) return;", "a loop can't return"),
        ("#pragma unroll\nfor (int i = 0; i < n; i++) c[i] = 0;", "needs constant bounds"),
        ("int x; c = &x;", "only a global pointer"),
        ("int x; *(float*)&x = 0;", "can't be cast"),
        ("int x = n++;", "Void can't become"),
        ("c[0] = ;", "expected a name before `; }`"),
        ("#error too small", "too small"),
    ] {
        let refusal = translated(body).unwrap_err();
        assert!(refusal.contains(reason), "{refusal}");
    }
}
