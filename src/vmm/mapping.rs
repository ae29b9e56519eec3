//! Layer 2: allocations mapped end to end in a reservation.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::reservation::Lease;
use super::{Allocation, Reservation};
use crate::device::{Access, Device, DeviceError, Memory, Result, Stream, warn_if_failed};

/// Allocations, its *slices*, mapped end to end. They are unmapped on drop.
///
/// Neither a drop nor a remap waits for kernels: synchronise any stream that uses the memory first.
///
/// ```no_run
/// # fn main() -> Result<(), slingrail::DeviceError> {
/// use std::sync::Arc;
/// use slingrail::vmm::{Allocation, Reservation};
///
/// let device = slingrail::Device::new(slingrail::Runtime::Hip, 0)?;
/// let slice = || Allocation::new(&device, 2 << 20).map(Arc::new);
/// let (first, second, other) = (slice()?, slice()?, slice()?);
///
/// let reservation = Reservation::new(&device, 1 << 30)?;
/// let mut mapping = reservation.map(0, &[first.clone(), second])?;
/// mapping.write(0, b"stays")?;
/// mapping.remap(&[first, other])?; // touches only the second slice
/// # Ok(()) }
/// ```
///
/// While an engine shares the mapping, it cannot be remapped:
///
/// ```compile_fail,E0596
/// fn swap(registered: std::sync::Arc<slingrail::vmm::Mapping>) {
///     registered.remap(&[]);
/// }
/// ```
#[derive(Debug)]
pub struct Mapping {
    address: usize,
    size: usize,
    /// The slices that are mapped now, by address.
    slices: BTreeMap<usize, Arc<Allocation>>,
    /// The access of each device, by ordinal. It is granted again after each remap.
    grants: BTreeMap<u32, Access>,
    stream: Stream,
    lease: Lease,
}

impl Reservation {
    /// Maps `slices` end to end from `offset`, a multiple of the granularity.
    ///
    /// The owning device, and each peer that can reach it, may read and write the result. A
    /// reservation has one mapping at a time, which [`Mapping::remap`] can grow and shrink.
    pub fn map(&self, offset: usize, slices: &[Arc<Allocation>]) -> Result<Mapping, DeviceError> {
        let lease = self.lease()?;
        let support = &lease.0.support;
        if offset > self.size() || !offset.is_multiple_of(support.granularity) {
            return Err(DeviceError::invalid(format!(
                "offset {offset} must be a multiple of {} within the {} bytes reserved",
                support.granularity,
                self.size()
            )));
        }
        let devices = support.peers.iter().copied().chain([self.device().ordinal()]);
        let mut mapping = Mapping {
            address: self.address() + offset,
            size: 0,
            slices: BTreeMap::new(),
            grants: devices.map(|ordinal| (ordinal, Access::ReadWrite)).collect(),
            stream: Stream::shared(self.device())?,
            lease,
        };
        mapping.remap(slices)?;
        Ok(mapping)
    }
}

impl Mapping {
    /// The device that holds the memory.
    pub fn device(&self) -> &Device {
        self.stream.device()
    }

    /// Makes `slices` the content of the mapping, at the same address and with the same access.
    ///
    /// A slice that stays at its address is not touched, and if all do, the runtime is not called.
    /// Register the mapping again afterwards: the old metadata described the old pages.
    ///
    /// # Errors
    ///
    /// Slices that do not fit or are of another device change nothing. After a failure of the
    /// runtime the mapping is empty, and can be remapped.
    pub fn remap(&mut self, slices: &[Arc<Allocation>]) -> Result<(), DeviceError> {
        let (wanted, size) = self.lay_out(slices)?;
        if self.size == 0 {
            // Slices that a failed remap could not unmap may lack their access grants.
            let leftovers: Vec<_> = self.slices.keys().copied().collect();
            leftovers.into_iter().try_for_each(|address| self.unmap(address))?;
        }
        let result = self.change_to(wanted, size);
        if result.is_err() {
            self.clear();
        }
        result
    }

    /// Maps one more slice at the end. What is mapped stays usable meanwhile, and after a failure.
    pub fn extend(&mut self, slice: Arc<Allocation>) -> Result<(), DeviceError> {
        if self.size == 0 {
            return self.remap(&[slice]);
        }
        let (before, end) = (self.size, self.address + self.size);
        let kept = self.slices.range(..end).map(|(_, slice)| slice.clone());
        let (wanted, size) = self.lay_out(&kept.chain([slice]).collect::<Vec<_>>())?;
        self.change_to(wanted, size).inspect_err(|_| {
            self.size = before;
            if self.slices.contains_key(&end) {
                warn_if_failed("unmap GPU memory", self.unmap(end));
            }
        })
    }

    fn lay_out(
        &self,
        slices: &[Arc<Allocation>],
    ) -> Result<(BTreeMap<usize, Arc<Allocation>>, usize)> {
        let room = self.lease.0.address + self.lease.0.size - self.address;
        let (mut layout, mut size) = (BTreeMap::new(), 0);
        for (index, slice) in slices.iter().enumerate() {
            if slice.device() != self.device() {
                return Err(DeviceError::invalid(format!(
                    "slice {index} is on {}, but the reservation is for {}",
                    slice.device(),
                    self.device()
                )));
            }
            if slice.size() > room - size {
                return Err(DeviceError::invalid(format!(
                    "slice {index} ends past the {room} bytes left in the reservation; reserve more"
                )));
            }
            layout.insert(self.address + size, slice.clone());
            size += slice.size();
        }
        Ok((layout, size))
    }

    fn change_to(
        &mut self,
        mut wanted: BTreeMap<usize, Arc<Allocation>>,
        size: usize,
    ) -> Result<()> {
        let mut stale = Vec::new();
        for (&address, old) in &self.slices {
            if wanted.get(&address).is_some_and(|new| Arc::ptr_eq(old, new)) {
                wanted.remove(&address);
            } else {
                stale.push(address);
            }
        }
        self.size = size;
        stale.into_iter().try_for_each(|address| self.unmap(address))?;
        if wanted.is_empty() {
            return Ok(());
        }
        let granted = self.grants.iter().filter(|&(_, &access)| access != Access::None);
        let grants: Vec<_> = granted.map(|(&ordinal, &access)| (ordinal, access)).collect();
        // SAFETY: the addresses are ours and free, and each slice is held while it is mapped.
        self.stream.device().enter(|driver| unsafe {
            for (address, slice) in wanted {
                driver.map(address, slice.size(), slice.as_raw())?;
                self.slices.insert(address, slice);
            }
            driver.set_access(self.address, size, &grants)
        })
    }

    /// Unmaps one slice, since ROCm 6 cannot unmap several in one call.
    fn unmap(&mut self, address: usize) -> Result<()> {
        let size = self.slices.get(&address).map_or(0, |slice| slice.size());
        let device = self.device();
        device.enter(|driver| {
            // SAFETY: the slice is mapped there, and `&mut self` shows that no transfer uses it.
            let result = unsafe { driver.unmap(address, size) };
            // `hipMemMap` can report a mapping that it did not make.
            let absent = || matches!(driver.chunk_at(device.ordinal(), address), Ok(None));
            result.or_else(|error| absent().then_some(()).ok_or(error))
        })?;
        self.slices.remove(&address);
        Ok(())
    }

    /// A slice that cannot be unmapped is remembered, so that the next remap or the drop retries.
    fn clear(&mut self) {
        self.size = 0;
        for address in self.slices.keys().copied().collect::<Vec<_>>() {
            warn_if_failed("unmap GPU memory", self.unmap(address));
        }
    }

    /// Asks the runtime what `device` may do with the memory.
    pub fn access(&self, device: &Device) -> Result<Access, DeviceError> {
        if self.size == 0 || device.runtime() != self.device().runtime() {
            return Ok(Access::None);
        }
        self.device().enter(|driver| driver.access(device.ordinal(), self.address))
    }

    /// Sets what a peer may do with the memory, now and after a remap.
    ///
    /// # Errors
    ///
    /// The owner always reads and writes, as [`Memory`] requires, and a device that cannot reach
    /// the owner cannot be granted anything.
    pub fn set_access(&mut self, device: &Device, access: Access) -> Result<(), DeviceError> {
        if device == self.device() && access != Access::ReadWrite {
            return Err(DeviceError::invalid(format!(
                "{device} owns this memory and keeps its access; only that of a peer can be changed"
            )));
        }
        if !device.can_reach(self.device())? {
            return match access {
                Access::None => Ok(()),
                _ => Err(DeviceError::NotPeers {
                    device: device.clone(),
                    owner: self.device().clone(),
                }),
            };
        }
        if self.size > 0 {
            let grant = [(device.ordinal(), access)];
            let device = self.device();
            // SAFETY: the range is ours, and consists of whole slices.
            device.enter(|driver| unsafe { driver.set_access(self.address, self.size, &grant) })?;
        }
        self.grants.insert(device.ordinal(), access);
        Ok(())
    }

    /// Copies `bytes` in at `offset`. Waits for that copy, but not for the application's streams.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), DeviceError> {
        self.stream.write(self, offset, bytes)
    }

    /// Fills `bytes` from `offset`. Waits for that copy, but not for the application's streams.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), DeviceError> {
        self.stream.read(self, offset, bytes)
    }

    /// Whether a remap to as many slices, of the same sizes, would take any pages away.
    pub(super) fn would_unmap(&self, slices: &[Arc<Allocation>]) -> bool {
        self.slices.values().zip(slices).any(|(old, new)| !Arc::ptr_eq(old, new))
    }

    pub(super) fn first_slice(&self) -> Option<&Arc<Allocation>> {
        self.slices.values().next()
    }
}

// SAFETY: only `&mut self` changes the range or its pages, and the owner never loses access.
unsafe impl Memory for Mapping {
    fn address(&self) -> usize {
        self.address
    }

    fn size(&self) -> usize {
        self.size
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.clear();
    }
}
