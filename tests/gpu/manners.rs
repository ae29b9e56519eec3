//! The thread's GPU state is left as it was found.

use std::sync::Arc;

use slingrail::vmm::{Allocator, Budget, Cutoff, Pool, Stream, Window};
use slingrail::{Device, DeviceBuffer, DeviceError, Memory};

use crate::device::{Copier, Extent};
use crate::private::twin;
use crate::rig::{self, Native, Outcome, Simulator};

rig::tests![
    the_current_device_and_capture_mode_are_kept,
    another_current_device_is_restored,
    an_unread_error_survives,
    a_capture_on_another_thread_survives,
    peer_access_can_be_enabled_twice,
    peer_access_needs_a_path,
];

/// Uses every layer, and makes calls that fail, both tolerated and reported.
fn use_everything(device: &Device) -> Outcome {
    let plain = DeviceBuffer::new(device, 4096)?;
    plain.write(0, b"bytes")?;
    assert_eq!(Device::of(plain.address())?.as_ref(), Some(device));
    assert_eq!(Device::of(0)?, None);
    assert!(DeviceBuffer::new(device, 1 << 42).is_err());

    let (private, address) = (twin(device), plain.address());
    private.export_dmabuf(&private.chunks(address, 1)?[0])?;
    let (mut copier, mut host) = (Copier::new(&private)?, [0; 8]);
    // SAFETY: the array is dropped later.
    let _pinned = unsafe { private.pin(host.as_ptr() as usize, host.len()) }?;
    // SAFETY: both ends outlive the copier's wait.
    unsafe { copier.gather(&[Extent { address, len: 1 }; 8], host.as_mut_ptr()) }?;
    copier.wait(crate::copier::TIME_LIMIT)?;
    assert_eq!(host, [b'b'; 8]);

    let stream = Stream::new(device)?;
    let pool = Pool::new(&stream, Budget::Fraction(0.1))?;
    pool.free(pool.allocate(1)?)?;
    let buffer = Arc::new(Allocator::new(device)?.allocate(1)?);
    Ok(Window::new(&stream, &[1], Cutoff::Off)?.bind(&[buffer])?)
}

fn the_current_device_and_capture_mode_are_kept() -> Outcome {
    let device = rig::gpu()?;
    let native = Native::of(device.runtime());
    let state = || (native.current(), native.capture_mode());
    let before = state();
    use_everything(&device)?;
    assert_eq!(state(), before);
    Ok(())
}

fn another_current_device_is_restored() -> Outcome {
    let simulator = Simulator::find()?;
    assert_eq!(simulator.0.hip_set_device(5), 0);
    use_everything(&simulator.device(2))?;
    assert_eq!(simulator.0.hip_last_error(), 0);
    assert_eq!(simulator.0.current(), 5);
    Ok(())
}

fn an_unread_error_survives() -> Outcome {
    let simulator = Simulator::find()?;
    let error = simulator.0.hip_set_device(99);
    assert_ne!(error, 0);
    assert_eq!(Device::all()?.len(), 8);
    slingrail::Runtime::Hip.probe()?;
    use_everything(&simulator.device(2))?;
    assert_eq!(simulator.0.hip_last_error(), error);
    Ok(())
}

fn a_capture_on_another_thread_survives() -> Outcome {
    let simulator = Simulator::find()?;
    simulator.set_capturing(true);
    let work = || use_everything(&simulator.device(0));
    assert_eq!(simulator.counting(["captures_invalidated"], work)?, [0]);
    Ok(())
}

fn peer_access_can_be_enabled_twice() -> Outcome {
    let (first, second) = rig::two_gpus()?;
    if !second.can_reach(&first)? {
        return Err(rig::Stop::skip("needs two GPUs that are peers"));
    }
    for device in [&second, &second, &first] {
        assert_eq!(device.enable_peer_access(&first), Ok(()));
    }
    Ok(())
}

fn peer_access_needs_a_path() -> Outcome {
    let simulator = Simulator::find()?;
    simulator.set_reachable(0, 1, false);
    let (device, owner) = (simulator.device(1), simulator.device(0));
    let refusal = device.enable_peer_access(&owner);
    assert_eq!(refusal, Err(DeviceError::NotPeers { device, owner }));
    Ok(())
}
