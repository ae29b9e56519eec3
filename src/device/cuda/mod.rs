//! The driver for NVIDIA GPUs. It works in each device's primary context, as the CUDA runtime does.

mod calls;

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::{null, null_mut};
use std::sync::{Mutex, PoisonError};

use super::driver::{Access, Driver, call, string_from, succeeded};
use super::error::Result;
use super::{Chunk, DeviceError, Handle, Runtime, Share};
use crate::sys::cuda::{self as sys, *};
use crate::sys::library::Library;

const NOT_SHAREABLE: &str = "this VMM memory was created without a shareable handle type; ask for \
    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, or unset TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC";

pub(super) struct Cuda {
    library: Library,
    api: Functions,
    /// Primary contexts, retained at first use and never released: the last release would destroy
    /// all memory in the context.
    contexts: Mutex<BTreeMap<u32, usize>>,
}

impl Cuda {
    /// Does not initialise CUDA, which would break the application's later `fork`.
    pub fn load() -> Result<Self> {
        let runtime = Runtime::Cuda;
        let library = sys::open().map_err(|reason| DeviceError::Unavailable { runtime, reason })?;
        Ok(Self { api: Functions::of(&library), library, contexts: Mutex::default() })
    }

    fn check(&self, call: &'static str, code: CUresult) -> Result<()> {
        match code {
            CUDA_SUCCESS => Ok(()),
            CUDA_ERROR_OUT_OF_MEMORY => Err(DeviceError::OutOfMemory { call }),
            _ => {
                let mut text = null();
                // SAFETY: the call leaves `text` null, or points it at a static string.
                let message = unsafe {
                    if let Some(describe) = self.api.cuGetErrorString {
                        describe(code, &mut text);
                    }
                    string_from(text)
                };
                Err(DeviceError::Call { call, code, message })
            }
        }
    }

    fn device(&self, ordinal: u32) -> Result<CUdevice> {
        let mut device = 0;
        // SAFETY: the call writes only the local.
        unsafe { call!(self.cuDeviceGet(&mut device, ordinal as c_int)) }.map(|()| device)
    }

    fn has(&self, ordinal: u32, attribute: CUdevice_attribute) -> Result<bool> {
        Ok(self.attribute(ordinal, attribute)? != 0)
    }

    fn attribute(&self, ordinal: u32, attribute: CUdevice_attribute) -> Result<u32> {
        let (mut value, device) = (0, self.device(ordinal)?);
        // SAFETY: the call writes only the local.
        let result = unsafe { call!(self.cuDeviceGetAttribute(&mut value, attribute, device)) };
        // An older driver does not know the attribute.
        Ok(if succeeded(result, &[CUDA_ERROR_INVALID_VALUE])? { value as u32 } else { 0 })
    }

    fn context(&self, ordinal: u32) -> Result<CUcontext> {
        let mut contexts = self.contexts.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&context) = contexts.get(&ordinal) {
            return Ok(context as _);
        }
        let (mut context, device) = (null_mut(), self.device(ordinal)?);
        // SAFETY: the call writes only the local.
        unsafe { call!(self.cuDevicePrimaryCtxRetain(&mut context, device)) }?;
        contexts.insert(ordinal, context as usize);
        Ok(context)
    }

    fn properties(&self, ordinal: u32) -> Result<CUmemAllocationProp> {
        let rdma =
            self.has(ordinal, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)?;
        let mut properties = CUmemAllocationProp {
            type_: CU_MEM_ALLOCATION_TYPE_PINNED,
            location: location(ordinal),
            ..Default::default()
        };
        properties.allocFlags.gpuDirectRDMACapable = rdma.into();
        if self.has(ordinal, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)? {
            properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        }
        Ok(properties)
    }

    fn is_vmm(&self, address: usize) -> Result<bool> {
        let mut handle = 0;
        // SAFETY: the address is only looked up, and the reference taken is given back at once.
        unsafe {
            let result = call!(self.cuMemRetainAllocationHandle(&mut handle, address as _));
            let vmm = succeeded(result, &[CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_NOT_SUPPORTED])?;
            if vmm {
                self.release_physical(handle)?;
            }
            Ok(vmm)
        }
    }

    /// A VMM handle can be exported only as a type that was requested when it was created.
    fn share_mapping(&self, chunk: &Chunk) -> Result<Share> {
        let (mut handle, mut fd, mut fabric): (_, c_int, Handle) = (0, -1, [0; 64]);
        // SAFETY: each kind of export writes a local of its own type, the descriptor is made for us,
        // and the reference that we release is the one that we took.
        unsafe {
            call!(self.cuMemRetainAllocationHandle(&mut handle, chunk.base as _))?;
            let export = |to, kind| call!(self.cuMemExportToShareableHandle(to, handle, kind, 0));
            let share = match export((&raw mut fd).cast(), CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
            {
                Ok(()) => Ok(Share::Descriptor(OwnedFd::from_raw_fd(fd))),
                Err(error) => export((&raw mut fabric).cast(), CU_MEM_HANDLE_TYPE_FABRIC)
                    .map(|()| Share::Fabric(fabric))
                    .map_err(|_| match error {
                        DeviceError::Call { code: CUDA_ERROR_INVALID_VALUE, .. } => {
                            DeviceError::invalid(NOT_SHAREABLE)
                        }
                        error => error,
                    }),
            };
            self.release_physical(handle).and(share)
        }
    }

    /// An ordinary allocation of another context is out of reach of kernels in this one.
    fn context_access(&self, address: usize) -> Result<Access> {
        let mut seen: CUdeviceptr = 0;
        let (answer, attribute_id) = ((&raw mut seen).cast(), CU_POINTER_ATTRIBUTE_DEVICE_POINTER);
        // SAFETY: this attribute is a `CUdeviceptr`; the address is only looked up.
        let result =
            unsafe { call!(self.cuPointerGetAttribute(answer, attribute_id, address as _)) };
        let reachable = succeeded(result, &[CUDA_ERROR_INVALID_VALUE])?;
        Ok(if reachable { Access::ReadWrite } else { Access::None })
    }
}

fn location(ordinal: u32) -> CUmemLocation {
    CUmemLocation { type_: CU_MEM_LOCATION_TYPE_DEVICE, id: ordinal as c_int }
}

fn access_flags(access: Access) -> CUmemAccess_flags {
    match access {
        Access::None => CU_MEM_ACCESS_FLAGS_PROT_NONE,
        Access::Read => CU_MEM_ACCESS_FLAGS_PROT_READ,
        Access::ReadWrite => CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    }
}
