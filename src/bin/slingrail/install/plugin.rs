//! Finds the plugin file, and the libraries that must stay beside it.

use std::collections::BTreeMap;
use std::env;
use std::error::Error;
use std::fs::File;
use std::path::{Path, PathBuf};

use elf::endian::AnyEndian;
use elf::{ElfStream, abi};

use crate::failure::Failure;
use crate::nixl::plugin_file_name;

pub const BACKEND: &str = "SLINGRAIL";

/// Where the plugin is, relative to the program's directory: in a checkout, then in a wheel or
/// prefix.
const PLUGIN_DIRS: [&str; 2] = ["../plugins", "../lib/slingrail"];

pub struct Plugin {
    pub file: PathBuf,
    /// The libraries that the plugin loads from its own directory, by file name.
    pub libraries: BTreeMap<String, PathBuf>,
}

impl Plugin {
    /// The plugin in `file`, or else the one that came with this program.
    pub fn find(file: Option<&Path>) -> Result<Self, Failure> {
        let file = file.map_or_else(beside_program, |file| Ok(file.to_owned()))?;
        Self::read(&file).map_err(|error| {
            Failure::BadInput(format!(
                "cannot use {file:?} as the plugin: {error}; pass the path of {} to --plugin",
                plugin_file_name(BACKEND)
            ))
        })
    }

    fn read(file: &Path) -> Result<Self, Box<dyn Error>> {
        let file = file.canonicalize()?;
        let Some(dynamic) = Dynamic::read(&file)?.filter(|dynamic| dynamic.is_plugin) else {
            return Err("it is not a NIXL plugin".into());
        };
        let mut libraries = BTreeMap::new();
        let mut wanted = if dynamic.searches_origin { dynamic.needed } else { Vec::new() };
        while let Some(name) = wanted.pop() {
            let library = file.with_file_name(&name);
            if !name.contains('/') && !libraries.contains_key(&name) && library.is_file() {
                wanted.extend(
                    Dynamic::read(&library)?.into_iter().flat_map(|dynamic| dynamic.needed),
                );
                libraries.insert(name, library);
            }
        }
        Ok(Self { file, libraries })
    }
}

fn beside_program() -> Result<PathBuf, Failure> {
    let name = plugin_file_name(BACKEND);
    let program = env::current_exe().unwrap_or_default();
    let candidates = PLUGIN_DIRS.map(|directory| program.with_file_name(directory));
    candidates.iter().map(|directory| directory.join(&name)).find(|file| file.is_file()).ok_or_else(
        || {
            let [checkout, wheel] = &candidates;
            Failure::Missing(format!(
                "cannot find {name} in {checkout:?} or {wheel:?}; \
             install the slingrail wheel, run scripts/build in a checkout, or pass --plugin FILE"
            ))
        },
    )
}

/// A shared library's dynamic section and symbols, as far as installation needs them.
struct Dynamic {
    needed: Vec<String>,
    searches_origin: bool,
    is_plugin: bool,
}

impl Dynamic {
    /// Reads the file without running any of it. `None` if it is not a shared library.
    fn read(path: &Path) -> Result<Option<Self>, Box<dyn Error>> {
        let Ok(mut elf) = ElfStream::<AnyEndian, _>::open_stream(File::open(path)?) else {
            return Ok(None);
        };
        let entries: Vec<_> = elf.dynamic()?.into_iter().flatten().collect();
        let Some((symbols, strings)) = elf.dynamic_symbol_table()? else {
            return Ok(None);
        };
        let values = |tag| {
            let tagged = entries.iter().filter(move |entry| entry.d_tag == tag);
            tagged.filter_map(|entry| strings.get(entry.d_val() as usize).ok())
        };
        let mut defined = symbols.iter().filter(|symbol| !symbol.is_undefined());
        Ok(Some(Self {
            needed: values(abi::DT_NEEDED).map(String::from).collect(),
            searches_origin: values(abi::DT_RUNPATH)
                .chain(values(abi::DT_RPATH))
                .any(|path| path.contains("ORIGIN")),
            is_plugin: defined.any(|symbol| {
                strings.get(symbol.st_name as usize).is_ok_and(|name| name == "nixl_plugin_init")
            }),
        }))
    }
}
