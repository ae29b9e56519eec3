//! Runs the tests one at a time, since the simulator's counters and controls are the process's.

use std::process::{Command, ExitCode};
use std::sync::Mutex;

use libtest_mimic::{Arguments, Completion, Failed, Trial};

use super::Simulator;

const IS_CHILD: &str = "GPU_TEST_CHILD";

static RUNNING: Mutex<String> = Mutex::new(String::new());

pub type Outcome<T = ()> = Result<T, Stop>;
pub type Test = (&'static str, fn() -> Outcome);

pub enum Stop {
    Skipped(String),
    Failed(String),
}

impl Stop {
    pub fn skip(reason: &str) -> Self {
        Self::Skipped(reason.into())
    }
}

impl<E: std::error::Error> From<E> for Stop {
    #[track_caller]
    fn from(error: E) -> Self {
        Self::Failed(format!("{}: {error}", std::panic::Location::caller()))
    }
}

/// Lists a module's tests. One that is left out is dead code, which the lints refuse.
macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        pub const TESTS: &[$crate::rig::Test] =
            &[$((concat!(module_path!(), "::", stringify!($name)), $name)),*];
    };
}
pub(crate) use tests;

pub fn run(modules: &[&[Test]]) -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads = Some(1);
    let trial = |&(path, test): &Test| {
        let name = path.trim_start_matches("gpu::");
        Trial::ignorable_test(name, move || run_one(name, test))
    };
    libtest_mimic::run(&arguments, modules.concat().iter().map(trial).collect()).exit_code()
}

fn run_one(name: &str, test: fn() -> Outcome) -> Result<Completion, Failed> {
    *RUNNING.lock().unwrap() = name.into();
    let simulator = (!is_child()).then(|| Simulator::find().ok()).flatten();
    let watched = move || match simulator {
        Some(simulator) => simulator.watch(test),
        None => test(),
    };
    // A new thread has no current device or last error from an earlier test.
    let thread = std::thread::Builder::new().name(name.into());
    match thread.spawn(watched)?.join() {
        Ok(Ok(())) => Ok(Completion::Completed),
        Ok(Err(Stop::Skipped(reason))) => Ok(Completion::ignored_with(reason)),
        Ok(Err(Stop::Failed(reason))) => Err(reason.into()),
        Err(_) => Err("panicked; the message is above".into()),
    }
}

pub fn is_child() -> bool {
    std::env::var_os(IS_CHILD).is_some()
}

/// Runs `body` in a new process with these variables, where no runtime has been loaded yet.
pub fn in_child(variables: &[(&str, &str)], body: impl FnOnce() -> Outcome) -> Outcome {
    if is_child() {
        return body();
    }
    let output = Command::new(std::env::current_exe()?)
        .args(["--exact", &RUNNING.lock().unwrap().clone()])
        .env(IS_CHILD, "1")
        .envs(variables.iter().copied())
        .output()?;
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    let passed = output.status.success() && out.contains(" 1 passed");
    assert!(passed, "the child: {}\n{out}{err}", output.status);
    Ok(())
}
