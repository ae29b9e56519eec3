//! All that the control plane and the workers say to each other. Each side's words arrive in order.

use std::ops::Range;
use std::sync::Arc;

use crate::error::Error;
use crate::rail::{Fault, LinkId, LinkStats};
use crate::route::{Job, LocalRegion, Mode, PeerInfo};
use crate::status::Counters;
use crate::wire::{Body, Head, RmaTarget};

/// A link, with its rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Port {
    pub worker: usize,
    /// The rail's place among that worker's.
    pub place: usize,
    pub link: LinkId,
}

/// Names one opening of a lane, or one slice. It is never used again, and never zero.
pub(crate) type Serial = u64;

/// A lane, from when it is opened until it is closed.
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

/// Some bytes of a job, all of one stretch. The job's local regions stay until it has ended.
pub(crate) struct Slice {
    pub serial: Serial,
    pub request: u64,
    pub job: Arc<Job>,
    pub bytes: Range<u64>,
    pub mode: Mode,
    /// Its run has had a failure. It goes first, and its first success is reported.
    pub is_retry: bool,
}

pub(crate) enum Command {
    Open {
        opening: Opening,
        peer_info: Arc<PeerInfo>,
        epoch: u64,
    },
    /// The last word on an opening. Its slices end as soon as nothing of them moves.
    Close(Serial),
    Move {
        on: Serial,
        slice: Slice,
    },
    /// Starts no more of a slice.
    Halt(Serial),
    Send {
        on: Serial,
        body: Body,
        tail: Option<Payload>,
    },
    /// Probes again, unless the link is stuck, where that would only tie up a buffer.
    Remind {
        on: Serial,
        probe: Body,
    },
    SetRmaTarget {
        on: Serial,
        target: RmaTarget,
    },
    /// Asks the network about a lane on which nothing completes.
    LinkStats(Serial),

    /// Replies to a remote initiator.
    Answer {
        port: Port,
        head: Head,
        tail: Option<Payload>,
    },
    /// Copies for a remote initiator, in that epoch, without asking.
    Admit {
        initiator: u64,
        epoch: u64,
    },
    /// Ends that, and closes the ports.
    Evict {
        initiator: u64,
        ports: Vec<Port>,
    },
    Expose(Arc<LocalRegion>),
    Hide(u64),
    /// For the rail at this place.
    ChangeKeys(usize),
}

impl Command {
    /// Whether it can wait until the worker wakes for another reason.
    pub fn can_wait(&self) -> bool {
        matches!(self, Self::Expose(_) | Self::Hide(_))
    }
}

/// Why some of a slice was not delivered, where that is more than a link's failure.
pub(crate) enum SliceError {
    /// The network turned an operation away, as it does for a bad key and for a dead peer alike.
    Rejected(String),
    /// The peer's memory is not mapped, so its run goes the next best way.
    Unmapped,
    Fatal(Error),
}

/// A slice that moves nothing any more.
pub(crate) struct Ended {
    pub opening: Opening,
    pub serial: Serial,
    pub request: u64,
    /// As for [`WorkerEvent::Progress`].
    pub counters: Counters,
    pub undone: Vec<Range<u64>>,
    /// One of its operations failed or was cut off.
    pub has_failed: bool,
    /// One of its operations was cut off while the NIC had it in hand.
    pub has_strays: bool,
    pub error_kind: Option<Box<SliceError>>,
}

pub(crate) enum WorkerEvent {
    /// The lane is getting on. The counters are those since its last report.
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
    /// Nothing more is posted on the lane, which has to be closed.
    Broken {
        opening: Opening,
        fault: Fault,
    },
    /// All of its RMA has ended. Writes that were on their way in messages may yet arrive.
    Closed(Opening),

    /// A message that the worker cannot deal with alone.
    Received {
        port: Port,
        head: Head,
        tail: Vec<u8>,
    },
    /// A remote initiator's link has stalled.
    Left(Port),
    /// A remote initiator's link has broken, and its worker has closed it.
    Disconnected(Port),
    /// Nothing that the remote initiator had started through this worker lands any more.
    Evicted {
        initiator: u64,
    },
    /// One rail has done so.
    KeysChanged,
}
