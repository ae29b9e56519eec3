//! Facts about this host and process.

use std::ffi::{CStr, c_char};

fn system_name(field: impl Fn(&libc::utsname) -> &[c_char]) -> String {
    // SAFETY: `uname` fills a record of C strings, and all zeroes is one too.
    unsafe {
        let mut names = std::mem::zeroed();
        libc::uname(&mut names);
        CStr::from_ptr(field(&names).as_ptr()).to_string_lossy().into_owned()
    }
}

pub fn host_name() -> String {
    system_name(|names| &names.nodename)
}

pub fn kernel_release() -> String {
    system_name(|names| &names.release)
}

/// A variable's value without the spaces around it, unless that leaves nothing.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// Every variable, by name.
pub fn variables() -> std::collections::BTreeMap<String, String> {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
}

/// The soft and the hard limit on a resource. `None` is unlimited.
pub fn limits(resource: libc::__rlimit_resource_t) -> [Option<u64>; 2] {
    let mut limits = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call writes only to the record given.
    unsafe { libc::getrlimit(resource, &mut limits) };
    [limits.rlim_cur, limits.rlim_max].map(|limit| (limit != libc::RLIM_INFINITY).then_some(limit))
}
