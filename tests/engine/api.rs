//! What the API promises on every provider: bytes, notifications, counters, and refusals.

use std::sync::Arc;
use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};

use slingrail::Operation::{Read, Write};
use slingrail::{Descriptor, Engine, Error, Heap, HostBuffer, Memory, Pattern, Repeat, Settings};

use crate::rig::Kind::Host;
use crate::rig::{
    self, Area, KIB, MIB, Pair, Remote, Way, assert_refused, assert_same, collect, engine,
    eventually, pattern, scattered, single_threaded,
};

rig::tests![
    pieces_of_every_shape_arrive,
    another_process_is_reached,
    an_engine_is_its_own_peer,
    a_transfer_spans_several_regions,
    a_pattern_repeats_in_every_layer,
    a_heap_hands_out_registered_memory,
    a_notification_follows_its_data,
    notifications_of_any_size_arrive_whole_and_in_order,
    a_full_inbox_refuses_and_loses_nothing,
    engines_without_a_progress_thread_move_unpolled,
    a_caller_that_posts_without_pause_starves_no_peer,
    empty_transfers_move_nothing_and_notify,
    a_transfer_can_be_posted_again,
    counters_add_up,
    estimates_learn_from_transfers,
    damaged_metadata_is_refused,
    ranges_outside_a_region_are_refused,
    handles_of_other_engines_are_refused,
    bad_memory_is_refused,
    limits_are_named,
    bad_settings_are_named,
    the_environment_overrides_a_setting { SLINGRAIL_TIMEOUT = "soon" },
];

fn engines() -> (Engine, Engine) {
    (engine("a", &[]), engine("b", &[]))
}

fn pieces_of_every_shape_arrive() {
    let (a, b) = engines();
    Pair::new(&a, &b, (Host, Host), 5 * MIB).check_every_shape();
}

fn another_process_is_reached() {
    let (a, mut remote) = (engine("a", &[]), Remote::start(3 * MIB));
    let (way, here) = (remote.way_from(&a), Area::new(&a, Host, 3 * MIB));
    way.round_trip(&here);
    way.start(Write, &here, Some(b"done")).wait().unwrap();
    assert_eq!(remote.notifications(), [b"done"]);
}

fn an_engine_is_its_own_peer() {
    let a = engine("a", &[]);
    let pair = Pair::new(&a, &a, (Host, Host), 3 * MIB);
    pair.check_every_shape();
    pair.way.peer.notify(b"to myself").unwrap();
    assert_eq!(collect(&a, 1), [b"to myself"]);
}

fn a_pattern_repeats_in_every_layer() {
    let ((a, b), layer) = (engines(), 512 * KIB);
    let Pair { way, here, there } = Pair::new(&a, &b, (Host, Host), 4 * layer);
    let pieces = [scattered(300, 200), vec![(200 * KIB, 300 * KIB, 150 * KIB)]].concat();
    let pattern = Pattern::from_iter(pieces.iter().copied());
    let repeat = |(local_offset, remote_offset)| Repeat {
        local: &here.region,
        local_offset,
        remote: &way.remote,
        remote_offset,
        pattern: &pattern,
    };
    let layers = [(0, 3 * layer), (layer + 1, 0), (3 * layer, layer + 5)];
    let (sent, mut expected) = (here.fill(), there.fill());
    let transfer = way.peer.prepare_repeated(Write, layers.map(repeat)).unwrap();
    transfer.post(None).and_then(|()| transfer.wait()).unwrap();
    for (ours, theirs) in layers {
        for &(local, remote, len) in &pieces {
            expected[theirs + remote..][..len].copy_from_slice(&sent[ours + local..][..len]);
        }
    }
    assert_same(&there.bytes(), &expected);
    for beyond in [(0, 4 * layer - 449 * KIB), (usize::MAX, 0)] {
        let refused = way.peer.prepare_repeated(Read, [(0, 0), beyond].map(repeat));
        assert_refused(refused, &["repeat 1 lies outside"]);
    }
}

fn a_transfer_spans_several_regions() {
    let (a, b) = engines();
    let areas = |engine| [(); 6].map(|()| Area::new(engine, Host, 96 * KIB));
    let (sources, targets) = (areas(&a), areas(&b));
    let peer = a.add_peer(&b.metadata()).unwrap();
    let remotes = targets.each_ref().map(|area| peer.load_region(&area.region.metadata()).unwrap());
    let (bytes, len) = (sources.each_ref().map(Area::fill), 16 * KIB);
    let transposed = (0..36).map(|index| Descriptor {
        local: &sources[index / 6].region,
        local_offset: index % 6 * len,
        remote: &remotes[index % 6],
        remote_offset: index / 6 * len,
        len,
    });
    let transfer = peer.prepare(Write, transposed).unwrap();
    transfer.post(None).unwrap();
    transfer.wait().unwrap();
    for (index, target) in targets.iter().enumerate() {
        let column = bytes.each_ref().map(|source| &source[index * len..][..len]);
        assert_same(&target.bytes(), &column.concat());
    }
}

fn a_notification_follows_its_data() {
    let (a, b) = engines();
    let pair = Pair::new(&a, &b, (Host, Host), 3 * MIB);
    for round in 0..10 {
        let bytes = pair.here.fill();
        let transfer = pair.way.start(Write, &pair.here, Some(&[round]));
        assert_eq!(collect(&b, 1), [[round]]);
        assert_same(&pair.there.bytes(), &bytes);
        transfer.wait().unwrap();
    }
}

fn notifications_of_any_size_arrive_whole_and_in_order() {
    let (a, b) = engines();
    let peer = a.add_peer(&b.metadata()).unwrap();
    let mut random = rig::random();
    let sizes = [0, 1, 16 * MIB].into_iter().chain((0..200).map(|_| 1 << random.usize(..18)));
    let sent: Vec<_> = sizes.zip(0..).map(|(len, seed)| pattern(seed, len)).collect();
    sent.iter().for_each(|message| peer.notify(message).unwrap());
    assert!(collect(&b, sent.len()) == sent);

    peer.notify(b"signed").unwrap();
    eventually("it arrived", || b.notifications().pop().is_some_and(|note| note.sender == "a"));
}

fn a_full_inbox_refuses_and_loses_nothing() {
    let (a, b) = (engine("a", &[]), engine("b", &[("notification_limit", "64KiB")]));
    let (peer, mut accepted) = (a.add_peer(&b.metadata()).unwrap(), Vec::new());
    let refusal = (0..1000).find_map(|seed| {
        let message = pattern(seed, 4 * KIB);
        peer.notify(&message).map(|()| accepted.push(message)).err()
    });
    assert!(matches!(refusal, Some(Error::NotificationsFull(_))), "{refusal:?}");
    assert!(collect(&b, accepted.len()) == accepted);
    eventually("there was room again", || peer.notify(b"more").is_ok());
    assert_eq!(collect(&b, 1), [b"more"]);
}

fn engines_without_a_progress_thread_move_unpolled() {
    let (a, b) = (single_threaded("a"), single_threaded("b"));
    let pair = Pair::new(&a, &b, (Host, Host), MIB);
    let bytes = pair.here.fill();
    let transfer = pair.way.start(Write, &pair.here, Some(b"unpolled"));
    eventually("it ended", || transfer.poll_with(std::task::Waker::noop()).is_ready());
    transfer.wait().unwrap();
    assert_eq!(collect(&b, 1), [b"unpolled"]);
    assert_same(&pair.there.bytes(), &bytes);
}

/// On one host a small transfer ends within its posting, so this caller never polls.
fn a_caller_that_posts_without_pause_starves_no_peer() {
    let (a, b) = engines();
    let (out, back) = (Pair::new(&a, &b, (Host, Host), KIB), Pair::new(&b, &a, (Host, Host), KIB));
    let again = out.way.start(Read, &out.here, None);
    thread::scope(|scope| {
        let initiator = scope.spawn(|| {
            for _ in 0..200 {
                let transfer = back.way.start(Write, &back.here, Some(b"confirm this"));
                while transfer.poll().is_pending() {
                    thread::sleep(Duration::from_millis(1));
                }
                transfer.wait().unwrap();
            }
        });
        let deadline = Instant::now() + Duration::from_secs(20);
        while !initiator.is_finished() {
            assert!(Instant::now() < deadline, "the remote initiator is still waiting");
            again.wait().unwrap();
            again.post(None).unwrap();
        }
    });
}

fn empty_transfers_move_nothing_and_notify() {
    let (a, b) = engines();
    let pair = Pair::new(&a, &b, (Host, Host), KIB);
    pair.check_both_ways(&[]);
    pair.check_both_ways(&[(KIB, KIB, 0), (1, 2, 3), (0, 0, 0)]);
    let empty = pair.way.prepare(Read, &pair.here, &[]);
    assert_eq!(empty.size(), 0);
    empty.post(Some(b"")).unwrap();
    empty.wait().unwrap();
    assert_eq!(collect(&b, 1), [b""]);
}

fn a_transfer_can_be_posted_again() {
    let (a, mut remote) = (engine("a", &[]), rig::Remote::start(8 * MIB));
    let (way, here) = (remote.way_from(&a), Area::new(&a, Host, 8 * MIB));
    let transfer = way.prepare(Write, &here, &[(0, 0, 8 * MIB)]);
    assert!(matches!(transfer.poll(), Poll::Ready(Err(Error::NotPosted))));

    // It cannot end while its peer has yet to answer.
    remote.suspend();
    transfer.post(Some(b"cancelled")).unwrap();
    assert!(matches!(transfer.post(None), Err(Error::StillRunning)));
    transfer.cancel();
    assert!(matches!(transfer.wait(), Err(Error::Cancelled(_))));
    remote.resume();

    for round in 0..3 {
        let bytes = here.fill();
        transfer.post(Some(&[round])).unwrap();
        transfer.wait().unwrap();
        assert_same(&remote.bytes(), &bytes);
    }
    assert_eq!(remote.notifications(), [[0], [1], [2]]);
}

fn counters_add_up() {
    let (a, b) = engines();
    let pair = Pair::new(&a, &b, (Host, Host), 3 * MIB);
    pair.check_both_ways(&pair.whole());
    pair.check(Write, &scattered(1000, 10));
    let counters = pair.way.peer.counters();
    assert_eq!(counters.bytes, 6 * MIB as u64 + 10_000);
    assert_eq!((counters.retries, counters.failovers, counters.staged_bytes), (0, 0, 0));
    assert!((3..1000).contains(&counters.operations), "{counters:?}");

    let total =
        |engine: &Engine| engine.rails().iter().map(|rail| rail.counters.bytes).sum::<u64>();
    assert_eq!((total(&a), total(&b)), (counters.bytes, 0));
}

fn estimates_learn_from_transfers() {
    let (a, b) = engines();
    let pair = Pair::new(&a, &b, (Host, Host), 8 * MIB);
    let sized = |len| pair.way.prepare(Write, &pair.here, &[(0, 0, len)]);
    let (half, whole) = (sized(4 * MIB), sized(8 * MIB));
    let guess = whole.estimate();
    assert!(guess.duration > Duration::ZERO && guess.margin == guess.duration, "{guess:?}");
    pair.check(Write, &pair.whole());
    let measured = whole.estimate();
    assert!(measured.margin < measured.duration, "{measured:?}");
    assert!(half.estimate().duration < measured.duration);
}

/// Each prefix of the blob, the blob with each byte altered, and the blob with more after it.
fn damaged(blob: &[u8]) -> Vec<Vec<u8>> {
    let altered = |index| [&blob[..index], &[blob[index] ^ 0x41], &blob[index + 1..]].concat();
    let variants = (0..blob.len()).flat_map(|index| [blob[..index].to_vec(), altered(index)]);
    variants.chain([[blob, &[0]].concat(), vec![0xff; MIB]]).collect()
}

fn damaged_metadata_is_refused() {
    let (a, b) = engines();
    let pair = Pair::new(&a, &b, (Host, Host), KIB);
    let (of_engine, of_region) = (b.metadata(), pair.there.region.metadata());
    for blob in damaged(&of_engine).iter().chain([&of_region]) {
        assert!(matches!(a.add_peer(blob), Err(Error::Metadata(_))));
    }
    for blob in damaged(&of_region).iter().chain([&of_engine, &pair.here.region.metadata()]) {
        assert!(matches!(pair.way.peer.load_region(blob), Err(Error::Metadata(_))));
    }
    let mut newer = of_engine;
    newer[4] += 1;
    assert_refused(a.add_peer(&newer), &["version"]);
    pair.check_both_ways(&pair.whole());
}

fn ranges_outside_a_region_are_refused() {
    let (a, b) = engines();
    let pair = Pair::of(&a, &b, Area::new(&a, Host, 100), Area::new(&b, Host, 200));
    let huge = usize::MAX;
    for piece in [(0, 0, 101), (0, 101, 100), (101, 0, 0), (1, 1, huge), (huge, 0, 2), (0, huge, 2)]
    {
        for index in [0, 1, 40] {
            let mut pieces = vec![(0, 0, 1); 50];
            pieces[index] = piece;
            let transfer = pair.way.try_prepare(Write, &pair.here, &pieces);
            assert_refused(transfer, &[&format!("descriptor {index} lies outside")]);
        }
    }
    pair.check_both_ways(&[(0, 100, 100)]);
}

fn handles_of_other_engines_are_refused() {
    let (a, b) = engines();
    let pair = Pair::new(&a, &b, (Host, Host), KIB);
    assert_refused(pair.way.try_prepare(Write, &pair.there, &pair.whole()), &["another engine"]);
    let crossed = Way { peer: a.add_peer(&a.metadata()).unwrap(), remote: pair.way.remote.clone() };
    assert_refused(crossed.try_prepare(Write, &pair.here, &pair.whole()), &["not one of peer"]);
}

fn bad_memory_is_refused() {
    let a = engine("a", &[]);
    let area = Area::new(&a, Host, 4 * KIB);
    let address = area.buffer.address();
    for (address, len) in
        [(0, 1), (usize::MAX, 0), (address, usize::MAX), (4096, 1), (address, 1 << 46)]
    {
        // SAFETY: none of these can be registered.
        let result = unsafe { a.register_raw(address, len) };
        assert!(matches!(result, Err(Error::InvalidArgument(_))), "{result:?}");
    }
}

fn limits_are_named() {
    let (a, b) = engines();
    let pair = Pair::new(&a, &b, (Host, Host), KIB);
    let (long, transfer) = (vec![0; 16 * MIB + 1], pair.way.prepare(Write, &pair.here, &[]));
    assert_refused(pair.way.peer.notify(&long), &["notification", "16777216"]);
    assert_refused(transfer.post(Some(&long)), &["notification", "16777216"]);
    transfer.post(None).unwrap();

    let (local, remote) = (&pair.here.region, &pair.way.remote);
    let piece = Descriptor { local, local_offset: 0, remote, remote_offset: 0, len: 1 };
    assert_refused(pair.way.peer.prepare(Write, std::iter::repeat(piece)), &["descriptors"]);
    let of_unknown_length =
        std::iter::successors(Some(piece), |_| Some(Descriptor { len: 0, ..piece }));
    assert_refused(pair.way.peer.prepare(Write, of_unknown_length), &["descriptors"]);
    assert_refused(Engine::new(&"n".repeat(5000), Settings::default()), &["name", "4096"]);
}

fn bad_settings_are_named() {
    let refusal = |pairs: &[_]| Engine::new("a", rig::settings(pairs));
    assert_refused(refusal(&[("provider", "pigeon")]), &["pigeon"]);
    assert_refused(refusal(&[("topology", "/nowhere/node.xml")]), &["topology", "/nowhere"]);
}

fn the_environment_overrides_a_setting() {
    let refusal = Engine::new("a", rig::settings(&[("timeout", "1s")]));
    assert_refused(refusal, &["SLINGRAIL_TIMEOUT", "soon"]);
}

fn a_heap_hands_out_registered_memory() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let (buffer, here) = (Arc::new(HostBuffer::new(MIB).unwrap()), Area::new(&a, Host, 1001));
    let heap = Heap::new(&b, buffer.clone()).unwrap();
    let way = Way::load(&a, &b.metadata(), &heap.region().metadata());
    let mut slots: Vec<_> = (0..1024).map(|_| heap.take(1001).unwrap()).collect();
    assert_refused(heap.take(1), &["0 in all", "drop some slots"]);
    assert_eq!(rig::logged("INFO", "registered"), 2);

    let freed = slots.drain(10..12).map(|slot| slot.offset()).min();
    assert_refused(heap.take(usize::MAX), &["2048 in all"]);
    let slot = heap.take(2048).unwrap();
    assert_eq!((Some(slot.offset()), slot.address()), (freed, buffer.address() + 10 * KIB));
    drop((heap, slots));
    let (sent, mut landed) = (here.fill(), [0; 1001]);
    way.run(Write, &here, &[(0, slot.offset(), 1001)]).unwrap();
    buffer.read(slot.offset(), &mut landed).unwrap();
    assert_same(&landed, &sent);
    drop(slot);
    assert!(way.run(Write, &here, &[(0, 0, 1)]).is_err());
}
