//! Transfers that the peer has refused, and that end once it is known whether the peer stays.
//!
//! A process deregisters its memory just before it exits. Its peers should then report a lost peer,
//! not a refusal.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Context, Session};
use crate::error::Error;
use crate::request::Job;

/// A peer that answers this long after a refusal is not about to end.
const GRACE: Duration = Duration::from_millis(100);
/// The refusal stands if the peer has neither answered nor gone by then.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Refusals {
    /// The refused transfers, oldest first. None has anything in flight.
    waiting: VecDeque<(Arc<Job>, Error, Instant)>,
    last_probe: Option<Instant>,
}

impl Refusals {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn push(&mut self, job: Arc<Job>, error: Error, now: Instant) {
        self.waiting.push_back((job, error, now));
    }

    pub fn on_answer(&mut self, now: Instant) {
        self.end_older_than(GRACE, now);
    }

    fn end_older_than(&mut self, age: Duration, now: Instant) {
        let count = self.waiting.partition_point(|(.., since)| now - *since >= age);
        self.waiting.drain(..count).for_each(|(job, error, _)| job.finish(Err(error)));
    }

    /// Ends the transfers that pass `test` at once, as refused.
    pub fn end(&mut self, test: impl Fn(&Job) -> bool) {
        self.waiting.retain(|(job, error, _)| {
            let ends = test(job);
            if ends {
                job.clone().finish(Err(error.clone()));
            }
            !ends
        });
    }

    pub fn on_lost(&mut self, error: &Error) {
        self.waiting.drain(..).for_each(|(job, ..)| job.finish(Err(error.clone())));
    }
}

impl Session {
    pub(super) fn watch_refusals(&mut self, context: &mut Context) {
        let now = context.clock.now;
        self.refusals.end_older_than(LONGEST_WAIT.min(context.clock.timeout), now);
        let Some(&(.., since)) = self.refusals.waiting.front() else { return };
        // This also opens a lane if there is none, which shows whether the peer still listens.
        let Some(lane) = self.lanes.choose_control() else { return };
        if now - since.max(self.refusals.last_probe.unwrap_or(since)) >= GRACE {
            self.refusals.last_probe = Some(now);
            self.lanes.send(lane, self.probe(lane), None, &mut context.outbox);
        }
    }
}
