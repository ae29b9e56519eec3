//! The calls that an application makes for itself, straight into the runtime.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use slingrail::vmm::Stream;
use slingrail::{Device, Runtime};

use crate::sys::library::Library;
use crate::sys::{cuda, hip};

/// Calls the C function `$name` of a `Native`. Each use states the types of the vendor's header.
macro_rules! c_call {
    ($native:expr, $name:expr, ($($argument:expr => $type:ty),*) -> $result:ty) => {{
        let function = $native.library.function::<unsafe extern "C" fn($($type),*) -> $result>($name);
        function.expect($name)($($argument),*)
    }};
}
pub(super) use c_call;

pub struct Native {
    runtime: Runtime,
    pub(super) library: Library,
}

impl Native {
    pub fn of(runtime: Runtime) -> Self {
        let library = match runtime {
            Runtime::Hip => hip::open(),
            Runtime::Cuda => cuda::open(),
        };
        let library = library.expect("the runtime is installed");
        Self { runtime, library }
    }

    fn pick(&self, hip: &'static str, cuda: &'static str) -> &'static str {
        match self.runtime {
            Runtime::Hip => hip,
            Runtime::Cuda => cuda,
        }
    }

    /// The thread's current device on HIP, and its current context on CUDA.
    pub fn current(&self) -> usize {
        let (mut current, name) = (0, self.pick("hipGetDevice", "cuCtxGetCurrent"));
        // SAFETY: both write at most a pointer's width.
        let status = unsafe { c_call!(self, name, (&mut current => *mut usize) -> c_int) };
        assert_eq!(status, 0);
        current
    }

    pub fn capture_mode(&self) -> c_int {
        let name =
            self.pick("hipThreadExchangeStreamCaptureMode", "cuThreadExchangeStreamCaptureMode");
        let exchange = |mut mode| {
            // SAFETY: the call reads and writes the local.
            let status = unsafe { c_call!(self, name, (&mut mode => *mut c_int) -> c_int) };
            assert_eq!(status, 0);
            mode
        };
        let mode = exchange(0);
        exchange(mode);
        mode
    }

    pub fn hip_set_device(&self, ordinal: c_int) -> c_int {
        // SAFETY: the call takes no pointer.
        unsafe { c_call!(self, "hipSetDevice", (ordinal => c_int) -> c_int) }
    }

    pub fn hip_malloc(&self, size: usize) -> usize {
        let mut address = 0;
        // SAFETY: the call writes only the local.
        let status = unsafe {
            c_call!(self, "hipMalloc", (&mut address => *mut usize, size => usize) -> c_int)
        };
        assert_eq!(status, 0);
        address
    }

    /// Reads and clears it.
    pub fn hip_last_error(&self) -> c_int {
        // SAFETY: the call takes nothing.
        unsafe { c_call!(self, "hipGetLastError", () -> c_int) }
    }

    /// Runs `work` with the address of a page of managed memory.
    pub fn with_managed<T>(&self, device: &Device, work: impl FnOnce(usize) -> T) -> T {
        let device = crate::private::twin(device);
        let (mut address, name) = (0, self.pick("hipMallocManaged", "cuMemAllocManaged"));
        // SAFETY: the call writes only the local.
        let status = device.enter(|_| unsafe {
            Ok(c_call!(self, name, (&mut address => *mut usize, 4096 => usize, 1 => c_uint) -> c_int))
        });
        assert_eq!(status, Ok(0));
        let result = work(address);
        // SAFETY: the memory is ours.
        let freed = device.enter(|driver| unsafe { driver.free(address) });
        assert_eq!(freed, Ok(()));
        result
    }
}

/// Blocks a stream, as a long kernel would, until released or dropped.
pub struct StreamBlocker(Sender<()>);

impl StreamBlocker {
    /// A test that waits for the stream by mistake fails after this long, and does not hang.
    const LIMIT: Duration = Duration::from_secs(15);
    /// Long enough for another thread to reach its wait, as a rule. The tests hold either way.
    pub const MOMENT: Duration = Duration::from_millis(50);

    pub fn on(stream: &Stream) -> Self {
        type HostFunction = extern "C" fn(*mut c_void);
        extern "C" fn wait(receiver: *mut c_void) {
            // SAFETY: this is the box made below, and the function runs once.
            let receiver = unsafe { Box::from_raw(receiver.cast::<Receiver<()>>()) };
            receiver.recv_timeout(StreamBlocker::LIMIT).ok();
        }
        let (sender, receiver) = channel::<()>();
        let native = Native::of(stream.device().runtime());
        let name = native.pick("hipLaunchHostFunc", "cuLaunchHostFunc");
        let data = Box::into_raw(Box::new(receiver)).cast();
        // SAFETY: the stream is live, and `wait` takes over the box.
        let status = unsafe {
            c_call!(native, name, (stream.as_raw() => *mut c_void, wait => HostFunction, data => *mut c_void) -> c_int)
        };
        assert_eq!(status, 0);
        Self(sender)
    }

    /// Fails if something waited for the stream until the blocker timed out.
    #[track_caller]
    pub fn release(self) {
        assert!(self.0.send(()).is_ok(), "a call waited for the stream");
    }

    /// Runs `work`, which may wait for the stream, while another thread unblocks the stream.
    pub fn release_during<T>(self, work: impl FnOnce() -> T) -> T {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(Self::MOMENT);
                self.release();
            });
            work()
        })
    }
}
