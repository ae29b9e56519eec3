//! The handle to a prepared transfer.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::core::Core;
use super::transposed::{Steps, Transposing};
use crate::device::{BusyStreams, Stream};
use crate::error::Result;
use crate::request::{Estimate, Job, Meter};
use crate::sys::{bits, logging};

/// A planned transfer. Dropping it cancels it.
///
/// Once it has ended, in any way, it moves nothing in local memory any more.
pub struct Transfer {
    pub(super) core: Arc<Core>,
    pub(super) job: Arc<Job>,
    /// Present if it transposes. These then move the bytes, and `job` has only the posting's state.
    pub(super) steps: Option<Arc<Steps>>,
}

impl Transfer {
    pub(super) fn new(core: Arc<Core>, job: Arc<Job>) -> Self {
        Self { core, job, steps: None }
    }

    /// Starts it, and returns at once, whatever its size.
    ///
    /// The peer gets `notification` after all the bytes have been delivered, and never otherwise.
    pub fn post(&self, notification: Option<&[u8]>) -> Result<()> {
        self.core.check_not_inherited()?;
        let note = notification.map(|message| self.core.seal(message)).transpose()?;
        self.post_sealed(note, None)
    }

    #[inline(always)]
    pub(super) fn post_sealed(
        &self,
        note: Option<Vec<u8>>,
        after: Option<BusyStreams>,
    ) -> Result<()> {
        self.job.begin()?;
        match (&self.steps, after) {
            (None, None) => self.core.progress.post(&self.job, note),
            (None, Some(streams)) => self.core.progress.post_after(streams, &self.job, note),
            (Some(steps), after) => Transposing::post(&self.core, (&self.job, steps), note, after),
        }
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
        let streams = BusyStreams::among(streams)?;
        let note = notification.map(|message| self.core.seal(message)).transpose()?;
        self.post_sealed(note, streams)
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
        let (latch, Core { deadlock_watchdog, settings, progress, .. }) =
            (Arc::new(stream.latch()?), &*self.core);
        deadlock_watchdog.watch(&self.job, &latch, settings.timeout, progress)?;
        self.job.wake_at_end(&latch.into());
        Ok(())
    }

    /// How it stands, without driving the engine.
    #[inline]
    pub(crate) fn status(&self) -> Poll<Result<()>> {
        self.core.check_not_inherited()?;
        let Some(outcome) = self.job.outcome() else { return Poll::Pending };
        logging::catch_up();
        Poll::Ready(outcome)
    }

    /// How it stands. Success means that the bytes are in the memory that they were meant for.
    pub fn poll(&self) -> Poll<Result<()>> {
        if self.job.is_running() {
            self.core.progress.poll(Some(&self.job));
        }
        self.status()
    }

    /// Waits for it to end, which it does with an error after `timeout` without progress. The thread
    /// sleeps once it has nothing to do. In asynchronous code, write `(&transfer).await`.
    pub fn wait(&self) -> Result<()> {
        loop {
            if let Poll::Ready(result) = self.wait_for(Duration::MAX) {
                return result;
            }
        }
    }

    /// The same, but it gives up waiting after `time_limit`. The transfer then goes on.
    pub fn wait_for(&self, time_limit: Duration) -> Poll<Result<()>> {
        self.core.check_not_inherited()?;
        self.core.progress.wait_for_job(&self.job, time_limit);
        self.status()
    }

    /// How it stands, for code that has its own wakers. If it is pending, `waker` is woken at its end,
    /// on any thread, and while that thread holds none of the engine's locks.
    pub fn poll_with(&self, waker: &Waker) -> Poll<Result<()>> {
        self.core.check_not_inherited()?;
        loop {
            if self.job.wake_at_end(waker) {
                self.core.progress.stop_polling(Some(&self.job));
                return Poll::Pending;
            } else if let Poll::Ready(result) = self.status() {
                return Poll::Ready(result);
            }
        }
    }

    /// Stops it, and returns once nothing of it moves in local memory. It can be posted again.
    pub fn cancel(&self) {
        const REASON: &str = "its owner cancelled or released it";
        if !self.job.is_running() || self.core.progress.is_inherited() {
            return;
        }
        if self.steps.is_some() {
            self.core.transposing.cancel(&self.job, REASON);
        } else {
            // Cancelled anew on each turn, since another thread may post it again meanwhile.
            self.core.progress.wait_for_control(|control| {
                control.cancel(&self.job, REASON);
                !self.job.is_running()
            });
        }
    }

    /// The bytes that one posting moves.
    pub fn size(&self) -> usize {
        self.job.bytes as usize
    }

    /// The number of pieces in its plan, each of which takes memory.
    pub(crate) fn pieces(&self) -> usize {
        self.job.pieces
    }

    /// How long it should take, going by the transfers with this peer so far.
    pub fn estimate(&self) -> Estimate {
        let Job { peer, stretches, bytes, pieces, .. } = &*self.job;
        let lanes = stretches.iter().fold(0, |set, stretch| set | stretch.route.preferred);
        // One stream stands for its NIC.
        let lanes = bits::members(lanes & peer.tier(1));
        let rails = lanes.fold(0, |set, lane| set | 1 << peer.lanes[lane].local);
        let speed = bits::members(rails)
            .map(|rail| self.core.rails[rail].bits_per_second)
            .sum::<Option<u64>>();
        let speed = speed.filter(|&speed| speed > 0);
        // In a forked child, the peer's totals may be locked.
        match self.core.progress.is_inherited() {
            true => Meter::default().estimate(*bytes, *pieces, speed),
            false => peer.state.totals().meter.estimate(*bytes, *pieces, speed),
        }
    }
}

/// Waits until all the transfers have ended, for up to `time_limit` in all.
///
/// The error is that of the first in the list that failed. It comes only once the others have ended
/// too, so nothing moves after it.
pub fn wait_all<'a>(
    transfers: impl IntoIterator<Item = &'a Transfer>,
    time_limit: Duration,
) -> Poll<Result<()>> {
    let (began, mut outcome) = (Instant::now(), Ok(()));
    for transfer in transfers {
        let left = time_limit.saturating_sub(began.elapsed());
        outcome = outcome.and(std::task::ready!(transfer.wait_for(left)));
    }
    Poll::Ready(outcome)
}

/// Ends with the running posting. Any executor will do, and dropping the future leaves the transfer running.
impl Future for &Transfer {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        self.poll_with(context.waker())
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
        let Job { operation, bytes, pieces, peer, .. } = &*self.job;
        write!(
            formatter,
            "{operation:?} of {bytes} bytes in {pieces} pieces with peer {:?}",
            peer.metadata.name
        )
    }
}
