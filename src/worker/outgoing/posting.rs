//! The posting path: the queues take turns, each within its window and the turn's budget.

use slotmap::Key;

use super::Outgoing;
use super::bounce::{self, Stored};
use super::state::{Op, OpKey, Stage, TurnKey};
use super::tasks::TaskId;
use crate::device::{Extent, Packing};
use crate::plan::Operation;
use crate::rail::{MessageBuffer, Posted, Registration, Rma, Role};
use crate::request::{Port, Vacancy};
use crate::route::Mode;
use crate::sys::checked_copy;
use crate::sys::maps::Protection;
use crate::wire::{self, ActiveMessage, Body, HEAD_BYTES, MAX_ROWS, ROW_BYTES, Source};
use crate::worker::host_copy::bad_page;
use crate::worker::ports::Ports;
use crate::worker::staging::{CopyOwner, CopyRequest, PackedAt, Staging};

/// What an operation costs a turn at least, in bytes that the CPU could have moved.
pub(super) const OPERATION_COST: u64 = 4096;

/// Why a queue stopped posting.
#[derive(PartialEq, Eq)]
pub(super) enum Pause {
    /// The queue has more to post.
    None,
    /// The rail has no room, and no event will signal when it has.
    Busy,
    /// The queue is empty, or its window is full.
    Idle,
    /// The CPU has a copy to make first. Each holds one of the target's few copy slots.
    Copy,
}

impl Outgoing {
    /// Posts about `budget` bytes, and takes them from it. Returns whether anything was posted.
    #[inline]
    pub fn post(&mut self, budget: &mut u64, ports: &mut Ports, staging: &mut Staging) -> bool {
        if self.fast.has_unsent() {
            self.send_notes(ports);
        }
        !(self.schedule.is_empty() && self.fetches.is_empty())
            && self.post_queued(budget, ports, staging)
    }

    #[inline(never)]
    fn post_queued(
        &mut self,
        budget_left: &mut u64,
        ports: &mut Ports,
        staging: &mut Staging,
    ) -> bool {
        let has_fetched = self.post_fetches(ports);
        let (budget, mut spent) = (*budget_left, 0);
        while let Some(turn) = (spent < budget).then(|| self.schedule.pop_front()).flatten() {
            let before = spent;
            match self.burst(turn, &mut spent, budget, ports, staging) {
                Pause::Busy if spent == before => self.busy_queues.push(turn),
                Pause::Busy | Pause::None => self.schedule.push_back(turn),
                Pause::Copy => {
                    self.schedule.push_back(turn);
                    break;
                }
                Pause::Idle => {
                    let endpoint = self.endpoints.get_mut(turn.endpoint);
                    endpoint
                        .into_iter()
                        .for_each(|endpoint| endpoint.queues[turn.queue].is_scheduled = false);
                }
            }
        }
        // The queues that posted nothing are the first to get the room that comes free.
        while let Some(turn) = self.busy_queues.pop() {
            self.schedule.push_front(turn);
        }
        *budget_left = budget.saturating_sub(spent);
        spent > 0 || has_fetched
    }

    /// Posts about one full operation's worth from a queue.
    fn burst(
        &mut self,
        turn: TurnKey,
        spent: &mut u64,
        budget: u64,
        ports: &mut Ports,
        staging: &mut Staging,
    ) -> Pause {
        let Some(endpoint) = self.endpoints.get(turn.endpoint) else { return Pause::Idle };
        let until = budget.min(
            *spent + endpoint.peer_info.rail(endpoint.opening.lane).tuning.operation_bytes as u64,
        );
        loop {
            let endpoint = &mut self.endpoints[turn.endpoint];
            let (port, queue) =
                (endpoint.port.filter(|_| !endpoint.is_stopped), &mut endpoint.queues[turn.queue]);
            let (Some(port), Some(&id)) = (port, queue.tasks.front()) else {
                return Pause::Idle;
            };
            let pause = match self.tasks.get(&id).filter(|task| !task.cursor.is_at_end()) {
                None => {
                    queue.tasks.pop_front();
                    continue;
                }
                Some(_) if *spent >= until => return Pause::None,
                Some(_) => self.post_task(id, port, spent, until, ports, staging),
            };
            if pause != Pause::None {
                return pause;
            }
        }
    }

    /// Posts the next operations of a task that has some left.
    #[inline]
    pub(super) fn post_task(
        &mut self,
        id: TaskId,
        port: Port,
        spent: &mut u64,
        until: u64,
        ports: &mut Ports,
        staging: &mut Staging,
    ) -> Pause {
        match self.tasks[&id].mode {
            Mode::Direct { .. } => self.post_rma(id, port, spent, until, ports, staging),
            Mode::Packed | Mode::Staged => self.post_message(id, port, spent, ports, staging),
            Mode::Mapped => self.post_mapped(id, spent, ports.rail(port)),
        }
    }

    /// Posts a task's operations, as far as the end of its current leg.
    #[inline]
    fn post_rma(
        &mut self,
        id: TaskId,
        port: Port,
        spent: &mut u64,
        until: u64,
        ports: &mut Ports,
        staging: &mut Staging,
    ) -> Pause {
        let Some(task) = self.tasks.get_mut(&id) else { return Pause::Idle };
        let (job, turn, number) = (&*task.job, task.turn, task.cursor.leg);
        let (endpoint, leg) = (&mut self.endpoints[turn.endpoint], &job.legs[number]);
        let (lane, attributes) =
            (&job.peer.lanes[endpoint.opening.lane], job.peer.rail(endpoint.opening.lane));
        let (local, segments, queue) =
            (job.local(leg), leg.group.segments, &mut endpoint.queues[turn.queue]);
        let (Registration { descriptor, shift, .. }, remote) =
            job.keys(leg, task.cursor.span, lane);
        // Each piece of a spanning group can have other keys, and so takes a call of its own.
        let is_spanning = leg.group.is_spanning();
        let start = local.segment(segments.local_segment).map_or(0, |segment| segment.address);
        let mut rma = Rma {
            operation: job.operation,
            group: &leg.group,
            span: task.cursor.span,
            local: start.wrapping_add(shift),
            descriptor,
            remote,
            is_last: false,
        };
        let (rail, mut rest) = (ports.rail(port), task.cursor.span);
        // The provider itself reads the smallest writes, and would crash on a bad page.
        let may_fault = job.operation == Operation::Write && local.protection != Protection::PLAIN;
        let checked_bytes = attributes.profile.inline_bytes.filter(|_| may_fault).unwrap_or(0);
        let (pause, unreadable) = loop {
            if rest.bytes() == 0 || *spent >= until {
                break (Pause::None, None);
            } else if queue.bytes >= attributes.tuning.window_bytes as u64 {
                break (Pause::Idle, None);
            }
            let (span, _, after) = leg.group.split(
                rest,
                attributes.tuning.operation_bytes as u64,
                0,
                if is_spanning { 1 } else { attributes.max_pieces },
            );
            (rma.span, rma.is_last) = (span, after.bytes() == 0 || is_spanning);
            let key = self.ops.insert(Op { task: id, turn, leg: number, span, stage: Stage::Rma });
            let is_sound = span.bytes() > checked_bytes
                || checked_copy::can_read(rma.pieces().map(|(local, _, len)| (local, len)));
            // SAFETY: a job's regions are not deregistered until its slices have ended.
            let posted =
                is_sound.then(|| unsafe { rail.post(port.link, &rma, key.data().as_ffi()) });
            if let Some(Posted::Busy) = posted {
                self.ops.remove(key);
                break (Pause::Busy, None);
            }
            *spent +=
                OPERATION_COST.max(if lane.role == Role::Hardware { 0 } else { span.bytes() });
            rest = after;
            queue.bytes += span.bytes();
            queue.ops += 1;
            task.ops += 1;
            if let Some(Posted::Copy(copy)) = posted {
                self.ops[key].stage = Stage::Copying;
                endpoint.in_stage[Stage::Copying as usize] += 1;
                staging.host.push_rma(key.data().as_ffi(), copy);
                break (Pause::Copy, None);
            }
            endpoint.in_stage[Stage::Rma as usize] += 1;
            if posted.is_none() || is_spanning {
                break (Pause::None, posted.is_none().then_some(key));
            }
        };
        task.cursor.advance(job, rest);
        if let Some(key) = unreadable {
            self.fail(key, bad_page(Packing::Gather));
        }
        pause
    }

    /// Sends an active message that has the target copy some pieces. Their bytes travel in the
    /// message or in its reply.
    #[inline(never)]
    fn post_message(
        &mut self,
        id: TaskId,
        port: Port,
        spent: &mut u64,
        ports: &mut Ports,
        staging: &mut Staging,
    ) -> Pause {
        let Some(task) = self.tasks.get_mut(&id) else { return Pause::Idle };
        let (job, turn, number) = (&*task.job, task.turn, task.cursor.leg);
        let (endpoint, leg) = (&mut self.endpoints[turn.endpoint], &job.legs[number]);
        let lane = endpoint.opening.lane;
        if endpoint.queues[turn.queue].ops >= job.peer.rail(lane).tuning.window_messages {
            return Pause::Idle;
        }
        let room = job.peer.lanes[lane].message_bytes - HEAD_BYTES - wire::table_bytes(1);
        let is_write = job.operation == Operation::Write;
        // A write that may be replayed through a bounce pool could not be stopped by its tag.
        let tag = job.note_tag().filter(|_| is_write && job.local(leg).bounce_pools.is_empty());
        let tag = tag.map(|tag| tag.to_bits().to_le_bytes());
        let is_one_message = |note: &&[u8]| {
            job.bytes + (job.pieces * ROW_BYTES + note.len()) as u64 <= room as u64
                && job.pieces <= MAX_ROWS
                && job.legs.len() == 1
        };
        let own_note = task.fast.as_ref().and_then(|request| request.note.as_deref());
        let note =
            tag.as_ref().map_or(&[][..], |tag| own_note.filter(is_one_message).unwrap_or(tag));
        let (slot, (budget, overhead, most_rows)) =
            match bounce::vacancy(job, leg, endpoint, self.clock.now) {
                Some((Vacancy::Taken(slot), bytes)) => {
                    (Some(slot), (bytes, 0, MAX_ROWS.min((room - Source::BYTES) / ROW_BYTES)))
                }
                Some((Vacancy::Wait, _)) => return Pause::Busy,
                Some((Vacancy::Full, _)) | None => (None, (room - note.len(), ROW_BYTES, MAX_ROWS)),
            };
        let (span, rows, rest) =
            leg.group.split(task.cursor.span, budget as u64, overhead as u64, most_rows);
        let table_bytes = wire::table_bytes(rows);
        let carried = match slot {
            _ if !is_write => 0,
            Some(_) => Source::BYTES as u64,
            None => note.len() as u64 + span.bytes(),
        };
        let Ok(mut buffer) = ports.reserve(port, table_bytes + carried as usize) else {
            return Pause::Busy;
        };

        let key =
            self.ops.insert(Op { task: id, turn, leg: number, span, stage: Stage::AwaitingReply });
        *spent += OPERATION_COST.max(carried + table_bytes as u64);
        endpoint.skips_bounce_pools = endpoint.skips_bounce_pools.saturating_sub(1);
        let queue = &mut endpoint.queues[turn.queue];
        queue.bytes += span.bytes();
        queue.ops += 1;
        task.ops += 1;
        endpoint.in_stage[Stage::AwaitingReply as usize] += 1;
        task.cursor.advance(job, rest);
        let (region, segment) = (job.remote(leg).id, leg.group.segments.remote_segment);
        let (operation, poll_gaps) = (key.data().as_ffi(), endpoint.poll_gaps);
        let active_message =
            ActiveMessage { operation, region, segment, rows: rows as u32, poll_gaps };
        let body = match (is_write, &slot) {
            (true, None) => Body::Write(active_message),
            (false, None) => Body::Read(active_message),
            (true, Some(_)) => Body::Offer(active_message),
            (false, Some(_)) => Body::Gather(active_message),
        };
        let (head_bytes, tail) = buffer.bytes_mut().split_at_mut(HEAD_BYTES);
        head_bytes.copy_from_slice(&endpoint.head(self.instance, body).encode());
        let rows = leg.group.counted_pieces(span).map(|piece| (piece.remote, piece.len as u32));
        wire::write_table(&mut tail[..table_bytes], rows);
        tail[table_bytes..][..note.len()].copy_from_slice(note);
        if let Some(slot) = slot {
            let source = Source { at: slot.key, target: ports.rail(port).rma_target() };
            tail[table_bytes..].copy_from_slice(&source.encode()[..carried as usize]);
            self.stored.insert(key, Stored { slot, is_fetched: false });
        }
        if is_write {
            self.copy(key, Packing::Gather, port, buffer, ports, staging);
        } else {
            ports.rail(port).send(port.link, buffer);
        }
        Pause::None
    }

    /// Copies between an operation's local pieces and its bounce slot, or else the end of the buffer.
    pub(super) fn copy(
        &mut self,
        key: OpKey,
        packing: Packing,
        port: Port,
        buffer: MessageBuffer,
        ports: &mut Ports,
        staging: &mut Staging,
    ) {
        self.enter_stage(key, Stage::Copying);
        let Op { task, leg, span, .. } = self.ops[key];
        let job = &self.tasks[&task].job;
        let (leg, token) = (&job.legs[leg], key.data().as_ffi());
        let local = job.local(leg);
        let base =
            local.segment(leg.group.segments.local_segment).map_or(0, |segment| segment.address);
        self.extents.clear();
        self.extents.extend(
            leg.group.counted_pieces(span).map(|piece| Extent {
                address: base + piece.local as usize,
                len: piece.len as usize,
            }),
        );
        let packed_at = match self.stored.get(&key) {
            Some(stored) => PackedAt::BouncePool(stored.slot.clone()),
            None => PackedAt::Tail(buffer.bytes().len() - span.bytes() as usize),
        };
        let copy_request =
            CopyRequest { owner: CopyOwner::Initiator(token), packing, port, buffer, packed_at };
        // SAFETY: the plan keeps pieces inside their region, which stays until the slice has ended.
        if let Some(copied) = unsafe { staging.copy(copy_request, local, &self.extents) } {
            self.on_copied(token, copied, ports);
        }
    }
}
