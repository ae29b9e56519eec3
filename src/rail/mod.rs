//! Rails: the ways out of this process, each a state machine with one owner.
//!
//! A rail offers links, which carry RMA and messages and can be cut off one by one. It knows
//! nothing of peers, transfers or retries.

mod buffer;
mod choice;
pub(crate) mod device;
mod host;
pub(crate) mod interfaces;
mod list_entries;
mod network;
mod nic;
mod registry;
mod select;
pub(crate) mod tuning_file;
mod worker_layout;

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

#[cfg(any(test, fuzzing))]
pub(crate) use buffer::Arena;
pub(crate) use buffer::MessageBuffer;
pub(crate) use choice::{is_missed, slingshot_fallback};
pub(crate) use list_entries::ListEntries;
use network::Acceptor;
pub(crate) use nic::prepare_nic;
pub(crate) use select::open_rails;
use slingrail_topology::PciAddress;
pub(crate) use worker_layout::Threads;

use crate::addresses::Interface;
use crate::fabric::{Exposure, Profile, Tuning};
use crate::plan::{Group, Operation, Piece, Span};
use crate::wire::{RailAddress, RemoteKey, RmaTarget};

slotmap::new_key_type! {
    /// Never reused, so a closed link's id is harmless.
    pub(crate) struct LinkId;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// A NIC that moves the bytes itself.
    Hardware,
    /// A network whose bytes the CPU moves.
    Software,
    /// Messages and host memory, between the processes of one host.
    Host,
    /// GPU memory between the processes of one host. It carries no large messages.
    HostGpu,
}

impl Role {
    pub fn is_network(self) -> bool {
        matches!(self, Self::Hardware | Self::Software)
    }

    /// Whether posting RMA only asks for it, and leaves the bytes to a NIC or to the peer.
    pub fn offloads(self, operation: Operation) -> bool {
        matches!((self, operation), (Self::Hardware, _) | (Self::Software, Operation::Read))
    }
}

/// What never changes about a rail.
#[derive(Clone, Debug)]
pub(crate) struct RailAttributes {
    pub name: String,
    pub role: Role,
    pub address: RailAddress,
    /// If it has doors.
    pub interface: Option<Arc<Interface>>,
    pub pci: Option<PciAddress>,
    pub bits_per_second: Option<u64>,
    pub profile: &'static Profile,
    pub takes_gpu: bool,
    /// Whether RMA reads are safe on it. If not, the target sends the bytes in messages.
    pub can_read: bool,
    pub max_pieces: usize,
    /// The profile's, within this NIC's limits.
    pub tuning: Tuning,
    /// The worker that owns it, and its place among that worker's rails.
    pub worker: usize,
    pub place: usize,
}

pub(crate) struct Opened {
    pub attributes: RailAttributes,
    pub rail: Box<dyn Rail>,
    pub registrar: Arc<dyn Registrar>,
}

/// The two ends of a connection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Way {
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// It carries nothing until a packet of full size has crossed it in each direction.
    pub is_vetted: bool,
    /// It leads to the peer's router, which translates it.
    pub is_advertised: bool,
}

/// What the network itself says of a link.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LinkStats {
    /// Those that have arrived so far, at either end.
    pub bytes: u64,
    /// The other host does not acknowledge what we send.
    pub is_unheard: bool,
    /// It does, so it is up and the peer's endpoint is open.
    pub is_acknowledged: bool,
    /// Counts of the packets that we have sent again, and of those that arrived behind a lost one.
    pub retransmissions: u32,
    pub out_of_order: u32,
    /// The smoothed round trip and the shortest, or zero before the first.
    pub rtt: Duration,
    pub min_rtt: Duration,
}

impl LinkStats {
    /// More than probes and their answers add between two readings.
    pub const PROGRESS_BYTES: u64 = 1024;
}

/// What a link to some address could carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    Nothing,
    Messages,
    Rma,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Registration {
    pub handle: usize,
    pub descriptor: usize,
    pub key: RemoteKey,
    /// What is added to an address, with wrapping, to get the one under which it is registered.
    pub shift: usize,
}

/// The bytes by which a registration is checked.
pub(crate) type Sample = [u8; 1024];

/// Comes back with an operation's end.
pub(crate) type Token = u64;

/// One RMA operation between two segments.
pub(crate) struct Rma<'a> {
    pub operation: Operation,
    pub group: &'a Group,
    pub span: Span,
    /// The address of the local segment.
    pub local: usize,
    pub descriptor: usize,
    pub remote: RemoteKey,
    /// No more of its slice goes to that remote segment.
    pub is_last: bool,
}

impl Rma<'_> {
    /// Each piece's local address, remote address and length.
    #[inline]
    pub fn pieces(&self) -> impl Iterator<Item = (usize, u64, usize)> {
        let place = |piece: Piece| {
            (
                self.local + piece.local as usize,
                self.remote.origin + piece.remote,
                piece.len as usize,
            )
        };
        self.group.pieces(self.span).map(place)
    }
}

pub(crate) enum Posted {
    /// An event will report it.
    Pending,
    Delivered,
    /// Nothing was done; try again later.
    Busy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// The peer has certainly ended.
    Gone,
    /// The peer may live, but no longer shares memory with us.
    Displaced,
    /// Our own process has no descriptor for it.
    Exhausted,
    /// Nobody, or somebody else, is at that address.
    Refused,
    /// The way there is down.
    Unreachable,
    /// The operation's key or range was not accepted. On cxi a dead peer looks the same.
    Rejected,
    /// The link was closed, at either end.
    Aborted,
    /// The same, for RMA that the NIC still had in hand, and may retry.
    Abandoned,
}

#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub cause: Cause,
    pub reason: String,
}

impl Fault {
    pub fn new(cause: Cause, reason: impl ToString) -> Self {
        Self { cause, reason: reason.to_string() }
    }

    pub fn closed() -> Self {
        Self::new(Cause::Aborted, "the link was closed")
    }
}

pub(crate) enum Event {
    /// The operation will touch memory no more, unless it was abandoned.
    Completed { token: Token, result: Result<(), Fault> },
    /// The buffer has to be recycled. The link leads back to the sender.
    Received { link: LinkId, buffer: MessageBuffer },
    /// Messages may have been lost, so the link has to be closed. Inbound links have no owner.
    Broken { link: LinkId, owner: Option<u64>, fault: Fault },
    /// Nothing lands under its old keys any more.
    KeysChanged,
}

pub(crate) enum NoBuffer {
    Busy,
    Closed,
}

/// What any thread may ask of a rail, beside its worker. These calls can block.
pub(crate) trait Registrar: Send + Sync {
    /// # Safety
    ///
    /// The range stays mapped until it is deregistered, and peers may change it until then.
    unsafe fn register(&self, range: Exposure) -> Result<Registration, String>;

    /// None of our operations may still use it. Unless the rail is one-sided, nor may any peer's.
    /// Once it returns, or the rail has been dropped, no peer moves anything there.
    fn deregister(&self, handle: usize);

    /// Reads up to a sample of one of our registrations as a peer would. `None` says nothing.
    fn read_back(&self, _from: RemoteKey, _len: usize) -> Result<Option<Sample>, String> {
        Ok(None)
    }

    /// Our share of the NIC's list entries, if those are scarce. Registering does not take from it.
    fn list_entries(&self) -> Option<&ListEntries> {
        None
    }

    fn reach(&self, _address: &RailAddress) -> Reach {
        Reach::Rma
    }
}

/// What its worker does with a rail. No call waits for a peer or a device.
pub(crate) trait Rail: Send {
    /// Makes it the one that takes the connection requests for all the engine's tcp streams.
    fn listen_for_all(&mut self, _acceptor: Acceptor) {}

    /// Starts a link, which takes messages at once. An address that has doors needs a `way`.
    fn open(
        &mut self,
        address: &RailAddress,
        way: Option<Way>,
        owner: u64,
    ) -> Result<LinkId, Fault>;

    /// Cuts the link off. Each of its operations then reports soon, whatever the peer does.
    fn close(&mut self, link: LinkId);

    /// Keeps the target from carrying out the writes that wait for it, if the rail can tell it so.
    /// The link is closed next.
    fn withdraw_writes(&mut self, _link: LinkId) {}

    /// Whether its sender has done that to a message that has arrived.
    fn is_withdrawn(&mut self, _link: LinkId, _message: &MessageBuffer) -> bool {
        false
    }

    /// Where senders cannot do that: how often the rail has gone unread for so long that one may
    /// have given a write up.
    fn absences(&mut self) -> u32 {
        0
    }

    /// # Safety
    ///
    /// The local pieces stay registered until the operation has reported.
    unsafe fn post(&mut self, link: LinkId, rma: &Rma, token: Token) -> Posted;

    /// Where peers find its registrations now, if it can change their keys.
    fn rma_target(&self) -> Option<RmaTarget> {
        None
    }

    /// Says where the link's RMA goes from now on.
    fn set_rma_target(&mut self, _link: LinkId, _target: RmaTarget) {}

    /// Starts to move its registrations to another target. It is not asked again until it has.
    fn change_keys(&mut self) {}

    /// Room for a message of `len` bytes, which has to be sent or recycled.
    fn reserve(&mut self, link: LinkId, len: usize) -> Result<MessageBuffer, NoBuffer>;

    fn send(&mut self, link: LinkId, buffer: MessageBuffer);

    fn recycle(&mut self, buffer: MessageBuffer);

    /// Whether the link still has something that it was given.
    fn is_busy(&self, link: LinkId) -> bool;

    /// Whether it tells a slow inbound link from one that takes nothing, and breaks only that.
    fn watches_inbound_links(&self) -> bool {
        false
    }

    /// Looks at a link on which nothing completes, if the network can be asked.
    fn link_stats(&mut self, _link: LinkId) -> Option<LinkStats> {
        None
    }

    /// Closes the registrations, if that alone keeps it off the application's memory. Then it can
    /// be dropped at leisure.
    fn let_go(&mut self) -> bool {
        false
    }

    /// Starts whatever was held back to share a doorbell.
    fn flush(&mut self) {}

    /// Makes progress. Says whether there was any that shows in no event.
    fn poll(&mut self, now: Instant, events: &mut Vec<Event>) -> bool;

    /// Prepares for sleep: adds the descriptors that end it, and gives the longest that it may last.
    fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Duration;
}
