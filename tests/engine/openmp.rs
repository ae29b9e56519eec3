//! The CPUs of an engine's threads, when GNU's or LLVM's OpenMP has bound the thread that makes it.

use std::process::Command;
use std::{env, fs};

use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};

use crate::rig::*;

tests! {
    threads_get_the_cpus_of_the_process,
    a_binding_of_the_whole_process_holds,
    a_binding_that_the_application_makes_later_holds,
    a_runtime_that_has_not_started_is_left_so { KMP_AFFINITY = "compact" },
}

pub const BOUND: child::Role = ("bound by OpenMP", open_an_engine);

const GNU: &str = "libgomp.so.1";
const LLVM: &str = "libomp.so.5";

fn cpus_of(thread: Option<Pid>) -> Option<Vec<usize>> {
    let set = sched_getaffinity(thread).ok()?;
    Some((0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect())
}

fn own_cpus() -> Vec<usize> {
    cpus_of(None).unwrap()
}

fn bind_to(cpu: usize) {
    let mut set = CpuSet::new();
    set.set(cpu);
    sched_setaffinity(None, &set).unwrap();
}

/// Loads the runtime for good, and calls a function that takes no argument or ignores it.
fn call(runtime: &str, function: &str) -> i32 {
    // SAFETY: the runtimes can be loaded at any time, and the functions named have this type.
    unsafe {
        let library = Box::leak(Box::new(libloading::Library::new(runtime).unwrap()));
        library.get::<unsafe extern "C" fn(usize) -> i32>(function.as_bytes()).unwrap()(0)
    }
}

/// The CPUs of each thread of ours.
fn engines_cpus() -> Vec<Vec<usize>> {
    let cpus = |task: fs::DirEntry| {
        let name = fs::read_to_string(task.path().join("comm")).ok()?;
        let id = Pid::from_raw(task.file_name().to_str()?.parse().ok()?);
        cpus_of(id).filter(|_| name.starts_with("slingrail"))
    };
    let list = || Vec::from_iter(fs::read_dir("/proc/self/task").unwrap().flatten().flat_map(cpus));
    eventually("the threads have their names", || list().len() >= 2);
    list()
}

/// Answers with the caller's CPUs, the number of rails and threads, and each thread's CPUs.
fn open_an_engine() {
    // LLVM's binds at its first use.
    call(&env::var("RUNTIME").unwrap(), "omp_get_num_places");
    env::var("THEN_BIND_TO").iter().for_each(|cpu| bind_to(cpu.parse().unwrap()));
    let (before, _engine) = (own_cpus(), engine("bound", &[]));
    assert_eq!(own_cpus(), before, "the caller's binding has changed");
    let workers = (1..100).find(|count| logged("INFO", &format!(" has {count} threads")) > 0);
    child::answer((before, workers, engines_cpus()));
}

struct Seen {
    caller: Vec<usize>,
    workers: usize,
    threads: Vec<Vec<usize>>,
}

/// `words` are those of `env`: variables, and then perhaps a launcher.
fn run(runtime: &str, words: &str) -> Seen {
    let mut command = Command::new("env");
    command.args(words.split_whitespace()).arg(env::current_exe().unwrap());
    let output = command.env(child::PLAYS, BOUND.0).env("RUNTIME", runtime).output().unwrap();
    assert!(output.status.success(), "{words}: {}", String::from_utf8_lossy(&output.stderr));
    let (caller, workers, threads) = serde_json::from_slice(&output.stdout).unwrap();
    Seen { caller, workers, threads }
}

fn first_and_last_cpu() -> (usize, usize) {
    let [first, .., last] = own_cpus()[..] else { panic!("these tests need two CPUs") };
    (first, last)
}

fn threads_get_the_cpus_of_the_process() {
    let ((_, last), unbound) = (first_and_last_cpu(), run(GNU, ""));
    for (runtime, words) in [
        (GNU, "OMP_PROC_BIND=true OMP_PLACES=threads"),
        (GNU, &format!("OMP_PLACES={{{last}}}")),
        (GNU, &format!("GOMP_CPU_AFFINITY={last}")),
        // The thread is then bound before any code of ours has run.
        (GNU, &format!("LD_PRELOAD={GNU} OMP_PLACES=threads")),
        (GNU, &format!("LD_PRELOAD={GNU} OMP_PLACES=threads(1)")),
        (LLVM, "OMP_PROC_BIND=spread OMP_PLACES=threads"),
        (LLVM, "KMP_AFFINITY=granularity=fine,compact"),
        (LLVM, &format!("KMP_AFFINITY=granularity=fine,explicit,proclist=[{last}]")),
    ] {
        let Seen { caller, workers, threads } = run(runtime, words);
        assert_eq!((caller.len(), workers), (1, unbound.workers), "{runtime}, {words}");
        assert!(threads.iter().all(|cpus| *cpus == own_cpus()), "{runtime}, {words}: {threads:?}");
    }
}

fn a_binding_of_the_whole_process_holds() {
    let (first, last) = first_and_last_cpu();
    for (runtime, variables) in [
        (GNU, ""),
        (GNU, "OMP_PROC_BIND=true"),
        (GNU, &format!("GOMP_CPU_AFFINITY={last},{first}")),
        (GNU, &format!("GOMP_CPU_AFFINITY={first},{last}")),
        (LLVM, ""),
        (LLVM, "KMP_AFFINITY=granularity=fine,compact"),
    ] {
        let Seen { threads, .. } = run(runtime, &format!("{variables} taskset -c {last}"));
        assert!(threads.iter().all(|cpus| *cpus == [last]), "{runtime}, {variables}: {threads:?}");
    }
}

fn a_binding_that_the_application_makes_later_holds() {
    let (first, last) = first_and_last_cpu();
    for (runtime, variables) in [(GNU, ""), (LLVM, ""), (GNU, &format!("OMP_PLACES={{{first}}}"))] {
        let Seen { threads, .. } = run(runtime, &format!("{variables} THEN_BIND_TO={last}"));
        assert!(threads.iter().all(|cpus| *cpus == [last]), "{runtime}, {variables}: {threads:?}");
    }
}

fn a_runtime_that_has_not_started_is_left_so() {
    bind_to(own_cpus()[0]);
    assert_eq!(call(LLVM, "__kmpc_global_num_threads"), 0);
    let _engine = engine("a", &[]);
    assert_eq!(call(LLVM, "__kmpc_global_num_threads"), 0);
}
