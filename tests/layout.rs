//! Holds the library's modules to the order of docs/architecture.md, so that there is no import cycle.

use std::path::{Path, PathBuf};

/// Each module may use only those after it.
const ORDER: [&str; 22] = [
    "nixl",
    "diagnostics",
    "simulation",
    "weights",
    "tensor",
    "engine",
    "progress",
    "control",
    "worker",
    "request",
    "route",
    "rail",
    "fabric",
    "settings",
    "vmm",
    "status",
    "plan",
    "addresses",
    "error",
    "wire",
    "device",
    "sys",
];

fn sources(path: PathBuf) -> Vec<PathBuf> {
    match std::fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| sources(entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().is_some_and(|it| it == "rs").then_some(path)),
    }
}

#[test]
fn dependencies_point_one_way() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let place = |name: &str| ORDER.iter().position(|module| *module == name);
    let mut faults = Vec::new();
    for file in sources(root.clone()) {
        let top = Path::new(file.strip_prefix(&root).unwrap().iter().next().unwrap())
            .file_stem()
            .unwrap();
        let module = top.to_str().unwrap();
        // The program and the plugin are on the public API, which the crate's root gathers from all the others.
        if ["lib", "bin", "nixl"].contains(&module) {
            continue;
        }
        let own = place(module).unwrap_or_else(|| panic!("{module} has no place in the order"));
        let text = std::fs::read_to_string(&file).unwrap();
        for line in text.lines().filter(|line| !line.trim_start().starts_with("//")) {
            for path in line.split("crate::").skip(1) {
                let used = path.split(|it: char| !it.is_alphanumeric()).next().unwrap();
                if place(used).is_none_or(|used| used < own) {
                    faults.push(format!("{}: {}", file.display(), line.trim()));
                }
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
