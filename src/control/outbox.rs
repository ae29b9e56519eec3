//! The commands that have yet to be given to the workers.

use crate::request::{Command, Port, Serial};
use crate::wire::Head;

#[derive(Default)]
pub(super) struct Outbox {
    commands: Vec<(usize, Command)>,
    last_serial: Serial,
}

impl Outbox {
    pub fn next_serial(&mut self) -> Serial {
        self.last_serial += 1;
        self.last_serial
    }

    #[inline]
    pub fn command(&mut self, worker: usize, command: Command) {
        self.commands.push((worker, command));
    }

    pub fn answer(&mut self, port: Port, head: Head) {
        self.command(port.worker, Command::Answer { port, head, tail: None });
    }

    pub fn drain(&mut self) -> impl Iterator<Item = (usize, Command)> {
        self.commands.drain(..)
    }
}
