//! Transfers that wait for a stream, and streams that wait for a transfer.

use std::thread::sleep;
use std::time::Duration;

use slingrail::Error;
use slingrail::Operation::{Read, Write};
use slingrail::vmm::Stream;

use crate::rig::Kind::{Gpu, Host};
use crate::rig::sim::{self, BusyStream};
use crate::rig::{self, Buffer, KIB, Pair, assert_same, collect, engine, gpu};

rig::tests![
    a_transfer_waits_for_its_stream_for_longer_than_the_timeout,
    a_transfer_and_a_notification_wait_for_all_their_streams,
    a_stream_waits_for_each_transfer_of_a_chain,
    a_cancelled_posting_is_not_started_by_its_stream,
    a_stream_may_wait_for_an_engine_without_a_progress_thread,
    a_stream_is_freed_from_a_transfer_whose_copies_stand_still,
];

const SIZE: usize = 64 * KIB;

fn a_transfer_waits_for_its_stream_for_longer_than_the_timeout() {
    let (a, b) = (engine("a", &[("timeout", "1s")]), engine("b", &[]));
    let (pair, scratch) = (Pair::new(&a, &b, (Gpu(0), Gpu(1)), SIZE), Buffer::new(Gpu(0), SIZE));
    let (before, busy) = (pair.there.fill(), BusyStream::new(&gpu(0), scratch.address()));
    let transfers =
        [&pair.whole()[..], &[]].map(|pieces| pair.way.prepare(Write, &pair.here, pieces));
    transfers.iter().for_each(|transfer| transfer.post_after(&busy.0, Some(b"late")).unwrap());
    transfers[0].hold(&busy.0).unwrap();
    assert!(transfers[0].wait_for(Duration::from_millis(2500)).is_pending());
    assert_same(&pair.there.bytes(), &before);
    assert!(b.notifications().is_empty());

    let late = pair.here.fill();
    drop(busy);
    transfers.iter().for_each(|transfer| transfer.wait().unwrap());
    assert_same(&pair.there.bytes(), &late);
    assert_eq!(collect(&b, 2), [b"late"; 2]);
}

fn a_transfer_and_a_notification_wait_for_all_their_streams() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Gpu(0), Host), SIZE);
    let scratch = [0, 1].map(|at| Buffer::new(Gpu(at), SIZE));
    let [first, second] =
        [0, 1].map(|at| BusyStream::new(&gpu(at), scratch[at as usize].address()));
    let (streams, peer) = ([first.0.clone(), second.0.clone()], a.add_peer(&b.metadata()).unwrap());
    let transfer = pair.way.prepare(Write, &pair.here, &pair.whole());
    peer.notify_after(&streams, b"first").unwrap();
    peer.notify(b"second").unwrap();
    transfer.post_after_all(&streams, Some(b"third")).unwrap();
    drop(second);
    assert!(transfer.wait_for(Duration::from_millis(100)).is_pending());
    assert!(transfer.is_deferred() && !a.is_flushed() && b.notifications().is_empty());

    let late = pair.here.fill();
    drop(first);
    transfer.wait().unwrap();
    assert!(a.is_flushed());
    assert_same(&pair.there.bytes(), &late);
    assert_eq!(collect(&b, 3), [&b"first"[..], b"second", b"third"]);
}

fn a_stream_waits_for_each_transfer_of_a_chain() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let (pair, copy) = (Pair::new(&a, &b, (Gpu(0), Gpu(1)), SIZE), Buffer::new(Gpu(0), SIZE));
    let (wanted, half) = (pair.there.fill(), SIZE / 2);
    let (first, second) = (BusyStream::new(&gpu(0), copy.address()), Stream::new(&gpu(0)).unwrap());
    let transfers = [0, half].map(|at| pair.way.prepare(Read, &pair.here, &[(at, at, half)]));
    for (transfer, after) in transfers.iter().zip([&first.0, &second]) {
        transfer.post_after(after, None).unwrap();
        transfer.hold(&second).unwrap();
    }
    // SAFETY: both outlive the wait below.
    unsafe { second.copy(copy.address(), pair.here.buffer.address(), SIZE) }.unwrap();
    sleep(Duration::from_millis(50));
    assert!(transfers[1].poll().is_pending());
    drop(first);
    second.synchronize().unwrap();
    assert_same(&copy.read(0, SIZE), &wanted);
}

fn a_cancelled_posting_is_not_started_by_its_stream() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let (pair, scratch) = (Pair::new(&a, &b, (Gpu(0), Gpu(1)), SIZE), Buffer::new(Gpu(0), SIZE));
    let [first, second] = [0, 2].map(|at| BusyStream::new(&gpu(0), scratch.address() + at));
    let (before, transfer) =
        (pair.there.fill(), pair.way.prepare(Write, &pair.here, &pair.whole()));
    transfer.post_after(&first.0, None).unwrap();
    transfer.hold(&first.0).unwrap();
    transfer.cancel();
    assert!(matches!(transfer.hold(&first.0), Err(Error::Cancelled(_))));

    transfer.post_after(&second.0, None).unwrap();
    drop(first);
    assert!(transfer.wait_for(Duration::from_millis(100)).is_pending());
    drop(pair.here.region);
    assert!(matches!(transfer.wait(), Err(Error::Cancelled(_))));
    drop(second);
    assert_same(&pair.there.bytes(), &before);
}

fn a_stream_may_wait_for_an_engine_without_a_progress_thread() {
    let (a, b) = (rig::single_threaded("a"), engine("b", &[]));
    let (pair, stream) = (Pair::new(&a, &b, (Gpu(0), Gpu(1)), SIZE), Stream::new(&gpu(0)).unwrap());
    let (wanted, transfer) = (pair.there.fill(), pair.way.prepare(Read, &pair.here, &pair.whole()));
    transfer.post_after(&stream, None).unwrap();
    transfer.hold(&stream).unwrap();
    stream.synchronize().unwrap();
    assert_same(&pair.here.bytes(), &wanted);
    transfer.wait().unwrap();
}

fn a_stream_is_freed_from_a_transfer_whose_copies_stand_still() {
    let (a, b) = (engine("a", &[("timeout", "1s"), ("gpu_path", "staged")]), engine("b", &[]));
    let (pair, stream) = (Pair::new(&a, &b, (Gpu(0), Host), SIZE), Stream::new(&gpu(0)).unwrap());
    pair.check(Read, &pair.whole());
    sim::hold_streams(true);
    let transfer = pair.way.start(Read, &pair.here, None);
    transfer.hold(&stream).unwrap();
    sleep(Duration::from_secs(7));
    sim::hold_streams(false);
    assert!(matches!(transfer.wait(), Err(Error::StreamDeadlock)));
    stream.synchronize().unwrap();
    pair.check(Read, &pair.whole());
}
