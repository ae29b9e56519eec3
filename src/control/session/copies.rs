//! Writes that were cut off while the target's GPU may have had their bytes to copy.
//!
//! Such a copy cannot be stopped. The target answers a probe of the new epoch only once the copy
//! has ended, and replies `Busy` meanwhile. A failed transfer does not end while those replies keep
//! coming.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::requests::Request;
use super::{Context, Session};
use crate::error::Error;
use crate::plan::Operation;
use crate::request::Command;
use crate::sys::bits;
use crate::wire::RegionKind;

/// How long a target has for its first reply, and how often it is probed again.
const PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// After `Busy`, a target may be silent for as long as it had been busy, clamped to this range.
const TIME_LIMIT: RangeInclusive<Duration> = Duration::from_millis(300)..=Duration::from_secs(5);

pub(super) const GPU_IS_STUCK: &str = "its GPU finishes no copy; see what it runs";

#[derive(Clone, Copy)]
pub(super) struct Copies {
    /// A target that is silent until then is suspended or gone, and its GPU has long been done.
    until: Instant,
    /// Since when the target is busy, and when to probe it next.
    busy: Option<(Instant, Instant)>,
}

impl Request {
    pub(super) fn writes_to_gpu(&self) -> bool {
        self.job.operation == Operation::Write
            && self.job.remotes.iter().any(|it| matches!(it.kind, RegionKind::Gpu { .. }))
    }
}

impl Session {
    pub(super) fn on_write_cut_off(&mut self, now: Instant) {
        let until = now + PROBE_INTERVAL;
        let copies = self.copies.get_or_insert(Copies { until, busy: None });
        copies.until = copies.until.max(until);
    }

    pub(super) fn on_busy(&mut self, context: &Context) {
        let Some(copies) = &mut self.copies else { return };
        let now = context.clock.now;
        let (since, _) = *copies.busy.get_or_insert((now, now + PROBE_INTERVAL));
        copies.until = now + (now - since).clamp(*TIME_LIMIT.start(), *TIME_LIMIT.end());
        // The lanes are not at fault.
        for lane in bits::members(self.lanes.probing()) {
            self.lanes.states[lane].quiet_since = None;
        }
    }

    pub(super) fn is_target_busy(&self) -> bool {
        self.copies.is_some_and(|copies| copies.busy.is_some())
    }

    /// Corrects the reason of the requests that timed out before the target replied `Busy`.
    fn report_stuck_gpu(&mut self) {
        for request in self.requests.all.values_mut().filter(|request| request.has_copies) {
            if let Some((Error::Stalled { reason, .. }, _)) = &mut request.failure {
                *reason = GPU_IS_STUCK.into();
            }
        }
    }

    /// The target has answered a probe, so none of its copies runs any more.
    pub(super) fn forget_copies(&mut self, context: &mut Context) {
        if self.copies.take().is_some() {
            self.stop_waiting_for_copies(|_| true, context);
        }
    }

    pub(super) fn watch_copies(&mut self, context: &mut Context) {
        let (Some(copies), now) = (&mut self.copies, context.clock.now) else { return };
        if now >= copies.until {
            copies.busy = None;
            return self.stop_waiting_for_copies(|request| request.failure.is_some(), context);
        }
        if let Some((_, due)) = copies.busy.as_mut().filter(|(_, due)| now >= *due) {
            *due = now + PROBE_INTERVAL;
            self.report_stuck_gpu();
            if let Some(lane) = bits::members(self.lanes.opened()).next() {
                let (on, body) = (self.lanes.states[lane].opening, self.probe(lane));
                self.lanes.command(
                    lane,
                    Command::Send { on, body, tail: None },
                    &mut context.outbox,
                );
            }
        }
        // Choosing a control lane opens and probes one if none is up.
        self.lanes.choose_control();
    }

    fn stop_waiting_for_copies(&mut self, test: impl Fn(&Request) -> bool, context: &mut Context) {
        let requests = self.requests.all.iter_mut().filter(|(_, request)| test(request));
        let waiting = requests
            .filter_map(|(key, request)| std::mem::take(&mut request.has_copies).then_some(key));
        let keys: Vec<_> = waiting.collect();
        keys.into_iter().for_each(|key| self.settle(key, context));
    }
}
