//! Devices and the VMM layers, on whichever of HIP and CUDA is present.
//!
//! `scripts/checks/gpu` runs this on the simulated ROCm, and `scripts/test-gpu` on a real GPU. The
//! harness is not the built-in one, which cannot skip a test at run time.

mod allocator;
mod chunks;
mod copier;
mod devices;
mod failures;
mod flush;
mod manners;
mod mapping;
mod pool;
mod private;
mod rig;
mod toolchain;
mod window;

use std::process::ExitCode;

use private::{device, sys};

fn main() -> ExitCode {
    if std::env::var_os("GPU_REQUIRED").is_some() && !rig::is_child() {
        match slingrail::Device::all().map(|devices| devices.into_iter().next()) {
            Ok(Some(device)) => println!("testing {device:?}"),
            Ok(None) => return fail("no HIP or CUDA GPU is visible to this process"),
            Err(error) => return fail(error),
        }
    }
    rig::run(&[
        devices::TESTS,
        manners::TESTS,
        chunks::TESTS,
        copier::TESTS,
        mapping::TESTS,
        allocator::TESTS,
        pool::TESTS,
        window::TESTS,
        failures::TESTS,
        flush::TESTS,
        toolchain::TESTS,
    ])
}

fn fail(reason: impl std::fmt::Display) -> ExitCode {
    eprintln!("error: {reason}");
    ExitCode::FAILURE
}
