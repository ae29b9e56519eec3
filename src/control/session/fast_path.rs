//! The control plane's part in the fast path: it publishes routes, and takes over the requests that
//! a worker cannot finish.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::requests::{Dealt, Request};
use super::{Context, Session};
use crate::error::Error;
use crate::request::{HandOver, HandOverStage};
use crate::sys::bits;
use crate::wire::MAX_TAGGED_NOTE_BYTES;

impl Session {
    /// Lets callers use the healthy lanes, unless something about the peer needs the control plane.
    pub(super) fn publish_routes(&mut self, context: &Context) {
        let (routes, lanes) = (&self.state.routes, &self.lanes);
        let has_room = || self.notes.has_room_for(MAX_TAGGED_NOTE_BYTES, context.clock.now);
        routes.set_takes_notes(self.notes.is_empty() && self.deferred.is_empty() && has_room());
        if self.handles > 0
            && !context.is_closing
            && self.leases.revoked.is_empty()
            && lanes.fallback_route.is_none()
        {
            routes.publish(lanes.healthy(), |lane| lanes.states[lane].opening);
        }
    }

    /// Takes back every lane and lease. Requests still use them while the routes are draining.
    pub fn withdraw_routes(&mut self, context: &mut Context) {
        // Epochs are random, so a region that two engines have loaded cannot confuse their leases.
        self.state.routes.withdraw(context.next_epoch());
    }

    /// Credits the lanes with what they have delivered unseen, so that they are not taken for dead.
    pub(super) fn note_fast_progress(&mut self) {
        let lanes = std::mem::take(&mut self.state.totals().fast_lanes);
        for lane in bits::members(lanes & self.lanes.up()) {
            self.liveness.on_progress();
            self.lanes.progressed(lane);
        }
    }

    pub fn take_over(
        &mut self,
        HandOver { job, note, started, stage }: HandOver,
        context: &mut Context,
    ) {
        job.exit_fast_path();
        let age = Duration::from(context.clock.real - started);
        let (has_note, now) = (note.is_some(), context.clock.now);
        let key = self.requests.insert(Request::new(
            job.clone(),
            note,
            now.checked_sub(age).unwrap_or(now),
        ));
        let request = &mut self.requests.all[key];
        request.fallback_route = self.lanes.fallback_route;
        let mut error =
            if context.is_closing { Some(Error::Closed) } else { job.check_is_current().err() };
        match stage {
            HandOverStage::NotStarted => {}
            HandOverStage::Moving { opening, serial, mode } => {
                let dealt = Dealt::new(serial, opening.lane, opening.serial, job.bytes, mode);
                request.advance(job.bytes);
                request.dealt.push(dealt);
                self.lanes.load(dealt);
                job.workers.store(1 << self.peer_info.rail(opening.lane).worker, Relaxed);
            }
            HandOverStage::Delivered => {
                (request.is_counted, error) = (true, None);
                request.advance(job.bytes);
            }
        }
        match error.or_else(|| super::suspension_error(age).filter(|_| has_note)) {
            Some(error) => self.fail(key, error, context),
            None => self.settle(key, context),
        }
        if job.peer.is_removed.load(Relaxed) {
            self.notes.detach(&job, Error::Cancelled(crate::request::Job::PEER_REMOVED));
        }
    }
}
