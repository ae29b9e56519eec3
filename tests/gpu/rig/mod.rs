//! What the tests share: finding a GPU, skipping, and the checks that follow every test.

mod harness;
mod native;
mod simulator;

use std::fmt::Display;
use std::sync::Arc;

use slingrail::Device;
use slingrail::vmm::{Allocation, Allocator};

pub(crate) use harness::tests;
pub use harness::{Outcome, Stop, Test, in_child, is_child, run};
pub use native::{Native, StreamBlocker};
pub use simulator::Simulator;

pub const MIB: usize = 1 << 20;

pub fn gpu() -> Outcome<Device> {
    let first = Device::all()?.into_iter().next();
    first.ok_or_else(|| Stop::skip("needs a HIP or CUDA GPU, or scripts/with-sim rocm"))
}

pub fn two_gpus() -> Outcome<(Device, Device)> {
    let first = gpu()?;
    let is_second = |other: &Device| *other != first && other.runtime() == first.runtime();
    let second = Device::all()?.into_iter().find(is_second);
    Ok((first, second.ok_or_else(|| Stop::skip("needs two GPUs"))?))
}

/// A GPU and its granularity.
pub fn vmm_gpu() -> Outcome<(Device, usize)> {
    let device = gpu()?;
    let granule = Allocator::new(&device)?.granularity();
    Ok((device, granule))
}

/// Allocations of one granule each.
pub fn slices<const N: usize>(device: &Device) -> [Arc<Allocation>; N] {
    [(); N].map(|()| Arc::new(Allocation::new(device, 1).expect("a granule is free")))
}

/// Bytes that differ for each seed, and match no shifted copy of themselves.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut state = seed;
    let mut bytes = vec![0; len.next_multiple_of(8)];
    for word in bytes.chunks_exact_mut(8) {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        word.copy_from_slice(&(state ^ (state >> 32)).to_le_bytes());
    }
    bytes.truncate(len);
    bytes
}

/// Asserts that `memory.read` finds `expected` at `offset`.
macro_rules! assert_holds {
    ($memory:expr, $offset:expr, $expected:expr) => {{
        let expected: &[u8] = $expected;
        let mut found = vec![0; expected.len()];
        $memory.read($offset, &mut found)?;
        $crate::rig::assert_same_bytes(&found, expected);
    }};
}
pub(crate) use assert_holds;

#[track_caller]
pub fn assert_same_bytes(found: &[u8], expected: &[u8]) {
    if found != expected {
        let at = found.iter().zip(expected).position(|(a, b)| a != b);
        panic!("{} bytes differ, first at {at:?}", expected.len());
    }
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T, impl Display>, words: &str) {
    match result {
        Ok(_) => panic!("expected an error that says '{words}'"),
        Err(error) => assert!(error.to_string().contains(words), "{error}"),
    }
}
