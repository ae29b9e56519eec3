//! Facts about this host and process.

use rustix::process::{Resource, getrlimit};
use rustix::system::uname;

pub fn host_name() -> String {
    uname().nodename().to_string_lossy().into_owned()
}

pub fn kernel_release() -> String {
    uname().release().to_string_lossy().into_owned()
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
pub fn limits(resource: Resource) -> [Option<u64>; 2] {
    let limits = getrlimit(resource);
    [limits.current, limits.maximum]
}
