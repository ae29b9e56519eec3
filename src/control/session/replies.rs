//! What the workers and the peer report.

use rustc_hash::FxHashSet;
use slotmap::KeyData;

use super::recovery::RELOAD;
use super::{Office, Session};
use crate::bits;
use crate::counters::Counters;
use crate::error::Error;
use crate::mail::{Command, Ended, Opening, Setback};
use crate::route::Job;
use crate::wire::{self, Generation, Head, Position, Refusal, Reply, RmaTarget};

impl Session {
    #[inline]
    pub fn on_progress(&mut self, opening: Opening, counters: &Counters, office: &mut Office) {
        self.count(opening.lane, counters, office);
        self.vigil.on_progress();
        if self.lanes.is_current(opening) {
            self.lanes.progressed(opening.lane);
            if self.lanes.states[opening.lane].losses.are_pending() && counters.operations > 0 {
                self.on_recovered(opening.lane, office.clock.now);
            }
        }
        let (since, now) = (&mut self.lanes.states[opening.lane].waiting_since, office.clock.now);
        *since = (counters.operations == 0).then(|| since.unwrap_or(now));
        if since.take_if(|since| now - *since >= office.clock.timeout).is_some() {
            self.runs
                .all
                .values()
                .filter(|run| !run.is_held())
                .for_each(|run| run.job.mark_stuck());
        }
    }

    #[inline]
    pub(super) fn count(&mut self, lane: usize, counters: &Counters, office: &mut Office) {
        self.counters.add(counters);
        office.counters[self.contact.lanes[lane].local].add(counters);
    }

    pub fn on_moved(&mut self, run: u64) {
        if let Some(run) = self.runs.all.get_mut(KeyData::from_ffi(run).into()) {
            (run.is_failing, run.stuck_since) = (false, None);
        }
    }

    pub fn on_ended(&mut self, ended: Ended, office: &mut Office) {
        let Ended { opening, serial, run, counters, undone, has_failed, has_strays, setback } =
            ended;
        let has_strays = has_strays && self.on_abandoned(opening.lane, office);
        self.lanes.states[opening.lane].waiting_since = None;
        match counters.operations {
            0 => self.count(opening.lane, &counters, office),
            _ => self.on_progress(opening, &counters, office),
        }
        let key = KeyData::from_ffi(run).into();
        let Some(run) = self.runs.all.get_mut(key) else { return };
        let Some(place) = run.dealt.iter().position(|dealt| dealt.serial == serial) else { return };
        let dealt = run.dealt.swap_remove(place);
        let is_cut_off = !undone.is_empty() && !self.lanes.is_current(opening);
        let has_copies = is_cut_off && dealt.is_relayed && run.writes_to_gpu();
        self.lanes.unload(dealt);
        if undone.is_empty() {
            (run.is_failing, run.stuck_since) = (false, None);
        }
        run.is_failing |= has_failed;
        run.has_strays |= has_strays;
        run.has_copies |= has_copies;
        run.replay.extend(undone.into_iter().rev());
        match setback.map(|setback| *setback) {
            Some(Setback::Rejected(reason)) => run.rejection = Some(reason),
            Some(Setback::Unmapped) => run.is_unmapped = true,
            Some(Setback::Fatal(error)) => self.fail(key, error, office),
            None => {}
        }
        if has_copies {
            self.on_write_cut_off(office.clock.now);
        }
        self.runs.ready.push_back(key);
        self.settle(key, office);
    }

    pub fn on_reply(&mut self, head: &Head, reply: Reply, tail: &[u8], office: &mut Office) {
        if head.secret != self.contact.metadata.secret {
            return;
        }
        if head.epoch != self.lanes.epoch {
            // A peer that leaves on our notification breaks the other lanes as it confirms it.
            if let Reply::Receipt(receipt) = reply {
                self.notes.confirm(Position { offset: 0, ..receipt.next });
            }
            return;
        }
        self.vigil.on_reply();
        match reply {
            Reply::Answer { lane, generation, target } => {
                self.on_answer(lane.into(), generation, target, office)
            }
            Reply::Grant { region, number, is_read_only } => {
                wire::read_regions(region, tail)
                    .for_each(|id| self.leases.on_grant(id, number, is_read_only));
                self.runs.have_news = true;
                self.control_progressed();
            }
            Reply::Revoke { region } => {
                let gone: FxHashSet<_> = wire::read_regions(region, tail).collect();
                gone.iter().for_each(|&id| self.leases.on_revoke(id));
                let reason = Refusal::NoSuchRegion.to_string();
                let error = Error::Refused { peer: self.contact.name(), reason };
                let is_hit = |job: &Job| job.remotes.iter().any(|it| gone.contains(&it.id));
                self.fail_runs(is_hit, &error, office);
                self.control_progressed();
            }
            Reply::Receipt(receipt) => {
                let full = || Error::NotificationsFull(self.contact.name());
                self.notes.on_receipt(receipt, office.clock.now, full);
                // On a connection, a request for a lease waits behind the notifications.
                if self.leases.asked > 0
                    && let Some(lane) = self.lanes.control
                    && self.contact.lanes[lane].way.is_some()
                {
                    self.excuse_wait(lane, office.clock.now, |run| run.is_blocked);
                }
                self.control_progressed();
            }
            Reply::Busy => self.on_busy(office),
            Reply::Stale => self.reset(office),
            Reply::Stranger => {
                self.lose(format!("another process has taken its address; {RELOAD}"), office);
                self.forget_abandoned(office);
            }
            Reply::Relayed { .. }
            | Reply::Gathered { .. }
            | Reply::Fetched { .. }
            | Reply::Repeat { .. } => {}
        }
    }

    fn on_answer(
        &mut self,
        lane: usize,
        generation: Generation,
        target: Option<RmaTarget>,
        office: &mut Office,
    ) {
        self.refusals.on_answer(office.clock.now);
        self.on_path_heard(lane, office.clock.now);
        self.forget_copies(office);
        if !bits::has(self.lanes.open & !self.lanes.up, lane) {
            return;
        }
        if generation != self.generation {
            // The lanes that are up have the old keys.
            if self.lanes.up != 0 {
                return self.reset(office);
            }
            self.generation = generation;
            self.runs.all.values_mut().for_each(|run| run.rejection = None);
            self.forget_abandoned(office);
        }
        if let Some(target) = target {
            let command = Command::SetRmaTarget { on: self.lanes.states[lane].opening, target };
            self.lanes.command(lane, command, &mut office.outbox);
        }
        self.on_lane_up(lane, office);
    }

    fn control_progressed(&mut self) {
        // A lane that also carries data is judged by that, or receipts could hide its stall.
        if let Some(lane) = self.lanes.control.filter(|&lane| self.lanes.states[lane].slices == 0) {
            self.lanes.progressed(lane);
        }
    }
}
