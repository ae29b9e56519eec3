//! The fast path: what it saves, and its notifications under faults.

use std::sync::Arc;
use std::time::Duration;

use super::network::{Medium, Outage};
use super::process::{Kind, plan};
use super::scenarios::Pair;
use super::{TIMEOUT, millis};
use crate::error::Error;
use crate::plan::{Operation, Piece};
use crate::request::Job;
use crate::wire::{Body, encode_note};

const LEN: u64 = 64;

/// A job whose lane is up, and whose region is leased. Returns the place that it writes.
fn warm_write(pair: &mut Pair) -> (Arc<Job>, [(usize, usize); 1]) {
    let [local, remote] =
        [&mut pair.initiator, &mut pair.target].map(|it| it.register(vec![LEN], 1, Kind::Host));
    let (regions, piece) =
        ((&local, &pair.target.export(&remote)), Piece { local: 0, remote: 0, len: LEN });
    let job = plan(&pair.peer_info, Operation::Write, regions, [piece]).unwrap();
    pair.initiator.post(&job, None);
    pair.run(millis(500));
    assert!(matches!(job.outcome(), Some(Ok(()))));
    (job, [(remote.address as usize, LEN as usize)])
}

fn post_with_note(pair: &mut Pair, job: &Arc<Job>) {
    let before = pair.initiator.fast_requests;
    pair.initiator.post(job, Some(encode_note("initiator", b"hello")));
    assert_eq!(pair.initiator.fast_requests, before + 1);
}

/// Runs both ends until the target has one notification, and cuts the first NIC off before the reply.
fn deliver_and_lose_the_reply(pair: &mut Pair) {
    for _ in 0..100 {
        pair.initiator.turn();
        pair.network.borrow_mut().advance(millis(1));
        pair.target.turn();
        if pair.arrived() == 1 {
            return pair.set(0, Some(Outage::Silent));
        }
    }
    panic!("no notification has arrived");
}

#[test]
fn a_write_in_a_message_and_its_notification_take_one_round_trip() {
    let mut pair = Pair::new(Medium::Connected, 1);
    let (job, _) = warm_write(&mut pair);
    pair.network.borrow_mut().tap = Some(Vec::new());
    post_with_note(&mut pair, &job);
    pair.run(millis(500));
    let sent = pair.network.borrow_mut().tap.take().unwrap();
    let bodies: Vec<_> = sent.iter().map(|(.., head)| head.body).collect();
    assert!(matches!(bodies[..], [Body::Write(_), Body::Reply(_)]), "{bodies:?}");
    assert!(matches!(job.outcome(), Some(Ok(()))) && pair.arrived() == 1);
}

#[test]
fn a_write_whose_reply_is_lost_does_not_land_again_behind_its_notification() {
    let mut pair = Pair::new(Medium::Connected, 2);
    let (job, place) = warm_write(&mut pair);
    post_with_note(&mut pair, &job);
    deliver_and_lose_the_reply(&mut pair);
    let heap = pair.network.borrow().heap.clone();
    heap.store(&place, &[0xAB; LEN as usize]);
    pair.run(TIMEOUT);
    assert!(
        matches!(job.outcome(), Some(Ok(())))
            && pair.initiator.control.totals().rails[0].retries == 1
    );
    assert_eq!((heap.load(&place), pair.arrived()), (vec![0xAB; LEN as usize], 0));
}

#[test]
fn a_sender_that_was_suspended_for_an_hour_gets_an_error_and_repeats_nothing() {
    for is_standalone in [true, false] {
        let mut pair = Pair::new(Medium::Connected, 1);
        let (job, _) = warm_write(&mut pair);
        if is_standalone {
            pair.notify()
        } else {
            post_with_note(&mut pair, &job)
        }
        deliver_and_lose_the_reply(&mut pair);
        for _ in 0..10_000 {
            pair.target.turn();
            pair.network.borrow_mut().advance(Duration::from_millis(400));
        }
        pair.initiator.turn();
        pair.set(0, None);
        pair.run(TIMEOUT);
        assert_eq!(pair.arrived(), 0);
        let note = encode_note("initiator", b"later");
        let error = match is_standalone {
            true => pair.initiator.tick().notify(&pair.peer_info, note, None).unwrap_err(),
            false => job.outcome().unwrap().unwrap_err(),
        };
        assert!(
            matches!(&error, Error::System { reason, .. } if reason.contains("suspended")),
            "{error}"
        );
        pair.notify();
        pair.run(TIMEOUT);
        assert_eq!(pair.arrived(), 1);
    }
}
