//! One posting of a job, and the operations that it has in flight.

use std::sync::Arc;
use std::time::Instant;

use crate::error::Error;
use crate::plan::Span;
use crate::protocol::job::Job;

slotmap::new_key_type! {
    pub(super) struct RunKey;
    pub(in crate::protocol) struct OperationKey;
}

pub(super) struct Run {
    pub job: Arc<Job>,
    pub note: Option<Vec<u8>>,
    pub started: Instant,
    /// What is left of the leg in hand, and the spans that have to go again.
    rest: Span,
    replay: Vec<Span>,
    pub in_flight: usize,
    pub queued: bool,
    /// The error with which it ends once nothing is in flight, and since when that is awaited.
    pub failure: Option<(Error, Instant)>,
    /// Why an operation was rejected. That counts against the run only if the peer proves alive.
    pub rejection: Option<String>,
    /// Its last operation failed.
    pub is_failing: bool,
    /// It last stopped for want of a lane or a lease.
    pub is_waiting: bool,
    /// The watchdog sets it.
    pub stuck_since: Option<Instant>,
}

impl Run {
    pub fn new(job: Arc<Job>, note: Option<Vec<u8>>, now: Instant) -> Self {
        Self {
            rest: Span::whole(0, job.legs.first().map_or(0, |leg| leg.group.bytes)),
            job,
            note,
            started: now,
            replay: Vec::new(),
            in_flight: 0,
            queued: false,
            failure: None,
            rejection: None,
            is_failing: false,
            is_waiting: false,
            stuck_since: None,
        }
    }

    /// What is to be posted next.
    #[inline]
    pub fn peek(&self) -> Option<Span> {
        self.replay
            .last()
            .copied()
            .or(Some(self.rest).filter(|rest| rest.bytes > 0))
            .filter(|_| self.failure.is_none())
    }

    /// Records that, of what `peek` gave, only `rest` is left.
    #[inline]
    pub fn advance(&mut self, rest: Span) {
        self.in_flight += 1;
        if self.replay.pop().is_some() {
            self.replay.extend(Some(rest).filter(|rest| rest.bytes > 0));
            return;
        }
        let next = rest.group as usize + 1;
        self.rest = match self.job.legs.get(next) {
            Some(leg) if rest.bytes == 0 => Span::whole(next, leg.group.bytes),
            _ => rest,
        };
    }

    pub fn replay(&mut self, span: Span) {
        self.replay.push(span);
        self.is_failing = true;
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// The rail will report it.
    Rma,
    /// The GPU will.
    Copying,
    /// The peer may.
    Relayed,
}

#[derive(Clone, Copy)]
pub(super) struct Operation {
    pub run: RunKey,
    pub span: Span,
    pub epoch: u64,
    pub lane: usize,
    pub stage: Stage,
}
