//! Orders of events that the schedules reach too rarely, or for which the model is too lenient.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::network::{Medium, Network, Outage};
use super::process::{Kind, Process, ROOMY_INBOX, plan};
use super::{TIMEOUT, millis};
use crate::error::Error;
use crate::plan::{Operation, Piece};
use crate::request::{Job, LoadedPeer};
use crate::wire::{Body, Reply, encode_note};

/// The initiator has the first `rails` NICs, and the target the others.
pub(super) struct Pair {
    pub initiator: Process,
    pub target: Process,
    pub peer_info: Arc<LoadedPeer>,
    pub network: Rc<RefCell<Network>>,
    target_runs: bool,
}

impl Pair {
    pub fn new(kind: Medium, rails: usize) -> Self {
        Self::with_streams(kind, rails, 1)
    }

    fn with_streams(kind: Medium, rails: usize, streams: usize) -> Self {
        let network = Rc::new(RefCell::new(Network::new(kind, 2 * rails, streams, 0)));
        let mut initiator = Process::start(&network, 0..rails, 1, false, ROOMY_INBOX);
        let target = Process::start(&network, rails..2 * rails, 2, false, ROOMY_INBOX);
        let peer_info = initiator.add_peer(target.metadata.clone()).unwrap();
        Self { initiator, target, peer_info, network, target_runs: true }
    }

    /// Posts a small write between regions that prefer the first rail.
    fn write(&mut self) -> Arc<Job> {
        self.write_bytes(64, false)
    }

    /// A write of one piece, from a GPU if `staged`.
    fn write_bytes(&mut self, len: u64, staged: bool) -> Arc<Job> {
        let local =
            self.initiator.register(vec![len], 1, if staged { Kind::Staged } else { Kind::Host });
        let remote = self.target.register(vec![len], 1, Kind::Host);
        let (regions, piece) =
            ((&local, &self.target.export(&remote)), Piece { local: 0, remote: 0, len });
        let job = plan(&self.peer_info, Operation::Write, regions, [piece]).unwrap();
        self.initiator.post(&job, None);
        job
    }

    pub fn notify(&mut self) {
        self.initiator
            .tick()
            .notify(&self.peer_info, encode_note("initiator", b"hello"), None)
            .unwrap();
    }

    pub fn set(&mut self, nic: usize, outage: Option<Outage>) {
        self.network.borrow_mut().outages[nic] = outage;
    }

    pub fn run(&mut self, time: Duration) {
        for _ in 0..time.as_millis() / 10 {
            self.network.borrow_mut().advance(millis(10));
            self.initiator.turn();
            if self.target_runs {
                self.target.turn();
            }
        }
    }

    pub fn arrived(&self) -> usize {
        self.target.inbox.collect().0.len()
    }
}

#[test]
fn a_target_is_reached_although_a_nic_on_each_side_is_silent() {
    let mut pair = Pair::new(Medium::Slingshot, 4);
    [0, 4].into_iter().for_each(|nic| pair.set(nic, Some(Outage::Silent)));
    let job = pair.write();
    pair.run(TIMEOUT / 3);
    assert!(matches!(job.outcome(), Some(Ok(()))), "{:?}", job.outcome());
}

#[test]
fn notifications_leave_a_silent_nic() {
    let mut pair = Pair::new(Medium::Slingshot, 2);
    pair.set(0, Some(Outage::Silent));
    pair.notify();
    pair.run(TIMEOUT / 2);
    assert_eq!(pair.arrived(), 1);
}

#[test]
fn a_window_of_notifications_goes_on_after_its_acks_were_lost() {
    let mut pair = Pair::new(Medium::Slingshot, 1);
    pair.write();
    pair.run(millis(300));
    pair.target_runs = false;
    (0..100).for_each(|_| pair.notify());
    pair.run(millis(500));
    pair.set(1, Some(Outage::Loud));
    pair.target_runs = true;
    pair.run(millis(200));
    pair.set(1, None);
    pair.run(TIMEOUT);
    assert_eq!(pair.arrived(), 100);
}

#[test]
fn the_silence_before_a_cancel_does_not_count_against_a_later_transfer() {
    let mut pair = Pair::new(Medium::Connected, 1);
    pair.target_runs = false;
    let cancelled = pair.write();
    pair.run(millis(100));
    pair.initiator.tick().cancel(&cancelled, "it takes too long");
    pair.run(2 * TIMEOUT);
    let job = pair.write();
    pair.target_runs = true;
    pair.run(TIMEOUT / 2);
    assert!(matches!(job.outcome(), Some(Ok(()))), "{:?}", job.outcome());
}

#[test]
fn a_rail_that_returns_is_taken_back() {
    for kind in [Medium::Connected, Medium::Slingshot, Medium::Leased] {
        let mut pair = Pair::new(kind, 2);
        let bytes_after = |pair: &mut Pair, outage, transfers| {
            pair.set(0, outage);
            for _ in 0..transfers {
                pair.write();
                pair.run(TIMEOUT / 3);
            }
            pair.initiator.control.totals().rails.iter().map(|rail| rail.bytes).collect::<Vec<_>>()
        };
        assert_eq!(bytes_after(&mut pair, None, 1), [64, 0]);
        assert_eq!(bytes_after(&mut pair, Some(Outage::Silent), 2), [64, 128]);
        let before = bytes_after(&mut pair, None, 1);
        assert_eq!(bytes_after(&mut pair, None, 1), [before[0] + 64, before[1]]);
    }
}

#[test]
fn a_silent_peer_is_given_up_when_the_timeout_is_over() {
    for (kind, rails) in [(Medium::Connected, 1), (Medium::Connected, 3), (Medium::Slingshot, 3)] {
        let mut pair = Pair::new(kind, rails);
        pair.write();
        pair.run(millis(300));
        (rails..2 * rails).for_each(|nic| pair.set(nic, Some(Outage::Silent)));
        let job = pair.write();
        pair.run(TIMEOUT - millis(50));
        assert!(job.is_running());
        pair.run(millis(100));
        assert!(matches!(job.outcome(), Some(Err(Error::PeerLost { .. }))), "{:?}", job.outcome());
    }
}

#[test]
fn a_staged_write_that_was_cancelled_never_lands_on_a_later_one() {
    for is_suspended in [false, true] {
        let mut pair = Pair::new(Medium::Slingshot, 2);
        let remote = pair.target.register(vec![64], 1, Kind::Host);
        let (heap, exported) = (pair.network.borrow().heap.clone(), pair.target.export(&remote));
        let write = |pair: &mut Pair, byte, staged| {
            let local = pair.initiator.register(
                vec![64],
                1,
                if staged { Kind::Staged } else { Kind::Host },
            );
            heap.store(&[(local.address as usize, 64)], &[byte; 64]);
            let piece = Piece { local: 0, remote: 0, len: 64 };
            let job =
                plan(&pair.peer_info, Operation::Write, (&local, &exported), [piece]).unwrap();
            pair.initiator.post(&job, None);
            pair.run(millis(300));
            job
        };
        write(&mut pair, 1, false);
        // A suspended target leaves the write unread. Otherwise the write hangs in the network.
        pair.target_runs = !is_suspended;
        pair.set(0, (!is_suspended).then_some(Outage::Silent));
        let cancelled = write(&mut pair, 2, true);
        pair.initiator.tick().cancel(&cancelled, "it takes too long");
        pair.run(millis(300));
        let later = write(&mut pair, 3, false);
        pair.run(TIMEOUT / 2);
        pair.set(0, None);
        pair.target_runs = true;
        pair.run(millis(300));
        assert!(matches!(later.outcome(), Some(Ok(()))), "{:?}", later.outcome());
        assert_eq!(heap.load(&[(remote.address as usize, 64)]), [3; 64]);
    }
}

#[test]
fn a_cancelled_write_never_lands_at_whatever_step_its_target_was_suspended() {
    for (kind, steps) in
        [Kind::Host, Kind::Gpu].into_iter().flat_map(|kind| (0..30).map(move |n| (kind, n)))
    {
        let mut pair = Pair::new(Medium::Leased, 1);
        let (local, remote) =
            (pair.initiator.register(vec![64], 1, kind), pair.target.register(vec![64], 1, kind));
        let heap = pair.network.borrow().heap.clone();
        heap.store(&[(local.address as usize, 64)], &[1; 64]);
        let target_bytes = || heap.load(&[(remote.address as usize, 64)]);
        let pieces = [0, 16, 32, 48].map(|at| Piece { local: at, remote: at, len: 8 });
        let regions = (&local, &pair.target.export(&remote));
        let job = plan(&pair.peer_info, Operation::Write, regions, pieces).unwrap();
        pair.initiator.post(&job, None);
        pair.network.borrow_mut().gpus_hurry = true;
        pair.run(millis(10 * steps));

        pair.target_runs = false;
        pair.run(millis(100));
        pair.initiator.tick().cancel(&job, "it takes too long");
        pair.run(millis(300));
        assert!(!job.is_running());
        let before = target_bytes();
        pair.target_runs = true;
        pair.run(millis(300));
        assert_eq!(target_bytes(), before, "after {steps} steps");
        if steps == 29 {
            assert_eq!((before[0], pair.network.borrow().settlements > 0), (1, kind == Kind::Gpu));
        }
    }
}

#[test]
fn a_transfer_for_which_the_rail_never_has_room_ends_although_the_peer_answers() {
    let mut pair = Pair::new(Medium::Host, 1);
    pair.network.borrow_mut().is_jammed = true;
    let job = pair.write();
    for _ in 0..11 {
        pair.notify();
        pair.run(TIMEOUT / 10);
    }
    assert!(matches!(job.outcome(), Some(Err(Error::Stalled { .. }))), "{:?}", job.outcome());
    assert_eq!(pair.arrived(), 11);
}

#[test]
fn small_and_medium_transfers_pass_any_number_of_large_ones() {
    for (kind, streams) in [(Medium::Connected, 3), (Medium::Connected, 1), (Medium::Slingshot, 1)]
    {
        for staged in [false, true] {
            let mut pair = Pair::with_streams(kind, 1, streams);
            let large: Vec<_> = (0..40).map(|_| pair.write_bytes(40_000, staged)).collect();
            pair.run(millis(200));
            let others = [64, 500, 5000].map(|len| pair.write_bytes(len, staged));
            pair.run(millis(400));
            assert!(others.iter().all(|job| matches!(job.outcome(), Some(Ok(())))), "{kind:?}");
            assert!(large.iter().all(|job| job.is_running()));
        }
    }
}

#[test]
fn large_transfers_take_turns() {
    let mut pair = Pair::new(Medium::Slingshot, 1);
    let longer = pair.write_bytes(400_000, false);
    pair.run(millis(100));
    let shorter = pair.write_bytes(20_000, false);
    pair.run(millis(1000));
    assert!(longer.is_running() && matches!(shorter.outcome(), Some(Ok(()))));
}

#[test]
fn a_gpu_that_stands_still_holds_up_only_what_waits_for_it() {
    let mut pair = Pair::with_streams(Medium::Connected, 1, 3);
    pair.network.borrow_mut().gpus_stall_until = 3 * TIMEOUT;
    let (kept, cancelled) = (pair.write_bytes(64, true), pair.write_bytes(64, true));
    pair.run(millis(300));
    pair.initiator.tick().cancel(&cancelled, "it takes too long");
    for _ in 0..5 {
        let other = pair.write();
        pair.run(TIMEOUT / 2);
        assert!(matches!(other.outcome(), Some(Ok(()))), "{:?}", other.outcome());
        assert!(cancelled.is_running(), "it was given up while its copy could still land");
    }
    pair.run(TIMEOUT);
    assert!(matches!(cancelled.outcome(), Some(Err(Error::Cancelled(_)))));
    assert!(!kept.is_running());
}

#[test]
fn a_transfer_succeeds_although_another_worker_sees_the_peer_leave_first() {
    let mut pair = Pair::with_streams(Medium::Host, 1, 3);
    let job = pair.write_bytes(5000, false);
    pair.run(millis(500));
    pair.initiator.post(&job, Some(encode_note("initiator", b"the last")));
    while pair.arrived() == 0 {
        pair.run(millis(10));
    }
    let Pair { mut initiator, target, network, .. } = pair;
    network.borrow_mut().advance(millis(100));
    target.close();
    for workers in [0b110, 0b111].into_iter().flat_map(|workers| [workers; 20]) {
        network.borrow_mut().advance(millis(10));
        initiator.turn_of(workers, 0, true, 1 << 20);
    }
    assert!(matches!(job.outcome(), Some(Ok(()))), "{:?}", job.outcome());
}

#[test]
fn a_staged_transfer_leaves_a_silent_nic() {
    let mut pair = Pair::new(Medium::Slingshot, 2);
    pair.set(0, Some(Outage::Silent));
    let job = pair.write_bytes(64, true);
    pair.run(TIMEOUT / 2);
    assert!(matches!(job.outcome(), Some(Ok(()))), "{:?}", job.outcome());
}

#[test]
fn no_key_that_a_peer_was_given_reaches_the_bytes_of_another() {
    let network = Rc::new(RefCell::new(Network::new(Medium::Slingshot, 13, 1, 0)));
    let start =
        |nic: usize| Process::start(&network, nic..nic + 1, nic as u64 + 1, false, ROOMY_INBOX);
    let (mut target, mut readers): (_, Vec<_>) = (start(0), (1..13).map(start).collect());
    let (heap, mut given) = (network.borrow().heap.clone(), Vec::new());
    // More readers than slots. The later ones read less, so that they would leave earlier bytes.
    for turn in 0..2 * readers.len() {
        let (number, len) = (turn % readers.len(), 80 - 2 * turn as u64);
        let (reader, own) = (&mut readers[number], number as u8 + 1);
        let [local, remote] =
            [&mut *reader, &mut target].map(|it| it.register(vec![1000], 1, Kind::Gpu));
        heap.store(&[(remote.address as usize, 1000)], &[own; 1000]);
        let peer_info = reader.add_peer(target.metadata.clone()).unwrap();
        let pieces = (0..4).map(|at| Piece { local: 100 * at, remote: 200 * at, len });
        let job =
            plan(&peer_info, Operation::Read, (&local, &target.export(&remote)), pieces).unwrap();
        reader.post(&job, None);
        network.borrow_mut().tap = Some(Vec::new());
        while job.is_running() {
            network.borrow_mut().advance(millis(10));
            reader.turn();
            target.turn();
        }
        assert!(matches!(job.outcome(), Some(Ok(()))), "{:?}", job.outcome());
        let network = network.borrow();
        given.extend(network.tap.iter().flatten().filter_map(|(_, _, head)| match head.body {
            Body::Reply(Reply::Gathered { at, .. }) => Some((own, at.key)),
            _ => None,
        }));
        assert_eq!(given.len(), turn + 1, "it should have gone through the bounce pools");
        for &(own, key) in &given {
            assert!(network.readable(0, key).iter().all(|byte| [0, own].contains(byte)));
        }
    }
}
