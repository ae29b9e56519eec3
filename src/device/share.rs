//! GPU memory of one process, mapped in another.

use std::os::fd::OwnedFd;

use super::driver::{Access, DmaBuf, Driver};
use super::error::{Result, warn_if_failed};
use super::{Chunk, Device};

pub(crate) type Handle = [u8; 64];

/// What another process needs in order to map one whole chunk.
#[derive(Debug)]
pub(crate) enum Share {
    /// An ordinary allocation, by the runtime's IPC handle.
    Ipc(Handle),
    /// HIP's VMM chunks, and its ordinary allocations where an IPC handle does not work or would
    /// leak the memory.
    DmaBuf(DmaBuf),
    /// A VMM chunk of CUDA.
    Descriptor(OwnedFd),
    /// A VMM chunk that was made for CUDA's fabric handles alone.
    Fabric(Handle),
}

/// Another process's chunk, mapped in this process. The import keeps the memory allocated, and
/// dropping it can wait for every stream of the device.
#[derive(Debug)]
pub(crate) struct Import {
    device: Device,
    pub address: usize,
    /// The GPU faults on a write.
    pub is_read_only: bool,
    mapped: Mapped,
}

#[derive(Debug)]
enum Mapped {
    Ipc,
    DmaBuf(Chunk),
    Vmm { len: usize },
}

impl Device {
    /// `avoids_handle` is for a peer that could not open an IPC handle.
    pub(crate) fn share(&self, chunk: &Chunk, avoids_handle: bool) -> Result<Share> {
        self.enter(|driver| driver.share(chunk, avoids_handle))
    }

    /// Maps a chunk of `len` bytes for this device, read-only if that is asked for and the runtime
    /// supports it. The call can block on the exporter.
    pub(crate) fn import(&self, share: &Share, len: usize, read_only: bool) -> Result<Import> {
        let (address, mapped) = self.enter(|driver| match share {
            Share::Ipc(handle) => Ok((driver.open_handle(handle)?, Mapped::Ipc)),
            Share::DmaBuf(dmabuf) => {
                let whole = driver.map_dmabuf(self.ordinal(), &dmabuf.fd)?;
                Ok((whole.base + dmabuf.offset as usize, Mapped::DmaBuf(whole)))
            }
            Share::Descriptor(_) | Share::Fabric(_) => {
                let handle = driver.import_physical(share)?;
                // SAFETY: the handle is ours, and a mapping needs no reference besides its own.
                unsafe {
                    let address = map_anywhere(driver, handle, len);
                    warn_if_failed("release imported GPU memory", driver.release_physical(handle));
                    Ok((address?, Mapped::Vmm { len }))
                }
            }
        })?;
        let mut import = Import { device: self.clone(), address, is_read_only: false, mapped };
        if let Mapped::Vmm { len } = import.mapped {
            let grant = |access| {
                // SAFETY: the range has just been mapped.
                self.enter(|driver| unsafe {
                    driver.set_access(address, len, &[(self.ordinal(), access)])
                })
            };
            import.is_read_only = read_only && grant(Access::Read).is_ok();
            if !import.is_read_only {
                grant(Access::ReadWrite)?;
            }
        }
        Ok(import)
    }
}

/// Maps a handle in a new address reservation of its own.
///
/// # Safety
///
/// The handle is live.
unsafe fn map_anywhere(driver: &dyn Driver, handle: u64, len: usize) -> Result<usize> {
    let address = driver.reserve(len, 0)?;
    // SAFETY: the caller's promise, and the addresses are ours.
    unsafe {
        let give_back = || warn_if_failed("free GPU addresses", driver.unreserve(address, len));
        driver.map(address, len, handle).map(|()| address).inspect_err(|_| give_back())
    }
}

impl Import {
    /// Whether only a kernel can copy the memory. HIP's copy calls treat ROCr's mappings as host
    /// memory.
    pub fn needs_kernel(&self) -> bool {
        matches!(self.mapped, Mapped::DmaBuf(_))
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its owner has waited for the work that uses it.
        let result = self.device.enter(|driver| unsafe {
            match self.mapped {
                Mapped::Ipc => driver.close_handle(self.address),
                Mapped::DmaBuf(whole) => driver.unmap_alias(&whole),
                Mapped::Vmm { len } => {
                    driver.unmap(self.address, len)?;
                    driver.unreserve(self.address, len)
                }
            }
        });
        warn_if_failed("unmap a peer's GPU memory", result);
    }
}
