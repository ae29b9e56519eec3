//! Each call into the runtime fails in turn.

use std::any::Any;
use std::collections::BTreeSet;
use std::ffi::CString;
use std::sync::Arc;

use slingrail::vmm::{Access, Allocation, Allocator, Budget, Cutoff, Pool, Reservation};
use slingrail::vmm::{Stream, Window};
use slingrail::{Device, DeviceBuffer, Memory};

use crate::copier::TIME_LIMIT;
use crate::device::{Copier, Extent};
use crate::private::twin;
use crate::rig::{self, Outcome, Simulator, Stop};

rig::tests![
    a_buffer_leaks_nothing,
    a_copier_leaks_nothing,
    a_remap_leaks_nothing,
    an_allocator_leaks_nothing,
    a_pool_leaks_nothing,
    a_window_leaks_nothing,
    a_failed_release_is_survived,
];

/// What a scenario has made. It is dropped, newest first, once calls succeed again: an object whose
/// release the runtime refuses cannot but stay.
#[derive(Default)]
struct Made(Vec<Box<dyn Any>>);

impl Made {
    fn keep<T: 'static>(&mut self, object: T) -> &mut T {
        self.0.push(Box::new(object));
        self.0.last_mut().unwrap().downcast_mut().unwrap()
    }
}

impl Drop for Made {
    fn drop(&mut self) {
        while self.0.pop().is_some() {}
    }
}

/// Failures that an operation outlasts: it restores the thread's state, or has a slower way.
const TOLERATED: [&str; 4] = [
    "hipSetDevice",
    "hipThreadExchangeStreamCaptureMode",
    "hipModuleLoadData",
    "hipHostGetDevicePointer",
];

/// Runs `scenario` once for each call that it makes, with that call failing. It must reach `calls`.
fn fail_each_call(calls: &[&str], scenario: fn(&Device, &mut Made) -> Outcome) -> Outcome {
    // An event whose release fails stays for good, so this gets a process of its own.
    let simulator = Simulator::find()?;
    rig::in_child(&[], || fail_each_call_here(&simulator, calls, scenario))
}

fn fail_each_call_here(
    simulator: &Simulator,
    calls: &[&str],
    scenario: fn(&Device, &mut Made) -> Outcome,
) -> Outcome {
    let (device, native) = (simulator.device(1), &simulator.0);
    let (mut live, mut failed) = (simulator.count("live"), BTreeSet::new());
    scenario(&device, &mut Made::default())?;
    // How often a wait asks after its stream depends on timing, so counting alone can skip a call.
    let names = calls.iter().map(|&call| Some(CString::new(call).unwrap()));
    for name in names.chain([None]) {
        for nth in 1.. {
            assert_eq!(native.hip_set_device(4), 0);
            let mut made = Made::default();
            simulator.fail(name.as_deref(), nth, Simulator::UNKNOWN);
            let outcome = scenario(&device, &mut made);
            simulator.fail(None, 0, 0);
            drop(made);
            let Some(call) = simulator.failed_call() else {
                outcome?;
                break;
            };
            // A fence's event is the one object that is released while calls fail.
            live += u64::from(call == "hipEventDestroy");
            let context = format!("after failing call {nth}, {call}");
            match outcome {
                Err(Stop::Failed(message)) => {
                    assert!(message.contains(call), "{message} {context}")
                }
                _ => assert!(TOLERATED.contains(&call), "no error {context}"),
            }
            assert_eq!(simulator.count("live"), live, "a leak {context}");
            assert_eq!(native.hip_last_error(), 0, "a last error {context}");
            assert!(native.current() == 4 || call == "hipSetDevice", "{context}");
            failed.insert(call);
        }
    }
    assert_eq!((simulator.count("live"), native.hip_last_error()), (live, 0));
    let missed: Vec<_> = calls.iter().filter(|call| !failed.contains(*call)).collect();
    assert!(missed.is_empty(), "never failed: {missed:?}");
    Ok(())
}

fn a_buffer_leaks_nothing() -> Outcome {
    fail_each_call(&["hipMalloc", "hipMemGetAddressRange"], |device, made| {
        let buffer = made.keep(DeviceBuffer::new(device, 64)?);
        buffer.write(0, b"bytes")?;
        buffer.read(0, &mut [0; 5])?;
        let address = buffer.address();
        Device::of(address)?;
        let private = crate::device::Device::of(address)?.unwrap();
        private.export_dmabuf(&private.chunks(address, 64)?[0])?;
        Ok(())
    })
}

fn a_copier_leaks_nothing() -> Outcome {
    let calls = ["hipHostRegister", "hipHostMalloc", "hipModuleLaunchKernel"];
    fail_each_call(&calls, |device, made| {
        let address = made.keep(DeviceBuffer::new(device, 64)?).address();
        let private = crate::device::Device::of(address)?.unwrap();
        let host = made.keep([0u8; 64]).as_mut_ptr();
        let pieces: Vec<_> =
            (address..address + 8).map(|address| Extent { address, len: 1 }).collect();
        // SAFETY: the copier is dropped first, then the pin, then the memory.
        unsafe {
            made.keep(private.pin(host as usize, 64)?);
            let copier = made.keep(Copier::new(&private)?);
            copier.gather(&pieces, host)?;
            copier.scatter(host, &pieces)?;
            copier.gather(&pieces[..2], host)?;
            Ok(copier.wait(TIME_LIMIT)?)
        }
    })
}

fn a_remap_leaks_nothing() -> Outcome {
    let calls = ["hipMemCreate", "hipMemMap", "hipMemUnmap", "hipMemGetAccess"];
    fail_each_call(&calls, |device, made| {
        let mut slices = Vec::new();
        for _ in 0..4 {
            slices.push(made.keep(Arc::new(Allocation::new(device, 1)?)).clone());
        }
        let reservation = made.keep(Reservation::new(device, 3 * slices[0].size())?);
        let mapping = reservation.map(0, &slices[..3])?;
        let mapping = made.keep(mapping);
        mapping.remap(&[0, 3, 1].map(|index| slices[index].clone()))?;
        let peer = Device::new(device.runtime(), 0)?;
        mapping.set_access(&peer, Access::Read)?;
        mapping.access(&peer)?;
        Ok(())
    })
}

const ALLOCATION: [&str; 5] = [
    "hipMemGetAllocationGranularity",
    "hipMemCreate",
    "hipMemAddressReserve",
    "hipMemMap",
    "hipMemSetAccess",
];

fn an_allocator_leaks_nothing() -> Outcome {
    fail_each_call(&ALLOCATION, |device, made| {
        let buffer = made.keep(Allocator::new(device)?).allocate(1)?;
        Ok(made.keep(buffer).write(0, b"x")?)
    })
}

fn a_pool_leaks_nothing() -> Outcome {
    let calls = [&ALLOCATION[..], &["hipMemGetInfo", "hipStreamWriteValue64"]].concat();
    fail_each_call(&calls, |device, made| {
        let stream = made.keep(Stream::new(device)?).clone();
        let pool = made.keep(Pool::new(&stream, Budget::Fraction(0.5))?);
        let first = pool.allocate(1).inspect_err(|_| assert_eq!(pool.used(), 0))?;
        let second = pool.allocate(1)?;
        pool.free(first)?;
        pool.free(pool.allocate(1)?)?;
        Ok(pool.free(second)?)
    })
}

fn a_window_leaks_nothing() -> Outcome {
    fail_each_call(&["hipMemUnmap", "hipMemcpyAsync"], |device, made| {
        let stream = made.keep(Stream::new(device)?).clone();
        let allocator = made.keep(Allocator::new(device)?).clone();
        let mut buffers = Vec::new();
        for size in [1, 2, 1, 2] {
            buffers.push(made.keep(Arc::new(allocator.allocate(size)?)).clone());
        }
        let window = made.keep(Window::new(&stream, &[1, 2], Cutoff::Bytes(2))?);
        for pair in buffers.chunks(2) {
            window.bind(pair)?;
            window.write_back()?;
        }
        Ok(())
    })
}

fn a_failed_release_is_survived() -> Outcome {
    let simulator = Simulator::find()?;
    // These leak by their nature, so they get a process of their own.
    rig::in_child(&[], || {
        let device = simulator.device(1);
        for (call, objects_left) in [
            (c"hipFree", 1),
            (c"hipHostFree", 1),
            (c"hipStreamDestroy", 1),
            (c"hipModuleUnload", 1),
            (c"hipMemRelease", 1),
            (c"hipMemAddressFree", 1),
            (c"hipMemUnmap", 3),
        ] {
            let left = simulator.counting(["live"], || -> Outcome {
                let copier = Copier::new(&twin(&device))?;
                let buffer = Allocator::new(&device)?.allocate(1)?;
                let plain = DeviceBuffer::new(&device, 1)?;
                simulator.fail(Some(call), 1, Simulator::UNKNOWN);
                drop((copier, buffer, plain));
                Ok(())
            })?;
            assert_eq!(left, [objects_left], "{call:?}");
            assert_eq!(simulator.0.hip_last_error(), 0);
        }
        Ok(())
    })
}
