//! The functions that `shim.cpp` calls. Each turns pointers into references and lets no panic out.
//!
//! # Safety
//!
//! The shim passes live buffers, and NIXL passes back only the pointers that these functions gave
//! it, each until the call that frees it. The references in the signatures say just that.

use std::ffi::{c_char, c_void};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Poll;

use super::backend::{Backend, CDescriptor, Result};
use super::status::{Rejection, Status};
use super::{host, log};
use crate::sys::logging;
use crate::{Operation, Region, RemoteRegion, Transfer, settings};

#[repr(C)]
struct CSlice<'a, T> {
    data: *const T,
    len: usize,
    lifetime: PhantomData<&'a T>,
}

type CBytes<'a> = CSlice<'a, u8>;

impl<'a, T> CSlice<'a, T> {
    fn of(items: &'a [T]) -> Self {
        Self { data: items.as_ptr(), len: items.len(), lifetime: PhantomData }
    }

    fn get(&self) -> &'a [T] {
        // SAFETY: the shim passes a string's or a vector's own pointer and length.
        if self.len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.data, self.len) } }
    }
}

#[repr(C)]
struct CPair<'a>(CBytes<'a>, CBytes<'a>);

type Sink = extern "C" fn(*mut c_void, CPair) -> bool;

/// An out-parameter for a new object's pointer. Its previous content may be garbage.
type Out<'a, T> = &'a mut MaybeUninit<Box<T>>;

fn pass_to_sink(context: *mut c_void, sink: Sink, first: &[u8], second: &[u8]) -> Result<()> {
    let is_taken = sink(context, CPair(CSlice::of(first), CSlice::of(second)));
    is_taken.then_some(()).ok_or_else(|| Rejection(Status::Backend, "out of memory".into()))
}

fn write_out<T>(out: Out<T>, value: T) {
    out.write(Box::new(value));
}

/// Logs a failure, since NIXL passes on only the status.
#[inline]
fn guard_status(action: &str, work: impl FnOnce() -> Result<Status>) -> Status {
    let panicked = |_| {
        Err(Rejection(
            Status::Backend,
            "slingrail has a bug; please report the message above".into(),
        ))
    };
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked).unwrap_or_else(
        |Rejection(status, reason)| {
            logging::error!("{action}: {reason}");
            status
        },
    )
}

#[inline]
fn guard(action: &str, work: impl FnOnce() -> Result<()>) -> Status {
    guard_status(action, || work().map(|()| Status::Success))
}

fn free<T>(action: &str, object: Option<Box<T>>) -> Status {
    guard(action, || {
        drop(object);
        Ok(())
    })
}

fn status_of(poll: Poll<crate::Result<()>>) -> Result<Status> {
    match poll {
        Poll::Pending => Ok(Status::InProgress),
        Poll::Ready(result) => Ok(result.map(|()| Status::Success)?),
    }
}

fn prepared(request: Option<&Transfer>) -> Result<&Transfer> {
    request.ok_or_else(|| {
        Rejection(Status::InvalidParameter, "the request has not been prepared".into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nixl_plugin_init() -> *const c_void {
    unsafe extern "C" {
        safe fn slingrail_plugin_record() -> *const c_void;
    }
    let _ = catch_unwind(log::start);
    slingrail_plugin_record()
}

#[unsafe(no_mangle)]
extern "C" fn nixl_plugin_fini() {}

#[unsafe(no_mangle)]
extern "C" fn slingrail_plugin_name() -> *const c_char {
    host::backend_name().as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn slingrail_plugin_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn slingrail_default_options(context: *mut c_void, sink: Sink) -> Status {
    let each = |setting: &settings::Setting| {
        pass_to_sink(context, sink, setting.name.as_bytes(), setting.default.as_bytes())
    };
    guard("cannot list the settings", || settings::TABLE.iter().try_for_each(each))
}

#[unsafe(no_mangle)]
extern "C" fn slingrail_create(
    agent: CBytes,
    parameters: CSlice<CPair>,
    progress_thread: bool,
    out: Out<Backend>,
) -> Status {
    guard("cannot create the backend", || {
        let parameters: Vec<_> =
            parameters.get().iter().map(|CPair(name, value)| (name.get(), value.get())).collect();
        Backend::new(agent.get(), &parameters, progress_thread)
            .map(|backend| write_out(out, backend))
    })
}

#[unsafe(no_mangle)]
extern "C" fn slingrail_refuse_layout() -> Status {
    let reason = "this NIXL lays its records out in a way that slingrail does not know; use NIXL 1.0 to 1.5, or a newer slingrail";
    guard("cannot create the backend", || Err(Rejection(Status::NotSupported, reason.into())))
}

#[unsafe(no_mangle)]
extern "C" fn slingrail_destroy(backend: Option<Box<Backend>>) {
    free("cannot close the backend", backend);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn slingrail_register(
    backend: &Backend,
    address: usize,
    len: usize,
    device: u64,
    memory: i32,
    out: &mut MaybeUninit<*const Region>,
) -> Status {
    guard("cannot register memory", || match memory {
        // SAFETY: NIXL's users promise that memory stays while it is registered.
        0 | 1 => unsafe { backend.register(address, len, device, memory == 1) }
            .map(|region| _ = out.write(Arc::into_raw(region))),
        _ => Err(Rejection(Status::NotSupported, "only DRAM and VRAM can be registered".into())),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn slingrail_deregister(backend: &Backend, region: *const Region) -> Status {
    guard("cannot deregister memory", || {
        if !region.is_null() {
            // SAFETY: `region` came from `slingrail_register`, and NIXL returns each one once.
            backend.deregister(unsafe { Arc::from_raw(region) });
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn slingrail_export_region(region: &Region, context: *mut c_void, sink: Sink) -> Status {
    guard("cannot export a region", || pass_to_sink(context, sink, &region.metadata(), &[]))
}

#[unsafe(no_mangle)]
extern "C" fn slingrail_export_engine(
    backend: &Backend,
    context: *mut c_void,
    sink: Sink,
) -> Status {
    guard("cannot export the metadata", || pass_to_sink(context, sink, &backend.metadata(), &[]))
}

#[unsafe(no_mangle)]
extern "C" fn slingrail_add_peer(backend: &Backend, agent: CBytes, metadata: CBytes) -> Status {
    guard("cannot load an agent", || backend.add_peer(agent.get(), metadata.get()))
}

#[unsafe(no_mangle)]
extern "C" fn slingrail_connect(backend: &Backend, agent: CBytes) -> Status {
    guard("cannot connect", || backend.peer(agent.get()).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn slingrail_remove_peer(backend: &Backend, agent: CBytes) -> Status {
    guard("cannot remove an agent", || {
        backend.remove_peer(agent.get());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn slingrail_load_region(
    backend: &Backend,
    agent: CBytes,
    metadata: CBytes,
    out: Out<RemoteRegion>,
) -> Status {
    guard("cannot load an agent's region", || {
        Ok(backend
            .peer(agent.get())?
            .load_region(metadata.get())
            .map(|region| write_out(out, region))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn slingrail_load_own_region(
    backend: &Backend,
    region: &Region,
    out: Out<RemoteRegion>,
) -> Status {
    guard("cannot register memory", || {
        backend.load_own_region(region).map(|region| write_out(out, region))
    })
}

#[unsafe(no_mangle)]
extern "C" fn slingrail_unload_region(region: Option<Box<RemoteRegion>>) -> Status {
    free("cannot unload a region", region)
}

#[unsafe(no_mangle)]
extern "C" fn slingrail_prepare(
    backend: &Backend,
    operation: i32,
    local: CSlice<CDescriptor<Region>>,
    remote: CSlice<CDescriptor<RemoteRegion>>,
    agent: CBytes,
    out: Out<Transfer>,
) -> Status {
    guard("cannot prepare a transfer", || {
        let operation = match operation {
            0 => Operation::Read,
            1 => Operation::Write,
            _ => {
                return Err(Rejection(
                    Status::InvalidParameter,
                    format!("there is no operation {operation}"),
                ));
            }
        };
        backend
            .prepare(operation, local.get(), remote.get(), agent.get())
            .map(|transfer| write_out(out, transfer))
    })
}

#[unsafe(no_mangle)]
extern "C" fn slingrail_post(request: Option<&Transfer>, notification: Option<&CBytes>) -> Status {
    guard_status("cannot post a transfer", || {
        let transfer = prepared(request)?;
        transfer.post(notification.map(CSlice::get))?;
        status_of(transfer.status())
    })
}

#[unsafe(no_mangle)]
extern "C" fn slingrail_check(request: Option<&Transfer>) -> Status {
    guard_status("a transfer failed", || status_of(prepared(request)?.poll()))
}

#[unsafe(no_mangle)]
extern "C" fn slingrail_release(request: Option<Box<Transfer>>) -> Status {
    free("cannot release a transfer", request)
}

#[unsafe(no_mangle)]
extern "C" fn slingrail_estimate(
    request: Option<&Transfer>,
    duration: &mut i64,
    margin: &mut i64,
) -> Status {
    guard("cannot estimate a transfer", || {
        let estimate = prepared(request)?.estimate();
        [*duration, *margin] = [estimate.duration, estimate.margin]
            .map(|time| time.as_nanos().div_ceil(1000).try_into().unwrap_or(i64::MAX));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn slingrail_notify(backend: &Backend, agent: CBytes, message: CBytes) -> Status {
    guard("cannot send a notification", || Ok(backend.peer(agent.get())?.notify(message.get())?))
}

#[unsafe(no_mangle)]
extern "C" fn slingrail_collect(backend: &Backend, context: *mut c_void, sink: Sink) -> Status {
    let each = |found: &crate::Notification| {
        pass_to_sink(context, sink, found.sender.as_bytes(), &found.message)
    };
    guard("cannot collect notifications", || {
        backend.engine.notifications().iter().try_for_each(each)
    })
}
