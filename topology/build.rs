//! Finds the shared hwloc library, or says how to get it.
//!
//! In a checkout, `.cargo/config.toml` turns off the script of `hwlocality-sys` in favour of this
//! one. `cargo install` does not read that file, so there the other script may fail first.

use std::env;
use std::process::{Command, ExitCode};

const CURE: &str = "\
slingrail needs hwloc 2.1 or a later 2.x with its development files, and pkg-config cannot find them.

Without root, do one of these:
  * Load your site's module:  module load hwloc
  * Install from conda-forge: conda create -p ~/hwloc -c conda-forge libhwloc libxml2-devel zlib pkg-config
  * Build hwloc's source:     ./configure --prefix=$HOME/hwloc && make install
After either of the last two:
    export PATH=$PATH:~/hwloc/bin PKG_CONFIG_PATH=~/hwloc/lib/pkgconfig LD_LIBRARY_PATH=~/hwloc/lib

With root: apt install libhwloc-dev libudev-dev pkg-config, or dnf install hwloc-devel systemd-devel.
The slingrail wheel carries its own hwloc and needs none of this.";

fn main() -> ExitCode {
    for variable in ["PKG_CONFIG", "PKG_CONFIG_PATH", "PKG_CONFIG_LIBDIR"] {
        println!("cargo::rerun-if-env-changed={variable}");
    }
    if env::var_os("DOCS_RS").is_some() {
        return ExitCode::SUCCESS;
    }
    let pkg_config = env::var_os("PKG_CONFIG").unwrap_or_else(|| "pkg-config".into());
    let answer =
        Command::new(pkg_config).args(["--libs-only-L", "hwloc >= 2.1", "hwloc < 3"]).output();
    match answer {
        Ok(answer) if answer.status.success() => {
            for flag in String::from_utf8_lossy(&answer.stdout).split_whitespace() {
                if let Some(directory) = flag.strip_prefix("-L") {
                    println!("cargo::rustc-link-search=native={directory}");
                }
            }
            return ExitCode::SUCCESS;
        }
        Ok(answer) => eprintln!("{}", String::from_utf8_lossy(&answer.stderr)),
        Err(error) => eprintln!("cannot run pkg-config: {error}\n"),
    }
    eprintln!("{CURE}");
    ExitCode::FAILURE
}
