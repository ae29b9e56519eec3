//! Where Slingshot's provider, driver and NIC are less kind than libfabric's manual.

use std::env;

use slingrail::Operation::{Read, Write};
use slingrail::{Engine, Path, Settings};

use crate::memory::{engines, move_inner_ranges};
use crate::rig::Kind::{Gpu, Host, Vmm};
use crate::rig::sim::{self, ALL};
use crate::rig::{
    self, Area, Buffer, GIB, MIB, Pair, assert_refused, assert_same, engine, eventually, settings,
    single_threaded, warnings,
};

rig::tests![
    no_mix_of_settings_gives_wrong_bytes_or_a_crash,
    these_settings_work_or_name_their_cure,
    a_default_monitor_that_is_denied_is_replaced,
    large_allocations_are_mapped_once,
    a_write_that_is_arriving_ends_before_the_deregistration,
    vmm_memory_is_direct_on_every_rocm,
    vmm_memory_is_direct_and_leaves_nothing_behind,
    a_users_choice_of_dmabuf_stands { FI_HMEM_ROCR_USE_DMABUF = "1", SIM_ROCM_VERSION = "6.4" },
    a_route_to_the_wrong_pages_is_found_out { SIM_CXI_VMM = "misplaced" },
    only_one_endpoint_of_each_nic_receives,
    no_overflow_buffer_is_pinned,
    each_peer_that_reads_small_pieces_gets_a_key_of_its_own,
    the_traffic_class_reaches_every_endpoint,
    a_traffic_class_that_nobody_vouches_for_is_warned_of { SLINGSHOT_TCS = "" },
    a_dead_key_is_called_that,
    only_peers_on_other_nodes_take_the_nics { SLINGRAIL_PROVIDER = "cxi" },
    pieces_that_were_planned_for_a_mapping_can_take_the_nics { SLINGRAIL_PROVIDER = "cxi" },
    a_message_whose_link_dies_on_the_way_is_sent_again,
    a_profile_sets_the_sizes,
    an_endpoint_that_will_not_close_holds_up_no_drop { SIM_CXI_CLOSE_WAIT_MS = "600000", SIM_CXI_ERROR_DELAY_MS = "600000" },
];

fn no_mix_of_settings_gives_wrong_bytes_or_a_crash() {
    let caches = [
        ("FI_MR_CACHE_MAX_COUNT", "1024"),
        ("FI_MR_CACHE_MAX_COUNT", "0"),
        ("FI_MR_ROCR_CACHE_MONITOR_ENABLED", "0"),
    ];
    for monitor in ["memhooks", "disabled", "kdreg2"] {
        for (cache, dmabuf) in caches.iter().flat_map(|&cache| [(cache, "0"), (cache, "1")]) {
            let mix =
                [("FI_MR_CACHE_MONITOR", monitor), cache, ("FI_HMEM_ROCR_USE_DMABUF", dmabuf)];
            let said =
                rig::run_with("engine::slingshot::these_settings_work_or_name_their_cure", &mix);
            let would_crash = monitor == "kdreg2" && cache == caches[0];
            assert_eq!(said.trim(), if would_crash { "refused" } else { "worked" }, "{mix:?}");
        }
    }
}

fn these_settings_work_or_name_their_cure() {
    let exports = env::var("FI_HMEM_ROCR_USE_DMABUF").is_ok_and(|value| value == "1");
    match Engine::new("a", Settings::default()) {
        Ok(a) => {
            move_inner_ranges(
                (a, engine("b", &[])),
                if exports { Path::Staged } else { Path::Direct },
            );
            println!("worked");
        }
        refusal => {
            assert_refused(refusal, &["/dev/kdreg2", "unset FI_MR_CACHE_MONITOR"]);
            println!("refused");
        }
    }
}

/// As a container's default profile does.
fn deny_userfaultfd() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, 1, libc::SYS_userfaultfd as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel copies the program.
    let status = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(status, 0);
}

fn a_default_monitor_that_is_denied_is_replaced() {
    deny_userfaultfd();
    move_inner_ranges(engines(), Path::Direct);
    // The only other one, memhooks, can deadlock with GPU memory.
    assert_eq!(env::var("FI_MR_CACHE_MONITOR").unwrap(), "disabled");
    assert_eq!(rig::unusual_warnings(), 0);
}

fn large_allocations_are_mapped_once() {
    let a = engine("a", &[("nics", "cxi0")]);
    // The bounce pool's outbound half is registered only as peers connect.
    let bounce_pool = 16 * MIB;
    let expected = (48 * GIB + bounce_pool) as i64;
    let buffers = [(); 3].map(|()| Buffer::new(Gpu(0), 16 * GIB));
    let wholes = buffers.clone().map(|buffer| Area::of(&a, buffer));
    assert_eq!(sim::own_figure(c"gpu_bytes_mapped"), expected);
    drop(wholes);
    let _layers: Vec<_> =
        (0..48).map(|at| Area::within(&a, buffers[at / 16].clone(), at % 16 * GIB, GIB)).collect();
    assert_eq!(sim::own_figure(c"gpu_bytes_mapped"), expected);
}

fn a_write_that_is_arriving_ends_before_the_deregistration() {
    let a = engine("a", &[]);
    sim::set_rate(ALL, 20 * MIB);
    for b in [engine("b", &[]), single_threaded("b")] {
        for _ in 0..5 {
            let Pair { way, here, there } = Pair::new(&a, &b, (Gpu(0), Host), 2 * MIB);
            here.fill();
            let transfer = way.start(Write, &here, None);
            let before = sim::counters(ALL).rma_bytes_in;
            eventually("it began", || sim::counters(ALL).rma_bytes_in > before);
            drop(there.region);
            let landed = sim::counters(ALL).rma_bytes_in;
            assert!(transfer.wait().is_err());
            assert_eq!(sim::counters(ALL).rma_bytes_in, landed);
        }
    }
}

fn vmm_memory_is_direct_on_every_rocm() {
    let releases = ["6.2", "6.3", "6.4", "7.0", "7.2"].map(|release| ("SIM_ROCM_VERSION", release));
    let others = [("SIM_CXI_VMM", "alias-only"), ("SIM_CXI_RELEASE", "1.22")];
    for variable in releases.into_iter().chain(others) {
        let test = "engine::slingshot::vmm_memory_is_direct_and_leaves_nothing_behind";
        rig::run_with(test, &[variable]);
    }
}

fn vmm_memory_is_direct_and_leaves_nothing_behind() {
    let (a, b) = engines();
    for kinds in [(Vmm(0), Vmm(5)), (Gpu(1), Vmm(2))] {
        let pair = Pair::new(&a, &b, kinds, 4 * MIB);
        assert_eq!([pair.here.region.path(), pair.there.region.path()], [Path::Direct; 2]);
        pair.check_every_shape();
        assert_eq!(pair.way.peer.counters().staged_bytes, 0);
        let _outlives_its_regions = pair.way.prepare(Read, &pair.here, &pair.whole());
        drop(pair);
        assert_eq!([c"live_aliases", c"live_dmabufs"].map(sim::rocm_counter), [0, 0]);
    }
    move_inner_ranges((a, b), Path::Direct);
    assert_eq!(rig::unusual_warnings(), 0);
}

fn a_users_choice_of_dmabuf_stands() {
    let (a, b) = engines();
    let pair = Pair::new(&a, &b, (Gpu(0), Vmm(2)), 4 * MIB);
    assert_eq!([pair.here.region.path(), pair.there.region.path()], [Path::Direct, Path::Staged]);
    pair.check_every_shape();
    let _second = Area::new(&b, Vmm(3), 2 * MIB);
    assert_eq!((rig::unusual_warnings(), warnings("FI_HMEM_ROCR_USE_DMABUF=0")), (1, 1));
    assert_eq!(env::var("FI_HMEM_ROCR_USE_DMABUF").unwrap(), "1");
}

fn a_route_to_the_wrong_pages_is_found_out() {
    let ((a, b), buffer) = (engines(), Buffer::new(Vmm(2), 4 * MIB));
    let bytes = rig::pattern(7, 4 * MIB);
    buffer.write(0, &bytes);
    let there = Area::of(&b, buffer);
    assert_eq!((there.region.path(), warnings("other bytes than the GPU")), (Path::Staged, 1));
    assert_same(&there.bytes(), &bytes);
    Pair::of(&a, &b, Area::new(&a, Host, 4 * MIB), there).check_every_shape();
}

fn only_one_endpoint_of_each_nic_receives() {
    let _a = engine("a", &[]);
    assert_eq!(sim::own_figure(c"receiving_endpoints"), 4);
}

fn no_overflow_buffer_is_pinned() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    Pair::new(&a, &b, (Gpu(0), Gpu(2)), 3 * MIB).check_every_shape();
    assert_eq!([c"overflow_bytes", c"gpu_locked_buffers"].map(sim::own_figure), [0, 0]);
}

fn each_peer_that_reads_small_pieces_gets_a_key_of_its_own() {
    let target = engine("target", &[]);
    let pairs = [(); 3].map(|()| {
        let peer = engine("peer", &[]);
        (Pair::new(&peer, &target, (Gpu(0), Gpu(2)), MIB), peer)
    });
    for (pair, _) in &pairs {
        let read = || pair.check(Read, &rig::scattered(1024, 256));
        assert_eq!(sim::rise(|nic| nic.list_entries, read).iter().sum::<u64>(), 1);
    }
}

fn the_traffic_class_reaches_every_endpoint() {
    let (a, b) = (engine("a", &[("traffic_class", "Low_Latency")]), engine("b", &[]));
    assert_eq!(sim::own_figure(c"low_latency_endpoints"), 12);
    Pair::new(&a, &b, (Host, Host), 3 * MIB).check_every_shape();
    let refusal = Engine::new("c", settings(&[("traffic_class", "bulk-data")]));
    assert_refused(refusal, &["traffic_class", "SLINGSHOT_TCS", "low_latency, best_effort"]);
    assert_eq!(rig::unusual_warnings(), 0);
}

fn a_traffic_class_that_nobody_vouches_for_is_warned_of() {
    let _a = engine("a", &[]);
    assert_eq!(rig::unusual_warnings(), 0);
    let _b = engine("b", &[("traffic_class", "low_latency")]);
    assert_eq!(warnings("SLINGSHOT_TCS does not say"), 1);
}

fn only_peers_on_other_nodes_take_the_nics() {
    let a = engine("a", &[]);
    let here = Area::new(&a, Gpu(0), MIB);
    let node: usize = env::var("SIM_CXI_NODE").unwrap().parse().unwrap();
    for (their_node, expected) in [(node, 0), (node ^ 1, MIB as u64)] {
        let peer = rig::Remote::with(Gpu(1), MIB, &[("SIM_CXI_NODE", &their_node.to_string())]);
        let carried = sim::rise(|nic| nic.rma_bytes_out, || peer.way_from(&a).round_trip(&here));
        assert_eq!(carried.iter().sum::<u64>(), expected);
    }
    assert_eq!(rig::unusual_warnings(), 0);
}

fn pieces_that_were_planned_for_a_mapping_can_take_the_nics() {
    let run = crate::gpu::pieces_that_hop_between_chunks_arrive_when_mapping_fails;
    let carried = sim::rise(|nic| nic.rma_bytes_out, run);
    assert!(carried.iter().sum::<u64>() > 7 * MIB as u64, "{carried:?}");
    assert_eq!(warnings("no link leads"), 1);
}

fn a_dead_key_is_called_that() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let Pair { way, here, there: _there } = Pair::new(&a, &b, (Host, Host), MIB);
    way.round_trip(&here);
    // The fault may hit the probe of a lane that is still coming up, and not the read.
    let mut reads = (0..20).map(|_| {
        sim::fail_transmits(1, 18, false);
        way.run(Read, &here, &[(0, 0, 8)])
    });
    let failed = reads.find(Result::is_err).expect("no read was hit");
    assert_refused(failed, &["ENTRY_NOT_FOUND", "no such key"]);
}

fn a_message_whose_link_dies_on_the_way_is_sent_again() {
    let (a, b) = engines();
    let (peer, note) = (a.add_peer(&b.metadata()).unwrap(), rig::pattern(1, 4 * MIB));
    sim::set_rate(ALL, 2 * MIB);
    peer.notify(&note).unwrap();
    eventually("it began", || sim::counters(ALL).message_bytes_in > 20_000);
    sim::set_link(ALL, false);
    eventually("it was noticed", || peer.counters().failovers > 0);
    sim::set_rate(ALL, 0);
    sim::set_link(ALL, true);
    assert!(rig::collect(&b, 1) == [note]);
}

fn a_profile_sets_the_sizes() {
    let (file, b) = (tempfile::NamedTempFile::new().unwrap(), engine("b", &[]));
    let operations = |head: &str| {
        std::fs::write(&file, format!("version = 1\n{head}\noperation_bytes = 4096")).unwrap();
        let a = engine("a", &[("profile", file.path().to_str().unwrap())]);
        let pair = Pair::new(&a, &b, (Gpu(0), Gpu(1)), MIB);
        pair.check(Write, &pair.whole());
        pair.way.peer.counters().operations
    };
    assert_eq!((operations("provider = 'cxi'"), rig::unusual_warnings()), (256, 0));
    assert_eq!(operations("provider = 'cxi'\nhardware = 'an abacus'"), 256);
    assert_eq!(operations("provider = 'tcp'"), 1);
    assert_eq!((warnings("other hardware (\"an abacus\""), warnings("is ignored")), (1, 1));
}

/// As efa's does not while a send is stuck.
fn an_endpoint_that_will_not_close_holds_up_no_drop() {
    let (a, b) = engines();
    let pair = Pair::new(&a, &b, (Host, Host), MIB);
    pair.check(Write, &pair.whole());
    let registrations = sim::counters(ALL).live_mrs;
    sim::set_link(ALL, false);
    pair.way.peer.notify(b"stuck").unwrap();
    drop(a);
    assert!(sim::counters(ALL).live_mrs <= registrations - 4, "its region should be closed");
}
