//! An engine in a child process, which a test can kill or suspend.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde::{Deserialize, Serialize};
use slingrail::{Engine, Operation};

use super::{Area, Buffer, Kind, Way, engine};

const SERVES_BYTES: &str = "ENGINE_TEST_SERVES";

type Blobs = Vec<Vec<u8>>;

/// What a test asks of the child, one on each line.
#[derive(Serialize, Deserialize)]
enum Request {
    Notifications,
    Bytes,
    /// Moves its bytes to or from this engine's region, again and again, and answers at once.
    Repeat {
        writes: bool,
        engine: Vec<u8>,
        region: Vec<u8>,
    },
}

/// Prints the metadata of an engine and its region, and then answers each request.
pub fn serve_if_asked() -> bool {
    let Ok(wanted) = std::env::var(SERVES_BYTES) else { return false };
    // SAFETY: the call takes no pointer. A suspended child must not outlive a test that aborts.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
    let print = |blobs: Blobs| println!("{}", serde_json::to_string(&blobs).unwrap());
    let engine = engine("remote", &[]);
    let (kind, size): (Kind, usize) = serde_json::from_str(&wanted).unwrap();
    // GPU memory is entered at an odd offset.
    let skipped = if matches!(kind, Kind::Host) { 0 } else { 4099 };
    let area = Area::within(&engine, Buffer::new(kind, skipped + size), skipped, size);
    print(vec![engine.metadata(), area.region.metadata()]);
    let mut running = Vec::new();
    for line in io::stdin().lines() {
        match serde_json::from_str(&line.unwrap()).unwrap() {
            Request::Bytes => {
                io::stdout().write_all(&area.bytes()).and(io::stdout().flush()).unwrap()
            }
            Request::Notifications => {
                print(engine.notifications().into_iter().map(|note| note.message).collect())
            }
            Request::Repeat { writes, engine: peer, region } => {
                let (way, operation) = (
                    Way::load(&engine, &peer, &region),
                    if writes { Operation::Write } else { Operation::Read },
                );
                area.buffer.write(skipped, &vec![Remote::WRITTEN; size]);
                let transfer = way.prepare(operation, &area, &vec![(0, 0, size); 100_000]);
                transfer.post(None).unwrap();
                running.push((transfer, way));
                print(Vec::new());
            }
        }
    }
    true
}

pub struct Remote {
    child: Child,
    output: BufReader<ChildStdout>,
    size: usize,
    metadata: Blobs,
}

impl Remote {
    /// What it writes when it repeats a write.
    pub const WRITTEN: u8 = 0xa5;

    /// Starts one with `size` bytes of zeroed host memory.
    pub fn start(size: usize) -> Self {
        Self::with(Kind::Host, size, &[])
    }

    pub fn with(kind: Kind, size: usize, variables: &[(&str, &str)]) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.envs(variables.iter().copied());
        command.env(SERVES_BYTES, serde_json::to_string(&(kind, size)).unwrap());
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let mut remote = Self { child, output, size, metadata: Vec::new() };
        remote.metadata = remote.answer();
        remote
    }

    fn answer(&mut self) -> Blobs {
        serde_json::from_str(
            &(&mut self.output).lines().next().expect("the child has ended").unwrap(),
        )
        .unwrap()
    }

    pub fn way_from(&self, engine: &Engine) -> Way {
        Way::load(engine, &self.metadata[0], &self.metadata[1])
    }

    fn ask(&self, request: &Request) {
        let line = serde_json::to_string(request).unwrap();
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn notifications(&mut self) -> Blobs {
        self.ask(&Request::Notifications);
        self.answer()
    }

    /// Has it write or read `area` for longer than any test lasts.
    pub fn repeat(&mut self, operation: Operation, engine: &Engine, area: &Area) {
        let (engine, region) = (engine.metadata(), area.region.metadata());
        self.ask(&Request::Repeat { writes: operation == Operation::Write, engine, region });
        self.answer();
    }

    pub fn bytes(&mut self) -> Vec<u8> {
        self.ask(&Request::Bytes);
        let mut bytes = vec![0; self.size];
        self.output.read_exact(&mut bytes).map(|()| bytes).unwrap()
    }

    pub fn suspend(&self) {
        self.signal(libc::SIGSTOP);
        // SAFETY: the status may be null.
        unsafe { libc::waitpid(self.child.id() as i32, std::ptr::null_mut(), libc::WUNTRACED) };
    }

    pub fn resume(&self) {
        self.signal(libc::SIGCONT);
    }

    fn signal(&self, signal: i32) {
        // SAFETY: the call takes no pointer, and the child has not been reaped.
        assert_eq!(unsafe { libc::kill(self.child.id() as i32, signal) }, 0);
    }
}

/// Kills it.
impl Drop for Remote {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}
