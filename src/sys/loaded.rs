//! Which files the process was loaded from.

use std::ffi::{CStr, OsStr, c_void};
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

/// Keeps `exit` from running the destructors of the library that holds `address`.
pub(super) fn skip_destructors(address: *const c_void) {
    const RTLD_DL_LINKMAP: i32 = 2;
    const DT_FINI_ARRAYSZ: usize = 28;
    // SAFETY: a link map's third word is its dynamic section, a list of tags with values that ends
    // in a zero. That lies among the library's data, and the loader reads this value only at exit.
    unsafe {
        let (mut info, mut map) = (mem::zeroed(), std::ptr::null_mut());
        if libc::dladdr1(address, &mut info, &mut map, RTLD_DL_LINKMAP) == 0 {
            return;
        }
        let mut entry = map.cast::<*mut [usize; 2]>().add(2).read();
        while ![0, DT_FINI_ARRAYSZ].contains(&(*entry)[0]) {
            entry = entry.add(1);
        }
        let size = &raw mut (*entry)[1];
        let page = size.map_addr(|at| at - at % rustix::param::page_size()).cast();
        if (*entry)[0] != 0 && libc::mprotect(page, 1, libc::PROT_READ | libc::PROT_WRITE) == 0 {
            size.write(0);
        }
    }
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
