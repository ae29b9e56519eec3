//! An engine in a child process, which a test can kill or suspend.

use std::io::{self, Write};

use serde::{Deserialize, Serialize};
use slingrail::{Engine, Operation};

use super::child::{self, Child, Role};
use super::{Area, Buffer, Kind, Way, engine};

pub(super) const ROLE: Role = ("remote", serve);

type Blobs = Vec<Vec<u8>>;

#[derive(Serialize, Deserialize)]
enum Request {
    Notifications,
    Bytes,
    RegisterReadOnly,
    /// Moves its bytes to or from this engine's region, again and again, and answers at once.
    Repeat {
        writes: bool,
        engine: Vec<u8>,
        region: Vec<u8>,
    },
}

/// Takes a kind of memory and a size, and answers with the metadata of an engine and its region.
fn serve() {
    let engine = engine("remote", &[]);
    let (kind, size): (Kind, usize) = child::requests().next().unwrap();
    // GPU memory is entered at an odd offset.
    let skipped = if matches!(kind, Kind::Host) { 0 } else { 4099 };
    let area = Area::within(&engine, Buffer::new(kind, skipped + size), skipped, size);
    child::answer([engine.metadata(), area.region.metadata()]);
    let (mut running, mut twins) = (Vec::new(), Vec::new());
    for request in child::requests() {
        match request {
            Request::Bytes => {
                io::stdout().write_all(&area.bytes()).and(io::stdout().flush()).unwrap()
            }
            Request::RegisterReadOnly => {
                let twin = Area::read_only(&engine, area.buffer.clone(), skipped, size);
                child::answer(twin.region.metadata());
                twins.push(twin);
            }
            Request::Notifications => child::answer(Blobs::from_iter(
                engine.notifications().into_iter().map(|it| it.message),
            )),
            Request::Repeat { writes, engine: peer, region } => {
                let way = Way::load(&engine, &peer, &region);
                let operation = if writes { Operation::Write } else { Operation::Read };
                area.buffer.write(skipped, &vec![Remote::WRITTEN; size]);
                let transfer = way.prepare(operation, &area, &vec![(0, 0, size); 100_000]);
                transfer.post(None).unwrap();
                running.push((transfer, way));
                child::answer(());
            }
        }
    }
}

/// It is killed when dropped.
pub struct Remote {
    /// That of its engine, and that of its region.
    pub metadata: [Vec<u8>; 2],
    child: Child,
    size: usize,
}

impl Remote {
    /// What it writes when it repeats a write.
    pub const WRITTEN: u8 = 0xa5;

    /// Starts one with `size` bytes of zeroed host memory.
    pub fn start(size: usize) -> Self {
        Self::with(Kind::Host, size, &[])
    }

    pub fn with(kind: Kind, size: usize, variables: &[(&str, &str)]) -> Self {
        let mut child = Child::start(ROLE, variables);
        Self { metadata: child.ask(&(kind, size)), child, size }
    }

    pub fn way_from(&self, engine: &Engine) -> Way {
        Way::load(engine, &self.metadata[0], &self.metadata[1])
    }

    /// Gives the metadata of a second region of its memory.
    pub fn register_read_only(&mut self) -> Vec<u8> {
        self.child.ask(&Request::RegisterReadOnly)
    }

    pub fn notifications(&mut self) -> Blobs {
        self.child.ask(&Request::Notifications)
    }

    /// Waits for at least `count` notifications, and gives all that came.
    #[track_caller]
    pub fn collect(&mut self, count: usize) -> Blobs {
        let mut arrived = Vec::new();
        super::eventually("the notifications arrived", || {
            arrived.extend(self.notifications());
            arrived.len() >= count
        });
        arrived
    }

    /// Has it write or read `area` for longer than any test lasts.
    pub fn repeat(&mut self, operation: Operation, engine: &Engine, area: &Area) {
        let (engine, region) = (engine.metadata(), area.region.metadata());
        self.child.ask(&Request::Repeat { writes: operation == Operation::Write, engine, region })
    }

    pub fn bytes(&mut self) -> Vec<u8> {
        self.child.send(&Request::Bytes);
        self.child.raw_answer(self.size)
    }

    pub fn suspend(&self) {
        self.child.suspend();
    }

    pub fn resume(&self) {
        self.child.resume();
    }
}
