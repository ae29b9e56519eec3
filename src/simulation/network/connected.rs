//! Connections. They lose nothing while they last, and move only when the receiver polls.

use std::rc::Rc;

use super::{Arrival, Defect, Network, Packet, RmaAccess};
use crate::plan::Operation;
use crate::rail::{Cause, Fault, LinkId};

impl Network {
    pub(super) fn request(&mut self, id: LinkId, access: Rc<RmaAccess>) {
        let is_write = access.operation == Operation::Write;
        let bytes = if is_write { self.heap.load(&access.local) } else { Vec::new() };
        self.push(id, Packet::Request(access, bytes));
    }

    /// Some of what has been sent stays with the kernel, which delivers it however late.
    pub(super) fn hang_up(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        if self.rng.bool() {
            link.packets.truncate(self.rng.usize(..=link.packets.len()));
        }
        let (from, accesses) = (link.from, std::mem::take(&mut link.accesses));
        if self.defect != Some(Defect::NeverReportsAfterClose) {
            for (_, access) in accesses {
                self.complete(from, &access, Err(Fault::closed()));
            }
        }
        self.push(id, Packet::Hangup);
    }

    /// The kernel answers for a process that has ended.
    pub(super) fn watch_connection(&mut self, id: LinkId) {
        let link = &self.links[id];
        if !self.is_alive(link.to) && self.outage(link.from, link.to).is_none() {
            let cause = if link.other.is_some() { Cause::Aborted } else { Cause::Refused };
            self.links[id].packets.clear();
            self.break_link(id, Fault::new(cause, "nobody is there"));
        }
    }

    pub(super) fn read_connections(&mut self, nic: usize) -> bool {
        let is_ready = |link: &super::SimulatedLink| {
            link.to.nic == nic
                && link.packets.front().is_some_and(|(due, _)| *due <= self.now)
                && self.is_alive(link.to)
                && self.outage(link.from, link.to).is_none()
        };
        let ready: Vec<_> =
            self.links.iter().filter(|(_, link)| is_ready(link)).map(|(id, _)| id).collect();
        for &id in &ready {
            while self.links[id].packets.front().is_some_and(|(due, _)| *due <= self.now) {
                let (_, packet) = self.links[id].packets.pop_front().unwrap();
                self.take(id, packet);
            }
        }
        !ready.is_empty()
    }

    fn take(&mut self, id: LinkId, packet: Packet) {
        let (from, to) = (self.links[id].from, self.links[id].to);
        let is_open = |&here: &LinkId| self.links.get(here).is_some_and(|l| l.closed_at.is_none());
        match (packet, self.links[id].other.filter(is_open)) {
            (Packet::Connect, _) => {
                let here = self.add_link(to, from, None);
                (self.links[id].other, self.links[here].other) = (Some(here), Some(id));
            }
            (Packet::Message(bytes), Some(here)) => {
                self.nics[to.nic].arrivals.push_back(Arrival::Message(here, bytes));
            }
            (Packet::Request(access, bytes), Some(here)) => {
                // A real provider checks the key as a write begins, and never again.
                let is_covered = self.covers(to.nic, access.remote_key, &access.remote);
                assert!(is_covered, "RMA arrived for memory that is not registered");
                let bytes = match access.operation {
                    Operation::Read => self.heap.load(&access.remote),
                    Operation::Write => {
                        self.heap.store(&access.remote, &bytes);
                        Vec::new()
                    }
                };
                self.push(here, Packet::Response(access, bytes));
            }
            (Packet::Response(access, bytes), Some(here)) => {
                self.check_local(to.nic, &access);
                if access.operation == Operation::Read {
                    self.heap.store(&access.local, &bytes);
                }
                self.links[here].accesses.retain(|(_, other)| !Rc::ptr_eq(other, &access));
                self.complete(to, &access, Ok(()));
            }
            (Packet::Response(access, bytes), None)
                if self.defect == Some(Defect::MovesAfterClose) && !bytes.is_empty() =>
            {
                self.heap.store(&access.local, &bytes);
            }
            (Packet::Hangup, Some(here)) => self.break_link(here, Fault::closed()),
            (_, None) => {}
        }
    }
}
