//! One process's rail on one NIC of the simulated network.

use std::cell::RefCell;
use std::os::fd::RawFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Arrival, LinkEnd, Medium, Network, NicStream, Outage, Packet, RmaAccess, datagram};
use crate::fabric::{HOST, MemoryRange, Profile, Tuning};
use crate::rail::device::{Mapped, NotPosted};
use crate::rail::{
    Arena, Cause, Event, Fault, LinkId, MessageBuffer, NoBuffer, Opened, Posted, Rail,
    RailAttributes, Registrar, Registration, Rma, Role, SocketPath, Token,
};
use crate::simulation::RETRY_WINDOW;
use crate::simulation::gpu::Unmappable;
use crate::sys::pages::Pages;
use crate::wire::{Body, Head, MIN_MESSAGE_BYTES, RailAddress, RemoteKey, RmaTarget};

pub(super) const BUFFERS: usize = 12;
const ABSENCE: Duration = Duration::from_millis(80);

/// Tiny, so that a few kilobytes fill every window.
const TUNING: Tuning = Tuning {
    retry_window: RETRY_WINDOW,
    operation_bytes: 400,
    stripe_bytes: 500,
    slice_bytes: 1100,
    launch_bytes: 3000,
    small_bytes: 600,
    window_bytes: 1200,
    pack_below: 100,
    pack_from_pieces: 3,
    message_bytes: MIN_MESSAGE_BYTES as usize,
    window_messages: 2,
    send_buffers: BUFFERS,
    receive_buffers: BUFFERS,
};
const WITHIN_HOST: Profile = Profile { name: "simulated", tuning: TUNING, ..HOST };
const SLINGSHOT: Profile = Profile { changes_keys: true, ..LEASED };
const LEASED: Profile = Profile { one_sided: false, ..WITHIN_HOST };

struct SimulatedKeys {
    network: Rc<RefCell<Network>>,
    nic: usize,
}

// SAFETY: a simulation never leaves the thread that made it.
unsafe impl Send for SimulatedKeys {}
// SAFETY: as above.
unsafe impl Sync for SimulatedKeys {}
// SAFETY: as above.
unsafe impl Send for SimulatedRail {}

struct SimulatedRail {
    network: Rc<RefCell<Network>>,
    end: LinkEnd,
    arena: Arc<Arena>,
    last_look: Duration,
    poll_gaps: u32,
    gpu: Unmappable,
}

/// Gives the NIC to the process `user`.
pub(in super::super) fn open_rail(network: &Rc<RefCell<Network>>, nic: usize, user: u64) -> Opened {
    let kind = network.borrow().kind;
    let state = &mut network.borrow_mut().nics[nic];
    (state.user, state.free_buffers) = (user, (0..BUFFERS).collect());
    let attributes = RailAttributes {
        can_read: true,
        name: format!("nic{nic}"),
        role: match kind {
            Medium::Connected => Role::Software,
            Medium::Slingshot | Medium::Leased => Role::Hardware,
            Medium::Host => Role::Host,
        },
        address: RailAddress {
            provider: "simulated".into(),
            network: String::new(),
            endpoint: vec![nic as u8],
            token: user,
            message_bytes: MIN_MESSAGE_BYTES,
            ..RailAddress::default()
        },
        interface: None,
        pci: None,
        bits_per_second: None,
        profile: match kind {
            Medium::Host => &WITHIN_HOST,
            Medium::Slingshot => &SLINGSHOT,
            Medium::Connected | Medium::Leased => &LEASED,
        },
        takes_gpu: false,
        worker: 0,
        place: 0,
        max_pieces: 4,
        tuning: TUNING,
    };
    let arena = Arena::new(Pages::anonymous(BUFFERS * TUNING.message_bytes).unwrap());
    let (end, last_look, poll_gaps) = (LinkEnd { nic, user }, Duration::ZERO, 0);
    let rail = Box::new(SimulatedRail {
        network: network.clone(),
        end,
        arena,
        last_look,
        poll_gaps,
        gpu: Unmappable::default(),
    });
    Opened {
        attributes,
        rail,
        registrar: Arc::new(SimulatedKeys { network: network.clone(), nic }),
    }
}

impl SimulatedRail {
    fn buffer(&self, network: &mut Network, len: usize) -> Option<MessageBuffer> {
        assert!(len <= TUNING.message_bytes, "a message of {len} bytes is too large");
        let slot = network.nics[self.end.nic].free_buffers.pop()?;
        let address = self.arena.pages.address() + slot * TUNING.message_bytes;
        // SAFETY: the slot was free, and has that much room.
        Some(unsafe { MessageBuffer::new(&self.arena, slot, address, len) })
    }
}

impl Network {
    fn has_room(&self, id: LinkId) -> Result<(), NoBuffer> {
        let link = self.links.get(id).filter(|link| link.closed_at.is_none());
        let link = link.ok_or(NoBuffer::Closed)?;
        (link.packets.len().max(link.accesses.len()) < self.depth)
            .then_some(())
            .ok_or(NoBuffer::Busy)
    }

    fn close(&mut self, id: LinkId) {
        let Some(link) = self.links.get_mut(id).filter(|link| link.closed_at.is_none()) else {
            return;
        };
        link.closed_at = Some(self.now);
        if self.kind == Medium::Connected {
            self.hang_up(id);
        }
    }
}

impl Registrar for SimulatedKeys {
    unsafe fn register(&self, range: MemoryRange) -> Result<Registration, String> {
        let network = &mut *self.network.borrow_mut();
        network.last_key += 1;
        let key = network.last_key;
        network.nics[self.nic].keys.insert(key, (range.address, range.len));
        let remote = RemoteKey { key, origin: range.address as u64 };
        Ok(Registration { handle: key as usize, descriptor: key as usize, key: remote, shift: 0 })
    }

    fn deregister(&self, handle: usize) {
        let known = self.network.borrow_mut().nics[self.nic].keys.remove(&(handle as u64));
        assert!(known.is_some(), "a registration was closed twice");
    }
}

impl Rail for SimulatedRail {
    fn open(
        &mut self,
        address: &RailAddress,
        _: Option<SocketPath>,
        owner: u64,
    ) -> Result<LinkId, Fault> {
        let network = &mut *self.network.borrow_mut();
        let nic = address.endpoint.first().map(|&nic| usize::from(nic));
        let Some(nic) = nic.filter(|&nic| nic < network.nics.len()) else {
            return Err(Fault::new(Cause::Unreachable, "no such address"));
        };
        let to = LinkEnd { nic, user: address.token };
        match network.kind {
            Medium::Host if !network.is_alive(to) => Err(datagram::gone()),
            Medium::Connected if network.outage(self.end, to) == Some(Outage::Loud) => {
                Err(Fault::new(Cause::Unreachable, "no route"))
            }
            Medium::Connected => {
                let link = network.add_link(self.end, to, Some(owner));
                network.push(link, Packet::Connect);
                Ok(link)
            }
            _ => Ok(network.add_link(self.end, to, Some(owner))),
        }
    }

    fn close(&mut self, link: LinkId) {
        let network = &mut *self.network.borrow_mut();
        // An inbound datagram link is only a return address.
        let stays = network.links.get(link).is_none_or(|link| match network.kind {
            Medium::Connected => false,
            Medium::Slingshot | Medium::Leased => link.owner.is_none(),
            Medium::Host => link.owner.is_none() && network.is_alive(link.to),
        });
        if !stays {
            network.close(link);
        }
    }

    unsafe fn post_mapped(&mut self, mapped: &Mapped, _: Token) -> Result<u64, NotPosted> {
        Err(self.gpu.post(mapped, &mut self.network.borrow_mut()))
    }

    unsafe fn post(&mut self, link: LinkId, rma: &Rma, token: Token) -> Posted {
        let network = &mut *self.network.borrow_mut();
        if network.is_jammed || network.has_room(link).is_err() {
            return Posted::Busy;
        }
        let (local, remote): (Vec<_>, Vec<_>) =
            rma.pieces().map(|(local, remote, len)| ((local, len), (remote as usize, len))).unzip();
        assert!(local.len() <= 4 && rma.span.bytes() as usize <= TUNING.operation_bytes);
        let (operation, local_key, remote_key) =
            (rma.operation, rma.descriptor as u64, rma.remote.key);
        let (to, mask) = (network.links[link].to, network.links[link].mask);
        let has_begun = network.is_alive(to) && network.accepts(to.nic, mask, remote_key, &remote);
        let access = Rc::new(RmaAccess {
            token,
            operation,
            local_key,
            remote_key,
            mask,
            has_begun,
            local,
            remote,
        });
        network.check_local(self.end.nic, &access);
        let due = network.due();
        if network.kind == Medium::Host {
            let result = match network.access(self.end, to, &access) {
                Ok(()) => return Posted::Copy(Box::new(|| Ok(()))),
                Err(_) if !network.is_alive(to) => Err(datagram::gone()),
                rejected => rejected,
            };
            network.complete(self.end, &access, result);
            return Posted::Pending;
        }
        network.links[link].accesses.push((due, access.clone()));
        if network.kind == Medium::Connected {
            network.request(link, access);
        }
        Posted::Pending
    }

    fn rma_target(&self) -> Option<RmaTarget> {
        let network = self.network.borrow();
        let target = RmaTarget { mask: network.nics[self.end.nic].mask, ..RmaTarget::default() };
        (network.kind == Medium::Slingshot).then_some(target)
    }

    fn set_rma_target(&mut self, link: LinkId, target: RmaTarget) {
        self.network
            .borrow_mut()
            .links
            .get_mut(link)
            .into_iter()
            .for_each(|link| link.mask = target.mask);
    }

    fn change_keys(&mut self) {
        let network = &mut *self.network.borrow_mut();
        network.key_changes += 1;
        network.nics[self.end.nic].mask = network.key_changes as u32;
        network.report(self.end, Event::KeysChanged);
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Result<MessageBuffer, NoBuffer> {
        let network = &mut *self.network.borrow_mut();
        network.has_room(link)?;
        self.buffer(network, len).ok_or(NoBuffer::Busy)
    }

    fn send(&mut self, link: LinkId, buffer: MessageBuffer) {
        let network = &mut *self.network.borrow_mut();
        if !matches!(network.has_room(link), Err(NoBuffer::Closed)) {
            let (head, _) = Head::decode(buffer.bytes()).unwrap();
            let to = network.links[link].to.nic;
            network.settlements += u64::from(matches!(head.body, Body::BounceDone { .. }));
            network.tap.iter_mut().for_each(|tap| tap.push((self.end.nic, to, head)));
            network.push(link, Packet::Message(buffer.bytes().to_vec()));
        }
        network.nics[self.end.nic].free_buffers.push(buffer.slot);
    }

    fn recycle(&mut self, buffer: MessageBuffer) {
        self.network.borrow_mut().nics[self.end.nic].free_buffers.push(buffer.slot);
    }

    fn is_busy(&self, link: LinkId) -> bool {
        let network = self.network.borrow();
        network.links.get(link).is_some_and(|link| {
            !link.accesses.is_empty()
                || match network.kind {
                    Medium::Connected => link.other.is_none(),
                    _ => !link.packets.is_empty(),
                }
        })
    }

    fn poll_gaps(&mut self) -> u32 {
        let Network { now, kind, .. } = *self.network.borrow();
        let is_long = now - std::mem::replace(&mut self.last_look, now) >= ABSENCE;
        self.poll_gaps += u32::from(is_long && !matches!(kind, Medium::Connected | Medium::Host));
        self.poll_gaps
    }

    fn poll(&mut self, _: Instant, events: &mut Vec<Event>) -> bool {
        self.poll_gaps();
        let (network, nic) = (&mut *self.network.borrow_mut(), self.end.nic);
        let active = network.kind == Medium::Connected && network.read_connections(nic);
        while network.nics[nic].free_buffers.len() > 2 {
            match network.nics[nic].arrivals.pop_front() {
                Some(Arrival::Event(event)) => events.push(event),
                Some(Arrival::Message(link, bytes)) => {
                    let mut buffer = self.buffer(network, bytes.len()).unwrap();
                    buffer.bytes_mut().copy_from_slice(&bytes);
                    events.push(Event::Received { link, buffer });
                }
                None => break,
            }
        }
        active
    }

    fn arm(&mut self, _: &mut Vec<RawFd>) -> Duration {
        Duration::MAX
    }
}

impl Drop for SimulatedRail {
    fn drop(&mut self) {
        let network = &mut *self.network.borrow_mut();
        network.nics[self.end.nic] = NicStream::default();
        let ours = network.links.iter().filter(|(_, link)| link.from == self.end);
        for link in ours.map(|(id, _)| id).collect::<Vec<_>>() {
            let to = network.links[link].to;
            for (_, access) in std::mem::take(&mut network.links[link].accesses) {
                if network.outage(self.end, to) == Some(Outage::Silent) {
                    network.abandon(self.end, to, &access);
                }
            }
            network.close(link);
        }
    }
}
