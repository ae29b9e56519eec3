//! Memory registration.

use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::Arc;

use super::domain::Domain;
use super::endpoint::Endpoint;
use super::handle::{FabricError, Handle, Result};
use crate::device::{Device, DmaBuf, Runtime};
use crate::sys::libfabric::*;
use crate::sys::process::random;

/// A smaller cxi key takes a scarce table entry, and needs all peers to agree on a setting.
const FIRST_KEY: u64 = 100;

/// A range to register.
#[derive(Clone, Copy)]
pub(crate) struct MemoryRange<'a> {
    pub address: usize,
    pub len: usize,
    pub device: Option<&'a Device>,
    /// A dma-buf whose offset corresponds to `address`.
    pub dmabuf: Option<&'a DmaBuf>,
    pub access: Access,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Access {
    /// No remote access.
    Private,
    /// No local or remote writes.
    ReadOnly,
    /// No remote access and no writes.
    PrivateReadOnly,
    Full,
}

impl Access {
    /// This access without its remote rights.
    pub fn private(self) -> Self {
        match self {
            Self::ReadOnly | Self::PrivateReadOnly => Self::PrivateReadOnly,
            Self::Private | Self::Full => Self::Private,
        }
    }
}

pub(crate) struct MemoryRegion {
    handle: Handle<fid_mr>,
    /// The RMA address of the first byte: its virtual address, or zero.
    pub origin: u64,
    _endpoint: Option<Arc<Endpoint>>,
    _domain: Arc<Domain>,
}

impl MemoryRegion {
    /// With `FI_MR_ENDPOINT`, the region is bound to `endpoint`, through which peers then reach it.
    ///
    /// # Safety
    ///
    /// The range stays mapped until the region is dropped, and peers may change it until then.
    pub unsafe fn register(
        domain: &Arc<Domain>,
        endpoint: Option<&Arc<Endpoint>>,
        range: MemoryRange,
    ) -> Result<Self> {
        let taken = |result: &Result<Self>| {
            result.as_ref().is_err_and(|error| error.code == FI_ENOKEY as i32)
        };
        let key_bits = 8 * domain.info.domain_attr().mr_key_size.clamp(1, 8);
        let key = || FIRST_KEY + random() % ((u64::MAX >> (64 - key_bits)) - FIRST_KEY);
        // SAFETY: the caller's promise.
        let attempt = || unsafe { Self::with_key(domain, endpoint, range, key()) };
        let mut attempts = std::iter::repeat_with(attempt).take(16);
        attempts
            .find(|result| !taken(result))
            .unwrap_or(Err(FabricError { call: "fi_mr_regattr", code: FI_ENOKEY as i32 }))
    }

    /// # Safety
    ///
    /// As for `register`.
    pub unsafe fn with_key(
        domain: &Arc<Domain>,
        endpoint: Option<&Arc<Endpoint>>,
        range: MemoryRange,
        key: u64,
    ) -> Result<Self> {
        let info = &domain.info;
        let iov = libc::iovec { iov_base: range.address as *mut _, iov_len: range.len };
        let dmabuf =
            range.dmabuf.filter(|_| info.library.release >= version(1, 20)).map(|export| {
                fi_mr_dmabuf {
                    fd: export.fd.as_raw_fd(),
                    offset: export.offset,
                    len: range.len,
                    base_addr: range.address.wrapping_sub(export.offset as usize) as *mut _,
                }
            });
        let access = match range.access {
            Access::Private => FI_RECV | FI_READ,
            Access::ReadOnly => FI_REMOTE_READ,
            Access::PrivateReadOnly => 0,
            Access::Full => FI_RECV | FI_READ | FI_REMOTE_READ | FI_REMOTE_WRITE,
        };

        let mut attributes = Padded::<fi_mr_attr>::default();
        let record = &mut attributes.record;
        record.mr_iov =
            dmabuf.as_ref().map_or(&raw const iov, |dmabuf| ptr::from_ref(dmabuf).cast());
        record.iov_count = 1;
        record.access = (FI_SEND | FI_WRITE | access).into();
        record.requested_key = key;
        if let Some(device) = range.device {
            record.iface = match device.runtime() {
                Runtime::Hip => FI_HMEM_ROCR,
                Runtime::Cuda => FI_HMEM_CUDA,
            };
            // The union's `rocr` member, which older headers lack, is the same int.
            record.device.cuda = device.ordinal() as i32;
        }
        let uncached = if domain.profile.caches_keys { OFI_MR_NOCACHE } else { 0 };
        let flags = uncached | if dmabuf.is_some() { FI_MR_DMABUF } else { 0 };

        let parent = domain.handle.raw();
        // SAFETY: the attributes point at values that outlive the call; the rest is the caller's.
        let open = || unsafe {
            Handle::open("fi_mr_regattr", |out| {
                call!((*parent).mr, regattr(parent.cast(), record, flags, out))
            })
        };
        let handle = match range.device {
            Some(device) => device.with_context(open),
            None => open(),
        }?;
        let endpoint = endpoint.filter(|_| info.has_mr_mode(FI_MR_ENDPOINT));
        if let Some(endpoint) = endpoint {
            handle.bind("fi_mr_bind", &endpoint.handle, 0)?;
            // SAFETY: the command takes no argument.
            unsafe { handle.control("fi_mr_enable", FI_ENABLE as _, ptr::null_mut()) }?;
        }
        let origin = if info.has_mr_mode(FI_MR_VIRT_ADDR) { range.address as u64 } else { 0 };
        Ok(Self { handle, origin, _endpoint: endpoint.cloned(), _domain: domain.clone() })
    }

    pub fn key(&self) -> u64 {
        // SAFETY: the region is open.
        unsafe { (*self.handle.raw()).key }
    }

    pub fn descriptor(&self) -> usize {
        // SAFETY: the region is open.
        unsafe { (*self.handle.raw()).mem_desc as usize }
    }
}
