//! The posting path: from runs and notes to the rails, within each lane's window and the turn's budget.

use std::collections::hash_map::Entry;
use std::time::Duration;

use slotmap::Key;

use super::Peer;
use super::run::{Operation, OperationKey, RunKey, Stage};
use crate::bits;
use crate::device::Extent;
use crate::error::Error;
use crate::plan::{self, Span};
use crate::protocol::contact::Mode;
use crate::protocol::io::{Io, Port};
use crate::protocol::job::{Job, Leg};
use crate::protocol::staging::{Direction, Errand, Party};
use crate::rail::{Buffer, Posted, Rma, Role, Token};
use crate::wire::{self, Body, HEAD_BYTES, MAX_ROWS, ROW_BYTES, Relay};

/// Smaller stripes cost more in operations than they gain in rails.
const MIN_STRIPE_BYTES: u64 = 128 << 10;
/// How far past runs that cannot go on we look for one that can.
const LOOKAHEAD: usize = 256;
/// How long a transfer waits for its notification to leave for a peer that confirms none unasked.
const PASSIVE_PATIENCE: Duration = Duration::from_millis(100);

/// The lanes that can take no more in this turn.
#[derive(Default)]
struct Full {
    for_rma: u64,
    for_messages: u64,
}

impl Peer {
    pub fn drive(&mut self, io: &mut Io) {
        self.post_all(io);
        if self.open_wanted_lanes(io) {
            self.post_all(io);
        }
    }

    fn post_all(&mut self, io: &mut Io) {
        let (mut full, mut index) = (Full::default(), 0);
        while let Some(&key) = self.queue.get(index).filter(|_| io.budget > 0 && index < LOOKAHEAD)
        {
            self.advance(key, &mut full, io);
            // Posting can fail a lane, and so change the queue.
            match self.runs.get_mut(key) {
                _ if self.queue.get(index) != Some(&key) => break,
                Some(run) if run.peek().is_some() => index += 1,
                run => {
                    run.into_iter().for_each(|run| run.queued = false);
                    self.queue.remove(index);
                }
            }
            if self.lanes.up != 0
                && (full.for_rma | full.for_messages).count_ones() as usize
                    == self.lanes.states.len()
            {
                break;
            }
        }
        if !self.releasing.is_empty() {
            self.release_drained_regions(io);
        }
        if !self.notes.is_empty() {
            self.send_notes(io);
        }
    }

    /// Posts as much of one run as can go now.
    fn advance(&mut self, key: RunKey, full: &mut Full, io: &mut Io) {
        let Some(job) = self.runs.get(key).map(|run| run.job.clone()) else { return };
        while let Some((run, span)) = self
            .runs
            .get_mut(key)
            .filter(|_| io.budget > 0)
            .and_then(|run| run.peek().map(|span| (run, span)))
        {
            let leg = &job.legs[span.group as usize];
            let usable = self.lanes.usable(leg.route);
            if let Some(reason) = run.rejection.take_if(|_| usable != 0) {
                return self.fail(key, Error::Refused { peer: self.contact.name(), reason }, io);
            }
            run.is_waiting = usable == 0
                || (leg.mode == Mode::Direct { leased: true }
                    && self.leases.get(&job.remote(leg).id) != Some(&true));
            if run.is_waiting {
                return self.ask_for_leases(&job, span, io);
            }
            let is_direct = matches!(leg.mode, Mode::Direct { .. });
            let full = if is_direct { &mut full.for_rma } else { &mut full.for_messages };
            let states = &self.lanes.states;
            let Some(lane) = bits::members(usable & !*full).min_by_key(|&lane| states[lane].bytes)
            else {
                return;
            };
            let posted = if is_direct {
                self.post_rma(key, &job, span, lane, usable, io)
            } else {
                self.post_relay(key, &job, span, lane, io)
            };
            *full |= u64::from(!posted) << lane;
        }
    }

    /// Asks at once for every lease that the rest of the job needs.
    fn ask_for_leases(&mut self, job: &Job, next: Span, io: &mut Io) {
        let is_leased = |leg: &&Leg| leg.mode == Mode::Direct { leased: true };
        let legs = &job.legs[next.group as usize..];
        if legs
            .first()
            .filter(is_leased)
            .is_none_or(|leg| self.leases.contains_key(&job.remote(leg).id))
        {
            return;
        }
        let Some((_, port)) = self.lanes.control(self.contact.message_lanes()) else { return };
        for region in legs.iter().filter(is_leased).map(|leg| job.remote(leg).id) {
            if let Entry::Vacant(lease) = self.leases.entry(region) {
                lease.insert(false);
                self.leases_asked += 1;
                io.tell(port, self.head(io, Body::Lease { region }));
            }
        }
    }

    #[inline]
    fn begin(&mut self, run: RunKey, span: Span, lane: usize, stage: Stage) -> OperationKey {
        self.operations.insert(Operation { run, span, epoch: self.epoch, lane, stage })
    }

    #[inline]
    fn load(&mut self, run: RunKey, span: Span, rest: Span, lane: usize) {
        let state = &mut self.lanes.states[lane];
        state.bytes += span.bytes;
        state.operations += 1;
        self.runs[run].advance(rest);
    }

    #[inline]
    fn post_rma(
        &mut self,
        run: RunKey,
        job: &Job,
        whole: Span,
        index: usize,
        usable: u64,
        io: &mut Io,
    ) -> bool {
        let (leg, lane, state) = (
            &job.legs[whole.group as usize],
            &self.contact.lanes[index],
            &self.lanes.states[index],
        );
        let Some(port) = state.port.filter(|_| state.bytes < lane.tuning.window_bytes as u64)
        else {
            return false;
        };
        let mut budget = lane.tuning.operation_bytes as u64;
        if !usable.is_power_of_two() {
            budget = budget.min(
                job.bytes
                    .div_ceil(usable.count_ones().into())
                    .next_multiple_of(4096)
                    .max(MIN_STRIPE_BYTES),
            );
        }
        let (span, _, rest) = whole.split(&leg.group.pieces, budget, 0, lane.max_pieces);
        let (local, pair) = (job.local(leg), leg.group.pair);
        let rma = Rma {
            operation: job.operation,
            group: &leg.group.pieces,
            span,
            local: local.segment(pair.local_segment).map_or(0, |segment| segment.address),
            descriptor: local.key(pair.local_segment, lane.local).descriptor,
            remote: job.remote(leg).key(pair.remote_segment, lane.remote),
        };
        let work = if lane.role == Role::Hardware { 0 } else { span.bytes };
        let key = self.begin(run, span, index, Stage::Rma);
        let token = Token { owner: self.instance(), operation: key.data().as_ffi() };
        // SAFETY: a region is not deregistered until the runs that use it have drained.
        let posted = unsafe { io.rails[port.rail].post(port.link, &rma, token) };
        if let Posted::Busy = posted {
            self.operations.remove(key);
            io.is_held_up = true;
            return false;
        }
        io.spend(work);
        self.load(run, span, rest, index);
        if let Posted::Delivered = posted {
            self.on_completed(key, Ok(()), io);
        }
        true
    }

    /// Asks the target to copy some pieces, whose bytes travel in this message or in its reply.
    fn post_relay(
        &mut self,
        run: RunKey,
        job: &Job,
        whole: Span,
        index: usize,
        io: &mut Io,
    ) -> bool {
        let (leg, tuning, state) = (
            &job.legs[whole.group as usize],
            self.contact.lanes[index].tuning,
            &self.lanes.states[index],
        );
        let Some(port) = state.port.filter(|_| state.messages < tuning.window_messages) else {
            return false;
        };
        let budget = tuning.message_bytes - HEAD_BYTES - wire::table_bytes(1);
        let (span, rows, rest) =
            whole.split(&leg.group.pieces, budget as u64, ROW_BYTES as u64, MAX_ROWS);
        let (table_bytes, is_write) =
            (wire::table_bytes(rows), job.operation == plan::Operation::Write);
        let Ok(mut buffer) =
            io.reserve(port, table_bytes + if is_write { span.bytes as usize } else { 0 })
        else {
            return false;
        };

        let key = self.begin(run, span, index, Stage::Relayed);
        self.load(run, span, rest, index);
        self.lanes.states[index].messages += 1;
        let (region, segment) = (job.remote(leg).id, leg.group.pair.remote_segment);
        let relay = Relay { operation: key.data().as_ffi(), region, segment, rows: rows as u32 };
        let head = self.head(io, if is_write { Body::Write(relay) } else { Body::Read(relay) });
        let (head_bytes, tail) = buffer.bytes_mut().split_at_mut(HEAD_BYTES);
        head_bytes.copy_from_slice(&head.encode());
        wire::write_table(
            &mut tail[..table_bytes],
            span.pieces(&leg.group.pieces).map(|piece| (piece.remote, piece.len as u32)),
        );
        if is_write {
            io.spend(span.bytes);
            self.copy(key, Direction::Gather, port, buffer, HEAD_BYTES + table_bytes, io);
        } else {
            io.spend(0);
            io.rails[port.rail].send(port.link, buffer);
        }
        true
    }

    /// Copies between an operation's local pieces and all of the buffer from `offset` on.
    pub(super) fn copy(
        &mut self,
        key: OperationKey,
        direction: Direction,
        port: Port,
        buffer: Buffer,
        offset: usize,
        io: &mut Io,
    ) {
        let errand = Errand {
            party: Party::Initiator { peer: self.instance(), operation: key },
            direction,
            port,
        };
        let operation = &mut self.operations[key];
        operation.stage = Stage::Copying;
        let job = &self.runs[operation.run].job;
        let leg = &job.legs[operation.span.group as usize];
        let local = job.local(leg);
        let base = local.segment(leg.group.pair.local_segment).map_or(0, |segment| segment.address);
        io.extents.clear();
        io.extents.extend(
            operation.span.pieces(&leg.group.pieces).map(|piece| Extent {
                address: base + piece.local as usize,
                len: piece.len as usize,
            }),
        );
        // SAFETY: the plan keeps pieces inside their region, which stays until its runs have drained.
        // Both callers have made the buffer's rest as long as the span.
        if let Some(copied) = unsafe {
            io.staging.copy(errand, local.device.as_ref(), &io.extents, buffer, offset, io.now)
        } {
            self.on_copied(key, copied, io);
        }
    }

    fn release_drained_regions(&mut self, io: &mut Io) {
        let Some((_, port)) = self.lanes.control(self.contact.message_lanes()) else { return };
        let mut releasing = std::mem::take(&mut self.releasing);
        for region in releasing.extract_if(.., |&mut region| {
            !self.runs.values().any(|run| run.in_flight > 0 && run.job.reaches(region))
        }) {
            io.tell(port, self.head(io, Body::Release { region }));
        }
        self.releasing = releasing;
    }

    fn send_notes(&mut self, io: &mut Io) {
        if let Some((lane, port)) = self.lanes.control(self.contact.message_lanes()) {
            let max_bytes = self.contact.lanes[lane].tuning.message_bytes - HEAD_BYTES;
            while let Some((fragment, bytes)) = self.notes.peek(max_bytes, io.now) {
                let Ok(mut buffer) = io.reserve(port, bytes.len()) else { break };
                buffer.bytes_mut()[HEAD_BYTES..].copy_from_slice(bytes);
                io.spend(bytes.len() as u64);
                io.send(port, &self.head(io, Body::Note(fragment)), buffer);
                self.notes.sent(fragment, bytes.len());
            }
        }
        if !self.contact.metadata.active {
            let have_left = self.have_notes_left(io);
            let is_over = |queued_at| have_left || io.now - queued_at >= PASSIVE_PATIENCE;
            io.is_held_up |= !self.notes.release(is_over);
        }
    }
}
