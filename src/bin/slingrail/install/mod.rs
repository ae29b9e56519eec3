//! `slingrail install`: lets NIXL find the plugin, without hiding NIXL's own.

mod files;
mod layout;
mod plugin;
mod remove;

use std::env;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};

use serde::Serialize;

pub use self::plugin::{BACKEND, Plugin};
use crate::failure::Failure;
use crate::import_nixl;
use crate::nixl::{self, Installation};
use crate::output::{GOOD, HEADING, Output, Painter};

const AFTER_HELP: &str = "\
The plugin is copied beside NIXL's own. Where that is read-only, and with --as or --dir, it goes
into a separate directory that also offers NIXL's plugins, and the value for NIXL_PLUGIN_DIR is
printed. Run this again after upgrading slingrail or NIXL.

Examples:
  slingrail install
  slingrail install --nixl /opt/nvidia/nvda_nixl
  slingrail install --as UCX
  slingrail install --uninstall

Exit codes:
  0  Success, also when there is nothing to uninstall
  1  A file cannot be written or removed
  2  A bad argument
  3  NIXL or the plugin file was not found";

/// Put the plugin where NIXL finds it
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct InstallOptions {
    /// NIXL's prefix, Python environment or plugin directory [default: the NIXL that Python finds]
    #[arg(long, value_name = "DIR")]
    nixl: Option<PathBuf>,

    /// The plugin to install [default: the one that came with this program]
    #[arg(long, value_name = "FILE", conflicts_with = "uninstall")]
    plugin: Option<PathBuf>,

    /// Also answer to the backend NAME, for clients that accept only UCX or LIBFABRIC
    #[arg(long = "as", value_name = "NAME", value_parser = backend_name)]
    alias: Option<String>,

    /// Leave NIXL untouched and build the separate directory in DIR
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,

    /// Remove what an earlier run installed
    #[arg(long)]
    uninstall: bool,
}

#[derive(Serialize)]
struct InstallReport {
    installed: Vec<Installed>,
}

#[derive(Serialize)]
struct Installed {
    nixl: String,
    backend: String,
    plugin_dir: PathBuf,
    /// Whether `NIXL_PLUGIN_DIR` must name `plugin_dir`.
    separate: bool,
}

pub fn run(arguments: &InstallOptions, output: &Output) -> Result<(), Failure> {
    if arguments.uninstall {
        return remove::run(arguments, output);
    }
    let plugin = Plugin::find(arguments.plugin.as_deref())?;
    let installations = find_nixl(arguments)?;
    let mut installed = Vec::new();
    for nixl in &installations {
        let alias = arguments.alias.as_deref();
        let directory = match &arguments.dir {
            Some(directory) if installations.len() > 1 => {
                Some(directory.join(directory_name(nixl, None)))
            }
            Some(directory) => Some(directory.clone()),
            None if alias.is_none() && install_beside(&plugin, nixl, output)? => None,
            None => Some(default_parent()?.join(directory_name(nixl, alias))),
        };
        installed.push(Installed {
            nixl: nixl.name.clone(),
            backend: alias.unwrap_or(BACKEND).to_owned(),
            separate: directory.is_some(),
            plugin_dir: match directory {
                Some(directory) => install_separately(&plugin, nixl, alias, &directory)?,
                None => nixl.plugin_dir(),
            },
        });
    }
    warn_if_hidden(&installed, output);
    let report = InstallReport { installed };
    output.report(&report, |painter| {
        let used = used_by_clients(&report.installed, arguments);
        let (last, others): (Vec<_>, Vec<_>) =
            report.installed.iter().partition(|it| Some(&it.plugin_dir) == used);
        let others = others.into_iter().map(|it| it.describe(painter, false));
        others.chain(last.into_iter().map(|it| it.describe(painter, true))).collect()
    })
}

/// `NIXL_PLUGIN_DIR` takes one directory, so of several wheels it has to be that which clients load.
fn used_by_clients<'a>(all: &'a [Installed], arguments: &InstallOptions) -> Option<&'a PathBuf> {
    let is_open = all.len() > 1 && all.iter().any(|it| it.separate) && arguments.nixl.is_none();
    let imported = is_open.then(|| import_nixl::run(&nixl::python()?)?.ok()?.imported).flatten();
    // The others are what `import nixl` tries where it finds no GPU.
    let mut names = imported.as_deref().into_iter().chain(["nixl_cu13", "nixl_cu12"]);
    let named = names.find_map(|name| all.iter().find(|it| it.nixl == name));
    named.or(all.first()).map(|it| &it.plugin_dir)
}

fn backend_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim().to_ascii_uppercase();
    let valid = (1..=64).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    valid
        .then_some(name)
        .ok_or("a backend name is up to 64 letters, digits and underscores, such as UCX")
}

fn find_nixl(arguments: &InstallOptions) -> Result<Vec<Installation>, Failure> {
    let found = arguments.nixl.as_deref().map_or_else(nixl::find, nixl::find_in);
    if !found.is_empty() {
        return Ok(found);
    }
    Err(Failure::Missing(match &arguments.nixl {
        Some(path) => format!("cannot find NIXL's libnixl.so in {path:?}; pass its prefix or Python environment to --nixl"),
        None => "cannot find NIXL; activate its Python environment, run `pip install nixl`, or pass its prefix to --nixl".into(),
    }))
}

/// Returns false if NIXL's directory is read-only.
fn install_beside(plugin: &Plugin, nixl: &Installation, output: &Output) -> Result<bool, Failure> {
    let directory = nixl.plugin_dir();
    match layout::beside(plugin, &directory).and_then(|entries| files::place(&directory, &entries))
    {
        Ok(()) => Ok(true),
        Err(error) if is_read_only(&error) => {
            output.warn(format!(
                "{directory:?} is read-only, so the plugin goes into a separate directory"
            ));
            Ok(false)
        }
        Err(error) => Err(cannot_install(&directory, &error)),
    }
}

/// Returns the value for `NIXL_PLUGIN_DIR`.
fn install_separately(
    plugin: &Plugin,
    nixl: &Installation,
    alias: Option<&str>,
    directory: &Path,
) -> Result<PathBuf, Failure> {
    if !files::is_vacant(directory) && !layout::is_separate(directory) {
        return Err(Failure::BadInput(format!(
            "{directory:?} holds other files; pass a new or empty directory to --dir"
        )));
    }
    layout::separate(plugin, nixl, alias)
        .and_then(|entries| files::place(directory, &entries))
        .and_then(|()| path::absolute(directory.join(layout::PLUGINS)))
        .map_err(|error| cannot_install(directory, &error))
}

fn is_read_only(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem)
}

fn cannot_install(directory: &Path, error: &io::Error) -> Failure {
    Failure::Failed(format!(
        "cannot install into {directory:?}: {error}; pass a writable directory to --dir"
    ))
}

/// Where separate directories go without `--dir`.
fn default_parent() -> Result<PathBuf, Failure> {
    let data = env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    data.or_else(|| Some(env::home_dir()?.join(".local/share")))
        .map(|data| data.join("slingrail"))
        .ok_or_else(|| Failure::BadInput("HOME is not set; pass a directory to --dir".into()))
}

/// Like `nixl_cu12-5f3a09c1-as-UCX`. The checksum keeps a user's environments apart.
fn directory_name(nixl: &Installation, alias: Option<&str>) -> String {
    let checksum = crc32fast::hash(nixl.library_dir.as_os_str().as_bytes());
    let suffix = alias.map(|alias| format!("-as-{alias}")).unwrap_or_default();
    format!("{}-{checksum:08x}{suffix}", nixl.name)
}

fn warn_if_hidden(installed: &[Installed], output: &Output) {
    let Some(chosen) = env::var_os("NIXL_PLUGIN_DIR").map(PathBuf::from) else {
        return;
    };
    let is_chosen = |directory: &Path| directory.canonicalize().ok() == chosen.canonicalize().ok();
    if installed.iter().all(|installed| !installed.separate && !is_chosen(&installed.plugin_dir)) {
        output.warn(format!(
            "NIXL_PLUGIN_DIR makes NIXL look only in {chosen:?}; unset it to use this installation"
        ));
    }
}

impl Installed {
    fn describe(&self, painter: Painter, is_used: bool) -> String {
        let Self { nixl, backend, plugin_dir, separate } = self;
        let done = painter.paint(GOOD, "Installed");
        if !(*separate && is_used) {
            return format!(
                "{done} the backend {backend} for {nixl} in {}\n",
                plugin_dir.display()
            );
        }
        let export =
            format!("export NIXL_PLUGIN_DIR={}", shell_word(&plugin_dir.to_string_lossy()));
        let what = if backend == BACKEND {
            format!("the backend {BACKEND}")
        } else {
            format!("{BACKEND} as the backend {backend}")
        };
        format!(
            "{done} {what} for {nixl}. To use it, set this in every job:\n  {}\n",
            painter.paint(HEADING, export)
        )
    }
}

fn shell_word(text: &str) -> String {
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c)) {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}
