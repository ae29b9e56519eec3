//! `slingrail topo`: which NICs each GPU and NUMA node will use, and why.

mod layout;
mod svg;
mod text;

use std::path::{Path, PathBuf};
use std::{env, fs};

use serde::Serialize;
use slingrail::topology::{Error, Gpu, Nic, NumaNode, Topology};

use crate::failure::Failure;
use crate::output::Output;

const AFTER_HELP: &str = "\
Examples:
  slingrail topo
  slingrail topo --xml node.xml --svg node.svg
  slingrail topo --json | jq '.gpus[] | {pci_bus_id, nics}'

Exit codes:
  0  Success, with or without warnings
  1  The machine cannot be examined, or the drawing cannot be written
  2  A bad argument or topology file";

/// Show which NICs each GPU and NUMA node will use, and why
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct TopoOptions {
    /// Read an export made by `lstopo` instead of this machine [default: $SLINGRAIL_TOPOLOGY]
    #[arg(long, value_name = "FILE")]
    xml: Option<PathBuf>,

    /// Also draw the GPUs, NICs and NUMA nodes into FILE
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

#[derive(Serialize)]
struct TopoReport<'a> {
    machine: Option<&'a str>,
    gpus: &'a [Gpu],
    nics: Vec<&'a Nic>,
    other_nics: Vec<&'a Nic>,
    numa_nodes: &'a [NumaNode],
    warnings: &'a [String],
}

pub fn run(arguments: &TopoOptions, output: &Output) -> Result<(), Failure> {
    let topology = load(arguments.xml.as_deref())?;
    for warning in topology.warnings() {
        output.warn(warning);
    }
    if let Some(path) = &arguments.svg {
        fs::write(path, svg::draw(&topology)).map_err(|error| {
            Failure::Failed(format!("cannot write the drawing to {path:?}: {error}"))
        })?;
    }
    let (nics, other_nics) = topology.nics().iter().partition(|nic| nic.kind.is_fabric());
    let report = TopoReport {
        machine: topology.machine(),
        gpus: topology.gpus(),
        nics,
        other_nics,
        numa_nodes: topology.numa_nodes(),
        warnings: topology.warnings(),
    };
    output.report(&report, |painter| text::describe(&topology, painter))
}

/// The topology in `xml`, or else the one that an engine would use.
pub fn load(xml: Option<&Path>) -> Result<Topology, Failure> {
    if let Some(path) = xml {
        return Topology::from_xml_file(path).map_err(|error| Failure::BadInput(error.to_string()));
    }
    let setting = env::var_os("SLINGRAIL_TOPOLOGY").unwrap_or_default();
    let path = setting.to_str().map_or(setting.as_os_str(), |text| text.trim().as_ref());
    if !path.is_empty() && !path.eq_ignore_ascii_case("auto") {
        return Topology::from_xml_file(path.as_ref())
            .map_err(|error| Failure::BadInput(format!("SLINGRAIL_TOPOLOGY: {error}")));
    }
    Topology::discover().map_err(|error| match error {
        Error::Discovery(_) => Failure::Failed(error.to_string()),
        _ => Failure::BadInput(error.to_string()),
    })
}
