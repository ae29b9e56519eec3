//! What lies under a range that someone else has mapped.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::sync::Arc;

use slingrail::vmm::{Allocation, Mapping, Reservation, Stream};
use slingrail::{Device, DeviceBuffer, Memory};

use crate::device::{Access, Chunk, DeviceError};
use crate::private::twin;
use crate::rig::{self, MIB, Outcome, Simulator, Stop, assert_holds, assert_refused, pattern};

rig::tests![
    an_ordinary_allocation_is_one_chunk,
    a_range_entered_mid_chunk_gives_whole_chunks,
    chunks_may_differ_in_size,
    a_range_may_span_adjacent_reservations,
    a_copy_is_split_between_reservations,
    a_hole_is_named,
    a_missing_grant_is_named,
    memory_of_another_device_is_refused,
    a_range_that_wraps_is_refused,
    a_range_may_have_4096_chunks,
    a_dmabuf_covers_its_chunk,
    vmm_memory_is_exported_from_rocm_7_on,
];

fn mapped(base: usize, len: usize) -> Chunk {
    let vmm = true;
    Chunk { base, len, vmm }
}

fn five_chunks() -> Outcome<(Mapping, usize)> {
    let (device, granule) = rig::vmm_gpu()?;
    let reservation = Reservation::new(&device, 6 * granule)?;
    Ok((reservation.map(0, &rig::slices::<5>(&device))?, granule))
}

/// Two mappings of one granule that touch, each in a reservation of its own.
fn neighbours(device: &Device, granule: usize) -> Outcome<[Mapping; 2]> {
    let reserve = |_| Reservation::new(device, 32 * MIB);
    let mut all = (0..64).map(reserve).collect::<Result<Vec<_>, _>>()?;
    all.sort_by_key(Reservation::address);
    let touch = |pair: &&[Reservation]| pair[0].address() + pair[0].size() == pair[1].address();
    let Some([low, high]) = all.windows(2).find(touch) else {
        return Err(Stop::skip("this runtime leaves gaps between reservations"));
    };
    Ok([
        low.map(low.size() - granule, &rig::slices::<1>(device))?,
        high.map(0, &rig::slices::<1>(device))?,
    ])
}

fn an_ordinary_allocation_is_one_chunk() -> Outcome {
    let device = rig::gpu()?;
    let buffer = DeviceBuffer::new(&device, 4 * MIB)?;
    let (base, len, vmm) = (buffer.address(), buffer.size(), false);
    let found = twin(&device).chunks(base + 5, MIB)?;
    assert_eq!(found, [Chunk { base, len, vmm }]);
    assert_eq!(twin(&device).chunks(base, 0)?, []);
    Ok(())
}

fn a_range_entered_mid_chunk_gives_whole_chunks() -> Outcome {
    let (mapping, granule) = five_chunks()?;
    let (device, base) = (twin(mapping.device()), mapping.address());
    let all = [0, 1, 2, 3, 4].map(|index| mapped(base + index * granule, granule));
    assert_eq!(device.chunks(base + granule / 2, 4 * granule)?, all);
    assert_eq!(device.chunks(base + granule, 2 * granule)?, all[1..3]);
    assert_eq!(device.chunks(base + 3 * granule - 1, 2)?, all[2..4]);
    Ok(())
}

fn chunks_may_differ_in_size() -> Outcome {
    let (device, granule) = rig::vmm_gpu()?;
    let slice = |granules| Allocation::new(&device, granules * granule).map(Arc::new);
    let mapping = Reservation::new(&device, 4 * granule)?.map(0, &[slice(1)?, slice(3)?])?;
    let base = mapping.address();
    let expected = [mapped(base, granule), mapped(base + granule, 3 * granule)];
    assert_eq!(twin(&device).chunks(base, mapping.size())?, expected);
    Ok(())
}

fn a_range_may_span_adjacent_reservations() -> Outcome {
    let (device, granule) = rig::vmm_gpu()?;
    let pair = neighbours(&device, granule)?;
    let expected = pair.each_ref().map(|one| mapped(one.address(), granule));
    assert_eq!(twin(&device).chunks(pair[1].address() - 1, 2)?, expected);
    Ok(())
}

fn a_copy_is_split_between_reservations() -> Outcome {
    let (device, granule) = rig::vmm_gpu()?;
    let [low, high] = neighbours(&device, granule)?;
    let (plain, bytes) = (DeviceBuffer::new(&device, 600)?, pattern(3, 300));
    plain.write(0, &bytes)?;
    let (stream, across) = (Stream::new(&device)?, high.address() - 100);
    // SAFETY: all the memory outlives the wait.
    unsafe {
        stream.copy(across, plain.address(), 300)?;
        stream.copy(plain.address() + 300, across, 300)?;
    }
    stream.synchronize()?;
    assert_holds!(low, granule - 100, &bytes[..100]);
    assert_holds!(high, 0, &bytes[100..]);
    assert_holds!(plain, 300, &bytes);
    Ok(())
}

fn a_hole_is_named() -> Outcome {
    let (mapping, granule) = five_chunks()?;
    let (device, base) = (twin(mapping.device()), mapping.address());
    let hole = |address| {
        let device = device.clone();
        Err(DeviceError::Unmapped { device, address })
    };
    let (middle, end) = (base + 2 * granule, base + 5 * granule);
    assert_eq!(device.chunks(base, 5 * granule + 1), hole(end));
    // SAFETY: nothing uses the slice.
    device.enter(|driver| unsafe { driver.unmap(middle, granule) })?;
    assert_eq!(device.chunks(base + 1, 4 * granule), hole(middle));
    Ok(())
}

fn a_missing_grant_is_named() -> Outcome {
    let (mapping, granule) = five_chunks()?;
    let (device, base) = (twin(mapping.device()), mapping.address());
    let address = base + granule;
    for access in [Access::Read, Access::None] {
        let grant = [(device.ordinal(), access)];
        // SAFETY: nothing uses the slice.
        device.enter(|driver| unsafe { driver.set_access(address, granule, &grant) })?;
        let (refusal, device) = (device.chunks(base, 3 * granule), device.clone());
        let expected = Err(DeviceError::NoAccess { device, address });
        assert_eq!(refusal, expected, "{access:?}");
        assert_eq!(Device::of(address)?.as_ref(), Some(mapping.device()));
    }
    Ok(())
}

fn memory_of_another_device_is_refused() -> Outcome {
    let (first, second) = rig::two_gpus()?;
    let buffer = DeviceBuffer::new(&second, 64)?;
    assert_refused(twin(&first).chunks(buffer.address(), 1), "another device");
    Ok(())
}

fn a_range_that_wraps_is_refused() -> Outcome {
    assert_refused(twin(&rig::gpu()?).chunks(8, usize::MAX), "overflow");
    Ok(())
}

fn a_range_may_have_4096_chunks() -> Outcome {
    let (device, granule) = rig::vmm_gpu()?;
    // One allocation, mapped again and again, keeps this within a small GPU.
    let [slice] = rig::slices(&device);
    let mapping = Reservation::new(&device, 4096 * granule)?.map(0, &vec![slice; 4096])?;
    let chunks = twin(&device).chunks(mapping.address(), mapping.size())?;
    assert_eq!(chunks.len(), 4096);
    let last = mapping.address() + 4095 * granule;
    assert_eq!(chunks[4095], mapped(last, granule));
    Ok(())
}

/// The size of the export of the chunk at `address`, less the offset.
fn exported_bytes(device: &Device, address: usize) -> Outcome<Option<u64>> {
    let device = twin(device);
    let Some(dmabuf) = device.export_dmabuf(&device.chunks(address, 1)?[0])? else {
        return Ok(None);
    };
    let size = File::from(dmabuf.fd).seek(SeekFrom::End(0))?;
    Ok(Some(size - dmabuf.offset))
}

fn a_dmabuf_covers_its_chunk() -> Outcome {
    let device = rig::gpu()?;
    let buffer = DeviceBuffer::new(&device, 4 * MIB)?;
    let exported = exported_bytes(&device, buffer.address() + MIB)?;
    if exported.is_none() && !device.runtime().probe()?.dmabuf {
        return Err(Stop::skip("this GPU's driver exports no dma-bufs"));
    }
    assert!(exported >= Some(4 * MIB as u64), "{exported:?}");
    Ok(())
}

fn vmm_memory_is_exported_from_rocm_7_on() -> Outcome {
    let release = Simulator::find()?.release();
    let (mapping, granule) = five_chunks()?;
    let exported = exported_bytes(mapping.device(), mapping.address() + granule + 9)?;
    assert_eq!(exported, (release >= 7).then_some(granule as u64));
    // Closing the first export must not spoil the second.
    assert_eq!(exported_bytes(mapping.device(), mapping.address() + granule)?, exported);
    Ok(())
}
