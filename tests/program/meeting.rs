//! How the two processes of `selftest` and `bench` find and admit each other, and that no wait is
//! without an end.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::column;
use crate::node::Node;

const QUICK_BENCH: &str = "slingrail bench --sizes 1MiB --iterations 2 --json";

#[test]
fn two_ranks_meet_by_the_variables_of_each_launcher() {
    let [alpha, beta] = Node::pair(1);
    for (rank, others, command) in [
        (
            "SLURM_PROCID",
            "SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7 SLURM_STEP_ID=0",
            "slingrail selftest --json",
        ),
        // Flux inside a Slurm step, and mpiexec inside a batch script.
        (
            "FLUX_TASK_RANK",
            "FLUX_JOB_SIZE=2 FLUX_JOB_ID=f2 SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=8",
            QUICK_BENCH,
        ),
        (
            "OMPI_COMM_WORLD_RANK",
            "OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=5 SLURM_PROCID=0",
            QUICK_BENCH,
        ),
    ] {
        let second = beta.spawn(&format!("{rank}=1 {others} {command}"));
        let report = alpha.run(&format!("{rank}=0 {others} {command}")).succeeds().json();
        assert_eq!(column(&report["machines"], "host"), ["alpha", "beta"]);
        assert_eq!(second.finish().succeeds().stdout, "");
        assert_eq!(fs::read_dir(alpha.path(".slingrail")).unwrap().count(), 0);
    }
}

#[test]
fn two_ranks_run_under_a_real_mpiexec() {
    let node = Node::new();
    let mpiexec = "mpiexec.hydra -launcher fork -hosts 127.0.0.1 -iface lo";
    for command in ["slingrail selftest --memory gpu --json", QUICK_BENCH] {
        let report =
            node.run(&format!("with-sim cxi -- {mpiexec} -n 2 {command}")).succeeds().json();
        assert_eq!(report["manner"], "two ranks under a PMI launcher");
    }
    node.run(&format!("{mpiexec} -n 3 slingrail selftest")).fails(2, "started 3 ranks");
}

#[test]
fn a_batch_script_is_no_rank() {
    let report =
        Node::new().run(&format!("SLURM_PROCID=0 SLURM_NTASKS=2 {QUICK_BENCH}")).succeeds().json();
    assert_eq!(report["manner"], "two processes on this host");
}

#[test]
fn the_invitation_of_a_killed_run_does_no_harm() {
    let [alpha, beta] = Node::pair(1);
    let rank = |rank| format!("PMI_RANK={rank} PMI_SIZE=2 {QUICK_BENCH}");
    let killed = alpha.spawn(&rank(0));
    alpha
        .run("for _ in $(seq 1000); do ls .slingrail/bench-* && exit; sleep 0.01; done; false")
        .succeeds();
    drop(killed);
    beta.run(&format!("{} --wait 300ms", rank(1))).fails(1, "Connection refused");
    let second = beta.spawn(&rank(1));
    alpha.run(&rank(0)).succeeds();
    second.finish().succeeds();
}

#[test]
fn only_a_caller_with_the_key_is_admitted() {
    let [alpha, beta] = Node::pair(1);
    let mut listener = alpha.spawn("slingrail bench --listen 10.0.0.1:4000");
    listener.wait_until_it_says("--connect 10.0.0.1:4000");
    let key = alpha.path(".slingrail/key");
    assert_eq!(key.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let join = format!("{QUICK_BENCH} --connect 10.0.0.1:4000");
    beta.run(&format!("SLINGRAIL_KEY=0123456789abcdef {join}")).fails(1, "does not share the key");
    listener.wait_until_it_says("turned 10.0.0.2");
    // A stranger gets the greeting, a challenge and a refusal.
    let stranger = "exec 3<>/dev/tcp/10.0.0.1/4000; printf %064d 0 >&3; wc -c <&3";
    assert_eq!(beta.run(stranger).succeeds().stdout, "80\n");

    beta.run(&format!("SLINGRAIL_KEY=short {join}")).fails(2, "too easy to guess");
    beta.run(&format!("mkdir -p other/.slingrail; install -m 644 .slingrail/key other/.slingrail; HOME=$PWD/other {join}"))
        .fails(1, "other users have access");
    beta.run(&format!("SLINGRAIL_KEY=$(cat .slingrail/key) HOME=/nowhere {join}")).succeeds();
    listener.finish().succeeds();
}

#[test]
fn a_peer_that_never_comes_is_given_up() {
    let node = Node::new();
    node.run("slingrail selftest --listen 4000 --wait 200ms")
        .fails(1, "nobody joined on alpha:4000 within 200ms");
    node.run("slingrail selftest --connect 127.0.0.1 --wait 200ms").fails(1, "Connection refused");
    node.run("PMI_RANK=0 PMI_SIZE=2 slingrail selftest --wait 200ms")
        .fails(1, "rank 1 did not join");
    node.run("PMI_RANK=1 PMI_SIZE=2 slingrail selftest --wait 200ms")
        .fails(1, "a directory that both nodes see");
    node.run("slingrail selftest --connect 127.0.0.1:port").fails(2, "HOST:PORT");
    node.run("slingrail selftest --listen 10.9.9.9").fails(1, "cannot listen");
    node.run("slingrail selftest --wait 0").fails(2, "it takes a duration");
}

#[test]
fn a_peer_that_dies_or_hangs_ends_the_run() {
    let [alpha, beta] = Node::pair(1);
    let start = |wait| {
        let mut listener =
            alpha.spawn(&format!("SLINGRAIL_LOG=info slingrail bench --listen --wait {wait}"));
        let leader = beta.spawn(
            "SLINGRAIL_TIMEOUT=2s slingrail bench --connect 10.0.0.1 --sizes 1MiB --time 1h",
        );
        listener.wait_until_it_says("registered");
        (listener, leader)
    };
    let (listener, leader) = start("1min");
    drop(listener);
    leader.finish().fails(1, "sweep, 1 x 1 MiB: ");

    let (listener, leader) = start("4s");
    beta.run(&format!("kill -STOP {}", leader.id())).succeeds();
    listener.finish().fails(1, "said nothing for 4s");
}

#[test]
fn both_sides_learn_why_they_cannot_work_together() {
    let [alpha, beta] = Node::pair(1);
    for (listen, code, reason) in [
        ("slingrail bench --listen", 2, "run the same on both sides"),
        ("SLINGRAIL_NICS=hsn7 slingrail selftest --listen", 1, "nics=hsn7"),
    ] {
        let listener = alpha.spawn(listen);
        beta.run("slingrail selftest --connect 10.0.0.1").fails(code, reason);
        listener.finish().fails(code, reason);
    }
}
