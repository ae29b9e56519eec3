//! The messages between engines: a head of fixed size, and a tail that the head describes.
//!
//! Requests go from an initiator to a target, which need not know the initiator; replies go back.

use serde::{Deserialize, Serialize};

use super::{RemoteKey, VERSION, WireError};

/// The version and a postcard record, padded so that the tail starts on a cache line.
pub(crate) const HEAD_BYTES: usize = 64;
/// An offset of eight bytes and a length of four.
pub(crate) const ROW_BYTES: usize = 12;
pub(crate) const MAX_ROWS: usize = 16_384;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Head {
    /// The target's secret, in both directions.
    #[serde(with = "postcard::fixint::le")]
    pub secret: u64,
    /// The sender's instance.
    #[serde(with = "postcard::fixint::le")]
    pub sender: u64,
    /// The initiator's epoch. A target that sees a new one lets nothing of older ones land.
    #[serde(with = "postcard::fixint::le")]
    pub epoch: u64,
    pub body: Body,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Body {
    /// Asks whether a lane works.
    Probe {
        lane: u8,
        /// The sender's NIC may still retry RMA under the rkeys of this generation.
        abandoned: Option<Generation>,
    },
    /// Requests RMA access to a region. In all lease messages the tail lists further regions, and
    /// `number` is a sequence number within the epoch, since the messages can be reordered.
    Lease {
        region: u64,
        number: u32,
    },
    /// Returns a lease: no more RMA will reach the region.
    Release {
        region: u64,
        number: u32,
    },
    /// The tail is a table of rows and then their bytes. A tagged note can lie between the two, and is
    /// delivered after the bytes. A tag alone says to drop the write if that note has been delivered.
    Write(ActiveMessage),
    /// The tail is a table of rows.
    Read(ActiveMessage),
    /// The tail is part of a notification.
    Note(Fragment),
    Reply(Reply),
    /// A write through bounce pools. The tail is a table of rows, and then a `Source`.
    Offer(ActiveMessage),
    /// A read through bounce pools. The tail is a table of rows.
    Gather(ActiveMessage),
    /// The initiator kept its bounce slot while the target read it, or is done with the target's slot.
    BounceDone {
        operation: u64,
    },
    /// The tail is a whole note, with a tag.
    Notify {
        operation: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Reply {
    Answer {
        lane: u8,
        generation: Generation,
        target: Option<RmaTarget>,
    },
    Grant {
        region: u64,
        /// The `number` of the `Lease`.
        number: u32,
        /// The regions' rkeys refuse a write too, but not every provider reports that.
        is_read_only: bool,
    },
    /// The region has been deregistered, or is being deregistered.
    Revoke {
        region: u64,
    },
    /// Completes an active message. After a read, the tail is the data.
    Completed {
        operation: u64,
        refusal: Option<Refusal>,
    },
    Ack(Ack),
    /// The target has cut this epoch off, so the initiator has to start another.
    Stale,
    /// The secret is not the target's: the request was meant for a process that has ended.
    WrongSecret,
    /// The data of a `Gather` is in the target's bounce pool. It is valid only once `Completed` has
    /// confirmed that the slot was not reused.
    Gathered {
        operation: u64,
        at: RemoteKey,
    },
    /// The bytes of an `Offer` are in the target's bounce pool, and wait for `BounceDone`.
    Fetched {
        operation: u64,
    },
    /// A `Write` was dropped, since its sender may have abandoned it while the target was not
    /// polling. A sender that still wants the write resends it with this count.
    Repeat {
        operation: u64,
        poll_gaps: u32,
    },
    /// The answer to a probe is delayed, since copies of an earlier epoch may still run.
    Busy,
    /// In place of `Completed`: the bytes of a `Write` and the note of its tag have been delivered.
    WrittenAndNotified {
        operation: u64,
    },
    /// The reply to `Notify`. A note for which there was no room has been dropped.
    Notified {
        operation: u64,
        had_room: bool,
    },
}

/// How many times an engine has changed its rkeys.
pub(crate) type Generation = u32;

/// Where a rail's registrations are in one generation, if the rail can change its rkeys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RmaTarget {
    /// The endpoint's name, padded with zeroes.
    pub endpoint: [u8; 16],
    /// Each rkey in metadata is XORed with this.
    pub mask: u32,
}

/// Names the bytes that a target is asked to copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ActiveMessage {
    pub operation: u64,
    pub region: u64,
    /// The segment from whose start the rows count, or `u32::MAX` for the whole region.
    pub segment: u32,
    pub rows: u32,
    /// How many of the target's polling gaps the sender knows of. See `Reply::Repeat`.
    pub poll_gaps: u32,
}

macro_rules! bad_page {
    ($protection:literal) => {
        concat!(
            "it is ",
            $protection,
            ", its file was cut short, or no room is left for it; check the \
             file's size, and the room in /dev/shm or among the huge pages"
        )
    };
}

/// Why the kernel may refuse to copy a page.
pub(crate) const UNREADABLE_PAGE: &str = bad_page!("protected");
pub(crate) const UNWRITABLE_PAGE: &str = bad_page!("read-only or protected");

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("the region has been deregistered there; load its current metadata")]
    NoSuchRegion,
    #[error("a range lies outside its region")]
    OutOfRange,
    #[error("it has gpu_path=direct, which forbids staging")]
    StagingForbidden,
    #[error("a copy failed there; its log has the reason")]
    CopyFailed,
    #[error("too many requests wait there")]
    Overloaded,
    #[error("its bounce pool cannot take part")]
    NoBouncePool,
    #[error("some of that memory cannot be read there: {UNREADABLE_PAGE}")]
    Unreadable,
    #[error("some of that memory cannot be written there: {UNWRITABLE_PAGE}")]
    Unwritable,
    #[error("the region is registered read-only there; load its current metadata")]
    ReadOnly,
}

/// A position in the stream of notifications from one engine to another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Position {
    pub note: u64,
    pub offset: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fragment {
    pub at: Position,
    /// The size of the whole note.
    pub total: u32,
    /// How many earlier notes the sender still holds. Older ones will never be resent.
    pub held: u32,
    /// Counts the sender's retransmission rounds, so that it can ignore NACKs of earlier ones.
    pub attempt: u32,
}

impl Fragment {
    /// The position after this fragment, if it has `len` bytes, which lie inside its note.
    pub fn end(&self, len: usize) -> Position {
        match self.at.offset + len as u32 {
            offset if offset < self.total => Position { offset, ..self.at },
            _ => Position { note: self.at.note + 1, offset: 0 },
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ack {
    /// Everything before this has arrived.
    pub next: Position,
    /// How many more bytes of notifications the target would take.
    pub room: u64,
    /// Why the fragment at `next` has to be sent again, and in which attempt that arose.
    pub nack: Option<(Nack, u32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Nack {
    Gap,
    Full,
}

/// The identity that an engine puts in its messages.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Credentials {
    pub instance: u64,
    pub secret: u64,
}

impl Credentials {
    pub fn reply(self, epoch: u64, reply: Reply) -> Head {
        Head { secret: self.secret, sender: self.instance, epoch, body: Body::Reply(reply) }
    }
}

impl Head {
    pub fn encode(&self) -> [u8; HEAD_BYTES] {
        let mut bytes = [0; HEAD_BYTES];
        bytes[0] = VERSION;
        // A test shows that the largest head fits.
        let _ = postcard::to_slice(self, &mut bytes[1..]);
        bytes
    }

    /// Gives the head and the tail.
    pub fn decode(message: &[u8]) -> Result<(Self, &[u8]), WireError> {
        match message.split_first_chunk::<HEAD_BYTES>().ok_or(WireError::Damaged)? {
            ([VERSION, record @ ..], tail) => {
                Ok((postcard::from_bytes(record).map_err(|_| WireError::Damaged)?, tail))
            }
            ([other, ..], _) => Err(WireError::Version(*other)),
        }
    }
}

/// The size of a table, padded so that the bytes after it start on a cache line.
pub(crate) fn table_bytes(rows: usize) -> usize {
    (rows * ROW_BYTES).next_multiple_of(64)
}

/// Fills `table` with (offset, length) rows and zeroes.
pub(crate) fn write_table(table: &mut [u8], rows: impl Iterator<Item = (u64, u32)>) {
    let mut used = 0;
    for (row, (offset, len)) in table.as_chunks_mut::<ROW_BYTES>().0.iter_mut().zip(rows) {
        row[..8].copy_from_slice(&offset.to_le_bytes());
        row[8..].copy_from_slice(&len.to_le_bytes());
        used += ROW_BYTES;
    }
    table[used..].fill(0);
}

/// Splits an active message's tail into its (offset, length) rows and the bytes after them.
pub(crate) fn read_table(
    tail: &[u8],
    rows: u32,
) -> Option<(impl Iterator<Item = (u64, u32)>, &[u8])> {
    let rows = Some(rows as usize).filter(|&rows| rows <= MAX_ROWS)?;
    let (table, rest) = tail.split_at_checked(table_bytes(rows))?;
    let decode = |&[offset @ .., a, b, c, d]: &[u8; ROW_BYTES]| {
        (u64::from_le_bytes(offset), u32::from_le_bytes([a, b, c, d]))
    };
    Some((table.as_chunks().0[..rows].iter().map(decode), rest))
}

/// Splits `regions` over messages, and gives each message's first region and its tail.
pub(crate) fn write_regions(regions: &[u64]) -> impl Iterator<Item = (u64, Vec<u8>)> {
    let lists = regions.chunks((super::MIN_MESSAGE_BYTES as usize - HEAD_BYTES) / 8);
    lists.map(|list| (list[0], list[1..].iter().flat_map(|id| id.to_le_bytes()).collect()))
}

pub(crate) fn read_regions(first: u64, tail: &[u8]) -> impl Iterator<Item = u64> {
    [first].into_iter().chain(tail.as_chunks().0.iter().map(|&id| u64::from_le_bytes(id)))
}

/// Where the target reads the data of an `Offer`. Follows the table in the tail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Source {
    pub at: RemoteKey,
    pub target: Option<RmaTarget>,
}

impl Source {
    pub const BYTES: usize = 48;

    pub fn encode(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        // A test shows that the largest fits.
        let _ = postcard::to_slice(self, &mut bytes);
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok().filter(|source: &Self| source.at.is_sound())
    }
}
