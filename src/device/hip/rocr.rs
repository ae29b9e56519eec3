//! ROCr, the runtime beneath HIP, through which libfabric sees GPU memory.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::export;
use crate::device::driver::{DmaBuf, call};
use crate::device::{Chunk, DeviceError, Result, Runtime};
use crate::sys::hip::hsa::*;
use crate::sys::logging;

pub(super) struct Rocr {
    api: Functions,
}

impl Rocr {
    /// Opens the copy of ROCr that HIP has loaded.
    pub fn open() -> Option<Self> {
        crate::sys::hip::open_hsa().ok().map(|library| Self { api: Functions::of(&library) })
    }

    fn runtime(&self) -> Runtime {
        Runtime::Hip
    }

    fn check(&self, call: &'static str, code: hsa_status_t) -> Result<()> {
        let failure = || DeviceError::Call { call, code, message: "ROCr refused".into() };
        (code == HSA_STATUS_SUCCESS).then_some(()).ok_or_else(failure)
    }

    pub fn supports_dmabuf(&self) -> bool {
        // The answer is a C `bool`.
        let (mut supported, attribute_id) = (0u64, HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED);
        // SAFETY: the call writes only to the local given.
        let asked =
            unsafe { call!(self.hsa_system_get_info(attribute_id, (&raw mut supported).cast())) };
        self.api.hsa_amd_portable_export_dmabuf.is_some() && asked.is_ok() && supported != 0
    }

    /// Reads an agent's attribute, which must be 32 bits wide.
    fn agent_info(&self, agent: hsa_agent_t, attribute_id: u32) -> Option<u32> {
        let mut answer = 0u32;
        // SAFETY: the call writes only to the local given.
        unsafe { call!(self.hsa_agent_get_info(agent, attribute_id, (&raw mut answer).cast())) }
            .ok()?;
        Some(answer)
    }

    fn is_gpu(&self, agent: hsa_agent_t) -> bool {
        self.agent_info(agent, HSA_AGENT_INFO_DEVICE) == Some(HSA_DEVICE_TYPE_GPU)
    }

    /// The GPU allocation at `address`, by libfabric's own test. Before ROCm 7.1, VMM memory fails it.
    pub fn gpu_range(&self, address: usize) -> Option<(usize, usize)> {
        let size = size_of::<hsa_amd_pointer_info_t>() as u32;
        let mut info = hsa_amd_pointer_info_t { size, ..Default::default() };
        // SAFETY: the call writes no more of `info` than its size; the address is only looked up.
        unsafe {
            call!(self.hsa_amd_pointer_info(address as _, &mut info, None, null_mut(), null_mut()))
        }
        .ok()?;
        (info.type_ != HSA_EXT_POINTER_TYPE_UNKNOWN && self.is_gpu(info.agentOwner))
            .then_some((info.agentBaseAddress as usize, info.sizeInBytes))
    }

    /// Exports through ROCr, since HIP's own export reports no offset.
    pub fn export_allocation(&self, chunk: &Chunk) -> Option<DmaBuf> {
        let (mut fd, mut offset) = (-1, 0);
        // SAFETY: the call writes only the two locals; the range is only looked up.
        unsafe {
            call!(self.hsa_amd_portable_export_dmabuf(
                chunk.base as _,
                chunk.len,
                &mut fd,
                &mut offset
            ))
        }
        .inspect_err(|error| logging::debug!("no dma-buf for {:#x}: {error}", chunk.base))
        .ok()?;
        // SAFETY: this call makes a new descriptor in every release.
        (fd >= 0).then(|| DmaBuf { fd: unsafe { OwnedFd::from_raw_fd(fd) }, offset })
    }

    /// Each GPU or partition, with its PCI address.
    pub fn gpus(&self) -> Result<Vec<(String, hsa_agent_t)>> {
        unsafe extern "C" fn collect(agent: hsa_agent_t, agents: *mut c_void) -> hsa_status_t {
            // SAFETY: `agents` points to the vector below.
            unsafe { &mut *agents.cast::<Vec<hsa_agent_t>>() }.push(agent);
            HSA_STATUS_SUCCESS
        }
        let mut agents: Vec<hsa_agent_t> = Vec::new();
        // SAFETY: the vector outlives the call.
        unsafe { call!(self.hsa_iterate_agents(Some(collect), (&raw mut agents).cast())) }?;
        let with_address = |agent| {
            let domain = self.agent_info(agent, HSA_AMD_AGENT_INFO_DOMAIN).unwrap_or(0);
            let place = self.agent_info(agent, HSA_AMD_AGENT_INFO_BDFID)?;
            let (bus, device, function) = (place >> 8 & 0xff, place >> 3 & 0x1f, place & 7);
            Some((format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}"), agent))
        };
        Ok(agents
            .into_iter()
            .filter(|&agent| self.is_gpu(agent))
            .filter_map(with_address)
            .collect())
    }

    /// Unlike HIP, ROCr exports a VMM handle however it was created, and counts its references.
    pub fn export_chunk(&self, chunk: &Chunk) -> Result<OwnedFd> {
        let (mut handle, mut fd) = (Default::default(), -1);
        // SAFETY: the calls write only to locals, and the reference that we release is the one that
        // we took.
        unsafe {
            call!(self.hsa_amd_vmem_retain_alloc_handle(&mut handle, chunk.base as _))?;
            let exported = export::owned(|| {
                call!(self.hsa_amd_vmem_export_shareable_handle(&mut fd, handle, 0)).map(|()| fd)
            });
            call!(self.hsa_amd_vmem_handle_release(handle)).and(exported)
        }
    }

    /// Maps a dma-buf for one GPU, at addresses of its own.
    pub fn map_dmabuf(&self, mut agent: hsa_agent_t, fd: &OwnedFd) -> Result<Chunk> {
        let (mut base, mut len) = (null_mut(), 0);
        let (no_size, no_metadata) = (null_mut(), null_mut());
        // SAFETY: the call writes only to the locals given.
        unsafe {
            call!(self.hsa_amd_interop_map_buffer(
                1,
                &mut agent,
                fd.as_raw_fd(),
                0,
                &mut len,
                &mut base,
                no_size,
                no_metadata
            ))?;
        }
        Ok(Chunk { base: base as usize, len, vmm: false })
    }

    /// # Safety
    ///
    /// `alias` came from `map_dmabuf`, and nothing uses it any more.
    pub unsafe fn unmap_alias(&self, alias: &Chunk) -> Result<()> {
        // SAFETY: the caller's promise, and the new mapping replaces nothing.
        unsafe {
            call!(self.hsa_amd_interop_unmap_buffer(alias.base as _))?;
            // Some releases keep the alias in their table, and would misidentify a later allocation
            // at these addresses. So the addresses stay reserved, which costs no memory.
            let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED_NOREPLACE;
            let _ = mmap_anonymous(alias.base as _, alias.len, ProtFlags::empty(), flags);
        }
        Ok(())
    }
}
