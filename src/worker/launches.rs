//! The GPUs that move mapped slices, and their launches in flight.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use super::stall_timer::StallTimer;
use crate::device::DeviceError;
use crate::error::Error;
use crate::rail::Token;
use crate::request::{Clock, Job, LocalRegion};

/// A transfer up to this size has a stream of its own, and so waits for no larger one.
const BRIEF_BYTES: u64 = 8 << 20;

/// Which of a GPU's two streams a job takes.
pub(crate) fn stream_for(job: &Job) -> usize {
    usize::from(job.bytes > BRIEF_BYTES)
}

pub(crate) enum Launched {
    /// The bytes up to this offset were launched.
    Until(u64),
    /// Nothing was launched yet, and the preparation is making progress.
    Preparing,
    /// Nothing was launched yet, and the peer may be the reason.
    Waiting,
    /// The peer's memory cannot be mapped, for this reason.
    Declined(String),
    Failed(Error),
}

/// Moves mapped slices on one GPU. No call blocks.
pub(crate) trait Launcher: Send {
    fn serves(&self, region: &LocalRegion) -> bool;

    /// # Safety
    ///
    /// The bytes lie in one mapped stretch of the job, whose local regions this launcher serves.
    /// Those regions stay registered until `poll` has returned the launch's result.
    unsafe fn launch(&mut self, job: &Job, bytes: Range<u64>, clock: Clock) -> Launched;

    /// The result of a stream's oldest launch, once that has ended.
    fn poll(&mut self, stream: usize) -> Option<Result<(), DeviceError>>;
}

struct Gpu {
    launcher: Box<dyn Launcher>,
    /// The launches in flight on each stream.
    started: [(VecDeque<Token>, StallTimer); 2],
}

#[derive(Default)]
pub(super) struct Launches {
    gpus: Vec<Gpu>,
    under_way: usize,
}

impl Launches {
    pub fn add_gpu(&mut self, launcher: Box<dyn Launcher>) {
        self.gpus.push(Gpu { launcher, started: Default::default() });
    }

    /// # Safety
    ///
    /// As for [`Launcher::launch`].
    pub unsafe fn launch(
        &mut self,
        job: &Job,
        bytes: Range<u64>,
        token: Token,
        clock: Clock,
    ) -> Launched {
        let local = job.local(&job.legs[job.leg_at(bytes.start)]);
        let Some(gpu) = self.gpus.iter_mut().find(|gpu| gpu.launcher.serves(local)) else {
            return Launched::Declined("its GPU has no stream for that".into());
        };
        // SAFETY: the caller's promise.
        let launched = unsafe { gpu.launcher.launch(job, bytes, clock) };
        if let Launched::Until(_) = launched {
            gpu.started[stream_for(job)].0.push_back(token);
            self.under_way += 1;
        }
        launched
    }

    /// The next launch that has ended.
    #[inline]
    pub fn poll(&mut self, clock: Clock) -> Option<(Token, Result<(), DeviceError>)> {
        if self.is_idle() {
            return None;
        }
        for Gpu { launcher, started } in &mut self.gpus {
            let streams = started.iter_mut().enumerate();
            for (stream, (tokens, stall_timer)) in
                streams.filter(|(_, (tokens, _))| !tokens.is_empty())
            {
                let Some(result) = launcher.poll(stream) else {
                    stall_timer.go_on(clock);
                    continue;
                };
                (*stall_timer, self.under_way) = (StallTimer::default(), self.under_way - 1);
                return Some((tokens.pop_front()?, result));
            }
        }
        None
    }

    pub fn is_idle(&self) -> bool {
        self.under_way == 0
    }

    /// Whether a launch will probably end soon.
    pub fn expects_completion(&self, now: Instant) -> bool {
        let mut streams = self.gpus.iter().flat_map(|gpu| &gpu.started);
        streams.any(|(tokens, stall_timer)| !tokens.is_empty() && stall_timer.is_short(now))
    }
}
