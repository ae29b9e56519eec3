//! The topology as a tree for the terminal.

use slingrail::topology::{Gpu, Nic, Reason, Topology};

use super::layout::{self, Cluster};
use crate::output::{FAINT, GOOD, HEADING, Painter, WARNING};

/// A device's line: the columns that line up, and a remark.
struct TextRow {
    columns: [String; 3],
    remark: String,
}

pub fn describe(topology: &Topology, painter: Painter) -> String {
    let groups = layout::groups(topology);
    let rows: Vec<Vec<TextRow>> = groups
        .iter()
        .map(|group| {
            let gpus = group.gpus.iter().map(|gpu| gpu_row(gpu, painter));
            gpus.chain(group.nics.iter().map(|nic| nic_row(nic, painter))).collect()
        })
        .collect();
    let widths = [0, 1, 2].map(|column| {
        let widest = rows.iter().flatten().map(|row| row.columns[column].chars().count()).max();
        // One absurdly long name should not push every other line off the screen.
        widest.unwrap_or(0).min(48)
    });

    let mut lines = vec![format!(
        "{}: {}",
        painter.paint(HEADING, layout::machine(topology)),
        layout::device_counts(topology)
    )];
    for (position, (group, rows)) in groups.iter().zip(&rows).enumerate() {
        let (branch, trunk) = tree_prefixes(position, groups.len());
        lines.push(format!("{branch}{}", heading(group, painter)));
        for (position, row) in rows.iter().enumerate() {
            let mut line = format!("{trunk}{}", tree_prefixes(position, rows.len()).0);
            for (column, width) in row.columns.iter().zip(widths).filter(|&(_, width)| width > 0) {
                line += &format!("{column:width$}  ");
            }
            lines.push((line + &row.remark).trim_end().to_owned());
        }
    }
    lines.join("\n")
}

/// What goes before an entry, and what before its children.
fn tree_prefixes(position: usize, count: usize) -> (&'static str, &'static str) {
    if position + 1 < count { ("├─ ", "│  ") } else { ("└─ ", "   ") }
}

fn heading(group: &Cluster, painter: Painter) -> String {
    let mut heading = painter.paint(HEADING, &group.title);
    if let Some(node) = group.node {
        heading += &format!(", {}", layout::cpus(node));
        if !node.nics.is_empty() {
            heading += &format!("  → {}", painter.paint(GOOD, layout::list(&node.nics)));
        }
    }
    heading
}

fn gpu_row(gpu: &Gpu, painter: Painter) -> TextRow {
    let nics = painter.paint(GOOD, layout::list(&gpu.nics));
    let remark = match gpu.reason {
        Reason::NoNic => painter.paint(WARNING, gpu.reason),
        reason => format!("→ {nics} ({reason})"),
    };
    TextRow {
        columns: [
            format!("GPU {}", gpu.pci_bus_id),
            gpu.model.clone(),
            layout::names(&gpu.os_names),
        ],
        remark,
    }
}

fn nic_row(nic: &Nic, painter: Painter) -> TextRow {
    let remark =
        if nic.kind.is_fabric() { String::new() } else { painter.paint(FAINT, "not a fabric NIC") };
    TextRow {
        columns: [
            format!("NIC {}", nic.pci_bus_id),
            nic.kind.to_string(),
            layout::names(&nic.os_names),
        ],
        remark,
    }
}
