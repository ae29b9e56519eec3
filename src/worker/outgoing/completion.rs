//! The completion path: ends operations on the rails' and the GPU's completions and the peer's replies.

use std::sync::atomic::Ordering::Relaxed;

use super::Outgoing;
use super::bounce::BYPASS_MESSAGES;
use super::state::{Op, OpKey, Stage, key_of};
use crate::device::Packing;
use crate::error::Error;
use crate::plan::Operation;
use crate::rail::{Cause, Fault, MessageBuffer, Token};
use crate::request::{Port, SliceError, WorkerEvent};
use crate::route::Mode;
use crate::wire::{HEAD_BYTES, Head, Refusal, Reply};
use crate::worker::ports::Ports;
use crate::worker::staging::{Copied, CopyRequest, Staging};

impl Outgoing {
    /// Handles an RMA completion. An error also fails the operation's lane.
    #[inline]
    pub fn on_completed(&mut self, token: Token, result: Result<(), Fault>, ports: &mut Ports) {
        let Err(fault) = result else {
            return match !self.stored.is_empty() && self.stored.contains_key(&key_of(token)) {
                true => self.settle(key_of(token), ports),
                false => self.retire(key_of(token), true),
            };
        };
        let Some(&Op { task, turn, .. }) = self.ops.get(key_of(token)) else { return };
        match (self.tasks.get_mut(&task), self.stored.get(&key_of(token)), fault.cause) {
            (_, Some(stored), Cause::Abandoned) => stored.slot.abandon(),
            // A bounce pool's slot may have gone to another peer, which says nothing of the region.
            (Some(task), None, Cause::Rejected) => {
                task.error_kind
                    .get_or_insert_with(|| Box::new(SliceError::Rejected(fault.reason.clone())));
            }
            (Some(task), None, Cause::Abandoned) => task.has_abandoned_ops = true,
            _ => {}
        }
        self.fail_endpoint(turn.endpoint, fault);
        self.retire(key_of(token), false);
    }

    pub fn on_failed(&mut self, token: Token, error: Error) {
        self.fail(key_of(token), error);
    }

    #[inline]
    pub(super) fn retire(&mut self, key: OpKey, delivered: bool) {
        let Some(Op { task: id, turn, leg, span, stage }) = self.ops.remove(key) else {
            return;
        };
        if !self.stored.is_empty() {
            self.stored.remove(&key);
        }
        let Some(task) = self.tasks.get_mut(&id) else { return };
        let (endpoint, bytes) = (&mut self.endpoints[turn.endpoint], span.bytes());
        let (queue, counters) = (&mut endpoint.queues[turn.queue], &mut endpoint.counters);
        queue.bytes -= bytes;
        queue.ops -= 1;
        task.ops -= 1;
        endpoint.in_stage[stage as usize] -= 1;
        if !queue.is_scheduled && !queue.tasks.is_empty() {
            queue.is_scheduled = true;
            self.schedule.push_back(turn);
        }
        if delivered {
            counters.operations += 1;
            counters.bytes += bytes;
            match task.mode {
                Mode::Direct { .. } => {}
                Mode::Packed => counters.packed_bytes += bytes,
                Mode::Staged => counters.staged_bytes += bytes,
                Mode::Mapped => counters.mapped_bytes += bytes,
            }
            if std::mem::take(&mut task.is_retry) {
                self.reports.push(WorkerEvent::Moved {
                    peer: endpoint.opening.peer,
                    request: task.job.place.load(Relaxed),
                });
            }
        } else {
            counters.retries += u64::from(!std::mem::take(&mut task.repeats) && !task.is_halted);
            let start = task.job.legs[leg].start;
            task.undone.push(start + span.start..start + span.end);
            task.has_failed = true;
        }
        let is_stopped = endpoint.is_stopped;
        if task.is_over() {
            self.end(id);
        }
        if is_stopped {
            self.finish_closing(turn.endpoint);
        }
    }

    pub(super) fn enter_stage(&mut self, key: OpKey, stage: Stage) {
        let op = &mut self.ops[key];
        let in_stage = &mut self.endpoints[op.turn.endpoint].in_stage;
        in_stage[std::mem::replace(&mut op.stage, stage) as usize] -= 1;
        in_stage[stage as usize] += 1;
    }

    /// Ends an operation whose transfer cannot succeed.
    pub(super) fn fail(&mut self, key: OpKey, error: Error) {
        let id = self.ops[key].task;
        let task = self.tasks.get_mut(&id).filter(|task| !task.is_halted);
        task.into_iter()
            .for_each(|task| task.error_kind = Some(Box::new(SliceError::Fatal(error.clone()))));
        self.halt(id);
        self.retire(key, false);
    }

    pub fn on_copied(
        &mut self,
        token: Token,
        Copied { copy_request, error }: Copied,
        ports: &mut Ports,
    ) {
        let (key, CopyRequest { packing, port, buffer, .. }) = (key_of(token), copy_request);
        let Op { task, turn, .. } = self.ops[key];
        let goes_on = !self.endpoints[turn.endpoint].is_stopped && !self.tasks[&task].is_halted;
        if goes_on && error.is_none() && packing == Packing::Gather {
            self.enter_stage(key, Stage::AwaitingReply);
            return ports.rail(port).send(port.link, buffer);
        }
        ports.rail(port).recycle(buffer);
        match error {
            Some(error) => self.fail(key, error),
            None => self.retire(key, packing == Packing::Scatter),
        }
    }

    /// Handles the reply to an active message. Returns the buffer unless it has been consumed.
    pub fn on_message_reply(
        &mut self,
        head: &Head,
        (token, reply): (Token, Reply),
        port: Port,
        buffer: MessageBuffer,
        ports: &mut Ports,
        staging: &mut Staging,
    ) -> Option<MessageBuffer> {
        let key = key_of(token);
        let is_awaited = |op: &&Op| {
            op.stage == Stage::AwaitingReply
                && self.endpoints[op.turn.endpoint].is_answered_by(head)
        };
        let Some(&Op { task, turn, span, .. }) = self.ops.get(key).filter(is_awaited) else {
            return Some(buffer);
        };
        let (task, is_fetched) =
            (&self.tasks[&task], self.stored.get(&key).map(|it| it.is_fetched));
        let refused = |reason: String| Error::Refused { peer: task.job.peer.name(), reason };
        let is_write = task.job.operation == Operation::Write;
        let carried = if is_fetched.is_some() { 0 } else { span.bytes() as usize };
        match reply {
            Reply::Gathered { at, .. } => self.on_gathered(key, at),
            Reply::Fetched { .. } if is_write => self.settle(key, ports),
            Reply::Repeat { poll_gaps, .. } => {
                let known = &mut self.endpoints[turn.endpoint].poll_gaps;
                *known = poll_gaps.max(*known);
                self.tasks
                    .get_mut(&self.ops[key].task)
                    .into_iter()
                    .for_each(|task| task.repeats = true);
                self.retire(key, false);
            }
            Reply::Completed { refusal: Some(Refusal::NoBouncePool), .. }
                if is_fetched.is_some() =>
            {
                self.endpoints[turn.endpoint].skips_bounce_pools = BYPASS_MESSAGES;
                self.retire(key, false);
            }
            Reply::Completed { refusal: Some(refusal), .. } => {
                self.fail(key, refused(refusal.to_string()))
            }
            Reply::WrittenAndNotified { .. } if is_write => {
                self.tasks
                    .get_mut(&self.ops[key].task)
                    .into_iter()
                    .for_each(|task| task.is_notified = true);
                self.retire(key, true)
            }
            _ if is_write => self.retire(key, true),
            _ if task.is_halted => self.retire(key, false),
            _ if buffer.bytes().len() != HEAD_BYTES + carried || is_fetched == Some(false) => {
                self.fail(key, refused("its reply has the wrong length".into()));
            }
            _ => {
                self.copy(key, Packing::Scatter, port, buffer, ports, staging);
                return None;
            }
        }
        Some(buffer)
    }
}
