//! Compiles the C++ shim through which NIXL calls the plugin.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=src/nixl/shim.cpp");
    println!("cargo::rerun-if-changed=src/nixl/abi.hpp");
    #[cfg(feature = "plugin")]
    cc::Build::new().cpp(true).std("c++17").file("src/nixl/shim.cpp").compile("slingrail_shim");
    // Threads and exit handlers of ours outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // Directories, with colons between, where libfabric, ROCm and hwloc are sought at run time.
    println!("cargo::rerun-if-env-changed=SLINGRAIL_BUILD_RUNPATH");
    if let Some(path) = env::var("SLINGRAIL_BUILD_RUNPATH").ok().filter(|path| !path.is_empty()) {
        println!("cargo::rustc-link-arg=-Wl,--enable-new-dtags,-rpath,{path}");
    }
}
