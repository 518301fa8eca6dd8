//! Each module of the allocator, and each file of the C library, imports only those before it.

use std::fs;
use std::path::{Path, PathBuf};

const ALLOCATOR: &str = "base heap stream policy copies socket neighbours owners segment pages engine api growable resource share";
const C_STATE: &str =
    "process gzip recorder pools graphs owned cache streams threads tags device devices custom";

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Each Rust file at or under `path`, with its code: no comments, and no white space.
fn sources(path: &Path) -> Vec<(PathBuf, String)> {
    if path.is_dir() {
        return fs::read_dir(path)
            .unwrap()
            .flat_map(|entry| sources(&entry.unwrap().path()))
            .collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
    vec![(path.into(), code.flat_map(str::split_whitespace).collect())]
}

/// The name that follows each `prefix` in `code`. A list in braces gives an empty name.
fn names_after<'a>(code: &'a str, prefix: &'a str) -> impl Iterator<Item = &'a str> {
    let name =
        |rest: &'a str| rest.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
    code.split(prefix).skip(1).map(name)
}

/// Checks the modules in `folder` against their `order`. They name each other with `prefix`.
fn check(folder: &str, order: &str, prefix: &str, outside: &[&str]) {
    let (order, mut import_count): (Vec<_>, _) = (order.split(' ').collect(), 0);
    for entry in fs::read_dir(root().join(folder)).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        if outside.contains(&name) {
            continue;
        }
        let rank = order
            .iter()
            .position(|it| *it == name)
            .unwrap_or_else(|| panic!("{name} has no place"));
        for (file, code) in sources(&path) {
            assert!(!code.contains("super::super::"), "{file:?} climbs out");
            for used in names_after(&code, prefix) {
                assert!(order[..=rank].contains(&used), "{file:?} imports {prefix}{used}");
                import_count += 1;
            }
        }
    }
    assert!(import_count > order.len(), "hardly any import was found in {folder}");
}

#[test]
fn the_allocators_modules_form_a_ladder() {
    check("allocator/src", ALLOCATOR, "crate::", &["lib", "hal", "interleavings"]);
}

#[test]
fn the_planner_knows_no_backend_lock_or_clock() {
    let all = sources(&root().join("allocator/src/policy"));
    for (file, code) in all.into_iter().filter(|(file, _)| !file.ends_with("tests.rs")) {
        for word in ["Backend", "Device<", "Stream<", "Mutex", "Lock", "std::sync", "std::time"] {
            assert!(!code.contains(word), "{file:?} has {word}");
        }
    }
}

#[test]
fn the_c_librarys_state_forms_a_ladder_below_its_functions() {
    check("bindings/c/abi/src/state", C_STATE, "super::", &["mod"]);
    for (file, code) in sources(&root().join("bindings/c/abi/src/state")) {
        assert!(
            !code.contains("crate::") && !code.contains("no_mangle"),
            "{file:?} knows the functions"
        );
    }
}

/// A method that the enum left out would run the trait's default, and not the backend's own.
#[test]
fn the_enum_of_backends_forwards_every_method() {
    let methods = |file: &str| {
        let text = fs::read_to_string(root().join(file)).unwrap();
        let indented = text.lines().filter(|line| line.starts_with(' ') && !line.contains("//"));
        let names = indented.flat_map(|line| names_after(line, " fn ")).map(String::from);
        names.collect::<std::collections::BTreeSet<_>>()
    };
    let (declared, forwarded) = (methods("hal/src/backend.rs"), methods("backends/src/any.rs"));
    assert!(declared.len() > 30 && declared.is_subset(&forwarded), "{:?}", &declared - &forwarded);
}
