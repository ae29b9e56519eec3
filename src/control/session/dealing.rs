//! Hands the workers what can go now: slices of the requests, and the notifications.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::requests::{Dealt, RequestKey};
use super::{Context, Session};
use crate::control::outbox::Outbox;
use crate::error::Error;
use crate::rail::Role;
use crate::request::{Command, EXPRESS_LOAD, Job, Move, Slice, SliceOwner};
use crate::route::{Mode, SizeClass, Stretch};
use crate::sys::bits;
use crate::wire::{Body, HEAD_BYTES};

/// Workers that move bytes themselves differ in speed. So each takes its share in this many parts
/// or more, the later ones smaller, and they finish together.
const PARTS_OF_A_SHARE: u64 = 4;

/// How much of `rest` one of `width` lanes gets next.
fn slice_bytes(job: &Job, stretch: Stretch, rest: &Range<u64>, width: u64) -> u64 {
    let rail = job.peer.rail_on(stretch.route);
    let share = match rail.role {
        _ if stretch.mode == Mode::Mapped => return rail.tuning.launch_bytes as u64,
        Role::Hardware => job.bytes.div_ceil(width),
        // A waiting caller may help to copy, so such a job is split even for one lane.
        _ if width == 1 && !job.is_cpu_copy => u64::MAX,
        _ => (rest.end - rest.start) / (width * PARTS_OF_A_SHARE),
    };
    share.clamp(rail.tuning.stripe_bytes as u64, rail.tuning.slice_bytes as u64)
}

impl Session {
    pub fn drive(&mut self, context: &mut Context) {
        while let Some(key) = self.requests.next_ready() {
            self.deal(key, context);
        }
        // Requests on the fast path may still use any lease.
        let may_release = !self.state.routes.is_draining();
        if !self.leases.revoked.is_empty() && may_release {
            self.release_drained_regions(&mut context.outbox);
            self.withdraw_routes(context);
        }
        if !self.notes.is_empty() {
            self.send_notes(context);
        }
        if (self.handles == 0 || context.is_closing) && self.requests.all.is_empty() && may_release
        {
            self.release_all(&mut context.outbox);
        }
        self.open_wanted_lanes(context);
        self.publish_routes(context);
    }

    /// The lanes that suit a job's size, given the session's backlog.
    fn tier(&self, job: &Job, stretch: Stretch) -> u64 {
        let (express, tuning) =
            (self.peer_info.express, &self.peer_info.rail_on(stretch.route).tuning);
        let load = || bits::members(express).map(|lane| self.lanes.states[lane].bytes).sum::<u64>();
        // The job counts twice, so that larger small transfers leave room for the smallest.
        if job.size_class == SizeClass::Small
            && express & stretch.route.allowed != 0
            && load() + 2 * job.bytes <= (EXPRESS_LOAD + 1) * tuning.small_bytes as u64
        {
            return express;
        }
        let backlog = u64::try_from(self.requests.backlog).unwrap_or(u64::MAX);
        self.peer_info.tier(backlog / tuning.stripe_bytes as u64)
    }

    /// Gives each suitable lane up to two slices of a request, so that its worker never waits for us.
    fn deal(&mut self, key: RequestKey, context: &mut Context) {
        while let Some((request, (rest, stretch))) =
            self.requests.all.get(key).and_then(|request| Some((request, request.peek()?)))
        {
            let chosen = self.lanes.choose(stretch.route, self.tier(&request.job, stretch));
            let usable = chosen & self.lanes.up();
            let request = &mut self.requests.all[key];
            let is_covered = match (request.rejection.take_if(|_| usable != 0), stretch.mode) {
                (Some(reason), _) => Err(reason),
                (None, Mode::Direct { leased: true }) => self
                    .leases
                    .cover(&request.job, &mut request.leases)
                    .map_err(|it| it.to_string()),
                (None, _) => Ok(true),
            };
            let lacks_lease = match is_covered {
                Ok(is_covered) => !is_covered,
                Err(reason) => {
                    let error = Error::Refused { peer: self.peer_info.name(), reason };
                    return self.fail(key, error, context);
                }
            };
            let holds_leases = !lacks_lease && stretch.mode == Mode::Direct { leased: true };
            if holds_leases && request.job.fast_route.is_some() {
                let (job, generation) = (&request.job, self.state.routes.generation());
                job.remotes
                    .iter()
                    .for_each(|region| region.publish_lease(job.operation, generation));
            }
            if let Some(lane) = lacks_lease.then(|| self.lanes.choose_control()).flatten() {
                let (regions, number) = self.leases.ask(&request.job, &mut request.leases);
                let body = |region| Body::Lease { region, number };
                self.lanes.send_list(lane, body, &regions, &mut context.outbox);
            }
            request.is_blocked = usable == 0 || lacks_lease;
            let free = if request.is_blocked { 0 } else { usable & !request.lanes_in_use().1 };
            let Some(lane) = bits::members(free).min_by_key(|&lane| self.lanes.states[lane].bytes)
            else {
                return self.requests.wait(key);
            };
            let size = slice_bytes(&request.job, stretch, &rest, chosen.count_ones().into());
            let bytes = request.job.first_slice(rest, size);
            self.hand_out(key, lane, bytes, stretch.mode, &mut context.outbox);
        }
    }

    fn hand_out(
        &mut self,
        key: RequestKey,
        lane: usize,
        bytes: Range<u64>,
        mode: Mode,
        out: &mut Outbox,
    ) {
        let (request, serial, on) =
            (&mut self.requests.all[key], out.next_serial(), self.lanes.states[lane].opening);
        let dealt = Dealt::new(serial, lane, on, bytes.end - bytes.start, mode);
        request.advance(bytes.end);
        request.dealt.push(dealt);
        self.lanes.load(dealt);
        let (job, worker) = (request.job.clone(), self.peer_info.rail(lane).worker);
        job.workers.store(job.workers.load(Relaxed) | 1 << worker, Relaxed);
        let owner = SliceOwner::Control { serial, is_retry: request.is_failing };
        let slice = Slice { job, bytes, mode, owner };
        out.command(worker, Command::Move(Move { on, slice }));
    }

    /// Puts one slice of a job that the CPU copies on an express lane, unless that has work already.
    pub fn lend(&mut self, job: &Job, context: &mut Context) {
        let Some(key) = self.requests.key_of(job).filter(|_| job.is_cpu_copy) else { return };
        let request = &self.requests.all[key];
        let Some((rest, stretch)) = request.peek().filter(|_| !request.is_failing) else {
            return;
        };
        let express = self.peer_info.express;
        let usable = self.lanes.choose(stretch.route, express) & express & self.lanes.up();
        if let Some(lane) = bits::members(usable).find(|&lane| self.lanes.states[lane].slices == 0)
        {
            // One operation, so that the caller is soon back and small transfers hardly wait.
            let longest = self.peer_info.rail(lane).tuning.operation_bytes as u64;
            let bytes =
                job.first_slice(rest.clone(), slice_bytes(job, stretch, &rest, 1).min(longest));
            self.hand_out(key, lane, bytes, stretch.mode, &mut context.outbox);
        }
    }

    fn release_drained_regions(&mut self, out: &mut Outbox) {
        let Some(lane) = self.lanes.choose_control() else { return };
        let jobs =
            self.requests.all.values().map(|request| (&*request.job, !request.dealt.is_empty()));
        let (regions, number) = self.leases.release(jobs);
        self.lanes.send_list(lane, |region| Body::Release { region, number }, &regions, out);
    }

    /// Returns all leases before we go away, which spares the peer a change of rkeys when it
    /// deregisters.
    fn release_all(&mut self, out: &mut Outbox) {
        if let Some(lane) =
            self.lanes.control.filter(|&it| self.peer_info.rail(it).profile.changes_keys)
        {
            let (regions, number) = self.leases.release_all();
            self.lanes.send_list(lane, |region| Body::Release { region, number }, &regions, out);
        }
    }

    fn send_notes(&mut self, context: &mut Context) {
        let now = context.clock.now;
        if let Some(lane) = self.lanes.choose_control() {
            let max_bytes = self.peer_info.lanes[lane].message_bytes - HEAD_BYTES;
            while let Some((fragment, payload)) = self.notes.next_fragment(max_bytes, now) {
                self.lanes.send(lane, Body::Note(fragment), Some(payload), &mut context.outbox);
            }
        }
    }
}
