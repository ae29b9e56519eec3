//! The topology as a drawing: a band for each NUMA node, with GPUs on the left and NICs on the right.

use std::collections::HashMap;

use slingrail::topology::{Gpu, Nic, PciAddress, Reason, Topology};

use super::layout::{self, Cluster};

const WIDTH: usize = 960;
const MARGIN: usize = 20;
const HEADER: usize = 76;
const PADDING: usize = 10;
const CARD_WIDTH: usize = 250;
const CARD_HEIGHT: usize = 48;
const ROW: usize = CARD_HEIGHT + PADDING;
const GPU_LEFT: usize = 230;
const NIC_LEFT: usize = WIDTH - MARGIN - PADDING - CARD_WIDTH;
/// A link runs straight for this long, under its label, before it bends towards the NIC.
const LABEL_WIDTH: usize = 135;

const STYLE: &str = "\
text { font: 12px sans-serif; fill: #475569 }
.title { font-size: 20px; font-weight: bold; fill: #0f172a }
.name { font-size: 13px; font-weight: bold; fill: #0f172a }
.reason { font-size: 11px }
.band { fill: #f1f5f9; stroke: #cbd5e1 }
.gpu { fill: #ffedd5; stroke: #c2410c }
.nic { fill: #dbeafe; stroke: #1d4ed8 }
.other { fill: #f8fafc; stroke: #94a3b8; stroke-dasharray: 4 3 }
.link { fill: none; stroke: #1d4ed8; stroke-width: 1.5 }
.distant { stroke-dasharray: 6 4 }";

pub fn draw(topology: &Topology) -> String {
    let mut canvas = Canvas::default();
    canvas.text("title", MARGIN, 38, layout::machine(topology), 64);
    canvas.text("", MARGIN, 60, &layout::device_counts(topology), 120);
    let mut top = HEADER;
    for group in layout::groups(topology) {
        top += canvas.band(&group, top) + PADDING;
    }
    for gpu in topology.gpus() {
        canvas.links(gpu);
    }
    for clause in topology.warnings().iter().flat_map(|warning| warning.split_inclusive("; ")) {
        top += 18;
        canvas.text("", MARGIN, top, clause, 140);
    }
    let height = top + PADDING;
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}">
<style>
{STYLE}
</style>
<rect width="100%" height="100%" fill="white"/>
{}
</svg>
"#,
        canvas.elements.join("\n")
    )
}

#[derive(Default)]
struct Canvas {
    elements: Vec<String>,
    /// The y coordinate of the middle of each device's card.
    middles: HashMap<PciAddress, usize>,
}

impl Canvas {
    /// Draws a group and returns its height.
    fn band(&mut self, group: &Cluster, top: usize) -> usize {
        let rows = group.gpus.len().max(group.nics.len()).max(1);
        let height = rows * ROW + PADDING;
        self.rectangle("band", MARGIN, top, WIDTH - 2 * MARGIN, height);
        self.text("name", MARGIN + PADDING, top + 30, &group.title, 22);
        if let Some(node) = group.node {
            self.text("", MARGIN + PADDING, top + 48, &layout::cpus(node), 27);
        }
        let centred = |count: usize| (top + PADDING + (rows - count) * ROW / 2..).step_by(ROW);
        for (gpu, top) in group.gpus.iter().zip(centred(group.gpus.len())) {
            self.card("gpu", GPU_LEFT, top, &gpu.model, gpu.pci_bus_id, &gpu.os_names);
        }
        for (nic, top) in group.nics.iter().zip(centred(group.nics.len())) {
            self.nic(nic, top);
        }
        height
    }

    fn nic(&mut self, nic: &Nic, top: usize) {
        let (class, name) = if nic.kind.is_fabric() {
            ("nic", format!("{} NIC", nic.kind))
        } else {
            ("other", format!("{} (not fabric)", nic.kind))
        };
        self.card(class, NIC_LEFT, top, &name, nic.pci_bus_id, &nic.os_names);
    }

    fn card(
        &mut self,
        class: &str,
        left: usize,
        top: usize,
        name: &str,
        address: PciAddress,
        os_names: &[String],
    ) {
        self.rectangle(class, left, top, CARD_WIDTH, CARD_HEIGHT);
        self.text("name", left + PADDING, top + 20, name, 28);
        self.text("", left + PADDING, top + 38, &address.to_string(), 20);
        self.text("", left + PADDING + 92, top + 38, &layout::names(os_names), 21);
        self.middles.insert(address, top + CARD_HEIGHT / 2);
    }

    fn links(&mut self, gpu: &Gpu) {
        let Some(&from) = self.middles.get(&gpu.pci_bus_id) else {
            return;
        };
        let start = GPU_LEFT + CARD_WIDTH;
        let bend = start + LABEL_WIDTH;
        let halfway = bend.midpoint(NIC_LEFT);
        let class = match gpu.reason {
            Reason::SamePackage | Reason::OtherPackage | Reason::Balanced => "link distant",
            _ => "link",
        };
        for to in gpu.nics.iter().filter_map(|nic| self.middles.get(nic)) {
            self.elements.push(format!(
                r#"<path class="{class}" d="M{start} {from} H{bend} C{halfway} {from} {halfway} {to} {NIC_LEFT} {to}"/>"#
            ));
        }
        self.text("reason", start + 8, from - 6, &gpu.reason.to_string(), 24);
    }

    fn rectangle(&mut self, class: &str, x: usize, y: usize, width: usize, height: usize) {
        self.elements.push(format!(
            r#"<rect class="{class}" x="{x}" y="{y}" width="{width}" height="{height}" rx="6"/>"#
        ));
    }

    /// Draws at most `room` characters. A text that is cut short shows whole as a tooltip.
    fn text(&mut self, class: &str, x: usize, y: usize, text: &str, room: usize) {
        let content = if text.chars().count() > room {
            let start: String = text.chars().take(room - 1).collect();
            format!("<title>{}</title>{}…", escape(text), escape(&start))
        } else {
            escape(text)
        };
        self.elements.push(format!(r#"<text class="{class}" x="{x}" y="{y}">{content}</text>"#));
    }
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
