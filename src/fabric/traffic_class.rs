//! Slingshot's traffic classes. cxi silently uses best effort for a class that the service lacks.

use super::cxi::Variables;
use crate::settings::TrafficClass;
use crate::sys::libfabric::*;

const GRANTED: &str = "SLINGSHOT_TCS";

/// Each class with its name and `FI_TC_*` value, in the order of the bits in `SLINGSHOT_TCS`.
const CLASSES: [(TrafficClass, &str, u32); 4] = [
    (TrafficClass::DedicatedAccess, "dedicated_access", FI_TC_DEDICATED_ACCESS),
    (TrafficClass::LowLatency, "low_latency", FI_TC_LOW_LATENCY),
    (TrafficClass::BulkData, "bulk_data", FI_TC_BULK_DATA),
    (TrafficClass::BestEffort, "best_effort", FI_TC_BEST_EFFORT),
];

/// The mask of classes that the launcher granted, if set. Older Slurm repeats it for each NIC.
fn granted(variables: Variables) -> Option<u32> {
    let value = variables(GRANTED)?.to_lowercase();
    u32::from_str_radix(value.split(',').next()?.trim().trim_start_matches("0x"), 16).ok()
}

/// libfabric's number for the class, unless it is known not to be granted.
pub(crate) fn number(class: TrafficClass, variables: Variables) -> Result<u32, String> {
    let mask = granted(variables).unwrap_or(u32::MAX);
    let allowed = || (0..).zip(CLASSES).filter(|(bit, _)| mask >> bit & 1 == 1).map(|(_, it)| it);
    allowed().find(|it| it.0 == class).map(|(.., number)| number).ok_or_else(|| {
        let names: Vec<_> = allowed().map(|(_, name, _)| name).collect();
        format!(
            "the job's service does not allow this traffic class; unset `traffic_class`, or pick \
             one that {GRANTED} has: {}",
            names.join(", ")
        )
    })
}

/// A warning, if cxi might replace the class unnoticed.
pub(crate) fn downgrade_warning(class: TrafficClass, variables: Variables) -> Option<String> {
    (class != TrafficClass::BestEffort && granted(variables).is_none()).then(|| {
        format!(
            "{GRANTED} does not say which traffic classes the service allows, and cxi uses best \
             effort in place of one that it lacks; FI_LOG_LEVEL=warn shows whether it does"
        )
    })
}

#[test]
fn each_launchers_spelling_is_read() {
    for value in ["0xa", "0x0A", "a", "0xa,0xa"] {
        let variables = |_: &str| Some(value.to_owned());
        assert_eq!(number(TrafficClass::LowLatency, &variables), Ok(FI_TC_LOW_LATENCY));
        assert!(number(TrafficClass::BulkData, &variables).is_err(), "{value}");
    }
}
