//! A state machine that any thread may run, with a tray for the mail that it has yet to read.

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

    pub fn leave(&self, mail: M) {
        self.queue.push(mail);
    }

    pub fn has_queued(&self) -> bool {
        !self.queue.is_empty()
    }

    /// For whoever sits at it.
    #[inline]
    pub fn pop(&self) -> Option<M> {
        // Popping from an empty queue costs a memory fence.
        self.has_queued().then(|| self.queue.pop()).flatten()
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.state.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(guard)) => Some(guard.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Runs `read` until the tray is empty, unless another thread sits here.
    ///
    /// If all who leave mail or get up call this next, no mail stays unread.
    pub fn drain(&self, mut read: impl FnMut(&mut T)) {
        loop {
            // Either the sender finds the desk free, or its last user finds the mail.
            fence(SeqCst);
            match self.has_queued().then(|| self.try_lock()).flatten() {
                Some(mut state) => read(&mut state),
                None => return,
            }
        }
    }
}
