//! libfabric, loaded at run time so that one binary uses whichever release a site provides.
//!
//! Only a few functions are exported symbols; the rest are reached through each object's tables.

#[allow(
    dead_code,
    non_camel_case_types,
    non_upper_case_globals,
    unsafe_op_in_unsafe_fn,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]
#[rustfmt::skip]
mod bindings;
#[cfg(test)]
mod layout_tests;

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

pub(crate) use bindings::*;

use super::fork;
use super::signals::keeping_signal_handlers;

/// Added in libfabric 1.20, and so absent from the generated bindings.
pub(crate) const FI_MR_DMABUF: u64 = 1 << 40;

/// Added in libfabric 1.20, and so absent from the generated bindings.
#[repr(C)]
#[allow(non_camel_case_types)]
pub(crate) struct fi_mr_dmabuf {
    pub fd: c_int,
    pub offset: u64,
    pub len: usize,
    pub base_addr: *mut c_void,
}

/// Traffic classes: enumerators of no named type, which the generator leaves out.
pub(crate) const FI_TC_BEST_EFFORT: u32 = 0x200;
pub(crate) const FI_TC_LOW_LATENCY: u32 = 0x201;
pub(crate) const FI_TC_DEDICATED_ACCESS: u32 = 0x202;
pub(crate) const FI_TC_BULK_DATA: u32 = 0x203;

/// Internal to libfabric, and the same bit from 1.17 to 2.6.
pub(crate) const OFI_MR_NOCACHE: u64 = 1 << 60;

/// A record that we allocate, with zeroed room for the fields that later releases append.
#[repr(C)]
#[derive(Default)]
pub(crate) struct Padded<T> {
    pub record: T,
    room: [u64; 16],
}

pub(crate) const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

const OLDEST: u32 = version(1, 17);
/// The newest interface that we are written against. Later releases emulate it.
const NEWEST: u32 = version(1, 20);

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const fi_info,
    *mut *mut fi_info,
) -> c_int;

static LOADED: OnceLock<Result<Libfabric, String>> = OnceLock::new();

/// Skips libfabric's destructor in a forked child, where it would tear down the parent's resources.
/// The destructor also calls the GPU runtime, whose locks may be held by threads that the child
/// lacks.
extern "C" fn skip_destructors_if_inherited() {
    if let Some(Ok(loaded)) = LOADED.get()
        && loaded.generation != fork::generation()
    {
        super::loaded::skip_destructors(loaded.getinfo as *const _);
    }
}

pub(crate) struct Libfabric {
    pub release: u32,
    pub getinfo: GetInfo,
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub fabric:
        unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    pub strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    /// Optional, so that a release too old to have it is still refused for its age.
    pub tostr_r:
        Option<unsafe extern "C" fn(*mut c_char, usize, *const c_void, c_int) -> *mut c_char>,
    generation: u64,
    _library: libloading::Library,
}

impl Libfabric {
    /// The process's libfabric, or why there is none.
    pub fn get() -> Result<&'static Self, &'static str> {
        fork::delayed(|| LOADED.get_or_init(Self::load)).as_ref().map_err(String::as_str)
    }

    pub fn api_version(&self) -> u32 {
        self.release.min(NEWEST)
    }

    fn load() -> Result<Self, String> {
        // Some providers' libraries install signal handlers as they load.
        let loaded = keeping_signal_handlers(Self::open).map_err(|error| error.to_string())?;
        if loaded.release < OLDEST {
            let (major, minor) = (loaded.release >> 16, loaded.release & 0xffff);
            return Err(format!("the one found is release {major}.{minor}"));
        }
        super::process::at_exit(skip_destructors_if_inherited);
        Ok(loaded)
    }

    fn open() -> Result<Self, libloading::Error> {
        // SAFETY: the signatures are libfabric's. Lookup by name gives each symbol's newest
        // version, whose records begin as ours do, and the library allocates those records itself.
        unsafe {
            let library = libloading::Library::new("libfabric.so.1")?;
            Ok(Self {
                release: library.get::<unsafe extern "C" fn() -> u32>(b"fi_version")?(),
                getinfo: *library.get(b"fi_getinfo")?,
                dupinfo: *library.get(b"fi_dupinfo")?,
                freeinfo: *library.get(b"fi_freeinfo")?,
                fabric: *library.get(b"fi_fabric")?,
                strerror: *library.get(b"fi_strerror")?,
                tostr_r: library.get(b"fi_tostr_r").ok().map(|function| *function),
                generation: fork::generation(),
                _library: library,
            })
        }
    }
}
