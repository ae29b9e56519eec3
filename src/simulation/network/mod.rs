//! A network that is as awkward as the contract of a rail allows.

mod connected;
mod datagram;
mod rail;

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use rustc_hash::FxHashMap;
use slotmap::SlotMap;

use self::rail::BUFFERS;
pub(super) use self::rail::open_rail;
use super::memory::Heap;
use super::millis;
use crate::plan::Operation;
use crate::rail::{Event, Fault, LinkId, Token};
use crate::wire::Head;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Medium {
    /// Like tcp: the target's CPU moves the bytes, and what a closed link has sent still arrives.
    Connected,
    /// Like efa and verbs: the NIC moves the bytes and checks rkeys, and a new process takes over
    /// the old address.
    Leased,
    /// Like cxi: as `Leased`, and RMA that was cut off can land late, even under an rkey that has
    /// been closed, until the rkeys change.
    Slingshot,
    /// Like the rail within a host: RMA is over when the call returns, and a death is certain.
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Outage {
    /// Nothing passes, and no error is reported.
    Silent,
    /// Every attempt fails with an error.
    Loud,
}

/// A breach of the rail's contract, with which the tests show that the model notices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Defect {
    CompletesUndelivered,
    MovesAfterClose,
    NeverReportsAfterClose,
    RetriesUnderOldKeys,
}

enum Arrival {
    Message(LinkId, Vec<u8>),
    Event(Event),
}

/// The state of one stream of a NIC. The streams of one NIC have consecutive numbers.
#[derive(Default)]
struct NicStream {
    /// The process that has the stream open, or zero.
    user: u64,
    arrivals: VecDeque<Arrival>,
    /// The address and length of each registration.
    keys: FxHashMap<u64, (usize, usize)>,
    /// The mask that peers have to combine those keys with, which a change of keys replaces.
    mask: u32,
    free_buffers: Vec<usize>,
    /// For datagrams, the link back to each NIC that has sent one.
    inbound: FxHashMap<usize, LinkId>,
}

/// One end of a link.
#[derive(Clone, Copy, PartialEq, Eq)]
struct LinkEnd {
    nic: usize,
    user: u64,
}

struct RmaAccess {
    token: Token,
    operation: Operation,
    local_key: u64,
    remote_key: u64,
    mask: u32,
    /// The rkey was valid when the operation was posted.
    has_begun: bool,
    local: Vec<(usize, usize)>,
    remote: Vec<(usize, usize)>,
}

/// An operation that its NIC retries, although its initiator has given it up.
struct AbandonedOp {
    from: LinkEnd,
    to: LinkEnd,
    mask: u32,
    /// Where the bytes land, and whose memory that is.
    pieces: Vec<(usize, usize)>,
    owner: LinkEnd,
    bytes: Vec<u8>,
    until: Duration,
}

enum Packet {
    Connect,
    Message(Vec<u8>),
    Request(Rc<RmaAccess>, Vec<u8>),
    Response(Rc<RmaAccess>, Vec<u8>),
    Hangup,
}

struct SimulatedLink {
    from: LinkEnd,
    to: LinkEnd,
    owner: Option<u64>,
    /// The other end of a connection, once it has been accepted.
    other: Option<LinkId>,
    /// What is on its way, and when it is due.
    packets: VecDeque<(Duration, Packet)>,
    /// The RMA that has yet to report.
    accesses: Vec<(Duration, Rc<RmaAccess>)>,
    closed_at: Option<Duration>,
    mask: u32,
}

pub(super) struct Network {
    pub kind: Medium,
    pub now: Duration,
    pub heap: Rc<Heap>,
    /// The current outage of each NIC.
    pub outages: Vec<Option<Outage>>,
    /// How many streams each NIC has.
    pub streams: usize,
    pub gpus_stall_until: Duration,
    /// Whether GPU copies end as soon as they are asked about.
    pub gpus_hurry: bool,
    pub defect: Option<Defect>,
    /// How many operations and messages a link takes before it is busy.
    pub depth: usize,
    /// Whether datagrams overtake each other, as when a real rail tires of waiting for a large one.
    pub reorders: bool,
    /// Whether every RMA post returns `Busy`.
    pub is_jammed: bool,
    /// If present, records each datagram's two NICs and head.
    pub tap: Option<Vec<(usize, usize, Head)>>,
    /// How often bytes have gone from one bounce pool to another.
    pub settlements: u64,
    /// How many operations have been abandoned to their NICs, and how often a rail has changed its
    /// keys.
    pub abandoned: u64,
    pub key_changes: u64,
    abandoned_ops: Vec<AbandonedOp>,
    rng: Rng,
    nics: Vec<NicStream>,
    links: SlotMap<LinkId, SimulatedLink>,
    last_key: u64,
}

impl Network {
    pub fn new(kind: Medium, nics: usize, streams: usize, seed: u64) -> Self {
        Self {
            kind,
            now: Duration::ZERO,
            heap: Rc::new(Heap::new()),
            outages: vec![None; nics],
            streams,
            gpus_stall_until: Duration::ZERO,
            gpus_hurry: false,
            nics: (0..nics * streams).map(|_| NicStream::default()).collect(),
            defect: None,
            depth: 64,
            reorders: false,
            is_jammed: false,
            tap: None,
            settlements: 0,
            abandoned: 0,
            key_changes: 0,
            abandoned_ops: Vec::new(),
            rng: Rng::with_seed(seed),
            links: SlotMap::default(),
            last_key: 0,
        }
    }

    /// Moves the clock on, and does what needs no process.
    pub fn advance(&mut self, step: Duration) {
        self.now += step;
        self.retry_abandoned();
        let busy: Vec<_> = self.links.iter().filter(|(_, link)| self.needs_care(link)).collect();
        for id in busy.into_iter().map(|(id, _)| id).collect::<Vec<_>>() {
            match self.kind {
                Medium::Connected => self.watch_connection(id),
                _ => self.carry_datagrams(id),
            }
            let link = &self.links[id];
            if link.closed_at.is_some() && link.packets.is_empty() && link.accesses.is_empty() {
                self.links.remove(id);
            }
        }
    }

    fn needs_care(&self, link: &SimulatedLink) -> bool {
        !link.packets.is_empty()
            || !link.accesses.is_empty()
            || link.closed_at.is_some()
            || (self.kind == Medium::Host && !self.is_alive(link.to))
    }

    /// Hands `nic` a datagram as if `sender` had sent it.
    pub fn inject(&mut self, sender: usize, nic: usize, message: Vec<u8>) {
        self.land(LinkEnd { nic: sender, user: self.nics[sender].user }, nic, message);
    }

    /// The NICs at either end of the links that carry something.
    pub fn busy_nics(&self) -> Vec<usize> {
        let is_busy = |link: &&SimulatedLink| !link.packets.is_empty() || !link.accesses.is_empty();
        let ends = self.links.values().filter(is_busy).flat_map(|link| [link.from, link.to]);
        ends.map(|end| end.nic / self.streams).collect()
    }

    /// What the processes still hold: links that they opened, registrations and buffers.
    pub fn held(&self) -> [usize; 3] {
        let is_open = |link: &&SimulatedLink| link.owner.is_some() && link.closed_at.is_none();
        let nics = self.nics.iter().filter(|nic| nic.user != 0);
        [
            self.links.values().filter(is_open).count(),
            nics.clone().map(|nic| nic.keys.len()).sum(),
            nics.map(|nic| BUFFERS - nic.free_buffers.len()).sum(),
        ]
    }

    fn is_alive(&self, end: LinkEnd) -> bool {
        self.nics[end.nic].user == end.user
    }

    fn outage(&self, from: LinkEnd, to: LinkEnd) -> Option<Outage> {
        self.outages[from.nic / self.streams].max(self.outages[to.nic / self.streams])
    }

    pub fn due(&mut self) -> Duration {
        let longest = if self.rng.u8(..40) == 0 { 60 } else { 3 };
        self.now + millis(self.rng.u64(..longest))
    }

    fn add_link(&mut self, from: LinkEnd, to: LinkEnd, owner: Option<u64>) -> LinkId {
        let (other, packets, accesses, closed_at, mask) = Default::default();
        self.links.insert(SimulatedLink {
            from,
            to,
            owner,
            other,
            packets,
            accesses,
            closed_at,
            mask,
        })
    }

    fn push(&mut self, id: LinkId, packet: Packet) {
        let due = self.due();
        let packets = &mut self.links[id].packets;
        let overtakes = self.reorders && self.rng.u8(..8) == 0;
        let place = if overtakes { self.rng.usize(..=packets.len()) } else { packets.len() };
        packets.insert(place, (due, packet));
    }

    fn report(&mut self, end: LinkEnd, event: Event) {
        if self.is_alive(end) {
            self.nics[end.nic].arrivals.push_back(Arrival::Event(event));
        }
    }

    fn complete(&mut self, end: LinkEnd, access: &RmaAccess, result: Result<(), Fault>) {
        self.report(end, Event::Completed { token: access.token, result });
    }

    fn break_link(&mut self, id: LinkId, fault: Fault) {
        if let Some(link) = self.links.get(id).filter(|link| link.closed_at.is_none()) {
            self.report(link.from, Event::Broken { link: id, owner: link.owner, fault });
        }
    }

    fn covers(&self, nic: usize, key: u64, pieces: &[(usize, usize)]) -> bool {
        self.nics[nic].keys.get(&key).is_some_and(|&(start, size)| {
            pieces.iter().all(|&(address, len)| start <= address && address + len <= start + size)
        })
    }

    /// The bytes that whoever has this key can read.
    #[cfg(test)]
    pub fn readable(&self, nic: usize, key: u64) -> Vec<u8> {
        self.nics[nic].keys.get(&key).map(|&range| self.heap.load(&[range])).unwrap_or_default()
    }

    fn check_local(&self, nic: usize, access: &RmaAccess) {
        let is_covered = self.covers(nic, access.local_key, &access.local);
        assert!(is_covered, "RMA moved local memory that is not registered");
    }
}
