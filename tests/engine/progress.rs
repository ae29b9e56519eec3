//! Waiting, and what must not hold the engine up: a slow page, a waker and the log.

use std::future::Future;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use slingrail::Operation::{Read, Write};
use slingrail::{Descriptor, Engine, Error, HostBuffer};

use crate::rig::Kind::Host;
use crate::rig::{self, Area, KIB, Pair, Remote, SlowPages, Way, collect, engine, eventually};

rig::tests![
    a_small_copy_that_waits_for_a_page_is_passed_by_the_next,
    a_transfer_and_a_notification_can_be_awaited,
    a_wait_sleeps_until_it_is_woken,
    a_future_that_is_dropped_leaves_no_waker_behind,
    a_waker_that_panics_does_not_cut_a_deregistration_short,
    a_waker_may_block_and_call_the_engine,
    a_log_that_blocks_holds_up_nothing,
    a_notification_that_is_accepted_beside_a_close_arrives,
    exit_does_not_wait_for_a_thread_that_closes_for_ever,
];

const NEVER: Duration = Duration::from_secs(3600);

struct Call<F>(F);

impl<F: Fn()> Wake for Call<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

fn waker(call: impl Fn() + Send + Sync + 'static) -> Waker {
    Arc::new(Call(call)).into()
}

/// Polls only when it has been woken.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    let ((wake, woken), mut future) = (mpsc::channel(), pin!(future));
    let waker = waker(move || _ = wake.send(()));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(result) => return result,
            Poll::Pending => woken.recv().unwrap(),
        }
    }
}

/// Each small transfer after the first takes the fast path.
fn exchange(from: &Engine, to: &Engine) {
    let pair = Pair::new(from, to, (Host, Host), 4 * KIB);
    for operation in [Write, Read, Write] {
        pair.way.start(operation, &pair.here, Some(b"n")).wait().unwrap();
        assert_eq!(collect(to, 1), [b"n"]);
    }
}

fn a_small_copy_that_waits_for_a_page_is_passed_by_the_next() {
    for (operation, is_ours) in [(Read, false), (Read, true), (Write, false), (Write, true)] {
        let [a, b, c] = ["a", "b", "c"].map(|name| engine(name, &[]));
        let pair = Pair::new(&a, &b, (Host, Host), 4 * KIB);
        pair.check_both_ways(&pair.whole());
        let slow = SlowPages::new(if is_ours { &pair.here } else { &pair.there });
        let transfer = pair.way.prepare(operation, &pair.here, &pair.whole());
        thread::scope(|scope| {
            let waiter = scope.spawn(|| transfer.post(None).and_then(|()| transfer.wait()));
            slow.await_fault();
            for (from, to) in [(&c, &a), (&c, &b), (&a, &b), (&b, &a), (&a, &c)] {
                exchange(from, to);
            }
            assert!(!waiter.is_finished());
            slow.page_in(7);
            waiter.join().unwrap().unwrap();
        });
        assert_eq!(pair.here.bytes(), pair.there.bytes());
    }
}

fn a_transfer_and_a_notification_can_be_awaited() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    for size in [4 * KIB, 4096 * KIB] {
        let pair = Pair::new(&a, &b, (Host, Host), size);
        let transfer = pair.way.prepare(Write, &pair.here, &pair.whole());
        for _ in 0..20 {
            let bytes = pair.here.fill();
            thread::scope(|scope| {
                let receiver = scope.spawn(|| block_on(b.next_notifications()));
                transfer.post(Some(b"n")).unwrap();
                block_on(&transfer).unwrap();
                assert_eq!(receiver.join().unwrap().unwrap()[0].message, b"n");
            });
            rig::assert_same(&pair.there.bytes(), &bytes);
        }
    }
}

fn times_asleep() -> u64 {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
    let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    count.unwrap().trim().parse().unwrap()
}

fn a_wait_sleeps_until_it_is_woken() {
    let (a, remote) = (engine("a", &[("timeout", "100s")]), Remote::start(4 * KIB));
    let (way, here) = (remote.way_from(&a), Area::new(&a, Host, 4 * KIB));
    way.round_trip(&here);
    remote.suspend();
    let transfer = way.start(Write, &here, Some(b"n"));
    let (own, before) = (a.add_peer(&a.metadata()).unwrap(), times_asleep());
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(300));
            own.notify(b"own").unwrap();
            thread::sleep(Duration::from_millis(300));
            remote.resume();
        });
        assert_eq!(a.wait_for_notifications(NEVER).unwrap()[0].message, b"own");
        transfer.wait().unwrap();
    });
    // Naps of a millisecond would make that hundreds.
    assert!(times_asleep() - before < 40, "{} sleeps", times_asleep() - before);
    assert_eq!(a.wait_for_notifications(Duration::from_millis(1)).unwrap(), []);
}

fn a_future_that_is_dropped_leaves_no_waker_behind() {
    let (a, task) = (engine("a", &[]), Arc::new(Call(|| ())));
    let waker = Waker::from(task.clone());
    assert!(pin!(a.next_notifications()).poll(&mut Context::from_waker(&waker)).is_pending());
    drop(waker);
    assert_eq!(Arc::strong_count(&task), 1);
}

fn a_waker_that_panics_does_not_cut_a_deregistration_short() {
    static WAS_WOKEN: AtomicBool = AtomicBool::new(false);
    let (a, b, remote) = (engine("a", &[]), engine("b", &[]), Remote::start(4 * KIB));
    let memory = Arc::new(HostBuffer::new(4 * KIB).unwrap());
    let local = a.register(memory.clone()).unwrap();
    let (inward, source) =
        (Way::load(&b, &a.metadata(), &local.metadata()), Area::new(&b, Host, 4 * KIB));
    inward.round_trip(&source);
    // The transfer waits for its first lane, so the deregistration itself ends it.
    remote.suspend();
    let way = remote.way_from(&a);
    let piece = Descriptor {
        local: &local,
        local_offset: 0,
        remote: &way.remote,
        remote_offset: 0,
        len: 1,
    };
    let transfer = way.peer.prepare(Read, [piece]).unwrap();
    transfer.post(None).unwrap();
    let panics = waker(|| assert!(WAS_WOKEN.swap(true, SeqCst), "a waker fails"));
    assert!(transfer.poll_with(&panics).is_pending());
    drop(local);
    assert!(WAS_WOKEN.load(SeqCst) && matches!(transfer.wait(), Err(Error::Cancelled(_))));
    assert!(matches!(inward.start(Write, &source, None).wait(), Err(Error::Refused { .. })));
}

fn a_waker_may_block_and_call_the_engine() {
    let (a, b) = (Arc::new(engine("a", &[])), engine("b", &[]));
    let ((release, released), woken) = (mpsc::channel::<()>(), Arc::new(AtomicUsize::new(0)));
    let (own, count, released) = (a.clone(), woken.clone(), Mutex::new(released));
    let blocks = waker(move || {
        count.store(own.notifications().len() + own.rails().len().min(1), SeqCst);
        let _ = released.lock().unwrap().recv();
    });
    assert!(a.poll_notifications(&blocks).is_pending());
    let peer = b.add_peer(&a.metadata()).unwrap();
    peer.notify(b"first").unwrap();
    eventually("the waker has called the engine", || woken.load(SeqCst) == 2);
    exchange(&b, &a);
    exchange(&a, &b);
    drop(release);
}

fn a_log_that_blocks_holds_up_nothing() {
    let settings = [("notification_limit", "4KiB"), ("notification_overflow", "drop_oldest")];
    let (a, b) = (engine("a", &[]), engine("b", &settings));
    let pair = Pair::new(&a, &b, (Host, Host), 4 * KIB);
    let blocked = rig::block_log();
    // The first notification that is dropped has a warning.
    for _ in 0..200 {
        pair.way.start(Write, &pair.here, Some(&[0; 100])).wait().unwrap();
    }
    assert!((1..200).contains(&b.notifications().len()));
    drop(blocked);
    eventually("the warning is written", || rig::warnings("nobody collects") == 1);
}

fn a_notification_that_is_accepted_beside_a_close_arrives() {
    for _ in 0..10 {
        let (a, b) = (engine("a", &[]), engine("b", &[]));
        let peer = a.add_peer(&b.metadata()).unwrap();
        let sender =
            thread::spawn(move || (0..100_000).take_while(|_| peer.notify(b"n").is_ok()).count());
        let first = b.wait_for_notifications(NEVER).unwrap().len();
        drop(a);
        assert_eq!(sender.join().unwrap(), first + b.notifications().len());
    }
}

fn exit_does_not_wait_for_a_thread_that_closes_for_ever() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Host, Host), 4 * KIB);
    let slow = SlowPages::new(&pair.here);
    let transfer = pair.way.prepare(Read, &pair.here, &pair.whole());
    thread::spawn(move || transfer.post(None).and_then(|()| transfer.wait()));
    slow.await_fault();
    let closer = thread::spawn(|| drop(a));
    // By then it has given the transfer a second to drain, and waits for the copy.
    thread::sleep(Duration::from_secs(2));
    assert!(!closer.is_finished());
    std::process::exit(0);
}
