//! Exported routines that know who called them.
//!
//! One process may hold several libraries with the same names, so the function that a call displaces
//! depends on its caller. Rust can't read a return address, so each symbol is a few instructions that
//! put it in the first unused floating-point register, where the routine finds it as one more argument.

/// Exports `$name` with these arguments, of which `$floats` are floating-point values.
///
/// `$learn` makes a `$state` from the [`Site`](crate::Site) of each library that calls, and the body
/// gets that. It returns the routine's result, or `None` to pass the call on, untouched, to the
/// displaced function, which must then exist.
#[macro_export]
macro_rules! export {
    (
        $name:expr, $lookup:expr, $state:ty = $learn:expr, floats: $floats:literal,
        fn($($argument:ident: $type:ty),* $(,)?) -> $result:ty, |$learnt:ident| $body:expr
    ) => {
        const _: () = {
            static SYMBOL: $crate::Symbol<$state> = $crate::Symbol::new($name, $lookup);

            unsafe extern "C-unwind" fn routine($($argument: $type,)* caller: f64) -> $result {
                // A Fortran routine also takes the lengths of its strings. Any other ignores them.
                type Next = unsafe extern "C-unwind" fn($($type,)* usize, usize, usize) -> $result;
                let (next, $learnt) = SYMBOL.called_from(caller.to_bits() as usize, $learn);
                let result: Option<$result> = $body;
                result.unwrap_or_else(|| {
                    assert!(next != 0, "a call is passed on to nothing");
                    // SAFETY: the function has this name, and so these arguments.
                    unsafe { std::mem::transmute::<usize, Next>(next)($($argument,)* 1, 1, 1) }
                })
            }

            $crate::entry!($name, $floats, SYMBOL, routine, ($($argument: $type),*) -> $result);
        };
    };
}

#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
#[doc(hidden)]
#[macro_export]
macro_rules! entry {
    ($name:expr, $floats:literal, $symbol:ident, $routine:ident, $($signature:tt)+) => {
        #[unsafe(naked)]
        #[unsafe(export_name = $name)]
        unsafe extern "C" fn entry() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(
                // A return address within the symbol's bypass leads straight to its target.
                "mov r11, [rip + {symbol}]",
                "mov r10, [rsp]",
                "sub r10, [r11]",
                "cmp r10, [r11 + 8]",
                "jae 2f",
                "jmp [r11 + 16]",
                "2:",
                concat!("movq xmm", $floats, ", [rsp]"),
                "jmp {routine}",
                symbol = sym $symbol,
                routine = sym $routine,
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(concat!("fmov d", $floats, ", x30"), "b {}", sym $routine);
        }
    };
}

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
#[doc(hidden)]
#[macro_export]
macro_rules! entry {
    ($name:expr, $floats:literal, $symbol:ident, $routine:ident, ($($argument:ident: $type:ty),*) -> $result:ty) => {
        #[unsafe(export_name = $name)]
        unsafe extern "C" fn entry($($argument: $type),*) -> $result {
            // SAFETY: the routine's contract is the caller's.
            unsafe { $routine($($argument,)* 0.0) }
        }
    };
}
