//! The controls of `tests/sim/rocm/sim_rocm.h`.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null;

use slingrail::vmm::Stream;
use slingrail::{Device, Runtime};

use super::native::c_call;
use super::{Native, Outcome, Stop};

pub struct Simulator(pub Native);

impl Simulator {
    pub const OUT_OF_MEMORY: c_int = 2;
    pub const ILLEGAL_ADDRESS: c_int = 700;
    pub const UNKNOWN: c_int = 999;

    pub fn find() -> Outcome<Self> {
        match std::env::var_os("SIM_ROCM_DIR") {
            Some(_) => Ok(Self(Native::of(Runtime::Hip))),
            None => Err(Stop::skip("needs scripts/with-sim rocm")),
        }
    }

    /// Its major number.
    pub fn release(&self) -> u32 {
        let release = std::env::var("SIM_ROCM_VERSION").expect("with-sim sets it");
        release.split('.').next().and_then(|major| major.parse().ok()).expect("with-sim checks it")
    }

    pub fn device(&self, ordinal: u32) -> Device {
        Device::new(Runtime::Hip, ordinal).expect("the simulator has 8 devices")
    }

    /// Runs a test, which must leave no object and no last error behind.
    pub(super) fn watch(&self, test: fn() -> Outcome) -> Outcome {
        self.fail(None, 0, 0);
        self.set_vmm_supported(true);
        self.set_capturing(false);
        self.set_reachable(0, 1, true);
        let before = self.count("live");
        test()?;
        assert_eq!(self.0.hip_last_error(), 0, "a last error was left");
        assert_eq!(self.count("live"), before, "something leaked");
        Ok(())
    }

    pub fn count(&self, counter: &str) -> u64 {
        let name = CString::new(counter).unwrap();
        // SAFETY: the name is a C string.
        unsafe { c_call!(self.0, "sim_rocm_counter", (name.as_ptr() => *const c_char) -> u64) }
    }

    /// By how much `work` raises each counter.
    pub fn counting<const N: usize, E>(
        &self,
        counters: [&str; N],
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<[u64; N], E> {
        let before = counters.map(|counter| self.count(counter));
        work()?;
        Ok(std::array::from_fn(|index| self.count(counters[index]) - before[index]))
    }

    /// Fails the `nth` call from now of one function, or of any. An `nth` of 0 disarms.
    pub fn fail(&self, function: Option<&CStr>, nth: u64, error: c_int) {
        let name = function.map_or(null(), CStr::as_ptr);
        // SAFETY: the name is null or a C string.
        unsafe {
            c_call!(self.0, "sim_rocm_fail_call", (name => *const c_char, nth => u64, error => c_int) -> ());
        }
    }

    pub fn failed_call(&self) -> Option<&'static str> {
        // SAFETY: the answer is null or a static C string.
        unsafe {
            let name = c_call!(self.0, "sim_rocm_failed_call", () -> *const c_char);
            (!name.is_null()).then(|| CStr::from_ptr(name).to_str().unwrap())
        }
    }

    pub fn set_reachable(&self, device: c_int, peer: c_int, reachable: bool) {
        // SAFETY: the call takes no pointer.
        unsafe {
            c_call!(self.0, "sim_rocm_set_peer_reachable", (device => c_int, peer => c_int, reachable.into() => c_int) -> ());
        }
    }

    pub fn set_vmm_supported(&self, supported: bool) {
        // SAFETY: the call takes no pointer.
        unsafe { c_call!(self.0, "sim_rocm_set_vmm_supported", (supported.into() => c_int) -> ()) }
    }

    pub fn set_capturing(&self, capturing: bool) {
        // SAFETY: the call takes no pointer.
        unsafe { c_call!(self.0, "sim_rocm_set_capturing", (capturing.into() => c_int) -> ()) }
    }

    pub fn set_stream_capturing(&self, stream: &Stream, capturing: bool) {
        // SAFETY: the stream is live.
        unsafe {
            c_call!(self.0, "sim_rocm_set_stream_capturing", (stream.as_raw() => *mut c_void, capturing.into() => c_int) -> ());
        }
    }

    pub fn hold_streams(&self, held: bool) {
        // SAFETY: the call takes no pointer.
        unsafe { c_call!(self.0, "sim_rocm_hold_streams", (held.into() => c_int) -> ()) }
    }
}
