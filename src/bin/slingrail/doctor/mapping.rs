//! Whether two processes of this host can map each other's GPU memory. The check has to try it.

use std::process::Command;

use slingrail::{Engine, GpuPath, Settings};

use super::finding::{Finding, cause_and_cure};
use crate::selftest::SelftestReport;

const CHECK: &str = "GPU to GPU";
const CURE: &str =
    "run both processes as one user, with one /dev/shm, and let each open the other's GPU in /dev";

pub fn examine(settings: &Settings) -> Finding {
    if settings.gpu_path == GpuPath::Staged {
        return Finding::ok(CHECK, "not mapped within this host, since `gpu_path` rules that out");
    }
    let Ok(rails) = Engine::new("doctor", settings.clone()).map(|engine| engine.rails()) else {
        return Finding::warning(CHECK, "not tried, since no engine opens", "cure that first");
    };
    if rails.iter().all(|rail| rail.is_network) {
        return Finding::warning(
            CHECK,
            "the same-host path is off, so the GPUs of this host copy through the network",
            "set SLINGRAIL_SAME_HOST=on, and make sure that /dev/shm has room",
        );
    }
    let report = match selftest() {
        Ok(report) => report,
        Err(error) => {
            return Finding::warning(
                CHECK,
                format!("it could not be tried: {error}"),
                "run `slingrail selftest`",
            );
        }
    };
    let mut unmapped = report.cases.iter().filter(|case| case.memory.name() != "host");
    let unmapped = unmapped
        .find(|case| case.error.is_some() || case.outcomes.iter().any(|it| it.path != "mapped"));
    let Some(case) = unmapped else {
        return Finding::ok(CHECK, "two processes of this host map each other's memory");
    };
    let warning = report.warnings.iter().find(|warning| warning.contains(" map"));
    let reason = case.error.as_ref().or(warning).map_or("no reason was given", String::as_str);
    let (cause, cure) = cause_and_cure(reason.trim_end_matches("; it takes a slower path"), CURE);
    Finding::warning(
        CHECK,
        format!("{} memory takes a slower path: {cause}", case.memory.name()),
        cure,
    )
}

/// Runs `selftest` between two processes of this host, with no network.
fn selftest() -> std::io::Result<SelftestReport> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args(["selftest", "--json", "--one-host"])
        .env("SLINGRAIL_PROVIDER", "shm")
        .env_remove("SLINGRAIL_NICS");
    Ok(serde_json::from_slice(&command.output()?.stdout)?)
}
