//! The target's half of packed transfers that pass through bounce pools.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use super::{MAX_WAITING_READS, Serving, check};
use crate::device::{Extent, Packing};
use crate::rail::{Cause, Fault, MessageBuffer, NoBuffer, Posted, Token};
use crate::request::Clock;
use crate::request::Port;
use crate::route::{BouncePool, BounceSlot, LocalRegion, Side, Vacancy};
use crate::wire::{ActiveMessage, Body, Head, Refusal, Reply, Source};
use crate::worker::ports::Ports;
use crate::worker::staging::{CopyRequest, PackedAt, Party, Staging};

/// Marks the tokens of a target's own reads. No flight has so high an index.
pub(in crate::worker) const FETCH: Token = 1 << 31;

/// Names one operation of a remote initiator.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Request {
    pub initiator: u64,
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
    bounce_pool: Arc<BouncePool>,
    /// Where the bytes of a write are.
    source: Option<Source>,
}

/// A slot that waits for its remote initiator to settle.
struct Held {
    request: Request,
    slot: Arc<BounceSlot>,
    /// Where its bytes then go, if they are a write's.
    pieces: Option<Pieces>,
    /// The sweep sets it.
    since: Option<Instant>,
    /// Those of the rail, when the remote initiator was last asked to settle a write.
    absences: u32,
}

#[derive(Default)]
pub(super) struct Transits {
    queued: VecDeque<Queued>,
    /// They stay until the rail has reported, whatever becomes of their remote initiators.
    fetching: Slab<Held>,
    held: Vec<Held>,
}

impl Transits {
    pub fn is_idle(&self) -> bool {
        self.queued.is_empty() && self.fetching.is_empty() && self.held.is_empty()
    }

    pub fn hold(&mut self, request: Request, slot: Arc<BounceSlot>) {
        self.held.push(Held { request, slot, pieces: None, since: None, absences: 0 });
    }

    pub fn evict(&mut self, initiator: u64) {
        self.queued.retain(|queued| queued.request.initiator != initiator);
        self.held.retain(|held| held.request.initiator != initiator);
    }

    /// Frees the slots that have been held for too long. Gives the ports of their remote initiators.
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
        active_message: ActiveMessage,
        port: Port,
        buffer: &MessageBuffer,
        ports: &mut Ports,
    ) {
        let request = Request {
            initiator: head.sender,
            epoch: head.epoch,
            operation: active_message.operation,
            port,
        };
        let mut extents = self.spare_extents.pop().unwrap_or_default();
        let queue = || {
            let region =
                self.regions.get(&active_message.region).ok_or(Refusal::NoSuchRegion)?.clone();
            let is_write = matches!(head.body, Body::Offer(_));
            let packing = if is_write { Packing::Scatter } else { Packing::Gather };
            let (bytes, rest) = check(&region, active_message, packing, buffer, &mut extents)?;
            let source = match is_write {
                true => Some(Source::decode(rest).ok_or(Refusal::OutOfRange)?),
                false => None,
            };
            let bounce_pool = region
                .bounce_pools
                .iter()
                .find(|bounce_pool| bounce_pool.owner == (port.worker, port.place));
            let has_room = self.transits.queued.len() < MAX_WAITING_READS;
            let bounce_pool = bounce_pool
                .filter(|bounce_pool| (1..=bounce_pool.slot_bytes).contains(&bytes) && has_room);
            let bounce_pool = bounce_pool.ok_or(Refusal::NoBouncePool)?.clone();
            Ok(Queued { request, pieces: Pieces { region, extents, bytes }, bounce_pool, source })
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
            Side::Outbound { peer: request.initiator }
        };
        // The top bit keeps it apart from the serials under which we hold slots as an initiator.
        let slot = match queued.bounce_pool.take(side, request.initiator | 1 << 63, now) {
            Vacancy::Taken(slot) => slot,
            Vacancy::Wait => return Some(queued),
            Vacancy::Full => {
                self.tell(request, Some(Refusal::NoBouncePool), ports);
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
        // SAFETY: the slot is kept until the read has reported, and a bounce pool stays registered.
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
        let is_awaited = |held: &Held| self.is_admitted(held.request.initiator, held.request.epoch);
        let Some(held @ Held { request, .. }) = held.filter(is_awaited) else { return };
        if result.is_err() {
            return self.tell(request, Some(Refusal::NoBouncePool), ports);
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
        buffer: MessageBuffer,
        ports: &mut Ports,
        staging: &mut Staging,
    ) -> Option<MessageBuffer> {
        let request = Request { initiator: head.sender, epoch: head.epoch, operation, port };
        let place = self.transits.held.iter().position(|held| held.request == request);
        match place.map(|place| self.transits.held.swap_remove(place)) {
            // The remote initiator may have given the write up since it sent this.
            Some(held) if held.pieces.is_some() && held.absences < ports.rail(port).absences() => {
                self.ask_to_settle(held, ports)
            }
            Some(Held { slot, pieces: Some(pieces), .. }) => {
                self.copy(request, (Packing::Scatter, pieces), slot, buffer, ports, staging);
                return None;
            }
            Some(_) => self.tell(request, None, ports),
            None => self.tell(request, Some(Refusal::NoBouncePool), ports),
        }
        Some(buffer)
    }

    fn copy(
        &mut self,
        request @ Request { initiator, epoch, operation, port }: Request,
        (packing, Pieces { region, extents, .. }): (Packing, Pieces),
        slot: Arc<BounceSlot>,
        buffer: MessageBuffer,
        ports: &mut Ports,
        staging: &mut Staging,
    ) {
        if !region.in_flight.enter() {
            ports.rail(port).recycle(buffer);
            return self.tell(request, Some(Refusal::NoSuchRegion), ports);
        }
        let party = Party::Target { initiator, epoch, operation, region: region.clone() };
        let copy_request =
            CopyRequest { party, packing, port, buffer, packed_at: PackedAt::BouncePool(slot) };
        // SAFETY: the extents were checked against the region, whose gate we are inside, and the slot.
        if let Some(copied) = unsafe { staging.copy(copy_request, &region, &extents) } {
            self.on_copied(copied, ports);
        }
        self.spare(extents);
    }
}
