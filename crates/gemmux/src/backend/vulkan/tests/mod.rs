mod described;
mod device;

fn skip(reason: &str) {
    assert!(std::env::var_os("GEMMUX_REQUIRE_TOOLS").is_none(), "{reason}");
    eprintln!("skipped: {reason}");
}
