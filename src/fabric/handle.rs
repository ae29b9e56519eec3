//! What every libfabric object shares: closing, binding, and how failure is reported.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{self, NonNull};

use crate::sys::libfabric::{Libfabric, fid};
use crate::sys::{fork, logging, signals};

pub(crate) const NIC_IS_FULL: &str =
    "the NIC's limit on registrations is reached; use fewer and larger allocations or VMM chunks";

/// A libfabric call that failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{call} failed: {}", describe(*.code))]
pub(crate) struct FabricError {
    pub call: &'static str,
    /// A positive libfabric error code, which equals the `errno` where one exists.
    pub code: i32,
}

impl FabricError {
    pub fn is_busy(&self) -> bool {
        self.code == libc::EAGAIN
    }

    /// The message for a failed registration, with the likely cure.
    pub fn explain_registration(&self) -> String {
        let cure = match self.code {
            libc::ENOSYS => {
                "this libfabric was built without support for that GPU runtime, or cannot load it"
            }
            libc::ENOSPC => NIC_IS_FULL,
            libc::ENOMEM | libc::EPERM => {
                "the limit on locked memory may be reached; raise `ulimit -l`"
            }
            libc::EMFILE => "the limit on descriptors is reached; raise `ulimit -n`",
            _ => "the provider does not take this memory; FI_LOG_LEVEL=warn shows why",
        };
        format!("{self}: {cure}")
    }
}

pub(super) type Result<T> = std::result::Result<T, FabricError>;

pub(super) fn check(call: &'static str, status: isize) -> Result<usize> {
    usize::try_from(status).map_err(|_| FabricError { call, code: -status as i32 })
}

/// Wraps a control-path call, in which a provider may start threads or take a process-wide lock.
pub(super) fn control_path<T>(call: impl FnOnce() -> T) -> T {
    fork::delayed(|| signals::blocked(call))
}

pub(super) fn describe(code: i32) -> String {
    // SAFETY: `fi_strerror` gives a static string for any code.
    let known = Libfabric::get().map(|library| unsafe { text((library.strerror)(code)) });
    format!("{} ({code})", known.unwrap_or_default())
}

/// # Safety
///
/// `string` is null or ends in a NUL.
pub(super) unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}

/// An open libfabric object. Every such object begins with a `fid`.
pub(super) struct Handle<T>(NonNull<T>);

// SAFETY: every domain is opened with `FI_THREAD_SAFE`.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// # Safety
    ///
    /// On success `open` stores in its argument a new object that begins with a `fid`.
    pub unsafe fn open(
        call: &'static str,
        open: impl FnOnce(*mut *mut T) -> isize,
    ) -> Result<Self> {
        let mut object = ptr::null_mut();
        check(call, control_path(|| open(&mut object)))?;
        NonNull::new(object).map(Self).ok_or(FabricError { call, code: libc::EFAULT })
    }

    pub fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }

    pub fn fid(&self) -> *mut fid {
        self.raw().cast()
    }

    /// The caller keeps `other` open for as long as this object is.
    pub fn bind<U>(&self, call: &'static str, other: &Handle<U>, flags: u64) -> Result<()> {
        // SAFETY: both objects are open.
        let bind = || unsafe { call!((*self.fid()).ops, bind(self.fid(), other.fid(), flags)) };
        check(call, control_path(bind)).map(drop)
    }

    /// # Safety
    ///
    /// `argument` is what `command` takes.
    pub unsafe fn control(
        &self,
        call: &'static str,
        command: c_int,
        argument: *mut c_void,
    ) -> Result<()> {
        // SAFETY: the object is open, and the rest is the caller's promise.
        let run = || unsafe { call!((*self.fid()).ops, control(self.fid(), command, argument)) };
        check(call, control_path(run)).map(drop)
    }

    /// Closes an object and ignores failure: the provider may still hold it after a failed child open.
    pub fn abandon(self) {
        let this = std::mem::ManuallyDrop::new(self);
        // SAFETY: the object is open, and is not closed again.
        control_path(|| unsafe { call!((*this.fid()).ops, close(this.fid())) });
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and its children have closed, since they held it.
        let status = control_path(|| unsafe { call!((*self.fid()).ops, close(self.fid())) });
        if let Err(error) = check("fi_close", status) {
            logging::warn!("closing a {}: {error}", std::any::type_name::<T>());
        }
    }
}
