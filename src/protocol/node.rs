//! The whole state of an engine, and the turn in which it makes progress.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use slotmap::KeyData;

use super::contact::Contact;
use super::counters::Counters;
use super::inbox::Inbox;
use super::io::{Identity, Io, Port};
use super::job::{Job, PEER_REMOVED, REGION_DEREGISTERED};
use super::peer::Peer;
use super::region::LocalRegion;
use super::staging::Party;
use super::target::Target;
use crate::device::{Copier, Device};
use crate::error::{Error, Result};
use crate::rail::{Buffer, Event, Rail, Traits};
use crate::wire::{Body, EngineMetadata, Head, MAX_PEERS, Reply};

const WATCH_INTERVAL: Duration = Duration::from_millis(5);
/// Added to that for each peer and transfer, so that watching takes a fixed share of the time.
const WATCH_INTERVAL_EACH: Duration = Duration::from_micros(1);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// How long a visitor has to let go of a region before its links are cut.
const RELEASE_PATIENCE: Duration = Duration::from_millis(100);
/// A GPU copy has no descriptor to sleep on, and is usually over within this.
const COPY_EAGERNESS: Duration = Duration::from_millis(2);

/// A deregistration that waits for movement to stop.
pub(crate) struct Withdrawal {
    region: Arc<LocalRegion>,
    lessees: Vec<u64>,
    since: Instant,
}

pub(crate) struct Node {
    io: Io,
    target: Target,
    peers: FxHashMap<u64, Peer>,
    /// Their instances by their secrets, which is all that a stranger's reply has of them.
    by_secret: FxHashMap<u64, u64>,
    /// The peers that have work, and those of them that may be able to go on, in order of turn.
    /// The others wait for an event or for the watchdog.
    working: FxHashSet<u64>,
    schedule: VecDeque<u64>,
    events: Vec<Event>,
    last_tick: Instant,
    next_watch: Instant,
    next_sweep: Instant,
}

// SAFETY: the rails share their libfabric objects by `Rc`, but every clone is inside one node.
unsafe impl Send for Node {}

impl Node {
    pub fn new(
        identity: Identity,
        rails: Vec<(Traits, Box<dyn Rail>)>,
        inbox: Arc<Inbox>,
        timeout: Duration,
        now: Instant,
    ) -> Self {
        let (io, target) = (Io::new(identity, rails, timeout, now), Target::new(inbox));
        let (peers, by_secret, working, schedule, events) = Default::default();
        Self {
            io,
            target,
            peers,
            by_secret,
            working,
            schedule,
            events,
            last_tick: now,
            next_watch: now,
            next_sweep: now,
        }
    }

    pub fn traits(&self) -> &Arc<[Traits]> {
        &self.io.traits
    }

    pub fn rail(&mut self, index: usize) -> &mut dyn Rail {
        &mut *self.io.rails[index]
    }

    pub fn rail_counters(&self) -> &[Counters] {
        &self.io.counters
    }

    pub fn peer_counters(&self) -> impl Iterator<Item = (&Contact, Counters)> {
        self.peers
            .values()
            .filter(|peer| peer.handles > 0)
            .map(|peer| (&*peer.contact, peer.counters))
    }

    pub fn counters_of(&self, contact: &Contact) -> Counters {
        self.peers.get(&contact.metadata.instance).map(|peer| peer.counters).unwrap_or_default()
    }

    /// Moves the clock on. Time in which nobody drove us counts only in part, so that a suspended or
    /// busy application does not blame its peers.
    pub fn tick(&mut self, now: Instant) {
        let longest = (self.io.timeout / 10).max(Duration::from_millis(20));
        self.io.now += now.saturating_duration_since(self.last_tick).min(longest);
        self.last_tick = self.last_tick.max(now);
    }

    /// Reads the rails and then posts about `budget` bytes. Says whether anything happened.
    pub fn turn(&mut self, budget: usize) -> bool {
        let mut active = false;
        let mut events = std::mem::take(&mut self.events);
        for rail in 0..self.io.rails.len() {
            active |= self.io.rails[rail].poll(self.io.now, &mut events) | !events.is_empty();
            events.drain(..).for_each(|event| self.on_event(rail, event));
        }
        self.events = events;
        while let Some(copied) = self.io.staging.poll(self.io.now, self.io.timeout) {
            active = true;
            match copied.errand.party {
                Party::Initiator { peer, operation } => self
                    .with_peer(peer, |peer, io| peer.on_copied(operation, copied, io))
                    .unwrap_or(()),
                Party::Target { .. } => self.target.on_copied(copied, &mut self.io),
            }
        }
        self.keep_deadlines();
        self.post(budget)
            | active
            | self.io.staging.busy_since().is_some_and(|since| self.io.now - since < COPY_EAGERNESS)
    }

    /// The posting half of a turn.
    pub fn post(&mut self, budget: usize) -> bool {
        // Each half has its own budget, so that neither starves the other.
        self.io.budget = budget as isize;
        self.target.drive(&mut self.io);
        let served = std::mem::replace(&mut self.io.budget, budget as isize) < budget as isize;
        for _ in 0..self.schedule.len() {
            let Some(id) = self.schedule.pop_front() else { break };
            self.drive_peer(id);
            if self.io.budget <= 0 {
                break;
            }
        }
        self.io.flush();
        served || self.io.budget < budget as isize
    }

    fn drive_peer(&mut self, id: u64) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        self.io.is_held_up = false;
        peer.drive(&mut self.io);
        peer.is_scheduled = peer.has_work() && (self.io.is_held_up || self.io.budget <= 0);
        if peer.is_scheduled {
            self.schedule.push_back(id);
        } else if !peer.has_work() {
            self.working.remove(&id);
            peer.rest();
            if peer.handles == 0 {
                peer.reset(&mut self.io);
                self.by_secret.remove(&peer.contact.metadata.secret);
                self.peers.remove(&id);
            }
        }
    }

    /// Runs `work` on a peer, which then gets a turn.
    #[inline]
    fn with_peer<T>(&mut self, id: u64, work: impl FnOnce(&mut Peer, &mut Io) -> T) -> Option<T> {
        let peer = self.peers.get_mut(&id)?;
        if !std::mem::replace(&mut peer.is_scheduled, true) {
            self.schedule.push_back(id);
            self.working.insert(id);
        }
        Some(work(peer, &mut self.io))
    }

    fn with_working_peers(&mut self, mut work: impl FnMut(&mut Peer, &mut Io)) {
        for &id in &self.working {
            let Some(peer) = self.peers.get_mut(&id) else { continue };
            if !std::mem::replace(&mut peer.is_scheduled, true) {
                self.schedule.push_back(id);
            }
            work(peer, &mut self.io);
        }
    }

    fn any_working_peer(&self, test: impl Fn(&Peer) -> bool) -> bool {
        self.working.iter().filter_map(|id| self.peers.get(id)).any(test)
    }

    #[inline]
    fn on_event(&mut self, rail: usize, event: Event) {
        match event {
            Event::Completed { token, result } => {
                self.with_peer(token.owner, |peer, io| {
                    peer.on_completed(KeyData::from_ffi(token.operation).into(), result, io)
                });
            }
            Event::Received { link, buffer } => {
                if let Some(buffer) = self.on_message(Port { rail, link }, buffer) {
                    self.io.rails[rail].recycle(buffer);
                }
            }
            Event::Broken { link, owner: Some(owner), fault } => {
                self.with_peer(owner, |peer, io| peer.on_broken(Port { rail, link }, fault, io));
            }
            Event::Broken { link, owner: None, .. } => {
                self.target.on_broken(Port { rail, link }, &mut self.io)
            }
        }
    }

    fn on_message(&mut self, port: Port, buffer: Buffer) -> Option<Buffer> {
        let head = match Head::decode(buffer.bytes()) {
            Ok((head, _)) => head,
            Err(error) => {
                tracing::debug!("ignoring a message: {error}");
                return Some(buffer);
            }
        };
        let Body::Reply(reply) = head.body else {
            return self.target.on_request(head, port, buffer, &mut self.io);
        };
        let id = match reply {
            Reply::Stranger => self.by_secret.get(&head.secret).copied(),
            _ => Some(head.sender),
        };
        match id.filter(|id| self.peers.get(id).is_some_and(|peer| peer.is_answered_by(&head))) {
            Some(id) => {
                self.with_peer(id, |peer, io| peer.on_reply(reply, port, buffer, io)).flatten()
            }
            None => Some(buffer),
        }
    }

    fn keep_deadlines(&mut self) {
        if self.io.now >= self.next_watch {
            let mut weight = 0;
            self.with_working_peers(|peer, io| {
                weight += peer.weight();
                peer.watch(io);
            });
            self.next_watch = self.io.now + WATCH_INTERVAL + WATCH_INTERVAL_EACH * weight as u32;
        }
        if self.io.now >= self.next_sweep {
            self.next_sweep = self.io.now + SWEEP_INTERVAL;
            self.target.sweep(&mut self.io);
        }
    }

    /// Whether something waits that no descriptor would announce.
    pub fn has_work(&self) -> bool {
        !self.working.is_empty()
            || self.target.has_work()
            || self.io.has_waiting()
            || self.io.staging.busy_since().is_some()
    }

    /// See [`Rail::arm`].
    pub fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Duration {
        self.io.rails.iter_mut().map(|rail| rail.arm(descriptors)).min().unwrap_or(Duration::MAX)
    }

    pub fn add_peer(&mut self, metadata: EngineMetadata) -> Result<Arc<Contact>> {
        let contact = Arc::new(match self.peers.get(&metadata.instance) {
            Some(known) if known.contact.metadata == metadata => {
                Contact::with_lanes(metadata, known.contact.lanes.clone())
            }
            Some(_) => {
                return Err(Error::Metadata(
                    "it differs from what the same engine exported before; export it again".into(),
                ));
            }
            None => {
                Error::check_limit("the number of peers", MAX_PEERS, self.peers.len() + 1)?;
                let addresses = metadata.rails.clone();
                Contact::new(&self.io.traits, metadata, |local, remote| {
                    self.io.rails[local].reach(&addresses[remote])
                })?
            }
        });
        let peer = self
            .peers
            .entry(contact.metadata.instance)
            .or_insert_with(|| Peer::new(contact.clone(), &mut self.io));
        self.by_secret.insert(contact.metadata.secret, contact.metadata.instance);
        peer.handles += 1;
        peer.undelivered = None;
        Ok(contact)
    }

    /// Cancels the contact's transfers. They have stopped once `is_in_use` says no.
    pub fn remove_peer(&mut self, contact: &Arc<Contact>) {
        contact.removed.store(true, Relaxed);
        self.with_peer(contact.metadata.instance, |peer, io| {
            peer.handles -= 1;
            peer.cancel_all(
                |job| Arc::ptr_eq(&job.contact, contact),
                &Error::Cancelled(PEER_REMOVED),
                io,
            );
        });
    }

    pub fn is_in_use(&self, contact: &Arc<Contact>) -> bool {
        self.peers
            .get(&contact.metadata.instance)
            .is_some_and(|peer| peer.has_run(|job| Arc::ptr_eq(&job.contact, contact)))
    }

    pub fn start(&mut self, job: Arc<Job>, note: Option<Vec<u8>>) {
        match job.contact.metadata.instance {
            id if self.peers.contains_key(&id) => {
                self.with_peer(id, |peer, io| peer.start(job, note, io)).unwrap_or(())
            }
            _ => job.finish(Err(Error::Cancelled(PEER_REMOVED))),
        }
    }

    /// The job has stopped once it is no longer running.
    pub fn cancel(&mut self, job: &Job, reason: &'static str) {
        self.with_peer(job.contact.metadata.instance, |peer, io| {
            peer.cancel(job, Error::Cancelled(reason), io)
        });
    }

    pub fn notify(&mut self, contact: &Contact, note: Vec<u8>) -> Result<()> {
        self.with_peer(contact.metadata.instance, |peer, io| peer.notify(note, io))
            .unwrap_or(Err(Error::Cancelled(PEER_REMOVED)))
    }

    pub fn can_stage(&self, device: &Device) -> bool {
        self.io.staging.serves(device)
    }

    pub fn add_copier(&mut self, device: Device, copier: Copier) {
        self.io.staging.add(device, copier);
    }

    pub fn add_region(&mut self, region: Arc<LocalRegion>) {
        self.target.regions.insert(region.id, region);
    }

    pub fn withdraw(&mut self, region: &Arc<LocalRegion>) -> Withdrawal {
        region.withdrawn.store(true, Relaxed);
        self.with_working_peers(|peer, io| {
            peer.fail_runs(|job| job.uses(region), &Error::Cancelled(REGION_DEREGISTERED), io)
        });
        Withdrawal {
            region: region.clone(),
            lessees: self.target.withdraw(region.id, &mut self.io),
            since: self.io.now,
        }
    }

    /// Once nothing can move in the region any more, deregisters it and says so.
    pub fn try_finish(&mut self, withdrawal: &mut Withdrawal) -> bool {
        let Withdrawal { region, lessees, since } = withdrawal;
        self.target.await_release(
            region.id,
            lessees,
            self.io.now - *since >= RELEASE_PATIENCE,
            &mut self.io,
        );
        let is_still = lessees.is_empty()
            && !self.any_working_peer(|peer| peer.has_run(|job| job.uses(region)));
        if is_still {
            region
                .registrations()
                .for_each(|(rail, handle)| self.io.rails[rail].deregister(handle));
        }
        is_still
    }

    /// Cancels every transfer, as the first step of closing.
    pub fn cancel_everything(&mut self) {
        self.with_working_peers(|peer, io| peer.fail_runs(|_| true, &Error::Closed, io));
    }

    /// Whether closing now would cut off an operation or lose a notification.
    pub fn is_unfinished(&self) -> bool {
        self.any_working_peer(|peer| peer.has_run(|_| true) || peer.owes_notes(&self.io))
    }

    /// Closes the rails, and only then ends the transfers that are left.
    pub fn close(self) {
        let Self { mut io, peers, .. } = self;
        io.staging.settle(io.timeout);
        drop(io);
        peers.into_values().for_each(|peer| peer.abandon(&Error::Closed));
    }
}
