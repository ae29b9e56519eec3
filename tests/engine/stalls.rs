//! Nothing slow holds up anything else, or lands late.

use std::thread;
use std::time::Duration;

use slingrail::Operation::{Read, Write};

use crate::rig::Kind::Host;
use crate::rig::{
    self, Area, KIB, MIB, Pair, Remote, SlowPages, Way, assert_same, engine, eventually, scattered,
};

rig::tests![
    small_and_medium_transfers_pass_large_ones,
    nothing_lands_after_a_deregistration_from_a_slow_source,
    reads_that_are_cut_off_half_way_spare_the_other_links,
];

fn small_and_medium_transfers_pass_large_ones() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Host, Host), 32 * MIB);
    // A terabyte each, so that none ends within the test.
    let endless = vec![(0, 0, 32 * MIB); 1 << 15];
    let large = [Write, Read, Write].map(|kind| pair.way.prepare(kind, &pair.here, &endless));
    large.iter().for_each(|transfer| transfer.post(None).unwrap());
    eventually("they began", || pair.way.peer.counters().bytes > 0);
    for (count, pieces) in
        [(16, vec![(0, 0, 4 * KIB)]), (4, scattered(500, 256)), (2, vec![(0, 0, 4 * MIB)])]
    {
        let small: Vec<_> =
            (0..count).map(|_| pair.way.prepare(Read, &pair.here, &pieces)).collect();
        small.iter().for_each(|transfer| transfer.post(Some(b"token")).unwrap());
        small.iter().for_each(|transfer| transfer.wait().unwrap());
    }
    assert!(large.iter().all(|transfer| transfer.poll().is_pending()));
}

fn nothing_lands_after_a_deregistration_from_a_slow_source() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    for pieces in [vec![(0, 0, MIB)], scattered(500, 1000)] {
        let (here, there) = (Area::new(&a, Host, MIB), Area::new(&b, Host, MIB));
        let way = Way::new(&a, &b, &there);
        way.run(Read, &here, &pieces).unwrap();
        let (slow, transfer) = (SlowPages::new(&here), way.prepare(Write, &here, &pieces));
        let left = thread::scope(|scope| {
            scope.spawn(|| transfer.post(None).and_then(|()| transfer.wait()));
            slow.await_fault();
            scope.spawn(|| {
                thread::sleep(Duration::from_millis(500));
                slow.page_in(1);
            });
            drop(there.region);
            there.buffer.read(0, MIB)
        });
        assert_same(&there.buffer.read(0, MIB), &left);
    }
}

fn reads_that_are_cut_off_half_way_spare_the_other_links() {
    let (a, b, remote) = (engine("a", &[]), engine("b", &[]), Remote::start(32 * MIB));
    let healthy = Pair::new(&a, &b, (Host, Host), 8 * MIB);
    let (way, here) = (remote.way_from(&a), Area::new(&a, Host, 32 * MIB));
    for _ in 0..8 {
        let (endless, before) =
            (way.prepare(Read, &here, &vec![(0, 0, 32 * MIB); 1 << 10]), way.peer.counters().bytes);
        endless.post(None).unwrap();
        eventually("it began", || way.peer.counters().bytes > before);
        remote.suspend();
        drop(endless);
        remote.resume();
        healthy.check_both_ways(&healthy.whole());
    }
    assert_eq!(healthy.way.peer.counters().retries, 0);
}
