//! What a device offers for virtual memory management.

use std::sync::Arc;

use crate::device::{Device, DeviceError, Result};

/// A device that is known to have VMM.
#[derive(Debug)]
pub(super) struct Support {
    pub device: Device,
    pub granularity: usize,
    /// The other devices that can reach this one's memory.
    pub peers: Vec<u32>,
}

impl Support {
    pub fn probe(device: &Device) -> Result<Arc<Self>> {
        let owner = device.ordinal();
        device.enter(|driver| {
            if !driver.supports_vmm(owner)? {
                return Err(DeviceError::NoVmm { device: device.clone() });
            }
            let granularity = driver.granularity(owner)?;
            let mut peers = Vec::new();
            for ordinal in 0..driver.device_count()? {
                if ordinal != owner
                    && driver.can_reach(ordinal, owner)?
                    && driver.supports_vmm(ordinal)?
                {
                    peers.push(ordinal);
                }
            }
            Ok(Arc::new(Self { device: device.clone(), granularity, peers }))
        })
    }

    pub fn round_up(&self, size: usize) -> Result<usize> {
        size.checked_next_multiple_of(self.granularity).ok_or_else(|| {
            DeviceError::invalid(format!("{size} bytes are more than can be addressed"))
        })
    }

    /// The size of an allocation or a reservation, neither of which can be empty.
    pub fn whole_granules(&self, size: usize) -> Result<usize> {
        if size == 0 {
            return Err(DeviceError::invalid("the size is 0; ask for at least one byte"));
        }
        self.round_up(size)
    }
}
