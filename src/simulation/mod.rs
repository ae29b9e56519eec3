//! Whole engines, with their control planes and workers, on a simulated network, with a virtual clock.
//!
//! `schedule` draws calls and faults from a seed, and `model` checks what happens against the
//! engine's promises. docs/simulation.md says how to rerun one schedule.

#![cfg_attr(fuzzing, allow(dead_code))]

mod bounce;
#[cfg(test)]
mod fast_path;
pub mod fuzz;
mod gpu;
mod memory;
#[cfg(test)]
mod model;
mod network;
mod process;
#[cfg(test)]
mod scenarios;
#[cfg(test)]
mod schedule;
#[cfg(test)]
mod tests;

use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(5);
/// How long a NIC that retries writes by itself goes on with that.
const RETRY_WINDOW: Duration = Duration::from_secs(2);

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}
