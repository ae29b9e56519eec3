//! Whether a buffer is cheaper to copy or to remap.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::{Allocation, Allocator, Reservation};
use crate::device::{Device, Memory, Result, Stream};
use crate::sys::fork::PerProcess;

/// The size of the trial copy, and so the largest automatic cutoff. The cutoff is capped since a
/// copied slot's shadow doubles its buffer's memory.
const TRIAL_BYTES: usize = 32 << 20;
const TRIALS: usize = 3;

/// The size below which a [`Window`](super::Window) copies a buffer instead of remapping it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cutoff {
    /// Always remap.
    Off,
    /// The size at which copying in and out takes as long as a remap, up to 32 MiB. It is measured
    /// once for each device, which briefly takes 64 MiB.
    Automatic,
    /// Copy buffers that are smaller than this many bytes.
    Bytes(usize),
}

impl Cutoff {
    pub(super) fn bytes(self, allocator: &Allocator) -> Result<usize> {
        static MEASURED: PerProcess<Mutex<HashMap<Device, usize>>> = PerProcess::new();
        match self {
            Self::Off => Ok(0),
            Self::Bytes(bytes) => Ok(bytes),
            Self::Automatic => {
                let mut measured = crate::sys::sync::lock(MEASURED.get());
                if let Some(&bytes) = measured.get(allocator.device()) {
                    return Ok(bytes);
                }
                let bytes = Costs::measure(allocator)?.break_even();
                measured.insert(allocator.device().clone(), bytes);
                Ok(bytes)
            }
        }
    }
}

/// The time of each operation, including the wait for the stream. A copy goes in and out.
struct Costs {
    remap: Duration,
    copy_of_a_byte: Duration,
    copy_of_the_trial: Duration,
}

impl Costs {
    fn measure(allocator: &Allocator) -> Result<Self> {
        let support = &allocator.support;
        let stream = Stream::new(allocator.device())?;
        let (to, from) = (allocator.map(TRIAL_BYTES)?, allocator.map(TRIAL_BYTES)?);
        let (to, from) = (to.address(), from.address());
        let copy = |len| {
            let in_and_out = [(to, from, len), (from, to, len)];
            // SAFETY: each mapping is one chunk, and outlives the wait.
            let queued = unsafe { stream.copy_unsplit(in_and_out.into_iter()) };
            queued.and(stream.synchronize())
        };
        let copy_of_a_byte = fastest(|| copy(1))?;
        let copy_of_the_trial = fastest(|| copy(TRIAL_BYTES))?;

        let slice = || Allocation::with(support, 1).map(Arc::new);
        let mut slices = [slice()?, slice()?];
        let mut mapping = Reservation::with(support.clone(), 1)?.map(0, &slices[..1])?;
        let remap = fastest(|| {
            slices.swap(0, 1);
            mapping.remap(&slices[..1]).and(stream.synchronize())
        })?;
        Ok(Self { remap, copy_of_a_byte, copy_of_the_trial })
    }

    /// A copy's time is linear in its size.
    fn break_even(&self) -> usize {
        let allowed = self.remap.saturating_sub(self.copy_of_a_byte);
        let needed = self.copy_of_the_trial.saturating_sub(self.copy_of_a_byte);
        let bytes = TRIAL_BYTES as u128 * allowed.as_nanos() / needed.as_nanos().max(1);
        bytes.min(TRIAL_BYTES as u128) as usize
    }
}

fn fastest(mut trial: impl FnMut() -> Result<()>) -> Result<Duration> {
    (0..TRIALS).try_fold(Duration::MAX, |best, _| {
        let start = Instant::now();
        trial().map(|()| best.min(start.elapsed()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn break_even(remap: u64, byte: u64, trial: u64) -> usize {
        let [remap, copy_of_a_byte, copy_of_the_trial] =
            [remap, byte, trial].map(Duration::from_micros);
        Costs { remap, copy_of_a_byte, copy_of_the_trial }.break_even()
    }

    #[test]
    fn the_cutoff_is_where_copying_costs_a_remap() {
        assert_eq!(break_even(110, 10, 410), 8 << 20);
    }

    #[test]
    fn nothing_is_copied_where_remapping_is_cheaper() {
        assert_eq!(break_even(9, 10, 410), 0);
    }

    #[test]
    fn the_cutoff_does_not_exceed_what_was_measured() {
        assert_eq!(break_even(5000, 10, 410), TRIAL_BYTES);
        assert_eq!(break_even(5000, 10, 9), TRIAL_BYTES);
    }
}
