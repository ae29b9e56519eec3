//! The controls of `tests/sim/cxi/sim_cxi.h`, for this process, and a few calls of the simulated HIP.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;

use libloading::Library;
use slingrail::Device;
use slingrail::vmm::Stream;

pub const ALL: c_int = -1;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counters {
    pub rma_bytes_out: u64,
    pub rma_bytes_in: u64,
    pub rma_ops_out: u64,
    pub rma_ops_in: u64,
    pub message_bytes_out: u64,
    pub message_bytes_in: u64,
    pub live_mrs: u64,
    pub endpoints: u64,
    pub list_entries: u64,
    pub rules_broken: u64,
}

fn load(path: &str) -> Library {
    // SAFETY: both simulators may be loaded at any time.
    unsafe { Library::new(path) }.unwrap()
}

static CXI: LazyLock<Library> = LazyLock::new(|| load(&std::env::var("SIM_CXI_LIBRARY").unwrap()));
static HIP: LazyLock<Library> = LazyLock::new(|| {
    let directory = std::env::var("SIM_ROCM_DIR").unwrap();
    let names = [7, 6].map(|major| format!("{directory}/libamdhip64.so.{major}"));
    load(names.iter().find(|name| std::fs::exists(name).unwrap()).unwrap())
});

/// Calls a control of cxi. `T` is the type of its last parameter.
fn control<T>(name: &str, nic: c_int, value: T) {
    // SAFETY: each control takes a process, a NIC and one more value.
    let status = unsafe {
        let function = CXI.get::<unsafe extern "C" fn(c_int, c_int, T) -> c_int>(name.as_bytes());
        function.unwrap()(std::process::id() as c_int, nic, value)
    };
    assert_eq!(status, 0, "{name}");
}

pub fn counters(nic: c_int) -> Counters {
    let mut counters = Counters::default();
    control("sim_cxi_read_counters", nic, &raw mut counters);
    counters
}

/// One counter of each NIC that is up.
pub fn by_nic(field: fn(Counters) -> u64) -> [u64; 4] {
    [0, 1, 2, 3].map(|nic| field(counters(nic)))
}

/// By how much `work` raises one counter of each NIC.
pub fn rise(field: fn(Counters) -> u64, work: impl FnOnce()) -> [u64; 4] {
    let before = by_nic(field);
    work();
    let after = by_nic(field);
    std::array::from_fn(|nic| after[nic] - before[nic])
}

pub fn own_figure(name: &CStr) -> i64 {
    type Figure = unsafe extern "C" fn(*const c_char) -> i64;
    // SAFETY: that is the function's type.
    unsafe { CXI.get::<Figure>(b"sim_cxi_own_figure").unwrap()(name.as_ptr()) }
}

pub fn set_link(nic: c_int, up: bool) {
    control("sim_cxi_set_link", nic, c_int::from(up));
}

pub fn set_eagain(nic: c_int, on: bool) {
    control("sim_cxi_set_eagain", nic, c_int::from(on));
}

pub fn set_rate(nic: c_int, bytes_per_second: usize) {
    control("sim_cxi_set_rate", nic, bytes_per_second as u64);
}

pub fn fail_rma(count: u64) {
    control("sim_cxi_fail_rma", ALL, count);
}

/// Ends the next operations or messages with one of the NIC's return codes.
pub fn fail_transmits(count: u64, code: c_int, is_delivered: bool) {
    type Fail = unsafe extern "C" fn(c_int, c_int, u64, c_int, c_int) -> c_int;
    let process = std::process::id() as c_int;
    // SAFETY: that is the function's type.
    let status = unsafe {
        CXI.get::<Fail>(b"sim_cxi_fail_transmits").unwrap()(
            process,
            ALL,
            count,
            code,
            is_delivered.into(),
        )
    };
    assert_eq!(status, 0);
}

pub fn lose_acks(count: u64) {
    control("sim_cxi_lose_acks", ALL, count);
}

/// Takes from GPU 0 its access to a VMM chunk.
pub fn revoke_grant(address: usize, len: usize) {
    type SetAccess = unsafe extern "C" fn(*mut c_void, usize, *const [c_int; 3], usize) -> c_int;
    let (on_a_device, ordinal, no_access) = (1, 0, 0);
    let grant = [on_a_device, ordinal, no_access];
    // SAFETY: that is the function's type, and the grant is a `hipMemAccessDesc`.
    let status =
        unsafe { HIP.get::<SetAccess>(b"hipMemSetAccess").unwrap()(address as _, len, &grant, 1) };
    assert_eq!(status, 0);
}

/// Calls a function of the simulated HIP.
macro_rules! hip {
    ($name:ident($($argument:expr => $kind:ty),*) -> $result:ty) => {
        // SAFETY: that is the function's type, and its pointers are valid.
        unsafe {
            let name = stringify!($name).as_bytes();
            HIP.get::<unsafe extern "C" fn($($kind),*) -> $result>(name).unwrap()($($argument),*)
        }
    };
}

pub fn rocm_counter(name: &CStr) -> u64 {
    hip!(sim_rocm_counter(name.as_ptr() => *const c_char) -> u64)
}

/// Memory that is never freed.
pub fn managed_memory(size: usize) -> usize {
    let mut address = 0;
    hip!(hipMallocManaged(&raw mut address => *mut usize, size => usize, 1 => c_int) -> c_int);
    address
}

/// The same, whatever release of ROCm this is.
pub fn device_memory(size: usize) -> usize {
    let mut address = 0;
    hip!(hipMalloc(&raw mut address => *mut usize, size => usize) -> c_int);
    address
}

pub fn disown(address: usize) {
    hip!(sim_rocm_disown(address => usize) -> ());
}

pub fn cut_link(one: c_int, other: c_int) {
    hip!(sim_rocm_set_peer_reachable(one => c_int, other => c_int, 0 => c_int) -> ());
}

pub fn fail_next(call: &CStr) {
    hip!(sim_rocm_fail_call(call.as_ptr() => *const c_char, 1 => u64, 719 => c_int) -> ());
}

/// Calls of that function wait, until `None` is given.
pub fn hold_call(call: Option<&CStr>) {
    let name = call.map_or(std::ptr::null(), CStr::as_ptr);
    hip!(sim_rocm_hold_call(name => *const c_char) -> ());
}

/// Lends `work` the GPU memory itself, past every cache.
fn as_a_nic<T>(address: usize, len: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
    let alias = hip!(sim_rocm_dma_map(address => usize, len => usize) -> *mut u8);
    assert!(!alias.is_null());
    // SAFETY: the alias has that length until it is unmapped.
    let result = work(unsafe { std::slice::from_raw_parts_mut(alias, len) });
    hip!(sim_rocm_dma_unmap(alias => *mut u8, len => usize) -> ());
    result
}

pub fn write_as_a_nic(address: usize, bytes: &[u8]) {
    as_a_nic(address, bytes.len(), |memory| memory.copy_from_slice(bytes));
}

pub fn read_as_a_nic(address: usize, len: usize) -> Vec<u8> {
    as_a_nic(address, len, |memory| memory.to_vec())
}

/// Queues a copy as an application would.
pub fn copy_without_a_fence(stream: &Stream, to: usize, from: usize, len: usize) {
    let (any_kind, stream) = (4, stream.as_raw());
    let status = hip!(hipMemcpyAsync(
        to => usize, from => usize, len => usize, any_kind => c_int, stream => *mut c_void
    ) -> c_int);
    assert_eq!(status, 0);
}

/// Has a GPU read the memory, and leaves that in its cache.
pub fn load_into_cache(device: &Device, address: usize, len: usize) {
    // A copy to memory that is not pinned has ended when the call returns.
    let (stream, mut bytes) = (Stream::new(device).unwrap(), vec![0u8; len]);
    copy_without_a_fence(&stream, bytes.as_mut_ptr() as usize, address, len);
}

/// While held, no stream starts any work.
pub fn hold_streams(held: bool) {
    hip!(sim_rocm_hold_streams(held.into() => c_int) -> ());
}

/// Stands for a model's long kernel, until it is dropped.
pub struct BusyStream(pub Stream);

impl BusyStream {
    /// `scratch` is two bytes of the device's memory.
    pub fn new(device: &Device, scratch: usize) -> Self {
        Self::on(Stream::new(device).unwrap(), scratch)
    }

    /// The same on the null stream of the thread's current device.
    pub fn null(device: &Device, scratch: usize) -> Self {
        // SAFETY: the null stream lasts for good.
        Self::on(unsafe { Stream::from_raw(device, std::ptr::null_mut()) }, scratch)
    }

    fn on(stream: Stream, scratch: usize) -> Self {
        hip!(sim_rocm_hold_stream(stream.as_raw() => *mut c_void, 1 => c_int) -> ());
        // SAFETY: the caller keeps the scratch bytes for longer than this.
        unsafe { stream.copy(scratch, scratch + 1, 1) }.unwrap();
        Self(stream)
    }
}

impl Drop for BusyStream {
    fn drop(&mut self) {
        hip!(sim_rocm_hold_stream(self.0.as_raw() => *mut c_void, 0 => c_int) -> ());
        self.0.synchronize().unwrap();
    }
}
