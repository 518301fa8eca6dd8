//! Builds the two parts that `pageloom run` puts under a program.

use std::env;
use std::process::Command;

fn main() {
    let (out, here) = (env::var("OUT_DIR").unwrap(), env::var("CARGO_MANIFEST_DIR").unwrap());
    println!("cargo::rerun-if-changed=shim");

    // The shim names its two dependencies as these two libraries do, and has no other use for them.
    let mut arguments = vec!["-Wl,--no-as-needed,-rpath,$ORIGIN".to_string()];
    for name in ["libpageloom-run.so", "libpageloom-cuda-driver.so"] {
        compile(name, &out, &[]);
        arguments.push(format!("{out}/{name}"));
    }
    compile("libcuda.so.1", &out, &arguments);

    // `cargo install` installs only programs, so this "program" is linked as `libpageloom.so` is.
    let exports = format!("-Wl,--version-script={here}/shim/exports.map");
    for argument in ["-shared", "-Wl,-soname,libpageloom.so", &exports] {
        println!("cargo::rustc-link-arg-bin=pageloom-library={argument}");
    }
}

/// Compiles the shim, as the library `name`.
fn compile(name: &str, out: &str, link_arguments: &[String]) {
    let mut rustc = Command::new(env::var("RUSTC").unwrap());
    rustc.args([
        "shim/libcuda.rs",
        "--crate-type=cdylib",
        "--edition=2024",
        "-O",
        "-Cpanic=abort",
        "-Cstrip=symbols",
    ]);
    rustc.args(["--target", &env::var("TARGET").unwrap(), "-o", &format!("{out}/{name}")]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.arg(format!("-Clink-arg=-Wl,-soname,{name}"));
    rustc.args(link_arguments.iter().map(|argument| format!("-Clink-arg={argument}")));
    assert!(rustc.status().unwrap().success(), "cannot compile {name}");
}
