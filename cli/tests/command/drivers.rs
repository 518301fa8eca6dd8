//! `pageloom check`, and what the command says of a driver that it cannot use.

use std::path::Path;
use std::process::Command;
use std::{fs, os::unix};

/// The status, and what went to standard output and to standard error.
fn check(arguments: &[&str], libraries: Option<&Path>) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pageloom"));
    command.arg("check").args(arguments).envs(libraries.map(|path| ("LD_LIBRARY_PATH", path)));
    let (output, text) = (command.output().unwrap(), |bytes| String::from_utf8(bytes).unwrap());
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[test]
fn check_ends_in_one_line_that_counts_every_case() {
    let (status, output, _) = check(&["--backend", "host"], None);
    let passed = output.lines().filter(|line| line.starts_with("passed")).count();
    let summary =
        format!("host device 0 (Host memory, 64 GiB): {passed} passed, 0 failed, 1 skipped\n");
    assert!(status == 0 && passed > 20 && output.ends_with(&summary), "{output}");
    assert!(output.contains("a_peer_reads_what_it_was_granted: the backend has one device"));
}

#[test]
fn a_full_check_writes_all_that_it_prints_to_one_file() {
    let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join("full-check.txt");
    let (status, output, errors) =
        check(&["--backend", "host", "--full", "-o", file.to_str().unwrap()], None);
    assert!(status == 0 && errors.contains("full-check.txt"), "{output}{errors}");
    assert_eq!(fs::read_to_string(&file).unwrap(), output);
    for part in
        ["capabilities: ", "passed   replay_of_serving", "under a cap of 2.", "unmap, 64 MiB"]
    {
        assert!(output.contains(part), "{part}: {output}");
    }

    let (status, output, errors) =
        check(&["--backend", "host", "--full", "-o", "/no/such/folder"], None);
    assert!(
        status == 2 && output.is_empty() && errors.contains("cannot write /no/such"),
        "{errors}"
    );
}

#[test]
fn check_refuses_what_the_machine_lacks() {
    for (arguments, cause) in [
        (["--backend", "host", "--device", "3"], "no host device 3"),
        (["--backend", "metal", "--device", "0"], "unknown backend"),
    ] {
        let (status, output, errors) = check(&arguments, None);
        assert!(status == 2 && output.is_empty() && errors.contains(cause), "{errors}");
    }
}

/// Any library that lacks the functions will do for an old driver, and the C library is at hand.
#[test]
fn a_driver_that_is_too_old_is_never_called() {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let libc = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("old-drivers");
    fs::create_dir_all(&folder).unwrap();
    for (backend, library, cause) in [
        ("cuda", "libcuda.so", "12.0 or later is needed"),
        ("hip", "libamdhip64.so.7", "HIP 7.1 or later is needed"),
        ("level-zero", "libze_loader.so.1", "the Level Zero loader is too old"),
        ("sycl", "libur_loader.so.0", "from before oneAPI 2025.3"),
    ] {
        let _ = fs::remove_file(folder.join(library));
        unix::fs::symlink(libc, folder.join(library)).unwrap();
        let (status, _, errors) = check(&["--backend", backend], Some(&folder));
        assert!(status == 2 && errors.contains(cause), "{errors}");
    }
}
