//! The target's half: our regions, and the engines that visit them.

mod notes;
mod relay;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use self::notes::Assembler;
use self::relay::Read;
use super::inbox::Inbox;
use super::io::{Io, Port};
use super::region::LocalRegion;
use crate::device::Extent;
use crate::rail::Buffer;
use crate::wire::{Body, HEAD_BYTES, Head, MAX_PEERS, Reply};

/// Far longer than any sender repeats a notification, so that forgetting it duplicates none.
const VISITOR_LIFETIME: Duration = Duration::from_secs(3600);

struct Visitor {
    epoch: u64,
    /// Its epoch has been ended from this side, and only a later one is let in.
    is_cut_off: bool,
    ports: Vec<Port>,
    /// Where its leases and notifications come from.
    control: Option<Port>,
    leases: FxHashSet<u64>,
    reads: VecDeque<Read>,
    /// Whether it is among those that `reading` lists.
    is_reading: bool,
    notes: Assembler,
    last_heard: Instant,
}

impl Visitor {
    fn is_in(&self, epoch: u64) -> bool {
        self.epoch == epoch && !self.is_cut_off
    }
}

fn reply(io: &Io, epoch: u64, reply: Reply) -> Head {
    Head {
        secret: io.identity.secret,
        sender: io.identity.instance,
        epoch,
        body: Body::Reply(reply),
    }
}

#[derive(Default)]
pub(super) struct Target {
    pub regions: FxHashMap<u64, Arc<LocalRegion>>,
    inbox: Arc<Inbox>,
    visitors: FxHashMap<u64, Visitor>,
    visitor_at: FxHashMap<Port, u64>,
    /// The visitors with reads that wait, those that are owed a receipt, and those told of little room.
    reading: VecDeque<u64>,
    owed: Vec<u64>,
    short: FxHashSet<u64>,
    /// Scratch space, which spares each read its allocations.
    spare_extents: Vec<Vec<Extent>>,
    busy_ports: Vec<Port>,
}

impl Target {
    pub fn new(inbox: Arc<Inbox>) -> Self {
        Self { inbox, ..Self::default() }
    }

    pub fn has_work(&self) -> bool {
        !self.reading.is_empty()
    }

    /// Gives the buffer back unless it has been used.
    pub fn on_request(
        &mut self,
        head: Head,
        port: Port,
        buffer: Buffer,
        io: &mut Io,
    ) -> Option<Buffer> {
        if head.secret != io.identity.secret {
            io.tell(port, Head { secret: head.secret, ..reply(io, head.epoch, Reply::Stranger) });
            return Some(buffer);
        }
        let is_live =
            matches!(head.body, Body::Lease { region } if self.regions.contains_key(&region));
        let Some(visitor) =
            self.admit(&head, port, io).then(|| self.visitors.get_mut(&head.sender)).flatten()
        else {
            return Some(buffer);
        };
        match head.body {
            Body::Probe { lane } => io.tell(port, reply(io, head.epoch, Reply::Answer { lane })),
            Body::Lease { region } => {
                visitor.control = Some(port);
                visitor.leases.extend(is_live.then_some(region));
                io.tell(
                    port,
                    reply(
                        io,
                        head.epoch,
                        if is_live { Reply::Grant { region } } else { Reply::Revoke { region } },
                    ),
                );
            }
            Body::Release { region } => drop(visitor.leases.remove(&region)),
            Body::Write(relay) => return self.on_write(&head, relay, port, buffer, io),
            Body::Read(relay) => self.on_read(&head, relay, port, &buffer, io),
            Body::Note(fragment) => {
                visitor.control = Some(port);
                visitor.notes.take(fragment, &buffer.bytes()[HEAD_BYTES..], &self.inbox);
                if self.owed.last() != Some(&head.sender) {
                    self.owed.push(head.sender);
                }
            }
            Body::Reply(_) => {}
        }
        Some(buffer)
    }

    /// Says whether the request is of the sender's current epoch, which it may have just begun.
    fn admit(&mut self, head: &Head, port: Port, io: &mut Io) -> bool {
        match self.visitors.get(&head.sender) {
            Some(visitor) if head.epoch < visitor.epoch => return false,
            Some(visitor) if head.epoch > visitor.epoch => {
                self.end_epoch(head.sender, Some(port), io)
            }
            Some(visitor) if visitor.is_cut_off => {
                io.tell(port, reply(io, head.epoch, Reply::Stale));
                return false;
            }
            None if self.visitors.len() >= MAX_PEERS => self.forget_oldest(io),
            _ => {}
        }
        let visitor = self.visitors.entry(head.sender).or_insert_with(|| {
            let (ports, control, leases, reads, notes) = Default::default();
            Visitor {
                epoch: head.epoch,
                is_cut_off: false,
                ports,
                control,
                leases,
                reads,
                is_reading: false,
                notes,
                last_heard: io.now,
            }
        });
        (visitor.epoch, visitor.is_cut_off, visitor.last_heard) = (head.epoch, false, io.now);
        if !visitor.ports.contains(&port) {
            visitor.ports.push(port);
            self.visitor_at.insert(port, head.sender);
        }
        true
    }

    /// After this, nothing that the visitor has started so far lands.
    fn end_epoch(&mut self, id: u64, spared: Option<Port>, io: &mut Io) {
        let Some(visitor) = self.visitors.get_mut(&id).filter(|visitor| !visitor.is_cut_off) else {
            return;
        };
        for port in std::mem::take(&mut visitor.ports) {
            // A restarted process can have taken over its predecessor's address.
            if self.visitor_at.get(&port) == Some(&id) && Some(port) != spared {
                self.visitor_at.remove(&port);
                io.close(port);
            }
        }
        (visitor.is_cut_off, visitor.control, visitor.leases, visitor.reads) =
            (true, None, Default::default(), VecDeque::new());
        visitor.notes.end_epoch(&self.inbox);
        io.staging.settle(io.timeout);
    }

    /// Ends the visitor's epoch, and tells it so where closing its links does not.
    fn cut_off(&mut self, id: u64, io: &mut Io) {
        let Some(visitor) = self.visitors.get(&id) else { return };
        let (ports, head) = (visitor.ports.clone(), reply(io, visitor.epoch, Reply::Stale));
        self.end_epoch(id, None, io);
        ports.into_iter().for_each(|port| io.tell(port, head));
    }

    pub fn on_broken(&mut self, port: Port, io: &mut Io) {
        io.close(port);
        if let Some(&id) = self.visitor_at.get(&port) {
            self.cut_off(id, io);
        }
    }

    pub fn drive(&mut self, io: &mut Io) {
        if self.inbox.has_made_room.load(Relaxed) && self.inbox.has_made_room.swap(false, SeqCst) {
            self.owed.extend(self.short.drain());
        }
        while let Some(id) = self.owed.pop() {
            let Some(visitor) = self.visitors.get_mut(&id) else { continue };
            // Flagged before the room is read, so that a collection in between is not missed.
            if self.inbox.is_short() {
                self.short.insert(id);
                self.inbox.was_short.store(true, SeqCst);
            }
            if let Some(port) = visitor.control {
                io.tell(
                    port,
                    reply(io, visitor.epoch, Reply::Receipt(visitor.notes.receipt(&self.inbox))),
                );
            }
        }
        self.serve_reads(io);
    }

    /// Takes a region out of service. Gives the visitors that have yet to let go of it.
    pub fn withdraw(&mut self, region: u64, io: &mut Io) -> Vec<u64> {
        self.regions.remove(&region);
        io.staging.settle(io.timeout);
        let mut lessees = Vec::new();
        for (&id, visitor) in
            self.visitors.iter().filter(|(_, visitor)| visitor.leases.contains(&region))
        {
            visitor
                .control
                .inspect(|&port| io.tell(port, reply(io, visitor.epoch, Reply::Revoke { region })));
            lessees.push(id);
        }
        lessees
    }

    /// Keeps those of `lessees` that still hold the region, unless they are `overdue` and get cut off.
    pub fn await_release(
        &mut self,
        region: u64,
        lessees: &mut Vec<u64>,
        overdue: bool,
        io: &mut Io,
    ) {
        lessees.retain(|id| {
            self.visitors.get(id).is_some_and(|visitor| visitor.leases.contains(&region))
        });
        lessees.extract_if(.., |_| overdue).for_each(|id| self.cut_off(id, io));
    }

    /// Frees what is held for visitors that have gone without a word.
    pub fn sweep(&mut self, io: &mut Io) {
        let idle = |visitor: &Visitor| io.now - visitor.last_heard;
        let is_stalled = |visitor: &Visitor| {
            (visitor.notes.has_partial() || !visitor.reads.is_empty())
                && idle(visitor) >= 2 * io.timeout
        };
        let stalled: Vec<_> = self
            .visitors
            .iter()
            .filter(|(_, visitor)| is_stalled(visitor))
            .map(|(&id, _)| id)
            .collect();
        stalled.into_iter().for_each(|id| self.cut_off(id, io));
        if let Some(cutoff) = io.now.checked_sub(VISITOR_LIFETIME.max(4 * io.timeout)) {
            self.forget_silent_since(cutoff, io);
        }
    }

    fn forget_oldest(&mut self, io: &mut Io) {
        let mut times: Vec<_> = self.visitors.values().map(|visitor| visitor.last_heard).collect();
        self.forget_silent_since(*times.select_nth_unstable(MAX_PEERS / 8).1, io);
    }

    fn forget_silent_since(&mut self, cutoff: Instant, io: &mut Io) {
        let silent: Vec<_> = self
            .visitors
            .iter()
            .filter(|(_, visitor)| visitor.last_heard <= cutoff)
            .map(|(&id, _)| id)
            .collect();
        for id in silent {
            self.cut_off(id, io);
            self.visitors.remove(&id);
            self.short.remove(&id);
        }
    }
}
