//! `libgemmux_preload` under a program's name, for `cargo install`. build.rs makes it a library.
#![cfg_attr(all(target_os = "linux", target_env = "gnu"), no_main)]

#[cfg(all(target_os = "linux", target_env = "gnu"))]
use gemmux_preload as _;

const MESSAGE: &str = "gemmux-preload is the library that `gemmux run` puts under a program, \
                       which needs Linux with glibc. Use: gemmux run -- COMMAND\n";

/// Where the library starts if someone runs it. It names no loader, so nothing is relocated and the
/// C library is absent. Only system calls can write the message to stderr and exit with 1.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "C" fn gemmux_preload_start() -> ! {
    static TEXT: [u8; MESSAGE.len()] = *MESSAGE.as_bytes().first_chunk().unwrap();
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!(
        "mov edi, 2; lea rsi, [rip + {text}]; mov edx, {len}; mov eax, {write}; syscall",
        "mov edi, 1; mov eax, {exit}; syscall",
        text = sym TEXT,
        len = const MESSAGE.len(),
        write = const libc::SYS_write,
        exit = const libc::SYS_exit,
    );
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!(
        "adrp x1, {text}; add x1, x1, :lo12:{text}",
        "mov x0, 2; mov x2, {len}; mov x8, {write}; svc 0",
        "mov x0, 1; mov x8, {exit}; svc 0",
        text = sym TEXT,
        len = const MESSAGE.len(),
        write = const libc::SYS_write,
        exit = const libc::SYS_exit,
    );
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn main() -> std::process::ExitCode {
    eprint!("{MESSAGE}");
    std::process::ExitCode::FAILURE
}
