//! `slingrail info`, held against the real `fi_info`.

use serde_json::json;

use crate::column;
use crate::node::Node;

const OUR_LINES: [&str; 5] =
    ["    pci: ", "    link: ", "    nearest GPUs: ", "    FI_HMEM_", "    slingrail: "];

/// Addresses of records differ between processes, and shm names its endpoints after the process.
fn comparable(text: &str) -> Vec<&str> {
    let varies =
        |line: &str| ["fi_shm://", "fi_sm2://", "handle: "].iter().any(|part| line.contains(part));
    let theirs = text.lines().take_while(|line| !line.starts_with("With libfabric"));
    theirs
        .filter(|line| {
            !line.is_empty()
                && !varies(line)
                && !OUR_LINES.iter().any(|ours| line.starts_with(ours))
        })
        .collect()
}

fn agrees_with_fi_info(prefix: &str, flag_sets: &[&str]) {
    let node = Node::new();
    for flags in flag_sets {
        let theirs = node.run(&format!("{prefix} fi_info {flags}")).succeeds().stdout;
        let ours = node.run(&format!("{prefix} slingrail info {flags}")).succeeds().stdout;
        assert!(!comparable(&theirs).is_empty());
        assert_eq!(comparable(&ours), comparable(&theirs), "with {flags:?}");
    }
}

#[test]
fn it_prints_what_the_systems_fi_info_prints() {
    agrees_with_fi_info(
        "",
        &[
            "",
            "-l",
            "-p tcp",
            "-p 'tcp;ofi_rxm' -d lo",
            "-t FI_EP_MSG -d eth0",
            "-c 'FI_RMA|fi_atomic' -t fi_ep_rdm",
            "-v -p tcp -d eth0",
        ],
    );
}

#[test]
fn it_prints_what_the_fi_info_of_libfabric_2_prints() {
    agrees_with_fi_info("with-sim rocm --", &["", "-l", "-c FI_HMEM", "-v -p shm"]);
    agrees_with_fi_info("with-sim cxi --", &["-p cxi", "-v -d cxi2"]);
}

#[test]
fn it_adds_the_address_speed_gpus_and_interfaces_of_each_nic() {
    let node = Node::new();
    let report = node
        .run("with-sim cxi -- env SLINGRAIL_NICS=cxi1 slingrail info -p cxi --json")
        .succeeds()
        .json();
    let offers = report["offers"].as_array().unwrap();
    let [cxi0, cxi1] =
        ["cxi0", "cxi1"].map(|name| offers.iter().find(|offer| offer["domain"] == name).unwrap());
    assert_eq!(cxi1["pci_bus_id"], "0000:cd:00.0");
    assert_eq!(cxi1["bits_per_second"], 200_000_000_000u64);
    assert_eq!(cxi1["nearest_gpus"], json!(["0000:c9:00.0", "0000:ce:00.0"]));
    assert_eq!(cxi1["gpu_interfaces"]["FI_HMEM_ROCR"]["registers"], true);
    assert_eq!(cxi1["gpu_interfaces"]["FI_HMEM_CUDA"]["registers"], false);
    assert_eq!(cxi1["passed_over"], json!(null));
    assert_eq!(cxi0["passed_over"], "the setting `nics` leaves it out");
    assert!(offers.iter().all(|offer| offer["domain"] != "cxi4"), "cxi lists no NIC that is down");

    let text = node.run("slingrail info -p tcp -d eth0").succeeds().stdout;
    assert!(text.contains("    link: 10 Gb/s\n"), "{text}");
}

#[test]
fn an_interface_that_is_offered_but_does_not_register_is_found_out() {
    let node = Node::new();
    let rocr = |settings: &str| {
        let report = node.run(&format!(
            "with-sim rocm -- env {settings} slingrail info -p shm -c FI_HMEM --json"
        ));
        report.succeeds().json()["offers"][0]["gpu_interfaces"]["FI_HMEM_ROCR"].clone()
    };
    assert_eq!(rocr("")["registers"], true);
    let refused = rocr("FI_HMEM=system");
    assert!(
        refused["reason"].as_str().unwrap().contains("failed: Function not implemented"),
        "{refused}"
    );
}

#[test]
fn it_says_why_a_provider_was_passed_over() {
    let node = Node::new();
    for (prefix, provider, reason) in [
        ("", "cxi", "this libfabric lacks it"),
        ("", "udp", "no device with RMA"),
        ("", "sockets", "SLINGRAIL_PROVIDER=sockets"),
        ("FI_PROVIDER=^tcp", "tcp", "FI_PROVIDER=^tcp hides it"),
        ("SLINGRAIL_PROVIDER=shm", "tcp", "`provider` names shm"),
        ("SLINGRAIL_PROVIDER=tcp", "shm", "same-host path is off"),
        ("with-sim cxi -- env -u FI_PROVIDER", "tcp", "cxi is preferred"),
        ("with-sim cxi -- env SLINGSHOT_DEVICES=cxi9", "cxi", "srun --network"),
    ] {
        let report = node.run(&format!("{prefix} slingrail info -l --json")).succeeds().json();
        let position = column(&report["providers"], "provider")
            .iter()
            .position(|name| name == provider)
            .unwrap();
        let found = &column(&report["providers"], "passed_over")[position];
        assert!(found.contains(reason), "{prefix}, {provider}: {found}");
    }
}

#[test]
fn bad_filters_are_told_from_those_that_match_nothing() {
    let node = Node::new();
    node.run("slingrail info -c FI_MAGIC").fails(2, "choose from FI_MSG");
    node.run("slingrail info -t stream").fails(2, "FI_EP_RDM");
    let outcome = node.run("slingrail info -p cxi").fails(1, "nothing matches");
    assert!(outcome.stdout.contains("passes over cxi"), "{}", outcome.stdout);
}
