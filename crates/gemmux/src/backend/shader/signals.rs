//! Keeping the program's signal handlers from the drivers.
//!
//! Drivers that are built on LLVM, such as PoCL and lavapipe, take over a dozen signals as they start. LLVM then
//! swallows SIGUSR1, and ends the process on others that the program meant to handle.

#[cfg(not(target_os = "linux"))]
pub(crate) fn keeping_handlers<T>(work: impl FnOnce() -> T) -> T {
    work()
}

#[cfg(target_os = "linux")]
pub(crate) use linux::keeping_handlers;

#[cfg(target_os = "linux")]
mod linux {
    use std::ffi::{CStr, c_int, c_void};
    use std::sync::LazyLock;
    use std::{mem, ptr};

    /// The standard signals. No driver is known to take a real-time one.
    const SIGNALS: std::ops::Range<c_int> = 1..32;

    /// The base addresses of the program and its libraries, from before any driver was loaded.
    static PROGRAM: LazyLock<Vec<usize>> = LazyLock::new(|| {
        unsafe extern "C" fn note(
            info: *mut libc::dl_phdr_info,
            _: usize,
            list: *mut c_void,
        ) -> c_int {
            // SAFETY: the C library passes a whole description, and the list that it was given.
            unsafe { (*list.cast::<Vec<usize>>()).push((*info).dlpi_phdr as usize) };
            0
        }
        let mut headers = Vec::<usize>::new();
        // SAFETY: the callback takes this list, which outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(note), ptr::from_mut(&mut headers).cast()) };
        headers.into_iter().filter_map(library_at).map(|it| it.dli_fbase as usize).collect()
    });

    fn library_at(address: usize) -> Option<libc::Dl_info> {
        // SAFETY: zeros are a valid description, and the call only looks the address up.
        unsafe {
            let mut library = mem::zeroed();
            (libc::dladdr(address as *const c_void, &mut library) != 0).then_some(library)
        }
    }

    /// LLVM always counts as a driver, because a graphics driver may have loaded it earlier.
    fn is_in_a_driver(handler: usize) -> bool {
        library_at(handler).is_some_and(|library| {
            // SAFETY: the name of a loaded library is a C string.
            let name = || unsafe { CStr::from_ptr(library.dli_fname) }.to_string_lossy();
            !PROGRAM.contains(&(library.dli_fbase as usize))
                || (!library.dli_fname.is_null() && name().contains("libLLVM"))
        })
    }

    fn action(signal: c_int) -> libc::sigaction {
        // SAFETY: zeros are a valid action, and the call changes none.
        unsafe {
            let mut action = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            action
        }
    }

    /// Runs calls into a driver, and then takes back the signals that it took. A handler that
    /// another thread of the program installs meanwhile stays.
    pub fn keeping_handlers<T>(work: impl FnOnce() -> T) -> T {
        LazyLock::force(&PROGRAM);
        let before: Vec<_> = SIGNALS.map(action).collect();
        let outcome = work();
        for (signal, before) in SIGNALS.zip(before) {
            let handler = action(signal).sa_sigaction;
            if handler != before.sa_sigaction && is_in_a_driver(handler) {
                // SAFETY: this was the signal's action a moment ago.
                unsafe { libc::sigaction(signal, &before, ptr::null_mut()) };
            }
        }
        outcome
    }
}
