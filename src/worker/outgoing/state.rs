//! A worker's state as an initiator: an *endpoint* for each open lane, a *task* for each slice, and
//! an *op* for each operation in flight.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::mapped::is_brief;
use super::tasks::TaskId;
use crate::plan::Span;
use crate::rail::Token;
use crate::request::{Ended, FastRequest, Job, Opening, Port, Serial, SliceError};
use crate::route::{Mode, PeerInfo, SizeClass};
use crate::status::Counters;
use crate::wire::{Body, Head};

slotmap::new_key_type! {
    pub(super) struct EndpointKey;
    pub(super) struct OpKey;
}

pub(super) fn key_of(token: Token) -> OpKey {
    slotmap::KeyData::from_ffi(token).into()
}

/// One of an endpoint's queues.
#[derive(Clone, Copy)]
pub(super) struct TurnKey {
    pub endpoint: EndpointKey,
    pub queue: usize,
}

/// The tasks of one size class that all use RMA or all use active messages, or the mapped ones that
/// are all brief or all not. Each queue has its own window.
#[derive(Default)]
pub(super) struct TaskQueue {
    /// Some of these tasks may have ended.
    pub tasks: VecDeque<TaskId>,
    /// The bytes and the operations in flight.
    pub bytes: u64,
    pub ops: usize,
    pub is_scheduled: bool,
}

pub(super) struct Endpoint {
    pub opening: Opening,
    pub peer_info: Arc<PeerInfo>,
    pub epoch: u64,
    /// `None` if the link never opened, and once it is closed.
    pub port: Option<Port>,
    pub queues: [TaskQueue; 8],
    pub tasks: usize,
    /// How many operations are in each stage.
    pub in_stage: [usize; 3],
    /// The counts since the last report.
    pub counters: Counters,
    /// The endpoint has broken or been closed, and posts nothing more.
    pub is_stopped: bool,
    /// The endpoint has been closed, and has yet to report `Closed`.
    pub is_closing: bool,
    pub is_closed: bool,
    pub is_reporting: bool,
    /// A mapped task has waited for our own side since the last report.
    pub is_preparing: bool,
    /// How many more messages bypass the bounce pools.
    pub skips_bounce_pools: u8,
    /// How often the target has been suspended, as far as its replies have shown.
    pub poll_gaps: u32,
}

impl Endpoint {
    pub fn new(opening: Opening, peer_info: Arc<PeerInfo>, epoch: u64, port: Option<Port>) -> Self {
        let (queues, tasks, in_stage, counters) = Default::default();
        let [is_stopped, is_closed, is_reporting, is_closing] = [false; 4];
        Self {
            opening,
            peer_info,
            epoch,
            port,
            queues,
            tasks,
            in_stage,
            counters,
            is_stopped,
            is_closing,
            is_closed,
            is_reporting,
            is_preparing: false,
            skips_bounce_pools: 0,
            poll_gaps: 0,
        }
    }

    /// Puts the endpoint, whose key is `key`, on the list of those that report their progress.
    pub fn start_reporting(&mut self, key: EndpointKey, reporting: &mut Vec<EndpointKey>) {
        if !std::mem::replace(&mut self.is_reporting, true) {
            reporting.push(key);
        }
    }

    pub fn head(&self, sender: u64, body: Body) -> Head {
        Head { secret: self.peer_info.metadata.secret, sender, epoch: self.epoch, body }
    }

    pub fn is_answered_by(&self, head: &Head) -> bool {
        (head.secret, head.sender, head.epoch)
            == (self.peer_info.metadata.secret, self.opening.peer, self.epoch)
    }
}

/// The part of a slice that has yet to be posted.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    pub leg: usize,
    /// What is left of that leg. Empty only at the end of the slice.
    pub span: Span,
    /// The slice's end, as an offset in the job's bytes.
    end: u64,
}

impl Cursor {
    #[inline]
    fn new(job: &Job, Range { start, end }: Range<u64>) -> Self {
        let number = job.leg_at(start);
        let leg = &job.legs[number];
        Self {
            leg: number,
            span: leg.group.span(start - leg.start..leg.group.bytes.min(end - leg.start)),
            end,
        }
    }

    /// Records that only `rest` is left of the span, and moves to the next leg if that is empty.
    #[inline]
    pub fn advance(&mut self, job: &Job, rest: Span) {
        self.span = rest;
        if self.is_at_end() {
            let reached = job.legs[self.leg].start + rest.end;
            if reached < self.end {
                *self = Self::new(job, reached..self.end);
            }
        }
    }

    /// The range of the job's bytes that has yet to be posted.
    pub fn rest(&self, job: &Job) -> Range<u64> {
        job.legs[self.leg].start + self.span.start..self.end
    }

    /// All before `offset` of the job's bytes has been posted.
    pub fn skip_to(&mut self, job: &Job, offset: u64) {
        if offset < self.end {
            *self = Self::new(job, offset..self.end);
        } else {
            self.span.start = self.span.end;
        }
    }

    #[inline]
    pub fn is_at_end(&self) -> bool {
        self.span.bytes() == 0
    }
}

/// A worker's state for one slice: what is left to post, the operations in flight, and the result.
pub(super) struct Task {
    /// The control plane's name for it, or zero on the fast path.
    pub serial: Serial,
    pub job: Arc<Job>,
    /// Present while the worker, and not the control plane, has the request.
    pub fast: Option<FastRequest>,
    pub is_notified: bool,
    pub turn: TurnKey,
    pub mode: Mode,
    pub cursor: Cursor,
    pub ops: usize,
    pub undone: Vec<Range<u64>>,
    pub error_kind: Option<Box<SliceError>>,
    pub is_retry: bool,
    pub has_failed: bool,
    pub has_abandoned_ops: bool,
    /// The task's request has failed or been cancelled.
    pub is_halted: bool,
    /// The target has asked for the ending operation to be repeated, which counts as no retry.
    pub repeats: bool,
}

impl Task {
    #[inline]
    pub fn new(job: Arc<Job>, bytes: Range<u64>, mode: Mode, endpoint: EndpointKey) -> Self {
        let cursor = Cursor::new(&job, bytes);
        let queue = match mode {
            Mode::Mapped => 6 + usize::from(is_brief(&job)),
            _ => 2 * job.size_class as usize + usize::from(mode.uses_messages()),
        };
        let turn = TurnKey { endpoint, queue };
        let (ops, undone, error_kind, has_failed, has_abandoned_ops, is_halted) =
            Default::default();
        Self {
            serial: 0,
            job,
            fast: None,
            is_notified: false,
            turn,
            mode,
            cursor,
            ops,
            undone,
            error_kind,
            is_retry: false,
            has_failed,
            has_abandoned_ops,
            is_halted,
            repeats: false,
        }
    }

    /// Whether the task keeps its worker busy for long.
    pub fn is_bulk(&self) -> bool {
        self.job.size_class != SizeClass::Small && self.mode != Mode::Mapped
    }

    pub fn drop_rest(&mut self) {
        if !self.cursor.is_at_end() {
            self.undone.push(self.cursor.rest(&self.job));
            self.cursor.span.start = self.cursor.span.end;
        }
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.ops == 0 && self.cursor.is_at_end()
    }

    pub fn into_report(self, endpoint: &mut Endpoint) -> Ended {
        let Self {
            serial,
            job,
            is_notified,
            mut undone,
            error_kind,
            has_failed,
            has_abandoned_ops,
            ..
        } = self;
        undone.sort_unstable_by_key(|range| range.start);
        undone
            .dedup_by(|next, last| (last.end == next.start).then(|| last.end = next.end).is_some());
        let counters = std::mem::take(&mut endpoint.counters);
        Ended {
            opening: endpoint.opening,
            serial,
            job,
            is_notified,
            counters,
            undone,
            has_failed,
            has_abandoned_ops,
            error_kind,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// Waits for the rail's completion.
    Rma,
    /// Waits for a GPU's copy.
    Copying,
    /// Waits for the peer's reply, which may never come.
    AwaitingReply,
}

#[derive(Clone, Copy)]
pub(super) struct Op {
    pub task: TaskId,
    pub turn: TurnKey,
    pub leg: usize,
    pub span: Span,
    pub stage: Stage,
}
