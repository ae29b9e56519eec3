//! Rails between the processes of one host. Messages go by mailbox, and a mover does the RMA.

mod copy;
mod crew;
mod mailbox;
mod shm;

use std::io;
use std::os::fd::RawFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use slotmap::SlotMap;

use self::copy::Copier;
use self::mailbox::{Address, Inbox, Kind, Label, Layout, Mailbox};
use self::shm::Shm;
use super::select::Opened;
use super::{
    Buffer, Cause, Event, Fault, LinkId, NoBuffer, Posted, Rail, Reach, Registration, Rma, Role,
    Token, Traits,
};
use crate::error::{Error, Result};
use crate::fabric::{Exposure, Info, SHM};
use crate::sys::libfabric::Libfabric;
use crate::sys::process::random;
use crate::wire::RailAddress;

/// How often we look whether the processes at the other ends still run.
const LIVENESS_INTERVAL: Duration = Duration::from_millis(500);

/// The RMA half of a rail. Methods without a comment are as in [`Rail`].
trait Mover {
    unsafe fn register(&mut self, range: Exposure) -> Result<Registration, String>;
    fn deregister(&mut self, handle: usize);
    fn reach(&self, peer: &Mailbox) -> Reach;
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
    unsafe fn post(&mut self, link: LinkId, peer: &Mailbox, rma: &Rma, token: Token) -> Posted;
    fn poll(&mut self, now: Instant, events: &mut Vec<Event>) -> bool;
    fn longest_sleep(&self) -> Duration;
    /// Frees what dead initiators held.
    fn reclaim(&mut self) {}
}

struct Link {
    /// Absent if the sender had ended by the time that we read its messages.
    peer: Option<Arc<Mailbox>>,
    owner: Option<u64>,
    /// Marks the messages that arrive here. The other end's differs in its lowest bit.
    nonce: u64,
    next_kind: Kind,
}

struct HostRail {
    mover: Box<dyn Mover>,
    links: SlotMap<LinkId, Link>,
    by_nonce: FxHashMap<u64, LinkId>,
    mapped: FxHashMap<Address, Weak<Mailbox>>,
    /// Goodbyes that found the mailbox full.
    farewells: Vec<(Arc<Mailbox>, u64)>,
    collected: Vec<(u64, Label, Buffer)>,
    layout: Layout,
    next_check: Option<Instant>,
    inbox: Inbox,
}

/// The rail for host memory and, if it is `wanted_for_gpu` and libfabric has it, that for GPU memory.
pub(super) fn open(library: &'static Libfabric, wanted_for_gpu: bool) -> Result<Vec<Opened>> {
    let create = |layout| Inbox::create(layout).map_err(Error::system("make a file in /dev/shm"));
    mailbox::sweep();
    let inbox = create(Copier::LAYOUT)?;
    let traits = Traits {
        name: "host".into(),
        role: Role::Host,
        address: address_of(&inbox, "host", copy::TUNING.message_bytes),
        pci: None,
        bits_per_second: None,
        one_sided: true,
        takes_gpu: false,
        takes_dmabuf: false,
        slingshot: false,
        registration_bytes: usize::MAX,
        max_pieces: copy::MAX_PIECES,
        tuning: copy::TUNING,
    };
    let mut rails = vec![(
        traits.clone(),
        HostRail::new(Box::new(Copier::new(&inbox.mailbox)), inbox, Copier::LAYOUT),
    )];

    let offers = if wanted_for_gpu {
        Info::query(library, SHM.name, &SHM, true).unwrap_or_default()
    } else {
        Vec::new()
    };
    if let Some(info) = offers.into_iter().next() {
        let inbox = create(Shm::LAYOUT)?;
        let traits = Traits {
            name: SHM.name.into(),
            role: Role::HostGpu,
            address: address_of(&inbox, SHM.name, mailbox::SMALL_BYTES),
            one_sided: SHM.one_sided,
            takes_gpu: true,
            // With GPU memory the provider copies through buffers, one piece at a time.
            max_pieces: 1,
            tuning: SHM.tuning,
            ..traits
        };
        match Shm::new(info, &inbox.mailbox) {
            Ok(shm) => rails.push((traits, HostRail::new(Box::new(shm), inbox, Shm::LAYOUT))),
            // A libfabric with GPU support says this on a host without a GPU.
            Err(error) if error.code == libc::ENOSYS => {
                tracing::debug!("skipping the shm provider: {error}")
            }
            Err(error) => tracing::warn!("skipping the shm provider: {error}"),
        }
    }
    Ok(rails)
}

fn address_of(inbox: &Inbox, provider: &str, message_bytes: usize) -> RailAddress {
    let Address { id, token } = inbox.mailbox.address;
    let endpoint = id.to_le_bytes().to_vec();
    RailAddress {
        provider: provider.into(),
        network: String::new(),
        endpoint,
        token,
        message_bytes: message_bytes as u32,
    }
}

fn mailbox_at(address: &RailAddress) -> Address {
    let id = address.endpoint.first_chunk().map_or(0, |id| u64::from_le_bytes(*id));
    Address { id, token: address.token }
}

fn gone() -> Fault {
    Fault::new(Cause::Gone, "its process or engine has ended")
}

impl HostRail {
    #[allow(clippy::new_ret_no_self)]
    fn new(mover: Box<dyn Mover>, inbox: Inbox, layout: Layout) -> Box<dyn Rail> {
        let mapped =
            FxHashMap::from_iter([(inbox.mailbox.address, Arc::downgrade(&inbox.mailbox))]);
        let (links, by_nonce, farewells, collected) = Default::default();
        Box::new(Self {
            mover,
            links,
            by_nonce,
            mapped,
            farewells,
            collected,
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
        let next_kind = if owner.is_some() { Kind::Hello } else { Kind::Message };
        let link = self.links.insert(Link { peer: peer.clone(), owner, nonce, next_kind });
        self.by_nonce.insert(nonce, link);
        let attached =
            peer.map_or(Ok(()), |peer| self.mover.attach(link, &peer, nonce, owner.is_some()));
        attached.inspect_err(|_| self.close(link)).map(|()| link)
    }

    fn say_goodbyes(&mut self) {
        let sender = self.inbox.mailbox.address;
        self.farewells.retain(|(peer, nonce)| {
            let label = Label { kind: Kind::Goodbye, nonce: *nonce, sender };
            peer.claim(sender.id, 0).map(|empty| peer.deliver(empty, label)).is_none()
        });
    }

    fn accept(&mut self, label: Label, buffer: Buffer, events: &mut Vec<Event>) {
        let mut link = self.by_nonce.get(&label.nonce).copied();
        if link.is_none() && label.kind == Kind::Hello {
            let peer = self.map(label.sender).ok();
            link = self.add(peer, label.nonce, None).ok();
        }
        match link {
            Some(link) if label.kind != Kind::Goodbye => {
                return events.push(Event::Received { link, buffer });
            }
            Some(link) => events.push(Event::Broken {
                link,
                owner: self.links[link].owner,
                fault: Fault::new(Cause::Aborted, "the peer closed the link"),
            }),
            None => {}
        }
        mailbox::free(buffer);
    }

    /// The links whose other end has died.
    fn check_liveness(&mut self, now: Instant) -> Vec<LinkId> {
        self.next_check = Some(now + LIVENESS_INTERVAL);
        self.inbox.reclaim();
        self.mover.reclaim();
        self.mapped
            .retain(|address, mailbox| mailbox.strong_count() > 0 && mailbox::is_alive(address.id));
        self.farewells.retain(|(peer, _)| self.mapped.contains_key(&peer.address));
        let is_dead = |link: &Link| {
            link.peer.as_ref().is_none_or(|peer| !self.mapped.contains_key(&peer.address))
        };
        self.links.iter().filter(|(_, link)| is_dead(link)).map(|(id, _)| id).collect()
    }
}

impl Drop for HostRail {
    fn drop(&mut self) {
        let links: Vec<_> = self.links.keys().collect();
        links.into_iter().for_each(|link| self.close(link));
    }
}

impl Rail for HostRail {
    unsafe fn register(&mut self, range: Exposure) -> Result<Registration, String> {
        // SAFETY: the caller's promise.
        unsafe { self.mover.register(range) }
    }

    fn deregister(&mut self, handle: usize) {
        self.mover.deregister(handle);
    }

    fn reach(&self, address: &RailAddress) -> Reach {
        Mailbox::open(mailbox_at(address), self.layout)
            .map_or(Reach::Nothing, |peer| self.mover.reach(&peer))
    }

    fn open(&mut self, address: &RailAddress, owner: u64) -> Result<LinkId, Fault> {
        match self.map(mailbox_at(address)) {
            Ok(peer) if peer.is_open() && mailbox::is_alive(peer.address.id) => {
                self.add(Some(peer), random(), Some(owner))
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(Fault::new(Cause::Unreachable, format!("cannot map its mailbox: {error}")))
            }
            _ => Err(gone()),
        }
    }

    fn close(&mut self, id: LinkId) {
        let Some(link) = self.links.remove(id) else { return };
        self.by_nonce.remove(&link.nonce);
        self.mover.detach(id);
        self.farewells.extend(
            link.peer.filter(|_| link.next_kind != Kind::Hello).map(|peer| (peer, link.nonce ^ 1)),
        );
        self.say_goodbyes();
    }

    unsafe fn post(&mut self, link: LinkId, rma: &Rma, token: Token) -> Posted {
        let Some(peer) = self.links.get(link).and_then(|link| link.peer.as_ref()) else {
            return Posted::Busy;
        };
        // SAFETY: the caller's promise.
        unsafe { self.mover.post(link, peer, rma, token) }
    }

    fn reserve(&mut self, link: LinkId, len: usize) -> Result<Buffer, NoBuffer> {
        let peer =
            self.links.get(link).and_then(|link| link.peer.as_ref()).ok_or(NoBuffer::Closed)?;
        peer.claim(self.inbox.mailbox.address.id, len).ok_or(NoBuffer::Busy)
    }

    fn send(&mut self, link: LinkId, buffer: Buffer) {
        let Some(Link { peer: Some(peer), nonce, next_kind, .. }) = self.links.get_mut(link) else {
            return mailbox::free(buffer);
        };
        let kind = std::mem::replace(next_kind, Kind::Message);
        peer.deliver(buffer, Label { kind, nonce: *nonce ^ 1, sender: self.inbox.mailbox.address });
    }

    fn recycle(&mut self, buffer: Buffer) {
        mailbox::free(buffer);
    }

    fn is_quiet(&self, _: LinkId) -> bool {
        true
    }

    fn poll(&mut self, now: Instant, events: &mut Vec<Event>) -> bool {
        // Checked first and reported last, so that a sender's last messages are still read.
        let dead = if self.next_check.is_none_or(|next| now >= next) {
            self.check_liveness(now)
        } else {
            Vec::new()
        };
        let mut collected = std::mem::take(&mut self.collected);
        let nudged = self.inbox.collect(&mut collected);
        collected.drain(..).for_each(|(_, label, buffer)| self.accept(label, buffer, events));
        self.collected = collected;
        events.extend(dead.into_iter().map(|link| Event::Broken {
            link,
            owner: self.links[link].owner,
            fault: gone(),
        }));
        self.say_goodbyes();
        self.mover.poll(now, events) || nudged
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Duration {
        let descriptor = self.inbox.arm();
        descriptors.extend(descriptor);
        descriptor.map_or(Duration::ZERO, |_| self.mover.longest_sleep().min(LIVENESS_INTERVAL))
    }
}
