//! NVIDIA's driver API. `scripts/generate-gpu-bindings` writes `bindings.rs`.

use super::library::{Family, Library};

#[allow(nonstandard_style, clippy::undocumented_unsafe_blocks)]
mod bindings;

pub use bindings::*;

pub static CUDA: Family = Family::new("libcuda");

pub fn open() -> Result<Library, String> {
    CUDA.open(vec!["libcuda.so.1".into()])
}
