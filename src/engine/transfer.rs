//! The handle to a prepared transfer.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::core::Core;
use super::pool::pause;
use super::progress::ControlEvent;
use crate::control::Trigger;
use crate::device::{BusyStreams, Stream};
use crate::error::Result;
use crate::route::{Estimate, Job, Meter};
use crate::sys::bits;

/// A planned transfer. Dropping it cancels it.
///
/// Once it has ended, in any way, it moves nothing in local memory any more.
pub struct Transfer {
    pub(super) core: Arc<Core>,
    pub(super) job: Arc<Job>,
}

impl Transfer {
    /// Starts it, and returns at once, whatever its size.
    ///
    /// The peer gets `notification` after all the bytes have been delivered, and never otherwise.
    pub fn post(&self, notification: Option<&[u8]>) -> Result<()> {
        self.core.check_not_inherited()?;
        let note = notification.map(|message| self.core.seal(message)).transpose()?;
        self.job.begin()?;
        self.core.pool.post(&self.job, note);
        Ok(())
    }

    /// The same, but it begins only once `stream` has done all that has been queued on it so far.
    /// `timeout` counts from then.
    pub fn post_after(&self, stream: &Stream, notification: Option<&[u8]>) -> Result<()> {
        self.post_after_all(std::slice::from_ref(stream), notification)
    }

    /// The same for several streams. If one's work fails, so does the transfer, with nothing moved.
    pub fn post_after_all(&self, streams: &[Stream], notification: Option<&[u8]>) -> Result<()> {
        self.core.check_not_inherited()?;
        let Some(streams) = BusyStreams::among(streams)? else { return self.post(notification) };
        let note = notification.map(|message| self.core.seal(message)).transpose()?;
        let (pool, trigger) = (&self.core.pool, Trigger::new(&self.job.peer_info));
        self.job.begin()?;
        pool.progress.wake(
            pool.progress
                .tell(ControlEvent::Start(self.job.clone(), note, Some(trigger)), Instant::now()),
        );
        pool.trigger_after(streams, trigger);
        Ok(())
    }

    /// Whether it has been posted, and waits for a stream before it begins.
    pub fn is_deferred(&self) -> bool {
        self.job.is_running() && self.job.is_deferred.load(Relaxed)
    }

    /// Makes what is queued on `stream` from now on wait until it has ended, and returns at once.
    ///
    /// The stream goes on after a failure too, so look at the outcome before trusting its results.
    ///
    /// Until then, make no call that waits for the whole GPU, as freeing memory does, and on CUDA a
    /// kernel's first launch. That can block the transfer's own copies, which after `timeout`, or twice
    /// that, ends in [`Error::StreamDeadlock`](crate::Error::StreamDeadlock).
    pub fn hold(&self, stream: &Stream) -> Result<()> {
        if let Poll::Ready(result) = self.status() {
            return result;
        }
        // The stream goes on when the latch is dropped, as it is if the job has ended by now.
        let (latch, Core { deadlock_watchdog, settings, pool, .. }) =
            (Arc::new(stream.latch()?), &*self.core);
        deadlock_watchdog.watch(&self.job, &latch, settings.timeout, pool)?;
        self.job.wake_at_end(&latch.into());
        Ok(())
    }

    /// How it stands, without driving the engine.
    pub(crate) fn status(&self) -> Poll<Result<()>> {
        self.core.check_not_inherited()?;
        self.job.outcome().map_or(Poll::Pending, Poll::Ready)
    }

    /// How it stands. Success means that the bytes are in the memory that they were meant for.
    pub fn poll(&self) -> Poll<Result<()>> {
        if self.job.is_running() {
            self.core.pool.poll(Some(&self.job));
        }
        self.status()
    }

    /// Waits for it to end, which it does with an error after `timeout` without progress.
    pub fn wait(&self) -> Result<()> {
        let mut last_active = Instant::now();
        loop {
            if let Poll::Ready(result) = self.status() {
                return result;
            }
            pause(self.core.pool.poll(Some(&self.job)), &mut last_active);
        }
    }

    /// The same, but it gives up waiting after `time_limit`. The transfer then goes on.
    pub fn wait_for(&self, time_limit: Duration) -> Poll<Result<()>> {
        self.core.check_not_inherited()?;
        let (began, mut last_active) = (Instant::now(), Instant::now());
        while self.job.is_running() && began.elapsed() < time_limit {
            pause(self.core.pool.poll(Some(&self.job)), &mut last_active);
        }
        self.status()
    }

    /// How it stands, for asynchronous code. If it is pending, `waker`
    /// is woken at its end, from inside the engine, which it must not call.
    pub fn poll_with(&self, waker: &Waker) -> Poll<Result<()>> {
        self.core.check_not_inherited()?;
        loop {
            if self.job.wake_at_end(waker) {
                return Poll::Pending;
            } else if let Poll::Ready(result) = self.status() {
                return Poll::Ready(result);
            }
        }
    }

    /// Stops it, and returns once nothing of it moves in local memory. It can be posted again.
    pub fn cancel(&self) {
        if self.job.is_running() {
            // Cancelled anew on each turn, since another thread may post it again meanwhile.
            self.core.pool.drive_until(|control| {
                control.cancel(&self.job, "its owner cancelled or released it");
                !self.job.is_running()
            });
        }
    }

    /// The bytes that one posting moves.
    pub fn size(&self) -> usize {
        self.job.bytes as usize
    }

    /// How long it should take, going by the transfers with this peer so far.
    pub fn estimate(&self) -> Estimate {
        let Job { peer_info, stretches, bytes, pieces, .. } = &*self.job;
        let lanes = stretches.iter().fold(0, |set, stretch| set | stretch.route.preferred);
        // One stream stands for its NIC.
        let lanes = bits::members(lanes & peer_info.tier(1));
        let rails = lanes.fold(0, |set, lane| set | 1 << peer_info.lanes[lane].local);
        let speed = bits::members(rails)
            .map(|rail| self.core.rails[rail].bits_per_second)
            .sum::<Option<u64>>();
        // In a forked child, the peer's meter may be locked.
        let unused = Meter::default();
        let meter = if self.core.pool.progress.is_inherited() { &unused } else { &peer_info.meter };
        meter.estimate(*bytes, *pieces, speed.filter(|&speed| speed > 0))
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if !self.core.leak_if_inherited(&self.job) {
            self.cancel();
        }
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Job { operation, bytes, pieces, peer_info, .. } = &*self.job;
        write!(
            formatter,
            "{operation:?} of {bytes} bytes in {pieces} pieces with peer {:?}",
            peer_info.metadata.name
        )
    }
}
