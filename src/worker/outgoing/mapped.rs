//! Mapped tasks, each of whose operations is one launch on our own GPU.

use slotmap::Key;

use super::Outgoing;
use super::posting::{OPERATION_COST, Pause};
use super::state::{Cursor, Op, Stage, key_of};
use crate::error::Error;
use crate::request::{Clock, Serial, SliceError};
use crate::worker::launches::Launched;

/// Keeps the runtime's own queue from filling, where a launch would block.
const MOST_LAUNCHES: usize = 32;

impl Outgoing {
    pub(super) fn post_mapped(&mut self, serial: Serial, spent: &mut u64, clock: Clock) -> Pause {
        let Some(task) = self.tasks.get_mut(&serial) else { return Pause::Idle };
        let (job, turn, Cursor { leg, span, .. }) = (&*task.job, task.turn, task.cursor);
        let (endpoint, bytes) = (&mut self.endpoints[turn.endpoint], task.cursor.rest(job));
        let window = job.peer.rail(endpoint.opening.lane).tuning.launch_bytes as u64;
        let queue = &mut endpoint.queues[turn.queue];
        if queue.bytes > window || queue.ops >= MOST_LAUNCHES {
            return Pause::Idle;
        }
        let key = self.ops.insert(Op { task: serial, turn, leg, span, stage: Stage::Copying });
        // SAFETY: a slice lies in one stretch, and its job's regions stay until it has ended.
        let launched =
            unsafe { self.launches.launch(job, bytes.clone(), key.data().as_ffi(), clock) };
        let error_kind = match launched {
            Launched::Until(end) => {
                // A launch's span can extend past its first leg.
                self.ops[key].span.end = span.start + (end - bytes.start);
                *spent += OPERATION_COST;
                queue.bytes += end - bytes.start;
                queue.ops += 1;
                task.ops += 1;
                endpoint.in_stage[Stage::Copying as usize] += 1;
                task.cursor.skip_to(job, end);
                return Pause::None;
            }
            Launched::Preparing | Launched::Waiting => {
                endpoint.is_preparing |= matches!(launched, Launched::Preparing);
                self.ops.remove(key);
                return Pause::Busy;
            }
            Launched::Declined(reason) if job.has_to_map() => {
                SliceError::Fatal(Error::StagingForbidden(reason))
            }
            Launched::Declined(_) => SliceError::Unmapped,
            Launched::Failed(error) => SliceError::Fatal(error),
        };
        task.error_kind = Some(Box::new(error_kind));
        self.ops.remove(key);
        self.stop(serial);
        Pause::None
    }

    /// Ends the operations whose launches have ended. Returns whether there were any.
    #[inline]
    pub fn collect_launches(&mut self, clock: Clock) -> bool {
        let mut any = false;
        while let Some((token, result)) = self.launches.poll(clock) {
            any = true;
            match result {
                Ok(()) => self.retire(key_of(token), true),
                Err(error) => self.fail(key_of(token), error.into()),
            }
        }
        any
    }
}
