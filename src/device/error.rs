//! What can go wrong with a GPU or its runtime.

use std::path::PathBuf;
use std::time::Duration;

use super::{Device, Runtime};
use crate::sys::logging;

pub(crate) type Result<T, E = DeviceError> = std::result::Result<T, E>;

/// A failure of a GPU runtime, or a request that it cannot meet.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields mean")]
pub enum DeviceError {
    /// GPU memory was expected, but the process uses neither HIP nor CUDA.
    #[error(
        "no GPU runtime is loaded in this process, so this is not GPU memory; allocate it with \
         HIP (ROCm 6 or 7) or CUDA, or register it as host memory"
    )]
    NoRuntime,

    /// A runtime's library is absent or cannot be used.
    #[error("{runtime} is not available: {reason}; {}", runtime.how_to_install())]
    Unavailable { runtime: Runtime, reason: String },

    /// The runtime was in use when this process was forked, which neither vendor's survives.
    #[error(
        "{runtime} cannot be used in a process that was forked after its parent had used it; start \
         the process with `spawn` or `exec`, or fork before the first use of a GPU"
    )]
    Forked { runtime: Runtime },

    /// The HIP library is of a release whose constants may mean something else.
    #[error("{} is ROCm {major}, which is not supported; use ROCm 6 or 7", library.display())]
    UnsupportedRocm { major: u32, library: PathBuf },

    /// The runtime is too old for the operation.
    #[error("this {runtime} library has no {call}; upgrade it")]
    MissingFunction { runtime: Runtime, call: &'static str },

    /// No device has this ordinal.
    #[error(
        "there is no {runtime} device {ordinal}: this process sees {count}; check the \
         *_VISIBLE_DEVICES variables"
    )]
    NoSuchDevice { runtime: Runtime, ordinal: u32, count: u32 },

    /// The runtime ran out of memory.
    #[error(
        "{call} ran out of memory; free some, or raise `ulimit -n` if there are many VMM allocations"
    )]
    OutOfMemory { call: &'static str },

    /// Any other failure of a call into the runtime.
    #[error("{call} failed: {message} (error {code})")]
    Call { call: &'static str, code: u32, message: String },

    /// The memory is managed, so its pages move between host and GPU.
    #[error(
        "{address:#x} is managed memory, whose pages migrate; use device memory or host memory"
    )]
    Managed { address: usize },

    /// A range has a hole, or runs past the end of its allocation.
    #[error(
        "no memory of {device} is mapped at {address:#x}; the range has a hole, runs past the \
         end of its allocation, or continues on another device"
    )]
    Unmapped { device: Device, address: usize },

    /// Memory is mapped, but its own device may not read and write it.
    #[error(
        "{device} may not read and write the memory at {address:#x}; {}",
        device.runtime().how_to_grant_access()
    )]
    NoAccess { device: Device, address: usize },

    /// One device cannot reach another's memory.
    #[error("{device} cannot reach the memory of {owner}; copy through host memory instead")]
    NotPeers { device: Device, owner: Device },

    /// The device or its driver lacks virtual memory management.
    #[error(
        "{device} has no virtual memory management; use a DeviceBuffer, or upgrade the runtime \
         (ROCm has it from 6.1)"
    )]
    NoVmm { device: Device },

    /// An allocation does not fit in its allocator's budget.
    #[error(
        "{requested} more bytes do not fit in a budget of {budget}, of which {used} are in use; \
         free or deregister some blocks, or raise the budget"
    )]
    OverBudget { requested: usize, used: usize, budget: usize },

    /// Work on a stream did not finish in time.
    #[error(
        "work on {device} did not finish within {timeout:?}; look for a kernel that hangs or an \
         event that is never recorded"
    )]
    TimedOut { device: Device, timeout: Duration },

    /// Earlier work on a stream, which a transfer or a notification had to wait for, has failed.
    #[error(
        "work that was queued earlier on {device} has failed, so nothing was sent; look for a kernel \
         that faults or asserts"
    )]
    StreamFailed { device: Device },

    /// An argument is not valid.
    #[error("{0}")]
    InvalidArgument(String),
}

impl DeviceError {
    pub(crate) fn invalid(reason: impl Into<String>) -> Self {
        Self::InvalidArgument(reason.into())
    }
}

/// Reports a failure to release something, where there is no caller to return it to.
pub(crate) fn warn_if_failed(action: &str, result: Result<()>) {
    // A resource that a forked child has inherited is for its parent to release.
    if let Some(error) = result.err().filter(|it| !matches!(it, DeviceError::Forked { .. })) {
        logging::warn!("could not {action}: {error}");
    }
}
