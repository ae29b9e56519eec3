//! The target's half of packed transfers that pass through depots.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use super::{MAX_WAITING_READS, Serving, check};
use crate::clock::Clock;
use crate::device::{Extent, Packing};
use crate::mail::Port;
use crate::rail::{Cause, Fault, NoBuffer, Parcel, Posted, Token};
use crate::route::{Depot, DepotSlot, LocalRegion, Side, Vacancy};
use crate::wire::{Body, Head, Refusal, Relay, Reply, Source};
use crate::worker::ports::Ports;
use crate::worker::staging::{Bale, Errand, Party, Staging};

/// Marks the tokens of a target's own reads. No flight has so high an index.
pub(in crate::worker) const FETCH: Token = 1 << 31;

/// Names one operation of a visitor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Request {
    pub visitor: u64,
    pub epoch: u64,
    pub operation: u64,
    pub port: Port,
}

/// Checked pieces of one of our regions.
struct Pieces {
    region: Arc<LocalRegion>,
    extents: Vec<Extent>,
    bytes: usize,
}

/// A request that waits for a slot.
struct Queued {
    request: Request,
    pieces: Pieces,
    depot: Arc<Depot>,
    /// Where the bytes of a write are.
    source: Option<Source>,
}

/// A slot that waits for its visitor to settle.
struct Held {
    request: Request,
    slot: Arc<DepotSlot>,
    /// Where its bytes then go, if they are a write's.
    pieces: Option<Pieces>,
    /// The sweep sets it.
    since: Option<Instant>,
    /// Those of the rail, when the visitor was last asked to settle a write.
    absences: u32,
}

#[derive(Default)]
pub(super) struct Transits {
    queued: VecDeque<Queued>,
    /// They stay until the rail has reported, whatever becomes of their visitors.
    fetching: Slab<Held>,
    held: Vec<Held>,
}

impl Transits {
    pub fn is_idle(&self) -> bool {
        self.queued.is_empty() && self.fetching.is_empty() && self.held.is_empty()
    }

    pub fn hold(&mut self, request: Request, slot: Arc<DepotSlot>) {
        self.held.push(Held { request, slot, pieces: None, since: None, absences: 0 });
    }

    pub fn evict(&mut self, visitor: u64) {
        self.queued.retain(|queued| queued.request.visitor != visitor);
        self.held.retain(|held| held.request.visitor != visitor);
    }

    /// Frees the slots that have been held for too long. Gives the ports of their visitors.
    pub fn overdue(&mut self, Clock { now, timeout, .. }: Clock) -> impl Iterator<Item = Port> {
        let is_overdue = move |held: &mut Held| now - *held.since.get_or_insert(now) >= 2 * timeout;
        self.held.extract_if(.., is_overdue).map(|held| held.request.port)
    }
}

impl Serving {
    fn tell(&self, request: Request, refusal: Option<Refusal>, ports: &mut Ports) {
        let reply = Reply::Relayed { operation: request.operation, refusal };
        ports.tell(request.port, self.own.reply(request.epoch, reply), None);
    }

    /// Takes an `Offer` or a `Gather`.
    pub fn on_transit(
        &mut self,
        head: &Head,
        relay: Relay,
        port: Port,
        buffer: &Parcel,
        ports: &mut Ports,
    ) {
        let request =
            Request { visitor: head.sender, epoch: head.epoch, operation: relay.operation, port };
        let mut extents = self.spare_extents.pop().unwrap_or_default();
        let queue = || {
            let region = self.regions.get(&relay.region).ok_or(Refusal::NoSuchRegion)?.clone();
            let is_write = matches!(head.body, Body::Offer(_));
            let packing = if is_write { Packing::Scatter } else { Packing::Gather };
            let (bytes, rest) = check(&region, relay, packing, buffer, &mut extents)?;
            let source = match is_write {
                true => Some(Source::decode(rest).ok_or(Refusal::OutOfRange)?),
                false => None,
            };
            let depot = region.depots.iter().find(|depot| depot.seat == (port.worker, port.place));
            let has_room = self.transits.queued.len() < MAX_WAITING_READS;
            let depot = depot.filter(|depot| (1..=depot.slot_bytes).contains(&bytes) && has_room);
            let depot = depot.ok_or(Refusal::NoDepot)?.clone();
            Ok(Queued { request, pieces: Pieces { region, extents, bytes }, depot, source })
        };
        match queue() {
            Ok(queued) => self.transits.queued.push_back(queued),
            Err(refusal) => self.tell(request, Some(refusal), ports),
        }
    }

    /// Starts the requests for which there are slots. Says whether any went.
    #[inline]
    pub fn start_transits(
        &mut self,
        now: Instant,
        ports: &mut Ports,
        staging: &mut Staging,
    ) -> bool {
        let waiting = self.transits.queued.len();
        for _ in 0..waiting {
            let queued = self.transits.queued.pop_front();
            let left = queued.and_then(|queued| self.start_transit(queued, now, ports, staging));
            self.transits.queued.extend(left);
        }
        self.transits.queued.len() < waiting
    }

    /// Gives the request back if it has to wait.
    fn start_transit(
        &mut self,
        queued: Queued,
        now: Instant,
        ports: &mut Ports,
        staging: &mut Staging,
    ) -> Option<Queued> {
        let request @ Request { port, .. } = queued.request;
        let side = if queued.source.is_some() {
            Side::Inbound
        } else {
            Side::Outbound { peer: request.visitor }
        };
        // The top bit keeps it apart from the serials under which we hold slots as an initiator.
        let slot = match queued.depot.take(side, request.visitor | 1 << 63, now) {
            Vacancy::Taken(slot) => slot,
            Vacancy::Wait => return Some(queued),
            Vacancy::Full => {
                self.tell(request, Some(Refusal::NoDepot), ports);
                return None;
            }
        };
        let Some(source) = queued.source else {
            match ports.reserve(port, 0) {
                Ok(buffer) => self.copy(
                    request,
                    (Packing::Gather, queued.pieces),
                    slot,
                    buffer,
                    ports,
                    staging,
                ),
                Err(NoBuffer::Busy) => return Some(queued),
                Err(NoBuffer::Closed) => {}
            }
            return None;
        };
        let token = FETCH | self.transits.fetching.vacant_key() as Token;
        source.target.inspect(|&target| ports.rail(port).set_rma_target(port.link, target));
        let rma = slot.fetch(source.at, queued.pieces.bytes as u64);
        // SAFETY: the slot is kept until the read has reported, and a depot stays registered.
        let posted = unsafe { ports.rail(port).post(port.link, &rma, token) };
        if let Posted::Busy = posted {
            return Some(queued);
        }
        self.transits.fetching.insert(Held {
            request,
            slot,
            pieces: Some(queued.pieces),
            since: None,
            absences: 0,
        });
        if let Posted::Delivered = posted {
            self.on_fetched(token, Ok(()), ports);
        }
        None
    }

    pub fn on_fetched(&mut self, token: Token, result: Result<(), Fault>, ports: &mut Ports) {
        let held = self.transits.fetching.try_remove((token & !FETCH) as usize);
        if let (Some(held), Err(Fault { cause: Cause::Abandoned, .. })) = (&held, &result) {
            held.slot.abandon();
        }
        let is_awaited = |held: &Held| self.is_guest(held.request.visitor, held.request.epoch);
        let Some(held @ Held { request, .. }) = held.filter(is_awaited) else { return };
        if result.is_err() {
            return self.tell(request, Some(Refusal::NoDepot), ports);
        }
        self.ask_to_settle(held, ports);
    }

    fn ask_to_settle(&mut self, held @ Held { request, .. }: Held, ports: &mut Ports) {
        let absences = ports.rail(request.port).absences();
        let reply = Reply::Fetched { operation: request.operation };
        ports.tell(request.port, self.own.reply(request.epoch, reply), None);
        self.transits.held.push(Held { absences, ..held });
    }

    /// Gives the buffer back unless it has been used.
    pub fn on_settle(
        &mut self,
        head: &Head,
        operation: u64,
        port: Port,
        buffer: Parcel,
        ports: &mut Ports,
        staging: &mut Staging,
    ) -> Option<Parcel> {
        let request = Request { visitor: head.sender, epoch: head.epoch, operation, port };
        let place = self.transits.held.iter().position(|held| held.request == request);
        match place.map(|place| self.transits.held.swap_remove(place)) {
            // The visitor may have given the write up since it sent this.
            Some(held) if held.pieces.is_some() && held.absences < ports.rail(port).absences() => {
                self.ask_to_settle(held, ports)
            }
            Some(Held { slot, pieces: Some(pieces), .. }) => {
                self.copy(request, (Packing::Scatter, pieces), slot, buffer, ports, staging);
                return None;
            }
            Some(_) => self.tell(request, None, ports),
            None => self.tell(request, Some(Refusal::NoDepot), ports),
        }
        Some(buffer)
    }

    fn copy(
        &mut self,
        request @ Request { visitor, epoch, operation, port }: Request,
        (packing, Pieces { region, extents, .. }): (Packing, Pieces),
        slot: Arc<DepotSlot>,
        buffer: Parcel,
        ports: &mut Ports,
        staging: &mut Staging,
    ) {
        if !region.gate.enter() {
            ports.rail(port).recycle(buffer);
            return self.tell(request, Some(Refusal::NoSuchRegion), ports);
        }
        let party = Party::Target { visitor, epoch, operation, region: region.clone() };
        let errand = Errand { party, packing, port, buffer, bale: Bale::Depot(slot) };
        // SAFETY: the extents were checked against the region, whose gate we are inside, and the slot.
        if let Some(copied) = unsafe { staging.copy(errand, &region, &extents) } {
            self.on_copied(copied, ports);
        }
        self.spare(extents);
    }
}
