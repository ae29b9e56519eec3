//! Checks whether libfabric can register GPU memory. Offering `FI_HMEM` does not prove that.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use super::load;
use crate::device::{Chunk, Device, DeviceBuffer, Memory, Runtime};
use crate::error::{Error, Result};
use crate::fabric::{
    Access, AddressVector, CompletionQueue, Domain, Endpoint, FabricError, Info, MemoryRange,
    MemoryRegion, Profile, startup,
};
use crate::settings::Settings;

const TRIAL_BYTES: usize = 2 << 20;

/// The GPU runtimes that a library calls. Their function names are in its file, whether it links a
/// runtime or loads it later.
pub(super) fn runtimes_called_by(library: &Path) -> Vec<Runtime> {
    let contents = fs::read(library).unwrap_or_default();
    let is_called = |runtime: &Runtime| {
        let function: &[u8] = match runtime {
            Runtime::Hip => b"hsa_amd_pointer_info",
            Runtime::Cuda => b"cuPointerGetAttribute",
        };
        contents.split(|&byte| byte == 0).any(|string| string.starts_with(function))
    };
    Runtime::ALL.into_iter().filter(is_called).collect()
}

/// Registers a small buffer of `device` on one domain, as an engine would, and then frees it.
///
/// The answer is `false` if the domain does not offer to take GPU memory, and an error if it
/// offers to and then refuses.
pub fn try_gpu_memory(
    provider: &str,
    domain: &str,
    device: &Device,
    settings: &Settings,
) -> Result<bool> {
    let profile = Profile::of(provider);
    let mut domains = Info::domains(load()?, Profile::core_of(provider), profile).into_iter();
    let Some(mut info) = domains.find(|info| info.domain() == domain && info.takes_gpu_memory())
    else {
        return Ok(false);
    };
    let refused = |reason| Error::Fabric { nic: domain.into(), reason };
    crate::rail::prepare_nic(load()?, &mut info, profile, settings).map_err(refused)?;
    let buffer = DeviceBuffer::new(device, TRIAL_BYTES)?;
    let (address, len) = (buffer.address(), buffer.size());
    let chunk = Chunk { base: address, len, vmm: false };
    let dmabuf =
        profile.takes_dmabuf.then(|| device.export_dmabuf(&chunk).ok().flatten()).flatten();
    let (opened, endpoint) = open(info).map_err(|error| refused(error.to_string()))?;
    let range = MemoryRange {
        address,
        len,
        device: Some(device),
        dmabuf: dmabuf.as_ref(),
        access: Access::Full,
    };
    // SAFETY: the buffer outlives the region, whose rkey no peer learns.
    let region = unsafe { MemoryRegion::register(&opened, endpoint.as_ref(), range) };
    let explain =
        |error: FabricError| startup::rocr_mismatch().unwrap_or(error.explain_registration());
    region.map(|_| true).map_err(|error| refused(explain(error)))
}

fn open(info: Info) -> Result<(Arc<Domain>, Option<Arc<Endpoint>>), FabricError> {
    let domain = Domain::open(info)?;
    if !domain.info.binds_regions() {
        return Ok((domain, None));
    }
    let (cq, av) = (CompletionQueue::open(&domain, 1024)?, AddressVector::open(&domain)?);
    let endpoint = Endpoint::datagram(&domain, &domain.info, &cq, &av)?;
    Ok((domain, Some(Arc::new(endpoint))))
}
