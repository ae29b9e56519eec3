//! Which of the simulated cxi's NICs are opened, on which VNI, and which carry what.

use std::time::{Duration, Instant};

use slingrail::Operation::{Read, Write};
use slingrail::{Engine, Settings};

use crate::rig::Kind::{Gpu, Host};
use crate::rig::sim::{self, ALL};
use crate::rig::{self, MIB, Pair, assert_refused, engine, scattered, settings, warnings};

rig::tests![
    each_gpu_uses_its_own_nic,
    a_gpu_is_known_by_its_bus_id { ROCR_VISIBLE_DEVICES = "6,3" },
    host_memory_is_striped_over_all_nics,
    the_link_that_is_down_is_skipped,
    nics_picks_by_name_or_bus_id,
    peers_may_have_other_nic_counts,
    eight_engines_fit_on_a_node,
    too_many_endpoints_name_the_limit { SIM_CXI_ENDPOINTS = "4" },
    the_jobs_vni_is_preferred,
    a_peer_on_another_vni_names_the_cure,
    a_missing_service_names_the_cure { SLINGSHOT_VNIS = "", SLINGSHOT_SVC_IDS = "" },
    a_vni_outside_the_service_names_the_cure,
    nics_without_a_service_are_skipped { SLINGSHOT_DEVICES = "cxi3,cxi1", SLINGSHOT_SVC_IDS = "8,6" },
    an_idle_engine_sleeps,
    an_idle_engine_sleeps_where_its_descriptor_is_always_readable { SIM_CXI_RELEASE = "1.22" },
];

fn names(engine: &Engine) -> Vec<String> {
    engine.rails().into_iter().map(|rail| rail.name).collect()
}

fn only(nic: u32, bytes: usize) -> [u64; 4] {
    [0, 1, 2, 3].map(|other| if other == nic { bytes as u64 } else { 0 })
}

fn each_gpu_uses_its_own_nic() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    for (here, there) in (0..8).zip((0..8).rev()) {
        let pair = Pair::new(&a, &b, (Gpu(here), Gpu(there)), 2 * MIB);
        let (write, read) =
            (|| pair.check(Write, &pair.whole()), || pair.check(Read, &pair.whole()));
        assert_eq!(sim::rise(|nic| nic.rma_bytes_out, write), only(here / 2, 2 * MIB));
        assert_eq!(sim::rise(|nic| nic.rma_bytes_in, write), only(there / 2, 2 * MIB));
        assert_eq!(sim::rise(|nic| nic.rma_bytes_in, read), only(here / 2, 2 * MIB));
    }
}

fn a_gpu_is_known_by_its_bus_id() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Gpu(0), Gpu(1)), MIB);
    pair.check(Write, &pair.whole());
    assert_eq!(sim::by_nic(|nic| nic.rma_bytes_out), only(3, MIB));
    assert_eq!(sim::by_nic(|nic| nic.rma_bytes_in), only(1, MIB));
}

/// Fails unless each of these NICs, and no other, has carried bytes.
#[track_caller]
fn assert_carried_by(bytes: [u64; 4], nics: &[usize]) {
    assert_eq!(Vec::from_iter((0..4).filter(|&nic| bytes[nic] > 0)), nics, "{bytes:?}");
}

/// Moves enough, and slowly enough, for every lane to come up and take a share.
fn stripe(from: &Engine, to: &Engine) -> ([u64; 4], [u64; 4]) {
    sim::set_rate(ALL, 50 * MIB);
    let (pair, mut entered) = (Pair::new(from, to, (Host, Host), 8 * MIB), [0; 4]);
    pair.check_both_ways(&pair.whole());
    let write = || pair.check(Write, &pair.whole());
    let left =
        sim::rise(|nic| nic.rma_bytes_out, || entered = sim::rise(|n| n.rma_bytes_in, write));
    (left, entered)
}

fn host_memory_is_striped_over_all_nics() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Host, Host), 2 * MIB);
    let (left, entered) = stripe(&a, &b);
    assert_eq!([left, entered], [[2 * MIB as u64; 4]; 2]);

    let spread = sim::rise(|nic| nic.rma_ops_out, || pair.check(Write, &scattered(200, 8192)));
    assert_carried_by(spread, &[0, 1, 2, 3]);
    assert_eq!(spread.iter().sum::<u64>(), 200, "small pieces should stay whole");
}

fn the_link_that_is_down_is_skipped() {
    let a = engine("a", &[]);
    assert_eq!(names(&a), ["cxi0", "cxi1", "cxi2", "cxi3"]);
    assert_eq!(a.rails()[1].pci_bus_id, "0000:cd:00.0".parse().ok());
    assert_eq!((warnings(""), warnings("cxi4: its link is down")), (1, 1));

    assert_eq!(names(&engine("b", &[("nics", "cxi1,cxi4")])), ["cxi1"]);
    assert_eq!(warnings("cxi4: its link is down"), 2);
    assert_refused(Engine::new("c", settings(&[("nics", "cxi4")])), &["cxi4", "link is down"]);
}

fn nics_picks_by_name_or_bus_id() {
    let (a, b) = (engine("a", &[("nics", "CXI3, 0000:cd:00.0")]), engine("b", &[]));
    assert_eq!(names(&a), ["cxi1", "cxi3"]);
    assert_refused(Engine::new("c", settings(&[("nics", "cxi0,cxi9")])), &["cxi9", "cxi3"]);

    // GPU 0's own NIC is not among them.
    let pair = Pair::new(&a, &b, (Gpu(0), Gpu(4)), 2 * MIB);
    let left = sim::rise(|nic| nic.rma_bytes_out, || pair.check(Write, &pair.whole()));
    assert_eq!((left[0], left[2], left[1] + left[3]), (0, 0, 2 * MIB as u64));
}

fn peers_may_have_other_nic_counts() {
    let all: &[usize] = &[0, 1, 2, 3];
    let four = engine("four", &[]);
    for (names, nics) in
        [("cxi2", &[2][..]), ("cxi0,cxi3", &[0, 3]), ("cxi1,cxi2,cxi3", &[1, 2, 3])]
    {
        let fewer = engine("fewer", &[("nics", names)]);
        for (from, to, out, into) in [(&four, &fewer, all, nics), (&fewer, &four, nics, all)] {
            let (left, entered) = stripe(from, to);
            assert_carried_by(left, out);
            assert_carried_by(entered, into);
        }
    }
}

fn eight_engines_fit_on_a_node() {
    let engines: Vec<_> = (0..8).map(|rank| engine(&rank.to_string(), &[])).collect();
    for (from, to) in (0..8).flat_map(|from| (0..8).map(move |to| (from, to))) {
        let pair = Pair::new(&engines[from], &engines[to], (Gpu(from as u32), Host), 8192);
        pair.check(Write, &pair.whole());
    }
    // The figures in docs/slingshot.md: 3 endpoints, 80 receives and up to 8 slots of a bounce pool for each engine.
    assert_eq!(sim::by_nic(|nic| nic.endpoints), [24; 4]);
    assert!(sim::by_nic(|nic| nic.list_entries).iter().all(|&held| held <= 8 * (3 + 80 + 8)));
}

fn too_many_endpoints_name_the_limit() {
    let _first = engine("a", &[]);
    assert_refused(Engine::new("b", Settings::default()), &["used up its endpoints", "`nics`"]);
    assert_eq!(sim::by_nic(|nic| nic.endpoints), [3; 4]);
}

fn the_jobs_vni_is_preferred() {
    let (a, b) = (engine("a", &[]), engine("b", &[("vni", "1024")]));
    Pair::new(&a, &b, (Host, Host), 8192).check_both_ways(&[(0, 0, 8192)]);
}

fn a_peer_on_another_vni_names_the_cure() {
    let [a, b] = ["a", "b"].map(|name| engine(name, &[("vni", "1025")]));
    Pair::new(&a, &b, (Host, Host), 8192).check_both_ways(&[(0, 0, 8192)]);
    let refusal = engine("c", &[]).add_peer(&a.metadata());
    assert_refused(refusal, &["VNI 1025", "VNI 1024", "--network=job_vni"]);
}

fn a_missing_service_names_the_cure() {
    assert_refused(Engine::new("a", Settings::default()), &["srun --network=single_node_vni"]);
}

fn a_vni_outside_the_service_names_the_cure() {
    assert_refused(Engine::new("a", settings(&[("vni", "7")])), &["VNI 7", "srun --network"]);
}

fn nics_without_a_service_are_skipped() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    assert_eq!((names(&a).join(","), warnings("SLINGSHOT_DEVICES")), ("cxi1,cxi3".into(), 4));
    assert_carried_by(stripe(&a, &b).0, &[1, 3]);
}

fn an_idle_engine_sleeps_where_its_descriptor_is_always_readable() {
    let (before, began) = (sim::own_figure(c"polls"), Instant::now());
    assert!(idle_time_in_a_second() < Duration::from_millis(500), "a thread spins");
    let (polls, spent) = (sim::own_figure(c"polls") - before, began.elapsed().as_millis());
    // Each of the 16 queues is due once a millisecond.
    assert!(polls as u128 <= 2 * 16 * spent, "a thread spins: {polls} polls in {spent} ms");
    assert!(sim::own_figure(c"waits") < 2000, "the descriptor is still believed");
}

fn an_idle_engine_sleeps() {
    assert!(idle_time_in_a_second() < Duration::from_millis(100), "a thread spins");
}

fn idle_time_in_a_second() -> Duration {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Host, Host), MIB);
    pair.check(Write, &pair.whole());
    let cpu_time = || {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the call writes only the local.
        unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    };
    let before = cpu_time();
    std::thread::sleep(Duration::from_secs(1));
    cpu_time() - before
}
