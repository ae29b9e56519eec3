//! What we assume of libfabric's records and constants, as assertions that a C compiler checks
//! against the headers of each release in `LIBFABRIC_PREFIXES`.

use std::fmt::Write as _;
use std::mem::offset_of;
use std::path::Path;
use std::process::Command;

use super::*;

fn size_of_field<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

/// Asserts the offset and size of each field. A name that is a Rust keyword has a trailing
/// underscore.
macro_rules! fields {
    ($($name:ident { $($field:ident)* })*) => {
        vec![$($(format!(
            "offsetof(struct {0}, {1}) == {2} && sizeof(((struct {0} *)0)->{1}) == {3}",
            stringify!($name),
            stringify!($field).trim_end_matches('_'),
            offset_of!($name, $field),
            size_of_field(|record: &$name| &record.$field),
        )),*),*]
    };
}

/// Asserts that the size of each C struct stands in `relation` to that of a Rust type.
macro_rules! sizes {
    ($relation:literal: $($name:ident as $ours:ty),*) => {
        vec![$(format!("sizeof(struct {}) {} {}", stringify!($name), $relation, size_of::<$ours>())),*]
    };
    ($relation:literal: $($name:ident)*) => { sizes!($relation: $($name as $name),*) };
}

fn releases() -> Vec<std::path::PathBuf> {
    let prefixes = std::env::var_os("LIBFABRIC_PREFIXES").expect("scripts/checks/unit sets it");
    std::env::split_paths(&prefixes).collect()
}

/// Compiles the assertions, and returns the compiler's errors.
fn check(prefix: &Path, facts: &[String]) -> Result<(), String> {
    let mut source = String::from("#include <stddef.h>\n");
    for header in ["fabric", "fi_cm", "fi_domain", "fi_endpoint", "fi_errno", "fi_rma", "fi_tagged"]
    {
        let path = prefix.join(format!("include/rdma/{header}.h"));
        writeln!(source, "#include {path:?}").unwrap();
    }
    for fact in facts {
        match fact.starts_with('#') {
            true => writeln!(source, "{fact}").unwrap(),
            false => writeln!(source, "_Static_assert({fact}, \"{fact}\");").unwrap(),
        }
    }
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-fsyntax-only", "-I"]).arg(prefix.join("include")).arg(file.path());
    let output = compiler.output().unwrap();
    output.status.success().then_some(()).ok_or(String::from_utf8_lossy(&output.stderr).into())
}

fn assert_in_c(facts: &[String]) {
    for prefix in releases() {
        check(&prefix, facts).unwrap_or_else(|log| panic!("with {}:\n{log}", prefix.display()));
    }
}

fn since_1_20(facts: Vec<String>) -> Vec<String> {
    let condition = "#if FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION) >= FI_VERSION(1, 20)";
    [vec![condition.into()], facts, vec!["#endif".into()]].concat()
}

#[test]
#[ignore = "needs libfabric's headers; run scripts/checks/unit"]
fn the_headers_are_of_releases_before_and_since_1_20() {
    let falsehood = since_1_20(vec!["0".into()]);
    let are_old: Vec<_> =
        releases().iter().map(|prefix| check(prefix, &falsehood).is_ok()).collect();
    assert!(are_old.contains(&true) && are_old.contains(&false), "{are_old:?}");
}

#[test]
#[ignore = "needs libfabric's headers; run scripts/checks/unit"]
fn the_constants_that_we_use_have_their_values() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/fabric");
    let read = |file: std::io::Result<std::fs::DirEntry>| std::fs::read_to_string(file?.path());
    let users: String = std::fs::read_dir(directory).unwrap().flat_map(read).collect();
    let words: Vec<_> = users.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
    let sources = [include_str!("bindings.rs"), include_str!("mod.rs"), &users].concat();
    let fact = |declaration: &str| {
        let (name, rest) = declaration.split_once(':')?;
        let (name, value) = (format!("FI_{name}"), rest.split(['=', ';']).nth(1)?);
        words.contains(&&*name).then(|| format!("{name} == ((unsigned long long){value})"))
    };
    let facts = sources.split("const FI_").skip(1).filter_map(fact);
    let (new, old): (Vec<_>, Vec<_>) = facts.partition(|fact| fact.starts_with("FI_MR_DMABUF "));
    assert!(new.len() == 1 && old.iter().any(|fact| fact.starts_with("FI_ORDER_SAS ")));
    // Our code writes these two constants as the maximum integer, not by name.
    let unnamed = ["FI_SHARED_CONTEXT == (size_t)-1".into(), "FI_ADDR_UNSPEC == ~0ULL".into()];
    assert_in_c(&[old, since_1_20(new), unnamed.into()].concat());
}

#[test]
#[ignore = "needs libfabric's headers; run scripts/checks/unit"]
fn the_fields_that_we_use_have_their_places() {
    assert_in_c(&fields! {
        fi_info {
            next caps mode addr_format src_addrlen dest_addrlen src_addr dest_addr handle tx_attr
            rx_attr ep_attr domain_attr fabric_attr nic
        }
        fi_tx_attr { caps mode op_flags msg_order inject_size size iov_limit rma_iov_limit tclass }
        fi_rx_attr { caps mode op_flags msg_order size iov_limit }
        fi_ep_attr { type_ protocol max_msg_size tx_ctx_cnt rx_ctx_cnt auth_key_size auth_key }
        fi_domain_attr {
            domain name threading control_progress data_progress resource_mgmt av_type mr_mode
            mr_key_size caps mode auth_key auth_key_size mr_cnt tclass
        }
        fi_fabric_attr { fabric name prov_name prov_version api_version }
        fid_nic { device_attr bus_attr link_attr }
        fi_device_attr { name }
        fi_bus_attr { bus_type attr }
        fi_pci_attr { domain_id bus_id device_id function_id }
        fi_link_attr { address mtu speed state network_type }

        fid { fclass context ops }
        fid_fabric { fid ops }
        fid_domain { fid ops mr }
        fid_av { fid ops }
        fid_cq { fid ops }
        fid_eq { fid ops }
        fid_ep { fid ops cm msg rma tagged }
        fid_pep { fid ops cm }
        fid_mr { fid mem_desc key }
        fi_ops { close bind control ops_open }
        fi_ops_fabric { domain passive_ep eq_open trywait }
        fi_ops_domain { av_open cq_open endpoint srx_ctx }
        fi_ops_mr { regattr }
        fi_ops_av { insert remove }
        fi_ops_cq { read readerr strerror }
        fi_ops_eq { read readerr strerror }
        fi_ops_ep { cancel getopt setopt }
        fi_ops_cm { getname connect listen accept reject shutdown }
        fi_ops_msg { recv recvmsg send sendmsg inject }
        fi_ops_tagged { recv sendmsg }
        fi_ops_rma { read readmsg write writemsg }

        fi_av_attr { type_ count flags }
        fi_cq_attr { size flags format wait_obj }
        fi_eq_attr { size flags wait_obj }
        fi_mr_attr { mr_iov iov_count access offset requested_key context iface device }
        fi_cq_data_entry { op_context flags len }
        fi_cq_err_entry { op_context flags len err prov_errno err_data err_data_size }
        fi_eq_cm_entry { fid info }
        fi_eq_err_entry { fid err prov_errno err_data err_data_size }
        fi_msg { msg_iov desc iov_count addr context data }
        fi_msg_tagged { msg_iov desc iov_count addr tag ignore context data }
        fi_fid_var { name val }
        fi_msg_rma { msg_iov desc iov_count addr rma_iov rma_iov_count context data }
        fi_rma_iov { addr len key }
    });
}

#[test]
#[ignore = "needs libfabric's headers; run scripts/checks/unit"]
fn the_records_that_we_allocate_are_large_enough() {
    let exact =
        sizes!("==": fi_cq_data_entry fi_eq_cm_entry fi_msg fi_msg_tagged fi_msg_rma fi_rma_iov);
    let roomy = sizes!("<=":
        fi_av_attr as Padded<fi_av_attr>,
        fi_cq_attr as Padded<fi_cq_attr>,
        fi_eq_attr as Padded<fi_eq_attr>,
        fi_mr_attr as Padded<fi_mr_attr>,
        fi_cq_err_entry as Padded<fi_cq_err_entry>,
        fi_eq_err_entry as Padded<fi_eq_err_entry>,
        fi_context2 as [u64; 8]
    );
    assert_in_c(&[exact, roomy].concat());
}

#[test]
#[ignore = "needs libfabric's headers; run scripts/checks/unit"]
fn a_dmabuf_is_passed_in_place_of_the_iov() {
    let places = [
        ("dmabuf", offset_of!(fi_mr_attr, mr_iov)),
        ("device.cuda", offset_of!(fi_mr_attr, device)),
    ];
    let places =
        places.map(|(field, offset)| format!("offsetof(struct fi_mr_attr, {field}) == {offset}"));
    let record = fields! { fi_mr_dmabuf { fd offset len base_addr } };
    assert_in_c(&since_1_20([record, sizes!("==": fi_mr_dmabuf), places.into()].concat()));
}

#[test]
#[ignore = "needs libfabric's headers; run scripts/checks/unit"]
fn the_exported_functions_have_their_signatures() {
    let signatures = [
        ("fi_version", "uint32_t(void)"),
        (
            "fi_getinfo",
            "int(uint32_t, const char *, const char *, uint64_t, const struct fi_info *, struct fi_info **)",
        ),
        ("fi_dupinfo", "struct fi_info *(const struct fi_info *)"),
        ("fi_freeinfo", "void(struct fi_info *)"),
        ("fi_fabric", "int(struct fi_fabric_attr *, struct fid_fabric **, void *)"),
        ("fi_strerror", "const char *(int)"),
    ];
    assert_in_c(
        &signatures.map(|(name, type_)| {
            format!("__builtin_types_compatible_p(__typeof__({name}), {type_})")
        }),
    );
}
