//! One GPU, and the allocations behind an address range on it.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::driver::{Access, DmaBuf, Driver, Location, Scope, preserving_last_error};
use super::error::{DeviceError, Result};
use super::module::Module;
use super::runtime::Runtime;
use crate::sys::{fork, logging};

/// A GPU that this process can see. Cheap to clone.
///
/// ```
/// # fn main() -> Result<(), slingrail::DeviceError> {
/// for device in slingrail::Device::all()? {
///     println!("{device} is at {}", device.pci_bus_id());
/// }
/// let host = vec![0u8; 64];
/// assert_eq!(slingrail::Device::of(host.as_ptr() as usize)?, None);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Device(Arc<Identity>);

struct Identity {
    driver: &'static dyn Driver,
    ordinal: u32,
    pci_bus_id: String,
}

/// One whole allocation, or one mapping of a VMM handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Chunk {
    pub base: usize,
    pub len: usize,
    pub vmm: bool,
}

impl Device {
    /// The device with this ordinal. Loads and initialises the runtime.
    pub fn new(runtime: Runtime, ordinal: u32) -> Result<Self, DeviceError> {
        let driver = runtime.load()?;
        let count = driver.device_count()?;
        if ordinal >= count {
            return Err(DeviceError::NoSuchDevice { runtime, ordinal, count });
        }
        preserving_last_error(driver, || Self::identify(driver, ordinal))
    }

    /// Every device of every runtime that is installed; none if there is no runtime.
    ///
    /// # Errors
    ///
    /// An installed runtime that does not work is an error, unless the other one has devices.
    pub fn all() -> Result<Vec<Self>, DeviceError> {
        let (mut devices, mut failure) = (Vec::new(), None);
        for runtime in Runtime::ALL {
            match Self::all_of(runtime) {
                Ok(found) => devices.extend(found),
                Err(DeviceError::Unavailable { .. }) => {}
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        match failure {
            Some(error) if devices.is_empty() => return Err(error),
            Some(error) => logging::warn!("some GPUs may be missing: {error}"),
            None => {}
        }
        Ok(devices)
    }

    pub(crate) fn all_of(runtime: Runtime) -> Result<Vec<Self>> {
        let driver = runtime.load()?;
        let ordinals = 0..driver.device_count()?;
        preserving_last_error(driver, || {
            ordinals.map(|ordinal| Self::identify(driver, ordinal)).collect()
        })
    }

    /// The device that holds `address`, or `None` for host memory, pinned or not.
    ///
    /// Only runtimes that the process has already loaded are asked, and CUDA is never initialised.
    ///
    /// # Errors
    ///
    /// Managed memory is refused with [`DeviceError::Managed`]. Its pages migrate, so it is
    /// neither kind of memory to a NIC.
    pub fn of(address: usize) -> Result<Option<Self>, DeviceError> {
        // A forked child has none of its parent's GPU memory.
        let may_own =
            |runtime: &Runtime| runtime.is_loaded() && runtime.check_not_inherited().is_ok();
        for runtime in Runtime::ALL.into_iter().filter(may_own) {
            // Until the runtime is marked as used, a forked child would call it too, so a fork must
            // not inherit its locks.
            let _delay = (!runtime.is_used()).then(fork::delay);
            let driver = runtime.load()?;
            let device = preserving_last_error(driver, || match driver.locate(address)? {
                Location::Elsewhere => Ok(None),
                Location::Device(ordinal) => Self::identify(driver, ordinal).map(Some),
                Location::Managed => Err(DeviceError::Managed { address }),
            })?;
            if device.is_some() {
                return Ok(device);
            }
        }
        Ok(None)
    }

    fn identify(driver: &'static dyn Driver, ordinal: u32) -> Result<Self> {
        driver.runtime().mark_used();
        let pci_bus_id = driver.pci_bus_id(ordinal)?.to_ascii_lowercase();
        Ok(Self(Arc::new(Identity { driver, ordinal, pci_bus_id })))
    }

    /// The device's runtime.
    pub fn runtime(&self) -> Runtime {
        self.0.driver.runtime()
    }

    /// The device's number in this process, which the `*_VISIBLE_DEVICES` variables change.
    pub fn ordinal(&self) -> u32 {
        self.0.ordinal
    }

    /// The PCI address in lower case, such as `0000:c1:00.0`: the same in every process.
    pub fn pci_bus_id(&self) -> &str {
        &self.0.pci_bus_id
    }

    /// Whether this device can address memory that lies on `owner`.
    pub fn can_reach(&self, owner: &Self) -> Result<bool, DeviceError> {
        if self == owner || self.runtime() != owner.runtime() {
            return Ok(self == owner);
        }
        let driver = self.0.driver;
        preserving_last_error(driver, || driver.can_reach(self.ordinal(), owner.ordinal()))
    }

    /// Lets this device use the ordinary allocations of `owner`. Succeeds if it already may.
    pub fn enable_peer_access(&self, owner: &Self) -> Result<(), DeviceError> {
        if self == owner {
            return Ok(());
        }
        if !self.can_reach(owner)? {
            return Err(DeviceError::NotPeers { device: self.clone(), owner: owner.clone() });
        }
        self.enter(|driver| driver.enable_peer_access(owner.ordinal()))
    }

    /// Compiles the kernels that move small pieces, which on an AMD GPU takes about a second.
    ///
    /// An engine does that in the background once it needs them, and meanwhile packs piece by piece.
    /// Call this before registering the device's memory to have them from the first transfer. Where
    /// they cannot be compiled, a warning says why.
    pub fn compile_kernels(&self) -> Result<(), DeviceError> {
        Module::load(self, c"move_pieces").map(drop)
    }

    /// Runs `work` with this device current, and leaves the thread's state as it was.
    pub(crate) fn enter<T: Send>(
        &self,
        work: impl FnOnce(&dyn Driver) -> Result<T> + Send,
    ) -> Result<T> {
        let driver = self.0.driver;
        preserving_last_error(driver, || {
            let _scope = Scope::enter(driver, self.ordinal())?;
            work(driver)
        })
    }

    /// Runs a call into libfabric, which asks CUDA about memory in the thread's current context.
    pub(crate) fn with_context<T>(&self, work: impl FnOnce() -> T) -> T {
        let is_cuda = self.runtime() == Runtime::Cuda;
        let _scope = is_cuda.then(|| Scope::enter(self.0.driver, self.ordinal()));
        work()
    }

    /// The whole chunks under a range, in order. All are on this device, readable and writable.
    pub(crate) fn chunks(&self, address: usize, len: usize) -> Result<Vec<Chunk>> {
        let end = address.checked_add(len).ok_or_else(|| {
            DeviceError::invalid(format!("{len} bytes at {address:#x} overflow the address space"))
        })?;
        self.enter(|driver| {
            let (mut chunks, mut cursor) = (Vec::new(), address);
            while cursor < end {
                let chunk = self.chunk_at(driver, cursor)?;
                cursor = chunk.base + chunk.len;
                chunks.push(chunk);
            }
            Ok(chunks)
        })
    }

    fn chunk_at(&self, driver: &dyn Driver, address: usize) -> Result<Chunk> {
        let found = match driver.locate(address)? {
            Location::Device(ordinal) if ordinal == self.ordinal() => {
                driver.chunk_at(ordinal, address)?
            }
            Location::Managed => return Err(DeviceError::Managed { address }),
            Location::Device(_) | Location::Elsewhere => None,
        };
        let holds_address = |chunk: &Chunk| address.wrapping_sub(chunk.base) < chunk.len;
        match found.filter(|(chunk, _)| holds_address(chunk)) {
            Some((chunk, Access::ReadWrite)) => Ok(chunk),
            Some(_) => Err(DeviceError::NoAccess { device: self.clone(), address }),
            None => Err(DeviceError::Unmapped { device: self.clone(), address }),
        }
    }

    /// ROCr before ROCm 7.1 reports VMM memory as host memory, so libfabric would copy it with the
    /// CPU.
    pub(crate) fn is_known_to_libfabric(&self, chunk: &Chunk) -> bool {
        self.0.driver.is_known_to_libfabric(chunk)
    }

    /// Whether a [`Copier`](super::Copier) gets its kernel without a compiler.
    pub(crate) fn has_compiled_kernel(&self) -> bool {
        self.0.driver.has_compiled_kernel(self.ordinal())
    }

    /// Returns `None` where the runtime, the OS kernel or this kind of memory has no dma-buf
    /// export.
    pub(crate) fn export_dmabuf(&self, chunk: &Chunk) -> Result<Option<DmaBuf>> {
        self.enter(|driver| driver.export_dmabuf(chunk))
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        (self.runtime(), self.ordinal()) == (other.runtime(), other.ordinal())
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.runtime(), self.ordinal()).hash(state);
    }
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} device {}", self.runtime(), self.ordinal())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{self} ({})", self.pci_bus_id())
    }
}
