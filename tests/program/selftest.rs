//! `slingrail selftest`: what it covers, what it reports, and that it notices a fault.

use std::fs;

use serde_json::Value;

use crate::column;
use crate::node::Node;

/// A kernel that claims to have made its large copies between processes.
pub const LOSSY_COPY: &str = r#"
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>
ssize_t process_vm_writev(pid_t pid, const struct iovec *ours, unsigned long count,
                          const struct iovec *theirs, unsigned long their_count, unsigned long flags) {
    if (count == 1 && ours->iov_len > 4096) return ours->iov_len;
    return syscall(SYS_process_vm_writev, pid, ours, count, theirs, their_count, flags);
}"#;

/// Has the simulated ROCm lose one launch of a kernel, and compile no sooner than a real one.
const LOST_LAUNCH: &str = r#"
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>
static void (*hold)(const char *);
static void *compile_later(void *unused) {
    sleep(3);
    hold(NULL);
    return NULL;
}
__attribute__((constructor)) static void lose_a_launch(void) {
    pthread_t thread;
    void *hip = dlopen("libamdhip64.so.7", RTLD_NOW);
    void (*fail)(const char *, unsigned long, int) = dlsym(hip, "sim_rocm_fail_call");
    fail("hipModuleLaunchKernel", atoi(getenv("LOST_LAUNCH")), 0);
    hold = dlsym(hip, "sim_rocm_hold_call");
    hold("hiprtcCompileProgram");
    pthread_create(&thread, NULL, compile_later, NULL);
}"#;

/// For each case its rail, memory, path and carriers, which must be the same in both directions.
fn cases(report: &Value) -> Vec<String> {
    let describe = |case: &Value| {
        let outcomes = &case["outcomes"];
        assert_eq!(column(outcomes, "direction"), ["write", "read"], "{case}");
        assert_eq!(column(outcomes, "bytes"), ["5769240", "5769240"]);
        let rewrites = if case["memory"] == "host" { "0" } else { "32" };
        assert_eq!(column(outcomes, "rewrites"), [rewrites; 2]);
        assert_eq!(outcomes[0]["path"], outcomes[1]["path"]);
        format!(
            "{} {} {} {}",
            case["rail"], case["memory"], outcomes[0]["path"], outcomes[0]["rails"]
        )
        .replace('"', "")
    };
    report["cases"].as_array().unwrap().iter().map(describe).collect()
}

#[test]
fn without_arguments_it_tests_this_host_and_writes_a_report() {
    let node = Node::new();
    let text = node.run("SLINGRAIL_KEY=not-for-the-report FI_LOG_LEVEL=warn slingrail selftest --report bug.txt").succeeds().stdout;
    for expected in [
        "two processes on this host",
        "tcp on eth0",
        "FI_LOG_LEVEL=warn",
        "skipped gpu memory",
        "PASSED",
    ] {
        assert!(text.contains(expected), "{text}");
    }
    assert!(!text.contains("not-for-the-report"));
    assert_eq!(fs::read_to_string(node.path("bug.txt")).unwrap(), text);
    node.run("slingrail selftest --memory host,vmm").fails(3, "cannot test vmm memory");
    node.run("SLINGRAIL_TIMEOUT=soon slingrail selftest").fails(2, "SLINGRAIL_TIMEOUT");
    node.run("slingrail selftest --gpu 3").fails(2, "--gpu 3 names no GPU");
}

#[test]
fn between_two_hosts_it_covers_each_memory_on_each_rail() {
    let [alpha, beta] = Node::pair(2);
    let listener = alpha.spawn("with-sim rocm -- slingrail selftest --listen --json");
    let report =
        beta.run("with-sim rocm -- slingrail selftest --connect 10.0.0.1 --json").succeeds().json();
    assert_eq!(listener.finish().succeeds().json(), report);
    assert_eq!(column(&report["machines"], "host"), ["beta", "alpha"]);
    let expected =
        [("default", "eth0,eth1"), ("eth0", "eth0"), ("eth1", "eth1")].map(|(rail, carriers)| {
            ["host direct", "gpu staged", "vmm staged"]
                .map(|way| format!("{rail} {way} [{carriers}]"))
        });
    assert_eq!(cases(&report), expected.concat());
    assert!(report["warnings"].to_string().contains("tcp takes no GPU memory"), "{report}");
}

#[test]
fn within_a_host_gpu_memory_is_mapped() {
    let report = Node::new().run("with-sim rocm -- slingrail selftest --json").succeeds().json();
    let expected = ["host direct", "gpu mapped", "vmm mapped"];
    assert_eq!(cases(&report)[..3], expected.map(|way| format!("default {way} [host]")));
    let places = &report["cases"][1]["places"];
    assert_ne!(places[0], places[1], "a GPU caches another's memory in a way of its own");
}

/// What its first case says when each process loses its `nth` launch of a kernel.
fn with_a_lost_launch(nth: u32, settings: &str) -> String {
    let node = Node::new();
    node.library("lost.so", LOST_LAUNCH);
    let faulty = format!("LD_PRELOAD=./lost.so LOST_LAUNCH={nth} {settings}");
    let command = format!("with-sim rocm -- env {faulty} slingrail selftest --memory gpu --json");
    let report = node.run(&command).fails(1, "of 2 cases failed").json();
    column(&report["cases"], "error").swap_remove(0)
}

#[test]
fn the_first_small_pieces_are_packed_by_the_kernel() {
    let error = with_a_lost_launch(1, "SLINGRAIL_GPU_PATH=staged");
    assert!(error.starts_with("write: ") && error.contains("257-byte piece"), "{error}");
}

#[test]
fn old_bytes_after_a_rewrite_are_noticed() {
    let error = with_a_lost_launch(30, "");
    assert!(error.starts_with("write: rewrite "), "{error}");
}

#[test]
fn rails_without_a_namesake_are_tested_too() {
    let [alpha, beta] = Node::pair(1);
    alpha.run("ip link set eth0 down && ip link set eth0 name hsn0 up && until ip link show hsn0 | grep -q 'state UP'; do sleep 0.01; done").succeeds();
    let listener = alpha.spawn("slingrail selftest --listen");
    let report = beta.run("slingrail selftest --connect 10.0.0.1 --json").succeeds().json();
    listener.finish().succeeds();
    assert_eq!(column(&report["cases"], "rail"), ["default", "eth0", "peer's hsn0"]);
}

#[test]
fn on_cxi_each_nic_carries_the_memory_of_a_gpu_near_it() {
    let report = Node::new().run("with-sim cxi -- slingrail selftest --json").succeeds().json();
    let expected = [0, 1, 2, 3].map(|nic| {
        ["host", "gpu", "vmm"].map(|memory| format!("cxi{nic} {memory} direct [cxi{nic}]"))
    });
    assert_eq!(cases(&report)[3..], expected.concat());
    assert_eq!(report["cases"][13]["places"][1], "HIP device 6");
}

#[test]
fn it_keeps_to_the_settings_and_names_a_fallback() {
    let settings = "SIM_CXI_REFUSE_VMM=1 SLINGRAIL_NICS=cxi1,cxi2";
    let report = Node::new().run(&format!(
        "with-sim cxi -- env {settings} slingrail selftest --memory vmm --gpu 2 --json"
    ));
    let report = report.succeeds().json();
    assert_eq!(cases(&report)[1..], ["cxi1 vmm staged [cxi1]", "cxi2 vmm staged [cxi2]"]);
    assert_eq!(report["cases"][2]["places"][1], "HIP device 2");
    assert!(report["warnings"].to_string().contains("refused it"), "{report}");
}

#[test]
fn a_dead_rail_fails_on_both_sides_although_failover_hides_it() {
    let [alpha, beta] = Node::pair(2);
    beta.run("ip route add blackhole 10.0.1.1/32").succeeds();
    alpha.run("ip route add blackhole 10.0.1.2/32").succeeds();
    let listener = alpha.spawn("SLINGRAIL_TIMEOUT=3s slingrail selftest --listen");
    let outcome = beta
        .run("SLINGRAIL_TIMEOUT=3s slingrail selftest --connect 10.0.0.1 --json")
        .fails(1, "1 of 3 cases failed");
    let errors = column(&outcome.json()["cases"], "error");
    assert!(errors[..2] == ["null", "null"] && errors[2].starts_with("write: "), "{errors:?}");
    let text = listener.finish().fails(1, "1 of 3 cases failed").stdout;
    assert!(text.lines().any(|line| line.starts_with("eth1") && line.contains("FAILED")), "{text}");
}

#[test]
fn bytes_that_never_arrive_are_noticed() {
    let node = Node::new();
    node.library("lossy.so", LOSSY_COPY);
    let text =
        node.run("LD_PRELOAD=./lossy.so slingrail selftest").fails(1, "1 of 2 cases failed").stdout;
    assert!(text.contains("never arrived: offset"), "{text}");
}
