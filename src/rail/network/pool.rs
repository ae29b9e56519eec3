//! A network rail's fixed slots: one for each operation that can be in flight, most with a buffer.

use std::cell::UnsafeCell;
use std::io;
use std::sync::Arc;

use crate::fabric::{Context, Profile, Tuning};
use crate::rail::buffer::{Arena, Parcel};
use crate::sys::pages::Pages;

/// Precedes each message, and tells the receiving rail which link it came by.
pub(super) type Envelope = [u8; ENVELOPE_BYTES];
pub(super) const ENVELOPE_BYTES: usize = 64;

const SMALL_BYTES: usize = 4096;
const SMALL_BUFFERS: usize = 128;
/// Where nothing else holds the messages that wait. Each takes one of the NIC's list entries.
const SMALL_RECEIVES: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SlotKind {
    Receive,
    SmallReceive,
    Large,
    Small,
    Rma,
}

impl SlotKind {
    pub const ALL: [Self; 5] =
        [Self::Receive, Self::SmallReceive, Self::Large, Self::Small, Self::Rma];

    pub fn for_message(len: usize) -> Self {
        if len <= SMALL_BYTES { Self::Small } else { Self::Large }
    }

    pub fn is_receive(self) -> bool {
        matches!(self, Self::Receive | Self::SmallReceive)
    }

    /// Where messages are tagged, this leads each to a receive of its size.
    pub fn tag(self) -> u64 {
        matches!(self, Self::Receive | Self::Large).into()
    }
}

pub(super) struct SlotPool {
    pub arena: Arc<Arena>,
    pub message_bytes: usize,
    /// For each slot, its kind and where its envelope starts.
    places: Vec<(SlotKind, usize)>,
    contexts: Box<[UnsafeCell<Context>]>,
    /// Stacks, so that the buffers in use stay few and in the cache.
    free: [Vec<usize>; SlotKind::ALL.len()],
}

impl SlotPool {
    pub fn new(profile: &Profile, tuning: &Tuning, operations: usize) -> io::Result<Self> {
        let (mut places, mut free, mut end) =
            (Vec::new(), <[Vec<usize>; SlotKind::ALL.len()]>::default(), 0);
        let (large, small) = (ENVELOPE_BYTES + tuning.message_bytes, ENVELOPE_BYTES + SMALL_BYTES);
        let small_receives = if profile.rnr.is_some() { SMALL_RECEIVES } else { 0 };
        for kind in SlotKind::ALL {
            let (count, stride) = match kind {
                SlotKind::Receive => (tuning.receive_buffers, large),
                SlotKind::SmallReceive => (small_receives, small),
                SlotKind::Large => (tuning.send_buffers, large),
                // Replies to all that waited there may hang, since their senders have died.
                SlotKind::Small => (SMALL_BUFFERS + 2 * small_receives, small),
                SlotKind::Rma => (operations, 0),
            };
            free[kind as usize].extend((places.len()..places.len() + count).rev());
            places.extend((0..count).map(|index| (kind, end + index * stride)));
            end += count * stride;
        }
        // The last byte is the scratch byte.
        let arena =
            Arena::new(Pages::anonymous((end + 1).next_multiple_of(2 << 20))?.prefer_huge_pages());
        let contexts = places.iter().map(|_| UnsafeCell::default()).collect();
        Ok(Self { arena, message_bytes: tuning.message_bytes, places, contexts, free })
    }

    /// The address of a byte that nobody looks at.
    pub fn scratch(&self) -> usize {
        self.arena.pages.address() + self.arena.pages.len() - 1
    }

    pub fn slots(&self) -> usize {
        self.places.len()
    }

    pub fn free(&self, kind: SlotKind) -> usize {
        self.free[kind as usize].len()
    }

    pub fn take(&mut self, kind: SlotKind) -> Option<usize> {
        self.free[kind as usize].pop()
    }

    pub fn give(&mut self, slot: usize) {
        self.free[self.places[slot].0 as usize].push(slot);
    }

    pub fn kind(&self, slot: usize) -> SlotKind {
        self.places[slot].0
    }

    /// The longest message that a receive's slot holds.
    pub fn room(&self, slot: usize) -> usize {
        if self.kind(slot) == SlotKind::SmallReceive { SMALL_BYTES } else { self.message_bytes }
    }

    pub fn context(&self, slot: usize) -> *mut Context {
        self.contexts[slot].get()
    }

    pub fn slot_of(&self, context: usize) -> Option<usize> {
        let slot = context.checked_sub(self.contexts.as_ptr() as usize)? / size_of::<Context>();
        (slot < self.slots()).then_some(slot)
    }

    pub fn envelope(&self, slot: usize) -> *mut Envelope {
        (self.arena.pages.address() + self.places[slot].1) as *mut _
    }

    /// # Safety
    ///
    /// The caller has taken the slot, no operation uses it, and it has room for `len` bytes.
    pub unsafe fn buffer(&self, slot: usize, len: usize) -> Parcel {
        // SAFETY: the caller's promise.
        unsafe {
            Parcel::new(&self.arena, slot, self.envelope(slot) as usize + ENVELOPE_BYTES, len)
        }
    }
}
