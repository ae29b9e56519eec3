//! A lock with a queue: a thread that finds it taken queues its event for the holder, and goes on.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{PoisonError, TryLockError};

use super::primitives::{Mutex, MutexGuard, Queue, fence};

pub(crate) struct CombiningLock<T, M> {
    state: Mutex<T>,
    queue: Queue<M>,
}

impl<T, M> CombiningLock<T, M> {
    pub fn new(state: T) -> Self {
        Self { state: Mutex::new(state), queue: Queue::new() }
    }

    pub fn push(&self, event: M) {
        self.queue.push(event);
    }

    #[inline]
    pub fn has_queued(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Takes the next event. Only the lock's holder may call this.
    #[inline]
    pub fn pop(&self) -> Option<M> {
        // Popping from an empty queue costs a memory fence.
        self.has_queued().then(|| self.queue.pop()).flatten()
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.state.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(guard)) => Some(guard.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Runs `read` until the queue is empty, unless another thread holds the lock.
    ///
    /// No event stays queued, provided that every `push` and every unlock is followed by this call.
    pub fn drain(&self, mut read: impl FnMut(&mut T)) {
        loop {
            // Either the sender finds the lock free, or its last holder finds the event.
            fence(SeqCst);
            match self.has_queued().then(|| self.try_lock()).flatten() {
                Some(mut state) => read(&mut state),
                None => return,
            }
        }
    }
}
