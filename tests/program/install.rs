//! `slingrail install`, on imitations of NIXL's layouts whose plugins the real loader must open.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::doctor::Findings;
use crate::{Outcome, PROGRAM, isolated};

const NOBODY: u32 = 65534;
const PACKAGES: &str = "venv/lib/python3.11/site-packages";

/// Prints whose plugin a file is, after loading it as NIXL does.
const LOADER: &str = r#"
#include <dlfcn.h>
#include <stdio.h>
int main(int argc, char **argv) {
    void *plugin = dlopen(argv[argc - 1], RTLD_NOW | RTLD_LOCAL);
    if (!plugin) return fputs(dlerror(), stderr), 1;
    fputs(((const char *(*)(void))dlsym(plugin, "nixl_plugin_init"))(), stdout);
}"#;

/// A scratch machine with slingrail installed as its wheel does it.
struct Site {
    _scratch: TempDir,
    root: PathBuf,
}

impl Site {
    fn new() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let site = Self { root: scratch.path().canonicalize().unwrap(), _scratch: scratch };
        site.compile("loader", LOADER, &["-ldl"]);
        site.library("venv/lib/slingrail/libdeep.so.1", "deep", None);
        site.library(
            "venv/lib/slingrail/libbundled.so.15",
            "bundled",
            Some(("deep", "venv/lib/slingrail/libdeep.so.1", "$ORIGIN")),
        );
        site.plugin(
            "venv/lib/slingrail/libplugin_SLINGRAIL.so",
            "slingrail",
            ("bundled", "venv/lib/slingrail/libbundled.so.15", "$ORIGIN"),
        );
        site.write("venv/lib/slingrail/libunrelated.so", "");
        // A copy made by this process could still be open in another test's child when it is run.
        Outcome::of(
            Command::new("install").args(["-D", PROGRAM]).arg(site.path("venv/bin/slingrail")),
        )
        .succeeds();
        site
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.join(path)
    }

    fn write(&self, path: &str, contents: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), contents).unwrap();
    }

    fn compile(&self, output: &str, source: &str, flags: &[&str]) {
        self.write("source.c", source);
        self.write(output, "");
        let mut cc = Command::new("cc");
        cc.current_dir(&self.root).args(["-Wall", "-Wextra", "-Werror", "source.c", "-o", output]);
        Outcome::of(cc.args(flags)).succeeds();
    }

    /// Builds a library with one function. `needs` is a function, its library, and the run path to it.
    fn shared(&self, path: &str, function: &str, answer: &str, needs: Option<(&str, &str, &str)>) {
        let soname = format!("-Wl,-soname,{}", path.rsplit('/').next().unwrap());
        let (callee, library, run_path) = needs.unwrap_or(("sched_yield", "-lc", "/nowhere"));
        let source = format!(
            "int {callee}(void); const char *{function}(void) {{ {callee}(); return \"{answer}\"; }}"
        );
        self.compile(
            path,
            &source,
            &["-shared", "-fPIC", &soname, library, &format!("-Wl,-rpath,{run_path}")],
        );
    }

    fn library(&self, path: &str, function: &str, needs: Option<(&str, &str, &str)>) {
        self.shared(path, function, "", needs);
    }

    fn plugin(&self, path: &str, owner: &str, needs: (&str, &str, &str)) {
        self.shared(path, "nixl_plugin_init", owner, Some(needs));
    }

    /// Adds a NIXL wheel and returns its plugin directory.
    fn wheel(&self, name: &str) -> PathBuf {
        let (own, vendored) = (
            format!("{PACKAGES}/.{name}.mesonpy.libs"),
            format!("{PACKAGES}/{name}.libs/libucp.so"),
        );
        self.write(&format!("{own}/libnixl.so"), "");
        self.library(&vendored, "ucp", None);
        self.plugin(
            &format!("{own}/plugins/libplugin_UCX.so"),
            "ucx",
            ("ucp", &vendored, &format!("$ORIGIN/../../{name}.libs")),
        );
        self.path(&own).join("plugins")
    }

    /// Adds NIXL as built from source into `opt`, and returns its plugin directory.
    fn prefix(&self, lib: &str) -> PathBuf {
        let core = format!("opt/{lib}/libnixl.so");
        self.library(&core, "core", None);
        self.plugin(
            &format!("opt/{lib}/plugins/libplugin_UCX.so"),
            "ucx",
            ("core", &core, "$ORIGIN/.."),
        );
        self.path("opt").join(lib).join("plugins")
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = isolated(self.path("venv/bin/slingrail"));
        command
            .current_dir(&self.root)
            .env("HOME", self.path("home"))
            .arg("install")
            .args(arguments.split_whitespace());
        command
    }

    fn install(&self, arguments: &str) -> Outcome {
        Outcome::of(&mut self.command(arguments))
    }

    fn owner(&self, plugin_dir: &Path, backend: &str) -> String {
        Outcome::of(
            isolated(self.path("loader")).arg(plugin_dir.join(format!("libplugin_{backend}.so"))),
        )
        .succeeds()
        .stdout
    }

    /// Every path below `directory`, with its type and, for a file, its size.
    fn listing(&self, directory: &str) -> Vec<String> {
        let mut find = Command::new("find");
        find.arg(self.path(directory)).args([
            "-mindepth",
            "1",
            "-type",
            "f",
            "-printf",
            "%P %s\n",
            "-o",
            "-printf",
            "%P %y\n",
        ]);
        let mut lines: Vec<_> =
            Outcome::of(&mut find).succeeds().stdout.lines().map(String::from).collect();
        lines.sort();
        lines
    }
}

fn plugin_dir(outcome: Outcome) -> PathBuf {
    outcome.succeeds().json()["installed"][0]["plugin_dir"].as_str().unwrap().into()
}

#[test]
fn it_installs_beside_every_wheel_and_uninstalls_without_a_trace() {
    let site = Site::new();
    let directories = ["nixl_cu12", "nixl_cu13", "nixl_rocm"].map(|name| site.wheel(name));
    let before = site.listing("");
    site.install("--nixl venv").succeeds();
    let report = site.install("--nixl venv --json").succeeds().json();
    for (position, directory) in directories.iter().enumerate() {
        assert_eq!(report["installed"][position]["plugin_dir"], directory.to_str().unwrap());
        assert_eq!(report["installed"][position]["separate"], false);
        assert_eq!(
            [site.owner(directory, "SLINGRAIL"), site.owner(directory, "UCX")],
            ["slingrail", "ucx"]
        );
        assert!(!directory.join("libunrelated.so").exists());
    }
    assert_eq!(
        site.install("--nixl venv --uninstall --json").succeeds().json()["removed"]
            .as_array()
            .unwrap()
            .len(),
        3
    );
    assert_eq!(site.listing(""), before);
    assert_eq!(site.install("--nixl venv --uninstall").succeeds().stdout, "Nothing to uninstall\n");
}

#[test]
fn it_finds_nixl_through_python_and_in_prefixes() {
    let site = Site::new();
    let in_wheel = site.wheel("nixl_rocm");
    let python = format!(
        "#include <stdio.h>\nint main(void) {{ printf(\"Welcome%c%s\", 0, {:?}); }}",
        site.path(PACKAGES)
    );
    site.compile("venv/bin/python3", &python, &[]);
    assert_eq!(plugin_dir(site.install("--json")), in_wheel);

    for lib in ["lib64", &format!("lib/{}-linux-gnu", std::env::consts::ARCH)] {
        let in_prefix = site.prefix(lib);
        assert_eq!(plugin_dir(site.install("--json --nixl opt")), in_prefix);
        assert_eq!(
            plugin_dir(site.install(&format!("--json --nixl opt/{lib}/plugins"))),
            in_prefix
        );
        assert_eq!(site.owner(&in_prefix, "SLINGRAIL"), "slingrail");
        fs::remove_dir_all(site.path("opt")).unwrap();
    }
}

#[test]
fn a_read_only_nixl_gets_a_separate_directory_that_keeps_ucx() {
    let site = Site::new();
    let own = site.wheel("nixl_cu12");
    fs::create_dir(site.path("home")).unwrap();
    let set_mode =
        |path: &Path, mode| fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    set_mode(&site.root, 0o755);
    set_mode(&site.path("home"), 0o777);
    set_mode(&own, 0o555);
    let as_user = |arguments| {
        let mut command = site.command(arguments);
        if own.metadata().unwrap().uid() == 0 {
            command.uid(NOBODY).gid(NOBODY);
        }
        Outcome::of(&mut command).succeeds()
    };
    let before = site.listing("venv");

    let outcome = as_user("--nixl venv");
    assert!(outcome.stderr.contains("read-only"));
    let directory =
        Path::new(outcome.stdout.split_once("export NIXL_PLUGIN_DIR=").unwrap().1.trim());
    assert_eq!(
        [site.owner(directory, "SLINGRAIL"), site.owner(directory, "UCX")],
        ["slingrail", "ucx"]
    );

    as_user("--nixl venv --uninstall");
    assert!(site.listing("home/.local/share/slingrail").is_empty());
    assert_eq!(site.listing("venv"), before);
    set_mode(&own, 0o755);
}

#[test]
fn an_alias_goes_into_its_own_directory_and_overwrites_nothing() {
    let site = Site::new();
    let own = site.prefix("lib");
    let before = site.listing("opt");
    let as_ucx = plugin_dir(site.install("--nixl opt --json --as ucx"));
    let as_libfabric = plugin_dir(site.install("--nixl opt --json --as LIBFABRIC"));
    assert_eq!(site.owner(&as_ucx, "UCX"), "slingrail");
    assert_eq!(
        [site.owner(&as_libfabric, "LIBFABRIC"), site.owner(&as_libfabric, "UCX")],
        ["slingrail", "ucx"]
    );
    assert_eq!(site.owner(&own, "UCX"), "ucx");

    site.install("--nixl opt --uninstall --as UCX").succeeds();
    assert!(!as_ucx.exists() && as_libfabric.exists());
    site.install("--nixl opt --uninstall").succeeds();
    assert!(!as_libfabric.exists());
    assert_eq!(site.listing("opt"), before);
}

#[test]
fn several_wheels_get_one_line_to_export() {
    let site = Site::new();
    let _ = ["nixl_cu12", "nixl_cu13", "nixl_rocm"].map(|name| site.wheel(name));
    let output = site.install("--nixl venv --as UCX").succeeds().stdout;
    let lines: Vec<_> = output.lines().filter(|it| it.contains("export")).collect();
    assert!(matches!(lines[..], [only] if only.contains("/nixl_cu13-")), "{output}");
    assert_eq!(output.matches("Installed").count(), 3);
}

#[test]
fn a_chosen_directory_can_be_refilled_and_keeps_the_users_files() {
    let site = Site::new();
    let own = site.wheel("nixl_cu12");
    let directory = plugin_dir(site.install("--nixl venv --json --dir it's"));
    assert_eq!(directory, site.path("it's/plugins"));
    assert!(
        site.install("--nixl venv --dir it's --as UCX")
            .succeeds()
            .stdout
            .ends_with("/it'\\''s/plugins'\n")
    );
    assert_eq!([site.owner(&directory, "UCX"), site.owner(&own, "UCX")], ["slingrail", "ucx"]);
    site.install("--nixl venv --dir it's").succeeds();
    assert_eq!(site.owner(&directory, "UCX"), "ucx");

    site.write("it's/notes", "mine");
    site.install("--uninstall --dir it's").succeeds();
    assert_eq!(site.listing("it's"), ["notes 4"]);
    site.install("--nixl venv --dir it's").fails(2, "holds other files");
}

#[test]
fn an_upgrade_drops_old_libraries_and_spares_those_of_others() {
    let site = Site::new();
    let own = site.prefix("lib");
    site.write("opt/lib/plugins/libdeep.so.1", "not ours");
    site.install("--nixl opt").succeeds();
    assert!(own.join("libbundled.so.15").exists());

    site.shared("venv/plugins/libplugin_SLINGRAIL.so", "nixl_plugin_init", "checkout", None);
    site.install("--nixl opt").succeeds();
    assert_eq!(site.owner(&own, "SLINGRAIL"), "checkout");
    assert!(!own.join("libbundled.so.15").exists());
    site.install("--nixl opt --uninstall").succeeds();
    assert_eq!(fs::read_to_string(own.join("libdeep.so.1")).unwrap(), "not ours");
}

#[test]
fn mistakes_get_their_cause_and_cure() {
    let site = Site::new();
    site.prefix("lib");
    site.install("--nixl venv").fails(3, "cannot find NIXL");
    site.install("--nixl opt --plugin absent.so").fails(2, "absent.so");
    site.install("--nixl opt --plugin source.c").fails(2, "not a NIXL plugin");
    site.install("--nixl opt --plugin opt/lib/libnixl.so").fails(2, "not a NIXL plugin");
    site.install("--nixl opt --as ../UCX").fails(2, "letters, digits and underscores");
    site.install("--nixl opt --dir source.c").fails(1, "--dir");
    Outcome::of(site.command("--nixl opt").env("NIXL_PLUGIN_DIR", site.path("venv")))
        .fails(0, "unset it");
    fs::remove_dir_all(site.path("venv/lib/slingrail")).unwrap();
    site.install("--nixl opt").fails(3, "--plugin FILE");
}

#[test]
fn doctor_notices_a_missing_stale_hidden_or_broken_plugin() {
    let site = Site::new();
    let examine = |plugin_dir: Option<&str>| {
        let mut command = isolated(site.path("venv/bin/slingrail"));
        command
            .args(["doctor", "--json"])
            .envs(plugin_dir.map(|dir| ("NIXL_PLUGIN_DIR", site.path(dir))));
        command.env("PATH", "/nowhere").env("LD_LIBRARY_PATH", site.path("opt/lib"));
        Findings::from(Outcome::of(command.env("SLINGRAIL_PROVIDER", "shm")))
    };
    examine(None).has("warning", "no NIXL was found", "pip install nixl");
    let plugins = site.prefix("lib");
    examine(None).has("problem", "there is no libplugin_SLINGRAIL.so", "slingrail install");
    site.install("--nixl opt").succeeds();
    examine(None).approves("NIXL");
    examine(Some("opt")).has("problem", "(NIXL_PLUGIN_DIR)", "set NIXL_PLUGIN_DIR");

    let bundled = ("bundled", "venv/lib/slingrail/libbundled.so.15", "$ORIGIN");
    site.plugin("venv/lib/slingrail/libplugin_SLINGRAIL.so", "upgraded", bundled);
    examine(None).has("warning", "is stale", "slingrail install");
    site.install("--nixl opt").succeeds();
    examine(None).approves("NIXL");

    fs::remove_file(plugins.join("libdeep.so.1")).unwrap();
    examine(None).has("problem", "does not load: libdeep.so.1", "slingrail install");
}
