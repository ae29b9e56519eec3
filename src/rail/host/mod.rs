//! Rails between the processes of one host. Messages go by mailbox, and an `RmaBackend` does the RMA.

mod copy;
mod mailbox;
mod presence;
mod rkey_table;
mod shm;

use std::io;
use std::os::fd::RawFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use slotmap::SlotMap;

use self::copy::KernelCopy;
use self::mailbox::{Address, Label, Mailbox, MailboxLayout, MessageKind, OwnMailbox};
use self::presence::Presence;
use self::rkey_table::Keys;
use self::shm::Shm;
use super::device::{Launcher, Mapped, NotPosted};
use super::{
    Cause, Event, Fault, LinkId, MessageBuffer, NoBuffer, Opened, Posted, Rail, RailAttributes,
    Rma, Role, SocketPath, Token,
};
use crate::error::{Error, Result};
use crate::fabric::{HOST, Info, Profile, SHM};
use crate::sys::libfabric::Libfabric;
use crate::sys::process::random;
use crate::sys::{descriptors, logging, network};
use crate::wire::RailAddress;

/// How often to check that peer processes are still running.
const LIVENESS_INTERVAL: Duration = Duration::from_millis(500);

/// An optional rail is opened only while `/dev/shm` has room for this many mailboxes.
const ROOM_TO_LEAVE: u64 = 16;

/// The RMA half of a rail. Methods without a comment are as in [`Rail`].
trait RmaBackend: Send {
    /// Prepares a new link for RMA.
    fn attach(
        &mut self,
        _link: LinkId,
        _peer: &Arc<Mailbox>,
        _nonce: u64,
        _outbound: bool,
    ) -> Result<(), Fault> {
        Ok(())
    }
    /// Stops a link's RMA.
    fn detach(&mut self, _link: LinkId) {}
    unsafe fn post(&mut self, link: LinkId, peer: &Arc<Mailbox>, rma: &Rma, token: Token)
    -> Posted;
    fn poll(&mut self, now: Instant, events: &mut Vec<Event>) -> bool;
    fn longest_sleep(&self) -> Duration;
    /// Frees what dead initiators held.
    fn reclaim(&mut self) {}
}

struct HostLink {
    /// `None` if the sender had exited before we read its messages.
    peer: Option<Arc<Mailbox>>,
    owner: Option<u64>,
    /// Identifies this link's incoming messages. The other end's nonce differs in its lowest bit.
    nonce: u64,
    next_kind: MessageKind,
}

struct HostRail {
    backend: Box<dyn RmaBackend>,
    gpus: Vec<Launcher>,
    links: SlotMap<LinkId, HostLink>,
    by_nonce: FxHashMap<u64, LinkId>,
    mapped: FxHashMap<Address, Weak<Mailbox>>,
    /// `Close` messages that found the peer's mailbox full.
    pending_closes: Vec<(Arc<Mailbox>, u64)>,
    collected: Vec<(u64, Label, MessageBuffer)>,
    /// Messages whose senders' mailboxes cannot be opened yet, for lack of a file descriptor.
    deferred: Vec<(Label, MessageBuffer)>,
    layout: MailboxLayout,
    next_check: Option<Instant>,
    inbox: OwnMailbox,
}

/// A path for another file of the engine that has these rails. It is swept with their mailboxes.
pub(super) fn file_beside<'a>(
    mut rails: impl Iterator<Item = &'a RailAddress>,
    suffix: &str,
) -> Option<std::path::PathBuf> {
    Some(presence::path(Address::from(rails.find(|rail| rail.provider == HOST.name)?).id, suffix))
}

pub(super) fn open_first_copier() -> Result<Opened> {
    presence::sweep();
    open_copier().map_err(|error| {
        let cure = if error.kind() == io::ErrorKind::StorageFull { "; make it larger" } else { "" };
        Error::System { action: "make a file in /dev/shm", reason: format!("{error}{cure}") }
    })
}

pub(super) fn open_another_copier() -> Result<Opened, String> {
    let needed = ROOM_TO_LEAVE * rkey_table::LAYOUT.len() as u64;
    match mailbox::room() {
        Ok(room) if room < needed => Err("/dev/shm is nearly full; make it larger".into()),
        _ => open_copier().map_err(|error| format!("cannot make a file in /dev/shm: {error}")),
    }
}

fn open_copier() -> io::Result<Opened> {
    let inbox = OwnMailbox::create(rkey_table::LAYOUT)?;
    let attributes = attributes_of(&inbox, &HOST, HOST.tuning.message_bytes);
    let keys = Arc::new(Keys::new(&inbox.mailbox));
    let backend = Box::new(KernelCopy::new(&inbox.mailbox, keys.clone()));
    Ok(Opened {
        attributes,
        rail: HostRail::new(backend, inbox, rkey_table::LAYOUT),
        registrar: keys,
    })
}

/// The rail for GPU memory, if libfabric has it.
pub(super) fn open_shm(library: &'static Libfabric) -> Option<Opened> {
    let info = Info::query(library, SHM.name, &SHM, true).ok()?.into_iter().next()?;
    let inbox = OwnMailbox::create(Shm::LAYOUT)
        .inspect_err(|error| logging::warn!("skipping the shm provider: {error}"))
        .ok()?;
    let attributes = RailAttributes {
        role: Role::HostGpu,
        takes_gpu: true,
        // With GPU memory the provider copies through buffers, one piece at a time.
        max_pieces: 1,
        ..attributes_of(&inbox, &SHM, mailbox::SMALL_BYTES)
    };
    let shm = Shm::new(info, &inbox.mailbox).inspect_err(|error| match error.code {
        // A libfabric with GPU support returns this on a host without a GPU.
        libc::ENOSYS => logging::debug!("skipping the shm provider: {error}"),
        _ => logging::warn!("skipping the shm provider: {error}"),
    });
    let shm = shm.ok()?;
    let registrar = shm.regions.clone();
    Some(Opened { attributes, rail: HostRail::new(Box::new(shm), inbox, Shm::LAYOUT), registrar })
}

fn attributes_of(
    inbox: &OwnMailbox,
    profile: &'static Profile,
    message_bytes: usize,
) -> RailAttributes {
    let Address { id, token } = inbox.mailbox.address;
    RailAttributes {
        can_read: true,
        name: profile.name.into(),
        role: Role::Host,
        address: RailAddress {
            provider: profile.name.into(),
            endpoint: id.to_le_bytes().to_vec(),
            token,
            message_bytes: message_bytes as u32,
            stack: network::stack(),
            ..RailAddress::default()
        },
        interface: None,
        pci: None,
        bits_per_second: None,
        profile,
        takes_gpu: false,
        max_pieces: rkey_table::MAX_PIECES,
        tuning: profile.tuning,
        worker: 0,
        place: 0,
    }
}

fn gone() -> Fault {
    Fault::new(Cause::Gone, "its process or engine has ended")
}

fn displaced() -> Fault {
    Fault::new(
        Cause::SharedMemoryLost,
        "its engine has closed, or files have been removed from /dev/shm",
    )
}

fn is_exhaustion(error: &io::Error) -> bool {
    error.raw_os_error().is_some_and(descriptors::is_exhaustion)
}

impl HostRail {
    #[allow(clippy::new_ret_no_self)]
    fn new(
        backend: Box<dyn RmaBackend>,
        inbox: OwnMailbox,
        layout: MailboxLayout,
    ) -> Box<dyn Rail> {
        let mapped =
            FxHashMap::from_iter([(inbox.mailbox.address, Arc::downgrade(&inbox.mailbox))]);
        let (links, by_nonce, pending_closes, collected) = Default::default();
        Box::new(Self {
            backend,
            gpus: Vec::new(),
            links,
            by_nonce,
            mapped,
            pending_closes,
            collected,
            deferred: Vec::new(),
            layout,
            next_check: None,
            inbox,
        })
    }

    fn map(&mut self, address: Address) -> io::Result<Arc<Mailbox>> {
        if let Some(mailbox) = self.mapped.get(&address).and_then(Weak::upgrade) {
            return Ok(mailbox);
        }
        let mailbox = Arc::new(Mailbox::open(address, self.layout)?);
        self.mapped.insert(address, Arc::downgrade(&mailbox));
        Ok(mailbox)
    }

    fn add(
        &mut self,
        peer: Option<Arc<Mailbox>>,
        nonce: u64,
        owner: Option<u64>,
    ) -> Result<LinkId, Fault> {
        let next_kind = if owner.is_some() { MessageKind::Open } else { MessageKind::Message };
        let link = self.links.insert(HostLink { peer: peer.clone(), owner, nonce, next_kind });
        self.by_nonce.insert(nonce, link);
        let attached =
            peer.map_or(Ok(()), |peer| self.backend.attach(link, &peer, nonce, owner.is_some()));
        attached.inspect_err(|_| self.close(link)).map(|()| link)
    }

    fn send_closes(&mut self) {
        let sender = self.inbox.mailbox.address;
        self.pending_closes.retain(|(peer, nonce)| {
            let label = Label { kind: MessageKind::Close, nonce: *nonce, sender };
            peer.claim(sender.id, 0).map(|empty| peer.deliver(empty, label)).is_none()
        });
    }

    fn accept(&mut self, label: Label, buffer: MessageBuffer, events: &mut Vec<Event>) {
        let mut link = self.by_nonce.get(&label.nonce).copied();
        if link.is_none() && self.deferred.iter().any(|(first, _)| first.nonce == label.nonce) {
            return self.deferred.push((label, buffer));
        } else if link.is_none() && label.kind == MessageKind::Open {
            let peer = self.map(label.sender);
            if peer.as_ref().is_err_and(is_exhaustion) {
                return self.deferred.push((label, buffer));
            }
            link = self.add(peer.ok(), label.nonce, None).ok();
        }
        match link {
            Some(link) if label.kind != MessageKind::Close => {
                return events.push(Event::Received { link, buffer });
            }
            Some(link) => {
                let (owner, reason) = (self.links[link].owner, "the peer closed the link");
                events.push(Event::Broken {
                    link,
                    owner,
                    fault: Fault::new(Cause::Aborted, reason),
                });
                // Otherwise polling the backend would carry out the peer's queued writes.
                self.backend.detach(link);
            }
            None => {}
        }
        mailbox::free(buffer);
    }

    /// The fault that makes the peer's mailbox unusable, if any.
    fn check(peer: &Mailbox) -> Option<Fault> {
        match presence::of(peer.address.id) {
            Presence::There => None,
            Presence::Missing if peer.is_open() => Some(displaced()),
            _ => Some(gone()),
        }
    }

    /// The links whose other end has died, or can no longer be woken.
    fn check_liveness(&mut self, now: Instant) -> Vec<(LinkId, Fault)> {
        self.next_check = Some(now + LIVENESS_INTERVAL);
        self.inbox.reclaim();
        self.backend.reclaim();
        let mut faults = FxHashMap::default();
        self.mapped.retain(|&address, mailbox| {
            let fault = mailbox.upgrade().map_or_else(|| Some(gone()), |it| Self::check(&it));
            fault.map(|fault| faults.insert(address, fault)).is_none()
        });
        self.pending_closes.retain(|(peer, _)| self.mapped.contains_key(&peer.address));
        let is_intact = self.links.is_empty() || self.inbox.is_intact();
        let fault = |link: &HostLink| match &link.peer {
            Some(peer) if self.mapped.contains_key(&peer.address) => (!is_intact).then(displaced),
            Some(peer) => Some(faults.get(&peer.address).cloned().unwrap_or_else(gone)),
            None => Some(gone()),
        };
        self.links.iter().filter_map(|(id, link)| Some((id, fault(link)?))).collect()
    }
}

impl Drop for HostRail {
    fn drop(&mut self) {
        // A closed link tells the peer that nothing of ours moves in its memory any more.
        self.gpus.clear();
        let links: Vec<_> = self.links.keys().collect();
        links.into_iter().for_each(|link| self.close(link));
    }
}

impl Rail for HostRail {
    fn open(
        &mut self,
        address: &RailAddress,
        _: Option<SocketPath>,
        owner: u64,
    ) -> Result<LinkId, Fault> {
        let address = Address::from(address);
        let peer = self.map(address).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound if presence::of(address.id) == Presence::Missing => displaced(),
            io::ErrorKind::NotFound => gone(),
            _ if is_exhaustion(&error) => Fault::new(Cause::Exhausted, descriptors::EXHAUSTED),
            _ => Fault::new(Cause::SharedMemoryLost, format!("cannot map its mailbox: {error}")),
        })?;
        match Self::check(&peer) {
            Some(fault) => Err(fault),
            None if !peer.is_open() => Err(gone()),
            None if !self.inbox.is_intact() => Err(displaced()),
            None => self.add(Some(peer), random(), Some(owner)),
        }
    }

    fn close(&mut self, id: LinkId) {
        let Some(link) = self.links.remove(id) else { return };
        self.by_nonce.remove(&link.nonce);
        self.backend.detach(id);
        self.pending_closes.extend(
            link.peer
                .filter(|_| link.next_kind != MessageKind::Open)
                .map(|peer| (peer, link.nonce ^ 1)),
        );
        self.send_closes();
    }

    fn withdraw_writes(&mut self, link: LinkId) {
        if let Some(HostLink { peer: Some(peer), nonce, .. }) = self.links.get(link) {
            peer.withdraw(nonce ^ 1);
        }
    }

    fn is_withdrawn(&mut self, _: LinkId, message: &MessageBuffer) -> bool {
        mailbox::is_withdrawn(message)
    }

    unsafe fn post(&mut self, link: LinkId, rma: &Rma, token: Token) -> Posted {
        let Some(peer) = self.links.get(link).and_then(|link| link.peer.as_ref()) else {
            return Posted::Busy;
        };
        // SAFETY: the caller's promise.
        unsafe { self.backend.post(link, peer, rma, token) }
    }

    fn add_gpu(&mut self, launcher: Launcher) {
        self.gpus.push(launcher);
    }

    unsafe fn post_mapped(&mut self, mapped: &Mapped, token: Token) -> Result<u64, NotPosted> {
        match self.gpus.iter_mut().find(|gpu| gpu.serves(mapped)) {
            // SAFETY: the caller's promise.
            Some(gpu) => unsafe { gpu.post(mapped, token) },
            None => Err(NotPosted::Declined("its GPU has no stream for that".into())),
        }
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Result<MessageBuffer, NoBuffer> {
        let peer =
            self.links.get(link).and_then(|link| link.peer.as_ref()).ok_or(NoBuffer::Closed)?;
        peer.claim(self.inbox.mailbox.address.id, len).ok_or(NoBuffer::Busy)
    }

    fn send(&mut self, link: LinkId, buffer: MessageBuffer) {
        let Some(HostLink { peer: Some(peer), nonce, next_kind, .. }) = self.links.get_mut(link)
        else {
            return mailbox::free(buffer);
        };
        let kind = std::mem::replace(next_kind, MessageKind::Message);
        peer.deliver(buffer, Label { kind, nonce: *nonce ^ 1, sender: self.inbox.mailbox.address });
    }

    fn recycle(&mut self, buffer: MessageBuffer) {
        mailbox::free(buffer);
    }

    fn is_busy(&self, _: LinkId) -> bool {
        false
    }

    fn poll(&mut self, now: Instant, events: &mut Vec<Event>) -> bool {
        // Checked first and reported last, so that a sender's last messages are still read.
        let dead = if self.next_check.is_none_or(|next| now >= next) {
            self.check_liveness(now)
        } else {
            Vec::new()
        };
        let was_exhausted = !self.deferred.is_empty();
        for (label, buffer) in std::mem::take(&mut self.deferred) {
            self.accept(label, buffer, events);
        }
        let mut collected = std::mem::take(&mut self.collected);
        let notified = self.inbox.collect(&mut collected);
        collected.drain(..).for_each(|(_, label, buffer)| self.accept(label, buffer, events));
        self.collected = collected;
        if !was_exhausted && !self.deferred.is_empty() {
            logging::warn!("a peer on this host has to wait, since {}", descriptors::EXHAUSTED);
        }
        let broken = |(link, fault)| Event::Broken { link, owner: self.links[link].owner, fault };
        events.extend(dead.into_iter().map(broken));
        self.send_closes();
        let is_soon = self.gpus.iter_mut().fold(false, |any, gpu| any | gpu.poll(now, events));
        self.backend.poll(now, events) || notified || is_soon
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Duration {
        let descriptor = self.inbox.arm();
        descriptors.extend(descriptor);
        descriptor.map_or(Duration::ZERO, |_| self.backend.longest_sleep().min(LIVENESS_INTERVAL))
    }
}
