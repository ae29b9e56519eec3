//! Layer 2: a range of addresses.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::support::Support;
use crate::device::{Device, DeviceError, Result, warn_if_failed};

/// A range of GPU addresses with no memory behind it, until [`map`](Self::map) puts some there.
///
/// The range is freed once this and its mapping are both gone.
#[derive(Debug)]
pub struct Reservation(Arc<Range>);

#[derive(Debug)]
pub(super) struct Range {
    pub support: Arc<Support>,
    pub address: usize,
    pub size: usize,
    leased: AtomicBool,
}

/// The sole right to map in a range.
///
/// HIP checks the size of an access grant against all the chunks of a reservation, so a grant is
/// only sure to work if it covers them all. Hence one mapping at a time.
#[derive(Debug)]
pub(super) struct Lease(pub Arc<Range>);

impl Reservation {
    /// Reserves `size` bytes of addresses, rounded up to the granularity, for memory of `device`.
    pub fn new(device: &Device, size: usize) -> Result<Self, DeviceError> {
        Self::with(Support::probe(device)?, size)
    }

    pub(super) fn with(support: Arc<Support>, size: usize) -> Result<Self> {
        let size = support.whole_granules(size)?;
        let address = support.device.enter(|driver| driver.reserve(size, support.granularity))?;
        Ok(Self(Arc::new(Range { support, address, size, leased: AtomicBool::new(false) })))
    }

    /// The device whose memory can be mapped here.
    pub fn device(&self) -> &Device {
        &self.0.support.device
    }

    /// The first address.
    pub fn address(&self) -> usize {
        self.0.address
    }

    /// The size in bytes, after rounding.
    pub fn size(&self) -> usize {
        self.0.size
    }

    pub(super) fn lease(&self) -> Result<Lease> {
        if self.0.leased.swap(true, Ordering::Acquire) {
            return Err(DeviceError::invalid(
                "the reservation already has a mapping; remap that one, or drop it first",
            ));
        }
        Ok(Lease(self.0.clone()))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.leased.store(false, Ordering::Release);
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        let (address, size) = (self.address, self.size);
        // SAFETY: the range is ours, and its mapping, which held it, is gone.
        let result = self.support.device.enter(|driver| unsafe { driver.unreserve(address, size) });
        warn_if_failed("free a range of GPU addresses", result);
    }
}
