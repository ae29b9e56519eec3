//! The one posting path and the one completion path of a network rail.
//!
//! Each link has its own queue, so one that the provider keeps refusing holds up no other.
//! A link takes a slot only while it holds fewer than are free, so a stalled one starves no other.

mod receives;
mod refused;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use slotmap::SlotMap;

use super::order::Order;
use super::pool::{ENVELOPE_BYTES, Envelope, SlotKind, SlotPool};
use super::resend::{Class, Message, SendQueue};
use crate::fabric::{Completion, CompletionQueue, Endpoint, Failure, Opcode, Profile, Request};
use crate::plan::Operation;
use crate::rail::{Cause, Event, Fault, LinkId, MessageBuffer, NoBuffer, Posted, Rma, Token};
use crate::sys::logging;

/// The most operations that share a doorbell.
const MAX_BATCH: usize = 32;
/// A link that has this many messages waiting for its receiver takes no more.
const MAX_WAITING: usize = 128;

/// Padding data. Its envelope names no link, so the receiver drops it.
static FILLER: [u8; 64 << 10] = [0; 64 << 10];

/// Where a link's operations are posted.
pub(super) struct PostTarget {
    pub endpoint: Arc<Endpoint>,
    pub address: u64,
    /// Distinguishes the endpoint from all others that the rail has had. Never zero.
    pub serial: u64,
}

pub(super) struct LinkQueue {
    /// Absent until the link can be posted on.
    pub path: Option<PostTarget>,
    /// The address for RMA, if it differs from that for messages, and the mask for its rkeys.
    pub rma_target: Option<(u64, u32)>,
    pub owner: Option<u64>,
    envelope: Envelope,
    queue: VecDeque<usize>,
    /// The RNR retry queues, by class. Messages pass from these to `queue`.
    sends: [SendQueue; 3],
    is_resending: bool,
    held: [usize; SlotKind::ALL.len()],
    pub posted: usize,
    /// How many messages the peer's NIC has accepted or refused: now, and at the last check.
    acknowledgements: (u64, u64),
    /// Since when the link has had work and no completion. Set by `NetworkRail::upkeep`.
    pub quiet_since: Option<Instant>,
    pub closing: bool,
}

impl LinkQueue {
    pub fn is_busy(&self) -> bool {
        self.posted > 0 || !self.queue.is_empty() || self.waiting_messages() > 0
    }

    fn waiting_messages(&self) -> usize {
        self.sends.iter().map(|sends| sends.waiting.len()).sum()
    }

    /// Whether the peer's NIC has acknowledged all that was sent, or anything since the last call.
    pub fn is_acknowledged(&mut self) -> bool {
        let (count, before) = &mut self.acknowledgements;
        let has_news = std::mem::replace(before, *count) != *count;
        has_news || (*count > 0 && self.posted == 0 && self.queue.is_empty())
    }

    pub fn holds_buffers(&self) -> bool {
        self.held[SlotKind::Large as usize] + self.held[SlotKind::Small as usize] > 0
    }

    pub fn holds_rma(&self) -> bool {
        self.held[SlotKind::Rma as usize] > 0
    }
}

#[derive(Clone, Copy, Default)]
struct SlotUse {
    link: LinkId,
    token: Token,
    request: Request,
    class: Class,
    /// The destination, if not the link's own address. Only RMA sets this.
    address: Option<u64>,
    /// The operation is a write that a flushing read has to follow.
    needs_flush: bool,
    /// The serial of the endpoint on which the operation is posted, or zero.
    posted_on: u64,
}

pub(super) struct Traffic {
    pub links: SlotMap<LinkId, LinkQueue>,
    pub events: Vec<Event>,
    /// Messages whose link has yet to be found.
    pub arrived: Vec<(Envelope, MessageBuffer)>,
    pub order: Order<(Envelope, MessageBuffer)>,
    /// Whether the last accepted post had `FI_MORE`, so that the doorbell has yet to be rung.
    pub batch_is_open: bool,
    /// A link that had no buffer has been refused one.
    pub is_starved: bool,
    /// The time of the last poll.
    pub now: Instant,
    /// The links with messages to resend, and the earliest time at which one is due.
    resending: Vec<LinkId>,
    next_resend: Option<Instant>,
    slots: Vec<SlotUse>,
    /// The links that have something queued.
    waiting: Vec<LinkId>,
    posted: usize,
    pub receives: usize,
    /// How many messages have arrived, and the slot of the last receive that was posted.
    pub received: u64,
    newest_receive: usize,
    depth: usize,
    /// The pool's MR descriptor, where the provider needs the pool registered.
    descriptor: usize,
    pub profile: &'static Profile,
    has_warned: bool,
    pool: SlotPool,
}

impl Traffic {
    pub fn new(pool: SlotPool, descriptor: usize, depth: usize, profile: &'static Profile) -> Self {
        Self {
            links: SlotMap::default(),
            events: Vec::new(),
            arrived: Vec::new(),
            order: Order::new(),
            batch_is_open: false,
            is_starved: false,
            now: Instant::now(),
            resending: Vec::new(),
            next_resend: None,
            slots: vec![SlotUse::default(); pool.slots()],
            waiting: Vec::new(),
            posted: 0,
            receives: 0,
            received: 0,
            newest_receive: 0,
            depth,
            descriptor,
            profile,
            has_warned: false,
            pool,
        }
    }

    pub fn add_link(
        &mut self,
        owner: Option<u64>,
        envelope: Envelope,
        path: Option<PostTarget>,
    ) -> LinkId {
        let queue = VecDeque::new();
        self.links.insert(LinkQueue {
            path,
            rma_target: None,
            owner,
            envelope,
            queue,
            sends: Default::default(),
            is_resending: false,
            held: Default::default(),
            posted: 0,
            acknowledgements: (0, 0),
            quiet_since: None,
            closing: false,
        })
    }

    #[inline]
    fn take(&mut self, id: LinkId, kind: SlotKind) -> Result<usize, NoBuffer> {
        let link = self.links.get_mut(id).filter(|link| !link.closing).ok_or(NoBuffer::Closed)?;
        let held = link.held[kind as usize];
        let slot = if held < self.pool.free(kind) {
            self.pool.take(kind)
        } else if held == 0 && kind != SlotKind::Rma {
            let slot = self.take_overflow(kind);
            self.is_starved |= slot.is_none();
            slot
        } else {
            None
        };
        let slot = slot.ok_or(NoBuffer::Busy)?;
        self.links[id].held[kind as usize] += 1;
        self.slots[slot].link = id;
        Ok(slot)
    }

    #[cold]
    fn take_overflow(&mut self, kind: SlotKind) -> Option<usize> {
        // The descriptor covers only the fixed buffers.
        let slot = (self.descriptor == 0).then(|| self.pool.take_overflow(kind, self.now))??;
        self.slots.resize(self.pool.slots(), SlotUse::default());
        self.slots[slot] = SlotUse::default();
        Some(slot)
    }

    pub fn trim_buffers(&mut self) {
        self.pool.trim(self.now);
    }

    #[inline(always)]
    pub fn release(&mut self, slot: usize) {
        if let Some(link) = self.links.get_mut(self.slots[slot].link) {
            link.held[self.pool.kind(slot) as usize] -= 1;
        }
        self.pool.give(slot);
    }

    pub fn reserve(&mut self, link: LinkId, len: usize) -> Result<MessageBuffer, NoBuffer> {
        if len > self.pool.message_bytes {
            return Err(NoBuffer::Closed);
        }
        // A connection that is never established must not tie up a buffer.
        let has_to_wait =
            |link: &LinkQueue| link.path.is_none() || link.waiting_messages() >= MAX_WAITING;
        if self.links.get(link).is_some_and(|link| !link.closing && has_to_wait(link)) {
            return Err(NoBuffer::Busy);
        }
        let slot = self.take(link, SlotKind::for_message(len))?;
        // SAFETY: we have just taken the slot, and its kind has that much room.
        Ok(unsafe { self.pool.buffer(slot, len) })
    }

    pub fn send(&mut self, id: LinkId, buffer: MessageBuffer) {
        let (slot, len) = (buffer.slot, buffer.bytes().len());
        let Some(link) = self.links.get_mut(id).filter(|link| !link.closing) else {
            return self.release(slot);
        };
        let class = match self.pool.kind(slot) {
            _ if buffer.keeps_order => Class::Ordered,
            SlotKind::Small => Class::Small,
            _ => Class::Large,
        };
        let sends = &link.sends[class as usize];
        let may_go = sends.waiting.is_empty() && sends.next_turn(class, self.now) == Some(self.now);
        self.prepare_send(id, slot, len, class);
        if may_go {
            return self.start_send(id, slot);
        }
        let message = self.set_aside(slot);
        self.links[id].sends[class as usize].waiting.push_back(message);
        self.schedule_resend(id, class);
    }

    /// Builds the send request for the `len` bytes in a slot.
    fn prepare_send(&mut self, id: LinkId, slot: usize, len: usize, class: Class) {
        let envelope = self.pool.envelope(slot);
        // SAFETY: the envelope belongs to the slot, which the link holds.
        unsafe { envelope.write(self.links[id].envelope) };
        self.slots[slot].class = class;
        let request = &mut self.slots[slot].request;
        request.opcode = if self.profile.rnr.is_some() { Opcode::TaggedSend } else { Opcode::Send };
        (request.key, request.descriptor) = (self.pool.kind(slot).tag(), self.descriptor);
        (request.pieces, request.local[0], request.len[0]) =
            (1, envelope as usize, ENVELOPE_BYTES + len);
    }

    /// Posts the send without batching, since its link may be closed next.
    fn start_send(&mut self, id: LinkId, slot: usize) {
        if self.profile.rnr.is_some() {
            self.links[id].sends[self.slots[slot].class as usize].on_sent();
        }
        self.enqueue(id, slot);
        if self.profile.batches {
            self.flush_link(id);
        }
    }

    /// Sends about `len` bytes of padding, for which the provider needs no registration.
    pub fn send_filler(&mut self, id: LinkId, len: usize) -> Result<(), NoBuffer> {
        let slot = self.take(id, SlotKind::Small)?;
        let request = &mut self.slots[slot].request;
        (request.opcode, request.pieces, request.descriptor) = (Opcode::Send, 1, 0);
        (request.local[0], request.len[0]) =
            (FILLER.as_ptr() as usize, len.clamp(ENVELOPE_BYTES, FILLER.len()));
        self.enqueue(id, slot);
        Ok(())
    }

    #[inline]
    pub fn post(&mut self, link: LinkId, rma: &Rma, token: Token) -> Posted {
        let Ok(slot) = self.take(link, SlotKind::Rma) else { return Posted::Busy };
        let (address, mask) = self.links[link].rma_target.unzip();
        (self.slots[slot].token, self.slots[slot].address) = (token, address);
        self.slots[slot].needs_flush =
            self.profile.flushes_by_read && rma.is_last && rma.operation == Operation::Write;
        self.slots[slot].request.set_rma(
            rma.operation.into(),
            rma.descriptor,
            rma.remote.key ^ u64::from(mask.unwrap_or(0)),
            rma.pieces(),
        );
        self.enqueue(link, slot);
        Posted::Pending
    }

    #[inline(always)]
    fn enqueue(&mut self, id: LinkId, slot: usize) {
        let Some(link) = self.links.get_mut(id) else { return };
        if link.queue.is_empty() && !self.waiting.contains(&id) {
            self.waiting.push(id);
        }
        link.queue.push_back(slot);
        // Without batching there is nothing to wait for, and the bytes are still in the cache.
        if !self.profile.batches || link.queue.len() == MAX_BATCH {
            self.flush_link(id);
        }
    }

    #[inline]
    pub fn flush(&mut self) {
        let mut place = 0;
        while let Some(&link) = self.waiting.get(place) {
            match self.flush_link(link) {
                true if place + 1 == self.waiting.len() => drop(self.waiting.pop()),
                true => drop(self.waiting.remove(place)),
                false => place += 1,
            }
        }
    }

    /// Whether the provider has refused a post that is ready to go.
    pub fn is_backed_up(&self) -> bool {
        self.batch_is_open
            || self
                .waiting
                .iter()
                .any(|&id| self.links.get(id).is_some_and(|link| link.path.is_some()))
    }

    /// Posts the link's queued operations. Returns whether its queue is now empty.
    fn flush_link(&mut self, id: LinkId) -> bool {
        // A batch that `FI_EAGAIN` left open is ended by the very next post.
        let mut batch = if self.batch_is_open { MAX_BATCH } else { 0 };
        loop {
            let Some(link) = self.links.get_mut(id) else { return true };
            let Some(&slot) = link.queue.front() else { return true };
            let Some(post_target) = link.path.as_ref().filter(|_| self.posted < self.depth) else {
                return false;
            };
            batch += 1;
            let more = self.profile.batches
                && batch < MAX_BATCH
                && link.queue.len() > 1
                && self.posted + 1 < self.depth;
            // SAFETY: the slot is not reused until it has completed or its endpoint has closed, and
            // the caller of `Rail::post` vouched for the pieces.
            match unsafe {
                post_target.endpoint.post(
                    &self.slots[slot].request,
                    self.slots[slot].address.unwrap_or(post_target.address),
                    self.pool.context(slot),
                    more,
                )
            } {
                Ok(()) => {
                    self.slots[slot].posted_on = post_target.serial;
                    link.queue.pop_front();
                    link.posted += 1;
                    self.posted += 1;
                    self.batch_is_open = more;
                    batch = if more { batch } else { 0 };
                }
                Err(error) if error.is_busy() => return false,
                Err(error) => {
                    link.queue.pop_front();
                    self.finish(slot, Err(self.fault_of(error.into())));
                }
            }
        }
    }

    /// Reads one batch of completions, and gives their number.
    pub fn reap(&mut self, cq: &CompletionQueue) -> usize {
        cq.poll(|completion| self.complete(completion))
    }

    #[inline(always)]
    fn complete(&mut self, completion: Completion) {
        let Some(slot) = self.pool.slot_of(completion.context) else { return };
        if self.pool.kind(slot).is_receive() {
            self.receives -= 1;
            if let Err(failure) = &completion.result {
                self.note_lost_message(failure.code, &failure.reason);
            }
            let len = completion.result.ok().and_then(|len| len.checked_sub(ENVELOPE_BYTES));
            // SAFETY: the provider has given the slot back, and the length is cut to its room.
            let message = len.map(|len| unsafe {
                (
                    self.pool.envelope(slot).read(),
                    self.pool.buffer(slot, len.min(self.pool.room(slot))),
                )
            });
            self.received += u64::from(message.is_some());
            if message.is_none() {
                self.pool.give(slot);
            }
            self.arrived.extend(self.order.complete(slot, message));
        } else if self.slots[slot].posted_on != 0 {
            match completion.result {
                Ok(_) if self.slots[slot].needs_flush => self.flush_by_read(slot),
                Ok(_) => self.finish(slot, Ok(())),
                Err(failure) if self.is_not_ready(slot, &failure) => self.on_refused(slot),
                Err(failure) => self.finish(slot, Err(self.fault_of(failure))),
            }
        }
    }

    /// Turns a write that has completed into a read of its first byte. On PCIe that read cannot pass
    /// this write, nor the link's earlier ones to the same memory.
    fn flush_by_read(&mut self, slot: usize) {
        let SlotUse { link: id, request, posted_on, needs_flush, .. } = &mut self.slots[slot];
        let Some(link) = self.links.get_mut(*id).filter(|link| !link.closing) else {
            return self.finish(slot, Err(Fault::closed()));
        };
        (link.posted, link.quiet_since, self.posted) = (link.posted - 1, None, self.posted - 1);
        let (id, byte) = (*id, (self.pool.scratch(), request.remote[0], 1));
        request.set_rma(Opcode::Read, self.descriptor, request.key, [byte].into_iter());
        (*posted_on, *needs_flush) = (0, false);
        self.enqueue(id, slot);
    }

    /// Only logs, since the sender also sees the failure and resends.
    #[cold]
    fn note_lost_message(&mut self, code: i32, reason: &str) {
        let is_closing = self.fault(code, String::new()).cause == Cause::Aborted;
        if is_closing || std::mem::replace(&mut self.has_warned, true) {
            logging::debug!("a message was lost as it arrived: {reason}");
        } else {
            logging::warn!(
                "a message was lost as it arrived, and its sender will repeat it: {reason}"
            );
        }
    }

    #[inline(always)]
    fn finish(&mut self, slot: usize, result: Result<(), Fault>) {
        let (id, was_posted) =
            (self.slots[slot].link, std::mem::take(&mut self.slots[slot].posted_on) != 0);
        self.posted -= usize::from(was_posted);
        if let Some(link) = self.links.get_mut(id) {
            link.posted -= usize::from(was_posted);
            link.quiet_since = None;
            link.acknowledgements.0 += u64::from(result.is_ok());
            if self.slots[slot].request.opcode == Opcode::TaggedSend {
                let class = self.slots[slot].class;
                link.sends[class as usize].on_ended();
                self.schedule_resend(id, class);
            }
        }
        self.release(slot);
        match (self.pool.kind(slot), result) {
            (SlotKind::Rma, result) => {
                self.events.push(Event::Completed { token: self.slots[slot].token, result })
            }
            (_, Err(fault)) => self.report(id, fault),
            (_, Ok(())) => {}
        }
    }

    pub fn report(&mut self, id: LinkId, fault: Fault) {
        if let Some(link) = self.links.get(id).filter(|link| !link.closing) {
            self.events.push(Event::Broken { link: id, owner: link.owner, fault });
        }
    }

    pub fn drop_queued(&mut self, id: LinkId) {
        let sends = self.links.get_mut(id).into_iter().flat_map(|link| &mut link.sends);
        let waiting: Vec<_> = sends.flat_map(|sends| sends.waiting.drain(..)).collect();
        if !waiting.is_empty() {
            self.report(id, Fault::new(Cause::Aborted, "the peer takes no messages"));
        }
        for message in waiting {
            if let Message::Slot(slot) = message {
                self.release(slot);
            }
        }
        while let Some(slot) = self.links.get_mut(id).and_then(|link| link.queue.pop_front()) {
            self.finish(slot, Err(Fault::closed()));
        }
    }

    /// The link of each operation that is posted on an endpoint.
    pub fn users_of(&self, serial: u64) -> impl Iterator<Item = LinkId> {
        self.slots.iter().filter(move |slot| slot.posted_on == serial).map(|slot| slot.link)
    }

    /// Fails the operations that were posted on an endpoint that has been closed.
    pub fn abort_posted(&mut self, serial: u64, cq: &CompletionQueue) {
        // Closing can write completions, which must not be taken for those of a slot's next use.
        while self.reap(cq) > 0 {}
        for slot in 0..self.slots.len() {
            if self.slots[slot].posted_on == serial {
                let is_rma = self.pool.kind(slot) == SlotKind::Rma;
                let cause = if is_rma { Cause::Abandoned } else { Cause::Aborted };
                self.finish(slot, Err(Fault { cause, ..Fault::closed() }));
            }
        }
    }

    #[cold]
    fn fault_of(&self, failure: Failure) -> Fault {
        match self.fault(failure.code, failure.reason) {
            Fault { cause: Cause::Rejected, reason } if failure.is_loss => {
                Fault { cause: Cause::Unreachable, reason }
            }
            fault => fault,
        }
    }

    #[cold]
    pub fn fault(&self, code: i32, reason: String) -> Fault {
        match code {
            libc::ENOTCONN if self.profile.virtual_networks => {
                let cure = crate::fabric::cxi::OTHER_VNI_HINT;
                Fault::new(
                    Cause::Refused,
                    format!("{reason}; the peer has ended or is on another VNI ({cure})"),
                )
            }
            libc::ECONNREFUSED => Fault::new(Cause::Refused, reason),
            libc::EHOSTUNREACH
            | libc::ENETUNREACH
            | libc::ENETDOWN
            | libc::EHOSTDOWN
            | libc::ETIMEDOUT
            | libc::EADDRNOTAVAIL => Fault::new(Cause::Unreachable, reason),
            libc::ECANCELED
            | libc::ENOTCONN
            | libc::ECONNRESET
            | libc::ECONNABORTED
            | libc::EPIPE
            | libc::ESHUTDOWN => Fault::new(Cause::Aborted, reason),
            _ => Fault::new(Cause::Rejected, reason),
        }
    }
}
