//! The running postings of transposing transfers, and which of their steps comes next.
//!
//! A step is a block, or all the pieces that need no transposing, or the notification after those.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::Steps;
use crate::error::{Error, Result};
use crate::request::Job;

/// A job has one running posting at most, so the job's address identifies that.
pub(super) type Key = usize;

pub(super) fn key(job: &Arc<Job>) -> Key {
    Arc::as_ptr(job) as usize
}

pub(super) enum Step {
    Plain,
    Block(usize),
    Notify(Vec<u8>),
}

pub(super) struct Task {
    pub job: Arc<Job>,
    pub steps: Arc<Steps>,
    pub step: Step,
}

struct Posting {
    /// Tells it from the job's other postings.
    number: u64,
    job: Arc<Job>,
    steps: Arc<Steps>,
    note: Option<Vec<u8>>,
    started: usize,
    running: usize,
    error: Option<Error>,
}

impl Posting {
    fn next_step(&mut self) -> Option<Step> {
        let (at, plain) = (self.started, usize::from(self.steps.plain.is_some()));
        let step = match at.checked_sub(plain) {
            _ if self.error.is_some() => return None,
            None => Step::Plain,
            Some(block) if block < self.steps.blocks.len() => Step::Block(block),
            Some(_) if self.running == 0 => Step::Notify(self.note.take()?),
            Some(_) => return None,
        };
        (self.started, self.running) = (at + 1, self.running + 1);
        Some(step)
    }

    fn has_started_all(&self) -> bool {
        self.started >= self.steps.blocks.len() + usize::from(self.steps.plain.is_some())
    }
}

/// Postings that have ended. They are finished outside the queue's lock, since that runs wakers.
#[must_use]
#[derive(Default)]
pub(super) struct Ended(Vec<Posting>);

impl Ended {
    pub fn finish(self) {
        self.0.into_iter().for_each(|it| it.job.finish(it.error.map_or(Ok(()), Err)));
    }
}

#[derive(Default)]
pub(super) struct Queue {
    postings: FxHashMap<Key, Posting>,
    /// The postings that may have a step to start. They take turns.
    ready: VecDeque<(Key, u64)>,
    /// The running steps with each peer.
    by_peer: FxHashMap<u64, usize>,
    numbers: u64,
}

impl Queue {
    /// The posting waits until the result is given to `release`.
    pub fn add(&mut self, job: Arc<Job>, steps: Arc<Steps>, note: Option<Vec<u8>>) -> (Key, u64) {
        self.numbers += 1;
        let (key, number) = (key(&job), self.numbers);
        let posting = Posting { number, job, steps, note, started: 0, running: 0, error: None };
        self.postings.insert(key, posting);
        (key, number)
    }

    /// The posting may have been cancelled meanwhile.
    pub fn release(&mut self, (key, number): (Key, u64), result: Result<()>) -> Ended {
        let Some(posting) = self.postings.get(&key).filter(|it| it.number == number) else {
            return Ended::default();
        };
        posting.job.is_deferred.store(false, Relaxed);
        self.ready.push_back((key, number));
        result.err().map_or_else(Ended::default, |error| self.fail(key, error))
    }

    pub fn may_have_work(&self) -> bool {
        !self.ready.is_empty()
    }

    /// No peer gets more than `limit` steps at once, so that a silent one holds only so many threads.
    pub fn next_task(&mut self, limit: usize) -> Option<Task> {
        for _ in 0..self.ready.len() {
            let (key, number) = self.ready.pop_front()?;
            let Some(posting) = self.postings.get_mut(&key).filter(|it| it.number == number) else {
                continue;
            };
            let peer = posting.job.peer.metadata.instance;
            if self.by_peer.get(&peer).is_some_and(|&running| running >= limit) {
                self.ready.push_back((key, number));
            } else if let Some(step) = posting.next_step() {
                *self.by_peer.entry(peer).or_default() += 1;
                self.ready.extend((!posting.has_started_all()).then_some((key, number)));
                return Some(Task { job: posting.job.clone(), steps: posting.steps.clone(), step });
            }
        }
        None
    }

    pub fn end_task(&mut self, job: &Arc<Job>, result: Result<()>) -> Ended {
        let (key, peer) = (key(job), job.peer.metadata.instance);
        self.by_peer.entry(peer).and_modify(|running| *running -= 1);
        self.by_peer.retain(|_, running| *running > 0);
        let Some(posting) = self.postings.get_mut(&key) else { return Ended::default() };
        posting.running -= 1;
        let is_over = posting.running == 0 && posting.has_started_all();
        match result {
            // Otherwise each posting for this peer would wait out `timeout` in its turn.
            Err(error @ (Error::PeerLost { .. } | Error::Stalled { .. })) => self
                .fail_all(error, |it| {
                    it.peer.metadata.instance == peer && !it.is_deferred.load(Relaxed)
                }),
            Err(error) => self.fail(key, error),
            Ok(()) if posting.error.is_some() => self.end_if_idle(key),
            Ok(()) if is_over && posting.note.is_none() => self.end_if_idle(key),
            Ok(()) => {
                if is_over {
                    self.ready.push_front((key, posting.number));
                }
                Ended::default()
            }
        }
    }

    pub fn has_failed(&self, key: Key) -> bool {
        self.postings.get(&key).is_none_or(|it| it.error.is_some())
    }

    /// Whether any posting of such a job has yet to end.
    pub fn has(&self, is_meant: impl Fn(&Job) -> bool) -> bool {
        self.postings.values().any(|it| is_meant(&it.job))
    }

    /// The posting ends once its running steps have.
    pub fn fail(&mut self, key: Key, error: Error) -> Ended {
        if let Some(posting) = self.postings.get_mut(&key) {
            posting.error.get_or_insert(error);
        }
        self.end_if_idle(key)
    }

    pub fn fail_all(&mut self, error: Error, is_meant: impl Fn(&Job) -> bool) -> Ended {
        let meant = self.postings.values().filter(|it| is_meant(&it.job));
        let keys: Vec<_> = meant.map(|it| key(&it.job)).collect();
        Ended(keys.into_iter().flat_map(|key| self.fail(key, error.clone()).0).collect())
    }

    fn end_if_idle(&mut self, key: Key) -> Ended {
        let is_idle = self.postings.get(&key).is_some_and(|it| it.running == 0);
        Ended(is_idle.then(|| self.postings.remove(&key)).flatten().into_iter().collect())
    }
}
