//! Layer 3: the one-step allocator.

use slingrail::vmm::{Access, Allocation, Allocator, Reservation};
use slingrail::{DeviceError, Memory};

use crate::private::twin;
use crate::rig::{self, MIB, Outcome, Simulator, assert_holds, assert_refused, pattern};

rig::tests![
    a_buffer_is_mapped_until_its_drop,
    an_empty_buffer_takes_no_memory,
    bytes_make_a_round_trip,
    the_granularity_is_the_runtimes,
    only_reachable_peers_get_access,
    a_device_without_vmm_is_named,
];

fn a_buffer_is_mapped_until_its_drop() -> Outcome {
    let (device, granule) = rig::vmm_gpu()?;
    let buffer = Allocator::new(&device)?.allocate(granule + 1)?;
    assert_eq!((buffer.size(), buffer.device()), (granule + 1, &device));
    assert_eq!(buffer.allocation().unwrap().size(), 2 * granule);
    assert_eq!(buffer.access(&device)?, Access::ReadWrite);
    let (private, address) = (twin(&device), buffer.address());
    assert_eq!(private.chunks(address, granule + 1)?.len(), 1);
    drop(buffer);
    assert_refused(private.chunks(address, 1), "no memory");
    Ok(())
}

fn an_empty_buffer_takes_no_memory() -> Outcome {
    let buffer = Allocator::new(&rig::gpu()?)?.allocate(0)?;
    assert_eq!((buffer.address(), buffer.size()), (0, 0));
    assert!(buffer.allocation().is_none());
    Ok(())
}

fn bytes_make_a_round_trip() -> Outcome {
    let buffer = Allocator::new(&rig::gpu()?)?.allocate(3 * MIB + 1)?;
    let bytes = pattern(1, 3 * MIB + 1);
    buffer.write(0, &bytes)?;
    assert_holds!(buffer, 0, &bytes);
    assert_refused(buffer.write(1, &bytes), "do not fit");
    Ok(())
}

fn the_granularity_is_the_runtimes() -> Outcome {
    let simulator = Simulator::find()?;
    let granule = Allocator::new(&simulator.device(0))?.granularity();
    assert_eq!(granule, if simulator.release() == 6 { 4096 } else { 2 * MIB });
    Ok(())
}

fn only_reachable_peers_get_access() -> Outcome {
    let simulator = Simulator::find()?;
    simulator.set_reachable(0, 1, false);
    let buffer = Allocator::new(&simulator.device(1))?.allocate(1)?;
    assert_eq!(buffer.access(&simulator.device(0))?, Access::None);
    for ordinal in 1..8 {
        assert_eq!(buffer.access(&simulator.device(ordinal))?, Access::ReadWrite);
    }
    Ok(())
}

fn a_device_without_vmm_is_named() -> Outcome {
    let simulator = Simulator::find()?;
    simulator.set_vmm_supported(false);
    let device = simulator.device(0);
    let refusals = [
        Allocator::new(&device).err(),
        Allocation::new(&device, 1).err(),
        Reservation::new(&device, 1).err(),
    ];
    let ordinary = slingrail::DeviceBuffer::new(&device, 64)?;
    assert!(!twin(&device).chunks(ordinary.address(), 64)?[0].vmm);
    let expected = Some(DeviceError::NoVmm { device });
    assert_eq!(refusals, [(); 3].map(|()| expected.clone()));
    Ok(())
}
