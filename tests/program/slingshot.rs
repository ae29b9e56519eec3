//! A machine that has Slingshot NICs never uses tcp in silence, and ROCr is loaded once.

use crate::doctor::Findings;
use crate::node::Node;

/// Runs a command with the choice of provider left open, and every simulated link down.
const ALL_DOWN: &str = r#"with-sim cxi -- env -u FI_PROVIDER python3 -c "
import ctypes, os, sys
ctypes.CDLL(os.environ['SIM_CXI_LIBRARY']).sim_cxi_set_link(-1, -1, 0)
os.execvp('env', ['env', *sys.argv[1:]])""#;

#[test]
fn with_every_link_down_the_checks_fail_unless_tcp_is_asked_for() {
    let node = Node::new();
    let findings = Findings::from(node.run(&format!("{ALL_DOWN} slingrail doctor --json")));
    findings.has(
        "problem",
        "(cxi0, cxi1, cxi2, cxi3, cxi4), but tcp is used",
        "report it to the site",
    );
    let selftest = "slingrail selftest --memory host";
    let failed = node.run(&format!("{ALL_DOWN} {selftest}")).fails(1, "1 of 3 cases failed");
    assert!(
        failed.stdout.contains("warning: this machine has Slingshot NICs"),
        "{}",
        failed.stdout
    );
    for wish in ["SLINGRAIL_PROVIDER=tcp", "FI_PROVIDER=tcp", "SLINGRAIL_NICS=eth0"] {
        let passed = node.run(&format!("{ALL_DOWN} {wish} {selftest}")).succeeds();
        assert!(!passed.stdout.contains("Slingshot"), "{}", passed.stdout);
    }
}

#[test]
fn a_libfabric_without_cxi_is_named_as_the_cause() {
    let node = Node::new();
    node.run("mount -t tmpfs none /sys/class && mkdir -p /sys/class/cxi/cxi0").succeeds();
    Findings::from(node.run("slingrail doctor --json")).has(
        "problem",
        "has no cxi provider",
        "load the site's libfabric",
    );
}

/// The site's ROCr has the bare name, and the application's only the versioned one.
const TWO_ROCMS: &str = r#"SIM_ROCM_NAMES=versioned with-sim cxi -- sh -c '
mkdir -p site && cp "$SIM_ROCM_DIR"/../libsimrocm.so site && cp -L "$SIM_ROCM_DIR"/libhsa-runtime64.so.1 site/libhsa-runtime64.so &&
LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$PWD/site exec "$@"' -"#;

#[test]
fn the_sites_rocr_is_not_loaded_beside_the_applications() {
    let selftest =
        format!("{TWO_ROCMS} env SLINGRAIL_NICS=cxi0 slingrail selftest --memory gpu --json");
    let report = Node::new().run(&selftest).succeeds().json();
    assert_eq!(report["cases"][0]["outcomes"][0]["path"], "direct");
}

/// The path of GPU memory on the rails that an application gets, and on one NIC alone.
fn gpu_paths(report: &serde_json::Value) -> [String; 2] {
    [0, 1].map(|case| crate::column(&report["cases"][case]["outcomes"], "path").join(" "))
}

const GPU_SELFTEST: &str = "SLINGRAIL_NICS=cxi0 slingrail selftest --memory gpu --json";

#[test]
fn asking_for_slingshot_keeps_the_gpus_of_a_node_mapped() {
    let node = Node::new();
    for wish in ["SLINGRAIL_PROVIDER=cxi", "FI_PROVIDER=cxi"] {
        let run = |command| node.run(&format!("with-sim cxi -- env {wish} {command}"));
        assert_eq!(
            gpu_paths(&run(GPU_SELFTEST).succeeds().json()),
            ["mapped mapped", "direct direct"]
        );
        Findings::from(run("slingrail doctor --json")).has("ok", "map each other's memory", "");
        // The same-host path does not stand in for a network that was asked for.
        node.run(&format!("{wish} slingrail selftest")).fails(1, "cxi offers no domain");
    }
}

#[test]
fn a_nic_can_be_measured_on_one_node() {
    let node = Node::new();
    let settings = "with-sim cxi -- env SLINGRAIL_PROVIDER=cxi SLINGRAIL_SAME_HOST=off";
    let bench = "SLINGRAIL_NICS=cxi2 slingrail bench --sizes 1MiB --iterations 1 --csv";
    let table = node.run(&format!("{settings} {bench}")).succeeds().stdout;
    assert!(
        table.contains("direct") && table.contains("cxi2") && !table.contains("mapped"),
        "{table}"
    );
    Findings::from(node.run(&format!("{settings} slingrail doctor --json"))).has(
        "warning",
        "the same-host path is off",
        "SLINGRAIL_SAME_HOST=on",
    );
}

/// A `/sys/class/cxi` of the test's own. libfabric never lists its `cxi4`.
const SYSFS: &str =
    "mount -t tmpfs none /sys/class && mkdir -p /sys/class/cxi/cxi{0..4}/device/properties";

#[test]
fn a_nic_that_libfabric_does_not_list_gets_its_true_cause() {
    let node = Node::new();
    node.run(SYSFS).succeeds();
    let doctor = |before: &str, settings: &str| {
        Findings::from(node.run(&format!(
            "(cd /sys/class/cxi/cxi4/device && {before}) && with-sim cxi -- env {settings} slingrail doctor --json"
        )))
    };
    doctor("echo 0 >properties/pct_eq", "").has(
        "warning",
        "retry handler is not running",
        "cxi_rh",
    );
    let port =
        "echo 5 >properties/pct_eq && mkdir -p net/hsn4 && echo 0 >net/hsn4/addr_assign_type";
    doctor(port, "").has("warning", "hsn4 has no address from the fabric", "report");
    doctor("echo 3 >net/hsn4/addr_assign_type", "").has("warning", "its link is down", "report");

    let hidden = "FI_CXI_DEVICE_NAME=cxi0,cxi1,cxi2,cxi3";
    doctor("true", hidden).approves("network");
    let selftest = format!("with-sim cxi -- env {hidden} slingrail selftest --memory host --json");
    assert_eq!(node.run(&selftest).succeeds().json()["warnings"], serde_json::json!([]));
    doctor("true", &format!("{hidden} SLINGRAIL_NICS=cxi0,cxi4")).has(
        "warning",
        "FI_CXI_DEVICE_NAME leaves it out",
        "FI_CXI_DEVICE_NAME",
    );
}

#[test]
fn nics_whose_retry_handlers_have_stopped_are_named_for_that() {
    let node = Node::new();
    let doctor = |nics| {
        Findings::from(node.run(&format!(
            "SIM_CXI_NO_RETRY_HANDLER={nics} with-sim cxi -- env -u FI_PROVIDER slingrail doctor --json"
        )))
    };
    doctor("cxi1").has("warning", "cxi1 is left out: its retry handler is not running", "cxi_rh");
    doctor("cxi0,cxi1,cxi2,cxi3").has("problem", "its retry handler is not running", "cxi_rh");
}

#[test]
fn memhooks_is_never_chosen_or_advised() {
    let node = Node::new();
    let doctor = |settings: &str| {
        node.run(&format!("with-sim cxi -- env {settings} slingrail doctor --json"))
    };
    // These namespaces get a userfaultfd only for user faults, as most jobs do.
    let chosen =
        node.run("with-sim cxi -- env SLINGRAIL_LOG=info slingrail selftest --memory host");
    assert!(chosen.succeeds().stderr.contains("setting FI_MR_CACHE_MONITOR=userfaultfd"));
    Findings::from(doctor("FI_MR_CACHE_MONITOR=memhooks")).has(
        "warning",
        "can deadlock",
        "unset FI_MR_CACHE_MONITOR",
    );
    assert!(!doctor("FI_MR_CACHE_MONITOR=kdreg2").fails(1, "problem").stdout.contains("memhooks"));
}
