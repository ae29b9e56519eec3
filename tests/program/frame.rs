//! What every command has in common.

use std::fs::File;
use std::io;

use crate::node::Node;
use crate::{Outcome, PROGRAM, isolated};

#[test]
fn every_command_has_help_with_an_example_and_exit_codes() {
    let overview = Outcome::of(isolated(PROGRAM).arg("--help")).succeeds().stdout;
    let listed = overview.lines().skip_while(|&line| line != "Commands:").skip(1);
    let commands: Vec<_> = listed
        .map_while(|line| line.split_whitespace().next())
        .filter(|&name| name != "help")
        .collect();
    assert!(commands.contains(&"topo") && commands.contains(&"install"));
    for command in commands {
        let help = Outcome::of(isolated(PROGRAM).args([command, "--help"])).succeeds().stdout;
        for expected in ["--json", "Example", "Exit codes"] {
            assert!(help.contains(expected), "{command} --help lacks {expected}");
        }
    }
}

#[test]
fn an_unknown_flag_exits_with_2() {
    Outcome::of(isolated(PROGRAM).args(["topo", "--xlm"])).fails(2, "--xlm");
}

#[test]
fn a_closed_pipe_is_no_error_but_a_full_disk_is() {
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let outcome = Outcome::of(isolated(PROGRAM).arg("topo").stdout(writer)).succeeds();
    assert!(!outcome.stderr.contains("error"), "{}", outcome.stderr);

    let full = File::options().write(true).open("/dev/full").unwrap();
    Outcome::of(isolated(PROGRAM).arg("topo").stdout(full)).fails(1, "cannot write the result");
}

#[test]
fn colour_needs_a_terminal_and_yields_to_no_color() {
    let on_terminal = |no_color| {
        let mut script = isolated("script");
        script
            .args(["-qec", "\"$PROGRAM\" topo", "/dev/null"])
            .env("PROGRAM", PROGRAM)
            .env("TERM", "xterm");
        Outcome::of(script.env("NO_COLOR", no_color)).succeeds().stdout
    };
    assert!(on_terminal("").contains('\x1b'));
    assert!(!on_terminal("1").contains('\x1b'));
    assert!(!Outcome::of(isolated(PROGRAM).arg("topo")).succeeds().stdout.contains('\x1b'));
}

#[test]
fn variables_and_paths_stay_text_in_a_pipe_and_on_a_terminal() {
    let node = Node::new();
    let commands = [
        "SLINGRAIL_NICS=$TEXT slingrail info",
        "SLINGRAIL_NICS=$TEXT slingrail doctor",
        "env SLINGRAIL_$TEXT=1 NIXL_PLUGIN_DIR=$TEXT slingrail doctor",
        "SLINGRAIL_PROVIDER=tcp SLINGRAIL_NICS=$TEXT slingrail selftest",
        "FI_CXI_X=$TEXT slingrail selftest --report report >/dev/null; cat report",
    ];
    for command in commands {
        for line in [command.into(), format!("script -qec '{command}' /dev/null")] {
            let outcome =
                node.run(&format!("export TERM=xterm TEXT='a\x1b[2J\u{202e}\x07b'; {line}"));
            let text = (outcome.stdout + &outcome.stderr).to_lowercase();
            assert!(text.contains("a\u{fffd}[2j\u{fffd}\u{fffd}b"), "{line}: {text:?}");
            assert!(
                !text.contains("\x1b[2j") && !text.contains(['\u{202e}', '\x07']),
                "{line}: {text:?}"
            );
        }
    }
}

#[test]
fn json_escapes_what_controls_a_terminal_and_keeps_the_value() {
    let text = "a\u{7f}\u{9b}2J\u{202e}b";
    let json = Node::new().run(&format!("NIXL_PLUGIN_DIR='{text}' slingrail doctor --json")).stdout;
    assert!(!json.contains(['\u{7f}', '\u{9b}', '\u{202e}']), "{json:?}");
    assert!(serde_json::from_str::<serde_json::Value>(&json).unwrap().to_string().contains(text));
}

#[test]
fn a_refused_argument_stays_text() {
    let line = "script -qec 'slingrail top --interval $TEXT' /dev/null";
    let outcome = Node::new().run(&format!("TERM=xterm TEXT='a\x1b[2J\u{202e}\rb' {line}"));
    assert_eq!(outcome.code, Some(2));
    let text = outcome.stdout.replace("\r\n", "");
    assert!(
        text.contains("invalid value") && !text.contains(['\x1b', '\r', '\u{202e}']),
        "{text:?}"
    );
}

#[test]
fn a_line_break_starts_no_finding_and_the_log_has_no_colours() {
    let outcome =
        Node::new().run("SLINGRAIL_LOG=info NIXL_PLUGIN_DIR='/x\nok forged' slingrail doctor");
    assert!(outcome.stdout.contains("  ok forged") && !outcome.stdout.contains("\nok forged"));
    assert!(outcome.stderr.contains("INFO") && !outcome.stderr.contains('\x1b'));
}
