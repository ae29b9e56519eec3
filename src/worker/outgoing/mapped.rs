//! Mapped tasks, whose operations our own GPU carries out.

use slotmap::Key;

use super::Outgoing;
use super::posting::{OPERATION_COST, Pause};
use super::state::{Cursor, Op, Stage};
use super::tasks::TaskId;
use crate::error::Error;
use crate::rail::Rail;
use crate::rail::device::{Mapped, MappedLeg, NotPosted};
use crate::request::{Job, SliceError};

/// Keeps the GPU runtime's own queue from filling, where posting would block.
const MOST_OPERATIONS: usize = 32;
/// A transfer up to this size waits for no larger one.
const BRIEF_BYTES: u64 = 8 << 20;

pub(super) fn is_brief(job: &Job) -> bool {
    job.bytes <= BRIEF_BYTES
}

fn mapped_leg(job: &Job, number: usize) -> MappedLeg<'_> {
    let leg = &job.legs[number];
    let (local, remote) =
        (job.local(leg).segment(leg.group.segments.local_segment), job.remote(leg));
    MappedLeg {
        group: &leg.group,
        start: leg.start,
        local: local.map_or(0, |segment| segment.address),
        region: remote.id,
        unmappable: &remote.unmappable,
    }
}

impl Outgoing {
    pub(super) fn post_mapped(
        &mut self,
        id: TaskId,
        spent: &mut u64,
        rail: &mut dyn Rail,
    ) -> Pause {
        let Some(task) = self.tasks.get_mut(&id) else { return Pause::Idle };
        let (job, turn, Cursor { leg, span, .. }) = (&*task.job, task.turn, task.cursor);
        let (endpoint, bytes) = (&mut self.endpoints[turn.endpoint], task.cursor.rest(job));
        let window = job.peer.rail(endpoint.opening.lane).tuning.launch_bytes as u64;
        let queue = &mut endpoint.queues[turn.queue];
        if queue.bytes > window || queue.ops >= MOST_OPERATIONS {
            return Pause::Idle;
        }
        let Some(stretch) = job.mapped_at(bytes.start) else { return Pause::Busy };
        let mapped = Mapped {
            operation: job.operation,
            peer: &job.peer.metadata,
            device: job.local(&job.legs[leg]).device.as_ref(),
            stretch,
            leg: &|number| mapped_leg(job, number),
            bytes: bytes.clone(),
            first_leg: leg,
            is_brief: is_brief(job),
            has_fallback: !job.has_to_map(),
        };
        let key = self.ops.insert(Op { task: id, turn, leg, span, stage: Stage::Copying });
        // SAFETY: a job's regions are not deregistered until its slices have ended.
        let error_kind = match unsafe { rail.post_mapped(&mapped, key.data().as_ffi()) } {
            Ok(end) => {
                // The operation's span can extend past its first leg.
                self.ops[key].span.end = span.start + (end - bytes.start);
                *spent += OPERATION_COST;
                queue.bytes += end - bytes.start;
                queue.ops += 1;
                task.ops += 1;
                endpoint.in_stage[Stage::Copying as usize] += 1;
                task.cursor.skip_to(job, end);
                return Pause::None;
            }
            Err(wait @ (NotPosted::Preparing | NotPosted::Waiting)) => {
                endpoint.is_preparing |= matches!(wait, NotPosted::Preparing);
                self.ops.remove(key);
                return Pause::Busy;
            }
            Err(NotPosted::Declined(reason)) if job.has_to_map() => {
                SliceError::Fatal(Error::StagingForbidden(reason))
            }
            Err(NotPosted::Declined(_)) => SliceError::Unmapped,
            Err(NotPosted::Failed(error)) => SliceError::Fatal(error),
        };
        task.error_kind = Some(Box::new(error_kind));
        self.ops.remove(key);
        self.stop(id);
        Pause::None
    }
}
