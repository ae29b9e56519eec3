//! What the engine promises, as checks on what an application can see.
//!
//! Each transfer has ranges of its own. When it ends, its local ones are overwritten, as by an
//! application that reuses them, so that whatever still moves there shows.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::TIMEOUT;
use super::memory::Heap;
use super::process::ROOMY_INBOX;
use crate::error::{Error, Result};
use crate::plan::Operation;
use crate::request::{Job, LocalRegion, Notification, PeerRegion};
use crate::wire::{self, EngineMetadata};

/// What overwrites the local ranges of a transfer that has ended, and a deregistered region.
const REUSED: u8 = 0xfe;
const FREED: u8 = 0xff;

/// How often each kind of thing happened, which shows that the schedules are not idle.
pub(super) type Occurrences = BTreeMap<&'static str, u64>;

/// One process, from its start to its end.
pub(super) struct Life {
    pub metadata: EngineMetadata,
    /// The time for which the process has run, leaving out suspensions.
    pub awake: Cell<Duration>,
    pub has_ended: Cell<bool>,
    /// The intervals in which the process was unreachable. A failover counts with the time it may take.
    pub downtimes: Rc<std::cell::RefCell<Vec<(Duration, Duration)>>>,
}

pub(super) struct ModelRegion {
    pub owner: Rc<Life>,
    pub local: Arc<LocalRegion>,
    pub exported: Arc<PeerRegion>,
    /// How many of the region's bytes have been assigned to transfers.
    pub used: Cell<u64>,
    pub is_freed: Cell<bool>,
}

impl ModelRegion {
    fn range(&self) -> [(usize, usize); 1] {
        [(self.local.address as usize, self.local.segment_bounds.len() as usize)]
    }
}

/// The pieces of a transfer in one of its two processes.
#[derive(Default)]
pub(super) struct ModelSide {
    pub regions: Vec<Rc<ModelRegion>>,
    pub pieces: Vec<(usize, usize)>,
    /// The bytes that the pieces have to hold until the next posting.
    settled: Option<Vec<u8>>,
}

impl ModelSide {
    fn is_freed(&self) -> bool {
        self.regions.iter().any(|region| region.is_freed.get())
    }

    fn is_withdrawn(&self) -> bool {
        self.regions.iter().any(|region| region.local.in_flight.is_closed())
    }

    /// `None` once the memory is no longer the transfer's.
    fn holds(&self, bytes: &[u8], heap: &Heap) -> Option<bool> {
        (!self.is_freed()).then(|| heap.load(&self.pieces) == bytes)
    }

    fn fill(&self, bytes: &[u8], heap: &Heap) {
        if !self.is_freed() {
            heap.store(&self.pieces, bytes);
        }
    }

    fn is_still(&mut self, heap: &Heap) -> bool {
        self.settled.take().and_then(|bytes| self.holds(&bytes, heap)) != Some(false)
    }
}

struct Posting {
    bytes: Vec<u8>,
    note: Option<usize>,
    /// The deadline, in the initiator's time awake.
    deadline: Duration,
    /// The transfer was posted on memory that was gone, or to a peer that had been removed.
    must_fail: bool,
    is_cancelled: bool,
}

pub(super) struct ModelTransfer {
    pub job: Arc<Job>,
    pub from: Rc<Life>,
    pub to: Rc<Life>,
    local: ModelSide,
    remote: ModelSide,
    posting: Option<Posting>,
}

impl ModelTransfer {
    pub fn is_running(&self) -> bool {
        self.posting.is_some()
    }

    fn is_delivered(&self, bytes: &[u8], heap: &Heap) -> bool {
        let is_read = self.job.operation == Operation::Read;
        if is_read { &self.local } else { &self.remote }.holds(bytes, heap) != Some(false)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    /// The transfer with this index is still running.
    Open(usize),
    /// The target has acknowledged the notification.
    Certain,
    /// The notification arrives unless its sender ends or has reason to give the target up.
    Owed,
    Possible,
    Never,
}

struct ModelNote {
    from: Rc<Life>,
    to: Rc<Life>,
    message: Vec<u8>,
    fate: Fate,
    sent_at: Duration,
    /// How many notes had been begun when this one's call or transfer ended.
    ended_before: usize,
    has_arrived: bool,
}

pub(super) struct Oracle {
    pub now: Duration,
    pub transfers: Vec<ModelTransfer>,
    pub regions: Vec<Rc<ModelRegion>>,
    pub tally: Occurrences,
    heap: Rc<Heap>,
    notes: Vec<ModelNote>,
    postings: usize,
}

/// Bytes that differ with `number` and with their place, and are neither `REUSED` nor `FREED`.
fn pattern(number: usize, len: usize) -> Vec<u8> {
    static NOISE: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(|| {
        let mut rng = fastrand::Rng::with_seed(1);
        (0..1 << 17).map(|_| rng.u8(1..REUSED)).collect()
    });
    NOISE[number..][..len].to_vec()
}

/// Whether the two were unreachable for so long before `time` that one may have given the other up.
fn is_excused(from: &Life, to: &Life, time: Duration) -> bool {
    let start = time.saturating_sub(TIMEOUT * 3 / 2);
    let downtime = |life: &Life| -> Duration {
        let overlap =
            |&(begin, end): &(Duration, Duration)| end.min(time).saturating_sub(begin.max(start));
        life.downtimes.borrow().iter().map(overlap).sum()
    };
    downtime(from) + downtime(to) >= TIMEOUT * 3 / 4
}

impl Oracle {
    pub fn new(heap: Rc<Heap>) -> Self {
        let (now, transfers, regions, tally, notes, postings) = Default::default();
        Self { now, transfers, regions, tally, heap, notes, postings }
    }

    pub fn count(&mut self, what: &'static str, times: u64) {
        *self.tally.entry(what).or_default() += times;
    }

    pub fn add(&mut self, job: Arc<Job>, ends: [&Rc<Life>; 2], [local, remote]: [ModelSide; 2]) {
        let [from, to] = ends.map(Rc::clone);
        self.transfers.push(ModelTransfer { job, from, to, local, remote, posting: None });
    }

    /// Records a new notification, and returns its bytes as they are sent.
    fn begin_note(&mut self, [from, to]: [Rc<Life>; 2], len: usize, fate: Fate) -> Vec<u8> {
        let number = self.notes.len();
        let message = [&number.to_le_bytes()[..], &pattern(number, len)].concat();
        let sealed = wire::encode_note(&from.metadata.name, &message);
        let (sent_at, ended_before) = (self.now, usize::MAX);
        self.notes.push(ModelNote {
            from,
            to,
            message,
            fate,
            sent_at,
            ended_before,
            has_arrived: false,
        });
        sealed
    }

    /// Sends a standalone notification through `send`.
    pub fn notify(
        &mut self,
        ends: [&Rc<Life>; 2],
        len: usize,
        send: impl FnOnce(Vec<u8>) -> Result<()>,
    ) {
        let result = send(self.begin_note(ends.map(Rc::clone), len, Fate::Never));
        tracing::info!("note {} of {len} bytes: {result:?}", self.notes.len() - 1);
        let (count, to) = (self.notes.len(), ends[1]);
        match result {
            Ok(()) => {
                (self.notes[count - 1].fate, self.notes[count - 1].ended_before) =
                    (Fate::Owed, count)
            }
            Err(Error::NotificationsFull(_)) if has_small_inbox(to) => self.count("full", 1),
            Err(Error::PeerLost { .. })
                if to.has_ended.get() || self.was_excused(ends, Duration::ZERO) => {}
            Err(error) => panic!("a notification failed without reason: {error}"),
        }
    }

    fn was_excused(&self, [from, to]: [&Rc<Life>; 2], since: Duration) -> bool {
        let times = std::iter::successors(Some(since), |time| Some(*time + TIMEOUT / 10));
        times
            .take_while(|time| *time <= self.now + TIMEOUT / 10)
            .any(|time| is_excused(from, to, time))
    }

    /// Fills the transfer's source for a new posting, and gives the note to post it with.
    pub fn post(&mut self, index: usize, note_len: Option<usize>) -> Option<Vec<u8>> {
        self.check_is_still(index);
        self.postings += 1;
        let ends = [self.transfers[index].from.clone(), self.transfers[index].to.clone()];
        let note = note_len.map(|len| self.begin_note(ends, len, Fate::Open(index)));
        let ModelTransfer { job, from, local, remote, posting, .. } = &mut self.transfers[index];
        let bytes = pattern(self.postings, job.bytes as usize);
        let source = if job.operation == Operation::Read { &*remote } else { &*local };
        source.fill(&bytes, &self.heap);
        *posting = Some(Posting {
            must_fail: job.peer.is_removed.load(Relaxed)
                || local.is_withdrawn()
                || (remote.is_freed() && job.bytes > 0),
            bytes,
            note: note.is_some().then(|| self.notes.len() - 1),
            deadline: from.awake.get() + 4 * TIMEOUT,
            is_cancelled: false,
        });
        note
    }

    pub fn cancel(&mut self, index: usize) {
        self.transfers[index].posting.iter_mut().for_each(|posting| posting.is_cancelled = true);
    }

    /// Looks at the transfers that `life` has posted.
    pub fn observe(&mut self, life: &Rc<Life>) {
        for index in 0..self.transfers.len() {
            let ModelTransfer { job, from, to, posting: Some(posting), .. } =
                &mut self.transfers[index]
            else {
                continue;
            };
            if !Rc::ptr_eq(from, life) {
                continue;
            }
            if let Some(result) = job.outcome() {
                self.end(index, result);
                continue;
            }
            if to.has_ended.get() {
                // What the target sent before it ended can come late, and counts as a sign of life.
                let time_limit =
                    if life.downtimes.borrow().is_empty() && to.downtimes.borrow().is_empty() {
                        TIMEOUT * 5 / 4
                    } else {
                        TIMEOUT * 9 / 4
                    };
                posting.deadline = posting.deadline.min(life.awake.get() + time_limit);
            }
            assert!(life.awake.get() < posting.deadline, "transfer {index} hangs");
        }
    }

    fn end(&mut self, index: usize, result: Result<()>) {
        tracing::info!("{:?}: transfer {index} ends: {result:?}", self.now);
        let (transfer, heap) = (&mut self.transfers[index], &*self.heap);
        let Posting { bytes, note, must_fail, is_cancelled, .. } = transfer.posting.take().unwrap();
        let is_delivered = transfer.is_delivered(&bytes, heap);
        let ModelTransfer { job, from, to, local, remote, .. } = transfer;
        let (what, has_reason) = match &result {
            Ok(()) => {
                assert!(is_delivered, "transfer {index} is done but not delivered");
                ("done", !must_fail)
            }
            Err(Error::Cancelled(_)) => (
                "cancelled",
                is_cancelled || job.peer.is_removed.load(Relaxed) || local.is_withdrawn(),
            ),
            Err(Error::Refused { .. }) => ("refused", remote.is_withdrawn() || to.has_ended.get()),
            Err(Error::NotificationsFull(_)) => ("full", has_small_inbox(to)),
            Err(Error::PeerLost { .. } | Error::Stalled { .. }) => {
                ("lost", to.has_ended.get() || is_excused(from, to, self.now))
            }
            Err(_) => ("closed", is_cancelled),
        };
        assert!(has_reason, "transfer {index} ended without reason: {result:?}");

        let reused = vec![REUSED; bytes.len()];
        local.fill(&reused, heap);
        local.settled = Some(reused);
        // After an error, writes that the target's worker copies may still land. A NIC's RMA may not.
        let is_by_nic = job.peer.rail(0).profile.changes_keys
            && job.legs.iter().all(|leg| !leg.mode.uses_messages());
        remote.settled = match result {
            Ok(()) => (!local.is_freed()).then_some(bytes),
            Err(_) => (is_by_nic && !remote.is_freed()).then(|| heap.load(&remote.pieces)),
        };
        let count = self.notes.len();
        if let Some(note) = note.map(|note| &mut self.notes[note]) {
            note.ended_before = count;
            note.fate = match result {
                Ok(()) => Fate::Certain,
                Err(Error::NotificationsFull(_) | Error::Refused { .. }) => Fate::Never,
                Err(_) if is_delivered => Fate::Possible,
                Err(_) => Fate::Never,
            };
            assert!(note.fate != Fate::Never || !note.has_arrived, "a failed transfer notified");
        }
        self.count(what, 1);
    }

    fn check_is_still(&mut self, index: usize) {
        let ModelTransfer { local, remote, .. } = &mut self.transfers[index];
        assert!(local.is_still(&self.heap), "local bytes of transfer {index} moved after its end");
        assert!(remote.is_still(&self.heap), "old bytes landed on those of transfer {index}");
        let leaked = !remote.is_freed() && self.heap.load(&remote.pieces).contains(&REUSED);
        assert!(!leaked, "transfer {index} read local bytes after its end");
    }

    /// The region's deregistration has returned, or its process has ended.
    pub fn free(&mut self, region: &ModelRegion) {
        if !region.is_freed.replace(true) {
            self.heap.store(&region.range(), &vec![FREED; region.range()[0].1]);
        }
    }

    /// `is_finished` if the process closed its engine with nothing left to send.
    pub fn end_life(&mut self, life: &Rc<Life>, is_finished: bool) {
        life.has_ended.set(true);
        for region in self.regions.clone().iter().filter(|region| Rc::ptr_eq(&region.owner, life)) {
            self.free(region);
        }
        for transfer in
            self.transfers.iter_mut().filter(|transfer| Rc::ptr_eq(&transfer.from, life))
        {
            transfer.posting = None;
        }
        for note in self.notes.iter_mut().filter(|note| Rc::ptr_eq(&note.from, life)) {
            match note.fate {
                Fate::Owed if is_finished => {}
                Fate::Owed | Fate::Open(_) => note.fate = Fate::Possible,
                _ => {}
            }
        }
    }

    pub fn arrive(&mut self, life: &Rc<Life>, Notification { sender, message }: Notification) {
        let number = usize::from_le_bytes(*message.first_chunk().unwrap());
        tracing::info!("{:?}: note {number} arrives", self.now);
        let note = &self.notes[number];
        assert!(Rc::ptr_eq(&note.to, life), "note {number} reached the wrong process");
        assert!(
            note.message == message && note.from.metadata.name == sender,
            "note {number} is altered"
        );
        assert!(!note.has_arrived, "note {number} arrived twice");
        assert!(note.fate != Fate::Never, "note {number} arrived although it failed");
        if let Fate::Open(transfer) = note.fate {
            let transfer = &self.transfers[transfer];
            let is_delivered =
                transfer.is_delivered(&transfer.posting.as_ref().unwrap().bytes, &self.heap);
            assert!(is_delivered, "note {number} overtook its data");
        }
        let is_alike =
            |later: &ModelNote| Rc::ptr_eq(&later.from, &note.from) && Rc::ptr_eq(&later.to, life);
        let mut later = self.notes.iter().skip(note.ended_before);
        assert!(
            !later.any(|later| later.has_arrived && is_alike(later)),
            "note {number} was overtaken"
        );
        self.notes[number].has_arrived = true;
        self.count("notes", 1);
    }

    /// The checks for when all outages are long over, and every inbox has been emptied.
    pub fn check_outcome(&mut self) {
        for index in 0..self.transfers.len() {
            assert!(!self.transfers[index].is_running(), "transfer {index} hangs");
            self.check_is_still(index);
        }
        for (number, note) in self.notes.iter().enumerate() {
            let is_due = !note.has_arrived
                && !note.to.has_ended.get()
                && match note.fate {
                    Fate::Certain => true,
                    Fate::Owed => !self.was_excused([&note.from, &note.to], note.sent_at),
                    _ => false,
                };
            assert!(!is_due, "note {number} was lost");
        }
        for region in self.regions.iter().filter(|region| region.is_freed.get()) {
            let is_still = self.heap.load(&region.range()) == vec![FREED; region.range()[0].1];
            assert!(is_still, "bytes moved in a region after its deregistration");
        }
    }
}

fn has_small_inbox(life: &Life) -> bool {
    life.metadata.notification_limit < ROOMY_INBOX as u64
}
