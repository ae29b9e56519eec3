//! Orders of events that the schedules reach too rarely, or for which the model is too lenient.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::network::{Kind, Network, Outage};
use super::process::{Process, ROOMY_INBOX, plan};
use super::{TIMEOUT, millis};
use crate::error::Error;
use crate::plan::{Operation, Piece};
use crate::protocol::{Contact, Job};
use crate::wire::seal_note;

/// The initiator has the first `rails` NICs, and the target the others.
struct Pair {
    initiator: Process,
    target: Process,
    contact: Arc<Contact>,
    network: Rc<RefCell<Network>>,
    target_polls: bool,
}

impl Pair {
    fn new(kind: Kind, rails: usize, active: bool) -> Self {
        let network = Rc::new(RefCell::new(Network::new(kind, 2 * rails, 0)));
        let mut initiator = Process::start(&network, 0..rails, 1, true, ROOMY_INBOX);
        let target = Process::start(&network, rails..2 * rails, 2, active, ROOMY_INBOX);
        let contact = initiator.node.add_peer(target.metadata.clone()).unwrap();
        Self { initiator, target, contact, network, target_polls: active }
    }

    /// Between regions that prefer the first rail.
    fn write(&mut self) -> Arc<Job> {
        let local = self.initiator.register(vec![64], 1, false);
        let remote = self.target.register(vec![64], 1, false);
        let piece = Piece { local: 0, remote: 0, len: 64 };
        let regions = (&local, &self.target.export(&remote));
        let job = plan(&self.contact, Operation::Write, regions, [piece]).unwrap();
        self.initiator.post(&job, None);
        job
    }

    fn notify(&mut self) {
        self.initiator.tick().notify(&self.contact, seal_note("initiator", b"hello")).unwrap();
    }

    fn set(&mut self, nic: usize, outage: Option<Outage>) {
        self.network.borrow_mut().nics[nic].outage = outage;
    }

    fn run(&mut self, time: Duration) {
        for _ in 0..time.as_millis() / 10 {
            self.network.borrow_mut().advance(millis(10));
            self.initiator.tick().turn(1 << 20);
            if self.target_polls {
                self.target.tick().turn(1 << 20);
            }
        }
    }

    fn arrived(&self) -> usize {
        self.target.inbox.collect().0.len()
    }
}

#[test]
fn a_target_that_never_polls_is_reached_although_a_nic_on_each_side_is_silent() {
    let mut pair = Pair::new(Kind::OneSided, 4, false);
    [0, 4].into_iter().for_each(|nic| pair.set(nic, Some(Outage::Silent)));
    let job = pair.write();
    pair.run(TIMEOUT / 3);
    assert!(matches!(job.outcome(), Some(Ok(()))), "{:?}", job.outcome());
}

#[test]
fn notifications_for_a_passive_target_leave_a_silent_nic() {
    let mut pair = Pair::new(Kind::OneSided, 2, false);
    pair.set(0, Some(Outage::Silent));
    pair.notify();
    pair.run(TIMEOUT / 2);
    pair.target_polls = true;
    pair.run(millis(100));
    assert_eq!(pair.arrived(), 1);
}

#[test]
fn a_window_of_notifications_goes_on_after_its_receipts_were_lost() {
    let mut pair = Pair::new(Kind::OneSided, 1, false);
    (0..100).for_each(|_| pair.notify());
    pair.run(millis(500));
    pair.set(1, Some(Outage::Loud));
    pair.target_polls = true;
    pair.run(millis(200));
    pair.set(1, None);
    pair.run(TIMEOUT);
    assert_eq!(pair.arrived(), 100);
}

#[test]
fn the_silence_before_a_cancel_does_not_count_against_a_later_transfer() {
    let mut pair = Pair::new(Kind::Connected, 1, false);
    pair.notify();
    let cancelled = pair.write();
    pair.run(millis(100));
    pair.initiator.tick().cancel(&cancelled, "it takes too long");
    pair.run(2 * TIMEOUT);
    let job = pair.write();
    pair.target_polls = true;
    pair.run(TIMEOUT / 2);
    assert!(matches!(job.outcome(), Some(Ok(()))), "{:?}", job.outcome());
    assert_eq!(pair.arrived(), 1);
}

#[test]
fn a_rail_that_returns_is_taken_back() {
    for kind in [Kind::Connected, Kind::OneSided, Kind::Leased] {
        let mut pair = Pair::new(kind, 2, true);
        let bytes_after = |pair: &mut Pair, outage, transfers| {
            pair.set(0, outage);
            for _ in 0..transfers {
                pair.write();
                pair.run(TIMEOUT / 3);
            }
            pair.initiator.node.rail_counters().iter().map(|rail| rail.bytes).collect::<Vec<_>>()
        };
        assert_eq!(bytes_after(&mut pair, None, 1), [64, 0]);
        assert_eq!(bytes_after(&mut pair, Some(Outage::Silent), 2), [64, 128]);
        let before = bytes_after(&mut pair, None, 1);
        assert_eq!(bytes_after(&mut pair, None, 1), [before[0] + 64, before[1]]);
    }
}

#[test]
fn a_silent_peer_is_given_up_when_the_timeout_is_over() {
    for (kind, rails) in [(Kind::Connected, 1), (Kind::Connected, 3), (Kind::OneSided, 3)] {
        let mut pair = Pair::new(kind, rails, true);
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
    for active in [false, true] {
        let mut pair = Pair::new(Kind::OneSided, 2, active);
        let remote = pair.target.register(vec![64], 1, false);
        let (heap, exported) = (pair.network.borrow().heap.clone(), pair.target.export(&remote));
        let write = |pair: &mut Pair, byte, staged| {
            let local = pair.initiator.register(vec![64], 1, staged);
            heap.store(&[(local.address as usize, 64)], &[byte; 64]);
            let piece = Piece { local: 0, remote: 0, len: 64 };
            let job = plan(&pair.contact, Operation::Write, (&local, &exported), [piece]).unwrap();
            pair.initiator.post(&job, None);
            pair.run(millis(300));
            job
        };
        write(&mut pair, 1, false);
        // A passive target leaves it unread, and for an active one it hangs on the way.
        pair.set(0, active.then_some(Outage::Silent));
        let cancelled = write(&mut pair, 2, true);
        pair.initiator.tick().cancel(&cancelled, "it takes too long");
        pair.run(millis(300));
        let later = write(&mut pair, 3, false);
        pair.run(TIMEOUT / 2);
        pair.set(0, None);
        pair.target_polls = true;
        pair.run(millis(300));
        assert!(matches!(later.outcome(), Some(Ok(()))), "{:?}", later.outcome());
        assert_eq!(heap.load(&[(remote.address as usize, 64)]), [3; 64]);
    }
}

#[test]
fn a_transfer_for_which_the_rail_never_has_room_ends_although_the_peer_answers() {
    let mut pair = Pair::new(Kind::Host, 1, true);
    pair.network.borrow_mut().is_jammed = true;
    let job = pair.write();
    for _ in 0..11 {
        pair.notify();
        pair.run(TIMEOUT / 10);
    }
    assert!(matches!(job.outcome(), Some(Err(Error::Stalled { .. }))), "{:?}", job.outcome());
    assert_eq!(pair.arrived(), 11);
}
