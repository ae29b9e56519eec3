//! `slingrail install --uninstall`.

use std::path::{Path, PathBuf};
use std::{env, fs};

use serde::Serialize;

use super::{InstallOptions, default_parent, directory_name, files, find_nixl, layout};
use crate::failure::Failure;
use crate::output::{GOOD, Output};

#[derive(Serialize)]
struct RemovalReport {
    removed: Vec<PathBuf>,
}

pub fn run(arguments: &InstallOptions, output: &Output) -> Result<(), Failure> {
    let mut removed = Vec::new();
    let mut failures = Vec::new();
    for directory in directories(arguments)? {
        let separate = layout::is_separate(&directory);
        match files::remove(&directory) {
            Ok(false) => {}
            Ok(true) => {
                if separate {
                    // This fails, as it should, if the user keeps other files there.
                    let _ = fs::remove_dir(&directory);
                }
                removed.push(directory);
            }
            Err(error) => failures
                .push(format!("cannot uninstall from {directory:?}: {error}; ask its owner to")),
        }
    }
    if !failures.is_empty() {
        return Err(Failure::Failed(failures.join("\n")));
    }
    if let Some(chosen) =
        env::var_os("NIXL_PLUGIN_DIR").filter(|chosen| !Path::new(chosen).exists())
    {
        output.warn(format!("NIXL_PLUGIN_DIR names {chosen:?}, which does not exist; unset it"));
    }
    let report = RemovalReport { removed };
    output.report(&report, |painter| match &report.removed[..] {
        [] => "Nothing to uninstall".to_owned(),
        removed => {
            let line = |directory: &PathBuf| {
                format!("{} from {}\n", painter.paint(GOOD, "Uninstalled"), directory.display())
            };
            removed.iter().map(line).collect()
        }
    })
}

/// Where an installation with these arguments can be. Without `--as`, that includes every alias.
fn directories(arguments: &InstallOptions) -> Result<Vec<PathBuf>, Failure> {
    if let Some(directory) = &arguments.dir {
        return Ok(separate_directories(directory).chain([directory.clone()]).collect());
    }
    let parent = default_parent().ok();
    let mut directories = Vec::new();
    for nixl in find_nixl(arguments)? {
        let name = directory_name(&nixl, arguments.alias.as_deref());
        if arguments.alias.is_some() {
            directories.extend(parent.iter().map(|parent| parent.join(&name)));
            continue;
        }
        let is_for_nixl = |directory: &PathBuf| {
            directory.file_name().is_some_and(|own| own.to_string_lossy().starts_with(&name))
        };
        directories.push(nixl.plugin_dir());
        directories.extend(
            parent.iter().flat_map(|parent| separate_directories(parent)).filter(is_for_nixl),
        );
    }
    Ok(directories)
}

fn separate_directories(parent: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let children = fs::read_dir(parent).into_iter().flatten().flatten().map(|entry| entry.path());
    children.filter(|child| layout::is_separate(child))
}
