//! A worker's tasks, by an id of its own and by the control plane's serial.

use rustc_hash::FxHashMap;
use slotmap::{DefaultKey, Key, KeyData, SlotMap};

use super::state::Task;
use crate::request::Serial;

/// Never reused, so the id of a task that has ended finds nothing.
pub(super) type TaskId = u64;

fn key(id: TaskId) -> DefaultKey {
    KeyData::from_ffi(id).into()
}

#[derive(Default)]
pub(super) struct Tasks {
    all: SlotMap<DefaultKey, Task>,
    /// A task on the fast path has no serial.
    by_serial: FxHashMap<Serial, TaskId>,
}

impl Tasks {
    #[inline]
    pub fn insert(&mut self, task: Task) -> TaskId {
        self.all.insert(task).data().as_ffi()
    }

    pub fn set_serial(&mut self, id: TaskId, serial: Serial) {
        self.all[key(id)].serial = serial;
        self.by_serial.insert(serial, id);
    }

    pub fn with_serial(&self, serial: Serial) -> Option<TaskId> {
        self.by_serial.get(&serial).copied()
    }

    #[inline]
    pub fn get(&self, id: &TaskId) -> Option<&Task> {
        self.all.get(key(*id))
    }

    #[inline]
    pub fn get_mut(&mut self, id: &TaskId) -> Option<&mut Task> {
        self.all.get_mut(key(*id))
    }

    #[inline]
    pub fn remove(&mut self, id: &TaskId) -> Option<Task> {
        self.all.remove(key(*id))
    }

    /// Follows the removal of a task that has a serial.
    pub fn forget_serial(&mut self, serial: Serial) {
        self.by_serial.remove(&serial);
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (TaskId, &Task)> {
        self.all.iter().map(|(key, task)| (key.data().as_ffi(), task))
    }
}

impl std::ops::Index<&TaskId> for Tasks {
    type Output = Task;

    #[inline]
    fn index(&self, id: &TaskId) -> &Task {
        &self.all[key(*id)]
    }
}
