//! The GPU runtimes, each loaded at most once.

use std::fmt;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::cuda::Cuda;
use super::driver::{Driver, preserving_last_error};
use super::error::{DeviceError, Result};
use super::hip::Hip;
use crate::sys::{self, fork};

static HIP: OnceLock<Hip> = OnceLock::new();
static CUDA: OnceLock<Cuda> = OnceLock::new();
/// For each runtime, the fork generation of the process that first found one of its devices.
static FIRST_USE: [AtomicU64; 2] = [const { AtomicU64::new(u64::MAX) }; 2];

/// A GPU vendor's runtime. It is loaded when needed; nothing links against it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Runtime {
    /// AMD's HIP, of ROCm 6 or 7.
    Hip,
    /// NVIDIA's CUDA driver.
    Cuda,
}

/// What was found on loading a runtime.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RuntimeInfo {
    /// The release, as `major.minor`.
    pub version: String,
    /// The file that was loaded.
    pub library: PathBuf,
    /// How many GPUs this process sees.
    pub devices: u32,
    /// Whether there are GPUs, and all can export their memory as dma-bufs.
    pub dmabuf: bool,
}

impl Runtime {
    /// Every runtime, in the order in which they are asked about an address.
    pub const ALL: [Self; 2] = [Self::Hip, Self::Cuda];

    /// Loads and initialises the runtime, and describes it.
    ///
    /// # Errors
    ///
    /// [`DeviceError::Unavailable`] if the runtime is not installed; others if it does not work.
    pub fn probe(self) -> Result<RuntimeInfo, DeviceError> {
        let driver = self.load()?;
        let (version, devices) = (driver.version()?, driver.device_count()?);
        let dmabuf = devices > 0 && (0..devices).all(|ordinal| driver.supports_dmabuf(ordinal));
        Ok(RuntimeInfo { version, library: driver.library().to_owned(), devices, dmabuf })
    }

    /// Whether the application, or an earlier call of ours, has loaded the library.
    pub(crate) fn is_loaded(self) -> bool {
        match self {
            Self::Hip => HIP.get().is_some() || sys::hip::HIP.loaded_path().is_some(),
            Self::Cuda => CUDA.get().is_some() || sys::cuda::CUDA.loaded_path().is_some(),
        }
    }

    /// Whether the runtime is loaded, and its GPUs use the host's own memory.
    #[cfg_attr(not(feature = "plugin"), expect(dead_code, reason = "only NIXL states a kind"))]
    pub(crate) fn shares_host_memory(self) -> bool {
        let ask =
            |driver: &dyn Driver| preserving_last_error(driver, || Ok(driver.shares_host_memory()));
        self.is_loaded() && self.load().and_then(ask).unwrap_or(false)
    }

    pub(super) fn mark_used(self) {
        FIRST_USE[self as usize].fetch_min(fork::generation(), Relaxed);
    }

    pub(super) fn is_used(self) -> bool {
        FIRST_USE[self as usize].load(Relaxed) != u64::MAX
    }

    /// Fails in the forked child of a process that has used the runtime, where any call could hang.
    pub(crate) fn check_not_inherited(self) -> Result<()> {
        match FIRST_USE[self as usize].load(Relaxed) < fork::generation() {
            true => Err(DeviceError::Forked { runtime: self }),
            false => Ok(()),
        }
    }

    pub(super) fn load(self) -> Result<&'static dyn Driver> {
        self.check_not_inherited()?;
        match self {
            Self::Hip => load_once(&HIP, Hip::load),
            Self::Cuda => load_once(&CUDA, Cuda::load),
        }
    }

    pub(super) fn how_to_install(self) -> &'static str {
        match self {
            Self::Hip => "install ROCm 6 or 7, and name it in ROCM_PATH or LD_LIBRARY_PATH",
            Self::Cuda => "install NVIDIA's driver, or name its directory in LD_LIBRARY_PATH",
        }
    }

    pub(super) fn how_to_get_a_compiler(self) -> &'static str {
        match self {
            Self::Hip => "install ROCm's hiprtc and comgr libraries",
            Self::Cuda => "install the driver's libnvidia-ptxjitcompiler",
        }
    }

    pub(super) fn how_to_grant_access(self) -> &'static str {
        match self {
            Self::Hip => "grant it with hipMemSetAccess",
            Self::Cuda => "grant it with cuMemSetAccess, or allocate in the primary context",
        }
    }
}

/// Loads a driver once. A failure is not cached, since the application may yet load the library
/// from a path of its own.
fn load_once<D: Driver>(
    slot: &'static OnceLock<D>,
    load: fn() -> Result<D>,
) -> Result<&'static dyn Driver> {
    if let Some(driver) = slot.get() {
        return Ok(driver);
    }
    let _delay = fork::delay();
    let driver = load()?;
    Ok(slot.get_or_init(|| driver))
}

impl fmt::Display for Runtime {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Hip => "HIP",
            Self::Cuda => "CUDA",
        })
    }
}
