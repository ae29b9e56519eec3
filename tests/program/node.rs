//! Hosts for the program to run on, each with its own name, network, `/dev/shm` and `/sys`.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::rc::Rc;
use std::{env, fs};

use tempfile::TempDir;

use crate::{Outcome, PROGRAM, isolated};

pub struct Node {
    /// Keeps the namespaces until its stdin closes.
    holder: Child,
    home: Rc<TempDir>,
}

impl Node {
    /// `alpha`, whose `eth0` leads nowhere.
    pub fn new() -> Self {
        let node = Self::first();
        node.run("ip link add eth0 type veth peer name far && ip link set far up").succeeds();
        node.bring_up("eth0", "10.0.0.1");
        node
    }

    /// `alpha` and `beta`, which share a home directory. `ethN` has 10.0.N.1 and 10.0.N.2.
    pub fn pair(links: usize) -> [Self; 2] {
        let alpha = Self::first();
        let beta = Self::start(alpha.enter("unshare"), "beta", alpha.home.clone());
        for link in 0..links {
            let (name, other) = (format!("eth{link}"), beta.holder.id());
            alpha
                .run(&format!("ip link add {name} type veth peer name {name} netns {other}"))
                .succeeds();
            beta.run(&format!("ip link set {name} up")).succeeds();
            alpha.bring_up(&name, &format!("10.0.{link}.1"));
            beta.bring_up(&name, &format!("10.0.{link}.2"));
        }
        [alpha, beta]
    }

    fn first() -> Self {
        let mut unshare = isolated("unshare");
        unshare.arg("--map-root-user");
        Self::start(unshare, "alpha", Rc::new(tempfile::tempdir().unwrap()))
    }

    fn start(mut unshare: Command, name: &str, home: Rc<TempDir>) -> Self {
        let script = format!(
            "PATH=$PATH:/usr/sbin; hostname {name}; ip link set lo up; mount -t tmpfs none /dev/shm; \
             mount -t sysfs none /sys; echo ready; exec cat"
        );
        unshare.args(["--net", "--uts", "--mount", "sh", "-ec", &script]);
        let mut holder = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let ready = BufReader::new(holder.stdout.take().unwrap()).lines().next();
        assert!(ready.is_some(), "these tests need user and network namespaces");
        Self { holder, home }
    }

    /// libfabric lists an interface only once the kernel has noticed its carrier.
    fn bring_up(&self, name: &str, address: &str) {
        self.run(&format!(
            "ip address add {address}/24 dev {name} && ip link set {name} up &&
             for _ in $(seq 500); do ip link show {name} | grep -q 'state UP' && exit; sleep 0.01; done; false"
        ))
        .succeeds();
    }

    fn enter(&self, program: &str) -> Command {
        let mut command = isolated("nsenter");
        command.args(["--user", "--preserve-credentials", "--net", "--uts", "--mount", "--target"]);
        command
            .arg(self.holder.id().to_string())
            .arg(format!("--wd={}", self.path("").display()))
            .arg(program);
        command
    }

    /// A file in the home directory, which is also the current one.
    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// A shell that has `slingrail` and the scripts on its path.
    fn shell(&self, script: &str) -> Command {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let ours =
            [Path::new(PROGRAM).parent().unwrap().into(), root.join("scripts"), "/usr/sbin".into()];
        let path = env::join_paths(
            ours.into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap())),
        );
        let caches = env::var_os("XDG_CACHE_HOME")
            .map_or(env::home_dir().unwrap().join(".cache"), PathBuf::from);
        let cache = env::var_os("SLINGRAIL_CACHE").map_or(caches.join("slingrail"), PathBuf::from);
        let mut command = self.enter("bash");
        command.args(["-c", script]).env("PATH", path.unwrap()).env("HOME", self.path(""));
        command.env("SLINGRAIL_CACHE", cache).env("ROOT", root).stdin(Stdio::null());
        command
    }

    pub fn run(&self, script: &str) -> Outcome {
        Outcome::of(&mut self.shell(script))
    }

    /// Starts one command.
    pub fn spawn(&self, command: &str) -> Running {
        let mut shell = self.shell(&format!("exec env {command}"));
        let mut child = shell.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Running { stderr: BufReader::new(child.stderr.take().unwrap()), child: Some(child) }
    }

    /// Builds a shared library in the home directory.
    pub fn library(&self, name: &str, source: &str) {
        fs::write(self.path("source.c"), source).unwrap();
        self.run(&format!("cc -Wall -Werror -shared -fPIC source.c -o {name}")).succeeds();
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.holder.wait().unwrap();
    }
}

/// A process, which is killed if it is dropped unfinished.
pub struct Running {
    child: Option<Child>,
    stderr: BufReader<ChildStderr>,
}

impl Running {
    pub fn id(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    #[track_caller]
    pub fn wait_until_it_says(&mut self, words: &str) {
        let mut lines = (&mut self.stderr).lines();
        assert!(
            lines.any(|line| line.unwrap().contains(words)),
            "it ended without saying {words:?}"
        );
    }

    pub fn finish(mut self) -> Outcome {
        let outcome = Outcome::from(self.child.take().unwrap().wait_with_output().unwrap());
        Outcome { stderr: std::io::read_to_string(&mut self.stderr).unwrap(), ..outcome }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }
}
