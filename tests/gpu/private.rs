//! A second copy of the crate's device layer, to reach the calls that only the engine may make.
//!
//! The including crate's root must import `device` and `sys`.
#![allow(dead_code, unused_imports, unused_macros, reason = "only a part is used")]

#[path = "../../src/device/mod.rs"]
pub mod device;

#[path = "../../src/sys"]
pub mod sys {
    pub mod affinity;
    pub mod cache;
    pub mod checked_copy;
    pub mod critical;
    pub mod cuda;
    pub mod files;
    pub mod fork;
    pub mod hip;
    pub mod library;
    pub mod loaded;
    pub mod logging;
    pub mod openmp;
    pub mod pages;
    pub mod process;
    pub mod racy;
    pub mod scatter;
    pub mod signals;
    pub mod soname;
    pub mod sync;
    pub mod threads;
    pub mod transpose;
}

/// The same GPU, as this copy knows it.
pub fn twin(public: &slingrail::Device) -> device::Device {
    let runtime = match public.runtime() {
        slingrail::Runtime::Hip => device::Runtime::Hip,
        slingrail::Runtime::Cuda => device::Runtime::Cuda,
    };
    device::Device::new(runtime, public.ordinal()).expect("the device exists")
}

/// The copier's two directions, for host memory. The caller promises what [`device::Copier::start`] asks.
impl device::Copier {
    pub unsafe fn gather(&mut self, pieces: &[device::Extent], host: *mut u8) -> Started {
        // SAFETY: the caller's promise.
        unsafe { self.start(device::Packing::Gather, device::Packed::Host(host as _), pieces) }
    }

    pub unsafe fn scatter(&mut self, host: *const u8, pieces: &[device::Extent]) -> Started {
        // SAFETY: the caller's promise.
        unsafe { self.start(device::Packing::Scatter, device::Packed::Host(host as _), pieces) }
    }
}

type Started = device::Result<device::Ticket>;
