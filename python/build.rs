//! Links the module as the plugin is linked.

fn main() {
    // Threads and exit handlers of ours outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-env-changed=SLINGRAIL_BUILD_RUNPATH");
    if let Some(path) =
        std::env::var("SLINGRAIL_BUILD_RUNPATH").ok().filter(|path| !path.is_empty())
    {
        println!("cargo::rustc-link-arg=-Wl,--enable-new-dtags,-rpath,{path}");
    }
}
