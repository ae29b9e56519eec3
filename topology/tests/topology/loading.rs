//! Files as people save and damage them, and the live machine.

use std::fs;

use slingrail_topology::{Error, Topology};

use crate::synthetic::{Machine, device, host_bridge};
use crate::{load, read};

#[test]
fn other_spellings_of_a_file_read_the_same() {
    let xml = Machine::ex235a().xml();
    let utf16 =
        |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{xml}").encode_utf16().flat_map(unit).collect();
    let spellings: [(&str, Vec<u8>); 10] = [
        ("CRLF", xml.replace('\n', "\r\n").into()),
        ("byte-order mark", format!("\u{feff}{xml}").into()),
        ("UTF-16 LE", utf16(u16::to_le_bytes)),
        ("UTF-16 BE", utf16(u16::to_be_bytes)),
        ("one line", xml.replace('\n', "").into()),
        ("blank lines", format!("\n\n{xml}\n\n").into()),
        ("single quotes", xml.replace('"', "'").into()),
        ("comments", xml.replace("<object", "<!-- <object> --><object").into()),
        ("no complete sets", xml.replace("complete_", "ignored-").into()),
        ("format 1", Machine::ex235a().xml_format_1().into()),
    ];
    let expected = load(&Machine::ex235a());
    for (name, contents) in spellings {
        let topology = read(contents).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!(topology.gpus(), expected.gpus(), "{name}");
        assert_eq!(topology.numa_nodes(), expected.numa_nodes(), "{name}");
    }
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let xml =
        Machine::new(&[host_bridge(&[device("0000:01:00.0", "0200 [17db:0501]", &["a&amp;b"])])])
            .xml();
    for length in 1..xml.trim_end().len() {
        let outcome = read(&xml[..length]);
        assert!(matches!(outcome, Err(Error::Truncated { .. })), "{length}: {outcome:?}");
    }
}

#[test]
fn foreign_files_are_called_so() {
    let files: [&[u8]; 7] = [
        b"",
        b"{\"gpus\": []}",
        b"Machine (503GB total)\n  Package L#0\n",
        b"\x1f\x8b\x08\0\0\0\0\0",
        b"<?xml version=\"1.0\"?>\n<system version=\"1\"><cpu numaid=\"0\"/></system>",
        b"<topology><switch/></topology>",
        b"<topology version=\"new\"></topology>",
    ];
    for contents in files {
        let error = read(contents).unwrap_err().to_string();
        assert!(error.contains("is not an hwloc XML topology"), "{error}");
    }
}

#[test]
fn damage_is_an_error_and_not_a_crash() {
    let xml = Machine::ex235a().xml();
    let nest =
        "<object type=\"Misc\">".repeat(100_000) + &"</object>".repeat(100_001) + "</topology>";
    let files = [
        xml.replacen("</object>", "</objects>", 1),
        xml.replacen("cpuset=\"0x00000001\"", "cpuset=\",\"", 1),
        xml.replacen("\"PU\" os_index=\"0\"", "\"PU\" os_index=\"4000000000\"", 1),
        xml.replacen("0000:c1:00.0", "c1", 1),
        xml.replacen("\"Package\"", "\"Parcel\"", 1),
        xml.replacen("\"Machine\"", "\"Bridge\"", 1),
        xml.replace("</object>\n</topology>", &nest),
        xml.repeat(2),
    ];
    for (case, contents) in files.iter().enumerate() {
        let outcome = read(contents);
        assert!(matches!(outcome, Err(Error::Damaged { .. })), "{case}: {outcome:?}");
    }
}

#[test]
fn a_format_that_hwloc_cannot_read_is_named() {
    let in_format = |version| read(Machine::ex235a().xml().replace("\"2.0\"", version));
    match in_format("\"3.0\"") {
        Ok(topology) => assert_eq!(topology.gpus(), load(&Machine::ex235a()).gpus()),
        Err(error) => assert!(error.to_string().contains("format 3.0"), "{error}"),
    }
    assert!(in_format("\"9.1\"").unwrap_err().to_string().contains("format 9.1"));
}

#[test]
fn the_size_limit_is_64_mib() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "text<").unwrap();
    file.as_file().set_len(64 << 20).unwrap();
    assert!(matches!(Topology::from_xml_file(file.path()), Err(Error::Foreign { .. })));
    file.as_file().set_len((64 << 20) + 1).unwrap();
    assert!(matches!(Topology::from_xml_file(file.path()), Err(Error::TooLarge { .. })));
}

#[test]
fn a_missing_file_or_a_directory_is_unreadable() {
    let directory = tempfile::tempdir().unwrap();
    for path in [directory.path(), &directory.path().join("absent.xml")] {
        assert!(matches!(Topology::from_xml_file(path), Err(Error::Unreadable { .. })));
    }
}

#[test]
fn discovery_sees_this_machine_and_keeps_the_binding() {
    fn shareable(_: &(impl Send + Sync + 'static)) {}
    let binding = || {
        let status = fs::read_to_string("/proc/thread-self/status").unwrap();
        status.lines().filter(|line| line.contains("_allowed")).collect::<String>()
    };
    let before = binding();
    let topology = Topology::discover().unwrap();
    shareable(&topology);
    assert_eq!(binding(), before);
    let cpus: usize = topology.numa_nodes().iter().map(|node| node.cpus.len()).sum();
    assert!(cpus >= std::thread::available_parallelism().unwrap().get());
}
