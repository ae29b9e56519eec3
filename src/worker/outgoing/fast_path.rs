//! The worker's part in the fast path: it finishes a request, or hands it to the control plane.

use std::sync::Arc;

use slotmap::{Key, KeyData, SlotMap};

use super::Outgoing;
use super::state::{EndpointKey, Task};
use crate::request::{FastRequest, HandOver, HandOverStage, Job, Opening, Serial, WorkerEvent};
use crate::sys::time::Nanos;
use crate::wire::{Body, HEAD_BYTES, Head};
use crate::worker::ports::Ports;

/// After this a request is handed over, so that it has deadlines and can be cancelled.
const LONGEST_STAY: Nanos = Nanos::from_micros(2000);

slotmap::new_key_type! {
    struct NoteKey;
}

/// A request whose bytes have been delivered, and whose notification has yet to be confirmed.
struct Notifying {
    job: Arc<Job>,
    request: FastRequest,
    endpoint: EndpointKey,
}

pub(super) struct FastPath {
    last_serial: Serial,
    /// How many of the tasks are on the fast path.
    pub tasks: usize,
    notifying: SlotMap<NoteKey, Notifying>,
    unsent: Vec<NoteKey>,
}

impl FastPath {
    pub fn new(worker: usize) -> Self {
        // The control plane's serials count up from zero, and never get here.
        let last_serial = 1 << 63 | (worker as Serial) << 56;
        Self { last_serial, tasks: 0, notifying: SlotMap::default(), unsent: Vec::new() }
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn is_notifying(&self) -> bool {
        !self.notifying.is_empty()
    }

    /// Takes the task off the fast path, if it is on it, and gives it a serial.
    pub fn hand_over(&mut self, task: &mut Task, opening: Opening) -> Option<WorkerEvent> {
        let FastRequest { started, note } = task.fast.take()?;
        (self.tasks, self.last_serial) = (self.tasks - 1, self.last_serial + 1);
        task.serial = self.last_serial;
        let stage = HandOverStage::Moving { opening, serial: task.serial, mode: task.mode };
        Some(WorkerEvent::HandOver(HandOver { job: task.job.clone(), note, started, stage }))
    }
}

impl Outgoing {
    /// Takes a request whose bytes have all been delivered.
    #[inline]
    pub(super) fn on_delivered(
        &mut self,
        job: Arc<Job>,
        request: FastRequest,
        key: EndpointKey,
        is_notified: bool,
    ) {
        let endpoint = &mut self.endpoints[key];
        self.fast.tasks -= 1;
        let mut totals = job.peer.state.totals();
        totals.count(endpoint.opening.lane, &std::mem::take(&mut endpoint.counters));
        totals.count_delivery(&job, self.clock.real - request.started);
        totals.fast_lanes |= 1 << endpoint.opening.lane;
        drop(totals);
        if request.note.is_none() || is_notified {
            return job.finish_fast_path();
        }
        let key = self.fast.notifying.insert(Notifying { job, request, endpoint: key });
        self.fast.unsent.push(key);
    }

    /// Sends the notifications of the requests that have just been delivered.
    #[inline(never)]
    pub(super) fn send_notes(&mut self, ports: &mut Ports) {
        while let Some(key) = self.fast.unsent.pop() {
            if self.try_send_note(key, ports).is_none() {
                self.hand_over_note(key);
            }
        }
    }

    fn try_send_note(&self, key: NoteKey, ports: &mut Ports) -> Option<()> {
        let Notifying { request, endpoint, .. } = self.fast.notifying.get(key)?;
        let (note, endpoint) = (request.note.as_ref()?, self.endpoints.get(*endpoint)?);
        let port = endpoint.port.filter(|_| !endpoint.is_stopped)?;
        let mut buffer = ports.reserve(port, note.len()).ok()?;
        buffer.bytes_mut()[HEAD_BYTES..].copy_from_slice(note);
        let body = Body::Notify { operation: key.data().as_ffi() };
        ports.send(port, &endpoint.head(self.instance, body), buffer);
        Some(())
    }

    pub fn on_notified(&mut self, head: &Head, operation: u64, had_room: bool) {
        let key = KeyData::from_ffi(operation).into();
        let endpoint = self.fast.notifying.get(key).and_then(|it| self.endpoints.get(it.endpoint));
        if !endpoint.is_some_and(|endpoint| endpoint.is_answered_by(head)) {
            return;
        }
        if !had_room {
            self.hand_over_note(key);
        } else if let Some(Notifying { job, .. }) = self.fast.notifying.remove(key) {
            job.finish_fast_path();
        }
    }

    fn hand_over_note(&mut self, key: NoteKey) {
        if let Some(Notifying { job, request: FastRequest { started, note }, .. }) =
            self.fast.notifying.remove(key)
        {
            let stage = HandOverStage::Delivered;
            self.reports.push(WorkerEvent::HandOver(HandOver { job, note, started, stage }));
        }
    }

    /// Hands over the tasks on the fast path that pass `test`.
    pub(super) fn hand_over_tasks(&mut self, test: impl Fn(&Task) -> bool) {
        if self.fast.tasks == 0 {
            return;
        }
        let tasks = self.tasks.iter().filter(|(_, task)| task.fast.is_some() && test(task));
        for id in tasks.map(|(id, _)| id).collect::<Vec<_>>() {
            let Some(task) = self.tasks.get_mut(&id) else { continue };
            let endpoint = &mut self.endpoints[task.turn.endpoint];
            endpoint.start_reporting(task.turn.endpoint, &mut self.reporting);
            self.reports.extend(self.fast.hand_over(task, endpoint.opening));
            self.tasks.set_serial(id, self.fast.last_serial);
        }
    }

    pub(super) fn hand_over_slow_requests(&mut self) {
        let now = self.clock.real;
        self.hand_over_requests(|request| now - request.started >= LONGEST_STAY);
    }

    pub fn hand_over_requests(&mut self, test: impl Fn(&FastRequest) -> bool) {
        self.hand_over_tasks(|task| task.fast.as_ref().is_some_and(&test));
        let notes = self.fast.notifying.iter().filter(|(_, it)| test(&it.request));
        let keys: Vec<_> = notes.map(|(key, _)| key).collect();
        keys.into_iter().for_each(|key| self.hand_over_note(key));
    }
}
