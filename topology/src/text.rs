//! Makes text from a file or from firmware safe to print.

/// Replaces what could control a terminal, reorder a line or break an XML document.
pub(crate) fn printable(text: &str) -> String {
    let harmful = |c: char| {
        c.is_control()
            || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    text.replace(harmful, "\u{fffd}")
}
