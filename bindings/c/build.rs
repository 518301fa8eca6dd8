//! Gives the library the name by which each copy in a process finds the first.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libpageloom.so");
}
