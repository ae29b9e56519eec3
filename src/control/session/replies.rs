//! What the workers and the peer report.

use rustc_hash::FxHashSet;
use slotmap::KeyData;

use super::recovery::RELOAD;
use super::{Context, Session};
use crate::error::Error;
use crate::request::{Command, Ended, Job, Opening, SliceError};
use crate::status::Counters;
use crate::wire::{self, Generation, Head, Position, Refusal, Reply, RmaTarget};

impl Session {
    #[inline]
    pub fn on_progress(&mut self, opening: Opening, counters: &Counters, context: &mut Context) {
        self.count(opening.lane, counters);
        self.liveness.on_progress();
        if self.lanes.is_current(opening) {
            self.lanes.progressed(opening.lane);
            if self.lanes.states[opening.lane].losses.are_pending() && counters.operations > 0 {
                self.on_recovered(opening.lane, context.clock.now);
            }
        }
        let (since, now) = (&mut self.lanes.states[opening.lane].waiting_since, context.clock.now);
        *since = (counters.operations == 0).then(|| since.unwrap_or(now));
        if since.take_if(|since| now - *since >= context.clock.timeout).is_some() {
            self.requests
                .all
                .values()
                .filter(|request| !request.is_held())
                .for_each(|request| request.job.mark_stuck());
        }
    }

    #[inline]
    pub(super) fn count(&self, lane: usize, counters: &Counters) {
        self.state.totals().count(lane, counters);
    }

    pub fn on_moved(&mut self, request: u64) {
        if let Some(request) = self.requests.all.get_mut(KeyData::from_ffi(request).into()) {
            (request.is_failing, request.stuck_since) = (false, None);
        }
    }

    pub fn on_ended(&mut self, ended: Ended, context: &mut Context) {
        let Ended {
            opening,
            serial,
            job,
            is_notified,
            counters,
            undone,
            has_failed,
            has_abandoned_ops,
            error_kind,
        } = ended;
        let has_abandoned_ops = has_abandoned_ops && self.on_abandoned(opening.lane, context);
        self.lanes.states[opening.lane].waiting_since = None;
        match counters.operations {
            0 => self.count(opening.lane, &counters),
            _ => self.on_progress(opening, &counters, context),
        }
        let Some(key) = self.requests.key_of(&job) else { return };
        drop(job);
        let request = &mut self.requests.all[key];
        let Some(place) = request.dealt.iter().position(|dealt| dealt.serial == serial) else {
            return;
        };
        let dealt = request.dealt.swap_remove(place);
        let is_cut_off = !undone.is_empty() && !self.lanes.is_current(opening);
        let has_copies = is_cut_off && dealt.uses_messages && request.writes_to_gpu();
        self.lanes.unload(dealt);
        if undone.is_empty() {
            (request.is_failing, request.stuck_since) = (false, None);
        }
        request.note.take_if(|_| is_notified);
        request.is_failing |= has_failed;
        request.has_abandoned_ops |= has_abandoned_ops;
        request.has_copies |= has_copies;
        request.replay.extend(undone.into_iter().rev());
        match error_kind.map(|error_kind| *error_kind) {
            Some(SliceError::Rejected(reason)) => request.rejection = Some(reason),
            Some(SliceError::Unmapped) => request.is_unmapped = true,
            Some(SliceError::Fatal(error)) => self.fail(key, error, context),
            None => {}
        }
        if has_copies {
            self.on_write_cut_off(context.clock.now);
        }
        self.requests.ready.push_back(key);
        self.settle(key, context);
    }

    pub fn on_reply(&mut self, head: &Head, reply: Reply, tail: &[u8], context: &mut Context) {
        if head.secret != self.peer_info.metadata.secret {
            return;
        }
        if head.epoch != self.lanes.epoch {
            // A peer that exits on our notification breaks the other lanes just as it acknowledges
            // that.
            if let Reply::Ack(ack) = reply {
                self.notes.confirm(Position { offset: 0, ..ack.next });
            }
            return;
        }
        self.liveness.on_reply();
        match reply {
            Reply::Answer { lane, generation, target } => {
                self.on_answer(lane.into(), generation, target, context)
            }
            Reply::Grant { region, number, is_read_only } => {
                wire::read_regions(region, tail)
                    .for_each(|id| self.leases.on_grant(id, number, is_read_only));
                self.requests.retry_waiting = true;
                self.control_progressed();
            }
            Reply::Revoke { region } => {
                self.withdraw_routes(context);
                let gone: FxHashSet<_> = wire::read_regions(region, tail).collect();
                gone.iter().for_each(|&id| self.leases.on_revoke(id));
                let reason = Refusal::NoSuchRegion.to_string();
                let error = Error::Refused { peer: self.peer_info.name(), reason };
                let is_hit = |job: &Job| job.remotes.iter().any(|it| gone.contains(&it.id));
                self.fail_requests(is_hit, &error, context);
                self.control_progressed();
            }
            Reply::Ack(ack) => {
                let full = || Error::NotificationsFull(self.peer_info.name());
                self.notes.on_ack(ack, context.clock.now, full);
                // On a connection, a request for a lease waits behind the notifications.
                if self.leases.asked > 0
                    && let Some(lane) = self.lanes.control
                    && self.peer_info.lanes[lane].way.is_some()
                {
                    self.discount_wait(lane, context.clock.now, |request| request.is_blocked);
                }
                self.control_progressed();
            }
            Reply::Busy => self.on_busy(context),
            Reply::Stale => self.reset(context),
            Reply::WrongSecret => {
                self.lose(format!("another process has taken its address; {RELOAD}"), context);
                self.forget_abandoned(context);
            }
            Reply::Completed { .. }
            | Reply::Gathered { .. }
            | Reply::Fetched { .. }
            | Reply::Repeat { .. }
            | Reply::WrittenAndNotified { .. }
            | Reply::Notified { .. } => {}
        }
    }

    fn on_answer(
        &mut self,
        lane: usize,
        generation: Generation,
        target: Option<RmaTarget>,
        context: &mut Context,
    ) {
        self.refusals.on_answer(context.clock.now);
        self.on_path_alive(lane, context.clock.now);
        self.forget_copies(context);
        if !self.lanes.is_probing(lane) {
            return;
        }
        if generation != self.generation {
            // The lanes that are up have the old keys.
            if self.lanes.up() != 0 {
                return self.reset(context);
            }
            self.generation = generation;
            self.requests.all.values_mut().for_each(|request| request.rejection = None);
            self.forget_abandoned(context);
        }
        if let Some(target) = target {
            let command = Command::SetRmaTarget { on: self.lanes.states[lane].opening, target };
            self.lanes.command(lane, command, &mut context.outbox);
        }
        self.on_lane_up(lane, context);
    }

    fn control_progressed(&mut self) {
        // A lane that also carries data is judged by that, or acknowledgements could hide its stall.
        if let Some(lane) = self.lanes.control.filter(|&lane| self.lanes.states[lane].slices == 0) {
            self.lanes.progressed(lane);
        }
    }
}
