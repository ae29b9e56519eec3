//! `slingrail bench`: that it measures what it says. How fast that is, is no matter for a test.

use serde_json::Value;

use crate::column;
use crate::node::Node;
use crate::selftest::LOSSY_COPY;

#[track_caller]
fn is_consistent(measurement: &Value) {
    let number = |value: &Value| value.as_f64().unwrap();
    let latencies =
        ["min", "p50", "p90", "p99", "max"].map(|name| number(&measurement["latency_us"][name]));
    assert!(latencies.is_sorted() && latencies[0] > 0.0, "{measurement}");
    let bytes = number(&measurement["bytes"]);
    assert_eq!(bytes, number(&measurement["pieces"]) * number(&measurement["piece_bytes"]));
    let mean = 1e6 * bytes / number(&measurement["bytes_per_second"]);
    assert!((0.999 * latencies[0]..=1.001 * latencies[4]).contains(&mean), "{measurement}");
    let shares: f64 =
        measurement["rails"].as_array().unwrap().iter().map(|rail| number(&rail["share"])).sum();
    assert!((shares - 1.0).abs() < 1e-9, "{measurement}");
}

#[test]
fn between_two_hosts_it_sweeps_both_ways_and_shares_out_the_rails() {
    let [alpha, beta] = Node::pair(2);
    let listener = alpha.spawn("slingrail bench --listen --csv");
    let cases = "--sizes 1,4MiB..16MiB --shapes sglang-tp4-to-tp8 --tokens 16 --iterations 4";
    let report =
        beta.run(&format!("slingrail bench --connect 10.0.0.1 {cases} --json")).succeeds().json();
    let measurements = &report["measurements"];
    measurements.as_array().unwrap().iter().for_each(is_consistent);
    assert_eq!(column(measurements, "direction"), ["write", "read"].repeat(4));
    assert_eq!(
        column(measurements, "bytes"),
        ["1", "4194304", "16777216", "655360"].map(|bytes| [bytes; 2]).concat()
    );
    assert_eq!(column(measurements, "iterations"), ["4"; 8]);
    assert_eq!(column(&measurements[4]["rails"], "rail"), ["eth0", "eth1"]);
    assert_eq!([&measurements[4]["path"], &measurements[6]["path"]], ["direct", "packed"]);

    let csv = listener.finish().succeeds().stdout;
    let rows: Vec<Vec<_>> = csv.lines().map(|line| line.split(',').collect()).collect();
    assert!(rows.len() == 9 && rows.iter().all(|row| row.len() == rows[0].len()), "{csv}");
    let p50 = rows[0].iter().position(|&name| name == "p50_us").unwrap();
    assert_eq!(rows[8][p50].parse::<f64>().ok(), measurements[7]["latency_us"]["p50"].as_f64());
}

#[test]
fn on_cxi_it_runs_the_clients_shapes_in_any_memory() {
    let node = Node::new();
    let shapes =
        "vllm-tp8,vllm-tp4-to-tp8,vllm-tp8-to-tp4,vllm-block16,sglang-tp8,deepseek-v3,lmcache";
    let report = node.run(&format!(
        "with-sim cxi -- slingrail bench --shapes {shapes} --tokens 64 --iterations 1 --json"
    ));
    let report = report.succeeds().json();
    assert_eq!(report["memory"][1], "gpu");
    assert_eq!(
        column(&report["measurements"], "pieces"),
        ["80", "80", "80", "640", "10240", "61", "1"].map(|count| [count; 2]).concat()
    );
    report["measurements"].as_array().unwrap().iter().for_each(is_consistent);

    let flags = "--memory vmm --peer-memory host --gpu 5 --direction read --sizes 1MiB --batch 9 --time 10ms";
    let text = node.run(&format!("with-sim cxi -- slingrail bench {flags}")).succeeds().stdout;
    for expected in ["vmm memory on HIP device 5", "host memory", "p99", "read", "cxi2 100%"] {
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn wrong_bytes_end_the_run_but_what_was_measured_is_kept() {
    let node = Node::new();
    node.library("lossy.so", LOSSY_COPY);
    let outcome = node
        .run("LD_PRELOAD=./lossy.so slingrail bench --sizes 64,1MiB --iterations 1 --json")
        .fails(1, "never arrived");
    assert_eq!(column(&outcome.json()["measurements"], "bytes"), ["64", "64"]);
}

#[test]
fn the_progress_bar_needs_a_terminal() {
    let node = Node::new();
    let command = "slingrail bench --sizes 4KiB --iterations 1";
    let on_terminal = node
        .run(&format!("TERM=xterm script -qec 'stty cols 80 rows 24; {command}' /dev/null"))
        .succeeds()
        .stdout;
    assert!(on_terminal.contains("] 0/2 sweep"), "{on_terminal}");
    assert_eq!(node.run(command).succeeds().stderr, "");
}

#[test]
fn bad_arguments_are_refused() {
    let node = Node::new();
    for (flags, code, reason) in [
        ("--sizes 0", 2, "sizes from 1B"),
        ("--shapes gpt", 2, "vllm-tp8"),
        ("--csv --json", 2, "choose one"),
        ("--peer-memory gpu", 3, "no GPU is visible"),
        ("--sizes 1TiB --batch 1000", 1, "cannot allocate"),
    ] {
        node.run(&format!("slingrail bench {flags}")).fails(code, reason);
    }
}
