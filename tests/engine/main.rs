//! Tests of the engine through its public API. `scripts/checks/engine` runs them on each provider.
//!
//! The modules `api`, `bad_pages`, `lifetimes`, `openmp`, `read_only`, `signals` and `stalls` use
//! the provider that `FI_PROVIDER` names, or else the same-host path. `caches`, `forks`, `gpu`,
//! `mapping`, `order` and `rocm` need `scripts/with-sim`, and the others `scripts/with-sim cxi`.

mod api;
mod bad_pages;
mod caches;
mod crowd;
mod faults;
mod forks;
mod gpu;
mod late_bytes;
mod lifetimes;
mod mapping;
mod memory;
mod nics;
mod openmp;
mod order;
mod progress;
mod read_only;
mod registrations;
mod rig;
mod rocm;
mod signals;
mod slingshot;
mod stalls;

use std::process::ExitCode;

use rig::Needs;

fn main() -> ExitCode {
    rig::main(
        &[
            (Needs::Cxi, crowd::TESTS),
            (Needs::Cxi, faults::TESTS),
            (Needs::Cxi, late_bytes::TESTS),
            (Needs::Cxi, registrations::TESTS),
            (Needs::Cxi, memory::TESTS),
            (Needs::Cxi, nics::TESTS),
            (Needs::Cxi, slingshot::TESTS),
            (Needs::Rocm, caches::TESTS),
            (Needs::Rocm, forks::TESTS),
            (Needs::Rocm, gpu::TESTS),
            (Needs::Rocm, mapping::TESTS),
            (Needs::Rocm, order::TESTS),
            (Needs::Rocm, rocm::TESTS),
            (Needs::Nothing, api::TESTS),
            (Needs::Nothing, bad_pages::TESTS),
            (Needs::Nothing, lifetimes::TESTS),
            (Needs::Nothing, read_only::TESTS),
            (Needs::Nothing, openmp::TESTS),
            (Needs::Nothing, progress::TESTS),
            (Needs::Nothing, signals::TESTS),
            (Needs::Nothing, stalls::TESTS),
        ],
        &[crowd::PEERS, openmp::BOUND, registrations::RANK],
    )
}
