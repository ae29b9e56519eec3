//! Finding runtimes and devices, telling memory apart, and ordinary buffers.

use slingrail::vmm::{Allocator, Stream};
use slingrail::{Device, DeviceBuffer, DeviceError, Memory, Runtime};

use crate::private::twin;
use crate::rig::{self, MIB, Native, Outcome, Simulator, assert_holds, assert_refused, pattern};

rig::tests![
    devices_have_distinct_pci_addresses,
    an_unknown_ordinal_is_refused,
    the_pointer_names_its_device,
    host_memory_is_on_no_device,
    managed_memory_is_refused,
    a_buffer_keeps_its_bytes,
    a_copy_out_of_bounds_is_refused,
    an_empty_buffer_takes_no_memory,
    running_out_of_memory_is_named,
    a_stream_copies_between_buffers,
    asking_about_host_memory_loads_no_runtime,
    the_probe_names_the_release,
    rocm_5_is_refused_by_name,
    host_memory_stays_usable_beside_rocm_5,
    ordinals_follow_the_visible_devices,
    a_runtime_without_devices_offers_none,
];

fn devices_have_distinct_pci_addresses() -> Outcome {
    let runtime = rig::gpu()?.runtime();
    let mut devices = Device::all()?;
    devices.retain(|device| device.runtime() == runtime);
    assert_eq!(devices.len(), runtime.probe()?.devices as usize);
    for (index, device) in devices.iter().enumerate() {
        assert_eq!(*device, Device::new(runtime, index as u32)?);
        let id = device.pci_bus_id();
        let shape = id.replace(|digit| matches!(digit, '0'..='9' | 'a'..='f'), "x");
        assert_eq!(shape, "xxxx:xx:xx.x");
        assert!(devices[..index].iter().all(|seen| seen.pci_bus_id() != id));
    }
    Ok(())
}

fn an_unknown_ordinal_is_refused() -> Outcome {
    let runtime = rig::gpu()?.runtime();
    let count = runtime.probe()?.devices;
    for ordinal in [count, u32::MAX] {
        let expected = DeviceError::NoSuchDevice { runtime, ordinal, count };
        assert_eq!(Device::new(runtime, ordinal), Err(expected));
    }
    Ok(())
}

fn the_pointer_names_its_device() -> Outcome {
    rig::gpu()?;
    for device in Device::all()? {
        let plain = DeviceBuffer::new(&device, MIB)?;
        let mapped = Allocator::new(&device)?.allocate(MIB)?;
        for base in [plain.address(), mapped.address()] {
            for offset in [0, 4097, MIB - 1] {
                assert_eq!(Device::of(base + offset)?.as_ref(), Some(&device));
            }
        }
    }
    Ok(())
}

fn host_memory_is_on_no_device() -> Outcome {
    let device = twin(&rig::gpu()?);
    let host = vec![0u8; MIB];
    let address = host.as_ptr() as usize;
    assert_eq!(Device::of(0)?, None);
    assert_eq!(Device::of(address)?, None);
    // SAFETY: the vector outlives the pin.
    let _pinned = unsafe { device.pin(address, MIB) }?;
    assert_eq!(Device::of(address)?, None);
    Ok(())
}

fn managed_memory_is_refused() -> Outcome {
    let device = rig::gpu()?;
    Native::of(device.runtime()).with_managed(&device, |address| {
        assert_eq!(Device::of(address), Err(DeviceError::Managed { address }));
        assert_refused(twin(&device).chunks(address, 1), "managed memory");
    });
    Ok(())
}

fn a_buffer_keeps_its_bytes() -> Outcome {
    let buffer = DeviceBuffer::new(&rig::gpu()?, MIB + 3)?;
    let mut expected = pattern(1, MIB + 3);
    buffer.write(0, &expected)?;
    buffer.write(4095, b"odd")?;
    expected[4095..4098].copy_from_slice(b"odd");
    assert_holds!(buffer, 0, &expected);
    Ok(())
}

fn a_copy_out_of_bounds_is_refused() -> Outcome {
    let buffer = DeviceBuffer::new(&rig::gpu()?, 16)?;
    buffer.write(0, &[7; 16])?;
    for offset in [9, 17, usize::MAX] {
        assert_refused(buffer.write(offset, &[0; 8]), "do not fit");
        assert_refused(buffer.read(offset, &mut [0; 8]), "do not fit");
    }
    assert_holds!(buffer, 0, &[7; 16]);
    Ok(())
}

fn an_empty_buffer_takes_no_memory() -> Outcome {
    let buffer = DeviceBuffer::new(&rig::gpu()?, 0)?;
    assert_eq!((buffer.address(), buffer.size()), (0, 0));
    Ok(buffer.write(0, &[])?)
}

fn running_out_of_memory_is_named() -> Outcome {
    let device = rig::gpu()?;
    assert_refused(DeviceBuffer::new(&device, 1 << 42), "out of memory");
    assert_refused(Allocator::new(&device)?.allocate(1 << 42), "out of memory");
    Ok(())
}

fn a_stream_copies_between_buffers() -> Outcome {
    let device = rig::gpu()?;
    let (to, from) = (DeviceBuffer::new(&device, 64)?, DeviceBuffer::new(&device, 64)?);
    from.write(0, &pattern(2, 64))?;
    let stream = Stream::new(&device)?;
    // SAFETY: the buffers outlive the wait.
    unsafe {
        stream.copy(to.address() + 1, from.address(), 63)?;
        let past_the_end = stream.copy(to.address() + 1, from.address(), 64 * MIB);
        assert_refused(past_the_end, "past the end");
    }
    stream.synchronize()?;
    assert_holds!(to, 1, &pattern(2, 63));
    Ok(())
}

fn asking_about_host_memory_loads_no_runtime() -> Outcome {
    rig::in_child(&[], || {
        let host = [0u8; 8];
        assert_eq!(Device::of(host.as_ptr() as usize)?, None);
        assert!(!crate::device::Runtime::ALL.into_iter().any(crate::device::Runtime::is_loaded));
        Ok(())
    })
}

fn the_probe_names_the_release() -> Outcome {
    let release = Simulator::find()?.release();
    let info = Runtime::Hip.probe()?;
    assert_eq!(info.version, if release == 6 { "6.4" } else { "7.1" });
    assert!(info.library.ends_with(format!("libamdhip64.so.{release}")));
    assert_eq!((info.devices, info.dmabuf), (8, true));
    Ok(())
}

fn on_rocm_5(body: impl FnOnce() -> Outcome) -> Outcome {
    Simulator::find()?;
    let libraries = std::env::var("SIM_ROCM_DIR")? + "/../5";
    let variables =
        [("SIM_ROCM_VERSION", "5"), ("LD_LIBRARY_PATH", &libraries), ("ROCM_PATH", &libraries)];
    rig::in_child(&variables, body)
}

fn rocm_5_is_refused_by_name() -> Outcome {
    on_rocm_5(|| {
        let words = "is ROCm 5, which is not supported; use ROCm 6 or 7";
        assert_refused(Runtime::Hip.probe(), words);
        assert_refused(Device::new(Runtime::Hip, 0), words);
        // Its "device" is the "host" of later releases.
        let address = Native::of(Runtime::Hip).hip_malloc(64);
        assert_refused(Device::of(address), words);
        Ok(())
    })
}

fn host_memory_stays_usable_beside_rocm_5() -> Outcome {
    on_rocm_5(|| {
        let (native, host) = (Native::of(Runtime::Hip), [0u8; 8]);
        assert_eq!(Device::of(host.as_ptr() as usize)?, None);
        assert_eq!(native.hip_last_error(), 0);
        Ok(())
    })
}

fn ordinals_follow_the_visible_devices() -> Outcome {
    let simulator = Simulator::find()?;
    rig::in_child(&[("HIP_VISIBLE_DEVICES", "7,2")], || {
        assert_eq!(simulator.device(0).pci_bus_id(), "0000:de:00.0");
        assert_eq!(simulator.device(1).pci_bus_id(), "0000:c9:00.0");
        assert_refused(Device::new(Runtime::Hip, 2), "this process sees 2");
        Ok(())
    })
}

fn a_runtime_without_devices_offers_none() -> Outcome {
    let simulator = Simulator::find()?;
    rig::in_child(&[("HIP_VISIBLE_DEVICES", "-1")], || {
        let host = [0u8; 8];
        assert_eq!(Runtime::Hip.probe()?.devices, 0);
        assert_eq!(Device::of(host.as_ptr() as usize)?, None);
        assert_eq!(simulator.0.hip_last_error(), 0);
        Ok(())
    })
}
