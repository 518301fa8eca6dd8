//! Sets the `SONAME`, by which each copy of the library in a process finds the first copy.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libpageloom.so");
}
