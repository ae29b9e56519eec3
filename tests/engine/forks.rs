//! A child that is forked while its parent's threads are at work in engines.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::task::{Poll, Waker};
use std::thread;
use std::time::Duration;

use slingrail::Operation::{Read, Write};
use slingrail::{Device, Engine, Error, Heap, HostBuffer, Runtime};

use crate::rig::Kind::{Gpu, Host};
use crate::rig::*;

tests! {
    every_call_on_an_inherited_handle_is_refused,
    handles_are_dropped_in_any_order_while_the_parent_transfers,
    a_child_opens_an_engine_while_the_parent_opens_and_closes_others,
    a_child_opens_an_engine_while_the_parent_registers_and_transfers,
    a_child_and_its_own_child_reach_the_parent,
    a_fork_waits_for_a_line_of_the_log,
    a_child_exits_without_a_call_to_its_parents_gpu_runtime,
    a_child_of_a_gpu_user_is_told_so_and_moves_host_memory,
}

/// Runs `work` on a forked child's copy of `handles`, and then `exit` with all its handlers.
#[track_caller]
fn in_child<T>(handles: &mut T, work: impl FnOnce(T)) {
    let mut status = -1;
    // SAFETY: the child never returns, so it may take the handles. Its alarm ends it if it hangs.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(60);
                let outcome = catch_unwind(AssertUnwindSafe(|| work(std::ptr::read(handles))));
                libc::exit(outcome.is_err().into());
            }
            child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
        }
    }
    assert_ne!(status, libc::SIGALRM, "the child hung");
    assert_eq!(status, 0, "the child failed");
}

/// Runs `work` while two threads each repeat `load`.
fn under_load(load: impl Fn() + Sync, work: impl FnOnce()) {
    // A thread that starts holds a lock of the standard library, which a child's threads need.
    let (started, is_over) = (Barrier::new(3), AtomicBool::new(false));
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                started.wait();
                while !is_over.load(SeqCst) {
                    load();
                }
            });
        }
        started.wait();
        let outcome = catch_unwind(AssertUnwindSafe(work));
        is_over.store(true, SeqCst);
        outcome.unwrap();
    });
}

fn use_an_own_engine() {
    let engine = single_threaded("own");
    let pair = Pair::new(&engine, &engine, (Host, Host), 64 * KIB);
    pair.check(Write, &pair.whole());
}

fn every_call_on_an_inherited_handle_is_refused() {
    let (a, mut remote) = (engine("a", &[("timeout", "1h")]), Remote::start(KIB));
    let (way, here) = (remote.way_from(&a), Area::new(&a, Host, KIB));
    let (heap, bytes) = (Heap::new(&a, Arc::new(HostBuffer::new(KIB).unwrap())), here.fill());
    let (heap, idle) = (heap.unwrap(), way.prepare(Write, &here, &[(0, 0, 1)]));
    remote.suspend();
    let running = way.start(Write, &here, Some(b"once"));
    in_child(&mut (), |()| {
        let is_closed = |result: Result<(), Error>| matches!(result, Err(Error::Closed));
        for transfer in [&idle, &running] {
            assert!(is_closed(transfer.post(None)) && is_closed(transfer.wait()));
            let (waker, long) = (Waker::noop(), Duration::MAX);
            for poll in [transfer.poll(), transfer.poll_with(waker), transfer.wait_for(long)] {
                assert!(poll.map(is_closed) == Poll::Ready(true));
            }
            transfer.cancel();
            transfer.estimate();
        }
        assert!(is_closed(way.try_prepare(Read, &here, &[(0, 0, 1)]).map(drop)));
        assert!(is_closed(way.peer.prepare_repeated(Read, []).map(drop)));
        assert!(is_closed(way.peer.load_region(&remote.metadata[1]).map(drop)));
        assert!(is_closed(way.peer.notify(b"from the child")));
        assert!(is_closed(a.add_peer(&remote.metadata[0]).map(drop)));
        assert!(is_closed(here.buffer.register(&a).map(drop)));
        assert!(is_closed(heap.take(1).map(drop)));
        a.progress();
        a.log_counters();
        assert!(a.notifications().is_empty());
    });
    remote.resume();
    running.wait().unwrap();
    assert_eq!((remote.collect(1), remote.bytes()), (vec![b"once".to_vec()], bytes));
}

fn handles_are_dropped_in_any_order_while_the_parent_transfers() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let [busy, pair] = [(); 2].map(|()| Pair::new(&a, &b, (Host, Host), MIB));
    let transfer = pair.way.prepare(Write, &pair.here, &pair.whole());
    let (mut handles, mut random) = ((transfer, pair, a, b), random());
    let load = || busy.way.run(Read, &busy.here, &busy.whole()).unwrap();
    under_load(load, || {
        for _ in 0..10 {
            let (bytes, seed) = (handles.1.here.fill(), random.u64(..));
            handles.0.post(None).unwrap();
            in_child(&mut handles, |(transfer, Pair { way, here, there }, a, b)| {
                let mut all: Vec<Box<dyn Send>> = vec![Box::new(transfer), Box::new(way)];
                all.extend([here, there].map(|area| Box::new(area) as _));
                all.extend([a, b].map(|engine| Box::new(engine) as _));
                fastrand::Rng::with_seed(seed).shuffle(&mut all);
            });
            handles.0.wait().unwrap();
            assert_same(&handles.1.there.bytes(), &bytes);
        }
    });
    // The parent's files and listeners are still there for a newcomer.
    let late = engine("late", &[]);
    Way::new(&late, &handles.3, &handles.1.there).round_trip(&Area::new(&late, Host, KIB));
    assert_eq!(unusual_warnings(), 0);
}

fn a_child_opens_an_engine_while_the_parent_opens_and_closes_others() {
    let load = || drop(single_threaded("busy"));
    // The first fork finds libfabric starting.
    under_load(load, || (0..6).for_each(|_| in_child(&mut (), |()| use_an_own_engine())));
}

fn a_child_opens_an_engine_while_the_parent_registers_and_transfers() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let load = || {
        let pair = Pair::new(&a, &b, (Host, Host), KIB);
        pair.check(Read, &pair.whole());
    };
    under_load(load, || (0..6).for_each(|_| in_child(&mut (), |()| use_an_own_engine())));
}

fn a_child_and_its_own_child_reach_the_parent() {
    let parent = engine("parent", &[]);
    let pair = Pair::new(&parent, &parent, (Host, Host), 64 * KIB);
    pair.check_both_ways(&pair.whole());
    let use_engine = |engine: &Engine| {
        let (way, here) = (Way::new(engine, &parent, &pair.there), Area::new(engine, Host, KIB));
        way.round_trip(&here);
        way.start(Write, &here, Some(engine.name().as_bytes())).wait().unwrap();
    };
    in_child(&mut (), |()| {
        let child = engine("child", &[]);
        in_child(&mut (), |()| use_engine(&engine("grandchild", &[])));
        use_engine(&child);
    });
    assert_eq!(collect(&parent, 2), [&b"grandchild"[..], b"child"]);
    pair.check_both_ways(&pair.whole());
}

fn a_fork_waits_for_a_line_of_the_log() {
    let (a, logging) = (engine("a", &[]), Arc::new(Barrier::new(2)));
    let (is_first, its_logging) = (AtomicBool::new(true), logging.clone());
    // It holds the lock of stderr, which the child's log needs too.
    let slow_writer = move || {
        let stderr = std::io::stderr().lock();
        if is_first.swap(false, SeqCst) {
            its_logging.wait();
            thread::sleep(Duration::from_millis(200));
        }
        stderr
    };
    let (log, ended) = (tracing_subscriber::fmt().with_writer(slow_writer), Barrier::new(2));
    thread::scope(|scope| {
        scope.spawn(|| {
            tracing::subscriber::with_default(log.finish(), || a.log_counters());
            ended.wait();
        });
        logging.wait();
        let outcome = catch_unwind(|| in_child(&mut (), |()| use_an_own_engine()));
        ended.wait();
        outcome.unwrap();
    });
}

fn a_child_exits_without_a_call_to_its_parents_gpu_runtime() {
    let _engine = engine("a", &[]);
    // libfabric's destructor makes this call.
    sim::hold_call(Some(c"hsa_shut_down"));
    let outcome = catch_unwind(|| in_child(&mut (), |()| ()));
    sim::hold_call(None);
    outcome.unwrap();
}

fn a_child_of_a_gpu_user_is_told_so_and_moves_host_memory() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let [busy, pair] = [(); 2].map(|()| Pair::new(&a, &b, (Gpu(0), Kind::Vmm(1)), MIB));
    pair.check_both_ways(&pair.whole());
    let mut handles = (pair, a, b);
    let load = || busy.way.run(Write, &busy.here, &busy.whole()).unwrap();
    under_load(load, || {
        for _ in 0..3 {
            in_child(&mut handles, |handles| {
                let before = warnings("could not");
                drop(handles);
                assert_eq!(warnings("could not"), before);
                assert_refused(Device::new(Runtime::Hip, 0).map_err(Error::from), &["fork"]);
                use_an_own_engine();
            });
        }
    });
    handles.0.check_both_ways(&handles.0.whole());
}
