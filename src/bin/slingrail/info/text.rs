//! The report in `fi_info`'s layout, with our own lines after each entry and a summary at the end.

use slingrail::diagnostics::{Offer, Verdict};

use super::{InfoReport, Listed, Trial};
use crate::output::{ERROR, GOOD, HEADING, Painter};

pub fn describe(report: &InfoReport, painter: Painter) -> String {
    let mut lines = Vec::new();
    for provider in report.list.iter().flatten() {
        lines.push(format!(
            "{}:\n    version: {}",
            painter.paint(HEADING, &provider.name),
            provider.version
        ));
    }
    for entry in report.offers.iter().flatten() {
        lines.push(match &entry.attributes {
            Some(attributes) => format!("---\n{}", attributes.trim_end_matches('\n')),
            None => summary(&entry.offer, painter),
        });
        lines.extend(additions(entry, painter).into_iter().map(|line| format!("    {line}")));
    }
    let heading =
        format!("With libfabric {} in {}, slingrail", report.libfabric, report.library.display());
    lines.extend([String::new(), painter.paint(HEADING, heading)]);
    lines.extend(
        report
            .providers
            .iter()
            .flat_map(|verdict| choice(verdict, painter))
            .map(|line| format!("    {line}")),
    );
    lines.extend(
        report
            .failure
            .iter()
            .map(|failure| format!("    {} {failure}", painter.paint(ERROR, "cannot start:"))),
    );
    lines.join("\n").trim_start().into()
}

fn summary(offer: &Offer, painter: Painter) -> String {
    let Offer { provider, fabric, domain, version, endpoint_type, protocol, .. } = offer;
    format!(
        "provider: {}\n    fabric: {fabric}\n    domain: {domain}\n    version: {version}\n    \
         type: {endpoint_type}\n    protocol: {protocol}",
        painter.paint(HEADING, provider)
    )
}

fn additions(entry: &Listed, painter: Painter) -> Vec<String> {
    let mut lines = Vec::from_iter(entry.offer.pci_bus_id.map(|address| format!("pci: {address}")));
    let speed = entry.offer.bits_per_second.map(|speed| format!("{} Gb/s", speed as f64 / 1e9));
    let link: Vec<_> =
        speed.into_iter().chain(entry.offer.link_is_down.then(|| "down".into())).collect();
    if !link.is_empty() {
        lines.push(format!("link: {}", link.join(", ")));
    }
    if !entry.nearest_gpus.is_empty() {
        let gpus: Vec<_> = entry.nearest_gpus.iter().map(ToString::to_string).collect();
        lines.push(format!("nearest GPUs: {}", gpus.join(", ")));
    }
    for (interface, Trial { reason, .. }) in entry.gpu_interfaces.iter().rev() {
        let outcome = reason
            .as_ref()
            .map_or_else(|| painter.paint(GOOD, "registers"), |reason| format!("no, {reason}"));
        lines.push(format!("{interface}: {outcome}"));
    }
    let usage = entry.passed_over.as_ref().map(|reason| format!("passed over: {reason}"));
    lines.push(format!(
        "slingrail: {}",
        usage.unwrap_or_else(|| painter.paint(GOOD, "uses this domain"))
    ));
    lines
}

fn choice(verdict: &Verdict, painter: Painter) -> Vec<String> {
    let Verdict { provider, nics, .. } = verdict;
    if let Some(reason) = &verdict.passed_over {
        return vec![format!("passes over {provider}: {reason}")];
    }
    let used: Vec<_> =
        nics.iter().filter(|nic| nic.passed_over.is_none()).map(|nic| nic.name.as_str()).collect();
    let purpose = if verdict.is_network {
        format!("on {}", used.join(", "))
    } else {
        "within this host, for any GPU memory that it registers".into()
    };
    let idle = nics.iter().filter_map(|nic| {
        Some(format!("passes over {provider} on {}: {}", nic.name, nic.passed_over.as_ref()?))
    });
    [painter.paint(GOOD, format!("uses {provider} {purpose}"))].into_iter().chain(idle).collect()
}
