//! Reliable datagrams. They move whether or not a process runs, RMA keeps no order, and an error
//! does not mean that nothing arrived.

use std::time::Duration;

use super::{AbandonedOp, Arrival, Defect, LinkEnd, Medium, Network, Outage, Packet, RmaAccess};
use crate::plan::Operation;
use crate::rail::{Cause, Fault, LinkId};
use crate::simulation::{RETRY_WINDOW, TIMEOUT, millis};

/// How long the RMA of a closed link may hang before its endpoint is replaced.
const DRAIN_TIMEOUT: Duration = millis(250);

fn unreachable() -> Fault {
    Fault::new(Cause::Unreachable, "the link is down")
}

pub(super) fn gone() -> Fault {
    Fault::new(Cause::Gone, "its process has ended")
}

impl Network {
    pub(super) fn carry_datagrams(&mut self, id: LinkId) {
        let (from, to, now) = (self.links[id].from, self.links[id].to, self.now);
        if self.kind == Medium::Host && !self.is_alive(to) {
            self.links[id].packets.clear();
            return self.break_link(id, gone());
        }
        let outage = self.outage(from, to);
        let is_stuck = outage == Some(Outage::Silent);
        let is_drained = self.links[id].closed_at.is_some_and(|at| now >= at + DRAIN_TIMEOUT);
        // Nobody closes an inbound link, so the rail itself gives up on its reads.
        let is_inbound = self.links[id].owner.is_none();
        let is_over = |(due, _): &mut (Duration, _)| {
            is_drained || (*due <= now && !is_stuck) || (is_inbound && now >= *due + TIMEOUT)
        };
        for (_, access) in self.links[id].accesses.extract_if(.., is_over).collect::<Vec<_>>() {
            let result = match outage {
                None => self.access(from, to, &access),
                Some(Outage::Silent) if self.abandon(from, to, &access) => {
                    Err(Fault { cause: Cause::Abandoned, ..Fault::closed() })
                }
                Some(_) if self.rng.bool() => {
                    self.access(from, to, &access).and(Err(unreachable()))
                }
                Some(_) => Err(unreachable()),
            };
            self.complete(from, &access, result);
        }

        let link = &self.links[id];
        if is_stuck {
            let is_watched = link.owner.is_some() && link.closed_at.is_none();
            if !is_watched && link.packets.front().is_some_and(|(due, _)| now >= *due + TIMEOUT) {
                self.links[id].packets.clear();
                self.break_link(id, Fault::closed());
            }
            return;
        }
        while self.links[id].packets.front().is_some_and(|(due, _)| *due <= now) {
            let Some((_, Packet::Message(bytes))) = self.links[id].packets.pop_front() else {
                unreachable!("datagrams are messages");
            };
            let is_listening = self.nics[to.nic].user != 0;
            if is_listening && (outage.is_none() || self.rng.u8(..4) == 0) {
                self.land(from, to.nic, bytes);
            }
            if outage.is_some() {
                self.break_link(id, unreachable());
            } else if !is_listening {
                self.break_link(id, Fault::new(Cause::Refused, "nobody is there"));
            }
        }
    }

    /// Abandons an operation. Returns whether the NIC goes on retrying it.
    pub(super) fn abandon(&mut self, from: LinkEnd, to: LinkEnd, access: &RmaAccess) -> bool {
        let goes_on = self.kind == Medium::Slingshot;
        if goes_on && access.has_begun {
            let (owner, pieces, source) = match access.operation {
                Operation::Write => (to, access.remote.clone(), &access.local),
                Operation::Read => (from, access.local.clone(), &access.remote),
            };
            let bytes = self.heap.load(source);
            // The operation is reported with the next poll, and the initiator's wait counts from then.
            let until = self.now + RETRY_WINDOW - millis(200);
            self.abandoned_ops.push(AbandonedOp {
                from,
                to,
                mask: access.mask,
                pieces,
                owner,
                bytes,
                until,
            });
            self.abandoned += 1;
        }
        goes_on
    }

    pub(super) fn retry_abandoned(&mut self) {
        for op in std::mem::take(&mut self.abandoned_ops) {
            let is_cancelled = self.nics[op.to.nic].mask != op.mask
                && self.defect != Some(Defect::RetriesUnderOldKeys);
            if self.now >= op.until
                || is_cancelled
                || !self.is_alive(op.to)
                || !self.is_alive(op.owner)
            {
                continue;
            }
            if self.outage(op.from, op.to).is_some() || self.rng.u8(..8) > 0 {
                self.abandoned_ops.push(op);
            } else {
                self.heap.store(&op.pieces, &op.bytes);
            }
        }
    }

    pub(super) fn accepts(
        &self,
        nic: usize,
        mask: u32,
        key: u64,
        pieces: &[(usize, usize)],
    ) -> bool {
        self.nics[nic].mask == mask && self.covers(nic, key, pieces)
    }

    pub(super) fn land(&mut self, from: LinkEnd, nic: usize, message: Vec<u8>) {
        let known = self.nics[nic].inbound.get(&from.nic).copied().filter(|&back| {
            self.links.get(back).is_some_and(|back| {
                self.kind != Medium::Host || (back.to == from && back.closed_at.is_none())
            })
        });
        let here = LinkEnd { nic, user: self.nics[nic].user };
        let back = known.unwrap_or_else(|| self.add_link(here, from, None));
        self.nics[nic].inbound.insert(from.nic, back);
        self.nics[nic].arrivals.push_back(Arrival::Message(back, message));
    }

    pub(super) fn access(
        &mut self,
        from: LinkEnd,
        to: LinkEnd,
        access: &RmaAccess,
    ) -> Result<(), Fault> {
        self.check_local(from.nic, access);
        if !self.accepts(to.nic, access.mask, access.remote_key, &access.remote) {
            return Err(Fault::new(Cause::Rejected, "no such key"));
        }
        if self.defect != Some(Defect::CompletesUndelivered) || self.rng.u8(..50) > 0 {
            match access.operation {
                Operation::Read => self.heap.store(&access.local, &self.heap.load(&access.remote)),
                Operation::Write => self.heap.store(&access.remote, &self.heap.load(&access.local)),
            }
        }
        Ok(())
    }
}
