//! Runs each test in a process of its own, since providers read their variables once and the
//! simulators' faults and counters are the process's.

use std::env;
use std::io::{self, Write};
use std::process::{Command, ExitCode};
use std::sync::Mutex;

use libtest_mimic::{Arguments, Completion, Failed, Trial};

use super::child::{PLAYS, Role};
use super::remote;

const RUNS_TEST: &str = "ENGINE_TEST";
const DEADLINE_SECONDS: u32 = 300;

/// The simulated nodes that no test is using. Each test has its NICs' ports and limits to itself.
static FREE_NODES: Mutex<Vec<usize>> = Mutex::new(Vec::new());
const NODES: usize = 8;

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

pub struct Test {
    pub path: &'static str,
    pub variables: &'static [(&'static str, &'static str)],
    pub body: fn(),
}

#[derive(Clone, Copy)]
pub enum Needs {
    Nothing,
    Rocm,
    Cxi,
}

/// Lists a module's tests, each with its environment variables. One that is left out is dead code,
/// which the lints refuse.
macro_rules! tests {
    ($($name:ident $({ $($variable:ident = $value:literal),* })?),* $(,)?) => {
        pub const TESTS: &[$crate::rig::Test] = &[$($crate::rig::Test {
            path: concat!(module_path!(), "::", stringify!($name)),
            variables: &[$($((stringify!($variable), $value)),*)?],
            body: $name,
        }),*];
    };
}
pub(crate) use tests;

pub fn main(modules: &[(Needs, &'static [Test])], roles: &[Role]) -> ExitCode {
    let tests = modules.iter().flat_map(|&(needs, tests)| tests.iter().map(move |t| (needs, t)));
    if let Ok(path) = env::var(RUNS_TEST) {
        // SAFETY: the call takes no pointer. Its signal ends a process that hangs.
        unsafe { libc::alarm(DEADLINE_SECONDS) };
        tracing_subscriber::fmt().with_max_level(tracing::Level::INFO).with_writer(|| Log).init();
        if let Ok(role) = env::var(PLAYS) {
            // SAFETY: the call takes no pointer. A suspended child must not outlive a test that aborts.
            unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
            let roles = roles.iter().chain([&remote::ROLE]);
            roles.filter(|(name, _)| *name == role).for_each(|(_, play)| play());
        } else {
            tests.filter(|(_, test)| test.path == path).for_each(|(_, test)| (test.body)());
        }
        return ExitCode::SUCCESS;
    }
    let mut arguments = Arguments::from_args();
    arguments.test_threads = Some(arguments.test_threads.unwrap_or(4).min(NODES));
    FREE_NODES.lock().unwrap().extend(0..NODES);
    let trials = tests.map(|(needs, test)| {
        Trial::ignorable_test(test.path.trim_start_matches("engine::"), move || run(needs, test))
    });
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

fn run(needs: Needs, test: &Test) -> Result<Completion, Failed> {
    let lacks = |variable| env::var_os(variable).is_none();
    match needs {
        Needs::Rocm if lacks("SIM_ROCM_DIR") => {
            return Ok(Completion::ignored_with("needs scripts/with-sim rocm"));
        }
        Needs::Cxi if lacks("SIM_CXI_RUN") => {
            return Ok(Completion::ignored_with("needs scripts/with-sim cxi"));
        }
        _ => {}
    }
    let mut command = Command::new(env::current_exe()?);
    if lacks("FI_PROVIDER") {
        // Left to itself, tcp would listen on the machine's own interfaces.
        command.env("FI_PROVIDER", "shm");
    }
    let node = FREE_NODES.lock().unwrap().pop().expect("there is a node for each thread");
    command.env(RUNS_TEST, test.path).env("SIM_CXI_NODE", node.to_string());
    let output = command.envs(test.variables.iter().copied()).output();
    FREE_NODES.lock().unwrap().push(node);
    let output = output?;
    if !output.status.success() {
        return Err(
            format!("{}\n{}", output.status, String::from_utf8_lossy(&output.stderr)).into()
        );
    }
    Ok(Completion::Completed)
}

struct Log;

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().unwrap().extend(bytes);
        io::stderr().write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Whoever logs waits until the result is dropped, as on a full pipe.
pub fn block_log() -> impl Sized {
    LOG.lock().unwrap()
}

/// How many warnings of this process contain `words`.
pub fn warnings(words: &str) -> usize {
    logged("WARN", words)
}

/// All but the one about `cxi4`, whose link is always down.
pub fn unusual_warnings() -> usize {
    warnings("") - warnings("cxi4")
}

/// Runs another test to its end, in a process with these variables. Gives what it printed.
#[track_caller]
pub fn run_with(path: &str, variables: &[(&str, &str)]) -> String {
    let mut command = Command::new(env::current_exe().unwrap());
    let output = command.env(RUNS_TEST, path).envs(variables.iter().copied()).output().unwrap();
    assert!(output.status.success(), "{variables:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn logged(level: &str, words: &str) -> usize {
    let log = String::from_utf8_lossy(&LOG.lock().unwrap()).into_owned();
    log.lines().filter(|line| line.contains(level) && line.contains(words)).count()
}
