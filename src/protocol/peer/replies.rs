//! The completion path: what the rails, the GPU and the peer report.

use slotmap::KeyData;

use super::Peer;
use super::run::{OperationKey, Stage};
use crate::bits;
use crate::error::Error;
use crate::plan::Operation;
use crate::protocol::contact::Mode;
use crate::protocol::io::{Io, Port};
use crate::protocol::staging::{Copied, Direction};
use crate::rail::{Buffer, Cause, Fault};
use crate::wire::{HEAD_BYTES, Refusal, Reply};

impl Peer {
    /// Ends an operation. If it failed, its span goes again, and its lane has failed too.
    #[inline]
    pub fn on_completed(&mut self, key: OperationKey, result: Result<(), Fault>, io: &mut Io) {
        let Some(lane) = self
            .operations
            .get(key)
            .map(|operation| (operation.epoch == self.epoch).then_some(operation.lane))
        else {
            return;
        };
        match result {
            Ok(()) => self.retire(key, true, io),
            Err(fault) => {
                if fault.cause == Cause::Rejected {
                    self.runs[self.operations[key].run].rejection = Some(fault.reason.clone());
                }
                if let Some(lane) = lane {
                    self.on_lane_failed(lane, fault, io);
                }
                self.retire(key, false, io);
            }
        }
    }

    #[inline]
    pub(super) fn retire(&mut self, key: OperationKey, delivered: bool, io: &mut Io) {
        let Some(operation) = self.operations.remove(key) else { return };
        let (run, bytes) = (&mut self.runs[operation.run], operation.span.bytes);
        let mode = run.job.legs[operation.span.group as usize].mode;
        run.in_flight -= 1;
        if operation.epoch == self.epoch {
            let state = &mut self.lanes.states[operation.lane];
            state.bytes -= bytes;
            state.operations -= 1;
            state.messages -= usize::from(operation.stage != Stage::Rma);
            self.lanes.progressed(operation.lane);
        } else {
            self.stale_operations -= 1;
        }
        let counters =
            [&mut self.counters, &mut io.counters[self.contact.lanes[operation.lane].local]];
        if delivered {
            (run.is_failing, run.stuck_since, self.silent_since) = (false, None, None);
            for counters in counters {
                counters.operations += 1;
                counters.bytes += bytes;
                counters.packed_bytes += if mode == Mode::Packed { bytes } else { 0 };
                counters.staged_bytes += if mode == Mode::Staged { bytes } else { 0 };
            }
        } else if run.failure.is_none() {
            counters.into_iter().for_each(|counters| counters.retries += 1);
            run.replay(operation.span);
            self.enqueue(operation.run, true);
        }
        self.settle(operation.run, io);
    }

    fn fail_operation(&mut self, key: OperationKey, error: Error, io: &mut Io) {
        self.fail(self.operations[key].run, error, io);
        self.retire(key, false, io);
    }

    pub fn on_copied(&mut self, key: OperationKey, copied: Copied, io: &mut Io) {
        let Copied { errand, mut buffer, error } = copied;
        let (rail, operation) = (&mut io.rails[errand.port.rail], &mut self.operations[key]);
        let goes_on = error.is_none()
            && operation.epoch == self.epoch
            && self.runs[operation.run].failure.is_none();
        if let Some(buffer) = buffer.take_if(|_| goes_on && errand.direction == Direction::Gather) {
            operation.stage = Stage::Relayed;
            return rail.send(errand.port.link, buffer);
        }
        buffer.into_iter().for_each(|buffer| rail.recycle(buffer));
        match error {
            Some(error) => self.fail_operation(key, error.into(), io),
            None => self.retire(key, errand.direction == Direction::Scatter, io),
        }
    }

    /// Takes a reply of this epoch. Gives the buffer back unless it has been used.
    pub fn on_reply(
        &mut self,
        reply: Reply,
        port: Port,
        buffer: Buffer,
        io: &mut Io,
    ) -> Option<Buffer> {
        (self.silent_since, self.reminder) = (None, None);
        match reply {
            Reply::Relayed { operation, refusal } => {
                return self.on_relayed(
                    KeyData::from_ffi(operation).into(),
                    refusal,
                    port,
                    buffer,
                    io,
                );
            }
            Reply::Answer { lane } => {
                io.unconfirmed.remove(&self.instance());
                if bits::has(self.lanes.open & !self.lanes.up, lane.into()) {
                    self.on_lane_up(lane.into(), io);
                }
            }
            Reply::Grant { region } => {
                if let Some(granted) = self.leases.get_mut(&region) {
                    self.leases_asked -= usize::from(!std::mem::replace(granted, true));
                }
                self.control_progressed();
            }
            Reply::Revoke { region } => {
                self.leases_asked -= usize::from(self.leases.remove(&region) == Some(false));
                self.releasing.push(region);
                let error = self.refused(Refusal::NoSuchRegion);
                self.fail_runs(|job| job.reaches(region), &error, io);
                self.control_progressed();
            }
            Reply::Receipt(receipt) => {
                self.notes
                    .on_receipt(receipt, io.now, || Error::NotificationsFull(self.contact.name()));
                self.control_progressed();
            }
            Reply::Stale => self.reset(io),
            Reply::Stranger => self.lose("another process has taken its address".into(), io),
        }
        Some(buffer)
    }

    fn control_progressed(&mut self) {
        // A lane that also carries data is judged by that, or receipts could hide its stall.
        if let Some(lane) =
            self.lanes.control.filter(|&lane| self.lanes.states[lane].operations == 0)
        {
            self.lanes.progressed(lane);
        }
    }

    fn refused(&self, reason: impl ToString) -> Error {
        Error::Refused { peer: self.contact.name(), reason: reason.to_string() }
    }

    fn on_relayed(
        &mut self,
        key: OperationKey,
        refusal: Option<Refusal>,
        port: Port,
        buffer: Buffer,
        io: &mut Io,
    ) -> Option<Buffer> {
        let Some(operation) =
            self.operations.get(key).filter(|operation| operation.stage == Stage::Relayed)
        else {
            return Some(buffer);
        };
        let run = &self.runs[operation.run];
        match refusal {
            Some(refusal) => self.fail_operation(key, self.refused(refusal), io),
            None if run.job.operation == Operation::Write => self.retire(key, true, io),
            None if run.failure.is_some() => self.retire(key, false, io),
            None if buffer.bytes().len() != HEAD_BYTES + operation.span.bytes as usize => {
                self.fail_operation(key, self.refused("its reply has the wrong length"), io);
            }
            None => {
                self.copy(key, Direction::Scatter, port, buffer, HEAD_BYTES, io);
                return None;
            }
        }
        Some(buffer)
    }
}
