//! The commands and events between the control plane and the workers. Each sender's arrive in order.

use std::ops::Range;
use std::sync::Arc;

use super::fast_path::FastRequest;
use super::job::Job;
use super::region::LocalRegion;
use crate::error::Error;
use crate::rail::{Fault, LinkId, LinkStats};
use crate::route::{Mode, PeerInfo};
use crate::status::Counters;
use crate::sys::time::Nanos;
use crate::wire::{Body, Head, RmaTarget};

/// Addresses one link from any thread: its worker, that worker's rail, and the link on that rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Port {
    pub worker: usize,
    /// The rail's index among that worker's rails.
    pub place: usize,
    pub link: LinkId,
}

/// The id of one [`Opening`] or one [`Slice`]. Ids are never reused, and never zero.
pub(crate) type Serial = u64;

/// One use of a lane, from its `Open` to its `Close`. A reopened lane gets a new serial, so that
/// late events of the earlier use can be recognised.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Opening {
    pub peer: u64,
    pub lane: usize,
    pub serial: Serial,
}

/// A message's tail, such as part of a notification.
pub(crate) struct Payload {
    pub note: Arc<Vec<u8>>,
    pub range: Range<usize>,
}

impl Payload {
    pub fn whole(tail: Vec<u8>) -> Option<Self> {
        (!tail.is_empty()).then(|| Self { range: 0..tail.len(), note: Arc::new(tail) })
    }
}

/// A worker's unit of work: a byte range of a job, within one stretch. The job's local regions stay
/// registered until the slice has ended.
pub(crate) struct Slice {
    pub job: Arc<Job>,
    pub bytes: Range<u64>,
    pub mode: Mode,
    pub owner: SliceOwner,
}

/// Who finishes a slice's request.
pub(crate) enum SliceOwner {
    Control {
        serial: Serial,
        /// The request has had a failure, so this slice is queued first and its first success is reported.
        is_retry: bool,
    },
    /// The slice is a whole request on the fast path.
    Worker(FastRequest),
}

/// A request that leaves the fast path. It is still counted there.
pub(crate) struct HandOver {
    pub job: Arc<Job>,
    pub note: Option<Vec<u8>>,
    /// By the real clock.
    pub started: Nanos,
    pub stage: HandOverStage,
}

pub(crate) enum HandOverStage {
    /// Its lane had closed, and nothing was posted.
    NotStarted,
    /// The worker keeps the slice under this serial, and reports its end.
    Moving { opening: Opening, serial: Serial, mode: Mode },
    /// The bytes have been delivered, and only the notification is unconfirmed.
    Delivered,
}

impl Slice {
    /// For a slice that cannot be started, the event that the control plane needs, if any.
    pub fn into_refusal(self) -> Option<WorkerEvent> {
        let SliceOwner::Worker(FastRequest { started, note }) = self.owner else { return None };
        let (job, stage) = (self.job, HandOverStage::NotStarted);
        Some(WorkerEvent::HandOver(HandOver { job, note, started, stage }))
    }
}

/// A slice, and the serial of the opening on which it is to be moved.
pub(crate) struct Move {
    pub on: Serial,
    pub slice: Slice,
}

impl Move {
    #[cfg(any(test, fuzzing))]
    pub fn is_fast(&self) -> bool {
        matches!(self.slice.owner, SliceOwner::Worker(_))
    }
}

pub(crate) enum Command {
    Open {
        opening: Opening,
        peer_info: Arc<PeerInfo>,
        epoch: u64,
    },
    /// The last command for an opening. Its slices end once none of their operations is in flight.
    Close(Serial),
    Move(Move),
    /// Posts no more operations of a slice.
    Halt(Serial),
    Send {
        on: Serial,
        body: Body,
        tail: Option<Payload>,
    },
    /// Sends another probe, unless the link is stuck, where that would only tie up a buffer.
    Reprobe {
        on: Serial,
        probe: Body,
    },
    SetRmaTarget {
        on: Serial,
        target: RmaTarget,
    },
    /// Asks for the link statistics of a lane on which nothing completes.
    LinkStats(Serial),

    /// Replies to a remote initiator.
    Answer {
        port: Port,
        head: Head,
        tail: Option<Payload>,
    },
    /// Lets the worker serve a remote initiator's active messages of that epoch by itself.
    Admit {
        initiator: u64,
        epoch: u64,
    },
    /// Undoes `Admit`, and closes the ports.
    Evict {
        initiator: u64,
        ports: Vec<Port>,
    },
    Expose(Arc<LocalRegion>),
    Unexpose(u64),
    /// Changes the rkeys of the worker's rail at this index.
    ChangeKeys(usize),
}

impl Command {
    /// Whether the command can wait until the worker wakes for another reason.
    pub fn can_wait(&self) -> bool {
        matches!(self, Self::Expose(_) | Self::Unexpose(_))
    }
}

/// Why some of a slice was not delivered, where that is more than a link's failure.
pub(crate) enum SliceError {
    /// The network rejected an operation, as it does for a bad rkey and for a dead peer alike.
    Rejected(String),
    /// The peer's memory cannot be mapped, so the request falls back to the next best mode.
    Unmapped,
    Fatal(Error),
}

/// The result of a slice that has no operation in flight any more.
pub(crate) struct Ended {
    pub opening: Opening,
    pub serial: Serial,
    pub job: Arc<Job>,
    /// As for [`WorkerEvent::Progress`].
    pub counters: Counters,
    pub undone: Vec<Range<u64>>,
    /// One of the slice's operations failed or was cut off.
    pub has_failed: bool,
    /// An operation was cut off while the NIC owned it, so the NIC may still retry it.
    pub has_abandoned_ops: bool,
    /// The request's notification went with its bytes, and has arrived.
    pub is_notified: bool,
    pub error_kind: Option<Box<SliceError>>,
}

pub(crate) enum WorkerEvent {
    /// The lane is making progress. The counters are those since its last report.
    Progress {
        opening: Opening,
        counters: Counters,
    },
    LinkStats {
        opening: Opening,
        link_stats: LinkStats,
    },
    /// A retry has delivered something.
    Moved {
        peer: u64,
        request: u64,
    },
    Ended(Ended),
    HandOver(HandOver),
    /// Nothing more is posted on the lane, which has to be closed.
    Broken {
        opening: Opening,
        fault: Fault,
    },
    /// All RMA of the opening has ended. Writes sent as active messages may yet arrive.
    Closed(Opening),

    /// A message that the control plane has to handle.
    Received {
        port: Port,
        head: Head,
        tail: Vec<u8>,
    },
    /// A remote initiator's link has stalled.
    Stalled(Port),
    /// A remote initiator's link has broken, and its worker has closed it.
    Disconnected(Port),
    /// Nothing that the remote initiator had started through this worker lands any more.
    Evicted {
        initiator: u64,
    },
    /// One rail has finished `ChangeKeys`.
    KeysChanged,
}
