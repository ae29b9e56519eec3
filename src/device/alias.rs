//! A second address for the pages of a VMM chunk.

use super::error::{Result, warn_if_failed};
use super::{Chunk, Device, DeviceError};

/// A second mapping, which keeps the chunk's pages alive. Asking ROCr for the dma-buf of an alias
/// would crash.
#[derive(Debug)]
pub(crate) struct Alias {
    device: Device,
    pub chunk: Chunk,
}

impl Device {
    pub(crate) fn alias(&self, original: &Chunk) -> Result<Alias> {
        let chunk = self.enter(|driver| driver.map_alias(self.ordinal(), original))?;
        let alias = Alias { device: self.clone(), chunk };
        let is_whole = chunk.len >= original.len;
        is_whole.then_some(alias).ok_or(DeviceError::invalid("a chunk's alias is too short"))
    }
}

impl Drop for Alias {
    fn drop(&mut self) {
        // SAFETY: the alias is ours, and its owner has deregistered it.
        let result = self.device.enter(|driver| unsafe { driver.unmap_alias(&self.chunk) });
        warn_if_failed("unmap the alias of VMM memory", result);
    }
}
