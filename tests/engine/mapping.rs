//! The device rail on the simulated ROCm. `tests/nixl/test_mapping.py` has its promises.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use slingrail::Operation::{Read, Write};
use slingrail::{Descriptor, Engine, Peer};

use crate::read_only;
use crate::rig::Kind::{self, Gpu, Vmm};
use crate::rig::{
    self, Area, Buffer, KIB, MIB, Pair, Remote, Way, assert_same, engine, eventually, hopping,
    scattered, sim,
};

rig::tests![
    eight_gpus_stage_no_byte,
    ordinary_memory_goes_by_handle_on_rocm_6 { SIM_ROCM_VERSION = "6.4" },
    every_release_and_mode_maps,
    each_partition_of_a_gpu_maps_for_itself { SIM_ROCM_PARTITIONS = "4" },
    partitions_that_hip_cannot_tell_apart_take_the_next_best_path {
        SIM_ROCM_PARTITIONS = "4", SIM_ROCM_VERSION = "6.1"
    },
    a_descriptor_that_rocr_keeps_is_left_open { SIM_ROCM_VERSION = "7.14" },
    an_imports_descriptor_is_closed_once { SIM_ROCM_VERSION = "7.15" },
    a_peers_vmm_memory_comes_back_on_rocm_6 { SIM_ROCM_VERSION = "6.4" },
    a_chunk_is_exported_and_mapped_once_for_all_its_regions,
    no_export_outlasts_its_burst_or_its_region,
    the_two_sides_may_see_different_gpus { ROCR_VISIBLE_DEVICES = "2" },
    a_denied_gpu_is_reached_by_the_next_best_path { SIM_ROCM_DENIED = "3" },
    gpus_without_a_link_are_reached_by_the_next_best_path,
    a_mapping_that_is_stuck_is_not_waited_for,
    a_mapping_does_not_wait_for_the_null_stream,
    a_transfer_is_one_launch_and_its_table_is_sent_once,
    random_pieces_between_many_regions_arrive,
    pieces_that_hop_between_chunks_share_one_leg,
    views_of_one_allocation_share_a_mapping_until_the_last_goes { SIM_ROCM_VERSION = "6.4" },
    nothing_is_exported_until_a_peer_asks { SIM_ROCM_VERSION = "6.4" },
    a_new_allocation_at_an_old_address_is_mapped_anew,
    a_deregistration_waits_for_a_peers_late_launch,
    a_failed_launch_fails_its_transfer_and_holds_nobody_up,
    a_removed_peers_memory_is_unmapped,
    another_process_maps_a_read_only_region_and_does_not_write_it,
];

#[track_caller]
fn assert_all_mapped(peer: &Peer) {
    let counters = peer.counters();
    assert!(counters.bytes > 0 && counters.mapped_bytes == counters.bytes, "{counters:?}");
    assert_eq!(rig::warnings("cannot be mapped"), 0);
}

/// How often a VMM chunk has been exported.
fn exports() -> u64 {
    sim::rocm_counter(c"hsa_amd_vmem_retain_alloc_handle")
}

/// The chunks that are mapped, by HIP and by ROCr.
fn imports() -> u64 {
    sim::rocm_counter(c"live_mappings") + sim::rocm_counter(c"live_aliases")
}

/// Moves every shape to another process, which checks the bytes by itself.
fn check_remote(engine: &Engine, near: Kind, remote: &mut Remote) -> Way {
    let way = remote.way_from(engine);
    let here = Area::new(engine, near, way.remote.size());
    for pieces in [vec![(3, 11, way.remote.size() - 20)], scattered(300, 1000)] {
        let (source, mut expected) = (here.fill(), remote.bytes());
        way.run(Write, &here, &pieces).unwrap();
        for &(local, far, len) in &pieces {
            expected[far..][..len].copy_from_slice(&source[local..][..len]);
        }
        assert_same(&remote.bytes(), &expected);
    }
    way.round_trip(&here);
    way
}

fn eight_gpus_stage_no_byte() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    for ordinal in 0..8 {
        let other = (3 * ordinal + 1) % 8;
        let (near, far) =
            [(Gpu(ordinal), Vmm(other)), (Vmm(ordinal), Gpu(other))][ordinal as usize % 2];
        assert_all_mapped(&check_remote(&a, near, &mut Remote::with(far, 4 * MIB, &[])).peer);
        for (to, kinds) in [(&b, (near, far)), (&a, (far, near)), (&b, (near, near))] {
            let pair = Pair::new(&a, to, kinds, 3 * MIB);
            pair.check_both_ways(&scattered(90, 32 * KIB));
            assert_all_mapped(&pair.way.peer);
        }
    }
}

fn ordinary_memory_goes_by_handle_on_rocm_6() {
    let a = engine("a", &[]);
    let mut remote = Remote::with(Gpu(5), MIB, &[]);
    let way = check_remote(&a, Gpu(0), &mut remote);
    assert_all_mapped(&way.peer);
    assert_eq!(sim::rocm_counter(c"live_imports"), 1);
    assert!(sim::rocm_counter(c"hip_bytes") > 3 * MIB as u64, "large pieces take the copy engines");
}

/// It runs itself once for each case.
fn every_release_and_mode_maps() {
    const LEGACY: &str = "HSA_ENABLE_IPC_MODE_LEGACY";
    if let Ok(theirs) = std::env::var("THEIR_MODE") {
        let a = engine("a", &[]);
        for far in [Gpu(6), Vmm(6)] {
            let mut remote = Remote::with(far, MIB, &[(LEGACY, &theirs)]);
            assert_all_mapped(&check_remote(&a, Gpu(1), &mut remote).peer);
        }
        return;
    }
    let run = |release, ours, theirs, mainline| {
        let variables = [
            ("SIM_ROCM_VERSION", release),
            (LEGACY, ours),
            ("THEIR_MODE", theirs),
            ("SIM_ROCM_MAINLINE", mainline),
        ];
        rig::run_with("engine::mapping::every_release_and_mode_maps", &variables);
    };
    for release in ["6.2", "6.4", "7.0", "7.1", "7.2", "7.14"] {
        ["0", "1"].into_iter().for_each(|mode| run(release, mode, mode, "0"));
    }
    run("7.0", "0", "1", "0");
    run("7.0", "1", "0", "0");
    run("6.4", "1", "1", "1");
}

fn each_partition_of_a_gpu_maps_for_itself() {
    let a = engine("a", &[]);
    assert_eq!(rig::gpu(6).pci_bus_id(), "0000:d1:00.2");
    for (near, far) in [(Gpu(3), Gpu(1)), (Gpu(6), Vmm(2)), (Vmm(1), Gpu(5))] {
        assert_all_mapped(&check_remote(&a, near, &mut Remote::with(far, 2 * MIB, &[])).peer);
    }
}

fn partitions_that_hip_cannot_tell_apart_take_the_next_best_path() {
    let (a, mut remote) = (engine("a", &[]), Remote::with(Vmm(5), MIB, &[]));
    let counters = check_remote(&a, Gpu(3), &mut remote).peer.counters();
    assert!(counters.bytes > 0 && counters.mapped_bytes == 0, "{counters:?}");
    assert_eq!(rig::warnings("ROCm 6.2"), 1);
}

/// Each reader is sent the chunk anew, and ROCr closes its descriptor as the memory is freed.
fn a_descriptor_that_rocr_keeps_is_left_open() {
    let b = engine("b", &[]);
    let there = Area::new(&b, Vmm(1), 2 * MIB);
    for _ in 0..3 {
        let a = engine("a", &[]);
        let (way, here) = (Way::new(&a, &b, &there), Area::new(&a, Gpu(0), 2 * MIB));
        way.round_trip(&here);
        assert_all_mapped(&way.peer);
    }
    drop(there);
    eventually("every copy was closed", || sim::rocm_counter(c"live_dmabufs") == 0);
}

/// Reads another process's VMM memory, and waits until that has been let go of.
fn map_and_unmap_a_chunk() {
    let (a, mut remote) = (engine("a", &[]), Remote::with(Vmm(1), MIB, &[]));
    assert_all_mapped(&check_remote(&a, Gpu(0), &mut remote).peer);
    eventually("it was unmapped", || imports() == 0);
}

fn an_imports_descriptor_is_closed_once() {
    map_and_unmap_a_chunk();
    assert_eq!(sim::rocm_counter(c"live_dmabufs"), 0);
}

fn a_peers_vmm_memory_comes_back_on_rocm_6() {
    map_and_unmap_a_chunk();
    assert_eq!(sim::rocm_counter(c"lost_imports"), 0);
}

fn a_chunk_is_exported_and_mapped_once_for_all_its_regions() {
    const VIEWS: usize = 300;
    const LEN: usize = 20 * KIB;
    let (a, b, buffer) = (engine("a", &[]), engine("b", &[]), Buffer::new(Vmm(1), 6 * MIB));
    let (bytes, peer) = (rig::pattern(1, VIEWS * LEN), a.add_peer(&b.metadata()).unwrap());
    buffer.write(0, &bytes);
    let mut views: Vec<_> =
        (0..VIEWS).map(|at| Area::within(&b, buffer.clone(), at * LEN, LEN)).collect();
    let remotes: Vec<_> =
        views.iter().map(|view| peer.load_region(&view.region.metadata()).unwrap()).collect();
    let read = |here: &Area, views: Range<usize>| {
        let descriptor = |at: usize| Descriptor {
            local: &here.region,
            local_offset: at * LEN,
            remote: &remotes[at],
            remote_offset: 0,
            len: LEN,
        };
        let transfer = peer.prepare(Read, views.map(descriptor))?;
        transfer.post(None).and_then(|()| transfer.wait())
    };
    // Each of our GPUs needs a mapping of its own.
    let before = (exports(), imports());
    for (ordinal, chunks) in [(0, 3), (2, 6)] {
        let here = Area::new(&a, Gpu(ordinal), VIEWS * LEN);
        read(&here, 0..VIEWS).unwrap();
        assert_same(&here.bytes(), &bytes);
        assert_eq!((exports(), imports()), (before.0 + chunks, before.1 + chunks));
    }
    assert_all_mapped(&peer);

    let here = Area::new(&a, Gpu(0), VIEWS * LEN);
    views.pop();
    rig::assert_refused(read(&here, VIEWS - 1..VIEWS), &["deregistered"]);
    read(&here, 0..VIEWS - 1).unwrap();
    assert_eq!(exports(), before.0 + 6);
}

/// An open descriptor keeps its memory allocated.
fn no_export_outlasts_its_burst_or_its_region() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let [first, second] = [(); 2].map(|()| Pair::new(&a, &b, (Gpu(0), Vmm(1)), 2 * MIB));
    first.way.run(Read, &first.here, &[(0, 0, 1)]).unwrap();
    eventually("it was closed", || sim::rocm_counter(c"live_dmabufs") == 0);
    second.way.run(Read, &second.here, &[(0, 0, 1)]).unwrap();
    drop(second.there.region);
    assert_eq!((exports(), sim::rocm_counter(c"live_dmabufs")), (2, 0));
}

fn the_two_sides_may_see_different_gpus() {
    let a = engine("a", &[]);
    for (far, visible) in [(Gpu(0), "5"), (Vmm(3), "4,5,6,7")] {
        let mut remote = Remote::with(far, 4 * MIB, &[("ROCR_VISIBLE_DEVICES", visible)]);
        assert_all_mapped(&check_remote(&a, Gpu(0), &mut remote).peer);
    }
}

fn a_denied_gpu_is_reached_by_the_next_best_path() {
    let (a, strict) = (engine("a", &[]), engine("strict", &[("gpu_path", "direct")]));
    for _ in 0..2 {
        let way = check_remote(&a, Gpu(0), &mut Remote::with(Gpu(3), 4 * MIB, &[]));
        assert_eq!(way.peer.counters().mapped_bytes, 0);
    }
    assert_eq!(rig::warnings("cannot be mapped: hsa_amd_interop_map_buffer failed"), 1);

    let (remote, here) = (Remote::with(Gpu(3), MIB, &[]), Area::new(&strict, Gpu(0), MIB));
    let way = remote.way_from(&strict);
    match way.run(Write, &here, &[(0, 0, MIB)]) {
        Ok(()) => assert_eq!(way.peer.counters().staged_bytes, 0),
        refused => rig::assert_refused(refused, &["cannot be mapped", "gpu_path=auto"]),
    }
}

fn gpus_without_a_link_are_reached_by_the_next_best_path() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    sim::cut_link(0, 1);
    let (far, near) = (
        Pair::new(&a, &b, (Gpu(0), Gpu(1)), 3 * MIB),
        Pair::new(&a, &b, (Gpu(0), Gpu(2)), 3 * MIB),
    );
    far.check_every_shape();
    assert_eq!((far.way.peer.counters().mapped_bytes, rig::warnings("no link leads")), (0, 1));

    // The part of a transfer that can be mapped still is.
    let sources = [&near, &far].map(|pair| pair.here.fill());
    fn whole(Pair { here, way, .. }: &Pair) -> Descriptor<'_> {
        Descriptor {
            local: &here.region,
            local_offset: 0,
            remote: &way.remote,
            remote_offset: 0,
            len: 3 * MIB,
        }
    }
    let both = far.way.peer.prepare(Write, [whole(&far), whole(&near)]).unwrap();
    both.post(None).and_then(|()| both.wait()).unwrap();
    assert!([&near, &far].map(|pair| pair.there.bytes()) == sources);
    assert_eq!(far.way.peer.counters().mapped_bytes, 3 * MIB as u64);
}

fn a_mapping_does_not_wait_for_the_null_stream() {
    let (a, scratch) = (engine("a", &[]), Buffer::new(Gpu(0), 2));
    let (remote, here) = (Remote::with(Vmm(1), 2 * MIB, &[]), Area::new(&a, Gpu(0), 2 * MIB));
    let (way, _model) =
        (remote.way_from(&a), sim::BusyStream::null(&rig::gpu(0), scratch.address()));
    way.round_trip(&here);
    assert_all_mapped(&way.peer);
}

fn a_mapping_that_is_stuck_is_not_waited_for() {
    let a = engine("a", &[("timeout", "5s")]);
    let (remote, here) = (Remote::with(Vmm(1), 2 * MIB, &[]), Area::new(&a, Gpu(0), 2 * MIB));
    let way = remote.way_from(&a);
    sim::hold_call(Some(c"hsa_amd_interop_map_buffer"));
    way.round_trip(&here);
    assert_eq!((way.peer.counters().mapped_bytes, rig::warnings("has taken over")), (0, 1));
    sim::hold_call(None);
    eventually("it was mapped", || {
        way.round_trip(&here);
        way.peer.counters().mapped_bytes > 0
    });
}

fn a_transfer_is_one_launch_and_its_table_is_sent_once() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Vmm(0), Gpu(4)), 8 * MIB);
    let strided: Vec<_> =
        (0..20_000).map(|piece| (piece * 64, 7 * MIB - piece * 300, 48)).collect();
    // The first needs more memory for its table than there is at first.
    for (pieces, table_bytes) in [(scattered(200_000, 16), 4_800_000..4_801_000), (strided, 1..100)]
    {
        pair.check_both_ways(&pieces[..500]);
        let transfer = pair.way.prepare(Read, &pair.here, &pieces);
        let cost = || {
            let read = || [c"hipModuleLaunchKernel", c"hip_bytes"].map(sim::rocm_counter);
            let before = read();
            transfer.post(None).and_then(|()| transfer.wait()).unwrap();
            (read()[0] - before[0], read()[1] - before[1])
        };
        let ((launches, sent), again) = (cost(), cost());
        assert!(launches == 1 && table_bytes.contains(&sent), "{launches} launches, {sent} bytes");
        assert_eq!(again, (1, 0));
        pair.check_both_ways(&pieces);
    }
    assert_all_mapped(&pair.way.peer);
}

fn random_pieces_between_many_regions_arrive() {
    let (a, b, mut random) = (engine("a", &[]), engine("b", &[]), rig::random());
    let kinds = [Gpu(0), Vmm(0), Gpu(1), Gpu(0)];
    let pairs = kinds.map(|kind| Pair::new(&a, &b, (kind, Vmm(2)), 4 * MIB));
    for round in 0..12 {
        let sources = pairs.each_ref().map(|pair| pair.here.fill());
        let mut expected = pairs.each_ref().map(|pair| pair.there.fill());
        let (longest, mut descriptors) = ([40, 3000, 300_000][round % 3], Vec::new());
        for (to, pair) in pairs.iter().enumerate() {
            let mut remote_offset = 0;
            while remote_offset < 4 * MIB - longest && descriptors.len() < 600 * (to + 1) {
                let (from, len) = (random.usize(..4), random.usize(1..longest));
                let local_offset = random.usize(..4 * MIB - len);
                expected[to][remote_offset..][..len]
                    .copy_from_slice(&sources[from][local_offset..][..len]);
                let (local, remote) = (&pairs[from].here.region, &pair.way.remote);
                descriptors.push(Descriptor { local, local_offset, remote, remote_offset, len });
                remote_offset += len + random.usize(..longest);
            }
        }
        random.shuffle(&mut descriptors);
        let transfer = pairs[0].way.peer.prepare(Write, descriptors).unwrap();
        transfer.post(None).and_then(|()| transfer.wait()).unwrap();
        pairs
            .iter()
            .zip(&expected)
            .for_each(|(pair, bytes)| assert_same(&pair.there.bytes(), bytes));
    }
    assert_all_mapped(&pairs[0].way.peer);
}

fn pieces_that_hop_between_chunks_share_one_leg() {
    const SIZE: usize = 16 * MIB;
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Vmm(0), Vmm(4)), SIZE);
    // The table takes several uploads.
    let pieces = hopping(SIZE, 300);
    pair.check_both_ways(&pieces);
    let before = sim::rocm_counter(c"hip_bytes");
    pair.way.run(Read, &pair.here, &pieces).unwrap();
    let legs = sim::rocm_counter(c"hip_bytes") - before - 24 * pieces.len() as u64;
    assert!(legs < 1000, "{legs} bytes beside the rows");
    assert_all_mapped(&pair.way.peer);

    // Another process's chunks are each mapped at an address of their own.
    let (mut remote, here) = (Remote::with(Vmm(5), SIZE, &[]), Area::new(&a, Vmm(0), SIZE));
    let (way, source, mut expected) = (remote.way_from(&a), here.fill(), remote.bytes());
    way.run(Write, &here, &pieces).unwrap();
    for &(local, far, len) in &pieces {
        expected[far..][..len].copy_from_slice(&source[local..][..len]);
    }
    assert_same(&remote.bytes(), &expected);
    assert_all_mapped(&way.peer);
}

fn views_of_one_allocation_share_a_mapping_until_the_last_goes() {
    let (a, b, buffer) = (engine("a", &[]), engine("b", &[]), Buffer::new(Vmm(1), 2 * MIB));
    let view = |at: usize| Area::within(&b, buffer.clone(), at * 5001, 4000);
    let mut pairs: Vec<_> =
        (0..20).map(|at| Pair::of(&a, &b, Area::new(&a, Gpu(0), 4000), view(at))).collect();
    let before = imports();
    while let Some(Pair { there, way, .. }) = pairs.pop() {
        drop(there);
        pairs.iter().for_each(|pair| pair.check(Read, &pair.whole()));
        assert!(pairs.is_empty() || imports() == before + 1);
        std::mem::forget(way);
    }
    eventually("it was unmapped", || imports() == before);
}

fn nothing_is_exported_until_a_peer_asks() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let (pair, _unused) =
        (Pair::new(&a, &b, (Gpu(0), Vmm(1)), 8 * MIB), Area::new(&b, Gpu(1), MIB));
    let exports = || [exports(), sim::rocm_counter(c"hipIpcGetMemHandle")];
    let before = exports();
    pair.check_both_ways(&[(0, 3 * MIB, KIB)]);
    assert_eq!((before[1], exports()), (0, [before[0] + 1, 0]));
}

fn a_new_allocation_at_an_old_address_is_mapped_anew() {
    let (a, b, device) = (engine("a", &[]), engine("b", &[]), rig::gpu(1));
    let reservation = slingrail::vmm::Reservation::new(&device, 2 * MIB).unwrap();
    let _stays_loaded = a.add_peer(&b.metadata()).unwrap();
    for _ in 0..3 {
        let mapping = reservation.map(0, &[rig::vmm_chunk(&device)]).unwrap();
        let there = Area::of(&b, Buffer::Vmm(mapping.into()));
        let pair = Pair::of(&a, &b, Area::new(&a, Gpu(0), 2 * MIB), there);
        pair.check_both_ways(&pair.whole());
        assert_all_mapped(&pair.way.peer);
    }
}

fn a_deregistration_waits_for_a_peers_late_launch() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Gpu(0), Gpu(1)), 64 * KIB);
    pair.check(Write, &pair.whole());
    sim::hold_streams(true);
    let copies = sim::rocm_counter(c"hipMemcpyAsync");
    let (_late, is_running) = (pair.way.start(Write, &pair.here, None), AtomicBool::new(false));
    eventually("it was launched", || sim::rocm_counter(c"hipMemcpyAsync") > copies);
    thread::scope(|scope| {
        scope.spawn(|| {
            eventually("it was explained", || rig::warnings("waits for the GPU of a peer") > 0);
            thread::sleep(Duration::from_millis(100));
            is_running.store(true, SeqCst);
            sim::hold_streams(false);
        });
        drop(pair.there.region);
        assert!(is_running.load(SeqCst), "it returned while a copy could still land");
    });
}

fn a_failed_launch_fails_its_transfer_and_holds_nobody_up() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    for call in [c"hipMemcpyAsync", c"hipModuleLaunchKernel", c"hipStreamWriteValue64"] {
        let (pair, pieces) = (Pair::new(&a, &b, (Gpu(0), Gpu(1)), MIB), scattered(100, 100));
        pair.check(Write, &pieces);
        let transfer = pair.way.prepare(Write, &pair.here, &pieces);
        sim::fail_next(call);
        let failed = transfer.post(None).and_then(|()| transfer.wait());
        rig::assert_refused(failed, &[call.to_str().unwrap()]);
        transfer.post(None).and_then(|()| transfer.wait()).unwrap();
        sim::fail_next(c"hipModuleLaunchKernel");
        assert!(transfer.post(None).and_then(|()| transfer.wait()).is_err());
    }
    assert_eq!(rig::warnings("waits for the GPU"), 0);
}

fn a_removed_peers_memory_is_unmapped() {
    let (a, mut remote) = (engine("a", &[]), Remote::with(Gpu(2), MIB, &[]));
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    drop(check_remote(&a, Gpu(0), &mut remote));
    eventually("it was unmapped", || sim::rocm_counter(c"live_aliases") == 0);
    let before = descriptors();
    for _ in 0..5 {
        assert_all_mapped(&check_remote(&a, Gpu(0), &mut remote).peer);
    }
    eventually("its descriptors were closed", || descriptors() <= before);
}

fn another_process_maps_a_read_only_region_and_does_not_write_it() {
    let a = engine("a", &[]);
    for far in [Gpu(3), Vmm(3)] {
        let (mut remote, here) = (Remote::with(far, MIB, &[]), Area::new(&a, Gpu(0), MIB));
        let (writable, bytes) = (remote.way_from(&a), here.fill());
        writable.start(Write, &here, None).wait().unwrap();
        let claimed = read_only::claimed_writable(remote.register_read_only());
        let way = Way::load(&a, &remote.metadata[0], &claimed);
        // The first write finds no mapping of the region, and the second that of the read.
        for _ in 0..2 {
            here.fill();
            rig::assert_refused(way.start(Write, &here, None).wait(), &["read-only"]);
            way.start(Read, &here, None).wait().unwrap();
            assert_same(&here.bytes(), &bytes);
        }
        writable.round_trip(&here);
        assert_all_mapped(&way.peer);
    }
}
