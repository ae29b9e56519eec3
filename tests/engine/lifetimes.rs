//! Handles that go while work is in flight, and many engines and threads at once.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use slingrail::Operation::{Read, Write};
use slingrail::{Error, HostBuffer};

use crate::rig::Kind::Host;
use crate::rig::{
    self, Area, KIB, MIB, Pair, Remote, Way, assert_same, collect, engine, eventually, scattered,
};

rig::tests![
    handles_outlive_their_engine,
    a_region_keeps_its_memory,
    many_suspended_peers_leave_buffers_for_another,
    a_forked_child_that_drops_its_handles_spares_the_parent,
    nothing_lands_after_a_release,
    nothing_lands_after_a_peers_removal,
    nothing_lands_after_a_deregistration,
    nothing_of_a_silent_writer_lands_after_a_deregistration,
    a_deregistered_region_is_out_of_reach,
    notifications_leave_before_the_engine_closes,
    an_engine_closes_with_messages_unread,
    engines_and_peers_leave_no_descriptors,
    four_engines_exchange_with_each_other,
    threads_share_an_engine,
];

const LARGE: usize = 32 * MIB;

/// Fails if anything changes the buffer from now on.
#[track_caller]
fn assert_still(buffer: &rig::Buffer) {
    let zeros = vec![0; LARGE];
    buffer.write(0, &zeros);
    thread::sleep(Duration::from_millis(200));
    assert_same(&buffer.read(0, LARGE), &zeros);
}

fn handles_outlive_their_engine() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Host, Host), LARGE);
    pair.there.fill();
    let transfer = pair.way.start(Read, &pair.here, None);
    drop(a);
    assert!(matches!(transfer.wait(), Ok(()) | Err(Error::Closed)));
    assert_still(&pair.here.buffer);

    assert!(matches!(transfer.post(None).and_then(|()| transfer.wait()), Err(Error::Closed)));
    assert!(matches!(pair.way.run(Write, &pair.here, &[(0, 0, 1)]), Err(Error::Closed)));
    assert!(matches!(pair.way.peer.notify(b"late"), Err(Error::Closed)));
    assert_eq!((pair.way.peer.name(), pair.here.region.size()), ("b", LARGE));
}

fn a_forked_child_that_drops_its_handles_spares_the_parent() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Host, Host), KIB);
    let mut status = -1;
    // SAFETY: the child only drops its copies of the handles, and ends by itself or by its alarm.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(5);
                let dropped = std::panic::catch_unwind(AssertUnwindSafe(|| drop((pair, a, b))));
                libc::_exit(dropped.is_err().into());
            }
            child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
        }
    }
    pair.check_both_ways(&pair.whole());
    assert_eq!(status, 0);
}

fn many_suspended_peers_leave_buffers_for_another() {
    let (a, b) = (engine("a", &[("timeout", "1h")]), engine("b", &[]));
    let (here, pieces) = (Area::new(&a, Host, 16 * MIB), scattered(8000, 1000));
    let sleepers: Vec<_> = (0..16).map(|_| Remote::start(16 * MIB)).collect();
    let ways: Vec<_> = sleepers.iter().map(|remote| remote.way_from(&a)).collect();
    ways.iter().for_each(|way| way.run(Write, &here, &pieces[..100]).unwrap());
    sleepers.iter().for_each(Remote::suspend);
    let stuck: Vec<_> = ways.iter().map(|way| way.prepare(Write, &here, &pieces)).collect();
    stuck.iter().for_each(|transfer| transfer.post(None).unwrap());
    thread::sleep(Duration::from_millis(200));

    let healthy = Pair::new(&a, &b, (Host, Host), 16 * MIB);
    let transfer = healthy.way.prepare(Write, &healthy.here, &pieces);
    transfer.post(None).unwrap();
    eventually("the healthy peer was served", || transfer.poll().is_ready());
    transfer.wait().unwrap();
    sleepers.iter().for_each(Remote::resume);
    stuck.iter().for_each(|transfer| transfer.wait().unwrap());
}

fn a_region_keeps_its_memory() {
    let a = engine("a", &[]);
    let buffer = Arc::new(HostBuffer::new(KIB).unwrap());
    let watcher = Arc::downgrade(&buffer);
    let region = a.register(buffer).unwrap();
    assert!(watcher.upgrade().is_some());
    drop(region);
    assert!(watcher.upgrade().is_none());
}

fn nothing_lands_after_a_release() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Host, Host), LARGE);
    pair.there.fill();
    let transfer = pair.way.start(Read, &pair.here, None);
    eventually("it began", || pair.way.peer.counters().bytes > 0);
    drop(transfer);
    assert_still(&pair.here.buffer);
    pair.check(Read, &pair.whole());
}

fn nothing_lands_after_a_peers_removal() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let Pair { way, here, there } = Pair::new(&a, &b, (Host, Host), LARGE);
    there.fill();
    let transfer = way.start(Read, &here, None);
    eventually("it began", || way.peer.counters().bytes > 0);
    drop(way);
    assert_still(&here.buffer);
    assert!(matches!(transfer.post(None).and_then(|()| transfer.wait()), Err(Error::Cancelled(_))));
    Way::new(&a, &b, &there).round_trip(&here);
}

fn nothing_lands_after_a_deregistration() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    for operation in [Read, Write] {
        let Pair { way, here, there } = Pair::new(&a, &b, (Host, Host), LARGE);
        let transfer = way.prepare(operation, &here, &[(0, 0, LARGE)]);
        let (source, sink) = if operation == Read { (there, here) } else { (here, there) };
        source.fill();
        transfer.post(None).unwrap();
        eventually("it began", || way.peer.counters().bytes > 0);
        drop(sink.region);
        assert_still(&sink.buffer);
        let outcome = transfer.wait();
        let is_expected =
            matches!(outcome, Ok(()) | Err(Error::Cancelled(_) | Error::Refused { .. }));
        assert!(is_expected, "{outcome:?}");
    }
}

fn nothing_of_a_silent_writer_lands_after_a_deregistration() {
    let (b, mut writer) = (engine("b", &[("timeout", "2s")]), rig::Remote::start(LARGE));
    let there = Area::new(&b, Host, LARGE);
    writer.repeat(Write, &b, &there);
    eventually("it began", || there.buffer.read(0, 1) == [rig::Remote::WRITTEN]);
    writer.suspend();
    drop(there.region);
    there.buffer.write(0, &vec![0; LARGE]);
    writer.resume();
    thread::sleep(Duration::from_millis(500));
    assert_same(&there.buffer.read(0, LARGE), &vec![0; LARGE]);
}

fn a_deregistered_region_is_out_of_reach() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Host, Host), MIB);
    pair.check(Write, &pair.whole());
    let Pair { way, here, there } = pair;
    drop(there.region);
    // The same addresses, registered anew, are another region.
    let again = Area::of(&b, there.buffer);
    let (ours, theirs) = (here.fill(), again.fill());
    for pieces in [vec![(0, 0, MIB)], scattered(500, 50)] {
        for operation in [Read, Write] {
            let transfer = way.prepare(operation, &here, &pieces);
            transfer.post(Some(b"never")).unwrap();
            let outcome = transfer.wait();
            assert!(matches!(outcome, Err(Error::Refused { .. })), "{outcome:?}");
        }
    }
    assert_same(&here.bytes(), &ours);
    assert_same(&again.bytes(), &theirs);
    assert_eq!(b.notifications(), []);
    Way::new(&a, &b, &again).round_trip(&here);
}

fn notifications_leave_before_the_engine_closes() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let peer = a.add_peer(&b.metadata()).unwrap();
    (0..20).for_each(|index| peer.notify(&[index]).unwrap());
    drop((peer, a));
    assert_eq!(collect(&b, 20).concat(), Vec::from_iter(0..20));
}

fn an_engine_closes_with_messages_unread() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let peer = a.add_peer(&b.metadata()).unwrap();
    peer.notify(b"read").unwrap();
    assert_eq!(collect(&b, 1), [b"read"]);
    (0..20_000).for_each(|_| peer.notify(b"unread").unwrap());
    drop(b);
    Pair::new(&a, &a, (Host, Host), KIB).check_both_ways(&[(0, 0, KIB)]);
}

fn engines_and_peers_leave_no_descriptors() {
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let cycle = || {
        let (a, b) = (engine("a", &[]), engine("b", &[]));
        (0..5).for_each(|_| Pair::new(&a, &b, (Host, Host), KIB).check(Write, &[(0, 0, KIB)]));
    };
    cycle();
    let before = descriptors();
    (0..4).for_each(|_| cycle());
    assert_eq!(descriptors(), before);
}

fn four_engines_exchange_with_each_other() {
    let engines = ["0", "1", "2", "3"].map(|name| engine(name, &[]));
    thread::scope(|scope| {
        for from in &engines {
            scope.spawn(|| {
                for to in &engines {
                    let pair = Pair::new(from, to, (Host, Host), MIB);
                    pair.check_both_ways(&scattered(20, 40 * KIB));
                    pair.way.peer.notify(from.name().as_bytes()).unwrap();
                }
            });
        }
    });
    for engine in &engines {
        let mut senders = collect(engine, 4).concat();
        senders.sort_unstable();
        assert_eq!(senders, b"0123");
    }
}

fn threads_share_an_engine() {
    const THREADS: u8 = 6;
    const ROUNDS: u8 = 10;
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    thread::scope(|scope| {
        for id in 0..THREADS {
            let (a, b) = (&a, &b);
            scope.spawn(move || {
                for round in 0..ROUNDS {
                    let pair = Pair::new(a, b, (Host, Host), 256 * KIB);
                    drop(pair.way.start(Read, &pair.here, None));
                    pair.check_both_ways(&scattered(100, 1 << (round + 1)));
                    pair.way.start(Write, &pair.here, Some(&[id, round])).wait().unwrap();
                }
            });
        }
    });
    let notes = collect(&b, usize::from(THREADS * ROUNDS));
    for id in 0..THREADS {
        let rounds = notes.iter().filter(|note| note[0] == id).map(|note| note[1]);
        assert_eq!(Vec::from_iter(rounds), Vec::from_iter(0..ROUNDS));
    }
}
