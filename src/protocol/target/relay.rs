//! Serves packed and staged transfers, in which the target does the copy and checks every range.

use super::{Target, reply};
use crate::device::Extent;
use crate::protocol::io::{Io, Port};
use crate::protocol::region::LocalRegion;
use crate::protocol::staging::{Copied, Direction, Errand, Party};
use crate::rail::{Buffer, NoBuffer};
use crate::wire::{self, HEAD_BYTES, Head, Refusal, Relay, Reply};

/// More than the windows of all the lanes of one initiator.
const MAX_WAITING_READS: usize = 1024;
/// The windows of four lanes.
const SPARE_TABLES: usize = 32;

/// A read that waits for a buffer to answer in.
pub(super) struct Read {
    port: Port,
    relay: Relay,
    extents: Vec<Extent>,
    bytes: usize,
}

/// Fills `extents` from a message's table. Gives their total and the number of bytes after the table.
fn check(
    region: &LocalRegion,
    relay: Relay,
    message: &Buffer,
    extents: &mut Vec<Extent>,
) -> Result<(usize, usize), Refusal> {
    if !region.may_stage() {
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
    if all_inside { Ok((total, rest.len())) } else { Err(Refusal::OutOfRange) }
}

fn errand(visitor: u64, epoch: u64, relay: Relay, direction: Direction, port: Port) -> Errand {
    Errand { party: Party::Target { visitor, epoch, operation: relay.operation }, direction, port }
}

fn refuse(port: Port, epoch: u64, relay: Relay, refusal: Refusal, io: &mut Io) {
    io.tell(
        port,
        reply(io, epoch, Reply::Relayed { operation: relay.operation, refusal: Some(refusal) }),
    );
}

impl Target {
    /// Gives the buffer back unless it has been used.
    pub(super) fn on_write(
        &mut self,
        head: &Head,
        relay: Relay,
        port: Port,
        buffer: Buffer,
        io: &mut Io,
    ) -> Option<Buffer> {
        let region = self.regions.get(&relay.region).ok_or(Refusal::NoSuchRegion);
        let checked =
            region.and_then(|region| match check(region, relay, &buffer, &mut io.extents)? {
                (total, given) if total == given => Ok((region, total)),
                _ => Err(Refusal::OutOfRange),
            });
        let (region, total) = match checked {
            Ok(checked) => checked,
            Err(refusal) => {
                refuse(port, head.epoch, relay, refusal, io);
                return Some(buffer);
            }
        };
        let (errand, offset) = (
            errand(head.sender, head.epoch, relay, Direction::Scatter, port),
            buffer.bytes().len() - total,
        );
        // SAFETY: the extents were checked against a live region, and withdrawing one settles copies.
        if let Some(copied) = unsafe {
            io.staging.copy(errand, region.device.as_ref(), &io.extents, buffer, offset, io.now)
        } {
            self.on_copied(copied, io);
        }
        None
    }

    pub(super) fn on_read(
        &mut self,
        head: &Head,
        relay: Relay,
        port: Port,
        buffer: &Buffer,
        io: &mut Io,
    ) {
        let Some(visitor) = self.visitors.get_mut(&head.sender) else { return };
        let mut extents = self.spare_extents.pop().unwrap_or_default();
        let region = self.regions.get(&relay.region).ok_or(Refusal::NoSuchRegion);
        let refusal = match region.and_then(|region| check(region, relay, buffer, &mut extents)) {
            Ok(_) if visitor.reads.len() >= MAX_WAITING_READS => Refusal::Overloaded,
            Ok((bytes, _)) if HEAD_BYTES + bytes <= io.traits[port.rail].tuning.message_bytes => {
                if !std::mem::replace(&mut visitor.is_reading, true) {
                    self.reading.push_back(head.sender);
                }
                return visitor.reads.push_back(Read { port, relay, extents, bytes });
            }
            Ok(_) => Refusal::OutOfRange,
            Err(refusal) => refusal,
        };
        refuse(port, head.epoch, relay, refusal, io);
    }

    /// Answers waiting reads, the visitors taking turns.
    pub(super) fn serve_reads(&mut self, io: &mut Io) {
        let mut blocked = 0;
        while io.budget > 0 && blocked < self.reading.len() {
            let Some(id) = self.reading.pop_front() else { break };
            blocked = if self.serve_read(id, io) { 0 } else { blocked + 1 };
            if let Some(visitor) = self.visitors.get_mut(&id) {
                visitor.is_reading = !visitor.reads.is_empty();
                self.reading.extend(visitor.is_reading.then_some(id));
            }
        }
    }

    /// Says whether it got further.
    fn serve_read(&mut self, id: u64, io: &mut Io) -> bool {
        let Some(visitor) = self.visitors.get_mut(&id) else { return true };
        // A lane that has stalled must not hold up the visitor's others.
        let busy = &mut self.busy_ports;
        busy.clear();
        let found = visitor.reads.iter().enumerate().find_map(|(index, read)| {
            match (!busy.contains(&read.port)).then(|| io.reserve(read.port, read.bytes))? {
                Err(NoBuffer::Busy) => busy.push(read.port),
                reserved => return Some((index, reserved.ok())),
            }
            None
        });
        let Some((index, buffer)) = found else { return false };
        let (Some(Read { port, relay, extents, bytes }), epoch) =
            (visitor.reads.remove(index), visitor.epoch)
        else {
            return false;
        };
        match (self.regions.get(&relay.region), buffer) {
            (Some(region), Some(buffer)) => {
                io.spend(bytes as u64);
                let errand = errand(id, epoch, relay, Direction::Gather, port);
                // SAFETY: the extents were checked against this region, which is still live, and
                // the buffer was reserved for their total.
                if let Some(copied) = unsafe {
                    io.staging.copy(
                        errand,
                        region.device.as_ref(),
                        &extents,
                        buffer,
                        HEAD_BYTES,
                        io.now,
                    )
                } {
                    self.on_copied(copied, io);
                }
            }
            (_, buffer) => {
                buffer.into_iter().for_each(|buffer| io.rails[port.rail].recycle(buffer));
                refuse(port, epoch, relay, Refusal::NoSuchRegion, io);
            }
        }
        if self.spare_extents.len() < SPARE_TABLES {
            self.spare_extents.push(extents);
        }
        true
    }

    pub fn on_copied(&mut self, copied: Copied, io: &mut Io) {
        let Copied {
            errand: Errand { party: Party::Target { visitor, epoch, operation }, direction, port },
            mut buffer,
            error,
        } = copied
        else {
            return;
        };
        error.as_ref().inspect(|error| tracing::error!("cannot serve a staged transfer: {error}"));
        let head = reply(
            io,
            epoch,
            Reply::Relayed { operation, refusal: error.as_ref().map(|_| Refusal::CopyFailed) },
        );
        let is_awaited = self.visitors.get(&visitor).is_some_and(|visitor| visitor.is_in(epoch));
        if let Some(buffer) =
            buffer.take_if(|_| is_awaited && error.is_none() && direction == Direction::Gather)
        {
            return io.send(port, &head, buffer);
        }
        buffer.into_iter().for_each(|buffer| io.rails[port.rail].recycle(buffer));
        if is_awaited {
            io.tell(port, head);
        }
    }
}
