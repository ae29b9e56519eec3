//! Layers 1 and 2: allocations, reservations, mappings and remapping.

use std::sync::Arc;

use slingrail::vmm::{Access, Allocation, Mapping, Reservation};
use slingrail::{Device, DeviceError, Memory};

use crate::rig::{self, Outcome, Simulator, assert_holds, assert_refused, pattern};

rig::tests![
    an_allocation_is_rounded_up,
    the_raw_handle_is_the_allocation,
    sizes_that_cannot_be_are_refused,
    reservations_are_rounded_and_distinct,
    one_allocation_is_mapped,
    several_allocations_are_mapped_end_to_end,
    one_allocation_is_mapped_twice,
    a_drop_unmaps,
    a_mapping_keeps_its_reservation_and_allocations,
    an_allocation_of_another_device_is_refused,
    a_bad_layout_is_refused,
    a_reservation_has_one_mapping_at_a_time,
    only_reachable_peers_get_access,
    the_access_of_a_peer_can_be_set,
    the_owner_keeps_its_access,
    a_remap_keeps_untouched_slices,
    a_remap_shows_the_new_pages,
    a_remap_grows_and_shrinks,
    a_remap_with_other_sizes_is_granted,
    a_remap_calls_the_runtime_only_for_changes,
    a_refused_remap_changes_nothing,
    a_failed_remap_leaves_nothing_mapped,
    a_map_that_only_claims_success_is_an_error,
];

fn map(device: &Device, slices: &[Arc<Allocation>]) -> Outcome<Mapping> {
    let room = 8 * slices[0].size();
    Ok(Reservation::new(device, room)?.map(0, slices)?)
}

fn an_allocation_is_rounded_up() -> Outcome {
    let (device, granule) = rig::vmm_gpu()?;
    for (asked, granules) in [(1, 1), (granule, 1), (granule + 1, 2)] {
        let allocation = Allocation::new(&device, asked)?;
        assert_eq!(allocation.size(), granules * granule);
        assert_eq!(allocation.device(), &device);
    }
    Ok(())
}

fn the_raw_handle_is_the_allocation() -> Outcome {
    let (device, granule) = rig::vmm_gpu()?;
    let [owned, other] = rig::slices(&device);
    let raw = owned.as_raw();
    map(&device, std::slice::from_ref(&owned))?.write(0, b"owned")?;
    let view = map(&device, &[other])?;
    let (private, address) = (crate::private::twin(&device), view.address());
    let grant = [(device.ordinal(), crate::device::Access::ReadWrite)];
    // SAFETY: nothing uses the view meanwhile, and `owned` outlives it.
    private.enter(|driver| unsafe {
        driver.unmap(address, granule)?;
        driver.map(address, granule, raw)?;
        driver.set_access(address, granule, &grant)
    })?;
    assert_holds!(view, 0, b"owned");
    Ok(())
}

fn sizes_that_cannot_be_are_refused() -> Outcome {
    let device = rig::gpu()?;
    for (size, words) in [(0, "at least one byte"), (usize::MAX, "can be addressed")] {
        assert_refused(Allocation::new(&device, size), words);
        assert_refused(Reservation::new(&device, size), words);
    }
    Ok(())
}

fn reservations_are_rounded_and_distinct() -> Outcome {
    let (device, granule) = rig::vmm_gpu()?;
    let first = Reservation::new(&device, granule + 1)?;
    let second = Reservation::new(&device, granule + 1)?;
    for reservation in [&first, &second] {
        assert_eq!(reservation.size(), 2 * granule);
        assert!(reservation.address() != 0 && reservation.address() % granule == 0);
    }
    assert!(first.address().abs_diff(second.address()) >= 2 * granule);
    Ok(())
}

fn one_allocation_is_mapped() -> Outcome {
    let (device, granule) = rig::vmm_gpu()?;
    let reservation = Reservation::new(&device, 3 * granule)?;
    let mapping = reservation.map(granule, &rig::slices::<1>(&device))?;
    assert_eq!(mapping.address(), reservation.address() + granule);
    assert_eq!(mapping.size(), granule);
    assert_eq!(mapping.access(&device)?, Access::ReadWrite);
    mapping.write(0, &pattern(1, granule))?;
    assert_holds!(mapping, 0, &pattern(1, granule));
    Ok(())
}

fn several_allocations_are_mapped_end_to_end() -> Outcome {
    let (device, granule) = rig::vmm_gpu()?;
    let (slices, bytes) = (rig::slices::<3>(&device), pattern(2, 3 * granule));
    let mapping = map(&device, &slices)?;
    mapping.write(0, &bytes)?;
    assert_holds!(mapping, granule - 5, &bytes[granule - 5..]);
    assert_holds!(map(&device, &slices[2..])?, 0, &bytes[2 * granule..]);
    Ok(())
}

fn one_allocation_is_mapped_twice() -> Outcome {
    let (device, granule) = rig::vmm_gpu()?;
    let [slice] = rig::slices(&device);
    let ring = map(&device, &[slice.clone(), slice])?;
    ring.write(7, b"wraps")?;
    assert_holds!(ring, granule + 7, b"wraps");
    Ok(())
}

fn a_drop_unmaps() -> Outcome {
    let (device, granule) = rig::vmm_gpu()?;
    let (reservation, slices) = (Reservation::new(&device, granule)?, rig::slices::<1>(&device));
    reservation.map(0, &slices)?.write(0, b"kept")?;
    let under = crate::private::twin(&device).chunks(reservation.address(), 1);
    assert_refused(under, "has a hole");
    assert_eq!(Arc::strong_count(&slices[0]), 1);
    assert_holds!(reservation.map(0, &slices)?, 0, b"kept");
    Ok(())
}

fn a_mapping_keeps_its_reservation_and_allocations() -> Outcome {
    let device = rig::gpu()?;
    let slices = rig::slices::<1>(&device);
    let slice = Arc::downgrade(&slices[0]);
    let mapping = Arc::new(map(&device, &slices)?);
    mapping.write(0, b"in flight")?;
    let registered = mapping.clone();
    drop((mapping, slices));
    assert_holds!(registered, 0, b"in flight");
    drop(registered);
    assert!(slice.upgrade().is_none());
    Ok(())
}

fn an_allocation_of_another_device_is_refused() -> Outcome {
    let (first, second) = rig::two_gpus()?;
    let refusal = Reservation::new(&first, 1)?.map(0, &rig::slices::<1>(&second));
    assert_refused(refusal, &format!("slice 0 is on {second}"));
    Ok(())
}

fn a_bad_layout_is_refused() -> Outcome {
    let (device, granule) = rig::vmm_gpu()?;
    let reservation = Reservation::new(&device, 2 * granule)?;
    let slices = rig::slices::<2>(&device);
    assert_refused(reservation.map(1, &slices), "must be a multiple");
    assert_refused(reservation.map(3 * granule, &slices), "bytes reserved");
    assert_refused(reservation.map(granule, &slices), "slice 1 ends past");
    assert_eq!(reservation.map(0, &slices)?.size(), 2 * granule);
    Ok(())
}

fn a_reservation_has_one_mapping_at_a_time() -> Outcome {
    let device = rig::gpu()?;
    let (reservation, slices) = (Reservation::new(&device, 1)?, rig::slices::<1>(&device));
    let mapping = reservation.map(0, &slices)?;
    mapping.write(0, b"first")?;
    for _ in 0..2 {
        assert_refused(reservation.map(0, &slices), "already has a mapping");
    }
    assert_holds!(mapping, 0, b"first");
    Ok(())
}

fn only_reachable_peers_get_access() -> Outcome {
    let simulator = Simulator::find()?;
    simulator.set_reachable(0, 1, false);
    let [owner, device, peer] = [0, 1, 2].map(|ordinal| simulator.device(ordinal));
    let mut mapping = map(&owner, &rig::slices::<1>(&owner))?;
    assert_eq!(mapping.access(&peer)?, Access::ReadWrite);
    assert_eq!(mapping.access(&device)?, Access::None);
    let refusal = mapping.set_access(&device, Access::Read);
    assert_eq!(refusal, Err(DeviceError::NotPeers { device, owner }));
    Ok(())
}

fn the_access_of_a_peer_can_be_set() -> Outcome {
    let (owner, peer) = rig::two_gpus()?;
    if !peer.can_reach(&owner)? {
        return Err(rig::Stop::skip("needs two GPUs that are peers"));
    }
    let mut mapping = map(&owner, &rig::slices::<2>(&owner))?;
    for access in [Access::Read, Access::None, Access::ReadWrite] {
        mapping.set_access(&peer, access)?;
        assert_eq!(mapping.access(&peer)?, access);
        mapping.remap(&rig::slices::<2>(&owner))?;
        assert_eq!(mapping.access(&peer)?, access);
    }
    Ok(())
}

fn the_owner_keeps_its_access() -> Outcome {
    let device = rig::gpu()?;
    let mut mapping = map(&device, &rig::slices::<1>(&device))?;
    assert_refused(mapping.set_access(&device, Access::Read), "keeps its access");
    assert_eq!(mapping.access(&device)?, Access::ReadWrite);
    Ok(())
}

fn a_remap_keeps_untouched_slices() -> Outcome {
    let (device, granule) = rig::vmm_gpu()?;
    let ([first, old, last, new], bytes) = (rig::slices(&device), pattern(3, 3 * granule));
    let mut mapping = map(&device, &[first.clone(), old, last.clone()])?;
    mapping.write(0, &bytes)?;
    mapping.remap(&[first, new, last])?;
    assert_holds!(mapping, 0, &bytes[..granule]);
    assert_holds!(mapping, 2 * granule, &bytes[2 * granule..]);
    Ok(())
}

fn a_remap_shows_the_new_pages() -> Outcome {
    let (device, granule) = rig::vmm_gpu()?;
    let [first, old, new] = rig::slices(&device);
    map(&device, std::slice::from_ref(&new))?.write(0, b"new")?;
    let mut mapping = map(&device, &[first.clone(), old.clone()])?;
    mapping.write(granule, b"old")?;
    let address = mapping.address();
    mapping.remap(&[first, new.clone()])?;
    assert_eq!(mapping.address(), address);
    assert_holds!(mapping, granule, b"new");
    mapping.remap(&[new, old])?;
    assert_holds!(mapping, 0, b"new");
    assert_holds!(mapping, granule, b"old");
    Ok(())
}

fn a_remap_grows_and_shrinks() -> Outcome {
    let (device, granule) = rig::vmm_gpu()?;
    let slices = rig::slices::<3>(&device);
    let mut mapping = map(&device, &slices[..1])?;
    mapping.write(0, b"head")?;
    for count in [3, 2, 0, 1] {
        mapping.remap(&slices[..count])?;
        assert_eq!(mapping.size(), count * granule);
        assert_refused(mapping.write(count * granule, b"x"), "do not fit");
        if count > 0 {
            mapping.write(count * granule - 4, b"tail")?;
            assert_holds!(mapping, 0, b"head");
        }
    }
    Ok(())
}

/// HIP would refuse a grant for the changed slice alone.
fn a_remap_with_other_sizes_is_granted() -> Outcome {
    let (device, granule) = rig::vmm_gpu()?;
    let large = Arc::new(Allocation::new(&device, 2 * granule)?);
    let [old, new] = rig::slices(&device);
    let mut mapping = map(&device, &[large.clone(), old])?;
    mapping.remap(&[large, new])?;
    mapping.write(2 * granule, b"granted")?;
    assert_holds!(mapping, 2 * granule, b"granted");
    Ok(())
}

fn a_remap_calls_the_runtime_only_for_changes() -> Outcome {
    let simulator = Simulator::find()?;
    let device = simulator.device(0);
    let mut slices = rig::slices::<5>(&device);
    let mut mapping = map(&device, &slices)?;
    let unchanged = simulator.counting(["hip_calls"], || mapping.remap(&slices))?;
    assert_eq!(unchanged, [0]);
    [slices[1], slices[4]] = rig::slices(&device);
    let calls = ["hipMemUnmap", "hipMemMap", "hipMemSetAccess"];
    let changed = simulator.counting(calls, || mapping.remap(&slices))?;
    assert_eq!(changed, [2, 2, 1]);
    Ok(())
}

fn a_refused_remap_changes_nothing() -> Outcome {
    let device = rig::gpu()?;
    let mut mapping = Reservation::new(&device, 1)?.map(0, &rig::slices::<1>(&device))?;
    mapping.write(0, b"kept")?;
    assert_refused(mapping.remap(&rig::slices::<2>(&device)), "reserve more");
    assert_holds!(mapping, 0, b"kept");
    Ok(())
}

fn a_failed_remap_leaves_nothing_mapped() -> Outcome {
    let simulator = Simulator::find()?;
    let (device, before) = (simulator.device(0), simulator.count("live_mappings"));
    let [kept, old, new] = rig::slices(&device);
    let mut mapping = map(&device, &[kept.clone(), old.clone()])?;
    mapping.write(0, b"kept")?;
    for call in [c"hipMemUnmap", c"hipMemMap", c"hipMemSetAccess"] {
        simulator.fail(Some(call), 1, Simulator::UNKNOWN);
        assert_refused(mapping.remap(&[kept.clone(), new.clone()]), call.to_str()?);
        assert_eq!(mapping.size(), 0);
        assert_eq!(simulator.count("live_mappings"), before);
        mapping.remap(&[kept.clone(), old.clone()])?;
        assert_holds!(mapping, 0, b"kept");
    }
    Ok(())
}

fn a_map_that_only_claims_success_is_an_error() -> Outcome {
    let simulator = Simulator::find()?;
    let device = simulator.device(0);
    let mut mapping = map(&device, &rig::slices::<1>(&device))?;
    let slices = rig::slices::<2>(&device);
    simulator.fail(Some(c"hipMemMap"), 2, 0);
    assert_refused(mapping.remap(&slices), "hipMemSetAccess");
    mapping.remap(&slices)?;
    mapping.write(slices[0].size(), b"there")?;
    assert_holds!(mapping, slices[0].size(), b"there");
    Ok(())
}
