//! `slingrail tune`, and what the other commands make of its profile.

use std::fs;

use crate::column;
use crate::node::Node;

#[test]
fn between_two_hosts_it_writes_a_profile_that_loads_without_a_word() {
    let [alpha, beta] = Node::pair(1);
    let listener = alpha.spawn("slingrail tune --listen --output alpha.toml");
    let report = beta.run("slingrail tune --connect 10.0.0.1 --time 1ms --json").succeeds().json();
    assert!(listener.finish().succeeds().stdout.contains("values were not tried"));
    assert_eq!(
        (&report["profile"]["version"], &report["profile"]["provider"]),
        (&1.into(), &"tcp".into())
    );
    assert_eq!(column(&report["workloads"], "name").len(), 6);

    let written = fs::read_to_string(beta.path("slingrail-profile.toml")).unwrap();
    assert_eq!(written, fs::read_to_string(alpha.path("alpha.toml")).unwrap());
    fs::write(beta.path("saved.toml"), format!("\u{feff}{}", written.replace('\n', "\r\n")))
        .unwrap();
    let used = beta.run("SLINGRAIL_PROFILE=saved.toml slingrail selftest --json").succeeds().json();
    assert_eq!(used["warnings"], serde_json::json!([]));
}

#[test]
fn bad_input_is_refused_before_anything_is_measured() {
    let node = Node::new();
    node.run("slingrail tune --output absent/profile.toml").fails(2, "a directory that exists");
    node.run("SLINGRAIL_PROVIDER=shm slingrail tune").fails(3, "no network to tune");
    fs::write(node.path("bad.toml"), "version = 1\nprovider = 'tcp'\nthreads = 0\n").unwrap();
    node.run("SLINGRAIL_PROFILE=bad.toml slingrail bench").fails(2, "line 3: threads takes");
}
