//! The control plane: what is true of each peer and region, as one state machine without I/O.
//!
//! It takes calls, the workers' reports and the time, and gives commands. It deals in slices of
//! megabytes, and never sees a single piece.
//!
//! An engine is an initiator towards its peers (`session`) and a target towards its visitors
//! (`visitors`). The two halves share nothing, so a target need not know who reads it. An initiator
//! recovers from every fault in the same way: it closes its lanes to the peer, starts a new epoch,
//! and replays what did not complete once the target has answered in that epoch.

#![forbid(unsafe_code)]

mod assembler;
mod inbox;
mod keys;
mod outbox;
mod session;
mod sessions;
mod visitors;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use self::inbox::Inbox;
pub use self::inbox::Notification;
pub(crate) use self::session::Cue;
use self::session::{Office, Session};
use self::sessions::Sessions;
use self::visitors::Visitors;
use crate::bits;
use crate::clock::Clock;
use crate::counters::Counters;
use crate::error::{Error, Result};
use crate::mail::{Command, Port, Report};
use crate::rail::{Role, Traits};
use crate::route::{Contact, Job, Lane, LocalRegion};
use crate::status::{EngineStatus, PeerStatus};
use crate::wire::{Badge, Body, EngineMetadata};

pub(crate) const WATCH_INTERVAL: Duration = Duration::from_millis(5);
const LONGEST_WATCH_INTERVAL: Duration = Duration::from_millis(200);
/// Added to that for each peer and transfer, so that watching takes a fixed share of the time.
const WATCH_INTERVAL_EACH: Duration = Duration::from_micros(1);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// How long a visitor has to let go of a region before its links are cut.
const RELEASE_PATIENCE: Duration = Duration::from_millis(100);

/// A deregistration that waits for movement to stop.
pub(crate) struct Withdrawal {
    region: Arc<LocalRegion>,
    lessees: Vec<u64>,
    since: Instant,
}

pub(crate) struct Control {
    sessions: Sessions,
    visitors: Visitors,
    office: Office,
    rails: Arc<[Traits]>,
    /// When a call or a report last set something going.
    last_news: Instant,
    next_watch: Instant,
    next_sweep: Instant,
}

impl Control {
    pub fn new(own: Badge, rails: Arc<[Traits]>, inbox: Arc<Inbox>, clock: Clock) -> Self {
        Self {
            sessions: Sessions::default(),
            visitors: Visitors::new(own, inbox, &rails),
            office: Office::new(clock, rails.len()),
            rails,
            last_news: clock.now,
            next_watch: clock.now,
            next_sweep: clock.now,
        }
    }

    pub fn tick(&mut self, now: Instant) {
        self.office.clock.tick(now);
    }

    pub fn take(&mut self, report: Report) {
        let Self { sessions, visitors, office, rails, .. } = self;
        // Nothing tells the sender of datagrams that a reply to it was lost.
        let has_datagrams = |port: Port| {
            let is_its = |rail: &&Traits| (rail.worker, rail.place) == (port.worker, port.place);
            rails.iter().find(is_its).is_some_and(|rail| rail.role == Role::Hardware)
        };
        match report {
            Report::Heard { port, head, tail } => match head.body {
                Body::Reply(reply) => sessions.on_reply(&head, reply, &tail, office),
                _ => visitors.on_request(&head, port, &tail, office.clock.now, &mut office.outbox),
            },
            Report::HungUp(port) if !has_datagrams(port) => {
                visitors.on_hung_up(port, &mut office.outbox)
            }
            Report::Left(port) | Report::HungUp(port) => visitors.on_left(port, &mut office.outbox),
            Report::Evicted { visitor } => visitors.on_evicted(visitor, &mut office.outbox),
            Report::KeysChanged => visitors.on_keys_changed(&mut office.outbox),
            Report::Progress { opening, counters } => {
                sessions
                    .with(opening.peer, |session| session.on_progress(opening, &counters, office));
            }
            Report::Gauged { opening, gauge } => {
                if let Some(session) = sessions.get(opening.peer) {
                    session.on_gauged(opening, gauge, office.clock);
                }
            }
            Report::Moved { peer, run } => {
                sessions.with(peer, |session| session.on_moved(run));
            }
            Report::Ended(ended) => {
                sessions.with(ended.opening.peer, |session| session.on_ended(ended, office));
            }
            Report::Broken { opening, fault } => {
                sessions.with(opening.peer, |session| session.on_broken(opening, fault, office));
            }
            Report::Closed(opening) => {
                sessions.with(opening.peer, |session| session.on_closed(opening));
            }
        }
    }

    /// Keeps the deadlines, and acts on all that has happened. Gives each command with its worker.
    pub fn advance(&mut self) -> impl Iterator<Item = (usize, Command)> {
        let Self { sessions, visitors, office, .. } = self;
        let now = office.clock.now;
        if sessions.have_news() {
            self.last_news = now;
        }
        if now >= self.next_watch {
            let mut weight = 0;
            sessions.with_working(|session| {
                weight += session.weight();
                session.watch(office);
            });
            self.next_watch = now + WATCH_INTERVAL + WATCH_INTERVAL_EACH * weight as u32;
        }
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_INTERVAL;
            visitors.sweep(office.clock, &mut office.outbox);
        }
        visitors.send_receipts(&mut office.outbox);
        sessions.drive(office);
        office.outbox.drain()
    }

    /// For how long its deadlines can wait, if it has any. That grows while nothing happens, so that
    /// an engine whose peer is paused takes next to no CPU.
    pub fn period(&self) -> Option<Duration> {
        let Clock { now, timeout, .. } = self.office.clock;
        let longest = LONGEST_WATCH_INTERVAL.min(timeout / 50);
        self.has_work().then(|| ((now - self.last_news) / 8).min(longest).max(WATCH_INTERVAL))
    }

    pub fn has_work(&self) -> bool {
        self.sessions.working().next().is_some()
    }

    pub fn rail_counters(&self) -> &[Counters] {
        &self.office.counters
    }

    pub fn peer_counters(&self) -> impl Iterator<Item = (&Contact, Counters)> {
        self.sessions.loaded().map(|session| (&*session.contact, session.counters))
    }

    /// What it knows of that.
    pub fn status(&self) -> EngineStatus {
        let mut transfers = self.office.transfers;
        for running in self.sessions.working().map(Session::transfers) {
            transfers.running += running.running;
            transfers.running_bytes = transfers.running_bytes.saturating_add(running.running_bytes);
        }
        let peer = |session: &Session| PeerStatus {
            name: session.contact.name(),
            transfers: session.transfers(),
            counters: session.counters,
        };
        let (latency, peers) =
            (self.office.latency.clone(), self.sessions.loaded().map(peer).collect());
        EngineStatus { transfers, latency, peers, ..EngineStatus::default() }
    }

    pub fn counters_of(&self, contact: &Contact) -> Counters {
        self.sessions.of(contact).map(|session| session.counters).unwrap_or_default()
    }

    /// A peer that is loaded already keeps its lanes.
    pub fn add_peer(
        &mut self,
        metadata: EngineMetadata,
        lanes: Result<Vec<Lane>>,
    ) -> Result<Arc<Contact>> {
        self.sessions.add(&self.rails, metadata, lanes, &mut self.office)
    }

    /// Cancels the contact's transfers. They have stopped once `is_in_use` says no.
    ///
    /// Says whether that was the peer's last handle.
    pub fn remove_peer(&mut self, contact: &Arc<Contact>) -> bool {
        let remove = |session: &mut Session| {
            session.remove(contact, &mut self.office);
            session.handles == 0
        };
        self.sessions.with(contact.metadata.instance, remove).unwrap_or(true)
    }

    pub fn is_in_use(&self, contact: &Arc<Contact>) -> bool {
        let is_its = |job: &Job| Arc::ptr_eq(&job.contact, contact);
        self.sessions.of(contact).is_some_and(|session| session.has_run(is_its))
    }

    /// With a `cue`, it moves nothing until that has come.
    pub fn start(&mut self, job: Arc<Job>, note: Option<Vec<u8>>, cue: Option<Cue>) {
        match self.sessions.schedule(job.contact.metadata.instance) {
            Some(session) => session.start(job, note, cue, &mut self.office),
            None => job.finish(Err(Error::Cancelled(Job::PEER_REMOVED))),
        }
    }

    pub fn on_cue(&mut self, cue: Cue, result: Result<()>) {
        self.sessions.with(cue.peer, |session| session.on_cue(cue, result, &mut self.office));
    }

    /// Gives worker 0 a slice of the job, since a caller that awaits it has nothing else to do.
    pub fn lend(&mut self, job: &Job) {
        self.sessions
            .with(job.contact.metadata.instance, |session| session.lend(job, &mut self.office));
    }

    /// The job has stopped once it is no longer running.
    pub fn cancel(&mut self, job: &Job, reason: &'static str) {
        self.sessions.with(job.contact.metadata.instance, |session| {
            session.cancel(job, Error::Cancelled(reason), &mut self.office)
        });
    }

    pub fn notify(&mut self, contact: &Contact, note: Vec<u8>, cue: Option<Cue>) -> Result<()> {
        self.sessions
            .with(contact.metadata.instance, |session| session.notify(note, cue, &mut self.office))
            .unwrap_or(Err(Error::Cancelled(Job::PEER_REMOVED)))
    }

    pub fn add_region(&mut self, region: &Arc<LocalRegion>) {
        self.visitors.expose(region, &mut self.office.outbox);
    }

    pub fn withdraw(&mut self, region: &Arc<LocalRegion>) -> Withdrawal {
        let Self { sessions, visitors, office, .. } = self;
        region.gate.shut();
        let error = Error::Cancelled(Job::REGION_DEREGISTERED);
        sessions.with_working(|session| session.fail_runs(|job| job.uses(region), &error, office));
        let lessees = visitors.withdraw(region.id, &mut office.outbox);
        Withdrawal { region: region.clone(), lessees, since: office.clock.now }
    }

    /// Whether only one-sided RMA can still move in the region, which deregistering it then stops.
    pub fn is_withdrawn(&mut self, withdrawal: &mut Withdrawal) -> bool {
        let Withdrawal { region, lessees, since } = withdrawal;
        let Clock { now, timeout, .. } = self.office.clock;
        let can_cut = region.may_stage()
            || bits::members(region.rails).all(|rail| self.rails[rail].profile.stops_writes);
        let is_overdue = now - *since >= if can_cut { RELEASE_PATIENCE } else { timeout };
        self.visitors.await_release(region.id, lessees, is_overdue, &mut self.office.outbox);
        lessees.is_empty()
            && self.visitors.is_out_of_reach(region.id, &mut self.office.outbox)
            && region.gate.is_deserted()
            && !self.sessions.working().any(|session| session.has_run(|job| job.uses(region)))
    }

    /// Cancels every transfer, as the first step of closing.
    pub fn cancel_everything(&mut self) {
        self.office.is_closing = true;
        self.sessions.schedule_all();
        self.sessions
            .with_working(|session| session.fail_runs(|_| true, &Error::Closed, &mut self.office));
    }

    /// Whether a NIC or a peer's GPU could still land some bytes of a transfer after we have closed.
    pub fn can_land_late(&self) -> bool {
        self.sessions.working().any(Session::can_land_late)
    }

    /// Of the standalone notifications to all peers.
    pub fn unconfirmed_bytes(&self) -> usize {
        self.sessions.working().map(Session::unconfirmed_bytes).sum()
    }

    pub fn timeout(&self) -> Duration {
        self.office.clock.timeout
    }

    /// Whether closing now would cut off an operation or lose a notification.
    pub fn is_unfinished(&self) -> bool {
        self.sessions.working().any(|session| session.has_run(|_| true) || session.owes_notes())
    }

    /// Ends the transfers that are left. The workers have closed, so nothing moves any more.
    pub fn close(self) {
        self.sessions.abandon(&Error::Closed);
    }
}
