//! Peers, links and operations that fail on the simulated cxi.

use std::thread;
use std::time::Duration;

use slingrail::Operation::{Read, Write};
use slingrail::{Engine, Error, Operation, Peer, Transfer};

use crate::rig::Kind::{Gpu, Host, Vmm};
use crate::rig::sim::{self, ALL};
use crate::rig::{
    self, Area, KIB, MIB, Pair, Piece, Remote, assert_refused, assert_same, collect, engine,
    eventually, scattered, single_threaded,
};

rig::tests![
    a_killed_peer_spares_the_others { SIM_CXI_CLOSE_WAIT_MS = "3000" },
    a_dead_peer_that_the_nic_never_reports_is_cut_off { SIM_CXI_ERROR_DELAY_MS = "600000" },
    a_dead_node_holds_up_no_other_peer {
        SIM_CXI_CLOSE_WAIT_MS = "3000",
        SIM_CXI_ERROR_DELAY_MS = "30000"
    },
    a_suspended_peer_spares_the_others { SIM_CXI_CLOSE_WAIT_MS = "3000" },
    suspended_peers_do_not_keep_the_buffers,
    old_metadata_never_reaches_a_restarted_process,
    endless_eagain_ends_at_the_deadline,
    endless_eagain_on_one_nic_fails_over,
    a_failed_operation_fails_one_transfer,
    a_passing_fault_of_the_network_fails_no_transfer,
    lost_acknowledgements_repeat_no_notification,
    a_paused_peer_gets_its_notifications_however_late,
    a_gpu_whose_nic_fails_uses_the_others { SIM_CXI_CLOSE_WAIT_MS = "3000" },
    a_target_whose_nic_fails_is_reached_by_the_others,
    a_nic_that_is_down_from_the_start_is_reported,
    packed_pieces_fail_over,
    a_target_with_one_thread_fails_over,
    a_link_that_dies_under_unread_notifications_is_left { SIM_CXI_ERROR_DELAY_MS = "600000" },
    notifications_survive_the_loss_of_each_rail,
    with_every_link_down_the_peer_is_lost_and_comes_back,
];

/// Well above the second that the simulated NIC takes to report a dead peer or link.
const TIMEOUT: (&str, &str) = ("timeout", "3s");

#[track_caller]
fn assert_lost(transfer: &Transfer) {
    let outcome = transfer.wait();
    assert!(matches!(outcome, Err(Error::PeerLost { .. })), "{outcome:?}");
}

fn endpoints_replaced() -> usize {
    rig::logged("INFO", "replacing an endpoint")
}

/// Keeps a healthy pair busy until `failing` has ended. None of its operations may have to go again.
fn keep_busy(healthy: &Pair, failing: &Transfer) {
    while failing.poll().is_pending() {
        healthy.check(Write, &[(0, 0, 64 * KIB)]);
        healthy.check(Read, &scattered(100, 100));
        thread::sleep(Duration::from_millis(20));
    }
    assert_eq!(healthy.way.peer.counters().retries, 0);
}

fn a_killed_peer_spares_the_others() {
    let (a, b, remote) = (engine("a", &[TIMEOUT]), engine("b", &[]), Remote::start(32 * MIB));
    let healthy = Pair::new(&a, &b, (Host, Host), 64 * KIB);
    let (way, here) = (remote.way_from(&a), Area::new(&a, Gpu(0), 32 * MIB));
    sim::set_rate(ALL, 16 * MIB);
    let failing = way.start(Read, &here, Some(b"never"));
    eventually("it began", || way.peer.counters().bytes > 0);
    drop(remote);
    keep_busy(&healthy, &failing);
    assert_lost(&failing);
    healthy.check_both_ways(&healthy.whole());
    assert_eq!(endpoints_replaced(), 0, "that blocks the engine");
}

fn a_dead_peer_that_the_nic_never_reports_is_cut_off() {
    let (a, b, remote) = (engine("a", &[TIMEOUT]), engine("b", &[]), Remote::start(4 * MIB));
    let (way, here) = (remote.way_from(&a), Area::new(&a, Host, 4 * MIB));
    way.round_trip(&here);
    drop(remote);
    assert_lost(&way.start(Read, &here, None));
    assert!(endpoints_replaced() > 0);
    // The simulator aborts if a region is closed while an operation still uses it.
    drop(here);
    Pair::new(&a, &b, (Host, Host), 3 * MIB).check_every_shape();
}

/// With a real NIC's timing. The healthy pair's short timeout makes any stall an error.
fn a_dead_node_holds_up_no_other_peer() {
    let (a, b) = (engine("a", &[TIMEOUT]), engine("b", &[("timeout", "2s")]));
    let (healthy, remote) = (Pair::new(&b, &a, (Host, Host), 64 * KIB), Remote::start(16 * MIB));
    let (way, here) = (remote.way_from(&a), Area::new(&a, Host, 16 * MIB));
    way.round_trip(&here);
    drop(remote);
    let failing = way.start(Write, &here, None);
    keep_busy(&healthy, &failing);
    assert_lost(&failing);
}

fn a_suspended_peer_spares_the_others() {
    let (a, b, mut remote) = (engine("a", &[TIMEOUT]), engine("b", &[]), Remote::start(4 * MIB));
    let healthy = Pair::new(&a, &b, (Host, Host), 64 * KIB);
    let (way, here) = (remote.way_from(&a), Area::new(&a, Host, 4 * MIB));
    way.round_trip(&here);
    remote.suspend();
    // Its NIC still serves RMA, but packed pieces need the process.
    way.round_trip(&here);
    let failing = way.prepare(Read, &here, &scattered(10_000, 256));
    failing.post(Some(b"never")).unwrap();
    keep_busy(&healthy, &failing);
    assert!(matches!(failing.wait(), Err(Error::Stalled { .. })), "its NIC answers");

    let bytes = here.fill();
    remote.resume();
    way.start(Write, &here, Some(b"awake")).wait().unwrap();
    assert_eq!(remote.notifications(), [b"awake"]);
    assert_same(&here.bytes(), &bytes);
}

fn suspended_peers_do_not_keep_the_buffers() {
    let one_nic = [("timeout", "1s"), ("nics", "cxi0")];
    let (a, b, pieces) = (engine("a", &one_nic), engine("b", &[]), scattered(6000, 1000));
    let (here, mut sleepers) = (Area::new(&a, Host, 8 * MIB), Vec::new());
    for _ in 0..4 {
        let remote = Remote::start(8 * MIB);
        let way = remote.way_from(&a);
        eventually("it answered", || way.run(Write, &here, &pieces).is_ok());
        remote.suspend();
        assert!(way.run(Write, &here, &pieces).is_err());
        sleepers.push(remote);
    }
    let healthy = Pair::new(&a, &b, (Host, Host), 8 * MIB);
    eventually("buffers were free", || healthy.way.run(Write, &here, &pieces).is_ok());
    sleepers.iter().for_each(Remote::resume);
    for remote in &sleepers {
        eventually("it woke", || remote.way_from(&a).run(Read, &here, &pieces).is_ok());
    }
}

fn old_metadata_never_reaches_a_restarted_process() {
    let (a, first) = (engine("a", &[]), Remote::start(MIB));
    let (old, here) = (first.way_from(&a), Area::new(&a, Host, MIB));
    old.round_trip(&here);
    drop(first);
    let mut second = Remote::start(MIB);

    let bytes = here.fill();
    for pieces in [vec![(0, 0, MIB)], scattered(500, 50), vec![]] {
        for operation in [Write, Read] {
            let transfer = old.prepare(operation, &here, &pieces);
            transfer.post(Some(b"stale")).unwrap();
            assert_refused(transfer.wait(), &["another process has taken its address"]);
        }
    }
    assert_same(&here.bytes(), &bytes);
    second.way_from(&a).start(Read, &here, Some(b"fresh")).wait().unwrap();
    assert_same(&here.bytes(), &vec![0; MIB]);
    assert_eq!(second.notifications(), [b"fresh"]);
}

fn endless_eagain_ends_at_the_deadline() {
    let (a, b) = (engine("a", &[TIMEOUT]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Gpu(0), Host), 3 * MIB);
    pair.check(Write, &pair.whole());
    sim::set_eagain(ALL, true);
    assert_lost(&pair.way.start(Read, &pair.here, Some(b"never")));
    let bytes = pair.here.fill();
    sim::set_eagain(ALL, false);
    pair.way.start(Write, &pair.here, Some(b"later")).wait().unwrap();
    assert_same(&pair.here.bytes(), &bytes);
    assert_eq!(collect(&b, 1), [b"later"]);
}

fn endless_eagain_on_one_nic_fails_over() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Gpu(0), Gpu(4)), 3 * MIB);
    pair.check(Write, &pair.whole());
    sim::set_eagain(0, true);
    let left = sim::rise(|nic| nic.rma_bytes_out, || pair.check(Write, &pair.whole()));
    assert_eq!((left[0], pair.way.peer.counters().failovers), (0, 1));
}

fn a_failed_operation_fails_one_transfer() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Gpu(0), Gpu(4)), 8 * MIB);
    for operation in [Write, Read] {
        sim::fail_rma(1);
        let failed = pair.way.start(operation, &pair.here, Some(b"never"));
        assert_refused(failed.wait(), &["refused", "Input/output error"]);
        pair.check(operation, &pair.whole());
    }
    pair.way.peer.notify(b"only this").unwrap();
    assert_eq!(collect(&b, 1), [b"only this"]);
}

fn a_passing_fault_of_the_network_fails_no_transfer() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Gpu(0), Gpu(4)), 8 * MIB);
    pair.check_both_ways(&pair.whole());
    // CANCELED, CONN_CLOSED, RESOURCE_BUSY and UNCOR_TRNSNT, all of which are FI_EIO.
    for (code, is_delivered) in [(54, false), (54, true), (53, false), (60, false), (10, true)] {
        for operation in [Write, Read] {
            let before = pair.way.peer.counters().retries;
            sim::fail_transmits(1, code, is_delivered);
            pair.check(operation, &pair.whole());
            assert!(pair.way.peer.counters().retries > before);
            pair.check(operation, &pair.whole());
        }
    }
}

fn a_paused_peer_gets_its_notifications_however_late() {
    let (a, mut remote) = (engine("a", &[("timeout", "500ms")]), Remote::start(MIB));
    let (way, here) = (remote.way_from(&a), Area::new(&a, Host, MIB));
    remote.suspend();
    let notes: Vec<_> = (0..200).map(|index| vec![index; usize::from(index) * 100]).collect();
    notes.iter().for_each(|note| way.peer.notify(note).unwrap());
    for _ in 0..3 {
        assert_refused(way.run(Read, &here, &[(0, 0, MIB)]), &["no progress", "suspended"]);
    }
    remote.resume();
    assert!(remote.collect(notes.len()) == notes);
    way.round_trip(&here);
}

fn lost_acknowledgements_repeat_no_notification() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Gpu(0), Gpu(4)), MIB);
    pair.check(Write, &pair.whole());
    sim::lose_acks(2);
    pair.way.peer.notify(&[0]).unwrap();
    for round in 1..4 {
        let bytes = pair.here.fill();
        sim::lose_acks(1);
        pair.way.start(Write, &pair.here, Some(&[round])).wait().unwrap();
        assert_same(&pair.there.bytes(), &bytes);
    }
    assert_eq!(collect(&b, 4), [[0], [1], [2], [3]]);
}

fn moved(nic: i32) -> u64 {
    sim::counters(nic).rma_bytes_out + sim::counters(nic).rma_bytes_in
}

#[track_caller]
fn await_return(pair: &Pair, nic: i32, operation: Operation) {
    eventually("the rail was taken back", || {
        let start = moved(nic);
        pair.way.run(operation, &pair.here, &[(0, 0, MIB)]).unwrap();
        moved(nic) - start == MIB as u64
    });
}

/// Takes a link down under a transfer, which must still end well and notify once, and back up.
fn fail_over(pair: &Pair, target: &Engine, nic: i32, operation: Operation, pieces: &[Piece]) {
    let (source, sink) =
        if operation == Write { (&pair.here, &pair.there) } else { (&pair.there, &pair.here) };
    let (bytes, before) = (source.fill(), pair.way.peer.counters());
    let transfer = pair.way.prepare(operation, &pair.here, pieces);
    let carried =
        || moved(nic) + sim::counters(nic).message_bytes_out + sim::counters(nic).message_bytes_in;

    let start = carried();
    sim::set_rate(nic, MIB);
    transfer.post(Some(b"once")).unwrap();
    eventually("it began", || carried() > start + 64 * KIB as u64);
    sim::set_link(nic, false);
    sim::set_rate(nic, 0);
    transfer.wait().unwrap();
    let landed = sink.bytes();
    for &(local, remote, len) in pieces {
        let (from, to) = if operation == Write { (local, remote) } else { (remote, local) };
        assert_same(&landed[to..][..len], &bytes[from..][..len]);
    }
    let after = pair.way.peer.counters();
    assert!(after.failovers > before.failovers && after.retries > before.retries, "{after:?}");
    assert_eq!(after.bytes - before.bytes, transfer.size() as u64);

    sim::set_link(nic, true);
    await_return(pair, nic, operation);
    assert_eq!(collect(target, 1), [b"once"]);
}

fn a_gpu_whose_nic_fails_uses_the_others() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Gpu(0), Gpu(4)), 8 * MIB);
    fail_over(&pair, &b, 0, Write, &pair.whole());
    fail_over(&pair, &b, 0, Read, &pair.whole());
}

fn a_target_whose_nic_fails_is_reached_by_the_others() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Gpu(2), Vmm(7)), 8 * MIB);
    fail_over(&pair, &b, 3, Write, &pair.whole());
}

fn a_nic_that_is_down_from_the_start_is_reported() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Gpu(0), Gpu(4)), MIB);
    sim::set_link(0, false);
    pair.check_both_ways(&pair.whole());
    assert_eq!(rig::warnings("lane from cxi0"), 1);
}

fn packed_pieces_fail_over() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Gpu(0), Gpu(4)), 6 * MIB);
    fail_over(&pair, &b, 0, Write, &scattered(5000, 1000));
    fail_over(&pair, &b, 2, Read, &scattered(5000, 1000));
}

fn a_target_with_one_thread_fails_over() {
    let (a, b) = (engine("a", &[]), single_threaded("b"));
    let pair = Pair::new(&a, &b, (Gpu(0), Gpu(4)), 8 * MIB);
    fail_over(&pair, &b, 0, Write, &pair.whole());
}

/// Suspends the peer, and sends more than it has receives for and than a link gets buffers for.
fn leave_unread(peer: &Peer, remote: &Remote) -> Vec<Vec<u8>> {
    let notes: Vec<_> = (0..40).map(|index| vec![index; 10 * KIB]).collect();
    remote.suspend();
    notes.iter().for_each(|note| peer.notify(note).unwrap());
    notes
}

fn a_link_that_dies_under_unread_notifications_is_left() {
    let (a, mut remote) = (engine("a", &[("timeout", "30s")]), Remote::start(MIB));
    let (way, here) = (remote.way_from(&a), Area::new(&a, Host, MIB));
    way.round_trip(&here);
    let mut notes = Vec::new();
    let sent = sim::rise(
        |nic| nic.message_bytes_out,
        || {
            notes = leave_unread(&way.peer, &remote);
            thread::sleep(Duration::from_millis(200));
        },
    );
    sim::set_link((0..4).max_by_key(|&nic| sent[nic as usize]).unwrap(), false);
    remote.resume();
    assert!(remote.collect(notes.len()) == notes && way.peer.counters().failovers > 0);
}

fn notifications_survive_the_loss_of_each_rail() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let (peer, mut sent) = (a.add_peer(&b.metadata()).unwrap(), 0u8);
    let mut send = || {
        let batch: Vec<_> = (sent..sent + 20).map(|index| vec![index; 10 * KIB]).collect();
        batch.iter().for_each(|note| peer.notify(note).unwrap());
        sent += 20;
        batch
    };
    for _ in 0..3 {
        let carried = sim::rise(|nic| nic.message_bytes_out, || assert!(send() == collect(&b, 20)));
        let carrier = (0..4).max_by_key(|&nic| carried[nic as usize]).unwrap();
        let in_flight = send();
        sim::set_link(carrier, false);
        assert!([in_flight, send()].concat() == collect(&b, 40));
    }
    sim::set_link(ALL, true);
    assert!(send() == collect(&b, 20));
}

fn with_every_link_down_the_peer_is_lost_and_comes_back() {
    let (a, b) = (engine("a", &[TIMEOUT]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Host, Gpu(1)), 3 * MIB);
    pair.check(Write, &pair.whole());
    sim::set_link(ALL, false);
    assert_lost(&pair.way.start(Write, &pair.here, Some(b"never")));
    sim::set_link(ALL, true);
    pair.check_every_shape();
    assert_eq!(b.notifications(), []);
}
