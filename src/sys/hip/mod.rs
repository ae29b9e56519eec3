//! ROCm's libraries: HIP, the HSA runtime beneath it, and the run-time compiler.
//!
//! `scripts/generate-gpu-bindings` writes `bindings.rs` and `hsa.rs`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::library::{Family, Library};

#[allow(nonstandard_style, clippy::undocumented_unsafe_blocks)]
mod bindings;
#[allow(nonstandard_style, clippy::undocumented_unsafe_blocks)]
pub mod hsa;
pub mod rtc;

pub use bindings::*;

pub static HIP: Family = Family::new("libamdhip64");
pub static HSA: Family = Family::new("libhsa-runtime64");
static RTC: Family = Family::new("libhiprtc");

pub fn open() -> Result<Library, String> {
    // Version 5 comes last, and is only loaded in order to be refused by name.
    let names = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];
    let mut candidates = places(&names);
    candidates.extend(places(&["libamdhip64.so.5"]));
    HIP.open(candidates)
}

/// The HSA runtime that HIP has loaded.
pub fn open_hsa() -> Result<Library, String> {
    HSA.open(Vec::new())
}

/// libfabric opens ROCr once, as it starts, and by an unversioned name that PyTorch's wheels lack.
/// So this loads the copy that the application has or will have, and gives it that name.
pub fn preload_hsa() {
    const IN_WHEELS: [&str; 2] =
        ["_rocm_sdk_core/lib/libhsa-runtime64.so.1", "torch/lib/libhsa-runtime64.so"];
    let is_site = |path: &&Path| path.ends_with("site-packages") || path.ends_with("dist-packages");
    let loaded = super::loaded::loaded_libraries();
    let sites: BTreeSet<_> =
        loaded.iter().filter_map(|file| file.ancestors().find(is_site)).collect();
    let wheels = sites.iter().flat_map(|site| IN_WHEELS.map(|library| site.join(library)));
    if HSA.open(wheels.chain(["libhsa-runtime64.so.1".into()]).collect()).is_ok() {
        HSA.add_unversioned_name();
    }
}

/// The compiler that belongs to the HIP library at `hip`, of release `major`.
pub fn open_rtc(hip: &Path, major: i32) -> Result<Library, String> {
    let names = [&format!("libhiprtc.so.{major}"), "libhiprtc.so"];
    // hiprtc 6 opens HIP by its unversioned name to find its target.
    static NAMED: std::sync::Once = std::sync::Once::new();
    super::fork::delayed(|| NAMED.call_once(|| HIP.add_unversioned_name()));
    let beside = names.map(|name| hip.with_file_name(name));
    RTC.open(beside.into_iter().chain(places(&names)).collect())
}

/// The loader's own search for each name, then ROCm's directory.
fn places(names: &[&str]) -> Vec<PathBuf> {
    let rocm = std::env::var_os("ROCM_PATH").filter(|path| !path.is_empty());
    let rocm = rocm.map_or("/opt/rocm".into(), PathBuf::from).join("lib");
    let searched = names.iter().map(PathBuf::from);
    searched.chain(names.iter().map(|name| rocm.join(name))).collect()
}
