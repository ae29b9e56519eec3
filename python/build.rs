//! Links the module with the same options as the NIXL plugin.

fn main() {
    // The library's threads and exit handlers outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-env-changed=SLINGRAIL_BUILD_RUNPATH");
    if let Some(path) =
        std::env::var("SLINGRAIL_BUILD_RUNPATH").ok().filter(|path| !path.is_empty())
    {
        println!("cargo::rustc-link-arg=-Wl,--enable-new-dtags,-rpath,{path}");
    }
}
