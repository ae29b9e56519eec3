//! What both halves of the protocol work with: the rails, the clock, and the budget of a turn.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::counters::Counters;
use super::staging::Staging;
use crate::device::Extent;
use crate::rail::{Buffer, LinkId, NoBuffer, Rail, Traits};
use crate::wire::{HEAD_BYTES, Head};

/// A link that has this many small messages waiting is not being read, and gets no more.
const MAX_WAITING_HEADS: usize = 1 << 16;

#[derive(Clone, Debug)]
pub(crate) struct Identity {
    pub name: String,
    pub instance: u64,
    pub secret: u64,
}

/// A link, with its rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Port {
    pub rail: usize,
    pub link: LinkId,
}

pub(super) struct Io {
    /// Declared before the rails, so that its copies end before their buffers go.
    pub staging: Staging,
    pub rails: Vec<Box<dyn Rail>>,
    pub traits: Arc<[Traits]>,
    pub counters: Vec<Counters>,
    pub identity: Identity,
    pub timeout: Duration,
    pub now: Instant,
    /// The bytes of work left in this turn.
    pub budget: isize,
    /// Set when work waits for something that no event announces, such as a free buffer.
    pub is_held_up: bool,
    /// Scratch space for the pieces of one message.
    pub extents: Vec<Extent>,
    /// The passive peers at which a message of an abandoned epoch could still write.
    pub unconfirmed: FxHashSet<u64>,
    /// Shared by all peers, so that neither starts again when one is removed and added.
    pub last_epoch: u64,
    pub notes_sent: u64,
    waiting: FxHashMap<Port, VecDeque<Head>>,
}

impl Io {
    pub fn new(
        identity: Identity,
        rails: Vec<(Traits, Box<dyn Rail>)>,
        timeout: Duration,
        now: Instant,
    ) -> Self {
        let (traits, rails): (Vec<_>, Vec<_>) = rails.into_iter().unzip();
        let (counters, last_epoch) =
            (vec![Counters::default(); rails.len()], crate::sys::process::random() >> 1);
        let (staging, extents, unconfirmed, waiting) = Default::default();
        Self {
            staging,
            rails,
            traits: traits.into(),
            counters,
            identity,
            timeout,
            now,
            budget: 0,
            is_held_up: false,
            extents,
            unconfirmed,
            last_epoch,
            notes_sent: 0,
            waiting,
        }
    }

    pub fn next_epoch(&mut self) -> u64 {
        self.last_epoch += 1;
        self.last_epoch
    }

    /// Charges the turn for one operation, in which the CPU moved `bytes`.
    #[inline]
    pub fn spend(&mut self, bytes: u64) {
        self.budget -= bytes.max(4096) as isize;
    }

    /// A buffer for a head and `tail` more bytes.
    pub fn reserve(&mut self, port: Port, tail: usize) -> Result<Buffer, NoBuffer> {
        let reserved = self.rails[port.rail].reserve(port.link, HEAD_BYTES + tail);
        self.is_held_up |= matches!(reserved, Err(NoBuffer::Busy));
        reserved
    }

    pub fn send(&mut self, port: Port, head: &Head, mut buffer: Buffer) {
        buffer.bytes_mut()[..HEAD_BYTES].copy_from_slice(&head.encode());
        self.rails[port.rail].send(port.link, buffer);
    }

    /// Sends a message that has no tail, now or as soon as there is a buffer.
    pub fn tell(&mut self, port: Port, head: Head) {
        if self.waiting.contains_key(&port) || !self.try_tell(port, &head) {
            let waiting = self.waiting.entry(port).or_default();
            if waiting.len() < MAX_WAITING_HEADS {
                waiting.push_back(head);
            }
        }
    }

    fn try_tell(&mut self, port: Port, head: &Head) -> bool {
        match self.reserve(port, 0) {
            Ok(buffer) => self.send(port, head, buffer),
            Err(NoBuffer::Closed) => {}
            Err(NoBuffer::Busy) => return false,
        }
        true
    }

    pub fn is_quiet(&self, port: Port) -> bool {
        !self.waiting.contains_key(&port) && self.rails[port.rail].is_quiet(port.link)
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn close(&mut self, port: Port) {
        self.waiting.remove(&port);
        self.rails[port.rail].close(port.link);
    }

    /// Ends a turn.
    pub fn flush(&mut self) {
        if self.has_waiting() {
            let mut waiting = std::mem::take(&mut self.waiting);
            waiting.retain(|&port, heads| {
                while heads.front().is_some_and(|head| self.try_tell(port, head)) {
                    heads.pop_front();
                }
                !heads.is_empty()
            });
            self.waiting = waiting;
        }
        self.rails.iter_mut().for_each(|rail| rail.flush());
    }
}
