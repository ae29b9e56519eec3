//! GPU memory on whichever provider there is, between engines of one process.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use slingrail::Operation::{Read, Write};
use slingrail::{Path, Transfer};

use crate::rig::Kind::{Gpu, Host, Vmm};
use crate::rig::{self, Area, KIB, MIB, Pair, Remote, engine, eventually, sim};
use crate::{bad_pages, read_only};

rig::tests![
    gpu_memory_moves_between_engines,
    vmm_memory_moves_between_engines,
    pieces_that_hop_between_chunks_arrive_when_mapping_fails,
    gpu_memory_is_staged_on_request,
    read_only_gpu_memory_is_never_written,
    bad_pages_at_the_other_end_are_an_error,
    an_engine_goes_on_when_its_neighbours_close,
    a_late_copy_never_lands_after_a_release,
    a_write_fails_only_once_the_targets_gpu_cannot_copy_it,
    a_release_waits_for_the_targets_gpu,
    a_late_copy_never_lands_after_a_deregistration,
    a_busy_gpu_holds_up_no_other_peer,
];

fn gpu_memory_moves_between_engines() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    for kinds in [(Gpu(0), Gpu(5)), (Gpu(2), Host), (Host, Gpu(7))] {
        let pair = Pair::new(&a, &b, kinds, 3 * MIB);
        pair.check_every_shape();
        if pair.here.region.path() == Path::Direct && pair.there.region.path() == Path::Direct {
            assert_eq!(pair.way.peer.counters().staged_bytes, 0);
        }
    }
}

fn vmm_memory_moves_between_engines() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    for kinds in [(Vmm(1), Vmm(6)), (Gpu(1), Vmm(1))] {
        Pair::new(&a, &b, kinds, 6 * MIB).check_every_shape();
    }
}

/// A region is known to be unmappable after its first transfer, so each transfer has new regions.
pub fn pieces_that_hop_between_chunks_arrive_when_mapping_fails() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    sim::cut_link(0, 1);
    for (operation, len) in [(Read, 700), (Write, 700), (Read, 90_000), (Write, 90_000)] {
        let pair = Pair::new(&a, &b, (Vmm(0), Vmm(1)), 8 * MIB);
        pair.check(operation, &rig::hopping(8 * MIB, len));
        assert_eq!(pair.way.peer.counters().mapped_bytes, 0);
    }
}

fn read_only_gpu_memory_is_never_written() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    for kinds in [(Gpu(0), Gpu(5)), (Gpu(0), Vmm(5)), (Host, Gpu(5))] {
        read_only::check_each_keeps_its_rights(&a, &b, kinds);
    }
}

fn bad_pages_at_the_other_end_are_an_error() {
    bad_pages::check_cut_short(&tempfile::tempfile_in("/dev/shm").unwrap(), Gpu(2));
}

fn gpu_memory_is_staged_on_request() {
    let (a, b) = (engine("a", &[]), engine("b", &[("gpu_path", "staged")]));
    let pair = Pair::new(&a, &b, (Gpu(0), Gpu(3)), 3 * MIB);
    assert_eq!(pair.there.region.path(), Path::Staged);
    assert_eq!(pair.there.region.device(), Some(&rig::gpu(3)));
    pair.check_every_shape();
    let counters = pair.way.peer.counters();
    assert_eq!(counters.staged_bytes, counters.bytes);
}

fn an_engine_goes_on_when_its_neighbours_close() {
    let a = engine("a", &[]);
    for ordinal in 0..4 {
        let b = engine("b", &[]);
        for (from, to) in [(&a, &b), (&b, &a), (&a, &a)] {
            let pair = Pair::new(from, to, (Gpu(0), Gpu(ordinal)), MIB);
            pair.check(Write, &pair.whole());
        }
    }
}

const IMPATIENT: &[(&str, &str)] = &[("gpu_path", "staged"), ("timeout", "300ms")];

/// Checks that `let_go` returns only once the GPU's streams run again.
fn outlasts_a_held_copy(let_go: impl FnOnce()) {
    eventually("the copy outlasted the timeout", || rig::warnings("finished no copy") > 0);
    let is_running = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_secs(1));
            is_running.store(true, SeqCst);
            sim::hold_streams(false);
        });
        let_go();
        assert!(is_running.load(SeqCst), "it returned while a copy could still land");
    });
}

fn a_late_copy_never_lands_after_a_release() {
    let (a, b) = (engine("a", IMPATIENT), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Gpu(0), Host), 64 * KIB);
    pair.check(Read, &pair.whole());
    sim::hold_streams(true);
    let late = pair.way.start(Read, &pair.here, None);
    outlasts_a_held_copy(|| drop(late));
    pair.check(Read, &pair.whole());
}

fn a_late_copy_never_lands_after_a_deregistration() {
    let (a, b) = (engine("a", &[]), engine("b", IMPATIENT));
    let pair = Pair::new(&a, &b, (Host, Gpu(0)), 64 * KIB);
    pair.check(Write, &pair.whole());
    sim::hold_streams(true);
    let _late = pair.way.start(Write, &pair.here, None);
    outlasts_a_held_copy(|| drop(pair.there.region));
}

/// Starts a write that the target's GPU does not get to copy.
fn with_a_held_write(timeout: &str, then: impl FnOnce(Transfer)) {
    let (a, b) = (engine("a", &[("timeout", timeout)]), engine("b", IMPATIENT));
    let pair = Pair::new(&a, &b, (Host, Gpu(0)), 64 * KIB);
    pair.check(Write, &pair.whole());
    sim::hold_streams(true);
    then(pair.way.start(Write, &pair.here, None));
    pair.check(Write, &pair.whole());
}

fn a_write_fails_only_once_the_targets_gpu_cannot_copy_it() {
    with_a_held_write("2s", |late| {
        thread::sleep(Duration::from_secs(3));
        outlasts_a_held_copy(|| rig::assert_refused(late.wait(), &["its GPU finishes no copy"]));
    });
}

fn a_release_waits_for_the_targets_gpu() {
    with_a_held_write("10s", |late| outlasts_a_held_copy(|| drop(late)));
}

fn a_busy_gpu_holds_up_no_other_peer() {
    let (a, b) = (engine("a", &[("gpu_path", "staged")]), engine("b", &[]));
    let (healthy, remote) = (Pair::new(&a, &b, (Host, Host), 3 * MIB), Remote::start(4 * MIB));
    let (way, here) = (remote.way_from(&a), Area::new(&a, Gpu(0), 4 * MIB));
    way.round_trip(&here);
    let _model = sim::BusyStream::new(&rig::gpu(0), here.region.address());
    // Its buffers are then unpinned, which waits for every stream.
    drop((remote, way));
    thread::sleep(Duration::from_secs(1));
    healthy.check_every_shape();
}
