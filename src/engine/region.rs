//! Handles to registered memory, ours and our peers'.

use std::fmt;
use std::sync::Arc;

use super::core::Core;
use super::register::Path;
use crate::device::{Alias, Device, Memory};
use crate::error::Result;
use crate::fabric::Access;
use crate::request::{LocalRegion, PeerRegion};
use crate::wire::Metadata;

/// Registered memory.
///
/// Dropping it deregisters: transfers that use it fail, ours and our peers', and once the drop
/// returns nothing moves in it any more. A copy that cannot be stopped is waited for.
pub struct Region {
    pub(super) core: Arc<Core>,
    pub(super) inner: Arc<LocalRegion>,
    pub(super) path: Path,
    pub(super) _aliases: Vec<Arc<Alias>>,
    pub(super) _owner: Option<Arc<dyn Memory>>,
}

impl Region {
    /// What a peer passes to [`Peer::load_region`](crate::Peer::load_region).
    pub fn metadata(&self) -> Vec<u8> {
        self.inner.metadata(self.core.credentials.instance).encode()
    }

    /// The address of the first byte.
    pub fn address(&self) -> usize {
        self.inner.address as usize
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.inner.segment_bounds.len() as usize
    }

    /// The GPU that holds the memory, or `None` for host memory.
    pub fn device(&self) -> Option<&Device> {
        self.inner.device.as_ref()
    }

    /// Whether the region was registered so that no transfer may write it.
    pub fn is_read_only(&self) -> bool {
        self.inner.is_read_only
    }

    /// How the region's bytes reach the network.
    pub fn path(&self) -> Path {
        self.path
    }
}

impl Core {
    /// # Safety
    ///
    /// As for `Engine::register_raw`, and `device` is the memory's.
    pub(super) unsafe fn region(
        self: &Arc<Self>,
        address: usize,
        size: usize,
        device: Option<Device>,
        access: Access,
    ) -> Result<Region> {
        // SAFETY: the caller's promise, and the region withdraws it when dropped.
        let (inner, path, _aliases) = unsafe { self.register(address, size, device, access) }?;
        Ok(Region { core: self.clone(), inner, path, _aliases, _owner: None })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if !self.core.leak_if_inherited(&self.inner) {
            self.core.withdraw(&self.inner);
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let place = self.device().map_or("host memory".into(), Device::to_string);
        let rights = if self.is_read_only() { "read-only " } else { "" };
        write!(
            formatter,
            "{} {rights}bytes of {place} at {:#x}, {}",
            self.size(),
            self.address(),
            self.path
        )
    }
}

/// A peer's registered memory. Cheap to clone.
#[derive(Clone)]
pub struct RemoteRegion {
    pub(super) instance: u64,
    pub(super) inner: Arc<PeerRegion>,
}

impl RemoteRegion {
    /// The address of the first byte, in the peer's process.
    pub fn address(&self) -> usize {
        self.inner.address as usize
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.inner.segment_bounds.len() as usize
    }

    /// Whether the region is GPU memory.
    pub fn is_gpu(&self) -> bool {
        self.inner.is_gpu()
    }

    /// Whether the peer registered the region so that no transfer may write it.
    pub fn is_read_only(&self) -> bool {
        self.inner.is_read_only
    }
}

impl fmt::Debug for RemoteRegion {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} bytes of a peer at {:#x}", self.size(), self.address())
    }
}
