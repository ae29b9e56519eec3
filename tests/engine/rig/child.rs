//! A child process that plays a part in a test, and answers its requests line by line.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{ChildStdout, Command, Stdio};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub const PLAYS: &str = "ENGINE_TEST_ROLE";

/// A part's name, and what plays it.
pub type Role = (&'static str, fn());

/// It is killed when dropped.
pub struct Child {
    process: std::process::Child,
    output: BufReader<ChildStdout>,
}

impl Child {
    pub fn start((name, _): Role, variables: &[(&str, &str)]) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env(PLAYS, name).envs(variables.iter().copied());
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(process.stdout.take().unwrap()), process }
    }

    pub fn send(&self, request: &impl Serialize) {
        let line = serde_json::to_string(request).unwrap();
        writeln!(self.process.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn answer<T: DeserializeOwned>(&mut self) -> T {
        let line = (&mut self.output).lines().next().expect("the child has ended").unwrap();
        serde_json::from_str(&line).unwrap()
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &impl Serialize) -> T {
        self.send(request);
        self.answer()
    }

    pub fn raw_answer(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.output.read_exact(&mut bytes).map(|()| bytes).unwrap()
    }

    pub fn suspend(&self) {
        self.signal(libc::SIGSTOP);
        // SAFETY: the status may be null.
        unsafe { libc::waitpid(self.process.id() as i32, std::ptr::null_mut(), libc::WUNTRACED) };
    }

    pub fn resume(&self) {
        self.signal(libc::SIGCONT);
    }

    fn signal(&self, signal: i32) {
        // SAFETY: the call takes no pointer, and the child has not been reaped.
        assert_eq!(unsafe { libc::kill(self.process.id() as i32, signal) }, 0);
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

/// In the child, the requests as they come.
pub fn requests<T: DeserializeOwned>() -> impl Iterator<Item = T> {
    io::stdin().lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap())
}

pub fn answer(value: impl Serialize) {
    println!("{}", serde_json::to_string(&value).unwrap());
}
