//! `slingrail topo`.

use std::fs;
use std::process::Command;

use serde_json::json;
use tempfile::NamedTempFile;

use crate::synthetic::{CASSINI, MI250X, Machine, device, host_bridge, module};
use crate::{Outcome, PROGRAM, isolated};

fn file(contents: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, contents).unwrap();
    file
}

fn topo() -> Command {
    let mut command = isolated(PROGRAM);
    command.arg("topo");
    command
}

#[test]
fn the_tree_gives_each_pairing_and_its_reason() {
    let xml = file(&Machine::new(&[module(0x11, MI250X), String::new()]).xml());
    let outcome = Outcome::of(topo().arg("--xml").arg(xml.path())).succeeds();
    let expected = "\
Imaginary: 2 GPUs, 1 fabric NIC, 2 NUMA nodes
├─ NUMA node 0, CPUs 0-1  → 0000:15:00.0
│  ├─ GPU 0000:11:00.0  AMD MI250X  → 0000:15:00.0 (same NUMA node)
│  ├─ GPU 0000:16:00.0  AMD MI250X  → 0000:15:00.0 (same host bridge)
│  └─ NIC 0000:15:00.0  Cassini
└─ NUMA node 1, CPUs 2-3  → 0000:15:00.0
";
    assert_eq!(outcome.stdout, expected);
    assert_eq!(outcome.stderr, "");
}

#[test]
fn json_has_the_pairing_and_warnings_stay_off_stdout() {
    let xml = file(&Machine::ex235a().without_locality().xml());
    let outcome = Outcome::of(topo().args(["--json", "--xml"]).arg(xml.path())).succeeds();
    let report = outcome.json();
    let gpu = json!({
        "pci_bus_id": "0000:c9:00.0", "model": "AMD MI250X", "os_names": [], "numa_nodes": [1],
        "nics": ["0000:cd:00.0"], "reason": "ex235a-wiring",
    });
    assert_eq!(report["gpus"][2], gpu);
    assert_eq!(report["nics"].as_array().unwrap().len(), 4);
    assert_eq!(
        report["nics"][0],
        json!({"pci_bus_id": "0000:c5:00.0", "kind": "cassini", "os_names": [], "numa_nodes": [3]})
    );
    assert_eq!(report["other_nics"][0]["kind"], "ethernet");
    assert_eq!(
        report["numa_nodes"][3],
        json!({"os_index": 3, "cpus": [6, 7], "nics": ["0000:c5:00.0"]})
    );
    assert_eq!(outcome.stderr, format!("warning: {}\n", report["warnings"][0].as_str().unwrap()));
}

#[test]
fn the_flag_beats_the_setting_which_beats_hwlocs_variable() {
    let [flag, setting, hwloc] = ["flag", "setting", "hwloc"]
        .map(|product| file(&Machine { product, ..Machine::ex235a() }.xml()));
    let machine = |command: &mut Command| Outcome::of(command).succeeds().json()["machine"].clone();
    let mut command = topo();
    command.arg("--json").env("HWLOC_XMLFILE", hwloc.path()).env("SLINGRAIL_TOPOLOGY", "");
    assert_eq!(machine(&mut command), "hwloc");
    assert_eq!(
        machine(command.env("SLINGRAIL_TOPOLOGY", format!(" {} ", setting.path().display()))),
        "setting"
    );
    assert_eq!(machine(command.arg("--xml").arg(flag.path())), "flag");
}

#[test]
fn a_bad_file_exits_with_2_and_names_where_it_came_from() {
    let xml = file(&Machine::ex235a().xml()[..900]);
    let outcome =
        Outcome::of(topo().args(["--json", "--xml"]).arg(xml.path())).fails(2, "truncated");
    assert!(outcome.json()["error"].as_str().unwrap().contains("truncated"));
    for variable in ["SLINGRAIL_TOPOLOGY", "HWLOC_XMLFILE"] {
        assert_eq!(Outcome::of(topo().env(variable, xml.path())).fails(2, variable).stdout, "");
    }
}

#[test]
fn the_drawing_has_every_device_and_link() {
    let (xml, svg) = (file(&Machine::ex235a().xml()), file(""));
    Outcome::of(topo().arg("--xml").arg(xml.path()).arg("--svg").arg(svg.path())).succeeds();
    let drawing = fs::read_to_string(&svg).unwrap();
    for (class, count) in [("band", 4), ("gpu", 8), ("nic", 4), ("other", 1), ("link", 8)] {
        assert_eq!(drawing.matches(&format!("class=\"{class}\"")).count(), count, "{class}");
    }
    Outcome::of(topo().arg("--svg").arg(svg.path().join("below-a-file.svg")))
        .fails(1, "cannot write the drawing");
}

#[test]
fn names_from_the_file_stay_text() {
    let nic = device("0000:01:00.0", CASSINI, &["&lt;a&gt;&#27;[2J&#10;\u{9b}\u{202e}"]);
    let machine = Machine {
        product: "&lt;script&gt;&amp;&quot;&apos;",
        ..Machine::new(&[host_bridge(&[nic])])
    };
    let (xml, svg) = (file(&machine.xml()), file(""));
    let text = Outcome::of(topo().arg("--xml").arg(xml.path()).arg("--svg").arg(svg.path()))
        .succeeds()
        .stdout;
    assert!(text.starts_with("<script>&\"': ") && text.ends_with("<a>�[2J���\n"), "{text}");
    let drawing = fs::read_to_string(&svg).unwrap();
    assert!(
        drawing.contains(">&lt;script&gt;&amp;&quot;'<") && drawing.contains(">&lt;a&gt;�[2J���<"),
        "{drawing}"
    );
}
