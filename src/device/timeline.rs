//! Following a stream's progress with a plain load, and no call into the runtime.

use std::fmt::Debug;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::driver::Driver;
use super::error::{DeviceError, Result};
use super::host::HostAllocation;
use super::{Device, Stream};

/// The interval at which a poll asks the runtime whether the stream has failed.
const HEALTH_INTERVAL: Duration = Duration::from_millis(1);
/// How long a wait spins before it starts to sleep.
const SPIN: Duration = Duration::from_micros(200);

/// A point in a stream. Tickets finish in their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(pub u64);

/// A counter in host memory, to which the stream writes each ticket as it gets there.
#[derive(Debug)]
pub(crate) struct Timeline {
    stream: Stream,
    counter: usize,
    /// Keeps the counter mapped and pinned.
    counter_owner: ManuallyDrop<Arc<dyn Debug + Send + Sync>>,
    counter_on_device: usize,
    issued: Ticket,
    checked_at: Instant,
}

impl Timeline {
    /// The longest that anything waits for a stream, unless its caller says otherwise.
    pub const TIME_LIMIT: Duration = Duration::from_secs(10);

    pub fn new(stream: Stream) -> Result<Self> {
        let counter = HostAllocation::new(stream.device(), size_of::<u64>())?;
        // SAFETY: the allocation is fresh, aligned and large enough.
        unsafe { Self::counting_at(stream, counter.address(), Arc::new(counter)) }
    }

    /// A timeline over the caller's counter, which others can watch too.
    ///
    /// # Safety
    ///
    /// `counter` is an aligned word that nothing else writes, and that `counter_owner` keeps pinned.
    pub unsafe fn counting_at(
        stream: Stream,
        counter: usize,
        counter_owner: Arc<dyn Debug + Send + Sync>,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { (counter as *mut u64).write(0) };
        let counter_on_device =
            stream.device().enter(|driver| driver.device_address_of_host(counter))?;
        Ok(Self {
            stream,
            counter,
            counter_owner: ManuallyDrop::new(counter_owner),
            counter_on_device,
            issued: Ticket(0),
            checked_at: Instant::now(),
        })
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// A ticket for everything queued on the stream so far.
    pub fn mark(&mut self) -> Result<Ticket> {
        self.stream.device().clone().enter(|driver| self.mark_with(driver))
    }

    /// Like `mark`, for a caller that has already entered the device.
    pub(super) fn mark_with(&mut self, driver: &dyn Driver) -> Result<Ticket> {
        let next = self.next();
        // SAFETY: the stream is live, and the counter is not freed before the write has happened.
        unsafe { driver.write_value(self.stream.handle(), self.counter_on_device, next.0) }?;
        self.issued = next;
        Ok(self.issued)
    }

    pub fn latest(&self) -> Ticket {
        self.issued
    }

    pub fn next(&self) -> Ticket {
        Ticket(self.issued.0 + 1)
    }

    fn counter(&self) -> &AtomicU64 {
        // SAFETY: the counter is aligned and live, and the GPU writes it whole.
        unsafe { AtomicU64::from_ptr(self.counter as *mut u64) }
    }

    pub fn has_passed(&self, ticket: Ticket) -> bool {
        self.counter().load(Ordering::Acquire) >= ticket.0
    }

    /// Lets the next ticket pass without the stream, which has nothing left to run.
    pub(super) fn skip_next(&mut self) {
        self.issued = self.next();
        self.counter().store(self.issued.0, Ordering::Release);
    }

    /// Like `has_passed`, but also checks periodically whether the stream has failed.
    pub fn poll(&mut self, ticket: Ticket) -> Result<bool> {
        if self.has_passed(ticket) {
            return Ok(true);
        }
        if self.checked_at.elapsed() >= HEALTH_INTERVAL {
            self.stream.state()?;
            self.checked_at = Instant::now();
        }
        Ok(false)
    }

    pub fn wait(&mut self, ticket: Ticket, timeout: Duration) -> Result<()> {
        let device = self.stream.device().clone();
        Self::wait_until(&device, timeout, || self.poll(ticket))
    }

    /// Like `wait`, for an owner that must release a lock between polls.
    pub fn wait_until(
        device: &Device,
        timeout: Duration,
        mut is_done: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let start = Instant::now();
        loop {
            // The clock is read first, so that a descheduled thread still polls once more.
            let waited = start.elapsed();
            if is_done()? {
                return Ok(());
            } else if waited >= timeout {
                let device = device.clone();
                return Err(DeviceError::TimedOut { device, timeout });
            } else if waited < SPIN {
                std::thread::yield_now();
            } else {
                std::thread::sleep(HEALTH_INTERVAL.min(waited / 8));
            }
        }
    }

    /// Waits for everything on the stream, marked or not.
    pub fn drain(&mut self) -> Result<()> {
        // A forked child has queued nothing, and may not have the counter's page.
        if self.stream().device().runtime().check_not_inherited().is_err() {
            return Ok(());
        }
        self.stream.refuse_capture()?;
        let ticket = self.mark()?;
        self.wait(ticket, Self::TIME_LIMIT)
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        // Owners wait first. If that wait failed, the GPU may still write the counter, so its page
        // is leaked.
        if self.has_passed(self.issued) {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.counter_owner) };
        }
    }
}
