//! Compiles the C++ shim through which NIXL calls the plugin.

fn main() {
    println!("cargo::rerun-if-changed=src/nixl/shim.cpp");
    println!("cargo::rerun-if-changed=src/nixl/abi.hpp");
    cc::Build::new().cpp(true).std("c++17").file("src/nixl/shim.cpp").compile("slingrail_shim");
    // Threads and exit handlers of ours outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
