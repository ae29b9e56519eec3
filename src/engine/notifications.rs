//! Collecting notifications: by polling, by waiting, or by `await`.

use std::task::{Poll, Waker};
use std::time::Duration;

use super::Engine;
use crate::error::{Error, Result};
use crate::request::{Inbox, Notification};
use crate::sys::logging;
use crate::sys::time::Nanos;

impl Engine {
    /// Takes the notifications that have arrived, each sender's in order. It does not wait.
    pub fn notifications(&self) -> Vec<Notification> {
        if self.check_not_inherited().is_err() {
            return Vec::new();
        }
        self.0.progress.poll(None);
        self.collect()
    }

    fn collect(&self) -> Vec<Notification> {
        let (notifications, has_made_room) = self.0.progress.inbox.collect();
        if !notifications.is_empty() {
            logging::catch_up();
        }
        if has_made_room {
            let _ = self.0.progress.with_control(|_| ());
        }
        notifications
    }

    /// As [`notifications`](Self::notifications), but if there are none it sleeps until one arrives.
    /// The list is empty once `timeout` has passed.
    pub fn wait_for_notifications(&self, timeout: Duration) -> Result<Vec<Notification>> {
        self.check_not_inherited()?;
        let (progress, deadline, mut left) =
            (&self.0.progress, Nanos::now() + timeout.into(), timeout);
        loop {
            progress.wait_for_notification(left);
            // Another thread may have taken them.
            let notifications = self.collect();
            if !notifications.is_empty() {
                return Ok(notifications);
            } else if progress.inbox.is_closed() {
                return Err(Error::Closed);
            }
            left = (deadline - Nanos::now()).into();
            if left.is_zero() {
                return Ok(notifications);
            }
        }
    }

    /// The next notifications, of which there is at least one. Any executor will do, and dropping the
    /// future loses none.
    pub async fn next_notifications(&self) -> Result<Vec<Notification>> {
        self.check_not_inherited()?;
        let mut registered = RegisteredWaker(&self.0.progress.inbox, None);
        std::future::poll_fn(|context| {
            registered.replace(context.waker());
            self.poll_notifications(context.waker())
        })
        .await
    }

    /// As [`next_notifications`](Self::next_notifications), for code that has its own wakers. If it is
    /// pending, `waker` is kept until a notification arrives.
    pub fn poll_notifications(&self, waker: &Waker) -> Poll<Result<Vec<Notification>>> {
        self.check_not_inherited()?;
        let progress = &self.0.progress;
        loop {
            let notifications = self.collect();
            if !notifications.is_empty() {
                return Poll::Ready(Ok(notifications));
            } else if progress.inbox.wake_on_arrival(waker) {
                progress.stop_polling(None);
                return Poll::Pending;
            } else if progress.inbox.is_closed() {
                return Poll::Ready(Err(Error::Closed));
            }
        }
    }
}

/// Takes a future's waker out of the inbox, so that futures which are dropped leave nothing behind.
struct RegisteredWaker<'a>(&'a Inbox, Option<Waker>);

impl RegisteredWaker<'_> {
    fn replace(&mut self, waker: &Waker) {
        if let Some(old) = self.1.replace(waker.clone()).filter(|old| !old.will_wake(waker)) {
            self.0.remove_waker(&old);
        }
    }
}

impl Drop for RegisteredWaker<'_> {
    fn drop(&mut self) {
        // Another future of the same task may rely on the same entry, so the task is polled once more.
        if let Some(waker) = self.1.take().filter(|waker| self.0.remove_waker(waker)) {
            waker.wake();
        }
    }
}
