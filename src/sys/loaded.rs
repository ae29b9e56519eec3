//! Which files the process was loaded from.

use std::ffi::{CStr, OsStr};
use std::mem;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// The file that this code was loaded from, under the name that it was loaded by.
#[cfg_attr(not(feature = "plugin"), allow(dead_code, reason = "only the plugin has a name"))]
pub(crate) fn own_library() -> Option<PathBuf> {
    // SAFETY: all zeroes is a valid `Dl_info`, and the name that it gets lives as long as our code.
    unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        let found =
            libc::dladdr(own_library as *const _, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

/// The files that the process has mapped.
pub(crate) fn loaded_libraries() -> Vec<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    maps.lines().filter_map(|line| Some(line[line.find('/')?..].into())).collect()
}

/// Runs a closure as the library is loaded, before any thread can have called it.
macro_rules! at_load {
    ($work:expr) => {
        const _: () = {
            extern "C" fn run() {
                let work: fn() = $work;
                work()
            }
            // SAFETY: the loader calls each entry of this section, with arguments that it may ignore.
            #[unsafe(link_section = ".init_array")]
            #[used]
            static ENTRY: extern "C" fn() = run;
        };
    };
}
pub(super) use at_load;
