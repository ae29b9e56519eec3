//! Makes text from a file, from firmware or from a user safe to print.

/// False for what could control a terminal, reorder a line or break an XML document.
pub fn is_printable(letter: char) -> bool {
    !letter.is_control()
        && !matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// Replaces every character that is not [printable](is_printable) with U+FFFD.
pub fn printable(text: &str) -> String {
    text.replace(|letter| !is_printable(letter), "\u{fffd}")
}
