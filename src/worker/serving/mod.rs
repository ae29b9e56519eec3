//! Serves packed and staged transfers, in which the target does the copy and checks every range.

mod depot;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

pub(super) use self::depot::FETCH;
use self::depot::{Request, Transits};
use super::ports::Ports;
use super::staging::{Bale, Copied, Errand, Party, Staging};
use crate::clock::Clock;
use crate::device::{Extent, Packing};
use crate::error::Error;
use crate::mail::{Port, Report};
use crate::rail::{NoBuffer, Parcel};
use crate::route::LocalRegion;
use crate::sys::logging;
use crate::wire::{self, Badge, HEAD_BYTES, Head, Refusal, Relay, Reply};

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// More than the windows of all the lanes of one initiator.
const MAX_WAITING_READS: usize = 1024;
/// The windows of four lanes.
const SPARE_TABLES: usize = 32;

/// A read that waits for a buffer to answer in.
struct PendingRead {
    port: Port,
    relay: Relay,
    extents: Vec<Extent>,
    bytes: usize,
}

/// Fills `extents` from a message's table. Gives their total and the bytes after the table.
fn check<'a>(
    region: &LocalRegion,
    relay: Relay,
    packing: Packing,
    message: &'a Parcel,
    extents: &mut Vec<Extent>,
) -> Result<(usize, &'a [u8]), Refusal> {
    if region.is_read_only && packing == Packing::Scatter {
        return Err(Refusal::ReadOnly);
    } else if !region.may_stage() {
        return Err(Refusal::StagingForbidden);
    }
    let segment = region.segment(relay.segment).ok_or(Refusal::OutOfRange)?;
    let (rows, rest) =
        wire::read_table(&message.bytes()[HEAD_BYTES..], relay.rows).ok_or(Refusal::OutOfRange)?;
    let (mut total, mut all_inside) = (0, true);
    extents.clear();
    extents.extend(rows.map(|(offset, len)| {
        all_inside &= offset.saturating_add(len.into()) <= segment.len as u64;
        total += len as usize;
        Extent { address: segment.address.wrapping_add(offset as usize), len: len as usize }
    }));
    if all_inside { Ok((total, rest)) } else { Err(Refusal::OutOfRange) }
}

/// A visitor that the control plane has admitted.
struct Guest {
    epoch: u64,
    reads: VecDeque<PendingRead>,
    /// Whether it is among those that `reading` lists.
    is_reading: bool,
    /// When it last asked for a read or was given one.
    last_active: Instant,
}

pub(super) struct Serving {
    /// It may still hold some whose gates are shut.
    pub regions: FxHashMap<u64, Arc<LocalRegion>>,
    own: Badge,
    /// For each rail, the largest message that it sends.
    message_bytes: Vec<usize>,
    guests: FxHashMap<u64, Guest>,
    /// The guests with reads that wait, and the evicted ones whose copies may still run.
    reading: VecDeque<u64>,
    leaving: Vec<u64>,
    transits: Transits,
    next_sweep: Instant,
    /// Scratch space, which spares each request its allocations.
    spare_extents: Vec<Vec<Extent>>,
    busy_ports: Vec<Port>,
}

impl Serving {
    pub fn new(own: Badge, message_bytes: Vec<usize>, now: Instant) -> Self {
        let (regions, guests, reading, leaving, spare_extents, busy_ports) = Default::default();
        Self {
            regions,
            own,
            message_bytes,
            guests,
            reading,
            leaving,
            transits: Transits::default(),
            next_sweep: now,
            spare_extents,
            busy_ports,
        }
    }

    pub fn admit(&mut self, visitor: u64, epoch: u64, now: Instant) {
        let guest = Guest { epoch, reads: VecDeque::new(), is_reading: false, last_active: now };
        self.guests.insert(visitor, guest);
    }

    pub fn evict(&mut self, visitor: u64) {
        if self.guests.remove(&visitor).is_some_and(|guest| guest.is_reading) {
            self.reading.retain(|&other| other != visitor);
        }
        self.transits.evict(visitor);
        self.leaving.push(visitor);
    }

    fn is_guest(&self, visitor: u64, epoch: u64) -> bool {
        self.guests.get(&visitor).is_some_and(|guest| guest.epoch == epoch)
    }

    pub fn has_admitted(&self, head: &Head) -> bool {
        head.secret == self.own.secret && self.is_guest(head.sender, head.epoch)
    }

    pub fn has_work(&self) -> bool {
        !self.reading.is_empty() || !self.transits.is_idle()
    }

    fn refuse(&self, port: Port, epoch: u64, relay: Relay, refusal: Refusal, ports: &mut Ports) {
        let reply = Reply::Relayed { operation: relay.operation, refusal: Some(refusal) };
        ports.tell(port, self.own.reply(epoch, reply), None);
    }

    fn spare(&mut self, extents: Vec<Extent>) {
        if self.spare_extents.len() < SPARE_TABLES {
            self.spare_extents.push(extents);
        }
    }

    /// Gives the buffer back unless it has been used.
    pub fn on_write(
        &mut self,
        head: &Head,
        relay: Relay,
        port: Port,
        buffer: Parcel,
        ports: &mut Ports,
        staging: &mut Staging,
    ) -> Option<Parcel> {
        let absences = ports.rail(port).absences();
        if ports.rail(port).is_withdrawn(port.link, &buffer) {
            return Some(buffer);
        } else if relay.absences < absences {
            let reply = Reply::Repeat { operation: relay.operation, absences };
            ports.tell(port, self.own.reply(head.epoch, reply), None);
            return Some(buffer);
        }
        let mut extents = self.spare_extents.pop().unwrap_or_default();
        let region = self.regions.get(&relay.region).ok_or(Refusal::NoSuchRegion);
        let checked = region.and_then(|region| {
            match check(region, relay, Packing::Scatter, &buffer, &mut extents)? {
                (total, given) if total != given.len() => Err(Refusal::OutOfRange),
                (total, _) => {
                    region.gate.enter().then_some((region, total)).ok_or(Refusal::NoSuchRegion)
                }
            }
        });
        let (region, total) = match checked {
            Ok(checked) => checked,
            Err(refusal) => {
                self.refuse(port, head.epoch, relay, refusal, ports);
                return Some(buffer);
            }
        };
        let (visitor, epoch, operation) = (head.sender, head.epoch, relay.operation);
        let party = Party::Target { visitor, epoch, operation, region: region.clone() };
        let bale = Bale::Tail(buffer.bytes().len() - total);
        let errand = Errand { party, packing: Packing::Scatter, port, buffer, bale };
        // SAFETY: the extents were checked against the region, whose gate we are inside.
        if let Some(copied) = unsafe { staging.copy(errand, region, &extents) } {
            self.on_copied(copied, ports);
        }
        self.spare(extents);
        None
    }

    pub fn on_read(
        &mut self,
        head: &Head,
        relay: Relay,
        port: Port,
        buffer: &Parcel,
        now: Instant,
        ports: &mut Ports,
    ) {
        let Some(guest) = self.guests.get_mut(&head.sender) else { return };
        guest.last_active = now;
        let mut extents = self.spare_extents.pop().unwrap_or_default();
        let region = self.regions.get(&relay.region).ok_or(Refusal::NoSuchRegion);
        let checked =
            region.and_then(|region| check(region, relay, Packing::Gather, buffer, &mut extents));
        let refusal = match checked {
            Ok(_) if guest.reads.len() >= MAX_WAITING_READS => Refusal::Overloaded,
            Ok((bytes, _)) if HEAD_BYTES + bytes <= self.message_bytes[port.place] => {
                if !std::mem::replace(&mut guest.is_reading, true) {
                    self.reading.push_back(head.sender);
                }
                return guest.reads.push_back(PendingRead { port, relay, extents, bytes });
            }
            Ok(_) => Refusal::OutOfRange,
            Err(refusal) => refusal,
        };
        self.refuse(port, head.epoch, relay, refusal, ports);
    }

    /// Answers about `budget` bytes of reads, the guests taking turns. Says whether any went.
    #[inline]
    pub fn answer_reads(
        &mut self,
        budget: usize,
        now: Instant,
        ports: &mut Ports,
        staging: &mut Staging,
    ) -> bool {
        let (mut spent, mut blocked) = (0, 0);
        while spent < budget && blocked < self.reading.len() {
            let Some(id) = self.reading.pop_front() else { break };
            let answered = self.answer_read(id, now, ports, staging);
            blocked = if answered.is_some() { 0 } else { blocked + 1 };
            spent += answered.map_or(0, |bytes| bytes.max(4096));
            if let Some(guest) = self.guests.get_mut(&id) {
                guest.is_reading = !guest.reads.is_empty();
                self.reading.extend(guest.is_reading.then_some(id));
            }
        }
        spent > 0
    }

    /// Gives the size of the read that it dealt with, if it could.
    fn answer_read(
        &mut self,
        visitor: u64,
        now: Instant,
        ports: &mut Ports,
        staging: &mut Staging,
    ) -> Option<usize> {
        let guest = self.guests.get_mut(&visitor)?;
        // A lane that has stalled must not hold up the guest's others.
        let busy = &mut self.busy_ports;
        busy.clear();
        let (index, buffer) = guest.reads.iter().enumerate().find_map(|(index, read)| {
            match (!busy.contains(&read.port)).then(|| ports.reserve(read.port, read.bytes))? {
                Err(NoBuffer::Busy) => busy.push(read.port),
                reserved => return Some((index, reserved.ok())),
            }
            None
        })?;
        let (PendingRead { port, relay, extents, bytes }, epoch) =
            (guest.reads.remove(index)?, guest.epoch);
        guest.last_active = now;
        match (self.regions.get(&relay.region), buffer) {
            (Some(region), Some(buffer)) if region.gate.enter() => {
                let party = Party::Target {
                    visitor,
                    epoch,
                    operation: relay.operation,
                    region: region.clone(),
                };
                let errand = Errand {
                    party,
                    packing: Packing::Gather,
                    port,
                    buffer,
                    bale: Bale::Tail(HEAD_BYTES),
                };
                // SAFETY: the extents were checked against the region, whose gate we are inside,
                // and the buffer was reserved for their total.
                if let Some(copied) = unsafe { staging.copy(errand, region, &extents) } {
                    self.on_copied(copied, ports);
                }
            }
            (_, buffer) => {
                buffer.into_iter().for_each(|buffer| ports.rail(port).recycle(buffer));
                self.refuse(port, epoch, relay, Refusal::NoSuchRegion, ports);
            }
        }
        self.spare(extents);
        Some(bytes)
    }

    pub fn on_copied(&mut self, Copied { errand, error }: Copied, ports: &mut Ports) {
        let Errand { party, packing, port, buffer, bale } = errand;
        let Party::Target { visitor, epoch, operation, region } = party else { return };
        region.gate.leave();
        let refusal = error.map(|error| match (error, packing) {
            (error @ (Error::Device(_) | Error::System { .. }), _) => {
                logging::error!("cannot serve a staged transfer: {error}");
                Refusal::CopyFailed
            }
            (_, Packing::Gather) => Refusal::Unreadable,
            (_, Packing::Scatter) => Refusal::Unwritable,
        });
        let head = self.own.reply(epoch, Reply::Relayed { operation, refusal });
        let is_awaited = self.is_guest(visitor, epoch);
        if is_awaited && refusal.is_none() && packing == Packing::Gather {
            let head = match bale {
                Bale::Tail(_) => head,
                Bale::Depot(slot) => {
                    let at = slot.key;
                    self.transits.hold(Request { visitor, epoch, operation, port }, slot);
                    self.own.reply(epoch, Reply::Gathered { operation, at })
                }
            };
            return ports.send(port, &head, buffer);
        }
        ports.rail(port).recycle(buffer);
        if is_awaited {
            ports.tell(port, head, None);
        }
    }

    /// Reports the evictions that are complete, and the guests that take no replies.
    #[inline]
    pub fn report(
        &mut self,
        clock: Clock,
        ports: &Ports,
        staging: &Staging,
        reports: &mut Vec<Report>,
    ) {
        if !self.leaving.is_empty() {
            let gone = self.leaving.extract_if(.., |&mut visitor| !staging.copies_for(visitor));
            reports.extend(gone.map(|visitor| Report::Evicted { visitor }));
        }
        if !self.has_work() || clock.now < self.next_sweep {
            return;
        }
        self.next_sweep = clock.now + SWEEP_INTERVAL;
        reports.extend(self.transits.overdue(clock).map(Report::Left));
        for visitor in &self.reading {
            let guest = self.guests.get_mut(visitor);
            if let Some(guest) =
                guest.filter(|guest| clock.now - guest.last_active >= 2 * clock.timeout)
            {
                let is_gauged =
                    |read: &PendingRead| ports.rails[read.port.place].gauges_inbound_links();
                if !guest.reads.iter().all(is_gauged) {
                    reports
                        .extend(guest.reads.drain(..).next().map(|read| Report::Left(read.port)));
                }
            }
        }
    }
}
