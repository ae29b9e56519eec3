//! Each kind of memory on the simulated cxi, whose counters show the way that the bytes took.

use slingrail::Operation::{Read, Write};
use slingrail::vmm::Reservation;
use slingrail::{DeviceError, Engine, Error, Memory, Path};

use crate::rig::Kind::{Gpu, Host, Vmm};
use crate::rig::sim::{self, ALL};
use crate::rig::{
    self, Area, Buffer, GIB, KIB, MIB, Pair, Way, assert_refused, assert_same, collect, engine,
    pattern, scattered, single_threaded, vmm_chunk, warnings,
};

rig::tests![
    every_kind_of_memory_moves_by_rma,
    the_settings_for_rccl_do_no_harm {
        FI_CXI_RDZV_THRESHOLD = "0",
        FI_CXI_RDZV_GET_MIN = "0",
        FI_CXI_RX_MATCH_MODE = "hybrid",
        FI_CXI_DEFAULT_TX_SIZE = "2048"
    },
    a_short_transmit_queue_is_enough { FI_CXI_DEFAULT_TX_SIZE = "16", SIM_CXI_RELEASE = "1.22" },
    small_pieces_are_packed,
    small_pieces_between_gpus_never_touch_the_host,
    gpu_path_direct_packs_nothing,
    a_target_with_one_thread_is_read_and_written,
    refused_vmm_memory_is_staged { SIM_CXI_REFUSE_VMM = "1" },
    refused_vmm_memory_is_an_error_when_staging_is_forbidden { SIM_CXI_REFUSE_VMM = "1" },
    a_range_may_start_and_end_inside_its_memory,
    inner_ranges_are_right_with_the_cache_off {
        FI_MR_CACHE_MAX_COUNT = "0",
        FI_HMEM_ROCR_USE_DMABUF = "1"
    },
    remapped_memory_is_reached_anew,
    a_region_may_have_8192_chunks,
    the_gpu_memory_that_a_nic_packs_into_is_uncached_where_it_can_be,
    too_many_chunks_name_the_limit { SIM_CXI_LIST_ENTRIES = "1000" },
    holes_and_missing_grants_leak_nothing,
    a_region_over_4_gib_is_one_registration,
];

/// The reads with which the registration of a VMM region of one chunk is checked.
const CHECKS: u64 = 1;

pub fn engines() -> (Engine, Engine) {
    (engine("a", &[]), engine("b", &[]))
}

/// An engine keeps a bounce pool for each GPU that it has seen.
fn introduce(engine: &Engine, gpus: &[u32]) {
    gpus.iter().for_each(|&gpu| drop(Area::new(engine, Gpu(gpu), KIB)));
}

/// The registrations and list entries that the process holds.
fn held() -> (u64, u64) {
    let counters = sim::counters(ALL);
    (counters.live_mrs, counters.list_entries)
}

fn every_kind_of_memory_moves_by_rma() {
    let (a, b) = engines();
    introduce(&a, &[0, 3]);
    introduce(&b, &[5, 6]);
    // The bounce pools' slots get their keys as they are first used.
    let bounce_pools = [(Gpu(0), Gpu(5)), (Gpu(3), Gpu(6))];
    bounce_pools
        .into_iter()
        .for_each(|kinds| Pair::new(&a, &b, kinds, 4 * MIB).check_every_shape());
    let idle = held().0;
    for from in [Host, Gpu(0), Vmm(3)] {
        for to in [Host, Gpu(5), Vmm(6)] {
            let pair = Pair::new(&a, &b, (from, to), 4 * MIB);
            assert_eq!([pair.here.region.path(), pair.there.region.path()], [Path::Direct; 2]);
            let carried = sim::rise(|nic| nic.rma_bytes_out, || pair.check_every_shape());
            let counters = pair.way.peer.counters();
            assert!(counters.bytes > 8 * MIB as u64);
            let through_hosts = matches!((from, to), (Host, _) | (_, Host));
            let in_messages = if through_hosts { counters.packed_bytes } else { 0 };
            assert_eq!(carried.iter().sum::<u64>(), counters.bytes - in_messages);
        }
    }
    assert_eq!((held().0, rig::unusual_warnings()), (idle, 0));
    drop((a, b));
    assert_eq!((held(), sim::counters(ALL).endpoints), ((0, 0), 0));
}

fn the_settings_for_rccl_do_no_harm() {
    let (a, b) = engines();
    let pair = Pair::new(&a, &b, (Gpu(0), Host), 3 * MIB);
    pair.check_every_shape();
    let notes: Vec<_> = (0..100).map(|seed| pattern(seed, 1 << (seed % 16))).collect();
    notes.iter().for_each(|note| pair.way.peer.notify(note).unwrap());
    assert!(collect(&b, notes.len()) == notes);
}

fn a_short_transmit_queue_is_enough() {
    let (a, b) = engines();
    Pair::new(&a, &b, (Gpu(0), Gpu(1)), 8 * MIB).check_both_ways(&scattered(2000, 4 * KIB));
}

fn small_pieces_are_packed() {
    let (a, b) = engines();
    for kinds in [(Host, Host), (Host, Gpu(4)), (Vmm(0), Host)] {
        let pair = Pair::new(&a, &b, kinds, 2 * MIB);
        let sent =
            sim::rise(|nic| nic.message_bytes_out, || pair.check_both_ways(&scattered(5000, 256)));
        let counters = pair.way.peer.counters();
        assert_eq!(counters.packed_bytes, 2 * 5000 * 256);
        assert!(sent.iter().sum::<u64>() >= counters.packed_bytes && counters.operations < 20);
    }
    assert_eq!(sim::counters(ALL).rma_ops_out, CHECKS);
}

fn small_pieces_between_gpus_never_touch_the_host() {
    let (a, b) = engines();
    for kinds in [(Gpu(0), Gpu(4)), (Vmm(1), Vmm(6))] {
        let (pair, before) = (Pair::new(&a, &b, kinds, 6 * MIB), sim::counters(ALL));
        pair.check_both_ways(&scattered(20_000, 256));
        let (after, bytes) = (sim::counters(ALL), 2 * 20_000 * 256);
        assert_eq!(pair.way.peer.counters().packed_bytes, bytes);
        assert_eq!(after.rma_bytes_out - before.rma_bytes_out, bytes);
        assert!(after.rma_ops_out - before.rma_ops_out < 40);
        // Only the tables of ranges go in messages.
        assert!(after.message_bytes_out - before.message_bytes_out < bytes / 10);
    }
}

fn gpu_path_direct_packs_nothing() {
    let (a, b) = (engine("a", &[]), engine("b", &[("gpu_path", "direct")]));
    // cxi would copy such small pieces with the CPU, which faults on VMM memory, for a low key.
    let pair = Pair::new(&a, &b, (Vmm(0), Vmm(4)), 2 * MIB);
    pair.check_both_ways(&scattered(1500, 100));
    assert_eq!(sim::counters(ALL).rma_ops_out, 3000 + 2 * CHECKS);
}

fn a_target_with_one_thread_is_read_and_written() {
    let (a, b) = (engine("a", &[]), single_threaded("b"));
    for kinds in [(Host, Host), (Gpu(0), Gpu(7))] {
        let pair = Pair::new(&a, &b, kinds, 3 * MIB);
        pair.check_every_shape();
        for index in 0..50 {
            let transfer = pair.way.prepare(Read, &pair.here, &[(0, 0, KIB)]);
            transfer.post(Some(&[index])).unwrap();
            transfer.wait().unwrap();
        }
    }
    assert_eq!(collect(&b, 100).concat(), Vec::from_iter((0..50).chain(0..50)));
}

fn refused_vmm_memory_is_staged() {
    let (a, b) = engines();
    for kinds in [(Vmm(0), Gpu(2)), (Host, Vmm(2))] {
        let pair = Pair::new(&a, &b, kinds, 4 * MIB);
        let paths = [pair.here.region.path(), pair.there.region.path()];
        assert!(paths.contains(&Path::Staged) && paths.contains(&Path::Direct));
        let carried = sim::rise(|nic| nic.rma_bytes_out, || pair.check_every_shape());
        let counters = pair.way.peer.counters();
        assert_eq!(counters.staged_bytes, counters.bytes);
        // The NIC still takes the bounce pools, which are ordinary GPU memory.
        let through_bounce_pools = if matches!(kinds, (Host, _)) { 0 } else { counters.bytes };
        assert_eq!(carried.iter().sum::<u64>(), through_bounce_pools);
    }
    assert_eq!(warnings("staged through host buffers"), 2);
}

fn refused_vmm_memory_is_an_error_when_staging_is_forbidden() {
    let (a, b) = (engine("a", &[("gpu_path", "direct")]), engine("b", &[]));
    let before = held();
    assert_refused(Buffer::new(Vmm(0), 4 * MIB).register(&a), &["cxi0 refused", "gpu_path=auto"]);
    assert_eq!(held(), before);

    let pair = Pair::new(&a, &b, (Gpu(0), Vmm(1)), 2 * MIB);
    let transfer = pair.way.try_prepare(Write, &pair.here, &pair.whole());
    assert!(matches!(transfer, Err(Error::StagingForbidden(_))), "{transfer:?}");
}

pub fn move_inner_ranges((a, b): (Engine, Engine), vmm_path: Path) {
    for (kind, path) in [(Host, Path::Direct), (Gpu(1), Path::Direct), (Vmm(1), vmm_path)] {
        let (outer, len) = (pattern(1, 8 * MIB), 4 * MIB + 77);
        let buffers = [(); 2].map(|()| Buffer::new(kind, 8 * MIB));
        buffers.iter().for_each(|buffer| buffer.write(0, &outer));
        let here = Area::within(&a, buffers[0].clone(), 4097, len);
        let there = Area::within(&b, buffers[1].clone(), 3 * MIB + 5, len);
        assert_eq!([here.region.path(), there.region.path()], [path; 2]);
        Pair::of(&a, &b, here, there).check_every_shape();
        for (buffer, start) in buffers.iter().zip([4097, 3 * MIB + 5]) {
            assert_same(&buffer.read(0, start), &outer[..start]);
            assert_same(&buffer.read(start + len, 4096), &outer[start + len..][..4096]);
        }
    }
}

fn a_range_may_start_and_end_inside_its_memory() {
    move_inner_ranges(engines(), Path::Direct);
    assert_eq!(rig::unusual_warnings(), 0);
}

fn inner_ranges_are_right_with_the_cache_off() {
    move_inner_ranges(engines(), Path::Staged);
    assert_eq!(sim::counters(ALL).rules_broken, 0);
}

fn remapped_memory_is_reached_anew() {
    let ((a, b), device) = (engines(), rig::gpu(2));
    let Pair { way, here, there } = Pair::new(&a, &b, (Host, Vmm(2)), 2 * MIB);
    way.round_trip(&here);
    drop(there.region);
    let Buffer::Vmm(mut mapping) = there.buffer else { unreachable!() };
    std::sync::Arc::get_mut(&mut mapping).unwrap().remap(&[vmm_chunk(&device)]).unwrap();
    let pair = Pair::of(&a, &b, here, Area::of(&b, Buffer::Vmm(mapping)));
    assert!(matches!(way.run(Write, &pair.here, &pair.whole()), Err(Error::Refused { .. })));
    pair.check_both_ways(&pair.whole());
}

/// One allocation, mapped again and again on GPU 4, and the size of that.
fn many_chunks(count: usize) -> (Buffer, usize) {
    let chunk = vmm_chunk(&rig::gpu(4));
    (Buffer::mapping(&vec![chunk.clone(); count]), chunk.size())
}

fn a_region_may_have_8192_chunks() {
    let (a, b) = engines();
    introduce(&a, &[0]);
    drop(Area::new(&b, Vmm(4), KIB));
    let ((buffer, chunk), idle) = (many_chunks(8192), sim::by_nic(|nic| nic.list_entries));
    let there = Area::of(&b, buffer);
    assert_eq!(there.region.path(), Path::Direct);
    // It would take the room that the other NICs' own GPUs need.
    assert_eq!(sim::by_nic(|nic| nic.list_entries), [idle[0], idle[1], idle[2] + 8192, idle[3]]);
    assert_eq!(warnings("limits failover"), 1);

    let (way, here) = (Way::new(&a, &b, &there), Area::new(&a, Gpu(0), 64 * KIB));
    let (bytes, across_last_bound) = (here.fill(), 8191 * chunk - 10 * KIB);
    way.run(Write, &here, &[(0, across_last_bound, 64 * KIB)]).unwrap();
    assert_same(&there.buffer.read(across_last_bound, 64 * KIB), &bytes);
    drop((there, here));
    assert_eq!(sim::by_nic(|nic| nic.list_entries), idle);
}

fn the_gpu_memory_that_a_nic_packs_into_is_uncached_where_it_can_be() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    sim::fail_next(c"hipExtMallocWithFlags");
    let pair = Pair::new(&a, &b, (Gpu(0), Gpu(1)), MIB);
    // The two areas, and the one allocation that was refused.
    assert_eq!(sim::rocm_counter(c"hipMalloc"), 3);
    assert!(sim::rocm_counter(c"hipExtMallocWithFlags") > 1);
    pair.check_both_ways(&scattered(700, 200));
    assert_eq!(warnings("pass through the host"), 0);
}

fn too_many_chunks_name_the_limit() {
    let (strict, lenient) = (engine("a", &[("gpu_path", "direct")]), engine("b", &[]));
    introduce(&lenient, &[4]);
    let ((buffer, _), before) = (many_chunks(4096), held());
    assert_refused(buffer.register(&strict), &["limit on registrations", "larger"]);
    assert_eq!(buffer.register(&lenient).unwrap().path(), Path::Staged);
    assert_eq!((warnings("limit on registrations"), held()), (1, before));
}

fn holes_and_missing_grants_leak_nothing() {
    let (a, device) = (engine("a", &[]), rig::gpu(0));
    let chunks = [(); 3].map(|()| vmm_chunk(&device));
    let chunk = chunks[0].size();
    let mapping = Reservation::new(&device, 4 * chunk).unwrap().map(0, &chunks).unwrap();
    let (base, before) = (mapping.address(), held());
    // SAFETY: the mapping outlives the region, if one is made.
    let register = |len| unsafe { a.register_raw(base, len) }.map(drop);

    let hole = DeviceError::Unmapped { device: device.clone(), address: base + 3 * chunk };
    assert!(matches!(register(4 * chunk), Err(Error::Device(error)) if error == hole));
    sim::revoke_grant(base + 2 * chunk, chunk);
    let closed = DeviceError::NoAccess { device, address: base + 2 * chunk };
    assert!(matches!(register(3 * chunk), Err(Error::Device(error)) if error == closed));
    assert_eq!(held(), before);
    register(2 * chunk).unwrap();
}

fn a_region_over_4_gib_is_one_registration() {
    let (a, b) = engines();
    for kind in [Host, Gpu(6)] {
        let (here, idle) = (Area::new(&a, Host, 3 * MIB), sim::counters(0).list_entries);
        let there = Area::new(&b, kind, 4 * GIB + 4 * MIB);
        assert_eq!(sim::counters(0).list_entries, idle + 1);
        let way = Way::new(&a, &b, &there);
        for offset in [GIB - MIB - 1, 4 * GIB - 5] {
            let (bytes, pieces) = (here.fill(), [(0, offset, 3 * MIB)]);
            way.run(Write, &here, &pieces).unwrap();
            assert_same(&there.buffer.read(offset, 3 * MIB), &bytes);
            here.fill();
            way.run(Read, &here, &pieces).unwrap();
            assert_same(&here.bytes(), &bytes);
        }
    }
}
